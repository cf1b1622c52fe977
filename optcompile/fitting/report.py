"""What is reported of a fit: its goodness, the printed tables, and tables for other programs."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.scipy.special
import numpy as np
import scipy.special

from optcompile.base.arrays import AnyArray, namespace
from optcompile.fitting.covariance import Measured

_MOST_ROWS = 40  # of unknowns; beyond them only those with a flag are listed, as many again
_MOST_PAIRS = 10
_STRONG = 0.5  # a correlation that is worth listing
_LARGE_PULL = 3

ON_BOUND = "on a bound"
UNDETERMINED = "not identifiable"
_OF_ALL = ("tied", "derived")  # flags that every fit of a batch has alike
_ERRORDEFS = {
    "0.5": ", as for a negative log-likelihood; for a chi-squared, pass errordef=1",
    "1": ", as for a chi-squared",
}


class Noise(NamedTuple):
    """What the problem says of its data."""

    rows: int = 0  # real residuals, those that are left out included; 0 if that is not known
    counts: bool = False  # whether they are Poisson's
    weighted: bool = False  # whether it has their `sigma` or `cov`
    sets: tuple[tuple[str, int], ...] = ()  # of a joint fit: each name, with its place in `Parts`
    priors: tuple[int, ...] = ()  # the places of the real unknowns that have one


class Parts(NamedTuple):
    """Of the chi-squared, for each data set and for each prior."""

    chi2: AnyArray | None
    points: AnyArray | None
    mean: AnyArray | None
    sd: AnyArray | None


class Goodness(NamedTuple):
    """How well a model fits, and what its errors assume. The statistics take any leading axes."""

    measured: Measured
    absolute_sigma: bool
    noise: Noise

    @property
    def scaled(self) -> bool:
        """Whether the noise was estimated from the residuals."""
        return self.measured.dof is not None and not (self.absolute_sigma or self.noise.counts)

    @property
    def robust(self) -> bool:
        """Whether the loss discounts outliers, so that the fit does not minimise `chi2`."""
        return self.measured.chi2 is not None

    @property
    def chi2(self) -> AnyArray | None:
        if self.measured.dof is None:
            return None
        return self.measured.chi2 if self.robust else 2 * self.measured.value

    @property
    def redchi(self) -> AnyArray | None:
        dof = self.measured.dof
        if dof is None:
            return None
        return self.chi2 / namespace(dof).where(dof > 0, dof.astype(self.measured.value.dtype), np.nan)

    @property
    def variance(self) -> np.ndarray:
        """On the host: twice the rise of the objective at one standard error."""
        return np.asarray(self.measured.spread.sigma, float) ** 2

    @property
    def free(self) -> AnyArray:
        """The number of directions that the data determine."""
        return self.measured.spread.rank - (0 if self.measured.active is None else self.measured.active)

    @property
    def points(self) -> AnyArray:
        return (self.measured.dof + self.free).astype(self.measured.value.dtype)

    @property
    def log_likelihood(self) -> AnyArray:
        """But for a constant. It is that of the loss, since outliers would decide one from `chi2`."""
        value = self.measured.value
        with np.errstate(all="ignore"):
            if self.scaled:
                return -self.points / 2 * namespace(value).log(2 * value / self.points)
            return -value / self.measured.spread.sigma**2

    @property
    def aic(self) -> AnyArray:
        return 2 * (self.free.astype(self.measured.value.dtype) - self.log_likelihood)

    @property
    def bic(self) -> AnyArray | None:
        if self.measured.dof is None:
            return None
        with np.errstate(divide="ignore", invalid="ignore"):
            penalty = namespace(self.free).log(self.points) * self.free.astype(self.points.dtype)
            return penalty - 2 * self.log_likelihood

    @property
    def pvalue(self) -> AnyArray | None:
        value = self.measured.value
        dof = self.measured.dof
        if dof is None or self.robust or (self.scaled and not self.noise.weighted):
            return None
        xp = namespace(value, dof)
        special = scipy.special if xp is np else jax.scipy.special
        return special.gammaincc(xp.where(dof > 0, dof.astype(value.dtype) / 2, np.nan), value)

    def heading(self) -> list[str]:
        """The lines above one fit's table."""
        dof = self.measured.dof
        if dof is None:
            errordef = f"{float(self.variance) / 2:.6g}"
            return [f"Errors from the Hessian, with errordef={errordef}{_ERRORDEFS.get(errordef, '')}"]
        statistic = "deviance" if self.noise.counts else "chi2"
        lines = [f"{statistic} {self.chi2:.6g} with {dof:,} degrees of freedom"]
        if dof > 0:
            lines[0] += f", reduced {self.redchi:.4g}"
        if dof > 0 and self.pvalue is not None:
            lines[0] += f", p = {self.pvalue:.3g}"
        if self.robust:
            lines.append("The loss is robust: the errors discount outliers, but chi2 counts them in full")
        if (missing := self.noise.rows - int(self.points)) > 0:
            lines.append(f"{missing:,} of {self.noise.rows - len(self.noise.priors):,} points left out")
        if self.noise.priors:
            lines.append(
                f"Each prior counts as one more point in the {statistic}, and the errors are not scaled"
            )
        if self.noise.counts:
            lines.append("Errors from the Poisson likelihood; p is rough where means are below about 5")
        elif self.scaled and dof:
            advice = "; if sigma is exact, pass absolute_sigma=True" if self.noise.weighted else ""
            lines.append("Errors scaled to the scatter of the residuals" + advice)
        elif self.scaled:
            lines.append("No scatter is left to scale the errors to; add data, or pass absolute_sigma=True")
        return lines


class Rows(NamedTuple):
    """The real unknowns in the user's order, then what is derived. They are the last axis of each array."""

    names: list[str]
    value: np.ndarray
    stderr: np.ndarray
    flags: dict[str, np.ndarray]


# Printed reports


def of_fit(rows: Rows, success: bool, goodness: Goodness, order: np.ndarray, parts: Parts | None) -> str:
    """Each unknown with its error and flags. `order` has the place of each in the correlation matrix."""
    measured = goodness.measured
    lines = [] if success else ["The solve did not converge, so these errors may mean nothing."]
    lines += goodness.heading()
    if measured.active:
        lines.append(f"Errors along {measured.active:,} active constraint{'s' * int(measured.active > 1)}")
    if measured.correlation is None and measured.spread.missed:
        lines.append("The Jacobian has entries outside the sparsity pattern; give one that covers them")
    cells = []
    for i, (name, value, error) in enumerate(zip(rows.names, rows.value, rows.stderr, strict=True)):
        percent = f"{100 * error / abs(value):.3g}%" if 0 < error < 9.99 * abs(value) else ""
        notes = ", ".join(flag for flag, where in rows.flags.items() if where[i])
        cells.append((name, number(value, error), f"{error:.4g}", percent, notes))
    lines += table(("unknown", "value", "stderr", "relative", ""), cells)
    if parts is not None:
        lines += _of_sets(goodness.noise, parts) + _of_priors(rows, goodness.noise, order, parts)
    if measured.correlation is not None:
        lines += _strongest_correlations(rows.names, measured.correlation[np.ix_(order, order)])
    return "\n".join(lines)


def _of_sets(noise: Noise, parts: Parts) -> list[str]:
    if parts.chi2 is None or parts.points is None:
        return []
    cells = []
    for name, place in noise.sets:
        chi2 = parts.chi2[place]
        points = parts.points[place]
        cells.append((name, f"{points:,}", f"{chi2:.6g}", f"{chi2 / points:.4g}" if points else "", ""))
    return table(("data set", "points", "deviance" if noise.counts else "chi2", "per point", ""), cells)


def _of_priors(rows: Rows, noise: Noise, order: np.ndarray, parts: Parts) -> list[str]:
    """A pull is the distance of the fitted value from the prior's mean, in units of its `sd`."""
    if parts.mean is None or parts.sd is None:
        return []
    cells = []
    in_table = np.argsort(order)[list(noise.priors)]
    for row, mean, sd in sorted(zip(in_table, parts.mean, parts.sd, strict=True)):
        pull = (rows.value[row] - mean) / sd
        note = "at odds with the data" if abs(pull) > _LARGE_PULL else ""
        note = "fixed" if rows.flags["fixed"][row] else note
        cells.append((rows.names[row], number(mean, sd), f"{sd:.4g}", f"{pull:+.2f}", note))
    return table(("prior", "mean", "sd", "pull", ""), cells)


def _strongest_correlations(names: list[str], correlation: np.ndarray) -> list[str]:
    strengths = np.triu(np.nan_to_num(np.abs(correlation)), 1).ravel()
    strong = np.flatnonzero(strengths >= _STRONG)
    if not strong.size:
        return []
    strongest = strong[np.argsort(-strengths[strong], kind="stable")[:_MOST_PAIRS]]
    pairs = [divmod(place, len(correlation)) for place in strongest]
    cells = [(f"{names[i]}, {names[j]}", f"{correlation[i, j]:+.4f}", "") for i, j in pairs]
    lines = table(("correlations", "", ""), cells)
    if len(strong) > len(pairs):
        lines.append(f"  and {len(strong) - len(pairs):,} more beyond {_STRONG}")
    return lines


def of_batch(rows: Rows, success: np.ndarray) -> str:
    """The typical error of each unknown, and in how many fits it is flagged."""
    title = f"Errors of {success.size:,} fits, of which {np.sum(success):,} converged"
    cells = []
    for i, name in enumerate(rows.names):
        errors = rows.stderr[success, i]
        counts = {flag: np.sum(where[success, i]) for flag, where in rows.flags.items()}
        notes = [flag if flag in _OF_ALL else f"{flag} in {n:,}" for flag, n in counts.items() if n]
        cells.append((name, f"{np.median(errors):.4g}" if errors.size else "", ", ".join(notes)))
    return "\n".join([title, *table(("unknown", "median stderr", ""), cells)])


def number(value: float, error: float) -> str:
    """With enough digits to show it to a hundredth of its error."""
    if not (0 < error < math.inf and 0 < abs(value) < math.inf):
        return f"{value:.6g}"
    digits = math.ceil(math.log10(abs(value) / error)) + 3
    return f"{value:.{min(max(6, digits), 15)}g}"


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


def _in_turns(names: list[str]) -> list[int]:
    """Indices that take one entry of each array in turn, so that a long array hides no other unknown."""
    counters: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
    turns = [next(counters[name.rpartition("[")[0] or name]) for name in names]
    return sorted(range(len(names)), key=turns.__getitem__)


# Tables for other programs


def by_unknown(rows: Rows) -> dict[str, Any]:
    columns = {
        "value": rows.value,
        "stderr": rows.stderr,
        "at_bound": rows.flags[ON_BOUND],
        "identifiable": ~rows.flags[UNDETERMINED],
        **{flag: rows.flags[flag] for flag in ("fixed", "tied", "derived")},
    }
    return {key: dict(zip(rows.names, plain(column), strict=True)) for key, column in columns.items()}


def by_fit(rows: Rows, statistics: dict[str, AnyArray | None]) -> dict[str, Any]:
    columns = {}
    for i, name in enumerate(rows.names):
        columns[name] = plain(rows.value[..., i])
        columns[f"{name} stderr"] = plain(rows.stderr[..., i])
    for name, column in statistics.items():
        if column is not None:
            columns[f"fit {name}" if name in columns else name] = plain(column)
    return columns


def plain(array: np.ndarray) -> list[Any]:
    """A flat list of Python's own types, with None where JSON has no number."""
    array = np.ravel(array)
    return np.where(np.isfinite(array), array.astype(object), np.array(None)).tolist()
