"""The `Structure` that keeps only a pattern's entries."""

from typing import Any


def analysed(jacobian: Any, hessian: Any = None, unless_dense: bool = False) -> Any:
    """The structure for these boolean `csr_array`s, which it keeps as `patterns`; or None if `unless_dense`
    and a dense factorisation would be as quick. The last few are remembered.
    """
    return None
