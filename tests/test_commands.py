"""The commands of `ls.main`, job files, and `check`."""

import json
import sys
import textwrap
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from scripts import Script, write
from toys import Everything, Toy, assert_same_run, here, values

import lockstep as ls
from lockstep import command_line

JOB = """\
trainer: Classification
model:
  type: torch.nn.Sequential
  args:
    - {type: torch.nn.Linear, in_features: 2, out_features: 8}
    - {type: torch.nn.Tanh}
    - {type: torch.nn.Linear, args: [8, 2]}
optimizer: {type: torch.optim.Adam, eps: 1e-7}
schedule: [{type: warmup, length: 2step}, cosine]
data:
  path: points.csv
  columns: [a, b, side]
  encode: side
  standardize: [a, b]
  split: {val: 0.25}
inputs: [[a, b]]
targets: side
metrics: {auroc: {type: torchmetrics.classification.BinaryAUROC}}
description: no
lr: 5e-2
batch_size: 16
train_for: 5ep
device: cpu
"""


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `lockstep`, or the script of a Trainer, and gives what it printed."""
    write(
        "points.csv", "a,b,side,note\n" + "".join(f"{i},{i % 7},{'left' if i < 40 else 'right'},x\n" for i in range(80))
    )
    write("job.yaml", JOB)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, script=None, status=0, **defaults):
        monkeypatch.setattr(sys, "argv", ["run.py", *arguments])
        try:
            ls.main(script, **defaults) if script else command_line.lockstep()
            code = 0
        except SystemExit as exit:
            code = exit.code
        printed = "".join(capsys.readouterr())
        assert code == status, printed
        return printed

    return run


def test_a_job_file_needs_no_script(command):
    command("train", "job.yaml", "dir=r", "log_every=1step", "optimizer.weight_decay=1e-4")
    run = ls.Run("r")
    assert run.metrics["auroc"] > 0.95
    assert (run.fields["description"], values(run, "train", "lr")[0]) == ("no", (1, 0.025))
    assert run.fields["optimizer"] == {"type": "torch.optim.Adam", "eps": 1e-7, "weight_decay": 1e-4}
    command("evaluate", "job.yaml", "dir=r", "checkpoint=latest")
    assert json.loads(Path("r/result.json").read_text())["metrics"] == run.metrics
    write("new.csv", "b,a\n1,2\n1,77\n")
    command("predict", "job.yaml", "checkpoint=r", "data=new.csv", "out=p", "columns=a")
    assert pq.read_table("p").select(["a", "class"]).to_pydict() == {"a": [2, 77], "class": ["left", "right"]}
    command("export", "job.yaml", "dir=r", "out=m.pt2")
    command("train", "job.yaml", "model=m.pt2", "dir=again", "first_eval=0step")
    assert values(ls.Run("again"), "val", "loss")[0] == (0, pytest.approx(run.best.metrics["loss"]))
    assert "Try lr=" in command("find-lr", "job.yaml", "steps=20")
    assert "All is well" in command("check", "job.yaml")


def test_new_data_is_read_as_the_first_set_is_where_none_is_named_val_or_train(command):
    head, _, rest = JOB.partition("data:\n")
    data, _, tail = rest.partition("inputs:")
    write("job.yaml", f"{head}data:\n  points:\n{textwrap.indent(data, '  ')}inputs:{tail}")
    command("train", "job.yaml", "dir=r")
    write("new.csv", "b,a\n1,2\n1,77\n")
    command("predict", "job.yaml", "checkpoint=r", "data=new.csv", "out=p")
    assert pq.read_table("p")["class"].to_pylist() == ["left", "right"]


def test_the_installed_command_finds_the_users_modules_on_every_worker(command):
    write("parts.py", "import torch\n\ndef net(width):\n    return torch.nn.Linear(2, width)\n")
    write("own.yaml", "model: {type: parts.net, width: 2}\n")
    Script(Path(sys.executable).with_name("lockstep"), "train", "job.yaml", "own.yaml", "workers=2", "dir=r").finish()
    assert ls.Run("r").latest.weights()["weight"].shape == (2, 2)
    assert "parts.py" in json.loads(Path("r/run.json").read_text())["code"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_job_file_from_windows_gives_the_same_run(command, encoding):
    Path("JOB.YML").write_bytes(JOB.replace("\n", " \r\n").encode(encoding))
    command("job.yaml", "dir=a")
    command("JOB.YML", "dir=b")
    assert_same_run(ls.Run("a"), ls.Run("b"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB + "lr: 1\n", 'duplicate key "lr"'),
        (JOB + "batchsize: 1\n", "Did you mean 'batch_size'"),
        (JOB + "\tclip: 1\n", "not valid YAML"),
        (JOB + "clip: !!python/object/apply:os.getpid []\n", "not valid YAML"),
        (JOB + "hooks: &self [*self]\n", "not valid YAML"),
        (JOB + "#" * 2**20, "limit of 1 MiB"),
        ("a0: &a0 1\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)), "limit of 100,000"),
        ("- a list", "holds no settings"),
        ("lr: 1", "names its trainer"),
        (JOB.replace("Classification", "torch.nn.Linear", 1), "not a subclass"),
        (JOB.replace("nn.Tanh", "nn.Tahn"), "'torch.nn.Tahn' cannot be found"),
        (JOB.replace("in_features", "inputs"), "torch.nn.Linear cannot be called so"),
        (JOB.replace("eps:", "lr:"), "Give lr at the top"),
        (JOB.replace("5ep", "5"), "number and its unit"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_faulty_job_file_is_refused(command, text, message):
    write("job.yaml", text)
    assert message in command("train", "job.yaml", status=2)


def test_a_script_takes_fields_from_a_file_and_has_every_command(command):
    class Needs(Toy):
        width: int

        def predict_step(self, model, batch):
            return {"width": [self.width] * len(batch["x"])}

    write("fields.yaml", "width: 7\nlr: 1e-1\nnorm: true\nclip: none\n")
    command("fields.yaml", "lr=0.2", script=Needs, dir="r", device="cpu")
    assert [ls.Run("r").fields[name] for name in ("width", "lr", "norm")] == [7, 0.2, True]
    command("predict", "data=val", "out=stored", script=Needs, dir="r", device="cpu", width=1)
    command("predict", "data=val", "out=typed", "width=9", "dir=r", script=Needs)
    assert [pq.read_table(out)["width"][0].as_py() for out in ("stored", "typed")] == [7, 9]
    command("evaluate", "fields.yaml", "checkpoint=r", "data=val", script=Needs, dir="other")
    assert Path("r/result.json").exists() and not Path("other").exists()
    assert "Say which run" in command("evaluate", script=Needs, status=2)
    assert "'out' has no default" in command("export", "dir=r", script=Needs, status=2)
    assert "nor a command" in command("evalute", script=Needs, status=2)
    assert "columns=" in command("predict", "--help", script=Needs)


def test_a_script_runs_its_stages(command):
    def two(stages, **fields):
        stages.fit("a", Toy(**fields))
        stages.fit("b", Toy(**fields | {"lr": 0.001}))

    command("train_for=1ep", "dir=r", script=Toy, stages=two, device="cpu")
    assert [(ls.Run(f"r/{name}").fields["lr"], ls.Run(f"r/{name}").latest.step) for name in "ab"] == [
        (0.02, 5),
        (0.001, 5),
    ]
    command("evaluate", "checkpoint=r/b", script=Toy, stages=two, device="cpu")
    assert "holds the runs a, b" in command("evaluate", "dir=r", script=Toy, stages=two, status=2)


def test_check_passes_a_sound_trainer_and_leaves_nothing(tmp_path, capsys):
    here(ls.check, Everything(train_for="1000ep"), dir="r")
    assert "after 4 steps" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_check_says_what_is_wrong(command):
    class Forgetful(Toy):
        def build_model(self):
            self.noise = torch.Generator().manual_seed(0)
            return super().build_model()

        def step(self, model, batch):
            return super().step(model, batch | {"x": batch["x"] + torch.randn(6, generator=self.noise)})

    class NotFinite(Toy):
        def step(self, model, batch):
            return super().step(model, batch | {"x": batch["x"] * torch.nan})

    class Unused(Toy):
        def step(self, model, batch):
            return super().step(model[0], batch)

    printed = command("check", "device=cpu", "train_for=2step", script=Forgetful, status=1)
    assert "FAILED  resume" in printed
    assert "differs from one that was not stopped, in the weights" in printed
    assert "NaN or infinite in all 4 steps" in command("check", "device=cpu", script=NotFinite, status=1)
    assert "did not change: 4.bias, 4.weight" in command("check", "device=cpu", script=Unused)
    assert "Did you mean 'loss'" in command("check", "device=cpu", "monitor=los:min", script=Toy, status=2)
