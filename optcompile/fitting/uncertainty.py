"""`uncertainty`: the standard errors of a solution."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base import checks
from optcompile.base.arrays import (
    AnyArray,
    Leaves,
    PyTree,
    cast,
    namespace,
    real_mask,
    real_vectors,
)
from optcompile.base.context import is_tracer, own_precision, transforming
from optcompile.base.fits import with_leading
from optcompile.base.modes import read_mode
from optcompile.batch.arguments import Batch, read_batch
from optcompile.core.problem_info import require_room
from optcompile.core.solution import Solution
from optcompile.fitting.chunks import each_fit, each_fit_in_stages
from optcompile.fitting.constraints import ConstraintModel, constraint_model
from optcompile.fitting.curvature import (
    Measured,
    by_hessian,
    by_jacobian,
    linear_model,
    quadratic_model,
    value_and_gradient,
)
from optcompile.fitting.errors import Estimate, Uncertainty, Unknowns
from optcompile.fitting.goodness import Noise
from optcompile.fitting.own_data import check_own_data
from optcompile.fitting.sparse_curvature import by_sparse_jacobian
from optcompile.fitting.tied_errors import tied_errors
from optcompile.linalg.dense import Dense
from optcompile.problem import (
    CurveFitProblem,
    Instance,
    Model,
    OptimizationProblem,
    instance_of,
)
from optcompile.problem.names import Names
from optcompile.problem.sparsity import RESIDUAL_MATRIX
from optcompile.xla.detection import examine, examine_again

_LOG_LIKELIHOOD = 0.5  # its errordef, and that of half a sum of squares
_MOST_DENSE = 30_000_000  # entries, up to which a Jacobian that `J'J` finds singular is looked at whole
_FEWER = "Fit fewer unknowns, or state the problem as least squares with a sparse Jacobian and no cons."


def uncertainty(
    problem: OptimizationProblem,
    sol: Solution,
    *,
    absolute_sigma: bool = False,
    errordef: float = _LOG_LIKELIHOOD,
    derived: Mapping[str, Callable[[PyTree], PyTree]] | None = None,
    u0: PyTree = None,
    p: PyTree = None,
    lb: PyTree = None,
    ub: PyTree = None,
    mask: PyTree = None,
    x: PyTree = None,
    y: Any = None,
    sigma: Any = None,
    devices: Any = None,
    schedule: str = "auto",
    compile: str | None = None,
) -> Uncertainty:
    """Standard errors, covariance and correlation of a solution. It also works under `jit` and `vmap`.

    For least squares they come from the Jacobian, and for counts or any other problem from the Hessian. With
    `cons`, they are those of the directions in which the active constraints leave the unknowns free.

    Args:
        problem: The problem that was solved.
        sol: Its solution, from `solve` or `solve_batch`. If the data do not reproduce `sol.objective`, it is
            refused; under `jit` its errors are NaN.
        absolute_sigma: For least squares: whether the residuals are already divided by their true standard
            deviations. If not, the noise is estimated from their scatter.
        errordef: For a general objective: its rise at one standard error. That is 0.5 for a negative
            log-likelihood, and 1 for a chi-squared.
        derived: Functions of the unknowns, by name, for more rows in the report.
        u0: For a batch, as given to `solve_batch`.
        p: Likewise.
        lb: Likewise.
        ub: Likewise.
        mask: Likewise.
        x: Likewise.
        y: Likewise.
        sigma: Likewise.
        devices: For a batch, as in `solve_batch`.
        schedule: Likewise.
        compile: As in `solve`.

    Example:
        >>> import numpy as np, optcompile as oc
        >>> problem = oc.LeastSquaresProblem(lambda u, y: u["mean"] - y, {"mean": 0.0}, [1.0, 2.0, 3.0, 6.0])
        >>> round(float(oc.uncertainty(problem, oc.solve(problem)).stderr["mean"]), 4)
        1.0801
    """
    given = {"u0": u0, "p": p, "lb": lb, "ub": ub, "mask": mask, "x": x, "y": y, "sigma": sigma}
    batch = read_fits(problem, sol, given | {"devices": devices, "schedule": schedule}, compile)
    errors = errors_of(problem, batch, sol, absolute_sigma, errordef, sigma)
    return with_derived(errors, derived, batch.mode)


def read_fits(problem: OptimizationProblem, sol: Solution, given: Mapping[str, Any], compile: Any) -> Batch:
    """What `sol` is the solution of, given the arguments of `solve_batch`. One fit has no leading axis."""
    _check(problem, sol, given)
    if fits := np.shape(sol.retcode):
        batch = read_batch(problem, **given, fits=fits)
    else:
        batch = Batch(
            instance_of(problem if problem.state is None else problem.remake(state=sol.state)), {}, ()
        )
    return dataclasses.replace(batch, mode=read_mode(compile))


def errors_of(
    problem: OptimizationProblem,
    batch: Batch,
    sol: Solution,
    absolute_sigma: bool,
    errordef: float,
    sigma: Any,
) -> Uncertainty:
    """`sigma` is that which the batch was given, if any."""
    if problem.cons is not None and sol.multipliers is None:
        raise ValueError(
            "sol has no multipliers for the constraints in cons; pass the problem's own solution."
        )
    weighted = isinstance(problem, CurveFitProblem) and not (problem.sigma is None and sigma is None)
    model, shape, fits = batch.instance.model, batch.shape, (batch.size,)[: len(batch.shape)]
    absolute_sigma = checks.check_flag("absolute_sigma", absolute_sigma)
    _check_errordef(model, errordef)
    leaves = _read_unknowns(model, sol, shape)
    u, success = model.unknowns.join(with_leading(leaves, len(shape), fits)), sol.success
    sol = sol._reshaped(fits) if len(shape) > 1 else sol
    if model.loss is not None and not model.traces.likelihood:
        measured = _of_squares(batch, sol, u, np.full(fits, absolute_sigma))
    else:
        _check_room(batch.instance)
        level = namespace(errordef).full(fits, errordef, model.real)
        args = *each_fit(value_and_gradient, ["gradient"], batch, u), level, _constraints(batch, sol, u)
        measured = each_fit_in_stages(
            functools.partial(quadratic_model), by_hessian, ["stretched_hvp"], batch, u, *args
        )
    if not model.changing:
        with own_precision():
            slack = _slack(measured, model.eps, float(jnp.finfo(sol.objective.dtype).eps))
            same = check_own_data(sol.objective, model.signed(measured.value), slack)
        measured = _blanked(measured, same)
    tied = None
    if model.ties is not None:
        program = functools.partial(tied_errors, len(model.ties.places))
        tied = each_fit(program, ["tie_pullback"], batch, u, measured.spread)
        measured = measured._replace(on_bound=measured.on_bound | _tied_on_bound(model, u, len(fits)))
    measured, tied = with_leading((measured, tied), len(fits), shape)
    domain = batch.instance.inputs.data.domain
    unknowns = Unknowns(
        model.unknowns.template,
        model.unknowns.likes,
        absolute_sigma,
        not transforming() and any(isinstance(x, jax.Array) for x in u),
        Noise(model.residual_count, model.traces.likelihood, weighted),
        tuple(model.ties.places.tolist()) if model.ties else (),
        box=tuple(tuple(real_vectors(x).tolist()) for x in domain[1:])
        if domain and not transforming()
        else (),
        matrices_follow_u0=True,
    )
    return Uncertainty(leaves, measured, namespace(success).asarray(success), unknowns, tied)


def with_derived(errors: Uncertainty, derived: Any, mode: str) -> Uncertainty:
    if derived is None:
        return errors
    checks.check_functions("derived", derived, '"period": lambda u: 1 / u["rate"]')
    for name in derived:
        if Names(errors._tree).find(name):
            raise ValueError(f"derived names {name!r}, which is in u0 already; choose another name.")
    if not derived:
        return errors
    values, stderr = errors._propagated(lambda u: {name: fn(u) for name, fn in derived.items()}, mode)
    estimates = (Estimate(values[name], stderr[name]) for name in derived)
    unknowns = errors._unknowns._replace(derived=tuple(derived))
    return dataclasses.replace(errors, _unknowns=unknowns, _derived=tuple(estimates))


def _tied_on_bound(model: Model, u: Leaves, axes: int) -> AnyArray:
    if model.ties is None or model.ties.box is None:
        return False
    x, (low, high) = real_vectors(u, axes), (real_vectors(side) for side in model.ties.box)
    return real_mask(model.ties.flags, model.u, np) & ((x <= low) | (x >= high))


def _of_squares(batch: Batch, sol: Solution, u: Leaves, absolute_sigma: np.ndarray) -> Measured:
    differences = 0 if sol._notes is None else sol._notes.differences
    mends = is_tracer(differences) or bool(np.any(np.asarray(differences)))
    if not batch.instance.model.constrained and (measured := _sparsely(batch, u, mends, absolute_sigma)):
        return measured
    _check_room(batch.instance)
    linear, args = functools.partial(linear_model, mends), (absolute_sigma, _constraints(batch, sol, u))
    return each_fit_in_stages(linear, by_jacobian, ["jacobian"], batch, u, *args)


def _sparsely(batch: Batch, u: Leaves, mends: bool, absolute_sigma: np.ndarray) -> Measured | None:
    """None if the Jacobian is dense, or if a dense one would tell more."""
    instance, model, needs = batch.instance, batch.instance.model, [RESIDUAL_MATRIX]
    examine(batch.mode, instance, RESIDUAL_MATRIX)
    while structure := model.sparsity.sparse(RESIDUAL_MATRIX):
        require_room(instance, "uncertainty", "the factor of J'J", structure.numbers, _FEWER)
        measured = each_fit(functools.partial(by_sparse_jacobian, mends), needs, batch, u, absolute_sigma)
        if transforming() or absolute_sigma.ndim:
            return measured
        if not (measured.spread.missed and examine_again(instance, needs, u, batch.mode)):
            affordable = model.sparsity.given is None and math.prod(structure.shape) <= _MOST_DENSE
            return None if affordable and measured.spread.undetermined.any() else measured
    return None


def _constraints(batch: Batch, sol: Solution, u: Leaves) -> ConstraintModel | None:
    model, fits = batch.instance.model, np.shape(sol.retcode)
    if not model.constrained:
        return None
    leaves, second_order = jax.tree.leaves(sol.multipliers), model.loss is None or model.traces.likelihood
    multipliers = namespace(*leaves).concatenate([x.reshape(*fits, -1) for x in leaves], axis=-1)
    names = ["constraints", "pushforward", "pullback", *["constraint_hvp"] * second_order]
    return each_fit(
        functools.partial(constraint_model, second_order), names, batch, u, model.signed(multipliers)
    )


def _check_room(instance: Instance) -> None:
    model = instance.model
    numbers = Dense(model.residual_count + model.constraint_count, model.size).numbers
    require_room(instance, "uncertainty", "dense matrices", numbers, _FEWER)


def _check_errordef(model: Model, errordef: Any) -> None:
    checks.check_number("errordef", errordef, strict=True)
    if model.loss is not None and (is_tracer(errordef) or errordef != _LOG_LIKELIHOOD):
        raise ValueError(
            f"errordef={errordef} is for a general objective. For least squares leave it out, and pass "
            "absolute_sigma=True if the residuals are divided by their true standard deviations."
        )


def _check(problem: Any, sol: Any, given: Mapping[str, Any]) -> None:
    if not isinstance(problem, OptimizationProblem):
        raise TypeError(f"problem must be the problem that was solved, not {problem!r:.60}.")
    if not isinstance(sol, Solution):
        raise TypeError(f"sol must be the Solution that solve returned, not {sol!r:.60}.")
    if problem.state is not None and np.ndim(sol.retcode):
        raise ValueError("Each fit of sol has a state of its own; pass them one at a time, as sol[i].")
    for name, value in given.items():
        if value is not None and not (name == "schedule" and value == "auto") and not np.ndim(sol.retcode):
            remedy = "leave it out" if name in ("devices", "schedule") else f"pass problem.remake({name}=...)"
            raise ValueError(f"{name} is for a batch, but sol is one fit; {remedy}.")


def _read_unknowns(model: Model, sol: Solution, fits: tuple[int, ...]) -> Leaves:
    """A copy of the leaves of `sol.u`, which must be shaped like the problem's."""
    likes = model.unknowns.likes
    try:
        u = model.unknowns.template.arrays(sol.u)
        fitting = [np.shape(x) for x in u] == [fits + like.shape for like in likes]
    except (ValueError, TypeError):
        fitting = False
    if not fitting:
        raise ValueError(f"sol.u = {sol.u!r:.60} is not shaped like the problem's u0; pass its own solution.")
    return [
        cast(x if isinstance(x, jax.Array) else np.array(x), like.dtype)
        for x, like in zip(u, likes, strict=True)
    ]


def _slack(measured: Measured, eps: float, solve_eps: float) -> AnyArray:
    """That of the objective in the solve, which under `jit` may have had less precision than the problem."""
    if solve_eps <= eps:
        return measured.slack
    size = abs(measured.value)
    of_terms = abs(measured.slack - eps**0.5 * size)  # the part that does not shrink with the objective
    return solve_eps**0.5 * size + solve_eps / eps * of_terms


def _blanked(measured: Measured, same: AnyArray) -> Measured:
    """With NaN for the errors of the fits whose data are not known to be the `same` as those fitted."""
    on_host = namespace(same) is np
    if on_host and same.all():
        return measured

    def blanked(x: AnyArray) -> AnyArray:
        if on_host and isinstance(x, np.ndarray):
            x[~same] = np.nan  # in place, as these can fill much of the memory
            return x
        with own_precision():
            return jnp.where(jnp.expand_dims(same, range(np.ndim(same), x.ndim)), x, np.nan)

    names = [x for x in ("stderr", "covariance", "correlation") if getattr(measured, x) is not None]
    spread = measured.spread._replace(sigma=blanked(measured.spread.sigma))
    return measured._replace(spread=spread, **{name: blanked(getattr(measured, name)) for name in names})
