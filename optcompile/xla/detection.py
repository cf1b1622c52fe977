"""Find the patterns of a problem's matrices, on the host, by running products with them."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from optcompile.base.arrays import AnyArray, Leaves, flatten_real, is_inexact, is_key, unflatten_real
from optcompile.base.context import is_tracer, precision
from optcompile.core import Objective, ProblemInfo, Solver
from optcompile.core.options import Options
from optcompile.core.plan import Request
from optcompile.core.solver import method_of
from optcompile.linalg.dense import Dense
from optcompile.linalg.sparse import analysed
from optcompile.linalg.sparse_matrix import PROBES, detect
from optcompile.problem import Inputs, Instance
from optcompile.problem.model import KKT, MATRICES, RESIDUAL_MATRIX, SMOOTH
from optcompile.problem.priors import own_places
from optcompile.xla.functions import Compiled

# Unknowns from which a pattern is looked for unasked. Below them a dense factorisation was as quick.
_DETECTED_FROM = {KKT: 100, RESIDUAL_MATRIX: 400}
_PRODUCTS = {
    KKT: ("constraints", "pushforward", "hvp", "constraint_hvp"),
    RESIDUAL_MATRIX: ("residual_pushforward",),
}
_PERTURBATION = 1e-2  # relative; it moves the point off the zeros and symmetries of a start


def request_for(instance: Instance, solver: Solver, options: Options) -> Request:
    """Let the solver refuse the problem or choose its method, for which it may ask for a pattern."""
    problem = ProblemInfo(instance, functools.partial(examine, options.compile))
    return Request(solver=solver, method=method_of(solver, problem), options=options)


def examine(mode: str, instance: Instance, name: str) -> None:
    """Find the structure of one of the `MATRICES`, unless that has been done or would not pay."""
    model = instance.model
    if name in model.sparsity.structures or (name == RESIDUAL_MATRIX and model.given("jac")):
        return
    if model.sparsity.given is not None or (model.size >= _DETECTED_FROM[name] and not model.blackboxes):
        _learn(instance, name, instance.inputs.u0, mode, again=False)


def examine_again(instance: Instance, needs: Collection[str], u: Leaves, mode: str) -> bool:
    """After a solve has met an entry outside a pattern, at `u`. Returns whether any was found."""
    sparse = [name for name in MATRICES if name in needs and instance.model.sparsity.sparse(name)]
    found = [_learn(instance, name, u, mode, again=True) for name in sparse]
    if SMOOTH + KKT in needs and not instance.model.changing:
        smooth = instance.with_inputs(u0=u).smoothed()
        found.append(examine_again(smooth, [KKT], smooth.inputs.u0, mode))
    return any(found)


def _learn(instance: Instance, name: str, u: Leaves, mode: str, again: bool) -> bool:
    """Give the model the structure that products near `u` show. Returns whether that is a new one."""
    model = instance.model
    sparsity = model.sparsity
    rows = model.constraint_count if name == KKT else model.residual_count
    products = _prober(instance, name, u, mode, at_u_too=again)
    jacobian = sparsity.pattern((rows, model.size)) if name == KKT else _given_for_residuals(instance)
    if again or jacobian is None:
        jacobian = detect(functools.partial(products, 0), (rows, model.size))
    patterns = [jacobian]
    if name == KKT and jacobian is not None:
        patterns.append(detect(functools.partial(products, 1), (model.size, model.size), symmetric=True))

    old = sparsity.structures.get(name)
    structure = None
    if all(pattern is not None for pattern in patterns):
        if old:
            patterns = [x + y for x, y in zip(patterns, old.patterns, strict=True)]
        structure = analysed(patterns[0], patterns[1] if name == KKT else None, sparsity.given is None)
    if structure is None and again and name == RESIDUAL_MATRIX:
        structure = Dense(rows, model.size)  # a fit that is under way keeps its form of state
    changed = getattr(structure, "key", None) != getattr(old, "key", None)
    if changed or not again:
        sparsity.learn(name, structure)
    return changed


def _given_for_residuals(instance: Instance) -> Any:
    """The user's pattern, if any, with a row for each prior."""
    model = instance.model
    priors = instance.inputs.data.priors
    pattern = model.sparsity.pattern((model.residual_count - model.traces.priors, model.size))
    if pattern is None or priors is None:
        return pattern
    identity = scipy.sparse.eye_array(model.size, dtype=bool, format="csr")
    return scipy.sparse.vstack([pattern, identity[own_places(priors, model)]], format="csr")


def _prober(
    instance: Instance, name: str, u: Leaves, mode: str, at_u_too: bool
) -> Callable[[int, np.ndarray], np.ndarray]:
    """A function for the magnitudes of products with the Jacobian (0) or the Hessian (1), near `u`."""
    model = instance.model
    generator = np.random.default_rng(0)
    inputs = jax.tree.map(_concrete, instance.inputs._replace(u0=u))
    probe = _Probe(instance.replace(inputs=inputs), _products, _PRODUCTS[name], mode)
    start = flatten_real(list(map(np.asarray, inputs.u0)), model.real, np)
    points = [_nearby(start, inputs, generator)]
    if at_u_too:
        points.append(start)
    multipliers = generator.uniform(0.5, 1.5, model.constraint_count if name == KKT else 0).astype(model.real)

    def products(which: int, directions: np.ndarray) -> np.ndarray:
        directions = directions.astype(model.real)
        with jax.core.eval_context(), precision(model.x64):
            found = [probe(unflatten_real(x, model.u), multipliers, directions)[which] for x in points]
        return functools.reduce(np.add, [np.abs(np.asarray(x)) for x in found])

    return products


def _products(objective: Objective, u: Leaves, multipliers: Array, directions: Array) -> list[Array]:
    """For `PROBES` directions, the products with the Jacobian and with any Hessian."""
    assert len(directions) == PROBES
    objective = objective.as_vector()
    x = flatten_real(u, objective.dtype)
    if "residual_pushforward" in objective.functions:
        return [
            jax.vmap(lambda v: objective.call("residual_pushforward", x, unflatten_real(v, u)))(directions)
        ]
    one = jnp.ones((), x.dtype)
    return [
        jax.vmap(functools.partial(objective.pushforward, x))(directions),
        jax.vmap(functools.partial(objective.lagrangian_hvp, x, one, multipliers))(directions),
    ]


class _Probe(Compiled):
    @property
    def operands(self) -> tuple[Leaves, Inputs]:
        """With nothing masked or fixed, so that the pattern holds for remakes too."""
        consts, inputs = super().operands
        data = inputs.data
        if data.masks:
            p = [np.where(np.isnan(x), np.ones_like(x), x) if is_inexact(x) else x for x in data.p]
            data = data._replace(p=p, masks=[np.ones(x.shape, bool) for x in data.masks])
        return list(map(_concrete, consts)), inputs._replace(data=data, fixed=None)


def _concrete(leaf: AnyArray) -> AnyArray:
    """An array for a traced one. The solve finds out if a guess hid an entry."""
    if not is_tracer(leaf):
        return leaf
    known = leaf.to_concrete_value()
    if known is not None:
        return known if isinstance(known, jax.Array) else np.asarray(known, leaf.dtype)
    if is_key(leaf):
        with jax.core.eval_context():
            return jnp.zeros(leaf.shape, leaf.dtype)
    guess = np.random.default_rng(0).uniform(0.5, 1.5, leaf.shape) if is_inexact(leaf) else leaf.dtype == bool
    return np.full(leaf.shape, guess, leaf.dtype)


def _nearby(x: np.ndarray, inputs: Inputs, generator: np.random.Generator) -> np.ndarray:
    """A random point near `x`, and off any bound that it can leave."""
    step = _PERTURBATION * np.where(x == 0, 1, np.abs(x)) * generator.uniform(0.5, 1, x.shape)
    step *= generator.choice([-1, 1], x.shape)
    if inputs.box is None:
        return (x + step).astype(x.dtype)
    low, high = (flatten_real(list(map(np.asarray, side)), x.dtype, np) for side in inputs.box)
    x = np.clip(x, low, high)
    step = np.sign(step) * np.minimum(np.abs(step), (high - low) / 4)
    leaves_the_box = (x + step <= low) | (x + step >= high)
    return np.clip(np.where(leaves_the_box, x - step, x + step), low, high).astype(x.dtype)
