"""One prompt's drafts, as the host keeps them between steps."""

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
from jaxllama.superposed.step import Best, Candidates, Pairs


class _Path(NamedTuple):
    tokens: list[int]
    score: float
    gains: tuple[float, ...] = ()  # the score of each step


class Beam:
    """The arrays that it takes and gives are one row of the step's."""

    def __init__(self, request: Request, options: SuperposedOptions, index: Index | None) -> None:
        self.request, self._options, self._index = request, options, index
        self.length = len(request.prompt)  # of the prompt and a live draft
        self.alive = [_Path([], 0.0)]  # at first all drafts are the same, so there is one
        self.finished: list[_Path] = []
        self._ngram_s = 0.0
        self._input = [request.prompt[-1]], [1.0]
        self._states: list[tuple[np.ndarray, ...]] = []

    @property
    def running(self) -> bool:
        return bool(self.alive) and self.length < self.request.end

    def offer(self, candidates: Candidates) -> Pairs:
        """Takes the model's answer to the last input, and adds what the n-grams say of it."""
        if np.isnan(candidates.logprobs).any():
            raise NumericalError(
                f"The logits for token {self.length} of prompt {self.request.index} are NaN or "
                "infinite. Load the model in a wider dtype (bfloat16 has float32's range, "
                "float16 does not), and check any changed weights."
            )
        options, live = self._options, len(self.alive)
        if options.hidden_states:
            self._record(candidates)
        pairs = empty_pairs(options, len(candidates.tokens))
        # Float32 is enough for the differences between scores, but not for a long draft's sum.
        pairs["scores"][:live] = [path.score - self.alive[0].score for path in self.alive]
        if options.mode != "all":
            pairs["tokens"][:], pairs["log_p"][:] = candidates.tokens, candidates.logprobs
        if self._index:
            began = time.perf_counter()
            self._look_up(self._index, pairs["tokens"][:live], pairs["log_g"][:live])
            self._ngram_s += time.perf_counter() - began
        return Pairs(**pairs)  # type: ignore[arg-type]

    def accept(self, best: Best, eos_ids: tuple[int, ...]) -> None:
        earlier, self.alive = self.alive, []
        for parent, token, gain, goes_on, _ in zip(*(x.tolist() for x in best), strict=True):
            if gain > -np.inf and (goes_on or token in eos_ids):
                tokens, score, gains = earlier[parent]
                path = _Path([*tokens, token], score + gain, (*gains, gain))
                (self.alive if goes_on else self.finished).append(path)
        self.finished = _best_first(self.finished)[: self._options.n_drafts]
        self._input = best.tokens[best.goes_on].tolist(), best.weights[best.goes_on].tolist()
        self.length += 1

    def result(self, reader: InputProcessor) -> Drafts:
        tokenizer, prompt = reader.tokenizer, self.request.prompt
        n_text = tokenizer.vocab_size if tokenizer else 0
        after_prompt = tokenizer and tokenizer.stream([t for t in prompt if t < n_text])

        def draft(path: _Path) -> Draft:
            text, pieces = "", [f"{token} " for token in path.tokens]
            if tokenizer and after_prompt:
                # A copy, lest a long prompt be decoded again for each draft.
                shared = {id(tokenizer.vocabulary): tokenizer.vocabulary}
                stream = copy.deepcopy(after_prompt, shared)
                pieces = ["" if t in reader.eos_ids else stream.push(t) for t in path.tokens]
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

    def _look_up(self, index: Index, tokens: np.ndarray, log_g: np.ndarray) -> None:
        """Fills `log_g`, and for "all" `tokens` too."""
        before, weights = self.request.prompt[-MAX_ORDER:], self._options.ngram_weights
        contexts = [before + path.tokens[-MAX_ORDER:] for path in self.alive]
        if self._options.mode == "geom":
            with np.errstate(divide="ignore"):
                log_g[:] = np.log(index.probabilities(contexts, weights, tokens[0].tolist()))
            return
        log_g[:] = -np.inf
        for i, context in enumerate(contexts):
            (g,) = index.probabilities([context], weights)
            seen = np.flatnonzero(g)
            best = seen[np.argsort(-g[seen], kind="stable")[: tokens.shape[1]]]
            tokens[i, : len(best)], log_g[i, : len(best)] = best, np.log(g[best])

    def _record(self, candidates: Candidates) -> None:
        k, (tokens, weights) = self._options.n_drafts, self._input
        padded = np.full(k, -1, np.int32), np.zeros(k, np.float32)
        padded[0][: len(tokens)], padded[1][: len(tokens)] = tokens, weights
        self._states.append((*padded, *map(np.array, candidates[2:])))


def empty_pairs(options: SuperposedOptions, n_candidates: int) -> dict[str, np.ndarray]:
    """The fields of one row of `Pairs`, with no draft."""
    k = options.n_drafts
    alpha, penalty, width = {
        None: (0, 0, n_candidates),
        "geom": (options.alpha, options.penalty, n_candidates),
        "all": (1, np.inf, 2 * k),  # of the whole vocabulary, only a draft's best 2k can be kept
    }[options.mode]
    return {
        "scores": np.full(k, -np.inf, np.float32),
        "tokens": np.zeros((k, width), np.int32),
        "log_p": np.zeros((k, width), np.float32),
        "log_g": np.zeros((k, width), np.float32),
        "alpha": np.array(alpha, np.float32),
        "penalty": np.array(penalty, np.float32),
    }


def _best_first(paths: list[_Path]) -> list[_Path]:
    return sorted(paths, key=lambda path: -path.score)
