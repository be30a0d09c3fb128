"""The sampling that a model's makers advise, which the server takes as its defaults."""

from pathlib import Path
from typing import Any

from jaxllama.files import read_json

GENERATION_CONFIG = "generation_config.json"
# transformers' name for each, and ours. `do_sample` is no option here: it decides the temperature.
SAMPLING_OPTIONS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_gen_len",
}


def read_generation_config(folder: Path) -> dict[str, Any]:
    path = folder / GENERATION_CONFIG
    return read_json(path) if path.exists() else {}


def stated_sampling(folder: Path) -> dict[str, Any]:
    stated = read_generation_config(folder)
    return {key: stated[key] for key in ("do_sample", *SAMPLING_OPTIONS) if key in stated}
