"""Each kind of bad input, through each way in: one message with the cause and the way out, and nothing lost."""

import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from scripts import Script, write

import lockstep as ls
from lockstep import command_line
from lockstep.cluster.shipping import Shipped
from lockstep.trainers import checkpoints

FIXTURES = Path(__file__).absolute().parent / "fixtures"
X, Y = torch.linspace(-1, 1, 32).reshape(8, 4), torch.arange(8) % 2
ROWS = {
    "sound": {"x": X, "y": Y},
    "wide": {"x": X.repeat(1, 2), "y": Y},
    "labels of three axes": {"x": X, "y": Y.reshape(8, 1, 1).repeat(1, 3, 2)},
    "labels too large": {"x": X, "y": Y + 5},
    "no input": {"xs": X, "y": Y},
    "no target": {"x": X},
    "empty": {"x": X[:0], "y": Y[:0]},
}


class Ready(ls.Classification):
    rows: str = "sound"
    inputs, targets, train_for = "x", "y", "1ep"

    def build_data(self):
        return dict.fromkeys(["train", "val"], ROWS[self.rows])

    def build_model(self):
        return torch.nn.Linear(4, 2)


class Own(Ready):
    def step(self, model, batch):
        return {"loss": F.cross_entropy(model(batch["x"]), batch["y"])}

    def predict_step(self, model, batch):
        return {"logits": model(batch["x"])}


class Broadcasting(Ready):
    def step(self, model, batch):
        return {"loss": F.mse_loss(model(batch["x"])[:, :1], batch["y"].float())}


COMMANDS = {
    "train": "dir=new",
    "sweep": "sweep lr=0.1,0.2 dir=new",
    "evaluate": "evaluate dir=run",
    "predict": "predict dir=run data=val out=out",
    "export": "export dir=run out=out.pt",
}
WITH_TARGETS = ("train", "sweep", "evaluate")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return ls.fit(Ready(), dir=tmp_path_factory.mktemp("trained") / "run").dir


@pytest.fixture
def error_of(trained, monkeypatch, capsys):
    """The error of a command line, which must leave `run` and `kept` as they were, and write no output."""
    shutil.copytree(trained, "run")

    def contents():
        return {
            file: file.read_bytes() for top in ("run", "kept") for file in Path(top).rglob("[!.]*") if file.is_file()
        }

    def error_of(trainer, line):
        before = contents()
        monkeypatch.setattr(sys, "argv", ["job.py", *(line.split() if isinstance(line, str) else line)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            ls.main(trainer) if trainer else command_line.lockstep()
        error = capsys.readouterr().err
        assert ended.value.code in (1, 2) and error.count("Traceback") <= 1 and "/lockstep/trainers/" not in error
        assert contents() == before and not [*Path().glob("out/*"), *Path().glob("out.*")]
        return error

    return error_of


@pytest.mark.parametrize(
    ("trainer", "rows", "commands", "message"),
    [
        (Ready, "wide", COMMANDS, "8]. If it expects others, change it or the field inputs."),
        (Ready, "labels of three axes", WITH_TARGETS, "has the shape [8, 2], and the target [8, 3, 2]"),
        (Ready, "labels too large", WITH_TARGETS, "Widen the model, or number the classes from 0"),
        (Ready, "no input", COMMANDS, "no column 'x' for the inputs. Did you mean 'xs'?"),
        (Ready, "no target", WITH_TARGETS, "no column 'y' for the targets. There is: x."),
        (Ready, "empty", COMMANDS, "data has no rows. Check its files or arrays, and any .filter."),
        (Own, "wide", COMMANDS, "8], 'y' as int64 ["),
        (Own, "labels of three axes", WITH_TARGETS, "'y' as int64 [8, 3, 2]. If the model or the loss expects"),
        (Broadcasting, "sound", WITH_TARGETS, "Give both one shape, as with output.reshape(target.shape)."),
        (Own, "no input", COMMANDS, "The batch has no column 'x'. Did you mean 'xs'?"),
    ],
)
def test_data_that_does_not_fit(error_of, trainer, rows, commands, message):
    for command in commands:
        assert error_of(trainer, [*COMMANDS[command].split(), f"rows={rows}"]).count(message) == 1, command
        shutil.rmtree("new", ignore_errors=True)


def test_the_models_error_is_raised_as_itself_and_the_directory_can_be_used_again():
    with pytest.raises(RuntimeError, match="mat1 and mat2") as raised:
        ls.fit(Ready(rows="wide"), dir="run")
    assert raised.value.__notes__[0].startswith("The model was given 'x' as float32 [8, 8].")
    assert ls.fit(Ready(), dir="run").status == "finished"


@pytest.mark.parametrize(("name", "text"), [("a.csv", ""), ("a.csv", "x,y\r\n,\r\n"), ("a.jsonl", "\n")])
def test_a_file_with_no_rows(error_of, name, text):
    write(name, text)
    for line in ("evaluate dir=run", "predict dir=run out=out", "export dir=run out=out.pt"):
        assert "has no rows. Check its files" in error_of(Ready, f"{line} data={name}")


@pytest.mark.parametrize("command", ["train", "sweep"])
def test_a_monitor_that_no_step_returns(error_of, command):
    assert "Did you mean 'accuracy'?" in error_of(Ready, f"{COMMANDS[command]} monitor=acuracy:max")
    assert not list(Path("new").rglob("step-*"))


@pytest.mark.parametrize(
    ("difference", "is_doubted"),
    [
        (lambda output, y: output - y, True),
        (lambda output, y: y[:, None] - output[:, 0], True),
        (lambda output, y: output[:, 0] - y, False),
        (lambda output, y: output - output.T, False),
        (lambda output, y: output - torch.arange(3), False),
    ],
)
def test_a_subtraction_that_broadcasts_is_pointed_out_once(capsys, difference, is_doubted):
    class Subtracting(Ready):
        def step(self, model, batch):
            return {"loss": difference(model(batch["x"])[:, :1], batch["y"]).square().mean()}

    ls.fit(Subtracting(train_for="2ep"))
    assert capsys.readouterr().out.count("compares each row with every row's target") == is_doubted


def test_a_checkpoint_with_a_newer_standing(error_of):
    [path] = Path("run").rglob("manifest.json")
    manifest = json.loads(path.read_text())["manifest"]
    manifest["standing"]["novelty"] = 1
    path.write_text(json.dumps({"manifest": manifest, "crc32": checkpoints._checksum_of(manifest)}))
    assert error_of(Ready, COMMANDS["evaluate"]).endswith("Upgrade Lockstep.\n")
    with pytest.raises(ls.Refused, match="Upgrade Lockstep"):
        ls.fit(Ready(train_for="2ep"), dir="run")
    assert path.exists()


def test_weights_are_not_taken_from_a_checkpoint_of_a_newer_format(error_of):
    [path] = Path("run").rglob("manifest.json")
    manifest, record = json.loads(path.read_text())["manifest"], path.with_name("run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    manifest["files"]["run.json"] = checkpoints._describe(record.read_bytes())
    path.write_text(json.dumps({"manifest": manifest, "crc32": checkpoints._checksum_of(manifest)}))
    assert "has format 99" in error_of(Ready, f"init_from={path.parent} dir=new")


LOCK = threading.Lock()


@pytest.mark.parametrize("place", ["guard", "after_update"])
def test_what_cannot_be_pickled_is_named_and_matters_only_on_ray(place):
    class Locked(Ready):
        if place == "after_update":

            def after_update(self, model):
                assert not LOCK.locked()

    trainer = Locked()
    if place == "guard":
        trainer.guard = LOCK
    with pytest.raises(
        ls.Refused, match=rf"'_thread.lock' object, in self\.{place}\. Make such objects in build_model"
    ):
        Shipped.of((trainer, {}), Locked)
    assert ls.evaluate(trainer, run := ls.fit(trainer)) == run.metrics


def test_a_module_that_cannot_be_copied():
    trainer = Ready()
    trainer.teacher = torch.nn.Linear(4, 2)
    trainer.teacher.guard = threading.Lock()
    with pytest.raises(ls.Refused, match=r"copy of self\.teacher, .*_thread\.lock.* Make it in build_model"):
        ls.fit(trainer)
    with pytest.raises(ls.Refused, match=r"copy of the model, .*_thread\.lock.* Subclass ls\.Trainer"):
        ls.Trainer.of(trainer.teacher, lambda model, batch: model(batch["x"]), train=ROWS["sound"])


@pytest.mark.parametrize("kind", ["run", "sweep"])
def test_a_newer_format(error_of, kind):
    shutil.copytree("run" if kind == "run" else FIXTURES / "sweep-1", "kept")
    record = Path("kept", f"{kind}.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99, "novelty": 1}))
    lines = [COMMANDS["train" if kind == "run" else "sweep"], *list(COMMANDS.values())[2:]]
    errors = [error_of(Ready, f"{line} dir=kept") for line in lines] + [error_of(None, "show kept")]
    for error in errors:
        assert "kept has format 99" in error and error.endswith("Upgrade Lockstep.\n")


def test_a_read_only_directory(trained):
    mount = 'mount --bind kept kept && mount -o remount,bind,ro kept && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    shutil.copytree(trained, "kept/run")
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    script = """
        import pytest
        from test_bad_input import Ready

        import lockstep as ls

        for call in (
            lambda: ls.fit(Ready(), dir="kept/new"),
            lambda: ls.fit(Ready(train_for="2ep"), dir="kept/run"),
            lambda: ls.sweep(Ready(), {"lr": [0.1, 0.2]}, dir="kept/new"),
            lambda: ls.evaluate(Ready(), "kept/run", dir="kept/new"),
            lambda: ls.predict(Ready(), "kept/run", "val", "kept/new"),
            lambda: ls.export(Ready(), "kept/run", "kept/new.safetensors"),
        ):
            with pytest.raises(ls.RunFailed, match="^Cannot write .*kept/.*: Read-only file system. Fix that, or "):
                call()
        for own in (None, "kept/run"):
            assert ls.evaluate(Ready(), "kept/run", dir=own) == ls.Run("kept/run").metrics
        assert ls.fit(Ready(train_for="2ep"), fork="kept/run").latest.step == 2
    """
    Script(write("job.py", script), prefix=prefix).finish()
    assert len(list(Path("runs").glob("evaluation-*/result.json"))) == 2
