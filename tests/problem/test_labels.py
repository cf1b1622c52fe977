"""The order and the labels of what users give are kept, and names are those that reports print."""

import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optcompile as oc
from optcompile.base.ordering import user_order
from optcompile.scipy import least_squares
from tests.plain_descent import PlainDescent

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")

FRAME = pd.DataFrame({"z": [1.0, 1.0], "a": [2.0, 2.0], "m": [3.0, 3.0]})
EXACT = PlainDescent(0.5)  # one step reaches the bottom of a bowl
FAR = 50.0


def means(u, table):
    return jnp.sum((u - jnp.stack([jnp.mean(table[name]) for name in table])) ** 2)


def bowl(u, p=-FAR):
    return sum(jnp.sum((x - p) ** 2) for x in jax.tree.leaves(u))


def pressed(u0, **arguments):
    """Where each unknown ends when all are pulled far down."""
    return oc.solve(oc.OptimizationProblem(bowl, u0, **arguments), EXACT, maxiters=1).u


def big_endian_records(frame):
    return frame.to_records(index=False).astype([(name, ">f8") for name in frame])


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.to_dict("list"), big_endian_records])
@pytest.mark.parametrize("source", [lambda x: x, lambda x: oc.Minibatches(x, 2), lambda x: oc.Stream([x])])
def test_columns_keep_their_order(form, source):
    problem = oc.OptimizationProblem(means, np.zeros(3), source(form(FRAME)))
    assert_array_equal(oc.solve(problem, EXACT, maxiters=1).u, [1, 2, 3])


@pytest.mark.slow
def test_the_order_outlasts_jax_a_pickle_and_a_short_batch(x64):
    problem = oc.OptimizationProblem(means, np.zeros(3), FRAME)

    def solved(problem, **options):
        return oc.solve(problem, EXACT, **{"maxiters": 1, **options}).u

    assert_array_equal(solved(pickle.loads(pickle.dumps(problem))), [1, 2, 3])
    assert_array_equal(jax.jit(lambda p: solved(problem.remake(p=p)))(problem.p), [1, 2, 3])
    assert_array_equal(solved(problem.remake(p=jax.tree.map(lambda x: x[:1], problem.p))), [1, 2, 3])
    assert_array_equal(solved(problem.remake(p=FRAME[["a", "m", "z"]])), [2, 3, 1])  # a table has its own
    assert_array_equal(solved(problem.remake(p=oc.Stream([FRAME, 2 * FRAME[:1]])), maxiters=2), [2, 4, 6])
    stacked = {name: np.stack([FRAME[name]] * 2) for name in sorted(FRAME)}
    assert_array_equal(oc.solve_batch(problem, EXACT, p=stacked, maxiters=1).u, [[1, 2, 3]] * 2)


def test_a_function_sees_the_unknowns_as_a_direct_call_would():
    def f(u, p):
        return sum((x - y) ** 2 for x, y in zip(u.values(), p, strict=True))

    problem = oc.OptimizationProblem(f, {"slope": 0.0, "offset": 0.0}, (1.0, 2.0))
    again = problem.remake(u0={"offset": 5.0, "slope": 5.0})
    batch = oc.solve_batch(problem, EXACT, p=(np.ones(2), 2.0), maxiters=1)
    for sol in (oc.solve(problem, EXACT, maxiters=1), oc.solve(again, EXACT, maxiters=1), batch[1]):
        assert list(sol.u.items()) == [("slope", 1), ("offset", 2)] and list(sol.grad) == list(sol.u)


START, LOW = pd.Series({"b": 9.0, "c": 9.0, "a": 9.0}), pd.Series({"a": 1.0, "b": 2.0, "c": 3.0})


def test_bounds_go_by_label():
    for lb in (LOW, LOW.to_dict(), xr.DataArray(LOW)):
        assert_array_equal(pressed(START, lb=lb), [2, 3, 1])
        assert pressed(START.to_dict(), lb=lb) == LOW.to_dict()
    assert_array_equal(pressed(START, lb=LOW[["c"]], fixed="a"), [-FAR, 3, 9])
    assert_array_equal(pressed(START, lb=pd.Series({"a": None, "b": 2}, dtype=object)), [2, -FAR, -FAR])
    assert_array_equal(pressed(START, fixed=LOW > 2), [-FAR, 9, -FAR])
    assert_array_equal(pressed(START, lb=pd.Series([1.0, 2, 3])), [1, 2, 3])  # no label in common


@pytest.mark.slow
def test_labels_outlast_a_warm_start_and_follow_a_new_one():
    problem = oc.OptimizationProblem(bowl, START, lb=LOW)
    for changes, expected in [({"u0": START.values, "lb": LOW + 1}, [3, 4, 2]), ({"u0": LOW}, [1, 2, 3])]:
        assert_array_equal(oc.solve(problem.remake(**changes), EXACT, maxiters=1).u, expected)
    rows = pd.DataFrame([LOW + 1, LOW + 2])
    assert_array_equal(oc.solve_batch(problem, EXACT, u0=rows, maxiters=0).u, [[3, 4, 2], [4, 5, 3]])
    listed = [LOW + 1, LOW[::-1] + 2]
    assert_array_equal(oc.solve_batch(problem, EXACT, u0=listed, maxiters=0).u, [[3, 4, 2], [4, 5, 3]])
    assert_array_equal(oc.solve_batch(problem, EXACT, lb=rows, maxiters=1).u, [[3, 4, 2], [4, 5, 3]])


def test_bounds_go_by_label_in_the_scipy_interface():
    fit = least_squares(lambda x: x + FAR, START, bounds=(LOW, np.inf))
    assert_array_equal(fit.x, [2, 3, 1])


@pytest.mark.slow
def test_each_axis_is_aligned():
    low = xr.DataArray([[1.0, 2.0], [3.0, 4.0]], {"row": ["r", "s"], "column": ["x", "y"]})
    assert_array_equal(pressed(low + 9, lb=low.T[::-1]), low)
    assert_array_equal(pressed(low.to_pandas() + 9, lb=low.to_pandas().iloc[::-1, ::-1]), low)


def test_labels_that_cannot_be_matched():
    with pytest.raises(ValueError, match=r"lb has the labels \['a', 'd'\], but u0 has \['b', 'c', 'a'\]"):
        pressed(START, lb=pd.Series({"a": 0, "d": 0}))
    with pytest.raises(ValueError, match=r"p has the columns \['a', 'a'\]"):
        oc.OptimizationProblem(means, 0.0, FRAME[["a", "a"]])
    with pytest.raises(TypeError, match=r"p\['name'\] must hold numbers"):
        oc.OptimizationProblem(means, 0.0, FRAME.assign(name="text"))


class Peak(NamedTuple):
    centre: object
    sigma: object


NAMED = {"peaks": [Peak(np.zeros(2), 0.0), Peak(np.zeros(2), 0.0)], "m": np.zeros((2, 2)), "u": 0.0}


def by_name(u0, u):
    problem = oc.OptimizationProblem(bowl, u0)
    names = oc.uncertainty(problem, oc.solve(problem, EXACT, maxiters=1)).names
    return dict(
        zip(names, np.concatenate([np.ravel(jax.tree.leaves(u)[x]) for x in user_order(u)]), strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("u0", [NAMED, np.zeros(3), (np.zeros(2), np.zeros(1)), 0.0], ids=type)
def test_every_name_that_a_report_prints_is_accepted(u0):
    names = list(by_name(u0, u0))
    lows = {name: -1.0 - place for place, name in enumerate(names)}
    assert by_name(u0, pressed(u0, lb=lows)) == lows
    for name in names:
        found = by_name(u0, pressed(u0, fixed=[name], lb=-FAR))
        assert [x for x in names if found[x] == 0] == [name]


def test_the_narrower_of_two_names_counts():
    lb = {"peaks[1].centre[-1]": -1, "peaks": -3, "u.peaks.1": -2, "m[0]": [-4, -5], "m[0, 1]": None}
    u = pressed(NAMED, lb=lb)
    assert_array_equal(u["m"], [[-4, -FAR], [-FAR, -FAR]])
    assert jax.tree.map(np.ndarray.tolist, u["peaks"]) == [([-3, -3], -3), ([-2, -1], -2)]


@pytest.mark.slow
def test_named_bounds_vary_in_a_batch_and_under_vmap(x64):
    problem = oc.OptimizationProblem(bowl, {"centre": np.zeros(2)})
    lows, expected = np.array([-1.0, -2.0]), [[-7, -1], [-7, -2]]
    batch = oc.solve_batch(problem, EXACT, lb={"centre": -7, "centre[1]": lows}, maxiters=1)
    assert_allclose(batch.u["centre"], expected)
    one = jax.vmap(lambda x: oc.solve(problem.remake(lb={"centre": -7, "centre[1]": x}), EXACT, maxiters=1))
    assert_allclose(one(lows).u["centre"], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fixed": ["m[2, 0]"]}, r"fixed names 'm\[2, 0\]'.*m\[0, 0\] to m\[1, 1\]"),
        ({"lb": {"peaks.0.sigam": 0}}, r"lb has the unknown key 'peaks.0.sigam'.*peaks.0.sigma"),
        ({"ub": {"m[0, 0]": [1, 2]}}, r"ub\['m\[0, 0\]'\] has shape \(2,\)"),
        ({"ub": {"m": 1, "u.m": 2}}, "name the same part of u0"),
    ],
)
def test_a_wrong_name_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        oc.OptimizationProblem(bowl, NAMED, **arguments)


def test_x_and_y_with_their_dimensions_in_other_orders_are_refused():
    x = xr.DataArray(np.arange(9.0).reshape(3, 3), dims=("t", "k"))
    with pytest.raises(ValueError, match=r"x\.transpose"):
        oc.CurveFitProblem(lambda u, x: u * x, 1.0, x, x.T)
