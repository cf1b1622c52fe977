"""A problem keeps what it saw when it was built, so a new trace must find its globals as they were."""

import hashlib
from collections.abc import Mapping, Set
from typing import Any

import jax
import numpy as np
from jax.extend import core

from optcompile.base.arrays import is_array, is_key, namespace
from optcompile.base.context import precision
from optcompile.problem.afresh import afresh
from optcompile.problem.calls import Caller
from optcompile.problem.jaxprs import parts_of
from optcompile.problem.labels import Axes
from optcompile.problem.model import Instance, Model
from optcompile.problem.operands import Roots
from optcompile.problem.ties import Ties

Digests = dict[str, bytes]  # by the names of the functions


def check_unchanged(
    old: Instance, new: Model, before: Mapping[str, Any], name: str, axes: list[Axes], changed: Set[str]
) -> None:
    """Trace the functions that a remake has not `changed` for the `old` shapes, and compare.

    Args:
        old: The instance that is being remade.
        new: What it has become.
        before: The old problem's arguments.
        name: Of its objective or residual among them.
        axes: The labels of its unknowns.
        changed: The arguments of the remake.
    """
    model = old.model
    kept = {x: root for x, root in model.traces.roots.items() if (name if x == "f" else x) not in changed}
    refilled = "p" in changed and any(x is y for x in model.p.mutables for y in new.p.mutables)
    if not kept or refilled:
        return
    with precision(model.x64), afresh():
        ties = model.ties
        if "tied" in kept:
            ties = Ties(before["tied"], model.unknowns, axes, old.inputs.u0, old.inputs.box)
        caller = Caller(
            before, name, model.unknowns, model.p, model.state, model.real, ties, types=model.types
        )
        try:
            now = caller.traced(*model.traces.roots["f"].args)
        except Exception:  # as when a closed-over array has another length
            now = {}
    _refuse_changes(_digests(kept), _digests(now), name)


def stored_digests(model: Model) -> dict[str, Digests]:
    """For a pickle, under all else that a trace depends on, so that only like is compared with like."""
    return {f"{jax.__version__} {model.types}": _digests(model.traces.roots)}


def check_loaded(model: Model, stored: Mapping[str, Digests], name: str) -> None:
    for setting, digests in stored_digests(model).items():
        _refuse_changes(stored.get(setting, {}), digests, name)


def _refuse_changes(then: Digests, now: Digests, name: str) -> None:
    for root, digest in then.items():
        if digest != now.get(root):
            raise ValueError(
                f"{name if root == 'f' else root} must be traced again here, but no longer computes what it "
                "did when this problem was built: a global or a closed-over value has changed. Build a new "
                "problem, or pass such data in p."
            )


def _digests(roots: Roots) -> Digests:
    return {name: _digest(root.closed) for name, root in roots.items()}


def _digest(closed: Any) -> bytes:
    """Of the operations and their numbers. A key would also differ by the identities of callbacks."""
    total, variables = hashlib.blake2b(), dict[Any, int]()
    for part in parts_of(closed):
        value = part.val if isinstance(part, core.Literal) else part
        if isinstance(value, core.JaxprEqn):
            total.update(value.primitive.name.encode())
        elif isinstance(value, core.Var):
            total.update(f"{variables.setdefault(value, len(variables))} {value.aval.str_short()}".encode())
        elif is_array(value) and namespace(value) is np:
            total.update(np.asarray(jax.random.key_data(value) if is_key(value) else value).tobytes())
        elif isinstance(value, int | float | complex):
            total.update(repr(complex(value)).encode())
    return total.digest()
