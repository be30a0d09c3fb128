"""The options of `generate`, which vLLM calls `SamplingParams`.

Each is declared here alone. The keywords of `LLM`'s calls, their docstrings, the command line's
flags and the columns of a prompts file are all made from these fields.
"""

import dataclasses
import hashlib
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxllama.errors import SettingError
from jaxllama.hooks.hook import Hook
from jaxllama.utils.checks import (
    brief,
    check_names,
    check_number,
    check_options,
    checked_integer,
    declared_options,
    integer,
    number,
    option,
)

MAX_STOP_CHARACTERS = 100_000  # each step searches for all of them
MOST_BIASES = 1024  # the sampler has room for this many in each row
MOST_STOP_IDS = 1024
# Each `reasoning_effort`, and the `max_reasoning_len` that it stands for.
REASONING_EFFORTS = {
    "none": 0,
    "minimal": 256,
    "low": 1024,
    "medium": 4096,
    "high": 16384,
    "xhigh": 32768,
    "max": None,
}

Hooks = Mapping[str, Callable[[Any], Any] | Hook] | None


def _checked_biases(name: str, given: Any) -> dict[int, float] | None:
    if not isinstance(given, Mapping):
        raise SettingError(f"{name} must map ids to amounts, as {{7: -5}}, got {brief(given)}.")
    if len(given) > MOST_BIASES:
        raise SettingError(
            f"{name} is over its limit of {MOST_BIASES:,} ids. Use fewer, or a constraint such "
            "as regex."
        )
    biases = {}
    for key, amount in given.items():
        # JSON's keys are text.
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = checked_integer(f"An id in {name}", int(key) if is_digits else key, 0)
        if token in biases:
            raise SettingError(f"{name} has the id {token} twice. Remove one.")
        if not (isinstance(amount, numbers.Real) and amount == -math.inf):
            check_number(f"{name}[{token}]", amount, -1e30, 1e30, "or -inf, which bans it")
        biases[token] = float(amount)
    return biases or None


def _checked_stops(name: str, given: Any) -> tuple[str, ...]:
    stops = _as_tuple(given)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise SettingError(f"{name} must hold strings that are not empty, got {brief(stops)}.")
    if sum(map(len, stops)) > MAX_STOP_CHARACTERS:
        raise SettingError(
            f"{name} is over its limit of {MAX_STOP_CHARACTERS:,} characters in all. Use fewer "
            "or shorter strings."
        )
    return stops


def _checked_stop_ids(name: str, given: Any) -> tuple[int, ...]:
    if len(ids := _as_tuple(given)) > MOST_STOP_IDS:
        raise SettingError(f"{name} is over its limit of {MOST_STOP_IDS:,} ids. Use fewer.")
    return tuple(checked_integer(name, token, 0) for token in ids)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _checked_printable(name: str, given: Any) -> str:
    if not (isinstance(given, str) and given.isprintable()):
        raise SettingError(f"{name} must be a string of printable characters, got {brief(given)}.")
    return given


def _checked_effort(name: str, given: Any) -> str:
    if not (isinstance(given, str) and given in REASONING_EFFORTS):
        efforts = ", ".join(REASONING_EFFORTS)
        raise SettingError(f"{name} must be one of {efforts}, got {brief(given)}.")
    return given


def _checked_defaults(name: str, given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise SettingError(f"{name} must map options to their values, got {brief(given)}.")
    check_names(Options, given, of_one_prompt=True)
    return {key: declared_options(Options)[key].checked(value) for key, value in given.items()}


_PENALTY = number(-1e6, 1e6, "0 is no penalty")


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    max_gen_len: int | None = option(
        256, "New tokens at most. None runs to the end of the context.", integer(1)
    )
    max_length: int | None = option(None, "Tokens at most, prompt included.", integer(2))
    min_gen_len: int = option(0, "No end token comes before this many tokens.", integer(0))

    temperature: float = option(0.8, "0 is greedy.", number(0, math.inf, "0 is greedy"))
    top_p: float = option(
        0.95,
        "Keeps the fewest best tokens with this mass. 1 is off.",
        number(0, 1, "1 keeps every token"),
    )
    top_k: int = option(0, "Keeps this many of the best tokens. 0 is off.", integer(0))
    min_p: float = option(
        0.0,
        "Drops tokens less likely than this times the best.",
        number(0, 1, "0 keeps every token"),
    )
    repetition_penalty: float = option(
        1.0, "Above 1, discourages tokens that the row holds.", number(1e-6, 1e6, "1 is no penalty")
    )
    presence_penalty: float = option(0.0, "Taken from each generated token's logit.", _PENALTY)
    frequency_penalty: float = option(0.0, "The same, for each time it was generated.", _PENALTY)
    logit_bias: Mapping[int, float] | None = option(
        None, "Amounts to add to logits, by token id, before the penalties.", _checked_biases
    )
    seed: int | None = option(
        None, "The first prompt's. The others' are derived from it. Random by default.", integer(0)
    )

    stop: Iterable[str] | None = option(
        (),
        "A string or several at which free text ends. No part of one reaches it.",
        _checked_stops,
    )
    stop_token_ids: int | Iterable[int] | None = option((), "More end tokens.", _checked_stop_ids)
    ignore_eos: bool = option(False, "Goes on past the model's own end tokens.")
    ignore_generation_config: bool = option(
        False,
        "Takes only the end tokens from the model's generation_config.json. Without this, what "
        "that file states replaces the defaults for sampling, lengths and stops.",
    )

    choices: Sequence[str] | None = option(None, "The text is one of these.")
    regex: str | None = option(None, "The text matches this.")
    json_schema: Mapping[str, Any] | type | None = option(None, "The text is JSON of this schema.")
    grammar: str | None = option(None, "The text follows this Lark grammar.")

    tools: Sequence[Mapping[str, Any]] | None = option(
        None, "Functions in OpenAI's shape. Their calls go into the result's tool_calls."
    )
    tool_choice: str | Mapping[str, Any] | None = option(
        None, "auto, none, required, or OpenAI's object that names a tool."
    )
    parallel_tool_calls: bool = option(True, "False allows a reply one call at most.")
    reasoning_effort: str | None = option(
        None,
        f"How long a model that reasons may think: {', '.join(REASONING_EFFORTS)}.",
        _checked_effort,
    )
    max_reasoning_len: int | None = option(
        None, "The reasoning is closed after this many tokens.", integer(0)
    )
    template_args: Mapping[str, Any] | None = option(
        None, "More variables for the chat template, such as enable_thinking."
    )
    continue_final_message: bool = option(False, "Goes on with the assistant's last turn.")
    special_in_messages: bool = option(False, "Lets special tokens in a turn's text be tokens.")

    adapter_name: str | None = option(
        None, "An adapter that `load_adapter` has named.", _checked_printable
    )

    top_logprobs: int = option(0, "Reports this many of the best tokens at each step.", integer(0))
    full_logprobs: bool = option(False, "Reports every token's log-probability at each step.")

    use_cache: bool = option(
        True, "False recomputes the whole row at each step, to check the cache.", per_call=True
    )
    logits_processor: Callable[[Any, Any, Any], Any] | None = option(
        None, "`fn(logits, tokens, length)` changes one row's logits.", per_call=True
    )
    hooks: Hooks = option(
        None, "`{site: Hook}` or `{site: fn}` replaces the values at a site.", per_call=True
    )
    capture: str | Iterable[str] | None = option(
        None, "Sites whose values go into `Completion.activations`.", per_call=True
    )
    cache_salt: str = option(
        "",
        "Only calls with the same salt share cached prefixes.",
        _checked_printable,
        per_call=True,
    )
    defaults: Mapping[str, Any] | None = option(
        None,
        "Options that serve where neither the call nor generation_config.json states them.",
        _checked_defaults,
        per_call=True,
    )
    progress: bool = option(False, "Shows a progress bar.", per_call=True)

    # The names that `updated` has set. The rest give way to the model's generation_config.json.
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        check_options(self)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return _as_tuple(self.stop)

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return _as_tuple(self.stop_token_ids)

    @property
    def has_constraint(self) -> bool:
        """Whether the reply may be held to a grammar: the user's, or that of its tool calls."""
        return bool(self.tools) or any(getattr(self, n) is not None for n in CONSTRAINT_OPTIONS)

    @property
    def adjusts_logits(self) -> bool:
        penalized = self.presence_penalty or self.frequency_penalty
        return bool(penalized or self.logit_bias or self.min_gen_len)

    def updated(self, changes: Mapping[str, Any], of_one_prompt: bool = False) -> "Options":
        """A copy with the options that a user gave for a call, or for one of its prompts."""
        check_names(Options, changes, of_one_prompt)
        if not changes:
            return self
        defaults = declared_options(Options)["defaults"].checked(changes.get("defaults")) or {}
        values = {**defaults, **changes}
        return dataclasses.replace(self, **values, given=self.given.union(changes))


OPTIONS = declared_options(Options)
PROMPT_OPTIONS = tuple(name for name, each in OPTIONS.items() if not each.per_call)
CONSTRAINT_OPTIONS = ("choices", "regex", "json_schema", "grammar")
CHAT_OPTIONS = ("tools", "tool_choice", "template_args", "continue_final_message")
REASONING_OPTIONS = ("reasoning_effort", "max_reasoning_len")


def derived_seed(seed: int, index: int) -> int:
    """The seed of a call's prompt number `index`. At 48 bits, it survives any JSON reader."""
    if index == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=6).digest())
