"""The settings of a generation, checked as they are given."""

import dataclasses
import hashlib
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from jaxllama.errors import SettingError
from jaxllama.hooks.hook import Hook
from jaxllama.utils.checks import brief, check_flag, check_number, checked_integer, no_such_option

MAX_STOP_CHARACTERS = 100_000  # each step searches for all of them
MOST_BIASES = 1024  # the sampler has room for this many in each row
MOST_STOP_IDS = 1024


class Keywords(TypedDict, total=False):
    """`Options` as the calls of `LLM` take them, for type checkers."""

    max_gen_len: int | None
    max_length: int | None
    min_gen_len: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Iterable[str] | None
    stop_token_ids: int | Iterable[int] | None
    ignore_eos: bool
    ignore_generation_config: bool
    choices: Sequence[str] | None
    regex: str | None
    json_schema: Mapping[str, Any] | type | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    template_args: Mapping[str, Any] | None
    continue_final_message: bool
    special_in_messages: bool
    top_logprobs: int
    full_logprobs: bool
    use_cache: bool
    logits_processor: Callable[[Any, Any, Any], Any] | None
    hooks: Mapping[str, Callable[[Any], Any] | Hook] | None
    capture: str | Iterable[str] | None


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    """docs/generating.md describes each. Those from `use_cache` to `capture` hold for a call."""

    max_gen_len: int | None = 256
    max_length: int | None = None
    min_gen_len: int = 0
    temperature: float = 0.8
    top_p: float = 0.95
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    ignore_generation_config: bool = False
    choices: Sequence[str] | None = None
    regex: str | None = None
    json_schema: Mapping[str, Any] | type | None = None
    grammar: str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    template_args: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    special_in_messages: bool = False
    top_logprobs: int = 0
    full_logprobs: bool = False
    use_cache: bool = True
    logits_processor: Callable[..., Any] | None = None
    hooks: Mapping[str, Callable[..., Any] | Hook] | None = None
    capture: str | Iterable[str] | None = None
    # No call takes these two. The server gives each client a salt, under which its pages are kept.
    cache_salt: str = ""
    # The names that `updated` has set. The rest give way to the model's generation_config.json.
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        for name, least in (("max_gen_len", 1), ("max_length", 2), ("seed", 0)):
            if getattr(self, name) is not None:
                self._set(name, checked_integer(name, getattr(self, name), least))
        for name in ("min_gen_len", "top_k", "top_logprobs"):
            self._set(name, checked_integer(name, getattr(self, name), 0))
        check_number("temperature", self.temperature, 0, math.inf, "0 is greedy")
        check_number("top_p", self.top_p, 0, 1, "1 keeps every token")
        check_number("min_p", self.min_p, 0, 1, "0 keeps every token")
        check_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6, "1 is no penalty")
        for name in ("presence_penalty", "frequency_penalty"):
            check_number(name, getattr(self, name), -1e6, 1e6, "0 is no penalty")
        self._set("logit_bias", _checked_biases(self.logit_bias))
        for name in _FLAGS:
            check_flag(name, getattr(self, name))
        self._set("stop", _as_tuple(self.stop))
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise SettingError(
                f"stop must hold strings that are not empty, got {brief(self.stop)}."
            )
        if sum(map(len, self.stop)) > MAX_STOP_CHARACTERS:
            raise SettingError(
                f"stop is over its limit of {MAX_STOP_CHARACTERS:,} characters in all. Use fewer "
                "or shorter strings."
            )
        ids = _as_tuple(self.stop_token_ids)
        if len(ids) > MOST_STOP_IDS:
            raise SettingError(
                f"stop_token_ids is over its limit of {MOST_STOP_IDS:,} ids. Use fewer."
            )
        self._set("stop_token_ids", tuple(checked_integer("stop_token_ids", i, 0) for i in ids))

    @property
    def adjusts_logits(self) -> bool:
        penalized = self.presence_penalty or self.frequency_penalty
        return bool(penalized or self.logit_bias or self.min_gen_len)

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def updated(self, changes: Mapping[str, Any], allowed: Iterable[str] = ()) -> "Options":
        """A copy with `changes`, whose names must be among `allowed` if that is given."""
        allowed = tuple(allowed) or OPTIONS
        for name in changes:
            if name in OPTIONS and name not in allowed:
                raise SettingError(f"{name} holds for a whole call. Pass it beside the prompts.")
            if name not in allowed:
                raise no_such_option(name, allowed)
        if not changes:
            return self
        return dataclasses.replace(self, **changes, given=self.given.union(changes))


_INTERNAL = ("cache_salt", "given")
OPTIONS = tuple(f.name for f in dataclasses.fields(Options) if f.name not in _INTERNAL)
_CALL_OPTIONS = ("use_cache", "logits_processor", "hooks", "capture")
PROMPT_OPTIONS = tuple(name for name in OPTIONS if name not in _CALL_OPTIONS)
CONSTRAINT_OPTIONS = ("choices", "regex", "json_schema", "grammar")
CHAT_OPTIONS = ("tools", "tool_choice", "template_args", "continue_final_message")
_FLAGS = [field.name for field in dataclasses.fields(Options) if field.type is bool]


def derived_seed(seed: int, index: int) -> int:
    """The seed of a call's prompt number `index`. At 48 bits, it survives any JSON reader."""
    if index == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=6).digest())


def _checked_biases(given: Any) -> dict[int, float] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise SettingError(f"logit_bias must map ids to amounts, as {{7: -5}}, got {brief(given)}.")
    if len(given) > MOST_BIASES:
        raise SettingError(
            f"logit_bias is over its limit of {MOST_BIASES:,} ids. Use fewer, or a constraint such "
            "as regex."
        )
    biases = {}
    for key, amount in given.items():
        # JSON's keys are text.
        is_spelled = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = checked_integer("An id in logit_bias", int(key) if is_spelled else key, 0)
        if token in biases:
            raise SettingError(f"logit_bias has the id {token} twice. Remove one.")
        if not (isinstance(amount, numbers.Real) and amount == -math.inf):
            check_number(f"logit_bias[{token}]", amount, -1e30, 1e30, "or -inf, which bans it")
        biases[token] = float(amount)
    return biases or None


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
