"""Reads the records in a file of prompts or examples: text, JSON, or a spreadsheet's CSV or TSV."""

import contextlib
import csv
import io
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from jaxllama.data.dataset_formats import MOST_RECORDS
from jaxllama.distributed import hosts
from jaxllama.errors import PromptError, error_context
from jaxllama.utils import strict_json
from jaxllama.utils.files import decode_text, encoding_of, read_lines

MOST_BYTES = 2**32
_SUFFIXES = (".txt", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_NOT_BLANK = re.compile(r"[^\s\ufeff\x1a]")
_SEPARATORS = ",;\t|"
_QUOTE = 'Put such a cell in quotes, with each quote in it doubled: "a ""b"", c".'

Placed = Iterator[tuple[str, Any]]  # each record after its place, such as "in.csv, line 3"
# How each known column's cells are read. A parser's ValueError says what the cell must be.
Columns = Mapping[str, Callable[[str], Any]]


def read_records(path: Path, noun: str, key: str, columns: Columns) -> list[tuple[str, Any]]:
    """Each record, after its place. One that is only text gives `{key: text}`."""
    if path.suffix.lower() not in _SUFFIXES:
        raise PromptError(
            f"{path} must be .txt, with one {noun} on each line, or .jsonl, .json, .csv or .tsv. "
            "Save it as one of those."
        )
    return hosts.from_first(lambda: _checked(path, noun, key, columns))


def read_at_most(stream: BinaryIO, most: int) -> bytes | None:
    """None if there is more. It reads in blocks, because a pipe may never end."""
    data = io.BytesIO()
    while block := stream.read(2**20):
        data.write(block)
        if data.tell() > most:
            return None
    return data.getvalue()


def _checked(path: Path, noun: str, key: str, columns: Columns) -> list[tuple[str, Any]]:
    records = list(itertools.islice(_records(path, key, columns), MOST_RECORDS + 1))
    _check_count(records, str(path))
    if not records:
        raise PromptError(f"{path} holds no {noun}. Put one on each line.")
    for place, record in records:
        with error_context(place):
            strict_json.check(record)
    return records


def _records(path: Path, key: str, columns: Columns) -> Placed:
    name, suffix = str(path), path.suffix.lower()
    if suffix == ".txt":
        return ((place, {key: line}) for place, line in _lines(_read(path), name))
    text = decode_text(_read(path), name, PromptError)
    if suffix in (".csv", ".tsv"):
        return _table(text, name, "," if suffix == ".csv" else "\t", columns)
    # Programs save both forms under each of JSON's suffixes, so the content decides.
    return _json_array(text, name, key) if re.match(r"\s*\[", text) else _json_objects(text, name)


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


def _check_count(items: Iterable[Any], name: str) -> None:
    """Each reader counts first, in a small part of the time and memory that its records take."""
    if any(True for _ in itertools.islice(items, MOST_RECORDS, None)):
        raise PromptError(f"{name} is over the limit of {MOST_RECORDS:,} records. Split it.")


def _lines(data: bytes, name: str) -> Iterator[tuple[str, str]]:
    if data.count(b"\n") + data.count(b"\r") >= MOST_RECORDS:
        lines = io.TextIOWrapper(io.BytesIO(data), encoding_of(data), "replace")
        _check_count(filter(str.strip, lines), name)
    return read_lines(io.BytesIO(data), name, PromptError)


def _json_array(text: str, name: str, key: str) -> Placed:
    text = text.rstrip("\n\x1a")
    with _parsing(name):
        if text.count(",") >= MOST_RECORDS:
            _check_count(json.loads(text, object_pairs_hook=len), name)  # which keeps no object
        items = json.loads(text, object_pairs_hook=strict_json.marking_repeats)
    for number, item in enumerate(items, 1):
        yield f"{name}, item {number}", {key: item} if isinstance(item, str) else item


def _json_objects(text: str, name: str) -> Placed:
    """One after another: each on a line, or indented, as jq prints them."""
    _check_count(range(text.startswith("{") + text.count("\n{")), name)
    decoder = json.JSONDecoder(object_pairs_hook=strict_json.marking_repeats)
    line, begin, end = 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line, begin = line + text.count("\n", begin, found.start()), found.start()
        with _parsing(place := f"{name}, line {line}"):
            value, end = decoder.raw_decode(text, begin)
        yield place, value


@contextlib.contextmanager
def _parsing(place: str) -> Iterator[None]:
    try:
        yield
    except PromptError:
        raise
    except json.JSONDecodeError as e:
        raise PromptError(
            f"{place}: not JSON ({e.msg} at line {e.lineno}, column {e.colno}). Write one array "
            "of objects, or one object on each line."
        ) from None
    except RecursionError:
        raise PromptError(f"{place}: {strict_json.TOO_DEEP}") from None
    except ValueError:
        raise PromptError(f"{place} has a number of too many digits. Put it in quotes.") from None


class _Row(NamedTuple):
    place: str
    cells: list[str]
    lines: list[str]  # as the file has them


def _table(text: str, name: str, usual: str, columns: Columns) -> Placed:
    """A record for each row that is not empty, after its place. Empty cells are left out."""
    text = text.removesuffix("\n").removesuffix("\x1a")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if declared := re.match(r'"?sep=(.)"?[,;\t]*\n', text, re.IGNORECASE):
        text, separators = "\n" + text[declared.end() :], declared[1]
    else:
        separators = usual + _SEPARATORS.replace(usual, "")
    lines = io.StringIO(text)
    separator, spaced = _dialect(lines, name, separators, columns)
    with contextlib.suppress(csv.Error):  # which `_rows` reports with its line
        lines.seek(0)
        every = csv.reader(lines, delimiter=separator, skipinitialspace=spaced, strict=True)
        _check_count(itertools.islice(filter(str.strip, map("".join, every)), 1, None), name)
    rows = _rows(lines, name, separator, spaced)
    first = next(rows, None)
    if first is None:
        return
    header = _checked_header(first.place, first.cells, columns)
    named, repeats = sorted(filter(None, header)), []
    cut, has_short_row, has_whole_row = None, False, False
    for row in rows:
        place, cells, _ = row
        names = _names(cells, columns)
        if sorted(filter(None, names)) == named:  # as in files that were joined
            header = names
            repeats.append(place)
        else:
            record = _record(place, header, cells, columns)
            _refuse_if_joined(row, separator)
            doubt = _may_be_cut(row, record, separator, columns)
            cut = cut or doubt
            has_short_row |= len(cells) < len(header)
            has_whole_row |= not doubt
            yield place, record
    # Where rows give all their cells, one that was cut would have had a cell too many.
    if cut and (has_short_row or not has_whole_row):
        raise PromptError(cut)
    if repeats:
        more = f", as were {len(repeats) - 1} more" if len(repeats) > 1 else ""
        warnings.warn(f"{repeats[0]} repeats the header, and was skipped{more}.", stacklevel=1)


def _rows(lines: io.StringIO, name: str, separator: str, spaced: bool = False) -> Iterator[_Row]:
    lines.seek(0)
    # Joined files have byte-order marks in the middle.
    unmarked, again = itertools.tee(line.removeprefix("\ufeff") for line in lines)
    reader = csv.reader(unmarked, delimiter=separator, skipinitialspace=spaced, strict=True)
    start = 1
    try:
        for cells in reader:
            own = list(itertools.islice(again, reader.line_num + 1 - start))
            if any(map(str.strip, cells)):
                yield _Row(f"{name}, line {start}", cells, own)
            start = reader.line_num + 1
    except csv.Error:
        raise PromptError(
            f"{name}, line {start}: a cell begins with a quote, and does not end with it. {_QUOTE}"
        ) from None


def _dialect(lines: io.StringIO, name: str, separators: str, columns: Columns) -> tuple[str, bool]:
    """The separator, and whether a space follows it. Only the header can tell: prose has all."""

    def header(separator: str, spaced: bool) -> list[str]:
        try:
            return next(_rows(lines, name, separator, spaced), _Row("", [], [])).cells
        except PromptError:
            return []

    best = max(separators, key=lambda s: len(columns.keys() & _names(header(s, True), columns)))
    later = [cell for cell in header(best, False)[1:] if cell.strip()]
    return best, bool(later) and all(cell.startswith(" ") for cell in later)


def _names(cells: list[str], columns: Columns) -> list[str]:
    """A known column may be written as a heading: `Max gen len`."""
    names = []
    for cell in map(str.strip, cells):
        known = cell.lower().replace(" ", "_").replace("-", "_")
        names.append(known if known in columns else cell)
    return names


def _checked_header(place: str, cells: list[str], columns: Columns) -> list[str]:
    header, seen = _names(cells, columns), set()
    if not columns.keys() & header:
        raise PromptError(
            f"{place}: the first row must name the columns, such as {next(iter(columns))}, and "
            f"this one has {header!r:.100}. Add such a row, or remove the rows above it."
        )
    for column in filter(None, header):
        if column in seen:
            raise PromptError(f"{place}: two columns are named {column!r:.60}. Rename one.")
        seen.add(column)
    return header


def _record(place: str, header: list[str], cells: list[str], columns: Columns) -> dict[str, Any]:
    record = {}
    for number, cell in enumerate(cells):
        column = header[number] if number < len(header) else ""
        # pandas gives its index, the first column, no name.
        if column or (number == 0 and cell):
            if (value := _value(place, column, cell, columns)) != "":
                record[column] = value
        # With one column, nothing tells an empty cell from a text that ends in a comma.
        elif cell.strip() or len(header) == 1:
            raise PromptError(
                f"{place}: cell {number + 1}, {cell!r:.40}, has no column name. Name it in the "
                f"first row, unless a text holds the separator. {_QUOTE}"
            )
    return record


def _may_be_cut(row: _Row, record: dict[str, Any], separator: str, columns: Columns) -> str | None:
    """Prose has a space after a comma, and so has a cell that was cut from the one before it."""
    for column, cell in record.items():
        if separator == "\t" or column in columns or cell is row.cells[0] or cell[0] != " ":
            continue
        if '"' + cell.replace('"', '""') + '"' not in "".join(row.lines):
            return (
                f"{row.place}: {column} begins with a space, as if a text before it held a "
                f"{separator!r}. Put that text in quotes, or this cell if its space is meant."
            )
    return None


def _refuse_if_joined(row: _Row, separator: str) -> None:
    """Many programs write TSV with no quoting, where a text may begin with a quote."""
    widths = {line.count("\t") + 1 for line in row.lines}
    if separator == "\t" and len(row.lines) > 1 and widths == {len(row.cells)} != {1}:
        raise PromptError(
            f"{row.place}: a cell has tabs and line ends, as if a stray quote had joined "
            f"{len(row.lines)} rows. {_QUOTE} If it is one row, save the table as CSV."
        )


def _value(place: str, column: str, cell: str, columns: Columns) -> Any:
    try:
        return columns.get(column, str)(cell) if cell else ""
    except ValueError as e:
        raise PromptError(f"{place}: {column} is {cell!r:.60}, but must be {e}.") from None
