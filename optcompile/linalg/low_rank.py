"""The inverse of `diag(pivots) + Q Q'`: what dense rows add to a sparse factorisation, between its solves.

The formula of Sherman, Morrison and Woodbury divides by every pivot, but where only the dense rows make the
matrix definite, some pivots are tiny or negative. No more of them than `Q` has columns can be. So that many
are kept back, the rest are eliminated by the formula, and the Schur complement of the kept is factorised.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from optcompile.base.arrays import AnyArray


class LowRank(NamedTuple):
    """With `R` for the diagonal of `reciprocals`, and `C` for the Cholesky factor of `I + Q' R Q`."""

    reciprocals: AnyArray  # of the pivots, and zero for the kept
    rows: AnyArray  # `inv(C) Q'`
    kept: AnyArray
    root: AnyArray  # `inv(C)`
    schur_root: AnyArray  # the inverse Cholesky factor of the Schur complement

    def solve(self, vector: AnyArray) -> AnyArray:
        coupling, reduced = self.rows[:, self.kept], self.rows @ (self.reciprocals * vector)
        kept = (self.schur_root @ (vector[self.kept] - reduced @ coupling)) @ self.schur_root
        reduced += coupling @ kept
        x = (self.reciprocals * (vector - reduced @ self.rows)).at[self.kept].set(kept)
        # That difference cancels for large weights, which magnify its error along `Q`. This takes it out.
        drift = self.rows @ x - self.root @ (reduced @ self.root)
        return x - self.reciprocals * (drift @ self.rows)

    def terms(self) -> tuple[AnyArray, AnyArray]:
        """`U` and `V`, for which the inverse is `R - U'U + V'V`."""
        less = self.rows * self.reciprocals
        more = (-self.rows[:, self.kept].T @ less).at[np.arange(self.kept.size), self.kept].set(1)
        return less, self.schur_root @ more


def low_rank(pivots: AnyArray, rows: AnyArray, diagonal: AnyArray) -> tuple[LowRank, AnyArray]:
    """For `rows`, the transpose of `Q`; and each pivot of the sum over its size before any cancellation.

    `diagonal` is that of the sparse matrix, which gave the `pivots`.
    """

    def keep(leverage: AnyArray, _: None) -> tuple[AnyArray, AnyArray]:
        greatest = lax.argmax(leverage, 0, np.int32)
        return leverage.at[greatest].set(-1), greatest

    leverage = jnp.where(pivots > 0, (rows**2).sum(0) / pivots, np.inf)
    leverage, kept = lax.scan(keep, leverage, length=len(rows))
    reciprocals, identity = jnp.where(leverage < 0, 0, 1 / pivots), jnp.eye(len(rows), dtype=rows.dtype)

    def inverse_root(matrix: AnyArray) -> AnyArray:
        return solve_triangular(lax.linalg.cholesky(matrix, symmetrize_input=False), identity, lower=True)

    root = inverse_root(identity + (rows * reciprocals) @ rows.T)
    rows = root @ rows
    added = rows[:, kept].T @ rows[:, kept]
    schur_root = inverse_root(added + identity * pivots[kept])
    sizes = jnp.maximum(jnp.abs(diagonal), jnp.abs(pivots)).at[kept].add(jnp.diagonal(added))
    ratios = pivots.at[kept].set(jnp.diagonal(schur_root) ** -2) / sizes
    return LowRank(reciprocals, rows, kept, root, schur_root), ratios
