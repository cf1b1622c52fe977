"""Fit a simulator that JAX cannot trace: another program, which prints its results to eight digits."""

import subprocess
import sys

import numpy as np

import optcompile as oc
import optcompile.plot

# It stands for any executable. A drug passes from gut to blood, and is cleared at a rate that saturates.
PROGRAM = """
import sys
absorption, most, half, *times = map(float, sys.argv[1:])
gut, blood, now = 10.0, 0.0, 0.0
for time in times:
    step = (time - now) / 50
    for _ in range(50):
        taken = gut * absorption * step / (1 + absorption * step)
        gut, blood = gut - taken, (blood + taken) / (1 + step * most / (half + blood))
    now = time
    print(f"{blood:.8g}")
"""


def concentration(u, hours):
    numbers = map(str, [u["absorption"], u["most"], u["half"], *hours])
    command = [sys.executable, "-S", "-c", PROGRAM, *numbers]
    return np.array(subprocess.run(command, capture_output=True, check=True).stdout.split(), float)


hours, truth = np.linspace(0.25, 12, 24), {"absorption": 1.2, "most": 1.5, "half": 2.0}
measured = concentration(truth, hours) + np.random.default_rng(0).normal(0, 0.25, hours.size)

start = {"absorption": 0.5, "most": 1.0, "half": 1.0}
problem = oc.CurveFitProblem(oc.blackbox(concentration, accuracy=1e-8), start, hours, measured, lb=0.01)
sol = oc.solve(problem)
print(f"The fit took {sol.stats.fevals} runs of the program.\n")
errors, intervals = oc.uncertainty(problem, sol), oc.profile(problem, sol, "half")
print(errors, intervals, sep="\n\n")

figure = optcompile.plot.fit(problem, errors)
figure.axes[0].set_ylabel("concentration in the blood")
figure.axes[1].set_xlabel("hours")
figure.savefig("simulator.png", dpi=120)

assert sol.success and all(abs(sol.u[name] - truth[name]) < 3 * errors.stderr[name] for name in truth)
