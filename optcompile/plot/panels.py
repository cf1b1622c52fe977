"""What the figures share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from optcompile.base.arrays import AnyArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes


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
