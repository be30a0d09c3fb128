"""Reads the records in a file of prompts or examples, however an editor saved it."""

import contextlib
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxllama.data.record_shapes import MOST_RECORDS
from jaxllama.data.tables import Columns, Count, read_table
from jaxllama.distributed import hosts
from jaxllama.errors import PromptError, error_context
from jaxllama.utils import strict_json
from jaxllama.utils.files import decode_start, decode_text, encoding_of, parse_json_line, read_lines

MOST_BYTES = 2**32
_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_NOT_BLANK = re.compile(r"[^\s\ufeff\x1a]")

Placed = Iterator[tuple[str, Any]]


def read_records(path: Path, noun: str, key: str, columns: Columns) -> list[tuple[str, Any]]:
    """Each record, after its place. One that is only text gives `{key: text}`."""
    if path.suffix.lower() not in _SUFFIXES:
        raise PromptError(
            f"{path} must be .txt, with one {noun} on each line, or .jsonl, .json, .csv or .tsv. "
            "Save it as one of those."
        )
    return hosts.from_first(lambda: _checked(path, noun, key, columns))


def read_at_most(stream: BinaryIO, most: int) -> bytes | None:
    """None if there is more. It reads in pieces, because a pipe may never end."""
    data = io.BytesIO()
    while piece := stream.read(2**20):
        data.write(piece)
        if data.tell() > most:
            return None
    return data.getvalue()


def _checked(path: Path, noun: str, key: str, columns: Columns) -> list[tuple[str, Any]]:
    count = functools.partial(_check_count, name=str(path), noun=noun)
    if not (records := list(_records(path, key, columns, count))):
        raise PromptError(f"{path} holds no {noun}. Put one on each line.")
    for place, record in records:
        with error_context(place):
            strict_json.check(record)
    return records


def _records(path: Path, key: str, columns: Columns, count: Count) -> Placed:
    data, name = _read(path), str(path)
    match path.suffix.lower():
        case ".txt":
            return ((place, {key: line}) for place, line in _lines(data, name, count))
        case ".csv":
            return read_table(decode_text(data, name, PromptError), name, ",", columns, count)
        case ".tsv":
            return read_table(decode_text(data, name, PromptError), name, "\t", columns, count)
        case _:
            return _json(data, name, key, count)


def _read(path: Path) -> bytes:
    """Whole, because it may be a named pipe, which cannot go back to its start."""
    try:
        with path.open("rb") as file:
            data = read_at_most(file, MOST_BYTES) if path.stat().st_size <= MOST_BYTES else None
    except OSError as e:
        raise PromptError(f"Cannot read {path}: {e.strerror}. Check the path.") from None
    if data is None:
        raise PromptError(f"{path} is over the limit of {MOST_BYTES / 2**30:g} GiB. Split it.")
    return data


def _check_count(filled: Iterable[Any], name: str, noun: str) -> None:
    """Counting costs a small part of the time that parsing does, and no memory."""
    if any(True for _ in itertools.islice(filled, MOST_RECORDS, None)):
        raise PromptError(f"{name} is over the limit of {MOST_RECORDS:,} {noun}s. Split it.")


def _lines(data: bytes, name: str, count: Count) -> Iterator[tuple[str, str]]:
    if data.count(b"\n") + data.count(b"\r") >= MOST_RECORDS:
        lines = io.TextIOWrapper(io.BytesIO(data), encoding_of(data), "replace")
        count(filter(None, map(str.strip, lines)))
    return read_lines(io.BytesIO(data), name, PromptError)


def _json(data: bytes, name: str, key: str, count: Count) -> Placed:
    """Programs save each of these forms under each of JSON's suffixes, so the content decides."""
    start = decode_start(data[: 2**16]).lstrip()
    if start.startswith("["):
        return _json_array(decode_text(data, name, PromptError), name, key, count)
    if start.startswith("{") and _goes_on(start):
        return _indented_objects(decode_text(data, name, PromptError), name, count)
    hook = strict_json.marking_repeats
    return (
        (place, parse_json_line(line, place, PromptError, object_pairs_hook=hook))
        for place, line in _lines(data, name, count)
    )


def _goes_on(start: str) -> bool:
    """Whether the first object runs past the end of its line."""
    first, *rest = re.split(r"[\r\n]", start, maxsplit=1)
    return bool(rest) and first.rstrip().endswith(("{", "[", ","))


def _json_array(text: str, name: str, key: str, count: Count) -> Placed:
    text = text.rstrip("\n\x1a")
    with _parsing(name):
        if text.count(",") >= MOST_RECORDS:
            count(json.loads(text, object_pairs_hook=len))  # which keeps no object
        items = json.loads(text, object_pairs_hook=strict_json.marking_repeats)
    for number, item in enumerate(items, 1):
        yield f"{name}, item {number}", {key: item} if isinstance(item, str) else item


def _indented_objects(text: str, name: str, count: Count) -> Placed:
    """One after another, as jq prints them."""

    def objects(hook: Callable[[Any], Any]) -> Placed:
        decoder, line, begin, end = json.JSONDecoder(object_pairs_hook=hook), 1, 0, 0
        while found := _NOT_BLANK.search(text, end):
            line, begin = line + text.count("\n", begin, found.start()), found.start()
            value, end = decoder.raw_decode(text, begin)
            yield f"{name}, line {line}", value

    with _parsing(name):
        if text.count("{") > MOST_RECORDS:
            count(objects(len))
        yield from objects(strict_json.marking_repeats)


@contextlib.contextmanager
def _parsing(name: str) -> Iterator[None]:
    try:
        yield
    except PromptError:
        raise
    except json.JSONDecodeError as e:
        raise PromptError(
            f"{name}, line {e.lineno}: not JSON ({e.msg} at column {e.colno}). Write one array "
            "of objects, or one object on each line."
        ) from None
    except RecursionError:
        raise PromptError(f"{name}: {strict_json.TOO_DEEP}") from None
    except ValueError:
        raise PromptError(f"{name} has a number of too many digits. Put it in quotes.") from None
