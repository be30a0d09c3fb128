"""The requests of OpenAI's /v1/responses, and those for a response that is kept."""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, WrapValidator

from jaxllama.errors import ContextLengthError, Error
from jaxllama.server.api_error import APIError, invalid
from jaxllama.server.body import Body
from jaxllama.server.chat import (
    AllowedTools,
    Arguments,
    ChatBody,
    Conversation,
    Format,
    function_tool,
    named_tool,
)
from jaxllama.server.fields import Fields, Json, Small, by_type, text_as
from jaxllama.server.reply import FinishedReply, Reply
from jaxllama.server.routes.response_events import ResponseReply, response_id_of
from jaxllama.server.service import Context
from jaxllama.server.store import Stored
from jaxllama.structured.constraints import checked_constraint
from jaxllama.utils.checks import brief

_LOGPROBS = "message.output_text.logprobs"


class TextPart(Fields):
    ignored = {"annotations", "logprobs", "parsed", "id"}

    text: str


class RefusalPart(TextPart):
    text: str = Field(alias="refusal")


_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
Parts = Annotated[
    list[Annotated[TextPart, by_type(refusal=RefusalPart, **dict.fromkeys(_TEXT_TYPES, TextPart))]],
    Field(fail_fast=True),
    text_as("text", type="text"),
]


def _text(parts: list[TextPart], between: str = "\n") -> str:
    return between.join(part.text for part in parts)


class Item(Fields):
    ignored = {"id", "status", "created_by", "provider_data"}
    neutral = {"caller": [{"type": "direct"}], "async": [False]}


class Message(Item):
    ignored = {*Item.ignored, "phase"}

    role: Literal["user", "assistant", "system", "developer"]
    content: Parts = []


class Thought(Item):
    ignored = {*Item.ignored, "encrypted_content"}  # which only another server can have written

    content: Parts = []
    summary: Parts = []


class FunctionCall(Item):
    ignored = {*Item.ignored, "parsed_arguments"}

    call_id: str
    name: str
    arguments: Arguments = Field(default_factory=dict)


class FunctionOutput(Item):
    ignored = {*Item.ignored, "name"}

    call_id: str | None = None
    output: Parts


class Reference(Fields):
    id: str


def _typed(item: Any) -> Any:
    """Messages and references may both leave their type out."""
    is_reference = isinstance(item, dict) and {k for k in item if item[k] is not None} == {"id"}
    return item | {"type": "item_reference"} if is_reference else item


AnyItem = Annotated[
    Fields,
    by_type(
        "message",
        message=Message,
        reasoning=Thought,
        function_call=FunctionCall,
        function_call_output=FunctionOutput,
        item_reference=Reference,
    ),
    BeforeValidator(_typed),
]
_read_item = pydantic.TypeAdapter[Fields](AnyItem).validate_python


class Tool(Fields):
    ignored = {"output_schema"}
    neutral = {"defer_loading": [False], "async": [False], "allowed_callers": [["direct"]]}

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @pydantic.model_validator(mode="after")
    def _strict_if_it_can_be(self) -> Self:
        """That is the default here, unlike in a chat completion."""
        if self.strict is None:
            with contextlib.suppress(Error):
                checked_constraint(json_schema=self.parameters)
                self.strict = True
        return self


class NamedChoice(Fields):
    name: str


def _or_mode(value: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Any:
    if isinstance(value, str) and value not in ("none", "auto", "required"):
        raise ValueError(f'Give "none", "auto", "required" or an object, not {brief(value)}')
    return value if isinstance(value, str) else handler(value)


class TextConfig(Fields):
    ignored = {"verbosity"}

    format: Format = Format(type="text")


class Reasoning(Fields):
    ignored = {"summary", "generate_summary"}  # a response has all of its reasoning
    neutral = {"context": ["auto"], "mode": ["standard"]}

    effort: Any = None


class ResponsesRequest(ChatBody):
    ignored = {
        *(ChatBody.ignored - {"store", "metadata"}),
        *("stream_options", "storage_routing", "access_programs", "client_metadata"),
        *("max_tool_calls", "image", "background_options"),  # for what is refused anyway
    }
    neutral = {"background": [False], "context_management": [[]], "top_logprobs": [0]}
    field_names = {
        **ChatBody.field_names,
        "messages": "input",
        "max_gen_len": "max_output_tokens",
        "json_schema": "text.format",
        "reasoning_effort": "reasoning.effort",
    }

    input: Annotated[list[AnyItem], Field(fail_fast=True), text_as("content", role="user")] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[
        list[Annotated[Tool, by_type(function=Tool)]], Field(fail_fast=True), Small
    ] = []
    tool_choice: Annotated[
        Any, by_type(function=NamedChoice, allowed_tools=AllowedTools), WrapValidator(_or_mode)
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = Field([], fail_fast=True)
    store: bool = True
    metadata: Annotated[Json, Small] = {}

    def refusal(self, error: Error) -> APIError:
        if isinstance(error, ContextLengthError) and self.truncation == "auto":
            error.reason += ' This server drops nothing, even with truncation "auto".'
        return super().refusal(error)

    def _reply(self, context: Context) -> Reply:
        if _LOGPROBS in self.include:
            raise invalid("include", f"For {_LOGPROBS}, use /v1/chat/completions with logprobs.")
        earlier, turns = self._conversation(context), Conversation()
        if self.instructions:
            turns.join("instructions", "system", self.instructions)
        for place, message in zip(earlier.places, earlier.messages, strict=True):
            if message["role"] == "system":
                turns.join(place, "system", message["content"])
            else:
                turns.add(place, message)
        if not turns.messages:
            raise invalid("input", "It is empty. Give a string, or a list of items.")
        choice = self.tool_choice
        job = self._job(
            context.service.llm,
            context.service.defaults,
            turns,
            [function_tool(**dict(tool)) for tool in self.tools],
            named_tool(choice.name) if isinstance(choice, NamedChoice) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            json_schema=self.text.format.enforced_schema(),
            reasoning_effort=self.reasoning.effort,
        )
        # The next request has instructions of its own.
        history = json.dumps(earlier.messages).encode() if self.store else None
        return ResponseReply(job, self.stream, context, self._echo(), history)

    def _conversation(self, context: Context) -> Conversation:
        turns, seen = Conversation(), set()
        if (previous := self.previous_response_id) is not None:
            place = "previous_response_id"
            if (stored := context.service.store.get(context.owner, previous)) is None:
                raise _not_kept(context, place, previous, 400, "previous_response_not_found")
            for message in json.loads(stored.history):
                turns.add(place, message)
            for output in _outputs(stored).values():
                _add_item(turns, place, _read_item(output))
        outputs_of = functools.cache(
            lambda id_: _outputs(context.service.store.get(context.owner, id_))
        )
        for index, item in enumerate(self.input):
            place = f"input[{index}]"
            if isinstance(item, Reference):
                if item.id in seen:  # or a small request could stand for gigabytes
                    raise invalid(f"{place}.id", "That item is given twice. Remove one.")
                seen.add(item.id)
                if (found := outputs_of(response_id_of(item.id)).get(item.id)) is None:
                    raise _not_kept(context, f"{place}.id", item.id)
                item = _read_item(found)
            _add_item(turns, place, item)
        return turns

    def _echo(self) -> Json:
        """The fields that a response repeats."""
        choice = self.tool_choice
        if isinstance(choice, Fields):
            kind = "function" if isinstance(choice, NamedChoice) else "allowed_tools"
            choice = {"type": kind, **choice.model_dump()}
        plain = {
            *("instructions", "previous_response_id", "max_output_tokens", "parallel_tool_calls"),
            *("reasoning", "truncation", "store", "metadata", "temperature", "top_p"),
        }
        return self.model_dump(include=plain) | {
            "tools": [
                {"type": "function", **dict(tool), "strict": bool(tool.strict)}
                for tool in self.tools
            ],
            "tool_choice": choice,
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
        }


def _add_item(turns: Conversation, place: str, item: Fields) -> None:
    match item:
        case Message(role="assistant"):
            turns.add_answer(place, _text(item.content, between=""))
        case Message():
            role = "user" if item.role == "user" else "system"
            turns.add(place, {"role": role, "content": _text(item.content)})
        case Thought() if text := _text(item.content or item.summary):
            turns.add_reasoning(place, text)
        case FunctionCall():
            turns.add_call(place, item.call_id, item.name, item.arguments)
        case FunctionOutput():
            turns.add_result(place, item.call_id, _text(item.output))


def _outputs(stored: Stored | None) -> dict[str, Json]:
    return {item["id"]: item for item in json.loads(stored.response)["output"]} if stored else {}


def _not_kept(
    context: Context, field: str, id_: str, status: int = 404, code: str | None = None
) -> APIError:
    limits = context.service.limits
    return APIError(
        f"{field}: {brief(id_)} is not kept for this API key. A response is kept unless store is "
        f"false, for {limits.store_timeout_s:g} s and within --max_stored_bytes="
        f"{limits.max_stored_bytes}. Send the whole conversation as input.",
        field,
        status,
        code,
    )


class RetrieveRequest(Body):
    ignored = {"include", "include[]", "include_obfuscation"}
    neutral = {"stream": ["false"]}

    response_id: str

    def _reply(self, context: Context) -> Reply:
        return FinishedReply(json.loads(self._found(context, context.service.store.get).response))

    def _found(self, context: Context, find: Callable[[str, str], Stored | None]) -> Stored:
        if (stored := find(context.owner, self.response_id)) is None:
            raise _not_kept(context, "response_id", self.response_id)
        return stored


class DeleteRequest(RetrieveRequest):
    def _reply(self, context: Context) -> Reply:
        self._found(context, context.service.store.pop)
        return FinishedReply({"id": self.response_id, "object": "response", "deleted": True})
