"""The `hess_inv` of a result, from the exact Hessian."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import LbfgsInvHessProduct
from scipy.sparse.linalg import LinearOperator

from optcompile.core.host_method import HostObjective

_EPS = np.finfo(float).eps


def inverse(hessian: np.ndarray) -> np.ndarray:
    """The inverse, made positive definite as a quasi-Newton one is: flat directions get a huge value."""
    if not np.isfinite(hessian).all():
        return np.full_like(hessian, np.nan)
    scale = np.sqrt(np.abs(np.diag(hessian)))
    scale = np.outer(*[np.where(scale > 0, scale, 1)] * 2)
    values, vectors = np.linalg.eigh(hessian / scale)
    return vectors / np.maximum(np.abs(values), _EPS) @ vectors.T / scale


def _ritz_pairs(product: Callable[[np.ndarray], np.ndarray], size: int, count: int) -> np.ndarray:
    """Steps and their products with the Hessian, from a Krylov space of up to `count` dimensions.

    They are conjugate, so BFGS updates by as many as there are unknowns give the exact inverse (Nocedal and
    Wright, theorem 6.4). Those without positive curvature are left out, as L-BFGS leaves them.
    """
    basis, products = np.zeros((size, 0)), np.zeros((size, 0))
    vector = np.random.default_rng(0).standard_normal(size)
    for _ in range(min(size, count)):
        vector = np.linalg.qr(np.column_stack([basis, vector]))[0][:, -1]
        basis, products = np.column_stack([basis, vector]), np.column_stack([products, product(vector)])
        if not np.isfinite(vector := products[:, -1]).all():
            return np.zeros((2, 0, size))
    values, vectors = np.linalg.eigh(basis.T @ products)
    return np.stack([(x @ vectors[:, values > 0]).T for x in (basis, products)])


class InverseHessian(LbfgsInvHessProduct):
    """That of L-BFGS-B. Each part is formed when first used, since the problem may be large."""

    def __init__(self, size: int, form: Any, pairs: Any = None) -> None:
        """`form` is the matrix and `pairs` are `sk` and `yk`; either may be a function that gives them."""
        LinearOperator.__init__(self, np.dtype(float), (size, size))
        self._form, self._pairs = form, pairs

    @classmethod
    def at(cls, objective: Callable[[], HostObjective], x: np.ndarray, memory: int) -> "InverseHessian":
        def pairs() -> np.ndarray:
            return _ritz_pairs(functools.partial(objective().hvp, x), x.size, memory)

        return cls(x.size, lambda: inverse(objective().hessian(x)), pairs)

    def todense(self) -> np.ndarray:
        """The matrix."""
        if callable(self._form):
            self._form = self._form()
        return self._form.copy()

    @property
    def sk(self) -> np.ndarray:
        """Up to `maxcor` conjugate steps, one in each row."""
        return self._formed_pairs()[0]

    @property
    def yk(self) -> np.ndarray:
        """The Hessian times each of them."""
        return self._formed_pairs()[1]

    @property
    def n_corrs(self) -> int:
        return len(self.sk)

    @property
    def rho(self) -> np.ndarray:
        return 1 / np.einsum("ij,ij->i", self.sk, self.yk)

    def _formed_pairs(self) -> np.ndarray:
        if self._pairs is None:  # a pickle from an earlier release holds the matrix alone
            self._pairs = _ritz_pairs(functools.partial(np.linalg.solve, self._form), *self.shape)
        elif callable(self._pairs):
            self._pairs = self._pairs()
        return self._pairs

    def _matvec(self, vector: np.ndarray) -> np.ndarray:
        return self.todense() @ vector

    _matmat = _matvec

    def _adjoint(self) -> "InverseHessian":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return InverseHessian, (self.shape[0], self.todense(), self._formed_pairs())
