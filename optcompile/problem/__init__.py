"""What the user states. The layers above see a problem only as its `Instance`: a `Model` and `Inputs`.

| Step | Where |
| --- | --- |
| A constructor checks its options | `problem`, `curves` |
| It copies its arguments as arrays | `conversion`, `minibatches`, `observations`, `data_sets` |
| A curve fit turns its model into residuals | `noise`, `orthogonal`, `feet` |
| `construction.instantiate` lays the arrays out, | `unknowns`, `names`, `operands`, `bounds`, `priors` |
| traces the user's functions, | `calls`, `tracing`, `blackbox` |
| checks the traces, | `trace_checks`, `stand_ins` |
| and returns an `Instance` | `model` |
| A solver asks for derivatives | `derivatives`, `losses`, `finite_differences` |
"""

from optcompile.problem.curves import CurveFitProblem
from optcompile.problem.minibatches import Minibatches, Stream
from optcompile.problem.model import Inputs, Instance, Model
from optcompile.problem.problem import LeastSquaresProblem, NonlinearProblem, OptimizationProblem, instance_of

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
