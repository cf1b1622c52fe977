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
| `terms_of_kinks` | a sign for each constraint, and a share | `epigraph.Terms` |
| `jacobian` | | for least squares: `Evaluation`, and the columns of `problem.losses` |
| `misfit_jacobian` | | the same for residuals that are linear in the model, unlike those of counts |
| `chi2_by_set` | | for least squares: the chi-squared, or the deviance, of each array of residuals |
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from optcompile.base.arrays import Leaves, PyTree, cast, flatten_real, is_inexact, real_size, unflatten_real
from optcompile.base.hints import kept_in_loop
from optcompile.base.primitives import CUSTOM_RULES
from optcompile.problem.blackbox import calls_in, differenced
from optcompile.problem.epigraph import Rewriting
from optcompile.problem.finite_differences import Region, Samples, hessian_product, jacobian_product
from optcompile.problem.tracing import Box, Data, Domain, Evaluation, Function, Roots

Bound = Callable[..., Any]  # a `Function` with its constants, and perhaps some arguments, put in
WithAux = Callable[[Leaves], tuple[Array, PyTree]]  # of the unknowns; only its first result is differentiated

# The vector whose Jacobian each belongs to.
_PULLBACKS = {"pullback": "constraints", "residual_pullback": "residuals", "tie_pullback": "tied"}


class NotDifferentiableError(TypeError):
    """JAX has no derivative of the user's function."""


class Traces:
    """A problem's functions by name. Each is traced when it is first asked for.

    Attributes:
        roots: The traces of the user's own functions, which take the arrays of `p` as their data.
        ruled: Whether they hold a custom rule for a derivative, which their keys do not cover.
        calls: For each root that holds a black box, the calls to those.
        modes: Of differentiation, in order of preference.
    """

    seeks_root = False  # whether only a zero of the residuals is a solution
    likelihood = False  # whether the residuals only stand for one, so that errors are from the Hessian

    def __init__(
        self,
        roots: Roots,
        real: np.dtype,
        sense: str,
        autodiff: str,
        loss: str | None,
        masked: bool,
        priors: int = 0,
    ) -> None:
        self.roots = roots
        self.real = real
        self.sense = sense
        self.autodiff = autodiff
        self.loss = loss
        self.masked = masked  # whether the data may hold NaN where a mask discards the result
        self.priors = priors  # how many real unknowns have one
        self.output = roots["f"].output
        self.calls = {name: calls for name, root in roots.items() if (calls := calls_in(root))}
        u, p, state = roots["f"].args
        sizes = jax.ShapeDtypeStruct((sum(map(real_size, u)),), real)
        self.args = u, self._data(p)._replace(domain=Domain(sizes, u, u) if self.calls else None), state
        results = [*u, *jax.tree.leaves((self.output.value, self.output.residual))]
        rounding = [float(jnp.finfo(x.dtype).eps) for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]
        self.eps = max(rounding + [call.eps for calls in self.calls.values() for call in calls])
        self.modes = self._modes() if autodiff == "auto" else (autodiff,)
        self.ruled = any(root.primitives & CUSTOM_RULES for root in roots.values())
        self.derived: dict[str, Function] = {}
        if self.ruled:
            # A rule reads its data when it is differentiated, so do that now. A solver reports any failure.
            for name in ("gradient", "jacobian") if loss else ("gradient",):
                with contextlib.suppress(Exception):
                    self[name]

    def __getitem__(self, name: str) -> Function:
        if name not in self.derived:  # threads must agree on one, since its constants are known by identity
            self.derived.setdefault(name, self._derive(name))
        return self.derived[name]

    def _derive(self, name: str) -> Function:
        if name in _PULLBACKS:
            return self._pullback_of(_PULLBACKS[name])
        if name.endswith("pushforward"):
            return self._pushforward_of(name.replace("pushforward", "pullback"))
        return getattr(self, f"_{name}")()

    @property
    def recipe(self) -> Hashable:
        """All that the functions depend on, beside what the roots compute."""
        counts = tuple(len(jax.tree.leaves(x)) for x in (*self.args, *self.output))
        kind = self.loss, self.masked, self.priors, self.seeks_root, self.likelihood
        return tuple(self.roots), counts, self.real, self.modes, self.eps, kind

    @functools.cached_property
    def rewriting(self) -> Rewriting:
        return Rewriting(self["value"], self["constraints"] if "cons" in self.roots else None, self.real)

    @functools.cached_property
    def smooth(self) -> "Traces":
        """Those of the problem with its kinks rewritten."""
        traces = Traces(self.rewriting.roots(), self.real, "min", self.autodiff, None, self.masked)
        traces.eps = self.eps
        return traces

    def _with_kinks(self) -> Function:
        return self.rewriting.function

    def _terms_of_kinks(self) -> Function:
        gradients = (functools.partial(self._gradient_of, mode=mode) for mode in self.modes)
        ways = [functools.partial(self.rewriting.terms_at, gradient) for gradient in gradients]
        share = jax.ShapeDtypeStruct((), self.real)
        return self.differentiate("with_kinks", ways, self.rewriting.function.output[1], share)

    def _data(self, p: Leaves) -> Data:
        return Data(p, None, [])

    def _modes(self) -> tuple[str, ...]:
        return "reverse", "forward"

    def _from_root(self, name: str, finish: Callable[[Any], PyTree]) -> Function:
        def call(root: Bound, u: Leaves, data: Data, *rest: PyTree) -> PyTree:
            return finish(self._call(name, root, u, data, *rest))

        return Function(call, self.args, [self.roots[name]])

    def _call(self, name: str, root: Any, u: Leaves, data: Data, *rest: PyTree) -> PyTree:
        """A root, as a `Function` binds it to its constants."""
        if name not in self.calls or name == "grad":
            return root(u, data.p, *rest)
        assert data.domain is not None
        return differenced(root.func, self.eps, self.real, *root.args, u, data.domain, data.p, *rest)

    def _samples(self, function: Callable[[Leaves], PyTree], u: Leaves, data: Data, box: Box) -> Samples:
        """A function of the unknowns' leaves, ready to be differenced."""
        x, low, high = (flatten_real(leaves, self.real) for leaves in (u, *box))
        least_sizes = 0.0 if data.domain is None else data.domain.sizes
        region = Region(jnp.minimum(low, x), jnp.maximum(high, x), least_sizes)

        def flat(x: Array) -> Array:
            return function(unflatten_real(x, u))

        return Samples(flat, x, flat(x), region, self.eps)

    def _hvp_from_values(self, value: Bound, u: Leaves, data: Data, v: Leaves, box: Box) -> Leaves:
        """For a black box. Its gradients are differences already, whose steps vary from point to point."""
        samples = self._samples(value, u, data, box)
        return unflatten_real(hessian_product(samples, flatten_real(v, self.real)), u)

    def _hvp_from_gradients(
        self, gradient: Bound, u: Leaves, data: Data, v: Leaves, box: Box, stretch: Array | float = 1.0
    ) -> Leaves:
        """For a gradient that has no derivative of its own."""
        samples = self._samples(lambda u: flatten_real(gradient(u), self.real), u, data, box)
        direction = jnp.where(samples.region.low < samples.region.high, flatten_real(v, self.real), 0)

        def along(vector: Array) -> Array:
            """The entries of a gradient differ in their units, but the terms of this sum do not."""
            return jnp.abs(jnp.where(direction != 0, vector * direction, 0).sum())

        return unflatten_real(jacobian_product(samples._replace(norm=along), direction, stretch), u)

    def _signed(self, x: Array) -> Array:
        return -x if self.sense == "max" else x

    def _value(self) -> Function:
        return self._from_root("f", lambda out: out._replace(value=self._signed(cast(out.value, self.real))))

    def _constraints(self) -> Function:
        return self._from_root("cons", lambda values: flatten_real(jax.tree.leaves(values), self.real))

    def _gradient(self) -> Function:
        if "grad" in self.roots:
            bases = [self["value"], self._from_root("grad", lambda grad: list(map(self._signed, grad)))]
            return Function(lambda value, grad, *args: (value(*args), grad(*args)), self.args, bases)

        def gradient(mode: str, value: Bound, u: Leaves, *rest: PyTree) -> tuple[Evaluation, Leaves]:
            def objective(u: Leaves) -> tuple[Array, Evaluation]:
                out = value(u, *rest)
                return out.value, out

            grad, out = self._gradient_of(objective, u, mode)
            return out, grad

        return self.differentiate("value", [functools.partial(gradient, mode) for mode in self.modes])

    def _gradient_of(self, fn: WithAux, u: Leaves, mode: str) -> tuple[Leaves, PyTree]:
        """The uphill gradient of `fn`'s first result, and its second result."""
        if mode == "forward":
            grad, aux = self.forward_jacobian(fn, u)
            return unflatten_real(grad, u), aux
        value, pull, aux = self.vjp(fn, u)
        return pull(jnp.ones_like(value)), aux

    def _tied(self) -> Function:
        return self._from_root("tied", lambda values: values)

    def _pullback_of(self, base: str) -> Function:
        """Products with the transposed Jacobian of the vector `base`."""

        def pullback(mode: str, fn: Bound, u: Leaves, data: Data, state: Leaves, weights: Array) -> Leaves:
            return self._gradient_of(lambda u: (jnp.sum(weights * fn(u, data, state)), None), u, mode)[0]

        ways = [functools.partial(pullback, mode) for mode in self.modes]
        return self.differentiate(base, ways, self[base].output)

    def _pushforward_of(self, pullback: str) -> Function:
        """Products with the Jacobian of which this is the pullback: by forward mode, or by transposing it."""
        base = _PULLBACKS[pullback]

        def forward(fn: Bound, u: Leaves, data: Data, state: Leaves, v: Leaves) -> Array:
            return jax.jvp(lambda u: fn(u, data, state), (u,), (v,))[1]

        def along(weights: Array, pull: Bound, *args: PyTree) -> Array:
            *at, v = args
            return flatten_real(pull(*at, weights), self.real) @ flatten_real(v, self.real)

        def transposed(*args: Any) -> Array:
            return jax.grad(along)(jnp.zeros(self[base].output.shape, self.real), *args)

        def by_rows(*args: Any) -> Array:  # for a pullback that JAX cannot transpose, such as a callback
            rows = jnp.arange(self[base].output.size)
            return jax.lax.map(lambda row: along((rows == row).astype(self.real), *args), rows)

        try:
            return self.differentiate(base, [forward], self.args[0])
        except NotDifferentiableError:
            return self.differentiate(pullback, [transposed, by_rows], self.args[0])

    def _constraint_hvp(self) -> Function:
        def exact(pull: Bound, u: Leaves, data: Data, state: Leaves, v: Leaves, _: Box, w: Array) -> Leaves:
            return jax.jvp(lambda u: pull(u, data, state, w), (u,), (v,))[1]

        def by_gradients(
            pull: Bound, u: Leaves, data: Data, state: Leaves, v: Leaves, box: Box, w: Array
        ) -> Leaves:
            return self._hvp_from_gradients(lambda u: pull(u, data, state, w), u, data, v, box)

        def by_values(
            cons: Bound, u: Leaves, data: Data, state: Leaves, v: Leaves, box: Box, w: Array
        ) -> Leaves:
            return self._hvp_from_values(lambda u: jnp.sum(w * cons(u, data, state)), u, data, v, box)

        u = self.args[0]
        extra = u, (u, u), self["constraints"].output
        if "cons" in self.calls:
            return self.differentiate("constraints", [by_values], *extra)
        return self.differentiate("pullback", [exact, by_gradients], *extra)

    def _hvp(self) -> Function:
        def hvp(stretched: Bound, *args: Any) -> Leaves:
            return stretched(*args, self.real.type(1))[0]

        u = self.args[0]
        return Function(hvp, (*self.args, u, (u, u)), [self["stretched_hvp"]])

    def _stretched_hvp(self) -> Function:
        def given(hessp: Bound, u: Leaves, data: Data, state: Leaves, v: Leaves, *_: PyTree) -> PyTree:
            return hessp(u, data.p, state, v), None

        def exact(grad: Bound, u: Leaves, data: Data, state: Leaves, v: Leaves, *_: PyTree) -> PyTree:
            return jax.jvp(lambda u: grad(u, data, state)[1], (u,), (v,))[1], None

        def by_gradients(
            grad: Bound, u: Leaves, data: Data, state: Leaves, v: Leaves, box: Box, stretch: Array
        ) -> PyTree:
            product = self._hvp_from_gradients(lambda u: grad(u, data, state)[1], u, data, v, box, stretch)
            return product, stretch

        def by_values(
            fn: Bound, u: Leaves, data: Data, state: Leaves, v: Leaves, box: Box, _: Array
        ) -> PyTree:
            def counted(u: Leaves) -> Array:
                return checkpoint_name(fn(u, data, state).value, "optcompile.value")

            return self._hvp_from_values(counted, u, data, v, box), None

        u = self.args[0]
        extra = u, (u, u), jax.ShapeDtypeStruct((), self.real)
        if "hessp" in self.roots:
            return Function(given, (*self.args, *extra), [self.roots["hessp"]])
        if "f" in self.calls and not {"grad", "jac"} & set(self.roots):
            return self.differentiate("value", [by_values], *extra)
        return self.differentiate("gradient", [exact, by_gradients], *extra)

    def differentiate(
        self, base: str, ways: Sequence[Callable[..., PyTree]], *extra: PyTree, instead: str = "grad"
    ) -> Function:
        """Trace the first of `ways` that the function `base` supports. Failing all, suggest `instead`."""
        bases = [self[base]]
        failures: list[Exception] = []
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

    def forward_jacobian(self, fn: WithAux, u: Leaves, tall: bool = False) -> tuple[Array, PyTree]:
        """The derivatives of `fn`'s first result, one row for each real unknown, and its second result."""
        vector = flatten_real(u, self.real)

        def row(direction: Array) -> tuple[Array, PyTree]:
            return jax.jvp(fn, (u,), (unflatten_real(direction, u),), has_aux=True)[1:]

        axes = jnp.eye(vector.size, dtype=self.real)
        return jax.vmap(row, out_axes=(0, None))(kept_in_loop(axes, vector) if tall else axes)

    def vjp(self, fn: WithAux, u: Leaves) -> tuple[Array, Callable[[Array], Leaves], PyTree]:
        """`fn`'s first result, the map from weights on it to their uphill gradient, and its second."""
        result, pull, rest = jax.vjp(fn, u, has_aux=True)
        if self.masked:
            # A masked residual sends zero backwards, but zero times the NaN that its data left is NaN.
            pull = jax.tree.map(lambda x: jnp.where(x != x, 1, x) if is_inexact(x) else x, pull)
        return result, lambda w: [g.conj() if g.dtype.kind == "c" else g for g in pull(w)[0]], rest
