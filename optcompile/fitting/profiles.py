"""`Profile`: what `profile` returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optcompile.base import checks
from optcompile.base.arrays import AnyArray, PyTree, unflatten_real
from optcompile.base.checks import warn
from optcompile.fitting import printing
from optcompile.fitting.crossings import Ends, Rays, crossings
from optcompile.fitting.errors import Uncertainty
from optcompile.fitting.holding import Fits, Holder
from optcompile.fitting.quantities import Quantities

_LOWER = 1e-2  # of the rise at one standard error: a point that is lower by more is a better minimum
_MARGIN = 0.7  # of each side of an interval, by which a curve goes on beyond it
_OPEN_SIDE = 4  # standard errors, for which a curve follows a side that has no end
_MOST_POINTS = 10_000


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

    def __init__(
        self,
        errors: Uncertainty,
        quantities: Quantities,
        holder: Holder,
        names: Mapping[str, int],
        level: float,
    ) -> None:
        self.errors, self.level, self.names = errors, level, list(names)
        self._quantities, self._solution = quantities, Fits(*map(np.array, holder.lowest))
        self._holder: Holder | None = holder
        self._fits = np.shape(errors._success)
        columns = np.array(list(names.values()))
        ends = self._ends(columns, level, 1)
        kept = () if self._fits else enumerate(names.values())  # for `curve`, which a batch lacks
        self._known_ends = {column: Ends(*(x[:, at, None] for x in ends)) for at, column in kept}

        def by_name(rows: AnyArray) -> dict[str, Any]:
            return {name: row.reshape(self._fits)[()] for name, row in zip(names, rows, strict=True)}

        self.values = by_name(quantities.values[:, columns].T)
        self.lower, self.upper = map(by_name, ends.value)
        self.converged = by_name(ends.converged.all(0))
        below, above = map(by_name, ends.at_bound)
        self.at_bound = {name: (below[name], above[name]) for name in names}
        self.found_lower: Any = False
        self._note_lowest()

    def curve(self, name: str, points: int = 41) -> Curve:
        """The profile of one quantity, across its interval and a little beyond."""
        column, points = self._column("name", name), _read_points(points)
        ends = self._known_ends.get(column) or self._ends(np.array([column]), self.level, 1)
        centre = self._quantities.values[0, column]
        sides = np.abs(ends.value.ravel() - centre) * (1 + _MARGIN)
        sides = np.where(np.isinf(sides), _OPEN_SIDE * self._quantities.scales[0, column], sides)
        low, high = np.where(ends.at_bound.ravel(), ends.value.ravel(), centre + sides * [-1, 1])
        if column < self._solution.u.shape[1]:
            low, high = np.clip([low, high], self._holding.low[0, column], self._holding.high[0, column])
        values = np.linspace(low, high, points)
        rise = self._across(column, values, ends).value - self._solution.value
        self._note_lowest()
        return Curve(values, 2 * rise / self.errors._goodness.variance)

    def contour(self, a: str, b: str, *, level: float | None = None, points: int = 64) -> np.ndarray:
        """The edge of the joint confidence region of two quantities, as a closed polygon of rows `(a, b)`.

        Args:
            a: The region is cut into slices across this one, so it may be curved, but not fold back.
            b: The other.
            level: The chance that it covers both true values; by default that of the intervals. So it is
                wider than they are.
            points: About how many.
        """
        first, second, points = self._column("a", a), self._column("b", b), _read_points(points)
        level = self.level if level is None else level
        checks.check_number("level", level, strict=True, below=1)
        if first == second:
            raise ValueError(f"a and b are both {a!r}; give two different names.")
        ends = self._ends(np.array([first]), level, 2)
        _require_closed(a, ends, level)
        (low, high), angles = ends.value.ravel(), np.linspace(0, np.pi, points // 2 + 1)
        slices = np.clip((high + low) / 2 - (high - low) / 2 * np.cos(angles), low, high)
        floors = self._across(first, slices, ends)
        slices, floors = slices[ok := ~np.isnan(floors.value)], Fits(*(x[ok] for x in floors))

        held = self._quantities.free(len(slices))
        held[:, first], held[:, second] = slices, self._quantities.at(floors.u)[:, second]
        rise, rows = self.errors._goodness.rise(level, 2), np.zeros(len(slices), int)
        left = np.maximum(self._solution.value + rise - floors.value, 0)
        step = self._quantities.scales[0, second] * np.sqrt(np.maximum(left / rise, _LOWER))
        rays = Rays(
            rows=rows,
            origin=floors.u,
            held=held,
            floor=floors.value,
            level=floors.value + left,
            quantity=rows + second,
            step=step,
            tangent=np.zeros_like(floors.u),
            reach=self._quantities.reach(rows, self._deviations(rise)),
        )
        sides = self._both_ways(rays)
        self._note_lowest()
        if self.found_lower:
            raise ValueError(self._lower_message)
        _require_closed(b, sides, level)
        if not (ends.converged.all() and sides.converged.all() and ok.all()):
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
                key: {name: printing.plain(x)[0] for name, x in column.items()}
                for key, column in columns.items()
            }
        return {
            name + f" {key}" * (key != "value"): printing.plain(column[name])
            for name in self.names
            for key, column in columns.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        """Without the problem, so that `curve` and `contour` are gone."""
        return self.__dict__ | {"_holder": None, "_quantities": None, "_known_ends": {}}

    def __repr__(self) -> str:
        lines = [
            f"{100 * self.level:.4g}% profile intervals"
            + (", by the F test" if self.errors._goodness.scaled else "")
        ]
        if self._fits:
            lines[0] += f", of {np.size(self.found_lower):,} fits"
        elif not self.errors._success:
            lines.append("The solve did not converge, so these intervals may mean nothing.")
        if np.any(self.found_lower):
            lines.append(self._lower_message)
        if self._fits:
            return "\n".join(
                lines
                + printing.table(
                    ("unknown", "median minus", "median plus", ""), list(map(self._summary, self.names))
                )
            )
        return "\n".join(
            lines
            + printing.table(
                ("unknown", "value", "minus", "plus", "lower", "upper", ""), list(map(self._row, self.names))
            )
        )

    def _flags(self, name: str) -> dict[str, AnyArray]:
        return {
            "lower end at a bound": self.at_bound[name][0],
            "upper end at a bound": self.at_bound[name][1],
            "open": np.isinf(self.lower[name]) | np.isinf(self.upper[name]),
            "not converged": ~self.converged[name],
        }

    def _row(self, name: str) -> list[str]:
        value, ends = self.values[name], (self.lower[name], self.upper[name])
        numbers = [printing.number(x, (ends[1] - ends[0]) / 2) for x in (value, *ends)]
        notes = ", ".join(flag for flag, on in self._flags(name).items() if on)
        return [name, numbers[0], *(f"{x - value:+.4g}" for x in ends), *numbers[1:], notes]

    def _summary(self, name: str) -> list[str]:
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

    def _note_lowest(self) -> None:
        lowest, unknowns, known = self._holding.lowest, self.errors._unknowns, np.any(self.found_lower)
        unit = np.ravel(self.errors._goodness.variance) / 2
        slack = np.ravel(np.asarray(self.errors._measured.slack, float))
        lower = lowest.value < self._solution.value - np.maximum(_LOWER * unit, np.minimum(slack, unit))
        self.found_lower = lower.reshape(self._fits)[()]
        best = np.where(lower[:, None], lowest.u, self._solution.u).reshape(*self._fits, -1)
        self.best: PyTree = unknowns.template.fill(unflatten_real(best, unknowns.likes))
        for name in self.names:
            self.lower[name] = np.where(self.found_lower, np.nan, self.lower[name])[()]
            self.upper[name] = np.where(self.found_lower, np.nan, self.upper[name])[()]
        if lower.any() and not known:
            warn(self._lower_message)

    @property
    def _holding(self) -> Holder:
        if self._holder is None:
            raise ValueError("This profile was pickled without its problem; call profile again.")
        return self._holder

    def _column(self, argument: str, name: str) -> int:
        if self._fits:
            raise ValueError("This is the profile of a batch; for a curve or a contour, profile one fit.")
        _ = self._holding
        if not isinstance(name, str) or len(found := self._quantities.named(name, argument)) != 1:
            raise ValueError(
                f"{argument} must be the name of one number, as a report prints it, not {name!r:.60}."
            )
        return next(iter(found.values()))

    def _ends(self, columns: np.ndarray, level: float, dimensions: int) -> Ends:
        """With the axes: lower or upper, quantity, fit."""
        quantities, (u, floor, _), count = self._quantities, self._solution, len(self._solution.u)
        rows, quantity = np.tile(np.arange(count), len(columns)), np.repeat(columns, count)
        rise = np.ravel(self.errors._goodness.rise(level, dimensions))
        held = quantities.free(len(rows))
        held[np.arange(len(rows)), quantity] = quantities.values[rows, quantity]
        deviations = self._deviations(rise)
        rays = Rays(
            rows=rows,
            origin=u[rows],
            held=held,
            floor=floor[rows],
            level=(floor + rise)[rows],
            quantity=quantity,
            step=quantities.scales[rows, quantity] * deviations[rows],
            tangent=quantities.tangents(rows, quantity),
            reach=quantities.reach(rows, deviations),
        )
        return Ends(*(x.reshape(2, len(columns), count, *x.shape[2:]) for x in self._both_ways(rays)))

    def _deviations(self, rise: np.ndarray) -> np.ndarray:
        """For each fit, at how many standard errors a parabola has risen so far."""
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(np.sqrt(2 * rise / np.ravel(self.errors._goodness.variance)), nan=1)

    def _both_ways(self, rays: Rays) -> Ends:
        both = Rays(
            *(np.concatenate(pair) for pair in zip(rays._replace(step=-rays.step), rays, strict=True))
        )
        return Ends(*(x.reshape(2, -1, *x.shape[1:]) for x in crossings(self._holding, both)))

    def _across(self, column: int, values: np.ndarray, ends: Ends) -> Fits:
        """The fits with one quantity at these values: the better from the solution and from its path."""
        u, centre, side = (
            self._solution.u,
            self._quantities.values[0, column],
            values > self._quantities.values[0, column],
        )
        with np.errstate(all="ignore"):
            share = np.nan_to_num(
                (values - centre) / (ends.value.ravel()[side.astype(int)] - centre), posinf=0, neginf=0
            )
        along = u + np.minimum(share, 1)[:, None] * (ends.u[side.astype(int), 0, 0] - u)
        held = self._quantities.free(2 * len(values))
        held[:, column] = np.tile(values, 2)
        fits = self._holding.fit(
            np.zeros(len(held), int), np.concatenate([along, u.repeat(len(values), 0)]), held
        )
        better = np.nan_to_num(fits.value, nan=np.inf).reshape(2, -1).argmin(0)
        return Fits(*(x[better * len(values) + np.arange(len(values))] for x in fits))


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
