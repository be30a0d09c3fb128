"""The list of the files that jaxllama wrote in a folder, with their checksums."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from jaxllama.checkpoint.formats.config_file import read_config_file
from jaxllama.checkpoint.generation_config import GENERATION_CONFIG
from jaxllama.errors import CheckpointError
from jaxllama.files import write_json

NAME = "jaxllama_manifest.json"
ADVICE = "Copy the folder again, or convert the model again."
EDIT_ADVICE = f"If you edited it, remove its line from the checksums in {NAME}."
# Text that a user may have reason to change. A checksum cannot tell that from damage.
SETTINGS = (
    "config.json",
    GENERATION_CONFIG,
    "jaxllama_tokenizer.json",
    "tokenizer_config.json",
)
TEMPLATE = "chat_template.jinja"

# Hashing takes up to a sixth as long as placing the same bytes, and each of several hosts would
# read what only the others need. This much takes about a tenth of a second.
WHOLE_CHECK_BYTES = 300 * 10**6
_BLOCK_BYTES = 2**18  # fits a core's cache
_SAMPLE_BYTES = 2**12
_LEAST_SAMPLED_BYTES = 2**16

Advance = Callable[[int], object]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The field names are the file's keys. The first release wrote only `files`."""

    files: list[str]  # by their paths within the folder
    checksums: dict[str, str]
    samples: dict[str, str]  # of the larger files


def read(folder: Path) -> Manifest:
    with read_config_file(folder / NAME) as stored:
        files = stored.values.get("files")
        if not isinstance(files, list) or not all(_is_inside(name) for name in files):
            raise CheckpointError(f"files must list paths within the folder. {ADVICE}")
        checksums, samples = stored.section("checksums").values, stored.section("samples").values
        if strays := sorted({*checksums, *samples}.difference(files)):
            raise CheckpointError(f"{strays[0]!r} has a checksum but is not in files. {ADVICE}")
    return Manifest(files, checksums, samples)


def write(folder: Path, advance: Advance = lambda _: None) -> None:
    """Records the folder as it now is."""
    files = [name for name in files_in(folder) if name != NAME]
    checksums = {name: checksum(folder / name, advance) for name in files}
    large = [name for name in files if (folder / name).stat().st_size >= _LEAST_SAMPLED_BYTES]
    samples = {name: sample(folder / name) for name in large}
    write_json(folder / NAME, dataclasses.asdict(Manifest(files, checksums, samples)))


def files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def checksum(path: Path, advance: Advance = lambda _: None) -> str:
    digest = xxhash.xxh3_64()
    feed(digest.update, path, advance)
    return digest.hexdigest()


def sample(path: Path) -> str:
    """A checksum of the start, middle and end, which shows a file that was never filled."""
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        last = max(file.seek(0, os.SEEK_END) - _SAMPLE_BYTES, 0)
        for offset in (0, last // 2, last):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def feed(update: Callable[[bytes], object], path: Path, advance: Advance) -> None:
    """Read and not mapped, so that a bad sector raises an error where a map would crash."""
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            update(block)
            advance(len(block))


def quick_mismatches(folder: Path, listing: Manifest) -> Iterator[Path]:
    """Checks files whole, from the smallest up, and a sample of each that is past the limit."""
    names = [name for name in listing.checksums if name != TEMPLATE and (folder / name).is_file()]
    sizes = {name: (folder / name).stat().st_size for name in names}
    total = 0
    for name in sorted(names, key=sizes.__getitem__):
        total += sizes[name]
        if total > WHOLE_CHECK_BYTES and name in listing.samples:
            intact = sample(folder / name) == listing.samples[name]
        else:
            intact = checksum(folder / name) == listing.checksums[name]
        if not intact:
            yield folder / name


def mismatch(path: Path) -> str:
    if path.name in (*SETTINGS, TEMPLATE):
        return f"{path} does not match its checksum. {EDIT_ADVICE} If not, copy the file again."
    return f"{path} is damaged: it does not match its checksum. {ADVICE}"


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts
