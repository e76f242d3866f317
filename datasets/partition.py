"""Deals rows out to splits. Pure arithmetic, which stored runs depend on."""

from collections.abc import Sequence

import numpy as np

from lockstep.datasets.order import random_state


def deal(
    rows: int, shares: Sequence[float], seed: int, strata: np.ndarray | None, groups: np.ndarray | None
) -> np.ndarray:
    """The split of each row. Each split gets about its share of every stratum, and a group is never divided."""
    random = random_state(seed, "split")
    strata = np.zeros(rows, np.int64) if strata is None else np.unique(strata, return_inverse=True)[1]
    if groups is None:
        return _deal_rows(strata, np.asarray(shares), random)
    groups = np.unique(groups, return_inverse=True)[1]
    return _deal_groups(groups, strata, np.asarray(shares), random)[groups]


def _deal_rows(strata: np.ndarray, shares: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    shuffled = random.permutation(len(strata))
    counts = np.bincount(strata)
    given = np.zeros(len(shares), np.int64)
    sizes = []
    # What rounding denies a split in one stratum, it is owed in the next.
    for count, so_far in zip(counts.tolist(), np.cumsum(counts).tolist(), strict=True):
        size = np.floor(shares * count + 1e-9).astype(np.int64)
        owed = shares * so_far - given - size
        size[np.argsort(-owed, kind="stable")[: count - size.sum()]] += 1
        given += size
        sizes.append(size)
    splits = np.empty(len(strata), np.int64)
    ordered = shuffled[np.argsort(strata[shuffled], kind="stable")]
    splits[ordered] = np.repeat(np.tile(np.arange(len(shares)), len(counts)), np.concatenate(sizes))
    return splits


def _deal_groups(
    groups: np.ndarray, strata: np.ndarray, shares: np.ndarray, random: np.random.RandomState
) -> np.ndarray:
    """In random order, each group goes to the split that has had the least of its share of the group's strata."""
    width = int(strata.max()) + 1
    pairs, counts = np.unique(groups * width + strata, return_counts=True)
    edges = np.searchsorted(pairs // width, np.arange(groups.max() + 2))
    wanted = shares[:, None] * np.bincount(strata)
    had = np.zeros_like(wanted)
    splits = np.empty(len(edges) - 1, np.int64)
    for turn, group in enumerate(random.permutation(len(splits)).tolist()):
        own, sizes = pairs[edges[group] : edges[group + 1]] % width, counts[edges[group] : edges[group + 1]]
        fullness = ((had[:, own] + sizes / 2) / wanted[:, own] * sizes).sum(1)
        if len(splits) - turn <= len(shares) and len(splits) - turn <= (empty := ~had.any(1)).sum():
            fullness[~empty] = np.inf
        splits[group] = chosen = fullness.argmin()
        had[chosen, own] += sizes
    return splits
