"""The JAX peers' solvers, each as a function `solve(f, u0, p, tolerance) -> u` to put under `jit`.

The objective or residual is `f(u, p)`. The tolerance is traced, so that tuning it compiles nothing.
Implicit differentiation is off where it can be, since no workload differentiates a solve.
"""

import functools
import importlib.util
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness.timing import Call

Function = Callable[[jax.Array, Any], jax.Array]
Solve = Callable[..., jax.Array]

JAX_PEERS = ("JAXopt", "Optimistix", "Optax")  # how the names of their contenders start
MEMORY = 10
MAX_STEPS = 10_000
MAX_FIT_STEPS = 30  # enough for every workload; under `vmap`, one stuck fit holds the rest for this long


def jaxopt_lbfgs(
    f: Function, u0: jax.Array, p: Any, tolerance: Any, steps: int = MAX_STEPS, linesearch: str = "zoom"
) -> jax.Array:
    import jaxopt

    solver = jaxopt.LBFGS(
        f, maxiter=steps, tol=tolerance, history_size=MEMORY, linesearch=linesearch, implicit_diff=False
    )
    return solver.run(u0, p).params


def optimistix_lbfgs(f: Function, u0: jax.Array, p: Any, tolerance: Any, steps: int = MAX_STEPS) -> jax.Array:
    import optimistix

    solver = optimistix.LBFGS(tolerance, tolerance, history_length=MEMORY)
    return optimistix.minimise(f, solver, u0, p, max_steps=steps, throw=False).value


def optax_lbfgs(f: Function, u0: jax.Array, p: Any, tolerance: Any, steps: int = MAX_STEPS) -> jax.Array:
    def value(u: jax.Array) -> jax.Array:
        return f(u, p)

    solver = optax.lbfgs(memory_size=MEMORY)
    reuse_last_trial = optax.value_and_grad_from_state(value)

    def unfinished(carry: tuple[jax.Array, Any]) -> jax.Array:
        count, grad = optax.tree.get(carry[1], "count"), optax.tree.get(carry[1], "grad")
        return (count == 0) | ((count < steps) & (jnp.max(jnp.abs(grad)) > tolerance))

    def step(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        u, state = carry
        objective, grad = reuse_last_trial(u, state=state)
        update, state = solver.update(grad, state, u, value=objective, grad=grad, value_fn=value)
        return u + update, state

    return jax.lax.while_loop(unfinished, step, (u0, solver.init(u0)))[0]


def jaxopt_lm(residual: Function, u0: jax.Array, p: Any, tolerance: Any) -> jax.Array:
    import jaxopt

    solver = jaxopt.LevenbergMarquardt(
        residual,
        maxiter=MAX_FIT_STEPS,
        tol=tolerance,
        solver="cholesky",
        materialize_jac=True,
        implicit_diff=False,
    )
    return solver.run(u0, p).params


def optimistix_lm(
    residual: Function, u0: jax.Array, p: Any, tolerance: Any, cholesky: bool = False
) -> jax.Array:
    import lineax
    import optimistix

    linear_solver = lineax.Normal(lineax.Cholesky()) if cholesky else lineax.QR()
    solver = optimistix.LevenbergMarquardt(tolerance, tolerance, linear_solver=linear_solver)
    return optimistix.least_squares(residual, solver, u0, p, max_steps=MAX_FIT_STEPS, throw=False).value


def _installed(peers: dict[str, Solve]) -> dict[str, Solve]:
    """Each name starts with its package's. That is imported now, so that no timing includes it."""
    found = {name: re.split("[, ]", name)[0].lower() for name in peers}
    return {
        name: peers[name]
        for name, package in found.items()
        if importlib.util.find_spec(package) and importlib.import_module(package)
    }


LBFGS = _installed(
    {
        "JAXopt, zoom": jaxopt_lbfgs,
        "JAXopt, backtracking": functools.partial(jaxopt_lbfgs, linesearch="backtracking"),
        "Optimistix": optimistix_lbfgs,
        "Optax in a while_loop": optax_lbfgs,
    }
)

LEVENBERG_MARQUARDT = _installed(
    {
        "JAXopt": jaxopt_lm,
        "Optimistix, QR": optimistix_lm,
        "Optimistix, Cholesky": functools.partial(optimistix_lm, cholesky=True),
    }
)


def jitted(solve: Solve, f: Function, u0: Any, p: Any) -> Callable[[float], Call]:
    """Tolerance -> a call that solves from inputs already on the device and brings `u` to the host."""
    program = jax.jit(functools.partial(solve, f))
    u0, p = jax.device_put((u0, p))

    def at_tolerance(tolerance: float) -> Call:
        on_device = jax.device_put(u0.dtype.type(tolerance))  # `jnp.asarray` would compile a conversion
        return lambda: np.asarray(program(u0, p, on_device))

    return at_tolerance


def for_scipy(function: Callable[..., jax.Array], p: Any) -> Callable[..., np.ndarray]:
    """`function(*arrays, p)`, jitted, from NumPy arrays to a NumPy array that SciPy may write into."""
    program, p = jax.jit(function), jax.device_put(p)
    return lambda *arrays: np.array(program(*arrays, p))


def value_and_grad_for_scipy(f: Function, p: Any) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    """Both leave the device in one array, which takes a quarter less time than two."""
    packed = for_scipy(lambda u, p: jnp.hstack(jax.value_and_grad(f)(u, p)), p)

    def call(u: np.ndarray) -> tuple[float, np.ndarray]:
        both = packed(u)
        return both[0], both[1:]

    return call
