"""One small fit, through every way in and in every form: the clean answer, or a refusal that names it."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile import scipy as ours

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")

POINTS, START = 6, np.array([1.0, 2.0])


def table(array):
    return (pd.Series if array.ndim == 1 else pd.DataFrame)(array)


def mapped(array, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def typed(code):
    """Booleans have no other width."""
    return lambda a: a if a.dtype == bool else a.astype(code)


def nullable(name):
    return lambda a: table(a).astype("boolean" if a.dtype == bool else name)


FORMS = {
    **{code: typed(code) for code in ("u1", "i2", ">i2", "i4", "i8", "u8", "f2", "f4", ">f4", ">f8", "g")},
    "strided": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "objects": lambda a: a.astype(object),
    "list": lambda a: a.tolist(),
    "pandas": table,
    "pandas of another index": lambda a: table(a).set_axis(range(50, 50 + len(a))),
    "Int64": nullable("Int64"),
    "UInt8": nullable("UInt8"),
    "Float64": nullable("Float64"),
    "xarray": xr.DataArray,
    "nothing masked": lambda a: np.ma.array(a, mask=False),
}


def model(x, a, b):
    """In the narrow types, `-x` and `x**2` wrap or round."""
    return a * -x + b * x**2 / 100


def residual(u, p):
    return model(p["x"], *u) - p["y"]


def loss(u, p):
    return jnp.sum(residual(u, p) ** 2)


def fit(x, y, u0=START, **arguments):
    return oc.LeastSquaresProblem(residual, u0, {"x": x, "y": y}, dtype=float, **arguments)


def trained(p):
    return oc.solve(oc.OptimizationProblem(loss, START, p), oc.GradientDescent(1e-6), epochs=2).u


def stepped(form, x, y):
    run = oc.init(oc.OptimizationProblem(loss, START, {"x": x, "y": y}), oc.GradientDescent(1e-6))
    run.step(2, p={"x": form(x), "y": form(y)})
    return run.solution().u


def twice(array):
    return np.stack([array, array])


def stationarity(u, x, y):
    return jnp.stack([jnp.sum((model(x, *u) - y) * column) for column in (x, x**2)])


# Each has the name that a refusal must give, and whether it reaches the plain least-squares answer.
WAYS = {
    "p": ("p.x", True, lambda f, x, y: oc.solve(fit(f(x), f(y))).u),
    "remake": ("p.x", True, lambda f, x, y: oc.solve(fit(y, x).remake(p={"x": f(x), "y": f(y)})).u),
    "u0": ("u0", True, lambda f, x, y: oc.solve(fit(x, y, f(START))).u),
    "bounds": ("lb", False, lambda f, x, y: oc.solve(fit(x, y, lb=f(START), ub=f(START + 3))).u),
    "fixed": ("fixed", False, lambda f, x, y: oc.solve(fit(x, y, fixed=f(START > 1))).u),
    "mask": ("mask", False, lambda f, x, y: oc.solve(fit(x, y, mask=f(x > x.min()))).u),
    "batch": ("p.x", True, lambda f, x, y: oc.solve_batch(fit(x, y), p={"x": f(twice(x)), "y": f(y)}).u[1]),
    "batch of starts": ("u0", True, lambda f, x, y: oc.solve_batch(fit(x, y), u0=f(twice(START))).u[1]),
    "batch of boxes": ("lb", False, lambda f, x, y: oc.solve_batch(fit(x, y), lb=f(twice(START))).u[1]),
    "batch of masks": (
        "mask", False, lambda f, x, y: oc.solve_batch(fit(x, y), mask=f(twice(x > x.min()))).u[1]
    ),
    "Minibatches": ("data.x", False, lambda f, x, y: trained(oc.Minibatches({"x": f(x), "y": f(y)}, 3))),
    "Stream": ("batches.x", False, lambda f, x, y: trained(oc.Stream([{"x": f(x), "y": f(y)}] * 2))),
    "step": ("p.x", False, stepped),
    "derivatives": ("u", False, lambda f, x, y: oc.derivatives(fit(x, y)).grad(f(START))),
    "curve_fit": ("p0", True, lambda f, x, y: ours.curve_fit(model, f(x), f(y), f(START))[0]),
    "least_squares": (
        "x0", True,
        lambda f, x, y: ours.least_squares(lambda u, x, y: model(x, *u) - y, f(START), args=(f(x), f(y))).x,
    ),
    "minimize": (
        "x0", True, lambda f, x, y: ours.minimize(loss, f(START), args=({"x": f(x), "y": f(y)},)).x
    ),
    "root": ("x0", True, lambda f, x, y: ours.root(stationarity, f(START), args=(f(x), f(y))).x),
}  # fmt: skip
QUICK = ("u0", "curve_fit")  # most of the others trace a program for each type
HALF_PRECISION = ("p", "remake", "u0", "batch", "Minibatches", "Stream", "curve_fit")  # each is a compilation
COLUMN = st.lists(st.integers(1, 250), min_size=POINTS, max_size=POINTS, unique=True).map(
    lambda values: np.array(values, float)
)


@pytest.mark.parametrize("way", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in WAYS])
@pytest.mark.filterwarnings("error::UserWarning")  # as of a fall back to SciPy
@settings(max_examples=3)
@given(x=COLUMN, y=COLUMN)
def test_every_form_gives_the_clean_answer(way, tmp_path_factory, x, y):
    (_, is_plain, solve), folder = WAYS[way], tmp_path_factory.mktemp("maps")
    x = x + (250 - x.max())  # so that it wraps, whatever was drawn
    clean = solve(lambda a: a, x, y)
    if is_plain:
        best = np.linalg.lstsq(np.column_stack([-x, x**2 / 100]), y)[0]
        assert_allclose(clean, best, atol=1e-6 * np.abs(best).max())
    for name, form in (FORMS | {"memory map": lambda a: mapped(a, folder)}).items():
        needs_xla = name == "f2"  # the interpreter has no rules for it
        if needs_xla and way not in HALF_PRECISION:
            continue
        with pytest.MonkeyPatch.context() as patch:
            if needs_xla:
                patch.setenv("OPTCOMPILE_COMPILE", "always")
            found = solve(form, x, y)
        # `float32` data keep their type, so what is computed from them alone has its rounding.
        assert_allclose(found, clean, atol=1e-4 * np.abs(clean).max(), err_msg=name)


def hidden(array):
    return np.ma.array(array, mask=np.arange(array.size).reshape(array.shape) == 0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("form", "remedy"),
    [
        (hidden, r"masked array.*mask=~y\.mask"),
        (lambda a: list(hidden(a)), r"masked array.*mask=~y\.mask"),
        (lambda a: a.astype(int).astype("datetime64[s]"), "must hold numbers.*seconds"),
    ],
    ids=["masked", "masked rows", "dates"],
)
def test_what_has_no_clean_answer_is_refused_by_name(way, form, remedy):
    (name, _, solve), x = WAYS[way], np.arange(1.0, POINTS + 1)
    with pytest.raises(TypeError, match=f"^{name} .*{remedy}"):
        solve(form, x, x)
