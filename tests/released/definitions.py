"""The problems and solvers of the fixtures, shared by `make_fixtures.py` and the tests.

The pickles name this module and its members, and the checkpoints hold digests of these data. So change and
move nothing here. Keep new data to literal numbers and exact arithmetic, which are the same on any machine.
"""

import dataclasses
import importlib
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optcompile as oc

FIXTURES = Path(__file__).parent  # a folder for each release
FIRST, SECOND = "f18c284", "28a26da"


def unpack(release, archive, folder):
    with tarfile.open(FIXTURES / release / archive) as file:
        file.extractall(folder, filter="data")
    return folder


# Problems

X = np.array([[1, 2], [2, -1], [0, 1], [-1, 1], [3, 1], [1, -2], [2, 2], [-2, 1], [1, 0], [1, 3]]) / 2
COEFFICIENTS = [1.5, -0.5]
Y = X @ COEFFICIENTS
TIMES, READINGS = np.arange(6.0), np.array([1.25, 2.75, 5.5, 6.75, 9.0, 11.25])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    """Like an Equinox module, it has leaves that are not arrays."""

    weight: Any
    activation: Callable[[Any], Any]
    label: str


def halved(x):
    return x / 2


def rosenbrock(u, p):
    return (1 - u[0]) ** 2 + p * (u[1] - u[0] ** 2) ** 2


def squares(u, batch):
    return jnp.mean((batch[0] @ u - batch[1]) ** 2)


def valley():
    return oc.OptimizationProblem(rosenbrock, [-1.25, 1.0], 100.0)


def valley_by_residuals():
    return oc.LeastSquaresProblem(lambda u: jnp.array([1 - u[0], 10 * (u[1] - u[0] ** 2)]), [-1.25, 1.0])


def bowl(**options):
    """Its minimum is at (1, 2)."""
    return oc.LeastSquaresProblem(lambda u, p: u - p, [0.0, 0.5], [1.0, 2.0], **options)


def named_bowl():
    def f(u):
        return (u["bias"] - 3) ** 2 + jnp.sum((u["weights"] - u["bias"] * np.array([0.5, -1])) ** 2)

    return oc.OptimizationProblem(f, {"bias": 0.0, "weights": [1.0, 1.0]})


def line():
    start = {"slope": 1.0, "offset": 0.0}
    return oc.LeastSquaresProblem(lambda u, y: u["slope"] * TIMES + u["offset"] - y, start, READINGS)


def disc():
    """Its minimum is at (3, 4), where the multipliers are -1 and 0."""
    return oc.OptimizationProblem(
        lambda u: (u[0] - 6) ** 2 + (u[1] - 8) ** 2,
        [1.0, -1.0],
        cons=lambda u: {"radius": u @ u, "side": u[0]},
        ucons={"radius": 25.0, "side": 9.0},
    )


def wells():
    """The start is in a local basin. The global minimum is at (-1, 1)."""

    def f(u):
        return (u[0] ** 2 - 1) ** 2 + (u[0] + 1) ** 2 / 8 + 4 * (u[1] - u[0] ** 2) ** 2

    return oc.OptimizationProblem(f, [1.5, 0.5], lb=-2.0, ub=2.0)


def shuffled():
    def loss(u, batch, state):
        new = {"total": state["total"] + batch[1].sum(), "key": jax.random.split(state["key"])[0]}
        return squares(u, batch), new

    state = {"total": 0.0, "key": jax.random.key(7)}
    return oc.OptimizationProblem(loss, np.zeros(2), oc.Minibatches((X, Y), 3, seed=5), state=state)


def streamed():
    batches = [(X[start : start + 2], Y[start : start + 2]) for start in range(0, 10, 2)]
    return oc.OptimizationProblem(squares, np.zeros(2), oc.Stream(batches))


# Problems that the first release could not state

CHANNELS, COUNTS = np.arange(9), np.array([1, 2, 6, 13, 19, 12, 5, 3, 1])


def lorentzian(u, x):
    return u["height"] / (1 + ((x - u["centre"]) / u["width"]) ** 2) + u["floor"]


def peak(**options):
    """Its data are integers, and its keys are not sorted."""
    start = {"width": 3.0, "height": 8.0, "floor": 0.25, "centre": 3.0}
    return oc.CurveFitProblem(lorentzian, start, CHANNELS, COUNTS, fixed="floor", **options)


def crossing():
    """Its root is at (3, 4)."""
    return oc.NonlinearProblem(lambda u: jnp.array([u @ u - 25, u[0] * u[1] - 12]), [1.0, 19.0])


def sparse_valleys():
    def residual(u):
        return jnp.concatenate([1 - u[:-1], 10 * (u[1:] - u[:-1] ** 2)])

    return oc.LeastSquaresProblem(residual, np.full(6, -0.5), sparsity="auto")


def opaque_valley():
    return oc.OptimizationProblem(oc.blackbox(rosenbrock), [-1.25, 1.0], 100.0)


def wide_bowl():
    """So many unknowns that the releases stored their largest magnitudes, which are 8, as integers."""
    weights = np.tile([1.0, 3.0, 9.0, 27.0], 1024)
    return oc.OptimizationProblem(lambda u: jnp.sum(weights * (u - 1) ** 2), np.full(4096, 8.0))


# Solvers


class HeavyBall(oc.Solver):
    learning_rate: float = 0.01
    decay: float = 0.9
    label: str = "plain"

    def init(self, objective, point):
        return jax.tree.map(jnp.zeros_like, point.u)

    def step(self, objective, point, velocity):
        velocity = jax.tree.map(lambda v, g: self.decay * v + g, velocity, point.grad)
        u = jax.tree.map(lambda x, v: x - self.learning_rate * v, point.u, velocity)
        return objective.evaluate(u), velocity


def schedule(count):
    return 0.5 + 0.25 / (1 + count)


def no_state(params):
    return ()


def half_step(grad, state, params=None):
    return jax.tree.map(lambda g: -g / 2, grad), state


# Each solves its `bowl_for`. Optax's own transformations are closures, and do not pickle.
SOLVERS = {
    "GradientDescent": lambda: oc.GradientDescent(0.5, 0.25, nesterov=True),
    "GradientDescent-schedule": lambda: oc.GradientDescent(schedule),
    "Adam": lambda: oc.Adam(0.125, 0.75, 0.9375, 0.5),
    "Optax": lambda: oc.Optax(optax.GradientTransformation(no_state, half_step)),
    "LBFGS": lambda: oc.LBFGS(7),
    "BFGS": oc.BFGS,
    "LevenbergMarquardt": oc.LevenbergMarquardt,
    "TrustRegionNewton": oc.TrustRegionNewton,
    "NelderMead": oc.NelderMead,
    "CMAES": lambda: oc.CMAES(sigma=0.5, population=8, seed=3),
    "AugmentedLagrangian": oc.AugmentedLagrangian,
    "MultiStart": lambda: oc.MultiStart(oc.GradientDescent(0.5), starts=3, seed=2),
    "Chain": lambda: oc.Chain([(oc.Adam(0.125), 4), oc.GradientDescent(0.5)]),
    "nested": lambda: oc.Chain(
        [(HeavyBall(), 2), oc.MultiStart(oc.AugmentedLagrangian(oc.BFGS()), starts=2)]
    ),
    "SciPy": lambda: oc.SciPy("L-BFGS-B", maxcor=4),
    "Jaxopt": lambda: oc.Jaxopt(importlib.import_module("jaxopt").GradientDescent, stepsize=0.5, maxiter=900),
    "HeavyBall": lambda: HeavyBall(0.5, 0.25, "tuned"),
}
HOLDING_FUNCTIONS = ("GradientDescent-schedule", "Optax")  # the release could not pickle these once used


def bowl_for(name):
    box = {"lb": -4.0, "ub": 4.0} if name in ("MultiStart", "nested") else {}
    limits = {"cons": lambda u, p: u.sum(), "ucons": 9.0} if name in ("AugmentedLagrangian", "nested") else {}
    return bowl(**box, **limits)


def derived(u):
    """What the error reports propagate."""
    return {"at_ten": 10 * u["slope"] + u["offset"], "root": -u["offset"] / u["slope"]}


def total(u):
    """Likewise, for any unknowns."""
    return sum(leaf.sum() for leaf in jax.tree.leaves(u))


# Checkpoints

FOLLOWED = 6  # iterations after each checkpoint that are compared with the release's


class Halted(NamedTuple):
    """A solve, the iteration of its checkpoint, and the leaves of its minimum if that is known."""

    problem: Callable[[], Any]
    solver: Any
    iteration: int
    minimum: list[float]
    options: tuple[tuple[str, Any], ...] = ()


HISTORY = (("history", True),)
HALTED = {
    "LBFGS": Halted(valley, oc.LBFGS(5), 9, [1, 1], HISTORY),
    "BFGS": Halted(valley, oc.BFGS(), 9, [1, 1]),
    "LevenbergMarquardt": Halted(valley_by_residuals, oc.LevenbergMarquardt(), 3, [1, 1]),
    "TrustRegionNewton": Halted(valley, oc.TrustRegionNewton(), 6, [1, 1]),
    "NelderMead": Halted(valley, oc.NelderMead(), 20, [1, 1]),
    "CMAES": Halted(valley, oc.CMAES(seed=3), 20, [1, 1]),
    "Adam-minibatches": Halted(shuffled, oc.Adam(0.0625), 6, COEFFICIENTS, (("epochs", 150),)),
    "Optax": Halted(named_bowl, oc.Optax(optax.adam(0.125)), 12, [3, 1.5, -3]),
    "Adam-stream": Halted(streamed, oc.Adam(0.0625), 7, COEFFICIENTS, (("epochs", 120),)),
    "GradientDescent-save_best": Halted(
        bowl, oc.GradientDescent(0.0625, 0.9375), 9, [1, 2], (*HISTORY, ("save_best", True))
    ),
    "AugmentedLagrangian": Halted(disc, oc.AugmentedLagrangian(oc.BFGS()), 8, [3, 4]),
    "constrained-default": Halted(disc, None, 10, [3, 4]),
    "MultiStart": Halted(wells, oc.MultiStart(oc.LBFGS(), starts=4, seed=1), 17, [-1, 1], HISTORY),
    "MultiStart-best-found": Halted(wells, oc.MultiStart(oc.LBFGS(), starts=4, seed=1), 32, [-1, 1], HISTORY),
    "Chain-first-stage": Halted(valley, oc.Chain([(oc.Adam(0.0625), 10), oc.LBFGS()]), 6, [1, 1]),
    "Chain-last-stage": Halted(valley, oc.Chain([(oc.Adam(0.0625), 10), oc.LBFGS()]), 19, [1, 1]),
    "HeavyBall": Halted(bowl, HeavyBall(0.125, 0.75), 5, [1, 2]),
}
_AGAIN = ("LBFGS", "TrustRegionNewton", "NelderMead", "CMAES", "Adam-minibatches", "AugmentedLagrangian")
CHECKPOINTS = {
    FIRST: HALTED,
    SECOND: {name: HALTED[name] for name in (*_AGAIN, "MultiStart")}
    | {
        "InteriorPoint": Halted(disc, None, 2, [3, 4]),
        "curve": Halted(peak, None, 2, []),
        "root": Halted(crossing, None, 1, [3, 4]),
        "sparse": Halted(sparse_valleys, None, 3, [1] * 6),
        "blackbox": Halted(opaque_valley, oc.BFGS(), 9, [1, 1]),
    },
}


def flat(tree):
    """All the numbers of a pytree, as one list."""
    leaves = [
        jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in jax.tree.leaves(tree)
    ]
    return [float(x) for leaf in leaves for x in np.ravel(leaf)]


def run_until(case, last, problem=None, **options):
    """The solution at iteration `last`, and the iteration, unknowns, value and state at each callback."""
    seen = []

    def record(info):
        seen.append([info.iteration, *flat((info.u, info.objective, info.state))])
        return info.iteration == last

    problem = problem or case.problem()
    return oc.solve(problem, case.solver, callback=record, **dict(case.options), **options), seen
