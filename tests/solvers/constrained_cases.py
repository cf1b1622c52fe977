"""Small problems for both constrained solvers."""

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import optcompile as oc
from optcompile.problems import constrained

CASES = {case.name: case for case in constrained()}
HS71 = CASES["hs71"]
HS71_MULTIPLIERS = [0.55229366, -0.16146857]


def rescaled_hs71(f, u, cons):
    return {
        "u0": HS71.u0 * u,
        "p": (f, u, cons),
        "lb": HS71.lb * u,
        "ub": HS71.ub * u,
        "lcons": HS71.lcons * cons,
        "ucons": HS71.ucons * cons,
    }


SCALABLE = oc.OptimizationProblem(
    lambda u, p: p[0] * HS71.f(u / p[1], None),
    cons=lambda u, p: p[2] * HS71.cons(u / p[1], None),
    **rescaled_hs71(1.0, np.ones(4), np.ones(2)),
)


def quadratic(u, terms):
    return jnp.sum(terms[..., :2] * u**2 + terms[..., 2:] * u, axis=-1)


# Each function is `a x^2 + b y^2 + c x + d y`, so that one program serves many problems.
QUADRATICS = oc.OptimizationProblem(
    lambda u, p: quadratic(u, p[0]),
    np.zeros(2),
    np.zeros((3, 4)),
    cons=lambda u, p: quadratic(u, p[1:]),
    lcons=np.zeros(2),
    ucons=np.zeros(2),
)
IDLE = ([0, 0, 0, 0], -np.inf, np.inf)


def quadratics(f, first, second=IDLE, u0=(0, 0)):
    rows, lcons, ucons = zip(first, second, strict=True)
    return QUADRATICS.remake(u0=u0, p=np.array([f, *rows], float), lcons=lcons, ucons=ucons)


def powers(count):
    return st.lists(st.floats(-6, 6), min_size=count, max_size=count).map(lambda x: 10 ** np.array(x))


HARD = {  # each with the magnitudes of its answer
    "scaled": (quadratics([1e6, 1e6, 0, 0], ([0, 0, 1e-4, 1e-4], 1e-4, np.inf)), [0.5, 0.5]),
    "tiny": (quadratics([0, 0, 1, 1], ([1, 1, 0, 0], -np.inf, 2), u0=(1e-9, 1e-9)), [1, 1]),
    "far": (quadratics([0, 0, 1, 1], ([1, 1, 0, 0], -np.inf, 2), u0=(1e5, 3e5)), [1, 1]),
    "flat": (quadratics([1, 2, 0, 0], ([1, 1, 0, 0], 1, 1)), [1, 0]),
    "origin": (quadratics([0, 0, 0, 1], ([-1, 0, 0, 1], 0, np.inf), u0=(1, 2)), [0, 0]),
    "repeated": (quadratics([1, 1, 0, 0], ([0, 0, 1, 1], 1, 1), ([0, 0, 2, 2], 2, 2), u0=(3, 0)), [0.5, 0.5]),
    "constant": (quadratics([0, 0, 0, 0], ([1, 1, 0, 0], 25, 25), ([0, 0, 1, 0], 3, 3), u0=(1, 1)), [3, 4]),
    "concave": (quadratics([-1, -2, 0, 0], ([1, 1, 0, 0], 1, 4), u0=(1, 1)), [0, 2]),
    "idle": (quadratics([1, 1, -2, -2], ([0, 0, 1, 1], 0, 9)), [1, 1]),
    "weak": (quadratics([1, 1, -2, -2], ([0, 0, 1, 1], -np.inf, 2)), [1, 1]),
}
