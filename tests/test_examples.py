"""Each example, run small as a user would run it, with no network."""

import gzip
import io
import json
import math
import os
import runpy
import shutil
import struct
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow.parquet as pq
import pytest
import torch
from scripts import ROOT, Script
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lockstep as ls

EXAMPLES = ROOT / "examples"


def run(name, arguments, status=0):
    script = Script(EXAMPLES / f"{name}.py", *arguments.split(), env={"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"})
    return script.finish(status)


def logged(split, name, dir="run"):
    return [row["value"] for row in ls.Run(dir).history.to_pylist() if (row["split"], row["name"]) == (split, name)]


@pytest.fixture
def clothes():
    """Files in Fashion-MNIST's format, in which each class is a bright band at its own height."""
    Path("clothes").mkdir()
    for part, count in {"train": 200, "t10k": 50}.items():
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.random.default_rng(count).integers(0, 50, (count, 28, 28), np.uint8)
        images[np.arange(28) // 3 == labels[:, None]] = 255
        for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
            header = struct.pack(f">{1 + array.ndim}i", 0x800 + array.ndim, *array.shape)
            Path("clothes", f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return "clothes"


def test_fashion_learns(clothes):
    run("fashion", f"fashion={clothes} width=8 batch_size=20 train_for=8ep eval_every=8ep dir=run")
    assert ls.Run("run").best is None
    assert ls.Run("run").latest.metrics["test/accuracy"] > 0.8


def test_fashion_says_where_to_get_its_data():
    assert "apt install dataset-fashion-mnist" in run("fashion", "fashion=nowhere", status=2)


def test_resnet_trains_the_head_then_the_backbone_then_tests(clothes):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=3)
    pretrained = transformers.ResNetForImageClassification(config)
    pretrained.save_pretrained("tiny")
    run("finetune_resnet", f"fashion={clothes} pretrained=tiny size=32 dir=run")

    head, whole = ls.Run("run/head").best.weights(), ls.Run("run/whole").best.weights()
    for name, tensor in pretrained.resnet.state_dict(prefix="resnet.").items():
        assert torch.equal(head[name], tensor), name
        assert torch.equal(whole[name], tensor) == ("normalization" in name), name
    assert whole["classifier.1.weight"].shape == (10, 32)
    result = json.loads(Path("run/test/result.json").read_text())
    assert Path(result["checkpoint"]).samefile(ls.Run("run/whole").best.path)
    assert list(result["rows"].values()) == [50] and "accuracy" in result["metrics"]


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng to make speech")
def test_snr_beats_the_mean_on_mixtures_that_never_change():
    run("snr", "clips=40 width=32 layers=2 train_for=80step eval_every=30step dir=run")
    first, *later = logged("test", "baseline_mae")
    assert later == [first, first]
    assert logged("test", "mae")[-1] < 0.7 * first


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_snr_frames_do_not_depend_on_padding(causal, training):
    model = runpy.run_path(EXAMPLES / "snr.py")["Estimator"](8, 4, causal).train(training)
    mfcc, lengths = torch.randn(2, 9, 40), torch.tensor([9, 5])
    padded = torch.cat([mfcc, torch.zeros(2, 3, 40)], 1)
    real = torch.arange(12) < lengths[:, None]
    padded[~real] = 100
    torch.testing.assert_close(model(padded, lengths)[real], model(mfcc, lengths)[real[:, :9]])


@pytest.mark.parametrize("causal", [False, True])
def test_snr_looks_ahead_unless_it_is_causal(causal):
    model = runpy.run_path(EXAMPLES / "snr.py")["Estimator"](8, 4, causal).eval()
    mfcc = torch.randn(1, 9, 40, requires_grad=True)
    model(mfcc, torch.tensor([7]))[0, 3].backward()
    assert mfcc.grad[0].any(1).tolist() == [True] * 4 + [not causal] * 3 + [False] * 2


def test_prototypes_improve_on_unseen_classes():
    run("prototypes", "characters=100 width=16 episodes=300 eval_episodes=100 train_for=1ep dir=run")
    before, after = logged("test", "accuracy")
    assert after > before + 0.1
    parts = runpy.run_path(EXAMPLES / "prototypes.py")["Prototypes"](characters=20).build_data()

    class Rows(ls.Trainer):
        part: str
        batch_size = 400

        def build_data(self):
            return {"train": parts[self.part]}

    train, test = (set(ls.batch(Rows(part=part), 0)["label"].tolist()) for part in ("train", "test"))
    assert test and not train & test


def test_gpt2_lowers_perplexity_and_loads_with_from_pretrained():
    transformers = pytest.importorskip("transformers")
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *"Ġabcdefghijklmnopqrstuvwxyz"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("tiny")
    config = transformers.GPT2Config(vocab_size=28, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    Path("text.txt").write_text("\n\n".join("ab " * a + "cde " * c for a in range(5, 15) for c in range(5, 15)))
    run("finetune_gpt2", "pretrained=tiny text=text.txt lr=1e-2 dir=run")
    run("finetune_gpt2", "export dir=run out=tuned")

    before, *_, after = logged("val", "perplexity")
    assert before == pytest.approx(28, rel=0.2) and after < before / 3
    assert after == pytest.approx(math.exp(ls.Run("run").metrics["loss"]))
    tuned = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    tokens = transformers.AutoTokenizer.from_pretrained("tiny")("ab " * 8 + "cde " * 8, return_tensors="pt").input_ids
    assert tuned(tokens, labels=tokens).loss.exp() < before / 3


def test_diffusion_shows_pictures_in_tensorboard(clothes):
    run("diffusion", f"fashion={clothes} width=8 batch_size=14 train_for=560sample eval_every=280sample dir=run")
    first, last = logged("val", "loss")
    assert last < first
    boards = {file.parent for file in Path("run/tensorboard").rglob("events.*")}
    boards = [EventAccumulator(str(board), {"images": 0}).Reload() for board in boards]
    pictures = [event for board in boards for tag in board.Tags()["images"] for event in board.Images(tag)]
    assert [picture.step for picture in pictures] == [20, 40]
    first, last = (np.asarray(PIL.Image.open(io.BytesIO(picture.encoded_image_string))) for picture in pictures)
    assert first.shape == (280, 280) and (first != last).any()


def test_segmentation_learns_masks_and_predicts_for_pictures_alone():
    shapes = runpy.run_path(EXAMPLES / "segmentation.py")
    shapes["draw_shapes"](Path("shapes"), 40)
    trainer = shapes["Shapes"](folder="shapes", width=8, batch_size=4, lr=0.02, train_for="8ep", eval_every="8ep")
    trained = ls.fit(trainer)
    shutil.copytree("shapes/images", "new/images")
    ls.predict(trainer, trained, "new", "masks", columns=["path"])

    table = pq.read_table("masks").to_pydict()
    said = np.array(table["mask"])
    true = np.stack([PIL.Image.open(Path("shapes/masks", path).with_suffix(".png")) for path in table["path"]])
    dice = np.mean([2 * ((said == c) & (true == c)).sum() / ((said == c).sum() + (true == c).sum()) for c in (1, 2)])
    assert dice > 0.3 and ls.evaluate(trainer, trained, "shapes")["dice"] == pytest.approx(dice)
    with pytest.raises(ls.Refused, match="no column 'label' for the targets"):
        ls.evaluate(trainer, trained, "new")


def test_retrieval_beats_chance_and_exports_what_it_predicts():
    trainer = runpy.run_path(EXAMPLES / "retrieval.py", run_name="retrieval")["Retrieval"](
        train_for="7ep", eval_every="7ep"
    )
    trained = ls.fit(trainer, dir="run")
    before, after = logged("test", "recall_at_10")
    assert before < 0.02 and after > 0.06

    ls.predict(trainer, trained, {"user": ["user-7", "nobody"]}, "found")
    users = torch.tensor([trained.classes["user"].index(name) for name in ("user-7", "new user")])
    best = ls.load_model(ls.export(trainer, trained, "top.pt"))(users)["best"]
    assert pq.read_table("found")["items"].to_pylist() == np.array(trained.classes["item"])[best].tolist()


def test_the_notebook_resumes_on_two_workers_predicts_and_exports(monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(EXAMPLES / "churn.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=200).execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert "Resuming from step 51" in printed and "on 2 CPU workers" in printed
    assert "('categories', 'tensor(int64)')" in printed
    assert json.loads(Path("runs/churn/result.json").read_text())["metrics"]["accuracy"] > 0.85
    predicted = pq.read_table("predictions").to_pydict()
    assert "Graz" in predicted["City"] and np.isfinite(predicted["probabilities"]).all()
