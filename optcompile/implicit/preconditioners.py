"""Preconditioners for the system of a solution's derivative, by a sparse Cholesky factor at the solution.

They only speed up MINRES on the true system, so an entry that a pattern lacks cannot change the answer.
"""

import jax.numpy as jnp

from optcompile.base.arrays import AnyArray
from optcompile.core import Objective
from optcompile.linalg.structure import Factor, Linear
from optcompile.linalg.symmetric import Preconditioner
from optcompile.problem.model import Model
from optcompile.problem.sparsity import KKT, MATRICES, RESIDUAL_MATRIX

_RIDGE_EXPONENT = 0.75  # of the precision; the ridge lets a singular matrix be factorised
_PENALTY_EXPONENT = -0.4  # likewise; a larger penalty leaves fewer iterations, but more rounding


def sparse_matrices(model: Model) -> list[str]:
    """The name of the matrix to precondition with, if a sparse one is known."""
    usable = [KKT] if model.constrained else MATRICES
    return [name for name in usable if model.sparsity.sparse(name)][:1]


def sparse_preconditioner(objective: Objective, x: AnyArray, live: AnyArray) -> Preconditioner | None:
    """`live` marks the free unknowns and then the binding constraints. The other rows are the identity's."""

    def augmented(balanced: Linear, _: AnyArray) -> Linear:
        """`diag(H + w J'J, 1 / w)` for a penalty `w` (Greif and Schötzau, 2006): eigenvalues near ±1."""
        count, structure, penalty = x.size, objective.kkt, objective.eps**_PENALTY_EXPONENT
        ones, weights = jnp.ones_like(x), jnp.full(live.size - count, penalty, x.dtype)

        def primal_columns(v: AnyArray) -> AnyArray:
            return balanced(jnp.pad(v, (0, weights.size)))

        def dual_columns(w: AnyArray) -> AnyArray:
            return balanced(jnp.pad(w, (count, 0)))

        jacobian = structure.jacobian(
            lambda v: primal_columns(v)[count:], lambda w: dual_columns(w)[:count], ones
        )[0]
        hessian = structure.hessian(
            lambda v: jnp.where(live[:count], primal_columns(v * live[:count])[:count], 0), ones
        )[0]
        factor = structure.factorize(jacobian, weights, ridge(live[:count]), hessian)
        return _if_definite(factor, lambda r: jnp.concatenate([factor.solve(r[:count]), weights * r[count:]]))

    def gauss_newton(_: Linear, scale: AnyArray) -> Linear:
        """`J'J`, which is the Hessian but for the residuals' own curvature."""
        structure, out = objective.sparse_residuals, objective.call("value", x)
        assert structure is not None
        jacobian = objective.sparse_jacobian(x, out)[0].scaled(columns=scale * live)
        ones = jnp.ones(structure.shape[0], x.dtype)
        weights = objective.weighted(out, ones, x.dtype.type(1))[0]
        factor = structure.factorize(jacobian, weights**2, ridge(live))
        return _if_definite(factor, factor.solve)

    def ridge(free: AnyArray) -> AnyArray:
        return jnp.where(free, objective.eps**_RIDGE_EXPONENT, 1).astype(x.dtype)

    if KKT in objective.functions:
        return augmented
    return gauss_newton if RESIDUAL_MATRIX in objective.functions else None


def _if_definite(factor: Factor, inverse: Linear) -> Linear:
    return lambda vector: jnp.where(factor.margin > 0, inverse(vector), vector)
