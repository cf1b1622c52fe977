"""Run a solver from many starts, one after another, and keep the best result.

The starts are SciPy's scrambled Sobol points (Sobol, 1967; Joe and Kuo, 2008). The seed applies a random
digital shift, which keeps their even spread and needs no new program.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optcompile.base.arrays import (
    UNLIMITED,
    AnyArray,
    PyTree,
    flatten_real,
    unflatten_real,
)
from optcompile.base.checks import check_count
from optcompile.base.context import is_tracer
from optcompile.base.hints import when
from optcompile.base.memory import require_bytes
from optcompile.base.trees import select
from optcompile.core import Objective, Outcome, ReturnCode, Solver, SolverState, Wrapper, first_code, traced
from optcompile.core.wrapper import check_inner
from optcompile.problem import Instance

_BITS = 30  # in each coordinate of a point: SciPy's default
_MOST_UNKNOWNS = 21_201  # for which SciPy has direction numbers
_MOST_COORDINATES = 10**8  # of all starts: with their count doubled, still under the 2 GB of an XLA module
_BYTES_EACH = 40  # at most, while a coordinate is drawn and converted
_DECADES = 3  # by which a start may be larger or smaller than `u0`, where the box is open
_FLIPPED = 0.25  # the share of the starts in which an unknown without bounds has the other sign


class _Result(NamedTuple):
    outcome: Outcome
    code: AnyArray


class _Search(NamedTuple):
    inner: SolverState
    start: AnyArray  # the number of the current one; 0 is u0
    steps: AnyArray  # taken from it
    best: _Result  # of the starts before it, or u0 itself during the first
    shift: AnyArray  # for each unknown, the bits to flip in every point
    origin: AnyArray  # `u0`, as a vector


class MultiStart(Wrapper):
    """Solve from `u0` and from quasi-random starts, and return the best result.

    An unknown with two bounds starts anywhere between them. Any other starts from a thousandth to a thousand
    times as far as `u0` from its one bound, or from zero on either side; mostly within a factor of ten.

    The best result is the lowest among the feasible ones, and the return code is that of its own solve. So
    `Success` means the best local minimum that was found, which need not be the global one. Iterations are
    counted over all starts; by default each start gets as many as `solver` would alone.

    Attributes:
        solver: Any compiled solver.
        starts: How many solves to run, the one from `u0` included. Times the unknowns, at most 10^8.
        seed: Decides the starts.

    Example:
        >>> import optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u: (u**2 - 1) ** 2 + (u + 1) ** 2 / 10, 1.0, lb=-2, ub=2)
        >>> float(oc.solve(problem, oc.MultiStart(oc.LBFGS(), starts=8)).u.round(6))
        -1.0
    """

    solver: Solver
    starts: int = 64
    seed: int = traced(0)

    def __post_init__(self) -> None:
        check_inner(self.solver, "solver")
        self.__dict__["starts"] = check_count("starts", self.starts, 1)
        if not is_tracer(self.seed):
            self.__dict__["seed"] = check_count("seed", self.seed) % 2**31

    @property
    def _inner(self) -> tuple[Solver, ...]:
        return (self.solver,)

    @property
    def _supports(self) -> frozenset[str]:  # type: ignore[override]
        return super()._supports - {"minibatches"}  # results on different batches cannot be compared

    @property
    def _maxiters(self) -> int:  # type: ignore[override]
        return self.starts * (self._allowance(UNLIMITED // self.starts - 1) + 1)

    def _allowance(self, most: int = UNLIMITED) -> AnyArray:
        """The iterations for one start. A `Chain`'s may be traced."""
        own = self.solver._maxiters
        return jnp.minimum(own, most) if is_tracer(own) else min(own, most)

    def _check(self, instance: Instance) -> None:
        if instance.model.constrained and "constraints" not in self._supports:
            raise ValueError(
                f"{type(self.solver).__name__} cannot honour the constraints in cons; "
                "use MultiStart(InteriorPoint())."
            )
        super()._check(instance)
        if (size := instance.model.size) > _MOST_UNKNOWNS:
            raise ValueError(
                f"u0 has {size:,} unknowns, but Sobol points have at most {_MOST_UNKNOWNS:,}; "
                "give starts of your own to solve_batch as u0."
            )
        if self.starts * size > _MOST_COORDINATES:
            raise ValueError(
                f"starts={self.starts:,} is too many: the program holds every start, so starts times the "
                f"{size:,} unknowns in u0 may be at most {_MOST_COORDINATES:,}. Use fewer, and repeat the "
                "solve with another seed."
            )
        needed = _BYTES_EACH * self.starts * size
        require_bytes(needed, "MultiStart", f"starts={self.starts:,} points", "Use fewer starts.")

    def _view(self, objective: Objective) -> Objective:
        return self.solver._view(objective)

    def _begin(self, objective: Objective, u: PyTree) -> SolverState:
        inner = self.solver._begin(objective, u)
        shift = jax.random.bits(jax.random.key(self.seed), (objective.size,), np.uint32) >> (32 - _BITS)
        first = _Result(self.solver._finish(objective, inner), inner.code)
        return self._state(
            _Search(inner, np.int32(0), np.int32(0), first, shift, _vector(objective, u)), first
        )

    def _advance(self, objective: Objective, current: SolverState) -> SolverState:
        """One trip of the inner solver. The first evaluation of the next start counts as an iteration."""

        def restart(search: _Search) -> _Search:
            inner = self._restarted(objective, search)
            best = self._leader(objective, search)
            return search._replace(
                inner=inner, start=search.start + np.int32(1), steps=np.int32(0), best=best
            )

        def step(inner: SolverState) -> SolverState:
            return self.solver._advance(objective, inner)

        over = self._code(current.state) != ReturnCode.Default
        search = when(over, restart, current.state)
        inner = when(~over | search.inner.starting, step, search.inner)
        search = search._replace(
            inner=inner, steps=search.steps + (~over & ~search.inner.starting & ~inner.busy)
        )
        return self._state(search, self._leader(objective, search))

    def _finish(self, objective: Objective, current: SolverState) -> Outcome:
        return self._leader(objective, current.state).outcome

    def _restarted(self, objective: Objective, search: _Search) -> SolverState:
        """The inner solver at the start after the current one."""
        return self.solver._begin(objective, self._start(objective, search))

    def _start(self, objective: Objective, search: _Search) -> PyTree:
        coordinates, real = objective.coordinates, objective.dtype
        points = _sobol_points(objective.size, self.starts - 1)
        bits = lax.dynamic_index_in_dim(points, search.start, keepdims=False) ^ search.shift
        fraction = (bits.astype(real) + 0.5) / 2**_BITS
        low, high = _box(objective)
        boxed = lax.is_finite(low) & lax.is_finite(high)
        x = jnp.where(
            boxed, low * (1 - fraction) + high * fraction, _unboxed(fraction, search.origin, low, high)
        )
        return coordinates.encode(unflatten_real(x, coordinates.like))

    def _code(self, search: _Search) -> AnyArray:
        """The verdict on the current start."""
        spent = (
            (search.inner.code == ReturnCode.Default)
            & (search.steps >= self._allowance())
            & ~search.inner.busy
        )
        return first_code((spent, ReturnCode.MaxIters), otherwise=search.inner.code)

    def _leader(self, objective: Objective, search: _Search) -> _Result:
        current = _Result(self.solver._finish(objective, search.inner), self._code(search))
        return select((search.start == 0) | _beats(objective, current, search.best), current, search.best)

    def _state(self, search: _Search, leader: _Result) -> SolverState:
        over = (search.start >= self.starts - 1) & (self._code(search) != ReturnCode.Default)
        code, outcome = first_code((over, leader.code)), leader.outcome
        return SolverState(outcome.point, outcome.optimality, code, search, phase=search.inner.phase)


def _box(objective: Objective) -> tuple[AnyArray, AnyArray]:
    if not objective.bounded:
        endless = jnp.full(objective.size, np.inf, objective.dtype)
        return -endless, endless
    return _vector(objective, objective.lower), _vector(objective, objective.upper)


def _unboxed(fraction: AnyArray, origin: AnyArray, low: AnyArray, high: AnyArray) -> AnyArray:
    """A start for unknowns with an open side, from a uniform `fraction`."""
    above, below = lax.is_finite(low), lax.is_finite(high)
    anchor = jnp.where(above, low, jnp.where(below, high, 0))
    offset = jnp.clip(origin, low, high) - anchor
    offset = jnp.where(offset != 0, offset, jnp.where(below, -1, 1))
    share = jnp.where(above | below, 0, _FLIPPED).astype(fraction.dtype)
    flipped = fraction < share
    centred = 2 * jnp.where(flipped, fraction / share, (fraction - share) / (1 - share)) - 1
    return anchor + jnp.where(flipped, -offset, offset) * 10 ** (_DECADES * centred * lax.abs(centred))


def _vector(objective: Objective, u: PyTree) -> AnyArray:
    return flatten_real(objective.coordinates.decode(u), objective.dtype)


def _sobol_points(size: int, count: int) -> np.ndarray:
    """At least this many points, with whole numbers for coordinates."""
    from scipy.stats import qmc  # slow to import

    points = qmc.Sobol(size, bits=_BITS, rng=0).random_base2(max(count - 1, 0).bit_length())
    return (points * 2**_BITS).astype(np.uint32)


def _beats(objective: Objective, new: _Result, old: _Result) -> AnyArray:
    """Feasibility decides, then the value. Of two results at one minimum, a converged one wins."""
    ours, theirs = new.outcome.point, old.outcome.point
    converged, had_converged = new.code == ReturnCode.Success, old.code == ReturnCode.Success
    low, high = _box(objective)
    width = jnp.where(lax.is_finite(high - low), high - low, lax.abs(_vector(objective, theirs.u)))
    distance = lax.abs(_vector(objective, ours.u) - _vector(objective, theirs.u))
    rounding = objective.eps**0.75 * lax.abs(theirs.value)
    same = (lax.abs(ours.value - theirs.value) <= rounding) | jnp.all(distance <= objective.eps**0.5 * width)
    wins = lax.select(same & (converged != had_converged), converged, ours.value < theirs.value)
    if new.outcome.violation is not None and old.outcome.violation is not None:
        breach, before = (
            jnp.where(converged, 0, new.outcome.violation),
            jnp.where(had_converged, 0, old.outcome.violation),
        )
        wins = lax.select(breach == before, wins, breach < before)
    return (new.code != ReturnCode.InitialFailure) & (wins | (old.code == ReturnCode.InitialFailure))
