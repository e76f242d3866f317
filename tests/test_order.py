import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.datasets.feed import Feed
from lockstep.datasets.order import Order, cut
from lockstep.datasets.resident import Resident
from lockstep.datasets.seeds import derive
from lockstep.trainers.durations import Duration

orders = st.builds(Order, st.integers(1, 300), st.integers(1, 40), st.integers(0, 2**63 - 1))
micro_batches = st.integers(1, 45)
worker_counts = st.integers(1, 7)


def numbered(rows, edges=()):
    blocks = [{"id": part} for part in np.split(np.arange(rows), sorted({e % rows for e in edges} - {0}))]
    return Resident(blocks, "train", torch.device("cpu"))


def ids(micro_batches):
    return [row for micro_batch in micro_batches for row in micro_batch.columns["id"].tolist()]


@given(orders, st.integers(0, 5))
def test_an_epoch_holds_every_row_once(order, epoch):
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    assert sorted(np.concatenate([order.batch(step) for step in steps])) == list(range(order.rows))


@given(orders, micro_batches, worker_counts, st.integers(0, 200), st.lists(st.integers(0, 300), max_size=4))
def test_any_workers_from_any_step_get_the_rows_of_that_step(order, micro_batch, workers, first, edges):
    data = numbered(order.rows, edges)
    feeds = [Feed(data, micro_batch, rank, workers).steps(order, first) for rank in range(workers)]
    for step in range(first, first + 12):
        shares = [next(feed) for feed in feeds]
        together = [micro for share in shares for micro in share.micro_batches]
        expected = order.batch(step).tolist()
        assert ids(together) == expected
        assert {share.batch_rows for share in shares} == {len(expected)}
        cuts = cut(len(expected), micro_batch)
        assert [(m.number, m.rows) for m in together] == [(c.number, c.stop - c.start) for c in cuts]
        assert shares[0].micro_batches[0].number == 0


@given(st.integers(1, 300), micro_batches, worker_counts)
def test_evaluation_gives_each_row_to_one_worker(rows, micro_batch, workers):
    feeds = [Feed(numbered(rows), micro_batch, rank, workers) for rank in range(workers)]
    assert [row for feed in feeds for row in ids(feed.once())] == list(range(rows))


@given(st.integers(2, 300), st.integers(2, 45))
def test_no_micro_batch_of_one_row_is_cut_from_a_larger_batch(rows, micro_batch):
    sizes = [c.stop - c.start for c in cut(rows, micro_batch)]
    assert sum(sizes) == rows
    assert 2 <= min(sizes) <= max(sizes) <= max(micro_batch, 3)


@given(orders, st.integers(1, 2000))
def test_a_length_in_samples_is_the_fewest_steps_that_hold_them(order, samples):
    steps = Duration.parse(f"{samples}sample").steps(order)
    assert order.samples_after(steps - 1) < samples <= order.samples_after(steps)


def test_epochs_and_seeds_differ_and_reruns_agree():
    first, second = (Order(100, 10, 0).permutation(epoch).tolist() for epoch in (0, 1))
    assert first != second
    assert first != Order(100, 10, 1).permutation(0).tolist()
    assert first == Order(100, 10, 0).permutation(0).tolist()


def test_stored_runs_keep_their_order_and_seeds():
    assert Order(10, 4, 7).permutation(2).tolist() == [4, 9, 7, 6, 8, 5, 3, 1, 0, 2]
    assert derive(7, "train", 3, 1) == 12133711056210511185


@pytest.mark.parametrize(
    ("cadence", "due"),
    [
        ("1ep", [3, 6, 9]),
        ("2 epochs", [6, 12, 18]),
        ("0.5ep", [2, 3, 5]),
        ("2step", [2, 4, 6]),
        ("10sample", [4, 7, 10]),
    ],
)
def test_cadences(cadence, due):
    steps = [0]
    for _ in due:
        steps.append(Duration.parse(cadence).next_after(steps[-1], Order(9, 4, 0)))
    assert steps[1:] == due
