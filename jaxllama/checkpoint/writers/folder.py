"""Writes a model's folder so that it appears whole or not at all, and replaces no user's file."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxllama.checkpoint import Checkpoint, manifest
from jaxllama.checkpoint.config_file import GENERATION_CONFIG
from jaxllama.checkpoint.lazy import n_bytes
from jaxllama.checkpoint.readers import converted, packed
from jaxllama.checkpoint.sources import UNFINISHED_SUFFIX, unfinished
from jaxllama.checkpoint.writers import hf_writer, orbax_writer
from jaxllama.errors import CheckpointError, SettingError
from jaxllama.tokenizer import Tokenizer, export_for_transformers
from jaxllama.utils.files import (
    locked,
    made_folder,
    progress_bar,
    put_back,
    put_in_place,
    set_aside,
    write_json,
)
from jaxllama.utils.interrupts import uninterrupted

FORMATS = ("orbax", "hf")
DTYPES = ("bfloat16", "float16", "float32")

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ROOM_ADVICE = "Free some space, or choose a folder on another disk."
_ROOM_FOR_SMALL_FILES = 2**25


class Contents:
    """All that goes into a model's folder, in the format `to`.

    A model that the format cannot express is refused at once. No weight is read until `write`.
    """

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
            self._configs = {"config.json": converted.describe(checkpoint.config)}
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
        size = sum((folder / name).stat().st_size for name in manifest.files_in(folder))
        with progress_bar("Taking checksums", size) as bar:
            manifest.write(folder, bar.update)


def check_output(output: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuses a place where writing would fail, or would cost an input or a user's file."""
    if output.name.endswith(UNFINISHED_SUFFIX):
        raise SettingError(f"The output must not end in {UNFINISHED_SUFFIX}. Choose another name.")
    if not output.exists():
        if not (above := next(path for path in output.parents if path.exists())).is_dir():
            raise SettingError(f"The output {output} is under the file {above}. Choose another.")
        return
    for path in (path.resolve() for path in inputs):
        # By identity, not by name: some file systems ignore case.
        if any(place.exists() and place.samefile(output) for place in (path, *path.parents)):
            raise SettingError(f"The output {output} is or holds the input. Choose another.")
    if not output.is_dir():
        raise SettingError(f"The output {output} is a file. Choose a new or empty folder.")
    if output.is_mount() or output.samefile(os.curdir):
        raise SettingError(
            f"The output {output} is a mount point or the current folder, so it cannot be "
            "replaced in one step. Choose a new folder inside it."
        )
    if foreign := _foreign_files(output):
        raise SettingError(
            f"The output {output} holds {foreign[0]}, which the converter did not write, "
            "so it is never overwritten. Choose a new or empty folder."
        )
    if any(output.iterdir()) and not overwrite:
        raise SettingError(f"{output} exists. Pass --overwrite, or overwrite=True, to replace it.")


@contextlib.contextmanager
def staged(output: Path, size: int, overwrite: bool) -> Iterator[Path]:
    """An empty folder with room for `size` bytes, which becomes `output` if the block succeeds."""
    new = unfinished(output)
    workspace = new.parent
    busy = SettingError(f"Another conversion or save is writing {output}. Wait for it.")
    with _naming_a_full_disk(output), made_folder(workspace), locked(workspace / "lock", busy):
        put_back(new, output)
        try:
            check_output(output, overwrite)  # which may have just come back
            shutil.rmtree(new, ignore_errors=True)
            new.mkdir()
            _check_space(output, size + _ROOM_FOR_SMALL_FILES)
            yield new
            check_output(output, overwrite)  # again, since the conversion may have taken hours
            put_in_place({new: output})
        finally:
            with uninterrupted():
                # What is set aside is needless only once a model has the name.
                is_only_copy = set_aside(new).exists() and not (output / manifest.NAME).exists()
                shutil.rmtree(new if is_only_copy else workspace, ignore_errors=True)


@contextlib.contextmanager
def _naming_a_full_disk(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as e:
        if e.errno not in _NO_ROOM:
            raise
        raise SettingError(f"Cannot write {output}: {e.strerror}. {_ROOM_ADVICE}") from None


def _foreign_files(output: Path) -> list[str]:
    ours = set()
    with contextlib.suppress(CheckpointError):
        ours = {manifest.NAME, *manifest.read(output).files}
    if "config.json" not in ours:  # an adapter has a manifest too
        return sorted(path.name for path in output.iterdir())
    names = manifest.files_in(output)
    return [name for name in names if name not in ours and Path(name).name != ".DS_Store"]


def _check_space(output: Path, needed: int) -> None:
    free = shutil.disk_usage(output.parent).free
    if free < needed:
        raise SettingError(
            f"{output} needs {needed / 1e9:.2f} GB, and its disk has {free / 1e9:.2f} GB free. "
            f"{_ROOM_ADVICE}"
        )
