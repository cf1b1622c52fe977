"""The algorithms. Each follows the protocol in `optcompile.core`, and knows nothing of the loop."""

from optcompile.solvers.augmented_lagrangian import AugmentedLagrangian
from optcompile.solvers.bfgs import BFGS
from optcompile.solvers.chain import Chain
from optcompile.solvers.cmaes import CMAES
from optcompile.solvers.epigraph import Epigraph
from optcompile.solvers.first_order import Adam, GradientDescent, Optax
from optcompile.solvers.host_scipy import SciPy
from optcompile.solvers.interior_point import InteriorPoint
from optcompile.solvers.jaxopt_adapter import Jaxopt
from optcompile.solvers.lbfgs import LBFGS
from optcompile.solvers.levenberg_marquardt import LevenbergMarquardt
from optcompile.solvers.multistart import MultiStart
from optcompile.solvers.nelder_mead import NelderMead
from optcompile.solvers.trust_region import TrustRegionNewton

__all__ = [
    "BFGS",
    "CMAES",
    "LBFGS",
    "Adam",
    "AugmentedLagrangian",
    "Chain",
    "Epigraph",
    "GradientDescent",
    "InteriorPoint",
    "Jaxopt",
    "LevenbergMarquardt",
    "MultiStart",
    "NelderMead",
    "Optax",
    "SciPy",
    "TrustRegionNewton",
]
