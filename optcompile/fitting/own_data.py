"""The check that a result is a fit to the data that come with it."""

import numpy as np

from optcompile.base.arrays import AnyArray, namespace
from optcompile.base.context import is_tracer


def check_own_data(claimed: AnyArray, found: AnyArray, slack: AnyArray) -> AnyArray:
    """Refuse a result unless the data reproduce its objective. The arrays may have an axis of fits.

    Args:
        claimed: The objective that the result reports.
        found: That which the data give at its unknowns.
        slack: By how much rounding could change that.

    Returns:
        Whether they agree. That is false only where nothing can be refused: for a fit that has no objective,
        and under a JAX transformation.
    """
    xp = namespace(claimed, found)
    claimed, found = xp.asarray(claimed), xp.asarray(found)
    with np.errstate(invalid="ignore"):
        same = xp.abs(found - claimed) <= xp.nan_to_num(xp.asarray(slack))
    wrong = ~same & xp.isfinite(claimed)
    if is_tracer(wrong) or not wrong.any():
        return same
    if not wrong.ndim:
        raise ValueError(
            f"The data do not reproduce sol.objective: it is {claimed:.8g}, but they give {found:.8g}. Pass "
            "the problem that was solved. For one fit of a batch, give the problem that fit's data, as in "
            "`problem.remake(y=y[1])` or `problem.remake(p=...)`."
        )
    first = int(wrong.argmax())
    raise ValueError(
        f"The data do not reproduce sol.objective in {int(wrong.sum()):,} of {wrong.size:,} fits: "
        f"fit {first} has {claimed[first]:.8g}, but they give {found[first]:.8g}. Pass the same data and "
        "mask that solve_batch was given."
    )
