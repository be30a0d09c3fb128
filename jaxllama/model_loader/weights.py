"""A model's weights, tokenizer and adapter, opened and checked but not yet read."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxllama import checkpoint
from jaxllama.checkpoint import Checkpoint, fingerprint, placement
from jaxllama.checkpoint.config_file import stated_sampling
from jaxllama.checkpoint.lazy import resize_vocabulary
from jaxllama.checkpoint.quantizer import planned_formats, quantize_checkpoint
from jaxllama.checkpoint.random_weights import place_random
from jaxllama.checkpoint.sources import preset_name
from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts
from jaxllama.errors import CheckpointError, SettingError
from jaxllama.lora.adapter import Adapter
from jaxllama.lora.attaching import attach
from jaxllama.lora.overrides import open_vocabulary, sampling_with
from jaxllama.lora.peft_format import read_adapter
from jaxllama.model import Transformer
from jaxllama.model.lora import LoadedTokens
from jaxllama.ops import Backend
from jaxllama.quantization import QuantFormat
from jaxllama.tokenizer import Tokenizer, find_tokenizer
from jaxllama.tokenizer.vocabulary import MID_TEXT
from jaxllama.utils.files import PathLike


@dataclasses.dataclass(frozen=True)
class Weights:
    config: ModelConfig
    stored: Checkpoint | None  # None for random weights
    formats: dict[str, QuantFormat]  # of each quantised matrix
    tokenizer: Tokenizer | None
    loaded_tokens: LoadedTokens
    adapter: Adapter | None
    stated_sampling: dict[str, Any]  # by generation_config.json
    base_sampling: dict[str, Any]  # the same, without the adapter's

    def place(self, backend: Backend) -> Transformer:
        if self.stored is None:
            tensors = jax.block_until_ready(place_random(self.config, backend, self.formats))
        else:
            with _failing_together():
                tensors = placement.place(resize_vocabulary(self.stored, self.config), backend)
        model = Transformer(self.config, backend, tensors)
        model.loaded_tokens = self.loaded_tokens
        if self.adapter:
            attach(model, self.adapter)
        return model


class Source(NamedTuple):
    """Where a model comes from."""

    path: PathLike  # or a hub id, or a preset
    tokenizer: PathLike | None = None
    revision: str | None = None
    cache_dir: PathLike | None = None
    adapter: PathLike | None = None

    @property
    def on_hub(self) -> dict[str, Any]:
        return {"revision": self.revision, "cache_dir": self.cache_dir}


def open_weights(source: Source, quantize: str | None, random: bool) -> Weights:
    if not random:
        with _failing_together():
            stored = checkpoint.open_checkpoint(source.path, **source.on_hub)
        return _from_checkpoint(stored, source, quantize)
    folder = None
    if not preset_name(source.path):  # located once, so that a hub's files are of one commit
        folder = checkpoint.locate(source.path, **source.on_hub, weights=False)
        source = source._replace(path=folder, revision=None)
    config = checkpoint.read_config(source.path)
    hosts.agree(**vars(config))
    own = None if source.tokenizer else _own_tokenizer(source)
    return _with_vocabulary(config, None, planned_formats(config, quantize), own, source, folder)


def open_guesser(source: Source, target: Weights, quantize: str | None) -> Weights:
    """A smaller model is random if its target is, and is quantised like it unless it already is."""
    if target.stored is None:
        guesser = open_weights(source, quantize, random=True)
    else:
        stored = checkpoint.open_checkpoint(source.path, **source.on_hub)
        quantize = None if checkpoint.stored_formats(stored) else quantize
        guesser = _from_checkpoint(stored, source, quantize)
    if difference := _vocabulary_difference(guesser, target):
        raise SettingError(
            f"{source.path} has another vocabulary: {difference}. Use a smaller model of the same "
            "family, or 'lookup'."
        )
    # Rows of zeros only make for poor guesses of the tokens that the target's adapter added.
    config = dataclasses.replace(guesser.config, vocab_size=target.config.vocab_size, n_tokens=None)
    is_same = guesser.config.vocab_size == config.vocab_size
    return guesser if is_same else dataclasses.replace(guesser, config=config)


@contextlib.contextmanager
def _failing_together() -> Iterator[None]:
    """A process checks only what it reads, so it tells the others of damage, lest they wait."""
    try:
        yield
    except CheckpointError as e:
        hosts.gather(str(e))
        raise
    for number, fault in enumerate(hosts.gather(None)):
        if fault:
            raise CheckpointError(f"Process {number} cannot load the model: {fault}")


def _from_checkpoint(stored: Checkpoint, source: Source, quantize: str | None) -> Weights:
    if hosts.count() > 1:
        with _failing_together():
            sample = fingerprint.sample(stored.config, stored.tensors)
        hosts.agree(**vars(stored.config), weights=sample)
    stored = quantize_checkpoint(stored, quantize)
    formats = checkpoint.stored_formats(stored)
    return _with_vocabulary(stored.config, stored, formats, stored.folder, source, stored.folder)


def _with_vocabulary(
    base: ModelConfig,
    stored: Checkpoint | None,
    formats: dict[str, QuantFormat],
    own_tokenizer: Path | None,
    source: Source,
    folder: Path | None,
) -> Weights:
    adapter = None if source.adapter is None else read_adapter(source.adapter, base)
    config, tokenizer, loaded = open_vocabulary(base, own_tokenizer, source.tokenizer, adapter)
    bases = stated_sampling(folder) if folder else {}
    stated = sampling_with(adapter, bases)
    adapter = adapter and dataclasses.replace(adapter, folder=None)
    return Weights(config, stored, formats, tokenizer, loaded, adapter, stated, bases)


def _vocabulary_difference(guesser: Weights, target: Weights) -> str | None:
    own = guesser.config.vocab_size
    # Sizes of one family may pad their embeddings differently, as Qwen2.5's do.
    sizes = [each.tokenizer and each.tokenizer.vocab_size for each in (guesser, target)]
    differ_in_padding = sizes[0] is not None and sizes[0] == sizes[1]
    if (
        own not in (target.config.vocab_size, target.loaded_tokens.base_rows)
        and not differ_in_padding
    ):
        return f"{own} tokens, where the model has {target.config.vocab_size}"
    if guesser.tokenizer is None or target.tokenizer is None:
        return None
    for token in range(min(guesser.tokenizer.vocab_size, target.tokenizer.vocab_size, own)):
        ours, theirs = (
            t.vocabulary.token_bytes(token, MID_TEXT) for t in (guesser.tokenizer, target.tokenizer)
        )
        if ours != theirs and None not in (ours, theirs):
            return f"token {token} is {ours!r}, where the model has {theirs!r}"
    return None


def _own_tokenizer(source: Source) -> Path | None:
    try:
        folder = checkpoint.locate(source.path, **source.on_hub, weights=False)
    except CheckpointError:  # a preset with no files
        return None
    return find_tokenizer(folder)
