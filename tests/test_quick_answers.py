"""What --help and `lockstep show` import and read."""

import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from scripts import TESTS, write

from lockstep import controlling
from lockstep.trainers import history
from lockstep.trainers.history import HistoryWriter, Row
from lockstep.trainers.storage import Folder

LOCKSTEP = "from lockstep.command_line import lockstep; lockstep()"
SCRIPT = """
    import lockstep as ls
    class Net(ls.Trainer):
        width: int = 7
        def build_model(self):
            import torch
    ls.main(Net)
"""


@pytest.mark.parametrize(
    ("words", "answer", "unwanted"),
    [
        (["script.py", "--help"], "width=7", {"pyarrow", "rich"}),
        (["-c", LOCKSTEP, "--help"], "With no job file", {"pyarrow", "rich"}),
        (["-c", LOCKSTEP, "show", TESTS / "fixtures/format-3"], "latest", {"pydantic"}),
        (["-c", LOCKSTEP, "show", TESTS / "fixtures/sweep-1"], "1 finished", {"pydantic"}),
    ],
)
def test_no_large_library_is_imported(words, answer, unwanted):
    write("script.py", SCRIPT)
    done = subprocess.run([sys.executable, "-X", "importtime", *words], capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert answer in done.stdout and "lockstep" in imported
    assert not imported & {"torch", "ray", "pandas", "matplotlib", "tensorboard", *unwanted}


@pytest.mark.parametrize(("evaluated", "most_files"), [(199, 0), (100, 32), (None, 60)])
def test_show_reads_back_to_the_last_evaluation_and_unpacks_only_what_it_prints(
    evaluated, most_files, monkeypatch, capsys
):
    monkeypatch.setattr(history, "ROWS_PER_FILE", 10)
    writer = HistoryWriter(Folder.at(shutil.copytree(TESTS / "fixtures/format-1", "r")), 0)
    for step in range(200):
        for split in ["train", *["val"] * (evaluated is not None and step in (3, evaluated))]:
            for name in "abcdefghijkl" if split == "val" else "abc":  # More than a file holds.
                writer.add(Row(step, 0.0, 0.0, split, name, step))
    writer.flush()
    monkeypatch.setattr(history, "_read_file", read := mock.Mock(wraps=history._read_file))
    monkeypatch.setattr(history, "_may_hold", peek := mock.Mock(wraps=history._may_hold))
    monkeypatch.setattr(history, "as_rows", unpack := mock.Mock(wraps=history.as_rows))
    controlling.show("r")
    shown = capsys.readouterr().out
    assert "train       a 199.0  b 199.0  c 199.0  (step 199)" in shown
    values = "  ".join(f"{name} {evaluated}.0" for name in "abcdefghijkl")
    assert f"val         {values}  (step {evaluated})" in shown if evaluated else "\nval " not in shown
    assert peek.call_count <= most_files and read.call_count <= 5 and unpack.call_count <= 5
