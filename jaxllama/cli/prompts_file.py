"""Reads prompts from a file, each with its own options, or one from standard input."""

import dataclasses
import difflib
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from jaxllama.cli.cells import OPTION_TYPES, PROMPT_COLUMNS
from jaxllama.data.data_files import read_at_most, read_records
from jaxllama.data.record_shapes import as_prompt, is_alpaca, is_empty
from jaxllama.distributed import hosts
from jaxllama.errors import PromptError, error_context
from jaxllama.sampling.options import OPTIONS
from jaxllama.utils.checks import NOT_OFFERED, OTHER_NAMES
from jaxllama.utils.files import decode_text

MOST_PIPED_BYTES = 2**26

_LIMITS = ("max_gen_len", "max_length")
_INTEGERS = [n for n, kind in OPTION_TYPES.items() if kind in (int, int | None, tuple[int, ...])]
_STRUCTURED = ("choices", "json_schema", "tools", "template_args", "logit_bias")
_MEANINGS = {
    **{name: name for name in (*OPTIONS, "system")},
    **OTHER_NAMES,
    "num_samples": "the flag --num_samples",
}
_SPELLINGS = {name.replace("_", ""): meant for name, meant in _MEANINGS.items()}
# Data sets have keys such as `choice_a`, `templates` and `new_tokens`, so a key that only begins
# or ends like one of these options is no reason to refuse a file.
_LIKE_DATA = (*_STRUCTURED, "regex", "grammar", "tool_choice", "min_gen_len", "capture")
_NOT_OFFERED = {name.replace("_", "") for name in NOT_OFFERED}


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    prompt: dict[str, Any]  # `prompt` or `messages`, and options
    meta: dict[str, Any] = dataclasses.field(default_factory=dict)
    place: str | None = None  # for errors
    is_alpaca: bool = False


def read_prompts(path: Path, has_limit: bool = False) -> list[Entry]:
    """`has_limit` says that a flag gives max_gen_len."""
    # Exports have null for a gap, so it must cancel no flag. In a table, None was spelled "none".
    is_table = path.suffix.lower() in (".csv", ".tsv")
    lifted_by_none = _LIMITS if is_table else () if has_limit else ("max_gen_len",)
    entries = []
    checked: set[str] = set()  # most lines have the same keys
    for place, record in read_records(path, "prompt", "prompt", PROMPT_COLUMNS):
        with error_context(place):
            entry = _entry(record, place, lifted_by_none)
            for key, value in entry.meta.items():
                if key not in checked and not is_empty(value):
                    _check_own_key(key)
                    checked.add(key)
        entries.append(entry)
    return entries


def read_piped() -> Entry:
    return Entry({"prompt": hosts.from_first(_standard_input).removesuffix("\n")})


def _standard_input() -> str:
    if (data := read_at_most(sys.stdin.buffer, MOST_PIPED_BYTES)) is None:
        raise PromptError(
            f"Standard input is one prompt, and is over its limit of {MOST_PIPED_BYTES >> 20} MiB. "
            "Shorten it, or give many prompts with --prompts_file."
        )
    return decode_text(data, "Standard input", PromptError)


def _entry(record: Any, place: str, lifted_by_none: tuple[str, ...]) -> Entry:
    prompt, meta = as_prompt(record)
    for name in filter(meta.__contains__, OPTIONS):
        if name in _STRUCTURED and (is_empty(meta[name]) or meta[name] == "[]"):
            continue  # as a data set has it for a record with none
        value = meta.pop(name)
        # Tables export a gap as NaN or "".
        is_gap = is_empty(value) and (isinstance(value, float) or value == "")
        if name in _LIMITS and value == "none":
            prompt[name] = None
        elif not is_gap and (value is not None or name in lifted_by_none):
            prompt[name] = value
    for name in filter(prompt.__contains__, ("prompt", *_INTEGERS)):
        value = prompt[name]
        prompt[name] = list(map(_whole, value)) if isinstance(value, list) else _whole(value)
    return Entry(prompt, meta, place, is_alpaca(record))


def _whole(value: Any) -> Any:
    """Tables export a column of integers that has gaps as floats. Huge ones have lost digits."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _check_own_key(key: str) -> None:
    """Objects to a key that is another library's option, or a misspelling of ours."""
    letters = re.sub(r"[\s_-]", "", key.lower())
    if letters in _NOT_OFFERED:
        fix = "Remove it"
    elif (meant := _option_like(letters)) is None:
        return
    elif meant in _LIKE_DATA and not _is_slip(letters):
        warnings.warn(
            f"{key!r} is passed on under meta. If you meant the option, write {meant}.",
            stacklevel=1,
        )
        return
    else:
        fix = f"Use {meant}"
    raise PromptError(
        f"{key!r} is not an option. {fix}, or, if the key is your own, give it a name "
        "less like an option's."
    )


def _is_slip(letters: str) -> bool:
    """Whether it is an option but for a slip inside it. A name for data has another ending."""
    alike = [s for s in _SPELLINGS if abs(len(s) - len(letters)) < 2 and s[-1] == letters[-1]]
    return bool(difflib.get_close_matches(letters, alike, 1, cutoff=0.85)) or any(
        sorted(name) == sorted(letters) for name in _SPELLINGS
    )


def _option_like(letters: str) -> str | None:
    # These are ordinary names for data, which happen to be a letter or a word from an option.
    if letters in ("speed", "logprobs", "choice", "tool", "ntokens"):
        return None
    swapped = [
        name for name in _SPELLINGS if sorted(name) == sorted(letters) and name[0] == letters[0]
    ]
    close = swapped or difflib.get_close_matches(letters, _SPELLINGS, 1, cutoff=0.85)
    return _SPELLINGS[close[0]] if close else None
