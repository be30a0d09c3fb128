"""The rows, tokenizer and sampling of a base with an adapter, which may bring its own."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxllama.checkpoint import open_tokenizer
from jaxllama.checkpoint.opening import written_without_tokenizer
from jaxllama.config import ModelConfig
from jaxllama.errors import CheckpointError, SettingError
from jaxllama.lora import settings
from jaxllama.lora.adapter import Adapter
from jaxllama.model.lora import LoadedTokens
from jaxllama.sampling.defaults import Defaults
from jaxllama.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from jaxllama.tokenizer.vocabulary import MID_TEXT
from jaxllama.utils.files import PathLike

_COMPARED_TOKENS = 1000


class Vocabulary(NamedTuple):
    config: ModelConfig
    tokenizer: Tokenizer | None
    loaded: LoadedTokens


@dataclasses.dataclass(frozen=True)
class _Brought(LoadedTokens):
    """For a model that has its adapter's tokenizer or sampling."""

    base: Tokenizer | None = None
    has_new_tokens: bool = False
    sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    is_given: bool = False  # `base` was passed as the tokenizer, and stands for an adapter's


def saved_tokenizer(loaded: LoadedTokens) -> Tokenizer | None:
    """The one that goes into the adapter's folder, since the base's would not do."""
    return loaded.base if isinstance(loaded, _Brought) and loaded.is_given else loaded.tokenizer


def generation_config(loaded: LoadedTokens) -> dict[str, Any]:
    """What the adapter's folder must state again. A tokenizer's own files name only one end."""
    ends = tokenizer.eos_ids if (tokenizer := saved_tokenizer(loaded)) else ()
    stated = dict(loaded.sampling) if isinstance(loaded, _Brought) else {}
    return stated | ({"eos_token_id": list(ends)} if len(ends) > 1 else {})


def open_vocabulary(
    base: ModelConfig, folder: Path | None, given: PathLike | None, adapter: Adapter | None
) -> Vocabulary:
    """The base's, from `folder`, unless the adapter changes it. A `given` tokenizer always wins."""
    if folder and given is None and written_without_tokenizer(folder):
        folder = None
    if adapter and adapter.vocab_size not in (None, base.vocab_size):
        return _resized(base, folder, given, adapter)
    tokenizer = _open(folder if given is None else given, base)
    count = min(tokenizer.vocab_size, base.vocab_size) if tokenizer else base.vocab_size
    sampling = settings.sampling_with(adapter, {})
    own, loaded = None, LoadedTokens(base.vocab_size, count)
    if adapter and given is None:
        if _fills_spare_rows(adapter, count, base):
            return _resized(base, folder, given, adapter)
        own = settings.tokenizer_with(adapter, tokenizer, base)
        if own and (not tokenizer or settings.difference(adapter, own, tokenizer)):
            _check_extends(own, tokenizer, adapter.name)
        else:
            own = None
    is_given = given is not None and settings.stands_for_an_adapters(given, adapter)
    if own or sampling or is_given:
        loaded = _Brought(base.vocab_size, count, own, tokenizer, False, sampling, is_given)
    return Vocabulary(base, own or tokenizer, loaded)


def check_swap(config: ModelConfig, loaded: LoadedTokens, adapter: Adapter | None) -> None:
    """A loaded model's rows and tokens cannot change, so the next adapter must suit them."""
    if adapter and adapter.folder is None:  # made for this very model
        return
    is_resized = loaded.base_rows != config.vocab_size
    if is_resized or (isinstance(loaded, _Brought) and loaded.has_new_tokens):
        rows = (config.vocab_size,) if is_resized else (config.vocab_size, None)
        if not (adapter and adapter.vocab_size in rows and _agrees(adapter, loaded.tokenizer)):
            raise SettingError(
                "This model has the vocabulary of the adapter that it was loaded with, and takes "
                f"only adapters with the same tokens. Load it again with {_argument(adapter)}."
            )
    elif adapter and (
        adapter.vocab_size not in (config.vocab_size, None)
        or _fills_spare_rows(adapter, loaded.count, config)
    ):
        raise SettingError(
            f"{adapter.name} changes the vocabulary, which a loaded model cannot. "
            f"Load the model again with adapter={adapter.name!r}."
        )


def check_settings(
    current: Vocabulary,
    defaults: Defaults,
    base_sampling: Mapping[str, Any],
    adapter: Adapter | None,
) -> None:
    """Nor can its chat template, its end tokens or its defaults, which running calls share."""
    config, tokenizer, loaded = current
    check_swap(config, loaded, adapter)
    wanted = loaded.base if isinstance(loaded, _Brought) else tokenizer
    if adapter and (own := settings.tokenizer_with(adapter, wanted, config)):
        wanted = own if not wanted or settings.difference(adapter, own, wanted) else wanted
    found = None
    if wanted and tokenizer:
        found = settings.difference(adapter, wanted, tokenizer)
        found = found or settings.difference(None, tokenizer, wanted)
    stated, now = settings.sampling_with(adapter, base_sampling), defaults.effect()
    if not found and Defaults.of(stated, config.vocab_size, defaults.eos_ids).effect() != now:
        found = "generation_config.json"
    if found:
        raise SettingError(
            f"{adapter.name if adapter else 'The base'} has another {found} than the model was "
            f"loaded with, and that cannot change. Load it again with {_argument(adapter)}."
        )


def _argument(adapter: Adapter | None) -> str:
    return f"adapter={adapter.name!r}" if adapter else "no adapter"


def _resized(
    base: ModelConfig, folder: Path | None, given: PathLike | None, adapter: Adapter
) -> Vocabulary:
    rows = adapter.vocab_size or base.vocab_size
    config = dataclasses.replace(base, vocab_size=rows, n_tokens=None)
    bases = load_tokenizer(folder) if given is None and folder and find_tokenizer(folder) else None
    own = _open(given, config) or settings.tokenizer_with(adapter, bases, config)
    if own and bases and settings.has_vocabulary(adapter):
        _check_extends(own, bases, adapter.name)
    elif own and bases and own.vocab_size <= base.vocab_size < rows:
        # The new tokens could never be sampled, though one of them may be what ends a reply.
        raise CheckpointError(
            f"{adapter.name} has {rows} rows for the base's {base.vocab_size}, but no tokenizer. "
            "Pass the tokenizer that it was trained with: the base's, if the new rows only pad."
        )
    own = own or _open(folder, config)  # which says that the base has none
    brought = None if own is bases else own
    sampling = settings.sampling_with(adapter, {})
    return Vocabulary(
        config, own, _Brought(base.vocab_size, rows, brought, bases or own, True, sampling)
    )


def _check_extends(own: Tokenizer, base: Tokenizer | None, name: str) -> None:
    """Models of other families can have layers of the same shapes. A few tokens may be renamed."""
    if base is None:
        return
    count = min(own.vocab_size, base.vocab_size)
    same = [
        own.vocabulary.token_bytes(token, MID_TEXT) == base.vocabulary.token_bytes(token, MID_TEXT)
        for token in range(0, count, 1 + count // _COMPARED_TOKENS)
    ]
    if sum(same) < 0.9 * len(same):
        raise CheckpointError(
            f"{name} has another model's tokenizer: its ids mean other tokens than the base's. "
            "Load the model that it was trained on."
        )


def _open(path: PathLike | None, config: ModelConfig) -> Tokenizer | None:
    return None if path is None else open_tokenizer(Path(), config, path)


def _tokens_of(adapter: Adapter) -> Tokenizer | None:
    folder = adapter.folder if settings.has_vocabulary(adapter) else None
    return load_tokenizer(folder) if folder else None


def _fills_spare_rows(adapter: Adapter, count: int, config: ModelConfig) -> bool:
    """A padded embedding takes new tokens without growing. Untrained, they are only padding."""
    if not settings.trains_tokens(adapter) or count == config.vocab_size:
        return False
    return (own := _tokens_of(adapter)) is not None and own.vocab_size > count


def _agrees(adapter: Adapter, tokenizer: Tokenizer | None) -> bool:
    def tokens(each: Tokenizer) -> tuple[object, ...]:
        return each.vocab_size, {token.id: token.content for token in each.settings.added_tokens}

    if (own := _tokens_of(adapter)) is None:
        return adapter.vocab_size is not None
    return tokenizer is not None and tokens(own) == tokens(tokenizer)
