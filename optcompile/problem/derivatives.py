"""The functions that solvers may ask of a problem, each derived from the traces of the user's own.

All take `(u, data, state)`, and are in terms of minimising:

| Name | Further argument | Returns |
| --- | --- | --- |
| `value` | | `Evaluation` |
| `gradient` | | `Evaluation`, and the gradient's leaves |
| `hvp` | a direction's leaves, and the bounds' | the leaves of the Hessian times that direction |
| `stretched_hvp` | those, and a factor for a difference's step | the same, and the factor if it was used |
| `constraints` | | one real vector |
| `pullback` | a multiplier for each constraint | the leaves of the gradient of their weighted sum |
| `pushforward` | a direction's leaves | the constraints' Jacobian times that direction |
| `constraint_hvp` | those of `hvp`, then of `pullback` | as `hvp`, for the weighted sum of the constraints |
| `residual_pushforward` | a direction's leaves | for least squares: as `pushforward`, for the residuals |
| `residual_pullback` | a weight for each real residual | for least squares: as `pullback` |
| `tie_pullback` | a weight for each real tied unknown | as `pullback`, for the values of those |
| `jacobian` | | for least squares: `Evaluation`, and the columns of `problem.jacobian` |
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from optcompile.base.arrays import (
    AnyArray,
    Leaves,
    PyTree,
    cast,
    flatten_real,
    is_inexact,
    real_size,
    unflatten_real,
)
from optcompile.base.hints import kept_in_loop
from optcompile.base.primitives import CUSTOM_RULES
from optcompile.problem.blackbox import calls_in
from optcompile.problem.differencing import differenced
from optcompile.problem.finite_differences import Region, Samples, hessian_product, jacobian_product
from optcompile.problem.tracing import Data, Domain, Evaluation, Function


class NotDifferentiableError(TypeError):
    """JAX has no derivative of the user's function."""


class Traces:
    """A problem's functions by name. Each is traced by the method of that name, when first asked for.

    Attributes:
        roots: The traces of the user's own functions, which take the arrays of `p` as their data.
        ruled: Whether they hold a custom rule for a derivative, which their keys do not cover.
        calls: For each root that holds a black box, the calls to those.
        modes: Of differentiation, in order of preference.
    """

    loss: str | None = None
    seeks_root = False  # whether only a zero of the residuals is a solution
    likelihood = False  # whether the residuals only stand for one, so that errors are from the Hessian
    masked = False  # whether the data may hold NaN where a mask discards the result

    def __init__(self, roots: dict[str, Function], real: np.dtype, sense: str, autodiff: str) -> None:
        self.roots, self.real, self.sense = roots, real, sense
        (u, p, state), self.output = roots["f"].args, roots["f"].output
        self.calls = {name: calls for name, root in roots.items() if (calls := calls_in(root))}
        sizes = jax.ShapeDtypeStruct((sum(map(real_size, u)),), real)
        self.args = u, self._data(p)._replace(domain=Domain(sizes, u, u) if self.calls else None), state
        results = [*u, *jax.tree.leaves((self.output.value, self.output.residual))]
        self.eps = max(float(jnp.finfo(x.dtype).eps) for x in results if jnp.issubdtype(x.dtype, jnp.inexact))
        self.eps = max([self.eps, *(call.eps for calls in self.calls.values() for call in calls)])
        self.modes = self._modes() if autodiff == "auto" else (autodiff,)
        self.ruled = any(root.primitives & CUSTOM_RULES for root in roots.values())
        self.derived: dict[str, Function] = {}
        for name in ("gradient", "jacobian")[: 1 + bool(self.loss)] if self.ruled else ():
            # A rule reads its data when it is differentiated, so do that now. A solver reports any failure.
            with contextlib.suppress(Exception):
                self[name]

    def __getitem__(self, name: str) -> Function:
        if name not in self.derived:  # threads must agree on one, since its constants are known by identity
            self.derived.setdefault(name, getattr(self, f"_{name}")())
        return self.derived[name]

    @property
    def recipe(self) -> Hashable:
        """All that the functions depend on, beside what the roots compute."""
        counts = tuple(len(jax.tree.leaves(x)) for x in (*self.args, *self.output))
        kind = self.loss, self.masked, self.seeks_root, self.likelihood
        return tuple(self.roots), counts, self.real, self.modes, self.eps, kind

    def _data(self, p: Leaves) -> Data:
        return Data(p, None, [])

    def _modes(self) -> tuple[str, ...]:
        return "reverse", "forward"

    def _from_root(self, name: str, finish: Callable[[Any], PyTree], *extra: PyTree) -> Function:
        def call(root: Callable[..., Any], u: Leaves, data: Data, *rest: PyTree) -> PyTree:
            return finish(self._call(name, root, u, data, *rest))

        return Function(call, (*self.args, *extra), [self.roots[name]])

    def _call(self, name: str, root: Any, u: Leaves, data: Data, *rest: PyTree) -> PyTree:
        """A root, as a `Function` binds it to its constants."""
        if name not in self.calls or name == "grad":
            return root(u, data.p, *rest)
        assert data.domain is not None
        return differenced(root.func, self.eps, self.real, *root.args, u, data.domain, data.p, *rest)

    def _samples(
        self, function: Callable[[Leaves], PyTree], u: Leaves, data: Data, box: tuple[Leaves, Leaves]
    ) -> Samples:
        """A function of the unknowns' leaves, ready to be differenced."""
        x, low, high = (flatten_real(leaves, self.real) for leaves in (u, *box))
        least_sizes = 0.0 if data.domain is None else data.domain.sizes
        region = Region(jnp.minimum(low, x), jnp.maximum(high, x), least_sizes)

        def flat(x: AnyArray) -> AnyArray:
            return function(unflatten_real(x, u))

        return Samples(flat, x, flat(x), region, self.eps)

    def _hvp_from_values(
        self,
        value: Callable[[Leaves], AnyArray],
        u: Leaves,
        data: Data,
        v: Leaves,
        box: tuple[Leaves, Leaves],
    ) -> Leaves:
        """For a black box. Its gradients are differences already, whose steps vary from point to point."""
        return unflatten_real(
            hessian_product(self._samples(value, u, data, box), flatten_real(v, self.real)), u
        )

    def _hvp_from_gradients(
        self,
        gradient: Callable[[Leaves], Leaves],
        u: Leaves,
        data: Data,
        v: Leaves,
        box: tuple[Leaves, Leaves],
        stretch: AnyArray = 1.0,
    ) -> Leaves:
        """For a gradient that has no derivative of its own."""
        samples = self._samples(lambda u: flatten_real(gradient(u), self.real), u, data, box)
        direction = jnp.where(samples.region.low < samples.region.high, flatten_real(v, self.real), 0)

        def along(vector: AnyArray) -> AnyArray:
            """The entries of a gradient differ in their units, but the terms of this sum do not."""
            return jnp.abs(jnp.where(direction != 0, vector * direction, 0).sum())

        return unflatten_real(jacobian_product(samples._replace(norm=along), direction, stretch), u)

    def _signed(self, x: AnyArray) -> AnyArray:
        return -x if self.sense == "max" else x

    def _value(self) -> Function:
        return self._from_root("f", lambda out: out._replace(value=self._signed(cast(out.value, self.real))))

    def _constraints(self) -> Function:
        return self._from_root("cons", lambda values: flatten_real(jax.tree.leaves(values), self.real))

    def _gradient(self) -> Function:
        if "grad" in self.roots:
            bases = [self["value"], self._from_root("grad", lambda grad: list(map(self._signed, grad)))]
            return Function(lambda value, grad, *args: (value(*args), grad(*args)), self.args, bases)

        def gradient(way: Callable[..., Any], value: Callable[..., Evaluation], u: Leaves, *rest: Any) -> Any:
            return way(lambda u: ((out := value(u, *rest)).value, out), u)[::-1]

        return self.differentiate(
            "value", [functools.partial(gradient, way) for way in self._gradient_ways()]
        )

    def _pullback(self) -> Function:
        return self.pullback_of("constraints")

    def _tied(self) -> Function:
        return self._from_root("tied", lambda values: values)

    def _tie_pullback(self) -> Function:
        return self.pullback_of("tied")

    def pullback_of(self, base: str) -> Function:
        """Products with the transposed Jacobian of the vector `base`."""

        def pullback(way: Callable[..., Any], cons: Callable[..., AnyArray], u: Leaves, *rest: Any) -> Leaves:
            data, state, multipliers = rest
            return way(lambda u: (jnp.sum(multipliers * cons(u, data, state)), None), u)[0]

        ways = [functools.partial(pullback, way) for way in self._gradient_ways()]
        return self.differentiate(base, ways, self[base].output)

    def _pushforward(self) -> Function:
        return self.pushforward_of("constraints", "pullback")

    def pushforward_of(self, base: str, pullback: str) -> Function:
        """Products with the Jacobian of the vector `base`: by forward mode, or by transposing `pullback`."""

        def forward(fn: Callable[..., AnyArray], u: Leaves, data: Data, state: Leaves, v: Leaves) -> AnyArray:
            return jax.jvp(lambda u: fn(u, data, state), (u,), (v,))[1]

        def along(weights: AnyArray, pull: Callable[..., Leaves], *args: Any) -> AnyArray:
            *at, v = args
            return flatten_real(pull(*at, weights), self.real) @ flatten_real(v, self.real)

        def transposed(*args: Any) -> AnyArray:
            return jax.grad(along)(jnp.zeros(self[base].output.shape, self.real), *args)

        def by_rows(*args: Any) -> AnyArray:  # for a pullback that JAX cannot transpose, such as a callback
            rows = jnp.arange(self[base].output.size)
            return jax.lax.map(lambda row: along((rows == row).astype(self.real), *args), rows)

        try:
            return self.differentiate(base, [forward], self.args[0])
        except NotDifferentiableError:
            return self.differentiate(pullback, [transposed, by_rows], self.args[0])

    def _constraint_hvp(self) -> Function:
        def exact(pull: Callable[..., Any], u: Leaves, data: Data, state: Leaves, *rest: Any) -> Leaves:
            v, _, multipliers = rest
            return jax.jvp(lambda u: pull(u, data, state, multipliers), (u,), (v,))[1]

        def by_differences(
            pull: Callable[..., Any], u: Leaves, data: Data, state: Leaves, *rest: Any
        ) -> Leaves:
            v, box, multipliers = rest
            return self._hvp_from_gradients(lambda u: pull(u, data, state, multipliers), u, data, v, box)

        def by_values(
            cons: Callable[..., AnyArray], u: Leaves, data: Data, state: Leaves, *rest: Any
        ) -> Leaves:
            v, box, multipliers = rest
            return self._hvp_from_values(
                lambda u: jnp.sum(multipliers * cons(u, data, state)), u, data, v, box
            )

        u = self.args[0]
        extra = u, (u, u), self["constraints"].output
        if "cons" in self.calls:
            return self.differentiate("constraints", [by_values], *extra)
        return self.differentiate("pullback", [exact, by_differences], *extra)

    def _hvp(self) -> Function:
        def hvp(stretched: Callable[..., Any], *args: Any) -> Leaves:
            return stretched(*args, self.real.type(1))[0]

        u = self.args[0]
        return Function(hvp, (*self.args, u, (u, u)), [self["stretched_hvp"]])

    def _stretched_hvp(self) -> Function:
        def given(hessp: Callable[..., Any], u: Leaves, data: Data, state: Leaves, v: Leaves, *_: Any) -> Any:
            return hessp(u, data.p, state, v), None

        def exact(
            gradient: Callable[..., Any], u: Leaves, data: Data, state: Leaves, v: Leaves, *_: Any
        ) -> Any:
            return jax.jvp(lambda u: gradient(u, data, state)[1], (u,), (v,))[1], None

        def by_differences(
            gradient: Callable[..., Any], u: Leaves, data: Data, state: Leaves, *rest: Any
        ) -> Any:
            v, box, stretch = rest
            product = self._hvp_from_gradients(
                lambda u: gradient(u, data, state)[1], u, data, v, box, stretch
            )
            return product, stretch

        def by_values(value: Callable[..., Any], u: Leaves, data: Data, state: Leaves, *rest: Any) -> Any:
            def counted(u: Leaves) -> AnyArray:
                return checkpoint_name(value(u, data, state).value, "optcompile.value")

            v, box, _ = rest
            return self._hvp_from_values(counted, u, data, v, box), None

        u = self.args[0]
        extra = u, (u, u), jax.ShapeDtypeStruct((), self.real)
        if "hessp" in self.roots:
            return Function(given, (*self.args, *extra), [self.roots["hessp"]])
        if "f" in self.calls and not {"grad", "jac"} & set(self.roots):
            return self.differentiate("value", [by_values], *extra)
        return self.differentiate("gradient", [exact, by_differences], *extra)

    def differentiate(
        self, base: str, ways: Sequence[Callable[..., PyTree]], *extra: PyTree, instead: str = "grad"
    ) -> Function:
        """Trace the first of `ways` that the function `base` supports. Failing all, suggest `instead`."""
        failures, bases = list[Exception](), [self[base]]
        for way in ways:
            try:
                function = Function(way, (*self.args, *extra), bases)
            except (TypeError, ValueError, RuntimeError, AssertionError) as error:
                failures.append(error)
                continue
            # Forward mode through a `custom_vjp` traces to this primitive, and fails only when lowered.
            if "custom_lin" not in function.primitives:
                return function
            failures.append(TypeError("a `custom_vjp` function has no forward derivative"))
        raise NotDifferentiableError(
            f"JAX cannot differentiate the problem in {' or '.join(self.modes)} mode: {failures[0]}\n"
            f"Choose another `autodiff`, supply `{instead}`, or use NelderMead or CMAES, which need no "
            "derivative."
        ) from failures[0]

    def forward_jacobian(
        self, fn: Callable[[Leaves], tuple[AnyArray, PyTree]], u: Leaves, tall: bool = False
    ) -> tuple[AnyArray, PyTree]:
        """The derivatives of `fn`'s first result, one row for each real unknown, and its second result."""
        vector = flatten_real(u, self.real)

        def row(direction: AnyArray) -> tuple[AnyArray, PyTree]:
            return jax.jvp(fn, (u,), (unflatten_real(direction, u),), has_aux=True)[1:]

        axes = jnp.eye(vector.size, dtype=self.real)
        return jax.vmap(row, out_axes=(0, None))(kept_in_loop(axes, vector) if tall else axes)

    def vjp(
        self, fn: Callable[[Leaves], tuple[AnyArray, PyTree]], u: Leaves
    ) -> tuple[AnyArray, Callable[[AnyArray], Leaves], PyTree]:
        """`fn`'s first result, the map from weights on it to their uphill gradient, and its second."""
        result, pull, rest = jax.vjp(fn, u, has_aux=True)
        if self.masked:
            # A masked residual sends zero backwards, but zero times the NaN that its data left is NaN.
            pull = jax.tree.map(lambda x: jnp.where(x != x, 1, x) if is_inexact(x) else x, pull)
        return result, lambda w: [g.conj() if g.dtype.kind == "c" else g for g in pull(w)[0]], rest

    def _gradient_ways(self) -> list[Callable[..., PyTree]]:
        """For each mode, `(fn, u)` to the uphill gradient of `fn`'s first result, and its second."""

        def reverse(fn: Callable[..., Any], u: Leaves) -> tuple[Leaves, PyTree]:
            value, pull, rest = self.vjp(fn, u)
            return pull(jnp.ones_like(value)), rest

        def forward(fn: Callable[..., Any], u: Leaves) -> tuple[Leaves, PyTree]:
            grad, rest = self.forward_jacobian(fn, u)
            return unflatten_real(grad, u), rest

        return [{"forward": forward, "reverse": reverse}[mode] for mode in self.modes]
