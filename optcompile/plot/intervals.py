"""Profiles and their contours."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optcompile.fitting.profiles import Profile
from optcompile.plot.panels import panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_COLUMNS, _MOST_PANELS = 3, 24
_HEADROOM = 3.2  # times the level


def profile(intervals: Profile, names: Sequence[str] | None = None, *, axes: Any = None) -> "Figure":
    """Plot the profile of each quantity, with its interval and the parabola that its standard error implies.

    Args:
        intervals: What `optcompile.profile` returned, for one fit.
        names: Some of its names; by default all.
        axes: A Matplotlib axes for each, in place of a new figure.
    """
    _check(intervals)
    names = intervals.names if names is None else [names] if isinstance(names, str) else list(names)
    if not 0 < len(names) <= _MOST_PANELS or not set(names) <= set(intervals.names):
        raise ValueError(f"names must be 1 to {_MOST_PANELS} of {intervals.names!r:.200}, not {names!r:.60}.")
    curves, goodness = [intervals.curve(name) for name in names], intervals.errors._goodness
    level = 2 * goodness.rise(intervals.level, 1) / float(goodness.measured.spread.sigma) ** 2
    rows, columns = math.ceil(len(names) / _COLUMNS), min(len(names), _COLUMNS)
    figure, grid = panels(
        axes, len(names), nrows=rows, ncols=columns, figsize=(1.5 + 3 * columns, 0.6 + 2.8 * rows)
    )
    for panel, name, (values, rise) in zip(grid, names, curves, strict=True):
        (line,) = panel.plot(values, rise, label="profile")
        ends = np.clip([intervals.lower[name], intervals.upper[name]], values[0], values[-1])
        panel.axvspan(
            *ends, color=line.get_color(), alpha=0.15, linewidth=0, label=f"{100 * intervals.level:.3g}%"
        )
        stderr = intervals._quantities.stderr[0, intervals._column("names", name)]
        if 0 < stderr < np.inf:
            panel.plot(
                values, ((values - intervals.values[name]) / stderr) ** 2, ":", color="0.3", label="parabola"
            )
        panel.axhline(float(level), color="0.6", linewidth=0.8)
        lowest = np.nanmin(np.append(rise, 0)) - 0.05 * level
        panel.set(xlabel=name, xlim=values[[0, -1]], ylim=(lowest, _HEADROOM * level))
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
    for (level, edge), style in zip(sorted(edges.items()), ["-", "--", *":" * len(edges)], strict=False):
        panel.fill(*edge.T, color=mark.get_color(), alpha=0.15, linewidth=0)
        panel.plot(*edge.T, style, color=mark.get_color(), label=f"{100 * level:.3g}%")
    panel.set(xlabel=a, ylabel=b)
    panel.legend()
    return figure


def _check(intervals: Any) -> None:
    if not isinstance(intervals, Profile):
        raise TypeError(f"intervals must come from optcompile.profile(problem, sol), not {intervals!r:.60}.")
