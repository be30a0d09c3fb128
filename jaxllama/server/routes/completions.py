"""OpenAI's /v1/completions."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from jaxllama import Chunk, Completion, Score
from jaxllama.llm import LLM
from jaxllama.server.api_error import invalid
from jaxllama.server.body import Prompts, each_prompt, tokenized
from jaxllama.server.dispatch import Job
from jaxllama.server.fields import Json
from jaxllama.server.logprobs import Offsets
from jaxllama.server.reply import Reply, Usage
from jaxllama.server.routes.completion_base import (
    MOST_CHOICES,
    ChoicesReply,
    CompletionBody,
    TopCount,
)
from jaxllama.server.service import Context

_COMPLETION_TOKENS = 16  # OpenAI's default


class CompletionRequest(CompletionBody):
    prompt: Prompts
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: int = 1
    suffix: str = ""

    def job(self, llm: LLM, defaults: Mapping[str, Any]) -> Job:
        """Its prompts are ids."""
        options = self._options(
            {**defaults, "max_gen_len": _COMPLETION_TOKENS},
            max_gen_len=self.max_tokens or None,
            top_logprobs=self.logprobs,
            json_schema=self.response_format.enforced_schema(),
        )
        if self.suffix:
            raise invalid("suffix", "Filling in a middle is not supported. Leave it out.")
        if self.best_of not in (1, self.n):
            raise invalid("best_of", "It must equal n. Ask for logprobs, and choose by those.")
        if self.max_tokens == 0 and not self.echo:
            raise invalid("max_tokens", "0 would give nothing. Raise it, or set echo.")
        if not 1 <= len(prompts := each_prompt(self.prompt)) * self.n <= MOST_CHOICES:
            raise invalid(
                "prompt",
                f"{len(prompts)} prompts with n={self.n} must make from 1 to {MOST_CHOICES} "
                "choices. Send a prompt, and divide many among several requests.",
            )
        room = llm.max_seq_len - (self.max_tokens != 0)
        return Job(tokenized(llm, prompts, room), self.n, options)

    async def reply(self, context: Context) -> Reply:
        service, scores = context.service, []
        job = await asyncio.to_thread(self.job, service.llm, service.defaults)
        if self.echo and self.logprobs is not None:
            scores = await service.dispatcher.each(
                "score", job.prompts, top_logprobs=self.logprobs, adapter_name=context.adapter_name
            )
        return await asyncio.to_thread(CompletionReply, self, job, context, scores)


class CompletionReply(ChoicesReply):
    prefix, whole_kind, event_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, body: CompletionRequest, job: Job, context: Context, scores: Sequence[Score]
    ) -> None:
        """`scores` are the prompts', if they are echoed with log-probabilities."""
        super().__init__(body, len(job.prompts), context.model)
        self.job = None if body.max_tokens == 0 else job
        self._body, self._rows, self._formatter = body, job.prompts, context.service.formatter
        self._echoes = [
            self._echo(given, ids, scores[i] if scores else None)
            for i, (given, ids) in enumerate(zip(each_prompt(body.prompt), self._rows, strict=True))
        ]
        self._offsets: dict[int, Offsets] = {}

    def usage(self) -> Usage:
        return super().usage() if self.job else Usage(prompt=sum(map(len, self._rows)))

    def _echo(self, given: str | list[int], ids: list[int], score: Score | None) -> Json:
        formatter, tokenizer, text, logprobs = self._formatter, self._formatter.tokenizer, "", None
        if self._body.echo:
            known = [token for token in ids if token < tokenizer.vocab_size]
            text = given if isinstance(given, str) else tokenizer.decode(known)
        if score:
            start, *offsets = formatter.offsets_in(text, ids)
            first = {
                "tokens": [formatter.token_text(ids[0]).text],
                "token_logprobs": [None],
                "top_logprobs": [None],
                "text_offset": [start],
            }
            logprobs = _joined(first, formatter.for_text(score, bool(self._body.logprobs), offsets))
        echo = {"text": text, "logprobs": logprobs, "finish_reason": None if self.job else "length"}
        return echo | {"prompt_token_ids": ids} if self._returns_ids else echo

    def _choice(self, index: int) -> Json:
        echo = {"index": index, **self._echoes[index // self._body.n]}
        if index not in self.done:
            return echo
        done = self.done[index]
        logprobs = self._logprobs(index, done)
        return echo | {
            "text": echo["text"] + done.text,
            "logprobs": _joined(echo["logprobs"], logprobs) if echo["logprobs"] else logprobs,
            "finish_reason": done.finish_reason,
        }

    def _openings(self) -> list[Json]:
        echoed = self._indices if self._body.echo or self._returns_ids else ()
        return [{"index": index, **self._echoes[index // self._body.n]} for index in echoed]

    def _deltas(self, chunk: Chunk) -> list[Json]:
        logprobs = self._logprobs(chunk.index, chunk)
        reason = chunk.completion and chunk.completion.finish_reason
        delta = {"text": chunk.text, "logprobs": logprobs, "finish_reason": reason}
        return [{"index": chunk.index, **delta}] if any(delta.values()) or self._returns_ids else []

    def _logprobs(self, index: int, scored: Chunk | Completion) -> Json | None:
        if self._body.logprobs is None:
            return None
        if index not in self._offsets:
            number = index // self._body.n
            prompt, start = self._rows[number], len(self._echoes[number]["text"])
            self._offsets[index] = Offsets(self._formatter.tokenizer, prompt, start)
        offsets = self._offsets[index].of(scored.tokens)
        return self._formatter.for_text(scored, bool(self._body.logprobs), offsets)


def _joined(first: Json, second: Json | None) -> Json:
    return {key: first[key] + second[key] for key in first} if second else first
