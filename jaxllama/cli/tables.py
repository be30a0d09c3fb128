"""Reads CSV and TSV as spreadsheets save them."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxllama.errors import PromptError

# How each known column's cells are read. A reader's ValueError says what the cell must be.
Columns = Mapping[str, Callable[[str], Any]]

_SEPARATORS = ",;\t|"
_QUOTE = 'Put such a cell in quotes, with each quote in it doubled: "a ""b"", c".'


def read_table(text: str, name: str, usual: str, columns: Columns) -> Iterator[tuple[str, Any]]:
    """A record for each row that is not empty, after its place. Empty cells are left out."""
    text = text.removesuffix("\n").removesuffix("\x1a")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    if declared := re.match(r'"?sep=(.)"?[,;\t]*\n', text, re.IGNORECASE):
        text, separators = "\n" + text[declared.end() :], declared[1]
    else:
        separators = usual + _SEPARATORS.replace(usual, "")
    lines = io.StringIO(text)
    separator, spaced = _dialect(lines, name, separators, columns)
    rows = _rows(lines, name, separator, spaced)
    first = next(rows, None)
    if first is None:
        return
    header = _checked_header(*first, columns)
    named, repeats = sorted(filter(None, header)), []
    warned = False
    for place, cells in rows:
        names = _names(cells, columns)
        if sorted(filter(None, names)) == named:  # as in files that were joined
            header = names
            repeats.append(place)
        else:
            record = _record(place, header, cells, columns)
            if not warned and (doubt := _doubt(record, separator, columns)):
                warnings.warn(f"{place}: {doubt}. {_QUOTE}", stacklevel=1)
                warned = True
            yield place, record
    if repeats:
        more = f", as were {len(repeats) - 1} more" if len(repeats) > 1 else ""
        warnings.warn(f"{repeats[0]} repeats the header, and was skipped{more}.", stacklevel=1)


def _rows(
    lines: io.StringIO, name: str, separator: str, spaced: bool = False
) -> Iterator[tuple[str, list[str]]]:
    lines.seek(0)
    # Joined files have byte-order marks in the middle.
    unmarked = (line.removeprefix("\ufeff") for line in lines)
    reader = csv.reader(unmarked, delimiter=separator, skipinitialspace=spaced, strict=True)
    start = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield f"{name}, line {start}", cells
            start = reader.line_num + 1
    except csv.Error:
        raise PromptError(
            f"{name}, line {start}: a cell begins with a quote, and does not end with it. {_QUOTE}"
        ) from None


def _dialect(lines: io.StringIO, name: str, separators: str, columns: Columns) -> tuple[str, bool]:
    """The separator, and whether a space follows it. Only the header can tell: prose has all."""

    def header(separator: str, spaced: bool) -> list[str]:
        try:
            return next(_rows(lines, name, separator, spaced), ("", []))[1]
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


def _doubt(record: dict[str, Any], separator: str, columns: Columns) -> str | None:
    """What suggests that a well-formed row was cut or joined by accident."""
    for column, cell in record.items():
        if not isinstance(cell, str):
            continue
        if separator != "\t" and column not in columns and cell.startswith(" "):
            return f"{column} begins with a space, as if a text before it held a {separator!r}"
        if separator == "\t" and re.search(r"\t.*\n", cell):
            return f"{column} has tabs and line ends, as if a stray quote had joined rows"
    return None


def _value(place: str, column: str, cell: str, columns: Columns) -> Any:
    try:
        return columns.get(column, str)(cell) if cell else ""
    except ValueError as e:
        raise PromptError(f"{place}: {column} is {cell!r:.60}, but must be {e}.") from None
