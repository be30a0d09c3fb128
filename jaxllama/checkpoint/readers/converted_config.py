"""The config.json of a converted folder, in each of its versions."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxllama.checkpoint import manifest
from jaxllama.checkpoint.config_file import ConfigFile, read_config_file
from jaxllama.checkpoint.families import FAMILIES
from jaxllama.config import Layer, ModelConfig, Rope, RopeScaling
from jaxllama.errors import CheckpointError

FORMAT_VERSION = 2
_NEW_IN_2 = (
    "family",
    "norm_after",
    "qk_norm",
    "qkv_bias",
    "embed_scale",
    "branch_scale",
    "attention_scale",
    "layer_pattern",
)


def describe(config: ModelConfig) -> dict[str, Any]:
    """In the oldest version that holds the model, so that older releases open what they can run."""
    fields = dataclasses.asdict(config)
    first = {name: value for name, value in fields.items() if name not in _NEW_IN_2}
    if _parse(ConfigFile(first | {"eos_ids": list(config.eos_ids)}), version=1) == config:
        return {"format_version": 1, "model": first}
    return {"format_version": 2, "model": fields}


def read_config(folder: Path) -> ModelConfig:
    with read_config_file(folder / "config.json") as config_file:
        version = config_file.size("format_version")
        if version > FORMAT_VERSION:
            raise CheckpointError(
                f"format_version is {version}, and this jaxllama reads up to {FORMAT_VERSION}. "
                "Upgrade jaxllama, or convert the model again."
            )
        try:
            return _parse(config_file.section("model"), version)
        except TypeError as e:  # an unknown or missing field
            raise CheckpointError(f"{e}. {manifest.ADVICE}") from None


def _parse(model: ConfigFile, version: int) -> ModelConfig:
    fields: dict[str, Any] = model.values | {"eos_ids": model.token_ids("eos_ids")}
    if version == 1:  # which had two families, and only OLMo had LayerNorm
        fields.setdefault("family", "olmo" if fields.get("norm") == "layer" else "llama")
    if str(family := fields.get("family")) not in FAMILIES:
        raise CheckpointError(
            f"family is {family!r:.60}, and this jaxllama knows {', '.join(FAMILIES)}. "
            "Upgrade jaxllama, or convert the model again."
        )
    if "layer_pattern" in model:
        fields["layer_pattern"] = tuple(_layer(**layer) for layer in fields["layer_pattern"])
    fields["rope_scaling"] = _scaling(model, "rope_scaling")
    return ModelConfig(**fields)


def _layer(rope: Any = "model", **others: Any) -> Layer:
    if isinstance(rope, dict):
        fields: dict[str, Any] = rope | {"scaling": _scaling(ConfigFile(rope), "scaling")}
        rope = Rope(**fields)
    return Layer(rope=rope, **others)


def _scaling(owner: ConfigFile, key: str) -> RopeScaling | None:
    return RopeScaling(**owner.section(key).values) if key in owner else None
