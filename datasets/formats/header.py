"""Finds the separator and the header in the first lines of a CSV file. Pure decisions."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from lockstep.datasets.errors import Refused

_SEPARATORS = ",;\t|"
_ROWS_TO_LOOK_AT = 100
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


class Header(NamedTuple):
    separator: str
    names: list[str]
    """Empty for a column with no name."""
    lines: int
    """That come before the first row of data."""
    spaced: bool = False
    """Whether the header has a space after each separator, which then is no part of a cell."""


class _Row(NamedTuple):
    cells: list[str]
    line: int


def find_header(start: str, path: str, separator: str | None, line: int | None, named: bool) -> Header | None:
    """None if the file has no row. With `named`, the user gave the names, and the file has no header."""
    skipped = line - 1 if line else 0
    if not line and (hint := re.match(r'"?sep=(.)"?\n', start)):  # Excel's way of saying it.
        separator, skipped = separator or hint[1], 1
    body = "".join(start.split("\n", skipped)[skipped:])
    likely = "\t" if ".tsv" in path.lower() or ".tab" in path.lower() else ","
    parses = {sep: _rows(body, sep) for sep in ([separator] if separator else dict.fromkeys(likely + _SEPARATORS))}
    separator = max(parses, key=lambda sep: _fit(parses[sep], sep))
    rows = parses[separator]
    if not rows:
        return None
    if named:
        return Header(separator, [""] * len(rows[0].cells), skipped)

    at = 0 if line else _header_row(rows)
    names = [cell.strip() for cell in rows[at].cells]
    if not line:
        _check(names, rows[:at], rows[at + 1 :], path, rows[at].line + skipped, skipped)
    written = body.split("\n")[rows[at].line - 1]
    spaced = 0 < written.count(separator) == written.count(f"{separator} ")
    return Header(separator, names, rows[at].line + skipped, spaced)


def _rows(text: str, separator: str) -> list[_Row]:
    """The first rows that are not empty, each with the line on which it ends."""
    rows: list[_Row] = []
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):  # A very long cell ends the look.
        for cells in islice(filter(lambda cells: any(map(str.strip, cells)), reader), _ROWS_TO_LOOK_AT):
            rows.append(_Row(cells, reader.line_num))
    return rows


def _width(rows: list[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    # Titles come first, so among widths as common, the last row's is the table's.
    return max(counts, key=lambda width: (counts[width] + 3 * (width == len(rows[-1].cells)), width))


def _fit(rows: list[_Row], separator: str) -> tuple[float, int]:
    """The right separator cuts the header and the rows into the same number of cells, and leaves no other behind."""
    if not rows or (width := _width(rows)) == 1:
        return 0, 0
    fitting = [row for row in rows if len(row.cells) == width]
    left_over = any(other in cell for cell in fitting[0].cells for other in ";\t|" if other != separator)
    return len(fitting) / len(rows) - 0.25 * left_over, width


def _header_row(rows: list[_Row]) -> int:
    """The first row that names every column with data. A title leaves some empty, and so may an index."""
    width = _width(rows)
    used = sorted({i for row in rows if len(row.cells) == width for i in _filled(row)})
    whole = (at for at, row in enumerate(rows) if len(row.cells) == width and _filled(row) in (used, used[1:]))
    at = next((at for at in whole if _filled(rows[at]) == used or used[0] == 0), len(rows))
    partial = next((at for at, row in enumerate(rows) if len(row.cells) == width and len(_filled(row)) > 1), 0)
    return partial if at == len(rows) or any(_NUMBER.fullmatch(cell.strip()) for cell in rows[at].cells) else at


def _filled(row: _Row) -> list[int]:
    return [i for i, cell in enumerate(row.cells) if cell.strip()]


def _check(names: list[str], above: list[_Row], below: list[_Row], path: str, line: int, skipped: int) -> None:
    """Refuse a header that may be data, since that row, or one above it, would be lost."""
    columns = [[row.cells[i].strip() for row in below if i < len(row.cells)] for i in range(len(names))]
    over_numbers = [
        name
        for name, cells in zip(names, columns, strict=True)
        if name and any(cells) and all(_NUMBER.fullmatch(cell) for cell in cells if cell)
    ]
    numbers = [name for name in over_numbers if _NUMBER.fullmatch(name)]
    counted = len(numbers) > 1 and numbers == [str(i) for i in range(len(numbers))]  # As pandas names an array's.
    if (numbers and numbers == over_numbers and not counted) or (not below and all(map(_NUMBER.fullmatch, names))):
        raise Refused(
            f"{path} seems to have no header: line {line} holds {', '.join(names[:4])[:100]}. "
            f"Give names=[...] if that is data, or header_line={line} if it is the header."
        )
    for row in above:
        if not over_numbers and len(_filled(row)) >= max(2, len(names) - 1):
            raise Refused(
                f"The header of {path} could be line {row.line + skipped} or line {line}. Say which with header_line=."
            )
