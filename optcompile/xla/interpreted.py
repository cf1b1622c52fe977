"""The interpreter in the place of a compiled function, and the rule for when compiling pays."""

import math
from typing import Any

import jax

from optcompile.base.arrays import PyTree
from optcompile.base.memory import has_room
from optcompile.interpreter import NoRuleError, Program, WorkLimitError
from optcompile.xla.placement import Placement

# The time of a compilation, in interpreted operations. It lies between those of JAX 0.10 and 0.12.
_COMPILING_ANYTHING = 50_000
_COMPILING_AN_EQUATION = 800
_SHARE = 0.25  # the share of that time which is spent interpreting first
_ARRAYS_AT_ONCE = 4  # an operation's operands, its result and a temporary
_CALL = 500  # operations, which stand for the host's work on each call


class Interpreted:
    """It takes and returns the buffers that the compiled function would, but consumes none of them.

    Args:
        traced: What `jax.jit(fn).trace` returned.
        gives_way: Whether to give way to XLA once that pays. A call then raises `WorkLimitError`, and the
            caller repeats it compiled.

    Attributes:
        budget: The work of all calls together, after which it gives way.
    """

    def __init__(self, traced: Any, placement: Placement, gives_way: bool) -> None:
        if placement.sharded or placement.platform != "cpu":
            raise NoRuleError(
                "arrays on several devices" if placement.sharded else f"arrays on {placement.where}"
            )
        self.program = Program(traced.jaxpr)
        if not has_room(_ARRAYS_AT_ONCE * self.program.largest):  # XLA may never have to store them
            raise NoRuleError(f"arrays of {self.program.largest / 1e9:,.1f} GB in this memory")
        self._results, self._placement = traced.out_tree, placement
        self.output_shardings = self._results.unflatten([placement.everywhere] * self._results.num_leaves)
        compiling = _COMPILING_ANYTHING + _COMPILING_AN_EQUATION * self.program.equations
        self.budget = _SHARE * compiling if gives_way else math.inf

    def __call__(self, *arguments: PyTree) -> tuple[PyTree, PyTree, PyTree]:
        self.budget -= _CALL
        left = self.budget - self.program.work
        if left <= 0:
            raise WorkLimitError
        # Repeating a call would repeat its callbacks, which may be slow, so such a call may run over.
        limit = left + self.budget / _SHARE if self.program.calls_back else left
        state, loose, words = self._results.unflatten(self.program(jax.tree.leaves(arguments), limit))
        state, loose = jax.device_put((state, loose), self._placement.everywhere, may_alias=False)
        return state, loose, words
