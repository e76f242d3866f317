"""PyTorch training on Ray, with the same result on any number of workers and after any crash."""

from typing import TYPE_CHECKING, Any

from lockstep.datasets import importing

if TYPE_CHECKING:
    from lockstep.checking import check as check
    from lockstep.command_line import main as main
    from lockstep.datasets.data import Data as Data
    from lockstep.datasets.errors import LockstepError as LockstepError
    from lockstep.datasets.errors import Refused as Refused
    from lockstep.datasets.errors import RunFailed as RunFailed
    from lockstep.datasets.mixing import mix as mix
    from lockstep.datasets.reading import data as data
    from lockstep.datasets.reading import read as read
    from lockstep.evaluating import evaluate as evaluate
    from lockstep.exporting import export as export
    from lockstep.finding_lr import find_lr as find_lr
    from lockstep.fitting import fit as fit
    from lockstep.predicting import predict as predict
    from lockstep.replaying import replay as replay
    from lockstep.reporting import report as report
    from lockstep.staging import Stages as Stages
    from lockstep.sweeping import sweep as sweep
    from lockstep.trainers import schedules as schedules
    from lockstep.trainers.checkpoints import Checkpoint as Checkpoint
    from lockstep.trainers.gathering import gather as gather
    from lockstep.trainers.hooks import Hook as Hook
    from lockstep.trainers.kinds.classification import Classification as Classification
    from lockstep.trainers.kinds.few_shot import FewShot as FewShot
    from lockstep.trainers.kinds.sequence import Sequence as Sequence
    from lockstep.trainers.kinds.supervised import Masked as Masked
    from lockstep.trainers.kinds.supervised import Supervised as Supervised
    from lockstep.trainers.kinds.targets import Target as Target
    from lockstep.trainers.layers import freeze as freeze
    from lockstep.trainers.means import Mean as Mean
    from lockstep.trainers.media import Audio as Audio
    from lockstep.trainers.media import Image as Image
    from lockstep.trainers.media import Text as Text
    from lockstep.trainers.model_files import load_model as load_model
    from lockstep.trainers.pools import Collect as Collect
    from lockstep.trainers.pools import Score as Score
    from lockstep.trainers.preparation import batch as batch
    from lockstep.trainers.preparation import batches as batches
    from lockstep.trainers.recomputing import recompute as recompute
    from lockstep.trainers.run import Run as Run
    from lockstep.trainers.sweeps.sweep import Sweep as Sweep
    from lockstep.trainers.trainer import Trainer as Trainer
    from lockstep.warming import Cluster as Cluster

# Loaded on first use, since every Ray process pays for what `import lockstep` pulls in.
_HOMES = {
    "Audio": "trainers.media",
    "Checkpoint": "trainers.checkpoints",
    "Classification": "trainers.kinds.classification",
    "Cluster": "warming",
    "Collect": "trainers.pools",
    "Data": "datasets.data",
    "FewShot": "trainers.kinds.few_shot",
    "Hook": "trainers.hooks",
    "Image": "trainers.media",
    "LockstepError": "datasets.errors",
    "Masked": "trainers.kinds.supervised",
    "Mean": "trainers.means",
    "Refused": "datasets.errors",
    "Run": "trainers.run",
    "RunFailed": "datasets.errors",
    "Score": "trainers.pools",
    "Sequence": "trainers.kinds.sequence",
    "Stages": "staging",
    "Supervised": "trainers.kinds.supervised",
    "Sweep": "trainers.sweeps.sweep",
    "Target": "trainers.kinds.targets",
    "Text": "trainers.media",
    "Trainer": "trainers.trainer",
    "batch": "trainers.preparation",
    "batches": "trainers.preparation",
    "check": "checking",
    "data": "datasets.reading",
    "evaluate": "evaluating",
    "export": "exporting",
    "find_lr": "finding_lr",
    "fit": "fitting",
    "freeze": "trainers.layers",
    "gather": "trainers.gathering",
    "load_model": "trainers.model_files",
    "main": "command_line",
    "mix": "datasets.mixing",
    "predict": "predicting",
    "read": "datasets.reading",
    "recompute": "trainers.recomputing",
    "replay": "replaying",
    "report": "reporting",
    "sweep": "sweeping",
}

__all__ = [*_HOMES, "schedules"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    module = importing.quickly(f"lockstep.{_HOMES.get(name, 'trainers.schedules')}")
    globals()[name] = value = getattr(module, name) if name in _HOMES else module
    return value


def __dir__() -> list[str]:
    return __all__
