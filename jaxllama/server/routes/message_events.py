"""The reply of Anthropic's /v1/messages: its content blocks, and the events that build them."""

import json
import secrets

from jaxllama import Chunk
from jaxllama.server.api_error import APIError
from jaxllama.server.dispatch import Job
from jaxllama.server.fields import Json
from jaxllama.server.reply import Block, BlockReply, Usage

# Clients send thinking back only if it has a signature. Thinking that is not shown follows this.
SIGNATURE = "jaxllama:"

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(BlockReply):
    # The client runs nothing once stop_reason tells of a cut, and would raise at a spoiled call.
    spoils_cut_calls = False

    def __init__(self, job: Job, streams: bool, model: str, shows_thinking: bool) -> None:
        super().__init__(job, streams)
        self._shows_thinking, self._max_tokens = shows_thinking, job.options["max_gen_len"]
        self._begun: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def first_events(self, first: Chunk | None) -> list[Json]:
        assert first is not None
        usage = _usage(Usage(len(first.prompt_tokens), first.cached_tokens))
        return [{"type": "message_start", "message": {**self._begun, "usage": usage}}]

    def last_events(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._stop(), "usage": _usage(self.usage())}
        return [ending, {"type": "message_stop"}]

    def error_events(self, error: APIError) -> list[Json]:
        return [error.for_anthropic()]

    def _block_start(self, block: Block) -> list[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _block_delta(self, block: Block, piece: str) -> list[Json]:
        if block.kind == "reasoning" and not self._shows_thinking:
            return []
        kind, key = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, key: piece})]

    def _block_end(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        signature = self._content(block)["signature"]
        return [_delta(block, {"type": "signature_delta", "signature": signature}), stop]

    def _finished(self) -> Json:
        content = list(map(self._content, self._blocks))
        return {**self._begun, "content": content, **self._stop(), "usage": _usage(self.usage())}

    def _content(self, block: Block) -> Json:
        text = block.text
        if block.kind == "call":
            arguments = json.loads(text or "{}")
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        if block.kind == "reasoning":
            shown, hidden = (text, "") if self._shows_thinking else ("", text)
            return {"type": "thinking", "thinking": shown, "signature": SIGNATURE + hidden}
        return {"type": "text", "text": text}

    def _stop(self) -> Json:
        done = self.done[0]
        if self._is_cut:
            is_at_limit = len(done.tokens) == self._max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif done.tool_calls:
            reason = "tool_use"
        else:
            reason = "end_turn" if done.stop_reason is None else "stop_sequence"
        sequence = done.stop_reason if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(usage: Usage) -> Json:
    """Anthropic counts a prompt's cached tokens apart from its others."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
