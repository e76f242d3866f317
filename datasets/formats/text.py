"""What CSV and JSON Lines have in common: they are parsed once, and read from the cache."""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from lockstep.datasets import arrow
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import Refused
from lockstep.datasets.files import Files
from lockstep.datasets.scanning import find_name
from lockstep.datasets.source import Source
from lockstep.datasets.spool import spooled

MOST_LINE_BYTES = 16 << 20

Faults = dict[str, str]
Parse = Callable[[Faults], Iterable[tuple[str, pa.Table]]]
"""Gives tables of the same columns, each with its file, and notes the columns that cannot be used."""


@contextmanager
def opened(files: Files, path: str, encoding: str, what: str) -> Iterator[io.TextIOWrapper]:
    """The text, uncompressed as its suffix says, with every line ended by a line feed."""
    try:
        with files.filesystem.open_input_stream(path) as stream:
            yield io.TextIOWrapper(stream, encoding)
    except UnicodeError as error:
        raise not_in(encoding, path, error) from None
    except Refused:
        raise
    except (pa.ArrowException, OSError, LookupError) as error:
        raise Refused(f"{path} cannot be read as {what}: {error}") from None


def not_in(encoding: str, path: str, cause: object) -> Refused:
    return Refused(
        f"{path} is not {encoding.removesuffix('-sig')} text ({cause}). "
        "Save it as UTF-8, or give its encoding, like encoding='cp1252' or encoding='utf-16'."
    )


def chunks(text: io.TextIOWrapper, path: str) -> Iterator[str]:
    """Whole lines, a few megabytes at a time."""
    while chunk := text.read(MOST_LINE_BYTES // 4):
        rest = text.readline(MOST_LINE_BYTES)
        if len(chunk) - chunk.rfind("\n") + len(rest) > MOST_LINE_BYTES:
            raise too_long(path)
        yield chunk + rest


def too_long(path: str) -> Refused:
    return Refused(f"{path} has a row of more than {MOST_LINE_BYTES >> 20} MiB, which is the limit for text files.")


def fold(name: str) -> str:
    """Headers that are the same in this form name one column."""
    return name.strip().casefold()


def parsed(files: Files, parse: Parse, settings: Any, wanted: Sequence[str] | None, fill: Mapping[str, Any]) -> Source:
    """`settings` holds all that `parse` depends on besides the files."""

    def produce(facts: dict[str, Any]) -> Iterator[Block]:
        faults: Faults = facts.setdefault("faults", {})
        for path, table in parse(faults):
            names = {find_name(name, table.column_names, path): name for name in wanted or table.column_names}
            fills = {find_name(name, table.column_names, path): value for name, value in fill.items()}
            for batch in filter(len, table.combine_chunks().to_batches()):
                block = {}
                for name, given in names.items():
                    if name not in faults:
                        try:
                            field, what = batch.field(name), f"Column {name!r} of {path}"
                            block[given] = arrow.convert(batch[name], field, what, fills.get(name))
                        except Refused as fault:
                            faults[name] = str(fault)
                    if name in faults:
                        faults[given] = faults[name]
                    if name in faults and (wanted or faults.keys() >= names.keys()):
                        raise Refused(faults[name])
                yield block
        for name in [name for name in faults if wanted and name not in wanted]:
            del faults[name]

    sizes = [(file.path, file.size) for file in files.found]
    return spooled(ascii((files.checksum(), sizes, settings, wanted, fill)), produce)
