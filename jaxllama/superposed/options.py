"""The settings of superposed decoding, checked as they are given. No weights are needed."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict

from jaxllama.engine.request import Request
from jaxllama.errors import SettingError, error_context
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.sampling.options import OPTIONS, Options
from jaxllama.superposed.ngrams.store import NGrams, check_order
from jaxllama.utils.checks import check_flag, check_number, checked_integer, no_such_option

WEIGHTS = {2: 0.01, 3: 0.04, 4: 0.15, 5: 0.18, 6: 0.12}
_MOST_DRAFTS = 1024  # the search weighs 3 * n_drafts**2 pairs at each step
MOST_PAIRS = 2**25  # of a draft and a candidate, over all the prompts of a step
_PER_PROMPT = ("max_gen_len", "temperature")
_UNREAD = {
    None: ("alpha", "penalty", "ngram_weights"),
    "geom": (),
    "all": ("temperature", "n_token_sample", "alpha", "penalty"),
}


class SuperposedKeywords(TypedDict, total=False):
    """`SuperposedOptions` as `superpose` takes them, for type checkers."""

    max_gen_len: int | None
    temperature: float
    n_token_sample: int | None
    ngrams: NGrams | None
    smoothing: Literal["auto", "geom", "all"] | None
    alpha: float
    penalty: float
    ngram_weights: Mapping[int, float]
    hidden_states: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class SuperposedOptions:
    """docs/superposed.md describes each. The defaults are the paper's."""

    n_drafts: int = 3
    max_gen_len: int | None = 10
    temperature: float = 0.06
    n_token_sample: int | None = None
    ngrams: NGrams | None = None
    smoothing: str | None = "auto"
    alpha: float = 0.54
    penalty: float = 200.0
    ngram_weights: Mapping[int, float] = dataclasses.field(default_factory=WEIGHTS.copy)
    hidden_states: bool = False

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "SuperposedOptions":
        _check_names(given, SUPERPOSED_OPTIONS)
        options = cls(**given)
        options._check_values()
        options._check_mode()
        return options

    @property
    def mode(self) -> str | None:
        if self.smoothing == "auto":
            return None if self.ngrams is None else "geom"
        return self.smoothing

    def n_candidates(self, vocab_size: int) -> int:
        count = int(min(self.n_token_sample or 3 * self.n_drafts, vocab_size))
        if int(self.n_drafts) * count > MOST_PAIRS:
            raise SettingError(
                f"n_drafts={self.n_drafts} times n_token_sample={self.n_token_sample} is over its "
                f"limit of {MOST_PAIRS:,}. Lower either."
            )
        return count

    def requests(self, reader: InputProcessor, prompts: list[Any]) -> list[Request]:
        requests = []
        for index, prompt in enumerate(prompts):
            with error_context(index=index if len(prompts) > 1 else None):
                requests.append(self.request(reader, prompt, index))
        return requests

    def request(self, reader: InputProcessor, prompt: Any, index: int) -> Request:
        self.n_candidates(reader.config.vocab_size)  # which refuses too many
        if isinstance(prompt, Mapping):
            own = {key: value for key, value in prompt.items() if key not in ("prompt", "messages")}
            _check_names(own, _PER_PROMPT)
            self.of(vars(self) | own)
        # It searches, so the model's advice on sampling is not for it.
        options = Options(
            max_gen_len=self.max_gen_len,
            temperature=self.temperature,
            ignore_generation_config=True,
        )
        # Its rows borrow pages for their whole length, whatever the model's window.
        return dataclasses.replace(reader, window=None).request(prompt, options, index, 0)

    def _check_values(self) -> None:
        if checked_integer("n_drafts", self.n_drafts, 1) > _MOST_DRAFTS:
            raise SettingError(f"n_drafts must be {_MOST_DRAFTS} or less, got {self.n_drafts}.")
        for name in ("max_gen_len", "n_token_sample"):
            if getattr(self, name) is not None:
                checked_integer(name, getattr(self, name), 1)
        hint = "superposed decoding needs it above 0; n_drafts=1 is greedy"
        check_number("temperature", self.temperature, 1e-20, math.inf, hint)
        check_number("alpha", self.alpha, 0, 1, "the n-grams' share of a score")
        check_number("penalty", self.penalty, 0, math.inf, "it is taken from the score")
        check_flag("hidden_states", self.hidden_states)
        if not isinstance(self.ngram_weights, Mapping):
            raise SettingError(
                f"ngram_weights must map orders to weights, as in {WEIGHTS}, "
                f"got {self.ngram_weights!r:.60}."
            )
        for order, weight in self.ngram_weights.items():
            check_order("An order in ngram_weights", order)
            check_number(f"ngram_weights[{order}]", weight, 0, math.inf, "0 leaves the order out")
        if not any(self.ngram_weights.values()):
            raise SettingError("ngram_weights has no weight above 0. Give one, or leave it out.")
        if not isinstance(self.ngrams, NGrams | None):
            raise SettingError(
                f"ngrams must come from NGrams.build or NGrams.load, got {self.ngrams!r:.60}."
            )

    def _check_mode(self) -> None:
        if self.smoothing not in ("auto", *_UNREAD):
            raise SettingError(
                f"smoothing must be 'auto', 'geom', 'all' or None, got {self.smoothing!r}."
            )
        if self.mode and self.ngrams is None:
            raise SettingError(
                f"smoothing={self.mode!r} needs ngrams. Build a store with `jaxllama ngrams` or "
                "NGrams.build and pass it, or leave smoothing out."
            )
        for name in _UNREAD[self.mode]:
            if getattr(self, name) != getattr(SuperposedOptions(), name):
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


SUPERPOSED_OPTIONS = tuple(field.name for field in dataclasses.fields(SuperposedOptions))


def _check_names(names: Iterable[str], allowed: tuple[str, ...]) -> None:
    for name in names:
        if name in allowed:
            continue
        if name in SUPERPOSED_OPTIONS:
            raise SettingError(f"{name} holds for a whole call. Pass it beside the prompts.")
        if name in OPTIONS:
            raise SettingError(f"{name} does not apply to superposed decoding. Leave it out.")
        raise no_such_option(name, allowed)
