"""`ls.check`: a rehearsal of a run, which says what is wrong before hours go into it."""

import copy
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lockstep.cluster.launcher import Launcher
from lockstep.datasets.errors import Refused, RunFailed
from lockstep.fitting import start
from lockstep.trainers import codec
from lockstep.trainers.checkpoints import Checkpoint
from lockstep.trainers.display import format_metrics
from lockstep.trainers.options import Options
from lockstep.trainers.run import Run
from lockstep.trainers.storage import Folder
from lockstep.trainers.trainer import Trainer
from lockstep.trainers.training import Rehearsal

_STEPS, _EVAL_MICRO_BATCHES = 4, 8


def check(trainer: Trainer, **options: Any) -> None:
    """Take a few steps, evaluate, save and resume, in a temporary folder. Raises what went wrong."""
    checked = Options(**options | {"dir": None, "keep_initial": True, "log_every": "1step", "max_failures": 0})
    if checked.fork:
        raise Refused("check rehearses the first steps of a new run. Leave fork out, or give init_from.")
    if isinstance(trainer, Trainer):
        trainer = copy.copy(trainer)
        vars(trainer).update(eval_every="1step", first_eval=None, patience=None)
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch, Launcher(checked) as launcher:

        def rehearse(name: str, steps: int) -> Run:
            return start(
                trainer, checked, launcher, None, Folder.at(scratch) / name, Rehearsal(steps, _EVAL_MICRO_BATCHES)
            )

        with _part("build the data and the model, take steps, evaluate and save"):
            whole = rehearse("whole", _STEPS)
            first, last = whole.checkpoints[0], whole.checkpoints[-1]
            if (steps := last.step - first.step) == last.standing.skipped and whole.fields["precision"] != "fp16":
                raise RunFailed(
                    f"The loss or its gradient was NaN or infinite in all {steps} steps. Look at ls.batch(trainer, 0)."
                )
        _remark(first, last)
        with _part("resume, and end as the run that was not stopped"):
            rehearse("resumed", max(1, steps // 2))
            resumed = rehearse("resumed", _STEPS).checkpoints[-1]
            if differing := _differing(_whole_state(resumed), _whole_state(last), ""):
                raise RunFailed(
                    f"A resumed run differs from one that was not stopped, in {', '.join(differing[:5])}. Look for "
                    "state that has no state_dict (a counter, a list, a generator of your own), for data that differs "
                    "from start to start, and for kernels that are not deterministic."
                )
    print("All is well.", flush=True)


@contextmanager
def _part(what: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        print(f"FAILED  {what}", flush=True)
        raise
    print(f"ok      {what}", flush=True)


def _remark(first: Checkpoint, last: Checkpoint) -> None:
    before, after = first.weights(averaged=False), last.weights(averaged=False)
    weights = [name for name, value in after.items() if isinstance(value, torch.Tensor) and value.is_floating_point()]
    still = [name for name in weights if torch.equal(before[name], after[name])]
    lines = [
        f"after {last.step} steps, on a part of the data: {format_metrics(last.metrics)}"
        if last.metrics
        else "there is no evaluation set, so no checkpoint will be best",
        *[f"{last.standing.skipped} steps were skipped, with a loss or gradient that was not finite"]
        * bool(last.standing.skipped),
        *[f"{len(still)} of {len(weights)} weights did not change: {', '.join(still[:5])}{', ...' * (len(still) > 5)}"]
        * bool(still),
    ]
    print("\n".join(f"        {line}" for line in lines), flush=True)


def _whole_state(checkpoint: Checkpoint) -> dict[str, Any]:
    state = codec.unpack_parts(checkpoint.read, "loose_parameters", "trainer")
    return {"the weights": state.pop("model"), **state, "the metrics": checkpoint.metrics}


def _differing(one: Any, other: Any, where: str) -> list[str]:
    """On a GPU, sums in another order must not count."""
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return [path for key in one for path in _differing(one[key], other[key], f"{where} {key}".strip())]
    try:
        share = 1e-2 if torch.cuda.is_available() else 0.0
        torch.testing.assert_close(one, other, rtol=share, atol=share / 10, equal_nan=True)
    except AssertionError:
        return [where]
    except TypeError, ValueError:  # Text and the like.
        return [where] * (repr(one) != repr(other))
    return []
