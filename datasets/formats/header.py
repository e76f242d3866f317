"""Finds the separator and the header in the first lines of a CSV file. Pure decisions."""

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from lockstep.datasets.errors import Refused

_SEPARATORS = ",;\t|"
_ROWS_TO_LOOK_AT = 100
_MOST_TITLE_ROWS = 10
_VALUE = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|true|false|na|n/a|nan|null", re.IGNORECASE)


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


def find_header(
    start: str, path: str, separator: str | None, line: int | None, named: bool, dialect: dict[str, Any]
) -> Header | None:
    """None if the file has no row. With `named`, the user gave the names, and the file has no header."""
    skipped = line - 1 if line else 0
    if not line and (hint := re.match(r'"?sep=(.)"?\n', start)):  # Excel's way of saying it.
        separator, skipped = separator or hint[1], 1
    body = "".join(start.split("\n", skipped)[skipped:])
    likely = "\t" if re.search(r"\.(tsv|tab)(\.\w+)?$", path.lower()) else ","
    parses = {
        sep: _rows(body, sep, dialect) for sep in ([separator] if separator else dict.fromkeys(likely + _SEPARATORS))
    }
    separator = max(parses, key=lambda sep: _fit(parses[sep], sep))
    rows = parses[separator]
    if not rows:
        return None
    if named:
        return Header(separator, [""] * len(rows[0].cells), skipped)

    at, names = (0, rows[0].cells) if line else _choose(rows, separator == likely or len(parses) == 1, path, skipped)
    written = body.split("\n")[rows[at].line - 1]
    spaced = 0 < written.count(separator) == written.count(f"{separator} ")
    return Header(separator, [name.strip() for name in names], rows[at].line + skipped, spaced)


def _rows(text: str, separator: str, dialect: dict[str, Any]) -> list[_Row]:
    """The first rows that are not empty, each with the line on which it ends."""
    rows: list[_Row] = []
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        skipinitialspace=True,
        **dialect,
    )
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


def _choose(rows: list[_Row], usual_separator: bool, path: str, skipped: int) -> tuple[int, list[str]]:
    """The header's place and names. Whatever may be data is neither taken for it nor passed over as a title."""
    width = _width(rows)
    wide = [at for at, row in enumerate(rows) if len(row.cells) == width]
    used = sorted({i for at in wide for i in _filled(rows[at])})
    # An index column has no name. A title leaves more columns than that empty.
    whole = [at for at in wide if {0, *_filled(rows[at])} >= set(used) and _filled(rows[at])[-1:] == used[-1:]]
    at = next((at for at in wide if len(_filled(rows[at])) > 1 or at in whole), wide[0])
    if whole and at < whole[0] <= _MOST_TITLE_ROWS:
        places = _over_values(rows, whole[0])
        if places and not any(
            _is_value(rows[above].cells[i]) for above in wide[: wide.index(whole[0]) + 1] for i in places
        ):
            at = whole[0]

    names, places = rows[at].cells, _over_values(rows, at)
    values = [names[i].strip() for i in places if _is_value(names[i])]
    # pandas numbers the columns of an array.
    counted = values == [str(i) for i in range(len(values))] and (len(values) > 1 or not names[0].strip())
    is_data = (len(values) == len(places) > 0 and not counted) or (at == len(rows) - 1 and all(map(_is_value, names)))
    if is_data and at == 1 and len(rows[0].cells) == width - 1 and (usual_separator and width > 2):
        return 0, ["", *rows[0].cells]  # R leaves out the cell above the index.
    if is_data:
        raise Refused(
            f"{path} seems to have no header: line {rows[at].line + skipped} holds {', '.join(names[:4])[:100]}. "
            "Give names=[...] if it has none. Otherwise give its header_line=, and perhaps separator=."
        )
    if not places:  # With only text below it, a header looks like any row.
        doubtful = [row for row in rows[:at] if len(_filled(row)) >= max(2, width - 1)]
        if at == 1 and rows[1].line == rows[0].line + 1 and len(rows[0].cells) == 1:
            is_one_word = " " not in rows[0].cells[0].strip()
            doubtful += [rows[0]] * (is_one_word and (width == 2 or not usual_separator))
        if doubtful or (names[0].strip().endswith(":") and at + 1 < len(rows)):
            first, second = (doubtful[0], rows[at]) if doubtful else rows[at : at + 2]
            raise Refused(
                f"The header of {path} could be line {first.line + skipped} or line {second.line + skipped}. "
                "Say which with header_line=, and give separator= if it has one column."
            )
    return at, names


def _filled(row: _Row) -> list[int]:
    return [i for i, cell in enumerate(row.cells) if cell.strip()]


def _is_value(cell: str) -> bool:
    return bool(_VALUE.fullmatch(cell.strip()))


def _over_values(rows: list[_Row], at: int) -> list[int]:
    """The places where a row has a cell, and the rows below it have only numbers or truth values."""
    columns = {
        i: [row.cells[i] for row in rows[at + 1 :] if row.cells[i : i + 1] != [""] and i < len(row.cells)]
        for i in _filled(rows[at])
    }
    return [i for i, cells in columns.items() if cells and all(map(_is_value, cells))]
