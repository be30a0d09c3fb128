"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Mapping

from jaxllama.tokenizer.vocabulary import any_of

_FIRST_SURROGATE = 0xD800


class StopFilter:
    """Passes text on, except what is, or may yet become, a stop string.

    A special token has no text, and only a stop string that spells it whole can match it. While it
    is held, a lone surrogate stands for it, which no decoded text has.
    """

    def __init__(self, stops: tuple[str, ...], special_ids: Mapping[str, int]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""
        spelled = [spelling for spelling in special_ids if any(spelling in stop for stop in stops)]
        signs = {spelling: chr(_FIRST_SURROGATE + i) for i, spelling in enumerate(spelled)}
        self._signs = {special_ids[spelling]: sign for spelling, sign in signs.items()}
        self._without_signs = dict.fromkeys(map(ord, signs.values()))
        pattern = any_of(spelled)
        self._signed_stops = [
            pattern.sub(lambda match: signs[match[0]], stop)
            for stop in stops
            if pattern.search(stop)
        ]

    def push(self, token: int, text: str, last: bool = False) -> str:
        """Takes a token and the text that it added."""
        signed, self._held = self._held + text + self._signs.get(token, ""), ""
        text = self._shown(signed)
        # The stop that ends first wins, so that the result is the same however the text is cut.
        found = [
            (len(self._shown(view[: at + len(stop)])), len(self._shown(view[:at])))
            for view, stops in ((text, self._stops), (signed, self._signed_stops))
            for stop in stops
            if (at := view.find(stop)) >= 0
        ]
        if found:
            self.stopped = True
            return text[: min(found)[1]]
        if self._stops and not last:
            for at in range(len(signed)):
                if self._may_become_a_stop(signed[at:]):
                    self._held = signed[at:]
                    return self._shown(signed[:at])
        return text

    def _may_become_a_stop(self, signed: str) -> bool:
        text = self._shown(signed)
        if text and any(stop.startswith(text) for stop in self._stops):
            return True
        return any(stop.startswith(signed) for stop in self._signed_stops)

    def _shown(self, signed: str) -> str:
        return signed.translate(self._without_signs) if self._signs else signed
