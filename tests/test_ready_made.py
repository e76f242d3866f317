"""Supervised, Classification, Masked and Sequence, each against a plain loop and on uneven workers."""

import io

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn import metrics as reference
from torch import nn
from torchmetrics import MeanSquaredError
from torchmetrics.classification import BinaryAUROC, MultilabelAUROC
from toys import assert_close, assert_same_run, by_hand, fit_here, here, shown, stop_and_resume, values

import lockstep as ls
from lockstep.trainers.kinds.confusion import ConfusionMatrix


def people(count, seed):
    random = np.random.RandomState(seed)
    a, b = random.randn(count, 4), random.randn(count, 2)
    columns = {"a": a, "b": b, "age": a.sum(1), "kind": a[:, :3].argmax(1), "flags": a[:, :3] > 0}
    return columns | {"age_mask": random.rand(count) < 0.3, "kind_mask": random.rand(count) < 0.7}


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.age, self.kind = nn.Linear(6, 8), nn.Linear(8, 1), nn.Linear(8, 3)
        self.double()

    def forward(self, a, b):
        hidden = self.trunk(torch.cat([a, b], 1)).tanh()
        return self.age(hidden), self.kind(hidden)


class People:
    def build_data(self):
        return {"train": people(50, 0), "val": people(23, 1)}

    def build_model(self):
        return Heads()


SMALL = {"train_for": "2ep", "batch_size": 12, "lr": 0.02}
TWO = {"inputs": ["a", "b"], "targets": {"age": ls.Target("mae", weight=0.3), "kind": ls.Target()}, **SMALL}


class Two(People, ls.Supervised):
    pass


class TwoMasked(People, ls.Masked):
    def build_data(self):
        sets = super().build_data()
        return {name: data | {"age": np.where(data["age_mask"], data["age"], np.nan)} for name, data in sets.items()}


def two_losses(model, batch, masked):
    age, kind = model(batch["a"], batch["b"])
    old, some = (batch["age_mask"], batch["kind_mask"]) if masked else (slice(None),) * 2
    losses = F.l1_loss(age[old, 0], batch["age"][old]), F.cross_entropy(kind[some], batch["kind"][some])
    return [torch.tensor(0.0) if loss.isnan() else loss for loss in losses]


def as_batch(columns):
    return {name: torch.as_tensor(column) for name, column in columns.items()}


@pytest.mark.parametrize("cls", [Two, TwoMasked])
@pytest.mark.parametrize("micro_batch", [12, 2])
def test_several_outputs_train_as_in_a_plain_loop_and_are_logged_apart(cls, micro_batch):
    def total(model, batch):
        age, kind = two_losses(model, batch, cls is TwoMasked)
        return 0.3 * age + kind + 0 * sum(p.sum() for p in model.parameters())

    model = by_hand(cls(**TWO), 10, total)
    run = fit_here(cls(**TWO, micro_batch=micro_batch))
    assert_close(run.latest.weights(), model.state_dict())
    age, kind = (loss.item() for loss in two_losses(model, as_batch(people(23, 1)), cls is TwoMasked))
    assert run.metrics.keys() == {"loss", "age_loss", "age_mae", "age_mse", "kind_loss", "kind_accuracy"}
    assert [run.metrics[name] for name in ("age_loss", "kind_loss", "loss")] == pytest.approx(
        [age, kind, 0.3 * age + kind]
    )


@pytest.mark.parametrize("micro_batch", [2, 4, 5, 12])
def test_masked_losses_on_uneven_and_idle_workers(fit_on_three, micro_batch):
    assert_same_run(fit_on_three(TwoMasked(**TWO, micro_batch=micro_batch)), fit_here(TwoMasked(**TWO)), 1e-10)


def test_a_masked_run_resumes_bit_for_bit():
    assert_same_run(stop_and_resume(TwoMasked, 6, **TWO, micro_batch=4), fit_here(TwoMasked(**TWO, micro_batch=4)))


@pytest.mark.parametrize("loss", ["mse", F.smooth_l1_loss])
def test_a_batch_with_every_target_masked_adds_nothing(loss):
    class Mostly(ls.Masked):
        def build_data(self):
            x = np.arange(8.0)[:, None]
            return {"train": ls.data({"x": x, "y": np.where(x < 2, 1.0, np.nan), "mask": x[:, 0] < 2}).in_order()}

        def build_model(self):
            return nn.Linear(1, 1)

        def build_optimizer(self, model):
            return torch.optim.SGD(model.parameters(), 0.1)

    fields = {"batch_size": 4, "micro_batch": 2, "loss": loss}
    run = fit_here(Mostly(train_for="2step", **fields), log_every="1step")
    assert_close(run.latest.weights(), fit_here(Mostly(train_for="1step", **fields)).latest.weights(), 0)
    assert np.isfinite(run.history["value"]).all()
    assert not values(run, "train", "skipped")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"targets": "age"}, r"returned 2 outputs, and there is 1 target"),
        ({"targets": ["age", "kind", "flags"]}, r"2 outputs, and there are 3 targets"),
        ({"targets": ["kind", "age"]}, r"shape \[12, 1\], and the target \[12\].*loss='mse'"),
        ({"targets": ["age", "flags"], "loss": "msee"}, "Did you mean 'mse'"),
        ({"targets": ["b", "kind"]}, r"shape \[12, 1\], and the target \[12, 2\]"),
        ({"targets": ["agee", "kind"]}, "no column 'agee' for the targets. Did you mean 'age'"),
        ({"inputs": None}, "Which of the columns .* does the model take"),
        ({"targets": None}, "is to be predicted"),
        ({"targets": {"age": {"los": "mse"}}}, "targets=.* is not valid"),
        ({"targets": {"age": {"loss": nn.MSELoss(reduction="sum")}, "kind": {}}}, "reduction='sum'"),
        ({"metrics": ["top5"]}, "The loss of 'age' has no metric 'top5'"),
    ],
)
def test_what_does_not_fit_is_refused(fields, message):
    with pytest.raises(ls.Refused, match=message):
        fit_here(Two(**TWO | fields))


def test_a_target_with_no_mask_is_refused():
    with pytest.raises(ls.Refused, match="'flags' has no mask"):
        fit_here(TwoMasked(**TWO | {"targets": ["age", "flags"]}))


class Kinds(People, ls.Classification):
    inputs = "a"
    targets = "kind"

    def build_model(self):
        return nn.Linear(4, 3).double()


@pytest.mark.parametrize(
    "fields",
    [
        {"class_weights": [5, 1, 0.2], "label_smoothing": 0.1},
        {"loss": nn.CrossEntropyLoss(torch.tensor([5, 1, 0.2], dtype=torch.float64), label_smoothing=0.1)},
    ],
)
def test_class_weights_and_smoothing_are_exact_under_accumulation(fit_on_three, fields):
    loss = nn.CrossEntropyLoss(torch.tensor([5, 1, 0.2], dtype=torch.float64), label_smoothing=0.1)
    model = by_hand(Kinds(**SMALL), 10, lambda model, batch: loss(model(batch["a"]), batch["kind"]))
    run = fit_on_three(Kinds(**SMALL, **fields, micro_batch=3))
    assert_close(run.latest.weights(), model.state_dict())
    val = as_batch(people(23, 1))
    assert run.metrics["loss"] == pytest.approx(loss(model(val["a"]), val["kind"]).item())


def test_top_5_with_3_classes_and_with_20():
    assert fit_here(Kinds(**SMALL)).metrics["top5"] == 1

    class Many(ls.Classification):
        def build_data(self):
            self.x, self.y = torch.randn(200, 20), torch.randint(20, (200,))
            return dict.fromkeys(["train", "val"], torch.utils.data.TensorDataset(self.x, self.y))

        def build_model(self):
            layer = nn.Linear(20, 20, bias=False)
            nn.init.eye_(layer.weight)
            return layer

        def summarize(self, split, results):
            return {
                f"expected{k}": reference.top_k_accuracy_score(self.y, self.x, k=k, labels=range(20)) for k in (1, 5)
            }

    found = fit_here(Many(lr=0, train_for="1ep")).metrics
    assert (found["accuracy"], found["top5"]) == pytest.approx((found["expected1"], found["expected5"]))


def test_multilabel_metrics_are_those_of_the_whole_set(fit_on_three):
    trainer = Kinds(**SMALL, targets="flags", multilabel=True, threshold=0.4, class_names=list("xyz"), micro_batch=2)
    run = fit_on_three(trainer)
    model = by_hand(trainer, 10, lambda m, b: F.binary_cross_entropy_with_logits(m(b["a"]), b["flags"].double()))
    assert_close(run.latest.weights(), model.state_dict())
    val = as_batch(people(23, 1))
    said = model(val["a"]).sigmoid() > 0.4
    expected = reference.precision_recall_fscore_support(val["flags"], said, average="micro")[:3]
    assert [run.metrics[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)
    here(ls.predict, trainer, run.latest, {"a": val["a"]}, "out")
    assert pq.read_table("out")["class"].to_pylist() == [
        [n for n, f in zip("xyz", row, strict=True) if f] for row in said
    ]


def test_a_torchmetrics_object_gets_probabilities(fit_on_three):
    class Binary(Kinds):
        def build_data(self):
            return {name: data | {"kind": data["kind"] % 2} for name, data in super().build_data().items()}

        def build_model(self):
            return nn.Linear(4, 2).double()

    run = fit_on_three(Binary(**SMALL, metrics=[BinaryAUROC()], monitor="auroc:max", micro_batch=2))
    val, weights = people(23, 1), run.latest.weights()
    scores = F.linear(torch.tensor(val["a"]), weights["weight"], weights["bias"]).softmax(1)[:, 1]
    assert run.metrics["auroc"] == pytest.approx(reference.roc_auc_score(val["kind"] % 2, scores))


def test_the_confusion_matrix_is_in_tensorboard():
    run = fit_here(Kinds(**SMALL, class_names=["cat", "<b>dog</b>", "ü\n"]))
    pictures = shown(run, "images")["val/confusion"]
    assert [picture.step for picture in pictures] == [5, 10]
    assert Image.open(io.BytesIO(pictures[0].encoded_image_string)).size == (pictures[0].width, pictures[0].height)
    pairs = torch.tensor([[0, 0], [0, 2], [0, 2], [1, 1], [-100, 1]])
    assert ConfusionMatrix(pairs, None).counts.tolist() == [[1, 0, 2], [0, 1, 0], [0, 0, 0]]
    assert Image.open(io.BytesIO(ConfusionMatrix(torch.tensor([[0, 20_000]]), None).data)).size == (1000, 1000)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"class_names": ["a", "b"]}, "2 names, and the model gives 3"), ({"class_weights": [1]}, "1 entries")],
)
def test_the_number_of_classes_must_agree(fields, message):
    with pytest.raises(ls.Refused, match=message):
        fit_here(Kinds(**SMALL, **fields))


class Frames(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 4, batch_first=True, bidirectional=True), nn.Linear(8, outputs)
        self.double()

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True, total_length=x.shape[1])[0])


def sequences(count, seed, classes):
    random = np.random.RandomState(seed)
    x = [random.randn(length, 2) for length in random.randint(1, 9, count)]
    return {"x": x, "y": [row.argmax(1) if classes else row.sum(1) for row in x]}


class Tagger(ls.Sequence):
    is_classes: bool = False
    padded_to: int = 0

    def build_data(self):
        sets = {"train": sequences(30, 0, self.is_classes), "val": sequences(11, 1, self.is_classes)}
        if not self.padded_to:
            return {name: ls.data(data).pad("x", "y") for name, data in sets.items()}

        def padded(rows):
            return np.stack(
                [np.concatenate([r, np.ones((self.padded_to - len(r), *r.shape[1:]), r.dtype)]) for r in rows]
            )

        return {n: {"x": padded(d["x"]), "y": padded(d["y"]), "lengths": [*map(len, d["x"])]} for n, d in sets.items()}

    def build_model(self):
        return Frames(2 if self.is_classes else 1)


@pytest.mark.parametrize("is_classes", [False, True])
def test_padding_counts_in_neither_loss_nor_metric(fit_on_three, is_classes):
    def unpadded(model, x, y):
        outputs = torch.cat([model(torch.as_tensor(row)[None], torch.tensor([len(row)]))[0] for row in x])
        return outputs if is_classes else outputs[:, 0], torch.cat(list(map(torch.as_tensor, y)))

    def loss_of(model, batch):
        x, y = ([row[:n] for row, n in zip(batch[name], batch["x_lengths"], strict=True)] for name in "xy")
        return (F.cross_entropy if is_classes else F.mse_loss)(*unpadded(model, x, y))

    fields = {"is_classes": is_classes, **SMALL}
    run, model = fit_here(Tagger(**fields)), by_hand(Tagger(**fields), 6, loss_of)
    assert_close(run.latest.weights(), model.state_dict())
    outputs, y = unpadded(model, *sequences(11, 1, is_classes).values())
    if is_classes:
        assert run.metrics["accuracy"] == pytest.approx((outputs.argmax(1) == y).double().mean().item())
    else:
        assert [run.metrics["mae"], run.metrics["mse"]] == pytest.approx(
            [F.l1_loss(outputs, y).item(), F.mse_loss(outputs, y).item()]
        )
    assert_same_run(fit_here(Tagger(**fields, padded_to=20)), run, 1e-10)
    assert_same_run(fit_on_three(Tagger(**fields, micro_batch=3)), run, 1e-10)


def test_sequences_are_predicted_without_their_padding():
    run = fit_here(Tagger(**SMALL, is_classes=True))
    for number, x in enumerate([sequences(9, 5, True)["x"], [np.ones((3, 2))] * 2]):
        here(ls.predict, Tagger, run, {"x": x}, f"out{number}")
        table = pq.read_table(f"out{number}")
        assert [len(row) for row in table["prediction"].to_pylist()] == [len(row) for row in x]
        assert [np.shape(row) for row in table["probabilities"].to_pylist()] == [(len(row), 2) for row in x]


def test_predictions_of_a_standardized_target_are_in_its_own_units():
    class Price(ls.Supervised):
        inputs = [["rooms", "floor"]]  # noqa: RUF012
        targets = "price"

        def build_data(self):
            rooms, floor = np.random.randint(1, 6, (2, 200))
            return {
                "train": ls.data({"rooms": rooms, "floor": floor, "price": 1e5 * rooms}).standardize("rooms", "price")
            }

        def build_model(self):
            return nn.Linear(2, 1)

    run = fit_here(Price(lr=0.05, train_for="200ep", eval_every="200ep"))
    here(ls.predict, Price(), run, {"rooms": [2, 4], "floor": [1, 1]}, "out", columns=["rooms"])
    assert pq.read_table("out").to_pydict() == {"rooms": [2, 4], "prediction": pytest.approx([2e5, 4e5], rel=0.02)}


def own_entropy(logits, y):
    return F.binary_cross_entropy_with_logits(logits, y.double())


@pytest.mark.parametrize("loss", [nn.BCEWithLogitsLoss(), "binary_cross_entropy", own_entropy])
def test_a_classifier_keeps_its_metrics_under_another_loss(loss):
    fields = {**SMALL, "targets": "flags", "multilabel": True, "metrics": [MultilabelAUROC(3)], "micro_batch": 2}
    run = fit_here(Kinds(**fields, loss=loss))
    assert run.metrics == pytest.approx(fit_here(Kinds(**fields)).metrics)


def test_a_metric_that_would_guess_is_refused():
    class Plain(People, ls.Supervised):
        build_model = Kinds.build_model

    for metric, message in [("accuracy", "one class in many"), (MultilabelAUROC(3), "would guess")]:
        with pytest.raises(ls.Refused, match=message):
            fit_here(Plain(inputs="a", targets="flags", loss=own_entropy, metrics=[metric]))


def test_a_score_is_exact_when_the_first_ranks_have_nothing_that_counts(fit_on_three):
    class Last(TwoMasked):
        def build_data(self):
            sets = People.build_data(self)
            return sets | {"val": sets["val"] | {"age_mask": np.arange(23) > 19}}

    targets = {"age": ls.Target(metrics={"mse": "mse", "theirs": MeanSquaredError()}), "kind": ls.Target()}
    found = fit_on_three(Last(**TWO | {"targets": targets})).metrics
    assert found["age_theirs"] == pytest.approx(found["age_mse"])


def test_segmentation_has_its_classes_second_even_in_a_cube():
    class Segments(ls.Classification):
        def build_data(self):
            x = torch.randn(20, 4, 4, 4)
            return dict.fromkeys(["train", "val"], ls.data({"x": x.bfloat16().float(), "y": x.bfloat16().argmax(1)}))

        def build_model(self):
            layer = nn.Conv2d(4, 4, 1, bias=False)
            nn.init.dirac_(layer.weight)
            return layer.bfloat16()

    assert fit_here(Segments(lr=0, train_for="1ep", class_weights=[1, 2, 3, 4])).metrics["accuracy"] == 1


class Pooling(nn.Linear):
    def forward(self, speaker, x, lengths):
        return super().forward(x.sum(1) / lengths[:, None]) + speaker


def test_a_vector_for_the_whole_sequence_is_never_taken_for_frames():
    class Whole(ls.Supervised):
        inputs = ["speaker", "x"]  # noqa: RUF012

        def build_data(self):
            data = {"x": sequences(60, 0, False)["x"], "speaker": np.ones((60, 6)), "y": np.random.randn(60, 6)}
            self.means, self.y = np.array([row.mean(0) for row in data["x"]]), data["y"]
            return {"train": data, "val": data}

        def build_model(self):
            return Pooling(2, 6).double()

        def summarize(self, split, results):
            torch.manual_seed(0)
            layer = nn.Linear(2, 6).double()
            return {"expected": F.mse_loss(layer(torch.tensor(self.means)) + 1, torch.tensor(self.y))}

    run = fit_here(Whole(lr=0, train_for="1step", micro_batch=2))
    assert run.metrics["loss"] == pytest.approx(run.metrics["expected"])
    here(ls.predict, Whole(), run, "val", "out")
    assert np.shape(pq.read_table("out")["prediction"].to_pylist()) == (60, 6)
    with pytest.raises(ls.Refused, match=r"use ls\.Supervised"):
        fit_here(type("Framed", (Whole, ls.Sequence), {})(train_for="1ep", micro_batch=2))


def test_lengths_in_a_tuple_reach_the_loss():
    class Tuples(Tagger):
        def build_data(self):
            sets = super().build_data().items()
            return {
                n: torch.utils.data.TensorDataset(*(torch.tensor(d[c]) for c in ("x", "lengths", "y"))) for n, d in sets
            }

    assert_same_run(fit_here(Tuples(**SMALL, padded_to=9)), fit_here(Tagger(**SMALL)), 1e-10)


def test_hugging_face_models_get_their_columns_by_name():
    transformers = pytest.importorskip("transformers")

    class Texts(ls.Classification):
        padded_to: int = 5

        def build_data(self):
            mask = (torch.arange(self.padded_to) < torch.randint(1, 6, (20, 1))).long()
            tokens = F.pad(torch.randint(1, 9, (20, 5)), (0, self.padded_to - 5)) * mask
            data = {"token_type_ids": mask, "input_ids": tokens, "attention_mask": mask, "labels": tokens[:, 0] % 2}
            return {"train": data, "val": data}

        def build_model(self):
            sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
            config = transformers.BertConfig(vocab_size=9, initializer_range=1.0, **sizes)
            return transformers.BertForSequenceClassification(config).double()

    first, second = (fit_here(Texts(padded_to=length, lr=0, train_for="1ep")).metrics for length in (5, 15))
    assert first == pytest.approx(second)

    class Copying(ls.Sequence):
        def build_data(self):
            return {"train": dict.fromkeys(["input_ids", "labels"], torch.randint(9, (20, 5)))}

        def build_model(self):
            return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1))

    with pytest.raises(ls.Refused, match="shifts nothing"):
        fit_here(Copying())


def test_a_later_run_keeps_its_own_class_weights():
    def weighted(*weights):
        return nn.CrossEntropyLoss(torch.tensor(weights, dtype=torch.float64))

    first = fit_here(Kinds(**SMALL, loss=weighted(1, 1, 1))).latest
    expected = here(ls.evaluate, Kinds(loss=weighted(1, 1, 1)), first, loss=None, class_weights=[9, 1, 1])
    still = SMALL | {"lr": 0, "train_for": "3ep", "loss": weighted(9, 1, 1)}
    assert fit_here(Kinds(**still), fork=first).metrics == fit_here(Kinds(**still, init_from=first)).metrics == expected
    assert expected["loss"] != first.metrics["loss"]


def test_a_micro_batch_of_single_frames_is_still_a_sequence():
    class Short(ls.Sequence):
        def build_data(self):
            data = {"x": [np.ones((1, 2)), np.ones((3, 2))], "y": [np.full(1, np.nan), np.zeros(3)]}
            return dict.fromkeys(["train", "val"], ls.data(data | {"y_mask": [[False], [True] * 3]}))

        def build_model(self):
            return nn.Sequential(nn.Linear(2, 1), nn.Flatten(1))

    run = fit_here(Short(micro_batch=1))
    assert np.isfinite(run.metrics["loss"])
    here(ls.predict, Short(), run, "val", "out")
    assert [len(row) for row in pq.read_table("out")["prediction"].to_pylist()] == [1, 3]


def fixed(base, data, model):
    """A Trainer that trains and evaluates on the same rows."""
    methods = {"build_data": lambda _: {"train": data, "val": data}, "build_model": lambda _: model().double()}
    return type("Fixed", (base,), methods)


def mean_entropy(logits, y):
    return F.cross_entropy(logits, y)


def each_entropy(logits, y):
    return F.cross_entropy(logits, y, reduction="none")


@pytest.mark.parametrize("loss", [mean_entropy, each_entropy])
def test_a_loss_function_does_not_count_ignored_labels(loss):
    data = {"x": people(8, 0)["a"], "y": np.array([0, 1, 2, -100, -100, -100, -100, 2])}
    cls = fixed(ls.Classification, data, lambda: nn.Linear(4, 3))
    assert_same_run(fit_here(cls(loss=loss, micro_batch=2)), fit_here(cls()), 1e-10)


@pytest.mark.parametrize("padding", [{"x_lengths": [2] * 8, "y": [[1, 0, 9]] * 8}, {"y": np.int8([[1, 0, -100]] * 8)}])
def test_other_signs_of_padding_are_heeded(padding):
    def losses(data):
        return fit_here(fixed(ls.Sequence, data, lambda: nn.Linear(2, 1))(loss="binary_cross_entropy")).metrics

    assert losses({"x": np.ones((8, 3, 2)), **padding}) == pytest.approx(
        losses({"x": np.ones((8, 2, 2)), "y": [[1, 0]] * 8})
    )


def test_new_data_of_another_dtype_is_taken_as_the_training_data_was():
    data = {"x": np.arange(8.0)[:, None], "y": np.arange(8) > 3}
    cls = fixed(ls.Supervised, data, lambda: nn.Linear(1, 1))
    run = fit_here(cls())
    assert (
        here(ls.evaluate, cls(), run.latest, {"x": data["x"].astype(int), "y": data["y"].astype(float)}) == run.metrics
    )


def test_weights_of_flags_in_pictures_follow_the_channels():
    x = torch.randn(4, 3, 3, 3, dtype=torch.float64)
    run = fit_here(
        fixed(ls.Classification, {"x": x, "y": x > 0.5}, lambda: nn.PReLU(init=1))(
            multilabel=True, class_weights=[1, 5, 20], lr=0
        )
    )
    weights = torch.tensor([1, 5, 20.0]).view(3, 1, 1)
    assert run.metrics["loss"] == pytest.approx(
        F.binary_cross_entropy_with_logits(x, (x > 0.5).double(), pos_weight=weights).item()
    )
