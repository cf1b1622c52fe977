"""Fit 2,000 decay curves at once. They share three unknowns, and each has three of its own.

The Jacobian has 60,000 rows and 6,003 columns, but only six entries in each row. `solve` detects that.
"""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import optcompile as oc

CURVES = 2000
t = np.linspace(0.05, 6, 30)


def model(u, t, xp=jnp):
    fast, slow = xp.exp(-((u["k1"] * t) ** u["b"])), xp.exp(-u["k2"] * t)
    return u["A"][:, None] * fast + u["B"][:, None] * slow + u["C"][:, None]


generator = np.random.default_rng(0)
A, B, C = generator.uniform([1, 1, -0.5], [5, 5, 0.5], (CURVES, 3)).T
truth = {"k1": 3.0, "k2": 0.5, "b": 0.9, "A": A, "B": B, "C": C}
measured = model(truth, t, np) + generator.normal(0, 0.02, (CURVES, t.size))

ones = np.ones(CURVES)
start = {"k1": 2.0, "k2": 0.3, "b": 1.0, "A": 2 * ones, "B": 2 * ones, "C": 0 * ones}
problem = oc.LeastSquaresProblem(lambda u, measured: model(u, t) - measured, start, measured)
sol = oc.solve(problem)
errors = oc.uncertainty(problem, sol)
print(sol, errors, sep="\n\n")
assert sol.success
assert all(abs(sol.u[name] - truth[name]) < 4 * errors.stderr[name] for name in ("k1", "k2", "b"))

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
fine = np.linspace(t[0], t[-1], 200)
for index, curve in enumerate(model(sol.u, fine, np)[:5]):
    left.plot(t, measured[index], "o", markersize=3, color=f"C{index}")
    left.plot(fine, curve, color=f"C{index}", linewidth=1)
left.set(xlabel="time", ylabel="signal", title=f"Five of {CURVES:,} curves, and their fit")

pulls = np.concatenate([(sol.u[name] - truth[name]) / errors.stderr[name] for name in "ABC"])
z = np.linspace(-4, 4, 200)
right.hist(pulls, bins=40, range=(-4, 4), density=True, color="0.75", label="A, B and C of every curve")
right.plot(z, np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi), label="standard normal")
right.set(xlabel="(fitted - true) / standard error", ylabel="density", ylim=(0, 0.5))
right.set_title("The error bars match the actual errors")
right.legend(frameon=False, ncols=2)
figure.savefig("global_fit.png", dpi=150)
assert 0.9 < pulls.std() < 1.1
