"""What generation and scoring return."""

import dataclasses

import numpy as np

from jaxllama.tokenizer import ToolCall, ToolCallDelta
from jaxllama.utils import display


@dataclasses.dataclass(frozen=True, kw_only=True)
class Timing:
    """Seconds as the caller saw them. Time spent compiling counts only in `compile_s`."""

    first_token_s: float  # from the call's start, so a wait for a place in the batch is in it
    step_s: list[float]  # one for each later token
    tokens_per_s: float  # over the later tokens
    compile_s: float
    cached_tokens: int  # of the prompt, which an earlier row had already computed
    guessed_tokens: int  # by speculative decoding
    acceptance_rate: float | None  # the share of those that were right, if there were any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    text: str  # the continuation, without reasoning, an end token or a stop string
    tokens: list[int]  # includes the token that stopped it
    prompt_tokens: list[int]
    finish_reason: str  # "stop" or "length"
    stop_reason: str | None = None  # the stop string that ended it
    logprobs: list[float]  # the model's own, before temperature and filters
    top_logprobs: list[dict[int, float]] | None
    full_logprobs: np.ndarray | None  # (tokens, vocab)
    seed: int  # gives this completion again when its prompt is run alone
    timing: Timing
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)  # left out of `text`
    reasoning: str = ""  # what a chat model thought before it answered, without its marks
    reasoning_tokens: int = 0  # how many of `tokens` that took, with its marks
    # For each site in `capture`, its value at each position that produced a token.
    activations: dict[str, np.ndarray] | None = dataclasses.field(default=None, repr=False)
    # For a notebook: each token as it is spelled, and how many of those characters are shown.
    _pieces: list[str] = dataclasses.field(default_factory=list, repr=False, compare=False)
    _shown: int = dataclasses.field(default=0, repr=False, compare=False)

    def _repr_html_(self) -> str:
        note = (
            f"{len(self.tokens)} tokens at {self.timing.tokens_per_s:.1f} tokens/s; "
            f"finish_reason {self.finish_reason}; seed {self.seed}"
        )
        shades = display.shades(self._pieces, self.logprobs[: len(self._pieces)], self._shown)
        return display.table([[display.shaded(shades)], [note]])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunk:
    """New tokens of prompt number `index`. Their text may come later, once it is certain."""

    index: int
    text: str
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None
    full_logprobs: np.ndarray | None
    completion: Completion | None  # set on the prompt's last chunk
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = dataclasses.field(default_factory=list)
    # The prompt's ids, and how many of them the cache held: a stream may have to begin with these.
    prompt_tokens: list[int] = dataclasses.field(default_factory=list, repr=False)
    cached_tokens: int = dataclasses.field(default=0, repr=False, compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Score:
    tokens: list[int]  # those that were scored
    logprobs: list[float]
    total: float
    is_greedy: bool  # whether each token was the model's first choice
    top_logprobs: list[dict[int, float]] | None = None  # the best tokens in each one's place
