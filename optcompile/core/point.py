"""The records that solvers and the loop pass to each other."""

from typing import NamedTuple

import numpy as np

from optcompile.base.arrays import AnyArray, PyTree

# What the next trip of the loop is for. With IDLE it begins an iteration; TRYING is a later trial of one.
# The last three are the termination test's.
IDLE, STARTING, TRYING, HALTED, DIFFERENCING, CHECKING = map(np.int32, range(6))


class Point(NamedTuple):
    """The objective, evaluated. Only `objective.evaluate` makes one.

    Attributes:
        u: The unknowns, shaped like `u0` and inside the bounds.
        value: The objective there, as something to minimise.
        grad: Its gradient, shaped like `u`.
    """

    u: PyTree
    value: AnyArray
    grad: PyTree = None
    aux: PyTree = None
    state: PyTree = ()  # the leaves of the problem's `state`, after this evaluation
    residual: PyTree = None


class Course(NamedTuple):
    """A line from the current point. The next trip evaluates `u + length * direction`."""

    direction: PyTree
    length: AnyArray
    scaling: PyTree  # coarsened; in this the Hessian's diagonal is about level, as far as is known


class SolverState(NamedTuple):
    """One solver's progress on one objective. A wrapper keeps its inner solver's in its own `state`."""

    point: Point  # the last finite one
    optimality: AnyArray
    code: AnyArray  # `ReturnCode.Default` until it is over
    state: PyTree  # the solver's own
    termination: PyTree = None  # the state of the termination test
    ahead: PyTree = None  # with changing data: the unknowns after the last step, not yet evaluated
    phase: AnyArray = None  # None where every trip is a whole iteration
    course: PyTree = None

    @property
    def busy(self) -> AnyArray:
        """Whether the start or an iteration is under way."""
        return np.False_ if self.phase is None else self.phase != IDLE

    @property
    def starting(self) -> AnyArray:
        """Whether the start is yet to be evaluated, so that `point` holds only `u`."""
        return np.False_ if self.phase is None else self.phase == STARTING


class Outcome(NamedTuple):
    """What a solver has to report. `multipliers` is a vector, in terms of minimising."""

    point: Point
    optimality: AnyArray
    violation: AnyArray | None = None
    multipliers: AnyArray | None = None
    undetermined: AnyArray | None = None  # for each real unknown, 1 if the data leave it open
    missed: AnyArray | None = None  # 1 if a sparse matrix had an entry that its pattern lacks
    flat: PyTree = None  # the free unknowns that show neither slope nor curvature, from `Objective.mask`
