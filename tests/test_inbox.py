"""Checkpoints that workers write themselves, and the fence against those that were replaced."""

from pathlib import Path

import numpy as np
import pytest

from lockstep.trainers import checkpoints, inbox
from lockstep.trainers.events import Delivered, Snapshot
from lockstep.trainers.standing import Standing
from lockstep.trainers.storage import Folder

LARGE = np.arange(inbox.LEAST_BYTES, dtype=np.uint8)
SNAPSHOT = Snapshot(Standing(9, 3), {}, {"model.safetensors": LARGE, "state.json": LARGE[:9]})


def kinds(snapshot):
    return [type(file) for file in snapshot.files.values()]


def files_in(folder):
    return [
        name
        for name, size in folder.entries().items()
        for name in ([name] if size is not None else files_in(folder / name))
    ]


def check_delivery(run):
    with inbox.opened(run) as opened:
        delivered = opened.deliver(SNAPSHOT)
        assert kinds(delivered) == [Delivered, np.ndarray]
        checkpoint = checkpoints.write(run, delivered, 0, None)
    assert checkpoint.read("model.safetensors") == LARGE.tobytes()
    assert sorted(files_in(run)) == ["manifest.json", "model.safetensors", "state.json"]


def check_fence(run, monkeypatch):
    """Before a write, and in the middle of one."""
    with inbox.opened(run) as replaced:
        pass
    assert kinds(replaced.deliver(SNAPSHOT)) == [np.ndarray] * 2

    def write_late(*arguments, write=Folder.write, **keywords):
        inbox.close_all(run)  # As the next start does, after the driver was killed.
        write(*arguments, **keywords)

    with inbox.opened(run) as orphaned, monkeypatch.context() as patch:
        patch.setattr(Folder, "write", write_late)
        assert kinds(orphaned.deliver(SNAPSHOT)) == [np.ndarray] * 2
        assert files_in(run) == []


def test_large_files_are_moved_into_place():
    check_delivery(Folder.at("run"))


def test_a_replaced_worker_writes_nothing(monkeypatch):
    check_fence(Folder.at("run"), monkeypatch)
    assert list(Path("run/incoming").iterdir()) == []


@pytest.mark.parametrize("is_there", [False, True])
def test_a_host_with_another_disk_at_that_path_is_left_as_it_is(is_there):
    if is_there:
        Path("run/incoming").mkdir(parents=True)
    before = list(Path().rglob("*"))
    assert kinds(inbox.Inbox(Folder.at("run/incoming/token")).deliver(SNAPSHOT)) == [np.ndarray] * 2
    assert list(Path().rglob("*")) == before
