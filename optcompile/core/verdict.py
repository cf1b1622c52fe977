"""The one decision on whether a solve is over, and why. It holds in any units, and for any origin.

A solver proposes a point, measures the `Evidence` there by whatever means it has, and `decide` reads the
verdict from this table. The first row that fits counts.

    violation         unknowns   Newton step   curvature   way forward   verdict
    ----------------------------------------------------------------------------------
    least, not zero                                                      Infeasible
    none              diverged                                           Unstable
    none                         converged     positive                  Success
                                                           none          Stalled
                                                                         go on

The curvature is *positive* if it was measured reliably, is nowhere negative, and no unknown is on a plateau.

The Newton step has *converged* in two cases:

1. It is below `reltol` of every unknown, and the reduction that it predicts is negligible. An unknown with a
   large offset, such as a time, can do much within a small share of itself, so the step alone would not do.
2. It makes no actual reduction, and rounding or noise explains that. This is how an unknown converges to
   zero, of which no step is a small share.

What grows with the unknowns, such as `|J| |u|` or the largest that one has been, excuses rounding only.
"""

from typing import NamedTuple

import numpy as np
from jax import lax

from optcompile.base.arrays import AnyArray
from optcompile.core.codes import ReturnCode, first_code

_MARGIN = 4  # times the rounding or the noise: a search cannot find a smaller reduction
_LEAST_NOISE = 1e-8  # of the value, in any precision: adaptive integrators are no finer


class Step(NamedTuple):
    """What a Newton step says of the point that it starts from."""

    length: AnyArray  # its largest component, over the magnitude of that unknown
    predicted: AnyArray  # reduction of the value
    value: AnyArray
    rounding: AnyArray  # error of the value, with what rounding the unknowns and the constraints does to it
    first: AnyArray = 0.0  # the value at the start, beside which one that tends to zero has vanished
    noise: AnyArray = 0.0  # the change in the value that slopes have failed to explain
    short: AnyArray = np.False_  # whether it is within the looser tolerance for a noisy function
    vanishing: AnyArray = np.False_  # whether it is lost in rounding the largest that each unknown has been


class Evidence(NamedTuple):
    """What is known of one point. A field that does not apply keeps its default."""

    converged: AnyArray  # as `has_converged` says of the Newton step
    exhausted: AnyArray  # whether there is no way forward: no actual reduction, or no patience left
    violation: AnyArray = 0.0  # the largest of a constraint or an equation, over what is allowed
    least_violation: AnyArray = np.False_  # whether this is a local minimum of the violation
    diverged: AnyArray = np.False_  # whether the value has kept falling as the unknowns grew without limit
    reliable: AnyArray = np.True_  # whether the curvature could be measured, as it cannot across a kink
    negative_curvature: AnyArray = np.False_  # along some feasible direction
    plateau: AnyArray = np.False_  # whether the value depends on an unknown that shows no slope or curvature


def is_value_zero(step: Step, reltol: AnyArray) -> AnyArray:
    """Whether the value is zero beside the first. No reduction is a small share of such a value."""
    return lax.abs(step.value) + step.predicted <= reltol**3 * step.first


def has_converged(step: Step, exhausted: AnyArray, reltol: AnyArray) -> AnyArray:
    """The two cases above. `exhausted` says that the step has made no actual reduction."""
    magnitude = lax.abs(step.value)
    hidden_by_rounding = step.predicted <= _MARGIN * step.rounding
    vanished = is_value_zero(step, reltol)
    negligible = hidden_by_rounding | vanished | (step.predicted <= reltol * lax.sqrt(reltol) * magnitude)
    within_tolerance = (step.length <= reltol) & negligible

    noise = _MARGIN * (step.noise + step.rounding) + _LEAST_NOISE * magnitude
    hidden_by_noise = step.short & (step.predicted <= noise)
    explained = hidden_by_rounding | hidden_by_noise | (vanished & step.vanishing)
    return within_tolerance | (exhausted & explained)


def decide(evidence: Evidence) -> AnyArray:
    """The return code, which is `Default` if the solve should go on."""
    feasible = np.bool_(True) & (evidence.violation <= 1)
    positive_curvature = evidence.reliable & ~evidence.negative_curvature & ~evidence.plateau
    return first_code(
        (~feasible & evidence.least_violation, ReturnCode.Infeasible),
        (feasible & evidence.diverged, ReturnCode.Unstable),
        (feasible & evidence.converged & positive_curvature, ReturnCode.Success),
        (evidence.exhausted, ReturnCode.Stalled),
    )
