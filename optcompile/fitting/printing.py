"""The printed forms of an `Uncertainty`, and its table for other programs."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_MOST_ROWS = 40  # of unknowns; beyond them only those with a flag are listed, as many again
_MOST_PAIRS = 10
_STRONG = 0.5  # a correlation that is worth listing

ON_BOUND, UNDETERMINED = "on a bound", "not identifiable"
_OF_ALL = ("tied", "derived")  # flags that every fit of a batch has alike


class Rows(NamedTuple):
    """The real unknowns in the user's order, then what is derived. They are the last axis of each array."""

    names: list[str]
    value: np.ndarray
    stderr: np.ndarray
    flags: dict[str, np.ndarray]


def unknowns(rows: Rows) -> list[str]:
    """One fit: each unknown with its error and flags."""
    cells = [
        (
            name,
            number(x, error),
            f"{error:.4g}",
            _percent(x, error),
            ", ".join(k for k, on in rows.flags.items() if on[i]),
        )
        for i, (name, x, error) in enumerate(zip(*rows[:3], strict=True))
    ]
    return table(("unknown", "value", "stderr", "relative", ""), cells)


def correlations(names: list[str], correlation: np.ndarray) -> list[str]:
    """The strongest."""
    strengths = np.triu(np.nan_to_num(np.abs(correlation)), 1).ravel()
    strong = np.flatnonzero(strengths >= _STRONG)
    pairs = [
        divmod(k, len(names)) for k in strong[np.argsort(-strengths[strong], kind="stable")[:_MOST_PAIRS]]
    ]
    if not pairs:
        return []
    lines = table(
        ("correlations", "", ""),
        [(f"{names[i]}, {names[j]}", f"{correlation[i, j]:+.4f}", "") for i, j in pairs],
    )
    return lines + [f"  and {len(strong) - len(pairs):,} more beyond {_STRONG}"] * (len(strong) > len(pairs))


def summary(rows: Rows, success: np.ndarray) -> str:
    """A batch: the typical error of each unknown, and in how many fits it is flagged."""
    title = f"Errors of {success.size:,} fits, of which {np.sum(success):,} converged"
    cells = []
    for i, name in enumerate(rows.names):
        errors = rows.stderr[success, i]
        counts = {flag: np.sum(where[success, i]) for flag, where in rows.flags.items()}
        notes = ", ".join(
            flag if flag in _OF_ALL else f"{flag} in {count:,}" for flag, count in counts.items() if count
        )
        cells.append((name, f"{np.median(errors):.4g}" if errors.size else "", notes))
    return "\n".join([title, *table(("unknown", "median stderr", ""), cells)])


def by_unknown(rows: Rows) -> dict[str, Any]:
    columns = {"value": rows.value, "stderr": rows.stderr, "at_bound": rows.flags[ON_BOUND]}
    columns |= {"identifiable": ~rows.flags[UNDETERMINED]} | {
        x: rows.flags[x] for x in ("fixed", "tied", "derived")
    }
    return {key: dict(zip(rows.names, plain(column), strict=True)) for key, column in columns.items()}


def by_fit(rows: Rows, others: dict[str, Any]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for i, name in enumerate(rows.names):
        columns |= {name: rows.value[..., i], f"{name} stderr": rows.stderr[..., i]}
    columns |= {"fit " * (key in columns) + key: x for key, x in others.items() if x is not None}
    return {key: plain(column) for key, column in columns.items()}


def plain(array: Any) -> list[Any]:
    """A flat list of Python's own types, with None where JSON has no number."""
    array = np.ravel(array)
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()


def number(value: float, error: float) -> str:
    """With enough digits to show it to a hundredth of its error."""
    if not (0 < error < math.inf and 0 < abs(value) < math.inf):
        return f"{value:.6g}"
    return f"{value:.{min(max(6, math.ceil(math.log10(abs(value) / error)) + 3), 15)}g}"


def _percent(value: float, error: float) -> str:
    return f"{100 * error / abs(value):.3g}%" if 0 < error < 9.99 * abs(value) else ""


def _in_turns(names: list[str]) -> list[int]:
    """Indices that take one entry of each array in turn, so that a long array hides no other unknown."""
    counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    turns = [next(counters[name.rpartition("[")[0] or name]) for name in names]
    return sorted(range(len(names)), key=turns.__getitem__)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Names, numbers, and a last column of notes."""
    order = _in_turns([row[0] for row in rows])
    flagged = [index for index in order[_MOST_ROWS:] if rows[index][-1]]
    shown = [header, *(rows[index] for index in sorted(order[:_MOST_ROWS] + flagged[:_MOST_ROWS]))]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = [
        "  ".join(["", name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), note]).rstrip()
        for name, *numbers, note in shown
    ]
    hidden = len(rows) + 1 - len(shown)
    return ["", *lines, *([f"  and {hidden:,} more"] if hidden else [])]
