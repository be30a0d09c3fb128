"""jaxllama_manifest.json: the list of the files that jaxllama wrote in a folder, with checksums.

Converted folders, exports, adapters and a run's checkpoints all have one. Every checksum is XXH3.
"""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors
import xxhash

from jaxllama.checkpoint.config_file import read_config_file
from jaxllama.errors import CheckpointError
from jaxllama.utils.files import decode_start, reading, write_json

NAME = "jaxllama_manifest.json"
ADVICE = "Copy the folder again, or convert the model again."
FORMAT_VERSION = 2  # earlier manifests state none

BLOCK_BYTES = 2**22
_READ_BYTES = 2**18  # fits a core's cache, and divides a block
_DIGITS = 16  # of a checksum
_SECTIONS = {"checksums": str, "sizes": int, "blocks": str}
_OTHER_KEYS = ("format_version", "files", "samples")  # version 1 had the last

Advance = Callable[[int], object]
Measure = tuple[str, int, str]  # a file's checksum, its size and its blocks' checksums

_OUR_HEADER_STYLE = b'"dtype": "'  # the safetensors library writes no spaces in a header


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The first release wrote only `files`, and version 1 no `sizes` or `blocks`."""

    folder: Path
    files: list[str]  # by their paths within the folder
    checksums: dict[str, str]
    sizes: dict[str, int]
    blocks: dict[str, str]  # for a file of several, their checksums end to end

    def check(self, names: Iterable[str]) -> None:
        """Reads these files, and refuses one that is damaged or lost."""
        for name in names:
            path = self.folder / name
            with reading(path, ADVICE, CheckpointError):
                if not path.is_file():
                    if self._has_its_weights():  # else another program has since saved over it
                        raise CheckpointError(missing(path))
                elif name in self.checksums and not (self.matches(name) or self.is_rewritten(name)):
                    raise CheckpointError(damaged(path))

    def matches(self, name: str, advance: Advance = lambda _: None) -> bool:
        checksum, size, blocks = measure(self.folder / name, advance)
        recorded = self.checksums[name], self.sizes.get(name, size), self.blocks.get(name, blocks)
        return (checksum, size, blocks) == recorded

    def is_rewritten(self, name: str) -> bool:
        """Whether a file that does not match is the work of a person or of another program.

        An editor or `save_pretrained` does not update the manifest, so the size decides: flipped
        bits keep a file's size, and an edit seldom does. A truncated JSON or safetensors file is
        refused when it is parsed. A template is not, so it counts as edited only if it has grown.
        """
        path, size = self.folder / name, self.sizes.get(name)
        if path.suffix == ".safetensors":
            return _is_other_safetensors(path, size)
        if name == "tokenizer.json" and size is None and not self._safetensors():
            return False  # the release that wrote this manifest refused such an edit too
        is_text = path.suffix in (".json", ".jinja")
        return is_text and _is_edited_text(path, self.checksums[name], size)

    def _safetensors(self) -> list[str]:
        return [name for name in self.files if name.endswith(".safetensors")]

    def _has_its_weights(self) -> bool:
        names = self._safetensors()
        return all((self.folder / n).is_file() and not self.is_rewritten(n) for n in names)

    def blocks_of(self, name: str) -> "Blocks | None":
        """For a file of weights, of which a process may read only a part."""
        if name not in self.checksums or self.is_rewritten(name):
            return None
        if name in self.blocks:
            return Blocks(self.folder / name, self.blocks[name], BLOCK_BYTES)
        return Blocks(self.folder / name, self.checksums[name], None)


class Blocks:
    """Checks each block of a mapped file the first time that it is used.

    The copy that follows then finds the block mapped and in the processor's cache.
    """

    def __init__(self, path: Path, checksums: str, block_bytes: int | None) -> None:
        self._path, self._checksums, self._block_bytes = path, checksums, block_bytes
        self._checked: set[int] = set()
        self._locks: dict[int, threading.Lock] = {}

    def checked(self, view: np.ndarray, file: np.ndarray) -> np.ndarray:
        """`view` lies within `file`, which is all of the file's bytes."""
        if view.size:
            size = self._block_bytes or len(file)
            start, stop = (at - file.ctypes.data for at in np.lib.array_utils.byte_bounds(view))
            for i in range(start // size, (stop - 1) // size + 1):
                self._check(i, file[i * size : (i + 1) * size])
        return view

    def _check(self, i: int, block: np.ndarray) -> None:
        with self._locks.setdefault(i, threading.Lock()):
            if i not in self._checked:
                expected = self._checksums[i * _DIGITS : (i + 1) * _DIGITS]
                if xxhash.xxh3_64_hexdigest(block.data) != expected:
                    raise CheckpointError(damaged(self._path))
                self._checked.add(i)


def read(folder: Path) -> Manifest:
    with read_config_file(folder / NAME) as stored:
        stored.format_version(FORMAT_VERSION, "copy the file again", default=1)
        # Or damage to a key would turn the checks off.
        if unknown := sorted(stored.values.keys() - {*_SECTIONS, *_OTHER_KEYS}):
            raise CheckpointError(f"{unknown[0]!r} is no key of a manifest. {ADVICE}")
        files = stored.values.get("files")
        if not isinstance(files, list) or not all(_is_inside(name) for name in files):
            raise CheckpointError(f"files must list paths within the folder. {ADVICE}")
        sections, listed = {key: stored.section(key).values for key in _SECTIONS}, set(files)
        for key, section in sections.items():
            for name, value in section.items():
                if name not in listed or type(value) is not _SECTIONS[key]:
                    raise CheckpointError(f"{key} has a wrong entry for {name!r}. {ADVICE}")
    return Manifest(folder, files, **sections)


def find(folder: Path) -> Manifest:
    """The folder's own, or an empty one for a folder that another program wrote."""
    return read(folder) if (folder / NAME).exists() else Manifest(folder, [], {}, {}, {})


def check_settings(folder: Path) -> None:
    """Checks all but the weights: the configs, the tokenizer and its templates."""
    listing = find(folder)
    listing.check(n for n in listing.files if n.endswith((".json", ".jinja", ".model")))


def write(
    folder: Path, advance: Advance = lambda _: None, measured: Mapping[str, Measure] = {}
) -> None:
    """Records the folder as it now is. The files that are `measured` are not read again."""
    names = sorted({*files_in(folder), *measured} - {NAME})
    found = {name: measured.get(name) or measure(folder / name, advance) for name in names}
    record = {
        "format_version": FORMAT_VERSION,
        "files": list(found),
        "checksums": {name: checksum for name, (checksum, _, _) in found.items()},
        "sizes": {name: size for name, (_, size, _) in found.items()},
        "blocks": {name: blocks for name, (_, size, blocks) in found.items() if size > BLOCK_BYTES},
    }
    write_json(folder / NAME, record)


def files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def read_chunks(path: Path, advance: Advance) -> Iterator[bytes]:
    """Read and not mapped, so that a bad sector raises an error where a map would crash."""
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            yield chunk
            advance(len(chunk))


def damaged(path: Path) -> str:
    return (
        f"{path} is damaged: it does not match its checksum. Copy it again. If you changed it on "
        f"purpose, remove its line from the checksums in {NAME}."
    )


def missing(path: Path) -> str:
    return (
        f"{path} is missing. Copy it again. If you removed it on purpose, remove each of its "
        f"entries from {NAME}."
    )


def measure(path: Path, advance: Advance = lambda _: None) -> Measure:
    whole, size, blocks = xxhash.xxh3_64(), 0, []
    for chunk in read_chunks(path, advance):
        if size % BLOCK_BYTES == 0:
            blocks.append(xxhash.xxh3_64())
        whole.update(chunk)
        blocks[-1].update(chunk)
        size += len(chunk)
    return whole.hexdigest(), size, "".join(block.hexdigest() for block in blocks)


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts


def _is_other_safetensors(path: Path, size: int | None) -> bool:
    """`size` is what was written, or None where the manifest is too old to say."""
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
    except (safetensors.SafetensorError, OSError):
        return False
    return _OUR_HEADER_STYLE not in header or size not in (None, path.stat().st_size)


def _is_edited_text(path: Path, checksum: str, size: int | None) -> bool:
    data = path.read_bytes()
    if not data or "\0" in decode_start(data):
        return False
    if xxhash.xxh3_64_hexdigest(data) == checksum:  # so it is the manifest that has changed
        return False
    if size is None:
        return True
    if path.suffix == ".jinja":
        return len(data) > size
    # `json.dump` leaves out the line end that we write, so one more digit would keep the size.
    return len(data) != size or (path.name != "tokenizer.json" and data.endswith(b"}"))
