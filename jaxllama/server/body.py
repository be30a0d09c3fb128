"""What the routes' requests share, and the arguments of `LLM.astream` that they stand for.

A field that is an option of `generate` is passed on as that option, whose own declaration checks
it. An option that is no field cannot be reached.
"""

import asyncio
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from jaxllama.errors import ContextLengthError, Error, error_context
from jaxllama.llm import LLM
from jaxllama.sampling.options import OPTIONS, PROMPT_OPTIONS
from jaxllama.server.api_error import APIError
from jaxllama.server.fields import Fields, Ids, Json, Small, Texts, either
from jaxllama.server.reply import Reply
from jaxllama.server.service import Context
from jaxllama.utils.cancellation import check_cancelled

_RANDOM_SEED = -1  # as in vLLM and llama.cpp

Penalty = Annotated[float, Field(ge=-2, le=2)]
Stops = Annotated[str | Texts, either("a string or a list of strings")]
Prompts = Annotated[
    str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)],
    either("a string, a list of token ids, or a list of either"),
]


class Body(Fields):
    """A route's request."""

    # OpenAI's bookkeeping, and its hints about speed.
    ignored = {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    }
    # The arguments of `LLM` whose fields have other names.
    field_names: ClassVar[Mapping[str, str]] = {}

    model: str | None = None

    async def reply(self, context: Context) -> Reply:
        """Does all that comes before generating. A route that awaits the model overrides this."""
        return await asyncio.to_thread(self._reply, context)

    def _reply(self, context: Context) -> Reply:
        raise NotImplementedError

    def refusal(self, error: Error) -> APIError:
        """The model's refusal of this request, in the request's terms."""
        message, field = str(error), self.field_names.get(error.field or "", error.field)
        if field != error.field and f"{error.field}" in message:
            message += f" ({error.field} is {field} here.)"
        if isinstance(error, ContextLengthError):
            # LangChain, and Anthropic's clients, know it by these words and not by its code.
            message = f"The prompt is too long. {message}"
            return APIError(message, field, code="context_length_exceeded")
        return APIError(message, field)


class SamplingBody(Body):
    """What every route that generates takes."""

    field_names = {"max_gen_len": "max_tokens", "min_gen_len": "min_tokens"}

    stream: bool = False

    # Options for which the protocol has a narrower range, or values of its own.
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stops | None = None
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

    def _options(self, defaults: Mapping[str, Any], **own: Any) -> Json:
        """The options that the request states. `own` are those that its route works out."""
        names = self.field_names
        stated = {name: self.__dict__.get(names.get(name, name)) for name in PROMPT_OPTIONS}
        stated |= {
            # OpenAI's seeds may be negative.
            "seed": None if self.seed == _RANDOM_SEED else self.seed and self.seed % 2**64,
            "stop": [] if self.stop == "" else self.stop,
            "top_k": self.top_k and max(self.top_k, 0),  # other servers turn it off with -1
            "logit_bias": self.logit_bias or None,
            **own,
        }
        options: Json = {"defaults": dict(defaults)}
        for name, value in stated.items():
            if value is not None:
                field = names.get(name, name)
                try:
                    options[name] = OPTIONS[name].checked(value, alias=field)
                except Error as e:
                    raise APIError(e.reason, field) from None
        return options


def each_prompt(prompts: Prompts) -> list[Any]:
    is_one = isinstance(prompts, str) or (prompts and isinstance(prompts[0], int))
    return [prompts] if is_one else list(prompts)


def tokenized(llm: LLM, prompts: list[Any], room: int) -> list[list[int]]:
    """Refuses any of more than `room` tokens before the model has worked on the others."""
    rows = []
    for index, prompt in enumerate(prompts):
        check_cancelled()
        with error_context(field="prompt", index=index if len(prompts) > 1 else None):
            rows.append(llm.tokenize(prompt))
            if len(rows[-1]) > room:
                raise ContextLengthError(
                    f"The prompt has {len(rows[-1])} tokens, but the server's context of "
                    f"{llm.max_seq_len} has room for {room}. Shorten it."
                )
    return rows
