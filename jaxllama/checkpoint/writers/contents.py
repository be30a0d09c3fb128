"""What goes into a model's folder, in either format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllama.checkpoint import Checkpoint
from jaxllama.checkpoint.generation_config import GENERATION_CONFIG
from jaxllama.checkpoint.readers import converted_config, packed
from jaxllama.checkpoint.writers import destination, hf_writer, orbax_writer
from jaxllama.checkpoint.writers.sizes import n_bytes, progress_bar
from jaxllama.tokenizer import Tokenizer, export_for_transformers
from jaxllama.utils.files import write_json

FORMATS = ("orbax", "hf")


class Contents:
    """Refuses at once a model that the format cannot express. No weight is read until `write`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer | None,
        to: str,
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        self._checkpoint, self._tokenizer, self._is_hf = checkpoint, tokenizer, to == "hf"
        if self._is_hf:
            self._configs = hf_writer.describe(checkpoint, tokenizer)
        else:
            self._configs = {"config.json": converted_config.describe(checkpoint.config)}
        if sampling:
            generation = {**sampling, **self._configs.pop(GENERATION_CONFIG, {})}
            self._configs = {GENERATION_CONFIG: generation, **self._configs}
        self.size = n_bytes(*packed.flatten(checkpoint.tensors).values())

    def write(self, folder: Path, action: str) -> None:
        """Fills an empty folder. `action` labels the progress bar."""
        if self._tokenizer and self._is_hf:
            export_for_transformers(self._tokenizer, folder, self._checkpoint.config.family)
        elif self._tokenizer:
            self._tokenizer.save(folder)
        writer = hf_writer if self._is_hf else orbax_writer
        with progress_bar(action, self.size) as bar:
            writer.write_weights(self._checkpoint, folder, bar.update)
        # Last, so that no other library takes a half-written folder for a model either.
        for name, values in self._configs.items():
            write_json(folder / name, values)
        destination.write_manifest(folder)
