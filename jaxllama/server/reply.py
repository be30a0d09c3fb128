"""What a route makes of the model's chunks: a whole reply, or the events of a stream."""

import abc
import dataclasses
import secrets
import string
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from jaxllama import Chunk, Completion
from jaxllama.chat.messages import parse_arguments
from jaxllama.chat.tool_formats import to_json
from jaxllama.server.api_error import APIError
from jaxllama.server.dispatch import Job
from jaxllama.server.fields import Json
from jaxllama.tokenizer import ToolCall, ToolCallDelta

_CALL_ID_LENGTH = 9  # Mistral's templates take no other, and only letters and digits


class Usage(NamedTuple):
    """In tokens. A prompt counts once, however many choices it has."""

    prompt: int = 0
    cached: int = 0  # of the prompt
    generated: int = 0
    reasoning: int = 0  # of those generated


class Reply(abc.ABC):
    job: Job | None = None  # what is still to be generated
    streams = False
    last_line = b""  # of a stream

    def __init__(self) -> None:
        self.done: dict[int, Completion] = {}

    def usage(self) -> Usage:
        n, all_done = self.job.n if self.job else 1, self.done.values()
        firsts = [done for index, done in self.done.items() if index % n == 0]
        return Usage(
            prompt=sum(len(done.prompt_tokens) for done in firsts),
            cached=sum(done.timing.cached_tokens for done in firsts),
            generated=sum(len(done.tokens) for done in all_done),
            reasoning=sum(done.reasoning_tokens for done in all_done),
        )

    @abc.abstractmethod
    def whole(self) -> Json: ...

    def first_events(self, first: Chunk | None) -> list[Json]:
        return []

    def events(self, chunks: Sequence[Chunk]) -> list[Json]:
        return []

    def last_events(self) -> list[Json]:
        return []

    def error_events(self, error: APIError) -> list[Json]:
        return [error.for_openai()]


class FinishedReply(Reply):
    """Of a route that generates nothing."""

    def __init__(self, content: Json, prompt_tokens: int = 0) -> None:
        super().__init__()
        self._content, self._prompt_tokens = content, prompt_tokens

    def usage(self) -> Usage:
        return Usage(prompt=self._prompt_tokens)

    def whole(self) -> Json:
        return self._content


def new_call_id() -> str:
    letters = string.ascii_letters + string.digits
    return "".join(secrets.choice(letters) for _ in range(_CALL_ID_LENGTH))


def whole_calls(calls: Iterable[ToolCall]) -> list[ToolCallDelta]:
    return [
        ToolCallDelta(index, call.name, to_json(call.arguments)) for index, call in enumerate(calls)
    ]


def spoiling_end(arguments: str) -> str:
    """The last piece of a streamed call that was cut or malformed, and "" for a complete one.

    LangChain and Anthropic's client would close what is open, and run the call with part of its
    arguments. No text that ends in this can be closed, whether or not it stopped inside a string.
    """
    try:
        parse_arguments(arguments)
    except ValueError:
        unmatched = "," + "]" * (arguments.count("[") + 1)
        return f'{unmatched}"{unmatched}'
    return ""


@dataclasses.dataclass
class Block:
    """A stretch of a reply: Anthropic's content block, and the Responses API's output item."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""  # of a call's function
    call_id: str = ""
    pieces: list[str] = dataclasses.field(default_factory=list)
    is_complete: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """A reply as blocks, of which each ends before the next begins."""

    spoils_cut_calls = True

    def __init__(self, job: Job, streams: bool) -> None:
        super().__init__()
        self.job, self.streams = job, streams
        self._blocks: list[Block] = []
        self._events: list[Json] = []
        self._space = ""  # which begins no block: clients parse each text, even beside a call

    @property
    def _is_cut(self) -> bool:
        return self.done[0].finish_reason == "length"

    def events(self, chunks: Sequence[Chunk]) -> list[Json]:
        self._events = []
        for chunk in chunks:
            self._add(chunk.reasoning, chunk.text, chunk.tool_calls)
            if chunk.completion:
                self._end()
        return self._events

    def whole(self) -> Json:
        done = self.done[0]
        self._add(done.reasoning, done.text, whole_calls(done.tool_calls))
        self._end()
        return self._finished()

    def _add(self, reasoning: str, text: str, calls: Sequence[ToolCallDelta]) -> None:
        # What a chunk has of a call that is under way comes before its text.
        begun = next((i for i, call in enumerate(calls) if call.name), len(calls)) if calls else 0
        for call in calls[:begun]:
            self._extend(call.arguments)
        if reasoning:
            if not self._is_in("reasoning"):
                self._begin("reasoning")
            self._extend(reasoning)
        if text and self._is_in("text"):
            self._extend(text)
        elif text.strip():
            self._begin("text")
            self._extend(self._space + text)
            self._space = ""
        else:
            self._space += text
        for call in calls[begun:]:
            if call.name:
                self._begin("call", call.name)
            self._extend(call.arguments)

    def _end(self) -> None:
        if not self._blocks or (self._space and self._is_in("reasoning")):
            self._begin("text")
            self._extend(self._space)
        self._end_block(self._is_cut)

    def _end_block(self, is_cut: bool) -> None:
        block = self._blocks[-1]
        end = spoiling_end(block.text) if block.kind == "call" else ""
        block.is_complete = not end if block.kind == "call" else not is_cut
        if self.spoils_cut_calls or not is_cut:
            self._extend(end)
        self._events += self._block_end(block)

    def _is_in(self, kind: str) -> bool:
        return bool(self._blocks) and self._blocks[-1].kind == kind

    def _begin(self, kind: Literal["reasoning", "text", "call"], name: str = "") -> None:
        if self._blocks:
            self._end_block(is_cut=False)
        self._blocks.append(Block(len(self._blocks), kind, name, name and new_call_id()))
        self._events += self._block_start(self._blocks[-1])

    def _extend(self, piece: str) -> None:
        if piece:
            self._blocks[-1].pieces.append(piece)
            self._events += self._block_delta(self._blocks[-1], piece)

    @abc.abstractmethod
    def _block_start(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def _block_delta(self, block: Block, piece: str) -> list[Json]: ...

    @abc.abstractmethod
    def _block_end(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def _finished(self) -> Json:
        """The whole reply, once its blocks have ended."""
