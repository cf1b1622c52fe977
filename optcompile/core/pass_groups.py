"""Several passes through a loop between two tests of its condition.

On an accelerator the host drives a `while` loop, and waits for each test. A loop of a fixed length needs
none. So the passes run in groups, and those that come after the condition has failed change nothing.

That takes a select of all that the loop carries. Lanes have one anyway. Elsewhere it is worth its kernels
only in a long run, whose body does not itself wait for the host several times.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.extend.core import jaxprs_in_params

from optcompile.base.context import target
from optcompile.base.trees import select
from optcompile.problem.fingerprint import equations

T = TypeVar("T")

GROUP = "group_of_passes"  # in the name of its loop in the program

_PASSES = 4
_PASSES_IN_LANES = 2  # whose slices are short
_MOST_WAITS = 1  # within a pass
_LARGEST_ARRAY = 1 << 16  # elements; with larger ones, an idle pass may take longer than the tests it saves


def grouped_loop(going: Callable[[T], Array], body: Callable[[T], T], value: T, is_long: bool) -> T:
    """`lax.while_loop`, for a body whose cost does not depend on its data."""
    platform, sharded, lanes = target()
    if sharded or not (lanes or (is_long and platform not in (None, "cpu"))):
        return lax.while_loop(going, body, value)
    body = jax.jit(body)  # so that it is traced once
    closed = body.trace(value).jaxpr
    largest = max(getattr(x.aval, "size", 0) for equation in equations(closed) for x in equation.outvars)
    if closed.effects or largest > _LARGEST_ARRAY or (not lanes and _waits(closed.jaxpr) > _MOST_WAITS):
        return lax.while_loop(going, body, value)

    def guarded_pass(now: T, _: None) -> tuple[T, None]:
        return select(going(now), body(now), now), None

    @jax.named_scope(GROUP)
    def group(now: T) -> T:
        return lax.scan(guarded_pass, now, length=_PASSES_IN_LANES if lanes else _PASSES)[0]

    return lax.while_loop(lambda now: _in_any_lane(going(now)), group, value)


@custom_vmap
def _in_any_lane(flag: Array) -> Array:
    """With a condition for each lane, `vmap` would add a second select to the loop."""
    return flag


_in_any_lane.def_vmap(lambda _size, _batched, flags: (flags.any(), False))


def _waits(jaxpr: Any) -> int:
    """The loops and branches that the host must test, even if all are skipped."""
    return sum(
        1 if x.primitive.name in ("while", "cond") else sum(map(_waits, jaxprs_in_params(x.params)))
        for x in jaxpr.eqns
    )
