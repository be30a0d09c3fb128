"""The one chat request, into which each route translates its conversation and its tools."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr

from jaxllama.errors import Error
from jaxllama.llm import LLM
from jaxllama.server.api_error import APIError, invalid
from jaxllama.server.calls import Job
from jaxllama.server.fields import Fields, Json, Small, either
from jaxllama.server.protocol import Sampling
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chat:
    messages: list[Json]
    places: list[str] | None = None  # of the messages, unless the request has them as they are
    tools: list[Json]
    tool_choice: str | Json | AllowedTools
    parallel_tool_calls: bool
    options: Json  # the others that its route works out


class ChatBody(Sampling):
    """A request that stands for a `Chat`."""

    field_names = {**Sampling.field_names, "template_args": "chat_template_kwargs"}

    max_reasoning_len: Any = None
    chat_template_kwargs: Annotated[Json, Small] | None = None

    _places: list[str] | None = PrivateAttr(None)

    def _job(self, llm: LLM, defaults: Mapping[str, Any], chat: Chat, n: int = 1) -> Job:
        self._places, tools, choice = chat.places, chat.tools, chat.tool_choice
        if isinstance(choice, AllowedTools):
            tools, choice = choice.among(tools), choice.mode
        options = self._options(
            # A reply may run to the end of the context, or of a cache that is shorter.
            {**defaults, "max_gen_len": None, "max_length": llm.max_seq_len},
            tools=tools or None,
            tool_choice=choice if tools else None,
            parallel_tool_calls=chat.parallel_tool_calls if tools else None,
            **chat.options,
        )
        if llm.tokenizer is None or llm.tokenizer.chat_template is None:
            field = self.field_names.get("messages", "messages")
            raise invalid(field, "This model has no chat format. Use /v1/completions.")
        if not tools and choice not in ("auto", "none"):
            raise invalid("tool_choice", "There is no tool to call. Give tools.")
        return Job([{"messages": chat.messages}], n, options)

    def refusal(self, error: Error) -> APIError:
        if places := self._places:
            error.reason = re.sub(
                r"^messages\[(\d+)\]", lambda found: places[int(found[1])], error.reason
            )
        return super().refusal(error)


def prompt_ids(llm: LLM, job: Job) -> list[int]:
    """What the model would be given for a chat's job."""
    own = {name: value for name, value in job.options.items() if name != "defaults"}
    return llm.tokenize(job.prompts[0] | own)
