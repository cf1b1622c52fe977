"""The names of the unknowns, such as `peak.width` or `centre[0]`: as reports print and users type them."""

import collections
import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import PyTree, leaf_names, real_size
from optcompile.base.ordering import user_order
from optcompile.problem.labels import Axes

_ROOT = re.compile(r"^u(\.|(?=\[)|$)")
_INDEXED = re.compile(r"(.*)\[\s*(-?\d+(?:\s*,\s*-?\d+)*)\s*\]")
_LISTED = 12  # names in a message


def _printed(path: str) -> str:
    return path if path[:1].isidentifier() else f"u.{path}" if path else "u"


def element_names(tree: PyTree, parts: tuple[str, str] = (".real", ".imag")) -> list[str]:
    """A name for each real unknown, in the order of `flatten_real`. `parts` end those of a complex one."""
    return [
        f"{_printed(path)}{list(index) or ''}{part}"
        for path, leaf in zip(leaf_names(tree), jax.tree.leaves(tree), strict=True)
        for part in (parts if leaf.dtype.kind == "c" else ("",))
        for index in np.ndindex(leaf.shape)
    ]


def element_ranges(tree: PyTree) -> list[np.ndarray]:
    """For each leaf, the places of its real unknowns in the order of `flatten_real`."""
    ends = np.cumsum([0, *map(real_size, jax.tree.leaves(tree))])
    return list(map(np.arange, ends[:-1], ends[1:]))


def element_order(tree: PyTree) -> np.ndarray:
    """The places of the real unknowns, in the order in which the user wrote them."""
    return np.concatenate(list(map(element_ranges(tree).__getitem__, user_order(tree))))


class Selection(NamedTuple):
    """What a name stands for: consecutive leaves, or part of one."""

    leaves: range
    index: tuple[int, ...] = ()  # type: ignore[assignment]


class Names:
    """Looks up the names within a pytree of arrays, whose leaves may have labelled `axes`."""

    def __init__(self, tree: PyTree, axes: Sequence[Axes] = ()) -> None:
        self._likes, self._paths = jax.tree.leaves(tree), leaf_names(tree)
        covered = collections.defaultdict(list)
        for leaf, path in enumerate(self._paths):
            for end in {0, len(path), *(dot.start() for dot in re.finditer(r"\.", path))}:
                covered[path[:end]].append(leaf)
        self._known = {name: Selection(range(x[0], x[-1] + 1)) for name, x in covered.items()}
        # A key may hold a dot, and then its siblings can lie between the leaves that begin alike.
        self._known = {name: x for name, x in self._known.items() if len(x.leaves) == len(covered[name])}
        self._known |= {path: Selection(range(leaf, leaf + 1)) for leaf, path in enumerate(self._paths)}
        self._labels = {
            f"{path}.{label}".removeprefix("."): Selection(range(leaf, leaf + 1), (place,))
            for leaf, (path, own) in enumerate(zip(self._paths, axes, strict=False))
            if own and own[0].labels is not None and own[0].labels.is_unique
            for place, label in enumerate(own[0].labels)
        }

    def find(self, name: str) -> Selection | None:
        """A leading `u.` may be left out, and an item of a list may be written `peaks[0]` or `peaks.0`."""
        for text in (name, _ROOT.sub("", name)):
            if found := self._whole(text) or self._labels.get(text):
                return found
            if (indexed := _INDEXED.fullmatch(text)) and (stem := self._whole(indexed[1])):
                index, shape = [int(x) for x in indexed[2].split(",")], self._likes[stem.leaves[0]].shape
                pairs = list(zip(index, shape, strict=False))
                if len(stem.leaves) == 1 and len(pairs) == len(index) and all(-n <= i < n for i, n in pairs):
                    return stem._replace(index=tuple(i % n for i, n in pairs))
        return None

    def _whole(self, text: str) -> Selection | None:
        return self._known.get(text) or self._known.get(re.sub(r"\[(\d+)\]", r".\1", text).removeprefix("."))

    def hint(self, name: str) -> str:
        """What to write in the place of a name that was not found."""
        stem, _, part = name.rpartition(".")
        if part in ("real", "imag") and self.find(stem):
            return "the two parts of a complex unknown go together, so make them separate unknowns"
        known = list(self._labels)
        for path, like in zip(map(_printed, self._paths), self._likes, strict=True):
            ends = f"{path}{[0] * like.ndim} to {path}{[n - 1 for n in like.shape]}"
            known.append(ends if like.ndim else path)
        if len(known) > _LISTED:
            near = difflib.get_close_matches(name, known, _LISTED, cutoff=0)
            return f"the nearest of its names are {', '.join(near)}"
        return f"its names are {', '.join(known)}"
