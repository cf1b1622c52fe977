"""Data of other types and shapes than a function expects give the clean answer, or a word."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile import scipy as ours
from tests.plain_descent import PlainDescent

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STEPS, NARROW = np.arange(40), np.zeros(2, np.float32)
Y = 2.0 + 0.5 * STEPS


def line(u, p):
    return u[0] + u[1] * p["t"] - p["y"]


def mean_square(u, p):
    return jnp.mean(line(u, p) ** 2)


def value(f, u0, p=None):
    return oc.derivatives(oc.OptimizationProblem(f, u0, p)).value(u0)


CLEAN = {"t": 1.0 * STEPS, "y": Y}
WAYS = {
    "p": lambda t: oc.LeastSquaresProblem(line, NARROW, {"t": t, "y": Y}),
    "remake": lambda t: oc.LeastSquaresProblem(line, NARROW, CLEAN).remake(p={"t": t, "y": Y}),
    "jitted": lambda t: oc.LeastSquaresProblem(jax.jit(line), NARROW, {"t": t, "y": Y}),
    "closed over": lambda t: oc.LeastSquaresProblem(lambda u: u[0] + u[1] * t - Y, NARROW),
    "batch": lambda t: oc.solve_batch(
        oc.LeastSquaresProblem(line, NARROW, CLEAN), p={"t": np.stack([STEPS, t]), "y": Y}
    ),
    "Minibatches": lambda t: oc.OptimizationProblem(mean_square, NARROW, oc.Minibatches({"t": t, "y": Y}, 4)),
    "later in a Stream": lambda t: oc.solve(
        oc.OptimizationProblem(
            mean_square, NARROW, oc.Stream([{"t": STEPS.astype(t.dtype), "y": Y}, {"t": t, "y": Y}])
        ),
        PlainDescent(0.0),
        epochs=1,
    ),
}
TIMES = {
    "milliseconds": 1_700_000_000_000 + 1000 * STEPS,
    "seconds": 1.7e9 + 60 * STEPS,
    "whole seconds": 1_700_000_000 + STEPS,
    "Julian days": 2.46e6 + STEPS / 7,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("times", TIMES)
def test_times_are_not_narrowed(way, times):
    with pytest.raises(ValueError, match=r"^(p\.t|An array .* closes over) .*Subtract an offset.*float64"):
        WAYS[way](TIMES[times])


def test_a_column_of_times_in_a_matrix_and_a_small_offset():
    for stack in (np.column_stack, np.stack):
        with pytest.raises(ValueError, match=r"^p has float64 values near 1.7e\+09"):
            oc.OptimizationProblem(lambda u, p: jnp.sum(u[0] * p), NARROW, stack([Y, TIMES["seconds"]]))
    for times in (6563 + 1e-3 * STEPS, np.linspace(60_000, 60_000.02, 40)):
        with pytest.raises(ValueError, match=r"p\.t has float64 values near 6(.56e\+03|e\+04)"):
            WAYS["p"](times)


def test_level_parts_of_an_image_are_not_refused():
    x = np.linspace(-5, 5, 11)
    image = 1 + np.exp(-(x**2) / 2 - x[:, None] ** 2 / 2)
    assert value(lambda u, p: jnp.sum(u * p), np.float32(1), image) == pytest.approx(image.sum(), rel=1e-5)


def test_values_below_the_narrow_type_are_refused():
    with pytest.raises(ValueError, match=r"^p\.t has only values below 1e-38"):
        WAYS["p"](1e-50 * STEPS)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_integers_are_real_numbers(real):
    one, large = real(1), np.array([5000, 7000])
    assert value(lambda u, p: u * 10 ** -p["pH"], one, {"pH": 7}) == pytest.approx(1e-7, rel=1e-5)
    assert value(lambda u, x: jnp.sum(u * x**5), one, large) == pytest.approx(5e3**5 + 7e3**5, rel=1e-5)
    assert value(lambda u, x: jnp.sum(u * x), one, 10**7 * large) == pytest.approx(1.2e11, rel=1e-5)
    halves = value(
        lambda u, x: u * jnp.piecewise(x, [x < 10], [lambda x: x / 2, 0.25]).sum(), one, np.arange(20)
    )
    assert halves == 45 / 2 + 2.5


@pytest.mark.parametrize("piece", [lambda x: x / 2, 0.25])
def test_piecewise_of_an_index_or_a_global_is_refused_where_it_would_truncate(piece):
    table, steps = np.linspace(1, 2, 20), np.arange(20)

    def summed(x, piece):
        return jnp.piecewise(x, [x < 10], [piece, 3]) @ jnp.asarray(table)[x.astype(int)]

    for function in (
        lambda u, x: u * summed(x, piece) + jnp.asarray(table)[x].sum(),
        lambda u, _: u * summed(steps, piece),
    ):
        with pytest.raises(ValueError, match=r"piecewise\(x.astype\(float\)"):
            oc.OptimizationProblem(function, 1.0, steps)
    assert value(lambda u, _: u * summed(steps, 2), 1.0, steps) == pytest.approx(
        np.repeat([2, 3], 10) @ table
    )


def test_float32_data_are_computed_with_in_float64():
    days = 60_000 + np.arange(50)
    found = value(lambda u, x: u * jnp.sin(2 * np.pi * x / 0.0573).sum(), 1.0, days.astype(np.float32))
    assert found == pytest.approx(np.sin(2 * np.pi * days / 0.0573).sum(), abs=1e-6)


@pytest.mark.compiled
def test_float16_data_do_not_overflow():
    assert value(lambda u, x: jnp.sum(u * x**2), 1.0, np.array([300, 400], np.float16)) == 250_000


def test_an_index_that_is_also_a_number_is_right_or_refused():
    u = np.arange(201.0)
    assert value(lambda u, i: jnp.sum(u[i] * -(i * i)), u, np.array([100, 200], "u1")) == -9e6
    with pytest.raises(ValueError, match="negative power"):
        value(lambda u, i: jnp.sum(u[i] * jnp.power(2, -i)), u, np.arange(3))
    assert value(lambda u, i: jnp.sum(u[i] * jnp.power(10, i)), u, np.arange(3)) == 210
    for index in (7, np.int64(2), np.array([7])):
        with pytest.raises(ValueError, match="negative power"):
            value(lambda u, i: jnp.sum(u[i] * 10**-i), u, index)
    with pytest.raises(ValueError, match="integers that overflow"):
        value(lambda u, i: jnp.sum(u[i] * jnp.asarray(i) ** 9), u, np.array([200]))


def test_code_that_goes_by_the_type_of_an_image_is_right_or_refused():
    image = np.array([51, 102, 153], np.uint8)
    assert value(lambda u, x: u * jnp.sum(x / np.iinfo(x.dtype).max), 1.0, image) == pytest.approx(1.2)

    def scaled(u, x):
        return u - (x / 255 if x.dtype == np.uint8 else x)

    for p in (image, oc.Minibatches(image, 2), oc.Stream([image])):
        with pytest.raises(ValueError, match="the `dtype` of integers"):
            oc.LeastSquaresProblem(scaled, 0.0, p)
    assert ours.least_squares(scaled, [0], args=(image,)).x == pytest.approx(0.4)


@pytest.mark.parametrize(("real", "offset"), [(np.float32, 20_200_100), (np.float64, 17 * 10**17)])
def test_later_integers_that_floats_cannot_hold_stay_integers(real, offset):
    problem = oc.LeastSquaresProblem(lambda u, t: u * (t - t[0]) - 3 * STEPS, real(1), STEPS)
    assert oc.solve(problem.remake(p=offset + STEPS)).u == pytest.approx(3)
    assert_allclose(oc.solve_batch(problem, p=np.stack([STEPS, offset + STEPS])).u, 3, rtol=1e-5)
    stream = oc.Stream([STEPS, offset + STEPS])
    with pytest.raises(ValueError, match="cannot hold"):
        oc.solve(problem.remake(p=stream), PlainDescent(0.0), epochs=1)


@pytest.mark.compiled
def test_traced_integers_that_floats_would_spoil_fail_the_solve():
    problem = oc.LeastSquaresProblem(lambda u, t: u * (t - t[0]) - 3 * STEPS, np.float32(1), STEPS)
    solve = jax.jit(lambda t: oc.solve(problem.remake(p=t), PlainDescent(1e-5), maxiters=1).retcode)
    assert solve(STEPS) == oc.ReturnCode.MaxIters
    assert solve(TIMES["whole seconds"]) == oc.ReturnCode.InitialFailure


def test_the_data_of_constraints_alone_are_real_numbers_too():
    problem = oc.OptimizationProblem(lambda u, p: 0.0, 1.0, 2, cons=lambda u, p: u - 10**-p, lcons=0, ucons=0)
    assert oc.solve(problem).u == pytest.approx(0.01)


def test_many_indices_take_few_traces():
    calls = []
    oc.LeastSquaresProblem(lambda u, p: calls.append(u) or [u[i] for i in p], np.ones(2), [STEPS[:2]] * 80)
    assert len(calls) < 20


def test_wide_data_pass_where_nothing_is_lost():
    def elapsed(u, p):
        return jnp.sum(u * (p["t"] - p["t"][0]))

    p = {"t": TIMES["whole seconds"], "unused": TIMES["milliseconds"]}
    assert value(jax.jit(elapsed), np.float32(1), p) == STEPS.sum()
    assert value(elapsed, 1.0, {"t": TIMES["milliseconds"]}) == 1000 * STEPS.sum()
    for harmless in (np.diff(np.linspace(0, 1, 41)), 2.0**30 + 128 * STEPS, np.full(40, np.nan), 1e9 * Y):
        assert WAYS["p"](harmless).p["t"].shape == (40,)


@pytest.mark.parametrize("code", ["i1", "u1", "i2", "u2", "u4"])
@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_arithmetic_on_narrow_integers_does_not_wrap(code, real):
    x = np.array([100, 120])
    assert value(lambda u, x: jnp.sum(u * (-(x[::-1] ** 3) + x)), real(1), x.astype(code)) == (x - x**3).sum()


def test_whole_seconds_of_32_bits_keep_their_digits_in_float64():
    times = TIMES["whole seconds"].astype(np.int32)
    assert value(lambda u, t: jnp.sum(u * (t / 2 - 8.5e8)), 1.0, times) == STEPS.sum() / 2


def test_only_indices_bits_and_keys_stay_integers():
    seen = []

    def f(u, p):
        noise = jax.random.uniform(p["key"])
        result = noise * jnp.sum(u[p["index"]] * p["image"] / 255 * (~p["bits"] > 0))
        seen.append({name: x.dtype for name, x in p.items()})
        return result

    p = {"image": np.ones(2, "u1"), "index": np.ones(2, "i4"), "bits": np.ones(2, "u2")}
    oc.OptimizationProblem(f, np.ones(2), p | {"key": np.array([0, 1], "u4")})
    assert seen[-2] == {"image": "f8", "index": "i8", "bits": "u2", "key": "u4"}


@pytest.mark.filterwarnings("error")
def test_labels_of_classes_bring_no_warning():
    assert value(lambda u, k: jnp.sum(jax.nn.one_hot(k, 3) * u), np.arange(3.0), np.array([2, 2, 1])) == 5


def test_a_hash_still_wraps():
    seeds = np.array([3, 4_000_000_000], np.uint32)
    assert value(lambda u, x: u * ((x * 77) >> 20).sum(), 1.0, seeds) == ((seeds * 77) >> 20).sum()


COUNTS = np.array([0, 3, 5, 4])


@pytest.mark.parametrize(
    ("f", "best"),
    [
        (lambda u, k: jnp.sum(u - special.xlogy(k, u)), 3),
        (lambda u, _: jnp.sum(u - jax.jit(special.xlogy)(COUNTS, u)), 3),
        (lambda u, k: -jnp.sum(special.xlogy(k, u / 9) + special.xlog1py(6 - k, -u / 9)), 4.5),
    ],
    ids=["poisson", "closed over", "binomial"],
)
def test_likelihoods_of_integer_counts(f, best):
    derivatives = oc.derivatives(oc.OptimizationProblem(f, 1.0, COUNTS))
    assert abs(derivatives.grad(best)) < 1e-12 and derivatives.grad(1.0) < -1
    assert derivatives.hessian(best) == pytest.approx(4 / 3 if best == 3 else 24 / 4.5**2)


def test_a_fit_of_integer_counts():
    problem = oc.OptimizationProblem(lambda u, k: jnp.sum(u - special.xlogy(k, u)), 1.0, COUNTS, lb=0.01)
    sol = oc.solve(problem)
    assert sol.success and sol.u == pytest.approx(3)


@pytest.mark.parametrize(
    "build",
    [
        lambda p: oc.LeastSquaresProblem(line, [0, 0], p),
        lambda p: oc.LeastSquaresProblem(lambda u: line(u, p).ravel(), [0, 0]),
        lambda p: oc.OptimizationProblem(jax.jit(mean_square), [0, 0], p),
        lambda p: oc.OptimizationProblem(mean_square, [0, 0], oc.Minibatches(p, 40)),
    ],
)
@pytest.mark.parametrize("column", ["t", "y"])
def test_a_column_for_a_vector_is_refused(build, column):
    with pytest.raises(ValueError, match=r"column of shape \(40, 1\) meets a vector.*1,600 terms.*ravel"):
        build(CLEAN | {column: CLEAN[column][:, None]})


def test_a_column_from_a_product_is_refused_too():
    with pytest.raises(ValueError, match="meets a vector"):
        value(lambda u, x: jnp.mean((x[:, None] @ u - x) ** 2), np.ones((1, 1)), Y)


def test_pairs_that_are_meant_are_not_refused():
    x = np.arange(3.0)
    assert value(lambda u: jnp.sum((u[:, None] - u) ** 2), x) == 12
    assert value(lambda u, p: jnp.sum(u[0] * (p - p.T) ** 2), x + 1, x[:, None]) == 12
    assert value(lambda u, p: jnp.sum((p - u) ** 2 @ u), x, x[:, None]) == 12


@dataclasses.dataclass(slots=True)
class Data:
    y: object


@pytest.mark.parametrize("kind", [Data, types.SimpleNamespace])
def test_a_stack_inside_an_object_that_is_no_pytree_is_refused(kind):
    problem = oc.OptimizationProblem(lambda u, p: jnp.mean((u - p.y) ** 2), 0.0, kind(y=Y))
    call = {"solver": PlainDescent(0.5), "u0": np.zeros(3), "maxiters": 1}
    with pytest.raises(ValueError, match=r"^p is a .*no pytree.*register_dataclass"):
        oc.solve_batch(problem, p=kind(y=np.stack([Y] * 3)), **call)
    assert_allclose(oc.solve_batch(problem, p=kind(y=2 * Y), **call).u, [2 * Y.mean()] * 3)


def test_masked_points_are_left_out_of_curve_fit_and_refused_in_residuals():
    spoilt = np.ma.masked_greater(np.where(STEPS % 9 == 4, 1e3, Y), 100)
    calls = [(STEPS, spoilt, None), (np.ma.array(STEPS, mask=spoilt.mask), spoilt.data, np.eye(40))]
    for x, y, sigma in [*calls, (STEPS, spoilt.data, 1 + 0 * spoilt)]:
        assert_allclose(ours.curve_fit(lambda x, a, b: a + b * x, x, y, sigma=sigma)[0], [2, 0.5])
    with pytest.raises(TypeError, match=r"masked array.*x\[~y\.mask\]"):
        ours.least_squares(lambda u, x, y: u[0] + u[1] * x - y, [0, 0], args=(STEPS, spoilt))
