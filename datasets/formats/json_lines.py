"""JSON Lines files: an object on each line."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from lockstep.datasets.errors import Refused
from lockstep.datasets.files import Files
from lockstep.datasets.formats import text
from lockstep.datasets.source import Source
from lockstep.datasets.threads import cores, in_threads

_LONG = r": *-?\d{19,} *[,}]"
_MOST_THREADS = 4


def read(
    files: Files, *, columns: Sequence[str] | None = None, fill: Mapping[str, Any] = {}, encoding: str = "utf-8-sig"
) -> Source:
    """One pass over all lines decides the types, and a second converts them."""
    wanted = columns and set(map(text.fold, columns))

    def chunks(texts: text.Texts) -> Iterator[tuple[str, int, str]]:
        for path, opened in texts:
            line = 1
            with opened as stream:
                for chunk in text.chunks(stream, path):
                    if not chunk.isspace():
                        yield path, line, _without_nan(chunk)
                    line += chunk.count("\n")

    def parse(texts: Callable[[], text.Texts], faults: text.Faults) -> Iterator[tuple[str, pa.Table]]:
        types: dict[str, pa.DataType] = {}
        threads = min(cores(), _MOST_THREADS)
        for path, line, own, found in in_threads(_survey, chunks(texts()), threads):
            faults |= {name: fault for name, fault in found.items() if name not in faults}
            for name, kind in own.items():
                if not wanted or text.fold(name) in wanted:
                    try:
                        types[name] = _merge(types.get(name, kind), kind)
                    except pa.ArrowException:
                        faults.setdefault(name, _mixed(name, path, f"{types[name]} before line {line}, then {kind}"))
        schema = pa.schema({name: kind for name, kind in types.items() if name not in faults})
        if not schema and faults:
            raise Refused(next(iter(faults.values())))
        options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
        for path, table in in_threads(partial(_converted, options), chunks(texts()), threads):
            yield path, pa.table(table | {name: pa.nulls(len(next(iter(table.values()), ()))) for name in faults})

    return text.parsed(files, text.Syntax("JSON Lines", parse, lambda *_: "", encoding, None), columns, fill)


def _survey(part: tuple[str, int, str]) -> tuple[str, int, dict[str, pa.DataType], text.Faults]:
    path, line, chunk = part
    faults: text.Faults = {}
    return path, line, _types(chunk, path, line, faults), faults


def _converted(options: pyarrow.json.ParseOptions, part: tuple[str, int, str]) -> tuple[str, dict[str, Any]]:
    path, _, chunk = part
    try:
        return path, _one_spelling(_table(chunk, options))
    except pa.ArrowException as error:
        raise _unreadable(path, error) from None


def _table(chunk: str, options: pyarrow.json.ParseOptions | None = None) -> pa.Table:
    data = chunk.encode()
    return pyarrow.json.read_json(pa.py_buffer(data), pyarrow.json.ReadOptions(False, len(data) + 1), options)


def _types(chunk: str, path: str, first_line: int, faults: text.Faults) -> dict[str, pa.DataType]:
    cause = None
    try:
        types = {field.name: _plain(field.type) for field in _table(chunk).schema}
        # Arrow would round a whole number that is beyond 64 bits.
        if (
            not any("double" in str(kind) for kind in types.values())
            or not pc.match_substring_regex(chunk, _LONG).as_py()
        ):
            return types
    except pa.ArrowInvalid as error:
        cause = error
    # Arrow names neither the line nor, always, the column.
    values: dict[str, list[Any]] = {}
    for number, line in enumerate(chunk.split("\n"), first_line):
        if line.strip():
            try:
                row = json.loads(line, parse_constant=_no_constant)
                if not isinstance(row, dict):
                    raise ValueError(f"it is a {type(row).__name__}")
            except (ValueError, RecursionError) as error:
                raise Refused(
                    f"Line {number} of {path} is not one JSON object ({getattr(error, 'msg', error)}): "
                    f"{line[:60]!r}. JSON Lines has one on each line."
                ) from None
            for name, value in row.items():
                values.setdefault(name, []).append(value)
    types = {}
    for name, own in values.items():
        if any(type(value) is int and not -(2**63) <= value < 2**63 for value in own):
            faults.setdefault(name, f"Column {name!r} of {path} has a whole number beyond 64 bits. Quote it.")
        try:
            types[name] = _plain(_table("\n".join(json.dumps({name: value}) for value in own)).schema[0].type)
        except pa.ArrowInvalid as error:
            faults.setdefault(name, _mixed(name, path, str(error).partition(") ")[2].partition(" in row")[0]))
    if cause and len(types) == len(values) and not faults:
        raise _unreadable(path, cause)
    return types


def _without_nan(chunk: str) -> str:
    """Python writes a missing number as NaN, which is not JSON."""
    if "NaN" not in chunk:
        return chunk
    return re.sub(r'"(?:[^"\\\n]|\\.)*+"|NaN', lambda found: "null" if found[0] == "NaN" else found[0], chunk)


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _unreadable(path: str, cause: Exception) -> Refused:
    return Refused(f"{path} cannot be read as JSON Lines: {cause}")


def _mixed(name: str, path: str, how: str) -> str:
    return (
        f"Column {name!r} of {path} holds more than one type ({how}). "
        "Write its values alike, or leave it out with columns=[...]."
    )


def _plain(kind: pa.DataType) -> pa.DataType:
    """Arrow takes strings that look like dates for timestamps, in the chunks where all do."""
    if pa.types.is_list(kind):
        return pa.list_(_plain(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({child.name: _plain(child.type) for child in kind})
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _merge(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    schemas = [pa.schema({"": kind}) for kind in (one, other)]
    return one if one == other else pa.unify_schemas(schemas, promote_options="permissive")[0].type


def _one_spelling(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    """Keys that differ only in letter case, and are never in one object, are one column."""
    merged: dict[str, pa.ChunkedArray] = {}
    first: dict[str, str] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        twin = first.setdefault(text.fold(name), name)
        if twin != name and not pc.any(pc.and_(column.is_valid(), merged[twin].is_valid())).as_py():
            kind = _merge(merged[twin].type, column.type)
            merged[twin] = pc.coalesce(merged[twin].cast(kind), column.cast(kind))
        else:
            merged[name] = column
    return merged
