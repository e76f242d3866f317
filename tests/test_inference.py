"""`ls.evaluate` and `ls.predict`."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from scripts import TESTS
from torch import nn
from toys import Everything, Toy, fit_here, here, rows

import lockstep as ls
from lockstep import predicting
from lockstep.datasets import feed
from lockstep.trainers import inference


class Predicting(Toy):
    def build_data(self):
        return super().build_data() | {"test": rows(7, 2)}

    def predict_step(self, model, batch):
        return {"logits": model(batch["x"]), "name": [f"row {i}" for i in batch["id"].tolist()]}


def test_evaluate_gives_the_runs_own_metrics_with_the_stored_fields():
    run = fit_here(Predicting(norm=True, val_rows=9, train_for="2ep"), dir="r")
    assert here(ls.evaluate, Predicting(), run.latest) == run.latest.metrics
    result = json.loads(Path("r/result.json").read_text())
    assert result == {
        "checkpoint": run.latest.path,
        "step": 10,
        "rows": {"val": 9, "test": 7},
        "metrics": run.latest.metrics,
    }
    test = {name: run.best.metrics[f"test/{name}"] for name in ("loss", "accuracy")}
    assert here(ls.evaluate, Predicting, "r", "test") == here(ls.evaluate, Predicting, run, rows(7, 2), dir="e") == test
    assert json.loads(Path("e/result.json").read_text())["metrics"] == test
    assert here(ls.evaluate, Predicting(), run, "val", val_rows=11) != run.metrics
    assert fit_here(Predicting(norm=True, val_rows=9), dir="r").latest.step == 15


def test_a_checkpoint_is_enough_by_itself_and_brings_the_trainers_state():
    run = fit_here(Everything(dropout=0.5))
    shutil.copytree(run.latest.path, "copy")
    expected = run.metrics
    shutil.rmtree(run.dir)
    assert here(ls.evaluate, Everything(norm=False), "copy") == expected


def test_a_checkpoint_of_format_1_is_evaluated():
    run = ls.Run(shutil.copytree(TESTS / "fixtures/format-1", "r"))
    assert here(ls.evaluate, Everything(), run.best) == pytest.approx(run.best.metrics)


@pytest.mark.parametrize(
    ("checkpoint", "options", "message"),
    [
        (None, {}, "checkpoint=None is not valid"),
        ("nowhere", {}, "nothing there"),
        ("r", {"wokers": 2}, "Did you mean 'workers'"),
        ("r", {"norm": True}, "missing: 1.weight"),
    ],
)
def test_what_cannot_be_evaluated_is_refused(checkpoint, options, message):
    fit_here(Toy(train_for="1step"), dir="r")
    with pytest.raises(ls.Refused, match=message):
        here(ls.evaluate, Toy(), checkpoint, **options)


@pytest.mark.usefixtures("cluster")
def test_any_number_of_workers_gives_every_row_once_and_in_order(monkeypatch):
    run, data = fit_here(Predicting(micro_batch=4)), rows(1001, 5)
    assert ls.evaluate(Predicting(), run.latest, workers=3) == pytest.approx(run.latest.metrics)
    pq.write_table(
        pa.table({"x": pa.FixedSizeListArray.from_arrays(data["x"].ravel(), 6), "id": data["id"]}), "new.parquet"
    )
    monkeypatch.setattr(predicting, "WINDOW_BYTES", 10_000)
    model = Toy().build_model()
    model.load_state_dict(run.best.weights())
    for workers, given, count in ((3, "new.parquet", 1001), (3, ls.read("new.parquet").first(1), 1)):
        table = pq.read_table(ls.predict(Predicting(), run, given, f"out-{count}", columns=["id"], workers=workers))
        assert table.schema.names == ["id", "logits", "name"]
        assert (
            table["name"].to_pylist()
            == [f"row {i}" for i in table["id"].to_pylist()]
            == [f"row {i}" for i in range(count)]
        )
        np.testing.assert_allclose(table["logits"].to_pylist(), model(torch.tensor(data["x"][:count])).detach())


@pytest.mark.usefixtures("cluster")
def test_prediction_survives_the_death_of_a_worker():
    class Dying(Predicting):
        def predict_step(self, model, batch):
            if 90 in batch["id"] and not os.path.exists("died"):
                Path("died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return {"id": batch["id"]}

    ls.predict(Dying(), fit_here(Predicting()), rows(100, 0), "out", workers=2)
    assert pq.read_table("out")["id"].to_pylist() == list(range(100))
    assert Path("died").exists()


def test_prediction_holds_a_window_and_a_part_at_a_time(monkeypatch):
    reads, read = [], feed.Here.read
    monkeypatch.setattr(
        feed.Here, "read", lambda self, split, rows, epoch: reads.append(len(rows)) or read(self, split, rows, epoch)
    )
    monkeypatch.setattr(predicting, "WINDOW_BYTES", 20_000)
    monkeypatch.setattr(inference, "PART_BYTES", 10_000)
    data = rows(5000, 0)
    pq.write_table(pa.table({"x": list(data["x"]), "id": data["id"]}), "new.parquet")
    here(ls.predict, Predicting(), fit_here(Predicting()), "new.parquet", "out", columns=["id"])
    assert (sum(reads), max(reads) < 500) == (5000, True)
    assert max(pq.read_metadata(part).num_rows for part in Path("out").iterdir()) < 500
    assert pq.read_table("out")["id"].to_pylist() == list(range(5000))


def test_any_kind_of_value_is_written(monkeypatch):
    class Varied(Predicting):
        def predict_step(self, model, batch):
            ids = batch["id"].tolist()
            return {
                "grid": torch.ones(len(ids), 2, ids[0] // 12 + 1, dtype=torch.bfloat16),
                "flag": batch["id"] % 2 == 0,
                "late": [None if i < 20 else {"box": torch.tensor([i, 1])} for i in ids],
                "tokens": [list(range(i // 24)) for i in ids],
            }

    monkeypatch.setattr(inference, "PART_ROWS", 1)
    here(ls.predict, Varied(), fit_here(Predicting()), rows(30, 0), "out")
    written = pq.read_table("out").to_pylist()
    assert written[1] == {"grid": [[1], [1]], "flag": False, "late": None, "tokens": []}
    assert written[28] == {"grid": [[1] * 3] * 2, "flag": True, "late": {"box": [28, 1]}, "tokens": [0]}


@pytest.mark.parametrize(
    ("outputs", "options", "message"),
    [
        (lambda batch: batch["x"], {}, "returned a Tensor. Return columns"),
        (lambda batch: {"mean": batch["x"].mean(0)}, {}, r"shape \[6\] under 'mean'.*each of 12 rows"),
        (lambda batch: {"id": batch["id"]}, {"columns": ["id"]}, "returns it too"),
        (lambda batch: {"x": batch["x"]}, {"columns": ["idd"]}, "no column 'idd'"),
        (lambda batch: {"x": [object()] * len(batch["x"])}, {}, "cannot be stored"),
    ],
)
def test_a_failed_prediction_leaves_no_file(outputs, options, message):
    faulty = type("Faulty", (Toy,), {"predict_step": lambda self, model, batch: outputs(batch)})
    with pytest.raises(ls.Refused, match=message):
        here(ls.predict, faulty(), fit_here(Toy(train_for="1step")), rows(30, 0), "out", **options)
    assert not list(Path("out").glob("**/*"))


def test_earlier_predictions_are_not_overwritten():
    run = fit_here(Predicting())
    here(ls.predict, Predicting(), run, "val", "out")
    with pytest.raises(ls.Refused, match="not an empty folder"):
        here(ls.predict, Predicting(), run, "test", "out")
    assert len(pq.read_table("out")) == 11


class Fruit(ls.Classification):
    inputs = [["size", "colour"]]  # noqa: RUF012
    targets = "kind"
    lr = 0.1
    train_for = "60ep"
    eval_every = "60ep"

    def build_data(self):
        return {"train": ls.read("fruit.csv").standardize("size").encode("colour", "kind")}

    def build_model(self):
        return nn.Linear(2, 3)


def test_new_data_gets_the_stored_scales_and_codes_with_the_training_data_gone():
    Path("fruit.csv").write_text("size,colour,kind\n" + "1000,red,cherry\n1080,red,apple\n1080,yellow,banana\n" * 5)
    run = fit_here(Fruit())
    os.remove("fruit.csv")
    Path("new.csv").write_text("Colour,Size,kind\nyellow,1080,?\nred,1000,\n")
    here(ls.predict, Fruit(), run, "new.csv", "out", columns=["size", "colour"])
    table = pq.read_table("out").drop_columns("probabilities")
    assert table.to_pydict() == {
        "Size": [1080, 1000],
        "Colour": ["yellow", "red"],
        "prediction": [1, 2],
        "class": ["banana", "cherry"],
    }
    assert here(ls.evaluate, Fruit(), run, {"size": [1080], "colour": ["red"], "kind": ["apple"]})["accuracy"] == 1
    with pytest.raises(ls.Refused, match="'green', which no training row has"):
        here(ls.predict, Fruit(), run, {"size": [1], "colour": ["green"]}, "other")


def test_folders_keep_the_runs_class_indices():
    for folder, shade in {
        "train/dark": 0,
        "train/light": 255,
        "some/light": 255,
        "new/monday": 0,
        "new/tuesday": 255,
    }.items():
        Path(folder).mkdir(parents=True)
        Image.new("L", (1, 1), shade).save(f"{folder}/0.png")

    class Shades(ls.Classification):
        def build_data(self):
            return {"train": self.read_data("train")}

        def read_data(self, path):
            return ls.read(path, channels=1).map(lambda row: row | {"image": row["image"].flatten() / 255 - 0.5})

        def build_model(self):
            return nn.Linear(1, 2)

    run = fit_here(Shades(lr=0.2, train_for="30step", eval_every="30step"))
    assert here(ls.evaluate, Shades(), run, "some")["accuracy"] == 1
    here(ls.predict, Shades(), run, "new", "out", columns=["path", "label"])
    assert pq.read_table("out").select(["label", "class"]).to_pydict() == {
        "label": ["monday", "tuesday"],
        "class": ["dark", "light"],
    }


def test_changed_training_data_does_not_change_what_a_checkpoint_gives():
    class Centred(Toy):
        def build_data(self):
            self.mean = torch.tensor(np.load("mean.npy"))
            return {name: ls.data(data).standardize("x") for name, data in super().build_data().items()}

        def step(self, model, batch):
            return super().step(model, batch | {"x": batch["x"] - self.mean})

    np.save("mean.npy", np.zeros(6))
    run = fit_here(Centred())
    ls.export(Centred(), run.latest, "w.safetensors")
    assert here(ls.evaluate, Centred(train_rows=3), "w.safetensors") == run.metrics
    np.save("mean.npy", np.ones(6))
    assert here(ls.evaluate, Centred(), run.latest, val_rows=11) == run.metrics
    os.remove("mean.npy")
    assert here(ls.evaluate, Centred(), run.latest, rows(11, 1)) == run.metrics


def test_averaged_weights_can_be_declined():
    run = fit_here(Toy(average_weights=0.9))
    assert here(ls.evaluate, Toy(), run.latest, average_weights=None) == fit_here(Toy()).metrics != run.metrics
