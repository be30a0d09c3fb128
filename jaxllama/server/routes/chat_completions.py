"""OpenAI's /v1/chat/completions."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, Field, WrapValidator

from jaxllama import Chunk, Completion
from jaxllama.llm import LLM
from jaxllama.sampling.options import CHAT_OPTIONS, REASONING_OPTIONS
from jaxllama.server.api_error import invalid
from jaxllama.server.chat import AllowedTools, Arguments, ChatBody, Conversation
from jaxllama.server.dispatch import Job
from jaxllama.server.fields import CACHE_HINTS, Fields, Json, Small, either
from jaxllama.server.reply import Reply, new_call_id, spoiling_end, whole_calls
from jaxllama.server.routes.completion_base import ChoicesReply, CompletionBody, TopCount
from jaxllama.server.service import Context
from jaxllama.tokenizer import ToolCallDelta


def _without_hints(given: Json) -> Json:
    """A template may write a part or a tool out whole. LiteLLM puts hints in a tool's function."""
    return {
        key: _without_hints(value) if key == "function" and isinstance(value, dict) else value
        for key, value in given.items()
        if key not in CACHE_HINTS
    }


Unhinted = Annotated[Json, AfterValidator(_without_hints)]


class Function(Fields, extra="ignore"):
    name: str
    arguments: Arguments = Field(default_factory=dict)


class PastCall(Fields, extra="ignore"):  # clients add keys of their own to a call that they echo
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Turn(Fields):
    # What clients keep in a reply that they send back.
    ignored = {"id", "status", "annotations", "parsed", "provider_specific_fields"}
    neutral = {"refusal": [""], "images": [[]], "thinking_blocks": [[]], "reasoning_details": [[]]}

    role: str
    content: Annotated[str | list[Unhinted], either("a string or a list of parts")] = ""
    name: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("It has no content. Give a string")
        return self

    def message(self) -> Json:
        message = self.model_dump(
            exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"}
        )
        return message | ({"role": "system"} if self.role == "developer" else {})


class AllowedChoice(Fields):
    ignored = {"type"}

    allowed_tools: AllowedTools


def _or_allowed(value: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Any:
    is_subset = isinstance(value, dict) and value.get("type") == "allowed_tools"
    return AllowedChoice.model_validate(value).allowed_tools if is_subset else handler(value)


class ChatCompletionRequest(ChatBody, CompletionBody):
    # No open model was trained to take `verbosity`, which promises nothing of a reply.
    ignored = {*ChatBody.ignored, "verbosity"}
    neutral = {"modalities": [[], ["text"]], "functions": [[]], "function_call": ["none", "auto"]}
    field_names = {**ChatBody.field_names, **CompletionBody.field_names}

    messages: Annotated[list[Turn], Field(min_length=1, fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1, lt=2**64)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Unhinted], Field(fail_fast=True), Small] = []
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Json,
        either('"none", "auto", "required" or an object that names a function'),
        WrapValidator(_or_allowed),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Any = None

    # vLLM's.
    continue_final_message: Any = None
    add_generation_prompt: bool = True

    def job(self, llm: LLM, defaults: Mapping[str, Any]) -> Job:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise invalid("max_tokens", "It differs from max_completion_tokens. Give one.")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "It needs logprobs. Set that to true.")
        turns = Conversation()
        for index, turn in enumerate(self.messages):
            turns.add(f"messages[{index}]", turn.message())
        job = self._job(
            llm,
            defaults,
            turns,
            self.tools,
            self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            n=self.n,
            max_gen_len=self.max_completion_tokens or self.max_tokens,
            json_schema=self.response_format.enforced_schema(),
        )
        is_finished = not (self.add_generation_prompt or self.continue_final_message)
        return _as_plain_prompt(llm, job) if is_finished else job

    def _reply(self, context: Context) -> Reply:
        job = self.job(context.service.llm, context.service.defaults)
        return ChatCompletionReply(self, job, context)


def _as_plain_prompt(llm: LLM, job: Job) -> Job:
    """What follows a finished conversation is no reply, so it has no reasoning and no calls."""
    assert llm.tokenizer is not None
    options = dict(job.options)
    of_a_reply = [name for name in REASONING_OPTIONS if name in options]
    if options.get("tool_choice", "auto") not in ("none", "auto"):
        of_a_reply.append("tool_choice")
    if of_a_reply:
        raise invalid(of_a_reply[0], "It needs add_generation_prompt. Set that to true.")
    chat = {name: options.pop(name) for name in CHAT_OPTIONS if name in options}
    ids = llm.tokenizer.encode_chat(**job.prompts[0], add_generation_prompt=False, **chat)
    return Job([ids], job.n, options)


class ChatCompletionReply(ChoicesReply):
    prefix, whole_kind, event_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatCompletionRequest, job: Job, context: Context) -> None:
        super().__init__(body, 1, context.model)
        self.job, self._body, self._formatter = job, body, context.service.formatter
        self._last_calls: dict[int, tuple[int, list[str]]] = {}  # by choice: its index and pieces

    def whole(self) -> Json:
        ids = {"prompt_token_ids": self.done[0].prompt_tokens} if self._returns_ids else {}
        return super().whole() | ids

    def first_events(self, first: Chunk | None) -> list[Json]:
        events = super().first_events(first)
        if first and self._returns_ids:
            events[0]["prompt_token_ids"] = first.prompt_tokens
        return events

    def _choice(self, index: int) -> Json:
        done = self.done[index]
        message: Json = {"role": "assistant", "content": done.text, "refusal": None}
        message |= _reasoning(done.reasoning)
        if calls := list(map(_call, whole_calls(done.tool_calls))):
            message |= {"content": done.text if done.text.strip() else None, "tool_calls": calls}
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(done),
            "finish_reason": _reason(done),
        }

    def _openings(self) -> list[Json]:
        return [_delta(index, {"role": "assistant", "content": ""}) for index in self._indices]

    def _deltas(self, chunk: Chunk) -> list[Json]:
        # Some clients read only one kind from a delta, and some take any content, even an empty
        # one, for the end of the reasoning.
        said = [_reasoning(chunk.reasoning)] if chunk.reasoning else []
        if chunk.text:
            said.append({"content": chunk.text})
        for piece in chunk.tool_calls:
            if piece.name:
                said += filter(None, [self._call_end(chunk.index)])
                self._last_calls[chunk.index] = piece.index, []
            self._last_calls[chunk.index][1].append(piece.arguments)
            said.append(_call_delta(piece))
        if not said and (self._body.logprobs or self._returns_ids):
            said.append({})
        deltas = [_delta(chunk.index, part) for part in said]
        if deltas:
            deltas[-1]["logprobs"] = self._logprobs(chunk)
        if chunk.completion:
            # In one delta, so that OpenAI's client reports the length and not the call's JSON.
            end = self._call_end(chunk.index)
            deltas.append(_delta(chunk.index, end, _reason(chunk.completion)))
        return deltas

    def _call_end(self, choice: int) -> Json:
        """Empty, unless the choice's last call was left open."""
        index, pieces = self._last_calls.pop(choice, (0, ["{}"]))
        end = spoiling_end("".join(pieces))
        return _call_delta(ToolCallDelta(index, "", end)) if end else {}

    def _logprobs(self, scored: Chunk | Completion) -> Json | None:
        body = self._body
        return self._formatter.for_chat(scored, bool(body.top_logprobs)) if body.logprobs else None


def _delta(index: int, delta: Json, reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": reason}


def _reasoning(text: str) -> Json:
    """vLLM's clients look for the first name, and llama.cpp's and SGLang's for the second."""
    return {"reasoning": text, "reasoning_content": text} if text else {}


def _reason(done: Completion) -> str:
    return "tool_calls" if done.tool_calls and done.finish_reason == "stop" else done.finish_reason


def _call_delta(piece: ToolCallDelta) -> Json:
    call = _call(piece) if piece.name else {"function": {"arguments": piece.arguments}}
    return {"tool_calls": [{"index": piece.index, **call}]}


def _call(start: ToolCallDelta) -> Json:
    function = {"name": start.name, "arguments": start.arguments}
    return {"id": new_call_id(), "type": "function", "function": function}
