"""The reply of /v1/responses: its output items, and the typed events that build them."""

import itertools
import secrets
import time
from typing import Any

from jaxllama import Chunk
from jaxllama.server.api_error import APIError
from jaxllama.server.dispatch import Job
from jaxllama.server.fields import Json
from jaxllama.server.reply import Block, BlockReply
from jaxllama.server.service import Context
from jaxllama.utils import strict_json

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
_ID_DIGITS = 32


def response_id_of(item_id: str) -> str:
    """An item's id has its response's, so that the store needs no index of items."""
    return f"resp_{item_id.partition('_')[2][:_ID_DIGITS]}"


class ResponseReply(BlockReply):
    def __init__(
        self, job: Job, streams: bool, context: Context, echo: Json, history: bytes | None
    ) -> None:
        """`history` is to be kept with the response, if that is kept."""
        super().__init__(job, streams)
        self._context, self._history = context, history
        self._digits, self._numbers = secrets.token_hex(_ID_DIGITS // 2), itertools.count()
        self._output: list[Json] = []
        self._place: Json = {}  # the keys by which an event names the block that is under way
        self._begun: Json = {
            "id": f"resp_{self._digits}",
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **echo,
        }

    def first_events(self, first: Chunk | None) -> list[Json]:
        return [self._event(name, response=self._begun) for name in ("created", "in_progress")]

    def last_events(self) -> list[Json]:
        response = self._finished()
        return [self._event(response["status"], response=response)]

    def error_events(self, error: APIError) -> list[Json]:
        """OpenAI's client raises at the key `error`, and its type has the same keys flat."""
        nested = error.for_openai()
        fault = {"code": "server_error", "message": str(error)}
        failed = self._begun | {"status": "failed", "error": fault, "output": self._output}
        event = self._event("", **nested["error"] | nested) | {"type": "error"}
        return [event, self._event("failed", response=failed)]

    def _block_start(self, block: Block) -> list[Json]:
        item_id = f"{_ID_PREFIXES[block.kind]}_{self._digits}{block.index}"
        self._place = {"item_id": item_id, "output_index": block.index}
        item = _item(item_id, block, "in_progress", [])
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            self._place["content_index"] = 0
            events.append(self._event("content_part.added", **self._place, part=_part(block)))
        return events

    def _block_delta(self, block: Block, piece: str) -> list[Json]:
        event = self._event(f"{_EVENT_NAMES[block.kind]}.delta", **self._place, delta=piece)
        if block.kind == "text":
            event["logprobs"] = []
        return [event]

    def _block_end(self, block: Block) -> list[Json]:
        name, place, text = f"{_EVENT_NAMES[block.kind]}.done", self._place, block.text
        if block.kind == "call":
            parts = []
            events = [self._event(name, **place, name=block.name, arguments=text)]
        else:
            parts = [_part(block)]
            logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
            events = [
                self._event(name, **place, text=text, **logprobs),
                self._event("content_part.done", **place, part=parts[0]),
            ]
        status = "completed" if block.is_complete else "incomplete"
        item = _item(place["item_id"], block, status, parts)
        self._output.append(item)
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _finished(self) -> Json:
        usage, context = self.usage(), self._context
        response: Json = self._begun | {
            "status": "incomplete" if self._is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "completed_at": None if self._is_cut else int(time.time()),
            "output": self._output,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        }
        if self._history is not None:
            data, store = strict_json.dumps(response).encode(), context.service.store
            response["store"] = store.put(context.owner, response["id"], self._history, data)
        return response

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(block: Block) -> Json:
    part = {"type": _EVENT_NAMES[block.kind], "text": block.text}
    return part if block.kind == "reasoning" else {**part, "annotations": [], "logprobs": []}


def _item(item_id: str, block: Block, status: str, parts: list[Json]) -> Json:
    item: Json = {"id": item_id, "status": status}
    if block.kind == "call":
        call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
        return item | {"type": "function_call", **call}
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": parts}
    return item | {"type": "message", "role": "assistant", "content": parts}
