"""What a reply's text must match, checked and written as a grammar for llguidance.

No tokenizer is needed until a row runs: see `matching`.
"""

import dataclasses
import functools
import json
import weakref
from typing import Any

from jaxllama.errors import SettingError, error_context
from jaxllama.structured import compiling, lark_grammar
from jaxllama.structured import json_schema as schemas
from jaxllama.structured.grammar_limits import check_regex, check_size
from jaxllama.utils.checks import brief
from jaxllama.utils.text import check_text


@dataclasses.dataclass(frozen=True)
class Constraint:
    """`from_lark` gives the same one for a grammar that it has seen lately."""

    option: str  # the one that it came from, for messages
    lark: str = dataclasses.field(repr=False)

    @functools.cached_property
    def compiled(self) -> weakref.WeakKeyDictionary[Any, Any]:
        """By vocabulary. It lasts as long as any request does, so no row compiles in a step."""
        return weakref.WeakKeyDictionary()


def checked_constraint(**options: Any) -> Constraint | None:
    """From whichever of `choices`, `regex`, `json_schema` and `grammar` is set, if any."""
    given = [name for name in CONSTRAINT_WRITERS if options.get(name) is not None]
    if len(given) > 1:
        raise SettingError(f"{' and '.join(given)} cannot be combined. Give one of them.")
    if not given:
        return None
    with error_context(option := given[0]):
        lark = CONSTRAINT_WRITERS[option](options[option])
        return from_lark(option, lark)


@functools.lru_cache(maxsize=64)
def from_lark(option: str, lark: str) -> Constraint:
    """For a grammar that jaxllama wrote or has read. Refuses one that llguidance cannot follow."""
    lark = lark_grammar.with_schemas_written_out(lark) + compiling.OPTIONS
    compiling.check(lark)
    return Constraint(option, lark)


def matches(constraint: Constraint, text: str) -> bool:
    """For one that names no token."""
    state = compiling.compiled_for_bytes(constraint.lark)
    return bool(state.consume_tokens(list(text.encode())) and state.is_accepting())


def literal(text: str) -> str:
    """As a Lark string, which is JSON's but for having to escape DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _from_choices(choices: Any) -> str:
    if not isinstance(choices, list | tuple) or not choices:
        raise SettingError(f'Give a list of strings, such as ["yes", "no"], got {brief(choices)}.')
    size = 0
    for choice in choices:
        size += len(_checked_text(choice)) + 1
        check_size(size)
    # As one terminal they are one automaton, however many there are.
    return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, dict.fromkeys(choices)))}"


def _from_regex(regex: Any) -> str:
    check_regex(_checked_text(regex))
    return _regex_grammar(regex)


@functools.lru_cache(maxsize=64)
def _regex_grammar(regex: str) -> str:
    from llguidance import regex_to_lark

    lark = f"start: /{regex_to_lark(regex, 'dws') or '(?:)'}/"
    if compiling.is_dead_end(lark):
        raise SettingError("No text can match it. Mend it.")
    return lark


def _checked_text(text: Any) -> str:
    if not isinstance(text, str):
        raise SettingError(f"Expected a string, got {brief(text)}.")
    check_size(len(text))
    check_text(text)
    return text


CONSTRAINT_WRITERS = {
    "choices": _from_choices,
    "regex": _from_regex,
    "json_schema": lambda schema: f"start: {schemas.as_lark(schema)}",
    "grammar": lambda grammar: lark_grammar.checked(_checked_text(grammar)),
}
