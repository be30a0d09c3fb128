"""Where a grammar fixes the text, keeps a model from writing it in shorter tokens than usual.

A model that is made to call a tool would often write `s`, `ear`, `ch` for `search`. That reply
comes back in the next prompt in the tokenizer's own tokens, and so misses the prefix cache.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxllama.structured.bitmask import is_allowed
from jaxllama.tokenizer.vocabulary import Vocabulary

_LOOK_AHEAD = 32  # bytes: enough for any marker of a call
# After it a text gets no leading space, and it joins nothing but other digits.
_LEAD = "0"


class FixedText:
    """For one `_TokenTable`, whose `tokens` are `given`, then one for each byte, then the end."""

    def __init__(
        self, vocabulary: Vocabulary, given: Sequence[bytes | None], tokens: Sequence[bytes]
    ) -> None:
        self._vocabulary, self._tokens, self._size = vocabulary, tokens, len(given)
        self._lead = len(vocabulary.encode(_LEAD, {}))
        self._lengths = np.array([len(data or b"") for data in given], np.int32)
        # Each way on begins with one of these: a special token, a byte or the end.
        self._first_steps = np.array(
            [t for t in range(len(tokens)) if t >= len(given) or tokens[t] != given[t]]
        )

    def restrict(self, bitmask: bytes, state: Any, bits: np.ndarray) -> None:
        """Clears the `bits` of tokens that stop short of the tokenizer's next one, if that is
        among them. Any text stays possible. `bitmask` is that of llguidance's `state`."""
        if len(fixed := self._ahead(bitmask, state)) < 2:
            return
        ids = self._vocabulary.encode(_LEAD + fixed.decode(errors="ignore"), {})
        for token in ids[self._lead : self._lead + 1]:
            may_come = token < self._size and is_allowed(bits, token)
            if may_come and fixed.startswith(data := self._tokens[token]):
                short = np.packbits(self._lengths < len(data), bitorder="little")
                bits.view(np.uint8)[: len(short)] &= ~short

    def _ahead(self, bitmask: bytes, state: Any) -> bytes:
        """The bytes with which every way on begins."""
        fixed, steps = b"", self._first_steps
        while len(fixed) < _LOOK_AHEAD:
            ways = steps[np.frombuffer(bitmask, np.uint8)[steps >> 3] >> (steps & 7) & 1 == 1]
            if len(ways) != 1 or not self._size <= ways[0] < len(self._tokens) - 1:
                break
            state.consume_token(int(ways[0]))
            fixed, bitmask = fixed + self._tokens[ways[0]], state.compute_bitmask()
        if fixed:
            state.rollback(len(fixed))
        return fixed
