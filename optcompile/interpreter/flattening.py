"""A jaxpr as one list of equations on numbered slots, with calls inlined and dead code left out."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from optcompile.base.primitives import CALLS, called_jaxpr, is_jax_primitive, solve_of
from optcompile.interpreter.blocks import RUN

# These only steer XLA or differentiation.
_IDENTITIES = frozenset({"copy", "name", "optimization_barrier", "stage", "stop_gradient"})


class Node(NamedTuple):
    equation: Any
    callers: tuple[Any, ...]  # the equations that it lies within, the outermost first
    operands: list[int]
    results: range


class Flattened:
    """Slot `RUN` comes first, then the arguments.

    Attributes:
        size: The number of slots.
        constants: For some of them, a value and its abstract type.
        nodes: The equations that the outputs need, or that have an effect.
        outputs: Their slots.
        last_reader: For each slot that is read, the node that does so last. It is None for an output.
    """

    def __init__(self, closed: Any, callers: tuple[Any, ...]) -> None:
        first = RUN + 1
        self.size = first + len(closed.in_avals)
        self.constants: dict[int, tuple[Any, Any]] = {}
        self.nodes: list[Node] = []
        self.outputs = self._inline(closed, range(first, self.size), callers)
        self.last_reader: dict[int, Node | None] = dict.fromkeys(self.outputs)
        self._drop_dead_code()

    def _new_slots(self, count: int) -> range:
        self.size += count
        return range(self.size - count, self.size)

    def _constant(self, value: Any, aval: Any) -> int:
        (slot,) = self._new_slots(1)
        self.constants[slot] = value, aval
        return slot

    def _inline(self, closed: Any, arguments: Sequence[int], callers: tuple[Any, ...]) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            slots[variable] = self._constant(value, variable.aval)

        def read(atoms: Sequence[Any]) -> list[int]:
            return [self._constant(x.val, x.aval) if type(x) is core.Literal else slots[x] for x in atoms]

        for equation in jaxpr.eqns:
            results = self._add(equation, read(equation.invars), callers)
            slots.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _add(self, equation: Any, operands: list[int], callers: tuple[Any, ...]) -> Sequence[int]:
        name = equation.primitive.name if is_jax_primitive(equation.primitive) else None
        if name in _IDENTITIES:
            return operands
        if name in CALLS:
            return self._inline(called_jaxpr(equation.params), operands, (*callers, equation))
        if name == "custom_linear_solve":
            return self._inline(*solve_of(equation.params, operands), (*callers, equation))
        if name == "call_hi_primitive":
            return self._inline(_expansion(equation), operands, (*callers, equation))
        results = self._new_slots(len(equation.outvars))
        self.nodes.append(Node(equation, callers, operands, results))
        return results

    def _drop_dead_code(self) -> None:
        live = []
        for node in reversed(self.nodes):
            if node.equation.effects or not self.last_reader.keys().isdisjoint(node.results):
                live.append(node)
                for slot in node.operands:
                    self.last_reader.setdefault(slot, node)
        self.nodes = live[::-1]


def _expansion(equation: Any) -> Any:
    """JAX writes some operations, such as `searchsorted`, in simpler ones only when it lowers them."""
    expand = functools.partial(equation.primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(expand)(*(x.aval for x in equation.invars))
