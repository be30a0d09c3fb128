"""Joins all that masks one reply's tokens: its grammars, and the limit on its reasoning."""

from collections.abc import Collection, Sequence

import numpy as np

from jaxllama.structured.bitmask import ban
from jaxllama.structured.matcher import Matcher
from jaxllama.structured.reasoning_limit import ReasoningLimit


class ReplyMatcher:
    """The reply must match `matcher` or `calls`, where they are given.

    The two run side by side, and one is dropped at the first token that it refuses. As one grammar
    they would not work: llguidance's lexer never goes back, so having taken `{"` for the beginning
    of a call, it would refuse an answer's first key.
    """

    def __init__(
        self,
        matcher: Matcher | None,
        calls: Matcher | None,
        limit: ReasoningLimit | None,
        end_ids: Collection[int],
        min_gen_len: int,
    ) -> None:
        self._matchers = [each for each in (matcher, calls) if each]
        self._calls, self._limit = calls, limit
        self._end_ids, self._min_gen_len = end_ids, min_gen_len
        self._length = 0

    @property
    def masked_from(self) -> int:
        """The place in the reply before which no token needs a bitmask. It never falls."""
        return self._length + self._limit.free_tokens if self._limit and not self._matchers else 0

    def may_call(self) -> bool | None:
        """False once the reply can only be an answer, whatever that looks like. None as long as it
        could be either. Any thread may ask."""
        matchers = self._matchers
        if self._calls is None:
            return True
        return matchers[0] is self._calls if len(matchers) == 1 else None

    def check_start(self) -> None:
        for matcher in self._matchers:
            matcher.check_start()

    def accept_token(self, token: int) -> None:
        """Takes a token that the last bitmask allowed."""
        if matchers := self._matchers:
            fitting = [matcher for matcher in matchers if matcher.try_token(token)]
            if not fitting:
                raise matchers[0].refusal(token)
            self._matchers = fitting
        if self._limit:
            self._limit.accept_token(token)
        self._length += 1

    def fill_bitmasks(self, bitmasks: np.ndarray, draft: Sequence[int] = ()) -> None:
        """Row i is for the token after the first i draft tokens. Each must allow every token."""
        if self._matchers:
            count = self._matchers[0].fill_draft_bitmasks(bitmasks, draft)
            for other in self._matchers[1:]:
                own = np.empty_like(bitmasks)
                own_count = other.fill_draft_bitmasks(own, draft)
                bitmasks[count + 1 : own_count + 1] = 0
                bitmasks[: own_count + 1] |= own[: own_count + 1]
                count = max(count, own_count)
            draft = draft[:count]
        # A row has one mask in the sampler, so these replace the one for `min_gen_len`.
        if (too_early := self._min_gen_len - self._length) > 0:
            ban(bitmasks[:too_early], self._end_ids)
        if self._limit:
            self._limit.restrict(bitmasks, draft)
