"""Checks of a user's arguments, and `option`, which declares one with its default, help and check.

An error names the setting, the value and a way out.
"""

import dataclasses
import difflib
import functools
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxllama.errors import Error, SettingError

T = TypeVar("T")
Check = Callable[[str, Any], Any]  # takes a name and a value, and returns the value to keep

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
NOT_OFFERED = ("min_length", "num_beams", "typical_p", "no_repeat_ngram_size", "length_penalty")


def brief(value: Any) -> str:
    """A value for a message, however long or deep it is."""
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 60
    shortener.maxlevel = 3
    return f"{shortener.repr(value):.120}"


def is_empty(value: Any) -> bool:
    """Whether a value is what tables put where a record has none."""
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def checked_integer(name: str, value: Any, least: int, most: int = 2**64 - 1) -> int:
    if not is_integer(value) or int(value) < least:
        raise SettingError(f"{name} must be a whole number, {least} or more, got {brief(value)}.")
    if int(value) > most:
        raise SettingError(f"{name} is over its limit of {most:,}. Lower it.")
    return int(value)


def check_number(name: str, value: Any, low: float, high: float, hint: str) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not low <= value <= min(high, 1e30):
        bounds = f"finite and {low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        raise SettingError(f"{name} must be {bounds} ({hint}), got {brief(value)}.")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise SettingError(f"{name} must be true or false, got {brief(value)}.")
    return bool(value)


def integer(least: int, most: int = 2**64 - 1) -> Check:
    return functools.partial(checked_integer, least=least, most=most)


def number(low: float, high: float, hint: str) -> Check:
    return functools.partial(check_number, low=low, high=high, hint=hint)


@dataclasses.dataclass(frozen=True)
class Option:
    """What a dataclass says of one option. Flags, table columns and docstrings are made from it."""

    name: str
    type: Any
    default: Any
    help: str
    check: Check | None  # without one, the value is checked where it is used
    per_call: bool  # the prompts of one call cannot differ in it

    def checked(self, value: Any, alias: str | None = None) -> Any:
        """An error calls the option `alias`, if the user knows it by that name."""
        if value is self.default or (value is None and self.type == int | None):
            return value
        check = check_flag if self.type in (bool, bool | None) else self.check
        try:
            return check(alias or self.name, value) if check else value
        except Error as e:
            e.field = self.name
            raise


def option(default: T, help: str, check: Check | None = None, *, per_call: bool = False) -> T:
    """A field of a dataclass of options, whose `__post_init__` calls `check_options`."""
    metadata = {"default": default, "help": help, "check": check, "per_call": per_call}
    if isinstance(default, dict):  # which a dataclass takes only from a factory
        return dataclasses.field(default_factory=lambda: default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


@functools.cache
def declared_options(options: Any) -> dict[str, Option]:
    """The fields of the dataclass `options` that `option` made, by name."""
    fields = [field for field in dataclasses.fields(options) if field.metadata]
    return {f.name: Option(f.name, f.type, **f.metadata) for f in fields}


def check_options(options: Any) -> None:
    for name, declared in declared_options(options.__class__).items():
        object.__setattr__(options, name, declared.checked(getattr(options, name)))


def check_names(options: Any, names: Iterable[Any], of_one_prompt: bool = False) -> None:
    """Refuses a name that the dataclass `options` lacks, or that one prompt cannot set."""
    declared = declared_options(options)
    for name in names:
        if name not in declared:
            known = [n for n, each in declared.items() if not (of_one_prompt and each.per_call)]
            raise _no_such_option(name, known)
        if of_one_prompt and declared[name].per_call:
            message = f"{name} holds for a whole call. Pass it beside the prompts."
            raise SettingError(message, field=name)


def _no_such_option(name: Any, known: Sequence[str]) -> SettingError:
    if name in OTHER_NAMES or name in NOT_OFFERED:
        close = [ours for ours in known if ours == OTHER_NAMES.get(name)]
    else:
        close = difflib.get_close_matches(str(name), known, 1)
    fix = f"Did you mean {close[0]}?" if close else f"Use {', '.join(known)}."
    return SettingError(f"There is no option {brief(name)}. {fix}", field=str(name))
