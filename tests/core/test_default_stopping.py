"""The default stopping test, which judges Adam, gradient descent and users' solvers."""

import jax.numpy as jnp
import numpy as np
import pytest

import optcompile as oc

SIZE = 4


def quadratic(u, p):
    return p["gain"] * jnp.sum((p["root"] @ (u / p["unit"] - p["minimum"])) ** 2)


def valleys(dtype, steepest):
    """Quadratics in any units, half of them started on the floor of their valley."""
    rng = np.random.default_rng(0)
    for index in range(80):
        axes = np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0]
        curvatures = (steepest ** rng.random()) ** -np.array([0, *rng.random(SIZE - 2), 1])
        unit, gain, minimum = 10 ** rng.uniform(-4, 4), 10 ** rng.uniform(-6, 6), rng.uniform(0.5, 2, SIZE)
        p = {"root": np.sqrt(curvatures)[:, None] * axes, "unit": unit, "gain": gain, "minimum": minimum}
        start = minimum + (0.3 * axes[-1] if index % 2 else rng.normal(size=SIZE))
        rate = 10 ** rng.uniform(-9 if index % 4 == 1 else -4, 0)
        yield (unit * start).astype(dtype), {name: np.asarray(x, dtype) for name, x in p.items()}, rate


@pytest.mark.parametrize(
    ("dtype", "steepest", "solver"),
    [
        ("f8", 1e12, lambda rate, p: oc.GradientDescent(rate * float(p["unit"] ** 2 / p["gain"]), 0.9)),
        ("f4", 1e5, lambda rate, p: oc.Adam(rate * float(p["unit"]))),
    ],
)
@pytest.mark.compiled
def test_success_is_true_in_narrow_valleys_at_any_scale_and_rate(dtype, steepest, solver):
    problem, successes = None, 0
    for u0, p, rate in valleys(dtype, steepest):
        problem = problem.remake(u0=u0, p=p) if problem else oc.OptimizationProblem(quadratic, u0, p)
        sol = oc.solve(problem, solver(rate, p), maxiters=5000)
        if sol.success:
            successes += 1
            np.testing.assert_allclose(sol.u / p["unit"], p["minimum"], rtol=30 * np.finfo(dtype).eps ** 0.5)
    assert successes >= 10


def test_a_flat_direction_does_not_prevent_success():
    u0, p, _ = next(valleys("f8", 1.0))
    p["root"][2:] = 0
    rate = 0.2 * float(p["unit"] ** 2 / p["gain"])
    sol = oc.solve(oc.OptimizationProblem(quadratic, u0, p), oc.GradientDescent(rate, 0.5))
    assert sol.success
    np.testing.assert_allclose(p["root"] @ (sol.u / p["unit"] - p["minimum"]), 0, atol=1e-7)


@pytest.mark.slow
def test_adam_on_many_unknowns_holds_no_memory_for_the_test_until_it_is_due():
    target = np.linspace(1, 2, 100_000)
    problem = oc.OptimizationProblem(lambda u, p: ((u - p) ** 2).sum() + 1, np.zeros(target.size), target)
    report = oc.compile(problem, oc.Adam(0.05)).report()
    assert report.state_bytes + report.temp_bytes < 12 * target.nbytes
    sol = oc.solve(problem, oc.Adam(0.05))
    assert sol.success
    np.testing.assert_allclose(sol.u, target, rtol=1e-6)
