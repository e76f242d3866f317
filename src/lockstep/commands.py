"""The commands of a command line, each with its own arguments. They import torch only when they run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from lockstep.datasets import importing
from lockstep.datasets.errors import Refused
from lockstep.trainers.fields import REQUIRED, recorded
from lockstep.trainers.options import OPTIONS, Options
from lockstep.trainers.pointers import Pointer
from lockstep.trainers.sweeps.settings import Settings
from lockstep.trainers.trainer import Trainer, trainer_fields


@dataclass(frozen=True)
class Job:
    """What a command works on."""

    trainer_class: type[Trainer]
    defaults: Mapping[str, Any]
    """From the script and from job files."""
    typed: Mapping[str, Any]
    stages: Callable[..., Any] | None
    how_to_resume: Callable[[str], str]
    space: Mapping[str, Any]
    """For a sweep."""
    words: dict[str, Any]
    """The "program", and the "arguments" that give fields and options one value."""

    @property
    def options(self) -> dict[str, Any]:
        return {name: value for name, value in {**self.defaults, **self.typed}.items() if name in OPTIONS}

    @property
    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in {**self.defaults, **self.typed}.items() if name not in OPTIONS}

    def trainer(self) -> Trainer:
        return self.trainer_class(**self.fields)


@dataclass
class Train:
    """train, or continue the run in dir; the default"""

    def run(self, job: Job) -> None:
        options, trainer = Options(**job.options), None if job.stages else job.trainer()
        from lockstep.cluster.launcher import Launcher
        from lockstep.fitting import start
        from lockstep.staging import Stages

        if trainer:
            with Launcher(options) as launcher:
                start(trainer, options, launcher, job.how_to_resume)
        elif job.stages:
            with Stages(**job.options) as stages:
                stages.how_to_resume = job.how_to_resume
                job.stages(stages, **job.fields)


@dataclass
class Check:
    """take a few steps, evaluate, save and resume, and say what is wrong"""

    def run(self, job: Job) -> None:
        from lockstep.checking import check

        check(job.trainer(), **job.options)


@dataclass
class FindLr:
    """try learning rates from low to high, and suggest one"""

    low: Annotated[float, "the first rate"] = 1e-6
    high: Annotated[float, "the last rate"] = 10.0
    steps: Annotated[int, "how many to try"] = 100

    def run(self, job: Job) -> None:
        from lockstep.finding_lr import find_lr

        print(find_lr(job.trainer(), **vars(self), **job.options))


class Sweep(Settings):
    """search ranges and lists of fields, like lr=1e-4..1e-1 width=128,256"""

    def run(self, job: Job) -> None:
        if job.stages:
            raise Refused("A sweep varies one run, and this script trains in stages. Call ls.sweep for one of them.")
        importing.quickly("lockstep.sweeping")
        from lockstep.cluster.sweeps.space import stand_ins
        from lockstep.sweeping import run_sweep

        trainer = job.trainer_class(**stand_ins(job.trainer_class, job.space) | job.fields)
        least, most = Options(**job.options).worker_range
        words = job.words | {"arguments": job.words["arguments"] + [f"workers={least}"] * (least < most)}
        run_sweep(trainer, job.space, self, job.options, words, job.how_to_resume)


@dataclass
class Replay:
    """train a sweep's winner again, through each change that pbt made"""

    sweep: Annotated[str, "the sweep's directory"]

    def run(self, job: Job) -> None:
        from lockstep.replaying import replay_winner
        from lockstep.trainers.sweeps.ledger import SweepRecord
        from lockstep.trainers.sweeps.sweep import Sweep

        sweep = Sweep(self.sweep)
        stored = SweepRecord.read(sweep.folder).fields | {
            n: v for t in sweep.lineage()[:1] for n, v in t.values.items()
        }
        for name, value in job.typed.items():
            if name in stored and recorded(name, value) != stored[name]:
                raise Refused(f"A replay has the sweep's fields, with {name}={stored[name]!r}. Leave {name} out.")
        required = {
            n: stored[n] for n, f in trainer_fields(job.trainer_class).items() if f.default is REQUIRED and n in stored
        }
        options = job.options | {"dir": job.typed.get("dir")}  # The usual one is the sweep's.
        replay_winner(job.trainer_class(**required | job.fields), sweep, options, job.how_to_resume)


_Checkpoint = Annotated[str, "best or latest of the run in dir, or the path of a run, a checkpoint or weights"]
_Data = Annotated[str | None, "a path, or the name of a set in build_data"]


@dataclass
class Evaluate:
    """write a checkpoint's metrics to result.json"""

    checkpoint: _Checkpoint = "best"
    data: _Data = None

    def run(self, job: Job) -> None:
        from lockstep.evaluating import evaluate

        evaluate(*_trained(job, self.checkpoint), self.data, **_changes(job, self.checkpoint))


@dataclass
class Predict:
    """write a checkpoint's predictions as Parquet"""

    data: _Data
    out: Annotated[str, "a new folder"]
    checkpoint: _Checkpoint = "best"
    columns: Annotated[Sequence[str], "the input columns to write too"] = ()

    def run(self, job: Job) -> None:
        from lockstep.predicting import predict

        predict(
            *_trained(job, self.checkpoint), self.data, self.out, columns=self.columns, **_changes(job, self.checkpoint)
        )


@dataclass
class Export:
    """write a checkpoint's model as safetensors, torch.export, TorchScript or ONNX"""

    out: Annotated[str, "a .safetensors, .pt2, .pt or .onnx file, or a folder for from_pretrained"]
    checkpoint: _Checkpoint = "best"
    data: _Data = None
    script: Annotated[bool, "script the model for TorchScript, in place of tracing it"] = False

    def run(self, job: Job) -> None:
        from lockstep.exporting import export_with

        export_with(
            *_trained(job, self.checkpoint), self.out, self.data, None, self.script, _changes(job, self.checkpoint)
        )


COMMANDS: dict[str, Any] = {
    "train": Train,
    "check": Check,
    "find-lr": FindLr,
    "sweep": Sweep,
    "replay": Replay,
    "evaluate": Evaluate,
    "predict": Predict,
    "export": Export,
}


def _trained(job: Job, checkpoint: str) -> tuple[Trainer | type[Trainer], Any]:
    """The Trainer, or its class if only the checkpoint has the value of a required field, and the checkpoint."""
    from lockstep.trainers import weights

    try:
        trainer: Trainer | type[Trainer] = job.trainer()
    except Refused:
        trainer = job.trainer_class
    if checkpoint not in ("best", "latest"):
        return trainer, checkpoint
    if not job.options.get("dir"):
        raise Refused("Say which run, with dir=runs/NAME, or which checkpoint, with checkpoint=PATH.")
    run = Pointer.to(job.options["dir"])
    return trainer, run if checkpoint == "best" else weights.find(run, latest=True)


def _changes(job: Job, checkpoint: str) -> dict[str, Any]:
    """The stored fields win over the script's and the file's, but not over those that were typed."""
    own_run = {} if checkpoint in ("best", "latest") else {"dir": None}  # The usual dir is then another run's.
    return job.options | own_run | dict(job.typed)
