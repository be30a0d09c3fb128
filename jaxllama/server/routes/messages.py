"""The requests of Anthropic's /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

from pydantic import Field

from jaxllama.server.api_error import invalid
from jaxllama.server.body import Stops
from jaxllama.server.chat import (
    ChatBody,
    Conversation,
    Format,
    function_tool,
    named_tool,
    prompt_ids,
)
from jaxllama.server.dispatch import Job
from jaxllama.server.fields import Fields, Json, Small, by_type, text_as
from jaxllama.server.reply import FinishedReply, Reply
from jaxllama.server.routes.message_events import SIGNATURE, MessageReply
from jaxllama.server.service import Context

_ERROR = "Error"  # begins the result of a tool that failed, since templates have no flag for that
_NO_EDITS: list[Json] = [
    {},
    {"edits": []},
    *(
        {"edits": [{"type": "clear_thinking_20251015", "keep": k}]}
        for k in ("all", {"type": "all"})
    ),
]


class Text(Fields):
    ignored = {"citations", "parsed_output"}

    text: str


TextBlocks = Annotated[
    list[Annotated[Text, by_type(text=Text)]], Field(fail_fast=True), text_as("text", type="text")
]


def _text(blocks: list[Text]) -> str:
    return "\n".join(block.text for block in blocks)


class Thought(Fields):
    thinking: str
    signature: str = ""

    @property
    def text(self) -> str:
        is_ours = self.signature.startswith(SIGNATURE)
        return self.thinking or (self.signature.removeprefix(SIGNATURE) if is_ours else "")


class RedactedThought(Fields):
    ignored = {"data"}  # which only another server can have written


class ToolUse(Fields):
    neutral = {"caller": [{"type": "direct"}]}

    id: str
    name: str
    input: Json = {}


class ToolResult(Fields):
    neutral = {"status": ["completed"]}

    tool_use_id: str
    content: TextBlocks = []
    is_error: bool = False

    @property
    def text(self) -> str:
        text = _text(self.content)
        return f"{_ERROR}: {text}" if self.is_error and not text.startswith(_ERROR) else text


AnyBlock = Annotated[
    Fields,
    by_type(
        text=Text,
        thinking=Thought,
        redacted_thinking=RedactedThought,
        tool_use=ToolUse,
        tool_result=ToolResult,
    ),
]


class Turn(Fields):
    # The rest of a reply that is sent back whole.
    ignored = {"id", "type", "model", "stop_reason", "stop_sequence", "usage"}
    neutral = {"clear_at": ["never"]}

    role: Literal["user", "assistant", "system"]
    content: Annotated[list[AnyBlock], Field(fail_fast=True), text_as("text", type="text")]

    def add_to(self, turns: Conversation, place: str) -> None:
        is_reply, blocks = self.role == "assistant", list(enumerate(self.content))
        # A template wants the results straight after their calls.
        blocks.sort(key=lambda pair: not isinstance(pair[1], ToolResult))
        for index, block in blocks or [(0, Text(text=""))]:
            match block:
                case Text() if is_reply:
                    turns.add_answer(place, block.text)
                case Text():
                    turns.join(place, self.role, block.text)
                case Thought() | RedactedThought() if is_reply:
                    turns.add_reasoning(place, block.text if isinstance(block, Thought) else "")
                case ToolUse() if is_reply:
                    turns.add_call(place, block.id, block.name, block.input)
                case ToolResult() if self.role == "user":
                    turns.add_result(place, block.tool_use_id, block.text)
                case _:
                    fault = f"A turn with the role {self.role} cannot have that block. Move it."
                    raise invalid(f"{place}.content[{index}]", fault)


class Tool(Fields):
    ignored = {"eager_input_streaming"}
    neutral = {"defer_loading": [False], "allowed_callers": [["direct"]]}

    name: str
    description: str | None = None
    input_schema: Json
    input_examples: list[Json] = Field([], fail_fast=True)
    strict: bool | None = None

    def as_function(self) -> Json:
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return function_tool(self.name, self.description, self.input_schema | examples, self.strict)


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_option(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise invalid("tool_choice.name", 'The type "tool" needs it. Add it.')
        return named_tool(self.name)


class Thinking(Fields):
    ignored = {"block_binding"}  # for thinking that fails a check which this server does not make

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized", "updates", "titles", "omitted"] = "summarized"


class OutputConfig(Fields):
    effort: Any = None
    format: Format | None = None


class CountRequest(ChatBody):
    ignored = {
        *("metadata", "service_tier", "speed", "inference_geo", "diagnostics"),
        *("billing_policy", "server_timeout_minutes", "user_profile_id", "workspace_id", "betas"),
        *("fallbacks", "fallback_credit_token"),  # for a model that declines, as these never do
    }
    neutral = {"mcp_servers": [[]], "context_management": _NO_EDITS}
    field_names = {
        **ChatBody.field_names,
        "stop": "stop_sequences",
        "json_schema": "output_config.format",
        "reasoning_effort": "output_config.effort",
        "max_reasoning_len": "thinking.budget_tokens",
        "continue_final_message": "messages",
    }

    messages: Annotated[list[Turn], Field(min_length=1, fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    system: TextBlocks = []
    stop: Stops | None = Field(None, alias="stop_sequences")
    tools: Annotated[
        list[Annotated[Tool, by_type("custom", custom=Tool)]], Field(fail_fast=True), Small
    ] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="adaptive")
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the older place of output_config.format
    thread: Any = None

    def job(self, context: Context) -> Job:
        if self.thread is not None:  # at this code, the client's tool runner does without one
            fault = "This server keeps no threads. Send the whole conversation."
            raise invalid("thread", fault, "thread_unsupported_request")
        turns, thinking = Conversation(), self.thinking
        if system := _text(self.system):
            turns.join("system", "system", system)
        for index, turn in enumerate(self.messages):
            turn.add_to(turns, f"messages[{index}]")
        if turns.messages[-1] == {"role": "assistant", "content": ""}:  # a prefill of nothing
            turns.messages.pop()
        last = turns.messages[-1] if turns.messages else {}
        is_prefilled = last.get("role") == "assistant" and "tool_calls" not in last
        wanted, effort = self.output_config.format or self.output_format, self.output_config.effort
        budget = (
            self.max_reasoning_len if thinking.budget_tokens is None else thinking.budget_tokens
        )
        return self._job(
            context.service.llm,
            context.service.defaults,
            turns,
            [tool.as_function() for tool in self.tools],
            self.tool_choice.as_option(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            json_schema=wanted and wanted.enforced_schema(),
            continue_final_message=is_prefilled,
            # An effort also makes a model think that would not unless it is asked.
            reasoning_effort={"disabled": "none", "enabled": effort or "max"}.get(
                thinking.type, effort
            ),
            max_reasoning_len=None if thinking.type == "disabled" else budget,
        )

    def _reply(self, context: Context) -> Reply:
        ids = prompt_ids(context.service.llm, self.job(context))
        return FinishedReply({"input_tokens": len(ids)})


class MessagesRequest(CountRequest):
    max_tokens: Annotated[int, Field(ge=1)]

    def _reply(self, context: Context) -> Reply:
        shows_thinking = self.thinking.display != "omitted"
        return MessageReply(self.job(context), self.stream, context.model, shows_thinking)
