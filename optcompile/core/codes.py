"""Why a solve ended."""

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from optcompile.base.arrays import int32
from optcompile.base.context import transforming


class ReturnCode(enum.IntEnum):
    """Why a solve ended, with the names of Optimization.jl. The values never change.

    Attributes:
        Default: Unfinished.
        Success: A local minimum, or for a `NonlinearProblem` a root, to the stated tolerance.
        MaxIters: The limit on iterations or epochs was reached.
        MaxTime: The limit on time was reached.
        Terminated: The callback, or Ctrl-C, halted the solve.
        Stalled: No further progress was possible, at a point that is not shown to be a minimum, or a root.
        Unstable: The iteration went non-finite, or the objective is unbounded.
        InitialFailure: The objective or its gradient is not finite at `u0`.
        Infeasible: The constraints could not be met.
    """

    Default = 0
    Success = 1
    MaxIters = 2
    MaxTime = 3
    Terminated = 4
    Stalled = 5
    Unstable = 6
    InitialFailure = 7
    Infeasible = 8

    def __str__(self) -> str:
        return self.name


# With these a method pauses the loop, its state unchanged, until the host has compiled another. No user sees
# them.
NEEDS_FALLBACK = -1  # it has met work that it leaves to its fallback
NEEDS_PATTERN = -2  # a sparse matrix has an entry that its pattern lacks

NO_MINIMUM = {
    ReturnCode.Unstable: (
        "The objective keeps falling as u grows: it seems to have no minimum. Add bounds. If its values are "
        "so small that they underflow, rescale the data."
    )
}

MISSED_ENTRY = (
    "A derivative is nonzero where the sparsity pattern has no entry, and the pattern could not be detected "
    "again here. Give a sparsity that covers every branch and all data, or solve outside jit, a batch or a "
    "wrapper."
)

ROOT = "Converged to a root."
NO_ROOT = (
    "This is no root, to within the tolerance: the solver came to rest where the equations are not zero, as "
    "at a minimum of their squares, or are zero only by underflow. They may have no root; if they do, try "
    "another u0."
)

MESSAGES = {
    ReturnCode.Default: "The solve is unfinished.",
    ReturnCode.Success: "Converged to a stationary point.",
    ReturnCode.MaxIters: "Reached the limit on iterations or epochs; raise it to go further.",
    ReturnCode.MaxTime: "Reached maxtime; raise it to go further.",
    ReturnCode.Terminated: "Halted by the callback, by Ctrl-C or by an exception.",
    ReturnCode.Stalled: (
        "Could not lower the objective, yet this is not a stationary point. Check the gradient: "
        "it may be wrong, or the objective may be noisy or have a kink here."
    ),
    ReturnCode.Unstable: (
        "The iteration diverged; this is its last finite point. Try a smaller learning rate, "
        "or add bounds if the objective has no minimum."
    ),
    ReturnCode.InitialFailure: (
        "The objective or its gradient is not finite at the start, u0. Look for NaN or infinity "
        "in the data, or a mask that leaves nothing to fit; or start elsewhere."
    ),
    ReturnCode.Infeasible: "No point was found that meets the constraints; see `violation`.",
}


def first_code(*cases: tuple[Array, Array | int], otherwise: Array | int = ReturnCode.Default) -> Array:
    """The code, or phase, of the first `(condition, code)` whose condition holds."""

    def as_array(code: Array | int) -> Array:
        return int32(code) if isinstance(code, int) else code

    # On the host, JAX would compile each of these operations.
    xp: Any = jnp if transforming() else np
    result = as_array(otherwise)
    for condition, code in reversed(cases):
        result = xp.where(condition, as_array(code), result)
    return xp.asarray(result, np.int32)
