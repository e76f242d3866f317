import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch import nn
from toys import assert_same_run, fit_here, here, stop_and_resume, values

import lockstep as ls


def clusters(first, classes, each=12):
    """The first number of a row is its own, and the second its class's."""
    label = np.repeat(np.arange(first, first + classes), each)
    middles = np.random.RandomState(first).randn(first + classes, 4)
    rest = middles[label] + np.random.RandomState(1).randn(len(label), 4)
    return {"x": np.column_stack([np.arange(len(label)), label, rest]), "label": label}


class Embedder(nn.Linear):
    def forward(self, x):
        return super().forward(x[:, 2:])


class Prototypes(ls.FewShot):
    episodes = 20
    eval_episodes = 31
    train_for = "2ep"

    def build_data(self):
        return {"train": clusters(0, 8), "val": clusters(8, 5)}

    def build_model(self):
        return Embedder(4, 4, bias=False).double()


def episodes_of(trainer):
    return [
        {name: column[i] for name, column in b.items()} for b in ls.batches(trainer) for i in range(len(b["query"]))
    ]


def test_an_episode_has_3_ways_and_5_shots_and_no_query_in_its_support():
    labels_of_class_0, drawn = set(), set()
    for episode in episodes_of(Prototypes(episodes=100)):
        assert episode["support_labels"].bincount().tolist() == episode["query_labels"].bincount().tolist() == [5] * 3
        rows = torch.cat([episode["support"], episode["query"]])
        labels = torch.cat([episode["support_labels"], episode["query_labels"]])
        assert len(rows[:, 0].unique()) == 30
        pairs = set(zip(rows[:, 1].tolist(), labels.tolist(), strict=True))
        assert len(pairs) == len(dict(pairs)) == 3
        labels_of_class_0.add(dict(pairs).get(0))
        drawn.add(tuple(rows[:, 0].tolist()))
    assert labels_of_class_0 == {None, 0, 1, 2}
    assert len(drawn) == 200


def test_evaluation_has_the_same_episodes_every_time_and_an_interval():
    class Fixed(Prototypes):
        def build_model(self):
            model = super().build_model()
            nn.init.eye_(model.weight)
            return model

        def summarize(self, split, results):
            each = results["episode_accuracy"].numpy()
            return {**super().summarize(split, results), "episodes": len(each), "spread": each.std(ddof=1)}

    run = fit_here(Fixed(lr=0))
    [(_, first), (_, second)] = values(run, "val", "loss")
    assert first == second == fit_here(Fixed(lr=0, seed=5)).metrics["loss"]
    assert run.metrics["episodes"] == 31
    assert run.metrics["accuracy"] > 0.6
    assert run.metrics["accuracy_ci"] == pytest.approx(1.96 * run.metrics["spread"] / 31**0.5)
    assert here(ls.evaluate, Fixed(), run.latest) == run.metrics


def test_the_same_on_three_workers_and_after_a_stop(fit_on_three):
    run = fit_here(Prototypes())
    assert_same_run(fit_on_three(Prototypes(micro_batch=1)), run, 1e-10)
    assert_same_run(stop_and_resume(Prototypes, 6), run)


def test_folders_with_classes_of_their_own_are_augmented_and_embedded(tmp_path):
    for split, names in {"train": "abc", "val": "xyz"}.items():
        for name in names:
            (tmp_path / split / name).mkdir(parents=True)
            for i in range(2):
                Image.new("L", (2, 2), ord(name) + i).save(f"{split}/{name}/{i}.png")

    class Pictures(ls.FewShot):
        def build_data(self):
            train = (
                ls.read("train", channels=1)
                .standardize("image")
                .augment(lambda row: row | {"image": row["image"] + 100})
            )
            return {"train": train, "val": ls.read("val", channels=1)}

        def build_model(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(4, 3))

    trainer = Pictures(shots=1, queries=1, episodes=4, eval_episodes=4, train_for="1ep")
    assert ls.batch(trainer, 0)["support"].min() > 90
    run = fit_here(trainer)
    here(ls.predict, trainer, run, "val", "out", columns=["label"])
    assert pq.read_table("out").schema.names == ["label", "embedding"]


def test_a_torch_dataset_gives_episodes():
    class Pairs(Prototypes):
        def build_data(self):
            return {
                n: torch.utils.data.TensorDataset(*map(torch.tensor, d.values()))
                for n, d in super().build_data().items()
            }

    assert_same_run(fit_here(Pairs()), fit_here(Prototypes()))


@pytest.mark.parametrize(("fields", "message"), [({"ways": 6}, "'val' data has 5"), ({"shots": 8}, "fewer rows than")])
def test_too_few_classes_or_rows_are_refused(fields, message):
    with pytest.raises(ls.Refused, match=message):
        fit_here(Prototypes(**fields))
