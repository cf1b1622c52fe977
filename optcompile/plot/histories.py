"""The course of solves."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from optcompile.core.solution import Solution
from optcompile.plot.panels import panels, refuse_batch

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DECADE = 10  # counts or values that span more than this factor get a logarithmic axis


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
        curves = [
            np.asarray(getattr(sol.history, name))[:n] for sol, n in zip(solutions, lengths, strict=True)
        ]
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
