"""Which parts a page has: one for all its runs, and one for each sweep."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from typing import Any

from lockstep.reports import charts, runs, sweeps, wording
from lockstep.reports.digest import Digest, digests
from lockstep.reports.page import Block, Cell, Note, Part, Table, Tiles
from lockstep.reports.wording import number
from lockstep.trainers.display import format_path
from lockstep.trainers.run import Run
from lockstep.trainers.sweeps.sweep import Sweep


def about(found: Sequence[Run | Sweep]) -> list[Part]:
    """Each is named by its path below the folder that holds them all."""
    above = posixpath.commonprefix([one.dir for one in found]).rpartition("/")[0]
    above = above if all(one.folder.scheme == found[0].folder.scheme for one in found) else ""
    named = {one.dir.removeprefix(f"{above}/") if above.strip("/") else one.dir: one for one in found}
    alone = {name: one for name, one in named.items() if isinstance(one, Run)}
    return [
        *([_of_runs(digests(alone), [run.dir for run in alone.values()], above)] if alone else []),
        *(sweeps.about(one, name, f"{i}-") for i, (name, one) in enumerate(named.items()) if isinstance(one, Sweep)),
    ]


def _of_runs(every: list[Digest], dirs: list[str], above: str) -> Part:
    colours = dict(zip((run.name for run in _leading(every)), charts.COLOURS, strict=False))
    if len(every) == 1:
        [run], entries = every, [runs.Entry(every[0], charts.COLOURS[0], "")]
        part = Part(run.name, f"{run.record.trainer} in {format_path(dirs[0])}", _summary(run))
    else:
        entries = [runs.Entry(run, colours.get(run.name), f"run-{i}") for i, run in enumerate(every)]
        counts = ", ".join(f"{count:,} {status}" for status, count in Counter(run.status for run in every).items())
        where = f"In {format_path(above)}: " * bool(above.strip("/"))
        part = Part(f"{len(every):,} runs", where + counts, [_overview(entries)])
        part.sections["Fields that differ"] = runs.fields(entries)
    part.sections |= {
        "Curves": runs.curves(entries),
        "Best and latest": runs.checkpoints(entries),
        "Where the time went": runs.time(entries),
        "Restarts, skipped steps and rollbacks": runs.incidents(entries),
    }
    if len(every) == 1:
        part.sections["Fields"] = runs.fields(entries)
    return part


def _leading(every: list[Digest]) -> list[Digest]:
    """If there are more runs than colours, and they can be compared, the best get them."""
    monitor = runs.monitor_of(every[0])
    if not monitor or len(every) <= len(charts.COLOURS) or any(runs.monitor_of(run) != monitor for run in every):
        return every
    return sorted(every, key=lambda run: (0, monitor.score(run.best.metrics)) if run.best else (1, 0))


def _summary(run: Digest) -> list[Block]:
    figures = {"status": run.status, "step": _steps(run)}
    monitor = runs.monitor_of(run)
    for role, checkpoint in (("best", run.best), ("latest", run.latest)):
        if monitor and checkpoint and monitor.key in checkpoint.metrics:
            figures[f"{role} {monitor.key}"] = wording.metric(checkpoint.metrics[monitor.key])
    figures |= {"time": wording.duration(sum(run.seconds.values()))} if run.seconds else {}
    return [
        *(Note(text, "") for text in [run.record.fields["description"]] if text),
        Tiles(figures),
        *(Note(text, "error") for text in [_failure(run)] if text),
    ]


def _overview(entries: Sequence[runs.Entry]) -> Table:
    def cells(entry: runs.Entry) -> list[Any]:
        run, monitor = entry.run, runs.monitor_of(entry.run)
        best = run.best.metrics[monitor.key] if run.best and monitor else None
        remark = "\n".join(filter(None, [_failure(run), run.record.fields["description"]]))
        return [
            *(entry.label, Cell(run.status, run.status), number(_steps(run))),
            *(run.record.fields["monitor"] or "", number(wording.metric(best), leads=True), wording.shortened(remark)),
        ]

    header: list[str | Cell] = ["run", "status", number("step"), "monitor", number("best"), ""]
    return Table(header, list(map(cells, entries)), [entry.anchor for entry in entries])


def _steps(run: Digest) -> str:
    return f"{run.step:,}" + (f" of {run.total_steps:,}" if run.total_steps else "")


def _failure(run: Digest) -> str:
    return run.record.message if run.status == "failed" else ""
