from optcompile.problem.problem import (
    DerivedQuantity,  # noqa: F401  # MOVED PICKLED
    LeastSquaresProblem,  # noqa: F401  # MOVED PICKLED
    NonlinearProblem,  # noqa: F401  # MOVED PICKLED
)
