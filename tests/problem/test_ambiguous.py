"""An input that could mean two things is refused, and its plain neighbours are taken."""

import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optcompile as oc
from optcompile.batch.arguments import read_batch
from optcompile.scipy import curve_fit

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")

X = pd.Series([1.0, 2.0, 4.0, 8.0], index=[10, 11, 12, 13])
Y = 3 * X + [0.1, -0.2, 0.3, -0.1]
SIGMA = X / 10
SLOPE = np.sum(X * Y / SIGMA**2) / np.sum(X**2 / SIGMA**2)


def line(u, x):
    return u * x


def misfit(u, p):
    return u * p["x"] - p["y"]


CURVE = oc.CurveFitProblem(line, 1.0, X, Y, sigma=SIGMA)


# Labels


@pytest.mark.parametrize(
    "call",
    [
        lambda: oc.CurveFitProblem(line, 1.0, X, Y[::-1]),
        lambda: oc.CurveFitProblem(line, 1.0, X, Y, sigma=SIGMA[::-1]),
        lambda: oc.CurveFitProblem(line, 1.0, X, Y, mask=Y[::-1] > 4),
        lambda: oc.CurveFitProblem(lambda u, x: u * x[0], 1.0, (X, X), Y[::-1]),
        lambda: oc.CurveFitProblem(line, 1.0, X.drop(11), Y.drop(12)),
        lambda: oc.CurveFitProblem(line, 1.0, xr.DataArray(X), xr.DataArray(Y[::-1])),
        lambda: CURVE.remake(y=Y[::-1]),
        lambda: pickle.loads(pickle.dumps(CURVE)).remake(sigma=SIGMA[::-1]),
        lambda: oc.solve_batch(CURVE, y=[Y[::-1]] * 2),
        lambda: oc.LeastSquaresProblem(misfit, 1.0, {"x": X, "y": Y[::-1]}),
        lambda: oc.LeastSquaresProblem(misfit, 1.0, pd.DataFrame({"x": X, "y": Y}), mask=Y[::-1] > 4),
        lambda: oc.Minibatches((X, Y[::-1]), 2),
        lambda: oc.OptimizationProblem(jnp.sum, np.zeros(4), lb=X, ub=Y[::-1]),
        lambda: curve_fit(line, X, Y[::-1]),
    ],
)
def test_labels_that_disagree_with_positions_are_refused(call):
    with pytest.raises(ValueError, match=r"share labels.*reindex_like.*to_numpy"):
        call()


def test_labels_that_agree_or_have_nothing_in_common_go_by_position():
    assert_allclose(oc.solve(CURVE.remake(x=X[::-1], y=Y[::-1], sigma=SIGMA[::-1])).u, SLOPE)
    assert_array_equal(CURVE.remake(y=Y.reset_index(drop=True)).y, Y)
    assert_allclose(curve_fit(line, X[:-1], X[1:])[0], 2)  # a lag, as SciPy takes it


def test_the_errors_of_an_image_are_matched_to_its_axes():
    image = xr.DataArray([[1.0, 2.0], [3.0, 4.0]], dims=("row", "column"))
    assert_array_equal(oc.CurveFitProblem(lambda u, x: u, 1.0, None, image, sigma=image.T).sigma, image)


# Units


@dataclasses.dataclass(frozen=True)
class Unit:
    """As much of Astropy's as matters here."""

    name: str
    dimension: str

    def is_equivalent(self, other):
        return self.dimension == other.dimension


class Quantity(np.ndarray):
    unit = None


def measured(values, name, dimension="flux"):
    quantity = np.array(values).view(Quantity)
    quantity.unit = Unit(name, dimension)
    return quantity


FLUX, ERROR = measured(Y, "Jy"), measured(1000 * SIGMA, "mJy")


@pytest.mark.parametrize(
    "call",
    [
        lambda: CURVE.remake(y=FLUX, sigma=ERROR),
        lambda: CURVE.remake(y=FLUX).remake(sigma=measured(SIGMA, "%", "none")),
        lambda: oc.solve_batch(CURVE.remake(sigma=ERROR), y=measured([Y, Y], "Jy")),
        lambda: oc.LeastSquaresProblem(misfit, 1.0, {"x": ERROR, "y": FLUX}),
        lambda: oc.OptimizationProblem(jnp.sum, FLUX, lb=ERROR),
        lambda: curve_fit(line, X, FLUX, sigma=ERROR),
    ],
)
def test_two_units_for_one_quantity_are_refused(call):
    with pytest.raises(ValueError, match="Give them one unit"):
        call()


def test_units_that_agree_are_dropped():
    time = measured(X, "s", "time")
    assert_allclose(oc.solve(CURVE.remake(x=time, y=FLUX, sigma=measured(SIGMA, "Jy"))).u, SLOPE)
    assert_array_equal(oc.LeastSquaresProblem(misfit, 1.0, {"x": time, "y": FLUX}).p["y"], Y)


# Complex numbers


def test_a_complex_model_needs_complex_data_and_so_do_complex_errors():
    with pytest.raises(TypeError, match=r"complex, but y is real.*y \+ 0j"):
        CURVE.remake(model=lambda u, x: jnp.exp(1j * u * x))
    with pytest.raises(TypeError, match="sigma is complex, but y is real"):
        CURVE.remake(sigma=SIGMA * (1 + 1j))
    assert_allclose(oc.solve(CURVE.remake(u0=1j, y=Y + 0j)).u, SLOPE)


# Counts that coincide

FOUR = np.outer([1.0, 2, 3, 4], Y)
VECTOR = oc.LeastSquaresProblem(lambda u, p: u - p, np.zeros(4), Y)


@pytest.mark.parametrize(
    "call",
    [
        lambda: oc.solve_batch(CURVE, y=FOUR, sigma=[1, 2, 3, 4]),
        lambda: oc.solve_batch(CURVE, y=FOUR, mask=Y > 4),
        lambda: oc.solve_batch(VECTOR, p=FOUR, lb=[1, 2, 3, 4]),
    ],
)
def test_an_array_for_each_fit_or_for_each_point_is_refused(call):
    with pytest.raises(ValueError, match=r"could be shared by all fits.*\[\.\.\., None\], \(4, 4\)"):
        call()


def test_counts_may_coincide_where_the_meaning_is_plain():
    for_each_fit = np.broadcast_to(SIGMA.to_numpy()[..., None], (4, 4))
    assert len(read_batch(CURVE, y=FOUR, sigma=for_each_fit).stacks) == 2
    assert len(read_batch(CURVE, y=FOUR, sigma=np.ones(4)).stacks) == 1
    assert len(read_batch(VECTOR.remake(lb=X), p=FOUR, ub=99).stacks) == 1


# Fixed and tied unknowns, and their bounds

HELD = oc.OptimizationProblem(lambda u: (u["a"] - u["b"]) ** 2, {"b": 3.0, "a": 2.0}, fixed="a", lb=1)


@pytest.mark.parametrize(
    "call",
    [
        lambda: HELD.remake(u0={"b": 3.0, "a": -1.0}),
        lambda: HELD.remake(u0={"b": np.array(3.0), "a": np.array(-1.0)}),
        lambda: HELD.remake(ub=1.5),
        lambda: HELD.remake(lb=2.5, fixed=None).remake(fixed="a"),
        lambda: oc.solve_batch(HELD, u0={"b": 3.0, "a": np.array([2.0, -1.0])}),
        lambda: oc.solve_batch(HELD, lb=np.array([1.0, 2.5])),
    ],
)
def test_an_unknown_cannot_be_fixed_outside_its_bounds(call):
    with pytest.raises(ValueError, match=r"fixed holds a at .* outside its bounds.*\{'a': None\}"):
        call()


def test_an_unknown_can_be_fixed_on_its_bound_or_at_each_fits_own_value():
    assert HELD.remake(u0={"b": 3.0, "a": 0.7}, lb=0.7, dtype="float32").fixed == "a"
    starts = np.array([5.0, 7.0])
    fits = oc.solve_batch(
        HELD, oc.GradientDescent(0.5), u0={"b": 0.0, "a": starts}, lb=starts - 1, maxiters=1
    )
    assert_array_equal([fits.u["a"], fits.u["b"]], [starts, starts])


def test_the_bounds_of_a_tied_unknown_cannot_vary():
    tied = HELD.remake(u0={"b": 3.0, "a": -1.0}, fixed=None, tied={"a": lambda u: 2 * u["b"]})
    assert read_batch(tied, lb={"a": 0, "b": np.array([1.0, 2.0])}).shape == (2,)
    with pytest.raises(ValueError, match="bounds of a tied unknown cannot vary"):
        oc.solve_batch(tied, lb=np.array([1.0, 2.0]))
