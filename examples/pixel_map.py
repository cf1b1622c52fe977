"""Fit a spectral line in every pixel of an image, without its bad channels, and draw maps with error bars."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import optcompile as oc

SIDE, NOISE = 96, 0.1
velocity = np.linspace(-5, 5, 48)


def line(u, velocity):
    return u["height"] * jnp.exp(-((velocity - u["centre"]) ** 2) / (2 * u["width"] ** 2))


# A simulated rotating disc: bright and broad in the middle, approaching on the left, receding on the right.
rng = np.random.default_rng(0)
x, y = (axis[..., None] for axis in np.meshgrid(*[np.linspace(-1, 1, SIDE)] * 2))
radius = np.hypot(x, 1.4 * y)
truth = {"height": 0.8 + 3 * np.exp(-2 * radius), "centre": 2 * x / (radius + 0.2), "width": 1.2 - radius / 3}
cube = np.asarray(line(truth, velocity)) + rng.normal(0, NOISE, (SIDE, SIDE, len(velocity)))
cube[rng.random(cube.shape) < 0.05] = np.nan  # cosmic rays

# The problem is one pixel's. Whatever has more leading axes varies from fit to fit, and the results are maps.
start = {"height": 1.0, "centre": 0.0, "width": 1.0}
problem = oc.CurveFitProblem(line, start, velocity, cube[0, 0], lb={"width": 0.1})
sol = oc.solve_batch(problem, u0=start | {"centre": velocity[np.nanargmax(cube, axis=-1)]}, y=cube)
errors = oc.uncertainty(problem, sol, y=cube).stderr
print(sol)

figure, axes = plt.subplots(2, 3, figsize=(11, 6), layout="constrained")
for (top, bottom), name, colours in zip(axes.T, start, ("magma", "RdBu_r", "viridis"), strict=True):
    for axis, values, title, cmap in (
        (top, sol.u, name, colours),
        (bottom, errors, f"error of {name}", "Greys"),
    ):
        image = np.where(sol.success, values[name], np.nan)
        figure.colorbar(axis.imshow(image, origin="lower", cmap=cmap))
        axis.set(title=title, xticks=[], yticks=[])
figure.savefig("pixel_map.png", dpi=100)

covered = np.mean(np.abs(sol.u["centre"] - truth["centre"][..., 0]) < errors["centre"])
print(f"{covered:.1%} of the true centres lie within one error bar; about 68% should.")
assert sol.success.all() and 0.65 < covered < 0.70
