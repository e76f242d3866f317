"""WebDataset shards: tar files in which neighbours of one name, up to its first dot, make a row."""

import io
import json
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, product
from typing import Any

import numpy as np

from lockstep.datasets import columns as cols
from lockstep.datasets.columns import Block
from lockstep.datasets.errors import Refused
from lockstep.datasets.files import Files, read_spans
from lockstep.datasets.formats.decoders import AUDIO_SUFFIXES, IMAGE_SUFFIXES, ImageDecoder
from lockstep.datasets.formats.encoded import Decoder, Encoded
from lockstep.datasets.rows import block_of
from lockstep.datasets.scanning import find_name
from lockstep.datasets.source import checksum
from lockstep.datasets.spool import spooled

_COLUMNS = {
    **{suffix[1:]: "image" for suffix in IMAGE_SUFFIXES},
    **{suffix[1:]: "audio" for suffix in AUDIO_SUFFIXES},
    "cls": "label",
    "txt": "text",
}
_ROWS_A_BLOCK = 256


class Shards(Encoded):
    """One pass notes in the cache where each member is. A compressed shard's members are copied there."""

    def __init__(
        self,
        files: Files,
        *,
        columns: Sequence[str] | None = None,
        size: int | tuple[int, int] | None = None,
        channels: int = 3,
        rate: int | None = None,
        skip_bad: bool = False,
    ) -> None:
        self._files, self._wanted = files, columns
        self._key = checksum(files.checksum(), [file.size for file in files.found], columns, skip_bad)
        self._index = spooled(f"shards {self._key}", lambda facts: self._make_index(facts, skip_bad))
        self.skipped: int = self._index.facts["skipped"]
        self.rows, self.local = self._index.rows, files.local or self._index.local
        suffixes: dict[str, str] = self._index.facts["suffixes"]
        self.names = [*suffixes, "key"]
        decoders: dict[str, Decoder] = {}
        for name, suffix in suffixes.items():
            kind = _COLUMNS.get(suffix, suffix)
            if kind == "image":
                decoders[name] = ImageDecoder(size, channels)
            else:
                decoders[name] = self._audio_decoder(name, rate) if kind == "audio" else _PLAIN.get(kind, bytes)
        self._decoders, self._settings = decoders, (size, channels, rate)
        self.names = [find_name(name, self.names, files.root) for name in columns] if columns else self.names
        self.shapes_known = "npy" not in suffixes.values()
        self._measure()

    def fingerprint(self) -> str:
        return checksum(self._key, self.names, self._settings)

    def _plain(self, rows: np.ndarray) -> Block:
        return dict(cols.join(list(self._index.select(["key"]).read(rows))))

    def _encoded(self, names: list[str], rows: np.ndarray) -> Iterator[tuple[str, str, bytes]]:
        index: Any = cols.join(list(self._index.read(rows)))

        def read(shard: int) -> list[tuple[str, str, bytes]]:
            path, own = self._files.found[shard].path, np.flatnonzero(index["shard"] == shard)
            spans = np.concatenate([index[f"{name} span"][own] for name in names])
            if spans[0, 0] < 0:
                members = [data for name in names for data in cols.take(index[f"{name} bytes"], own).tolist()]
            else:
                order = np.argsort(spans[:, 0])  # All columns at once, since a row's members lie together.
                with self._files.opened(path, "a tar file") as stream:
                    found = read_spans(stream, spans[order, 0], spans[order, 1], self._files.local)
                members = [bytes(found[place]) for place in np.argsort(order).tolist()]
            places = product(names, cols.take(index["key"], own).tolist())
            return [(n, f"The {n} of {key!r} in {path}", data) for (n, key), data in zip(places, members, strict=True)]

        return chain.from_iterable(self._files.each(read, np.unique(index["shard"]).tolist()))

    def _make_index(self, facts: dict[str, Any], skip_bad: bool) -> Iterator[Block]:
        facts.update(skipped=0, suffixes={})
        rows = []
        for shard, file in enumerate(self._files.found):
            try:
                for key, members in self._samples(file.path):
                    facts["suffixes"] = facts["suffixes"] or {name: member[0] for name, member in members.items()}
                    if members.keys() == facts["suffixes"].keys():
                        row: dict[str, Any] = {"key": key, "shard": shard}
                        for name, (_, span, data) in members.items():
                            row |= {f"{name} span": np.array(span), f"{name} bytes": data}
                        rows.append(row)
                    elif skip_bad and members.keys() < facts["suffixes"].keys():
                        facts["skipped"] += 1
                    else:
                        raise Refused(
                            f"{key!r} in {file.path} has {list(members)}, but the first row has "
                            f"{list(facts['suffixes'])}. Give each row the same members, next to each other."
                        )
                    if len(rows) == _ROWS_A_BLOCK:
                        yield block_of(rows)
                        rows = []
            except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
                if not skip_bad:
                    raise Refused(
                        f"{file.path} is cut short or damaged: {error}. "
                        "Fetch it again, or give skip_bad=True to use its rows up to there."
                    ) from None
                facts["skipped"] += 1
        if rows:
            yield block_of(rows)

    def _samples(self, path: str) -> Iterator[tuple[str, dict[str, tuple[str, tuple[int, int], bytes]]]]:
        for key, own in groupby(self._members(path), lambda member: member[0]):
            members = {}
            for _, extension, span, data in own:
                name = _COLUMNS.get(extension, extension)
                if name in members or name == "key":
                    raise Refused(f"{key!r} in {path} has two members for the column {name!r}. Rename one.")
                if not self._wanted or name in self._wanted:
                    members[name] = (extension.rpartition(".")[2], span, data)
            yield key, members

    def _members(self, path: str) -> Iterator[tuple[str, str, tuple[int, int], bytes]]:
        """The key, the extension, and either the span in the file or the bytes."""
        with self._files.filesystem.open_input_file(path) as file:
            stream = io.BufferedReader(file, 64 << 10 if self._files.local else 4 << 20)
            compressed = not path.lower().endswith(".tar")
            with tarfile.open(fileobj=stream, mode="r:*" if compressed else "r:") as tar:
                while member := tar.next():
                    tar.members.clear()  # type: ignore[attr-defined]
                    folder, slash, name = member.name.removeprefix("./").rpartition("/")
                    stem, _, extension = name.partition(".")
                    if stem and extension and not member.isdir() and stem not in ("README", "LICENSE"):
                        cols.check_row_size(member.size, f"{member.name} in {path}")
                        if not member.isfile() or member.issparse():
                            raise Refused(f"{member.name} in {path} is a link or sparse. Store plain files.")
                        if not compressed and member.offset_data + member.size > file.size():
                            raise EOFError(f"it ends within {member.name}")
                        data = tar.extractfile(member).read() if compressed else b""  # type: ignore[union-attr]
                        span = (-1 if compressed else member.offset_data, member.size)
                        yield folder + slash + stem, extension.lower(), span, data
                # tarfile stops in silence at a damaged header, and at the end of a file cut between two members.
                tar.fileobj.seek(tar.offset)
                if tar.fileobj.read(1024) != bytes(1024):
                    raise EOFError("the mark that ends a tar file is missing")
                while compressed and tar.fileobj.read(1 << 20):  # The checksum is at the very end.
                    pass


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig")


def _array(data: bytes) -> np.ndarray:
    return np.lib.format.read_array(io.BytesIO(data))


_PLAIN: dict[str, Decoder] = {"label": int, "text": _text, "json": json.loads, "npy": _array}
