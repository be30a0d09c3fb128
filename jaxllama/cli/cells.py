"""What the cells of a table's known columns mean. Each reader gives "" for a cell without value."""

import json
import re
import typing
from collections.abc import Callable
from typing import Any

from jaxllama.sampling.options import PROMPT_OPTIONS, Options
from jaxllama.utils import strict_json

_TRUTHS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}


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


def _truth(cell: str) -> bool:
    if cell.lower() not in _TRUTHS:
        raise ValueError("TRUE or FALSE")
    return _TRUTHS[cell.lower()]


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


_BY_TYPE: dict[Any, Callable[[str], Any]] = {
    int: _integer,
    int | None: _limit,
    float: _number,
    bool: _truth,
    tuple[int, ...]: _ids,
}
OPTION_TYPES = {name: typing.get_type_hints(Options)[name] for name in PROMPT_OPTIONS}

_SHARED: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("prompt", "instruction", "input", "context", "system", "system_prompt"), str),
    **dict.fromkeys(("messages", "conversations", "history", "tools"), _trimmed(_json)),
}
PROMPT_COLUMNS = {
    **_SHARED,
    **{name: _trimmed(_BY_TYPE.get(kind, _json)) for name, kind in OPTION_TYPES.items()},
    "stop": _stop,
    "tool_choice": _trimmed(_tool_choice),
    **dict.fromkeys(("regex", "grammar"), str),
}
EXAMPLE_COLUMNS = {
    **_SHARED,
    **dict.fromkeys(("text", "completion", "output", "response"), str),
    "special_in_messages": _trimmed(_truth),
}
