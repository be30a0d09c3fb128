"""Reads Lark: checks a user's for what llguidance would not honour, and writes out `%json`."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from jaxllama.errors import SettingError
from jaxllama.structured import json_schema, schema_grammar
from jaxllama.structured.grammar_limits import (
    MOST_GRAMMAR_CHARACTERS,
    MOST_SYMBOLS,
    CanEnd,
    check_ending,
    check_level,
    check_regex,
    check_size,
)
from jaxllama.utils.checks import brief

_TOKEN = re.compile(
    r"""
    (?P<skipped> [ \t\r]+ | (?://|\#).* )
    | "(?:\\.|[^"\\\n])*"i? | /(?:\\.|[^/\\])+/[imslux]*
    | ~\s*\d+(?:\s*\.\.\s*\d+)? | \{[\d\s,]*\} | -> | %?[\w-]+ | <[^\s<>]+> | [\s\S]
    """,
    re.VERBOSE,
)
_OPTIONAL = re.compile(r"[?*]|[~{]\s*(0+\b|,).*", re.DOTALL)
_REPEATED = re.compile(r"\+|[~{]\s*\d.*", re.DOTALL)
_CLOSINGS = {"(": ")", "[": "]"}
_IGNORED_ATTRIBUTES = ("stop", "max_tokens", "temperature")


def checked(grammar: str) -> str:
    """The grammar, with each of its JSON schemas checked."""
    tokens = list(_tokens(grammar))
    definitions: dict[str, list[str]] = {}
    symbols = [token for token, counts in tokens if counts]
    check_size(len(symbols), MOST_SYMBOLS, "symbols")
    for line in _lines(symbols):
        if ":" in line and not line[0].startswith("%"):
            head, body = line[: line.index(":")], line[line.index(":") + 1 :]
            name, *attributes = [token for token in head if token not in ("?", "!")] or [""]
            for attribute in sorted(set(attributes).intersection(_IGNORED_ATTRIBUTES)):
                raise SettingError(f"{attribute}= in the rule {name} is not supported. Remove it.")
            definitions[name] = body
    check_ending(definitions, lambda body, can_end: _ends(iter(body), can_end))
    return "".join(token for token, _ in tokens)


def with_schemas_written_out(grammar: str) -> str:
    """Of a checked grammar. llguidance's own `%json` would forbid most of JSON's escapes."""
    pieces, at, size, objects = [], 0, 0, itertools.count()
    while match := _TOKEN.match(grammar, at):
        token, at = match[0], match.end()
        if token in ("%json", "%regex"):
            _, at = _json_after(match)
            given = grammar[match.end() : at]
            token = schema_grammar.written(given, objects) if token == "%json" else token + given
        check_size(size := size + len(token), MOST_GRAMMAR_CHARACTERS, "characters as a grammar")
        pieces.append(token)
    return "".join(pieces)


def _json_after(match: re.Match[str]) -> tuple[Any, int]:
    """Its value and its end."""
    start = len(match.string) - len(match.string[match.end() :].lstrip())
    try:
        return json.JSONDecoder().raw_decode(match.string, start)
    except (ValueError, RecursionError) as e:
        raise SettingError(f"{match[0]} must be followed by JSON ({e}). Mend it.") from None


def _tokens(grammar: str) -> Iterator[tuple[str, bool]]:
    """Each piece of the text, and whether it is more than a space or a comment."""
    at = level = 0
    while match := _TOKEN.match(grammar, at):
        token, at = match[0], match.end()
        level = max(0, level + (token in _CLOSINGS) - (token in _CLOSINGS.values()))
        check_level(level)
        if token in ("%json", "%regex"):
            value, at = _json_after(match)
            token = json_schema.as_lark(value) if token == "%json" else grammar[match.start() : at]
        elif token.startswith("%") and token not in ("%import", "%ignore"):
            raise SettingError(f"{brief(token)} is not supported. Remove it.")
        elif token.startswith("<") and token.endswith(">"):
            raise SettingError(
                f"{brief(token)} names a token, and a grammar matches only text. Put it in quotes."
            )
        elif token.startswith("/") and not match["skipped"]:
            check_regex(token)
        elif token == "~":
            raise SettingError("~ as negation can match broken UTF-8. Use [^…] in a regex.")
        yield token, not match["skipped"]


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
    """Reads alternatives up to a closing bracket or the end."""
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
