"""`Objective`: a problem as a solver sees it, inside the compiled loop."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, flatten_real, make_complex, real_dtype
from optcompile.base.trees import each, inf_norm
from optcompile.core import differences
from optcompile.core.codes import NEEDS_PATTERN, ReturnCode
from optcompile.core.coordinates import Coordinates, Form
from optcompile.core.point import Point
from optcompile.linalg.dense import Dense
from optcompile.linalg.structure import Matrix, Structure
from optcompile.problem import Inputs, Model
from optcompile.problem.data import Feed
from optcompile.problem.losses import weighted
from optcompile.problem.model import WHOLE
from optcompile.problem.sparsity import KKT, MATRICES, RESIDUAL_MATRIX
from optcompile.problem.tracing import Data, Evaluation

# What each mark in a traced step adds to the counts: of values, of gradients, and of values for differences.
MARKS = {
    "optcompile.value": (1, 0, 0),
    "optcompile.gradient": (1, 1, 0),
    "optcompile.product": (0, 1, 0),
    "optcompile.difference": (1, 0, 1),
}
METERED = "optcompile_metered"  # the name of a call whose operations are counted as they run
_AT_ONCE = 32  # rows of a Hessian; more are taken in turn, since each holds the objective's temporaries
_FIRST = np.int32(0)


def mark(scalar: AnyArray, kind: str) -> AnyArray:
    """Count one evaluation each time the program computes this scalar, in whatever loop or `vmap`."""
    return checkpoint_name(scalar, f"optcompile.{kind}")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Objective:
    """What a solver's `init` and `step` are given. Its one public method is `evaluate`."""

    coordinates: Coordinates
    functions: Mapping[str, Callable[..., Any]]  # those of `problem.derivatives` that the solver needs
    data: Data
    state: Leaves
    eps: float  # of the coarser of the unknowns' and the objective's types
    reltol: AnyArray = None
    abstol: AnyArray = None
    lower: PyTree = None  # shaped like `u`, or None without bounds
    upper: PyTree = None
    fixed: PyTree = None  # 1 where an unknown is held; its bounds are then equal
    constraint_bounds: tuple[AnyArray, AnyArray] | None = None
    multipliers: AnyArray | None = None  # to start from, as in `Outcome`; NaN for a cold start
    changing: bool = False  # whether data or state differ from step to step
    feeds: tuple[tuple[Feed, AnyArray], ...] = ()  # each with its seed
    iteration: AnyArray = _FIRST  # of the loop; it picks the batch
    differentiable: bool = True  # whether `evaluate` gives a gradient
    counted: bool = True  # whether its evaluations are
    metered: bool = False  # whether the operations within them are
    loss: str | None = None  # of least squares
    mends: bool = False  # whether entries of a derivative that are not finite are to be differenced
    lean: bool = False  # whether the program leaves out rare work, such as that, and pauses for it
    redetects: bool = False  # whether the host will detect a pattern again, should it miss an entry

    @classmethod
    def of(
        cls, model: Model, functions: Mapping[str, Callable[..., Any]], inputs: Inputs, sharded: bool = False
    ) -> "Objective":
        """On traced inputs. Its `u` is a list of the leaves of `u0`."""
        lower, upper = inputs.box or (None, None)
        objective = cls(
            Coordinates(model.unknowns, model.u, model.real, sharded, "leaves"), functions, inputs.data,
            inputs.state, model.eps, lower=lower, upper=upper, constraint_bounds=inputs.constraint_bounds,
            changing=model.changing, feeds=tuple(zip(model.feeds, inputs.seeds, strict=True)),
            loss=model.loss, multipliers=inputs.multipliers,
        )  # fmt: skip
        objective = objective._holding(inputs.fixed, inputs.u0) if inputs.fixed else objective
        if (domain := inputs.data.domain) and objective.bounded:  # in a batch, each fit has its own
            domain = domain._replace(low=objective.lower, high=objective.upper)
            return objective.replace(data=inputs.data._replace(domain=domain))
        return objective

    def _holding(self, fixed: Leaves, u0: Leaves) -> Self:
        """Hold some unknowns at their start, by closing their bounds on it."""

        def closed(bounds: Leaves | None, endless: float) -> Leaves:
            bounds = bounds or [_filled(x, endless) for x in u0]
            return list(map(jnp.where, fixed, self.project(u0), bounds))

        lower, upper = closed(self.lower, -np.inf), closed(self.upper, np.inf)
        return self.replace(lower=lower, upper=upper, fixed=list(map(_filled, u0, fixed)))

    @property
    def dtype(self) -> np.dtype:
        return self.coordinates.real

    @property
    def machine_eps(self) -> float:
        """The relative spacing of the unknowns. `eps` is coarser for a function with fewer digits."""
        return float(jnp.finfo(self.dtype).eps)

    @property
    def size(self) -> int:
        return self.coordinates.size

    @property
    def bounded(self) -> bool:
        return self.lower is not None

    def evaluate(self, u: PyTree) -> Point:
        """The value and gradient at `u`, which is first moved into the bounds."""
        u = self.project(self.coordinates.conform(u))
        if not self.differentiable:
            return self.point(u, self.call("value", u), None)
        out, grad = self.call("gradient", u)
        grad = self.encode_gradient(grad)
        if self._may_mend and not self.lean:
            vector = self.viewed("vector", self.functions)
            x, slopes = (self.convert(x, vector.coordinates) for x in (u, grad))
            grad = vector.convert(
                vector._mended("gradient", lambda out: out.value, x, out, slopes), self.coordinates
            )
        return self.point(u, out, grad)

    def jacobian(self, u: AnyArray) -> tuple[Evaluation, AnyArray]:
        """For least squares in a vector: the evaluation, and the columns, zero for fixed unknowns."""
        out, columns = self.call("jacobian", u)
        if self.fixed is not None:
            columns = jnp.where(self.fixed[:, None] != 0, 0, columns)
        if self._may_mend and not self.lean:
            columns = self._mended(
                "jacobian",
                lambda out: flatten_real(jax.tree.leaves(out.residual), self.dtype),
                u,
                out,
                columns,
            )
        return out, columns

    def weighted(
        self, out: Evaluation | Point, columns: AnyArray, floor: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        """The columns and the residuals, weighted for the loss."""
        return weighted(self.loss, jax.tree.leaves(out.residual), self.data.scale, columns, floor)

    @property
    def _may_mend(self) -> bool:
        return self.mends and not self.changing and self.size <= differences.MOST_UNKNOWNS

    def _mended(
        self, name: str, read: Callable[[Any], AnyArray], u: AnyArray, out: Any, derivative: AnyArray
    ) -> AnyArray:
        def function(x: AnyArray) -> AnyArray:
            out = self.call(name, x)[0]  # its derivative is not used, so is not compiled
            if self.counted:
                mark(out.value, "difference")
            return read(out)

        box = (self.lower, self.upper) if self.bounded else None
        exact, x, here = jax.lax.stop_gradient((derivative, u, read(out)))  # a solver may differentiate this
        return jnp.where(
            jnp.isfinite(derivative), derivative, differences.mended(exact, function, x, here, box, self.eps)
        )

    def wants_differences(self, point: Point, optimality: AnyArray) -> AnyArray:
        """Whether a lean program has left a gradient that the full one would mend."""
        if not (self.lean and self._may_mend and self.differentiable):
            return np.False_
        return jax.lax.is_finite(point.value) & ~jax.lax.is_finite(optimality)

    def point(self, u: PyTree, out: Any, grad: PyTree) -> Point:
        """The point for an `Evaluation` at `u`, counted."""
        value = mark(out.value, "value" if grad is None else "gradient") if self.counted else out.value
        if self.changing:  # their shapes may follow the batch, so the loop does not carry them
            return Point(u, value, grad, state=out.state)
        return Point(u, value, grad, out.aux, self.state, out.residual)

    def hvp(self, u: PyTree, direction: PyTree) -> PyTree:
        """The Hessian times a direction."""
        product = self.uncounted_hvp(u, direction)
        mark(jax.tree.leaves(product)[0].real.reshape(-1)[0], "product")
        return product

    def uncounted_hvp(self, u: PyTree, direction: PyTree) -> PyTree:
        return self.encode_gradient(self.call("hvp", u, self.coordinates.decode(direction), self.box_of(u)))

    def box_of(self, u: PyTree) -> tuple[Leaves, ...]:
        endless = [each(lambda x, end=end: _filled(x, end), u) for end in (-np.inf, np.inf)]
        return tuple(map(self.coordinates.decode, (self.lower, self.upper) if self.bounded else endless))

    # Constraints and matrices, for unknowns in a vector. Without constraints their vector is empty.

    @property
    def constrained(self) -> bool:
        return "constraints" in self.functions

    def constraints(self, u: AnyArray) -> AnyArray:
        return self.call("constraints", u) if self.constrained else jnp.zeros(0, self.dtype)

    def pushforward(self, u: AnyArray, direction: AnyArray) -> AnyArray:
        """The constraints' Jacobian times a direction."""
        if not self.constrained:
            return jnp.zeros(0, self.dtype)
        return self.call("pushforward", u, self.coordinates.decode(direction))

    def pullback(self, u: AnyArray, weights: AnyArray) -> AnyArray:
        """The gradient of `weights @ constraints(u)`, for fixed unknowns too."""
        if not self.constrained:
            return jnp.zeros_like(u)
        return self.coordinates.encode(self.call("pullback", u, weights))

    def lagrangian_hvp(
        self, u: AnyArray, weight: AnyArray, weights: AnyArray, direction: AnyArray
    ) -> AnyArray:
        """The Hessian of `weight * f + weights @ constraints`, times a direction. It is not counted."""
        args = self.coordinates.decode(direction), self.box_of(u)
        product = weight * self.coordinates.encode(self.call("hvp", u, *args))
        return product + self.constraint_hvp(u, weights, direction) if self.constrained else product

    def constraint_hvp(self, u: AnyArray, weights: AnyArray, direction: AnyArray) -> AnyArray:
        args = self.coordinates.decode(direction), self.box_of(u), weights
        return self.coordinates.encode(self.call("constraint_hvp", u, *args))

    @property
    def kkt(self) -> Structure:
        """Of the constraints' Jacobian and the Lagrangian's Hessian, for a solver that needs `KKT`."""
        rows = self.constraint_bounds[0].size if self.constraint_bounds and self.constrained else 0
        return self.functions[KKT]() or Dense(rows, self.size)

    @property
    def sparse_residuals(self) -> Structure | None:
        """Of the residuals' Jacobian if that is sparse, for a solver that needs `RESIDUAL_MATRIX`."""
        return self.functions[RESIDUAL_MATRIX]()

    def constraint_jacobian(self, u: AnyArray) -> tuple[Matrix, AnyArray]:
        """It, and whether its pattern misses an entry."""
        return self.kkt.jacobian(
            functools.partial(self.pushforward, u), functools.partial(self.pullback, u), u
        )

    def lagrangian_hessian(self, u: AnyArray, weight: AnyArray, weights: AnyArray) -> tuple[Matrix, AnyArray]:
        """It, and whether its pattern misses an entry."""
        return self.kkt.hessian(functools.partial(self.lagrangian_hvp, u, weight, weights), u)

    @property
    def missed_entry(self) -> np.int32:
        """The code for a trip that met an entry outside a pattern, and left the rest of the state alone."""
        return np.int32(NEEDS_PATTERN if self.redetects else ReturnCode.Stalled)

    def call(self, name: str, u: PyTree, *extra: PyTree) -> Any:
        """One of the traced functions on this step's data. `u` is in the solver's form; the rest is not."""

        def optcompile_metered(*args: PyTree) -> PyTree:
            return self.functions[name](*args)

        function = jax.jit(optcompile_metered) if self.metered else self.functions[name]
        return function(self.coordinates.decode(u), self._batch(), self.state, *extra)

    def _batch(self) -> Data:
        p = list(self.data.p)
        for feed, seed in self.feeds:
            place = slice(feed.start, feed.stop)
            p[place] = feed.draw(p[place], seed, self.iteration, self.coordinates.sharded)
        return self.data._replace(p=p)

    def encode_gradient(self, leaves: Leaves) -> PyTree:
        """A gradient in the solver's form, zero for fixed unknowns."""
        grad = self.coordinates.encode(leaves)
        return (
            grad if self.fixed is None else each(lambda g, held: jnp.where(held != 0, 0, g), grad, self.fixed)
        )

    # Bounds. A complex unknown has none, unless it is fixed.

    def project(self, u: PyTree) -> PyTree:
        def clip(x: AnyArray, low: AnyArray, high: AnyArray) -> AnyArray:
            if x.dtype.kind == "c":
                return jnp.where(low == high, low, x)
            return jax.lax.select(x < low, low, jax.lax.select(x > high, high, x))

        return each(clip, u, self.lower, self.upper) if self.bounded else u

    def blocked(self, u: PyTree, direction: PyTree) -> PyTree:
        """Where a bound stops `u` from moving along `direction`."""

        def stops(x: AnyArray, d: AnyArray, low: AnyArray, high: AnyArray) -> AnyArray:
            return low == high if x.dtype.kind == "c" else ((x <= low) & (d < 0)) | ((x >= high) & (d > 0))

        return each(stops, u, direction, self.lower, self.upper)

    def free(self, u: AnyArray, gradient: AnyArray) -> AnyArray:
        """For a vector: the unknowns that no bound holds."""
        return ~self.blocked(u, -gradient) & (self.lower < self.upper) if self.bounded else np.True_

    def feasible_part(self, u: PyTree, direction: PyTree) -> PyTree:
        """`direction` without its blocked components. One that is not finite stays so."""
        if not self.bounded:
            return direction
        return each(lambda d, stop: jnp.where(stop, d - d, d), direction, self.blocked(u, direction))

    def downhill(self, point: Point) -> PyTree:
        """Minus the projected gradient."""
        return self.feasible_part(point.u, each(jnp.negative, point.grad))

    def optimality(self, point: Point) -> AnyArray:
        """The largest component of the projected gradient: not finite if `u` or the gradient is not."""
        if point.grad is None:
            return jnp.full((), np.nan, self.dtype)
        return cast(inf_norm(each(lambda d, x: d + (x - x), self.downhill(point), point.u)), self.dtype)

    # Derived objectives, for wrappers

    def replace(self, **changes: Any) -> Self:
        """A subproblem: other `functions`, bounds or tolerances."""
        return dataclasses.replace(self, **changes)

    def viewed(self, form: Form, needs: Collection[str]) -> Self:
        """The same objective for a solver with this `form` and these `needs`."""
        coordinates = dataclasses.replace(self.coordinates, form=form)
        names = ("lower", "upper", "fixed")
        box = {name: self.convert(getattr(self, name), coordinates) for name in names}
        return self.replace(
            coordinates=coordinates,
            differentiable=bool({"gradient", "jacobian", *MATRICES} & set(needs)),
            **box,
        )

    def as_vector(self) -> Self:
        return self.viewed("vector", self.functions)

    def as_real(self) -> Self:
        return self.viewed("real", self.functions)

    def mask(self, u: PyTree) -> PyTree:
        """Which real unknowns are not zero in `u`, in the form "real", which all solvers share."""
        return each(lambda x: x != 0, self.convert(u, dataclasses.replace(self.coordinates, form="real")))

    def convert(self, u: PyTree, coordinates: Coordinates) -> PyTree:
        """Unknowns or a gradient in other coordinates."""
        if u is None or (coordinates.flat and self.coordinates.flat):
            return u
        return coordinates.encode(self.coordinates.decode(u))

    def frozen(self) -> Self:
        """The deterministic objective on all of the minibatch data, with the state as it is.

        The solver must list what it needs of this one with the prefix `WHOLE`.
        """
        whole = {name.removeprefix(WHOLE): f for name, f in self.functions.items() if name.startswith(WHOLE)}
        return self.replace(functions=whole, feeds=(), changing=False)


def _filled(like: AnyArray, x: AnyArray) -> AnyArray:
    """An array like another, with this in both parts of a complex number."""
    x = jnp.broadcast_to(x, like.shape).astype(real_dtype(like.dtype))
    return make_complex(x, x) if like.dtype.kind == "c" else x


def hessian(objective: Objective, x: AnyArray) -> AnyArray:
    """The symmetric matrix of second derivatives by the real unknowns."""
    rows = by_axes(functools.partial(objective.as_vector().hvp, x), x)
    return (rows + rows.T) / 2


def by_axes(product: Callable[[AnyArray], AnyArray], x: AnyArray) -> AnyArray:
    """A row for the direction of each real unknown."""
    directions = jnp.eye(x.size, dtype=x.dtype)
    return jax.vmap(product)(directions) if x.size <= _AT_ONCE else jax.lax.map(product, directions)
