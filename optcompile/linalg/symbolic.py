"""The symbolic analysis of a sparse Cholesky factorisation, on the host: its order, and its storage.

`nested_dissection` orders the nodes of the matrix's graph as a tree of fronts. A front is a supernode: its
nodes, the pivots, are eliminated together, and that updates the later nodes on its boundary.

XLA compiles code for each shape. So a `Schedule` pads the fronts to the shapes of a few stages. A `Stage` is
a loop, whose every step eliminates a batch of fronts. Among the ways to do that, a cost model chooses.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from optcompile.linalg.sparse_matrix import as_index, boolean_matrix, row_numbers

LAPACK_FROM = 17  # pivots in a front

_SMALLEST_CUT = 7  # nodes; a smaller part is one front
_DEEPEST = 96  # cuts that halve need far fewer; what is left at this depth is taken as dense
_HUB_DEGREE = 10  # times the root of a part's size, the degree from which a node goes last, as in AMD

# The cost model, in nanoseconds on one core, for a factorisation and three solves.
MULTIPLICATION_TIME = 0.1
_STEP_TIME = 12_000
_FRONT_TIME = 100
_PANEL_ENTRY_TIME = 7
_ELIMINATION_TIME = 0.3  # of an entry of a panel, for each pivot
_UPDATE_ENTRY_TIME = 3
_STAGE_TIME = 10_000
_STAGE_SHARE = 0.1  # of the whole time, which a further stage must save to be worth compiling

_MERGED_SUBTREES = (0, 12, 24, 48)  # nodes, up to which a subtree may become one front
_MERGED_TOP = 40  # nodes, up to which the top of a tree may
_SIZE_RATIO = 1.3  # fronts within it are not parted by their size
_BATCHES = np.unique(np.round(2 ** np.arange(0, 12.5, 0.5))).astype(np.int64)


def ceil_divide(a: np.ndarray, b: np.ndarray | int) -> np.ndarray:
    return -(-a // b)


def ranks(groups: np.ndarray) -> np.ndarray:
    """For each element, how many before it are in the same group."""
    counts = np.bincount(groups)
    found = np.empty(groups.size, np.int64)
    found[np.argsort(groups, kind="stable")] = np.arange(groups.size) - np.repeat(starts_of(counts), counts)
    return found


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each piece begins, when pieces of these lengths lie end to end."""
    return np.cumsum(lengths) - lengths


# The ordering


class Tree(NamedTuple):
    """The assembly tree of the fronts. A parent has a lower number than its children, and goes after them."""

    front_of: np.ndarray  # each node
    parent: np.ndarray  # -1 for a root
    depth: np.ndarray  # it never falls as the number rises
    boundary: csr_array  # for each front, the nodes of its ancestors that its elimination updates

    @property
    def pivots(self) -> np.ndarray:
        """The number of nodes in each front."""
        return np.bincount(self.front_of, minlength=self.parent.size)

    def generations(self) -> list[np.ndarray]:
        """The fronts at each depth, but for the roots."""
        return np.split(np.arange(self.depth.size), np.flatnonzero(np.diff(self.depth)) + 1)[1:]

    def reduce_subtrees(self, combine: np.ufunc, values: np.ndarray, increment: int = 0) -> np.ndarray:
        """Each front's value, combined with the results of its children plus `increment`."""
        values = values.copy()
        for fronts in reversed(self.generations()):
            combine.at(values, self.parent[fronts], values[fronts] + increment)
        return values

    def amalgamated(self, absorbed: np.ndarray) -> "Tree":
        """With the `absorbed` fronts made part of their parents."""
        kept = ~absorbed | (self.parent < 0)
        number = np.cumsum(kept) - 1
        for fronts in self.generations():
            number[fronts] = np.where(kept[fronts], number[fronts], number[self.parent[fronts]])
        parent = np.where(self.parent < 0, -1, number[self.parent])
        return Tree(number[self.front_of], parent[kept], self.depth[kept], self.boundary[kept])


def nested_dissection(graph: csr_array) -> Tree:
    """Automatic nested dissection of a symmetric graph (George and Liu, 1978).

    A separator cuts each connected part, and is eliminated after the parts that it leaves. All parts at one
    depth are cut together, so the work is a few array operations for each depth.
    """
    size = graph.shape[0]
    front_of = np.empty(size, np.int64)
    nodes = np.arange(size)  # those that are in no separator yet
    enclosing = np.full(size, -1)  # for each, the separator that last cut its part
    # The edges among `nodes`, by their places in that array; and those from `nodes` to separators.
    tail = row_numbers(graph.indptr).astype(np.int32)
    head = graph.indices.astype(np.int32)
    cut_tail = np.zeros(0, np.int32)
    cut_head = np.zeros(0, np.int64)
    parents: list[np.ndarray] = []
    boundaries = []
    while nodes.size:
        indptr = np.searchsorted(tail, np.arange(nodes.size + 1, dtype=np.int32)).astype(np.int32)
        count, part = connected_components(_graph(indptr, head), connection="strong")
        front = sum(map(len, parents)) + part
        parent = np.empty(count, np.int64)
        parent[part] = enclosing
        parents.append(parent)
        boundaries.append(boolean_matrix(part[cut_tail], cut_head, (count, size)))

        separator = _separators(indptr, tail, head, part) | (len(parents) == _DEEPEST)
        front_of[nodes[separator]] = front[separator]

        remains = ~separator
        new_place = np.cumsum(remains, dtype=np.int32) - 1
        still_cut = remains[cut_tail]
        newly_cut = remains[tail] & separator[head]
        uncut = remains[tail] & remains[head]
        cut_tail = new_place[np.concatenate([cut_tail[still_cut], tail[newly_cut]])]
        cut_head = np.concatenate([cut_head[still_cut], nodes[head[newly_cut]]])
        tail = new_place[tail[uncut]]
        head = new_place[head[uncut]]
        nodes = nodes[remains]
        enclosing = front[remains]
    depth = np.repeat(np.arange(len(parents)), list(map(len, parents)))
    return Tree(front_of, np.concatenate(parents), depth, scipy.sparse.vstack(boundaries, format="csr"))


def _separators(indptr: np.ndarray, tail: np.ndarray, head: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Which nodes go last in their part: its hubs, or one level, or all of it where no cut is worth making.

    The levels are those of a breadth-first search from a pseudo-peripheral node. The one that is chosen has
    the fewest nodes for each node on its smaller side.
    """
    sizes = np.bincount(part)
    degree = np.diff(indptr)
    distance = _distances(indptr, head, _argmin_by_group(degree, part))
    farthest = _argmin_by_group(degree - distance * part.size, part)
    distance = _distances(indptr, head, farthest)

    level_counts = np.zeros(sizes.size, np.int64)
    np.maximum.at(level_counts, part, distance + 1)
    level = starts_of(level_counts)[part] + distance  # numbered through all the parts
    part_of_level = np.repeat(np.arange(sizes.size), level_counts)
    touches_next = np.zeros(part.size, bool)  # a node that does not touch the next level separates nothing
    touches_next[tail[distance[head] > distance[tail]]] = True

    cut_size = np.bincount(level[touches_next], minlength=part_of_level.size)
    far_side = np.cumsum(sizes)[part_of_level] - np.cumsum(np.bincount(level))
    smaller_side = np.minimum(far_side, sizes[part_of_level] - far_side - cut_size)
    ratio = np.where(smaller_side > 0, cut_size / np.maximum(smaller_side, 1), np.inf)
    best = _argmin_by_group(ratio, part_of_level)
    stays_whole = (sizes < _SMALLEST_CUT) | (smaller_side[best] == 0) | (2 * cut_size[best] > sizes)

    is_hub = degree > _HUB_DEGREE * np.sqrt(sizes)[part]
    hubs = np.bincount(part[is_hub], minlength=sizes.size)
    cut_at_hubs = (hubs > 0) & (stays_whole | (hubs <= cut_size[best]))
    return np.where(cut_at_hubs[part], is_hub, stays_whole[part] | (touches_next & (level == best[part])))


def _distances(indptr: np.ndarray, head: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Each node's distance from the root of its part, by one search from a new node that joins the roots."""
    source = indptr.size - 1
    indptr = np.concatenate([indptr, [head.size + roots.size]]).astype(np.int32)
    ancestor = breadth_first_order(_graph(indptr, np.concatenate([head, roots.astype(np.int32)])), source)[1]
    ancestor[source] = source
    distance = (ancestor != source).astype(np.int64)
    while (ancestor != source).any():  # pointer jumping: each pass doubles the reach of `ancestor`
        distance += distance[ancestor]
        ancestor = ancestor[ancestor]
    return distance[:-1]


def _graph(indptr: np.ndarray, head: np.ndarray) -> csr_array:
    return csr_array((np.ones(head.size), head, indptr), shape=(indptr.size - 1,) * 2)


def _argmin_by_group(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The first place of the least value in each group."""
    lowest = np.full(groups.max() + 1, values.max())
    np.minimum.at(lowest, groups, values)
    places = np.flatnonzero(values == lowest[groups])
    return places[np.unique(groups[places], return_index=True)[1]]


# The schedule


class Stage(NamedTuple):
    """A front's panel has a row for each pivot, and a column for each pivot and then each boundary node."""

    steps: int
    batch: int
    pivots: int
    boundary: int
    start: int  # the position of its first pivot
    offset: int  # the address of its first panel

    @property
    def fronts(self) -> int:
        return self.steps * self.batch

    @property
    def width(self) -> int:
        return self.pivots + self.boundary


class Schedule:
    """Each node has a position in a padded vector, and each entry of the factor an address in a store.

    Both are in the order of elimination, and end in one spare place that the padding refers to. The large
    tables are built when they are first read, since most schedules are made only to be compared.

    Attributes:
        time: By the cost model.
        length: Of the vector, without the spare place.
        entries: In the store, likewise.
        numbers: About how many are in memory at once, indices too.
    """

    def __init__(self, tree: Tree, stage_share: float) -> None:
        self._tree = tree
        pivots = tree.pivots
        boundary = np.diff(tree.boundary.indptr)
        self._stage_of, self.time = _cut_into_stages(tree, pivots, boundary, stage_share)
        level = _levels_within_stages(tree, self._stage_of)
        self._slot = np.empty_like(self._stage_of)  # each front's number within its stage
        self.stages: list[Stage] = []
        self.length = self.entries = 0
        for number in range(self._stage_of.max() + 1):
            fronts = np.flatnonzero(self._stage_of == number)
            shape = int(pivots[fronts].max()), int(boundary[fronts].max())
            batch, steps = _best_batch(np.bincount(level[fronts]), float(front_time(*shape)))
            self._slot[fronts] = starts_of(steps * batch)[level[fronts]] + ranks(level[fronts])
            stage = Stage(int(steps.sum()), batch, *shape, start=self.length, offset=self.entries)
            self.stages.append(stage)
            self.length += stage.fronts * stage.pivots
            self.entries += stage.fronts * stage.pivots * stage.width
        one_step = max(x.batch * x.width**2 for x in self.stages)
        self.numbers = 3 * self.entries + 4 * one_step + sum(x.fronts * x.boundary**2 for x in self.stages)

    @functools.cached_property
    def _fronts(self) -> tuple[np.ndarray, ...]:
        """For each front: its first position, its first address, and its padded pivots and width."""
        by_stage = np.array([(x.start, x.offset, x.pivots, x.width) for x in self.stages])
        start, offset, pivots, width = by_stage[self._stage_of].T
        return start + self._slot * pivots, offset + self._slot * pivots * width, pivots, width

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """The position of each node."""
        return self._fronts[0][self._tree.front_of] + ranks(self._tree.front_of)

    @functools.cached_property
    def nodes(self) -> np.ndarray:
        """The node at each position and the spare one; the number of nodes where there is none."""
        nodes = np.full(self.length + 1, self.positions.size)
        nodes[self.positions] = np.arange(self.positions.size)
        return nodes

    @functools.cached_property
    def _boundary_keys(self) -> np.ndarray:
        """The front and the position of each boundary node in one number, sorted."""
        boundary = self._tree.boundary
        return np.sort(row_numbers(boundary.indptr) * self.length + self.positions[boundary.indices])

    def addresses(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The addresses of the entries that join these positions. Each lies in the panel of the earlier."""
        late = np.maximum(one, other)
        found = np.full(late.shape, self.entries)
        exists = late < self.length
        early = np.minimum(one, other)[exists]
        late = late[exists]
        front = self._tree.front_of[self.nodes[early]]
        start, offset, pivots, width = (x[front] for x in self._fronts)
        key = front * self.length + late
        in_boundary = self._boundary_keys.searchsorted(key) - self._tree.boundary.indptr[front]
        column = np.where(late < start + pivots, late - start, pivots + in_boundary)
        found[exists] = offset + (early - start) * width + column
        return found

    @functools.cached_property
    def diagonal(self) -> np.ndarray:
        """The address of each position's diagonal entry."""
        parts = []
        for stage in self.stages:
            row = np.arange(stage.fronts * stage.pivots)
            parts.append(stage.offset + row * stage.width + row % stage.pivots)
        return as_index(np.concatenate(parts))

    @functools.cached_property
    def boundaries(self) -> list[np.ndarray]:
        """For each stage, the positions of each front's boundary."""
        front, position = np.divmod(self._boundary_keys, self.length)
        in_boundary = np.arange(front.size) - self._tree.boundary.indptr[front]
        tables = []
        for number, stage in enumerate(self.stages):
            chosen = self._stage_of[front] == number
            table = np.full((stage.fronts, stage.boundary), self.length)
            table[self._slot[front[chosen]], in_boundary[chosen]] = position[chosen]
            tables.append(as_index(table.reshape(stage.steps, stage.batch, stage.boundary)))
        return tables

    @functools.cached_property
    def updates(self) -> list[np.ndarray]:
        """For each stage, the addresses of the upper triangle that joins each front's boundary."""
        tables = []
        for positions in self.boundaries:
            row, column = np.triu_indices(positions.shape[2])
            tables.append(as_index(self.addresses(positions[..., row, 0], positions[..., column, 0])))
        return tables


def quickest_schedule(tree: Tree, stage_share: float = _STAGE_SHARE) -> Schedule:
    """The best of a few ways to amalgamate small fronts, which adds zeros but saves steps."""
    subtree_size = tree.reduce_subtrees(np.add, tree.pivots)
    in_top = np.cumsum(np.bincount(tree.depth, tree.pivots))[tree.depth] <= _MERGED_TOP
    distinct = {}
    for limit in _MERGED_SUBTREES:
        in_small_subtree = subtree_size[tree.parent] <= limit
        for absorbed in (in_small_subtree, in_small_subtree | (in_top & (subtree_size > limit))):
            distinct[(absorbed & (tree.parent >= 0)).tobytes()] = absorbed
    return min((Schedule(tree.amalgamated(x), stage_share) for x in distinct.values()), key=lambda x: x.time)


def front_time(pivots: np.ndarray | int, boundary: np.ndarray | int) -> np.ndarray:
    """The cost model's time for fronts of these sizes."""
    width = np.add(pivots, boundary, dtype=float)
    moves = _PANEL_ENTRY_TIME * pivots * width + _UPDATE_ENTRY_TIME * boundary * (boundary + 1.0) / 2
    elimination = _ELIMINATION_TIME * np.minimum(pivots, LAPACK_FROM) * pivots * width
    return _FRONT_TIME + moves + elimination + MULTIPLICATION_TIME * pivots * width**2


def _cut_into_stages(
    tree: Tree, pivots: np.ndarray, boundary: np.ndarray, share: float
) -> tuple[np.ndarray, float]:
    """The stage of each front, and the time of all.

    Grouped by the largest front in their subtree and then by height, fronts come after their children. A
    stage is a run of groups, and dynamic programming finds the best cuts of that sequence:

        least[end] = min over start of (least[start] + penalty + time of a stage of groups[start:end]).
    """
    height = tree.reduce_subtrees(np.maximum, np.zeros_like(pivots), 1)
    largest = tree.reduce_subtrees(np.maximum, pivots + boundary)
    size_class = (np.log(largest) / np.log(_SIZE_RATIO)).astype(np.int64)
    group = np.unique(size_class * (height.max() + 1) + height, return_inverse=True)[1]
    groups = group.max() + 1
    shapes = np.zeros((2, groups), np.int64)
    np.maximum.at(shapes[0], group, pivots)
    np.maximum.at(shapes[1], group, boundary)
    fronts_by_height = np.zeros((groups, height.max() + 1), np.int64)
    np.add.at(fronts_by_height, (group, height), 1)

    penalty = _STAGE_TIME + share * front_time(pivots, boundary).sum()
    least = np.zeros(groups + 1)
    best_start = np.zeros(groups + 1, np.int64)
    for end in range(1, groups + 1):
        starts = slice(end - 1, None, -1)
        padded_time = front_time(*np.maximum.accumulate(shapes[:, starts], axis=1))
        steps = ceil_divide(np.cumsum(fronts_by_height[starts], axis=0)[..., None], _BATCHES).sum(1)
        times = least[starts] + penalty + (steps * (_STEP_TIME + padded_time[:, None] * _BATCHES)).min(1)
        least[end] = times.min()
        best_start[end] = end - 1 - times.argmin()
    cuts = [groups]
    while cuts[0]:
        cuts.insert(0, best_start[cuts[0]])
    return np.searchsorted(cuts, group, side="right") - 1, float(least[-1])


def _levels_within_stages(tree: Tree, stage_of: np.ndarray) -> np.ndarray:
    """For each front, how many of its stage must go before it, one after another."""
    level = np.zeros_like(stage_of)
    for fronts in reversed(tree.generations()):
        fronts = fronts[stage_of[fronts] == stage_of[tree.parent[fronts]]]
        np.maximum.at(level, tree.parent[fronts], level[fronts] + 1)
    return level


def _best_batch(fronts_by_level: np.ndarray, time_each: float) -> tuple[int, np.ndarray]:
    """The quickest size of a batch, and the steps that each level then takes."""
    even_splits = np.unique(ceil_divide(fronts_by_level[:, None], np.arange(1, 9)))
    batches = np.union1d(even_splits[even_splits <= _BATCHES[-1]], _BATCHES)
    steps = ceil_divide(fronts_by_level, batches[:, None])
    best = np.argmin(steps.sum(1) * (_STEP_TIME + batches * time_each))
    return int(batches[best]), steps[best]
