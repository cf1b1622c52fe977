"""`*` in a name."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import optcompile as oc

START = {"peaks": [{"width": 1.0, "height": 1.0} for _ in range(2)], "m": np.ones((2, 2)), "width": 1.0}
NAMES = ["peaks.0.width", "peaks.0.height", "peaks.1.width", "peaks.1.height"]
NAMES += ["m[0, 0]", "m[0, 1]", "m[1, 0]", "m[1, 1]", "width"]
TO_ZERO = oc.LeastSquaresProblem(lambda u: jnp.hstack(list(map(jnp.ravel, jax.tree.leaves(u)))), START)


def values(problem):
    return oc.uncertainty(problem, oc.solve(problem), absolute_sigma=True).to_dict()["value"]


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("peaks.*.width", [0, 2]),
        ("u.peaks[*].width", [0, 2]),
        ("peaks.1.*", [2, 3]),
        ("*.*.height", [1, 3]),
        ("m[*, -1]", [5, 7]),
        ("m[0,*]", [4, 5]),
        ("m[*]", [4, 5, 6, 7]),
        ("*", range(9)),
    ],
)
def test_it_stands_for_one_key_or_index_wherever_a_name_is_taken(name, places):
    expected = np.isin(range(9), places)
    for changes in ({"lb": {name: 1}}, {"fixed": name}, {"priors": {name: (2, 1)}}):
        found = values(TO_ZERO.remake(**changes))
        assert_allclose([found[x] for x in NAMES], expected, atol=1e-9)


def test_profiles_are_named_as_in_the_report():
    interval = oc.profile(TO_ZERO, oc.solve(TO_ZERO), "peaks.*.width", absolute_sigma=True)
    assert interval.upper == pytest.approx({"peaks.0.width": 1, "peaks.1.width": 1}, rel=1e-3)


def test_the_narrower_name_counts():
    found = values(TO_ZERO.remake(lb={"peaks.1.width": 3, "peaks.*.width": 2, "peaks": 1}))
    assert_allclose([found[x] for x in NAMES[:4]], [2, 1, 3, 1])


def test_all_may_be_tied_to_one_of_them():
    found = values(
        TO_ZERO.remake(tied={"peaks.*.width": lambda u: u["peaks"][1]["width"]}, lb={"peaks.1": 2})
    )
    assert_allclose([found[x] for x in NAMES[:4]], [2, 0, 2, 2], atol=1e-9)


@pytest.mark.parametrize(
    ("tie", "expected"), [(lambda u: u[1], [2, 2, 2]), (lambda u: np.arange(3.0), [0, 1, 2])]
)
def test_a_tie_for_the_entries_of_an_array(tie, expected):
    problem = oc.LeastSquaresProblem(
        lambda u: [u["w"] - np.arange(1, 4), u["c"]], {"w": np.ones(3), "c": 1.0}
    )
    assert_allclose(oc.solve(problem.remake(tied={"w[*]": lambda u: tie(u["w"])})).u["w"], expected)


def test_the_labels_of_a_series():
    start = {name: pd.Series({"rate": 1.0, "size": 1.0}) for name in "ab"}
    assert_allclose(list(values(TO_ZERO.remake(u0=start, fixed="*.size")).values()), [0, 1, 0, 1], atol=1e-9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fixed": "*.width"}, "which is not in u0"),
        ({"lb": {"peak*.0": 0}}, "stands for a whole key"),
        ({"lb": {"m[*, 2]": 0}}, "unknown key"),
        ({"lb": {"peaks.*.width": 0, "peaks.0.*": 1}}, "name the same part"),
        ({"tied": {"peaks.*.width": lambda u: 2 * u["peaks"][0]["width"]}}, "reads its own result"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        TO_ZERO.remake(**changes)
