"""An objective that takes finite differences for the entries of a derivative that are not finite.

A value can be finite where automatic differentiation gives NaN, as for `(t / a) ** b` at `t = 0`, or for a
norm at zero. The rule for the differences themselves is that of `problem/finite_differences.py`.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from optcompile.base.arrays import FALSE, PyTree, is_inexact
from optcompile.base.hints import computed_once, when
from optcompile.base.trees import each, inf_norm
from optcompile.core.counting import mark
from optcompile.core.objective import Objective, Point
from optcompile.linalg.structure import Matrix
from optcompile.linalg.triangular import inverse_or_zero
from optcompile.problem.finite_differences import Region, Samples, jacobian_product, jacobian_rows
from optcompile.problem.tracing import Evaluation

MOST_UNKNOWNS = 4096  # for a dense derivative, where each costs two evaluations or more


def with_differences(objective: Objective) -> Objective:
    return _Differenced(**vars(objective))


def without_differences(objective: Objective) -> Objective:
    return Objective(**vars(objective))


def needs_differences(objective: Objective, point: Point, optimality: Array) -> Array:
    """Whether differences would replace some of the gradient at this point."""
    if not _can_difference(objective):
        return FALSE
    return lax.is_finite(point.value) & ~lax.is_finite(optimality)


def _can_difference(objective: Objective) -> bool:
    return not objective.changing and objective.size <= MOST_UNKNOWNS


class _Differenced(Objective):
    def gradient(self, u: PyTree) -> tuple[Evaluation, PyTree]:
        out, grad = super().gradient(u)
        if not _can_difference(self):
            return out, grad
        vector = self.as_vector()
        x = self.convert(u, vector.coordinates)
        exact = self.convert(grad, vector.coordinates)
        completed = vector._completed(exact, "gradient", lambda out: out.value, x, out)
        return out, vector.convert(completed, self.coordinates)

    def jacobian(self, u: Array) -> tuple[Evaluation, Array]:
        out, columns = super().jacobian(u)
        if not _can_difference(self):
            return out, columns
        return out, computed_once(self._completed(columns, "jacobian", self.residuals, u, out))

    def _completed(
        self, derivative: Array, name: str, output: Callable[[Evaluation], Array], u: Array, out: Evaluation
    ) -> Array:
        """`derivative`, which has a row for each unknown, with differences in place of what is not finite.

        It is the derivative of `output(out)`, and came from the function `name`.
        """

        def function(x: Array) -> Array:
            there = self.call(name, x)[0]  # its derivative is not used, so is not compiled
            mark(there.value, "difference")
            return output(there)

        exact, x, here = lax.stop_gradient((derivative, u, output(out)))  # a solver may differentiate this
        finite = lax.is_finite(exact)
        possible = lax.is_finite(here).all() & lax.is_finite(x).all()
        wanted = possible & ~finite.reshape(x.size, -1).all(1)
        rows = jacobian_rows(Samples(function, x, here, self._region, self.eps), wanted)
        return jnp.where(finite | ~possible, derivative, rows)

    def sparse_jacobian(self, u: Array, out: Evaluation) -> tuple[Matrix, Array]:
        exact, missed = super().sparse_jacobian(u, out)
        structure = self.sparse_residuals
        assert structure is not None

        def residuals(x: Array) -> Array:
            there = self.call("value", x)
            mark(there.value, "difference")
            return self.residuals(there)

        def completed(exact: Matrix) -> Matrix:
            region = self._region
            # A product moves many unknowns at once, and each residual follows one of them.
            samples = Samples(residuals, u, self.residuals(out), region, self.eps, jnp.abs)
            sizes = jnp.minimum(region.sizes(u), (region.high - region.low) / samples.relative_step)
            scaled, _ = structure.jacobian(
                lambda direction: jacobian_product(samples, sizes * direction),
                lambda weights: self.residual_pullback(u, weights) * sizes,
                u,
            )
            return each(_finite_or, exact, scaled.scaled(columns=inverse_or_zero(sizes)))

        wanted = lax.is_finite(out.value) & ~lax.is_finite(inf_norm(exact.row_maxima()))
        return when(wanted, completed, exact), missed

    @property
    def _region(self) -> Region:
        return Region(self.lower, self.upper) if self.bounded else Region()


def _finite_or(exact: Array, differenced: Array) -> Array:
    """For a leaf of a sparse matrix, which may be one of its indices."""
    return jnp.where(jnp.isfinite(exact), exact, differenced) if is_inexact(exact) else exact
