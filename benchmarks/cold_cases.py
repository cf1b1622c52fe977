"""The problems of `cold`, each with its contenders and the check of their answers."""

import dataclasses
import functools
from collections.abc import Callable

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import optcompile as oc
from benchmarks import batch, ode, small
from benchmarks.harness import peers
from benchmarks.harness.timing import OURS, Call, Check, Contender
from optcompile.problems import YEARS, digits

N = 10
JAX_TOLERANCE = 1e-7  # not tuned, since a few iterations are nothing beside the compiling
ODE_TOLERANCE = 1e-8
STDERR_DIGITS = 8
GRADIENT_DIGITS = 4  # of agreement between two integrators
AUTO = 'With `compile="auto"`, optcompile'
CACHED = "Second process with a cache, optcompile"
UNCERTAINTY = "Then `uncertainty`, optcompile"
GRADIENT = "A jitted value and gradient"


@dataclasses.dataclass(frozen=True)
class Entry:
    """A contender whose `prepare` is timed with its first call. Both follow `before`, which is not timed."""

    contender: Contender
    check: Check
    before: Call = lambda: None


def _jax_peer(name: str, build: Callable[[], Callable[[float], Call]], check: Check) -> Entry:
    return Entry(Contender(name, lambda: build()(JAX_TOLERANCE), x64=True), check)


def lbfgs(scipy_tolerance: float) -> list[Entry]:
    ours = functools.partial(small.ours, N)
    return [
        Entry(Contender(OURS, ours), small.check),
        Entry(Contender(AUTO, ours), small.check),
        Entry(Contender(CACHED, ours), small.check),
        Entry(Contender(small.SCIPY, lambda: small.scipy_lbfgsb(N)(scipy_tolerance)), small.check),
        *(
            _jax_peer(name, functools.partial(small.jax_peer, peers.LBFGS[name], N), small.check)
            for name in ("JAXopt, backtracking", "Optimistix")  # JAXopt's zoom search compiles twice as long
            if name in peers.LBFGS
        ),
    ]


def curve_fit() -> list[Entry]:
    truth, curves = batch.simulate(1)
    data, agreement = (batch.X, curves[0]), batch.agreement_with_exact_fits(truth, curves)

    def ours() -> Call:
        problem = oc.LeastSquaresProblem(batch.residual, batch.START, data)
        return lambda: oc.solve(problem, oc.LevenbergMarquardt()).u

    @functools.cache
    def fitted() -> tuple[oc.LeastSquaresProblem, oc.Solution]:
        problem = oc.LeastSquaresProblem(batch.residual, batch.START, data)
        return problem, oc.solve(problem, oc.LevenbergMarquardt())

    def check(u: np.ndarray) -> tuple[bool, str]:
        return agreement(u[None])

    def check_errors(stderr: np.ndarray) -> tuple[bool, str]:
        u = fitted()[1].u
        columns, misfit = batch.peak_jacobian(u), batch.peak(u, batch.X) - curves[0]
        variances = np.linalg.inv(columns @ columns.T).diagonal() * (misfit @ misfit) / (len(misfit) - len(u))
        return _to_digits(stderr, np.sqrt(variances), STDERR_DIGITS)

    return [
        Entry(Contender(OURS, ours), check),
        Entry(Contender(AUTO, ours), check),
        Entry(Contender(UNCERTAINTY, lambda: lambda: oc.uncertainty(*fitted()).stderr), check_errors, fitted),
        *(
            _jax_peer(name, functools.partial(peers.jitted, solve, batch.residual, batch.START, data), check)
            for name, solve in peers.LEVENBERG_MARQUARDT.items()
        ),
    ]


def _rates(_: jax.Array, populations: jax.Array, u: jax.Array) -> jax.Array:
    (hare, lynx), (a, b, c, d) = populations, u[:4]
    return jnp.stack([(a - b * lynx) * hare, (d * hare - c) * lynx])


def _pelts_objective(u: jax.Array, pelts: jax.Array) -> jax.Array:
    """The objective of `ode`, with Diffrax as its integrator."""
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(_rates),
        diffrax.Tsit5(),
        t0=YEARS[0],
        t1=YEARS[-1],
        dt0=0.1,
        y0=u[4:],
        args=u,
        saveat=diffrax.SaveAt(ts=YEARS),
        stepsize_controller=diffrax.PIDController(rtol=ODE_TOLERANCE, atol=ODE_TOLERANCE),
        throw=False,
    )
    return jnp.sum(jnp.log(solution.ys / pelts) ** 2)


def through_diffrax() -> list[Entry]:
    u0, pelts = ode.CASE.u0, ode.CASE.p

    def ours() -> Call:
        problem = oc.OptimizationProblem(_pelts_objective, u0, pelts)
        return lambda: oc.solve(problem, oc.LBFGS()).u

    def value_and_gradient(objective: peers.Function) -> Call:
        program = jax.jit(jax.value_and_grad(objective))
        return lambda: np.hstack(program(u0, pelts))

    def check_gradient(both: np.ndarray) -> tuple[bool, str]:
        return _to_digits(both, value_and_gradient(ode.CASE.objective)(), GRADIENT_DIGITS)

    return [
        Entry(Contender(OURS, ours), ode.check),
        Entry(Contender(CACHED, ours), ode.check),
        Entry(Contender(GRADIENT, lambda: value_and_gradient(_pelts_objective), x64=True), check_gradient),
    ]


def _to_digits(found: np.ndarray, expected: np.ndarray, required: int) -> tuple[bool, str]:
    agreed = digits(found, expected)
    return agreed >= required, f"{agreed:.1f} digits"
