"""Interpreted and compiled solves give the same verdicts, and the same answers to the tolerance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile import problems
from tests.solvers.test_least_squares import nist

# A sample, since each case is a compilation. The other tests hold all of them, interpreted, to their minima.
CASES = [*problems.unconstrained()[::10], *problems.bounded()[::10], *problems.constrained()[::24]]


def solved_both_ways(problem):
    interpreted, compiled = (oc.solve(problem, compile=mode) for mode in ("never", "always"))
    assert compiled.stats.compiled and not interpreted.stats.compiled
    assert interpreted.retcode == compiled.retcode
    assert_allclose(interpreted.objective, compiled.objective, rtol=1e-6, atol=1e-12)
    return interpreted, compiled


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_on_the_catalogue(case):
    interpreted, compiled = solved_both_ways(case.problem())
    assert_allclose(interpreted.u, compiled.u, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_on_nist():
    datasets, build = nist()
    for index, dataset in enumerate(datasets):
        start = index % 2
        interpreted, compiled = solved_both_ways(build(index, start, np.ones(9), 1.0))
        assert_allclose(interpreted.u, compiled.u, rtol=1e-6, err_msg=dataset.name)
