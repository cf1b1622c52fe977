"""The control problems' minima, checked by SciPy's SLSQP."""

import pytest
from numpy.testing import assert_allclose

import optcompile as oc
from optcompile.problems import control


@pytest.mark.parametrize(
    ("build", "minima"),
    [
        (lambda: control.double_integrator(8, 0.25), [control.double_integrator_minimum(8, 0.25)]),
        (control.controller, [control.CONTROLLER_MINIMUM]),
        pytest.param(
            lambda: control.cart_pole(40),
            [control.CART_POLE_MINIMA[40], control.CART_POLE_LOWER_MINIMUM],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["double_integrator", "controller", "cart_pole"],
)
def test_the_minimum(build, minima):
    sol = oc.solve(build(), oc.SciPy("SLSQP", ftol=1e-12), maxiters=1000)
    assert sol.violation < 1e-8
    assert_allclose(sol.objective, min(minima, key=lambda x: abs(x - sol.objective)), rtol=1e-7)


def test_too_few_nodes_are_refused():
    with pytest.raises(ValueError, match="nodes"):
        control.cart_pole(1)
