"""Optimization in JAX, with the solver's whole loop compiled into one XLA program."""

from optcompile import migration  # noqa: F401  # which lets old pickles load
from optcompile.batching import solve_batch
from optcompile.comparing import compare
from optcompile.core import ReturnCode, Solver
from optcompile.core.solution import Solution
from optcompile.differentiating import derivatives
from optcompile.fitting.uncertainty import uncertainty
from optcompile.problem import (
    CurveFitProblem,
    LeastSquaresProblem,
    Minibatches,
    NonlinearProblem,
    OptimizationProblem,
    Stream,
)
from optcompile.problem.blackbox import blackbox
from optcompile.profiling import profile
from optcompile.program import compile
from optcompile.solvers import (
    BFGS,
    CMAES,
    LBFGS,
    Adam,
    AugmentedLagrangian,
    Chain,
    Epigraph,
    GradientDescent,
    InteriorPoint,
    Jaxopt,
    LevenbergMarquardt,
    MultiStart,
    NelderMead,
    Optax,
    SciPy,
    TrustRegionNewton,
)
from optcompile.solving import solve
from optcompile.stepping import init
from optcompile.xla.disk import enable_persistent_cache

__version__ = "0.1.0"

__all__ = [
    "BFGS",
    "CMAES",
    "LBFGS",
    "Adam",
    "AugmentedLagrangian",
    "Chain",
    "CurveFitProblem",
    "Epigraph",
    "GradientDescent",
    "InteriorPoint",
    "Jaxopt",
    "LeastSquaresProblem",
    "LevenbergMarquardt",
    "Minibatches",
    "MultiStart",
    "NelderMead",
    "NonlinearProblem",
    "Optax",
    "OptimizationProblem",
    "ReturnCode",
    "SciPy",
    "Solution",
    "Solver",
    "Stream",
    "TrustRegionNewton",
    "blackbox",
    "compare",
    "compile",
    "derivatives",
    "enable_persistent_cache",
    "init",
    "profile",
    "solve",
    "solve_batch",
    "uncertainty",
]
