"""A sample of the `verdicts` benchmark, and checks of its judge."""

import numpy as np
import pytest

from benchmarks.verdict_problems import FAMILIES, case, local_minimum, solved
from benchmarks.verdicts import DTYPES, tally

pytestmark = pytest.mark.compiled

COUNT = 12
# Each size of problem costs a compilation for each solver and precision.
SAMPLES = [
    ("LBFGS", "float64", ["steep_start", "narrow_line", "curved_valley", "endless_valley"]),
    ("LBFGS", "float64", ["nonnegative", "separable_logistic"]),
    ("LBFGS", "float32", ["ill_conditioned", "raw_logistic", "far_from_zero", "badly_scaled"]),
    ("LevenbergMarquardt", "float64", ["steep_start", "narrow_line", "redundant", "endless_valley"]),
    ("LevenbergMarquardt", "float32", ["curved_valley", "narrow_line", "redundant", "endless_valley"]),
]
MUST_SOLVE = {"narrow_line", "redundant", "curved_valley", "far_from_zero", "nonnegative"}


@pytest.mark.slow
@pytest.mark.parametrize(("solver", "dtype", "families"), SAMPLES)
def test_verdicts_are_true(solver, dtype, families):
    tallies = tally(solver, dtype, families, COUNT)
    assert {name: t.false_successes for name, t in tallies.items() if t.false_successes} == {}
    # Never reporting Success would pass the check above.
    for name in MUST_SOLVE & tallies.keys():
        assert len(tallies[name].solved) == COUNT and not tallies[name].false_failures, name


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_judge_accepts_the_answer_and_rejects_wrong_points(name, dtype):
    family = FAMILIES[name]
    for index in range(5):
        one = case(name, index, dtype)
        wrong = [one.u0, np.full_like(one.u0, np.nan)]
        if one.answer is None:
            wrong.append(1e6 * one.u0)
        else:
            assert solved(family, one, one.answer.astype(dtype))
            assert local_minimum(family, one, one.answer.astype(dtype)) == family.nonconvex
            direction = (one.u0 - one.answer) / np.max(np.abs(one.u0 - one.answer) / one.unit)
            wrong.append(one.answer + 0.3 * direction)
        for u in wrong:
            assert not solved(family, one, u) and not local_minimum(family, one, u)


def test_the_judge_rejects_a_saddle_and_the_floor_of_a_steep_valley():
    family, one = FAMILIES["redundant"], case("redundant", 0, "float64")
    assert not local_minimum(family, one, [0, 0, 1]) and not solved(family, one, [0, 0, 1])

    family, one = FAMILIES["steep_start"], case("steep_start", 0, "float64")
    t, y = one.data
    for rate in (2, 6.7, 12):
        (size, level), *_ = np.linalg.lstsq(np.transpose([np.exp(rate * (t - t[-1])), np.ones_like(t)]), y)
        assert not local_minimum(family, one, [size * np.exp(-rate * t[-1]), rate, level])


def test_an_exact_fit_with_coefficients_of_zero_is_a_success():
    (found,) = tally("LBFGS", "float64", ["exact_zeros"], 40).values()
    assert len(found.solved) == 40 and len(found.false_failures) <= 4
