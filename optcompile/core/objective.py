"""`Objective`: a problem as a method sees it, inside the compiled loop."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optcompile.base.arrays import (
    TRUE,
    Leaves,
    PyTree,
    cast,
    flatten_real,
    int32,
    make_complex,
    real_dtype,
    real_size,
    unflatten_real,
)
from optcompile.base.trees import each, inf_norm
from optcompile.core.counting import mark
from optcompile.linalg.dense import Dense
from optcompile.linalg.structure import Matrix, Structure
from optcompile.problem import Inputs, Model
from optcompile.problem.losses import weighted
from optcompile.problem.minibatches import Feed
from optcompile.problem.model import KKT, MATRICES, RESIDUAL_MATRIX, WHOLE
from optcompile.problem.tracing import Data, Evaluation
from optcompile.problem.unknowns import FLATTEN_UP_TO, Raveling

_DERIVATIVES = frozenset({"gradient", "jacobian", *MATRICES})  # with any of these, a point has a gradient
_AT_ONCE = 32  # rows of a Hessian; more are taken in turn, since each holds the objective's temporaries
_FIRST_ITERATION = int32(0)

Form = Literal[
    "tree",  # shaped like u0
    "arrays",  # any list of arrays
    "real",  # any list of real arrays of one type
    "vector",  # one real vector
    "leaves",  # the arrays that a program takes for u0
]


class Point(NamedTuple):
    """The objective, evaluated. Only `objective.evaluate` makes one.

    Attributes:
        u: The unknowns, shaped like `u0` and inside the bounds.
        value: The objective there, as something to minimise.
        grad: Its gradient, shaped like `u`.
    """

    u: PyTree
    value: Array
    grad: PyTree = None
    aux: PyTree = None
    state: PyTree = ()  # the leaves of the problem's `state`, after this evaluation
    residual: PyTree = None


def counted(point: Point) -> Point:
    """The point, with its evaluation added to the solve's statistics."""
    return point._replace(value=mark(point.value, "value" if point.grad is None else "gradient"))


def is_finite(point: Point, optimality: Array) -> Array:
    finite = jnp.isfinite(point.value)
    return finite if point.grad is None else finite & jnp.isfinite(optimality)


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """Converts between the arrays of `u0` and the form in which a method takes them."""

    unknowns: Raveling
    like: Leaves  # the shapes and types of those arrays
    real: np.dtype
    sharded: bool  # if so, joining the leaves would gather them
    form: Form

    @classmethod
    def of_vector(cls, like: Array) -> "Coordinates":
        """For functions whose unknowns are one such vector, which a method takes as it is."""
        unknowns = Raveling.of_vector(like)
        return cls(unknowns, list(unknowns.likes), like.dtype, sharded=False, form="vector")

    @property
    def size(self) -> int:
        """The number of real unknowns."""
        return sum(map(real_size, self.like))

    @property
    def flat(self) -> bool:
        """Whether the unknowns are one vector. Where the form leaves that open, a few small leaves are."""
        if self.form in ("tree", "vector", "leaves"):
            return self.form == "vector"
        if any(leaf.dtype != self.real for leaf in self.like):
            return self.form == "real"
        return self.size <= FLATTEN_UP_TO and not self.sharded

    def encode(self, leaves: Leaves) -> PyTree:
        if self.flat:
            return flatten_real(leaves, self.real)
        if self.form == "tree":
            return self.unknowns.unflatten(leaves)
        return list(leaves) if self.form == "leaves" else self.unknowns.split(leaves)

    def decode(self, u: PyTree) -> Leaves:
        if self.flat:
            return unflatten_real(u, self.like)
        return jax.tree.leaves(u) if self.form == "leaves" else self.unknowns.join(jax.tree.leaves(u))

    def conform(self, u: PyTree) -> PyTree:
        """What a solver proposes, checked and in the right types."""
        if self.flat:
            like = [jax.ShapeDtypeStruct((self.size,), self.real)]
        else:
            like = self.like if self.form == "leaves" else list(self.unknowns.likes)
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(u)]
        found = [x.shape for x in leaves]
        wanted = [x.shape for x in like]
        if found != wanted:
            raise ValueError(f"u must be shaped like point.u, with leaves {wanted}, but has {found}.")
        leaves = [cast(x, spec.dtype) for x, spec in zip(leaves, like, strict=True)]
        if self.flat:
            return leaves[0]
        return self.unknowns.template.only(leaves) if self.form == "tree" else leaves


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Objective:
    """What a solver's `init` and `step` are given. Its one public method is `evaluate`."""

    coordinates: Coordinates
    functions: Mapping[str, Callable[..., Any]]  # those of `problem.derivatives` that the method needs
    data: Data
    state: Leaves  # the problem's
    eps: float  # of the coarser of the unknowns' and the objective's types
    loss: str | None  # of least squares
    lower: PyTree  # shaped like `u`, or None without bounds
    upper: PyTree
    fixed: PyTree  # 1 where an unknown is held, so that its bounds are equal; or None
    constraint_bounds: tuple[Array, Array] | None
    multipliers: Array | None  # to start from, as in `Outcome`; NaN for a cold start
    feeds: tuple[tuple[Feed, Array], ...] | None  # each with its seed; None for a deterministic objective
    consts: Sequence[Array] = ()  # what the functions close over
    iteration: Array = _FIRST_ITERATION  # of the loop; it picks the batch

    @classmethod
    def of(
        cls, model: Model, functions: Mapping[str, Callable[..., Any]], inputs: Inputs, sharded: bool = False
    ) -> "Objective":
        """On traced inputs. Its `u` is a list of the leaves of `u0`."""
        lower, upper = inputs.box or (None, None)
        objective = cls(
            coordinates=Coordinates(model.unknowns, model.u, model.real, sharded, form="leaves"),
            functions=functions,
            data=inputs.data,
            state=inputs.state,
            eps=model.eps,
            loss=model.loss,
            lower=lower,
            upper=upper,
            fixed=None,
            constraint_bounds=inputs.constraint_bounds,
            multipliers=inputs.multipliers,
            feeds=tuple(zip(model.feeds, inputs.seeds, strict=True)) if model.changing else None,
        )
        if inputs.fixed:
            objective = objective._with_fixed(inputs.fixed, inputs.u0)
        if inputs.data.domain and objective.bounded:  # in a batch, each fit has its own
            domain = inputs.data.domain._replace(low=objective.lower, high=objective.upper)
            objective = objective.replace(data=inputs.data._replace(domain=domain))
        return objective

    def _with_fixed(self, fixed: Leaves, u0: Leaves) -> Self:
        """Hold some unknowns at their start, by closing their bounds on it."""

        def closed(bounds: Leaves | None, infinity: float) -> Leaves:
            bounds = bounds or [_filled(x, infinity) for x in u0]
            return list(map(jnp.where, fixed, self.project(u0), bounds))

        return self.replace(
            lower=closed(self.lower, -np.inf),
            upper=closed(self.upper, np.inf),
            fixed=list(map(_filled, u0, fixed)),
        )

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

    @property
    def constrained(self) -> bool:
        return "constraints" in self.functions

    @property
    def differentiable(self) -> bool:
        """Whether its points have gradients."""
        return not _DERIVATIVES.isdisjoint(self.functions)

    @property
    def changing(self) -> bool:
        """Whether the data or the state differ from step to step."""
        return self.feeds is not None

    @property
    def arrays(self) -> Leaves:
        """All data that the functions read, to take numbers from. That would gather sharded ones."""
        return [] if self.coordinates.sharded else [*self.data.p, *self.consts]

    # Values and derivatives

    def evaluate(self, u: PyTree) -> Point:
        """The value and gradient at `u`, which is first moved into the bounds."""
        return counted(self.uncounted(u))

    def uncounted(self, u: PyTree) -> Point:
        """The same, for an evaluation that is part of another, or that is no work of a solver's."""
        u = self.project(self.coordinates.conform(u))
        if self.differentiable:
            return self.point(u, *self.gradient(u))
        return self.point(u, self.call("value", u), None)

    def gradient(self, u: PyTree) -> tuple[Evaluation, PyTree]:
        out, grad = self.call("gradient", u)
        return out, self.encode_gradient(grad)

    def point(self, u: PyTree, out: Evaluation, grad: PyTree) -> Point:
        if self.changing:  # the shapes of the rest may follow the batch, so the loop cannot carry it
            return Point(u=u, value=out.value, grad=grad, state=out.state)
        return Point(u=u, value=out.value, grad=grad, aux=out.aux, state=self.state, residual=out.residual)

    def hvp(self, u: PyTree, direction: PyTree) -> PyTree:
        """The Hessian times a direction."""
        product = self.uncounted_hvp(u, direction)
        mark(jax.tree.leaves(product)[0].real.reshape(-1)[0], "product")
        return product

    def uncounted_hvp(self, u: PyTree, direction: PyTree) -> PyTree:
        return self.encode_gradient(self.call("hvp", u, self.coordinates.decode(direction), self.box_of(u)))

    def call(self, name: str, u: PyTree, *extra: PyTree) -> Any:
        """One of the traced functions on this step's data. `u` is in the method's form; the rest is not."""
        return self.functions[name](self.coordinates.decode(u), self._batch(), self.state, *extra)

    def _batch(self) -> Data:
        p = list(self.data.p)
        for feed, seed in self.feeds or ():
            place = slice(feed.start, feed.stop)
            p[place] = feed.draw(p[place], seed, self.iteration, self.coordinates.sharded)
        return self.data._replace(p=p)

    def encode_gradient(self, leaves: Leaves) -> PyTree:
        """A gradient in the method's form, zero for fixed unknowns."""
        grad = self.coordinates.encode(leaves)
        if self.fixed is None:
            return grad
        return each(lambda g, held: jnp.where(held != 0, 0, g), grad, self.fixed)

    # Least squares, for unknowns in a vector

    def residuals(self, out: Evaluation) -> Array:
        return flatten_real(jax.tree.leaves(out.residual), self.dtype)

    def jacobian(self, u: Array) -> tuple[Evaluation, Array]:
        """The evaluation, and the Jacobian with one column in each row. Those of fixed unknowns are zero."""
        out, columns = self.call("jacobian", u)
        if self.fixed is not None:
            columns = jnp.where(self.fixed[:, None] != 0, 0, columns)
        return out, columns

    def weighted(self, out: Evaluation | Point, columns: Array, floor: Array) -> tuple[Array, Array]:
        """The columns and the residuals, weighted for the loss."""
        return weighted(self.loss, out.residual, self.data.scale, columns, floor)

    @property
    def sparse_residuals(self) -> Structure | None:
        """The structure of the Jacobian if that is sparse, for a method that needs `RESIDUAL_MATRIX`."""
        return self.functions[RESIDUAL_MATRIX]()

    def residual_pushforward(self, u: Array, direction: Array) -> Array:
        """`J @ direction`."""
        return self.call("residual_pushforward", u, self.coordinates.decode(direction))

    def residual_pullback(self, u: Array, weights: Array) -> Array:
        """`J' @ weights`."""
        return self.coordinates.encode(self.call("residual_pullback", u, weights))

    def sparse_jacobian(self, u: Array, out: Evaluation) -> tuple[Matrix, Array]:
        """The Jacobian where the evaluation is `out`, and whether its pattern misses an entry."""
        assert self.sparse_residuals is not None
        return self.sparse_residuals.jacobian(
            functools.partial(self.residual_pushforward, u), functools.partial(self.residual_pullback, u), u
        )

    # Constraints, for unknowns in a vector. Without any, their vector is empty.

    def constraints(self, u: Array) -> Array:
        return self.call("constraints", u) if self.constrained else jnp.zeros(0, self.dtype)

    def violation(self, u: PyTree) -> Array:
        """The most by which a constraint is broken. There must be some, and `u` may have any form."""
        assert self.constraint_bounds is not None
        low, high = self.constraint_bounds
        values = self.call("constraints", u)
        return jnp.max(jnp.maximum(low - values, values - high), initial=0)

    def pushforward(self, u: Array, direction: Array) -> Array:
        """The constraints' Jacobian times a direction."""
        if not self.constrained:
            return jnp.zeros(0, self.dtype)
        return self.call("pushforward", u, self.coordinates.decode(direction))

    def pullback(self, u: Array, weights: Array) -> Array:
        """The gradient of `weights @ constraints(u)`, for fixed unknowns too."""
        if not self.constrained:
            return jnp.zeros_like(u)
        return self.coordinates.encode(self.call("pullback", u, weights))

    def lagrangian_hvp(self, u: Array, weight: Array, weights: Array, direction: Array) -> Array:
        """The Hessian of `weight * f + weights @ constraints`, times a direction. It is not counted."""
        leaves = self.call("hvp", u, self.coordinates.decode(direction), self.box_of(u))
        product = weight * self.coordinates.encode(leaves)
        return product + self.constraint_hvp(u, weights, direction) if self.constrained else product

    def constraint_hvp(self, u: Array, weights: Array, direction: Array) -> Array:
        leaves = self.call("constraint_hvp", u, self.coordinates.decode(direction), self.box_of(u), weights)
        return self.coordinates.encode(leaves)

    @property
    def kkt(self) -> Structure:
        """Of the constraints' Jacobian and the Lagrangian's Hessian, for a method that needs `KKT`."""
        rows = self.constraint_bounds[0].size if self.constraint_bounds and self.constrained else 0
        return self.functions[KKT]() or Dense(rows, self.size)

    def constraint_jacobian(self, u: Array) -> tuple[Matrix, Array]:
        """It, and whether its pattern misses an entry."""
        return self.kkt.jacobian(
            functools.partial(self.pushforward, u), functools.partial(self.pullback, u), u
        )

    def lagrangian_hessian(self, u: Array, weight: Array, weights: Array) -> tuple[Matrix, Array]:
        """It, and whether its pattern misses an entry."""
        return self.kkt.hessian(functools.partial(self.lagrangian_hvp, u, weight, weights), u)

    # Bounds. A complex unknown has none, unless it is fixed.

    def box_of(self, u: PyTree) -> tuple[Leaves, Leaves]:
        """The lower and upper bounds as leaves, infinite where there are none."""
        lower = self.lower if self.bounded else each(lambda x: _filled(x, -np.inf), u)
        upper = self.upper if self.bounded else each(lambda x: _filled(x, np.inf), u)
        return self.coordinates.decode(lower), self.coordinates.decode(upper)

    def project(self, u: PyTree) -> PyTree:
        def clip(x: Array, low: Array, high: Array) -> Array:
            if x.dtype.kind == "c":
                return jnp.where(low == high, low, x)
            return lax.select(x < low, low, lax.select(x > high, high, x))

        return each(clip, u, self.lower, self.upper) if self.bounded else u

    def blocked(self, u: PyTree, direction: PyTree) -> PyTree:
        """Where a bound stops `u` from moving along `direction`."""

        def stops(x: Array, d: Array, low: Array, high: Array) -> Array:
            if x.dtype.kind == "c":
                return low == high
            return ((x <= low) & (d < 0)) | ((x >= high) & (d > 0))

        return each(stops, u, direction, self.lower, self.upper)

    def free(self, u: Array, gradient: Array) -> Array:
        """For a vector: the unknowns that are not on an active bound."""
        return ~self.blocked(u, -gradient) & (self.lower < self.upper) if self.bounded else TRUE

    def feasible_part(self, u: PyTree, direction: PyTree) -> PyTree:
        """`direction` without its blocked components. One that is not finite stays so."""
        if not self.bounded:
            return direction
        return each(lambda d, stop: jnp.where(stop, d - d, d), direction, self.blocked(u, direction))

    def downhill(self, point: Point) -> PyTree:
        """Minus the projected gradient."""
        return self.feasible_part(point.u, each(jnp.negative, point.grad))

    def optimality(self, point: Point) -> Array:
        """The largest component of the projected gradient: not finite if `u` or the gradient is not."""
        if point.grad is None:
            return jnp.full((), np.nan, self.dtype)
        return cast(inf_norm(each(lambda d, x: d + (x - x), self.downhill(point), point.u)), self.dtype)

    # Other views of the same problem

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def viewed(self, form: Form, needs: Collection[str]) -> Self:
        """As a method with these traits sees it. It has no derivatives unless they are needed."""
        functions = self.functions
        if _DERIVATIVES.isdisjoint(needs):
            functions = {name: f for name, f in functions.items() if name not in _DERIVATIVES}
        coordinates = dataclasses.replace(self.coordinates, form=form)
        return self.replace(
            coordinates=coordinates,
            functions=functions,
            lower=self.convert(self.lower, coordinates),
            upper=self.convert(self.upper, coordinates),
            fixed=self.convert(self.fixed, coordinates),
        )

    def as_vector(self) -> Self:
        return self.viewed("vector", self.functions)

    def as_real(self) -> Self:
        return self.viewed("real", self.functions)

    def convert(self, u: PyTree, coordinates: Coordinates) -> PyTree:
        """Unknowns or a gradient in other coordinates."""
        if u is None or (coordinates.flat and self.coordinates.flat):
            return u
        return coordinates.encode(self.coordinates.decode(u))

    def mask(self, u: PyTree) -> PyTree:
        """Which real unknowns are not zero in `u`, in the form "real", which all methods share."""
        return each(lambda x: x != 0, self.convert(u, dataclasses.replace(self.coordinates, form="real")))

    def frozen(self) -> Self:
        """The deterministic objective on all of the minibatch data, with the state as it is.

        The method must list what it needs of this one with the prefix `WHOLE`.
        """
        whole = {name.removeprefix(WHOLE): f for name, f in self.functions.items() if name.startswith(WHOLE)}
        return self.replace(functions=whole, feeds=None)

    def on_this_batch(self) -> Self:
        """The deterministic objective on the batch of this iteration, with the state as it is."""
        return self.replace(data=self._batch(), feeds=None)


def _filled(like: Array, x: Array | float) -> Array:
    """An array like another, with this in both parts of a complex number."""
    part = jnp.broadcast_to(x, like.shape).astype(real_dtype(like.dtype))
    return make_complex(part, part) if like.dtype.kind == "c" else part


def hessian(objective: Objective, x: Array) -> Array:
    """The symmetric matrix of second derivatives by the real unknowns."""
    rows = by_axes(functools.partial(objective.as_vector().hvp, x), x)
    return (rows + rows.T) / 2


def by_axes(product: Callable[[Array], Array], x: Array) -> Array:
    """A row for the direction of each real unknown."""
    directions = jnp.eye(x.size, dtype=x.dtype)
    return jax.vmap(product)(directions) if x.size <= _AT_ONCE else lax.map(product, directions)
