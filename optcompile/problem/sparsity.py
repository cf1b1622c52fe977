"""What is known of where a problem's derivatives are zero."""

from typing import Any

import numpy as np
import scipy.sparse

# A solver that lists one of these among its needs gets that matrix through a `linalg.structure.Structure`.
KKT = "kkt"  # the constraints' Jacobian, with the Lagrangian's Hessian
RESIDUAL_MATRIX = "residual_matrix"  # the residuals' Jacobian
MATRICES = (KKT, RESIDUAL_MATRIX)


class Sparsity:
    """Shared by the remakes of a problem. Its patterns only grow, since a solve checks them as it goes.

    Attributes:
        given: The argument `sparsity`: None, `"auto"` or a boolean `csr_array`.
        structures: For each of `MATRICES` that has been examined, its structure; or None for the solver's
            dense form. A pattern that filled up during a solve has a dense structure instead.
        version: How many times that has changed.
    """

    def __init__(self, given: Any = None) -> None:
        self.given, self.version = given, 0
        self.structures: dict[str, Any] = {}

    def learn(self, name: str, structure: Any) -> None:
        self.structures = self.structures | {name: structure}
        self.version += 1

    def sparse(self, name: str) -> Any:
        """The structure of this matrix if it is known to be sparse, or else None."""
        structure = self.structures.get(name)
        return structure if structure is not None and structure.sparse else None

    def pattern(self, shape: tuple[int, int]) -> Any:
        """The user's, if it is for a Jacobian of this shape."""
        return self.given if getattr(self.given, "shape", None) == shape else None


def read_sparsity(given: Any) -> Any:
    """A copy of the argument `sparsity`, in the form that `Sparsity` keeps."""
    if given is None or (isinstance(given, str) and given == "auto"):
        return given
    matrix = given if scipy.sparse.issparse(given) else np.asarray(given)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise ValueError(
            f"sparsity must be 'auto', or a SciPy sparse or boolean matrix that marks the entries of the "
            f"Jacobian, not {given!r:.60}."
        )
    return scipy.sparse.csr_array(matrix != 0)


def check_shape(given: Any, rows: dict[str, int], size: int) -> None:
    """Refuse `sparsity` unless it is for one of the Jacobians, which have so many `rows`."""
    if given is None:
        return
    shapes = {(count, size): f"({count}, {size}) for the {what}" for what, count in rows.items()}
    if not isinstance(given, str) and given.shape not in shapes:
        wanted = " or ".join(shapes.values()) or "a problem with residuals or constraints"
        raise ValueError(
            f"sparsity has the shape {given.shape}, but needs {wanted}: a row for each, and a column for "
            "each real unknown. sparsity='auto' finds the pattern."
        )
