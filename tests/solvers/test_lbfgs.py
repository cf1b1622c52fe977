"""L-BFGS beside SciPy's L-BFGS-B on the catalogue."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile import problems


def gap(case, value):
    return min(abs(value - minimum) / max(1, abs(minimum)) for minimum in (case.minimum, *case.other_minima))


# The evaluations after which L-BFGS-B of SciPy 1.17, with `tol=0`, came within 1e-9 of a minimum. They are
# recorded, since they vary with rounding. It never came so near for powell_badly_scaled or jennrich_sampson.
SCIPY_EVALUATIONS = {
    "rosenbrock_2": 43, "rosenbrock_10": 87, "freudenstein_roth": 19, "brown_badly_scaled": 24, "beale": 15,
    "helical_valley": 31, "bard": 23, "gaussian": 3, "box_3d": 38, "powell_singular": 45, "wood": 117,
    "brown_dennis": 19, "biggs_exp6": 42, "watson": 54, "penalty_1": 66, "variably_dimensioned": 19,
    "trigonometric": 29, "discrete_boundary_value": 198, "hs1": 46, "hs2": 15, "hs3": 4, "hs4": 2, "hs5": 7,
    "hs45": 10, "hs110": 6, "boxed_valley": 5, "obstacle": 27, "lynx_hare": 87,
}  # fmt: skip


@pytest.mark.slow
def test_solves_the_catalogue_in_about_as_many_evaluations_as_scipy(x64):
    ours = {}
    for case in [*problems.unconstrained(), *problems.bounded(), problems.lynx_hare()]:
        steps = []
        sol = oc.solve(case.problem(), oc.LBFGS(), callback=steps.append)
        assert sol.success and gap(case, sol.objective) < 1e-9, case
        enough = next(step.iteration for step in steps if gap(case, step.objective) < 1e-9)
        ours[case.name] = oc.solve(case.problem(), oc.LBFGS(), maxiters=enough).stats.fevals
    assert sum(ours[name] for name in SCIPY_EVALUATIONS) <= 1.2 * sum(SCIPY_EVALUATIONS.values())


@pytest.mark.slow
@pytest.mark.compiled
def test_many_active_bounds_on_a_large_pytree():
    """Leaves this large are kept apart, and are judged by probes that could cancel between neighbours."""
    target = np.random.default_rng(0).normal(size=(300, 300))

    def energy(u, target):
        rough = jnp.sum(jnp.diff(u["image"], axis=0) ** 2) + jnp.sum(jnp.diff(u["image"], axis=1) ** 2)
        return rough + jnp.sum((u["image"] - target) ** 2) + (u["level"] - 2) ** 2

    problem = oc.OptimizationProblem(energy, {"image": np.ones((300, 300)), "level": 0.0}, target, lb=0)
    sol = oc.solve(problem)
    image, grad = sol.u["image"], sol.grad["image"]
    assert sol.success and 0.2 < np.mean(image == 0) < 0.8
    assert_allclose(grad[image > 0], 0, atol=1e-5)
    assert grad[image == 0].min() > -1e-5
