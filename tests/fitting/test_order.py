"""Matrices follow the order of `u0`, and one that could mean two orders is refused."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import optcompile as oc

T = np.linspace(0, 3, 9)
DESIGN = np.column_stack([T**2, np.cos(T), T, np.ones(9)])
Y = DESIGN @ [1, 2, 3, 4] + np.sin(7 * T) / 10
START = {"z": 1.0, "inner": {"y": np.ones(2), "b": 1.0}}
NAMES = ["z", "inner.y[0]", "inner.y[1]", "inner.b"]
COVARIANCE = np.linalg.inv(DESIGN.T @ DESIGN)


def residual(u, y):
    return u["z"] * T**2 + DESIGN[:, 1:3] @ u["inner"]["y"] + u["inner"]["b"] - y


PROBLEM = oc.LeastSquaresProblem(residual, START, Y)


@pytest.fixture(scope="module")
def errors():
    return oc.uncertainty(PROBLEM, oc.solve(PROBLEM), absolute_sigma=True)


def test_names_and_matrices_follow_u0(errors):
    stderr = np.sqrt(COVARIANCE.diagonal())
    for report in (errors, pickle.loads(pickle.dumps(errors)), jax.tree.map(np.array, errors)):
        assert report.names == list(report.to_dict()["value"]) == NAMES
        assert_allclose(report.covariance, COVARIANCE)
        assert_allclose(report.correlation, COVARIANCE / np.outer(stderr, stderr))


def test_a_report_that_a_release_pickled_keeps_its_order(errors):
    released = type(errors._unknowns)(*errors._unknowns[:8])  # as a pickle with fewer fields is loaded
    old = dataclasses.replace(errors, _unknowns=released)
    order = np.argsort(NAMES)
    assert old.names == sorted(NAMES) and str(old) == str(errors)
    assert_allclose(old.covariance, COVARIANCE[np.ix_(order, order)])


def test_derivatives_follow_u0():
    derivatives = oc.derivatives(PROBLEM)
    assert_allclose(derivatives.jacobian(START), DESIGN)
    assert_allclose(derivatives.hessian(START), DESIGN.T @ DESIGN)


def test_derivatives_by_key_and_flat_ones_for_sorted_keys_are_taken():
    by_key = PROBLEM.remake(jac=jax.jacobian(residual))
    assert_allclose(oc.derivatives(by_key).jacobian(START), DESIGN)
    start = {"a": 0.0, "b": 0.0}
    flat = oc.LeastSquaresProblem(lambda u: u["a"] * T + u["b"], start, jac=lambda u: DESIGN[:, 2:])
    assert_allclose(oc.derivatives(flat).jacobian(start), DESIGN[:, 2:])


def two_parts(u):
    return {"late": u[:1], "early": 2 * u[1:]}


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("jac", lambda: PROBLEM.remake(jac=lambda u, y: DESIGN)),
        ("jac", lambda: PROBLEM.remake(jac=lambda u, y: (T**2, DESIGN[:, 1:3], T**0))),
        ("jac", lambda: oc.LeastSquaresProblem(two_parts, [1, 1], jac=lambda u: np.diag([1, 2]))),
        ("grad", lambda: PROBLEM.remake(grad=lambda u, y: (u["z"], u["inner"]["y"], u["inner"]["b"]))),
        ("sparsity", lambda: PROBLEM.remake(sparsity=DESIGN)),
        ("sparsity", lambda: oc.LeastSquaresProblem(two_parts, [1, 1], sparsity=np.eye(2))),
        (
            "sparsity",
            lambda: oc.OptimizationProblem(jnp.sum, [1, 1], cons=two_parts, lcons=0, sparsity=np.eye(2)),
        ),
    ],
)
def test_a_matrix_that_could_mean_two_orders_is_refused(name, call):
    with pytest.raises(ValueError, match=f"{name} goes by position.*keys sorted"):
        call()
