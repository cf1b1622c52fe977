"""Bring Van der Pol's oscillator to rest by model predictive control, in closed loop and under noise.

Each step plans two seconds ahead from the measured state, and applies only the first force. The last plan and
its multipliers make a warm start, and nothing compiles again.
"""

import time

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import optcompile as oc

STEP, HORIZON, STEPS = 0.1, 20, 120
STRONGEST, LEAST_SPEED = 1.0, -0.5
SHOVE_AT, SHOVE = 60, [0.0, 0.9]  # a disturbance that no plan foresees


def advance(position, speed, force):
    return position + STEP * speed, speed + STEP * ((1 - position**2) * speed - position + force)


def cost(u, measured):
    return jnp.sum(u["position"] ** 2 + u["speed"] ** 2 + 0.1 * u["force"] ** 2)


def defects(u, measured):
    states = jnp.stack([u["position"], u["speed"]])  # after each step
    before = jnp.column_stack([measured, states[:, :-1]])
    return states - jnp.stack(advance(*before, u["force"]))


problem = oc.OptimizationProblem(
    cost,
    dict.fromkeys(("position", "speed", "force"), np.zeros(HORIZON)),
    np.array([0.8, 0.0]),
    lb={"speed": LEAST_SPEED, "force": -STRONGEST},
    ub={"force": STRONGEST},
    cons=defects,
    lcons=0,
    ucons=0,
)
solver, rng = oc.InteriorPoint(), np.random.default_rng(0)
cold = sol = oc.solve(problem, solver)
states, plans, began = [problem.p], [], time.perf_counter()
for step in range(STEPS):
    sol = oc.solve(problem.remake(p=states[-1], u0=sol.u, multipliers=sol.multipliers), solver)
    plans.append(sol)
    noise = rng.normal(0, 0.01, 2) + np.multiply(step == SHOVE_AT, SHOVE)
    states.append(advance(*states[-1], sol.u["force"][0]) + noise)
each = (time.perf_counter() - began) / STEPS

iterations = [plan.stats.iterations for plan in plans]
typical = np.median(iterations)
print(f"A cold start took {cold.stats.iterations} iterations, and a warm one a median of {typical:g}.")
print(f"A step of the loop took {1e3 * each:.1f} ms, for {1e3 * STEP:g} ms of the plant's time.")
assert all(plan.success for plan in plans) and typical < cold.stats.iterations / 2
assert np.abs(states[-1]).max() < 0.1

times = STEP * np.arange(STEPS + 1)
figure, (motion, forces, work) = plt.subplots(
    3, figsize=(8, 6.5), sharex=True, height_ratios=(3, 2, 1.5), layout="constrained"
)
motion.plot(times, states, label=["position", "speed"])
for step in (0, SHOVE_AT + 1):
    ahead, plan = times[step + 1 : step + 1 + HORIZON], plans[step].u
    lines = motion.plot(ahead, plan["position"], "k--", ahead, plan["speed"], "k--", linewidth=0.8)
lines[0].set_label("two of the plans")
motion.axhline(LEAST_SPEED, color="C3", linestyle=":", label="limits")
motion.set(ylabel="state", title=f"Predictive control, with a shove after {STEP * SHOVE_AT:g} s")
motion.legend(loc="upper right", frameon=False)
forces.stairs([plan.u["force"][0] for plan in plans], times, baseline=None, color="C2")
forces.hlines([-STRONGEST, STRONGEST], times[0], times[-1], color="C3", linestyle=":")
forces.set(ylabel="force")
work.stairs(iterations, times, fill=True, color="0.6")
work.set(xlabel="time (s)", ylabel="iterations", xlim=times[[0, -1]])
figure.savefig("controller.png", dpi=150)
