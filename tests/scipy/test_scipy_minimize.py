"""The same calls through `scipy.optimize.minimize` and through ours.

SciPy is the reference for the interface only. Whether its differenced gradients converge depends on rounding.
"""

import math
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from optcompile.scipy import (
    Bounds,
    LinearConstraint,
    NonlinearConstraint,
    OptimizeResult,
    OptimizeWarning,
    minimize,
)

START = [-1.2, 1.0]
ROSEN_MINIMUM = [1, 1, 0]  # the unknowns, then the value
ON_COMPILED = "SciPy, on compiled functions"


def rosen(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def rosen_der(x):
    return [-2 * (1 - x[0]) - 400 * x[0] * (x[1] - x[0] ** 2), 200 * (x[1] - x[0] ** 2)]


def bowl(x):
    return (x[0] - 1) ** 2 + (x[1] - 2.5) ** 2


def both(*args, **kwargs):
    ours = minimize(*args, **kwargs)
    with jax.enable_x64(True):
        theirs = optimize.minimize(*args, **kwargs)
    assert isinstance(ours, OptimizeResult)
    assert (type(ours.x), ours.x.dtype) == (np.ndarray, np.float64)
    return ours, theirs


def assert_solved(result, minimum, atol=1e-4, status=0):
    assert (result.success, result.status) == (True, status)
    assert_allclose([*result.x, result.fun], minimum, rtol=0, atol=atol)


def both_cut_short(**kwargs):
    """A limit or a callback ends these runs far from the minimum, so SciPy's status is certain."""
    ours, theirs = both(rosen, START, **kwargs)
    assert (ours.success, ours.status) == (False, theirs.status)
    return ours, theirs


def assert_run_by_scipy(*args, **kwargs):
    """The same code runs twice, so every bit agrees, whatever its outcome."""
    ours, theirs = both(*args, **kwargs)
    assert (ours.solver, ours.success, ours.status) == ("SciPy", theirs.success, theirs.status)
    assert [*ours.x, ours.fun] == [*theirs.x, theirs.fun]


@pytest.mark.parametrize(
    ("method", "solver"),
    [
        (None, "optcompile.BFGS"),
        ("l-bfgs-b", "optcompile.LBFGS"),
        ("Nelder-Mead", "optcompile.NelderMead"),
        ("SLSQP", "optcompile.LBFGS"),
        ("CG", ON_COMPILED),
        ("Powell", ON_COMPILED),
    ],
)
def test_values_and_fields(method, solver):
    ours, theirs = both(rosen, START, method=method)
    assert_solved(ours, ROSEN_MINIMUM)
    assert ours.solver == solver
    assert ours.keys() - theirs.keys() == {"solver"}
    for name, value in theirs.items():
        assert np.shape(ours[name][0] if name == "final_simplex" else ours[name]) == np.shape(
            value[0] if name == "final_simplex" else value
        )


def test_hess_inv_is_the_inverse_hessian():
    exact = np.linalg.inv(optimize.rosen_hess(np.ones(2)))
    assert_allclose(minimize(rosen, START).hess_inv, exact, rtol=1e-5)
    operator = minimize(rosen, START, method="L-BFGS-B").hess_inv
    assert_allclose(operator @ np.ones(2), exact.sum(1), rtol=1e-5)
    assert_allclose(pickle.loads(pickle.dumps(operator)).todense(), exact, rtol=1e-5)


def test_the_users_derivatives_are_the_ones_used():
    def hess(x):
        return jnp.array([[2 - 400 * x[1] + 1200 * x[0] ** 2, -400 * x[0]], [-400 * x[0], 200]])

    def opaque(x):
        return rosen(jax.lax.stop_gradient(x)), jnp.array(rosen_der(x))

    ours, theirs = both(opaque, START, method="trust-exact", jac=True, hess=hess)
    assert_solved(ours, ROSEN_MINIMUM)
    assert (ours.solver, theirs.keys() - ours.keys()) == ("optcompile.TrustRegionNewton", set())
    exact = {"method": "trust-ncg", "options": {"initial_trust_radius": 9.0, "maxiter": 1}}
    assert_allclose(minimize(bowl, [0, 0], hessp=lambda x, v: 4 * v, **exact).x, [0.5, 1.25])


@pytest.mark.parametrize(
    "bounds",
    [
        [(None, 0.5), (None, None)],
        ((-2, 0.5), (-np.inf, 9)),
        np.array([[-2, 0.5], [-2, 2]]),
        Bounds(-2, [0.5, 2]),
        Bounds(ub=0.5),
        [(None, 0.5)],
    ],
)
def test_each_spelling_of_bounds(bounds):
    ours, _ = both(rosen, START, bounds=bounds)
    assert_solved(ours, [0.5, 0.25, 0.25])
    assert (ours.x[0], ours.solver) == (0.5, "optcompile.LBFGS")


def test_args_of_every_kind():
    def fun(x, count, name, weights, digits, table):
        total = sum((x[i] - weights[i]) ** 2 for i in range(count)) + 10**-digits
        return total + next(iter(table.values())) if name == "plus" else total

    ours, _ = both(fun, [0, 0], (2, "plus", [3, 4], 1, {"z": 5.0, "a": 7.0}), "CG")
    assert_solved(ours, [3, 4, 5.1])
    assert (ours.fun, ours.solver) == (pytest.approx(5.1), ON_COMPILED)
    branching = minimize(lambda x, y: (x[0] - np.log(y[y > 1]).sum()) ** 2, 0, np.array([1, np.e]), "CG")
    assert (branching.x[0], branching.solver) == (pytest.approx(1), ON_COMPILED)


def test_a_loop_with_new_data_and_fresh_lambdas_compiles_once(compiles):
    def solved(n, data):
        return minimize(
            lambda x, n, c: (x[0] - 10**-n * c - data.sum()) ** 2 + x[1] ** 2, [0, 1], (n, 1.0 + n)
        ).x[0]

    def data(n):
        return jax.device_put(np.full(3, n, np.float32))

    solved(1, data(1))
    with compiles(0):
        assert [solved(n, data(n)) for n in (2, 3)] == pytest.approx([6.03, 9.004])


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "Nelder-Mead", "CG"])
def test_limits_and_callbacks(method):
    ours, theirs = both_cut_short(method=method, options={"maxiter": 3})
    assert ours.nit == theirs.nit == 3
    seen = []
    ours = minimize(rosen, START, method=method, callback=seen.append, options={"maxiter": 5})
    assert len(seen) == (4 if method == "Nelder-Mead" else 5)  # SciPy's loop, which counts from one
    assert_allclose(seen[-1], ours.x)

    def stop(intermediate_result):
        assert intermediate_result.fun == pytest.approx(rosen(intermediate_result.x))
        raise StopIteration

    assert both_cut_short(method=method, callback=stop)[0].status == 99


@pytest.mark.parametrize("method", ["BFGS", "Newton-CG", "trust-ncg", "trust-constr", "COBYQA"])
def test_a_limit_under_disp_and_a_stop_end_as_in_scipy(method):
    call = {"method": method}
    if method in ("Newton-CG", "trust-ncg"):
        call |= {"jac": jax.grad(rosen), "hess": jax.hessian(rosen)}

    def stop(intermediate_result):
        raise StopIteration

    ours, theirs = both(rosen, START, callback=stop, **call)
    assert (ours.success, ours.status) == (False, theirs.status) and "callback" in ours.message
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours, theirs = both_cut_short(options={"maxiter": 2, "disp": True}, **call)
    kinds = [x.category for x in caught if "Maximum number of iterations" in str(x.message)]
    assert kinds == kinds[-1:] * 2 and bool(kinds) == (method not in ("trust-constr", "COBYQA"))
    assert ours.keys() >= theirs.keys()


def test_the_pairs_of_hess_inv_give_its_matrix():
    curvature = np.diag([1.0, 4, 9, 30]) + 0.5

    def hess_inv(**options):
        result = minimize(lambda x: x @ curvature @ x / 2, np.ones(4), method="L-BFGS-B", options=options)
        return result.hess_inv

    for whole in (hess_inv(), pickle.loads(pickle.dumps(hess_inv()))):
        rebuilt = optimize.LbfgsInvHessProduct(whole.sk, whole.yk)
        assert isinstance(whole, optimize.LbfgsInvHessProduct) and whole.n_corrs == 4
        assert_allclose([rebuilt.todense(), whole @ np.eye(4)], [np.linalg.inv(curvature)] * 2, atol=1e-10)
        assert_allclose(whole.rho, rebuilt.rho)
    short = hess_inv(maxcor=2)
    assert short.sk.shape == (2, 4)
    assert_allclose(short.yk, short.sk @ curvature, atol=1e-12)


@pytest.mark.parametrize("upper", [1.0, np.inf])
def test_trust_constr_has_every_field(upper):
    call = {"method": "trust-constr", "constraints": NonlinearConstraint(lambda x: x[0] - x[1], 1, upper)}
    ours, theirs = both(bowl, [2, 0], **call)
    assert ours.keys() >= theirs.keys() and ours.method == theirs.method
    assert ours.constr_nfev == [ours.nfev] and ours.get("barrier_parameter", 0) < 1e-6
    assert ours.constr_penalty == pytest.approx(2.5, rel=1e-5)  # the multiplier


def test_options(capsys):
    usual = minimize(rosen, START, options={"disp": True, "return_all": True})
    assert "Success" in capsys.readouterr().out
    assert_allclose(np.array(usual.allvecs)[[0, usual.nit]], [START, usual.x])
    assert minimize(rosen, START, tol=0.1).nit < usual.nit
    assert np.abs(minimize(rosen, START, options={"gtol": 1e-11}).jac).max() < 1e-11
    assert both_cut_short(method="Nelder-Mead", options={"maxfev": 30})[0].nfev <= 30
    assert both_cut_short(method="L-BFGS-B", options={"maxfun": 10})[0].nfev <= 12
    nearly = minimize(rosen, START, options={"maxiter": usual.nit - 1})
    assert (nearly.success, nearly.status, nearly.fun < 1e-10) == (False, 1, True)
    exact, differenced = (minimize(rosen, START, options=option) for option in ({"c2": 0.5}, {"eps": 1e-9}))
    assert exact.solver == differenced.solver == ON_COMPILED
    assert_solved(exact, ROSEN_MINIMUM)
    assert differenced.status in (0, 2)  # rounding in the differences may fail the last line search
    assert_allclose([*differenced.x, differenced.fun], ROSEN_MINIMUM, atol=1e-4)
    with pytest.warns(OptimizeWarning, match="maxiters"):
        assert minimize(rosen, START, options={"maxiters": 1}).success


def test_scipys_loop_is_contradicted_where_it_is_wrong():
    def tiny(x):
        return 1e-9 * rosen(x)

    assert optimize.minimize(tiny, START, method="CG").success
    assert not minimize(tiny, START, method="CG").success


def test_constraint_dicts():
    constraints = [
        {"type": "ineq", "fun": lambda x, a: x[0] - a * x[1] + 2, "args": (2,)},
        {"type": "ineq", "fun": lambda x: -x[0] - 2 * x[1] + 6, "jac": lambda x: np.array([-1, -2])},
        {"type": "eq", "fun": lambda x: x[0] - 1.2},
    ]
    call, minimum = {"constraints": constraints, "bounds": [(0, None)] * 2}, [1.2, 1.6, 0.85]
    ours, theirs = both(bowl, [2, 0], **call)
    assert_solved(ours, minimum)
    assert (ours.solver, ours.multipliers.shape) == (
        "optcompile.InteriorPoint",
        theirs.multipliers.shape,
    )
    assert_allclose(ours.multipliers, [-0.5, 0.9, 0], atol=1e-4)  # the equality comes first
    assert_allclose(ours.jac, [0.4, -1.8], atol=1e-4)
    assert_solved(minimize(bowl, [2, 0], **call, options={"maxiter": 5}), minimum)
    ours, _ = both(bowl, [2, 0], constraints=constraints, method="COBYLA")
    assert_solved(ours, minimum, atol=1e-3)
    assert ours.solver == ON_COMPILED


@pytest.mark.filterwarnings("ignore:delta_grad")
@pytest.mark.slow
def test_constraint_objects():
    constraints = [
        LinearConstraint([[1, 1], [1, 0]], -np.inf, [9, 0.2]),
        NonlinearConstraint(lambda x: x @ x, 0.5, 1),
    ]
    x = np.array([0.2, np.sqrt(0.96)])  # where the line x[0] = 0.2 meets the unit circle
    on_line, on_circle = np.linalg.solve(np.column_stack([[1, 0], 2 * x]), 2 * ([1, 2.5] - x))
    ours, theirs = both(bowl, [0.1, 0.8], method="trust-constr", constraints=constraints)
    assert_solved(ours, [*x, bowl(x)], status=1)
    expected = {"v": [0, on_line, on_circle], "constr": [x.sum(), 0.2, 1], "jac": [[1, 1], [1, 0], 2 * x]}
    for name, value in expected.items():
        assert [part.shape for part in ours[name]] == [part.shape for part in theirs[name]]
        assert_allclose(np.concatenate(ours[name]), value, atol=1e-4)
    ours, theirs = both(bowl, [0.1, 0.8], constraints=constraints)
    assert_solved(ours, [*x, bowl(x)])
    assert ours.multipliers.shape == theirs.multipliers.shape
    assert_allclose(ours.multipliers, [0, on_line, 0, on_circle], atol=1e-4)
    constraints[0] = LinearConstraint([[1, 1], [1, 0]], -np.inf, [-9, 0.2])
    assert minimize(bowl, [0.1, 0.8], constraints=constraints).status == 4


def test_an_untraceable_function_runs_in_scipy_with_its_line_shown():
    def with_math(x):
        return math.cosh(x[0] - 2) + jnp.square(x[1])

    def with_printing(x):
        return len(f"{x[0]:+.1e}") + bowl(x)

    def with_a_penalty(x):
        try:
            return with_math(x)
        except Exception:
            return 1e10

    for fun, line in ((with_math, "math.cosh"), (with_printing, "return len"), (with_a_penalty, "catch")):
        with pytest.warns(UserWarning, match=line):
            assert_run_by_scipy(fun, START)


def test_a_derivative_that_is_not_finite_at_the_start_is_differenced():
    result = minimize(lambda x: jnp.linalg.norm(x) ** 2 - x[0], [0, 0], method="L-BFGS-B")
    assert result.success and result.solver == "optcompile.LBFGS" and "finite differences" in result.message
    np.testing.assert_allclose(result.x, [0.5, 0], atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fun", "limit", "answer"),
    [
        (lambda x: jnp.linalg.norm(x) ** 2 - x[0], lambda x: 1 - x[1], [0.5, 0]),
        (lambda x: -x[0], lambda x: 1 - jnp.linalg.norm(x), [1, 0]),
    ],
)
def test_a_constrained_start_may_have_no_finite_derivative(fun, limit, answer):
    result = minimize(fun, [0, 0], constraints={"type": "ineq", "fun": limit})
    assert result.success and result.solver == "optcompile.InteriorPoint"
    np.testing.assert_allclose(result.x, answer, atol=1e-7)


@pytest.mark.parametrize(
    "mistake",
    [
        {"x0": [[1, 2]]},
        {"method": "simplex"},
        {"bounds": [(0, 1)] * 3},
        {"bounds": [(1, 0)] * 2},
        {"fun": lambda x: x},
        {"fun": lambda x: x.no},
        {"args": (1,)},
        {"constraints": {"fun": rosen}},
        {"constraints": {"type": "eq"}},
        {"constraints": {"type": "le", "fun": rosen}},
    ],
)
def test_the_same_exceptions(mistake):
    call = {"fun": rosen, "x0": START} | mistake
    with pytest.raises(Exception) as theirs:
        optimize.minimize(**call)
    with pytest.raises(theirs.type):
        minimize(**call)


def test_what_cannot_be_honoured_is_refused_by_name():
    for name, call in [
        ("bounds", {"method": "CG", "bounds": [(0, 1)] * 2}),
        ("constraints", {"method": "BFGS", "constraints": {"type": "eq", "fun": bowl}}),
        ("keep_feasible", {"constraints": NonlinearConstraint(bowl, 0, 1, keep_feasible=True)}),
        ("workers", {"options": {"workers": 2}}),
    ]:
        with pytest.raises(ValueError, match=name):
            minimize(rosen, START, **call)
