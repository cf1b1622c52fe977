"""The one interface to Jacobians and Hessians, dense or sparse, and to the matrix that is factorised.

A `Structure` lives on the host and says where the entries lie. Within a trace it assembles a `Matrix` from
products with it, and gives the Cholesky `Factor` of `H + diag(diagonal) + J' diag(weights) J`: the normal
equations of least squares, or the condensed matrix of an interior-point method.
"""

import abc
from collections.abc import Callable, Hashable
from typing import Protocol, Self

from optcompile.base.arrays import AnyArray

Linear = Callable[[AnyArray], AnyArray]  # of one vector; it is called under `vmap`


class Matrix(Protocol):
    """A pytree, so that a loop can carry it."""

    def dot(self, vector: AnyArray) -> AnyArray:
        """The matrix times a vector."""

    def tdot(self, vector: AnyArray) -> AnyArray:
        """Its transpose times a vector."""

    def scaled(self, rows: AnyArray | None = None, columns: AnyArray | None = None) -> Self:
        """With each row and column times a factor. A zero clears even an entry that is not finite."""

    def map(self, function: Callable[[AnyArray], AnyArray]) -> Self:
        """With a function that keeps zero at zero, such as `abs`, applied to each entry."""

    def row_maxima(self) -> AnyArray:
        """The largest magnitude in each row."""

    def diagonal(self) -> AnyArray:
        """Of a Hessian."""


class Factor(Protocol):
    """A pytree, so that a loop can carry it."""

    @property
    def margin(self) -> AnyArray:
        """The least squared pivot over its diagonal entry: at most one, and NaN unless positive definite."""

    def solve(self, vector: AnyArray) -> AnyArray:
        """The inverse times a vector."""

    def inverse_diagonal(self) -> AnyArray:
        """The diagonal of the inverse."""


class Structure(abc.ABC):
    """Of a Jacobian, and of any Hessian beside it.

    Attributes:
        shape: The Jacobian's.
        sparse: Whether entries are left out.
        key: Equal only for structures that trace to the same.
        numbers: About how many are alive at once, to assemble and factorise.
    """

    shape: tuple[int, int]
    sparse: bool
    key: Hashable
    numbers: int

    @abc.abstractmethod
    def jacobian(self, forward: Linear, backward: Linear, like: AnyArray) -> tuple[Matrix, AnyArray]:
        """From products with it and with its transpose; and whether an entry lies outside the pattern.

        `like` is any vector that `forward` takes. An entry that is not finite shows no miss.
        """

    @abc.abstractmethod
    def hessian(self, product: Linear, like: AnyArray) -> tuple[Matrix, AnyArray]:
        """The same for the symmetric matrix."""

    @abc.abstractmethod
    def factorize(
        self, jacobian: Matrix, weights: AnyArray, diagonal: AnyArray, hessian: Matrix | None = None
    ) -> Factor:
        """Of `hessian + diag(diagonal) + J' diag(weights) J`, for weights that are not negative."""
