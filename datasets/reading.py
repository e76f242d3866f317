"""`ls.read` and `ls.data`: a data set from files, or from an object."""

import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from lockstep.datasets import files as finding
from lockstep.datasets.arrays import Arrays
from lockstep.datasets.data import Data, check_count
from lockstep.datasets.errors import Refused, suggest
from lockstep.datasets.files import Files
from lockstep.datasets.formats.decoders import AUDIO_SUFFIXES, IMAGE_SUFFIXES
from lockstep.datasets.formats.encoded import Encoded
from lockstep.datasets.generators import borrowed_seed
from lockstep.datasets.live import INDEX, Item, Live
from lockstep.datasets.pipeline import Pipeline
from lockstep.datasets.scanning import find_name
from lockstep.datasets.source import Source
from lockstep.datasets.views import Subset


class _Format(NamedTuple):
    reader: str
    """In `formats`. It is imported only if it is used."""
    suffixes: tuple[str, ...]
    rank: int
    """In a folder of several formats the lowest wins, since text files beside others are usually notes on them."""


def _compressed(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + codec for suffix in suffixes for codec in ("", ".gz", ".bz2", ".zst", ".lz4"))


_FORMATS = {
    "parquet": _Format("parquet.Parquet", (".parquet", ".parq", ".pq"), 0),
    "arrow": _Format("ipc.Ipc", (".arrow", ".arrows", ".feather", ".ipc"), 1),
    "numpy": _Format("npy.Npy", (".npy", ".npz"), 1),
    "webdataset": _Format("shards.Shards", (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"), 1),
    "images": _Format("folders.images", IMAGE_SUFFIXES, 1),
    "audio": _Format("folders.Sounds", AUDIO_SUFFIXES, 1),
    "csv": _Format("delimited.read", _compressed(".csv", ".tsv", ".tab"), 2),
    "jsonl": _Format("json_lines.read", _compressed(".jsonl", ".ndjson"), 2),
}

_ARCHIVES = ("7z", "br", "bz2", "gz", "rar", "xz", "zip", "zst")


def read(path: str | os.PathLike[str], *, window: int | None = None, format: str | None = None, **options: Any) -> Data:
    """A data set from a file, a folder or a glob, by path or URI. docs/data.md lists each format's options.

    `window` is how many rows are held and shuffled at a time. By default that is 2 GiB of them.
    """
    format, files = _choose(finding.find(path), format)
    module, _, name = _FORMATS[format].reader.partition(".")
    reader = getattr(import_module(f"lockstep.datasets.formats.{module}"), name)
    made = _build(reader, files, format, window, options, files.root)
    return replace(made, live=Live(any_case=format in ("csv", "jsonl")))


def data(given: Any, *, window: int | None = None, **options: Any) -> Data:
    """A data set from a dict of arrays, a pyarrow Table, a pandas frame, a Hugging Face data set, a torch
    Dataset or a Ray pipeline."""
    return adopt(given, "the data", window, options)


def adopt(given: Any, where: str, window: int | None = None, options: Mapping[str, Any] = {}) -> Data:
    """`data`, with what to call it in a message."""
    if isinstance(given, Data) and not options:
        return replace(given, window=_checked(window)) if window is not None else given
    hugging_face = _is(given, "datasets", "Dataset") and given.format["type"] != "custom"
    if hugging_face:
        from lockstep.datasets.formats.hugging_face import HuggingFace

        return _build(HuggingFace, given, "a Hugging Face data set", window, options, where)
    if isinstance(given, Mapping | pa.Table | pa.RecordBatch) or _is(given, "pandas", "DataFrame"):
        if isinstance(given, Mapping) and any(
            isinstance(v, Data) or _is(v, "datasets", "Dataset") for v in given.values()
        ):
            raise Refused(f"{where[0].upper()}{where[1:]} is a dict of data sets, {list(given)}. Give one of them.")

        def table(given: Any, *, columns: Sequence[str] | None = None, fill: Mapping[str, Any] = {}) -> Source:
            arrays = _columns_of(given, columns, where)
            return Arrays.of(arrays, where, {find_name(name, list(arrays)): value for name, value in fill.items()})

        return _build(table, given, f"a {type(given).__name__}", window, options, where)

    if is_ray := _is(given, "ray.data", "Dataset"):
        return _build(lambda given: Pipeline(given, is_ray, 0), given, "a Ray pipeline", window, options, where)
    if isinstance(given, IterableDataset) or _is(given, "datasets", "IterableDataset"):
        seed = borrowed_seed()
        return _build(lambda given: Pipeline(given, False, seed), given, "an iterable", window, options, where)
    if isinstance(given, torch.utils.data.Dataset) or _is(given, "datasets", "Dataset") or _is_like_dataset(given):
        if not hasattr(given, "__len__"):
            raise Refused(f"{type(given).__name__} has no __len__. Add one, or make it an IterableDataset.")
        if options:
            raise Refused(f"{next(iter(options))}= is not an option for a torch Dataset. Use .map.")
        made = _build(lambda given: Arrays({INDEX: np.arange(len(given))}), given, "a Dataset", window, options, where)
        load = (Item(given),)
        return replace(made, live=Live(load, load, default_collate))
    instead = "ls.read(path)" if isinstance(given, str | os.PathLike) else "its .dataset"
    if not isinstance(given, str | os.PathLike | DataLoader):
        instead = "ls.read(path), a dict of arrays, a table, or a torch, Hugging Face or Ray data set"
    raise Refused(f"{where[0].upper()}{where[1:]} is a {type(given).__name__}. Give {instead}.")


def _build(
    reader: Callable[..., Source], given: Any, what: str, window: int | None, options: Mapping[str, Any], where: str
) -> Data:
    known = list(inspect.signature(reader).parameters)[1:]
    made = reader if isinstance(reader, type) else inspect.signature(reader).return_annotation
    decodes = isinstance(made, type) and issubclass(made, Encoded)
    allowed = {*known, "columns", *["skip_bad"] * decodes}
    for name in options.keys() - allowed:
        raise Refused(f"{name}= is not an option for {what}. {suggest(name, allowed | {'window'})}")
    columns = options.get("columns")
    options = {**options, "columns": [columns] if isinstance(columns, str) else columns}
    window = _checked(window)

    source = reader(given, **{name: value for name, value in options.items() if name in known})
    classes, skipped = getattr(source, "classes", {}), getattr(source, "skipped", 0)
    if options["columns"] and "columns" not in known:
        source = source.select([find_name(name, source.names, where) for name in options["columns"]])
    if options.get("skip_bad") and isinstance(source, Encoded):
        sound = source.sound_rows()
        skipped += source.rows - len(sound)
        source = Subset(source, sound)
    return Data(source, window, classes, skipped)


def _checked(window: int | None) -> int | None:
    if window is not None:
        check_count(window, "window")
    return window and int(window)


def _choose(files: Files, format: str | None) -> tuple[str, Files]:
    """The format, and its files."""
    if format is not None and format not in _FORMATS:
        raise Refused(f"There is no format {format!r}. {suggest(str(format), _FORMATS)}")
    by_suffix = {suffix: name for name, known in _FORMATS.items() for suffix in known.suffixes}
    found: dict[str | None, list[finding.File]] = {}
    for file in files.found:
        parts = files.relative(file).split("/")
        ends = file.path.lower().rsplit(".", 2)
        name = by_suffix.get(f".{'.'.join(ends[-2:])}") or by_suffix.get(f".{ends[-1]}")
        # Spark's unfinished output and Excel's lock files carry the suffix too. Cameras begin names with "_".
        hidden = ("__MACOSX", "@eaDir") if name in ("images", "audio") else ("_", "~$")
        if not any(part.startswith(hidden) for part in parts):
            found.setdefault(name, []).append(file)

    unknown = found.pop(None, [])
    others = {files.relative(file) for file in unknown}
    if "dataset_dict.json" in others:
        raise Refused(f"{files.root} holds several splits of a Hugging Face data set. Read the folder of each.")
    if "state.json" in others:  # Hugging Face leaves the results of its own map beside the rows.
        found["arrow"] = [file for file in found.get("arrow", ()) if not files.relative(file).startswith("cache-")]
    found = {name: own for name, own in found.items() if own}
    if format:
        found = {format: found.get(format) or unknown or [file for own in found.values() for file in own]}
    elif len(unknown) == 1 and unknown[0].path == files.root:
        with files.opened(files.root, "a file") as stream:
            found = {"parquet": unknown} if stream.read(4) == b"PAR1" else {}
    best = min((_FORMATS[str(name)].rank for name in found), default=0)
    counts = Counter({str(name): len(own) for name, own in found.items() if own})
    winners = [name for name in counts if _FORMATS[name].rank == best]
    if len(winners) == 1 and (not best or counts[winners[0]] == max(counts.values())):
        for file in unknown:
            inner, _, archive = file.path.lower().rpartition(".")
            if archive in _ARCHIVES and inner.endswith(_FORMATS[winners[0]].suffixes) and not format:
                raise Refused(f"{file.path} is compressed in a way that cannot be read. Unpack it, or use a glob.")
        return winners[0], files.only(found[winners[0]])
    if winners:
        raise Refused(f"{files.root} holds files of several formats: {dict(counts)}. Give format=, or a glob.")
    raise Refused(
        f"{files.root} holds no file whose suffix names a format"
        + (f" (it has {unknown[0].path.rpartition('/')[2]})" if unknown else "")
        + f". Give format= as one of {', '.join(_FORMATS)}."
    )


def _columns_of(given: Any, wanted: Sequence[str] | None, where: str) -> dict[str, Any]:
    is_arrow = isinstance(given, pa.Table | pa.RecordBatch)
    keys = given.column_names if is_arrow else list(given)
    by_name = {str(key): key for key in keys if not str(key).startswith("__index_level_")}
    if len(set(map(str, keys))) < len(keys):
        raise Refused(f"{where} has two columns of one name: {keys}. Rename one.")
    names = [find_name(name, list(by_name), where) for name in wanted] if wanted else by_name
    arrays = {name: given[by_name[name]] for name in names}
    return arrays if is_arrow or isinstance(given, Mapping) else {name: _from_pandas(s) for name, s in arrays.items()}


def _from_pandas(series: Any) -> Any:
    """Through Arrow, for which pandas' NaN is a missing value."""
    try:
        return pa.array(series, from_pandas=True)
    except pa.ArrowException, OverflowError:  # Such as a tensor or an array of several axes in each row.
        return series.tolist()


def _is(value: Any, module: str, name: str) -> bool:
    """Without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_like_dataset(value: Any) -> bool:
    plain = isinstance(value, Sequence | np.ndarray | torch.Tensor) or _is(value, "pandas", "Series")
    return hasattr(value, "__getitem__") and hasattr(value, "__len__") and not plain
