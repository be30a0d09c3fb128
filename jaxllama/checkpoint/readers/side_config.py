"""AutoGPTQ's and AutoAWQ's own config files, from before config.json had a place for them."""

from pathlib import Path
from typing import Any

from jaxllama.checkpoint.config_file import ConfigFile, read_config_file

FILES = ("quantize_config.json", "quant_config.json")
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


def read_completed(folder: Path) -> ConfigFile:
    """config.json, whose quantization_config also holds what only the side file says."""
    with read_config_file(folder / "config.json") as config_file:
        stated = config_file.section("quantization_config").values
    if not (side := _read_side_file(folder)):
        return config_file
    method = str(side["quant_method"]).lower()
    if str(stated.get("quant_method", method)).lower() != method:
        return config_file
    return ConfigFile(config_file.values | {"quantization_config": side | stated})


def _read_side_file(folder: Path) -> dict[str, Any]:
    path = next((folder / name for name in FILES if (folder / name).exists()), None)
    if path is None:
        return {}
    with read_config_file(path) as side:
        values = {_OLD_KEYS.get(key, key): value for key, value in side.values.items()}
    is_awq = "w_bit" in side or "zero_point" in side or "version" in side
    return {"quant_method": "awq" if is_awq else "gptq"} | values
