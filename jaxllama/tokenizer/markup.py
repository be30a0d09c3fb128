"""Keeps what a user or a tool says from becoming the tokens that mark a chat's turns.

A template joins its own text and theirs into one string. So a mark goes into each token's spelling
in their turns, and shows afterwards which spellings are theirs.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jaxllama.tokenizer.chat import Message
from jaxllama.tokenizer.vocabulary import Literals, any_of

# The program or the model wrote these turns.
_TRUSTED_ROLES = ("system", "developer", "assistant")
# Digits, which no filter of a template escapes, trims or capitalises. The ends differ from the
# rest, so that digits beside a mark cannot shift it.
MARK = f"8{secrets.randbits(96):o}9"


class Text(NamedTuple):
    """A text to encode, with the spellings in it that must not become tokens."""

    text: str
    literals: Literals = {}  # noqa: RUF012


class Markup:
    def __init__(self, spellings: Collection[str]) -> None:
        self._spellings = any_of(spellings)
        # The next part or turn could finish a spelling that a text ends with the beginning of.
        self._beginnings = {s[:length] for s in spellings for length in range(1, len(s))}
        self._longest = max(map(len, spellings), default=0)

    def all_literal(self, text: str) -> Text:
        return Text(text, {match.start(): match[0] for match in self._spellings.finditer(text)})

    def marked(self, message: Message) -> Message:
        if message["role"] in _TRUSTED_ROLES:
            return message
        return {**self.with_marks(message), "role": message["role"]}

    def unmarked(self, rendered: str) -> Text:
        *before_marks, last = rendered.split(MARK)
        text, literals, end = "".join([*before_marks, last]), {}, 0
        for stretch in before_marks:
            end += len(stretch)
            if match := self._spellings.match(text, end - 1):
                literals[match.start()] = match[0]
        return Text(text, literals)

    def with_marks(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self.with_marks(key): self.with_marks(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.with_marks(item) for item in value]
        if not isinstance(value, str):
            return value
        starts = set(self.all_literal(value).literals)
        end = len(value.rstrip())
        tail = range(max(0, end - self._longest), end)
        starts.update(start for start in tail if value[start:end] in self._beginnings)
        # After the first character, where the template's own search for the spelling misses it.
        cuts = [start + 1 for start in sorted(starts)]
        return MARK.join(value[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))


def is_markup(spelling: str, template: str) -> bool:
    """Whether an added token marks a chat's parts, unlike a comma or a run of spaces."""
    if re.fullmatch(r"<[|｜].+[|｜]>", spelling):  # a template may join these from a role's name
        return True
    return spelling in template and bool(re.fullmatch(r"<.+>|\[.+\]", spelling))
