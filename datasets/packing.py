"""Lays sequences end to end, and cuts them into rows of one length."""

from collections.abc import Iterator, Sequence

import numpy as np

from lockstep.datasets import columns, ragged, scanning
from lockstep.datasets.batches import Pads, pad_value
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import Refused
from lockstep.datasets.source import Source
from lockstep.datasets.spool import spooled


def packed(
    source: Source, names: Sequence[str], length: int, separator: int | None, drop_last: bool, pads: Pads
) -> Source:
    """Unless the rest is dropped, the last row is padded, and each column has its lengths."""

    def produce(_: object) -> Iterator[Block]:
        rest: dict[str, np.ndarray] = {}
        for block in scanning.scan(source):
            parts = {name: _tokens(name, block) for name in names}
            if any((lengths != parts[names[0]][1]).any() for _, lengths in parts.values()):
                raise Refused(f"The columns {list(names)} differ in length within a row, so they cannot be packed.")
            for name, (values, lengths) in parts.items():
                if separator is not None:
                    if np.array(separator).astype(values.dtype) != separator:
                        raise Refused(f"Column {name!r} holds {values.dtype}, which has no separator={separator}.")
                    values = np.insert(values, np.cumsum(lengths), separator)
                rest[name] = np.concatenate([rest.get(name, values[:0]), values])
            if count := len(rest[names[0]]) // length:
                yield rows({name: values[: count * length] for name, values in rest.items()}, length)
                rest = {name: values[count * length :] for name, values in rest.items()}
        if not drop_last and rest and (left := len(rest[names[0]])):
            fills = {name: pad_value(name, values.dtype, pads.get(name)) for name, values in rest.items()}
            yield rows({n: np.pad(v, (0, length - left), constant_values=fills[n]) for n, v in rest.items()}, left)

    def rows(tokens: dict[str, np.ndarray], used: int) -> Block:
        block = {name: values.reshape(-1, length) for name, values in tokens.items()}
        lengths = {f"{name}_lengths": np.full(len(values), used, np.int64) for name, values in block.items()}
        return block if drop_last else block | lengths

    source = source.select(names)
    result = spooled(f"pack {source.key()} {length} {separator} {drop_last} {pads}", produce)
    result.repeatable = source.repeatable
    return result


def _tokens(name: str, block: Block) -> tuple[np.ndarray, np.ndarray]:
    kind = columns.kinds_of({name: block[name]})[name]
    if kind.shape is None or len(kind.shape) != 1:
        raise Refused(f"Column {name!r} holds {kind}. Only lists of numbers can be packed: tokenize it with .map.")
    values, shapes = ragged.parts(block[name])
    return values, shapes[:, 0]
