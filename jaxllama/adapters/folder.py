"""Replaces the adapter in a folder, so that the old or the new is whole at every instant.

A folder that holds nothing else is swapped for a new one in one step. Where that cannot be, as in
a run's folder, the new adapter is first made whole in a folder inside. Removing the old config
then makes that one the adapter, until its files have been copied out, with the config last. So
peft, which looks only at the outer folder, never finds a mix either.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxllama.checkpoint.formats import manifest
from jaxllama.checkpoint.generation_config import GENERATION_CONFIG
from jaxllama.checkpoint.sources import UNFINISHED_SUFFIX
from jaxllama.files import (
    PARTIAL_SUFFIX,
    exchange,
    flush,
    flush_names,
    made_folder,
    put_in_place,
    scratch_folder,
    written_whole,
)
from jaxllama.interrupts import uninterrupted
from jaxllama.tokenizer.settings import SETTINGS_FILE, TEMPLATE_FILE, TOOL_TEMPLATE_FILE

CONFIG, WEIGHTS, PICKLED = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
# All that is read as part of an adapter. One that stayed from the old would change the new.
_PARTS = (
    CONFIG,
    WEIGHTS,
    PICKLED,
    manifest.NAME,
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    GENERATION_CONFIG,
    SETTINGS_FILE,
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
)
_SCRATCH, _NEXT = f"adapter{PARTIAL_SUFFIX}", "adapter.next"


def holding_adapter(folder: Path) -> Path:
    """The folder itself, unless a write was stopped while it copied the files out."""
    has_config = (os.path.isfile(each / CONFIG) for each in (folder, folder / _NEXT))  # noqa: PTH113
    return folder / _NEXT if tuple(has_config) == (False, True) else folder


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files become the adapter in `folder` if the block succeeds."""
    folder = folder.resolve()
    if holding_adapter(folder) != folder:
        _copy_out(folder)
    with made_folder(folder), scratch_folder(folder / _SCRATCH) as scratch:
        _clear_next(folder)
        yield scratch
        manifest.write(scratch)
        with uninterrupted():
            if not (folder / CONFIG).exists():
                files = sorted(scratch.iterdir(), key=lambda file: file.name == CONFIG)
                put_in_place({file: folder / file.name for file in files})
            elif not _swap(scratch, folder):
                try:
                    put_in_place({scratch: folder / _NEXT})
                    _copy_out(folder)
                finally:
                    _clear_next(folder)


def _swap(scratch: Path, folder: Path) -> bool:
    holds_more = any(path.name not in (*_PARTS, _SCRATCH) for path in folder.iterdir())
    if holds_more or folder.is_mount() or folder.samefile(os.curdir):
        return False
    flush(scratch)
    beside = folder.with_name(f"{folder.name}.adapter{UNFINISHED_SUFFIX}")
    with contextlib.suppress(OSError), scratch_folder(beside):
        shutil.copymode(folder, beside)
        for file in scratch.iterdir():
            (beside / file.name).hardlink_to(file)
        flush_names(beside)
        if exchange(beside, folder):
            flush_names(folder.parent)
            return True
    return False


def _copy_out(folder: Path) -> None:
    names = sorted(manifest.files_in(folder / _NEXT), key=lambda name: name == CONFIG)
    # The copies come first, so that a full disk leaves the old adapter as it was.
    with written_whole(*(folder / name for name in names)) as partials:
        for name, partial in zip(names, partials, strict=True):
            shutil.copyfile(folder / _NEXT / name, partial)
        (folder / CONFIG).unlink(missing_ok=True)
        flush_names(folder)
        for name in _PARTS:
            (folder / name).unlink(missing_ok=True)


def _clear_next(folder: Path) -> None:
    if holding_adapter(folder) == folder:  # or it is the only whole adapter
        shutil.rmtree(folder / _NEXT, ignore_errors=True)
