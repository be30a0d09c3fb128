"""The settings of a generation, checked as they are given."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

from jaxllama.checks import brief, check_flag, check_number, checked_integer, no_such_option
from jaxllama.errors import SettingError

MAX_STOP_CHARACTERS = 100_000  # each step searches for all of them


class Keywords(TypedDict, total=False):
    """`Options` as the calls of `LLM` take them, for type checkers."""

    max_gen_len: int | None
    max_length: int | None
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    seed: int | None
    stop: str | Iterable[str] | None
    stop_token_ids: int | Iterable[int] | None
    ignore_eos: bool
    special_in_messages: bool
    top_logprobs: int
    full_logprobs: bool
    use_cache: bool
    logits_processor: Callable[[Any, Any, Any], Any] | None
    hooks: Mapping[str, Callable[[Any], Any]] | None


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    """docs/generating.md describes each. The last three hold for a whole call."""

    max_gen_len: int | None = 256
    max_length: int | None = None
    temperature: float = 0.8
    top_p: float = 0.95
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    special_in_messages: bool = False
    top_logprobs: int = 0
    full_logprobs: bool = False
    use_cache: bool = True
    logits_processor: Callable[..., Any] | None = None
    hooks: Mapping[str, Callable[..., Any]] | None = None

    def __post_init__(self) -> None:
        for name, least in (("max_gen_len", 1), ("max_length", 2), ("seed", 0)):
            if getattr(self, name) is not None:
                self._set(name, checked_integer(name, getattr(self, name), least))
        for name in ("top_k", "top_logprobs"):
            self._set(name, checked_integer(name, getattr(self, name), 0))
        check_number("temperature", self.temperature, 0, math.inf, "0 is greedy")
        check_number("top_p", self.top_p, 0, 1, "1 keeps every token")
        check_number("min_p", self.min_p, 0, 1, "0 keeps every token")
        check_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6, "1 is no penalty")
        for name in ("ignore_eos", "special_in_messages", "full_logprobs", "use_cache"):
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
        self._set("stop_token_ids", tuple(checked_integer("stop_token_ids", i, 0) for i in ids))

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
        return dataclasses.replace(self, **changes) if changes else self


OPTIONS = tuple(field.name for field in dataclasses.fields(Options))
PROMPT_OPTIONS = tuple(o for o in OPTIONS if o not in ("use_cache", "logits_processor", "hooks"))


def derived_seed(seed: int, index: int) -> int:
    """The seed of a call's prompt number `index`. At 48 bits, it survives any JSON reader."""
    if index == 0:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=6).digest())


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
