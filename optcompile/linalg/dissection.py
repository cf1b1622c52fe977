"""The order of elimination: nested dissection by breadth-first levels (George and Liu, 1978), on the host.

A separator cuts each connected part of the matrix's graph, and is eliminated after the parts that it leaves.
All parts at one depth are cut together, so the work is a few array operations for each depth.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components

from optcompile.linalg.colouring import marked
from optcompile.linalg.indexing import row_numbers

_SMALLEST_CUT = 7  # nodes; a smaller part is one front
_DEEPEST = 96  # cuts that halve need far fewer; what is left at this depth is taken as dense
_HUB = 10  # times the root of a part's size, the degree from which a node goes last, as in AMD


class Tree(NamedTuple):
    """Of fronts: nodes that are eliminated together. A parent has a lower number than its children."""

    owner: np.ndarray  # the front of each node
    parent: np.ndarray  # -1 for a root
    depth: np.ndarray  # it never falls as the number rises
    boundary: Any  # `csr_array`: for each front, the nodes of its ancestors that its elimination updates

    @property
    def pivots(self) -> np.ndarray:
        return np.bincount(self.owner, minlength=self.parent.size)

    def generations(self) -> list[np.ndarray]:
        """The fronts at each depth, but for the roots."""
        return np.split(np.arange(self.depth.size), np.flatnonzero(np.diff(self.depth)) + 1)[1:]

    def upwards(self, combine: np.ufunc, values: np.ndarray, increment: int = 0) -> np.ndarray:
        """Each front's value, combined with the results of its children plus `increment`."""
        values = values.copy()
        for fronts in reversed(self.generations()):
            combine.at(values, self.parent[fronts], values[fronts] + increment)
        return values

    def merged(self, joins: np.ndarray) -> "Tree":
        """With the marked fronts made part of their parents."""
        kept = ~joins | (self.parent < 0)
        number = np.cumsum(kept) - 1
        for fronts in self.generations():
            number[fronts] = np.where(kept[fronts], number[fronts], number[self.parent[fronts]])
        parent = np.where(self.parent < 0, -1, number[self.parent])
        return Tree(number[self.owner], parent[kept], self.depth[kept], self.boundary[kept])


def dissected(graph: Any) -> Tree:
    """For a symmetric `csr_array`."""
    size = graph.shape[0]
    nodes, above, owner = np.arange(size), np.full(size, -1), np.empty(size, np.int64)
    tail, head = row_numbers(graph.indptr).astype(np.int32), graph.indices.astype(np.int32)  # among `nodes`
    inner, outer = np.zeros(0, np.int32), np.zeros(0, np.int64)  # edges from `nodes` to separators
    parents, boundaries, fronts = [], [], 0
    while nodes.size:
        indptr = np.searchsorted(tail, np.arange(nodes.size + 1, dtype=np.int32)).astype(np.int32)
        count, part = connected_components(_graph(indptr, head), connection="strong")
        parent = np.empty(count, np.int64)
        parent[part] = above
        parents.append(parent)
        boundaries.append(marked(part[inner], outer, (count, size)))
        last = _separators(indptr, tail, head, part) | (len(parents) == _DEEPEST)
        owner[nodes[last]] = fronts + part[last]
        number, from_left, to_last = np.cumsum(~last, dtype=np.int32) - 1, ~last[tail], last[head]
        cut, whole, stays = from_left & to_last, from_left & ~to_last, ~last[inner]
        inner = number[np.concatenate([inner[stays], tail[cut]])]
        outer = np.concatenate([outer[stays], nodes[head[cut]]])
        tail, head = number[tail[whole]], number[head[whole]]
        nodes, above, fronts = nodes[~last], fronts + part[~last], fronts + count
    depth = np.repeat(np.arange(len(parents)), list(map(len, parents)))
    return Tree(owner, np.concatenate(parents), depth, scipy.sparse.vstack(boundaries, format="csr"))


def _graph(indptr: np.ndarray, head: np.ndarray) -> Any:
    return scipy.sparse.csr_array((np.ones(head.size), head, indptr), shape=(indptr.size - 1,) * 2)


def _separators(indptr: np.ndarray, tail: np.ndarray, head: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Which nodes go last in their part: its hubs, or one level, or all of it where no cut is worth making.

    The level is that with the fewest nodes for each node on its smaller side.
    """
    sizes, degree = np.bincount(part), np.diff(indptr)
    level = _levels(indptr, head, _least(degree, part))
    level = _levels(indptr, head, _least(degree - level * part.size, part))  # from a farthest node
    heights = np.zeros(sizes.size, np.int64)
    np.maximum.at(heights, part, level + 1)
    layer = (np.cumsum(heights) - heights)[part] + level  # the levels of all parts, numbered through
    needed = np.zeros(part.size, bool)  # a node that does not touch the next level separates nothing
    needed[tail[level[head] > level[tail]]] = True
    widths, of = np.bincount(layer), np.repeat(np.arange(sizes.size), heights)
    cut, beyond = np.bincount(layer[needed], minlength=widths.size), np.cumsum(sizes)[of] - np.cumsum(widths)
    smaller = np.minimum(beyond, sizes[of] - beyond - cut)
    best = _least(np.where(smaller > 0, cut / np.maximum(smaller, 1), np.inf), of)
    whole = (sizes < _SMALLEST_CUT) | (smaller[best] == 0) | (2 * cut[best] > sizes)
    hub = degree > _HUB * np.sqrt(sizes)[part]
    hubs = np.bincount(part[hub], minlength=sizes.size)
    by_hubs = (hubs > 0) & (whole | (hubs <= cut[best]))
    return np.where(by_hubs[part], hub, whole[part] | (needed & (layer == best[part])))


def _least(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The first place of the least value in each group."""
    lowest = np.full(groups.max() + 1, values.max())
    np.minimum.at(lowest, groups, values)
    places = np.flatnonzero(values == lowest[groups])
    return places[np.unique(groups[places], return_index=True)[1]]


def _levels(indptr: np.ndarray, head: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Each node's distance from the root of its part."""
    source = indptr.size - 1
    ends = np.concatenate([indptr, [head.size + roots.size]]).astype(np.int32)
    before = breadth_first_order(_graph(ends, np.concatenate([head, roots.astype(np.int32)])), source)[1]
    before[source] = source
    distance = (before != source).astype(np.int64)
    while (before != source).any():  # each pass doubles the reach of `before`
        distance, before = distance + distance[before], before[before]
    return distance[:-1]
