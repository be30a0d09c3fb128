"""Enforces `uniqueItems`, which no grammar can, by a second grammar for each item of the array.

The schema's grammar marks such an array, its items and its commas as captures. After a comma, a
token must also fit the grammar of an item that is none of the earlier ones. Items are scalars, so
these arrays do not nest.
"""

import contextlib
import copy
import functools
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxllama.errors import SettingError
from jaxllama.structured.backend import OPTIONS, compiled
from jaxllama.structured.json_schema import normalized
from jaxllama.structured.schema_grammar import SET_COMMA, SET_ITEM, SET_START, write_schema

# A token that runs on from a comma into a value would be chosen before that value's grammar exists.
_PAST_A_COMMA = re.compile(rb', ?(?:".|-?[0-9]|true|false|null)', re.DOTALL)


class _Place(NamedTuple):
    """What is known after some tokens."""

    before: "_Place | None" = None  # a token earlier
    items: tuple[str, ...] = ()  # the JSON of the latest array's items
    schemas: tuple[str, ...] = ()  # between a comma and the end of an item: what it may fit
    start: int = 0  # in the text, of the latest item
    end: int = 0  # of the text
    steps: int = 0  # of llguidance's, which the last token became


class SetVocabulary:
    """`tokens` are the bytes of each of the tokenizer's tokens, and `encode` spells any bytes."""

    def __init__(
        self, tokenizer: Any, tokens: Sequence[bytes], encode: Callable[[bytes], list[int]]
    ) -> None:
        self.tokenizer, self.tokens, self.encode = tokenizer, tokens, encode

    def compiled(self, lark: str) -> Any:
        """llguidance's matcher for the grammar, or one like it if that has `uniqueItems`."""
        state = compiled(lark, self.tokenizer)
        return _SetMatcher(state, self) if SET_START in lark else state

    @functools.cached_property
    def usable(self) -> np.ndarray:
        """A bitmask, as bytes."""
        return np.packbits([not _PAST_A_COMMA.search(t) for t in self.tokens], bitorder="little")


class _SetMatcher:
    """Has the methods of llguidance's matcher that `Matcher` calls, through `RecoveringMatcher`."""

    def __init__(self, state: Any, vocabulary: SetVocabulary) -> None:
        self._state, self._vocabulary = state, vocabulary
        self._place, self._text, self._n_captures = _Place(), bytearray(), 0
        self._item: tuple[Any, Any] = None, None  # the latest item's grammar, and what it is for

    def is_accepting(self) -> bool:
        return bool(self._state.is_accepting())

    def is_error(self) -> bool:
        return bool(self._state.is_error())

    def get_error(self) -> str:
        return str(self._state.get_error())

    def deep_copy(self) -> "_SetMatcher":
        twin = copy.copy(self)
        twin._state, twin._text = self._state.deep_copy(), self._text.copy()
        return twin

    def compute_bitmask(self) -> bytes:
        mask = np.frombuffer(self._state.compute_bitmask(), np.uint8).copy()
        mask[: len(self._vocabulary.usable)] &= self._vocabulary.usable
        if self._place.schemas:
            item = self._in_item()
            mask &= np.frombuffer(item.compute_bitmask(), np.uint8) if item else 0
        return mask.tobytes()

    def validate_tokens(self, tokens: list[int]) -> int:
        (token,) = tokens
        if _PAST_A_COMMA.search(self._vocabulary.tokens[token]):
            return 0
        if self._place.schemas and not ((item := self._in_item()) and item.validate_tokens(tokens)):
            return 0
        return int(self._state.validate_tokens(tokens))

    def consume_tokens(self, tokens: list[int]) -> bool:
        return all(map(self.consume_token, tokens))

    def consume_token(self, token: int) -> bool:
        tokens, steps = self._vocabulary.tokens, [token]
        if b"[" in tokens[token] and not tokens[token].startswith(b"\xff"):  # which is no text
            steps = self._vocabulary.encode(tokens[token])  # to see at which byte an array begins
        _, items, schemas, start, *_ = self._place
        for step in steps:
            if not self._state.consume_token(step):
                return False
            data, item_start = tokens[step], start
            self._text += data
            # A rollback takes no capture back, and spoils the bytes of the next one.
            captures = self._state.get_captures()
            for name, _ in captures[self._n_captures :]:
                if name == SET_START:  # which may be reported only with the next byte
                    items, schemas = (), ()
                    start = item_start = len(self._text) - len(data.removeprefix(b"["))
                elif name == SET_ITEM:
                    text = self._text[item_start:].decode(errors="replace").lstrip()
                    items, schemas = (*items, text[: json.JSONDecoder().raw_decode(text)[1]]), ()
                elif name.startswith(SET_COMMA):  # several, if the array may be one of several sets
                    schemas = (*schemas, name.removeprefix(SET_COMMA))
                    start = self._text.rindex(b",") + 1
            self._n_captures = len(captures)
        self._place = _Place(self._place, items, schemas, start, len(self._text), len(steps))
        return True

    def rollback(self, count: int) -> None:
        steps = 0
        for _ in range(count):
            steps, self._place = steps + self._place.steps, self._place.before or self._place
        self._state.rollback(steps)
        del self._text[self._place.end :]

    def _in_item(self) -> Any:
        """A matcher inside the current item, or None if the array has every value already."""
        _, items, schemas, start, *_ = self._place
        if self._item[0] != (items, schemas):
            self._item = (items, schemas), None
            with contextlib.suppress(SettingError, ValueError):
                earlier = {"enum": list(map(json.loads, items))}
                schema = normalized({"anyOf": list(map(json.loads, schemas)), "not": earlier})
                rule = write_schema(json.dumps(schema), itertools.count())
                lark = f'start: " "? item /[,\\]](?s:.*)/\nitem: {rule}{OPTIONS}'
                self._item = (items, schemas), compiled(lark, self._vocabulary.tokenizer)
        if self._item[1] is None:
            return None
        state, text = self._item[1].deep_copy(), bytes(self._text[start:])
        return state if state.consume_tokens(self._vocabulary.encode(text)) else None
