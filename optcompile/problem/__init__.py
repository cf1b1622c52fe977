"""What the user states. The layers above see a problem only as its `Instance`: a `Model` and `Inputs`."""

from optcompile.problem.curves import CurveFitProblem
from optcompile.problem.data import Minibatches, Stream
from optcompile.problem.least_squares import LeastSquaresProblem, NonlinearProblem
from optcompile.problem.model import Inputs, Instance, Model
from optcompile.problem.problem import OptimizationProblem, instance_of

__all__ = [
    "CurveFitProblem",
    "Inputs",
    "Instance",
    "LeastSquaresProblem",
    "Minibatches",
    "Model",
    "NonlinearProblem",
    "OptimizationProblem",
    "Stream",
    "instance_of",
]
