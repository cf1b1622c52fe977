from optcompile.problem.model import (
    KKT,  # noqa: F401  # MOVED
    MATRICES,  # noqa: F401  # MOVED
    RESIDUAL_MATRIX,  # noqa: F401  # MOVED
)
