"""Opens a model's weights, config and tokenizer, in whichever format they are."""

import contextlib
import os
from pathlib import Path

from jaxllama.checkpoint import manifest
from jaxllama.checkpoint.base import Checkpoint
from jaxllama.checkpoint.presets import PRESETS
from jaxllama.checkpoint.readers import detection, meta
from jaxllama.checkpoint.sources import locate, preset_name
from jaxllama.config import ModelConfig
from jaxllama.errors import TokenizerError
from jaxllama.tokenizer import find_tokenizer, load_tokenizer
from jaxllama.tokenizer.tokenizer import Tokenizer
from jaxllama.utils.arithmetic import ceil_div
from jaxllama.utils.files import PathLike, as_path


def open_checkpoint(
    source: PathLike, *, revision: str | None = None, cache_dir: PathLike | None = None
) -> Checkpoint:
    """Opens and checks a Meta, Hugging Face or converted folder, a hub id or a preset."""
    folder = locate(source, revision=revision, cache_dir=cache_dir)
    manifest.check_settings(folder)
    return detection.reader_for(folder).open_folder(folder)


def read_config(
    source: PathLike, *, revision: str | None = None, cache_dir: PathLike | None = None
) -> ModelConfig:
    """A model's config. No weights need be there, and for a preset no files at all."""
    if preset := preset_name(source):
        return PRESETS[preset]
    folder = locate(source, revision=revision, cache_dir=cache_dir, weights=False)
    manifest.check_settings(folder)
    reader = detection.reader_for(folder)
    if reader is not meta:
        return reader.read_config(folder)
    if meta.states_vocab_size(folder):
        return meta.read_config(folder, default_vocab_size=1)
    if meta.shard_paths(folder):
        return meta.open_folder(folder).config
    return meta.read_config(folder, load_tokenizer(folder).vocab_size)


def read_tokenizer(
    source: PathLike, *, revision: str | None = None, cache_dir: PathLike | None = None
) -> Tokenizer:
    """The tokenizer of a file, a folder, a hub id or a preset. No model need be beside it."""
    if as_path(source).exists():
        return load_checked_tokenizer(source)
    return load_checked_tokenizer(
        locate(source, revision=revision, cache_dir=cache_dir, weights=False)
    )


def load_checked_tokenizer(path: PathLike) -> Tokenizer:
    """A tokenizer may be taken from a folder whose model is not opened."""
    if isinstance(path, str | os.PathLike) and os.fspath(path):
        with contextlib.suppress(OSError):  # `load_tokenizer` says what is wrong with the path
            given = as_path(path)
            if file := (given if given.is_file() else find_tokenizer(given)):
                manifest.check_settings(file.parent)
    return load_tokenizer(path)


def written_without_tokenizer(folder: Path) -> bool:
    """So it is for saved random weights. A tokenizer in the parent is then some other model's."""
    found = find_tokenizer(folder)
    if (found and found.parent.samefile(folder)) or not (folder / manifest.NAME).is_file():
        return False
    return not any("tokenizer" in name for name in manifest.read(folder).files)


def open_tokenizer(folder: Path, config: ModelConfig, path: PathLike | None = None) -> Tokenizer:
    """The tokenizer at `path`, or else the model's own, checked against the embedding.

    Many published tokenizers end in a few unused tokens, such as a <pad>, that have no row.
    """
    where = folder if path is None else path
    tokenizer = load_checked_tokenizer(where)
    rows = config.vocab_size
    if tokenizer.vocab_size > rows + ceil_div(rows, 100):
        raise TokenizerError(
            f"The tokenizer at {where} has {tokenizer.vocab_size} tokens, more than the "
            f"{rows} rows of the model's embedding. Pass the model's own tokenizer."
        )
    bos_id = tokenizer.bos_id if tokenizer.settings.add_bos else None
    for token in filter(None, (bos_id, *tokenizer.eos_ids[:1])):
        if token >= rows:
            raise TokenizerError(
                f"The tokenizer at {where} starts or ends a text with token {token}, but the "
                f"model's embedding has only {rows} rows. Pass the model's own tokenizer."
            )
    return tokenizer
