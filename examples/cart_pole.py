"""Swing a pendulum up by pushing its cart, with the least effort: a trajectory of 1,000 unknowns.

The dynamics are equalities between neighbouring nodes (trapezoidal collocation; Kelly, SIAM Review 59, 2017).
The solver finds out for itself that their derivatives are sparse.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import solve_ivp

import optcompile as oc

CART, BOB, LENGTH, GRAVITY = 1.0, 0.3, 0.5, 9.81  # kilograms, kilograms, metres, metres per second squared
TIMES = np.linspace(0, 2, 200)
HANGING, UPRIGHT = [0, 0, 0, 0], [1, np.pi, 0, 0]  # position, angle, and their speeds


def rates(state, force, xp=jnp):
    _, angle, speed, spin = state.T
    s, c = xp.sin(angle), xp.cos(angle)
    push, mass = force + BOB * LENGTH * s * spin**2, CART + BOB * s**2
    acceleration = (push + BOB * GRAVITY * c * s) / mass
    return xp.stack([speed, spin, acceleration, -(c * acceleration + GRAVITY * s) / LENGTH], axis=-1)


def effort(u):
    return jnp.trapezoid(u["force"] ** 2, TIMES)


def defects(u):
    slopes = rates(u["state"], u["force"])
    return jnp.diff(u["state"], axis=0) - np.diff(TIMES)[:, None] * (slopes[1:] + slopes[:-1]) / 2


guess = {"state": np.linspace(HANGING, UPRIGHT, len(TIMES)), "force": np.zeros(len(TIMES))}
ends = np.zeros(guess["state"].shape, bool)
ends[[0, -1]] = True
problem = oc.OptimizationProblem(
    effort, guess, lb={"force": -10}, ub={"force": 10}, fixed={"state": ends}, cons=defects, lcons=0, ucons=0
)
sol = oc.solve(problem, oc.InteriorPoint())
print(sol)
state, force = sol.u["state"], sol.u["force"]
assert sol.success and sol.violation < 1e-9

# An independent integrator, given only the force, should end upright too.
flown = solve_ivp(lambda t, y: rates(y, np.interp(t, TIMES, force), np), (0, 2), HANGING, rtol=1e-9).y[:, -1]
print(f"With that force, SciPy's integrator ends at {flown[0]:.3f} m and {np.degrees(flown[1]):.1f} degrees.")
assert np.allclose(flown[:2], UPRIGHT[:2], atol=0.05)

figure, (motion, pushes) = plt.subplots(2, figsize=(7, 6.5), height_ratios=(2, 1), layout="constrained")
carts = state[:, 0]
bobs = np.stack([carts + LENGTH * np.sin(state[:, 1]), -LENGTH * np.cos(state[:, 1])])
motion.plot(*bobs, color="0.75", linewidth=1)
for node in np.linspace(0, len(TIMES) - 1, 21).round().astype(int):
    colour = plt.cm.viridis(TIMES[node] / TIMES[-1])
    motion.plot([carts[node], bobs[0, node]], [0, bobs[1, node]], "-o", color=colour, markevery=[1])
    motion.plot(carts[node], 0, "s", color=colour, markersize=9)
    pushes.plot(TIMES[node], force[node], "o", color=colour, zorder=3)
motion.set(aspect="equal", xlabel="position (m)", ylabel="height (m)", title="The swing, ten frames a second")
pushes.plot(TIMES, force, color="0.4")
pushes.axhline(-10, color="C3", linestyle=":", label="the motor's limit")
pushes.set(xlabel="time (s)", ylabel="force (N)")
pushes.legend(frameon=False)
figure.savefig("cart_pole.png", dpi=150)
