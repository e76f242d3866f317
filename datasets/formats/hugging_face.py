"""A Hugging Face data set. Its files stay mapped, and are not copied."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.datasets import arrow, columns
from lockstep.datasets.columns import Block
from lockstep.datasets.formats.decoders import ImageDecoder
from lockstep.datasets.formats.encoded import Decoder, Encoded
from lockstep.datasets.source import checksum

_WHERE = "the Hugging Face data set"


class HuggingFace(Encoded):
    """Image and Audio features are decoded as files are."""

    def __init__(
        self,
        dataset: Any,
        *,
        fill: Mapping[str, Any] = {},
        size: int | tuple[int, int] | None = None,
        channels: int = 3,
        rate: int | None = None,
    ) -> None:
        self.names = list(dataset.column_names if dataset.format["output_all_columns"] else dataset.format["columns"])
        self._dataset, self._fill, self.rows = dataset.with_format("arrow"), fill, len(dataset)
        features = {name: dataset.features[name] for name in self.names}
        self.classes = {name: list(f.names) for name, f in features.items() if type(f).__name__ == "ClassLabel"}
        decoders: dict[str, Decoder] = {}
        for name, feature in features.items():
            if type(feature).__name__ == "Image" and feature.decode:
                decoders[name] = ImageDecoder(size, channels)
            elif type(feature).__name__ == "Audio" and feature.decode:
                decoders[name] = self._audio_decoder(name, rate or feature.sampling_rate)
        self._decoders = decoders
        self._fingerprints: dict[tuple[str, ...], str] = {}
        self._measure()

    def fingerprint(self) -> str:
        names = tuple(self.names)
        if names not in self._fingerprints:
            self._fingerprints[names] = self._checksum()
        return self._fingerprints[names]

    def _checksum(self) -> str:
        # The library's own fingerprint is random after a function that it cannot hash, and misses changed files.
        total, encoded = columns.Checksum(), [name for name in self.names if name in self._decoders]
        for piece in self.pieces(range(self.rows)):
            rows = np.arange(piece.start, piece.stop)
            total.add(self._plain(rows))
            for name, _, data in self._encoded(encoded, rows) if encoded else ():
                total.add({name: np.frombuffer(data, np.uint8)[None]})
        return checksum(str(total), self.names, self._decoders)

    def _measure(self) -> None:
        super()._measure()
        schema = self._dataset.data.schema
        self.shapes_known = not any(arrow.may_vary(schema.field(name)) for name in self.names)

    def _table(self, names: list[str], rows: np.ndarray) -> Any:
        is_run = rows[-1] - rows[0] == len(rows) - 1
        return self._dataset[slice(int(rows[0]), int(rows[-1]) + 1) if is_run else rows].select(names)

    def _plain(self, rows: np.ndarray) -> Block:
        names = [name for name in self.names if name not in self._decoders]
        batches = self._table(names, rows).combine_chunks().to_batches() if names else []
        return columns.join([arrow.from_arrow(batch, _WHERE, self._fill) for batch in batches]) if names else {}

    def _encoded(self, names: list[str], rows: np.ndarray) -> Iterator[tuple[str, str, bytes]]:
        for row, values in zip(rows.tolist(), self._table(names, rows).to_pylist(), strict=True):
            for name, value in values.items():
                data, path = (value["bytes"], value["path"]) if value else (None, None)
                if not data and os.path.isfile(path or ""):
                    data = Path(path or "").read_bytes()
                yield name, f"{path or name!r} in row {row} of {_WHERE}", data or b""
