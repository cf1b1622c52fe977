"""Names, such as `peak.width`, `centre[0]` or `peaks.*.width`: as reports print them and users type them."""

import collections
import difflib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from optcompile.base.arrays import PyTree, leaf_names, real_size
from optcompile.base.ordering import user_order
from optcompile.problem.conversion import Axes

ANY = "*"  # key or index

_ROOT = re.compile(r"^u(\.|(?=\[)|$)")
_INDEXED = re.compile(r"(.*)\[\s*(-?\d+(?:\s*,\s*-?\d+)*)\s*\]")
_BRACKETS = re.compile(r"\[([-\d*,\s]+)\]")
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
        self._likes = jax.tree.leaves(tree)
        self._paths = leaf_names(tree)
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
            indexed = _INDEXED.fullmatch(text)
            stem = self._whole(indexed[1]) if indexed else None
            if indexed and stem:
                index = [int(x) for x in indexed[2].split(",")]
                shape = self._likes[stem.leaves[0]].shape
                pairs = list(zip(index, shape, strict=False))
                if len(stem.leaves) == 1 and len(pairs) == len(index) and all(-n <= i < n for i, n in pairs):
                    return stem._replace(index=tuple(i % n for i, n in pairs))
        return None

    def select(self, name: str, singly: bool = False) -> list[Selection]:
        """All that a name stands for, in which `*` is any one key or index. It is empty for no match.

        Stars at the end of an index leave their axes whole, unless the entries are wanted `singly`.
        """
        if found := self.find(name):
            return [found]
        if ANY not in name:
            return []
        return list(self._matches(_ROOT.sub("", name), singly)) or list(self._matches(name, singly))

    def _matches(self, name: str, singly: bool) -> Iterator[Selection]:
        dotted = _BRACKETS.sub(lambda index: "." + index[1].replace(" ", "").replace(",", "."), name)
        keys = dotted.removeprefix(".").split(".")

        def beyond(known: str) -> list[str] | None:
            """The keys that follow those of a known name, if the name begins with that."""
            own = known.split(".") if known else []
            agree = len(own) <= len(keys) and all(key in (ANY, x) for key, x in zip(keys, own, strict=False))
            return keys[len(own) :] if agree else None

        labels = {} if keys[-1] == ANY else self._labels  # the indices below cover all of them
        yield from (found for known, found in (self._known | labels).items() if beyond(known) == [])
        for leaf, path in enumerate(self._paths):
            for index in _indices(beyond(path), self._likes[leaf].shape, singly):
                yield Selection(range(leaf, leaf + 1), index)

    def _whole(self, text: str) -> Selection | None:
        return self._known.get(text) or self._known.get(re.sub(r"\[(\d+)\]", r".\1", text).removeprefix("."))

    def hint(self, name: str) -> str:
        """What to write in the place of a name that was not found."""
        stem, _, part = name.rpartition(".")
        if part in ("real", "imag") and self.find(stem):
            return "the two parts of a complex unknown go together, so make them separate unknowns"
        if re.search(r"\w\*|\*\w", name):
            return "`*` stands for a whole key or index, as in `peaks.*.width`"
        known = list(self._labels)
        for path, like in zip(map(_printed, self._paths), self._likes, strict=True):
            ends = f"{path}{[0] * like.ndim} to {path}{[n - 1 for n in like.shape]}"
            known.append(ends if like.ndim else path)
        if len(known) > _LISTED:
            near = difflib.get_close_matches(name, known, _LISTED, cutoff=0)
            return f"the nearest of its names are {', '.join(near)}"
        return f"its names are {', '.join(known)}"


def _indices(keys: list[str] | None, shape: tuple[int, ...], singly: bool) -> Iterator[tuple[int, ...]]:
    """Those into an array of this shape for which the keys stand."""
    if not keys or len(keys) > len(shape):
        return iter(())
    while keys and keys[-1] == ANY and not singly:
        keys = keys[:-1]
    along = (
        [i for i in range(length) if key in (ANY, str(i), str(i - length))]
        for key, length in zip(keys, shape, strict=False)
    )
    return itertools.product(*along)
