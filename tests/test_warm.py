"""`ls.Cluster`, and what a warm worker takes from one job to the next."""

import importlib
import os
import signal
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch.distributed as dist
from scripts import write
from toys import Toy, assert_same_run, fit_here

import lockstep as ls
from lockstep.cluster import sources
from lockstep.trainers.fields import field_names


class Noting(Toy):
    micro_batch = 6

    def build_model(self):
        if dist.is_initialized():
            Path(f"pid-{os.getpid()}").touch()
        return super().build_model()

    def predict_step(self, model, batch):
        return {"logits": model(batch["x"])}


def pids():
    return [int(path.name[4:]) for path in Path().glob("pid-*")]


@pytest.fixture(scope="module")
def warm():
    with ls.Cluster(workers=2, device="cpu", keep=1, max_failures=0) as cluster:
        yield cluster


def test_jobs_share_the_workers_and_give_what_they_give_alone(warm):
    run, other = warm.fit(Noting()), warm.fit(Noting(lr=0.1), keep=3)
    assert warm.evaluate(Noting, run.latest) == pytest.approx(run.metrics)
    assert pq.read_table(warm.predict(Noting, run, "val", "out")).num_rows == 11
    assert len(pids()) == 2
    assert_same_run(run, fit_here(Noting(), keep=1), 1e-11)
    assert_same_run(other, fit_here(Noting(lr=0.1)), 1e-11)


def test_a_worker_that_died_between_jobs_is_no_failure(warm):
    warm.fit(Noting())
    os.kill(pids()[0], signal.SIGKILL)
    time.sleep(1)
    assert warm.fit(Noting()).status == "finished"


def test_edited_trainers_and_modules_take_effect_in_the_next_job(warm, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "script.py", raising=False)  # Not a notebook.
    write("changing/zoo/__init__.py", "")
    for number in (1, 2):
        write(
            "changing/early.py",
            f"import collections\nShape = collections.namedtuple('Shape', 'x')\ndef number(): return {number}",
        )
        write("changing/zoo/late.py", f"def number(): return {10 * number}")
        importlib.invalidate_caches()
        early = importlib.reload(importlib.import_module("changing.early"))
        cell = {"Toy": Toy, "early": early}
        source = f"""class Edited(Toy):
            def build_data(self):
                self.shape = early.Shape(1)  # It travels in the task too.
                return super().build_data()

            def eval_step(self, model, batch):
                import importlib, pkgutil, changing.zoo
                from changing import early
                [found] = pkgutil.iter_modules(changing.zoo.__path__, "changing.zoo.")
                late = importlib.import_module(found.name)
                return {{"loss": early.number() + late.number() + {100 * number}}}
        """
        exec(source, cell)
        assert warm.fit(cell["Edited"]()).metrics["loss"] == 111 * number
    write("changing/early.py", "half an edit (")
    assert warm.fit(cell["Edited"]()).metrics["loss"] == 222


def test_annotations_may_name_what_only_a_type_checker_imports(warm):
    class Annotated(Toy):
        scale: float = 2.0
        _last: Unknown  # noqa: F821

        def step(self, model: Unknown, batch: dict[str, Unknown]):  # noqa: F821
            return super().step(model, batch) | {"is_field": "scale" in field_names(type(self))}

    assert warm.fit(Annotated(scale=3)).metrics["is_field"] == 1


def test_a_job_after_an_error(warm):
    class Raises(Toy):
        def after_update(self, model):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        warm.fit(Raises())
    assert warm.fit(Toy()).status == "finished"


def test_options_in_the_wrong_place():
    with pytest.raises(ls.Refused, match="dir is for one run"):
        ls.Cluster(dir="r")
    with ls.Cluster() as cluster, pytest.raises(ls.Refused, match="workers holds for all jobs"):
        cluster.fit(Toy(), workers=2)
    with pytest.raises(ls.Refused, match="is closed"):
        cluster.fit(Toy())


def test_which_files_are_sent(monkeypatch):
    for name in (
        "a.py",
        "code/b.py",
        "code/more/c.py",
        "code/__init__.py",
        "code/bare/f/g.py",
        "data/deep/d.py",
        ".hidden/e.py",
        "a.txt",
    ):
        write(f"project/{name}", "x = 1")
    os.symlink("..", "project/code/up")
    monkeypatch.syspath_prepend(root := os.path.abspath("project"))
    sent = [file.removeprefix(root) for file in sources.Sources.here().files if file.startswith(root)]
    assert sorted(sent) == ["/a.py", "/code/__init__.py", "/code/b.py", "/code/bare/f/g.py", "/code/more/c.py"]

    os.truncate("project/a.py", sources.MOST_BYTES + 1)
    sources.forget()
    with pytest.raises(ls.Refused, match="project take more than 100 MiB"):
        sources.Sources.here()
