"""Three ways to an interval: the linear errors, the profile, and a bootstrap of 4,000 fits as one batch."""

import numpy as np

import optcompile as oc


def rate(u, concentration):
    return u["fastest"] * concentration / (u["half"] + concentration)


# Simulated reaction rates. They stop short of saturation, so the intervals are lopsided.
rng = np.random.default_rng(0)
truth = {"fastest": 10.0, "half": 4.0}
concentration = np.linspace(0.2, 4, 40)
measured = rate(truth, concentration) + rng.normal(0, 0.4, 40)

problem = oc.CurveFitProblem(rate, {"fastest": 5.0, "half": 2.0}, concentration, measured)
sol = oc.solve(problem)
errors = oc.uncertainty(problem, sol)
interval = oc.profile(problem, sol, level=0.95)

# Each fit of the bootstrap draws its points from the measured ones, with replacement.
drawn = rng.integers(40, size=(4000, 40))
fits = oc.solve_batch(problem.remake(u0=sol.u), x=concentration[drawn], y=measured[drawn])
assert fits.success.all()

for name, value in sol.u.items():
    ends = {
        "linear": value + 1.96 * errors.stderr[name] * np.array([-1, 1]),
        "profile": (interval.lower[name], interval.upper[name]),
        "bootstrap": np.percentile(fits.u[name], [2.5, 97.5]),
    }
    print(f"{name} = {value:.2f} (true value {truth[name]:g}), with 95% intervals")
    for method, (low, high) in ends.items():
        print(f"  {method:10} {low:6.2f} to {high:5.2f}")
        assert low < truth[name] < high
