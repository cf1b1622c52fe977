"""Fit three blended spectral lines, with ties, derived quantities and profile intervals."""

import jax.numpy as jnp
import numpy as np

import optcompile as oc
import optcompile.plot

LINES = {"Ha": 656.28, "NII_a": 654.80, "NII_b": 658.35}  # hydrogen-alpha and a nitrogen doublet, in nm


def line(name):
    def shape(u, wavelength):
        return u[name]["height"] * jnp.exp(-0.5 * ((wavelength - u[name]["centre"]) / u["width"]) ** 2)

    return shape


def spectrum(u, wavelength):
    return u["continuum"] + sum(line(name)(u, wavelength) for name in LINES)


def guess(heights, shift, width, continuum):
    pairs = zip(LINES.items(), heights, strict=True)
    lines = {name: {"height": height, "centre": rest + shift} for (name, rest), height in pairs}
    return lines | {"width": width, "continuum": continuum}


wavelength, truth = np.linspace(651, 663, 90), guess([9.0, 1.5, 4.5], 0.4, 0.6, 2.0)
flux = spectrum(truth, wavelength) + np.random.default_rng(0).normal(0, 0.7, wavelength.size)
flux = np.where(np.arange(flux.size) == 72, 25.0, flux)  # a cosmic ray

# Atomic physics gives the spacing of the lines, and the ratio within the doublet.
tied = {
    "NII_a.centre": lambda u: u["Ha"]["centre"] * LINES["NII_a"] / LINES["Ha"],
    "NII_b.centre": lambda u: u["Ha"]["centre"] * LINES["NII_b"] / LINES["Ha"],
    "NII_a.height": lambda u: u["NII_b"]["height"] / 3,
}
start = guess([5.0, 1.0, 3.0], 0.0, 1.0, 1.0)
problem = oc.CurveFitProblem(
    spectrum, start, wavelength, flux, sigma=0.7, mask=flux < 20, tied=tied, lb={"width": 0.01}
)
sol = oc.solve(problem)
derived = {
    "km/s": lambda u: 299_792.458 * (u["Ha"]["centre"] / LINES["Ha"] - 1),
    "NII/Ha": lambda u: u["NII_b"]["height"] / u["Ha"]["height"],
}
errors = oc.uncertainty(problem, sol, absolute_sigma=True, derived=derived)
intervals = oc.profile(problem, sol, ["Ha.height", "NII_b.height", "width"], absolute_sigma=True)
print(errors, intervals, sep="\n\n")

figure = optcompile.plot.fit(
    problem, errors, components={name: line(name) for name in LINES}, prediction=True
)
figure.axes[0].set_ylabel("flux")
figure.axes[1].set_xlabel("wavelength (nm)")
figure.savefig("spectrum.png", dpi=120)
optcompile.plot.profile(intervals).savefig("spectrum_profiles.png", dpi=120)

assert sol.success and errors.pvalue > 0.01
assert abs(errors.values["NII/Ha"] - 0.5) < 3 * errors.stderr["NII/Ha"]
assert intervals.lower["width"] < sol.u["width"] < intervals.upper["width"]
