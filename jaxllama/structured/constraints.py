"""Turns `choices`, `regex`, `json_schema` or `grammar` into one checked Lark grammar.

No tokenizer is needed until a request runs: see `matcher`.
"""

import dataclasses
import functools
import itertools
import json
import re
import weakref
from collections.abc import Iterator
from typing import Any

from jaxllama.errors import SettingError, error_context
from jaxllama.structured import backend, json_schema
from jaxllama.structured.backend import (
    MAX_DEFINITIONS,
    MAX_GRAMMAR_CHARACTERS,
    MAX_SYMBOLS,
    check_level,
    check_regex,
    check_size,
)
from jaxllama.structured.lark_writer import CanEnd, literal, never_ending
from jaxllama.structured.schema_grammar import write_schema
from jaxllama.utils.checks import brief
from jaxllama.utils.text import check_text

# The syntax of Lark.
_TOKEN = re.compile(
    r"""
    [ \t\r]+ | (?://|\#).*
    | "(?:\\.|[^"\\\n])*"i? | /(?:\\.|[^/\\])+/[imslux]*
    | ~\s*\d+(?:\s*\.\.\s*\d+)? | \{[\d\s,]*\} | -> | %?[\w-]+ | <[^\s<>]+> | [\s\S]
    """,
    re.VERBOSE,
)
_SPACES_AND_COMMENTS = (" ", "\t", "\r", "//", "#")  # how those tokens start
_OPTIONAL = re.compile(r"[?*]|[~{]\s*(0+\b|,).*", re.DOTALL)
_REPEATED = re.compile(r"\+|[~{]\s*\d.*", re.DOTALL)
_CLOSINGS = {"(": ")", "[": "]"}
_IGNORED_ATTRIBUTES = ("stop", "max_tokens", "temperature")


@dataclasses.dataclass(frozen=True)
class Constraint:
    """A grammar that a reply must match. `from_lark` caches them, with their compiled forms."""

    option: str  # the option that it came from, for errors
    lark: str = dataclasses.field(repr=False)

    @functools.cached_property
    def compiled(self) -> weakref.WeakKeyDictionary[Any, Any]:
        """llguidance's matcher for each vocabulary. Requests keep it, so no step compiles."""
        return weakref.WeakKeyDictionary()


def checked_constraint(**options: Any) -> Constraint | None:
    """From whichever of `choices`, `regex`, `json_schema` and `grammar` is set, if any."""
    given = [name for name in _WRITERS if options.get(name) is not None]
    if len(given) > 1:
        raise SettingError(
            f"{' and '.join(given)} cannot be combined. Give one of them.", field=given[0]
        )
    if not given:
        return None
    with error_context(option := given[0], field=option):
        lark = _WRITERS[option](options[option])
        return from_lark(option, lark)


@functools.lru_cache(maxsize=64)
def from_lark(option: str, lark: str) -> Constraint:
    """For a grammar that jaxllama wrote or checked. Refuses one that llguidance cannot follow."""
    lark = _with_schemas_written_out(lark) + backend.OPTIONS
    backend.validate(lark)
    return Constraint(option, lark)


def matches(constraint: Constraint, text: str) -> bool:
    """For a constraint without special tokens."""
    return backend.accepts(backend.compiled_for_bytes(constraint.lark), text)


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
    if backend.is_dead_end(lark):
        raise SettingError("No text can match it. Mend it.")
    return lark


def _checked_text(text: Any) -> str:
    if not isinstance(text, str):
        raise SettingError(f"Expected a string, got {brief(text)}.")
    check_size(len(text))
    check_text(text)
    return text


def _from_grammar(grammar: Any) -> str:
    """Refuses what llguidance would not honour, and checks each JSON schema in the grammar."""
    tokens = list(_checked_tokens(_checked_text(grammar)))
    definitions: dict[str, list[str]] = {}
    symbols = [token for token in tokens if not token.startswith(_SPACES_AND_COMMENTS)]
    check_size(len(symbols), MAX_SYMBOLS, "symbols")
    for line in _lines(symbols):
        if ":" in line and not line[0].startswith("%"):
            head, body = line[: line.index(":")], line[line.index(":") + 1 :]
            name, *attributes = [token for token in head if token not in ("?", "!")] or [""]
            for attribute in sorted(set(attributes).intersection(_IGNORED_ATTRIBUTES)):
                raise SettingError(f"{attribute}= in the rule {name} is not supported. Remove it.")
            definitions[name] = body
    check_size(len(definitions), MAX_DEFINITIONS, "definitions")
    # llguidance would follow a definition that only endless text could match.
    if endless := never_ending(definitions, lambda body, can_end: _ends(iter(body), can_end)):
        raise SettingError(
            f"Nothing can match {endless[-1]:.80}, because it recurses without end. Make the "
            "recursion optional."
        )
    return "".join(tokens)


def _with_schemas_written_out(grammar: str) -> str:
    """Replaces each checked `%json` with the rules that `schema_grammar` writes for it."""
    parts, size, objects = [], 0, itertools.count()
    for token, argument in _tokens(grammar):
        parts.append(write_schema(argument, objects) if token == "%json" else token + argument)
        check_size(size := size + len(parts[-1]), MAX_GRAMMAR_CHARACTERS, "characters as a grammar")
    return "".join(parts)


def _tokens(grammar: str) -> Iterator[tuple[str, str]]:
    """Each token of the grammar, with the JSON that follows it if it is `%json` or `%regex`."""
    at = 0
    while match := _TOKEN.match(grammar, at):
        token, at = match[0], match.end()
        if token in ("%json", "%regex"):
            start = len(grammar) - len(grammar[at:].lstrip())
            try:
                _, at = json.JSONDecoder().raw_decode(grammar, start)
            except (ValueError, RecursionError) as e:
                raise SettingError(f"{token} must be followed by JSON ({e}). Mend it.") from None
        yield token, grammar[match.end() : at]


def _checked_tokens(grammar: str) -> Iterator[str]:
    level = 0
    for token, argument in _tokens(grammar):
        level = max(0, level + (token in _CLOSINGS) - (token in _CLOSINGS.values()))
        check_level(level)
        if token.startswith("%") and token not in ("%json", "%regex", "%import", "%ignore"):
            raise SettingError(f"{brief(token)} is not supported. Remove it.")
        if token.startswith("<") and token.endswith(">"):
            raise SettingError(
                f"{brief(token)} names a token, and a grammar matches only text. Put it in quotes."
            )
        if token.startswith("/") and not token.startswith("//"):
            check_regex(token)
        if token == "~":
            raise SettingError("~ as negation can match broken UTF-8. Use [^…] in a regex.")
        if token == "%json":
            yield json_schema.as_lark(json.loads(argument.lstrip()))
        else:
            yield token + argument


def _lines(tokens: list[str]) -> list[list[str]]:
    """A line that starts with | belongs to the one before it."""
    lines: list[list[str]] = []
    is_new = True
    for token in tokens:
        if token != "\n":
            if not lines or (is_new and token != "|"):
                lines.append([])
            lines[-1].append(token)
        is_new = token == "\n"
    return lines


def _ends(tokens: Iterator[str], can_end: CanEnd) -> bool:
    """Whether some finite text matches the alternatives up to a closing bracket or the end."""
    alternatives: list[list[bool]] = [[]]
    for token in tokens:
        items = alternatives[-1]
        if token in _CLOSINGS.values():
            break
        if token == "|":
            alternatives.append([])
        elif token in _CLOSINGS:
            items.append(_ends(tokens, can_end) or token == "[")
        elif token == "->":
            next(tokens, None)
        elif _OPTIONAL.fullmatch(token):
            items[-1:] = [True]
        elif not _REPEATED.fullmatch(token):
            items.append(can_end(token))
    return any(map(all, alternatives))


_WRITERS = {
    "choices": _from_choices,
    "regex": _from_regex,
    "json_schema": lambda schema: f"start: {json_schema.as_lark(schema)}",
    "grammar": _from_grammar,
}
