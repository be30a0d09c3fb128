"""Maps a file of weights into memory, and names the files that only pose as one."""

import mmap
from pathlib import Path

from jaxllama.errors import CheckpointError

GGUF_ADVICE = "GGUF is not supported: use the model's safetensors or .pth release."


def map_file(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            _refuse_impostor(path, file.read(64))
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. Download it again.") from None
    except OSError as e:
        raise CheckpointError(f"Cannot read {path}: {e.strerror}.") from None


def damaged(path: Path, detail: object) -> CheckpointError:
    return CheckpointError(f"{path} is truncated or damaged ({detail}). Download it again.")


def _refuse_impostor(path: Path, start: bytes) -> None:
    if not start:
        raise damaged(path, "it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder."
        )
    if start.startswith(b"GGUF"):
        raise CheckpointError(f"{path} is a GGUF file. {GGUF_ADVICE}")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise CheckpointError(
            f"{path} is a web page, not the weights. Download it again, with a link that is valid."
        )
