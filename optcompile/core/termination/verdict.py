"""The one decision on whether a solve is over, and why. It does not depend on the units of `f` or `u`.

A method proposes a point, measures the `Evidence` there by whatever means it has, and `decide` reads the
verdict from this table. The first row that fits counts.

    violation         unknowns   Newton step   curvature   way forward   verdict
    ----------------------------------------------------------------------------------
    least, not zero                                                      Infeasible
    none              diverged                                           Unstable
    none                         converged     positive                  Success
                                                           none          Stalled
                                                                         go on

These are the second-order conditions for a minimum (Nocedal and Wright, theorem 2.4), with the Newton step
`p = -inv(H) g` in place of the gradient `g`, whose size depends on the units. The curvature is *positive* if
it was measured reliably, is nowhere negative, and no unknown is on a plateau.

The Newton step has *converged* in two cases:

1. It is below `reltol` of every unknown, and the reduction that it predicts, `g' inv(H) g / 2`, is
   negligible. An unknown with a large offset, such as a time, can do much within a small share of itself, so
   the step alone would not do.
2. It makes no actual reduction, and rounding or noise explains that. This is how an unknown converges to
   zero, of which no step is a small share.

Large scales, such as `|J| |u|` or the largest that an unknown has been, enter only the estimate of rounding
error, and never multiply `reltol`. Otherwise a large offset or a far start would let any point pass.
"""

from typing import NamedTuple

from jax import Array, lax

from optcompile.base.arrays import FALSE, TRUE
from optcompile.core.codes import ReturnCode, first_code

_MARGIN = 4  # times the rounding error or the noise: a search cannot find a smaller reduction
_LEAST_NOISE = 1e-8  # of the value, in any precision: adaptive integrators are no finer


class Step(NamedTuple):
    """What a Newton step says of the point that it starts from."""

    length: Array  # its largest component, over the magnitude of that unknown
    predicted: Array  # reduction of the value
    value: Array
    rounding: Array  # error of the value, with what rounding the unknowns and the constraints does to it
    first: Array | float = 0.0  # the value at the start, beside which a value may be zero
    noise: Array | float = 0.0  # the change in the value that slopes have failed to explain
    short: Array = FALSE  # whether it is within the looser tolerance for a noisy function
    vanishing: Array = (
        FALSE  # whether it is below the rounding error of the largest that each unknown has been
    )


class Evidence(NamedTuple):
    """What is known of one point. A field that does not apply keeps its default."""

    converged: Array  # as `has_converged` says of the Newton step
    exhausted: Array  # whether there is no way forward: no actual reduction, or too many failed tests
    violation: Array | float = 0.0  # the largest of a constraint or an equation, over what is allowed
    least_violation: Array = FALSE  # whether this is a local minimum of the violation
    diverged: Array = FALSE  # whether the value has kept falling as the unknowns grew without limit
    reliable: Array = TRUE  # whether the curvature could be measured, as it cannot across a kink
    negative_curvature: Array = FALSE  # along some feasible direction
    plateau: Array = FALSE  # whether the value depends on an unknown that shows no slope or curvature


def decide(evidence: Evidence) -> Array:
    """The return code, which is `Default` if the solve should go on."""
    feasible = TRUE & (evidence.violation <= 1)
    positive_curvature = evidence.reliable & ~evidence.negative_curvature & ~evidence.plateau
    return first_code(
        (~feasible & evidence.least_violation, ReturnCode.Infeasible),
        (feasible & evidence.diverged, ReturnCode.Unstable),
        (feasible & evidence.converged & positive_curvature, ReturnCode.Success),
        (evidence.exhausted, ReturnCode.Stalled),
    )


def has_converged(step: Step, exhausted: Array, reltol: Array) -> Array:
    """The two cases above. `exhausted` says that the step has made no actual reduction."""
    magnitude = lax.abs(step.value)
    hidden_by_rounding = step.predicted <= _MARGIN * step.rounding
    value_is_zero = is_value_zero(step, reltol)

    small_share = step.predicted <= reltol * lax.sqrt(reltol) * magnitude
    within_tolerance = (step.length <= reltol) & (hidden_by_rounding | value_is_zero | small_share)

    noise = _MARGIN * (step.noise + step.rounding) + _LEAST_NOISE * magnitude
    hidden_by_noise = step.short & (step.predicted <= noise)
    explained = hidden_by_rounding | hidden_by_noise | (value_is_zero & step.vanishing)
    return within_tolerance | (exhausted & explained)


def is_value_zero(step: Step, reltol: Array) -> Array:
    """Whether the value is zero beside the first. No reduction is a small share of such a value."""
    return lax.abs(step.value) + step.predicted <= reltol**3 * step.first


def is_at_rest(code: Array) -> Array:
    """Whether a method has ended where it could go no further, rightly or not."""
    return (code == ReturnCode.Success) | (code == ReturnCode.Stalled)


def revised(code: Array, **findings: Array) -> Array:
    """A method's `Success`, decided again with more of the `Evidence`."""
    evidence = Evidence(converged=TRUE, exhausted=TRUE, **findings)
    return first_code((code == ReturnCode.Success, decide(evidence)), otherwise=code)
