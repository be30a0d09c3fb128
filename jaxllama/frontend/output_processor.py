"""Turns one row's sampled tokens into text, chunks and a `Completion`, and says when it stops."""

import itertools
import math
from typing import Any

import numpy as np

from jaxllama.engine.model_runner import ModelRunnerOutput
from jaxllama.engine.request import Row
from jaxllama.errors import NumericalError
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.frontend.outputs import Chunk, Completion, Timing
from jaxllama.tokenizer.detokenizer import ReplyParser
from jaxllama.utils import display


class OutputProcessor:
    def __init__(self, row: Row, inputs: InputProcessor, compile_s: float) -> None:
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        request = self._request = row.request
        self._compile_s, self._cached_tokens, self._draft = compile_s, row.cached_tokens, row.draft

        options, tokenizer = request.options, inputs.tokenizer
        self.matcher = inputs.new_matcher(request)
        self._end_ids = set(request.end_ids)
        self._n_text = tokenizer.vocab_size if tokenizer else 0
        prompt = [token for token in request.prompt if token < self._n_text]
        self._decoder = tokenizer and tokenizer.stream(prompt)
        special_ids, tool_parser = tokenizer.special_ids if tokenizer else {}, None
        if tokenizer and options.tools:
            tool_parser = tokenizer.tool_parser(options.tools, options.tool_choice)
        self._reply = ReplyParser(special_ids, request.reasoning, tool_parser, options.stop_strings)
        self._reasoning_starts: list[int] = []  # of each token's part of the reasoning
        self._pieces: list[str] = []  # as each token is spelled
        self._texts: list[str] = []  # without reasoning, calls and stop strings
        self._logprobs: list[float] = []
        self._top: list[dict[int, float]] = []
        self._full: list[np.ndarray] = []
        self._activations: dict[str, list[np.ndarray]] = {}
        self._times: list[float] = []
        self._in_chunks = 0  # tokens

    def extend(self, samples: ModelRunnerOutput, indices: range, now: float) -> None:
        """Takes these samples, which arrived at `now`, up to any that ends the row."""
        before = len(self.tokens)
        for index in indices:
            if self.finish_reason is None:
                self._append(samples, index)
        # Tokens that arrive together share the time since the last arrival.
        count, previous = len(self.tokens) - before, self._times[-1] if before else now
        self._times += [previous + (now - previous) * (i + 1) / count for i in range(count)]

    def next_chunk(self) -> Chunk:
        first, self._in_chunks = self._in_chunks, len(self.tokens)
        completion = self._completion(self.finish_reason) if self.finish_reason else None
        return Chunk(index=self._request.index, completion=completion, **self._since(first))

    def _append(self, samples: ModelRunnerOutput, index: int) -> None:
        token, logprob = samples.tokens[index], samples.logprobs[index]
        request, options = self._request, self._request.options
        position = len(request.prompt) + len(self.tokens)
        if math.isnan(logprob):
            causes = [name for name in ("logits_processor", "logit_bias") if getattr(options, name)]
            causes = [
                name if name in options.given else f"generation_config.json's {name}"
                for name in causes
            ]
            blame = f" Or {' or '.join(causes)} left no token." if causes else ""
            raise NumericalError(
                f"The logits for token {position} of prompt {request.index} are NaN "
                "or infinite. Load the model in a wider dtype (bfloat16 has float32's range, "
                f"float16 does not), and check any changed weights or hooks.{blame}"
            )
        if self.matcher:
            self.matcher.accept_token(token)
        self.tokens.append(token)
        self._logprobs.append(logprob)
        if options.top_logprobs:
            values, ids = (part[index, : options.top_logprobs].tolist() for part in samples.top)
            self._top.append(dict(zip(ids, values, strict=True)))
        if options.full_logprobs:
            self._full.append(samples.full[index].copy())
        for site, value in samples.activations(index).items():
            self._activations.setdefault(site, []).append(value)

        ended, full = token in self._end_ids, position + 1 == request.end
        text = ""
        if self._decoder:
            text = "" if ended or token >= self._n_text else self._decoder.push(token)
            text += self._decoder.flush() if ended or full else ""
        self._pieces.append(text if self._decoder else f"{token} ")
        self._reasoning_starts.append(len(self._reply.reasoning))
        text = self._reply.push(token, text, last=ended or full)
        self.finish_reason = "stop" if ended or self._reply.stopped else "length" if full else None
        if self.finish_reason:
            text += self._reply.end_calls()
        if ended and token not in options.stop_ids:
            text += self._reply.end_turn()
        self._texts.append(text)

    def _since(self, first: int) -> dict[str, Any]:
        options = self._request.options
        start = min(self._reasoning_starts[first:], default=len(self._reply.reasoning))
        return {
            "text": "".join(self._texts[first:]),
            "reasoning": self._reply.reasoning[start:],
            "tokens": self.tokens[first:],
            "logprobs": self._logprobs[first:],
            "top_logprobs": self._top[first:] if options.top_logprobs else None,
            "full_logprobs": np.stack(self._full[first:]) if options.full_logprobs else None,
        }

    def _completion(self, finish_reason: str) -> Completion:
        step_s = [later - earlier for earlier, later in itertools.pairwise(self._times)]
        timed, proposed = step_s or self._times, self._draft.proposed
        is_all_text = self._decoder and not (self._reply.calls or self._reply.reasoning_tokens)
        shown = sum(map(len, self._texts if is_all_text else self._pieces))
        return Completion(
            **self._since(0),
            prompt_tokens=self._request.prompt,
            finish_reason=finish_reason,
            seed=self._request.seed,
            tool_calls=self._reply.calls,
            reasoning_tokens=self._reply.reasoning_tokens,
            activations={site: np.stack(own) for site, own in self._activations.items()} or None,
            _shades=display.shades(self._pieces, self._logprobs, shown),
            timing=Timing(
                first_token_s=self._times[0],
                step_s=step_s,
                tokens_per_s=len(timed) / max(sum(timed), 1e-9),
                compile_s=self._compile_s,
                cached_tokens=self._cached_tokens,
                guessed_tokens=proposed,
                acceptance_rate=self._draft.accepted / proposed if proposed else None,
            ),
        )
