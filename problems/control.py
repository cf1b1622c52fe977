"""Problems of optimal control, transcribed so that the dynamics are equalities between the unknowns.

Each constraint involves only neighbouring nodes, so the derivatives are sparse. The minima that have no
closed form are local, and are Ipopt's at a tolerance of 1e-10.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.checks import check_count
from optcompile.problem.problem import OptimizationProblem

CART_POLE_MINIMA = {40: 59.350588, 400: 58.813426, 4000: 58.807725}  # by the number of nodes
CART_POLE_LOWER_MINIMUM = 59.085886  # another, on 40 nodes
CART_POLE_DURATION = 2.0  # seconds
CONTROLLER_MINIMUM = 8.5565102  # from the state (0.8, 0), which `controller` starts with

_HORIZON, _STEP = 20, 0.1  # of the controller


def double_integrator(n: int, x0: float = 0.0) -> OptimizationProblem:
    """Move a mass from rest at `x0` to rest at one, in unit time and `n` Euler steps, with the least effort.

    The rows of `u` are the position, speed and acceleration at `n + 1` nodes, and `p` is `x0`. The last four
    constraints are on the first position and speed, and on the last position and speed. The problem is
    convex, and the condition number of its Jacobian grows with `n`.
    """
    n = check_count("n", n, 2)

    def effort(u: jax.Array, p: Any) -> jax.Array:
        return jnp.sum(u[2] ** 2) / n

    def defects(u: jax.Array, p: jax.Array) -> jax.Array:
        x, v, a = u
        ends = jnp.stack([x[0] - p, v[0], x[-1] - 1, v[-1]])
        return jnp.concatenate([jnp.diff(x) - v[:-1] / n, jnp.diff(v) - a[:-1] / n, ends])

    return OptimizationProblem(effort, np.zeros((3, n + 1)), x0, cons=defects, lcons=0.0, ucons=0.0)


def double_integrator_minimum(n: int, x0: Any = 0.0) -> Any:
    """The optimal value. Its derivative by `x0` is the multiplier of the first position."""
    return 12 * n**2 * (1 - x0) ** 2 / (n**2 - 1)


def cart_pole(nodes: int) -> OptimizationProblem:
    """Swing a pendulum up by pushing its cart, with the least integral of the squared force.

    It is the trapezoidal collocation of M. Kelly, *An Introduction to Trajectory Optimization*, SIAM Review
    59 (2017). Each row of `u` is a node: the cart's position, the pole's angle, their speeds, and the force.
    Equal bounds pin the first and last states.
    """
    nodes = check_count("nodes", nodes, 2)
    step = CART_POLE_DURATION / (nodes - 1)

    def effort(u: jax.Array, p: Any) -> jax.Array:
        squares = u[:, 4] ** 2
        return step / 2 * jnp.sum(squares[1:] + squares[:-1])

    def defects(u: jax.Array, p: Any) -> jax.Array:
        _, angle, speed, spin, force = u.T
        s, c = jnp.sin(angle), jnp.cos(angle)
        mass = 1 + 0.3 * s**2
        acceleration = (0.15 * s * spin**2 + force + 2.943 * c * s) / mass
        angular = -(0.15 * c * s * spin**2 + force * c + 12.753 * s) / (0.5 * mass)
        rates = jnp.stack([speed, spin, acceleration, angular], axis=1)
        return jnp.diff(u[:, :4], axis=0) - step / 2 * (rates[1:] + rates[:-1])

    u0 = np.linspace(0, 1, nodes)[:, None] * [1, np.pi, 0, 0, 0]
    ub = np.tile([2, np.inf, np.inf, np.inf, 20], (nodes, 1))
    lb = -ub
    lb[[0, -1], :4] = ub[[0, -1], :4] = u0[[0, -1], :4]
    return OptimizationProblem(effort, u0, lb=lb, ub=ub, cons=defects, lcons=0.0, ucons=0.0)


def van_der_pol(x1: Any, x2: Any, force: Any) -> tuple[Any, Any]:
    """One Euler step of Van der Pol's forced oscillator: the plant that `controller` steers."""
    return x1 + _STEP * x2, x2 + _STEP * ((1 - x1**2) * x2 - x1 + force)


def controller() -> OptimizationProblem:
    """A predictive controller that brings `van_der_pol` to rest. `p` is the measured state.

    Each row of `u` is one of 20 steps: the two states after it, and the force during it. So `u[0, 2]` is the
    force to apply now.
    """

    def cost(u: jax.Array, p: jax.Array) -> jax.Array:
        return jnp.sum(u[:, 0] ** 2 + u[:, 1] ** 2 + 0.1 * u[:, 2] ** 2)

    def defects(u: jax.Array, p: jax.Array) -> jax.Array:
        before = jnp.concatenate([p[None], u[:-1, :2]])
        return u[:, :2] - jnp.stack(van_der_pol(before[:, 0], before[:, 1], u[:, 2]), axis=1)

    lb, ub = (np.tile(row, (_HORIZON, 1)) for row in ([-np.inf, -0.5, -1], [np.inf, np.inf, 1]))
    u0, state = np.zeros((_HORIZON, 3)), np.array([0.8, 0.0])
    return OptimizationProblem(cost, u0, state, lb=lb, ub=ub, cons=defects, lcons=0.0, ucons=0.0)
