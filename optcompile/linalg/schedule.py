"""Arrange the fronts of a factorisation in a few loops of equal steps, and say where each number lies.

XLA compiles code for each shape. So fronts are padded to the shape of a `Stage`, and a step of its loop
eliminates a batch of them. Of the ways to do that, this takes the one that a model finds quickest.
"""

import functools
from typing import NamedTuple

import numpy as np

from optcompile.base.arrays import AnyArray
from optcompile.linalg.dissection import Tree
from optcompile.linalg.indexing import as_index, ranks, row_numbers

# The model, in nanoseconds on one core, for a factorisation and three solves.
_STEP = 12_000
_FRONT = 100
_PANEL_ENTRY = 9
_UPDATE_ENTRY = 3
_MULTIPLICATION = 0.1
_STAGE = 10_000
_STAGE_SHARE = 0.1  # of the whole time, which a further stage must save to be worth compiling

_LEAVES = (0, 12, 24, 48)  # nodes, up to which a subtree may become one front
_CROWN = 40  # nodes, up to which the top of a tree may
_SIZE_RATIO = 1.3  # fronts within it are not parted by their size
_BATCHES = np.unique(np.round(2 ** np.arange(0, 12.5, 0.5))).astype(np.int64)


class Stage(NamedTuple):
    """A front's panel has a row for each pivot, and a column for each pivot and then each boundary node."""

    steps: int
    batch: int
    pivots: int
    boundary: int

    @property
    def fronts(self) -> int:
        return self.steps * self.batch

    @property
    def entries(self) -> int:
        return self.fronts * self.pivots * (self.pivots + self.boundary)


def front_time(pivots: AnyArray, boundary: AnyArray) -> AnyArray:
    size = 1.0 * pivots + boundary
    moves = _PANEL_ENTRY * pivots * size + _UPDATE_ENTRY * boundary * (boundary + 1.0) / 2
    return _FRONT + moves + _MULTIPLICATION * pivots * size**2


class Schedule:
    """Each node has a position in a padded vector, and each entry of the factor an address in a store.

    Both are in the order of elimination, and end in one spare place that the padding refers to.

    Attributes:
        time: By the model.
        length: Of the vector, without the spare place.
        entries: In the store, likewise.
        numbers: About how many are alive at once, indices too.
    """

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        pivots, boundary = tree.pivots, np.diff(tree.boundary.indptr)
        self._stage, self.time = _staged(tree, pivots, boundary)
        self._slot, self.stages = np.empty_like(self._stage), []
        level = np.zeros_like(self._stage)  # how many fronts of its stage must go before, one after another
        for fronts in reversed(tree.generations()):
            fronts = fronts[self._stage[fronts] == self._stage[tree.parent[fronts]]]
            np.maximum.at(level, tree.parent[fronts], level[fronts] + 1)
        for stage in range(self._stage.max() + 1):
            own = np.flatnonzero(self._stage == stage)
            shape, counts = (int(pivots[own].max()), int(boundary[own].max())), np.bincount(level[own])
            batches = np.unique(-(-counts[:, None] // np.arange(1, 9)))
            batches = np.union1d(batches[batches <= _BATCHES[-1]], _BATCHES)
            steps = -(-counts // batches[:, None])
            best = np.argmin(steps.sum(1) * (_STEP + batches * front_time(*shape)))
            first = (np.cumsum(steps[best]) - steps[best]) * batches[best]
            self._slot[own] = first[level[own]] + ranks(level[own])
            self.stages.append(Stage(int(steps[best].sum()), int(batches[best]), *shape))
        self.starts = np.cumsum([0, *(x.fronts * x.pivots for x in self.stages)], dtype=object).tolist()
        self.offsets = np.cumsum([0, *(x.entries for x in self.stages)], dtype=object).tolist()
        self.length, self.entries = self.starts[-1], self.offsets[-1]
        at_once = max(x.batch * (x.pivots + x.boundary) ** 2 for x in self.stages)
        self.numbers = 3 * self.entries + 4 * at_once + sum(x.fronts * x.boundary**2 for x in self.stages)

    @functools.cached_property
    def _fronts(self) -> tuple[np.ndarray, ...]:
        """For each front: its first position, its first address, and its padded pivots and size."""
        pivots, boundary = np.array([x[2:] for x in self.stages])[self._stage].T
        start, offset = np.array(self.starts)[self._stage], np.array(self.offsets)[self._stage]
        size = pivots + boundary
        return start + self._slot * pivots, offset + self._slot * pivots * size, pivots, size

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """Of the nodes."""
        return self._fronts[0][self._tree.owner] + ranks(self._tree.owner)

    @functools.cached_property
    def nodes(self) -> np.ndarray:
        """At each position and the spare one; the number of nodes where there is none."""
        nodes = np.full(self.length + 1, self.positions.size)
        nodes[self.positions] = np.arange(self.positions.size)
        return nodes

    @functools.cached_property
    def _boundary_keys(self) -> np.ndarray:
        """The front and the position of each boundary node in one number, sorted."""
        boundary = self._tree.boundary
        return np.sort(row_numbers(boundary.indptr) * self.length + self.positions[boundary.indices])

    def addresses(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Of the entries that join these positions."""
        early, late = np.minimum(one, other), np.maximum(one, other)
        found, real = np.full(early.shape, self.entries), late < self.length
        early, late = early[real], late[real]
        front = self._tree.owner[self.nodes[early]]
        start, offset, pivots, size = (x[front] for x in self._fronts)
        rank = (
            self._boundary_keys.searchsorted(front * self.length + late) - self._tree.boundary.indptr[front]
        )
        column = np.where(late < start + pivots, late - start, pivots + rank)
        found[real] = offset + (early - start) * size + column
        return found

    @functools.cached_property
    def diagonal(self) -> np.ndarray:
        """The address of each position's diagonal entry."""
        parts = []
        for stage, offset in zip(self.stages, self.offsets, strict=False):
            row = np.arange(stage.fronts * stage.pivots)
            parts.append(offset + row * (stage.pivots + stage.boundary) + row % stage.pivots)
        return as_index(np.concatenate(parts))

    @functools.cached_property
    def boundaries(self) -> list[np.ndarray]:
        """For each stage, the positions of each front's boundary."""
        front, position = np.divmod(self._boundary_keys, self.length)
        rank, found = np.arange(front.size) - self._tree.boundary.indptr[front], []
        for number, stage in enumerate(self.stages):
            own, table = self._stage[front] == number, np.full((stage.fronts, stage.boundary), self.length)
            table[self._slot[front[own]], rank[own]] = position[own]
            found.append(as_index(table.reshape(stage.steps, stage.batch, stage.boundary)))
        return found

    @functools.cached_property
    def updates(self) -> list[np.ndarray]:
        """For each stage, the addresses of the upper triangle that joins each front's boundary."""
        pairs = ((x[..., 0], np.triu_indices(x.shape[2])) for x in self.boundaries)
        return [as_index(self.addresses(x[..., row], x[..., column])) for x, (row, column) in pairs]


def scheduled(tree: Tree) -> Schedule:
    """The quickest of a few ways to merge small fronts, which adds zeros but saves steps."""
    below, options = tree.upwards(np.add, tree.pivots), {}
    crown = np.cumsum(np.bincount(tree.depth, tree.pivots))[tree.depth] <= _CROWN
    for leaf in _LEAVES:
        low = below[tree.parent] <= leaf
        for joins in (low, low | (crown & (below > leaf))):
            options[(joins & (tree.parent >= 0)).tobytes()] = joins
    return min((Schedule(tree.merged(joins)) for joins in options.values()), key=lambda x: x.time)


def _staged(tree: Tree, pivots: np.ndarray, boundary: np.ndarray) -> tuple[np.ndarray, float]:
    """The stage of each front, and the time.

    Sorted by the largest front in their subtree and then by height, fronts come after their children. The
    best cuts of that sequence are found by dynamic programming.
    """
    height = tree.upwards(np.maximum, np.zeros_like(pivots), 1)
    size = (np.log(tree.upwards(np.maximum, pivots + boundary)) / np.log(_SIZE_RATIO)).astype(np.int64)
    group = np.unique(size * (height.max() + 1) + height, return_inverse=True)[1]
    count = group.max() + 1
    shapes, heights = np.zeros((2, count), np.int64), np.zeros((count, height.max() + 1), np.int64)
    np.maximum.at(shapes[0], group, pivots)
    np.maximum.at(shapes[1], group, boundary)
    np.add.at(heights, (group, height), 1)
    penalty = _STAGE + _STAGE_SHARE * front_time(pivots, boundary).sum()
    least, start = np.zeros(count + 1), np.zeros(count + 1, np.int64)
    for end in range(1, count + 1):  # the arrays run back from the group before `end`
        each = front_time(*np.maximum.accumulate(shapes[:, end - 1 :: -1], axis=1))
        steps = (-(-np.cumsum(heights[end - 1 :: -1], axis=0)[..., None] // _BATCHES)).sum(1)
        times = least[end - 1 :: -1] + penalty + (steps * (_STEP + each[:, None] * _BATCHES)).min(1)
        least[end], start[end] = times.min(), end - 1 - times.argmin()
    cuts = [count]
    while cuts[0]:
        cuts.insert(0, start[cuts[0]])
    return np.searchsorted(cuts, group, side="right") - 1, float(least[-1])
