"""Log-probabilities in OpenAI's two shapes, which name tokens by their text."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxllama import Chunk, Completion, Score
from jaxllama.tokenizer import Tokenizer
from jaxllama.tokenizer.vocabulary import MID_TEXT

_LOWEST = -9999.0  # OpenAI's for an impossible token, since JSON has no infinity
_CONTEXT_TOKENS = 8  # of a prompt's end: enough for a split character or a leading space

Scored = Chunk | Completion | Score


class TokenText(NamedTuple):
    text: str
    data: list[int] | None  # None for a token that adds no text


class LogprobsFormatter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._specials = {token: text for text, token in tokenizer.special_ids.items()}
        self.token_text = functools.cache(self._token_text)

    def for_chat(self, scored: Scored, with_top: bool) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            text, data = self.token_text(token)
            return {"token": text, "logprob": max(logprob, _LOWEST), "bytes": data}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
            for token, logprob, top in _steps(scored, with_top)
        ]
        return {"content": content, "refusal": None}

    def for_text(self, scored: Scored, with_top: bool, offsets: list[int]) -> dict[str, list[Any]]:
        return {
            "tokens": [self.token_text(token).text for token in scored.tokens],
            "token_logprobs": [max(logprob, _LOWEST) for logprob in scored.logprobs],
            "top_logprobs": [
                self._by_text(top | {token: logprob})
                for token, logprob, top in _steps(scored, with_top)
            ],
            "text_offset": offsets,
        }

    def offsets_in(self, text: str, tokens: Sequence[int]) -> list[int]:
        """Where each token starts in a text, which may spell a special token or leave it out."""
        decoder, offsets, at = self.tokenizer.stream([]), [], 0
        for token in tokens:
            offsets.append(at)
            added = decoder.push(token) if token < self.tokenizer.vocab_size else ""
            added += self._specials.get(token, "")
            # SentencePiece adds a space after a special token.
            at += next((len(p) for p in (added, added[1:]) if text.startswith(p, at)), 0)
        return offsets

    def _by_text(self, top: dict[int, float]) -> dict[str, float]:
        """Of two tokens with one text, the likelier is kept."""
        best: dict[str, float] = {}
        for token, logprob in sorted(top.items(), key=lambda item: -item[1]):
            best.setdefault(self.token_text(token).text, max(logprob, _LOWEST))
        return best

    def _token_text(self, token: int) -> TokenText:
        is_known = token < self.tokenizer.vocab_size
        data = self.tokenizer.vocabulary.token_bytes(token, MID_TEXT) if is_known else None
        if data is None:
            return TokenText(self._specials.get(token, f"token_id:{token}"), None)
        try:
            return TokenText(data.decode(), list(data))
        except UnicodeDecodeError:
            return TokenText("bytes:" + "".join(f"\\x{byte:02x}" for byte in data), list(data))


class Offsets:
    """Counts the characters before each token that follows a prompt."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], start: int) -> None:
        known = [token for token in prompt[-_CONTEXT_TOKENS:] if token < tokenizer.vocab_size]
        self._decoder, self._at = tokenizer.stream(known), start

    def of(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._at)
            self._at += len(self._decoder.push(token))
        return offsets


def _steps(scored: Scored, with_top: bool) -> Iterator[tuple[int, float, dict[int, float]]]:
    tops = (with_top and scored.top_logprobs) or [{}] * len(scored.tokens)
    return zip(scored.tokens, scored.logprobs, tops, strict=True)
