"""Figures of convergence, minima, profiles and contours; and the panels on which every figure is drawn."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optcompile.base.arrays import AnyArray
from optcompile.core import ReturnCode
from optcompile.core.minima import value_margin
from optcompile.core.solution import Solution
from optcompile.fitting.crossings import threshold
from optcompile.fitting.profiles import Profile

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DECADE = 10  # counts or values that span more than this factor get a logarithmic axis
_COLUMNS = 3  # of profiles
_MOST_PANELS = 24
_HEADROOM = 3.2  # the height of a profile's panel, over the rise at the ends of its interval


def convergence(
    *solutions: Solution, labels: Sequence[str] | None = None, axes: Sequence["Axes"] | None = None
) -> "Figure":
    """Plot the objective and the optimality against the iteration, with a line for each solution.

    Args:
        *solutions: Results of solves with `history=True`.
        labels: One for each solution; by default the solvers' names.
        axes: Two Matplotlib axes to draw on, in place of a new figure.
    """
    if not solutions:
        raise TypeError("convergence needs at least one solution, from solve(..., history=True).")
    for sol in solutions:
        if not isinstance(sol, Solution):
            raise TypeError(f"solutions must be Solutions, not {sol!r:.60}; unpack a list with a star.")
        refuse_batch("solutions", sol.retcode)
        if sol.history is None:
            raise ValueError(
                f"The solution by {sol._statics.solver} has no history; solve with history=True."
            )
    labels = [sol._statics.solver for sol in solutions] if labels is None else labels
    if isinstance(labels, str) or len(labels) != len(solutions):
        raise ValueError(
            f"labels must be a list of {len(solutions)} names, one for each solution, not {labels!r}."
        )

    figure, both = panels(axes, 2, ncols=2, figsize=(9, 3.6))
    lengths = [int(sol.stats.iterations) + 1 for sol in solutions]
    for panel, name in zip(both, ("objective", "optimality"), strict=True):
        histories = [np.asarray(getattr(sol.history, name)) for sol in solutions]
        curves = [history[:length] for history, length in zip(histories, lengths, strict=True)]
        for curve, label in zip(curves, labels, strict=True):
            panel.plot(curve, label=label)
        values = np.concatenate(curves)
        values = values[np.isfinite(values) & (values != 0)]
        if values.size and values.min() > 0 and values.max() > _DECADE * values.min():
            panel.set_yscale("log", nonpositive="mask")
        if max(lengths) > _DECADE * min(lengths):
            panel.set_xscale("symlog", linthresh=1, linscale=0.3)
        panel.set(xlabel="iteration", ylabel=name, xlim=(0, None))
    both[0].legend()
    return figure


def minima(sol: Solution, *, axes: "Axes | None" = None) -> "Figure":
    """Plot the final objective of every start of a search, best first.

    Each level step is a minimum. If only one start is on the first, more starts may well find a better one.

    Args:
        sol: The result of `MultiStart`, for one fit.
        axes: A Matplotlib axes to draw on, in place of a new figure.
    """
    if not isinstance(sol, Solution):
        raise TypeError(f"sol must be a Solution, not {sol!r:.60}.")
    refuse_batch("sol", sol.retcode)
    ends = sol._ends or sol._searched
    if ends is None:
        raise ValueError(f"The solution by {sol._statics.solver} is from one start; solve with MultiStart().")
    values = np.asarray(ends.value)
    rows = np.argsort(values)[: np.isfinite(values).sum()]
    objectives = float(ends.sign) * values[rows]
    converged = np.asarray(ends.code)[rows] == ReturnCode.Success
    ranks = np.arange(1, len(rows) + 1)

    figure, (panel,) = panels(axes, 1, figsize=(6, 3.6))
    panel.plot(ranks[converged], objectives[converged], "o", markersize=4, label="converged")
    if not converged.all():
        panel.plot(
            ranks[~converged],
            objectives[~converged],
            "x",
            color="0.5",
            markersize=4,
            label="did not converge",
        )
    if len(rows):
        _scale_to_steps(panel, objectives, float(ends.reduction), float(ends.reltol))
    missing = len(values) - len(rows)
    panel.set(
        xlabel="start, sorted" + f" ({missing} more failed or did not finish)" * bool(missing),
        ylabel="final objective",
    )
    panel.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    panel.legend()
    return figure


def _scale_to_steps(panel: "Axes", objectives: np.ndarray, reduction: float, reltol: float) -> None:
    """Logarithmic if they span decades, but never so fine that rounding looks like a step."""
    best = objectives[0]
    unresolved = _DECADE**2 * value_margin(best, reduction, reltol)
    linear = max(abs(best), unresolved)
    if np.ptp(objectives) <= unresolved:
        height = max(abs(best), reduction) / _DECADE or 1
        panel.set_ylim(best - height, best + height)
    elif objectives.min() > unresolved and objectives.max() > _DECADE * objectives.min():
        panel.set_yscale("log")
    elif np.abs(objectives).max() > _DECADE**2 * linear > 0:
        steps = np.abs(objectives[np.abs(objectives) > unresolved])
        panel.set_yscale("symlog", linthresh=steps.min())


def profile(intervals: Profile, names: Sequence[str] | None = None, *, axes: Any = None) -> "Figure":
    """Plot the profile of each quantity, with its interval and the parabola that its standard error implies.

    Args:
        intervals: What `optcompile.profile` returned, for one fit.
        names: Some of its names; by default all.
        axes: A Matplotlib axes for each, in place of a new figure.
    """
    _check(intervals)
    if names is None:
        names = intervals.names
    names = [names] if isinstance(names, str) else list(names)
    if not 0 < len(names) <= _MOST_PANELS or not set(names) <= set(intervals.names):
        raise ValueError(f"names must be 1 to {_MOST_PANELS} of {intervals.names!r:.200}, not {names!r:.60}.")
    curves = [intervals.curve(name) for name in names]
    goodness = intervals.errors._goodness
    cut = 2 * threshold(goodness, intervals.level, dimensions=1) / goodness.variance
    rows = math.ceil(len(names) / _COLUMNS)
    columns = min(len(names), _COLUMNS)
    size = 1.5 + 3 * columns, 0.6 + 2.8 * rows
    figure, grid = panels(axes, len(names), nrows=rows, ncols=columns, figsize=size)
    label = f"{100 * intervals.level:.3g}%"
    for panel, name, (values, rise) in zip(grid, names, curves, strict=True):
        (line,) = panel.plot(values, rise, label="profile")
        ends = np.clip([intervals.lower[name], intervals.upper[name]], values[0], values[-1])
        panel.axvspan(*ends, color=line.get_color(), alpha=0.15, linewidth=0, label=label)
        stderr = intervals._quantities.stderr[0, intervals._column("names", name)]
        if 0 < stderr < np.inf:
            parabola = ((values - intervals.values[name]) / stderr) ** 2
            panel.plot(values, parabola, ":", color="0.3", label="parabola")
        panel.axhline(float(cut), color="0.6", linewidth=0.8)
        lowest = np.nanmin(np.append(rise, 0)) - 0.05 * cut
        panel.set(xlabel=name, xlim=values[[0, -1]], ylim=(lowest, _HEADROOM * cut))
        panel.locator_params(axis="x", nbins=4)
    for panel in grid[::columns]:
        panel.set_ylabel(r"$-2\,\Delta \log L$")
    grid[0].legend(loc="upper center", fontsize="small")
    return figure


def contour(
    intervals: Profile,
    a: str,
    b: str,
    *,
    levels: Sequence[float] = (0.6827, 0.95),
    axes: "Axes | None" = None,
) -> "Figure":
    """Plot the joint confidence regions of two quantities.

    Args:
        intervals: What `optcompile.profile` returned, for one fit.
        a: The name on the horizontal axis.
        b: That on the vertical one.
        levels: For each region, the chance that it covers both true values.
        axes: A Matplotlib axes to draw on, in place of a new figure.
    """
    _check(intervals)
    edges = {level: intervals.contour(a, b, level=level) for level in np.ravel(levels).tolist()}
    figure, (panel,) = panels(axes, 1, figsize=(5, 4.2))
    centre = [intervals._quantities.values[0, intervals._column("a", name)] for name in (a, b)]
    (mark,) = panel.plot(*centre, "+", markersize=9, label="best fit", zorder=3)
    styles = ["-", "--"] + [":"] * len(edges)
    for (level, edge), style in zip(sorted(edges.items()), styles, strict=False):
        panel.fill(*edge.T, color=mark.get_color(), alpha=0.15, linewidth=0)
        panel.plot(*edge.T, style, color=mark.get_color(), label=f"{100 * level:.3g}%")
    panel.set(xlabel=a, ylabel=b)
    panel.legend()
    return figure


def _check(intervals: Any) -> None:
    if not isinstance(intervals, Profile):
        raise TypeError(f"intervals must come from optcompile.profile(problem, sol), not {intervals!r:.60}.")


def refuse_batch(name: str, per_fit: AnyArray) -> None:
    if np.ndim(per_fit):
        raise ValueError(
            f"{name} holds a batch of {np.size(per_fit):,} fits; pick one with an index, as in [0]."
        )


def panels(axes: Any, count: int, **layout: Any) -> tuple[Any, Sequence["Axes"]]:
    """The user's `axes`, or so many in a new figure."""
    if axes is not None:
        given = list(np.ravel(np.array(axes)))
        if len(given) != count or not all(hasattr(x, "figure") for x in given):
            number = {1: "one", 2: "two", 3: "three"}.get(count, count)
            raise ValueError(f"axes must be {number} Matplotlib axes, not {axes!r:.60}.")
        return given[0].figure, given
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError('optcompile.plot needs Matplotlib: pip install "optcompile[plot]".') from error
    figure, grid = pyplot.subplots(layout="constrained", squeeze=False, **layout)
    for spare in grid.flat[count:]:
        spare.remove()
    return figure, list(grid.flat[:count])
