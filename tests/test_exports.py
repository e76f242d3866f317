"""`ls.export`, and exported files as the model that is trained."""

import json
import warnings
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors
import torch
from torch import nn
from toys import Toy, assert_close, assert_same_run, fit_here, rows, stop_and_resume

import lockstep as ls

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit", "ignore:The given buffer is not writable", "ignore:TypedStorage"
)


class Named(ls.Classification):
    inputs = "x"
    train_for = "1ep"
    batch_size = 12

    def build_data(self):
        data = rows(50, 0)
        return ls.data(data | {"y": [str("abc"[i]) for i in data["y"]]}).standardize("x").encode("y").split(val=0.3)

    def build_model(self):
        return Toy(norm=True, dropout=0.5).build_model().float()


def reopened(name):
    """The file as a function, and its notes."""
    if name.endswith(".onnx"):
        session = onnxruntime.InferenceSession(name)
        notes = json.loads(session.get_modelmeta().custom_metadata_map["lockstep.json"])
        return lambda *x: torch.tensor(
            session.run(None, dict(zip(notes["inputs"], (t.numpy() for t in x), strict=True)))[0]
        ), notes
    extra = {"lockstep.json": ""}
    module = (
        torch.export.load(name, extra_files=extra).module()
        if name.endswith(".pt2")
        else torch.jit._serialization.load(name, _extra_files=extra)
    )
    return module, json.loads(extra["lockstep.json"])


def model_of(trainer, run):
    model = trainer.build_model().eval()
    model.load_state_dict(run.latest.weights())
    return model


@pytest.mark.parametrize(("name", "script"), [("m.onnx", False), ("m.pt2", False), ("m.pt", False), ("m.pt", True)])
def test_a_file_takes_any_batch_size_and_has_the_classes_and_scales(name, script):
    run = fit_here(Named())
    ls.export(Named(), run.latest, f"models/{name}", script=script)
    function, notes = reopened(f"models/{name}")
    for x in (torch.randn(1, 6), torch.randn(33, 6)):
        torch.testing.assert_close(function(x), model_of(Named(), run)(x))
    assert (notes["classes"], notes["scales"], notes["step"]) == ({"y": ["a", "b", "c"]}, run.scales, 3)
    assert [path.name for path in Path("models").iterdir()] == [name]
    if name == "m.onnx":
        assert onnx.load("models/m.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param
        assert b"site-packages" not in Path("models/m.onnx").read_bytes()


def test_safetensors_has_the_plain_state_dict_with_tied_weights():
    class Tied(Toy):
        def build_model(self):
            model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)).double()
            model[1].weight = model[0].weight
            return model

    run = fit_here(Tied())
    ls.export(Tied(), run.latest, "m.safetensors")
    with safetensors.safe_open("m.safetensors", "pt") as file:
        assert_close({name: file.get_tensor(name) for name in file.keys()}, run.latest.weights(), 0)  # noqa: SIM118
        assert json.loads(file.metadata()["lockstep.json"])["step"] == 15


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 3, batch_first=True)

    def forward(self, tokens, *, mask, scale=1.0):
        return {"logits": (self.lstm(self.embedding(tokens))[0] * mask[..., None]).sum(1) * scale, "cache": object()}


class Texts(ls.Trainer):
    train_for = "1step"

    def build_data(self):
        return {"train": ls.data({"tokens": [np.arange(1, 2 + i % 8) for i in range(30)]}).pad("tokens")}

    def build_model(self):
        return Pooled()

    def step(self, model, batch):
        return {"loss": model(batch["tokens"], mask=batch["tokens"] > 0, scale=2.0)["logits"].square()}


@pytest.mark.parametrize("name", ["m.onnx", "m.pt"])
def test_keywords_dicts_and_free_lengths(name):
    run = fit_here(Texts())
    function, notes = reopened(ls.export(Texts(), run, name))
    tokens = torch.randint(9, (2, 40))
    assert (notes["inputs"], notes["outputs"]) == (["tokens", "mask"], ["logits"])
    torch.testing.assert_close(
        function(tokens, tokens > 0), model_of(Texts(), run)(tokens, mask=tokens > 0, scale=2.0)["logits"]
    )


class Branching(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias) * (2 if x.shape[0] == 5 else 1)


@pytest.mark.parametrize("name", ["m.pt", "m.pt2"])
def test_a_file_whose_outputs_differ_is_not_written(name):
    trainer = type("Odd", (Toy,), {"build_model": lambda _: Branching(6, 3).double()})()
    run = fit_here(trainer)
    Path(name).write_text("an earlier file")
    with pytest.raises(ls.RunFailed, match=r"does not match the model|cannot be exported"):
        ls.export(trainer, run, name)
    assert Path(name).read_text() == "an earlier file"
    ls.export(trainer, run, "m.pt", script=True)


def test_a_model_that_is_never_called_whole_needs_an_example():
    class Parts(Toy):
        def step(self, model, batch):
            return super().step(lambda x: model[4](model[0](x).tanh()), batch)

    run = fit_here(Parts())
    with pytest.raises(ls.Refused, match="example="):
        ls.export(Parts(), run, "m.pt2")
    x = torch.randn(9, 6, dtype=torch.float64)
    torch.testing.assert_close(
        reopened(ls.export(Parts(), run.latest, "m.pt2", example=x[:1]))[0](x), model_of(Parts(), run)(x)
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.h5", {}, "names no format"),
        ("m.onnx", {"script": True}, "for TorchScript"),
        ("m", {}, "no save_pretrained"),
        ("runs", {}, "holds something else"),
    ],
)
def test_a_path_that_does_not_fit_is_refused(name, options, message):
    with pytest.raises(ls.Refused, match=message):
        ls.export(Toy(), fit_here(Toy(train_for="1step")), name, **options)


def save_whole(model, name):
    x = torch.randn(4, 6, dtype=torch.float64)
    if name == "scripted.pt":
        torch.jit._script.script(model).save(name)
    elif name == "package.pt":
        with torch.package.PackageExporter(name) as package:
            package.extern("**")
            package.save_pickle("net", "model.pkl", model)
    else:
        program = torch.export.export(model.eval(), (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
        torch.export.save(program, name)


class FromFile(Toy):
    file: str = ""

    def build_model(self):
        return ls.load_model(self.file)


@pytest.mark.parametrize("name", ["scripted.pt", "package.pt", "program.pt2"])
def test_a_whole_model_file_trains_as_the_model_does(fit_on_three, name):
    plain = Toy(norm=True, dropout=0.3, micro_batch=4)
    torch.manual_seed(0)
    save_whole(plain.build_model(), name)
    run, expected = fit_on_three(FromFile(file=name, micro_batch=4)), fit_here(plain)
    assert_close(*({n: w for n, w in r.latest.weights().items() if "num_batches" not in n} for r in (run, expected)))
    assert run.metrics == pytest.approx(expected.metrics)
    assert_same_run(stop_and_resume(FromFile, 7, file=name, micro_batch=4), run, 1e-10)
    ls.export(FromFile(), run, "again.pt2" if name.endswith("2") else "again.pt")


def test_a_file_that_cannot_be_trained_is_refused():
    x = torch.randn(4, 6, dtype=torch.float64)
    torch.jit._trace.trace(Toy(dropout=0.5).build_model(), x, check_trace=False).save("training.pt")
    torch.save(Toy().build_model().state_dict(), "weights.pt")
    zipfile.ZipFile("empty.pt", "w").close()
    for name, message in {
        "training.pt": "traced in training mode",
        "weights.pt": "use init_from",
        "empty.pt": "not a TorchScript",
        "no.pt": "cannot be opened",
    }.items():
        with pytest.raises(ls.Refused, match=message):
            ls.load_model(name)


def test_no_secret_reaches_a_run_or_an_export():
    class Secret(Toy):
        source: str = "s3://KEY:TOP/SECRET@bucket/data"

    run = fit_here(Secret(), dir="r")
    ls.export(Secret(), run, "r/m.safetensors")
    assert run.fields["source"] == "s3://...@bucket/data"
    assert not [path for path in Path("r").rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


def test_an_export_never_replaces_its_source_or_a_checkpoint():
    run = fit_here(Toy())
    torch.save(run.latest.weights(), "w.pt")
    for source, path in (("w.pt", "w.pt"), (run.latest, f"{run.checkpoints[0].path}/model.safetensors")):
        with pytest.raises(ls.Refused, match="Choose another path"):
            ls.export(Toy(), source, path)


class Scaled(nn.Linear):
    def forward(self, x, scale: float = 1.0):
        return nn.functional.linear(x, self.weight, self.bias) * scale


def test_an_argument_that_is_no_tensor_must_be_constant():
    class Scaling(Toy):
        varies: bool = False

        def build_model(self):
            return Scaled(6, 3).double()

        def step(self, model, batch):
            return super().step(lambda x: model(x, x.max().item() if self.varies else 2.0), batch)

    run = fit_here(Scaling())
    ls.export(Scaling(), run, "m.pt", script=True)
    with pytest.raises(ls.Refused, match="'scale' changes from batch to batch"):
        ls.export(Scaling(), run, "m.pt2", varies=True)


def test_dropout_in_attention_and_in_an_lstm_is_never_left_on():
    x = torch.randn(2, 3, 4)
    torch.export.save(torch.export.export(nn.TransformerEncoderLayer(4, 1, 4, 0.5, batch_first=True), (x,)), "m.pt2")
    model = ls.load_model("m.pt2")
    assert torch.equal(model.eval()(x), model(x))
    assert not torch.equal(model.train()(x), model(x))
    with warnings.catch_warnings(action="ignore"):
        torch.jit._trace.trace(nn.LSTM(4, 4, 2, dropout=0.5), x, check_trace=False).save("m.pt")
    with pytest.raises(ls.Refused, match="traced in training mode"):
        ls.load_model("m.pt")
