"""Which files of a Hugging Face folder hold its weights."""

from collections.abc import Callable, Collection
from pathlib import Path

from jaxllama.checkpoint.config_file import read_config_file
from jaxllama.checkpoint.readers import side_config
from jaxllama.errors import CheckpointError

STANDARD = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ENDINGS = (".safetensors.index.json", ".safetensors", ".bin.index.json", ".bin", ".pt")
_SHARDS = ("model-0", "pytorch_model-0")
_LEFT_BY_TRAINING = ("adapter_model.", "optimizer.", "scheduler.", "training_args.")


def has_standard(names: Collection[str]) -> bool:
    """Whether a folder's `names` are of a model as transformers saves one."""
    return "config.json" in names and any(name in names for name in STANDARD)


def find(names: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """The weights among a folder's `names`, if any. `fetch` gives the path of a small file."""
    standard = next((name for name in STANDARD if name in names), None)
    files = _listed_by(standard, fetch) if standard else []
    # Some quantised uploads kept the float model's index, without its shards.
    if any(name in names for name in files):
        return files
    own = _quantisers_own(names, fetch("config.json").parent)
    return _listed_by(own, fetch) if own else files


def _quantisers_own(names: Collection[str], folder: Path) -> str | None:
    """Quantisers chose their own names, such as AutoGPTQ's gptq_model-4bit-128g.safetensors."""
    settings = side_config.read_completed(folder).section("quantization_config")
    if not settings.values:
        return None
    base = settings.values.get("model_file_base_name")
    if stated := [f"{base}{ending}" for ending in _ENDINGS if f"{base}{ending}" in names]:
        return stated[0]
    others = [
        name
        for name in sorted(names)
        if _is_file_name(name) and not name.startswith((*STANDARD, *_LEFT_BY_TRAINING, *_SHARDS))
    ]
    for ending in _ENDINGS:
        found = [name for name in others if name.endswith(ending)]
        if len(found) > 1:
            raise CheckpointError(
                f"{folder} has several sets of weights: {', '.join(found)}. Keep one in a folder "
                "of its own, or name it as model_file_base_name in quantize_config.json."
            )
        if found:
            return found[0]
    return None


def _listed_by(entry: str, fetch: Callable[[str], Path]) -> list[str]:
    if not entry.endswith(".json"):
        return [entry]
    with read_config_file(fetch(entry)) as index:
        names = list(index.section("weight_map").values.values())
        if not names or not all(_is_file_name(name) for name in names):
            raise CheckpointError("weight_map must name files of this folder. Download it again.")
    return sorted(set(names))


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name
