"""Ipopt, as CasADi ships it, on the control problems."""

from collections.abc import Callable
from typing import Any, NamedTuple

import casadi
import numpy as np

import optcompile as oc
from optcompile.problems import control

# Scalar expressions are the faster to evaluate, and matrix expressions the faster to set up.
FORMS = {"SX": casadi.SX, "MX": casadi.MX}

QUIET = {"print_level": 0, "sb": "yes"}
# On these problems they save a tenth of the time at 200 unknowns, and most of it at 20,000.
FAST = {
    "mumps_scaling": 0,
    "mumps_permuting_scaling": 0,
    "mumps_pivot_order": 6,  # approximate minimum degree
    "mumps_mem_percent": 20,
    "min_refinement_steps": 0,
    "fast_step_computation": "yes",
}
WARM = {
    "warm_start_init_point": "yes",
    "mu_init": 1e-6,
    "warm_start_bound_push": 1e-6,
    "warm_start_mult_bound_push": 1e-6,
}

Statement = dict[str, Any]  # the `x`, `p`, `f` and `g` of `casadi.nlpsol`; every `g` is to be zero


def cart_pole(nodes: int, form: str) -> Statement:
    x, step = FORMS[form].sym("x", 5 * nodes), control.CART_POLE_DURATION / (nodes - 1)
    u = casadi.reshape(x, 5, nodes)  # by columns, so that `x` is in the order of our `u.ravel()`
    _, angle, speed, spin, force = casadi.vertsplit(u)
    s, c = casadi.sin(angle), casadi.cos(angle)
    mass = 1 + 0.3 * s**2
    acceleration = (0.15 * s * spin**2 + force + 2.943 * c * s) / mass
    angular = -(0.15 * c * s * spin**2 + force * c + 12.753 * s) / (0.5 * mass)
    rates = casadi.vertcat(speed, spin, acceleration, angular)
    defects = u[:4, 1:] - u[:4, :-1] - step / 2 * (rates[:, 1:] + rates[:, :-1])
    effort = step / 2 * (casadi.sumsqr(force[1:]) + casadi.sumsqr(force[:-1]))
    return {"x": x, "p": FORMS[form].sym("p", 0), "f": effort, "g": casadi.vec(defects)}


def controller(steps: int, form: str) -> Statement:
    x, state = FORMS[form].sym("x", 3 * steps), FORMS[form].sym("p", 2)
    u = casadi.reshape(x, 3, steps)
    before = casadi.horzcat(state, u[:2, :-1])
    defects = u[:2, :] - casadi.vertcat(*control.van_der_pol(before[0, :], before[1, :], u[2, :]))
    cost = casadi.sumsqr(u[:2, :]) + 0.1 * casadi.sumsqr(u[2, :])
    return {"x": x, "p": state, "f": cost, "g": casadi.vec(defects)}


def evaluator(statement: Statement) -> Callable[[np.ndarray, Any], tuple[float, float]]:
    """The objective and the largest defect at `(u, p)`, with no help from JAX."""
    function = casadi.Function("check", [statement["x"], statement["p"]], [statement["f"], statement["g"]])

    def evaluate(u: np.ndarray, p: Any) -> tuple[float, float]:
        value, defects = function(np.ravel(u), p)
        return float(value), float(casadi.norm_inf(defects))

    return evaluate


class Answer(NamedTuple):
    u: np.ndarray
    iterations: int
    success: bool


class Ipopt:
    """A solver with the bounds and start of our `problem`, called through buffers that convert nothing."""

    def __init__(self, statement: Statement, problem: oc.OptimizationProblem, **options: Any) -> None:
        settings = {"ipopt": QUIET | FAST | options, "print_time": False, "calc_lam_p": False}
        self.solver = casadi.nlpsol("solver", "ipopt", statement, settings)
        self.buffer, self.trigger = self.solver.buffer()
        self.inputs = {name: np.zeros(self.solver.nnz_in(name)) for name in self.solver.name_in()}
        self.outputs = {name: np.zeros(self.solver.nnz_out(name)) for name in ("x", "lam_x", "lam_g")}
        for name, array in self.inputs.items():
            self.buffer.set_arg(self.solver.index_in(name), memoryview(array))
        for name, array in self.outputs.items():
            self.buffer.set_res(self.solver.index_out(name), memoryview(array))
        for name, array in {"x0": problem.u0, "lbx": problem.lb, "ubx": problem.ub}.items():
            self.inputs[name][:] = np.ravel(array)

    def solve(self, p: Any = ()) -> np.ndarray:
        self.inputs["p"][:] = p
        self.trigger()
        return self.outputs["x"]

    def start_from(self, other: "Ipopt") -> None:
        """Take its last solution and multipliers as the next start."""
        for name, array in other.outputs.items():
            self.inputs[f"{name}0"][:] = array

    def answer(self) -> Answer:
        """Of the last solve. Reading its statistics is slow, so this is not timed."""
        stats = self.buffer.stats()
        return Answer(self.outputs["x"].copy(), stats["iter_count"], stats["success"])
