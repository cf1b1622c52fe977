"""The data sets of a joint fit, so that other code can treat one curve and several alike."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

from optcompile.base.arrays import PyTree
from optcompile.problem.conversion import column_names, is_number


@dataclasses.dataclass(frozen=True)
class DataSets:
    """The structure of `y`: one array, or a dict, list or tuple with an entry for each set."""

    kind: type | None = None  # None for one array
    keys: tuple[Any, ...] = (None,)  # in the user's order

    @classmethod
    def of(cls, y: PyTree) -> Self:
        """For a `y` that has been read, so that no list is an array."""
        if isinstance(y, Mapping):
            return cls(dict, tuple(y))
        if isinstance(y, list | tuple):
            return cls(list if isinstance(y, list) else tuple, tuple(range(len(y))))
        return cls()

    @property
    def joint(self) -> bool:
        return self.kind is not None

    @property
    def names(self) -> list[str]:
        """For reports and plots."""
        return [str(key) if self.kind is dict else f"y[{key}]" for key in self.keys]

    @property
    def suffixes(self) -> list[str]:
        """For messages: what follows an argument's name to pick each set."""
        return [f"[{key!r}]" if self.joint else "" for key in self.keys]

    @property
    def structure(self) -> str:
        if self.kind is dict:
            return f"a dict with the keys {list(self.keys)}"
        return f"a list of {len(self.keys)} arrays" if self.joint else "one array"

    def covers(self, value: Any) -> bool:
        """Whether it has an entry for each set. A dict may have more, as `x` does for what is shared."""
        if self.kind is dict:
            return isinstance(value, Mapping) and all(key in value for key in self.keys)
        return not self.joint or (isinstance(value, list | tuple) and len(value) == len(self.keys))

    def matches(self, value: Any) -> bool:
        """Whether it has those entries and no others."""
        return self.covers(value) and (not self.joint or len(value) == len(self.keys))

    def split(self, value: Any) -> list[Any]:
        """What each set has of a value. One that has no entries for the sets is shared by all."""
        if self.joint and self.covers(value):
            return [value[key] for key in self.keys]
        return [value] * len(self.keys)

    def rows(self, *values: Any) -> list[tuple[Any, ...]]:
        """For each set, what it has of each value."""
        return list(zip(*map(self.split, values), strict=True))

    def join(self, items: Iterable[Any]) -> PyTree:
        if self.kind is dict:
            return dict(zip(self.keys, items, strict=True))
        return next(iter(items)) if self.kind is None else self.kind(items)

    def replaced(self, value: Any, items: Iterable[Any]) -> PyTree:
        """A value that `covers` the sets, with other entries for them."""
        if self.kind is dict:
            return {**value, **self.join(items)}
        if not self.joint:
            return self.join(items)
        return value._make(items) if hasattr(value, "_make") else type(value)(items)

    def check(self, name: str, value: Any) -> None:
        """Refuse an argument that is neither by set, nor one number for all of them."""
        is_scalar = is_number(value) or (getattr(value, "ndim", None) == 0 and not column_names(value))
        if not (value is None or is_scalar or self.matches(value)):
            raise ValueError(f"{name} must be {self.structure}, as y is, not {value!r:.60}.")
