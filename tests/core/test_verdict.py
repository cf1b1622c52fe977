"""The decision, without a solver."""

import itertools

import numpy as np
import pytest

from optcompile import ReturnCode
from optcompile.core.termination.verdict import Evidence, Step, decide, has_converged

pytestmark = pytest.mark.usefixtures("x64")

RELTOL = np.float64(1e-8)
AT_A_MINIMUM = {"converged": True, "exhausted": False}


def verdict(**changes):
    fields = {
        name: np.bool_(x) if isinstance(x, bool) else np.float64(x)
        for name, x in (AT_A_MINIMUM | changes).items()
    }
    return ReturnCode(int(decide(Evidence(**fields))))


def converged(exhausted=False, **changes):
    fields = {"length": 1e-9, "predicted": 1e-13, "value": 1.0, "rounding": 1e-15} | changes
    step = Step(**{name: np.asarray(x)[()] for name, x in fields.items()})
    return bool(has_converged(step, np.bool_(exhausted), RELTOL))


@pytest.mark.parametrize(
    "doubt",
    [
        {"converged": False},
        {"violation": 2.0},
        {"violation": np.nan},
        {"reliable": False},
        {"negative_curvature": True},
        {"plateau": True},
    ],
    ids=str,
)
def test_any_doubt_means_going_on_for_as_long_as_there_is_a_way(doubt):
    assert verdict() == verdict(exhausted=True) == ReturnCode.Success
    assert verdict(**doubt) == ReturnCode.Default
    assert verdict(**doubt, exhausted=True) == ReturnCode.Stalled


def test_infeasibility_is_decided_before_unboundedness():
    for converged, exhausted, diverged in itertools.product([False, True], repeat=3):
        rest = {"converged": converged, "exhausted": exhausted, "diverged": diverged}
        assert verdict(violation=2.0, least_violation=True, **rest) == ReturnCode.Infeasible
        assert verdict(violation=2.0, **rest) in (ReturnCode.Default, ReturnCode.Stalled)
        assert (verdict(violation=0.5, least_violation=True, **rest) == ReturnCode.Unstable) == diverged


def test_a_short_step_has_converged_only_if_it_predicts_next_to_nothing():
    assert converged()
    assert not converged(length=1e-7)
    assert not converged(predicted=1e-11)  # as for a time, which does much within a small share of itself
    assert converged(predicted=1e-11, rounding=3e-12)
    assert not converged(predicted=np.nan) and not converged(length=np.nan)


def test_rounding_and_noise_are_an_excuse_only_when_nothing_is_lower():
    for excuse in [
        {"predicted": 3e-15},
        {"predicted": 3e-6, "noise": 1e-6, "short": True},
        {"predicted": 5e-9, "short": True},
    ]:
        assert converged(exhausted=True, length=1.0, **excuse)
        assert not converged(exhausted=False, length=1.0, **excuse)
    assert not converged(exhausted=True, length=1.0, predicted=5e-15)
    assert not converged(exhausted=True, length=1.0, predicted=3e-6, noise=1e-6)
    assert not converged(exhausted=True, length=1.0, predicted=5e-6, noise=1e-6, short=True)


def test_an_unknown_is_zero_only_once_the_value_has_vanished_and_its_step_is_lost_in_rounding():
    towards_zero = {"length": 1.0, "value": 1e-30, "predicted": 1e-30, "rounding": 1e-45, "first": 1.0}
    assert converged(exhausted=True, vanishing=True, **towards_zero)
    assert not converged(exhausted=True, **towards_zero)
    assert not converged(exhausted=False, vanishing=True, **towards_zero)
    assert not converged(exhausted=True, vanishing=True, **towards_zero | {"first": 1e-9})
    assert converged(**towards_zero | {"length": 1e-9})
