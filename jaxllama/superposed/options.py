"""The options of superposed decoding, and the requests that it makes of prompts."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from jaxllama.engine.request import Request
from jaxllama.errors import SettingError, error_context
from jaxllama.frontend.input_processor import InputProcessor, own_options
from jaxllama.sampling.options import OPTIONS, Options
from jaxllama.superposed.ngrams.store import NGrams, check_order
from jaxllama.utils.checks import (
    brief,
    check_names,
    check_number,
    check_options,
    declared_options,
    integer,
    number,
    option,
)

WEIGHTS = {2: 0.01, 3: 0.04, 4: 0.15, 5: 0.18, 6: 0.12}
_MOST_DRAFTS = 1024  # the search weighs 3 * n_drafts**2 pairs at each step
MOST_PAIRS = 2**25  # of a draft and a candidate, over all the prompts of a step
# The options that have no effect under each kind of smoothing.
_UNUSED = {
    None: ("alpha", "penalty", "ngram_weights"),
    "geom": (),
    "all": ("temperature", "n_token_sample", "alpha", "penalty"),
}


def _checked_ngrams(name: str, given: Any) -> NGrams:
    if not isinstance(given, NGrams):
        raise SettingError(
            f"{name} must come from NGrams.build or NGrams.load, got {brief(given)}."
        )
    return given


def _checked_smoothing(name: str, given: Any) -> str | None:
    if given not in ("auto", *_UNUSED):
        raise SettingError(f"{name} must be 'auto', 'geom', 'all' or None, got {brief(given)}.")
    return given


def _checked_weights(name: str, given: Any) -> Mapping[int, float]:
    if not isinstance(given, Mapping):
        raise SettingError(f"{name} must map orders to weights, as {WEIGHTS}, got {brief(given)}.")
    for order, weight in given.items():
        check_order(f"An order in {name}", order)
        check_number(f"{name}[{order}]", weight, 0, math.inf, "0 leaves the order out")
    if not any(given.values()):
        raise SettingError(f"{name} has no weight above 0. Give one, or leave it out.")
    return given


@dataclasses.dataclass(frozen=True)
class SuperposedOptions:
    """The defaults are the paper's."""

    n_drafts: int = option(3, "Drafts for each prompt.", integer(1, _MOST_DRAFTS), per_call=True)
    _: dataclasses.KW_ONLY
    max_gen_len: int | None = option(10, "New tokens at most.", integer(1))
    temperature: float = option(
        0.06,
        "Above 0.",
        number(1e-20, math.inf, "superposed decoding needs it above 0; n_drafts=1 is greedy"),
    )
    n_token_sample: int | None = option(
        None, "Candidates at each step. By default 3 x n_drafts.", integer(1), per_call=True
    )
    ngrams: NGrams | None = option(
        None, "An n-gram store, which smooths the scores.", _checked_ngrams, per_call=True
    )
    smoothing: Literal["auto", "geom", "all"] | None = option(
        "auto", "geom, all or None. auto is geom with ngrams.", _checked_smoothing, per_call=True
    )
    alpha: float = option(
        0.54,
        "The n-grams' share of a draft's score, from 0 to 1.",
        number(0, 1, "the n-grams' share of a score"),
        per_call=True,
    )
    penalty: float = option(
        200.0,
        "Stands for the n-grams' term where they know none of a draft's candidates.",
        number(0, math.inf, "it is taken from the score"),
        per_call=True,
    )
    ngram_weights: Mapping[int, float] = option(
        WEIGHTS, "The weight of each order.", _checked_weights, per_call=True
    )
    hidden_states: bool = option(False, "Fills each result's `states`.", per_call=True)
    progress: bool = option(False, "Shows a progress bar.", per_call=True)

    def __post_init__(self) -> None:
        check_options(self)
        self._check_mode()

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "SuperposedOptions":
        _check_names(given)
        return cls(**given)

    @property
    def mode(self) -> str | None:
        if self.smoothing == "auto":
            return None if self.ngrams is None else "geom"
        return self.smoothing

    def n_candidates(self, vocab_size: int) -> int:
        count = min(self.n_token_sample or 3 * self.n_drafts, vocab_size)
        if self.n_drafts * count > MOST_PAIRS:
            raise SettingError(
                f"n_drafts={self.n_drafts} times n_token_sample={self.n_token_sample} is over its "
                f"limit of {MOST_PAIRS:,}. Lower either."
            )
        return count

    def requests(self, input_processor: InputProcessor, prompts: list[Any]) -> list[Request]:
        requests = []
        for index, prompt in enumerate(prompts):
            with error_context(index=index if len(prompts) > 1 else None):
                requests.append(self.request(input_processor, prompt, index))
        return requests

    def request(self, input_processor: InputProcessor, prompt: Any, index: int) -> Request:
        self.n_candidates(input_processor.config.vocab_size)  # which refuses too many
        if own := own_options(prompt):
            _check_names(own, of_one_prompt=True)
            dataclasses.replace(self, **own)  # which checks them
        # It searches, so the model's advice on sampling is not for it.
        options = Options(
            max_gen_len=self.max_gen_len,
            temperature=self.temperature,
            ignore_generation_config=True,
        )
        # Its rows borrow pages for their whole length, whatever the model's window.
        return dataclasses.replace(input_processor, window=None).request(prompt, options, index, 0)

    def _check_mode(self) -> None:
        if self.mode and self.ngrams is None:
            raise SettingError(
                f"smoothing={self.mode!r} needs ngrams. Build a store with `jaxllama ngrams` or "
                "NGrams.build and pass it, or leave smoothing out."
            )
        for name in _UNUSED[self.mode]:
            if getattr(self, name) != SUPERPOSED_OPTIONS[name].default:
                cause = f"with smoothing={self.mode!r}" if self.ngrams else "without ngrams"
                raise SettingError(
                    f"{name} has no effect {cause}. Leave it out, or use ngrams with "
                    "smoothing='geom'."
                )
        if self.ngrams and self.ngram_weights != WEIGHTS:
            longest = max(order for order, weight in self.ngram_weights.items() if weight)
            if longest > self.ngrams.max_order:
                raise SettingError(
                    f"ngram_weights has order {longest}, and the store has max_order="
                    f"{self.ngrams.max_order}. Leave the order out, or build the store again."
                )


SUPERPOSED_OPTIONS = declared_options(SuperposedOptions)


def _check_names(names: Iterable[str], of_one_prompt: bool = False) -> None:
    for name in names:
        if name in OPTIONS and name not in SUPERPOSED_OPTIONS:
            message = f"{name} does not apply to superposed decoding. Leave it out."
            raise SettingError(message, field=name)
    check_names(SuperposedOptions, names, of_one_prompt)
