"""SciPy's `minimize`, `least_squares`, `curve_fit` and `root`, with their results, on compiled solvers."""

from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, OptimizeResult, OptimizeWarning

from optcompile.scipy.curves import curve_fit
from optcompile.scipy.fits import least_squares
from optcompile.scipy.minimization import minimize
from optcompile.scipy.roots import root

__all__ = [
    "Bounds",
    "LinearConstraint",
    "NonlinearConstraint",
    "OptimizeResult",
    "OptimizeWarning",
    "curve_fit",
    "least_squares",
    "minimize",
    "root",
]
