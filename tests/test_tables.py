"""Tables with gaps and categories, and new files that spell them in another way."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from samples import lists, save, stored_rows, trainer_of

import lockstep as ls
from lockstep.datasets import fitted
from lockstep.datasets.arrays import Arrays

NAN = math.nan


@pytest.mark.parametrize(("missing", "gap"), [("mean", 0), ("keep", NAN)])
def test_gaps_count_in_neither_mean_nor_deviation(missing, gap):
    train = ls.read(save("a.csv", "id;age\n1;10\n2;\n3;30,0\n"), fill={"age": NAN}).standardize("age", missing=missing)
    sets = {"train": train, "val": {"age": [NAN, 40.0]}}
    np.testing.assert_array_equal(lists(sets)["age"], [-1, gap, 1])
    np.testing.assert_array_equal(lists(sets, "val")["age"], [gap, 2])


def test_scales_with_gaps_merge_over_blocks_in_which_a_feature_is_absent():
    values = np.random.default_rng(0).normal(5, 3, (300, 2))
    values[:150, 0] = values[::7, 1] = NAN
    source = Arrays({"x": values})
    source.row_bytes = 1 << 14
    scale = fitted._scales({"x": "mean"}, source)["x"]
    np.testing.assert_allclose([scale["mean"], scale["std"]], [np.nanmean(values, 0), np.nanstd(values, 0)])


def test_a_resume_notices_another_treatment_of_gaps():
    def fit(missing):
        data = ls.data({"x": [[1.0], [2.0]], "y": [1.0, 2.0]}).standardize("x", missing=missing)
        base = type("Line", (ls.Supervised,), {"build_model": lambda self: torch.nn.Linear(1, 1)})
        ls.fit(trainer_of(data, base, train_for="1step"), dir="run")

    fit("mean")
    with pytest.raises(ls.Refused, match="'train' data"):
        fit("keep")


def test_a_rewritten_file_is_not_shared_by_runs_with_other_scales():
    pq.write_table(pa.table({"x": np.zeros(100)}), "val.parquet")
    for mean in (1.0, 5.0):
        train = ls.data({"x": [mean - 1, mean + 1]}).standardize("x")
        assert set(lists({"train": train, "val": ls.read("val.parquet", window=10)}, "val")["x"]) == {-mean}


@pytest.mark.parametrize("unknown", [None, "other"])
@pytest.mark.parametrize(
    ("train", "new", "indices"),
    [
        ("007 12 A1", lambda: ls.read(save("new.csv", "code\n12\n")), [1]),
        ("3 12", lambda: {"code": ["12", "3"]}, [1, 0]),
        ("3 12", lambda: {"code": [12.0]}, [1]),
        ("Bonn Köln", lambda: {"code": ["Ko\u0308ln", "Bonn "]}, [1, 0]),
        ("FALSE TRUE maybe", lambda: ls.read(save("new.csv", "code\nTrue\n")), [1]),
        (" 12 A1", lambda: {"code": [None, "A1"]}, [0, 2]),
        (" 12 A1", lambda: ls.read(save("new.csv", "id,code\n1,\n2,12\n"), fill={"code": NAN}), [0, 1]),
    ],
)
def test_a_category_keeps_its_index_in_a_file_that_gives_it_another_type(train, new, indices, unknown):
    data = ls.read(
        save("a.csv", "id,code\n" + "".join(f"1,{code}\n" for code in train.split(" "))),
        types={"code": int if train == "3 12" else str},
    )
    assert lists({"train": data.encode("code", unknown=unknown), "val": new()}, "val")["code"] == indices


def test_a_gap_among_whole_numbers_is_a_category():
    data = ls.read(save("a.csv", "id,zone\n1,7.0\n2,\n3,2.0\n"), fill={"zone": NAN}).encode("zone")
    assert lists(data)["zone"] == [1, 2, 0]


def test_rare_values_train_the_index_of_unknown_ones():
    data = ls.data({"city": list("bbcaad")}).encode("city", unknown="other", min_rows=2)
    assert lists(data)["city"] == [1, 1, 2, 0, 0, 2]


def test_given_classes_keep_their_order_and_need_no_training_row():
    sets = {"train": ls.data({"item": [5, 9]}).encode("item", classes=np.array([9, 7, 5])), "val": {"item": [7]}}
    assert (lists(sets)["item"], lists(sets, "val")["item"]) == ([2, 0], [1])


def test_values_are_those_stored_of_the_rows_that_are_left():
    data = ls.data({"n": [1, 2, 3], "name": ["a", None, "c"], "x": [[1, 2]] * 3}).standardize("n").first(2)
    assert (data.values("n"), data.values("name")) == ([1, 2], ["a", None])
    assert torch.stack(data.values("x")).tolist() == [[1, 2]] * 2


@pytest.mark.parametrize(("embeds", "dtype"), [(True, torch.int64), (False, torch.float32)])
def test_codes_side_by_side_are_indices_for_a_model_with_an_embedding(embeds, dtype):
    given = []

    class Codes(ls.Classification):
        inputs = (["a", "b"],)

        def build_model(self):
            model = torch.nn.EmbeddingBag(2, 2) if embeds else torch.nn.Linear(2, 2)
            model.register_forward_pre_hook(lambda _, arguments: given.append(arguments[0].dtype))
            return model

    data = ls.data({"a": list("xy"), "b": list("vu"), "label": [0, 1]}).encode("a", "b")
    ls.fit(trainer_of(data, Codes, train_for="1step"))
    assert set(given) == {dtype}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ls.read(save("a.csv", "a,b,c\n1,2,3\n4,,\n")), r"'b' has missing .* missing='mean'.*either: \['c'\]"),
        (lambda: ls.read(save("a.csv", "a,b\n")).encode("a"), r"no rows to \.encode"),
        (lambda: ls.data({"x": [1.0, NAN]}).standardize("x"), r"write \.standardize\('x', missing='mean'\)"),
        (lambda: ls.data({"x": [1.0, math.inf]}).standardize("x", missing="mean"), "Correct infinite values"),
        (lambda: ls.data({"x": [NAN, NAN]}).standardize("x", missing="mean"), "only gaps"),
        (lambda: ls.data({"x": [1.0]}).standardize("x", missing=0), "Give 'mean' or 'keep'"),
        (lambda: ls.data({"x": [1.0, 1.5]}).encode("x"), "Encode text or whole numbers"),
        (lambda: ls.data({"x": [1e19]}).encode("x"), "Encode text or whole numbers"),
        (lambda: ls.data({"x": ["a"]}).encode("x", min_rows=2), "unknown="),
        (lambda: ls.data({"x": ["a"]}).encode("x", classes=["b"]), "'a', which is not among its classes"),
        (lambda: ls.data({"x": ["a"]}).encode("x", classes=["a", "a"]), "Give each once"),
        (lambda: ls.data({"x": ["a"]}).encode("x", classes={"a", "b"}), "Give a list"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(ls.Refused, match=message):
        stored_rows(make)
