"""A counting experiment that sees no clear signal: set an upper limit, and check it on simulated repeats."""

import jax.numpy as jnp
import numpy as np

import optcompile as oc
import optcompile.plot

energy = np.arange(0.25, 20, 0.5)  # the middles of the bins, in keV
LINE = np.exp(-0.5 * ((energy - 8) / 0.6) ** 2).sum()


def expected(u, energy):
    """`signal` is the number of events in a line at 8 keV."""
    line = jnp.exp(-0.5 * ((energy - 8) / 0.6) ** 2) / LINE
    return u["signal"] * line + u["background"] * jnp.exp(-u["slope"] * energy)


rng = np.random.default_rng(3)
counts = rng.poisson(expected({"signal": 0.0, "background": 4.0, "slope": 0.15}, energy))
start = {"signal": 1.0, "background": 1.0, "slope": 0.1}
problem = oc.CurveFitProblem(
    expected, start, energy, counts, noise="poisson", lb={"signal": 0, "background": 0}
)
sol = oc.solve(problem)
errors = oc.uncertainty(problem, sol)

# The upper end of a 90% interval is a one-sided limit at 95%.
intervals = oc.profile(problem, sol, level=0.9)
limit = intervals.upper["signal"]
print(errors, intervals, f"Fewer than {limit:.2f} signal events, at 95% confidence.", sep="\n\n")

# If the signal were as large as that, 95% of all repeats should set a limit above it.
repeats = rng.poisson(expected(sol.u | {"signal": limit}, energy), (2000, energy.size))
fits = oc.solve_batch(problem, y=repeats)
covered = np.mean(oc.profile(problem, fits, "signal", level=0.9, y=repeats).upper["signal"] > limit)
print(f"In {covered:.1%} of {len(repeats):,} repeats with that signal, the limit covers it.")

figure = optcompile.plot.fit(problem, errors, prediction=True)
figure.axes[0].set_ylabel("counts")
figure.axes[1].set_xlabel("energy (keV)")
figure.savefig("counts.png", dpi=120)
optcompile.plot.profile(intervals).savefig("counts_profiles.png", dpi=120)
optcompile.plot.contour(intervals, "signal", "slope").savefig("counts_contour.png", dpi=120)

assert sol.success and intervals.lower["signal"] == 0 and 0.92 < covered < 0.98
