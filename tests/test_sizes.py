"""Work that could not fit in memory is refused, and the process lives."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optcompile as oc

MILLION = np.zeros(10**6)


def bowl(u):
    return jnp.sum((u - 1) ** 2)


def problem(u0=MILLION, **arguments):
    return oc.OptimizationProblem(bowl, u0, **arguments)


TOO_LARGE = {
    "hessian needs 16,000.0 GB.*hvp": lambda: oc.derivatives(problem()).hessian(MILLION),
    "jacobian needs": lambda: oc.derivatives(oc.LeastSquaresProblem(jnp.sin, MILLION)).jacobian(MILLION),
    "starts=1,000,000,000 is too many": lambda: oc.solve(
        problem(0.0, lb=-1, ub=2), oc.MultiStart(oc.LBFGS(), starts=10**9)
    ),
    "solve_batch needs.*several calls": lambda: oc.solve_batch(
        problem(np.zeros(2)), u0=np.broadcast_to(0.0, (10**12, 2))
    ),
    "LBFGS needs.*smaller memory": lambda: oc.solve(problem(), oc.LBFGS(10**6)),
    "SciPy's BFGS needs.*L-BFGS-B": lambda: oc.solve(problem(), oc.SciPy("BFGS")),
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_refused_before_compiling(message, compiles):
    with compiles(0), pytest.raises(ValueError, match=message):
        TOO_LARGE[message]()


@pytest.mark.compiled
def test_a_function_that_needs_too_much_is_refused_before_it_runs():
    def sorted_pairs(u):
        return jnp.sort((u[:, None] - u).ravel())[::7].sum()

    with pytest.raises(ValueError, match=r"The problem needs .* GB for its intermediate arrays"):
        oc.derivatives(oc.OptimizationProblem(sorted_pairs, MILLION)).value(MILLION)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or jax.default_backend() != "cpu", reason="a cap on a Linux host")
def test_under_a_cap_on_memory(python):
    """Each of these takes a few gigabytes."""
    printed = python("""
        import mmap, resource
        import jax.numpy as jnp, numpy as np, optcompile as oc

        def problem(size, **box):
            return oc.OptimizationProblem(lambda u: jnp.sum((u - 1) ** 2), np.zeros(size), **box)

        descent = oc.GradientDescent(0.5)
        oc.solve(problem(2), descent)
        cap = int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE + 2 * 10**9
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        starts = np.broadcast_to(0.0, (10**6, 400))
        for call in (
            lambda: oc.derivatives(problem(20_000)).hessian(np.zeros(20_000)),
            lambda: oc.solve(problem(20_000), oc.BFGS()),
            lambda: oc.solve(problem(2, lb=0, ub=2), oc.MultiStart(oc.LBFGS(), starts=4 * 10**7)),
            lambda: oc.solve_batch(problem(400), descent, u0=starts),
            lambda: oc.solve_batch(problem(2), descent, u0=starts[:2, :2], history=True, maxiters=10**9),
        ):
            try:
                call()
            except ValueError as error:
                print(str(error).split()[0])
        print(oc.solve(problem(2), descent).retcode)
    """)
    assert printed.split() == ["hessian", "BFGS", "MultiStart", "solve_batch", "history=True", "Success"]
