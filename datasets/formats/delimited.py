"""CSV and TSV files, as spreadsheets and other programs write them."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from lockstep.datasets.errors import Refused, fill_advice
from lockstep.datasets.files import Files
from lockstep.datasets.formats import cells, text
from lockstep.datasets.formats.header import Header, find_header
from lockstep.datasets.scanning import find_name
from lockstep.datasets.source import Source


def read(
    files: Files,
    *,
    columns: Sequence[str] | None = None,
    fill: Mapping[str, Any] = {},
    types: Mapping[str, type] = {},
    separator: str | None = None,
    decimal: str | None = None,
    header_line: int | None = None,
    names: Sequence[str] | None = None,
    quoting: bool = True,
    escape: str | None = None,
    encoding: str = "utf-8-sig",
) -> Source:
    """One pass over all cells decides the types, and a second converts them."""
    if not set(types.values()) <= {str, int, float, bool}:
        raise Refused(f"types={types} is not valid: each must be str, int, float or bool.")
    if (
        decimal not in (None, ".", ",")
        or len(separator or ",") != 1
        or len(escape or ",") != 1
        or (header_line or 1) < 1
    ):
        raise Refused(
            "decimal must be '.' or ',', separator and escape one character each, and header_line counts from 1."
        )
    reader = _Reader(separator, header_line, names, quoting, escape, encoding)

    def parse(texts: Callable[[], text.Texts], faults: text.Faults) -> Iterator[tuple[str, pa.Table]]:
        tallies: dict[str, cells.Tally] = {}
        for path, header, first_row, table in reader.tables(texts(), columns):
            for name in table.column_names:
                tally = tallies.setdefault(name, cells.Tally())
                tally.add(table[name].combine_chunks(), path, first_row, header.separator)
        given = {find_name(name, list(tallies), files.root): kind for name, kind in types.items() if tallies}
        for name, value in fill.items():
            if tallies and not tallies[name := find_name(name, list(tallies), files.root)].cells:
                given.setdefault(name, type(value))
        if any(tally.has_decimal_commas for tally in tallies.values()):
            for tally in tallies.values():
                tally.points_are_doubtful = True
        forms = dict.fromkeys(tallies, "text")
        for name, tally in tallies.items():
            try:
                forms[name] = tally.decide(name, given.get(name), decimal)
            except Refused as fault:
                faults[name] = str(fault)
            if forms[name] != "text" and tally.first_gap and text.fold(name) not in map(text.fold, fill):
                faults[name] = (
                    f"Column {name!r} has missing values, first in {tally.first_gap}, which a tensor cannot hold. "
                    + fill_advice(name)
                )
        for path, _, _, table in reader.tables(texts(), columns):
            yield path, pa.table({n: cells.convert(table[n].combine_chunks(), form) for n, form in forms.items()})

    return text.parsed(files, text.Syntax("CSV", parse, reader.head, encoding, (reader, types, decimal)), columns, fill)


@dataclass(frozen=True)
class _Reader:
    separator: str | None
    header_line: int | None
    names: Sequence[str] | None
    quoting: bool
    escape: str | None
    encoding: str

    def tables(self, texts: text.Texts, wanted: Sequence[str] | None) -> Iterator[tuple[str, Header, int, pa.Table]]:
        """Cells as text, each table with its file, and the number there of its first row."""
        spelling: dict[str, str] = {}
        first = None
        for path, opened in texts:
            with opened as stream:
                chunks = text.chunks(stream, path)
                header = self._header(start := next(chunks, ""), path)
                if not header:
                    continue
                at, places = 1, None
                for table in _cells(chain(start.split("\n", header.lines)[header.lines :], chunks), path, header, self):
                    if places is None:
                        places = _places(header.names, wanted, path)
                        first, spelling = first or path, spelling or {text.fold(name): name for name in places}
                        if spelling.keys() != set(map(text.fold, places)):
                            raise Refused(
                                f"{path} has the columns {list(places)}, but {first} has {list(spelling.values())}. "
                                "Write the files alike, or choose some with columns=[...]."
                            )
                    _check_unnamed(table, header.names, wanted, path)
                    yield path, header, at, pa.table({spelling[text.fold(n)]: table[i] for n, i in places.items()})
                    at += len(table)

    def head(self, start: str, path: str) -> str | None:
        """The lines up to the header."""
        header = self._header(start, path)
        return header and "".join(f"{line}\n" for line in start.split("\n", header.lines)[: header.lines])

    def _header(self, start: str, path: str) -> Header | None:
        if "\0" in start[:100]:
            raise text.not_in(self.encoding, path, "it holds zero bytes")
        dialect = {"quoting": csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE, "escapechar": self.escape}
        header = find_header(start, path, self.separator, self.header_line, bool(self.names), dialect)
        if header and self.names:
            return Header(header.separator, list(self.names), self.header_line or header.lines)
        return header


def _cells(chunks: Iterator[str], path: str, header: Header, reader: _Reader) -> Iterator[pa.Table]:
    """The rows that are not empty."""
    wrong: list[Any] = []

    def on_wrong_width(row: Any) -> str:
        if row.text.replace(header.separator, "").strip(' \t"\x1a'):
            wrong.append(row)
            return "error"
        return "skip"

    numbers = [str(i) for i in range(len(header.names))]
    parsing = ParseOptions(delimiter=header.separator, newlines_in_values=True, invalid_row_handler=on_wrong_width)
    parsing.quote_char, parsing.escape_char = reader.quoting and '"', reader.escape or False
    converting = ConvertOptions(column_types=dict.fromkeys(numbers, pa.string()))
    for data in filter(
        None, map(str.encode, _whole_rows(chunks, path, header, reader.escape) if reader.quoting else chunks)
    ):
        reading = ReadOptions(column_names=numbers, block_size=len(data) + 1, use_threads=False)
        try:
            table = read_csv(pa.py_buffer(data), reading, parsing, converting)
        except pa.ArrowInvalid:
            if not wrong:
                raise
            raise Refused(
                f"{path} has a row of {wrong[0].actual_columns} cells under a header of {len(numbers)}, with "
                f"{header.separator!r} between them: {wrong[0].text[:100]!r}. Correct the row, quote cells "
                "that hold the separator, or give separator= or header_line=."
            ) from None
        if len(numbers) == 1:  # Arrow has passed over empty lines, so this is a missing value, written as "".
            table = table.filter(pc.or_(_is_filled(table[0]), pc.equal(table[0], "")))
        elif not pc.all(_is_filled(table[0])).as_py():
            table = table.filter(reduce(pc.or_, map(_is_filled, table.columns)))
        if len(table):
            yield table


def _whole_rows(chunks: Iterator[str], path: str, header: Header, escape: str | None) -> Iterator[str]:
    """A quoted cell may hold line ends, so a chunk must not end inside one.

    Arrow takes a stray quote to hold all the rows up to the next one, and drops those that end in mid-cell.
    """
    separator, mark = re.escape(header.separator), re.escape(escape or "")
    edge = f"[^{separator}\n" + " " * header.spaced + "]"
    escaped = f"{mark}." if escape else "(?!)"
    quoted = f'"(?:[^"{mark}]++|""|{escaped})*+"'
    # Tab-separated files often quote nothing. A cell with both tabs and line ends is then several rows.
    rows = r'(?!"(?=[^"]*\t)[^"]*\n)' if header.separator == "\t" else ""
    sound = re.compile(f'(?s)(?:[^"{mark}]++|{escaped}|(?<={edge})"|{rows}{quoted}(?= *(?:[{separator}\n]|$)))*+')
    held, end = "", 0
    for chunk in chunks:
        held += chunk
        match = sound.match(held, end)
        assert match
        if (end := match.end()) == len(held):
            # Arrow has no option for this, and sees a quote only at the very start of a cell.
            yield re.sub(f"({quoted})|({separator}) +", r"\1\2", held) if header.spaced else held
            held, end = "", 0
        elif re.match(f"(?s){quoted}", held[end:]) or len(held) - end > text.MOST_LINE_BYTES:
            break
    if held:
        raise Refused(
            f"{path} has a quote that is not closed at the end of its cell: {held[end : end + 60]!r}. "
            "Correct it, or give quoting=False if quotes are plain text there, or escape= if a mark comes before them."
        )


def _is_filled(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_length(pc.utf8_trim_whitespace(column)).cast(pa.bool_())


def _places(names: Sequence[str], wanted: Sequence[str] | None, path: str) -> dict[str, int]:
    """The position of each column to read."""
    named = [name for name in names if name]
    chosen = [find_name(name, named, path) for name in wanted] if wanted else named
    folded = list(map(text.fold, named))
    for name in chosen:
        if folded.count(text.fold(name)) > 1:
            raise Refused(f"{path} has two columns named {name!r}. Rename one, or leave them out with columns=[...].")
    return {name: names.index(name) for name in chosen}


def _check_unnamed(table: pa.Table, names: Sequence[str], wanted: Sequence[str] | None, path: str) -> None:
    """A first column with no name is an index, as pandas and R write it. Any other may only be empty."""
    for i, name in enumerate(names):
        if i and not name and not wanted and pc.any(_is_filled(table[i])).as_py():
            raise Refused(f"Column {i + 1} of {path} has no name. Name it, or choose others with columns=[...].")
