"""Weights and states from elsewhere: finds what a `Pointer` names, and loads it into a model."""

import io
import json
import pickle
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from lockstep.datasets.errors import Refused, suggest
from lockstep.trainers import checkpoints, codec, record
from lockstep.trainers.checkpoints import Checkpoint
from lockstep.trainers.pointers import Pointer
from lockstep.trainers.run import Run
from lockstep.trainers.sweeps import ledger
from lockstep.trainers.sweeps.sweep import Sweep

NOTES = "lockstep.json"
"""Where an export has what is needed to prepare its inputs."""
_MOST_KEYS_SHOWN = 20


class WeightsFile:
    """A state dict in a safetensors file, or one from `torch.save`. Loading either runs no code."""

    def __init__(self, pointer: Pointer) -> None:
        file = pointer.folder if pointer.folder.is_file else pointer.folder / codec.MODEL
        self.path, self._data = str(file), file.parent.read(file.name)
        self.checksum = zlib.crc32(self._data)
        self.notes: dict[str, Any] = {}
        """Of a file that Lockstep exported."""
        if file.name == codec.MODEL and NOTES in file.parent.entries():
            self.notes = json.loads(file.parent.read(NOTES))
        elif file.name.lower().endswith(".safetensors"):
            with suppress(ValueError, KeyError, TypeError):
                header = json.loads(self._data[8 : 8 + int.from_bytes(self._data[:8], "little")])
                self.notes = json.loads(header["__metadata__"][NOTES])

    def weights(self) -> dict[str, Any]:
        try:
            if self.path.lower().endswith(".safetensors"):
                return safetensors.torch.load(self._data)
            stored = torch.load(io.BytesIO(self._data), "cpu", weights_only=True)
        except safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError:
            raise Refused(
                f"{self.path} is not a plain file of weights: it is damaged, or holds objects whose loading would run "
                "code. Save model.state_dict() with safetensors or torch.save. ls.load_model opens whole models."
            ) from None
        for key in ("state_dict", "model_state_dict", "model"):
            if isinstance(stored, Mapping) and isinstance(stored.get(key), Mapping):
                stored = stored[key]
        if not isinstance(stored, Mapping) or not any(isinstance(value, Tensor) for value in stored.values()):
            raise Refused(f"{self.path} holds no state dict. Save model.state_dict() in it.")
        return dict(stored)


def find(pointer: Pointer, *, latest: bool = False) -> Checkpoint | WeightsFile:
    """A sweep stands for its winner, and a run for its best checkpoint, unless it has none or `latest` is set."""
    names = {} if pointer.folder.is_file else pointer.folder.entries()
    if checkpoints.MANIFEST in names or codec.TREE in names:
        (checkpoint := Checkpoint(pointer.folder)).check_format()
        return checkpoint
    if record.NAME in names:
        run = Run(pointer.folder)
        if chosen := (not latest and run.best) or run.latest:
            return chosen
        raise Refused(f"The run {pointer} has no checkpoint.")
    if ledger.NAME in names:
        if winner := Sweep(pointer.folder).best:
            return find(Pointer.to(winner), latest=latest)
        raise Refused(f"No trial of the sweep {pointer} has a value, so there is no winner.")
    if pointer.folder.is_file or codec.MODEL in names:
        return WeightsFile(pointer)
    if runs := [
        name
        for name, size in list(names.items())[:100]
        if size is None and record.NAME in (pointer.folder / name).entries()
    ]:
        raise Refused(f"{pointer} holds the runs {', '.join(runs)}. Name one of them, like {pointer}/{runs[-1]}.")
    raise Refused(
        f"{pointer} is no checkpoint, run or file of weights" + ("." if names else ": there is nothing there.")
    )


def state_of(found: Checkpoint | WeightsFile, *more: str) -> dict[str, Any]:
    """The weights and, from a checkpoint, the state of the Trainer's other objects."""
    if isinstance(found, Checkpoint):
        return codec.unpack_parts(found.read, "loose_parameters", "trainer", *more)
    return {"model": found.weights()}


def plain_name(name: str) -> str:
    """A key without the prefix that torch.compile adds."""
    return name.replace("_orig_mod.", "")


def load_weights(
    model: nn.Module,
    weights: Mapping[str, Any],
    skip: Sequence[str] | None,
    others: Mapping[str, tuple[nn.Module, Mapping[str, Any]]] = {},
) -> None:
    """All keys must fit, but for those under a name or a pattern in `skip`. `others` has more, by the keys' prefix."""
    if all(name.startswith("module.") for name in weights) and not hasattr(model, "module"):  # Saved from DDP.
        weights = {name.removeprefix("module."): value for name, value in weights.items()}
    parts = {"": (model, weights), **others}
    own = {
        prefix + name: v for prefix, (part, _) in parts.items() for name, v in part.state_dict(keep_vars=True).items()
    }
    names = {plain_name(name): name for name in own}
    given = {plain_name(prefix + name): v for prefix, (_, state) in parts.items() for name, v in state.items()}
    every = names.keys() | given.keys()
    left_out: set[str] = set()
    for pattern in skip or ():
        if not (found := {name for name in every if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            raise Refused(f"init_skip has {pattern!r}, which names no weights. {suggest(pattern, every)[:500]}")
        left_out |= found

    given = {name: value for name, value in given.items() if name not in left_out}
    loaded = {id(own[names[name]]) for name in given if name in names}  # A file may hold tied weights once.
    shapes = {n: [list(getattr(v, "shape", ())) for v in (given[n], own[names[n]])] for n in given if n in names}
    faults = {
        "missing": [n for n in names if n not in left_out and id(own[names[n]]) not in loaded],
        "not in the model": [name for name in given if name not in names],
        "of another shape": [
            f"{n} ({there} there, {here} here)" for n, (there, here) in shapes.items() if there != here
        ],
    }
    if lines := [f"  {fault}: {_some(keys)}" for fault, keys in faults.items() if keys]:
        way_out = (
            "Build the model as it was trained." if skip is None else "To leave parts out, name them in init_skip."
        )
        raise Refused("\n".join(["The weights do not fit the model.", *lines, way_out]))
    for prefix, (part, _) in parts.items():
        part.load_state_dict(
            {names[n].removeprefix(prefix): v for n, v in given.items() if n.startswith(prefix)}, strict=False
        )


def _some(keys: list[str]) -> str:
    more = len(keys) - _MOST_KEYS_SHOWN
    return ", ".join(keys[:_MOST_KEYS_SHOWN]) + f", and {more} more" * (more > 0)
