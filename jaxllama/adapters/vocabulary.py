"""Adapters that were trained with added tokens, and so bring their own rows and tokenizer."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import NamedTuple

from jaxllama.adapters.adapter import Adapter
from jaxllama.checkpoint import open_tokenizer
from jaxllama.config import ModelConfig
from jaxllama.errors import SettingError
from jaxllama.files import PathLike
from jaxllama.model.lora import LoadedTokens
from jaxllama.tokenizer import Tokenizer, load_tokenizer


class Vocabulary(NamedTuple):
    config: ModelConfig
    tokenizer: Tokenizer | None
    loaded: LoadedTokens


def open_vocabulary(
    base: ModelConfig, folder: Path | None, given: PathLike | None, adapter: Adapter | None
) -> Vocabulary:
    """The base's, from `folder`, unless the adapter changes it. A `given` tokenizer always wins."""
    if adapter and adapter.vocab_size not in (None, base.vocab_size):
        return _resized(base, folder, given, adapter)
    tokenizer = _open(folder if given is None else given, base)
    count = min(tokenizer.vocab_size, base.vocab_size) if tokenizer else base.vocab_size
    if adapter and given is None and _fills_spare_rows(adapter, count, base):
        return _resized(base, folder, given, adapter)
    return Vocabulary(base, tokenizer, LoadedTokens(base.vocab_size, count))


def check_swap(config: ModelConfig, loaded: LoadedTokens, adapter: Adapter | None) -> None:
    """A loaded model's rows and tokenizer cannot change, so the next adapter must suit them."""
    if adapter and adapter.folder is None:  # made for this very model
        return
    is_resized = loaded.base_rows != config.vocab_size
    if is_resized or loaded.tokenizer:
        rows = (config.vocab_size,) if is_resized else (config.vocab_size, None)
        if not (adapter and adapter.vocab_size in rows and _agrees(adapter, loaded.tokenizer)):
            wanted = f"adapter={adapter.name!r}" if adapter else "no adapter"
            raise SettingError(
                "This model has the vocabulary of the adapter that it was loaded with, and takes "
                f"only adapters with the same tokens. Load it again with {wanted}."
            )
    elif adapter and (
        adapter.vocab_size not in (config.vocab_size, None)
        or _fills_spare_rows(adapter, loaded.count, config)
    ):
        raise SettingError(
            f"{adapter.name} changes the vocabulary, which a loaded model cannot. "
            f"Load the model again with adapter={adapter.name!r}."
        )


def _resized(
    base: ModelConfig, folder: Path | None, given: PathLike | None, adapter: Adapter
) -> Vocabulary:
    rows = adapter.vocab_size or base.vocab_size
    config = dataclasses.replace(base, vocab_size=rows, n_tokens=None)
    own = _open(_tokenizer_folder(adapter) if given is None else given, config)
    if own is None and rows > base.vocab_size:
        warnings.warn(
            f"{adapter.name} has {rows} rows for the base's {base.vocab_size}, but no tokenizer, "
            "so no text leads to the new tokens. Pass the tokenizer that it was trained with.",
            stacklevel=2,
        )
    return Vocabulary(
        config, own or _open(folder, config), LoadedTokens(base.vocab_size, rows, own)
    )


def _open(path: PathLike | None, config: ModelConfig) -> Tokenizer | None:
    return None if path is None else open_tokenizer(Path(), config, path)


def _tokenizer_folder(adapter: Adapter) -> Path | None:
    """The adapter's, if it holds a tokenizer. One in its parent could be anything's."""
    folder, names = adapter.folder, ("tokenizer.json", "tokenizer.model")
    return folder if folder and any(os.path.lexists(folder / name) for name in names) else None


def _fills_spare_rows(adapter: Adapter, count: int, config: ModelConfig) -> bool:
    """A padded embedding takes new tokens without growing. Untrained, they are only padding."""
    folder, changed = _tokenizer_folder(adapter), (*adapter.loras, *adapter.saved)
    trains_tokens = any(name.startswith(("embed", "unembed")) for name in changed)
    if folder is None or not trains_tokens or count == config.vocab_size:
        return False
    return load_tokenizer(folder).vocab_size > count


def _agrees(adapter: Adapter, tokenizer: Tokenizer | None) -> bool:
    def traits(each: Tokenizer) -> tuple[object, ...]:
        added = {token.id: token.content for token in each.settings.added_tokens}
        return each.vocab_size, added, each.eos_ids[:1], each.settings.chat_template

    if (folder := _tokenizer_folder(adapter)) is None:
        return adapter.vocab_size is not None
    return tokenizer is not None and traits(load_tokenizer(folder)) == traits(tokenizer)
