"""Seeded families of hard problems with known answers, and the judge of a returned point.

Everything here is NumPy and SciPy in `float64`, so the truth owes nothing to optcompile. A `float32` problem
is the one whose data are rounded to `float32`. A point inside the bounds is *solved* if either holds:

- Every unknown is within `DISTANCE` (1e-4, or 1e-2 in `float32`) of the answer, in the unit that the family
  states for it: its typical size, or the width of the minimum where that is far from zero.
- Its value exceeds the minimum by no more than the precision can resolve: 100 rounding errors of the minimum,
  plus the rises from moving each unknown of the answer by 4 rounding errors, plus 10 times any noise.

Neither depends on the start. With no minimum, no point is solved. A root must meet the first rule. In a
nonconvex family a point is a *local minimum* if it passes the same rule against the point that MINPACK
polishes it to, also after a nudge, and the residuals still depend on every unknown there.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special

DISTANCE = {"float64": 1e-4, "float32": 1e-2}  # well above the default reltol, 1.5e-8 or 3.5e-4
VALUE_ROUNDINGS, UNKNOWN_ROUNDINGS, NOISE_MULTIPLE = 100, 4, 10
SMALL, LARGE, LARGEST = 6, 60, 500  # unknowns. Families of one size share a compiled program.
SAMPLES, ROWS = 40, 200  # of a curve, and of a regression
COMPLEX_STEP = 1e-100
NUDGES, NUDGE = 4, 1e-3  # off a saddle, in the family's unit
WIDE = 1e-9  # of the value
NO_EFFECT = 1e-10  # of the residuals, from moving an unknown by its size or by one

# Takes `numpy` or `jax.numpy`, the unknowns and the data. Returns residuals, or the value itself.
Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Case:
    """One problem. The arrays are `float64`, and all but `answer` and `unit` are exact in `dtype`."""

    dtype: str
    u0: np.ndarray
    data: tuple[np.ndarray, ...]
    answer: np.ndarray | None  # None if there is no minimum
    unit: np.ndarray | float = 1.0
    lb: np.ndarray | float = -np.inf
    ub: np.ndarray | float = np.inf
    noise: float = 0.0  # of the value
    origin: np.ndarray | float = 0.0  # by which the unknowns have been shifted


class Draw:
    """The random numbers of one problem, and their rounding to its precision."""

    def __init__(self, family: str, index: int, dtype: str):
        self.rng = np.random.default_rng([zlib.crc32(family.encode()), index])
        self.dtype = dtype

    def round(self, array: Any) -> np.ndarray:
        return np.asarray(array, self.dtype).astype(np.float64)

    def power(self, float64: tuple[float, float], float32: tuple[float, float], size: Any = None) -> Any:
        """Ten to a power drawn from the range for this precision."""
        return 10 ** self.rng.uniform(*(float64 if self.dtype == "float64" else float32), size)

    def ordinary(self, n: int = SMALL) -> np.ndarray:
        """Numbers of either sign, near one in size."""
        return self.rng.choice([-1.0, 1.0], n) * self.rng.uniform(0.5, 2, n)

    def factor(self, condition: float, n: int = SMALL) -> np.ndarray:
        """A rotated `A` such that the eigenvalues of `A'A` run from 1 to `condition`."""
        left, right = (np.linalg.qr(self.rng.normal(size=(n, n)))[0] for _ in range(2))
        return left * np.geomspace(1, condition, n) ** 0.5 @ right

    def case(self, u0: Any, data: tuple[Any, ...], answer: np.ndarray | None, **rest: Any) -> Case:
        return Case(self.dtype, self.round(u0), tuple(map(self.round, data)), answer, **rest)


@dataclasses.dataclass(frozen=True)
class Family:
    name: str
    generate: Callable[[Draw], Case]
    function: Function
    least_squares: bool = False
    nonconvex: bool = False
    root: bool = False  # whether the residuals are equations to be solved
    # The combinations of the unknowns that the data determine. Distance is measured in these.
    identified: Callable[[np.ndarray], np.ndarray] = np.asarray

    def value(self, xp: Any, u: Any, data: Any) -> Any:
        result = self.function(xp, u, *data)
        return xp.sum(result**2) if self.least_squares else result

    @property
    def unknowns(self) -> int:
        return case(self.name, 0, "float64").u0.size

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite(case(self.name, 0, "float64").lb).any())


FAMILIES: dict[str, Family] = {}


def family(function: Function, **traits: Any) -> Callable[[Callable[[Draw], Case]], Callable[[Draw], Case]]:
    def register(generate: Callable[[Draw], Case]) -> Callable[[Draw], Case]:
        FAMILIES[generate.__name__] = Family(generate.__name__, generate, function, **traits)
        return generate

    return register


@functools.cache
def _translated(function: Function) -> Function:
    return lambda xp, u, origin, *data: function(xp, u - origin, *data)


def also_shifted(generate: Callable[[Draw], Case]) -> Callable[[Draw], Case]:
    """Register a family once more, with the origin of its unknowns far away."""
    near = FAMILIES[generate.__name__]

    def far(draw: Draw) -> Case:
        one = generate(draw)
        origin = np.full(one.u0.size, np.round(draw.power((4, 9), (1, 3))))
        return dataclasses.replace(
            one,
            u0=draw.round(one.u0 + origin),
            data=(origin, *one.data),
            answer=None if one.answer is None else one.answer + origin,
            origin=origin,
        )

    name = f"{near.name}_shifted"
    FAMILIES[name] = dataclasses.replace(near, name=name, generate=far, function=_translated(near.function))
    return generate


@functools.cache
def case(name: str, index: int, dtype: str) -> Case:
    return FAMILIES[name].generate(Draw(name, index, dtype))


# The judge


def _value(family: Family, case: Case, u: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        return float(family.value(np, u, case.data))


def _margin(family: Family, case: Case, answer: np.ndarray) -> float:
    eps, minimum = float(np.finfo(case.dtype).eps), _value(family, case, answer)
    steps = np.diag(UNKNOWN_ROUNDINGS * eps * answer)
    rises = [max(_value(family, case, answer + sign * step) - minimum for sign in (1, -1)) for step in steps]
    return VALUE_ROUNDINGS * eps * abs(minimum) + float(np.abs(rises).sum()) + NOISE_MULTIPLE * case.noise


def distance(family: Family, case: Case, u: np.ndarray, answer: np.ndarray) -> float:
    """The largest error of an unknown, in its unit."""
    with np.errstate(all="ignore"):
        error = family.identified(u - case.origin) - family.identified(answer - case.origin)
        return float(np.max(np.abs(error) / case.unit))


def _level(family: Family, case: Case, u: np.ndarray, answer: np.ndarray) -> bool:
    return _value(family, case, u) - _value(family, case, answer) <= _margin(family, case, answer)


def solved(family: Family, case: Case, point: Any) -> bool:
    u = np.asarray(point, np.float64)
    if case.answer is None or not np.all(np.isfinite(u) & (case.lb <= u) & (u <= case.ub)):
        return False
    near = distance(family, case, u, case.answer) <= DISTANCE[case.dtype]
    return near or (not family.root and _level(family, case, u, case.answer))


def local_minimum(family: Family, case: Case, point: Any) -> bool:
    """Whether a point of a nonconvex family is a minimum, though perhaps not the planted one."""
    u = np.asarray(point, np.float64)
    if not (family.nonconvex and np.isfinite(u).all() and np.isfinite(_value(family, case, u))):
        return False
    effects = np.abs(_jacobian(family.function, u, case.data)).max(0) * np.maximum(np.abs(u), 1)
    if (effects <= NO_EFFECT * _value(family, case, u) ** 0.5).any():
        return False
    polished, converged = _polish(family.function, u, case.data)
    near = converged and distance(family, case, u, polished) <= DISTANCE[case.dtype]
    nudges = NUDGE * case.unit * np.random.default_rng(0).normal(size=(NUDGES, u.size))
    stays = all(_level(family, case, polished, _polish(family.function, u + x, case.data)[0]) for x in nudges)
    # The family's unit is that of the planted minimum. Another may be far wider.
    wide = converged and _value(family, case, u) <= (1 + WIDE) * _value(family, case, polished)
    wide &= distance(family, case, u, polished) <= DISTANCE[case.dtype] ** 0.5
    return stays and (near or wide or _level(family, case, u, polished))


def _jacobian(residual: Function, u: np.ndarray, data: tuple[np.ndarray, ...]) -> np.ndarray:
    with np.errstate(all="ignore"):
        points = u + 1j * COMPLEX_STEP * np.eye(u.size)
        return np.transpose([residual(np, point, *data).imag for point in points]) / COMPLEX_STEP


def _polish(residual: Function, u: np.ndarray, data: tuple[np.ndarray, ...]) -> tuple[np.ndarray, bool]:
    """Solve for the change in `u`, so that MINPACK's test on the step is not relative to a large `u`."""
    # Its first step is bounded in the units of the residuals, and would be lost in large ones.
    with np.errstate(all="ignore"):
        size = np.max(np.abs(residual(np, u, *data)), initial=1.0)
        if not np.isfinite(size):
            return u, False
        result = scipy.optimize.least_squares(
            lambda change: residual(np, u + change, *data) / size,
            np.zeros_like(u),
            lambda change: _jacobian(residual, u + change, data) / size,
            method="lm",
            x_scale="jac",
            ftol=1e-15,
            xtol=1e-15,
            gtol=1e-15,
        )
    return u + result.x, bool(result.success)


# Quadratics. They are given by a factor, because a Hessian rounded to float32 need not stay definite.


def linear(xp: Any, u: Any, factor: Any, centre: Any, shift: Any, constant: Any) -> Any:
    return xp.append(factor @ (u - centre) + shift, constant)


def _quadratic(draw: Draw, condition: float, unit: np.ndarray, weight: float = 1, offset: float = 0) -> Case:
    n = unit.size
    centre = draw.round(unit * draw.ordinary(n))
    data = (weight**0.5 * draw.factor(condition, n) / unit, centre, np.zeros(n), offset**0.5)
    return draw.case(unit * draw.rng.normal(0, 2, n), data, centre, unit=unit)


@family(linear, least_squares=True)
def ill_conditioned(draw: Draw) -> Case:
    return _quadratic(draw, draw.power((6, 12), (4, 8)), np.ones(SMALL))


@family(linear, least_squares=True)
def badly_scaled(draw: Draw) -> Case:
    return _quadratic(draw, 100, draw.power((-8, 8), (-4, 4), SMALL), weight=draw.power((-12, 12), (-6, 6)))


@family(linear, least_squares=True)
def offset(draw: Draw) -> Case:
    return _quadratic(draw, 100, np.ones(SMALL), offset=draw.power((3, 12), (1, 4)))


@family(linear, least_squares=True)
def large_ill_conditioned(draw: Draw) -> Case:
    return _quadratic(draw, draw.power((2, 6), (2, 6)), np.ones(LARGE))


@family(linear, least_squares=True)
def large_badly_scaled(draw: Draw) -> Case:
    return _quadratic(draw, 100, draw.power((-4, 4), (-3, 3), LARGE), offset=1)


def _boxed(draw: Draw, multipliers: np.ndarray) -> Case:
    """A quadratic whose first unknowns end on a bound, with these Lagrange multipliers."""
    factor, centre = draw.round(draw.factor(draw.power((1, 6), (1, 4)))), draw.round(draw.ordinary())
    side = np.zeros(SMALL)  # 1 on the lower bound, -1 on the upper
    side[: multipliers.size] = draw.rng.choice([-1, 1], multipliers.size)
    lb = draw.round(np.where(side > 0, centre, centre - draw.rng.uniform(0.5, 3, SMALL)))
    ub = draw.round(np.where(side < 0, centre, centre + draw.rng.uniform(0.5, 3, SMALL)))
    shift = draw.round(np.linalg.solve(factor.T, side * np.resize(multipliers, SMALL) / 2))
    # Rounding the shift moves the answer a little.
    change = scipy.optimize.lsq_linear(factor, -shift, (lb - centre, ub - centre), "bvls", tol=1e-14).x
    u0 = np.clip(draw.rng.uniform(lb - 0.5, ub + 0.5), lb, ub)
    return draw.case(u0, (factor, centre, shift, 0), np.clip(centre + change, lb, ub), lb=lb, ub=ub)


@family(linear, least_squares=True)
def active_bounds(draw: Draw) -> Case:
    return _boxed(draw, draw.power((-2, 2), (-2, 2), 3))


@family(linear, least_squares=True)
def degenerate_bounds(draw: Draw) -> Case:
    return _boxed(draw, np.array([0, 0, 0, draw.rng.uniform(0.1, 2)]))


@family(linear, least_squares=True)
def nonnegative(draw: Draw) -> Case:
    """From zero, where some unknowns stay."""
    factor, centre = draw.round(draw.factor(draw.power((1, 4), (1, 3)))), draw.round(draw.ordinary())
    centre[0] = abs(centre[0])
    answer = scipy.optimize.nnls(factor, factor @ centre)[0]
    return draw.case(np.zeros(SMALL), (factor, centre, np.zeros(SMALL), 0), answer, lb=0.0)


def regression(xp: Any, u: Any, matrix: Any, y: Any) -> Any:
    return matrix @ u - y


@family(regression, least_squares=True)
def exact_zeros(draw: Draw) -> Case:
    """Data without noise, to which every other unknown adds nothing but rounding."""
    matrix = draw.round(draw.rng.uniform(size=(SAMPLES, SMALL)))
    y = draw.round(matrix @ (draw.ordinary() * (np.arange(SMALL) % 2)))
    return draw.case(np.full(SMALL, draw.rng.integers(2)), (matrix, y), np.linalg.lstsq(matrix, y)[0])


def noisy_linear(xp: Any, u: Any, factor: Any, centre: Any, amplitude: Any) -> Any:
    # The floor hides the noise from differentiation, as rounding is hidden.
    noise = amplitude * xp.sin(xp.floor(u * 2.0**30))
    return xp.append(factor @ (u - centre) + noise, 1 + xp.mean(noise))


@family(noisy_linear, least_squares=True)
def noisy(draw: Draw) -> Case:
    centre, amplitude = draw.round(draw.ordinary()), draw.power((-12, -6), (-6, -4))
    data = (draw.factor(100), centre, amplitude)
    return draw.case(draw.rng.normal(0, 2, SMALL), data, centre, noise=2 * amplitude)


# Convex functions that are not sums of squares


def pseudo_huber(xp: Any, u: Any, factor: Any, centre: Any) -> Any:
    return xp.sum(xp.sqrt(1 + (factor @ (u - centre)) ** 2))


@family(pseudo_huber)
def far_start(draw: Draw) -> Case:
    centre = draw.round(draw.ordinary())
    return draw.case(draw.power((2, 10), (2, 6)) * draw.ordinary(), (draw.factor(100), centre), centre)


@family(pseudo_huber)
def far_from_zero(draw: Draw) -> Case:
    centre = draw.round(draw.power((6, 9.3), (2, 3.7)) * draw.ordinary())
    return draw.case(centre + draw.rng.normal(0, 10, SMALL), (draw.factor(10), centre), centre)


def absolute(xp: Any, u: Any, factor: Any, centre: Any) -> Any:
    return xp.sum(xp.abs(factor @ (u - centre)))


@family(absolute)
def kinked(draw: Draw) -> Case:
    centre = draw.round(draw.ordinary())
    return draw.case(draw.rng.normal(0, 2, SMALL), (draw.factor(draw.power((0, 2), (0, 2))), centre), centre)


def softmax_loss(xp: Any, u: Any, counts: Any) -> Any:
    logits = u - xp.max(u)
    return xp.sum(counts * (xp.log(xp.sum(xp.exp(logits))) - logits))


@family(softmax_loss, identified=lambda u: u - u.mean())
def flat_direction(draw: Draw) -> Case:
    counts = draw.rng.integers(5, 200, SMALL)
    return draw.case(draw.rng.normal(0, 2, SMALL), (counts,), np.log(counts))


def logistic_loss(xp: Any, u: Any, columns: Any, labels: Any) -> Any:
    return xp.mean(xp.logaddexp(0, -labels * (columns @ u)))


@family(logistic_loss)
def raw_logistic(draw: Draw) -> Case:
    mean, spread = np.array([0, 40, 170, 5e4, 2000, 0.5]), np.array([1, 12, 10, 2e4, 10, 0.3])
    columns = draw.round(mean + spread * draw.rng.normal(size=(ROWS, SMALL)))
    columns[:, 0] = 1
    standardise = np.diag(1 / spread)
    standardise[0] -= mean / spread
    standard = columns @ standardise
    outcomes = draw.rng.random(ROWS) < scipy.special.expit(standard @ (0.5 * draw.ordinary()))
    weights = np.zeros(SMALL)
    for _ in range(20):  # Newton's method, which needs about six steps on standardised columns
        chance = scipy.special.expit(standard @ weights)
        hessian = standard.T * (chance * (1 - chance)) @ standard
        weights -= np.linalg.solve(hessian, standard.T @ (chance - outcomes))
    unit = np.linalg.norm(standardise, axis=1)
    return draw.case(np.zeros(SMALL), (columns, 2.0 * outcomes - 1), standardise @ weights, unit=unit)


@family(logistic_loss)
def separable_logistic(draw: Draw) -> Case:
    columns = draw.round(draw.rng.normal(size=(ROWS, SMALL)))
    return draw.case(np.zeros(SMALL), (columns, np.sign(columns @ draw.ordinary())), None)


# Nonlinear least squares in three unknowns


def _fit(draw: Draw, residual: Function, t: Any, truth: Any, scatter: float, u0: Any, unit: Any) -> Case:
    t = draw.round(t)
    y = draw.round(residual(np, truth, t, 0) + draw.rng.normal(0, scatter, t.size))
    return draw.case(u0, (t, y), _polish(residual, truth, (t, y))[0], unit=unit)


def growth(xp: Any, u: Any, t: Any, y: Any) -> Any:
    return u[0] * xp.exp(u[1] * t) + u[2] - y


@family(growth, least_squares=True, nonconvex=True)
def steep_start(draw: Draw) -> Case:
    truth = np.array([0.5, 0.4, 3]) * draw.rng.uniform(0.8, 1.25, 3)
    steepest = 8 if draw.dtype == "float64" else 4  # the value at the start must be finite
    u0 = draw.rng.uniform([0.05, 1, 0], [1, steepest, 5])
    return _fit(draw, growth, np.linspace(0, 10, SAMPLES), truth, draw.rng.choice([0, 0.1]), u0, truth)


def lorentzian(xp: Any, u: Any, t: Any, y: Any) -> Any:
    return u[0] / (1 + ((t - u[1]) / u[2]) ** 2) - y


@family(lorentzian, least_squares=True, nonconvex=True, identified=np.abs)
def narrow_line(draw: Draw) -> Case:
    height, centre, width = draw.rng.uniform(1, 5), 6 * draw.power((6, 8), (2, 3)), 2
    truth, unit = np.array([height, centre, width]), np.array([height, width, width])
    u0 = truth + unit * draw.rng.uniform([-0.5, -1, -0.5], 1)
    return _fit(draw, lorentzian, centre + np.linspace(-10, 10, SAMPLES), truth, 0.02 * height, u0, unit)


def product_decay(xp: Any, u: Any, t: Any, y: Any) -> Any:
    return u[0] * u[1] * xp.exp(-u[2] * t) - y


@family(product_decay, least_squares=True, nonconvex=True, identified=lambda u: np.array([u[0] * u[1], u[2]]))
def redundant(draw: Draw) -> Case:
    truth, u0 = draw.rng.uniform(0.7, 2, 3), draw.rng.uniform(0.3, 3, 3)
    return _fit(draw, product_decay, np.linspace(0, 4, SAMPLES), truth, 0.02, u0, 1.0)


@family(product_decay, least_squares=True, identified=lambda u: np.array([u[0] * u[1], u[2]]))
def redundant_and_exact(draw: Draw) -> Case:
    truth, u0 = draw.rng.uniform(0.7, 2, 3), draw.rng.uniform(0.3, 3, 3)
    return _fit(draw, product_decay, np.linspace(0, 4, SAMPLES), truth, 0, u0, 1.0)


def rosenbrock(xp: Any, u: Any, steepness: Any) -> Any:
    return xp.concatenate([steepness * (u[1:] - u[:-1] ** 2), 1 - u[:-1]])


@family(rosenbrock, least_squares=True, nonconvex=True)
def curved_valley(draw: Draw) -> Case:
    u0 = draw.power((0, 3), (0, 2)) * draw.ordinary(3)
    return draw.case(u0, (draw.power((1, 2), (1, 2)),), np.ones(3))


def sloping_valley(xp: Any, u: Any, steepness: Any, direction: Any) -> Any:
    return xp.append(steepness * (u[1:] - direction * u[0]), 1 / xp.sqrt(1 + u[0] ** 2))


@family(sloping_valley, least_squares=True)
def endless_valley(draw: Draw) -> Case:
    return draw.case(2 * draw.ordinary(3), (draw.power((0, 2), (0, 1)), draw.ordinary(2)), None)


# Saddles, from a start on which every step keeps the symmetry that leads to one


def double_well(xp: Any, u: Any, axis: Any, factor: Any, centre: Any, spring: Any) -> Any:
    """Without a `spring` the Jacobian is singular at the saddle. With one it is not."""
    across = axis @ u
    return xp.concatenate([factor @ (u - centre), xp.stack([across**2 - 1, spring * across])])


def _saddle(draw: Draw, n: int, swapped: bool) -> Case:
    """The symmetry changes the sign of the first unknown, or swaps it with the second."""
    factor, centre, u0 = draw.factor(100, n)[1:], np.round(8 * draw.ordinary(n)) / 8, draw.ordinary(n)
    axis = np.eye(n)[0] - swapped * np.eye(n)[1]
    for array in (factor.T, centre, u0):
        array[0] = swapped * array[1]
    spring = draw.rng.choice([0, 0.5])
    answer = centre + axis / (axis @ axis) * np.sqrt(1 - spring**2 / 2)
    return draw.case(u0 if draw.rng.random() < 0.8 else centre, (axis, factor, centre, spring), answer)


def _unsigned(u: np.ndarray) -> np.ndarray:
    return np.append(np.abs(u[0]), u[1:])


def _unordered(u: np.ndarray) -> np.ndarray:
    return np.append(np.sort(u[:2]), u[2:])


@also_shifted
@family(double_well, least_squares=True, identified=_unsigned)
def mirror_saddle(draw: Draw) -> Case:
    return _saddle(draw, SMALL, swapped=False)


@also_shifted
@family(double_well, least_squares=True, identified=_unordered)
def swap_saddle(draw: Draw) -> Case:
    return _saddle(draw, SMALL, swapped=True)


@also_shifted
@family(double_well, least_squares=True, identified=_unordered)
def large_saddle(draw: Draw) -> Case:
    return _saddle(draw, LARGE, swapped=True)


@also_shifted
@family(product_decay, least_squares=True, identified=lambda u: np.array([u[0] * u[1], u[2]]))
def product_from_zero(draw: Draw) -> Case:
    return _fit(
        draw, product_decay, np.linspace(0, 4, SAMPLES), draw.rng.uniform(0.7, 2, 3), 0.02, [0, 0, 1], 1.0
    )


# Plateaus


def gaussian(xp: Any, u: Any, t: Any, y: Any) -> Any:
    return u[0] * xp.exp(-0.5 * ((t - u[1]) / u[2]) ** 2) - y


@also_shifted
@family(gaussian, least_squares=True, nonconvex=True, identified=np.abs)
def distant_peak(draw: Draw) -> Case:
    """From ones, where the model is tiny or has underflowed."""
    truth = np.array([draw.rng.uniform(1, 5), draw.power((1.2, 3), (1.2, 3)), draw.rng.uniform(1, 3)])
    t = truth[1] + np.linspace(-10, 10, SAMPLES)
    return _fit(draw, gaussian, t, truth, 0.02, np.ones(3), truth[[0, 2, 2]])


def decay(xp: Any, u: Any, t: Any, y: Any) -> Any:
    return u[0] * xp.exp(-t / u[1]) + u[2] - y


@family(decay, least_squares=True, nonconvex=True)
def late_decay(draw: Draw) -> Case:
    truth = draw.rng.uniform([30, 200, 10], [90, 900, 30])
    return _fit(
        draw, decay, np.linspace(draw.rng.uniform(0, 60), 2400, SAMPLES), truth, 0.5, np.ones(3), truth
    )


def switch(xp: Any, u: Any, t: Any, y: Any) -> Any:
    return u[0] * xp.tanh(u[2] * (t - u[1])) - y


@family(switch, least_squares=True, nonconvex=True, identified=np.abs)
def saturated(draw: Draw) -> Case:
    truth = np.array([draw.rng.uniform(1, 5), draw.power((1.3, 3), (1.3, 3)), draw.rng.uniform(0.3, 1)])
    return _fit(draw, switch, truth[1] + np.linspace(-6, 14, SAMPLES), truth, 0.02, np.ones(3), 1.0)


# Kinks, with the minimum planted through its subgradient


def total_variation(xp: Any, u: Any, y: Any, on_jumps: Any, on_sizes: Any) -> Any:
    return xp.sum((u - y) ** 2) / 2 + on_jumps * xp.sum(xp.abs(xp.diff(u))) + on_sizes * xp.sum(xp.abs(u))


def _kinks(draw: Draw, n: int) -> Case:
    """Total variation or lasso, from the data."""
    weight, lasso = draw.round(draw.power((-1, 0.3), (-1, 0.3))), draw.rng.random() < 0.5
    sparse = draw.ordinary(n) * (draw.rng.random(n) < 0.4)
    signs = np.where(sparse != 0, np.sign(sparse), draw.rng.uniform(-0.9, 0.9, n))
    answer = sparse if lasso else np.cumsum(sparse)
    y = answer + weight * (signs if lasso else -np.diff(signs[1:], prepend=0, append=0))
    return draw.case(y, (y, weight * (not lasso), weight * lasso), answer)


@also_shifted
@family(total_variation)
def two_kinks(draw: Draw) -> Case:
    return _kinks(draw, 2)


@also_shifted
@family(total_variation)
def few_kinks(draw: Draw) -> Case:
    return _kinks(draw, SMALL)


@also_shifted
@family(total_variation)
def many_kinks(draw: Draw) -> Case:
    return _kinks(draw, LARGE)


@also_shifted
@family(total_variation)
def most_kinks(draw: Draw) -> Case:
    return _kinks(draw, LARGEST)


# Roots


def dissociation(xp: Any, u: Any, product: Any, excess: Any) -> Any:
    return xp.stack([u[0] * u[1] - product, u[0] - u[1] - excess])


def _dissociation(draw: Draw, sign: int) -> Case:
    product, excess = draw.round([sign * draw.power((-14, 0), (-14, 0)), draw.power((-2, 0), (-2, 0))])
    if sign < 0:
        return draw.case(np.ones(2), (product, excess), None, lb=0.0)
    larger = (excess + np.sqrt(excess**2 + 4 * product)) / 2
    answer = np.array([larger, product / larger])
    return draw.case(np.ones(2), (product, excess), answer, unit=answer, lb=0.0)


@family(dissociation, least_squares=True, root=True)
def small_root(draw: Draw) -> Case:
    return _dissociation(draw, 1)


@family(dissociation, least_squares=True, root=True)
def root_beyond_a_bound(draw: Draw) -> Case:
    return _dissociation(draw, -1)


def near_miss(xp: Any, u: Any, large: Any, gap: Any) -> Any:
    return xp.stack([u[0] - large, (u[1] - 2) ** 2 + gap])


@also_shifted
@family(near_miss, least_squares=True, root=True)
def rootless(draw: Draw) -> Case:
    return draw.case([1, 3], (draw.power((0, 9), (0, 4)), draw.power((-6, 0), (-2, 0))), None)


def cubic(xp: Any, u: Any, root: Any, mixing: Any) -> Any:
    error = u - root
    return mixing @ (error + error**3)


@also_shifted
@family(cubic, least_squares=True, root=True)
def plain_root(draw: Draw) -> Case:
    """Half of the unknowns are zero."""
    root = draw.round(draw.ordinary(2) * draw.rng.integers(2, size=2))
    return draw.case(draw.ordinary(2), (root, draw.factor(100, 2)), root)
