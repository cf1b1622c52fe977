"""A pattern is widened when other indices in `p` leave it, also where the state is too large to be packed."""

import numpy as np
import pytest

import optcompile as oc


@pytest.mark.parametrize("solver", [oc.LevenbergMarquardt(), oc.InteriorPoint()], ids=["fit", "constraints"])
def test_other_pairs(solver, monkeypatch):
    monkeypatch.setattr("optcompile.xla.builder.SMALL_STATE", 0)  # as from about 3,000 unknowns
    monkeypatch.setattr("optcompile.xla.builder._SMALL_LEAF", 64)
    heights = np.cos(np.arange(23.0))

    def differences(step):
        first = np.arange(22) * step % 23
        second = (first + step) % 23
        return first, second, heights[first] - heights[second]

    def misfit(u, p):
        return u[p[0]] - u[p[1]] - p[2]

    options = {"u0": np.ones(23), "p": differences(1), "sparsity": "auto"}
    if isinstance(solver, oc.InteriorPoint):
        problem = oc.OptimizationProblem(
            lambda u, p: (u[0] - 1) ** 2, cons=misfit, lcons=0, ucons=0, **options
        )
    else:
        problem = oc.LeastSquaresProblem(misfit, fixed=np.arange(23) == 0, **options)
    for step in (1, 5):
        sol = oc.solve(problem.remake(p=differences(step)), solver)
        assert sol.success
        np.testing.assert_allclose(sol.u, heights, atol=1e-7)
