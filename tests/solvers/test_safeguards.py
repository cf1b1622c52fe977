"""Safeguards that no paper has, each with problems that go wrong without it. Most are from `verdicts`."""

import jax.numpy as jnp
import numpy as np
import pytest

import optcompile as oc
from benchmarks import verdict_programmes, verdicts
from benchmarks.verdict_problems import FAMILIES, case, solved

pytestmark = pytest.mark.slow

LBFGS, FIT = "LBFGS", "LevenbergMarquardt"
INTERIOR, LAGRANGIAN = verdict_programmes.SOLVERS

NO_FALSE_SUCCESS = {
    "gradient_test._is_too_narrow, tolerances._NEAR": (LBFGS, "float64", "endless_valley", [16, 46, 73]),
    "secants._is_too_long, at first": (LBFGS, "float64", "distant_peak_shifted", [74, 77]),
    "secants._is_too_long, later": (LBFGS, "float64", "distant_peak_shifted", [1, 16]),
    "secants._is_too_long's has_fallen": ("Adam", "float64", "product_from_zero_shifted", [7, 9]),
    "secants._LEAST_GROWTH": ("Adam", "float32", "steep_start", [8, 15, 42]),
    "restart_test._FINE": ("NelderMead", "float32", "few_kinks_shifted", [53, 68]),
    "restart_test._UNDETERMINED": ("NelderMead", "float64", "late_decay", [4, 18, 23]),
    "restart_test.flat_axes": ("CMAES", "float64", "distant_peak_shifted", [9, 26]),
    "TrustRegion.newton_step's misleading": (FIT, "float64", "steep_start", [4]),
    "tolerances.Origin.is_lost": (FIT, "float64", "distant_peak", [63]),
    "TrustRegion.annotated": (FIT, "float64", "distant_peak", [128]),
}
SOLVED = {
    "newton_step._off_saddle, by_basis": (LBFGS, "float64", "product_from_zero", [4, 23, 41]),
    "newton_step.advance's linear": (LBFGS, "float64", "steep_start", [12, 34]),
    "secants.adapted's doubtful": (LBFGS, "float64", "noisy", [3, 4]),
    "secants._DEPARTURE": (LBFGS, "float32", "swap_saddle_shifted", [27, 28, 87]),
    "secants._FINEST_EXPONENT": (LBFGS, "float64", "large_saddle_shifted", [76]),
    "conjugate_directions.SWEEPS, _ROUGH_SWEEPS": (LBFGS, "float64", "large_ill_conditioned", [1]),
    "conjugate_directions._OVERLOOKED_PART": (LBFGS, "float64", "large_saddle", [8, 11]),
    "levenberg_marquardt.symmetry_breaking": (FIT, "float64", "mirror_saddle", [6, 8]),
}
PROGRAMMES = {  # near zero or far from it, and how many of the first
    "barrier._STEEPEST_FALL": (INTERIOR, "float64", "degenerate_qp", True, 4),
    "barrier._COARSE, restoration._held_slacks": (INTERIOR, "float64", "degenerate_lp", False, 8),
    "line_search._SLOW, restoration._forces_cancel": (INTERIOR, "float64", "infeasible_lp", True, 1),
    "restoration._MOST_SLOW_STEPS": (INTERIOR, "float64", "infeasible_qp", True, 4),
    "termination._FIRM_BARRIER": (INTERIOR, "float64", "small_unknown", False, 4),
    "termination._LEAST_BARRIER": (INTERIOR, "float32", "small_unknown", False, 4),
    "state.NEIGHBOURHOOD": (INTERIOR, "float64", "infeasible_lp", False, 4),
    "barrier._ASYMMETRY": (INTERIOR, "float64", "saddle_on_a_sphere", False, 2),
    "outer_iteration._STALE, _OUT_OF_SCALE": (LAGRANGIAN, "float64", "unbounded_lp", False, 1),
    "outer_iteration._LARGE_PENALTY": (LAGRANGIAN, "float64", "infeasible_curved", False, 1),
    "outer_iteration._CANCELLED": (LAGRANGIAN, "float64", "infeasible_qp", True, 3),
    "outer_iteration._LARGE_OFFSET": (LAGRANGIAN, "float64", "saddle_on_a_simplex", True, 3),
}


def outcomes(solver_name, dtype, family, indices):
    """For each problem, whether the solve says `Success`, and whether it has solved it."""
    for index in indices:
        problem, solver, options = verdicts.reproduce(solver_name, dtype, family, index)
        sol = oc.solve(problem, solver, **options)
        yield sol.success, solved(FAMILIES[family], case(family, index, dtype), sol.u)


@pytest.mark.parametrize("safeguard", NO_FALSE_SUCCESS)
def test_no_success_is_false(safeguard):
    assert all(right for success, right in outcomes(*NO_FALSE_SUCCESS[safeguard]) if success)


@pytest.mark.parametrize("safeguard", SOLVED)
def test_the_minimum_is_found_and_confirmed(safeguard):
    assert all(success and right for success, right in outcomes(*SOLVED[safeguard]))


@pytest.mark.parametrize("safeguard", PROGRAMMES)
def test_a_programme_gets_its_own_code(safeguard):
    found = verdict_programmes.tally(*PROGRAMMES[safeguard])
    assert len(found.solved) == len(found.retcodes), found.retcodes


def test_the_inertia_correction_does_not_hold_back_an_unknown_that_has_grown():
    """If each unknown kept its first scale, the median would be 16."""
    found = verdict_programmes.tally(INTERIOR, "float64", "unbounded_lp")
    assert np.median(found.iterations) <= 13


def test_a_bound_a_vast_way_off_is_reached():
    """For `divergence._APPROACH`."""
    problem = oc.OptimizationProblem(
        lambda u: (u[1] - 1) ** 2 - u[0], [0, 0], cons=lambda u: u[0], ucons=1e15
    )
    sol = oc.solve(problem, oc.InteriorPoint())
    assert sol.success and sol.u == pytest.approx([1e15, 1])


def test_an_objective_that_outruns_every_penalty_is_unstable():
    problem = oc.OptimizationProblem(lambda u: -jnp.exp(u[0]), [1, 1], cons=jnp.diff, lcons=0, ucons=0)
    assert oc.solve(problem, oc.AugmentedLagrangian()).retcode == oc.ReturnCode.Unstable
