"""The beam search of superposed decoding: one prompt's drafts, which the host keeps."""

import copy
import time
from typing import NamedTuple

import numpy as np

from jaxllama.engine.request import Request
from jaxllama.errors import NumericalError
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.superposed.ngrams import MAX_ORDER
from jaxllama.superposed.ngrams.index import Index
from jaxllama.superposed.options import SuperposedOptions
from jaxllama.superposed.results import Draft, Drafts, States
from jaxllama.superposed.step import Candidates


class _Path(NamedTuple):
    tokens: list[int]
    score: float
    gains: tuple[float, ...] = ()  # the score of each step


class Beam:
    def __init__(
        self,
        request: Request,
        options: SuperposedOptions,
        index: Index | None,
        eos_ids: tuple[int, ...],
    ) -> None:
        self.request, self._options, self._index, self._eos_ids = request, options, index, eos_ids
        self.length = len(request.prompt)  # of the prompt and a live draft
        self.alive = [_Path([], 0.0)]  # at first all drafts are the same, so there is one
        self.finished: list[_Path] = []
        self._set_mix(request.prompt[-1:], np.ones(1))
        self._ngram_s = 0.0
        self._states: list[tuple[np.ndarray, ...]] = []

    @property
    def running(self) -> bool:
        return bool(self.alive) and self.length < self.request.end

    def advance(self, candidates: Candidates) -> None:
        """Extends each draft by each of the model's candidates, and keeps the best."""
        if np.isnan(candidates.logprobs).any():
            raise NumericalError(
                f"The logits for token {self.length} of prompt {self.request.index} are NaN or "
                "infinite. Load the model in a wider dtype (bfloat16 has float32's range, "
                "float16 does not), and check any changed weights."
            )
        if self._options.hidden_states:
            self._states.append((*self.mix, *map(np.array, candidates[2:])))
        k, earlier = self._options.n_drafts, self.alive
        tokens, gains = self._score(candidates)
        # Float32 is enough for the differences between scores, but not for a long draft's sum.
        scores = np.array([path.score - earlier[0].score for path in earlier], np.float32)
        totals = scores[:, None] + gains
        self.alive, kept = [], []
        for parent, column in zip(*np.divmod(_best(totals, 2 * k), totals.shape[1]), strict=True):
            token, gain, old = (
                int(tokens[parent, column]),
                float(gains[parent, column]),
                earlier[parent],
            )
            path = _Path([*old.tokens, token], old.score + gain, (*old.gains, gain))
            if token in self._eos_ids:
                self.finished.append(path)
            elif len(self.alive) < k:
                self.alive.append(path)
                kept.append(totals[parent, column])
        self.finished = _best_first(self.finished)[:k]
        self.length += 1
        if self.alive:
            weights = np.exp(np.array(kept) - kept[0])
            self._set_mix([path.tokens[-1] for path in self.alive], weights / weights.sum())

    def result(self, inputs: InputProcessor) -> Drafts:
        tokenizer, prompt = inputs.tokenizer, self.request.prompt
        n_text = tokenizer.vocab_size if tokenizer else 0
        after_prompt = tokenizer and tokenizer.stream([t for t in prompt if t < n_text])

        def draft(path: _Path) -> Draft:
            text, pieces = "", [f"{token} " for token in path.tokens]
            if tokenizer and after_prompt:
                # A copy, lest a long prompt be decoded again for each draft.
                shared = {id(tokenizer.vocabulary): tokenizer.vocabulary}
                stream = copy.deepcopy(after_prompt, shared)
                pieces = ["" if t in inputs.eos_ids else stream.push(t) for t in path.tokens]
                pieces[-1] += stream.flush()
                text = "".join(pieces)
            with np.errstate(over="ignore"):
                perplexity = float(np.exp(-path.score / len(path.tokens)))
            return Draft(
                text=text,
                tokens=path.tokens,
                score=path.score,
                perplexity=perplexity,
                _shades=tuple(zip(pieces, path.gains, strict=True)),
            )

        states = None
        if self._states:
            ids, weights, streams, odds = map(np.stack, zip(*self._states, strict=True))
            states = States(tokens=ids, weights=weights, hidden_states=streams, probabilities=odds)
        return Drafts(
            alive=[draft(path) for path in _best_first(self.alive)],
            finished=[draft(path) for path in self.finished],
            prompt_tokens=prompt,
            ngram_s=self._ngram_s,
            states=states,
        )

    def _score(self, candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
        """For each live draft, the tokens that may follow it, and what each adds to its score."""
        options, shape = self._options, (len(self.alive), len(candidates.tokens))
        tokens, log_p = (np.broadcast_to(x, shape) for x in candidates[:2])
        if self._index is None or options.mode is None:
            return tokens, log_p
        began = time.perf_counter()
        tokens, log_g = self._look_up(self._index, tokens)
        self._ngram_s += time.perf_counter() - began
        if options.mode == "all":
            return tokens, log_g
        alpha = np.float32(options.alpha)
        own = _times(1 - alpha, log_p)
        smoothed = own + _times(alpha, log_g)
        is_known = (smoothed > -np.inf).any(-1, keepdims=True)
        return tokens, np.where(is_known, smoothed, own - np.float32(options.penalty))

    def _look_up(self, index: Index, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The n-grams' log-probabilities of `tokens`, or for "all" of their own best tokens."""
        before, weights = self.request.prompt[-MAX_ORDER:], self._options.ngram_weights
        contexts = [before + path.tokens[-MAX_ORDER:] for path in self.alive]
        if self._options.mode == "geom":
            with np.errstate(divide="ignore"):
                log_g = np.log(index.probabilities(contexts, weights, tokens[0].tolist()))
            return tokens, log_g.astype(np.float32)
        shape = len(contexts), 2 * self._options.n_drafts  # no more of one draft's can be kept
        tokens, log_g = np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32)
        for i, context in enumerate(contexts):
            (g,) = index.probabilities([context], weights)
            best = _best(np.where(g > 0, g, -np.inf), shape[1])
            tokens[i, : len(best)], log_g[i, : len(best)] = best, np.log(g[best])
        return tokens, log_g

    def _set_mix(self, tokens: list[int], weights: np.ndarray) -> None:
        """The model's next input, padded to the number of drafts."""
        k = self._options.n_drafts
        self.mix = np.full(k, -1, np.int32), np.zeros(k, np.float32)
        self.mix[0][: len(tokens)], self.mix[1][: len(tokens)] = tokens, weights


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """The flat indices of the highest finite scores, best first. A tie goes to the lower index."""
    scores = scores.ravel()
    least = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    found = np.flatnonzero((scores >= least) & (scores > -np.inf))
    return found[np.argsort(-scores[found], kind="stable")[:count]]


def _times(share: np.floating, logs: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # 0 * -inf is NaN
        return np.where(logs > -np.inf, share * logs, -np.inf)


def _best_first(paths: list[_Path]) -> list[_Path]:
    return sorted(paths, key=lambda path: -path.score)
