"""The evidence that follows any solver, once it has come to rest: is this a root, and is it a plateau?"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, flatten_real
from optcompile.base.hints import when
from optcompile.base.trees import anywhere
from optcompile.core import verdict
from optcompile.core.codes import NEEDS_FULL, ReturnCode, first_code
from optcompile.core.objective import Objective
from optcompile.core.plateaus import is_plateau
from optcompile.core.point import Outcome
from optcompile.core.roots import is_root


class Audit(NamedTuple):
    code: AnyArray
    rootless: AnyArray | None = None  # whether the search for a root ended at something else
    plateau: AnyArray | None = None


def audit_root(objective: Objective, u: Leaves, largest: AnyArray, code: AnyArray) -> Audit:
    """`largest` is the greatest magnitude that each real unknown has had."""
    objective, x = objective.as_vector(), flatten_real(u, objective.dtype)
    rootless = when(_is_at_rest(code), lambda _: ~is_root(objective, x, largest), np.False_)
    return Audit(_revised(code, violation=jnp.where(rootless, np.inf, 0.0)), rootless=rootless)


def audit_plateau(objective: Objective, u: Leaves, outcome: Outcome, code: AnyArray, data: Leaves) -> Audit:
    """`data` are arrays whose numbers are worth a probe. A lean program leaves the probes to the full one."""
    flat = outcome.flat
    if flat is None:
        return Audit(code)
    doubtful = _is_at_rest(code) & anywhere(flat)
    if objective.lean:
        return Audit(first_code((doubtful, NEEDS_FULL), otherwise=code), plateau=np.False_)
    real = objective.as_real()
    x = real.coordinates.encode(u)
    plateau = when(doubtful, lambda _: is_plateau(real, x, outcome.point.value, flat, data), np.False_)
    return Audit(_revised(code, plateau=plateau), plateau=plateau)


def _is_at_rest(code: AnyArray) -> AnyArray:
    return (code == ReturnCode.Success) | (code == ReturnCode.Stalled)


def _revised(code: AnyArray, **findings: AnyArray) -> AnyArray:
    """A solver's `Success`, decided again with more evidence."""
    evidence = verdict.Evidence(converged=np.True_, exhausted=np.True_, **findings)
    return first_code((code == ReturnCode.Success, verdict.decide(evidence)), otherwise=code)
