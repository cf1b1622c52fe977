"""A problem computes what its function gives in plain Python today, on real numbers; or it is refused."""

import contextlib
import math
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from jax._src.interpreters import partial_eval
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile import scipy as ours

T = np.linspace(0, 2, 12)
Y = pd.Series(3 * np.exp(-T) + 0.05 * np.cos(9 * T), index=np.arange(2010, 2022))
DIFFERS = "in plain Python on your data"
SETTINGS = {"gain": 1.0}


@pytest.fixture
def gain():
    yield SETTINGS
    SETTINGS["gain"] = 1.0


def value(problem, u=None):
    return oc.derivatives(problem).value(problem.u0 if u is None else u)


def swallowing(u, p):
    try:
        logarithm = math.log(u[0] + 2)
    except TypeError:
        logarithm = 0.0
    return (logarithm - 1) ** 2 + u[1] ** 2


def with_penalty(f):
    def guarded(u, p):
        try:
            return f(u, p)
        except Exception:
            return 1e10

    return guarded


OTHERWISE = {
    "a label": (lambda u, y: (u[0] - y[2019]) ** 2 + u[1] ** 2, Y),
    "a shuffled label": (lambda u, y: (u[0] - y[0]) ** 2 + u[1] ** 2, Y.reset_index(drop=True)[::-1]),
    "std": (lambda u, y: (u[0] - y.std()) ** 2 + u[1] ** 2, Y),
    "var, after arithmetic": (
        lambda u, y: (u[0] - ((u[1] + 2) * y - 1).var() / (u[1] + 2) ** 2) ** 2 + u[1] ** 2,
        Y,
    ),
    "a mean without gaps": (lambda u, y: (u[0] - y.mean()) ** 2 + u[1] ** 2, Y.where(Y > 1)),
    "a term that is off at the start": (
        lambda u, y: (u[0] - 5) ** 2 + jnp.maximum(u[0] - y.std(), 0) ** 2,
        Y,
    ),
    "a swallowed error": (swallowing, 0.0),
    "isinstance": (lambda u, p: jnp.sum((u - (1 if isinstance(u, np.ndarray) else 2)) ** 2), 0.0),
}


@pytest.mark.parametrize("case", OTHERWISE)
def test_a_problem_refuses_a_trace_that_differs(case):
    f, p = OTHERWISE[case]
    with pytest.raises(ValueError, match=f"{DIFFERS}|out of bounds"):
        oc.OptimizationProblem(f, np.zeros(2), p)


@pytest.mark.filterwarnings("ignore:(?s).*This call ran in SciPy")
@pytest.mark.parametrize("case", [*OTHERWISE, "a list", "std of residuals", "a penalty", "an index"])
def test_a_drop_in_gives_the_numbers_of_scipy(case):
    more = {
        "a list": (lambda u, p: (u[0] - len(2 * p)) ** 2 + u[1] ** 2, [1.0, 2.0]),
        "std of residuals": (lambda u, y: (jnp.exp(u[1] - T) - y).var() + u[0] ** 2, Y),
        "a penalty": (with_penalty(lambda u, p: float(jnp.sum((u - p) ** 2))), 1.0),
        "an index": (with_penalty(lambda u, i: jnp.sum((u[i] - i) ** 2)), np.array([1, 0])),
    }
    f, p = (OTHERWISE | more)[case]
    with jax.enable_x64(True):
        expected = scipy.optimize.minimize(f, np.zeros(2), args=(p,))
    found = ours.minimize(f, np.zeros(2), args=(p,))
    assert found.success
    assert_allclose([*found.x, found.fun], [*expected.x, expected.fun], atol=2e-5)


@pytest.mark.parametrize("size", [3, 1_100_000])
def test_a_fit_that_hides_every_error_goes_to_scipy(size):
    def residual(u, y):
        try:
            return float(jnp.sum(u)) - np.mean(y)
        except Exception:
            return np.full(1, 1e10)

    with pytest.warns(UserWarning, match="ran in SciPy"):
        assert ours.least_squares(residual, [0], args=(np.full(size, 2.0),)).x == pytest.approx(2)


def test_labels_are_checked_in_a_model_that_only_jax_can_run():
    def f(u, p):
        return jnp.sum((u.at[0].add(1)[0] * jnp.exp(-p["t"]) - p["y"]) ** 2) / count(p)

    frame = pd.DataFrame({"t": T, "y": Y})
    count = len
    for source in (oc.Minibatches(frame, 4), oc.Stream([frame])):
        with pytest.raises(ValueError, match=DIFFERS):
            oc.OptimizationProblem(f, np.ones(1), source)
    for table in (frame, frame.to_records(index=False)):
        count = len
        with pytest.raises(ValueError, match=DIFFERS):
            oc.OptimizationProblem(f, np.ones(1), table)
        count = lambda p: len(p["t"])  # noqa: E731
        assert value(oc.OptimizationProblem(f, np.ones(1), table)) == pytest.approx(
            np.mean((2 * np.exp(-T) - Y) ** 2)
        )
    with pytest.raises(ValueError, match=DIFFERS):
        oc.CurveFitProblem(lambda u, x: u * jnp.exp(-x / x.std()), 1.0, Y, Y)


def test_every_function_of_a_problem_is_checked():
    with pytest.raises(ValueError, match="takes `std` of a Series"):
        oc.OptimizationProblem(lambda u, y: u**2, 1.0, Y, cons=lambda u, y: u - y.std(), lcons=0)


@pytest.mark.parametrize(
    ("f", "p"),
    [
        (lambda u, p: u[2], None),
        (lambda u, p: jnp.exp(u)[-3], None),
        (lambda u, p: u[p], 2),
        (lambda u, p: jnp.exp(u)[p].sum(), np.array([1, 2])),
        (lambda u, p: jax.vmap(lambda i: jnp.exp(u)[i])(p).sum(), np.array([1, 2])),
        (lambda u, p: jax.lax.map(lambda i: u[i], p).sum(), np.array([1, 2])),
        (lambda u, p: u[2] * p.sum(), np.ones(2_000_000)),
    ],
)
def test_an_index_out_of_range_is_refused(f, p):
    with pytest.raises(ValueError, match="Indices count from zero"):
        oc.OptimizationProblem(f, np.zeros(2), p)


def test_an_index_out_of_range_may_be_discarded_or_clamped_on_purpose():
    u, index = np.array([1.0, 2.0]), np.array([1, 2])
    assert value(oc.OptimizationProblem(lambda u, i: jnp.sum((i < 2) * u[i]), u, index)) == 2
    assert value(oc.OptimizationProblem(lambda u, i: u.at[i].get(mode="clip").sum(), u, index)) == 4
    with pytest.raises(IndexError):
        ours.minimize(lambda x: x[2] ** 2, [1, 1])


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_rounding_is_no_difference(real):
    """The residual is what rounding leaves, and NumPy computes with the closure in other precision."""
    t = np.linspace(0, 1000, 50)
    problem = oc.LeastSquaresProblem(lambda u: u[0] * t + 0.1 - (0.7 * t + 0.1), real([0.7]), lb=0.7, ub=0.7)
    assert value(problem) < 1e-6


def test_the_check_neither_writes_to_the_data_nor_leaves_the_bounds():
    seen, data = [], np.ones(2)

    def f(u, p):
        seen.append(u)
        p -= u
        return jnp.sum(p**2)

    problem = oc.OptimizationProblem(f, np.zeros(2), data, ub=0)
    assert value(problem) == 2 and (data == 1).all() and (np.asarray(seen[-1]) <= 0).all()


def test_a_problem_of_jax_arrays_can_be_built_within_jit():
    u0 = jnp.ones(2)
    solve = jax.jit(lambda: oc.solve(oc.LeastSquaresProblem(lambda u: u - 2, u0)).u)
    assert jax.eval_shape(solve).shape == (2,)


# Tracing afresh


@jax.jit
def jitted(u):
    return SETTINGS["gain"] * u


def body(total, x):
    return total + SETTINGS["gain"] * x, None


def decay(y, t, rate):
    return -SETTINGS["gain"] * rate * y


inlined = jax.jit(lambda u: SETTINGS["gain"] * u, inline=True)


@pytest.mark.parametrize("f", [jitted, inlined, lambda u: jax.lax.scan(body, 0 * u, u[None])[0]])
def test_a_new_problem_sees_a_changed_global(f, gain):
    first = oc.OptimizationProblem(f, 2.0)
    gain["gain"] = 3.0
    assert (value(oc.OptimizationProblem(f, 2.0)), value(first)) == (6, 2)


def test_a_new_fit_sees_a_changed_global_in_an_ode(gain):
    for gain["gain"] in (1.0, 2.0):
        (rate,), _ = ours.curve_fit(lambda t, k: odeint(decay, 1.0, t, k), T[:4], np.exp(-T[:4]), [0.8])
        assert rate == pytest.approx(1 / gain["gain"], rel=1e-4)


def scaled(u, p):
    return jnp.sum(jitted(u) * p)


def test_a_problem_that_is_traced_again_refuses_a_changed_global(gain):
    problem = oc.OptimizationProblem(scaled, 1.0, np.ones(2))
    stored = pickle.dumps(problem)
    assert value(problem.remake(p=np.ones(3))) == 3 and value(pickle.loads(stored)) == 2
    gain["gain"] = 5.0
    assert value(problem.remake(p=np.full(2, 2.0))) == 4
    for again in (
        lambda: problem.remake(p=np.ones(3)),
        lambda: problem.remake(dtype="float32"),
        lambda: problem.remake(cons=lambda u, p: u, lcons=0),
        lambda: pickle.loads(stored),
        lambda: pickle.loads(pickle.dumps(problem)),
    ):
        with pytest.raises(ValueError, match=r"^f must be traced again.*Build a new problem"):
            again()
    assert value(problem.remake(f=scaled, p=np.ones(3))) == 15


def test_a_new_object_in_p_does_not_excuse_a_changed_global(gain):
    data = types.SimpleNamespace(y=1.0)
    problem = oc.OptimizationProblem(lambda u, p: gain["gain"] * u * p.y, 1.0, data)
    data.y = 2.0
    refilled = problem.remake(p=data)
    assert value(refilled) == 2
    gain["gain"] = 5.0
    with pytest.raises(ValueError, match="must be traced again"):
        refilled.remake(p=types.SimpleNamespace(y=3.0))


def test_sources_that_were_pickled_without_a_sample_load():
    batches, stream = oc.Minibatches(np.ones(4), 2), oc.Stream([np.ones(2)])
    problems = [oc.OptimizationProblem(scaled, 1.0, source) for source in (batches, stream)]
    del batches._sample, stream._reader.sample
    assert list(map(repr, pickle.loads(pickle.dumps(problems)))) == list(map(repr, problems))


def test_a_tie_is_kept_too(gain):
    tied = {"b": lambda u: gain["gain"] * u["a"]}
    problem = oc.OptimizationProblem(lambda u: u["b"], {"a": 1.0, "b": 0.0}, tied=tied)
    assert value(problem.remake(lb=-9)) == 1
    gain["gain"] = 5.0
    with pytest.raises(ValueError, match="must be traced again"):
        problem.remake(lb=-9)


def test_new_problems_do_not_pile_up_in_the_cache_of_jax_that_has_no_limit():
    for _ in range(200):
        oc.OptimizationProblem(lambda u: jnp.exp(jitted(u)), 1.0)
    assert partial_eval.trace_to_jaxpr.cache_info().currsize < 2 * 200  # each problem adds three


def test_the_functions_of_jax_are_not_traced_again_for_a_model_that_it_cannot_have_kept():
    def build():
        oc.CurveFitProblem(lambda u, x: jnp.median(u * jnp.exp(x)), 1.0, Y, Y)
        return partial_eval.trace_to_jaxpr.cache_info().misses

    build()
    assert build() == build()


# Any data

MODELS = [
    lambda xp, u, x, n: u[0] * x**3 - u[1] * x * x,
    lambda xp, u, x, n: u[0] * (-x) + u[1] * 10**-n,
    lambda xp, u, x, n: u[0] * xp.sin(x / 0.0573) + u[1] * (x[::-1] - x),
    lambda xp, u, x, n: u[0] * xp.where(x > 60, x / 2, n**30) + u[1],
    lambda xp, u, x, n: u[0] * (x - x.mean()) / x.std() + u[1] * x[1],
    lambda xp, u, x, n: u[n % 2] * x * 2**-n,
]
FORMS = [
    lambda x: x,
    lambda x: pd.Series(x),
    lambda x: pd.Series(x, index=np.arange(len(x))[::-1]),
    lambda x: np.ma.array(x),
    lambda x: np.ma.masked_equal(x, x[0]),
    lambda x: x.tolist(),
]


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    model=st.sampled_from(MODELS),
    form=st.sampled_from(FORMS),
    code=st.sampled_from(["u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8", "f4"]),
    values=st.lists(st.integers(1, 127), min_size=3, max_size=3, unique=True),
    n=st.integers(1, 9),
)
def test_data_give_the_clean_answer_or_a_refusal(model, form, code, values, n):
    u, x = np.array([0.3, 1.7]), form(np.array(values, code))
    expected = model(np, u, np.array(values, float), n)
    refusable = isinstance(x, pd.Series) or np.ma.is_masked(x) or model is MODELS[-1]
    with contextlib.suppress(ValueError, TypeError) if refusable else contextlib.nullcontext():
        problem = oc.LeastSquaresProblem(lambda u, p: model(jnp, u, *p), u, (x, n))
        assert not np.ma.is_masked(x)
        assert value(problem) == pytest.approx(np.sum(expected**2) / 2, rel=1e-9)
        if isinstance(x, pd.Series):  # then pandas must mean the same
            assert_allclose(model(np, u, x.astype(float), n), expected, rtol=1e-6)
