"""Rewrites a call in Python's notation, such as `add(a=1)`, as the JSON of other models."""

import re

_HEAD = re.compile(r"([\w.-]+)\(")
_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_PIECE = re.compile(rf"{_STRING}|(?P<key>[\w.-]+)\s*=|[\w.-]+|.", re.DOTALL)
_WORDS = {"True": "true", "False": "false", "None": "null"}
_QUOTES = {"\\'": "'", '"': '\\"'}


def rewritten_call(text: str, at: int) -> tuple[str, int] | None:
    """The JSON and the call's end. What is no plain value stays as it is, and so fails as JSON."""
    if not (head := _HEAD.match(text, at)):
        return None
    parts: list[str] = []
    for piece in _PIECE.finditer(text, head.end()):
        if piece[0] == ")":
            arguments = "".join(parts).rstrip().removesuffix(",")
            return f'{{"name": "{head[1]}", "arguments": {{{arguments}}}}}', piece.end()
        if piece["key"]:
            parts.append(f'"{piece["key"]}":')
        elif piece[0][0] in "'\"" and len(piece[0]) > 1:
            inside = re.sub(r'\\.|"', lambda found: _QUOTES.get(found[0], found[0]), piece[0][1:-1])
            parts.append(f'"{inside}"')
        else:
            parts.append(_WORDS.get(piece[0], piece[0]))
    return None
