"""Robertson's stiff reactions, with rates known only to within twelve decades, and unknown noise."""

import diffrax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import optcompile as oc
import optcompile.plot

TRUTH = {"slow": 0.04, "fast": 3e7, "back": 1e4}
NOISE = 0.05  # relative
times = np.geomspace(1e-3, 1e3, 13)


def rates(_, amounts, k):
    a, b, c = amounts
    made, used = k["slow"] * a - k["back"] * b * c, k["fast"] * b**2
    return -made, made - used, used


def log_amounts(k, times):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, amounts, k: jnp.stack(rates(t, amounts, k))),
        diffrax.Kvaerno3(),  # implicit, as stiff equations need
        t0=0,
        t1=times[-1],
        dt0=1e-6,
        y0=jnp.array([1.0, 0.0, 0.0]),
        args=k,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-12),
        adjoint=diffrax.ForwardMode(),
        max_steps=1000,  # a wild candidate then fails soon,
        throw=False,  # and is only passed over
    )
    return jnp.log(solution.ys)


exact = solve_ivp(rates, (0, times[-1]), [1, 0, 0], "Radau", times, args=(TRUTH,), rtol=1e-8, atol=1e-14).y.T
measured = np.log(exact) + np.random.default_rng(0).normal(0, NOISE, exact.shape)

# Bounds that span decades are sampled in the logarithm. No sigma is given, so the scatter estimates the
# noise.
problem = oc.CurveFitProblem(log_amounts, dict.fromkeys(TRUTH, 1.0), times, measured, lb=1e-3, ub=1e9)
sol = oc.solve(problem, oc.MultiStart(starts=16), reltol=1e-4)
intervals = oc.profile(problem, sol, level=0.95)
noise = np.sqrt(intervals.errors.redchi)
print(sol, sol.minima, intervals, f"The noise is about {noise:.1%}.", sep="\n\n")

optcompile.plot.minima(sol).savefig("kinetics_minima.png", dpi=120)
optcompile.plot.profile(intervals).savefig("kinetics_profiles.png", dpi=120)

assert sol.success and sol.minima.count[0] > 1
assert all(intervals.lower[name] < value < intervals.upper[name] for name, value in TRUTH.items())
assert 0.7 < noise / NOISE < 1.3
