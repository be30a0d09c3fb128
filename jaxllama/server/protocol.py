"""OpenAI's requests and errors, and the arguments of `LLM.astream` that a request stands for.

A field that is not listed here is refused, so none reaches the model. One that is an option of
`generate` is passed on as that option, whose own declaration checks it.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, Self

import pydantic
from pydantic import AfterValidator, Field, WrapValidator
from starlette.responses import Response

from jaxllama.errors import Error, error_context
from jaxllama.llm import LLM
from jaxllama.sampling.options import OPTIONS, PROMPT_OPTIONS
from jaxllama.utils import strict_json
from jaxllama.utils.cancellation import check_cancelled
from jaxllama.utils.checks import brief

MOST_CHOICES = 128  # in a request: its prompts times `n`
MOST_LOGPROBS = 20  # fewer than the sampler always finds, so that none needs its own program
MOST_SCHEMA_CHARACTERS = 100_000
OPENAI_SAMPLING = {"temperature": 1.0, "top_p": 1.0}

_COMPLETION_TOKENS = 16  # OpenAI's default
_RANDOM_SEED = -1  # as in vLLM and llama.cpp
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# The options whose fields have other names.
_FIELD_NAMES = {
    "max_gen_len": "max_tokens",
    "min_gen_len": "min_tokens",
    "json_schema": "response_format",
    "template_args": "chat_template_kwargs",
}


class APIError(Exception):
    """`param` is the field of the request that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> Response:
        text = strict_json.dumps(self.as_json())
        return Response(text, self.status, _HEADERS.get(self.status), "application/json")


def _invalid(field: str, fault: str) -> APIError:
    return APIError(f"{field}: {fault}", field)


class Job(NamedTuple):
    """A call of `astream`. It is JSON, so that other processes can be told of it."""

    prompts: list[Any]  # each is run `n` times
    n: int
    options: dict[str, Any]

    def api_error(self, error: Error) -> APIError:
        """The model's refusal of this job, in the request's terms."""
        message, field = error.reason, error.field
        if error.index is not None and len(self.prompts) > 1:
            message = f"Prompt {error.index // self.n}: {message}"
        if field in _FIELD_NAMES:
            return APIError(
                f"{message} ({field} is {_FIELD_NAMES[field]} here.)", _FIELD_NAMES[field]
            )
        return APIError(message, field)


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

    def enforced_schema(self) -> Object | None:
        if self.json_schema:
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class BaseRequest(Fields):
    """What both endpoints take."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    # Options for which the protocol has a narrower range, or values of its own.
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[str | Texts, _either("a string or a list of strings")] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    choices: Annotated[Texts, Small] | None = None
    regex: Annotated[str, Small] | None = None

    # Options as they are in Python.
    temperature: Any = None
    top_p: Any = None
    min_p: Any = None
    repetition_penalty: Any = None
    min_tokens: Any = None
    stop_token_ids: Any = None
    ignore_eos: Any = None
    ignore_generation_config: Any = None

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
            raise _first_error(e) from None

    def _options(self, defaults: Mapping[str, Any], **own: Any) -> dict[str, Any]:
        """The options that the request states. `own` are those that its endpoint works out."""
        if self.stream_options and not self.stream:
            raise _invalid("stream_options", "It needs stream. Set that to true.")
        stated = {
            name: getattr(self, _FIELD_NAMES.get(name, name), None) for name in PROMPT_OPTIONS
        }
        stated |= {
            # OpenAI's seeds may be negative.
            "seed": None if self.seed == _RANDOM_SEED else self.seed and self.seed % 2**64,
            "stop": [] if self.stop == "" else self.stop,
            "top_k": self.top_k and max(self.top_k, 0),  # other servers turn it off with -1
            "logit_bias": self.logit_bias or None,
            "json_schema": self.response_format and self.response_format.enforced_schema(),
            **own,
        }
        options: dict[str, Any] = {"defaults": dict(defaults)}
        for name, value in stated.items():
            if value is not None:
                field = _FIELD_NAMES.get(name, name)
                try:
                    options[name] = OPTIONS[name].checked(value, alias=field)
                except Error as e:
                    raise APIError(e.reason, field) from None
        return options


class CompletionRequest(BaseRequest):
    prompt: Annotated[
        str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)],
        _either("a string, a list of token ids, or a list of either"),
    ]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: TopCount | None = None
    echo: bool = False
    best_of: int = 1
    suffix: str = ""

    @property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        is_one = isinstance(prompt, str) or (prompt and isinstance(prompt[0], int))
        return [prompt] if is_one else list(prompt)

    def job(self, llm: LLM, defaults: Mapping[str, Any]) -> Job:
        """Its prompts are ids."""
        options = self._options(
            {**defaults, "max_gen_len": _COMPLETION_TOKENS},
            max_gen_len=self.max_tokens or None,
            top_logprobs=self.logprobs,
        )
        if self.suffix:
            raise _invalid("suffix", "Filling in a middle is not supported. Leave it out.")
        if self.best_of not in (1, self.n):
            raise _invalid("best_of", "It must equal n. Ask for logprobs, and choose by those.")
        if self.max_tokens == 0 and not self.echo:
            raise _invalid("max_tokens", "0 would give nothing. Raise it, or set echo.")
        if not 1 <= len(prompts := self.prompts) * self.n <= MOST_CHOICES:
            raise _invalid(
                "prompt",
                f"{len(prompts)} prompts with n={self.n} must make from 1 to {MOST_CHOICES} "
                "choices. Send a prompt, and divide many among several requests.",
            )
        rows, room = [], llm.max_seq_len - (self.max_tokens != 0)
        try:
            for index, prompt in enumerate(prompts):
                check_cancelled()
                with error_context(index=index if len(prompts) > 1 else None):
                    rows.append(llm.tokenize(prompt))
                    # Here, because a prompt is echoed and scored before the model is called.
                    if len(rows[-1]) > room:
                        raise Error(
                            f"The prompt has {len(rows[-1])} tokens, but the server's context of "
                            f"{llm.max_seq_len} has room for {room}. Shorten it."
                        )
        except Error as e:
            raise APIError(str(e), "prompt") from None
        return Job(rows, self.n, options)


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

    def message(self) -> Object:
        message = self.model_dump(
            exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"}
        )
        return message | ({"role": "system"} if self.role == "developer" else {})


class ChatRequest(BaseRequest):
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
    continue_final_message: Any = None
    chat_template_kwargs: Annotated[Object, Small] | None = None

    def job(self, llm: LLM, defaults: Mapping[str, Any]) -> Job:
        options = self._options(
            # A reply may run to the end of the context, or of a cache that is shorter.
            {**defaults, "max_gen_len": None, "max_length": llm.max_seq_len},
            max_gen_len=self.max_completion_tokens or self.max_tokens,
            tools=self.tools or None,
            tool_choice=self.tool_choice if self.tools else None,
        )
        if llm.tokenizer is None or llm.tokenizer.chat_template is None:
            raise _invalid("messages", "This model has no chat format. Use /v1/completions.")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise _invalid("max_tokens", "It differs from max_completion_tokens. Give one.")
        if self.top_logprobs and not self.logprobs:
            raise _invalid("top_logprobs", "It needs logprobs. Set that to true.")
        if not self.tools and self.tool_choice not in ("auto", "none"):
            raise _invalid("tool_choice", "There is no tool to call. Give tools.")
        return Job([{"messages": [turn.message() for turn in self.messages]}], self.n, options)


def _json_object(data: bytes) -> Object:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no number")

    try:
        value = json.loads(
            data, object_pairs_hook=strict_json.marking_repeats, parse_constant=refuse
        )
        strict_json.check(value)
    except RecursionError:
        raise APIError(strict_json.TOO_DEEP) from None
    except ValueError as e:
        raise APIError(f"The body is not valid JSON: {str(e).rstrip('.')}.") from None
    if not isinstance(value, dict):
        raise APIError(f"The body must be a JSON object, got {brief(value)}.")
    return value


def _first_error(error: pydantic.ValidationError) -> APIError:
    fault = error.errors(include_url=False)[0]
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.60}" for key in fault["loc"])
    field = path.removeprefix(".")
    match fault["type"]:
        case "extra_forbidden":
            return _invalid(field, "This server does not support that field. Leave it out.")
        case "missing":
            return _invalid(field, "That field is required. Add it.")
        case "value_error":
            return _invalid(field, f"{fault['ctx']['error']}.")
        case "model_type":
            return _invalid(field, f"Input should be an object, got {brief(fault['input'])}.")
    return _invalid(field, f"{fault['msg']}, got {brief(fault['input'])}.")
