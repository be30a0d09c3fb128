"""Replaces the adapter in a folder, so that the old or the new is whole at every instant.

A folder that holds nothing else is swapped for a new one in one step. Where that cannot be, as in
a run's folder, the new adapter is first made whole in a folder inside. Removing the old config
then makes that one the adapter, until its files have been copied out, with the config last. So
peft, which looks only at the outer folder, never finds a mix either.

Of the tokenizer's files and settings, only those that we wrote, and that are as we wrote them, are
ever replaced or removed. Any other may be the user's only copy.
"""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxllama.checkpoint import manifest
from jaxllama.checkpoint.config_file import GENERATION_CONFIG
from jaxllama.checkpoint.readers.base import TOKENIZER_FILES
from jaxllama.checkpoint.sources import UNFINISHED_SUFFIX
from jaxllama.errors import CheckpointError, SettingError
from jaxllama.utils.files import (
    PARTIAL_SUFFIX,
    atomic_write,
    exchange,
    fsync_all,
    fsync_directory,
    made_folder,
    put_in_place,
    scratch_folder,
)
from jaxllama.utils.interrupts import uninterrupted

CONFIG, WEIGHTS, PICKLED = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
# What else is read as part of an adapter.
_SETTINGS = (*TOKENIZER_FILES, GENERATION_CONFIG)
_SCRATCH, _NEXT = f"adapter{PARTIAL_SUFFIX}", "adapter.next"


def current_folder(folder: Path) -> Path:
    """Where the adapter is: in the folder itself, unless a write stopped while copying it out."""
    has_config = (os.path.isfile(each / CONFIG) for each in (folder, folder / _NEXT))  # noqa: PTH113
    return folder / _NEXT if tuple(has_config) == (False, True) else folder


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files become the adapter in `folder` if the block succeeds."""
    folder = folder.resolve()
    _complete(folder)
    with made_folder(folder), scratch_folder(folder / _SCRATCH) as scratch:
        _clear_next(folder)
        yield scratch
        kept = kept_settings(folder, scratch)
        for name in kept:  # a copy would make the user's file ours
            (scratch / name).unlink(missing_ok=True)
        manifest.write(scratch)
        with uninterrupted():
            if not (folder / CONFIG).exists():
                _remove_adapter(folder)
                put_in_place(_moves(scratch, folder))
            elif kept or not _swap(scratch, folder):
                try:
                    for name in kept:  # so that the folder inside is whole
                        (scratch / name).parent.mkdir(exist_ok=True)
                        shutil.copyfile(folder / name, scratch / name)
                    put_in_place({scratch: folder / _NEXT})
                    _copy_out(folder)
                finally:
                    _clear_next(folder)


def kept_settings(folder: Path, new: Path) -> list[str]:
    """The settings in `folder` that are not ours. Refuses if a file in `new` would change one."""
    _complete(folder)
    ours = _our_settings(folder)
    kept = [name for name in _SETTINGS if name not in ours and (folder / name).is_file()]
    shared = [name for name in kept if (new / name).exists()]
    if lost := [n for n in shared if not filecmp.cmp(folder / n, new / n, shallow=False)]:
        raise SettingError(
            f"Saving the adapter would replace {', '.join(lost)} in {folder}, which jaxllama has "
            "no record of writing. Move that away, or choose another folder."
        )
    return kept


def _our_settings(folder: Path) -> list[str]:
    try:
        listing = manifest.find(folder)
    except CheckpointError:  # a damaged adapter may be replaced too
        return []
    present = (name for name in _SETTINGS if (folder / name).is_file())
    return [name for name in present if name in listing.checksums and listing.matches(name)]


def _moves(new: Path, folder: Path) -> dict[Path, Path]:
    """First the manifest, which says what is ours. Last the config, which says all is there."""
    names = [manifest.NAME, *sorted(manifest.read(new).files, key=lambda name: name == CONFIG)]
    return {new / name: folder / name for name in names}


def _remove_adapter(folder: Path) -> None:
    ours = _our_settings(folder)
    (folder / CONFIG).unlink(missing_ok=True)
    fsync_directory(folder)
    for name in (WEIGHTS, PICKLED, *ours, manifest.NAME):
        (folder / name).unlink(missing_ok=True)


def _complete(folder: Path) -> None:
    if current_folder(folder) != folder:
        _copy_out(folder)


def _swap(scratch: Path, folder: Path) -> bool:
    parts = (CONFIG, WEIGHTS, PICKLED, manifest.NAME, *_SETTINGS, _SCRATCH)
    holds_more = any(path.name not in parts for path in folder.iterdir())
    if holds_more or folder.is_mount() or folder.samefile(os.curdir):
        return False
    fsync_all(scratch)
    beside = folder.with_name(f"{folder.name}.adapter{UNFINISHED_SUFFIX}")
    with contextlib.suppress(OSError), scratch_folder(beside):
        shutil.copymode(folder, beside)
        for file in scratch.iterdir():
            (beside / file.name).hardlink_to(file)
        fsync_directory(beside)
        if exchange(beside, folder):
            fsync_directory(folder.parent)
            return True
    return False


def _copy_out(folder: Path) -> None:
    moves = _moves(folder / _NEXT, folder)
    # The copies come first, so that a full disk leaves the old adapter as it was.
    with atomic_write(*moves.values()) as partials:
        for source, partial in zip(moves, partials, strict=True):
            shutil.copyfile(source, partial)
        _remove_adapter(folder)


def _clear_next(folder: Path) -> None:
    if current_folder(folder) == folder:  # or it is the only whole adapter
        shutil.rmtree(folder / _NEXT, ignore_errors=True)
