"""The one interface to Jacobians and Hessians, dense or sparse, and to the matrix that is factorised.

A `Structure` lives on the host and says where the entries lie. Within a trace it assembles a `Matrix` from
products with it, and gives the Cholesky `Factor` of `H + diag(diagonal) + J' diag(weights) J`: the normal
equations of least squares, or the condensed matrix of an interior-point method.
"""

import abc
from collections.abc import Callable, Hashable
from typing import Protocol, Self

import jax
from jax import Array, lax

Linear = Callable[[Array], Array]  # of one vector; it is called under `vmap`


class Matrix(Protocol):
    """A pytree, so that a loop can carry it."""

    @property
    def entries(self) -> Array:
        """All of a dense matrix, or those in the pattern of a sparse one."""

    def dot(self, vector: Array) -> Array:
        """The matrix times a vector."""

    def tdot(self, vector: Array) -> Array:
        """Its transpose times a vector."""

    def scaled(self, rows: Array | None = None, columns: Array | None = None) -> Self:
        """With each row and column times a factor. A zero clears even an entry that is not finite."""

    def map(self, function: Callable[[Array], Array]) -> Self:
        """With a function that keeps zero at zero, such as `abs`, applied to each entry."""

    def row_maxima(self) -> Array:
        """The largest magnitude in each row."""

    def diagonal(self) -> Array:
        """The diagonal of a square matrix."""


class Factor(Protocol):
    """A pytree, so that a loop can carry it."""

    @property
    def margin(self) -> Array:
        """The least squared pivot over its diagonal entry: at most one, and NaN unless positive definite."""

    def solve(self, vector: Array) -> Array:
        """The inverse times a vector."""

    def inverse_diagonal(self) -> Array:
        """The diagonal of the inverse."""


class Structure(abc.ABC):
    """Where the entries of a Jacobian lie, and those of any Hessian beside it.

    Attributes:
        shape: The Jacobian's.
        sparse: Whether entries are left out.
        key: Equal only for structures whose traces are the same.
        numbers: About how many numbers are in memory at once, to assemble and factorise.
    """

    shape: tuple[int, int]
    sparse: bool
    key: Hashable
    numbers: int

    @abc.abstractmethod
    def jacobian(self, forward: Linear, backward: Linear, like: Array) -> tuple[Matrix, Array]:
        """The Jacobian, from products with it and its transpose; and whether the pattern missed an entry.

        `like` is any vector that `forward` takes. An entry that is not finite never counts as missed.
        """

    @abc.abstractmethod
    def hessian(self, product: Linear, like: Array) -> tuple[Matrix, Array]:
        """The same for the symmetric matrix."""

    @abc.abstractmethod
    def factorize(
        self, jacobian: Matrix, weights: Array, diagonal: Array, hessian: Matrix | None = None
    ) -> Factor:
        """Factorise `hessian + diag(diagonal) + J' diag(weights) J`, for weights that are not negative."""

    @abc.abstractmethod
    def inverse(self, square: Matrix) -> Linear:
        """A function that solves with a square Jacobian. Its result may be inexact, or not finite."""


def apply_to_rows(product: Linear, directions: Array, batch_size: int) -> Array:
    """The product with each direction. Many are taken in batches, since each holds its own temporaries."""
    if len(directions) <= batch_size:
        return jax.vmap(product)(directions)
    return lax.map(product, directions, batch_size=batch_size)
