"""What CSV and JSON Lines have in common: they are parsed once, and read from the cache."""

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TextIO

import pyarrow as pa

from lockstep.datasets import arrow
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import Refused
from lockstep.datasets.files import File, Files
from lockstep.datasets.scanning import find_name
from lockstep.datasets.source import Source
from lockstep.datasets.spool import spooled

MOST_LINE_BYTES = 16 << 20

_SMALL_FILE_BYTES = 256 << 10
_MANY_FILES = 100
_CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}

Faults = dict[str, str]
Texts = Iterator[tuple[str, AbstractContextManager[TextIO]]]
Parse = Callable[[Callable[[], Texts], Faults], Iterable[tuple[str, pa.Table]]]
"""Makes passes over the texts, gives tables of the same columns, each with its file, and notes unusable columns."""


@contextmanager
def _opened(files: Files, path: str, encoding: str, what: str) -> Iterator[TextIO]:
    """The text, uncompressed as its suffix says, with every line ended by a line feed."""
    try:
        with files.filesystem.open_input_stream(path, _CODECS.get(path.lower().rpartition(".")[2])) as stream:
            yield io.TextIOWrapper(stream, encoding)
    except UnicodeError as error:
        raise not_in(encoding, path, error) from None
    except Refused:
        raise
    except (pa.ArrowException, OSError, LookupError) as error:
        raise Refused(f"{path} cannot be read as {what}: {error}") from None


def _apart(files: Files, encoding: str, what: str) -> Texts:
    return ((file.path, _opened(files, file.path, encoding, what)) for file in files.found)


def _together(files: Files, encoding: str, what: str, head: Callable[[str, str], str | None]) -> Texts:
    """Small files that begin alike, as one. Parsing has a fixed cost that is many times theirs."""

    def read(file: File) -> str | None:
        if file.size > _SMALL_FILE_BYTES:
            return None
        with _opened(files, file.path, encoding, what) as stream:
            whole = stream.read(MOST_LINE_BYTES // 4)
            return None if stream.read(1) else whole + "\n"

    first, start, held = "", None, io.StringIO()
    for file, whole in zip(files.found, files.each(read, files.found), strict=True):
        if whole is not None and start is not None and whole.startswith(start) and held.tell() < MOST_LINE_BYTES // 4:
            held.write(whole[len(start) :])
            continue
        yield first, nullcontext(io.StringIO(held.getvalue()))
        first, start, held = file.path, whole and head(whole, file.path), io.StringIO()
        held.write(whole or "")
        if whole is None:
            yield file.path, _opened(files, file.path, encoding, what)
    yield first, nullcontext(io.StringIO(held.getvalue()))


def not_in(encoding: str, path: str, cause: object) -> Refused:
    return Refused(
        f"{path} is not {encoding.removesuffix('-sig')} text ({cause}). "
        "Save it as UTF-8, or give its encoding, like encoding='cp1252' or encoding='utf-16'."
    )


def chunks(text: TextIO, path: str) -> Iterator[str]:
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


class Syntax(NamedTuple):
    """A format, with the user's settings."""

    name: str
    parse: Parse
    head: Callable[[str, str], str | None]
    """Of a text and its path: all that comes before the first row."""
    encoding: str
    settings: Any
    """All else that the result depends on, besides the files."""


def parsed(files: Files, syntax: Syntax, wanted: Sequence[str] | None, fill: Mapping[str, Any]) -> Source:
    """The rows, from the cache if they are there."""

    def produce(texts: Callable[[], Texts], facts: dict[str, Any]) -> Iterator[Block]:
        faults: Faults = facts.setdefault("faults", {})
        for path, table in syntax.parse(texts, faults):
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

    names = hashlib.blake2b(ascii([file[:2] for file in files.found]).encode()).hexdigest()
    key = ascii((files.checksum(), names, syntax.name, syntax.encoding, syntax.settings, wanted, fill))
    if len(files.found) > _MANY_FILES:
        with suppress(Refused):  # What is wrong is then found again, with the file that it is in.
            texts = partial(_together, files, syntax.encoding, syntax.name, syntax.head)
            if not (source := spooled(f"together {key}", partial(produce, texts))).faults:
                return source
    return spooled(key, partial(produce, partial(_apart, files, syntax.encoding, syntax.name)))
