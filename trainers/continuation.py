"""Whether a start may continue what is in its directory, and with which micro-batch. Pure decisions."""

from collections.abc import Mapping
from typing import Any

from lockstep.datasets.errors import Refused
from lockstep.datasets.order import count_cuts
from lockstep.trainers.record import Record

# init_from is compared by its weights, as part of the origin.
_FREE = ("patience", "eval_every", "first_eval", "rollbacks", "description", "init_from")


def rewrites(old: Record, new: Record, defaults: Mapping[str, Any], *, not_shorter: bool, evaluated: bool) -> list[str]:
    """The changes that would rewrite the past, one to a line."""
    free = {
        *_FREE,
        *["train_for"] * not_shorter,
        *["monitor"] * (not evaluated),
        *["micro_batch"] * (new.fields["micro_batch"] in (None, "auto")),
    }
    before = {name: defaults[name] for name in new.fields if name in defaults} | old.fields
    lines = [
        f"{name}: {_show(before, name)} -> {_show(new.fields, name)}"
        for name in before | new.fields
        if name not in free and before.get(name, ...) != new.fields.get(name, ...)
    ]
    for name in old.data | new.data:
        if (was := _show_data(old.data.get(name))) != (now := _show_data(new.data.get(name))):
            lines.append(f"{name!r} data: {was} -> {now}")
        elif name == "train" and (windows := (old.data[name]["window"], new.data[name]["window"]))[0] != windows[1]:
            lines.append("the window of the 'train' data: " + " -> ".join(str(rows or "all rows") for rows in windows))
    changed = [column for column in old.classes | new.classes if old.classes.get(column) != new.classes.get(column)]
    return lines + [
        f"the classes of {c!r}: {old.classes.get(c)!r:.200} -> {new.classes.get(c)!r:.200}" for c in changed
    ]


def changed_code(old: Record, new: Record) -> list[str]:
    """The user's files or methods that differ from those of the last start."""
    return [name for name, checksum in new.code.items() if old.code.get(name, checksum) != checksum]


def choose_micro_batch(
    batch_size: int, given: int | str | None, recorded: int | None, workers: int
) -> tuple[int, str | None]:
    """The micro-batch for this start, and anything that the user should know about it.

    For "auto" with none recorded, it is the largest that the workers are to try.
    """
    if workers > batch_size:
        raise Refused(
            f"batch_size={batch_size} cannot be split over {workers} workers. Raise batch_size or lower workers."
        )
    even, given = -(-batch_size // workers), given if isinstance(given, int) else None
    chosen = given or recorded or even
    count = count_cuts(batch_size, chosen)
    if count >= workers:
        return chosen, None
    if given is None and even < chosen:
        return even, (
            f"micro_batch is cut from {chosen} to {even}, so that {workers} workers have rows. "
            "With dropout or batch norm, that changes the result."
        )
    return (
        chosen,
        f"A batch has {count} micro-batches of {chosen}, so {workers - count} of {workers} workers are idle.",
    )


def _show(fields: Mapping[str, Any], name: str) -> str:
    return repr(fields[name]) if name in fields else "(no such field)"


def _show_data(data: Mapping[str, Any] | None) -> str:
    return "(none)" if data is None else f"{data['rows']} rows with fingerprint {data['fingerprint']}"
