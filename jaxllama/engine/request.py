"""A checked prompt, and what the engine keeps of its progress. Nothing here needs JAX."""

import collections
import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

from jaxllama.chat.reasoning import ReasoningStart
from jaxllama.engine.window import CachedWindow
from jaxllama.sampling.options import Options
from jaxllama.sampling.speculation import Guessing
from jaxllama.structured.constraints import Constraint


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Request:
    index: int
    prompt: list[int]
    options: Options
    seed: int
    end: int  # the row's length, prompt included, at which it stops
    cut_by_context: bool  # whether `end` is short of what was asked for
    end_ids: tuple[int, ...] = ()  # the tokens that end it
    constraint: Constraint | None = None
    reasoning: ReasoningStart | None = None  # for a chat with a model that reasons
    window: CachedWindow | None = None  # behind which it gives its pages back


@dataclasses.dataclass(eq=False)
class Queue:
    """The rows of one call."""

    key: Hashable  # its weights and programs: rows with equal keys can share a step
    salt: bytes  # rows with equal salts can share pages
    budget: int  # the tokens of the widest step that is compiled for it
    waiting: collections.deque["Row"] = dataclasses.field(default_factory=collections.deque)
    paused: bool = False  # while nobody reads its results
    last_step: int = 0


class Row:
    """A request in the scheduler."""

    def __init__(
        self, request: Request, queue: Queue, hook_params: tuple[Any, ...] = (), salt: bytes = b""
    ) -> None:
        self.request, self.queue = request, queue
        self.hook_params = hook_params  # its own, for which `salt` stands beside its queue's
        self.salt = salt
        self.pending = 0  # tokens that are being sampled, and follow `tokens`
        self.computed = 0  # tokens that its pages hold, once the steps in flight are done
        self.cached_tokens = 0  # of the prompt, which it found in the cache
        self.was_evicted = False
        self.guessing = Guessing()

        self.replica = 0
        self.pages_behind = 0  # its first pages, which have left its window
        self.pages: list[int] = []  # those after them
        self.keys: list[bytes] = []  # of its full pages
        self.published = 0  # pages

    @functools.cached_property
    def tokens(self) -> list[int]:
        """Copied on first use, since very many waiting samples may share one long prompt."""
        return list(self.request.prompt)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def is_decoding(self) -> bool:
        return self.computed == self.length - 1 >= len(self.request.prompt)

    @property
    def needs_steps(self) -> bool:
        return self.length < self.request.end


@dataclasses.dataclass(eq=False)
class Lease:
    """Pages for work that runs its own steps, such as scoring."""

    size: int  # in each replica
    pages: list[list[int]] | None = None  # for each replica, once it is granted
    ended: bool = False  # by its holder, or by a failed step that took the cache with it
