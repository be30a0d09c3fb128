"""Reads prompts from a file, each with its own options, or one from standard input.

It also says how the cells of a table are parsed, for prompts and for training examples.
"""

import dataclasses
import difflib
import json
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxllama.data.data_files import read_at_most, read_records
from jaxllama.data.dataset_formats import as_prompt, is_alpaca
from jaxllama.distributed import hosts
from jaxllama.errors import PromptError, error_context
from jaxllama.sampling.options import OPTIONS, PROMPT_OPTIONS, REASONING_OPTIONS
from jaxllama.utils import strict_json
from jaxllama.utils.checks import NOT_OFFERED, OTHER_NAMES, is_empty
from jaxllama.utils.files import decode_text

MOST_PIPED_BYTES = 2**26

# These three are ordinary names for data, and no record could set them as options.
_OPTIONS = [name for name in OPTIONS if name not in ("progress", "defaults", "cache_salt")]
_LIMITS = ("max_gen_len", "max_length")
_INTEGERS = ["stop_token_ids", *(n for n in PROMPT_OPTIONS if OPTIONS[n].type in (int, int | None))]
_STRUCTURED = ("choices", "json_schema", "tools", "template_args", "logit_bias")
# Each name that a misspelt key may stand for, without underscores, and what to write for it.
_MEANT = {
    name.replace("_", ""): meant
    for name, meant in {
        **{name: name for name in (*_OPTIONS, "system")},
        **OTHER_NAMES,
        "num_samples": "the flag --num_samples",
    }.items()
}
_NOT_OFFERED = {name.replace("_", "") for name in NOT_OFFERED}
# Ordinary names for data, which happen to be a letter or a word from an option.
_DATA_KEYS = ("speed", "logprobs", "choice", "tool", "ntokens")
# Data sets have keys such as `choice_a`, `templates` and `new_tokens`, so a key that only begins
# or ends like one of these options is no reason to refuse a file.
_LIKE_DATA = (
    *(*_STRUCTURED, *REASONING_OPTIONS),
    *("regex", "grammar", "tool_choice", "min_gen_len", "capture"),
)
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}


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
    nullable = _LIMITS if is_table else () if has_limit else ("max_gen_len",)
    entries = []
    checked: set[str] = set()  # most lines have the same keys
    for place, record in read_records(path, "prompt", "prompt", PROMPT_COLUMNS):
        with error_context(place):
            entry = _entry(record, place, nullable)
            for key, value in entry.meta.items():
                if key not in checked and not is_empty(value):
                    _check_meta_key(key)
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


def _entry(record: Any, place: str, nullable: tuple[str, ...]) -> Entry:
    prompt, meta = as_prompt(record)
    for name in filter(meta.__contains__, _OPTIONS):
        if name in _STRUCTURED and (is_empty(meta[name]) or meta[name] == "[]"):
            continue  # as a data set has it for a record with none
        value = meta.pop(name)
        # Tables export a gap as NaN or "".
        is_gap = is_empty(value) and (isinstance(value, float) or value == "")
        if name in _LIMITS and value == "none":
            prompt[name] = None
        elif not is_gap and (value is not None or name in nullable):
            prompt[name] = value
    for name in filter(prompt.__contains__, ("prompt", *_INTEGERS)):
        value = prompt[name]
        prompt[name] = list(map(_whole, value)) if isinstance(value, list) else _whole(value)
    return Entry(prompt, meta, place, is_alpaca(record))


def _whole(value: Any) -> Any:
    """Tables export a column of integers that has gaps as floats. Huge ones have lost digits."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _check_meta_key(key: str) -> None:
    """Refuses a key of `meta` that is another library's option, or a misspelling of ours."""
    letters = re.sub(r"[\s_-]", "", key.lower())
    # To difflib, `sede` is no closer to `seed` than `step` is to `stop`, so swaps are found apart.
    swapped = [
        name for name in _MEANT if name[0] == letters[:1] and sorted(name) == sorted(letters)
    ]
    close = swapped or difflib.get_close_matches(letters, _MEANT, 1, cutoff=0.85)
    if letters in _NOT_OFFERED:
        fix = "Remove it"
    elif not close or letters in _DATA_KEYS:
        return
    else:
        meant = _MEANT[close[0]]
        is_typo = letters[-1] == close[0][-1] and abs(len(letters) - len(close[0])) < 2
        if meant in _LIKE_DATA and not (swapped or is_typo):
            message = f"{key!r} is passed on under meta. If you meant the option, write {meant}."
            warnings.warn(message, stacklevel=1)
            return
        fix = f"Use {meant}"
    raise PromptError(
        f"{key!r} is not an option. {fix}, or, if the key is your own, give it a name "
        "less like an option's."
    )


# Each function below parses a cell. It gives "" for one without a value, and its ValueError says
# what the cell must be.


def _trimmed(read: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda cell: read(cell.strip()) if cell.strip() else ""


def _integer(cell: str) -> int:
    # 1.000 may be one or a thousand, and 1.2E+11 is a seed whose digits a spreadsheet has lost.
    if not (match := re.fullmatch(r"([+-]?[0-9]{1,30})([.,]00?)?", cell)):
        raise ValueError("a whole number in plain digits, such as 1000")
    return int(match[1])


def _limit(cell: str) -> int | str | None:
    if cell.lower() == "null":  # as databases export a gap
        return ""
    return None if cell.lower() == "none" else _integer(cell)


def _number(cell: str) -> float:
    is_number = re.fullmatch(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?", cell)
    if not is_number or re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", cell):
        raise ValueError("a plain number, such as 0.7")
    return float(cell.replace(",", "."))


def _boolean(cell: str) -> bool:
    if cell.lower() not in _BOOLEANS:
        raise ValueError("TRUE or FALSE")
    return _BOOLEANS[cell.lower()]


def _json(cell: str) -> Any:
    try:
        return json.loads(cell, object_pairs_hook=strict_json.marking_repeats)
    except (ValueError, RecursionError) as e:
        raise ValueError(f"JSON, with double quotes around its strings ({e})") from None


def _stop(cell: str) -> Any:
    if re.match(r"""\s*\[\s*["'\]]""", cell):  # unlike a string such as [INST]
        return _json(cell)
    # A backslash may be meant as itself, and spaces or NULL as an empty cell.
    if re.search(r"\\[nt]", cell) or cell.strip(" ").lower() in ("", "null", "none", "nan"):
        raise ValueError(r'a JSON list such as ["\n", " "], to be unambiguous')
    return cell


def _ids(cell: str) -> Any:
    return _json(cell) if cell.startswith("[") else _integer(cell)


def _tool_choice(cell: str) -> Any:
    return _json(cell) if cell.startswith("{") else cell


def _text_or_turns(cell: str) -> Any:
    """Other JSON is text to learn. Turns in Python's quotes, as pandas writes them, are refused."""
    if not re.match(r"\s*\[\s*{", cell):
        return cell
    keys = set(re.findall(r"""["'](\w+)["']\s*:""", cell))
    is_turns = ("role" in keys and keys & {"content", "tool_calls"}) or {"from", "value"} <= keys
    return _json(cell) if is_turns else cell


_BY_TYPE: dict[Any, Callable[[str], Any]] = {
    int: _trimmed(_integer),
    int | None: _trimmed(_limit),
    float: _trimmed(_number),
    bool: _trimmed(_boolean),
    str | None: str,
}
_SHARED: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("prompt", "instruction", "input", "context", "system", "system_prompt"), str),
    **dict.fromkeys(("messages", "conversations", "history", "tools"), _trimmed(_json)),
}
PROMPT_COLUMNS = {
    **_SHARED,
    **{name: _BY_TYPE.get(OPTIONS[name].type, _trimmed(_json)) for name in PROMPT_OPTIONS},
    "stop": _stop,
    "stop_token_ids": _trimmed(_ids),
    "tool_choice": _trimmed(_tool_choice),
}
EXAMPLE_COLUMNS = {
    **_SHARED,
    **dict.fromkeys(("text", "output", "response"), str),
    **dict.fromkeys(("prompt", "completion", "chosen", "rejected"), _text_or_turns),
    **dict.fromkeys(("chat_template_kwargs", "template_args"), _trimmed(_json)),
    "special_in_messages": _trimmed(_boolean),
}
