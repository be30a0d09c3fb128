"""The sampling that a request gets unless it says otherwise."""

import warnings
from pathlib import Path
from typing import Any

from jaxllama.checkpoint.generation_config import (
    GENERATION_CONFIG,
    SAMPLING_OPTIONS,
    read_generation_config,
)
from jaxllama.errors import blaming
from jaxllama.sampling.options import Options

_OPENAIS = {"temperature": 1.0, "top_p": 1.0}
# Settings of transformers that would change a result, with the value at which each is off.
_NOT_APPLIED = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}


def sampling_defaults(folder: Path | None) -> dict[str, Any]:
    """Options from the model's generation_config.json, over OpenAI's defaults."""
    if folder is None:
        return dict(_OPENAIS)
    path = folder / GENERATION_CONFIG
    values = read_generation_config(folder)
    stated = {key: value for key, value in values.items() if value is not None}
    advised = {ours: stated[key] for key, ours in SAMPLING_OPTIONS.items() if key in stated}
    options = _OPENAIS | advised
    if stated.get("do_sample") is False:
        options["temperature"] = 0.0
    with blaming(str(path)):
        Options().updated(options)
    if unused := [key for key, off in _NOT_APPLIED.items() if stated.get(key, off) != off]:
        warnings.warn(
            f"{path} sets {', '.join(unused)}, which the server does not apply.", stacklevel=1
        )
    return options
