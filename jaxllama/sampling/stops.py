"""Finds stop strings in text that arrives in pieces, at a cost that does not grow with them."""

import bisect
import dataclasses
import functools
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from jaxllama.tokenizer.vocabulary import any_of

_FIRST_SURROGATE = 0xD800


class StopFilter:
    """Passes text on, except what is, or may yet become, a stop string.

    A special token has no text, and only a stop string that spells it whole can match it. To such
    a string the token is a sign: a lone surrogate, which no decoded text has.
    """

    def __init__(self, stops: tuple[str, ...], special_ids: Mapping[str, int]) -> None:
        self.stopped = False
        self._stops = _prepared(stops, tuple(special_ids.items())) if stops else None
        self._held = ""
        self._states = [self._stops.plain.root, self._stops.signed.root] if self._stops else []

    def push(self, token: int, text: str, last: bool = False) -> str:
        """Takes a token and the text that it added."""
        if self._stops is None:
            return text
        plain, signed, signs = self._stops
        whole, found = self._held + text, []
        for i, (search, added) in enumerate(((plain, text), (signed, text + signs.get(token, "")))):
            for end, character in enumerate(added, len(self._held) + 1):
                state = self._states[i] = search.after(self._states[i], character)
                if state.match is not None:
                    end = min(end, len(whole))  # a sign adds no text
                    found.append((end, end - state.match))
        if found or last:
            self.stopped |= bool(found)
            self._held, self._states = "", [plain.root, signed.root]
            # The stop that ends first wins, so that the result is the same however the text is cut.
            return whole[: min(found)[1]] if found else whole
        free = len(whole) - max(state.shown for state in self._states)
        self._held = whole[free:]
        return whole[:free]


@dataclasses.dataclass(slots=True, eq=False)
class _State:
    """The longest end of the text with which a stop begins."""

    stops: range  # those that begin so, in sorted order
    length: int = 0
    shown: int = 0  # that length without the signs
    shorter: "_State | None" = None  # the next longest such end
    match: int | None = None  # the shown length of the longest stop with which the text ends
    longer: dict[str, "_State"] = dataclasses.field(default_factory=dict)


class _Search:
    """Aho and Corasick's automaton. A state is made when a text first reaches it."""

    def __init__(self, stops: Iterable[str], signs: Collection[str] = ()) -> None:
        self._stops, self._signs = sorted(stops), frozenset(signs)
        self.root = _State(range(len(self._stops)))

    def after(self, start: _State, character: str) -> _State:
        state: _State | None = start
        unmade = []
        while state and character not in state.longer:
            if stops := self._going_on(state, character):
                unmade.append((state, stops))
            state = state.shorter
        reached = state.longer[character] if state else self.root
        for parent, stops in reversed(unmade):
            length, shown = parent.length + 1, parent.shown + (character not in self._signs)
            match = shown if len(self._stops[stops.start]) == length else reached.match
            reached = parent.longer[character] = _State(stops, length, shown, reached, match)
        return reached

    def _going_on(self, state: _State, character: str) -> range:
        key = operator.itemgetter(slice(state.length, state.length + 1))
        among = self._stops, character, state.stops.start, state.stops.stop
        return range(bisect.bisect_left(*among, key=key), bisect.bisect_right(*among, key=key))


class _Stops(NamedTuple):
    plain: _Search
    signed: _Search  # for those that spell a special token, with its sign in its place
    signs: dict[int, str]


@functools.lru_cache(maxsize=16)
def _prepared(stops: tuple[str, ...], special_ids: tuple[tuple[str, int], ...]) -> _Stops:
    every, ids = "\0".join(stops), dict(special_ids)
    spelled = [spelling for spelling in ids if spelling in every]
    signs = {spelling: chr(_FIRST_SURROGATE + i) for i, spelling in enumerate(spelled)}
    pattern = any_of(spelled)
    signed = [pattern.sub(lambda m: signs[m[0]], stop) for stop in filter(pattern.search, stops)]
    by_id = {ids[spelling]: sign for spelling, sign in signs.items()}
    return _Stops(_Search(stops), _Search(signed, signs.values()), by_id)
