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
from optcompile.base.arrays import AnyArray, Leaves, PyTree, cast, namespace, real_mask, real_vectors
from optcompile.base.context import is_tracer, own_precision, transforming
from optcompile.base.modes import read_mode
from optcompile.base.results import with_leading
from optcompile.batch.arguments import Batch, read_batch
from optcompile.core.problem_info import require_room
from optcompile.core.solution import Solution
from optcompile.fitting.covariance import Measured, from_hessian, from_jacobian, linear_model, quadratic_model
from optcompile.fitting.each_fit import each_fit, each_fit_in_stages
from optcompile.fitting.errors import Estimate, Uncertainty, Unknowns, tied_errors
from optcompile.fitting.parts import noise_of, parts_needed, parts_of_chi2
from optcompile.fitting.sparse_covariance import from_sparse_jacobian
from optcompile.linalg.dense import Dense
from optcompile.problem import Instance, Model, OptimizationProblem, instance_of
from optcompile.problem.model import RESIDUAL_MATRIX
from optcompile.problem.names import Names
from optcompile.xla.detection import examine, examine_again

_LOG_LIKELIHOOD = 0.5  # its errordef, and that of half a sum of squares
_MOST_DENSE = 30_000_000  # entries, up to which a Jacobian that `J'J` finds singular is looked at whole
_FEWER = "Fit fewer unknowns, or state the problem as least squares with a sparse Jacobian and no cons."
_OF_CONSTRAINTS = ["constraints", "pushforward", "pullback"]  # a problem without any leaves these out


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
    cov: Any = None,
    sigma_x: PyTree = None,
    priors: Mapping[str, Any] | None = None,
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
            deviations. If not, the noise is estimated from their scatter. With priors it never is.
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
        cov: Likewise.
        sigma_x: Likewise.
        priors: Likewise.
        devices: For a batch, as in `solve_batch`.
        schedule: Likewise.
        compile: As in `solve`.

    Example:
        >>> import numpy as np, optcompile as oc
        >>> problem = oc.LeastSquaresProblem(lambda u, y: u["mean"] - y, {"mean": 0.0}, [1.0, 2.0, 3.0, 6.0])
        >>> round(float(oc.uncertainty(problem, oc.solve(problem)).stderr["mean"]), 4)
        1.0801
    """
    given = {"u0": u0, "p": p, "lb": lb, "ub": ub, "mask": mask, "priors": priors}
    given |= {"x": x, "y": y, "sigma": sigma, "cov": cov, "sigma_x": sigma_x}
    batch = read_fits(problem, sol, given | {"devices": devices, "schedule": schedule}, compile)
    return errors_of(problem, batch, sol, absolute_sigma, errordef, derived)


def read_fits(problem: OptimizationProblem, sol: Solution, given: Mapping[str, Any], compile: Any) -> Batch:
    """What `sol` is the solution of, given the arguments of `solve_batch`. One fit has no leading axis."""
    if not isinstance(problem, OptimizationProblem):
        raise TypeError(f"problem must be the problem that was solved, not {problem!r:.60}.")
    if not isinstance(sol, Solution):
        raise TypeError(f"sol must be the Solution that solve returned, not {sol!r:.60}.")
    if fits := np.shape(sol.retcode):
        if problem.state is not None:
            raise ValueError("Each fit of sol has a state of its own; pass them one at a time, as sol[i].")
        return dataclasses.replace(read_batch(problem, **given, fits=fits), mode=read_mode(compile))
    for name, value in given.items():
        if value is not None and not (name == "schedule" and value == "auto"):
            remedy = "leave it out" if name in ("devices", "schedule") else f"pass problem.remake({name}=...)"
            raise ValueError(f"{name} is for a batch, but sol is one fit; {remedy}.")
    if problem.state is not None:
        problem = problem.remake(state=sol.state)
    return Batch(instance_of(problem), {}, (), mode=read_mode(compile))


def errors_of(
    problem: OptimizationProblem,
    batch: Batch,
    sol: Solution,
    absolute_sigma: bool,
    errordef: float,
    derived: Mapping[str, Callable[[PyTree], PyTree]] | None,
) -> Uncertainty:
    if problem.cons is not None and sol.multipliers is None:
        raise ValueError(
            "sol has no multipliers for the constraints in cons; pass the problem's own solution."
        )
    model = batch.instance.model
    if sol._kinks_rewritten and (model.loss is None or model.constrained):
        raise ValueError(
            "sol is by Epigraph, and at a kink there is no curvature to give errors. Take them from a "
            "bootstrap, by solve_batch with Epigraph() on resampled data."
        )
    absolute_sigma = checks.check_flag("absolute_sigma", absolute_sigma) or bool(model.traces.priors)
    _check_errordef(model, errordef)
    leaves = _read_unknowns(model, sol, batch.shape)
    success = namespace(sol.success).asarray(sol.success)

    # The work is done with the fits along one axis, however many the caller has.
    rows = (batch.size,) if batch.shape else ()
    u = model.unknowns.join(with_leading(leaves, len(batch.shape), rows))
    if len(batch.shape) > 1:
        sol = sol._reshaped(rows)
    if model.loss is None or model.traces.likelihood:
        measured = _of_objective(batch, sol, u, namespace(errordef).full(rows, errordef, model.real))
    else:
        measured = _of_least_squares(batch, sol, u, np.full(rows, absolute_sigma))
    if not model.changing:
        measured = _checked_against_data(model, sol, measured)
    tied = None
    if model.ties is not None:
        program = functools.partial(tied_errors, len(model.ties.places))
        tied = each_fit(program, ["tie_pullback"], batch, u, measured.spread)
        measured = measured._replace(on_bound=measured.on_bound | _tied_on_bound(model, u, len(rows)))
    noise = noise_of(batch.instance)
    parts = each_fit(parts_of_chi2, parts_needed(noise), batch, u) if noise.sets or noise.priors else None
    measured, tied, parts = with_leading((measured, tied, parts), len(rows), batch.shape)

    unknowns = Unknowns(
        template=model.unknowns.template,
        likes=model.unknowns.likes,
        absolute_sigma=absolute_sigma,
        on_device=not transforming() and any(isinstance(x, jax.Array) for x in u),
        noise=noise,
        tied=tuple(model.ties.places.tolist()) if model.ties else (),
        box=_domain_of_blackbox(batch.instance),
        matrices_follow_u0=True,
    )
    errors = Uncertainty(
        _u=leaves, _measured=measured, _success=success, _unknowns=unknowns, _tied=tied, _parts=parts
    )
    return errors if derived is None else _with_derived(errors, derived, batch.mode)


def _check_errordef(model: Model, errordef: Any) -> None:
    checks.check_number("errordef", errordef, strict=True)
    if model.loss is not None and (is_tracer(errordef) or errordef != _LOG_LIKELIHOOD):
        raise ValueError(
            f"errordef={errordef} is for a general objective. For least squares leave it out, and pass "
            "absolute_sigma=True if the residuals are divided by their true standard deviations."
        )


def _read_unknowns(model: Model, sol: Solution, fits: tuple[int, ...]) -> Leaves:
    """A copy of the leaves of `sol.u`, which must be shaped like the problem's."""
    likes = model.unknowns.likes
    try:
        u = model.unknowns.template.arrays(sol.u)
        matches = [np.shape(x) for x in u] == [fits + like.shape for like in likes]
    except (ValueError, TypeError):
        matches = False
    if not matches:
        raise ValueError(f"sol.u = {sol.u!r:.60} is not shaped like the problem's u0; pass its own solution.")
    copies = [x if isinstance(x, jax.Array) else np.array(x) for x in u]
    return list(map(cast, copies, model.unknowns.dtypes))


def _tied_on_bound(model: Model, u: Leaves, axes: int) -> AnyArray:
    if model.ties is None or model.ties.box is None:
        return False
    x = real_vectors(u, axes)
    low, high = map(real_vectors, model.ties.box)
    return real_mask(model.ties.flags, model.u, np) & ((x <= low) | (x >= high))


def _domain_of_blackbox(instance: Instance) -> tuple[tuple[float, ...], ...]:
    domain = instance.inputs.data.domain
    if domain is None or transforming():
        return ()
    return tuple(tuple(real_vectors(side).tolist()) for side in (domain.low, domain.high))


def _with_derived(errors: Uncertainty, derived: Mapping[str, Callable[..., Any]], mode: str) -> Uncertainty:
    checks.check_functions("derived", derived, '"period": lambda u: 1 / u["rate"]')
    for name in derived:
        if Names(errors._tree).find(name):
            raise ValueError(f"derived names {name!r}, which is in u0 already; choose another name.")
    if not derived:
        return errors
    values, stderr = errors._propagated(lambda u: {name: fn(u) for name, fn in derived.items()}, mode)
    estimates = tuple(Estimate(values[name], stderr[name]) for name in derived)
    unknowns = errors._unknowns._replace(derived=tuple(derived))
    return dataclasses.replace(errors, _unknowns=unknowns, _derived=estimates)


# The choice of a covariance


def _of_objective(batch: Batch, sol: Solution, u: Leaves, errordef: AnyArray) -> Measured:
    _require_dense_room(batch.instance)
    names = ["gradient", "stretched_hvp", *_OF_CONSTRAINTS, "constraint_hvp"]
    derivatives = functools.partial(quadratic_model)
    return each_fit_in_stages(derivatives, from_hessian, names, batch, u, _multipliers(batch, sol), errordef)


def _of_least_squares(batch: Batch, sol: Solution, u: Leaves, absolute_sigma: np.ndarray) -> Measured:
    differences = 0 if sol._notes is None else sol._notes.differences
    took_differences = is_tracer(differences) or bool(np.any(np.asarray(differences)))
    if not batch.instance.model.constrained:
        measured = _of_sparse_least_squares(batch, u, took_differences, absolute_sigma)
        if measured is not None:
            return measured
    _require_dense_room(batch.instance)
    names = ["jacobian", *_OF_CONSTRAINTS]
    derivatives = functools.partial(linear_model, took_differences)
    multipliers = _multipliers(batch, sol)
    return each_fit_in_stages(derivatives, from_jacobian, names, batch, u, multipliers, absolute_sigma)


def _of_sparse_least_squares(
    batch: Batch, u: Leaves, took_differences: bool, absolute_sigma: np.ndarray
) -> Measured | None:
    """None if the Jacobian is dense, or if a dense one would tell more."""
    instance = batch.instance
    sparsity = instance.model.sparsity
    program = functools.partial(from_sparse_jacobian, took_differences)
    examine(batch.mode, instance, RESIDUAL_MATRIX)
    while structure := sparsity.sparse(RESIDUAL_MATRIX):
        require_room(instance, "uncertainty", "the factor of J'J", structure.numbers, _FEWER)
        measured = each_fit(program, [RESIDUAL_MATRIX], batch, u, absolute_sigma)
        if transforming() or batch.shape:
            return measured
        widened = measured.spread.missed and examine_again(instance, [RESIDUAL_MATRIX], u, batch.mode)
        if not widened:
            may_be_dense = sparsity.given is None and math.prod(structure.shape) <= _MOST_DENSE
            return None if may_be_dense and measured.spread.undetermined.any() else measured
    return None


def _multipliers(batch: Batch, sol: Solution) -> AnyArray | None:
    """Those of each fit as one vector, in terms of minimising."""
    model = batch.instance.model
    if not model.constrained:
        return None
    leaves = [x.reshape(*np.shape(sol.retcode), -1) for x in jax.tree.leaves(sol.multipliers)]
    return model.signed(namespace(*leaves).concatenate(leaves, axis=-1))


def _require_dense_room(instance: Instance) -> None:
    model = instance.model
    numbers = Dense(model.residual_count + model.constraint_count, model.size).numbers
    require_room(instance, "uncertainty", "dense matrices", numbers, _FEWER)


# The check that a result is a fit to the data that come with it


def check_own_data(claimed: AnyArray, found: AnyArray, slack: AnyArray) -> AnyArray:
    """Refuse a result unless the objective that it has `claimed` is `found` again, within the `slack`.

    The arrays may have an axis of fits. It returns whether they agree, which is false only where nothing can
    be refused: for a fit that has no objective, and under a JAX transformation.
    """
    xp = namespace(claimed, found)
    claimed = xp.asarray(claimed)
    found = xp.asarray(found)
    with np.errstate(invalid="ignore"):
        same = xp.abs(found - claimed) <= xp.nan_to_num(xp.asarray(slack))
    wrong = ~same & xp.isfinite(claimed)
    if is_tracer(wrong) or not wrong.any():
        return same
    if not wrong.ndim:
        raise ValueError(
            f"The data do not reproduce sol.objective: it is {claimed:.8g}, but they give {found:.8g}. Pass "
            "the problem that was solved. For one fit of a batch, give the problem that fit's data, as in "
            "`problem.remake(y=y[1])` or `problem.remake(p=...)`."
        )
    first = int(wrong.argmax())
    raise ValueError(
        f"The data do not reproduce sol.objective in {int(wrong.sum()):,} of {wrong.size:,} fits: "
        f"fit {first} has {claimed[first]:.8g}, but they give {found[first]:.8g}. Pass the same data and "
        "mask that solve_batch was given."
    )


def _checked_against_data(model: Model, sol: Solution, measured: Measured) -> Measured:
    """With NaN for the errors of the fits that can be neither confirmed nor refused."""
    with own_precision():
        slack = _slack_of_solve(measured, model.eps, float(jnp.finfo(sol.objective.dtype).eps))
        same = check_own_data(sol.objective, model.signed(measured.value), slack)
    on_host = namespace(same) is np
    if on_host and same.all():
        return measured

    def blanked(x: AnyArray | None) -> AnyArray | None:
        if x is None:
            return None
        if on_host and isinstance(x, np.ndarray):
            x[~same] = np.nan  # in place, as these can fill much of the memory
            return x
        with own_precision():
            return jnp.where(jnp.expand_dims(same, range(np.ndim(same), x.ndim)), x, np.nan)

    return measured._replace(
        spread=measured.spread._replace(sigma=blanked(measured.spread.sigma)),
        stderr=blanked(measured.stderr),
        covariance=blanked(measured.covariance),
        correlation=blanked(measured.correlation),
    )


def _slack_of_solve(measured: Measured, eps: float, solve_eps: float) -> AnyArray:
    """Under `jit`, the solve may have had less precision than the problem."""
    if solve_eps <= eps:
        return measured.slack
    size = abs(measured.value)
    of_terms = abs(measured.slack - eps**0.5 * size)  # the part that does not shrink with the objective
    return solve_eps**0.5 * size + solve_eps / eps * of_terms
