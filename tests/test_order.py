import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.datasets.arrays import Arrays
from lockstep.datasets.feed import Here, Seat, open_feeds
from lockstep.datasets.live import Live, row_seeds
from lockstep.datasets.order import Order, cut
from lockstep.datasets.seeds import derive
from lockstep.datasets.splits import Split
from lockstep.trainers.durations import Duration

windows = st.none() | st.integers(1, 200)
orders = st.builds(Order, st.integers(1, 300), st.integers(1, 80), st.integers(0, 2**63 - 1), windows)
micro_batches = st.integers(1, 45)
worker_counts = st.integers(1, 7)


def numbered(rows, seat, window=None, edges=()):
    """A feed of row numbers, streamed if it has a window."""
    source = Arrays({"id": np.arange(rows)})
    source.in_memory = False
    splits = {"train": Split("train", source, Live(), window, True, rows=rows)}
    supply = Here(splits)
    if not window:
        parts = np.split(np.arange(rows), sorted({e % rows for e in edges} - {0}))
        supply.resident["train"] = [{"id": part} for part in parts]
    return open_feeds(splits, supply, Seat(*seat), 0, torch.device("cpu"))["train"]


def ids(micro_batches):
    return [row for micro_batch in micro_batches for row in micro_batch.columns["id"].tolist()]


@given(orders, st.integers(0, 5))
def test_an_epoch_holds_every_row_once(order, epoch):
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    assert sorted(np.concatenate([order.batch(step) for step in steps])) == list(range(order.rows))


@given(orders, micro_batches, worker_counts, st.integers(0, 200), st.lists(st.integers(0, 300), max_size=4))
def test_any_workers_from_any_step_get_the_rows_of_that_step(order, micro_batch, workers, first, edges):
    seats = [(micro_batch, rank, workers) for rank in range(workers)]
    feeds = [numbered(order.rows, seat, order.window, edges).steps(order, first, first + 12) for seat in seats]
    for step in range(first, first + 12):
        shares = [next(feed) for feed in feeds]
        together = [micro for share in shares for micro in share.micro_batches]
        expected = order.batch(step).tolist()
        assert ids(together) == expected
        assert {share.batch_rows for share in shares} == {len(expected)}
        cuts = cut(len(expected), micro_batch)
        assert [(m.number, m.rows) for m in together] == [(c.number, c.stop - c.start) for c in cuts]
        assert shares[0].micro_batches[0].number == 0
    assert not any(list(feed) for feed in feeds)


@given(st.integers(1, 300), micro_batches, worker_counts, windows)
def test_evaluation_gives_each_row_to_one_worker(rows, micro_batch, workers, window):
    feeds = [numbered(rows, (micro_batch, rank, workers), window) for rank in range(workers)]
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


@given(orders, st.integers(0, 5))
def test_no_window_is_larger_than_asked_or_than_a_batch(order, epoch):
    assert max(len(rows) for _, rows in order.windows(epoch)) <= max(order.window or order.rows, order.batch_size)


def test_each_window_of_sorted_data_has_every_class_evenly():
    for _, rows in Order(60_000, 128, 0, 6000).windows(3):
        assert np.ptp(np.bincount(rows // 6000)) < 0.05 * len(rows) / 10


@pytest.mark.parametrize("workers", [2, 3, 8])
def test_a_worker_needs_its_share_of_the_chunks(workers):
    _, rows = next(Order(10**6, 96, 0, 96_000).windows(0))
    own = np.sort(rows.reshape(-1, 96)[:, : 96 // workers], axis=None)
    parts_of_40_rows = len(np.unique(own // 40))
    assert parts_of_40_rows * 40 < 1.35 * len(rows) / workers


@given(orders, st.lists(st.integers(0, 9), min_size=1, max_size=30).filter(any), st.booleans())
def test_each_row_is_drawn_as_often_as_its_weight_asks(order, weights, grouped):
    weights = np.array(weights, float)
    drawn = Order(order.rows, order.batch_size, order.seed, order.window, weights, weights if grouped else None)
    draws = drawn.permutation(1)
    assert len(set(draws)) == len(draws) == order.rows
    counts = np.bincount(draws % len(weights), minlength=len(weights))
    assert np.abs(counts - weights / weights.sum() * order.rows).max() < 1


@pytest.mark.parametrize("window", [None, 5000])
def test_grouping_by_length_saves_most_padding(window):
    lengths = np.random.RandomState(0).randint(1, 100, 20_000)
    rows = Order(20_000, 32, 0, window, None, lengths).permutation(0)
    assert sorted(rows) == list(range(20_000))
    longest = lengths[rows].reshape(-1, 32).max(1)
    assert longest.mean() < 1.2 * lengths.mean()
    assert abs(np.corrcoef(longest[:-1], longest[1:])[0, 1]) < 0.2


def test_epochs_and_seeds_differ_and_reruns_agree():
    first, second = (Order(100, 10, 0).permutation(epoch).tolist() for epoch in (0, 1))
    assert first != second
    assert first != Order(100, 10, 1).permutation(0).tolist()
    assert first == Order(100, 10, 0).permutation(0).tolist()


def test_stored_runs_keep_their_order_and_seeds():
    assert Order(10, 4, 7).permutation(2).tolist() == [4, 9, 7, 6, 8, 5, 3, 1, 0, 2]
    assert derive(7, "train", 3, 1) == 12133711056210511185
    assert Order(10, 2, 7, 4).permutation(2).tolist() == [7, 1, 2, 0, 8, 4, 5, 9, 6, 3]
    assert Order(6, 2, 7, None, np.arange(4.0), np.arange(4)).permutation(2).tolist() == [7, 3, 2, 11, 1, 6]
    assert row_seeds(7, "rows of train", 2, np.array([3])) == [15691333060851126164]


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
