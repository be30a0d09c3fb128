"""A place in a text that is still being generated.

A parser that reads through a `Cursor` is written as if it had the whole text. It is a generator,
which yields where it needs more, so each token continues it and nothing is read again.
"""

import io
import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from jaxllama.utils.text import any_of, partial_match_length

T = TypeVar("T")
Reading = Generator[None, None, T]

_WINDOW = 256  # characters that are searched at once: more than any marker has
_NO_SPACE = re.compile(r"\S")


class Cursor:
    """`at` may be set back, to read a stretch in another way."""

    def __init__(self) -> None:
        self.at, self.length, self.has_ended = 0, 0, False
        self._text = io.StringIO(newline="")  # adding to a string would copy it

    def add(self, text: str) -> None:
        self._text.seek(self.length)
        self.length += self._text.write(text)

    def text(self, start: int, end: int) -> str:
        self._text.seek(start)
        return self._text.read(end - start)

    def since(self, start: int) -> str:
        return self.text(start, self.at)

    def sees(self, text: str) -> Reading[bool]:
        """Whether the text comes next."""
        while (seen := self.text(self.at, self.at + len(text))) != text:
            if self.has_ended or not text.startswith(seen):
                return False
            yield
        return True

    def takes(self, text: str) -> Reading[bool]:
        """Moves past the text, if it comes next."""
        if is_next := (yield from self.sees(text)):
            self.at += len(text)
        return is_next

    def expect(self, marker: str) -> Reading[None]:
        """Moves past the marker, or raises ValueError. Any white space may stand before it, or in
        place of its own."""
        for word in marker.split():
            yield from self.skip_space()
            if not (yield from self.takes(word)):
                raise ValueError(f"expected {word}")

    def skip_space(self) -> Reading[str]:
        """Returns the next character, or "" at the end."""
        return self.to(_NO_SPACE)

    def up_to(self, character: re.Pattern[str]) -> Reading[str]:
        """Moves like `to`, and returns what it has passed."""
        start = self.at
        yield from self.to(character)
        return self.since(start)

    def to_any(self, markers: Collection[str]) -> Reading[str]:
        return self.to(any_of(markers), markers)

    def to(self, pattern: re.Pattern[str], markers: Collection[str] = ()) -> Reading[str]:
        """Moves to the next match and returns it, or to the end and returns "". The pattern is for
        one character, or for the `markers`. It waits before the possible start of a match."""
        while True:
            window = self.text(self.at, self.at + _WINDOW)
            if found := pattern.search(window):
                self.at += found.start()
                return found[0]
            is_last = self.at + len(window) == self.length
            if is_last and self.has_ended:
                self.at = self.length
                return ""
            self.at += len(window) - partial_match_length(window, markers)
            if is_last:
                yield

    def echoing(self, reading: Reading[T], echo: Callable[[str], None]) -> Reading[T]:
        """Whenever `reading` waits, `echo` gets what it has passed since it last did."""
        start = self.at
        while True:
            try:
                next(reading)
            except StopIteration as done:
                echo(self.since(start))
                result: T = done.value
                return result
            echo(self.since(start))
            start = self.at
            yield
