"""`Method`: all that the loop, or a solver that runs other solvers, sees of an algorithm."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optcompile.base.arrays import FALSE, PyTree, int32
from optcompile.base.trees import each, select
from optcompile.core.codes import ReturnCode
from optcompile.core.fields import Fields
from optcompile.core.minima import Ends
from optcompile.core.objective import Form, Objective, Point
from optcompile.core.tolerances import Tolerances
from optcompile.problem.model import SMOOTH, WHOLE, bare

DEFAULT_MAXITERS = 10_000

# The phases of a method that takes several passes through the loop for one iteration. Each says what the next
# pass evaluates. The numbers are stored in checkpoints.
IDLE = int32(0)  # the first trial point of an iteration
STARTING = int32(1)  # u0
TRYING = int32(2)  # a later trial point
TEST_DUE = int32(3)  # this and the next two belong to the termination test
DIFFERENCING = int32(4)
CHECKING = int32(5)


class Traits(NamedTuple):
    """What the loop must know of a method before it traces it."""

    needs: frozenset[str] = frozenset({"gradient"})  # functions, by their names in `problem.derivatives`
    form: Form = "tree"  # in which it takes the unknowns
    messages: Mapping[ReturnCode, str] = {}  # in place of the usual ones
    maxiters: int | Array = DEFAULT_MAXITERS  # unless the user gives a limit
    usual_iterations: int | None = None  # for each unknown: a run that takes more is probably lost
    divisible: bool = False  # whether it has `parts`
    stochastic: bool = False  # whether its state stays valid from one batch of data to the next
    start_evaluates: bool = True  # whether `start` calls the objective, or leaves that to the first pass

    @property
    def takes_derivatives(self) -> bool:
        return not set(map(bare, self.needs)) <= {"value", "constraints"}

    @property
    def rewrites_kinks(self) -> bool:
        """Whether its solution may lie where the problem has no derivative."""
        return any(SMOOTH in name for name in self.needs)

    @property
    def sees_whole_data(self) -> bool:
        """Whether it evaluates all of the minibatch data at once."""
        return any(name.startswith(WHOLE) for name in self.needs)


class Line(NamedTuple):
    """A line from the current iterate. The next pass evaluates `u + length * direction`."""

    direction: PyTree
    length: Array
    scaling: PyTree  # units for the unknowns that make the Hessian's diagonal one, as far as it is known

    @classmethod
    def blank(cls, objective: Objective, u: PyTree) -> "Line":
        return cls(
            direction=each(jnp.zeros_like, u), length=objective.dtype.type(0), scaling=each(jnp.ones_like, u)
        )


class SolverState(NamedTuple):
    """One method's progress on one objective. Checkpoints store its leaves by name."""

    point: Point  # the current iterate, which is the last finite one
    optimality: Array
    code: Array  # `ReturnCode.Default` until it is over
    state: PyTree  # the algorithm's own, which may hold the `SolverState` of an inner method
    termination: PyTree = None  # the termination test's
    ahead: PyTree = None  # with changing data: the unknowns after the last step, not yet evaluated
    phase: Array | None = None  # None where every pass is a whole iteration
    line: PyTree = None  # a descent method's `Line`

    @property
    def busy(self) -> Array:
        """Whether the start or an iteration is under way."""
        return FALSE if self.phase is None else self.phase != IDLE

    @property
    def starting(self) -> Array:
        """Whether the start is yet to be evaluated, so that `point` holds only `u`."""
        return FALSE if self.phase is None else self.phase == STARTING

    @property
    def position(self) -> PyTree:
        """The unknowns from which the next iteration goes on."""
        if self.ahead is None:
            return self.point.u
        sound = (self.code == ReturnCode.Default) | (self.code == ReturnCode.MaxIters)
        return select(sound, self.ahead, self.point.u)


class Outcome(NamedTuple):
    """What a method has to report."""

    point: Point
    optimality: Array
    violation: Array | None = None
    multipliers: Array | None = None  # a vector, in terms of minimising
    undetermined: Array | None = None  # for each real unknown, 1 if the data leave it open
    missed: Array | None = None  # 1 if a sparse matrix had an entry that its pattern lacks
    flat: PyTree = None  # the free unknowns that show neither slope nor curvature, from `Objective.mask`
    reltol: Array | None = None  # to which it has converged, if that is not the solve's
    largest: Array | None = None  # for the test of a root: the magnitude that each real unknown has reached
    ends: Ends | None = None  # of a search


class Method(Fields):
    """An algorithm, as chosen for one problem by `Solver._method`.

    Like a solver, it is a frozen dataclass and a pytree: its float fields are arguments of the compiled
    program, and the others are part of it. The `objective` that it is given is `viewed` as its traits ask.
    """

    @property
    def traits(self) -> Traits:
        raise NotImplementedError

    @property
    def fallback(self) -> "Method | None":
        """A fuller method that resumes the same state, and is compiled only if it is needed.

        A method that has one leaves out work that few solves need. At least it gets no finite differences
        for derivatives that are not finite, and no probes of a plateau. Where it meets such work, it returns
        its state unchanged, with the code `NEEDS_FALLBACK`.
        """
        return None

    @property
    def can_pause(self) -> bool:
        """Whether it can go on after the code `NEEDS_PATTERN`, even if that came from a method within it."""
        return not is_nested(self)

    def start(self, objective: Objective, tolerances: Tolerances, u: PyTree) -> SolverState:
        raise NotImplementedError

    def advance(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> SolverState:
        """One pass through the loop. Most built-in methods evaluate the objective once in it.

        The objective is then compiled once, and the fits of a batch never wait for each other's inner loops.
        """
        raise NotImplementedError

    def restart(self, fresh: SolverState, old: SolverState) -> SolverState:
        """After new data: `fresh`, which was started at `old.position`, with what is still valid of `old`."""
        return fresh

    def result(self, objective: Objective, tolerances: Tolerances, current: SolverState) -> Outcome:
        """It is called after every slice of the loop, so the state need not be final."""
        raise NotImplementedError

    def stage(self, current: SolverState) -> Array | None:
        """A number that changes when iterations may get much slower. The host then sizes slices afresh."""
        return None

    def parts(self, current: SolverState, most: int) -> list[SolverState]:
        """On the host: states that can advance independently. Each gets a code when its share is done."""
        raise NotImplementedError

    def joined(self, parts: Sequence[SolverState]) -> SolverState:
        """On the host: the state that `current` would have reached by doing all of their work itself."""
        raise NotImplementedError


def complete(method: Method) -> Method:
    """The method that never needs another, for wherever the loop cannot stop to compile one."""
    return method.fallback or method


def is_nested(method: Method) -> bool:
    """Whether it runs other methods."""
    fields = jax.tree.leaves([getattr(method, name) for name in method._names], _is_method)
    return any(map(_is_method, fields))


def _is_method(node: object) -> bool:
    return isinstance(node, Method)


def unevaluated(objective: Objective, u: PyTree) -> Point:
    """A point at `u`, moved into the bounds, for the phase STARTING. Its value is infinite."""
    u = objective.project(objective.coordinates.conform(u))
    shapes = jax.eval_shape(lambda: objective.call("value", u))
    aux, residual = each(lambda x: jnp.zeros(x.shape, x.dtype), (shapes.aux, shapes.residual))
    return Point(
        u=u,
        value=jnp.full((), np.inf, objective.dtype),
        grad=each(jnp.zeros_like, u) if objective.differentiable else None,
        aux=aux,
        state=objective.state,
        residual=residual,
    )
