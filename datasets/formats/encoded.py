"""What folders of images or sounds, shards and Hugging Face's media have in common: each row is decoded alone."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

import numpy as np

from lockstep.datasets import cache, columns, spreading
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import Refused
from lockstep.datasets.forks import Forks
from lockstep.datasets.formats.decoders import AudioDecoder, open_sound
from lockstep.datasets.rows import column_of
from lockstep.datasets.source import Source

Decoder = Callable[[bytes], Any]

_ROWS_TO_MEASURE = 16


class Encoded(Source):
    """A subclass gives the plain columns, and the bytes of the others."""

    _decoders: Mapping[str, Decoder]

    @abstractmethod
    def _plain(self, rows: np.ndarray) -> Block:
        """The columns that need no decoding. It may give some that are not selected."""

    @abstractmethod
    def _encoded(self, names: list[str], rows: np.ndarray) -> Iterator[tuple[str, str, bytes]]:
        """For each value, in order of row within a column: its column, what to call it in a message, and its bytes."""

    def read(self, rows: np.ndarray, epoch: int = 0) -> Iterator[Block]:
        step = max(1, min(columns.BLOCK_BYTES // self.row_bytes, 4096))
        for start in range(0, len(rows), step):
            own = rows[start : start + step]
            block = self._plain(own)
            values: dict[str, list[Any]] = {name: [] for name in self.names if name in self._decoders}
            for name, what, data in self._encoded(list(values), own) if values else ():
                values[name].append(_decode(self._decoders[name], what, data))
            block |= {name: column_of(column, f"Column {name!r}") for name, column in values.items()}
            yield {name: block[name] for name in self.names}

    def select(self, names: Sequence[str]) -> Self:
        selected = super().select(names)
        selected._measure()
        return selected

    def sound_rows(self) -> np.ndarray:
        """The rows that can be decoded, from one pass whose result is cached."""

        def find() -> list[int]:
            pieces, search = self.pieces(range(self.rows)), partial(_bad_rows, self)
            found = spreading.spread(search, pieces, Forks()) if self.local else map(search, pieces)
            return [row for rows in found for row in rows]

        return np.delete(np.arange(self.rows), cache.remember(f"bad rows {self.key()}", find))

    def _audio_decoder(self, name: str, rate: int | None) -> AudioDecoder:
        """With no rate given, that of the first sound is the one that all must have."""
        if rate is not None:
            if not isinstance(rate, int) or rate < 1:
                raise Refused(f"rate={rate!r} is not valid. Give samples a second, like 16000.")
            return AudioDecoder(rate, resample=True)
        for row in range(self.rows):
            with suppress(ValueError), open_sound(next(self._encoded([name], np.array([row])))[2]) as sound:
                return AudioDecoder(sound.samplerate, resample=False)
        return AudioDecoder(1, resample=False)

    def _measure(self) -> None:
        """The size of a row, from a few spread evenly."""
        self.decodes = bool(self._decoders.keys() & self.names)
        self.sequences |= {name for name in self.names if isinstance(self._decoders.get(name), AudioDecoder)}
        self.row_bytes, sizes = 1, []
        for row in np.unique(np.linspace(0, self.rows - 1, min(self.rows, _ROWS_TO_MEASURE)).astype(np.int64)):
            with suppress(Refused):
                sizes.append(columns.count_bytes(next(self.read(np.array([row])))))
        self.row_bytes = max(1, sum(sizes) // max(1, len(sizes)))


class Undecodable(Refused):
    """A row that `skip_bad` would leave out."""


def _decode(decoder: Decoder, what: str, data: bytes) -> Any:
    try:
        return decoder(data)
    except Refused as error:
        raise Refused(f"{what} cannot be used: {error}.") from None
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise all sorts on damaged bytes.
        raise Undecodable(
            f"{what} cannot be decoded: {error}. Repair or remove it, or give skip_bad=True to leave such rows out."
        ) from None


def _bad_rows(source: Encoded, rows: range) -> list[int]:
    bad = []
    for row in rows:
        try:
            next(source.read(np.array([row])))
        except Undecodable:
            bad.append(row)
    return bad
