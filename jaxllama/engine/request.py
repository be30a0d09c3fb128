"""A request, and its state while the scheduler runs it. Nothing here needs JAX."""

import collections
import dataclasses
import sys
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxllama.chat.reasoning import ReasoningStart
from jaxllama.sampling.options import Options
from jaxllama.structured.constraints import Constraint
from jaxllama.utils.arithmetic import ceil_div

if TYPE_CHECKING:
    from jaxllama.lora.slots import NamedAdapter

_DEFAULTS = Options()
_READ_HISTORY = ("repetition_penalty", "presence_penalty", "frequency_penalty", "logits_processor")


class CachedWindow(NamedTuple):
    """How much of a row the KV cache must keep when every layer has a sliding window."""

    tokens: int  # that a query sees, itself included
    page_size: int

    @property
    def looks_back(self) -> int:
        """The tokens before a query that are kept. At least one, so that a row has a page."""
        return max(self.tokens - 1, 1)

    @property
    def least_cache_tokens(self) -> int:
        """The smallest cache in which a row of any length can run."""
        return self.pages() * self.page_size

    def pages(self, step: int = 0) -> int:
        """Enough for the window and `step` more tokens, wherever in a page they begin."""
        return ceil_div(self.tokens + step, self.page_size) + 1


def reading_history(options: Options | Mapping[str, Any]) -> list[str]:
    """The options in use for which the sampler reads all of a row's tokens from its pages."""
    if isinstance(options, Options):
        options = {name: getattr(options, name) for name in _READ_HISTORY}
    return [n for n in _READ_HISTORY if options.get(n) not in (None, getattr(_DEFAULTS, n))]


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Request:
    """One checked prompt, with every input that is its own. `InputBatch` is built from these."""

    index: int  # among the prompts of its call
    prompt: list[int]
    end: int  # the row's length, prompt included, at which it stops
    options: Options = _DEFAULTS
    seed: int = 0
    cut_by_context: bool = False  # whether `end` is short of what was asked for
    end_ids: tuple[int, ...] = ()  # the tokens that stop it
    constraint: Constraint | None = None  # for structured outputs
    calls: Constraint | None = None  # of tools, which the reply may match in place of `constraint`
    reasoning: ReasoningStart | None = None  # for a chat with a model that reasons
    reasoning_limit: int | None = None  # the tokens after which bitmasks close the reasoning
    hook_params: tuple[Any, ...] = ()  # its part of each `per_prompt` hook's params
    adapter: "NamedAdapter | None" = None

    # How it uses the KV cache.
    salt: bytes = b""  # a digest of what else decides its keys and values, such as `hook_params`
    window: CachedWindow | None = None  # it frees the pages behind this
    max_cache_hit: int | None = None  # prefix caching skips at most this many of its tokens
    max_cache_write: int | None = None  # and offers at most this many to later requests
    is_recomputable: bool = True  # from its token ids, as it must be after a preemption
    has_own_cache: bool = False  # the user's, so it needs none of the engine's pages

    @property
    def masked_from(self) -> int | None:
        """The first position whose token may need a bitmask, if any may."""
        if self.constraint:
            return 0
        return None if self.reasoning_limit is None else len(self.prompt) + self.reasoning_limit

    @property
    def adapter_id(self) -> int:
        """0 for none."""
        return self.adapter.id if self.adapter else 0


@dataclasses.dataclass(eq=False)
class RequestQueue:
    """The waiting rows of one call, such as one `generate`. Each call has a queue of its own."""

    batch_key: Hashable  # stands for its weights and programs: rows with equal keys share a step
    salt: bytes  # only rows with equal salts share cached prefixes
    token_budget: int  # the tokens of the largest step that is compiled for it
    samples: bool = True  # whether its steps draw the next token on the device
    multi_step: bool = True  # whether it has the program in which a lone row takes several steps
    max_rows: int | None = None  # in a step, in place of the scheduler's own limit
    max_loras: int | None = None  # named adapters in a step, if its programs take any
    waiting: collections.deque["Row"] = dataclasses.field(default_factory=collections.deque)
    paused: bool = False  # while nobody reads its results
    last_step: int = 0


@dataclasses.dataclass
class DraftState:
    """What speculative decoding knows about one row."""

    proposed: int = 0
    accepted: int = 0
    # The same evidence with older rounds faded out, for the chance that the next token is accepted.
    recent_accepted: float = 0.0
    recent_rejected: float = 0.0
    computed: int = 0  # the row's tokens that the draft model's cache holds
    # For prompt lookup: where each n-gram among the row's first `indexed` tokens last ended.
    ngram_ends: dict[tuple[int, ...], int] = dataclasses.field(default_factory=dict)
    indexed: int = 0


class Row:
    """A request as it runs: one sequence of the batch, with its tokens and its pages."""

    # A step visits hundreds of rows several times, and these make that quicker.
    __slots__ = (
        *("request", "queue", "tokens", "length", "computed", "cached_tokens", "draft"),
        *("prompt_length", "end", "masked_from"),
        *("is_running", "is_finished", "was_preempted"),
        *("replica", "pages_behind", "pages", "page_hashes", "cached_pages"),
    )

    def __init__(self, request: Request, queue: RequestQueue) -> None:
        self.request, self.queue = request, queue
        # Copied once it runs, since very many waiting samples may share one long prompt.
        self.tokens = request.prompt
        self.prompt_length, self.end = len(request.prompt), request.end
        # Its call raises this, as it learns that more of the reply needs no bitmask.
        self.masked_from = sys.maxsize if request.masked_from is None else request.masked_from
        self.length = len(request.prompt)  # with the tokens that steps in flight are sampling
        self.computed = 0  # tokens that its pages hold, once the steps in flight are done
        self.cached_tokens = 0  # of the prompt, which it found in the prefix cache
        self.is_running = self.is_finished = self.was_preempted = False
        self.draft = DraftState()

        self.replica = 0
        self.pages_behind = 0  # its first pages, which have left its window and been freed
        self.pages: list[int] = []  # those after them
        self.page_hashes: list[bytes] = []  # of its full pages
        self.cached_pages = 0  # how many of those it has put in the prefix cache

    @property
    def num_placeholders(self) -> int:
        """The tokens after `tokens`, which the host has not yet seen."""
        return self.length - len(self.tokens)

    @property
    def is_decoding(self) -> bool:
        return self.computed == self.length - 1 >= self.prompt_length

    @property
    def needs_bitmask(self) -> bool:
        """For the token that its latest step samples."""
        return self.length > self.masked_from

    @property
    def needs_steps(self) -> bool:
        return self.length < self.end

    @property
    def is_preemptible(self) -> bool:
        """A row that cannot be preempted is admitted with all the pages that it can need."""
        return self.request.is_recomputable and not self.was_preempted
