"""Keeps one request's lexer error from ending the others that have the same constraint.

Every copy of llguidance's matcher shares one lexer, whose automaton grows as it is used. That
makes later requests quick. But a lexer that has passed a limit refuses every token, in all copies.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxllama.structured.backend import unenforceable


class RecoveringMatcher:
    """Has the methods of llguidance's matcher that `Matcher` calls.

    If the shared lexer fails, it moves to one of its own, where an error is this request's fault.
    """

    def __init__(self, compile_anew: Callable[[], Any]) -> None:
        self._compile_anew, self._state = compile_anew, compile_anew()
        self._tokens: list[int] = []
        mask = self._state.compute_bitmask()  # so that every copy has the automaton's first states
        if self._state.is_error():
            raise unenforceable(self._state.get_error())
        # Not every method reports the failure. It shows in that this token no longer fits.
        self._first = int(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").argmax())
        self._shared_start = self._state.deep_copy()

    @property
    def is_spoilt(self) -> bool:
        start = self._shared_start
        return start is not None and not start.validate_tokens([self._first])

    def deep_copy(self) -> "RecoveringMatcher":
        twin = copy.copy(self)
        twin._state, twin._tokens = self._state.deep_copy(), self._tokens.copy()
        twin._shared_start = self._shared_start and self._shared_start.deep_copy()
        return twin

    def is_error(self) -> bool:
        return bool(self._state.is_error())

    def get_error(self) -> str:
        return str(self._state.get_error())

    def is_accepting(self) -> bool:
        return bool(self._asked(lambda state: state.is_accepting()))

    def compute_bitmask(self) -> bytes:
        return bytes(self._asked(lambda state: state.compute_bitmask()))

    def validate_tokens(self, tokens: list[int]) -> int:
        return int(self._asked(lambda state: state.validate_tokens(tokens)))

    def consume_token(self, token: int) -> bool:
        return self.consume_tokens([token])

    def consume_tokens(self, tokens: list[int]) -> bool:
        fits = bool(self._asked(lambda state: state.consume_tokens(tokens)))
        self._tokens += tokens
        return fits

    def rollback(self, count: int) -> None:
        self._asked(lambda state: state.rollback(count))
        del self._tokens[len(self._tokens) - count :]

    def _asked(self, ask: Callable[[Any], Any]) -> Any:
        answer = ask(self._state)
        if not self.is_spoilt:
            return answer
        self._state, self._shared_start = self._compile_anew(), None
        self._state.consume_tokens(self._tokens)
        return ask(self._state)
