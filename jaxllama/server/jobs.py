"""Turns a request's body into the arguments of `astream`, and its errors back into fields."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxllama.errors import Error, error_context
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.server.bodies import Body, ChatBody, CompletionBody, Turn
from jaxllama.server.limits import MOST_CHOICES
from jaxllama.server.refusals import Refusal, bad_field
from jaxllama.utils.cancellation import check_cancelled
from jaxllama.utils.checks import brief

OPENAI_SAMPLING = {"temperature": 1.0, "top_p": 1.0}
_COMPLETION_TOKENS = 16  # OpenAI's default
_RANDOM_SEED = -1  # as in vLLM and llama.cpp
# The fields that give an option of another name.
_FIELDS = {
    "max_gen_len": "max_tokens",
    "min_gen_len": "min_tokens",
    "json_schema": "response_format",
    "template_args": "chat_template_kwargs",
}


class Job(NamedTuple):
    prompts: list[Any]  # each is run `n` times
    n: int
    options: dict[str, Any]
    given: list[str]  # those that the request states. The rest give way to generation_config.json.

    def blame(self, error: Error) -> Refusal:
        """The model's refusal of this job, in the request's terms."""
        # Several prompts are checked as they are encoded, so a number here only counts choices.
        message = re.sub(r"^Prompt \d+: ", "", str(error))
        if "generation_config.json" in message:
            return Refusal(message, "ignore_generation_config")
        named = [word for word in re.findall(r"\w+", message) if word in self.options]
        prompt = "messages" if isinstance(self.prompts[0], Mapping) else "prompt"
        is_the_prompts = not named or message.startswith(("messages", "The prompt", "max_length"))
        for option, field in _FIELDS.items():
            message = message.replace(option, field)
        return Refusal(message, prompt if is_the_prompts else _FIELDS.get(named[0], named[0]))


@dataclasses.dataclass(frozen=True)
class JobMaker:
    name: str  # of the model
    reader: InputProcessor
    fallback: Mapping[str, Any]

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"There is no model {brief(name)} here. Use {self.name!r}."
            raise Refusal(message, "model", 404, "model_not_found")

    def completion(self, body: CompletionBody) -> Job:
        """Its prompts are ids."""
        options = self._options(body)
        if body.suffix:
            raise bad_field("suffix", "Filling in a middle is not supported. Leave it out.")
        if body.best_of not in (1, body.n):
            raise bad_field("best_of", "It must equal n. Ask for logprobs, and choose by those.")
        if body.max_tokens == 0 and not body.echo:
            raise bad_field("max_tokens", "0 would give nothing. Raise it, or set echo.")
        options |= _stated(max_gen_len=body.max_tokens, top_logprobs=body.logprobs)
        prompts = self._encoded(body, spare=int(body.max_tokens != 0))
        fallback = {**self.fallback, "max_gen_len": _COMPLETION_TOKENS}
        return Job(prompts, body.n, fallback | options, list(options))

    def chat(self, body: ChatBody) -> Job:
        options = self._options(body)
        fallback = {**self.fallback, **self._room(options)}
        if not self.reader.can_chat:
            raise bad_field("messages", "This model has no chat format. Use /v1/completions.")
        if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
            raise bad_field("max_tokens", "It differs from max_completion_tokens. Give one.")
        if body.top_logprobs and not body.logprobs:
            raise bad_field("top_logprobs", "It needs logprobs. Set that to true.")
        options |= _tool_options(body) | _in_use(
            max_gen_len=body.max_completion_tokens or body.max_tokens,
            top_logprobs=body.top_logprobs,
            continue_final_message=body.continue_final_message,
            template_args=body.chat_template_kwargs,
        )
        prompts = [{"messages": list(map(_message, body.messages))}]
        return Job(prompts, body.n, fallback | options, list(options))

    def _options(self, body: Body) -> dict[str, Any]:
        self.check_name(body.model)
        if body.stream_options and not body.stream:
            raise bad_field("stream_options", "It needs stream. Set that to true.")
        sampling = _stated(
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=body.top_k and max(body.top_k, 0),  # other servers turn it off with -1
            min_p=body.min_p,
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            min_gen_len=body.min_tokens,
            stop=[] if body.stop == "" else body.stop,
            # OpenAI's seeds may be negative.
            seed=None if body.seed == _RANDOM_SEED else body.seed and body.seed % 2**64,
            ignore_generation_config=body.ignore_generation_config,
        )
        extras = _in_use(
            stop_token_ids=body.stop_token_ids,
            ignore_eos=body.ignore_eos,
            logit_bias=_checked_bias(body.logit_bias),
        )
        return {**sampling, **extras, **_constraint(body)}

    def _room(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A reply may run to the end of the context, or of a cache that is shorter."""
        ignores = {**self.fallback, **options}.get("ignore_generation_config")
        stated = {} if ignores else self.reader.defaults.options
        cached = self.reader.longest_cached({**self.fallback, **stated, **options})
        is_shorter = 0 < cached < self.reader.max_seq_len
        return {"max_gen_len": None} | ({"max_length": cached} if is_shorter else {})

    def _encoded(self, body: CompletionBody, spare: int) -> list[list[int]]:
        prompts, rows = prompts_of(body), []
        if not 1 <= len(prompts) * body.n <= MOST_CHOICES:
            raise bad_field(
                "prompt",
                f"{len(prompts)} prompts with n={body.n} must make from 1 to {MOST_CHOICES} "
                "choices. Send a prompt, and divide many among several requests.",
            )
        try:
            for index, prompt in enumerate(prompts):
                check_cancelled()
                with error_context(index=index if len(prompts) > 1 else None):
                    self.reader.check_size(prompt)
                    rows.append(self.reader.encode(prompt))
                    self.reader.check_length(rows[-1], spare)
        except Error as e:
            raise Refusal(str(e), "prompt") from None
        return rows


def prompts_of(body: CompletionBody) -> list[Any]:
    prompt = body.prompt
    is_one = isinstance(prompt, str) or (prompt and isinstance(prompt[0], int))
    return [prompt] if is_one else list(prompt)


def _stated(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _in_use(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}


def _checked_bias(bias: dict[str, float]) -> dict[str, float]:
    """Its keys stay text, so that a job is JSON for other processes."""
    for key in bias:
        if not re.fullmatch(r"[0-9]{1,10}", key):
            raise bad_field("logit_bias", f"Its keys must be token ids, got {brief(key)}.")
    return bias


def _constraint(body: Body) -> dict[str, Any]:
    schema: dict[str, Any] | None = None
    if (wanted := body.response_format) and wanted.type != "text":
        schema = wanted.json_schema.content if wanted.json_schema else {"type": "object"}
    return _stated(json_schema=schema, choices=body.choices, regex=body.regex)


def _tool_options(body: ChatBody) -> dict[str, Any]:
    if not body.tools:
        if body.tool_choice not in ("auto", "none"):
            raise bad_field("tool_choice", "There is no tool to call. Give tools.")
        return {}
    return {"tools": body.tools, "tool_choice": body.tool_choice}


def _message(turn: Turn) -> dict[str, Any]:
    message = turn.model_dump(
        exclude_none=True, exclude=None if turn.tool_calls else {"tool_calls"}
    )
    return message | ({"role": "system"} if turn.role == "developer" else {})
