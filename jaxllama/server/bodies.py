"""The fields of each request. One that is not listed here is refused, so none reaches the model."""

import json
from typing import Annotated, Any, Literal, NoReturn, Self

import pydantic
from pydantic import AfterValidator, Field, WrapValidator

from jaxllama.server.limits import MOST_CHOICES, MOST_LOGPROBS, MOST_SCHEMA_CHARACTERS
from jaxllama.server.refusals import Refusal, bad_field
from jaxllama.utils import strict_json
from jaxllama.utils.checks import brief


def _small(value: Any) -> Any:
    if (size := len(json.dumps(value, ensure_ascii=False))) > MOST_SCHEMA_CHARACTERS:
        raise ValueError(
            f"It has {size:,} characters, over the limit of {MOST_SCHEMA_CHARACTERS:,}. Shorten it"
        )
    return value


def _either(wanted: str) -> WrapValidator:
    """One message for a union, where pydantic would give one for each member."""

    def validate(value: Any, handler: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except pydantic.ValidationError:
            raise ValueError(f"Give {wanted}, not {brief(value)}") from None

    return WrapValidator(validate)


Object = dict[str, Any]
Ids = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
TopCount = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Small = AfterValidator(_small)


class Fields(pydantic.BaseModel, strict=True, extra="forbid", allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if item is not None}


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding, which no client reads


class NamedSchema(Fields):
    content: Annotated[Object, Small] = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # a schema is enforced either way


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('Give json_schema with the type "json_schema", and with no other')
        return self


class Body(Fields):
    """What both endpoints take."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[str | Texts, _either("a string or a list of strings")] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat | None = None

    # Beyond OpenAI's.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Share | None = None
    repetition_penalty: float | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    stop_token_ids: Ids = []
    ignore_eos: bool = False
    ignore_generation_config: bool | None = None
    choices: Annotated[Texts, Small] | None = None
    regex: Annotated[str, Small] | None = None

    # OpenAI's bookkeeping and hints, which change no result.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    prediction: Any = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(_json_object(data))
        except pydantic.ValidationError as e:
            raise _first_fault(e) from None


class CompletionBody(Body):
    prompt: Annotated[
        str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)],
        _either("a string, a list of token ids, or a list of either"),
    ]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: int = 1
    suffix: str = ""


class Function(Fields, extra="ignore"):
    name: str
    arguments: Annotated[pydantic.Json[Object] | Object, _either("a JSON object, or its text")]


class PastCall(Fields, extra="ignore"):  # clients add keys of their own to a call that they echo
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Turn(Fields):
    role: str
    content: Annotated[str | list[Object], _either("a string or a list of parts")] = ""
    name: str | None = None
    tool_calls: list[PastCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # These are in a reply that a client sends back, and say nothing that its content does not.
    annotations: Any = Field(None, exclude=True)
    parsed: Any = Field(None, exclude=True)

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        says_more = self.tool_calls or self.reasoning or self.reasoning_content
        if "content" not in self.model_fields_set and not says_more:
            raise ValueError("It has neither content nor tool_calls. Give one")
        return self


class ChatBody(Body):
    messages: Annotated[list[Turn], Field(min_length=1, fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[list[Object], Field(fail_fast=True), Small] = []
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | Object,
        _either('"none", "auto", "required" or an object that names a function'),
    ] = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = Field([], fail_fast=True)

    # Beyond OpenAI's.
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[Object, Small] = {}


def _json_object(data: bytes) -> Object:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no number")

    try:
        value = json.loads(
            data, object_pairs_hook=strict_json.marking_repeats, parse_constant=refuse
        )
        strict_json.check(value)
    except RecursionError:
        raise Refusal(strict_json.TOO_DEEP) from None
    except ValueError as e:
        raise Refusal(f"The body is not valid JSON: {str(e).rstrip('.')}.") from None
    if not isinstance(value, dict):
        raise Refusal(f"The body must be a JSON object, got {brief(value)}.")
    return value


def _first_fault(error: pydantic.ValidationError) -> Refusal:
    fault = error.errors(include_url=False)[0]
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.60}" for key in fault["loc"])
    field = path.removeprefix(".")
    match fault["type"]:
        case "extra_forbidden":
            return bad_field(field, "This server does not support that field. Leave it out.")
        case "missing":
            return bad_field(field, "That field is required. Add it.")
        case "value_error":
            return bad_field(field, f"{fault['ctx']['error']}.")
        case "model_type":
            return bad_field(field, f"Input should be an object, got {brief(fault['input'])}.")
    return bad_field(field, f"{fault['msg']}, got {brief(fault['input'])}.")
