"""The sections that runs and a sweep's trials have alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lockstep.reports import charts, wording
from lockstep.reports.curves import BINS, Curve
from lockstep.reports.digest import KINDS_OF_WORK, Digest
from lockstep.reports.page import Block, Cell, Chart, Charts, Folded, Label, Note, Shares, Table, moment
from lockstep.reports.wording import number
from lockstep.trainers.ranking import Monitor

MOST_METRICS = 30
"""Columns of a table."""
_MOST_CHARTS, _MOST_LINES, _MOST_MARKS = 48, 100, 50
_USAGE = {"samples_per_second": ("samples per second", 1.0), "memory_bytes": ("memory of the first worker, MB", 1e-6)}


class Entry(NamedTuple):
    """A run's place on the page."""

    run: Digest
    colour: str | None
    anchor: str

    @property
    def label(self) -> Label:
        """Its name, in its colour."""
        return Label(self.run.name, self.colour)


def spread[T](ranking: Sequence[T], most: int) -> list[T]:
    """At most so many: the first fifth from the top, and the others evenly from there to the end."""
    if len(ranking) <= most:
        return list(ranking)
    top = most // 5
    return [*ranking[:top], *(ranking[i] for i in np.linspace(top, len(ranking) - 1, most - top).astype(int))]


def curves(entries: Sequence[Entry]) -> list[Block]:
    """One run has a chart for each name, with a line for each split. Several have one for each split and name."""
    keys = list(dict.fromkeys(key for entry in entries for key in entry.run.curves))
    if not keys:
        return [Note("No values have been logged.")]
    watched = {(m.split, m.name) for e in entries if (m := monitor_of(e.run))}
    names = list(dict.fromkeys([*(name for _, name in sorted(watched)), "loss", *(name for _, name in keys), "lr"]))
    keys.sort(key=lambda key: (key[1] == "lr", names.index(key[1]), key not in watched))
    return _of_one(entries[0].run, keys) if len(entries) == 1 else _of_several(entries, keys)


def monitor_of(run: Digest) -> Monitor | None:
    """What decides its best checkpoint."""
    return Monitor.parse(text) if (text := run.record.fields["monitor"]) else None


def checkpoints(entries: Sequence[Entry]) -> list[Block]:
    """The best and the latest of each, with their evaluations."""
    pairs = [(e, {"best": e.run.best, "latest": e.run.latest}) for e in entries if e.run.latest]
    watched = [monitor.key for entry in entries if (monitor := monitor_of(entry.run))]
    held = dict.fromkeys(name for _, pair in pairs for one in pair.values() if one for name in one.metrics)
    names = sorted(held, key=lambda name: name not in watched)[:MOST_METRICS]
    rows: list[list[Any]] = [
        [
            entry.label,
            role,
            number(one.step),
            *(number(wording.metric(one.metrics.get(n)), n in watched) for n in names),
        ]
        for entry, pair in pairs
        for role, one in pair.items()
        if one
    ]
    blocks: list[Block] = [Table(["run", "checkpoint", *map(number, ["step", *names])], rows)] if rows else []
    if lacking := [entry.run.name for entry in entries if not entry.run.latest]:
        blocks.append(Note(f"No checkpoint: {wording.some(lacking)}."))
    if lacking := [entry.run.name for entry, _ in pairs if not entry.run.best]:
        blocks.append(Note(f"No best, since no checkpoint has a finite value of a monitor: {wording.some(lacking)}."))
    return blocks + _left_out(list(held), names, "metrics have no column")


def fields(entries: Sequence[Entry]) -> list[Block]:
    """Those that differ, with the Trainer and the data, and folded away those that do not."""
    own = [_described(entry.run) for entry in entries]
    names = list(dict.fromkeys(name for one in own for name in one))
    differing = [name for name in names if len({repr(one.get(name, ...)) for one in own}) > 1]
    shared = {name: own[0][name] for name in names if name not in differing}
    if len(entries) == 1:
        return [folded_fields("All fields", shared)]
    rows: list[list[Any]] = [
        [entry.label, *(wording.field(one[name]) if name in one else "" for name in differing)]
        for entry, one in zip(entries, own, strict=True)
    ]
    table = Table(["run", *differing], rows) if differing else Note("No field differs.")
    return [table, folded_fields("Fields that are the same", shared)]


def folded_fields(title: str, values: dict[str, Any]) -> Folded:
    """A row for each."""
    return Folded(title, Table(["field", "value"], [[name, wording.field(value)] for name, value in values.items()]))


def time(entries: Sequence[Entry], together: str = "") -> list[Block]:
    """A row for each run. With `together` there is one for their sum, by that name, and the others are folded."""
    timed = [entry for entry in entries if sum(entry.run.seconds.values())]
    blocks: list[Block] = []
    if timed:
        table = _time_table([(entry.label, entry.run.seconds) for entry in timed])
        sums = {kind: sum(entry.run.seconds.get(kind, 0) for entry in timed) for kind in KINDS_OF_WORK}
        blocks += [_time_table([(Label(together), sums)]), Folded("Each trial", table)] if together else [table]
    untimed = [entry.run for entry in entries if not entry.run.seconds]
    # The usage is written some seconds after the history, so only a run that has ended in order is sure to have it.
    older = [r.name for r in untimed if r.restarts is None and r.step and r.status not in ("running", "killed")]
    if older:
        blocks.append(Note(f"No time data, since an older Lockstep recorded none: {wording.some(older)}."))
    if others := [run.name for run in untimed if run.name not in older]:
        blocks.append(Note(f"No time data has been recorded so far: {wording.some(others)}."))
    if partly := [f"{e.run.name} before step {e.run.untimed_steps:,}" for e in entries if e.run.untimed_steps]:
        blocks.append(Note(f"No time data for {wording.some(partly)}."))
    drawn = [
        _chart(title, entries, [entry.run.usage.get(name) for entry in entries], factor)
        for name, (title, factor) in _USAGE.items()
        if any(len(entry.run.usage.get(name, ())) > 2 for entry in entries)
    ]
    return blocks + [Charts(drawn)] * bool(drawn)


def incidents(entries: Sequence[Entry]) -> list[Block]:
    """Restarts, skipped steps and rollbacks."""
    rows: list[list[Any]] = []
    for entry in entries:
        run = entry.run
        restarts = [
            f"at step {one.step:,} on {one.workers} worker{'s' * (one.workers > 1)}, {moment(one.time)}"
            for one in run.restarts or ()
        ]
        logs = zip(run.skips.step.tolist(), run.skips.value.tolist(), strict=True) if run.skips else ()
        skips = [f"{count:,.0f} by step {step:,}" for step, count in logs]
        rollbacks = [f"gave up steps {steps.start:,} to {steps.stop - 1:,}" for steps in run.rollbacks]
        if restarts or run.skipped or rollbacks:
            counts = [_count(len(restarts), restarts), _count(run.skipped, skips), _count(len(rollbacks), rollbacks)]
            rows.append([entry.label, "not recorded" if run.restarts is None else counts[0], *counts[1:]])
    unknown = [entry.run.name for entry in entries if entry.run.restarts is None and entry.run.step]
    nothing = f"No {'' if unknown else 'restarts, '}skipped steps or rollbacks."
    blocks: list[Block] = [Table(["run", "restarts", "skipped steps", "rollbacks"], rows) if rows else Note(nothing)]
    return blocks + [Note(f"Restarts were not recorded: {wording.some(unknown)}.")] * bool(unknown)


def _of_one(run: Digest, keys: list[tuple[str, str]]) -> list[Block]:
    splits = list(dict.fromkeys(split for split, _ in run.curves))
    colours = dict(zip(splits, charts.COLOURS, strict=False))
    names = list(dict.fromkeys(name for _, name in keys))
    marks = [(one.step, one.step) for one in run.restarts or ()] + [(r.start, r.stop) for r in run.rollbacks]
    drawn = [
        charts.lines(
            name,
            [
                charts.Line(curve.step, curve.value, colours.get(split), split, trend=curve.trend)
                for split in reversed(splits)
                if (curve := run.curves.get((split, name)))
            ],
            "step",
            marks[-_MOST_MARKS:],
        )
        for name in names[:_MOST_CHARTS]
    ]
    blocks: list[Block] = [Charts(drawn, [Label(split, colours.get(split, charts.GREY)) for split in splits])]
    meanings = ["A dashed line is a restart."] * bool(run.restarts)
    meanings += ["Shaded steps were given up in a rollback."] * bool(run.rollbacks)
    blocks += [Note(" ".join(meanings))] * bool(meanings)
    return blocks + _left_out(names, names[:_MOST_CHARTS], "metrics are not drawn")


def _of_several(entries: Sequence[Entry], keys: list[tuple[str, str]]) -> list[Block]:
    titles = ["/".join(key) for key in keys]
    drawn = [
        _chart(title, entries, [entry.run.curves.get(key) for entry in entries])
        for title, key in zip(titles[:_MOST_CHARTS], keys, strict=False)
    ]
    legend = [entry.label for entry in entries if entry.colour]
    if others := len(entries) - len(legend):
        shown = min(len(entries), _MOST_LINES) - len(legend)
        legend.append(
            Label(f"{f'{shown} of the ' * (shown < others)}{others:,} other{'s' * (others > 1)}", charts.GREY)
        )
    return [Charts(drawn, legend), *_left_out(titles, titles[:_MOST_CHARTS], "curves are not drawn")]


def _chart(title: str, entries: Sequence[Entry], own: Sequence[Curve | None], factor: float = 1.0) -> Chart:
    """By epoch where the runs' steps are of different sizes."""
    x = "step" if len({entry.run.record.fields["batch_size"] for entry in entries}) == 1 else "epoch"
    pairs = sorted(((e, curve) for e, curve in zip(entries, own, strict=True) if curve), key=lambda p: not p[0].colour)
    lines = []
    for entry, curve in spread(pairs, _MOST_LINES):
        curve = curve.thinned(BINS // (1 if len(pairs) <= 3 else 2 if entry.colour else 10))
        y, trend = curve.value * factor, None if curve.trend is None else curve.trend * factor
        lines.append(charts.Line(getattr(curve, x), y, entry.colour, entry.run.name, entry.anchor, trend))
    return charts.lines(title, lines, x)


def _described(run: Digest) -> dict[str, Any]:
    """No field has a space in its name."""
    data = {f"{name} data": f"{d['rows']} rows, {d['fingerprint']}" for name, d in run.record.data.items()}
    return {"Trainer class": run.record.trainer} | wording.flat(run.record.fields) | data


def _time_table(rows: Sequence[tuple[Label, dict[str, float]]]) -> Table:
    def cells(label: Label, seconds: dict[str, float]) -> list[Any]:
        total = sum(seconds.values())
        shares = {kind: 100 * seconds.get(kind, 0) / total for kind in KINDS_OF_WORK}
        parts = [number(f"{wording.duration(seconds.get(kind, 0))} ({part:.0f}%)") for kind, part in shares.items()]
        return [Label(label.text), Shares(shares), *parts, number(wording.duration(total), leads=True)]

    header = [Cell(kind, f"number key {kind}") for kind in KINDS_OF_WORK]
    return Table(["run", "", *header, number("total")], [cells(*row) for row in rows])


def _count(count: int, details: list[str]) -> str | Cell:
    if len(details) <= 1:
        return details[0] if details and details[0].startswith(f"{count:,} ") else ": ".join([f"{count:,}", *details])
    rest = [f"and {len(details) - _MOST_MARKS:,} more"] * (len(details) > _MOST_MARKS)
    return Cell(f"{count:,}", "", "\n".join(details[:_MOST_MARKS] + rest))


def _left_out(every: list[str], shown: list[str], what: str) -> list[Block]:
    rest = [name for name in every if name not in shown]
    return [Note(f"{len(rest):,} more {what}: {wording.some(rest)}.")] if rest else []
