"""The one chat request, into which each route translates its conversation and its tools."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, PrivateAttr

from jaxllama.errors import Error, error_context
from jaxllama.llm import LLM
from jaxllama.server.api_error import APIError, invalid
from jaxllama.server.body import SamplingBody
from jaxllama.server.dispatch import Job
from jaxllama.server.fields import Fields, Json, Small, either
from jaxllama.utils.checks import brief

Arguments = Annotated[str | Json, either("a JSON object, or its text")]


class Conversation:
    """Makes turns of a protocol's items or blocks. Each is given with its place in the request."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.places: list[str] = []

    def add(self, place: str, message: Json) -> None:
        self.messages.append(message)
        self.places.append(place)

    def join(self, place: str, role: str, text: str) -> None:
        """Adds to the last turn if it has this role. Many templates refuse two of one in a row."""
        turn = self._turn(place, role)
        turn["content"] += f"\n{text}" if turn["content"] else text

    def add_answer(self, place: str, text: str) -> None:
        self._turn(place, "assistant")["content"] += text

    def add_reasoning(self, place: str, text: str) -> None:
        turn = self._turn(place, "assistant")
        if text:
            turn["reasoning"] = turn.get("reasoning", "") + text

    def add_call(self, place: str, call_id: str, name: str, arguments: str | Json) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._turn(place, "assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, place: str, call_id: str | None, text: str) -> None:
        link = {"tool_call_id": call_id} if call_id else {}
        self.add(place, {"role": "tool", "content": text, **link})

    def _turn(self, place: str, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.add(place, {"role": role, "content": ""})
        return self.messages[-1]


def function_tool(name: str, description: str | None, parameters: Any, strict: bool | None) -> Json:
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


class AllowedTools(Fields):
    """OpenAI's `tool_choice` that leaves the model only some of the tools."""

    mode: Literal["auto", "required"]
    tools: Annotated[list[Json], Field(fail_fast=True)]

    def among(self, tools: list[Json]) -> list[Json]:
        offered, allowed = list(map(_tool_name, tools)), list(map(_tool_name, self.tools))
        if missing := [name for name in allowed if name not in offered]:
            raise invalid("tool_choice", f"It allows {brief(missing[0])}. Add that to tools.")
        return [tool for tool, name in zip(tools, offered, strict=True) if name in allowed]


def _tool_name(tool: Json) -> Any:
    function = tool.get("function")
    return (function if isinstance(function, dict) else tool).get("name")


class Format(Fields):
    """The form of an answer, in Responses and in Anthropic's messages."""

    ignored = {"description", "strict"}  # a schema is enforced either way

    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    content: Annotated[Json, Small] | None = Field(default=None, alias="schema")

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.content is not None):
            raise ValueError('Give a schema with the type "json_schema", and with no other')
        return self

    def enforced_schema(self) -> Json | None:
        return {"type": "object"} if self.type == "json_object" else self.content


class ChatBody(SamplingBody):
    """What every route for chats takes."""

    field_names = {**SamplingBody.field_names, "template_args": "chat_template_kwargs"}

    max_reasoning_len: Any = None
    chat_template_kwargs: Annotated[Json, Small] | None = None

    _places: list[str] = PrivateAttr([])

    def _job(
        self,
        llm: LLM,
        defaults: Mapping[str, Any],
        turns: Conversation,
        tools: list[Json],
        choice: str | Json | AllowedTools,
        *,
        parallel_tool_calls: bool,
        n: int = 1,
        **own: Any,
    ) -> Job:
        """`own` are the other options that the route works out."""
        self._places = turns.places
        if isinstance(choice, AllowedTools):
            tools, choice = choice.among(tools), choice.mode
        options = self._options(
            # A reply may run to the end of the context, or of a cache that is shorter.
            {**defaults, "max_gen_len": None, "max_length": llm.max_seq_len},
            tools=tools or None,
            tool_choice=choice if tools else None,
            parallel_tool_calls=parallel_tool_calls if tools else None,
            **own,
        )
        if llm.tokenizer is None or llm.tokenizer.chat_template is None:
            field = self.field_names.get("messages", "messages")
            raise invalid(field, "This model has no chat format. Use /v1/completions.")
        if not tools and choice not in ("auto", "none"):
            raise invalid("tool_choice", "There is no tool to call. Give tools.")
        return Job([{"messages": turns.messages}], n, options)

    def refusal(self, error: Error) -> APIError:
        if places := self._places:
            error.reason = re.sub(
                r"^messages\[(\d+)\]", lambda found: places[int(found[1])], error.reason
            )
        return super().refusal(error)


def prompt_ids(llm: LLM, job: Job) -> list[int]:
    """What the model would be given for a chat's job."""
    own = {name: value for name, value in job.options.items() if name != "defaults"}
    with error_context(field="messages"):
        return llm.tokenize(job.prompts[0] | own)
