"""Sets a model's adapter aside for a while, so that the base can serve as a reference."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator

import flax.errors
from flax import nnx

from jaxllama.errors import SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.model import Transformer
from jaxllama.model.lora import Patch


@dataclasses.dataclass
class _Aside:
    """The adapter's own modules and variables, to which an optimizer may refer."""

    patches: dict[str, Patch] = dataclasses.field(default_factory=dict)
    dropout_rate: nnx.Variable | None = None
    # A count and not a stack, because the blocks of threads and tasks may end in any order.
    open_blocks: int = 0

    def take_from(self, model: Transformer) -> None:
        self.patches, self.dropout_rate = model.patches(), model.dropout_rate
        model.set_patches({}, None)

    def give_to(self, model: Transformer) -> None:
        model.set_patches(self.patches, None)
        model.dropout_rate = self.dropout_rate


_asides: weakref.WeakKeyDictionary[LLMEngine, _Aside] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def without_adapter(engine: LLMEngine) -> Iterator[None]:
    """The model is its base, for every thread, until the last such block has ended."""
    aside: _Aside | None = None

    def enter(model: Transformer) -> None:
        nonlocal aside
        if engine not in _asides and model.dropout_rate is not None:
            _asides[engine] = _set_aside(model)
        if aside := _asides.get(engine):
            aside.open_blocks += 1

    def leave(model: Transformer) -> None:
        assert aside is not None
        aside.open_blocks -= 1
        if not aside.open_blocks:
            _asides.pop(engine).give_to(model)

    try:
        engine.programs.change_model(enter)
        yield
    finally:
        if engine.programs.closed:
            _asides.pop(engine, None)
        elif aside:
            engine.programs.change_model(leave)


def check_not_aside(engine: LLMEngine, call: str) -> None:
    if engine in _asides:
        raise SettingError(
            f"{call} cannot run inside without_adapter(), which has set the adapter aside and "
            "will put it back. Call it after the `with` block."
        )


def keep_aside(engine: LLMEngine, model: Transformer) -> None:
    """For an adapter that arrives in a block which opened while it was trained or read."""
    if aside := _asides.get(engine):
        aside.take_from(model)


def _set_aside(model: Transformer) -> _Aside:
    loaded, aside = model.loaded_tokens, _Aside()
    if loaded.tokenizer or loaded.base_rows != model.config.vocab_size:
        raise SettingError(
            "This model has the vocabulary or the chat template of the adapter that it was loaded "
            "with, so without the adapter it would not be the base. Load the reference as a second "
            "model. If the adapter adds no token, passing its folder as the tokenizer works too."
        )
    try:
        aside.take_from(model)
    except flax.errors.TraceContextError:
        raise SettingError(
            "without_adapter() cannot be entered under jit or grad, which work on a copy of the "
            "model. Compute the reference's values first, and pass them in."
        ) from None
    return aside
