"""Checks the input against Meta's checksums, and the output against the input."""

from pathlib import Path

from jaxllama.checkpoint import Checkpoint, LazyTensor, checksums, manifest, open_tokenizer
from jaxllama.checkpoint.lazy import identical, n_bytes
from jaxllama.checkpoint.readers import detection, meta, packed
from jaxllama.checkpoint.sources import written_without_tokenizer
from jaxllama.checkpoint.writers.hf_writer import differences
from jaxllama.errors import CheckpointError
from jaxllama.utils.files import progress_bar


def check_checklist(folder: Path) -> None:
    """Compares the files with checklist.chk, if there is one."""
    checklist = folder / "checklist.chk"
    if not checklist.exists():
        return
    checks = list(checksums.from_checklist(checklist))
    for path in meta.shard_paths(folder):
        if all(check.path != path for check in checks):
            raise CheckpointError(f"{checklist} does not list {path.name}. Download both again.")
    with progress_bar("Checking", sum(check.size for check in checks)) as bar:
        for check in checks:
            if fault := check.fault(bar.update):
                raise CheckpointError(fault)


def compare(source: Checkpoint, folder: Path) -> None:
    """Reads `folder` back, as `load` would, and requires the same config and bits."""
    manifest.check_settings(folder)
    written = detection.reader_for(folder).open_folder(folder)
    if not written_without_tokenizer(folder):
        open_tokenizer(folder, written.config)
    if changed := differences(source.config, written.config):
        raise _mismatch(changed[0])
    expected, found = _arrays(source), _arrays(written)
    with progress_bar("Verifying", n_bytes(*expected.values())) as bar:
        for name, array in expected.items():
            if name not in found or not identical(array, found[name]):
                raise _mismatch(name)
            bar.update(n_bytes(array))


def _arrays(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """With int4 codes unpacked, so that a fault in packing them shows too."""
    return packed.flatten(checkpoint.tensors, paired=False)


def _mismatch(name: str) -> CheckpointError:
    return CheckpointError(
        f"The output differs from the input in {name}, so it was discarded. "
        "Check the disk, and convert again."
    )
