"""Where a new run comes from: the weights of `init_from`, or the whole state of `fork`."""

from functools import cached_property
from typing import Any

from lockstep.datasets.errors import Refused
from lockstep.datasets.order import Order
from lockstep.trainers import weights
from lockstep.trainers.checkpoints import Checkpoint
from lockstep.trainers.options import Options
from lockstep.trainers.record import Record
from lockstep.trainers.standing import Standing
from lockstep.trainers.trainer import Trainer
from lockstep.trainers.training import Resume


class OtherOrigin(Refused):
    """The run in the directory came from other weights, or from another checkpoint."""


class Origin:
    """It is opened only when needed, since it may be gone once the run has a checkpoint of its own."""

    def __init__(self, trainer: Trainer, options: Options) -> None:
        self._batch_size = trainer.batch_size
        self._kind, self._pointer = ("fork", options.fork) if options.fork else ("init_from", trainer.init_from)

    def check(self) -> None:
        """Refuse one that is not there."""
        if self._pointer:
            _ = self._found

    def describe(self, new: Record, order: Order, total: int) -> dict[str, Any] | None:
        """Its entry in run.json."""
        if not self._pointer:
            return None
        if parent := self._parent:
            if (step := self._step(parent, order)) >= total:
                raise Refused(f"The fork starts at step {step}, and train_for ends at step {total}. Raise train_for.")
            if parent.record.classes != new.classes:
                raise Refused(f"The data has other classes than {parent.path} was trained on. Use init_from instead.")
        return {
            "kind": self._kind,
            "given": str(self._pointer),
            "found": self._found.path,
            "crc32": self._found.checksum,
        }

    def changes(self, old: Record) -> list[str]:
        """A line, if the run in the directory came from elsewhere. A fork need not be named again."""
        was = old.origin or {"kind": "init_from", "given": None}
        if (was["kind"], was["given"]) == (self._kind, self._pointer) or (was["kind"], self._kind) == (
            "fork",
            "init_from",
        ):
            return []
        if old.origin and self._pointer and was["kind"] == self._kind and was["crc32"] == self._found.checksum:
            return []
        return [f"{self._kind}: {was['given'] if was['kind'] == self._kind else None!r} -> {self._pointer!r}"]

    def continued(self, old: Record) -> dict[str, Any] | None:
        """Its entry for a start with no `changes`, which may name it by a new path."""
        is_named = old.origin and old.origin["kind"] == self._kind
        return {**(old.origin or {}), "given": str(self._pointer)} if is_named else old.origin

    def micro_batch(self) -> int | None:
        """A fork keeps its parent's, as a resume would."""
        fields = self._parent.record.fields if self._parent else {}
        return fields["micro_batch"] if fields.get("batch_size") == self._batch_size else None

    def load(self, order: Order, total: int) -> tuple[Resume | None, dict[str, Any] | None]:
        """The state of a fork, and the weights of `init_from`."""
        if parent := self._parent:
            return Resume(Standing(total, self._step(parent, order)), parent.read_all(), is_fork=True), None
        return None, weights.state_of(self._found) if self._pointer else None

    @cached_property
    def _found(self) -> Checkpoint | weights.WeightsFile:
        return weights.find(self._pointer, latest=self._kind == "fork")

    @property
    def _parent(self) -> Checkpoint | None:
        if self._kind != "fork":
            return None
        if not isinstance(self._found, Checkpoint):
            raise Refused(f"fork needs a checkpoint, and {self._pointer} holds only weights. Use init_from for those.")
        return self._found

    def _step(self, parent: Checkpoint, order: Order) -> int:
        """With another batch size, the step that has seen as many rows."""
        size = parent.record.fields["batch_size"]
        return (
            parent.step if size == self._batch_size else order.steps_for(parent.standing.samples or parent.step * size)
        )
