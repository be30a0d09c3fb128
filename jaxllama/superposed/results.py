"""What superposed decoding returns."""

import dataclasses

import numpy as np

from jaxllama.utils import display


@dataclasses.dataclass(frozen=True, kw_only=True)
class Draft:
    text: str  # the continuation, without an end token
    tokens: list[int]  # includes the end token of a finished draft
    score: float  # the sum of its steps' scores, penalties included
    perplexity: float  # exp(-score / len(tokens))
    _shades: display.Shades = dataclasses.field(default=(), repr=False, compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class States:
    """Each step's pass through the model. The first reads the prompt's last token alone."""

    tokens: np.ndarray  # (steps, n_drafts): the ids that were mixed, with -1 for a missing draft
    weights: np.ndarray  # (steps, n_drafts): their shares of the input
    hidden_states: np.ndarray  # (steps, layers + 1, dim): the input, then each block's output
    probabilities: np.ndarray  # (steps, vocab): the model's own, before temperature


@dataclasses.dataclass(frozen=True, kw_only=True)
class Drafts:
    alive: list[Draft]  # those that reached the limit, best first
    finished: list[Draft]  # those that reached an end token, best first
    prompt_tokens: list[int]
    ngram_s: float  # seconds spent on this prompt's n-gram look-ups
    states: States | None  # with hidden_states=True

    def _repr_html_(self) -> str:
        return display.table(
            (f"{draft.score:.2f}", display.shaded(draft._shades), note)
            for drafts, note in ((self.alive, ""), (self.finished, "finished"))
            for draft in drafts
        )
