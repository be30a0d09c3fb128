"""Reads the records in a file of prompts or examples, however an editor saved it."""

import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxllama import strict_json
from jaxllama.cli.tables import Columns, read_table
from jaxllama.errors import PromptError, blaming
from jaxllama.files import decode_text, parse_json_line, read_lines
from jaxllama.parallel import hosts
from jaxllama.record_shapes import MOST_RECORDS

MOST_BYTES = 2**32
_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")

Placed = Iterator[tuple[str, Any]]


def read_records(path: Path, noun: str, key: str, columns: Columns) -> list[tuple[str, Any]]:
    """Each record, after its place. One that is only text gives `{key: text}`."""
    if path.suffix.lower() not in _SUFFIXES:
        raise PromptError(
            f"{path} must be .txt, with one {noun} on each line, or .jsonl, .json, .csv or .tsv. "
            "Save it as one of those."
        )
    return hosts.from_first(lambda: _checked(_records(path, key, columns), path, noun))


def read_at_most(stream: BinaryIO, most: int) -> bytes | None:
    """None if there is more. It reads in pieces, because a pipe may never end."""
    data = io.BytesIO()
    while piece := stream.read(2**20):
        data.write(piece)
        if data.tell() > most:
            return None
    return data.getvalue()


def _checked(found: Placed, path: Path, noun: str) -> list[tuple[str, Any]]:
    records = list(itertools.islice(found, MOST_RECORDS + 1))
    if not records:
        raise PromptError(f"{path} holds no {noun}. Put one on each line.")
    if len(records) > MOST_RECORDS:
        raise PromptError(f"{path} is over the limit of {MOST_RECORDS:,} {noun}s. Split it.")
    for place, record in records:
        with blaming(place):
            strict_json.check(record)
    return records


def _records(path: Path, key: str, columns: Columns) -> Placed:
    data, name = _read(path), str(path)
    match path.suffix.lower():
        case ".txt":
            lines = read_lines(io.BytesIO(data), name, PromptError)
            return ((place, {key: line}) for place, line in lines)
        case ".csv":
            return read_table(decode_text(data, name, PromptError), name, ",", columns)
        case ".tsv":
            return read_table(decode_text(data, name, PromptError), name, "\t", columns)
        case ".json":
            return _json_array(data, name, key)
        case _:
            return _json_lines(data, name)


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


def _json_lines(data: bytes, name: str) -> Placed:
    hook = strict_json.marking_repeats
    for place, line in read_lines(io.BytesIO(data), name, PromptError):
        yield place, parse_json_line(line, place, PromptError, object_pairs_hook=hook)


def _json_array(data: bytes, name: str, key: str) -> Placed:
    text = decode_text(data, name, PromptError).rstrip("\n\x1a")
    try:
        value = json.loads(text or "[]", object_pairs_hook=strict_json.marking_repeats)
    except json.JSONDecodeError as e:
        if e.msg == "Extra data" and text.lstrip().startswith("{"):
            return _json_lines(data, name)  # which many programs save as .json
        raise PromptError(
            f"{name}, line {e.lineno}: not JSON ({e.msg} at column {e.colno}). Write one array "
            "of objects."
        ) from None
    except RecursionError:
        raise PromptError(f"{name}: {strict_json.TOO_DEEP}") from None
    except ValueError:
        raise PromptError(f"{name} has a number of too many digits. Put it in quotes.") from None
    if not isinstance(value, list):
        return iter([(name, value)])
    return (
        (f"{name}, item {number}", {key: item} if isinstance(item, str) else item)
        for number, item in enumerate(value, 1)
    )
