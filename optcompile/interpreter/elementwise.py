"""Rules for the primitives that act on each element by itself, and for random numbers.

Python's operators stand wherever they can, since on a scalar they are ten times faster than a ufunc.
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import numpy as np
import scipy.special

from optcompile.interpreter.values import (
    KEY_TYPE,
    NoRuleError,
    Operation,
    Rule,
    Types,
    Value,
    complex_from,
    flushed,
    in_total_order,
    join_words,
    key_from_words,
    limits,
    plain,
    split_words,
    words_of_key,
)

_LOG_2 = math.log(2)
_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = np.uint32(0x1BD11BDA)


def _multiply(types: Types, out_dtype: np.dtype | None = None) -> Operation:
    if out_dtype is None:
        return operator.mul
    return lambda x, y: x.astype(out_dtype) * y.astype(out_dtype)


def _divide(types: Types) -> Operation:
    return _integer_quotient if types.result.dtype.kind in "iu" else operator.truediv


def _integer_quotient(x: Value, y: Value) -> Value:
    """Rounded towards zero. Division by zero sets every bit."""
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)[()]


def _remainder(types: Types) -> Operation:
    return np.fmod if types.result.dtype.kind == "f" else _integer_remainder


def _integer_remainder(x: Value, y: Value) -> Value:
    """Division by zero leaves all of `x`, where NumPy leaves zero."""
    return np.fmod(x, y) + x * (y == 0)


def _power(types: Types) -> Operation:
    dtype = types.result.dtype
    return lambda x, y: x ** y.astype(dtype, copy=False)


def _integer_power(types: Types, y: int) -> Operation:
    """By repeated squaring, which is several times faster than `np.power`."""

    def power(x: Value, exponent: int) -> Value:
        if exponent == 1:
            return x
        half = power(x, exponent // 2)
        return half * half * x if exponent % 2 else half * half

    if y == 0:
        return lambda x: np.ones_like(x)[()]
    return (lambda x: power(x, y)) if y > 0 else (lambda x: 1 / power(x, -y))


def _is_real_scalar(types: Types) -> bool:
    return not types.result.shape and types.result.dtype.kind != "c"


def _maximum(types: Types) -> Operation:
    return (lambda x, y: x if x > y or x != x else y) if _is_real_scalar(types) else np.maximum


def _minimum(types: Types) -> Operation:
    return (lambda x, y: x if x < y or x != x else y) if _is_real_scalar(types) else np.minimum


def _select(types: Types) -> Operation:
    which, *cases = types.operands
    if which.dtype != bool or len(cases) != 2:
        return lambda index, *cases: np.choose(index.astype(np.intp), cases, mode="clip")[()]
    if which.shape:
        return lambda condition, no, yes: np.where(condition, yes, no)
    return lambda condition, no, yes: yes if condition else no


def _sign(x: Value) -> Value:
    """A zero keeps its sign."""
    return np.copysign(np.sign(x), x) if x.dtype.kind == "f" else np.sign(x)


def _round(types: Types, rounding_method: int) -> Operation:
    def away_from_zero(x: Value) -> Value:
        whole = np.trunc(x)
        return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)[()]

    return np.rint if rounding_method else away_from_zero


def _shift_right(kind: str) -> Rule:
    """With the operands read as signed or unsigned integers, so that the sign or zeros come in."""

    def rule(types: Types) -> Operation:
        dtype = types.result.dtype
        reading = np.dtype(f"{kind}{dtype.itemsize}")
        return lambda x, count: (x.view(reading) >> count.view(reading)).view(dtype)

    return rule


def _convert(types: Types, new_dtype: np.dtype) -> Operation:
    old_kind = types.operands[0].dtype.kind
    new_dtype = types.result.dtype

    def saturating(x: Value) -> Value:
        low, high = map(new_dtype.type, limits(new_dtype))
        inside = np.where(np.isnan(x.real), 0, x.real).astype(new_dtype)
        return np.where(x.real >= high, high, np.where(x.real <= low, low, inside))[()]

    if old_kind in "fc" and new_dtype.kind in "iu":
        return saturating
    if old_kind == "c" and new_dtype.kind != "c":
        return lambda x: x.real.astype(new_dtype)
    return lambda x: x.astype(new_dtype, copy=False)


def _reduce_precision(types: Types, exponent_bits: int, mantissa_bits: int) -> Operation:
    """`jax.checkpoint` rounds what it saves to the precision that it has already."""
    precision = np.finfo(types.result.dtype)
    if exponent_bits < precision.nexp or mantissa_bits < precision.nmant:
        raise NoRuleError("reduce_precision to fewer bits")
    return lambda x: x


def _polynomial(types: Types, unroll: int | None = None) -> Operation:
    """Horner's rule. The constant term comes first."""

    def evaluate(x: Value, *coefficients: Value) -> Value:
        total = functools.reduce(lambda total, term: total * x + term, reversed(coefficients))
        return np.broadcast_to(total, types.result.shape)[()]

    return evaluate


def _sinpi(x: Value) -> Value:
    """At an integer it is a zero with the sign of `x`."""
    whole = np.rint(x)
    return np.where(x == whole, 0 * x, np.sin(np.pi * (x - whole)) * (1 - 2 * (whole % 2)))[()]


def _cospi(x: Value) -> Value:
    whole = np.rint(x)
    return np.sin(np.pi * (0.5 - abs(x - whole))) * (1 - 2 * (whole % 2))


def _digamma(x: Value) -> Value:
    """It is NaN at every pole, where SciPy has an infinity at zero."""
    return np.where(x == 0, np.nan, scipy.special.digamma(x))


def _special(function: Operation) -> Rule:
    """SciPy may widen the type, and reports no underflow."""

    def rule(types: Types) -> Operation:
        dtype = types.result.dtype
        return lambda *operands: flushed(np.asarray(function(*operands), dtype)[()])

    return rule


def _threefry(key: Value, counter: Value) -> Value:
    """JAX's default generator, the cipher Threefry-2x32 (Salmon, Moraes, Dror and Shaw, 2011).

    It has twenty rounds, with the key added again after every four. Both splitting a key and drawing from it
    encrypt the counters 0, 1, 2...
    """
    first, second = split_words(key)
    schedule = first, second, first ^ second ^ _THREEFRY_PARITY
    x, y = split_words(counter)
    x = x + first
    y = y + second
    for turn in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(turn - 1) % 2]:
            x = x + y
            y = (y << rotation | y >> (32 - rotation)) ^ x
        x = x + schedule[turn % 3]
        y = y + schedule[(turn + 1) % 3] + turn
    return join_words(x, y)


def _random_split(types: Types, shape: Sequence[int]) -> Operation:
    if not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        raise NoRuleError("random numbers without jax_threefry_partitionable")

    def split(keys: Value) -> Value:
        counters = np.arange(math.prod(shape), dtype=KEY_TYPE).reshape(shape)
        return _threefry(keys.reshape(*keys.shape, *[1] * len(shape)) if shape else keys, counters[()])

    return split


def _random_bits(
    types: Types, bit_width: int, shape: Sequence[int], num_streams: int | None = None
) -> Operation:
    """Where JAX has `num_streams`, the result is a list with an array for each stream."""
    if num_streams not in (None, 1):
        raise NoRuleError("random_bits with several streams")
    draw = _random_split(types, shape)

    def bits(keys: Value) -> Value:
        wide = draw(keys)
        return wide if bit_width == 64 else np.bitwise_xor(*split_words(wide)).astype(types.result.dtype)

    return bits if num_streams is None else lambda keys: [bits(keys)]


def _random_seed(types: Types, impl: object) -> Operation:
    """A narrow seed is not extended by its sign."""
    unsigned = np.uint64 if types.operands[0].dtype.itemsize == 8 else np.uint32
    return lambda seed: seed.astype(unsigned).astype(KEY_TYPE)


_PLAIN: dict[str, Operation] = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": abs,
    "sign": _sign,
    "fmuladd": lambda x, y, z: x * y + z,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "floor": np.floor,
    "ceil": np.ceil,
    "nextafter": np.nextafter,
    "is_finite": np.isfinite,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "eq_to": lambda x, y: in_total_order(x) == in_total_order(y),
    "lt_to": lambda x, y: in_total_order(x) < in_total_order(y),
    "le_to": lambda x, y: in_total_order(x) <= in_total_order(y),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": operator.lshift,
    "real": np.real,
    "imag": np.imag,
    "complex": complex_from,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "exp": lambda x: flushed(np.exp(x)),  # NumPy's vectorised loops do not report every underflow
    "exp2": lambda x: flushed(np.exp2(x)),
    "expm1": np.expm1,
    "exp2m1": lambda x: np.where(abs(x) < 1, np.expm1(x * _LOG_2), np.exp2(x) - 1)[()],
    "log": np.log,
    "log2p1": lambda x: np.log1p(x) / _LOG_2,
    "log2": np.log2,
    "log1p": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "sinpi": _sinpi,
    "cospi": _cospi,
    "tanpi": lambda x: _sinpi(x) / _cospi(x),
    "asinpi": lambda x: np.arcsin(x) / np.pi,
    "acospi": lambda x: np.arccos(x) / np.pi,
    "atanpi": lambda x: np.arctan(x) / np.pi,
    "atan2pi": lambda y, x: np.arctan2(y, x) / np.pi,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "random_unwrap": words_of_key,
    "random_fold_in": lambda key, data: _threefry(key, data.astype(np.uint32).astype(KEY_TYPE)),
}

_SPECIAL: dict[str, Operation] = {
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "erf_inv": scipy.special.erfinv,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x)),
    "digamma": _digamma,
    "polygamma": scipy.special.polygamma,
    "zeta": scipy.special.zeta,
    "igamma": scipy.special.gammainc,
    "igammac": scipy.special.gammaincc,
    "regularized_incomplete_beta": scipy.special.betainc,
    "bessel_i0e": scipy.special.i0e,
    "bessel_i1e": scipy.special.i1e,
}

RULES: dict[str, Rule] = {
    **{name: plain(operation) for name, operation in _PLAIN.items()},
    **{name: _special(function) for name, function in _SPECIAL.items()},
    "mul": _multiply,
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "integer_pow": _integer_power,
    "max": _maximum,
    "min": _minimum,
    "select_n": _select,
    "round": _round,
    "shift_right_logical": _shift_right("u"),
    "shift_right_arithmetic": _shift_right("i"),
    "conj": lambda types, input_dtype: lambda x: np.conj(x.astype(types.result.dtype)),
    "convert_element_type": _convert,
    "reduce_precision": _reduce_precision,
    "polynomial": _polynomial,
    "random_seed": _random_seed,
    "random_wrap": lambda types, impl: key_from_words,
    "random_split": _random_split,
    "random_bits": _random_bits,
}
