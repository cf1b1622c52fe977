"""The printed forms of an `Uncertainty`."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from optcompile.base.arrays import Leaves, flatten_real
from optcompile.fitting.curvature import Measured

_MOST_ROWS = 40  # of unknowns; beyond them only those with a flag are listed, as many again
_MOST_PAIRS = 10
_STRONG = 0.5  # a correlation that is worth listing


def report(names: list[str], u: Leaves, measured: Measured, success: bool, absolute_sigma: bool) -> str:
    """One fit: its goodness, each unknown with its error and flags, and the strongest correlations."""
    stderr = measured.stderr
    lines = [] if success else ["The solve did not converge, so these errors may mean nothing."]
    lines += _heading(2 * float(measured.value), measured.dof, absolute_sigma)
    if measured.active:
        lines.append(f"Errors along {measured.active:,} active constraint{'s' * int(measured.active > 1)}")
    if measured.correlation is None and measured.spread.missed:
        lines.append("The Jacobian has entries outside the sparsity pattern; give one that covers them")
    flags = _flags(measured)
    rows = [
        (
            name,
            f"{x:.{_digits(x, error)}g}",
            f"{error:.4g}",
            _percent(x, error),
            ", ".join(k for k in flags if flags[k][i]),
        )
        for i, (name, x, error) in enumerate(zip(names, flatten_real(u, float, np), stderr, strict=True))
    ]
    lines += _table(("unknown", "value", "stderr", "relative", ""), rows)
    if measured.correlation is None:
        return "\n".join(lines)
    strengths = np.triu(np.nan_to_num(np.abs(measured.correlation)), 1).ravel()
    pairs = [divmod(k, len(names)) for k in np.argsort(-strengths)[:_MOST_PAIRS] if strengths[k] >= _STRONG]
    if pairs:
        lines += _table(
            ("correlations", "", ""),
            [(f"{names[i]}, {names[j]}", f"{measured.correlation[i, j]:+.4f}", "") for i, j in pairs],
        )
    return "\n".join(lines)


def summary(names: list[str], measured: Measured, success: np.ndarray) -> str:
    """A batch: the typical error of each unknown, and in how many fits it is flagged."""
    title = f"Errors of {success.size:,} fits, of which {np.sum(success):,} converged"
    flags = _flags(measured)
    rows = []
    for i, name in enumerate(names):
        errors = measured.stderr[success, i]
        counts = {flag: np.sum(where[success, i]) for flag, where in flags.items()}
        notes = ", ".join(f"{flag} in {count:,}" for flag, count in counts.items() if count)
        rows.append((name, f"{np.median(errors):.4g}" if errors.size else "", notes))
    return "\n".join([title, *_table(("unknown", "median stderr", ""), rows)])


def _heading(chi2: float, dof: np.ndarray | None, absolute_sigma: bool) -> list[str]:
    if dof is None:
        return ["Errors from the Hessian of the objective"]
    goodness = f"chi2 {chi2:.6g} with {dof:,} degrees of freedom" + (
        f", reduced {chi2 / dof:.4g}" if dof else ""
    )
    if absolute_sigma:
        return [goodness]
    if dof:
        return [goodness, "Errors scaled to the scatter of the residuals"]
    return [goodness, "No scatter is left to scale the errors to; add data, or pass absolute_sigma=True"]


def _flags(measured: Measured) -> dict[str, np.ndarray]:
    spread = measured.spread
    undetermined = np.isinf(measured.stderr) & spread.undetermined
    return {"fixed": spread.scaling == 0, "on a bound": measured.on_bound, "not identifiable": undetermined}


def _digits(value: float, error: float) -> int:
    """Enough to show the value to a hundredth of its error."""
    if not (0 < error < math.inf and 0 < abs(value) < math.inf):
        return 6
    return min(max(6, math.ceil(math.log10(abs(value) / error)) + 3), 15)


def _percent(value: float, error: float) -> str:
    return f"{100 * error / abs(value):.3g}%" if 0 < error < 9.99 * abs(value) else ""


def _in_turns(names: list[str]) -> list[int]:
    """Indices that take one entry of each array in turn, so that a long array hides no other unknown."""
    counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    turns = [next(counters[name.rpartition("[")[0] or name]) for name in names]
    return sorted(range(len(names)), key=turns.__getitem__)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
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
