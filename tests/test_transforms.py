"""Splits, fitted scales and codes, padding, packing, sampling and mixing."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import epoch, flat, image_bytes, lists, save, stored_rows, toy
from toys import Toy, assert_close, fit_here, rows

import lockstep as ls
from lockstep.datasets import columns, partition, ragged
from lockstep.datasets.rows import column_of

PEOPLE = {"id": np.arange(200), "rare": np.arange(200) < 20, "group": [f"g{i // 5}" for i in range(200)]}


def ids(parts):
    return {name: lists(part)["id"] for name, part in parts.items()}


def test_splits_are_seeded_disjoint_and_whole():
    parts = ids(ls.data(PEOPLE).split(val=0.1, test=0.25))
    assert {name: len(own) for name, own in parts.items()} == {"train": 130, "val": 20, "test": 50}
    assert sorted(row for own in parts.values() for row in own) == list(range(200))
    assert parts == ids(ls.data(PEOPLE).split(val=0.1, test=0.25))
    assert parts != ids(ls.data(PEOPLE).split(val=0.1, test=0.25, seed=1))
    assert partition.deal(8, [0.5, 0.5], 7, None, None).tolist() == [1, 0, 0, 1, 1, 0, 1, 0]


@pytest.mark.parametrize("how", [{"stratify": "rare"}, {"group": "group"}, {"stratify": "rare", "group": "group"}])
def test_folds_by_stratum_and_by_group(how):
    folds = [ids(ls.data(PEOPLE).fold(index, 4, **how)) for index in range(4)]
    assert sorted(row for fold in folds for row in fold["val"]) == list(range(200))
    for fold in folds:
        assert sorted(fold["train"] + fold["val"]) == list(range(200)) and len(fold["val"]) == 50
        if "stratify" in how:
            assert sum(row < 20 for row in fold["val"]) == 5
        if "group" in how:
            assert not {row // 5 for row in fold["train"]} & {row // 5 for row in fold["val"]}


@given(st.lists(st.integers(0, 20), min_size=1, max_size=80), st.floats(0.05, 0.95), st.integers(0, 99))
def test_each_stratum_and_the_whole_are_within_a_row_of_their_share(strata, share, seed):
    strata = np.array(strata)
    chosen = partition.deal(len(strata), [1 - share, share], seed, strata, None)
    assert abs(chosen.sum() - share * len(strata)) <= 1
    assert np.abs(np.bincount(strata, chosen) - share * np.bincount(strata)).max() <= 1


def test_scales_and_codes_come_from_the_training_rows_and_are_stored(monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_BYTES", 64)
    table = {**rows(50, 0), "city": ["Oslo", "Bern", "Rome", "Oslo", "Bern"] * 10, "same": [0.1] * 50}
    table["x"] = table["x"] * 3 + 1e6
    pq.write_table(pa.table({**table, "x": list(table["x"])}), "a.parquet", row_group_size=7)

    class Tabular(Toy):
        def build_data(self):
            return ls.read("a.parquet").standardize("x", "same").encode("city").split(val=0.2)

        def step(self, model, batch):
            assert self.classes == {"city": ["Bern", "Oslo", "Rome"]} and batch["x"].dtype == torch.float32
            return super().step(model, {**batch, "x": batch["x"].double()})

    run = fit_here(Tabular())
    train, val = (stored_rows(Tabular().build_data, split) for split in ("train", "val"))
    raw = table["x"][train["id"]]
    np.testing.assert_allclose(run.scales["x"]["mean"], raw.mean(0), rtol=1e-12)
    np.testing.assert_allclose(run.scales["x"]["std"], raw.std(0), rtol=1e-9)
    np.testing.assert_allclose(val["x"], (table["x"][val["id"]] - raw.mean(0)) / raw.std(0), atol=1e-6)
    assert val["same"].abs().max() < 1e-9
    assert [run.classes["city"][code] for code in val["city"]] == [table["city"][row] for row in val["id"]]


def test_what_is_asked_of_the_training_data_is_done_to_every_split():
    train, val = ls.data({"c": ["b", "a"], "x": [1, 3]}), {"c": ["b", "z"], "x": [5, 5]}
    data = {"train": train.standardize("x").encode("c", unknown="other"), "val": val}
    assert lists(data, "val") == {"c": [1, 2], "x": [3, 3]}
    with pytest.raises(ls.Refused, match="'c' of the 'val' data has 'z', which no training row has"):
        lists({"train": train.encode("c"), "val": val})


def test_a_trainer_keeps_its_own_attribute_named_classes():
    class Own(Toy):
        classes: int = 3

        def build_model(self):
            return torch.nn.Linear(6, self.classes).double()

    assert fit_here(Own()).classes == {}


SEQUENCES = {"tokens": [[1, 2, 3], [], [4]], "labels": [[1, 1, 1], [], [2]], "frames": [[[1, 2]] * 2, [], [[3, 4]]]}


@pytest.mark.parametrize("how", ["dict", "parquet", "augmented", "streamed"])
def test_lists_are_padded_and_have_their_lengths(how, monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_BYTES", 1)
    pq.write_table(pa.table(SEQUENCES), "a.parquet", row_group_size=1)
    data = ls.data(SEQUENCES) if how == "dict" else ls.read("a.parquet", window=2 if how == "streamed" else None)
    assert lists((data.augment(dict) if how == "augmented" else data).pad(tokens=9)) == {
        "tokens": [[1, 2, 3], [9, 9, 9], [4, 9, 9]],
        "tokens_lengths": [3, 0, 1],
        "labels": [[1, 1, 1], [-100] * 3, [2, -100, -100]],
        "labels_lengths": [3, 0, 1],
        "frames": [[[1, 2], [1, 2]], [[0, 0], [0, 0]], [[3, 4], [0, 0]]],
        "frames_lengths": [2, 0, 1],
    }
    even = {"tokens": [[1], [2]]}
    assert lists({"train": data, "val": even}, "val") == {**even, "tokens_lengths": [1, 1]}


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=9), st.integers(1, 4))
def test_sequences_survive_any_cut_into_blocks(sequences, size):
    blocks = [{"t": column_of(sequences[at : at + size], "t")} for at in range(0, len(sequences), size)]
    joined = columns.join(blocks)
    assert [row.tolist() for row in ragged.split(*ragged.parts(joined["t"]))] == sequences
    whole, parts = columns.Checksum(), columns.Checksum()
    whole.add(joined)
    for block in blocks:
        parts.add(block)
    assert str(whole) == str(parts)


class Sequences(ls.Trainer):
    bare: bool = False
    train_for = "2ep"
    batch_size = 8

    def build_model(self):
        return torch.nn.Embedding(10, 1).double()

    def step(self, model, batch):
        values = model(batch["t"]) ** 2
        mask = torch.arange(values.shape[1]) < batch["t_lengths"][:, None]
        return {"loss": values.mean() if self.bare else ls.Mean.of(values, mask=mask)}


def test_padding_changes_no_weight_and_a_bare_loss_on_it_is_refused():
    data = ls.data({"t": [[i % 10] * (1 + i % 7) for i in range(30)]}).group_by_length("t")
    one, other = (fit_here(toy(data, Sequences, micro_batch=size)).latest.weights() for size in (8, 1))
    assert_close(one, other)
    for padded in (data, data.augment(dict), ls.data({"t": [[1, 2, 3]]}).pack("t", length=2)):
        with pytest.raises(ls.Refused, match="The batch is padded"):
            fit_here(toy(padded, Sequences, bare=True))


def test_detection_targets_are_a_list_of_dicts_of_tensors():
    kind = pa.struct({"boxes": pa.list_(pa.list_(pa.float32(), 4)), "labels": pa.list_(pa.int64()), "id": pa.int64()})
    targets = [{"boxes": [[0, 0, 1, 1]], "labels": [3], "id": 0}, {"boxes": [], "labels": [], "id": 1}]
    pq.write_table(pa.table({"target": pa.array(targets, kind), "objects": [[{"at": [1, 2]}], []]}), "a.parquet")
    batch = stored_rows(ls.read("a.parquet"))
    expected = [
        {"boxes": torch.tensor([[0.0, 0, 1, 1]]), "labels": torch.tensor([3]), "id": 0},
        {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64), "id": 1},
    ]
    torch.testing.assert_close(batch["target"], expected)
    torch.testing.assert_close(batch["objects"], [[{"at": torch.tensor([1, 2])}], []])
    torch.testing.assert_close(stored_rows({"target": expected})["target"], expected)


def test_packing_loses_no_token(monkeypatch):
    data = ls.data({"t": [[1, 2], [3], [], [4, 5, 6, 7]], "text": list("abcd")})
    assert lists(data.pack("t", length=3)) == {"t": [[1, 2, 3], [4, 5, 6], [7, 0, 0]], "t_lengths": [3, 3, 1]}
    assert lists(data.pad(t=9).pack("t", length=4))["t"][-1] == [5, 6, 7, 9]
    monkeypatch.setattr(columns, "BLOCK_BYTES", 1)
    assert lists(data.pack("t", length=5, separator=9, drop_last=True)) == {"t": [[1, 2, 9, 3, 9], [9, 4, 5, 6, 7]]}


def test_weighted_and_balanced_sampling_leave_evaluation_alone():
    weighted = ls.data({"id": [0, 1, 2], "w": [0, 1, 3]}).sample("w", rows=40)
    assert Counter(epoch(weighted)["id"].tolist()) == {1: 10, 2: 30}
    parts = ls.data(PEOPLE).balance("rare").split(val=0.5, stratify="rare")
    assert abs(epoch(parts)["rare"].sum() - 50) <= 6
    assert set(epoch(parts, 0)["id"].tolist()) != set(epoch(parts, 1)["id"].tolist())
    assert lists(parts, "val")["id"] == ids(parts)["val"]


def test_a_mix_has_its_shares_and_each_part_its_own_augmentation():
    small = ls.data({"id": np.arange(5)}).augment(lambda row: {"id": -1 - row["id"]})
    mixed = ls.mix([small, {"id": np.arange(95)}], [3, 1])
    assert abs((epoch(mixed)["id"] < 0).sum() - 75) <= 2
    assert lists({"train": mixed, "val": mixed}, "val") == {"id": [*range(5), *range(95)]}
    nested = ls.mix([mixed.sample(rows=20), ls.mix([{"id": [1000]}, small.augment(lambda row: {"id": 1e4})])])
    drawn = Counter(np.sign(rows := epoch(nested)["id"].numpy()) * np.digitize(abs(rows), [1000, 1e4]))
    assert len(rows) == 26 and (drawn[1], drawn[2]) == (1, 5)
    assert list(lists(nested.split(0.5, stratify="id"), "val")) == ["id"]
    assert sorted(epoch(ls.mix([{"id": [0]}, {"id": [1, 2]}]))["id"].tolist()) == [0, 1, 2]


def test_a_mix_of_folders_has_one_index_for_each_class():
    for name in ("one/bee", "one/cat", "two/ant", "two/cat"):
        save(f"{name}/1.png", image_bytes(flat(0)))
    mixed = ls.mix([ls.read("one"), ls.read("two")])
    assert [mixed.classes["label"][label] for label in lists(mixed)["label"]] == ["bee", "cat", "ant", "cat"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: data.split(val=1.5), "shares .* are not valid"),
        (lambda data: data.split(val=0.001), "'val' gets none of the 200 rows"),
        (lambda data: data.split(val=0.1, stratify="rar"), "Did you mean 'rare'"),
        (lambda data: data.split(val=0.1, group=[1, 2]), "a value for each of 200 rows"),
        (lambda data: data.fold(5, 5), "counted from 0"),
        (lambda data: data.sample(-np.ones(200)), "none below 0"),
        (lambda data: data.sample("group"), "not one number for each row"),
        (lambda data: data.standardize("group"), "Only numbers"),
        (lambda data: data.standardize("id").map(dict), "fitted last"),
        (lambda data: data.pack("group", length=2), "tokenize it"),
        (lambda data: data.group_by_length("id"), "have no length"),
        (lambda data: ls.mix([data, {"other": [1]}]), "Part 1 of the mix has the columns"),
        (lambda data: ls.mix([data, data], [1, 1]).filter(bool), "upset the shares"),
        (lambda data: ls.mix([data.split(0.5)]), "a dict of data sets"),
        (lambda data: data.balance("rare").balance("group"), "balanced by 'rare' already"),
        (lambda data: ls.mix([data, data], [1]), "a weight for each"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ls.Refused, match=message):
        stored_rows(make(ls.data(PEOPLE)))
