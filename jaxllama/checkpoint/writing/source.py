"""Checks what a writer is about to copy, lest damage get a fresh checksum."""

import warnings
from pathlib import Path

from jaxllama.checkpoint import checksums
from jaxllama.checkpoint.formats import manifest
from jaxllama.checkpoint.writing.sizes import progress_bar
from jaxllama.errors import CheckpointError


def check_source(folder: Path) -> None:
    """Reads all of a folder that has a manifest. Opening it checked only a part."""
    # A lost file is not copied, and the reader has refused the folder if it needs one.
    checks = [c for c in checksums.from_manifest(folder) if c.matches and c.path.exists()]
    if not checks:
        return
    with progress_bar("Checking", sum(check.size for check in checks)) as bar:
        faults = {check.path: fault for check in checks if (fault := check.fault(bar.update))}
    for path, fault in faults.items():
        if path.name != manifest.TEMPLATE:
            raise CheckpointError(fault)
        warnings.warn(
            f"{path} has changed since it was written. It is copied as it is now.", stacklevel=1
        )
