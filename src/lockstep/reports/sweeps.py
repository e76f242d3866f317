"""The part of a page about a sweep."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from lockstep.controlling import trials_of
from lockstep.reports import charts, runs, wording
from lockstep.reports.digest import digests
from lockstep.reports.page import Block, Cell, Chart, Charts, Label, Note, Part, Table, Tiles
from lockstep.reports.wording import number
from lockstep.trainers import record as run_json
from lockstep.trainers.display import format_path
from lockstep.trainers.run import Run
from lockstep.trainers.sweeps.ledger import Placed, SweepRecord, Trial, ranked
from lockstep.trainers.sweeps.sweep import Sweep

_MOST_TRIALS = 1000


def about(sweep: Sweep, name: str, prefix: str) -> Part:
    """`prefix` keeps its anchors apart from those of other sweeps."""
    record, status, trials = SweepRecord.read(sweep.folder), sweep.status, trials_of(sweep)
    ranks = dict(runs.spread(list(enumerate(ranked(trials, record.monitor), 1)), _MOST_TRIALS))
    shown = [trial for trial, _ in ranks.values()]
    winner = shown[0] if shown and ranks[1].mean is not None else None

    def opened(trial: Trial) -> Run | None:
        return Run(sweep.folder / trial.name) if (sweep.folder / trial.name / run_json.NAME).is_file else None

    begun = {trial.name: run for trial in shown if (run := opened(trial))}
    colours = dict(zip(begun, charts.COLOURS[:5], strict=False))
    entries = [runs.Entry(run, colours.get(run.name), prefix + run.name) for run in digests(begun)]

    counts, method = Counter(trial.status for trial in trials), record.method
    figures = {"status": status, "trials": f"{len(trials):,}"}
    figures |= {
        one: f"{counts[one]:,}" for one in ("finished", "stopped", "failed", "running", "waiting") if counts[one]
    }
    if winner:
        figures[f"best {'mean ' * bool(method['repeat'])}{record.monitor.key}"] = wording.metric(ranks[1].mean)
    lead: list[Block] = [Note(text, "") for text in [record.fields["description"]] if text]
    lead.append(Tiles(figures | {"wall time": wording.duration(record.seconds)}))
    if len(shown) < len(trials):
        lead.append(
            Note(f"All below is of {len(shown):,} trials: the best, and the others evenly through the ranking.")
        )
    part = Part(
        name,
        f"{record.trainer} in {format_path(sweep.dir)}: a sweep for the best {record.fields['monitor']}, "
        f"with search={method['search']} and stopping={method['stopping']}",
        lead,
    )
    names = list(dict.fromkeys([*record.space, *(name for trial in shown for name in trial.values)]))
    part.sections["Leaderboard"] = _leaderboard(record, ranks, names, colours, prefix)
    if placed := [trial for trial in shown if trial.status == "failed" or record.monitor.key in trial.metrics]:
        legend = [Label("best", charts.GOLD), Label("finished", charts.COLOURS[0])]
        legend += [Label("stopped early, or not ended", charts.GREY)]
        drawn = [_against(name, record, placed, winner, prefix) for name in names]
        part.sections[f"{record.monitor.key} against each field"] = [Charts(drawn, legend)]
    part.sections["Curves"] = runs.curves(entries)
    if winner and winner.name in begun:
        retrain = [Note("To train it again:"), Note(sweep.command or "", "code")]
        part.sections["Best and latest of the winner"] = [*runs.checkpoints(entries[:1]), *retrain]
    space = record.space | {name: f"the mean over {values}" for name, values in method["repeat"].items()}
    part.sections["Fields"] = [
        Table(["swept field", "values"], [[name, wording.field(text)] for name, text in space.items()]),
        runs.folded_fields("Fields that are the same", wording.flat(record.fields)),
    ]
    if entries:
        part.sections["Where the time went"] = runs.time(entries, "all trials")
        pauses = [Note("A trial that paused for an earlier one to catch up counts as restarted.")]
        is_pausing = method["stopping"] != "none" and any(entry.run.restarts for entry in entries)
        part.sections["Restarts, skipped steps and rollbacks"] = runs.incidents(entries) + [*pauses] * is_pausing
    return part


def _leaderboard(
    record: SweepRecord, ranks: dict[int, Placed], names: list[str], colours: dict[str, str], prefix: str
) -> list[Block]:
    if not ranks:
        return [Note("No trial has begun.")]
    key, trials = record.monitor.key, [trial for trial, _ in ranks.values()]
    others = [*dict.fromkeys(name for trial in trials for name in trial.metrics if name != key)][: runs.MOST_METRICS]

    def cells(rank: int, trial: Trial, mean: float | None) -> list[tuple[str, Any]]:
        row: list[tuple[str, Any]] = [
            ("rank", number(rank)),
            ("trial", Label(trial.name, colours.get(trial.name, charts.GREY))),
            ("status", Cell(trial.status, trial.status)),
            *[(f"mean {key}", number(wording.metric(mean), leads=True))] * bool(record.method["repeat"]),
            (f"best {key}", number(wording.metric(trial.metrics.get(key)), leads=True)),
            (f"latest {key}", number("".join(wording.metric(v) or "not finite" for v in trial.curve[-1:]))),
            *((name, wording.field(trial.values[name], 4) if name in trial.values else "") for name in names),
            *((name, number(wording.metric(trial.metrics.get(name)))) for name in others),
            ("step", number(trial.step or 0)),
        ]
        if has_forks:
            row += [("fork of", "trial-{trial:04d} at step {step:,}".format(**trial.parent) if trial.parent else "")]
        return row + [("cause", wording.shortened(trial.cause, trial.traceback))] * has_causes

    has_forks, has_causes = any(trial.parent for trial in trials), any(trial.cause for trial in trials)
    rows = [cells(rank, *placed) for rank, placed in ranks.items()]
    header = [number(n) if isinstance(c, Cell) and c.style in ("number", "lead") else n for n, c in rows[0]]
    return [Table(header, [[cell for _, cell in row] for row in rows], [prefix + trial.name for trial in trials])]


def _against(name: str, record: SweepRecord, trials: Sequence[Trial], winner: Trial | None, prefix: str) -> Chart:
    key, values = record.monitor.key, [trial.values.get(name) for trial in trials]
    places, scale = place(values, record.space.get(name, ""))
    points = []
    for trial, value, x in zip(trials, values, places, strict=True):
        y = None if trial.status == "failed" else trial.metrics[key]
        kind = "best" if trial is winner else "finished" if trial.status == "finished" else "partial"
        text = f"{trial.name}: {name}={wording.text_of(value):.80}, {key} {wording.metric(y) or 'failed'}"
        points.append(charts.Point(x, math.nan if y is None else y, kind, text, prefix + trial.name))
    return charts.scatter(name, points, scale, record.monitor.sign < 0)


def place(values: Sequence[Any], described: str) -> tuple[list[float], charts.Scale]:
    """Where a field's values lie on its axis. A range keeps its scale, and other numbers are judged by their span."""
    if all(_is_number(value) for value in values):
        is_wide = ", log scale" in described or (", linear scale" not in described and max(values) > 10 * min(values))
        return list(values), charts.Scale(is_log=is_wide and min(values) > 1e-100)
    distinct = {repr(value): value for value in values}
    order = sorted(distinct, key=lambda key: (0, distinct[key], "") if _is_number(distinct[key]) else (1, 0, key))
    index = {key: float(i) for i, key in enumerate(order)}
    return [index[repr(v)] for v in values], charts.Scale(labels=[wording.text_of(distinct[key]) for key in order])


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e100
