"""Reads documents from .txt and .jsonl files and folders of them, gzipped or not."""

import gzip
import io
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxllama.errors import Error
from jaxllama.utils.checks import brief
from jaxllama.utils.files import SURROGATE, read_lines

# Ten times the longest novels. A tokenizer takes about 200 times a document's size in memory, and
# a small gzip file can unpack to a line of any length.
MAX_LINE_BYTES = 2**25
_KINDS = ".txt, .jsonl, .txt.gz or .jsonl.gz"


def find_files(inputs: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """The corpus's files, each once, and the files of other kinds in its folders."""
    files: dict[Path, Path] = {}
    others: list[Path] = []
    for given in inputs:
        if not given.exists():
            raise Error(f"{given} does not exist. Check the path.")
        found = sorted(_walk(given, set())) if given.is_dir() else [given]
        if not any(map(_kind, found)):
            raise Error(f"{given} is not a {_KINDS} file, or a folder that holds one.")
        files |= {path.resolve(): path for path in found if _kind(path)}
        others += [path for path in found if not _kind(path)]
    return list(files.values()), others


def read_documents(path: Path) -> Iterator[str]:
    """Each stripped line of a .txt file, or each `text` of a .jsonl file, that is not blank."""
    is_json = _kind(path) == ".jsonl"
    try:
        with path.open("rb") as raw:
            # By content: a browser unzips a download and keeps its name.
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            placed = read_lines(stream, str(path), max_bytes=MAX_LINE_BYTES)
            lines = ((place, line.strip()) for place, line in placed)
            texts = _text_fields(lines, path) if is_json else (line for _, line in lines)
            yield from filter(str.strip, texts)
    except (EOFError, zlib.error, gzip.BadGzipFile) as e:
        raise Error(f"{path} is truncated or damaged ({e}). Download it again.") from None
    except OSError as e:
        raise Error(f"Cannot read {path}: {e.strerror}. Check the path.") from None


def _text_fields(lines: Iterator[tuple[str, str]], path: Path) -> Iterator[str]:
    for number, (place, line) in enumerate(lines):
        if number or not line.startswith("["):
            yield _text_field(_parse(line, place), place)
            continue
        array = io.StringIO()  # which, unlike lines, must be held whole
        for part in itertools.chain([line], (later for _, later in lines)):
            array.write(part + "\n")
            if array.tell() > MAX_LINE_BYTES:
                raise Error(
                    f"{path} is one JSON array, and over the limit of {MAX_LINE_BYTES:,} "
                    "characters for that. Put one object on each line, as `jq -c '.[]'` does."
                )
        for index, item in enumerate(_parse(array.getvalue(), str(path)), 1):
            yield _text_field(item, f"{path}, item {index}")


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as e:
        cause = f"{e.msg} at column {e.colno}" if isinstance(e, json.JSONDecodeError) else e
        raise Error(f"{place}: not JSON ({cause}). Put one object on each line.") from None


def _text_field(record: Any, place: str) -> str:
    text = record.get("text") if isinstance(record, dict) else None
    if not isinstance(text, str):
        raise Error(f'{place}: expected {{"text": "…"}}, got {brief(record)}')
    if SURROGATE.search(text):
        raise Error(f"{place}: the text holds half of a surrogate pair. Mend or remove the line.")
    return text


def _kind(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in (".txt", ".jsonl") else None


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links. Hidden files, such as the `._a.txt` that macOS adds, are no part of it."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    if not os.access(folder, os.R_OK | os.X_OK):
        raise Error(f"Cannot read the folder {folder}. Check its permissions.")
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from _walk(path, seen) if path.is_dir() else [path]
