"""Turns one row's sampled tokens into text, chunks and a `Completion`.

The engine's thread only collects the samples. The caller's thread detokenizes them, while the
device runs the next step. A row with stop strings is detokenized by the engine's thread, because
its text decides when it ends, and every process must end it in the same step.
"""

import itertools
import math
from typing import Any

import numpy as np

from jaxllama.engine.model_runner import ModelRunnerOutput
from jaxllama.engine.request import Request, Row
from jaxllama.errors import NumericalError
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.frontend.outputs import Chunk, Completion, Timing
from jaxllama.structured.reply_matcher import ReplyMatcher
from jaxllama.tokenizer import ToolCallDelta
from jaxllama.tokenizer.detokenizer import ReplyParser, deciding_end


class RowSamples:
    """What has been sampled for one row. The lists only grow, so another thread may read them."""

    __slots__ = (
        *("tokens", "logprobs", "arrivals", "top", "full", "activations"),
        *("matcher", "end_ids", "most_tokens", "_request", "_wants_more"),
    )

    def __init__(self, request: Request, matcher: ReplyMatcher | None) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.arrivals: list[float] = []
        self.top: list[dict[int, float]] = []
        self.full: list[np.ndarray] = []
        self.activations: dict[str, list[np.ndarray]] = {}
        self.matcher, self._request = matcher, request
        self.end_ids, self.most_tokens = set(request.end_ids), request.end - len(request.prompt)
        self._wants_more = matcher or request.options.top_logprobs or request.options.full_logprobs

    def append(self, output: ModelRunnerOutput, index: int) -> bool:
        """Says whether this is the row's last token, stop strings aside."""
        token, logprob = output.tokens[index], output.logprobs[index]
        if math.isnan(logprob):
            raise self._numerical_error()
        if self._wants_more or output.captured:
            self._append_more(output, index)
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.arrivals.append(output.arrived_at)
        return token in self.end_ids or len(self.tokens) == self.most_tokens

    def _append_more(self, output: ModelRunnerOutput, index: int) -> None:
        options = self._request.options
        if self.matcher:
            self.matcher.accept_token(output.tokens[index])
        if options.top_logprobs:
            values, ids = (part[index, : options.top_logprobs].tolist() for part in output.top)
            self.top.append(dict(zip(ids, values, strict=True)))
        if options.full_logprobs:
            self.full.append(output.full[index].copy())
        for site, value in output.activations(index).items():
            self.activations.setdefault(site, []).append(value)

    def times(self) -> np.ndarray:
        """Of each token. Those that arrived together share the time since the last arrival."""
        arrivals = np.array(self.arrivals)
        (last,) = np.nonzero(np.diff(arrivals, append=np.inf))
        return np.interp(np.arange(len(arrivals)), last, arrivals[last])

    def _numerical_error(self) -> NumericalError:
        request, options = self._request, self._request.options
        causes = [
            name if name in options.given else f"generation_config.json's {name}"
            for name in ("logits_processor", "logit_bias")
            if getattr(options, name)
        ]
        blame = f" Or {' or '.join(causes)} left no token." if causes else ""
        return NumericalError(
            f"The logits for token {len(request.prompt) + len(self.tokens)} of prompt "
            f"{request.index} are NaN or infinite. Load the model in a wider dtype (bfloat16 has "
            f"float32's range, float16 does not), and check any changed weights or hooks.{blame}"
        )


class OutputProcessor:
    """`extend` is for the engine's thread, and `chunk` for the caller's."""

    def __init__(self, row: Row, inputs: InputProcessor, began: float, compile_s: float) -> None:
        request = self._request = row.request
        options, tokenizer = request.options, inputs.tokenizer
        self.samples = RowSamples(request, inputs.new_matcher(request))
        self._has_stop_strings = bool(options.stop_strings)
        self.can_be_slow = self._has_stop_strings or self.samples.matcher is not None  # in `extend`
        self._began, self._compile_s = began, compile_s
        self._cached_tokens, self._draft = row.cached_tokens, row.draft

        self._n_text = tokenizer.vocab_size if tokenizer else 0
        self._decoder = tokenizer and tokenizer.stream(
            deciding_end(tokenizer.vocabulary, request.prompt)
        )
        special_ids, tool_parser = tokenizer.special_ids if tokenizer else {}, None
        if tokenizer and options.tools:
            tool_parser = tokenizer.tool_parser(
                options.tools, options.tool_choice, options.parallel_tool_calls
            )
        matcher = self.samples.matcher
        may_call = matcher.may_call if matcher else lambda: True
        self._reply = ReplyParser(
            special_ids, request.reasoning, tool_parser, options.stop_strings, may_call
        )
        self._reasoning_lengths = [0]  # before each token, and after the last
        self._pieces: list[str] = []  # as each token is spelled
        self._texts: list[str] = []  # without reasoning, calls and stop strings
        self._in_chunks = 0  # tokens
        self._delta_counts = [0]  # of the calls' pieces, like `_reasoning_lengths`
        self._finish_reason = ""

    def extend(self, output: ModelRunnerOutput, indices: range) -> bool:
        """Takes these samples, up to any that ends the row, and says whether one did."""
        for index in indices:
            is_last = self.samples.append(output, index)
            if self._has_stop_strings:
                self._detokenize(len(self.samples.tokens))
                is_last = is_last or self._reply.stopped
            if is_last:
                return True
        return False

    def chunk(self, end: int, is_last: bool) -> Chunk:
        """The tokens since the last chunk, up to number `end`."""
        self._detokenize(end)
        first, self._in_chunks = self._in_chunks, end
        completion = self._completion() if is_last else None
        deltas = self._reply.call_deltas[self._delta_counts[first] : self._delta_counts[end]]
        return Chunk(
            index=self._request.index,
            prompt_tokens=self._request.prompt,
            cached_tokens=self._cached_tokens,
            completion=completion,
            tool_calls=_joined(deltas) if deltas else [],
            **self._part(first, end),
        )

    def _detokenize(self, end: int) -> None:
        decoder, reply, done = self._decoder, self._reply, len(self._texts)
        # Only the last of these can end the row, and in a plain reply the others are simply text.
        tokens = self.samples.tokens[done : end - 1]
        if tokens and decoder and reply.is_plain and max(tokens) < self._n_text:
            texts = list(map(decoder.push, tokens))
            self._pieces += texts
            self._texts += texts
            self._reasoning_lengths += [0] * len(texts)
            self._delta_counts += [0] * len(texts)
            done += len(texts)
        for count, token in enumerate(self.samples.tokens[done:end], done + 1):
            ended = token in self.samples.end_ids
            is_last, text = ended or count == self.samples.most_tokens, ""
            if decoder:
                text = "" if ended or token >= self._n_text else decoder.push(token)
                text += decoder.flush() if is_last else ""
            self._pieces.append(text if decoder else f"{token} ")
            text = reply.push(token, text, is_last)
            if is_last or (self._has_stop_strings and reply.stopped):
                self._finish_reason = "stop" if ended or reply.stopped else "length"
                text += reply.end_calls()
            if ended and token not in self._request.options.stop_ids:
                text += reply.end_turn()
            self._reasoning_lengths.append(len(reply.reasoning))
            self._delta_counts.append(len(reply.call_deltas))
            self._texts.append(text)

    def _part(self, first: int, end: int) -> dict[str, Any]:
        options, samples, lengths = self._request.options, self.samples, self._reasoning_lengths
        return {
            "text": "".join(self._texts[first:end]),
            "reasoning": self._reply.reasoning[lengths[first] : lengths[end]],
            "tokens": samples.tokens[first:end],
            "logprobs": samples.logprobs[first:end],
            "top_logprobs": samples.top[first:end] if options.top_logprobs else None,
            "full_logprobs": np.stack(samples.full[first:end]) if options.full_logprobs else None,
        }

    def _completion(self) -> Completion:
        samples, times = self.samples, self.samples.times()
        first_token_s, step_s = float(times[0]) - self._began, np.diff(times).tolist()
        timed, proposed = step_s or [first_token_s], self._draft.proposed
        is_all_text = self._decoder and not (self._reply.calls or self._reply.reasoning_tokens)
        shown = sum(map(len, self._texts if is_all_text else self._pieces))
        return Completion(
            **self._part(0, len(samples.tokens)),
            prompt_tokens=self._request.prompt,
            finish_reason=self._finish_reason,
            stop_reason=self._reply.stop_reason,
            seed=self._request.seed,
            tool_calls=self._reply.calls,
            reasoning_tokens=self._reply.reasoning_tokens,
            activations={site: np.stack(own) for site, own in samples.activations.items()} or None,
            _pieces=self._pieces,
            _shown=shown,
            timing=Timing(
                first_token_s=first_token_s,
                step_s=step_s,
                tokens_per_s=len(timed) / max(sum(timed), 1e-9),
                compile_s=self._compile_s,
                cached_tokens=self._cached_tokens,
                guessed_tokens=proposed,
                acceptance_rate=self._draft.accepted / proposed if proposed else None,
            ),
        )


def _joined(deltas: list[ToolCallDelta]) -> list[ToolCallDelta]:
    """One for each call."""
    calls = (list(own) for _, own in itertools.groupby(deltas, lambda delta: delta.index))
    return [
        ToolCallDelta(own[0].index, own[0].name, "".join(delta.arguments for delta in own))
        for own in calls
    ]
