"""What /v1/completions and /v1/chat/completions share. A reply is a list of choices."""

import abc
import secrets
import time
from collections.abc import Sequence
from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from jaxllama import Chunk
from jaxllama.server.body import SamplingBody
from jaxllama.server.fields import Fields, Json, Small
from jaxllama.server.reply import Reply

MOST_CHOICES = 128  # in a request: its prompts times `n`
MOST_LOGPROBS = 20  # fewer than the sampler always finds, so that none needs its own program

TopCount = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]


class StreamOptions(Fields):
    ignored = {"include_obfuscation"}  # padding, which no client reads
    neutral = {"continuous_usage_stats": [False]}  # vLLM's

    include_usage: bool = False


class NamedSchema(Fields):
    ignored = {"name", "description", "strict"}  # a schema is enforced either way

    content: Annotated[Json, Small] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('Give json_schema with the type "json_schema", and with no other')
        return self

    def enforced_schema(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class CompletionBody(SamplingBody):
    field_names = {**SamplingBody.field_names, "json_schema": "response_format"}

    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    return_token_ids: bool = False  # vLLM's


class ChoicesReply(Reply):
    last_line = b"data: [DONE]\n\n"
    prefix: str  # of its `id`
    whole_kind: str  # its `object`, when it is sent whole
    event_kind: str  # and that of its events

    def __init__(self, body: CompletionBody, n_prompts: int, model: str) -> None:
        super().__init__()
        self.streams, self._indices = body.stream, range(n_prompts * body.n)
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._streams_usage = body.stream_options.include_usage
        self._returns_ids = body.return_token_ids

    def whole(self) -> Json:
        choices = list(map(self._choice, self._indices))
        for index in self._indices if self._returns_ids else ():
            choices[index]["token_ids"] = self.done[index].tokens if self.done else []
        return {**self._head, "object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def first_events(self, first: Chunk | None) -> list[Json]:
        return list(map(self._event, self._openings()))

    def events(self, chunks: Sequence[Chunk]) -> list[Json]:
        events: list[Json] = []
        for chunk in chunks:
            deltas = self._deltas(chunk)
            if self._returns_ids:
                deltas[0]["token_ids"] = chunk.tokens
            events += map(self._event, deltas)
        return events

    def last_events(self) -> list[Json]:
        usage = {**self._head, "object": self.event_kind, "choices": [], "usage": self._usage()}
        return [usage] if self._streams_usage else []

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }

    def _event(self, delta: Json) -> Json:
        event = {**self._head, "object": self.event_kind, "choices": [delta]}
        return event | {"usage": None} if self._streams_usage else event

    @abc.abstractmethod
    def _choice(self, index: int) -> Json: ...

    @abc.abstractmethod
    def _openings(self) -> list[Json]: ...

    @abc.abstractmethod
    def _deltas(self, chunk: Chunk) -> list[Json]:
        """At least one, if ids are returned."""
