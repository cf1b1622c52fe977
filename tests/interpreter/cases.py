"""Small functions that together reach every rule of the interpreter, and the inputs to run them on."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.experimental.ode import odeint
from jax.scipy import linalg, ndimage, signal, special, stats

# The names in `jax.lax` of the primitives that only the newer JAX has.
NEWER_UNARY = "sinpi cospi tanpi asinpi acospi atanpi log2 exp2m1 log2p1 one_minus_square".split()  # noqa: SIM905
NEWER = [*NEWER_UNARY, "atan2pi", "fmuladd", "polynomial"]


def everywhere(*_):
    return True


class Case(NamedTuple):
    """An elementwise function.

    Attributes:
        kinds: Of the types that it takes, in NumPy's letters.
        where: The inputs at which XLA's result is one to be matched.
        absolute: Whether its error is relative to one, where the result is smaller.
        signed_zeros: Whether the sign of a real zero is defined.
    """

    function: Callable
    kinds: str
    where: Callable = everywhere
    absolute: bool = False
    signed_zeros: bool = True


class Group(NamedTuple):
    """Functions of the same arrays, which XLA compiles together.

    Attributes:
        arguments: Called as `arguments(draw)` with a `Draw`.
        fillings: The methods of `Draw` that are each run for every seed.
    """

    arguments: Callable
    dtypes: str
    fillings: str
    functions: dict[str, Callable]


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1, 100, info.max - 1, info.max]
        negative = [-1, -2, -7, -info.bits, info.min + 1, info.min] if info.min else [info.max // 2 + 1]
        return np.array(values + negative, dtype)
    if dtype.kind == "c":  # XLA's complex arithmetic with infinities follows no standard
        parts = [0, 0.5, -0.75, 1, -1, 2.5, -3]
        return np.array([complex(real, imag) for real in parts for imag in parts], dtype)
    info = np.finfo(dtype)
    extremes = [0, info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan]
    near_edges = [info.eps, 0.5 - info.eps / 4, 1 - info.eps, 1 + info.eps, 1 / info.eps + 1]
    ordinary = [1e-10, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 10.25, 30, 100, 128, 256, 1000, 2.0**31, 2.0**32, 2.0**63]
    values = np.array(extremes + near_edges + ordinary, dtype)
    return np.concatenate([values, -values])


def from_lax(names, kinds, **options):
    return {name: Case(getattr(lax, name), kinds, **options) for name in names.split() if hasattr(lax, name)}


def converted(dtype):
    return Case(lambda x: lax.convert_element_type(x, dtype), "biufc")


def iterated(function):
    """XLA sums these until they converge, which at huge arguments takes minutes."""
    return lambda *xs: function(*(jnp.where(jnp.isfinite(x), jnp.clip(x, -30, 30), x) for x in xs))


def distribution(function):
    """XLA's error in the tails is not relative to the result."""
    return Case(iterated(function), "f", usual_shape, absolute=True)


def away_from_poles(x):
    """Near one below zero, XLA or SciPy loses every digit. At zero, JAX's versions differ."""
    near_pole = (x < np.finfo(x.dtype).smallest_normal) & (abs(x - np.rint(x)) < 0.01)
    return ~(near_pole | (x < -1000))


def within_polygamma_domain(x):
    """Below zero, XLA's series is too short. At zero it may have NaN, and far out its terms underflow."""
    return ~((x < np.finfo(x.dtype).smallest_normal) | (x > 1e9))


def usual_shape(a, x):
    """With a shape parameter near zero, XLA loses every digit. At infinity, it may have NaN for the limit."""
    return ~(abs(a) < 0.01) & (a != np.inf)


def within_zeta_domain(s, q):
    """Outside it, XLA and SciPy choose differently between NaN and an infinity."""
    off_pole = (s == 1) | (s > 1.01)  # in between, XLA loses every digit
    off_tail = s * np.log(q) < 60  # beyond, its terms underflow
    return off_pole & off_tail & (q >= np.finfo(q.dtype).smallest_normal) & np.isfinite(s + q)


def bits_of(x):
    return lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}")


UNARY = {
    **from_lax("neg sign square", "iufc"),
    **from_lax("abs", "ifc"),
    **from_lax("bitwise_not", "biu"),
    **from_lax("real imag", "c"),
    **from_lax("conj", "fc"),
    **from_lax("floor ceil is_finite cbrt round", "f"),
    **from_lax("sqrt rsqrt exp exp2 expm1 log log1p logistic", "fc"),
    **from_lax("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", "fc"),
    **from_lax(" ".join(NEWER_UNARY), "f"),
    **from_lax("erf erfc bessel_i0e", "f"),
    **from_lax("erf_inv bessel_i1e", "f", signed_zeros=False),  # SciPy's have 0 at -0
    **from_lax("lgamma", "f", absolute=True),
    **from_lax("digamma", "f", where=away_from_poles, absolute=True),
    "round to even": Case(jnp.rint, "f"),
    **{f"power {n}": Case(functools.partial(lax.integer_pow, y=n), "iufc") for n in (0, 1, 2, 5)},
    **{f"power {n}": Case(functools.partial(lax.integer_pow, y=n), "fc") for n in (-1, -3)},
    **{f"to {name}": converted(name) for name in ("bool", "i1", "i4", "i8", "u1", "u4", "u8", "f4", "c16")},
    "bits": Case(bits_of, "iuf"),
    "signbit": Case(jnp.signbit, "f"),
    "full precision": Case(lambda x: lax.reduce_precision(x, 11, 52), "f"),
    "trigamma": Case(lambda x: special.polygamma(1, x), "f", within_polygamma_domain),
    "tetragamma": Case(lambda x: special.polygamma(2, x), "f", within_polygamma_domain),
    "polygamma 0": Case(lambda x: special.polygamma(0, x), "f", away_from_poles, absolute=True),
}

BINARY = {
    **from_lax("add sub mul div", "iufc"),
    **from_lax("rem", "iuf"),
    **from_lax("eq ne", "biufc"),
    **from_lax("lt le gt ge", "biuf"),
    **from_lax("max min", "biufc", signed_zeros=False),  # the processor chooses between 0 and -0
    **from_lax("bitwise_and bitwise_or bitwise_xor", "biu"),
    **from_lax("shift_left shift_right_logical shift_right_arithmetic", "iu"),
    # XLA has NaN for zero to a complex power.
    "pow": Case(lax.pow, "fc", lambda x, y: (x != 0) | (y.imag == 0)),
    **from_lax("atan2 atan2pi complex nextafter", "f"),
    "igamma": distribution(lax.igamma),
    "igammac": distribution(lax.igammac),
    "zeta": Case(iterated(lax.zeta), "f", within_zeta_domain),
    "integer exponent": Case(lambda x, y: lax.pow(x, jnp.clip(y, -5, 5).astype("i4")), "f"),
    "wide product": Case(lambda x, y: lax.mul(x, y, out_dtype="i8"), "i"),
    "floor division": Case(jnp.divmod, "iu"),
    "where": Case(lambda x, y: jnp.where(x == 1, x, y), "biufc"),
    "select": Case(lambda x, y: lax.select_n((x > 0).astype("i4") + (y > 0), x, y, ~x), "iu"),
    "clamp": Case(lambda x, y: lax.clamp(y, x, jnp.full_like(x, 2)), "iuf", signed_zeros=False),
    "beta in a": distribution(lambda a, x: lax.betainc(a, jnp.full_like(a, 2.5), x)),
    "beta in b": distribution(lambda b, x: lax.betainc(jnp.full_like(b, 0.5), b, x)),
}

# XLA or the C library reads the bits of a subnormal argument for these, where all else takes it for zero.
READING_BITS = {"bits", "atan2", "cbrt", "log2", "nextafter", "pow"}


class Draw:
    """Seeded arrays. Calling it with a shape gives one in the chosen filling."""

    def __init__(self, seed, dtype, filling):
        self.rng = np.random.default_rng(seed)
        self.dtype = dtype
        self._fill = getattr(self, filling)

    def __call__(self, *shape):
        return np.asarray(self._fill(shape)).astype(self.dtype)

    def ordinary(self, shape):
        if self.dtype.kind in "biu":
            return (
                self.rng.integers(0, 2, shape) if self.dtype.kind == "b" else self.rng.integers(-9, 9, shape)
            )
        real, imag = self.rng.normal(size=(2, *shape))
        return real + 1j * imag if self.dtype.kind == "c" else real

    def tied(self, shape):
        real, imag = self.rng.integers(-1, 2, (2, *shape))
        return real + 1j * imag if self.dtype.kind == "c" else real

    def extreme(self, shape):
        return self.rng.choice(edges(self.dtype), shape)

    def not_finite(self, shape):
        """Without huge numbers, whose sums overflow or not by their order."""
        if self.dtype.kind != "f":  # complex edges are finite, and integers wrap in any order
            return self.extreme(shape)
        odd = self.rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan], shape)
        return np.where(self.rng.random(shape) < 0.2, odd, self.ordinary(shape))

    def conditioned(self, shape):
        """Matrices with singular values from 1 to 3, well apart."""
        left, _, right = np.linalg.svd(self.ordinary(shape), full_matrices=False)
        return left * np.linspace(1, 3, min(shape[-2:])) @ right

    def singular(self, shape):
        """Exactly so, in any order of elimination."""
        matrices = self.conditioned(shape)
        matrices[..., -1, :] = 0
        matrices[..., -1] = 0
        return matrices

    def one_nan(self, shape):
        matrices = self.conditioned(shape)
        matrices[0, 0, 0] = np.nan
        return matrices

    def zero(self, shape):
        return np.zeros(shape)

    def nan(self, shape):
        return np.full(shape, np.nan)

    def indices(self, *shape, dtype="i4"):
        """Repeated, negative, past the end, and at the limits of their type."""
        info = np.iinfo(dtype)
        values = [x for x in (*range(-7, 8), 0, 1, 1, 2, 2, 3, info.min, info.max) if x >= info.min]
        return self.rng.choice(np.array(values, dtype), shape)


def derivatives(function):
    """The value, and the derivatives in both modes with respect to the inexact arguments."""

    def differentiated(*arguments):
        def of_inexact(inexact):
            return function(*(inexact.get(place, x) for place, x in enumerate(arguments)))

        inexact = {place: x for place, x in enumerate(arguments) if x.dtype.kind in "fc"}
        value, pull_back = jax.vjp(of_inexact, inexact)
        direction = jax.tree.map(jnp.cos, inexact)
        return jax.jvp(of_inexact, [inexact], [direction]), pull_back(value)

    return differentiated


def with_derivatives(functions):
    return {name: derivatives(function) for name, function in functions.items()}


def in_modes(functions):
    return {
        f"{name}, {mode}": functools.partial(function, mode=mode)
        for name, function in functions.items()
        for mode in ("clip", "fill", "promise_in_bounds")
    }


def scattered(method):
    return lambda x, i, u, mode: getattr(x.at[i], method)(u, mode=mode)


def gathered_windows(x, i, u, mode):
    numbers = lax.GatherDimensionNumbers(offset_dims=(0, 2), collapsed_slice_dims=(), start_index_map=(1, 0))
    return lax.gather(x, i.reshape(3, 2), numbers, (2, 3), mode=mode)


def scattered_windows(x, i, u, mode):
    numbers = lax.ScatterDimensionNumbers((0, 2), (), (1, 0))
    return lax.scatter_add(x, i.reshape(3, 2), u.reshape(2, 3, 4)[..., :3], numbers, mode=mode)


MOVES = {
    "iota": lambda x, i: lax.broadcasted_iota(jnp.promote_types(x.dtype, "u1"), (2, 3), 1),
    "broadcast": lambda x, i: lax.broadcast_in_dim(x[:, :1], (2, 5, 3, 4), (0, 2, 3)),
    "reshape": lambda x, i: (x.reshape(4, 6), lax.reshape(x, (24,), (2, 0, 1)), x[:1, :1, :1].reshape(())),
    "transpose": lambda x, i: (x.transpose(1, 2, 0), jnp.flip(x, (0, 2))),
    "tile": lambda x, i: jnp.tile(x, (2, 1, 2)),
    "pad": lambda x, i: lax.pad(x, x[0, 0, 0], [(1, 2, 1), (-1, 1, 0), (2, -3, 2)]),
    "pad past the array": lambda x, i: lax.pad(x, x[0, 0, 0], [(-3, 4, 0), (5, -4, 0), (0, 0, 0)]),
    "pad nothing": lambda x, i: lax.pad(x[:0], x[0, 0, 0], [(1, 1, 2), (0, 0, 0), (0, 0, 0)]),
    "concatenate": lambda x, i: jnp.concatenate([x, x[:, :0], x[:, :1]], 1),
    "split": lambda x, i: jnp.split(x, [1, 1, 3], 2),
    "stack": lambda x, i: (lax.stack([x, x[::-1]], 2), lax.stack([x[0, 0, 0], x[1, 1, 1]])),
    "unstack": lambda x, i: (lax.unstack(x, 1), lax.unstack(x[0, 0])),
    "slice": lambda x, i: (lax.slice(x, (0, 1, 0), (2, 3, 4), (1, 1, 3)), x[1, 2, 3], x[:, 2:2]),
    "dynamic slice": lambda x, i: (lax.dynamic_slice(x, i, (1, 2, 2)), x[i[0], i[1], i[2]]),
    "dynamic update": lambda x, i: lax.dynamic_update_slice(x, x[:1, 1:, 2:], i),
    "update nothing": lambda x, i: lax.dynamic_update_slice(x, x[:0], i),
    "scalar update": lambda x, i: x[0, 0, 0].at[()].set(x[1, 1, 1]),
    "fill": lambda x, i: x.at[i].get(mode="fill"),
    "take from nothing": lambda x, i: (x[:0].at[i[:0]].get(), x.at[i[:0]].set(x[:0])),
    "device put": lambda x, i: jax.device_put((x, i)),
    "empty": lambda x, i: lax.empty((2,), x.dtype).at[i[:1] * 0].set(x[0, 0, 0])[0],
    "select by a scalar": lambda x, i: lax.select(i[0] > 0, x, x[::-1]),
}

GATHERS = in_modes(
    {
        "rows": lambda x, i, u, mode: x.at[i].get(mode=mode),
        "elements": lambda x, i, u, mode: x.at[i[:2, None], i].get(mode=mode, fill_value=7),
        "windows": gathered_windows,
        "set": scattered("set"),
        "add": scattered("add"),
        "add windows": scattered_windows,
    }
)

SCATTERS = {
    **{method: functools.partial(scattered(method), mode="drop") for method in ("subtract", "multiply")},
    **{method: functools.partial(scattered(method), mode="clip") for method in ("min", "max")},
    "one element": lambda x, i, u: x.at[i[0], i[1]].add(u[0, 0]),
    "segments": lambda x, i, u: jax.ops.segment_sum(u, i, 3),
}

BATCHED_INDEXING = {
    "gather": lambda x, i, u: jax.vmap(lambda x, i: x[i], (1, 1))(x, i[:4] + i[2:, None]),
    "take along": lambda x, i, u: jnp.take_along_axis(u, i[:, None], 1, fill_value=0),
    "slices": lambda x, i, u: jax.vmap(lambda row, i: lax.dynamic_slice(row, [i], [2]))(u, i),
    "updates": lambda x, i, u: jax.vmap(lambda row, i: lax.dynamic_update_slice(row, x[0, :2], [i]))(u, i),
    "add": lambda x, i, u: jax.vmap(lambda i, u: x.at[i, 1:].add(u[1:]), out_axes=2)(i, u),
    "set": lambda x, i, u: x.at[i].set(u),
    "max": lambda x, i, u: x.at[i].max(u),
    "sort": lambda x, i, u: jnp.sort(u, 0),
    "median": lambda x, i, u: jnp.median(u, 0),
    "top k": lambda x, i, u: lax.top_k(x, 2)[0],
    "interp": lambda x, i, u: jnp.interp(u, jnp.arange(5) - 2 + jnp.tanh(x[:, 0]) / 4, x[:, 1]),
    "coordinates": lambda x, i, u: ndimage.map_coordinates(x, [u[0], u[1]], order=1),
    "cumulative": lambda x, i, u: jnp.cumsum(x, 1) + jnp.cumprod(x, 0),
    "pad": lambda x, i, u: jnp.pad(x[::2], 2, "reflect"),
}

SUMS = {
    "sum": lambda x: (x.sum(), lax.reduce_sum(x, (0,)), x[:0].sum(0), lax.reduce_sum(x, ())),
    "product": lambda x: (lax.reduce_prod(x, (1,)), x[:0].prod()),
    "cumsum": lambda x: (lax.cumsum(x, 1), lax.cumsum(x, 0, reverse=True)),
    "cumprod": lambda x: lax.cumprod(x, 1, reverse=True),
    "window": lambda x: lax.reduce_window(
        x, x.dtype.type(0), lax.add, (2, 2), (1, 2), "SAME", (2, 1), (1, 2)
    ),
    "joint": lambda x: lax.reduce((x, x), (x.dtype.type(0), x.dtype.type(1)), sum_and_product, (0,)),
    "dot": lambda x: (x @ x.T, x[0] @ x[1], x[:, :0] @ x[:, :0].T),
}


def sum_and_product(left, right):
    return left[0] + right[0], left[1] * right[1]


def window_extreme(x, combine, end):
    """The identity is `end`: 0 for the least value of the type, 1 for the greatest."""
    ends = (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return lax.reduce_window(x, x.dtype.type(ends[end]), combine, (2, 3), (2, 1), [(1, 0), (-1, 2)])


ORDERS = {
    "extremes": lambda x: (x.max(), x.min(1), x[:0].max(0, initial=x[0, 0])),
    "places": lambda x: (jnp.argmax(x, 1), jnp.argmin(x, 0), jnp.argmax(x)),
    "sort": lambda x: (jnp.sort(x, 0), jnp.argsort(x), jnp.argsort(x, descending=True)),
    "two keys": lambda x: lax.sort((x[0], x[1], jnp.arange(5)), num_keys=2),
}

REAL_ORDERS = {
    "cumulative": lambda x: (lax.cummax(x, 1), lax.cummin(x, 0, reverse=True)),
    "windows": lambda x: (window_extreme(x, lax.max, 0), window_extreme(x, lax.min, 1)),
    "search": lambda x: [
        jnp.searchsorted(jnp.sort(x[0]), x, side, method=method)
        for side, method in [("left", "scan"), ("right", "compare_all")]
    ],
}

# It is given no subnormal numbers, which XLA orders by their bits.
TOP_K = {"top k": lambda x: (lax.top_k(x, 3), lax.top_k(x, 2, axis=0), lax.top_k(x, 0))}

COMPLEX_ORDERS = {"extremes": ORDERS["extremes"], "sort": ORDERS["sort"], "search": REAL_ORDERS["search"]}

BITWISE = {
    "reductions": lambda x: (lax.reduce_and(x, (0,)), lax.reduce_or(x, (1,)), lax.reduce_xor(x, (0, 1))),
    "of nothing": lambda x: (lax.reduce_and(x[:0], (0,)), lax.reduce_or(x[:0], (0,))),
    "dot": lambda x: x @ x.T,
    "scatter": lambda x: x[0].at[np.array([0, 0, 2, 2, 1])].max(x[1]),
}

WIDTHS = {
    "narrower": lambda x: lax.bitcast_convert_type(x.T, "u1"),
    "wider": lambda x: lax.bitcast_convert_type(x[:2].T, "u8"),
    "wide dot": lambda x: jnp.dot(x, x.T, preferred_element_type="i8"),
}


def convolved(x, k, **options):
    return lax.conv_general_dilated(x, k, **{"window_strides": (1, 1), "padding": "SAME"} | options)


PRODUCTS = {
    "convolve": lambda x, k: jnp.convolve(x[0, 0, 0], k[0, 0, 0]),
    "convolve 2d": lambda x, k: signal.convolve2d(x[0, 0], k[0, 0], "same"),
    "strides": lambda x, k: convolved(x[:, :2], k, window_strides=(2, 1), rhs_dilation=(1, 2)),
    "dilated": lambda x, k: convolved(x[:, :2], k, padding=[(-1, 2), (1, 0)], lhs_dilation=(2, 1)),
    "feature groups": lambda x, k: convolved(x, k, feature_group_count=2),
    "batch groups": lambda x, k: convolved(x[:, :2], k, batch_group_count=2),
    "layout": lambda x, k: convolved(x, k, dimension_numbers=("CHWN", "OIWH", "HNCW")),
    "vmap": lambda x, k: jax.vmap(jnp.correlate)(x[0, 0, :2], k[0, 0]),
    "einsum": lambda x, k: jnp.einsum("abcd,baef->fcab", x, k),
    "outer": lambda x, k: jnp.einsum("a,b->ba", x[0, 0, 0], k[0, 0, 0]),
}

TRANSFORMS = {
    "fft": lambda x: (jnp.fft.fft(x, axis=0), jnp.fft.ifftn(x)),
    "rfft": lambda x: (jnp.fft.rfft(x.real), jax.vmap(jnp.fft.rfft2, 2)(x.real)),
    "irfft": lambda x: (jnp.fft.irfft(x), jnp.fft.irfft2(x, (3, 7))),
}


def hermitian(a):
    return a + a.conj().mT


def definite(a):
    return a @ a.conj().mT


def projectors(vectors):
    """What columns of unit length have that does not depend on their signs or phases."""
    return vectors[..., :, None, :] * vectors[..., None, :, :].conj()


def from_eigh(a, **options):
    vectors, values = lax.linalg.eigh(a, symmetrize_input=False, **options)
    return values, vectors * jnp.sin(values)[..., None, :] @ vectors.conj().mT


def from_svd(a, full_matrices):
    left, values, right = jnp.linalg.svd(a, full_matrices)
    rank = values.shape[-1]
    return values, left[..., :rank] * values[..., None, :] ** 2 @ right[..., :rank, :], definite(left)


def from_eig(a):
    """Sums over the eigenvalues, whose order is not defined."""
    values, left, right = lax.linalg.eig(a)
    weights = jnp.exp(values)[..., None, None, :]
    return [(projectors(vectors) * weights).sum(-1) for vectors in (left, right)]


def triangular(a, b, **options):
    return lax.linalg.triangular_solve(a + 4 * jnp.eye(3, dtype=a.dtype), b, **options)


def tridiagonal(a, b):
    return lax.linalg.tridiagonal_solve(a[:, 0].at[:, 0].set(0), a[:, 1] + 7, a[:, 2].at[:, -1].set(0), b)


FACTORISATIONS = {
    "cholesky": lambda a, b: jnp.linalg.cholesky(definite(a)),
    "indefinite cholesky": lambda a, b: jnp.linalg.cholesky(definite(a).at[0, 1, 1].set(-1)),
    "left triangular": lambda a, b: triangular(a, b, left_side=True, lower=True, conjugate_a=True),
    "right triangular": lambda a, b: triangular(a, b.mT, transpose_a=True, unit_diagonal=True),
    "adjoint triangular": lambda a, b: triangular(a, b, left_side=True, transpose_a=True, conjugate_a=True),
    "tridiagonal": tridiagonal,
    "qr": lambda a, b: (jnp.linalg.qr(b), jnp.linalg.qr(b, "complete"), jnp.linalg.qr(b.mT)),
    "pivoted qr": lambda a, b: linalg.qr(b, pivoting=True),
    "householder": lambda a, b: lax.linalg.householder_product(b, a[:, 0, :2]),
    "eigh": lambda a, b: (from_eigh(hermitian(a)), from_eigh(a, lower=False)),
    "eig": lambda a, b: (from_eig(a), jnp.exp(jnp.linalg.eigvals(a)).sum()),
    "svd": lambda a, b: (from_svd(b, True), from_svd(b.mT, False), jnp.linalg.svdvals(a)),
    "empty": lambda a, b: (
        jnp.linalg.qr(b[..., :0], "complete"),
        jnp.linalg.svd(b[..., :0]),
        lax.linalg.lu(b[..., :0]),
        jnp.linalg.cholesky(a[:0]),
    ),
}

# How far a NaN pivot spreads differs between XLA's versions, so `FAILURES` asks only whether it shows.
ELIMINATIONS = {
    "lu": lambda a, b: (lax.linalg.lu(a), lax.linalg.lu(b), lax.linalg.lu(b.mT)),
    "pivots": lambda a, b: lax.linalg.lu_pivots_to_permutation(lax.linalg.lu(a)[1], 4),
    "slogdet": lambda a, b: jnp.linalg.slogdet(a),
}

FAILURES = {
    "solve": lambda a, b: jnp.isfinite(jnp.linalg.solve(a, b)).all(),
    "triangular": lambda a, b: jnp.isfinite(linalg.solve_triangular(a, b)).all(),
    "tridiagonal": lambda a, b: jnp.isfinite(
        lax.linalg.tridiagonal_solve(*a.transpose(1, 0, 2) * 0, b)
    ).all(),
    "pinv": lambda a, b: jnp.linalg.pinv(a, 1e-4),
}

MATRIX_FUNCTIONS = {
    "solve": jnp.linalg.solve,
    "inv": lambda a, b: jnp.linalg.inv(a),
    "det": lambda a, b: jnp.linalg.slogdet(a)[1] + jnp.linalg.det(a),
    "cho_solve": lambda a, b: linalg.cho_solve(linalg.cho_factor(definite(a[0])), b[0]),
    "lstsq": lambda a, b: jnp.linalg.lstsq(b[0], a[0])[0],
    "pinv": lambda a, b: jnp.linalg.pinv(b),
    "expm": lambda a, b: linalg.expm(a[0]),
    "eigh": lambda a, b: jax.vmap(from_eigh)(definite(a)),
    "qr": lambda a, b: jnp.linalg.qr(b),
    "tridiagonal": tridiagonal,
}


def scanned(x, reverse=False):
    def step(carry, row):
        return jnp.sin(carry * x[0] + row), (carry.sum(), row)

    return lax.scan(step, x[1], x, reverse=reverse)


def halved_until_small(x):
    return lax.while_loop(lambda state: abs(state).max() > 0.1 + x[0] ** 2, lambda state: state / 2, x)


def switched(i, x):
    return lax.switch(i, [jnp.sin, jnp.cumsum, lambda x: x * x[0]], x)


def relaxed(x):
    return odeint(lambda y, t, target: jnp.sin(target) - y, x[0], jnp.arange(2.0), x[1]).sum()


def on_host(x):
    """In single precision, since the thread on which XLA calls back does not have x64 enabled."""
    x = x.astype("f4")
    return jax.pure_callback(np.negative, jax.typeof(x), x, vmap_method="sequential")


CONTROL = {
    **with_derivatives(
        {
            "scan": lambda x, i: scanned(x),
            "batched scan": lambda x, i: jax.vmap(lambda x: scanned(x, reverse=True), 1)(x),
            "cond": lambda x, i: lax.cond(i[0] > 0, jnp.exp, jnp.cos, x),
            "switch": lambda x, i: (switched(i[0], x[0]), jax.vmap(switched)(i, x)),
            "checkpoint": lambda x, i: jax.checkpoint(
                lambda x: jnp.sin(jnp.sin(x) @ x.T) ** 2, policy=jax.checkpoint_policies.dots_saveable
            )(x),
        }
    ),
    "odeint": lambda x, i: jax.value_and_grad(relaxed)(x),
    "scan of nothing": lambda x, i: lax.scan(lambda total, row: (total + row, row), x[0], x[:0]),
    "while": lambda x, i: jax.jvp(halved_until_small, [x[0]], [x[1]]),
    "batched while": lambda x, i: jax.vmap(halved_until_small, 1)(x),
    "fori": lambda x, i: lax.fori_loop(0, i[0] % 5, lambda k, x: x.at[k].add(1), x),
    "platform": lambda x, i: lax.platform_dependent(x, cuda=jnp.cos, cpu=jnp.sin, default=jnp.exp),
    "default platform": lambda x, i: lax.platform_dependent(x, tpu=jnp.cos, default=jnp.exp),
    "callback": lambda x, i: (jax.vmap(on_host)(x), on_host(x[0, 0])),
}


def second_derivative(function):
    """With the value and the first derivative."""

    def differentiated(x):
        return jax.jvp(jax.value_and_grad(lambda x: function(x).sum()), [x], [jnp.ones_like(x)])

    return differentiated


MODELS = {
    name: second_derivative(function)
    for name, function in {
        "gamma": lambda x: stats.gamma.logpdf(x[0], x[1]),
        "multivariate normal": lambda x: stats.multivariate_normal.logpdf(x, x[::-1], jnp.diag(x) + 1),
        "normal cdf": lambda x: stats.norm.logcdf(-3 * x),
        "cauchy": lambda x: stats.cauchy.cdf(x) + stats.cauchy.ppf(x / (1 + x)),
        "logsumexp": lambda x: special.logsumexp(x) + lax.cumlogsumexp(x),
        "bessel": lambda x: special.i0(x) + jnp.sinc(x),
        "impedance": lambda x: abs(jnp.sqrt(1 / (1 + 1j * x))) + jnp.angle(x[0] + 1j * x),
        "polynomial": lambda x: jnp.polyval(x, x[0]),
    }.items()
}

NEWER_PRODUCTS = {
    "fmuladd": lambda x: lax.fmuladd(x[0], x[1], x[2]),
    "polynomial": lambda x: (lax.polynomial(x, [1.0, x[0, 0], x]), lax.polynomial(x, [x[0, 0]])),
}


def batched_keys(seed):
    keys = random.split(random.key(seed), (2, 3))
    folded = jax.vmap(random.fold_in, (0, None))(keys[0], seed)
    spread = jax.vmap(random.fold_in, (None, 0))(keys[0, 0], jnp.arange(2))
    return folded, spread, jax.vmap(random.split)(keys[1])


RANDOM = {
    "key": lambda seed: (random.key(seed), random.PRNGKey(seed), jax.vmap(random.key)(seed + jnp.arange(2))),
    "fold in": lambda seed: random.fold_in(random.PRNGKey(7), seed),
    "batched": batched_keys,
    "indexed": lambda seed: random.split(random.key(seed), 3)[jnp.stack([seed % 3, seed % 2])],
    "equal": lambda seed: random.key(seed) == jax.vmap(random.key)(seed + jnp.arange(2)),
    "bits": lambda seed: [random.bits(random.key(seed), (2, 3), dtype) for dtype in ("u1", "u2", "u4", None)],
    "uniform": lambda seed: random.uniform(random.key(seed)),
    "normal": lambda seed: jax.vmap(lambda key: random.normal(key, (3,)))(random.split(random.key(seed))),
    "permutation": lambda seed: random.permutation(random.key(seed), 7),
}


def cube(draw):
    return draw(2, 3, 4), draw.indices(3)


def table(draw):
    return [draw(4, 5)]


def indexed(dtype):
    return lambda draw: (draw(5, 4), draw.indices(6, dtype=dtype), draw(6, 4))


def matrices(draw):
    return draw(2, 3, 3), draw(2, 3, 2)


def images(draw):
    return draw(2, 4, 5, 4), draw(4, 2, 2, 3)


GROUPS = {
    "moves": Group(cube, "bool u1 f4 c16", "extreme", MOVES),
    "gathers": Group(indexed("i4"), "f8", "not_finite", GATHERS),
    "unsigned gathers": Group(indexed("u8"), "i4", "extreme", GATHERS),
    "scatters": Group(indexed("i8"), "i1 f4 c16", "not_finite", SCATTERS),
    "batched indexing": Group(indexed("i4"), "f8", "ordinary", with_derivatives(BATCHED_INDEXING)),
    "sums": Group(table, "i1 u4 f4 c16", "ordinary not_finite", SUMS),
    "logsumexp": Group(table, "f8", "not_finite", {"cumulative": lambda x: lax.cumlogsumexp(x, 1, True)}),
    "orders": Group(table, "i4 u1 f4 f8", "tied extreme not_finite", ORDERS | REAL_ORDERS),
    "top k": Group(table, "i4 u1 f4 f8", "tied not_finite", TOP_K),
    "boolean orders": Group(table, "bool", "ordinary", ORDERS),
    "complex orders": Group(table, "c8", "tied", COMPLEX_ORDERS),
    "bitwise": Group(table, "bool i4 u8", "extreme", BITWISE),
    "widths": Group(table, "i4", "extreme", WIDTHS),
    "products": Group(images, "i4 c8", "ordinary", PRODUCTS),
    "derivatives of products": Group(images, "f8", "ordinary", with_derivatives(PRODUCTS)),
    "transforms": Group(lambda draw: [draw(2, 3, 4)], "f4 c16", "ordinary", with_derivatives(TRANSFORMS)),
    "factorisations": Group(matrices, "f4 f8 c16", "conditioned singular zero nan one_nan", FACTORISATIONS),
    "eliminations": Group(matrices, "f4 f8 c16", "conditioned singular zero", ELIMINATIONS),
    "failures": Group(matrices, "f8", "singular zero nan one_nan", FAILURES),
    "matrix functions": Group(matrices, "f8", "conditioned", with_derivatives(MATRIX_FUNCTIONS)),
    "control": Group(lambda draw: (draw(3, 4), draw.indices(3)), "f8", "ordinary", CONTROL),
    "models": Group(lambda draw: [0.2 + abs(draw(3))], "f8", "ordinary", MODELS),
}
if all(hasattr(lax, name) for name in NEWER_PRODUCTS):
    GROUPS["polynomials"] = Group(table, "f4", "ordinary not_finite", NEWER_PRODUCTS)
