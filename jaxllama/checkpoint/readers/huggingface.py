"""Reads a Hugging Face folder: config.json, with safetensors or pytorch_model.bin."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from jaxllama.checkpoint import families, manifest, matching
from jaxllama.checkpoint.base import Checkpoint, Tensor
from jaxllama.checkpoint.config_file import GENERATION_CONFIG, ConfigFile, read_config_file
from jaxllama.checkpoint.readers import gptq_awq, olmo
from jaxllama.checkpoint.readers.pth import read_pth
from jaxllama.checkpoint.readers.safetensors_file import read_checked, read_safetensors
from jaxllama.config import ModelConfig
from jaxllama.errors import CheckpointError, error_context

STANDARD = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ENDINGS = (".safetensors.index.json", ".safetensors", ".bin.index.json", ".bin", ".pt")
_SHARDS = ("model-0", "pytorch_model-0")
_LEFT_BY_TRAINING = ("adapter_model.", "optimizer.", "scheduler.", "training_args.")


def read_config(folder: Path) -> ModelConfig:
    with read_config_file(folder / "config.json") as config_file:
        family = families.recognize(config_file)
        _parse_scheme(config_file)
        if _is_original_olmo(config_file):
            config = olmo.parse_config(config_file)
        else:
            families.check_honoured(config_file, family)
            config = family.read(config_file)
        eos_ids = config_file.token_ids("eos_token_id")
    if (folder / GENERATION_CONFIG).exists():
        with read_config_file(folder / GENERATION_CONFIG) as generation:
            eos_ids += generation.token_ids("eos_token_id")
    return dataclasses.replace(config, eos_ids=tuple(dict.fromkeys(eos_ids)))


def open_folder(folder: Path) -> Checkpoint:
    config = read_config(folder)
    tied = config.tied
    found = _read_weights(folder)
    with read_config_file(folder / "config.json") as config_file:
        is_original_olmo = _is_original_olmo(config_file)
    # A side file may be left over beside float weights.
    scheme = read_scheme(folder) if any(name.endswith(".qweight") for name in found) else None
    tensors: Mapping[str, Tensor]
    if is_original_olmo:
        config = matching.as_stored(config, olmo.OUTPUT in found)
        tensors = olmo.split_tensors(folder, config, found)
    else:
        if tied and "model.embed_tokens.weight" not in found and "lm_head.weight" in found:
            # Of two names for one matrix, safetensors' save_model may keep either.
            found["model.embed_tokens.weight"] = found.pop("lm_head.weight")
        config = matching.as_stored(config, "lm_head.weight" in found or "lm_head.qweight" in found)
        shapes = config.tensor_shapes()
        names = {name: families.FAMILIES[config.family].stored_name(name) for name in shapes}
        wanted = {names[name]: shapes[name] for name in shapes}
        tensors = found
        if scheme:
            specs = {names[name]: spec for name, spec in config.param_specs().items()}
            tensors = gptq_awq.gather_matrices(matching.StoredArrays(folder, found), scheme, specs)
        matching.check_tensors(folder, tensors, wanted)
        tensors = {name: tensors[stored] for name, stored in names.items()}
    checkpoint = Checkpoint(config, tensors, folder)
    return matching.tie_if_equal(checkpoint, warn=True) if tied else checkpoint


def read_scheme(folder: Path) -> gptq_awq.Scheme | None:
    """From config.json and a side file. None if neither names a quantisation."""
    completed = gptq_awq.read_completed(folder)
    with error_context(str(folder)):
        return _parse_scheme(completed)


def _parse_scheme(config_file: ConfigFile) -> gptq_awq.Scheme | None:
    scheme = gptq_awq.parse_scheme(config_file)
    if scheme and _is_original_olmo(config_file):
        raise CheckpointError(
            "GPTQ and AWQ are not supported in OLMo's original layout. "
            "Use a release in transformers' layout, or the 16-bit one with quantize."
        )
    return scheme


def _is_original_olmo(config_file: ConfigFile) -> bool:
    return config_file.values["model_type"] in ("olmo", "hf_olmo") and "d_model" in config_file


def _read_weights(folder: Path) -> dict[str, Any]:
    """NumPy views, but for an export of ours, whose tensors are checked as they are read."""
    files = find([path.name for path in folder.iterdir()], folder.joinpath)
    if not files:
        raise CheckpointError(
            f"{folder} has no weights: none of {', '.join(STANDARD)}, and no "
            "quantize_config.json for a file of another name. Download them into it."
        )
    listing = manifest.find(folder)
    tensors: dict[str, Any] = {}
    for name in files:
        shard: dict[str, Any]
        if blocks := listing.blocks_of(name):
            shard = read_checked(folder / name, blocks)
        else:
            read = read_safetensors if name.endswith(".safetensors") else read_pth
            shard = matching.without_rope_tables(read(folder / name))
        if repeated := shard.keys() & tensors.keys():
            raise CheckpointError(
                f"{folder / name} and another shard both hold {min(repeated)}, so they come from "
                "two different models. Download them again into an empty folder."
            )
        tensors |= shard
    return tensors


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
    settings = gptq_awq.read_completed(folder).section("quantization_config")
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
