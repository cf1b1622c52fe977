"""A Jacobian that is taken one column at a time is that of plain forward mode."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile.problem.columns import matrix_of

X = np.linspace(0.1, 2, 40)
U = np.linspace(0.5, 1.5, 12)
TERMS = [
    lambda u, i: u[i] * jnp.exp(-X * u[i - 1]),
    lambda u, i: u.reshape(3, 4).T[i % 4, i % 3] / (X + u[-1]),
    lambda u, i: jnp.where(X > 1, jnp.unstack(u)[i], 0),
    lambda u, i: jax.nn.softplus(u[i] - X),
    lambda u, i: (u[i // 2 : i // 2 + 2, None] * X).sum(0),
    lambda u, i: jnp.concatenate([u[i] * X[:5], X[5:]]),
    lambda u, i: (1 / (u[i] + 1j * X)).imag,
    lambda u, i: u[i],
]


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(TERMS), st.integers(0, 11), st.booleans()), min_size=2, max_size=5))
def test_sums_and_differences_of_terms(terms):
    def model(u):
        total = X
        for term, index, subtracts in terms:
            total = term(u, index) - total if subtracts else total + term(u, index)
        return total

    def by_columns(u):
        return matrix_of(jax.linearize(model, u)[1], u, is_stored=False).T

    with jax.enable_x64(True):
        found, expected = jax.jit(lambda u: (by_columns(u), jax.jacfwd(model)(u)))(U)
    assert_allclose(found, expected, atol=1e-14)


def test_a_term_with_no_finite_slope_spoils_only_its_own_column():
    problem = oc.LeastSquaresProblem(
        lambda u: sum(jnp.sin(u[i] * X) for i in range(11)) + jnp.sqrt(X * (u[11] - 1.5)), U
    )
    assert_allclose(oc.derivatives(problem).jacobian(U)[:, :11], X[:, None] * np.cos(np.outer(X, U[:11])))
