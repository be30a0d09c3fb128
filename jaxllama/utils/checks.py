"""Checks of a user's arguments, whose errors name the setting, the value and a way out."""

import difflib
import math
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxllama.errors import SettingError

# What other libraries call our options. A likeness of spelling would lead to the wrong one.
OTHER_NAMES = {
    "max_tokens": "max_gen_len",
    "max_new_tokens": "max_gen_len",
    "max_completion_tokens": "max_gen_len",
    "max_gen_length": "max_gen_len",
    "max_gen_toks": "max_gen_len",
    "n_predict": "max_gen_len",
    "num_predict": "max_gen_len",
    "min_tokens": "min_gen_len",
    "min_new_tokens": "min_gen_len",
    "response_format": "json_schema",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
    "max_len": "max_length",
    "temp": "temperature",
    "do_sample": "temperature",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "eos_token_id": "stop_token_ids",
    "logits_processors": "logits_processor",
}
# Other libraries' options for which we have none.
NOT_OFFERED = (
    "min_length",
    "num_beams",
    "typical_p",
    "no_repeat_ngram_size",
    "length_penalty",
)


def brief(value: Any) -> str:
    """A value for a message, however long or deep it is."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 60
    shortener.maxlevel = 3
    return f"{shortener.repr(value):.120}"


def no_such_option(name: Any, known: Sequence[str]) -> SettingError:
    if name in OTHER_NAMES or name in NOT_OFFERED:
        close = [ours for ours in known if ours == OTHER_NAMES.get(name)]
    else:
        close = difflib.get_close_matches(str(name), known, 1)
    fix = f"Did you mean {close[0]}?" if close else f"Use {', '.join(known)}."
    return SettingError(f"There is no option {brief(name)}. {fix}")


def checked_integer(name: str, value: Any, least: int, most: int = 2**64 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number, {least} or more, got {brief(value)}.")
    if int(value) > most:
        raise SettingError(f"{name} is over its limit of {most:,}. Lower it.")
    return int(value)


def check_number(name: str, value: Any, low: float, high: float, hint: str) -> None:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not low <= value <= min(high, 1e30):
        bounds = f"finite and {low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        raise SettingError(f"{name} must be {bounds} ({hint}), got {brief(value)}.")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise SettingError(f"{name} must be true or false, got {brief(value)}.")
