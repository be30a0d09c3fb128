"""Adapters that were trained with added tokens, and so bring their own rows and tokenizer."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import NamedTuple

from jaxllama.adapters.adapter import Adapter
from jaxllama.checkpoint import open_tokenizer
from jaxllama.checkpoint.opening import written_without_tokenizer
from jaxllama.config import ModelConfig
from jaxllama.errors import CheckpointError, SettingError
from jaxllama.files import PathLike
from jaxllama.model.lora import LoadedTokens
from jaxllama.tokenizer import Tokenizer, find_tokenizer, load_tokenizer
from jaxllama.tokenizer.vocabulary import MID_TEXT

_COMPARED_TOKENS = 1000


class Vocabulary(NamedTuple):
    config: ModelConfig
    tokenizer: Tokenizer | None
    loaded: LoadedTokens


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
    if adapter and given is None and _fills_spare_rows(adapter, count, base):
        return _resized(base, folder, given, adapter)
    if adapter and given is None and tokenizer:
        _warn_of_renamed_tokens(adapter, tokenizer)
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
    if own and given is None and folder and find_tokenizer(folder):
        _check_extends(own, load_tokenizer(folder), adapter.name)
    if own is None and rows > base.vocab_size:
        warnings.warn(
            f"{adapter.name} has {rows} rows for the base's {base.vocab_size}, but no tokenizer, "
            "so no text leads to the new tokens. Pass the tokenizer that it was trained with.",
            stacklevel=2,
        )
    return Vocabulary(
        config, own or _open(folder, config), LoadedTokens(base.vocab_size, rows, own)
    )


def _check_extends(own: Tokenizer, base: Tokenizer, name: str) -> None:
    """Models of other families can have layers of the same shapes. A few tokens may be renamed."""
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


def _warn_of_renamed_tokens(adapter: Adapter, base: Tokenizer) -> None:
    """Fine-tunes of Llama 3 give its reserved tokens new spellings, and so add no row."""
    folder = _tokenizer_folder(adapter)
    if folder is None or not _trains_tokens(adapter):
        return
    for token in load_tokenizer(folder).vocabulary.added.by_id.values():
        known = base.special_ids.get(token.content, base.vocabulary.token_id(token.content))
        # Meta's file and Hugging Face's number the reserved tokens differently.
        if known != token.id and token.id < base.vocab_size and "reserved" not in token.content:
            warnings.warn(
                f"The tokenizer in {adapter.name} spells token {token.id} as {token.content!r}, "
                "and the base's does not. To use the adapter's, pass its folder as the tokenizer.",
                stacklevel=2,
            )
            return


def _trains_tokens(adapter: Adapter) -> bool:
    return any(name.startswith(("embed", "unembed")) for name in (*adapter.loras, *adapter.saved))


def _open(path: PathLike | None, config: ModelConfig) -> Tokenizer | None:
    return None if path is None else open_tokenizer(Path(), config, path)


def _tokenizer_folder(adapter: Adapter) -> Path | None:
    """The adapter's, if it holds a tokenizer. One in its parent could be anything's."""
    folder, names = adapter.folder, ("tokenizer.json", "tokenizer.model")
    return folder if folder and any(os.path.lexists(folder / name) for name in names) else None


def _fills_spare_rows(adapter: Adapter, count: int, config: ModelConfig) -> bool:
    """A padded embedding takes new tokens without growing. Untrained, they are only padding."""
    folder = _tokenizer_folder(adapter)
    if folder is None or not _trains_tokens(adapter) or count == config.vocab_size:
        return False
    return load_tokenizer(folder).vocab_size > count


def _agrees(adapter: Adapter, tokenizer: Tokenizer | None) -> bool:
    def traits(each: Tokenizer) -> tuple[object, ...]:
        added = {token.id: token.content for token in each.settings.added_tokens}
        return each.vocab_size, added, each.eos_ids[:1], each.settings.chat_template

    if (folder := _tokenizer_folder(adapter)) is None:
        return adapter.vocab_size is not None
    return tokenizer is not None and traits(load_tokenizer(folder)) == traits(tokenizer)
