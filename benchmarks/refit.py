"""One model fitted to new data again and again: the cost of taking the data in."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.optimize

import optcompile as oc
import optcompile.scipy
from benchmarks import batch
from benchmarks.batch import START, X
from benchmarks.harness.report import Report, Speedup, Target, timing_table
from benchmarks.harness.timing import OURS, Call, Contender, fastest, race, ratio, speedup

FITS = 100
LEASTSQ, CURVE_FIT = "SciPy leastsq", "SciPy curve_fit"
PROGRAM, OUR_CURVE_FIT = "program(p=y), optcompile", "curve_fit, optcompile"

Fit = Callable[[np.ndarray], np.ndarray]  # from a curve to its parameters


def model(xp: Any) -> Callable[..., Any]:
    return lambda x, *u: batch.peak(u, x, xp)


def problem() -> oc.LeastSquaresProblem:
    return oc.LeastSquaresProblem(lambda u, y: batch.peak(u, X, jnp) - y, START, np.zeros_like(X))


def by_remake() -> Fit:
    template = problem()
    return lambda y: oc.solve(template.remake(p=y)).u


def by_program() -> Fit:
    program = oc.compile(problem())
    return lambda y: program(p=y).u


def by_leastsq() -> Fit:
    return lambda y: scipy.optimize.leastsq(lambda u: batch.peak(u, X) - y, START)[0]


def by_curve_fit(curve_fit: Callable[..., Any], xp: Any) -> Fit:
    f = model(xp)
    return lambda y: curve_fit(f, X, y, START)[0]


def run(only: str) -> Report:
    truth, curves = batch.simulate(FITS)

    def in_turn(prepare: Callable[[], Fit]) -> Call:
        fit = prepare()
        return lambda: np.array([fit(y) for y in curves])

    ways = {
        OURS: by_remake,
        PROGRAM: by_program,
        LEASTSQ: by_leastsq,
        OUR_CURVE_FIT: functools.partial(by_curve_fit, optcompile.scipy.curve_fit, jnp),
        CURVE_FIT: functools.partial(by_curve_fit, scipy.optimize.curve_fit, np),
    }
    contenders = [Contender(name, functools.partial(in_turn, way), units=FITS) for name, way in ways.items()]
    timings = race(contenders, batch.agreement_with_exact_fits(truth, curves), only, rounds=15)
    over_leastsq = speedup(timings, LEASTSQ)
    over_curve_fit = ratio(fastest(timings, CURVE_FIT), fastest(timings, OUR_CURVE_FIT))
    return Report(
        f"{FITS} of the fits of `batch`, one after another, already compiled, at default options. optcompile "
        "is `solve(problem.remake(p=y))`. Its `curve_fit` traces and checks the model at every call, to see "
        "changed globals, and that is most of its time.",
        [timing_table(f"{FITS} fits", timings, "Time per fit")],
        [
            Target("Speed over leastsq", over_leastsq, "at least", 1.5),
            Target("Speed of curve_fit over SciPy's", over_curve_fit, "at least", 0.2),
        ],
        [Speedup("refit: remake and solve", over_leastsq), Speedup("refit: curve_fit", over_curve_fit)],
    )
