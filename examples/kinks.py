"""Two problems with `abs`, as written: a decay with outliers, and a signal of steps under noise."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import optcompile as oc

rng = np.random.default_rng(0)
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")


def decay(u, t):
    return u["size"] * jnp.exp(-u["rate"] * t) + u["background"]


# One reading in six is a spike. Absolute deviations all but ignore those, where squares follow them.
t = np.linspace(0, 6, 60)
y = 3 * np.exp(-0.8 * t) + 0.5 + rng.normal(0, 0.04, t.size)
y[::6] += rng.uniform(1, 3, 10)
start = {"size": 1.0, "rate": 1.0, "background": 1.0}
squares = oc.solve(oc.CurveFitProblem(decay, start, t, y))
robust = oc.solve(oc.OptimizationProblem(lambda u: abs(decay(u, t) - y).sum(), start), oc.Epigraph())
print(robust)

left.plot(t, y, ".", color="0.5")
left.plot(t, decay(squares.u, t), "--", label="least squares")
left.plot(t, decay(robust.u, t), label="least absolute deviations")
left.set(xlabel="time", ylabel="reading")
left.legend()

# A penalty on the total variation keeps the edges, which any smoothing would blur.
levels = np.repeat([0.0, 2.0, 0.8, 3.0, 1.5], 60)
noisy = levels + rng.normal(0, 0.4, levels.size)


def total_variation(u, penalty):
    return ((u - noisy) ** 2).sum() / 2 + penalty * abs(jnp.diff(u)).sum()


cleaned = oc.solve(oc.OptimizationProblem(total_variation, noisy, 3.0), oc.Epigraph())
print(cleaned)

right.plot(noisy, ".", color="0.7")
right.plot(levels, "--", label="true levels")
right.plot(cleaned.u, label="total variation")
right.set(xlabel="sample", ylabel="signal")
right.legend()
figure.savefig("kinks.png", dpi=120)

assert robust.success and abs(robust.u["rate"] - 0.8) < 0.05
assert cleaned.success and np.std(cleaned.u - levels) < 0.4 / 3
