"""`ls.export`: a checkpoint's model as a file that runs without Lockstep."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.datasets.batches import own_padding
from lockstep.datasets.data import Data, Sampling
from lockstep.datasets.errors import Refused
from lockstep.datasets.feed import Here, MicroBatch, Seat, open_feeds
from lockstep.datasets.generators import CPU
from lockstep.datasets.splits import as_split
from lockstep.trainers import calls, checkpoints, exporters, misfits
from lockstep.trainers.display import format_path
from lockstep.trainers.group import Group
from lockstep.trainers.network import Network, at_work
from lockstep.trainers.storage import Folder
from lockstep.trainers.trained import Trained
from lockstep.trainers.trainer import Trainer, overrides
from lockstep.trainers.weights import NOTES

_GRAPHS = {".onnx": exporters.as_onnx, ".pt2": exporters.as_program} | dict.fromkeys(
    (".pt", ".ts", ".torchscript"), exporters.as_traced
)
# The first is exported. None is 1, or equal to a common width, since exporters take such sizes for constants.
_BATCH_SIZES = (5, 7, 1)


def export(
    trainer: Trainer | type[Trainer],
    checkpoint: Any,
    path: str | os.PathLike[str],
    *,
    data: Any = None,
    example: Tensor | tuple[Tensor, ...] | None = None,
    script: bool = False,
    **fields: Any,
) -> str:
    """Write the model in the format of the suffix, once the file's outputs are found to match the model's.

    The inputs are those that the Trainer gives the model for some rows of `data`, unless `example` has them.
    """
    return export_with(trainer, checkpoint, path, data, example, script, fields)


def export_with(
    trainer: Trainer | type[Trainer],
    checkpoint: Any,
    path: str | os.PathLike[str],
    data: Any,
    example: Tensor | tuple[Tensor, ...] | None,
    script: bool,
    fields: dict[str, Any],
) -> str:
    """`export`, for fields that may be named like its parameters."""
    file, suffix = Folder.at(path), Path(Folder.at(path).name).suffix.lower()
    suffix = suffix if suffix[1:2].isalpha() else ""  # As in bert-v1.5.
    exporter = _GRAPHS.get(suffix)
    if not exporter and suffix not in (".safetensors", ""):
        raise Refused(f"{file.name} names no format. End it in .safetensors or {', '.join(_GRAPHS)}.")
    if script and exporter is not exporters.as_traced:
        raise Refused(f"script=True is for TorchScript, and {file.name} does not end in .pt.")
    if not file.is_file and (entries := file.entries()) and (suffix or NOTES not in entries):
        raise Refused(f"{file} is a folder that holds something else. Choose another path.")
    trained = Trained(trainer, checkpoint, fields, needs=())
    source = trained.source.path
    if source == str(file) or source.startswith(f"{file}/") or checkpoints.MANIFEST in file.parent.entries():
        raise Refused(f"{file} is what is being exported, or lies in a checkpoint. Choose another path.")
    rows = trained.build_sample(data, wanted=bool(exporter) and example is None)
    with at_work(trained.trainer, trained.progress, CPU), tempfile.TemporaryDirectory() as scratch:
        network = Network.trained(trained.trainer, Group(CPU), trained.state)
        made, remark = Path(scratch, file.name), ""
        with network.evaluating():
            if exporter:
                graph = _graph(trained, network, rows, example)
                difference = exporters.write_checked(exporters.as_scripted if script else exporter, graph, made)
                remark = f", whose outputs differ from the model's by {difference:.1g} at most"
            elif suffix:
                exporters.as_safetensors(network.model, _notes(trained), made)
            elif hasattr(network.model, "save_pretrained"):
                exporters.as_pretrained(network.model, vars(trained.trainer).values(), _notes(trained), made)
            else:
                raise Refused(f"{file.name} has no suffix, and the model has no save_pretrained. Try {file.name}.onnx.")
        for part in sorted(filter(Path.is_file, Path(scratch).rglob("*")), key=lambda part: part == made):
            place = file.parent / part.relative_to(scratch).as_posix()
            place.parent.write(place.name, part.read_bytes())
    print(f"Wrote {format_path(str(file))}{remark}.", flush=True)
    for outside in network.trained_outside:
        print(f"It lacks self.{outside}, which is trained but is no part of the model.", flush=True)
    return str(file)


def _graph(trained: Trained, network: Network, rows: Data | None, example: Any) -> exporters.Graph:
    if rows is None:
        given = tuple(example) if isinstance(example, tuple | list) else (example,)
        if not all(isinstance(tensor, Tensor) and tensor.ndim and len(tensor) for tensor in given):
            raise Refused("example= takes the model's arguments: a tensor or a tuple of them, each with a batch axis.")
        seen = [calls.Call(tuple(t.cpu()[torch.arange(size) % len(t)] for t in given), {}) for size in _BATCH_SIZES]
        padded = False
    else:
        trainer, batches = trained.trainer, list(_sample_batches(trained, rows))
        method = trainer.predict_step if overrides(trainer, "predict_step") else trainer.eval_step
        phase = (
            []
            if overrides(trainer, "predict_step") or overrides(trainer, "eval_step")
            else [u.phase for u in network.updaters[:1] if u.phase]
        )
        run: Any = trainer.step if phase else method
        seen = [_watched(network.model, run, batch.columns, phase) for batch in batches]
        padded = any(batch.padding or own_padding([batch.columns]) for batch in batches) or bool(
            rows.live.pads or rows.live.collate
        )
    signature = calls.Signature(network.model, seen)
    return exporters.Graph(signature, padded, _notes(trained, inputs=signature.names, outputs=signature.outputs))


def _watched(model: nn.Module, method: Any, batch: Any, phase: list[str]) -> calls.Call:
    try:
        return calls.watch(model, partial(method, model, batch, *phase))
    except misfits.ERRORS as error:
        misfits.note_batch(error, batch)
        raise


def _sample_batches(trained: Trained, rows: Data) -> Iterator[MicroBatch]:
    if len(rows) < 2:
        raise Refused("One row cannot show which axis is the batch's. Give data= with more, or example=.")
    splits = {"val": as_split("val", replace(rows, sampling=Sampling()).first(3 * max(_BATCH_SIZES)))}
    supply = Here(splits)
    for number, size in enumerate(_BATCH_SIZES):
        feed = open_feeds(splits, supply, Seat(size, 0, 1), trained.trainer.seed, CPU)["val"]
        with closing(feed), closing(feed.once()) as micro_batches:
            yield list(islice(micro_batches, number + 1))[-1]  # Other rows each time, and so other lengths.


def _notes(trained: Trained, **more: Any) -> str:
    """What a program needs to prepare the model's inputs and to read its outputs."""
    names = getattr(trained.trainer, "class_names", None)
    more |= {"class_names": list(map(str, names))} if isinstance(names, list) else {}
    return json.dumps({**vars(trained.fitted), "pads": trained.pads, "step": trained.progress.step, **more})
