"""Where a function stacks many of the leaves of a joined vector, read them from that vector at once.

XLA would compile a kernel for each leaf, in each derivative and at each call site.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax.extend import core

from optcompile.base.arrays import AnyArray, Leaves, spec
from optcompile.problem.jaxprs import calling

_FEWEST = 128  # leaves in a stack; with fewer, a fit may be one kernel
_RESHAPES = ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze")


def restacked(closed: Any) -> Any:
    """A closed jaxpr whose first argument is the vector, with each large stack as one operation.

    That is a slice if the leaves are in order, and otherwise a gather.
    """
    vector, equations = closed.jaxpr.invars[0], []
    places = {vector: np.arange(vector.aval.size)}  # where in the vector each element of a variable is from
    counts: dict[Any, int] = {}  # of the leaves in a variable, where that is not one
    for equation in closed.jaxpr.eqns:
        if len(moved := _follow(equation, places)) == 1:
            count = counts[equation.outvars[0]] = sum(counts.get(x, 1) for x in equation.invars)
            if len(equation.invars) > 1 and count >= _FEWEST:
                read = jax.make_jaxpr(functools.partial(_read, moved[0]))(spec(vector.aval))
                equation = calling(equation, read).replace(invars=[vector])
        equations.append(equation)
    return closed.replace(jaxpr=closed.jaxpr.replace(eqns=equations))


def _follow(equation: Any, places: dict[Any, np.ndarray]) -> list[np.ndarray]:
    """The places of an equation's results, which join those that are known; or none."""
    if not (equation.invars and _known(equation.invars, places)):
        return []
    moved = _moved(equation, [places[x] for x in equation.invars])
    places.update(zip(equation.outvars, moved, strict=False))
    return moved


def _known(atoms: list[Any], places: dict[Any, np.ndarray]) -> bool:
    return all(not isinstance(x, core.Literal) and x in places for x in atoms)


def _moved(equation: Any, places: list[np.ndarray]) -> list[np.ndarray]:
    """What an equation that only moves elements makes of their places. Nothing for any other."""
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        jaxpr = params["jaxpr"].jaxpr
        inner = dict(zip(jaxpr.invars, places, strict=True))
        followed = all(_follow(x, inner) for x in jaxpr.eqns) and _known(jaxpr.outvars, inner)
        return [inner[x] for x in jaxpr.outvars] if followed else []
    if name in ("concatenate", "stack"):
        return [getattr(np, name)(places, params["dimension" if name == "concatenate" else "axis"])]
    if name == "split":
        return np.split(places[0], np.cumsum(params["sizes"])[:-1], params["axis"])
    if name == "unstack":
        return [np.asarray(x) for x in np.moveaxis(places[0], params["axis"], 0)]
    if name not in _RESHAPES or (name == "reshape" and params["dimensions"] is not None):
        return []
    given, result = equation.invars[0].aval, equation.outvars[0].aval
    alike = (result.size, result.dtype) == (given.size, given.dtype)
    return [places[0].reshape(result.shape)] if alike else []


def _read(places: np.ndarray, vector: AnyArray) -> Leaves:
    if places.size and np.all(np.diff(places.ravel()) == 1):
        return [vector[places.min() : places.max() + 1].reshape(places.shape)]
    return [vector.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)]
