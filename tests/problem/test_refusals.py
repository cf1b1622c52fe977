"""Mistakes are refused before compiling, with the argument's name and the remedy."""

import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optcompile as oc


def f(u, p=None):
    return jnp.sum(u**2)


def problem(u0=(1.0, 2.0), **arguments):
    return oc.OptimizationProblem(f, u0, **arguments)


def with_numpy(u):
    return np.sum(np.exp(np.asarray(u)))


def with_math(u):
    return math.sin(u[0])


def with_if(u):
    return u[0] if u[0] > 0 else -u[0]


def with_count(u, count):
    return sum(u[0] ** 2 for _ in range(count))


MISTAKES = {
    "LeastSquaresProblem": lambda: oc.OptimizationProblem(lambda u: u, [1, 2]),
    r"(?s)np\.asarray\(u\).*jnp": lambda: oc.OptimizationProblem(with_numpy, [1, 2]),
    r"(?s)math\.sin\(u\[0\]\).*jnp": lambda: oc.OptimizationProblem(with_math, [1, 2]),
    r"(?s)if u\[0\] > 0.*jnp\.where": lambda: oc.OptimizationProblem(with_if, [1, 2]),
    "loop count.*closure": lambda: oc.OptimizationProblem(with_count, [1, 2], 3),
    r"lb > ub at index \[1\].*Swap": lambda: problem(lb=[0, 3], ub=[1, 2]),
    "u0 contains NaN": lambda: problem([1, np.nan]),
    "ub contains NaN": lambda: problem(ub=[1, np.nan]),
    r"lb has shape \(3,\), but u0 has shape \(2,\)": lambda: problem(lb=[0, 0, 0]),
    "lb has the unknown key 'b'": lambda: oc.OptimizationProblem(lambda u: u["a"], {"a": 1.0}, lb={"b": 0}),
    "fixed names 'b'": lambda: oc.OptimizationProblem(lambda u: u["a"], {"a": 1.0}, fixed=["b"]),
    "u0 is empty": lambda: problem([]),
    "sense must be one of 'min', 'max'": lambda: problem(sense="maximum"),
    "has_aux=True": lambda: oc.OptimizationProblem(lambda u: (f(u), u), [1, 2]),
    "maxiters must be at least 0.*-1": lambda: oc.solve(problem(), maxiters=-1),
    "learning_rate must be at least 0.*-0.1": lambda: oc.Adam(-0.1),
    "memory must be at least 1": lambda: oc.LBFGS(0),
    "'maxiter'. Did you mean 'maxiters'": lambda: oc.solve(problem(), maxiter=5),
    "'lower'": lambda: problem().remake(lower=0),
    r"write LBFGS\(\)": lambda: oc.solve(problem(), oc.LBFGS),
    r"Optax\(transformation\)": lambda: oc.solve(problem(), optax.adam(0.1)),
    "problem must be an OptimizationProblem": lambda: oc.solve(f),
    "LBFGS cannot.*InteriorPoint": lambda: oc.solve(problem(cons=f, ucons=1), oc.LBFGS()),
    "epochs=3 needs Minibatches": lambda: oc.solve(problem(), epochs=3),
    "callback_every=2 has no effect": lambda: oc.solve(problem(), callback_every=2),
    "abstol=1e-06 cannot be honoured by NelderMead": lambda: oc.solve(
        problem(), oc.NelderMead(), abstol=1e-6
    ),
    "luckiest batch": lambda: oc.solve(problem(p=oc.Minibatches(np.ones(4), 2)), save_best=True),
}


@pytest.mark.parametrize("message", MISTAKES, ids=range(len(MISTAKES)))
def test_refused(message, compiles):
    with compiles(0), pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


def test_a_solver_whose_state_changes_shape():
    class Growing(oc.Solver):
        def init(self, objective, point):
            return jnp.zeros(1)

        def step(self, objective, point, state):
            return objective.evaluate(point.u), jnp.zeros(2)

    with pytest.raises(TypeError, match="state of Growing must keep its structure"):
        oc.solve(problem(), Growing())
