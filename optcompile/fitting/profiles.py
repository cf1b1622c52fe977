"""`Profile`: what `profile` returns. `crossings.py` finds the ends of its intervals."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base import checks
from optcompile.base.arrays import PyTree, flatten_real, is_inexact, real_mask, unflatten_real
from optcompile.base.context import precision
from optcompile.fitting import report
from optcompile.fitting.crossings import Ends, Fits, Rays, Refitter, crossings, threshold
from optcompile.fitting.errors import Uncertainty
from optcompile.problem.conversion import Axes, as_arrays
from optcompile.problem.names import ANY, Names, Selection, element_order, element_ranges

_GUESS = 0.1  # of a quantity's size, in the place of a standard error that it lacks
_LOWER = 1e-2  # of the rise at one standard error: a point that is lower by more is a better minimum
_MARGIN = 0.7  # of each side of an interval, by which a curve goes on beyond it
_OPEN_SIDE = 4  # standard errors, for which a curve follows a side that has no end
_MOST_POINTS = 10_000


class Quantities:
    """What a profile can hold, in columns: the real unknowns, the tied ones again, and then what is derived.

    Attributes:
        values: With a row for each fit.
        stderr: Likewise.
        scales: Those errors, with a guess where there is none.
    """

    def __init__(
        self, errors: Uncertainty, derived: Mapping[str, Callable[..., Any]], axes: Sequence[Axes]
    ) -> None:
        errors = jax.device_get(errors)
        rows = errors._rows()
        self._errors = errors
        self._derived = derived
        self._names = Names(errors._tree, axes)
        self._order = element_order(errors._tree)
        self._tied = list(errors._unknowns.tied)
        self._size = len(self._order)

        # For each column, its row in the report
        unknowns = np.argsort(self._order)
        places = np.concatenate([unknowns, unknowns[self._tied], np.arange(self._size, len(rows.names))])
        self._printed = [rows.names[place] for place in places]
        self._derived_columns = range(self._size + len(self._tied), len(places))
        self._fixed = np.asarray(rows.flags["fixed"].reshape(-1, len(rows.names))[:, places].all(0))
        self.values = rows.value.reshape(-1, len(rows.names))[:, places].astype(float)
        self.stderr = rows.stderr.reshape(-1, len(rows.names))[:, places].astype(float)
        guess = _GUESS * np.where(self.values == 0, 1, np.abs(self.values))
        self.scales = np.where(np.isfinite(self.stderr) & (self.stderr > 0), self.stderr, guess)

    def none_held(self, count: int) -> np.ndarray:
        """Rows for `Refitter.fit`."""
        return np.full((count, self.values.shape[1]), np.nan)

    def constraints(self, u: PyTree, p: PyTree = None) -> jax.Array:
        """The quantities after the unknowns, as a problem's `cons`."""
        unknowns = flatten_real([x for x in jax.tree.leaves(u) if is_inexact(x)], jnp.result_type(float))
        leaves = jax.tree.leaves([as_arrays(fn(u)) for fn in self._derived.values()])
        return flatten_real([unknowns[np.array(self._tied, int)], *leaves], unknowns.dtype)

    def at(self, u: np.ndarray) -> np.ndarray:
        """All of them, for rows of real unknowns."""
        if not self._derived:
            return np.concatenate([u, u[:, self._tied]], axis=1)
        unknowns = self._errors._unknowns
        with precision(self._errors._measured.value.dtype == np.float64):
            leaves = unflatten_real(u, unknowns.likes)
            others = jax.vmap(lambda x: self.constraints(unknowns.template.fill(x)))(leaves)
        return np.concatenate([u, others], axis=1)

    def tangents(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """How the unknowns follow unknown `i` along its profile, `C[i] / C[i, i]`; zero if not known."""
        if self._errors._measured.covariance is None:
            return np.zeros((len(rows), self._size))
        covariance = self._errors._measured.covariance.reshape(-1, self._size, self._size)
        own = np.minimum(columns, self._size - 1)
        with np.errstate(all="ignore"):
            slopes = covariance[rows, own] / covariance[rows, own, own, None]
        return np.where(np.isfinite(slopes) & (columns == own)[:, None], slopes, 0)

    def radius(self, rows: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """So many standard errors of each unknown, by fit; infinite for one that has no error."""
        radius = self.stderr[rows, : self._size] * deviations[rows, None]
        return np.where(radius > 0, radius, np.inf)

    def chosen(self, names: Any) -> dict[str, int]:
        """The columns for the argument `names`."""
        if names is None:
            likes = self._errors._unknowns.likes
            is_complex = real_mask([np.full(x.shape, x.dtype.kind == "c") for x in likes], likes, np)
            free = [i for i in self._order if not (self._fixed[i] or is_complex[i] or i in self._tied)]
            found = {self._printed[i]: i for i in (*free, *self._derived_columns)}
        else:
            listed = [names] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
            if not all(isinstance(name, str) for name in listed):
                raise TypeError(f"names must list names as a report prints them, not {names!r:.60}.")
            found = {key: i for name in listed for key, i in self.named(name, "names").items()}
        if not found:
            raise ValueError(
                "There is nothing to profile; give the names of real unknowns that are not fixed."
            )
        return found

    def named(self, name: str, argument: str) -> dict[str, int]:
        """The columns that a name stands for."""
        if selections := self._names.select(name):
            return self._selected(name, selections)
        derived = {self._printed[i]: i for i in self._derived_columns}
        found = {x: i for x, i in derived.items() if x == name or x.startswith((f"{name}[", f"{name}."))}
        if not found:
            raise ValueError(f"{argument} has {name!r}, which is not in u0; {self._names.hint(name)}.")
        return found

    def _selected(self, name: str, selections: list[Selection]) -> dict[str, int]:
        """A single unknown keeps the user's spelling."""
        likes = self._errors._unknowns.likes
        chosen = [(leaf, x.index) for x in selections for leaf in x.leaves]
        if any(likes[leaf].dtype.kind == "c" for leaf, _ in chosen):
            raise ValueError(
                f"{name!r} is complex, so it has no interval; make its two parts separate unknowns."
            )
        ranges = element_ranges(likes)
        parts = [ranges[leaf].reshape(likes[leaf].shape)[index] for leaf, index in chosen]
        places = self._order[np.isin(self._order, np.concatenate(parts, axis=None))]
        free = [i for i in places if not self._fixed[i]]
        if not free:
            raise ValueError(f"{name!r} is fixed, so it has no interval; free it, or leave it out.")
        columns = [self._size + self._tied.index(i) if i in self._tied else i for i in free]
        if len(places) == 1 and ANY not in name:
            return {name: columns[0]}
        return {self._printed[i]: i for i in columns}


class Curve(NamedTuple):
    """A profile.

    Attributes:
        values: Of the quantity that is held.
        rise: Of twice the negative log-likelihood, which is one at a standard error. NaN where a fit failed.
    """

    values: np.ndarray
    rise: np.ndarray


class Profile:
    """Profile-likelihood intervals, which print as a report. For a batch, each number is an array.

    Attributes:
        names: Of the quantities. They are the keys of the dicts below.
        level: The chance that an interval covers the truth.
        values: At the solution.
        lower: The lower ends: the bound where that comes first, and minus infinity where there is no end.
        upper: The upper ends, likewise.
        at_bound: For each name, a pair: whether each end is a bound, or the edge of where the model is valid.
        converged: Whether the fits at both ends converged, and met the level.
        found_lower: Whether some fit was lower than the solution. The ends are then NaN.
        best: The unknowns of the lowest fit, shaped like `u`. With `found_lower`, solve again from there.
        errors: The `Uncertainty` of the solution.
    """

    _refitter: Refitter | None = None  # a pickle has none

    def __init__(
        self,
        errors: Uncertainty,
        quantities: Quantities,
        refitter: Refitter,
        names: Mapping[str, int],
        level: float,
    ) -> None:
        self.errors = errors
        self.level = level
        self.names = list(names)
        self._quantities = quantities
        self._refitter = refitter
        self._solution = Fits(*map(np.array, refitter.lowest))
        self._fits = np.shape(errors._success)
        columns = np.array(list(names.values()))
        ends = self._ends(columns, level, dimensions=1)
        kept = () if self._fits else enumerate(names.values())  # for `curve`, which a batch lacks
        self._known_ends = {column: Ends(*(x[:, at, None] for x in ends)) for at, column in kept}

        def by_name(rows: np.ndarray) -> dict[str, Any]:
            return {name: row.reshape(self._fits)[()] for name, row in zip(names, rows, strict=True)}

        self.values = by_name(quantities.values[:, columns].T)
        self.lower, self.upper = map(by_name, ends.value)
        self.converged = by_name(ends.converged[0] & ends.converged[1])
        below, above = map(by_name, ends.at_bound)
        self.at_bound = {name: (below[name], above[name]) for name in names}
        self.found_lower: Any = False
        self._note_lowest()

    def curve(self, name: str, points: int = 41) -> Curve:
        """The profile of one quantity, across its interval and a little beyond."""
        column = self._column("name", name)
        points = _read_points(points)
        ends = self._known_ends.get(column) or self._ends(np.array([column]), self.level, dimensions=1)
        centre = self._quantities.values[0, column]
        sides = np.abs(ends.value.ravel() - centre) * (1 + _MARGIN)
        sides = np.where(np.isinf(sides), _OPEN_SIDE * self._quantities.scales[0, column], sides)
        low, high = np.where(ends.at_bound.ravel(), ends.value.ravel(), centre + sides * [-1, 1])
        if column < self._solution.u.shape[1]:  # it is an unknown, so it has bounds
            refitter = self._require_refitter()
            low, high = np.clip([low, high], refitter.low[0, column], refitter.high[0, column])
        values = np.linspace(low, high, points)
        rise = self._fits_at(column, values, ends).value - self._solution.value
        self._note_lowest()
        return Curve(values=values, rise=2 * rise / self.errors._goodness.variance)

    def contour(self, a: str, b: str, *, level: float | None = None, points: int = 64) -> np.ndarray:
        """The edge of the joint confidence region of two quantities, as a closed polygon of rows `(a, b)`.

        Args:
            a: The region is cut into slices across this one, so it may be curved, but not fold back.
            b: The other.
            level: The chance that it covers both true values; by default that of the intervals. So it is
                wider than they are.
            points: About how many.
        """
        first = self._column("a", a)
        second = self._column("b", b)
        points = _read_points(points)
        level = self.level if level is None else level
        checks.check_number("level", level, strict=True, below=1)
        if first == second:
            raise ValueError(f"a and b are both {a!r}; give two different names.")
        ends = self._ends(np.array([first]), level, dimensions=2)
        _require_closed(a, ends, level)
        # The slices crowd towards the ends, so that an ellipse gets evenly spaced points.
        low, high = ends.value.ravel()
        angles = np.linspace(0, np.pi, points // 2 + 1)
        slices = np.clip((high + low) / 2 - (high - low) / 2 * np.cos(angles), low, high)
        minima = self._fits_at(first, slices, ends)
        feasible = ~np.isnan(minima.value)
        slices = slices[feasible]
        sides = self._ends_of_slices(first, second, slices, minima.take(feasible), level)
        self._note_lowest()
        if self.found_lower:
            raise ValueError(self._lower_message)
        _require_closed(b, sides, level)
        if not (ends.converged.all() and sides.converged.all() and feasible.all()):
            raise ValueError(
                f"Some fits on the contour of {a} and {b} did not converge, or the profile jumps there. Swap "
                "the two names, lower the level, or give profile a larger maxiters."
            )
        edge = np.stack([np.broadcast_to(slices, sides.value.shape), sides.value], axis=-1)
        return np.concatenate([edge[0], edge[1, ::-1], edge[0, :1]])

    def to_dict(self) -> dict[str, Any]:
        """A table for `pandas.DataFrame` or `json.dump`, laid out as that of `Uncertainty.to_dict`."""
        columns = {
            "value": self.values,
            "lower": self.lower,
            "upper": self.upper,
            "converged": self.converged,
        }
        if not self._fits:
            return {
                key: {x: report.plain(column[x])[0] for x in self.names} for key, column in columns.items()
            }
        return {
            name if key == "value" else f"{name} {key}": report.plain(column[name])
            for name in self.names
            for key, column in columns.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        """Without the problem, so that `curve` and `contour` are gone."""
        return self.__dict__ | {"_refitter": None, "_quantities": None, "_known_ends": {}}

    # The search

    def _ends(self, columns: np.ndarray, level: float, dimensions: int) -> Ends:
        """With the axes: lower or upper, quantity, fit."""
        quantities = self._quantities
        count = len(self._solution.u)
        rows = np.tile(np.arange(count), len(columns))
        quantity = np.repeat(columns, count)
        held = quantities.none_held(len(rows))
        held[np.arange(len(rows)), quantity] = quantities.values[rows, quantity]
        rise = np.ravel(threshold(self.errors._goodness, level, dimensions))
        deviations = self._deviations(rise)
        rays = Rays(
            rows=rows,
            origin=self._solution.u[rows],
            held=held,
            value=self._solution.value[rows],
            target=(self._solution.value + rise)[rows],
            quantity=quantity,
            step=quantities.scales[rows, quantity] * deviations[rows],
            tangent=quantities.tangents(rows, quantity),
            radius=quantities.radius(rows, deviations),
        )
        ends = crossings(self._require_refitter(), rays)
        return Ends(*(x.reshape(2, len(columns), count, *x.shape[2:]) for x in ends))

    def _ends_of_slices(
        self, first: int, second: int, slices: np.ndarray, minima: Fits, level: float
    ) -> Ends:
        """Of the `second` quantity in a joint region, with the `first` held at each of the `slices`."""
        quantities = self._quantities
        rows = np.zeros(len(slices), int)
        held = quantities.none_held(len(slices))
        held[:, first] = slices
        held[:, second] = quantities.at(minima.u)[:, second]
        rise = threshold(self.errors._goodness, level, dimensions=2)
        remaining = np.maximum(self._solution.value + rise - minima.value, 0)
        rays = Rays(
            rows=rows,
            origin=minima.u,
            held=held,
            value=minima.value,
            target=minima.value + remaining,
            quantity=np.full(len(slices), second),
            step=quantities.scales[0, second] * np.sqrt(np.maximum(remaining / rise, _LOWER)),
            tangent=np.zeros_like(minima.u),
            radius=quantities.radius(rows, self._deviations(rise)),
        )
        return crossings(self._require_refitter(), rays)

    def _deviations(self, rise: np.ndarray) -> np.ndarray:
        """For each fit, at how many standard errors a parabola has risen so far."""
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(np.sqrt(2 * rise / np.ravel(self.errors._goodness.variance)), nan=1)

    def _fits_at(self, column: int, values: np.ndarray, ends: Ends) -> Fits:
        """With one quantity at these values: the better of fits from the solution and from towards an end."""
        u = self._solution.u
        count = len(values)
        centre = self._quantities.values[0, column]
        side = (values > centre).astype(int)
        with np.errstate(all="ignore"):
            share = np.nan_to_num((values - centre) / (ends.value.ravel()[side] - centre), posinf=0, neginf=0)
        towards_end = u + np.minimum(share, 1)[:, None] * (ends.u[side, 0, 0] - u)
        starts = np.concatenate([towards_end, u.repeat(count, 0)])
        held = self._quantities.none_held(2 * count)
        held[:, column] = np.tile(values, 2)
        fits = self._require_refitter().fit(np.zeros(2 * count, int), starts, held)
        better = np.nan_to_num(fits.value, nan=np.inf).reshape(2, count).argmin(0)
        return fits.take(better * count + np.arange(count))

    def _note_lowest(self) -> None:
        """If any fit so far was lower than the solution, the intervals do not hold."""
        lowest = self._require_refitter().lowest
        unknowns = self.errors._unknowns
        unit = np.ravel(self.errors._goodness.variance) / 2
        slack = np.ravel(np.asarray(self.errors._measured.slack, float))
        lower = lowest.value < self._solution.value - np.maximum(_LOWER * unit, np.minimum(slack, unit))
        is_news = lower.any() and not np.any(self.found_lower)
        self.found_lower = lower.reshape(self._fits)[()]
        best = np.where(lower[:, None], lowest.u, self._solution.u).reshape(*self._fits, -1)
        self.best: PyTree = unknowns.template.fill(unflatten_real(best, unknowns.likes))
        for name in self.names:
            self.lower[name] = np.where(self.found_lower, np.nan, self.lower[name])[()]
            self.upper[name] = np.where(self.found_lower, np.nan, self.upper[name])[()]
        if is_news:
            checks.warn(self._lower_message)

    def _require_refitter(self) -> Refitter:
        if self._refitter is None:
            raise ValueError("This profile was pickled without its problem; call profile again.")
        return self._refitter

    def _column(self, argument: str, name: str) -> int:
        if self._fits:
            raise ValueError("This is the profile of a batch; for a curve or a contour, profile one fit.")
        self._require_refitter()
        columns = list(self._quantities.named(name, argument).values()) if isinstance(name, str) else []
        if len(columns) != 1:
            raise ValueError(
                f"{argument} must be the name of one number, as a report prints it, not {name!r:.60}."
            )
        return columns[0]

    # The report

    def __repr__(self) -> str:
        lines = [f"{100 * self.level:.4g}% profile intervals"]
        if self.errors._goodness.scaled:
            lines[0] += ", by the F test"
        if self._fits:
            lines[0] += f", of {np.size(self.found_lower):,} fits"
        elif not self.errors._success:
            lines.append("The solve did not converge, so these intervals may mean nothing.")
        if np.any(self.found_lower):
            lines.append(self._lower_message)
        if self._fits:
            header = ["unknown", "median minus", "median plus", ""]
            rows = [self._row_of_batch(name) for name in self.names]
        else:
            header = ["unknown", "value", "minus", "plus", "lower", "upper", ""]
            rows = [self._row_of_fit(name) for name in self.names]
        return "\n".join(lines + report.table(header, rows))

    def _flags(self, name: str) -> dict[str, np.ndarray]:
        return {
            "lower end at a bound": self.at_bound[name][0],
            "upper end at a bound": self.at_bound[name][1],
            "open": np.isinf(self.lower[name]) | np.isinf(self.upper[name]),
            "not converged": ~self.converged[name],
        }

    def _row_of_fit(self, name: str) -> list[str]:
        value = self.values[name]
        ends = self.lower[name], self.upper[name]
        numbers = [report.number(x, (ends[1] - ends[0]) / 2) for x in (value, *ends)]
        notes = ", ".join(flag for flag, on in self._flags(name).items() if on)
        return [name, numbers[0], *(f"{x - value:+.4g}" for x in ends), *numbers[1:], notes]

    def _row_of_batch(self, name: str) -> list[str]:
        valid = self.converged[name] & ~self.found_lower
        sides = [(x[name] - self.values[name])[valid] for x in (self.lower, self.upper)]
        notes = ", ".join(f"{flag} in {np.sum(on):,}" for flag, on in self._flags(name).items() if on.any())
        return [name, *(f"{np.median(x):+.4g}" if x.size else "" for x in sides), notes]

    @property
    def _lower_message(self) -> str:
        where = f" in {np.sum(self.found_lower):,} of the fits" if self._fits else ""
        return (
            f"The profile met a lower minimum than sol{where}, so the ends are NaN. "
            "Solve again from its `best`, as u0."
        )


def _read_points(points: Any) -> int:
    points = checks.check_count("points", points, 4)
    checks.check_number("points", points, below=_MOST_POINTS + 1)
    return points


def _require_closed(name: str, ends: Ends, level: float) -> None:
    if not np.isfinite(ends.value).all():
        raise ValueError(
            f"At level={level:g} the data set no limit to {name}, so there is no contour; "
            "give it bounds, or lower the level."
        )
