"""The tests that follow any method once it has come to rest: for a root, and for a plateau."""

from typing import NamedTuple

from jax import Array

from optcompile.base.arrays import FALSE
from optcompile.base.hints import when
from optcompile.base.trees import anywhere
from optcompile.core.codes import NEEDS_FALLBACK, first_code
from optcompile.core.method import Outcome
from optcompile.core.objective import Objective
from optcompile.core.termination import roots, verdict
from optcompile.core.termination.plateaus import is_plateau
from optcompile.core.tolerances import Tolerances


class Audit(NamedTuple):
    code: Array
    rootless: Array | None = None  # whether the search for a root ended at something else
    plateau: Array | None = None


def audited(
    objective: Objective, tolerances: Tolerances, outcome: Outcome, code: Array, deferred: bool = False
) -> Audit:
    """The verdict on an outcome. If the probes of a plateau are `deferred`, it asks for the fallback."""
    u = objective.coordinates.decode(outcome.point.u)
    if outcome.largest is not None:
        code, rootless = roots.checked(objective, tolerances, u, outcome.largest, code)
        return Audit(code, rootless=rootless)
    if outcome.flat is None:
        return Audit(code)

    doubtful = verdict.is_at_rest(code) & anywhere(outcome.flat)
    if deferred:
        return Audit(first_code((doubtful, NEEDS_FALLBACK), otherwise=code), plateau=FALSE)
    real = objective.as_real()
    x = real.coordinates.encode(u)
    plateau = when(doubtful, lambda _: is_plateau(real, x, outcome.point.value, outcome.flat), FALSE)
    return Audit(verdict.revised(code, plateau=plateau), plateau=plateau)
