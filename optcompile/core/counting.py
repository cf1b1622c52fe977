"""Count the evaluations that a step makes, however deep in its own loops and branches.

A solver keeps no counter. `Objective` marks each evaluation in the trace; this replays the trace with
counters carried through every construct that holds a mark. In the same way it meters the operations within
an evaluation whose loops and branches depend on the data, so that a slice can end on time without a clock.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend import core

from optcompile.base.arrays import AnyArray, Leaves
from optcompile.base.primitives import CALLS, called_jaxpr, scan_counts, solve_of
from optcompile.core.objective import MARKS, METERED
from optcompile.problem.fingerprint import equations

T = TypeVar("T")

VARIABLE_COST = frozenset({"while", "cond", "pure_callback", "io_callback", "debug_callback"})


class Counts(NamedTuple):
    fevals: AnyArray = np.int32(0)
    gevals: AnyArray = np.int32(0)
    differences: AnyArray = np.int32(0)  # those of the `fevals` that stood in for a derivative
    work: AnyArray = None  # numbers computed, roughly; None unless that is being metered

    def work_since(self, earlier: "Counts") -> AnyArray:
        """By the meter if it is on, else in evaluations, of which a solver's inner loop may make many."""
        if self.work is not None:
            return self.work - earlier.work
        return (self.fevals + self.gevals - (earlier.fevals + earlier.gevals)).astype(np.float32)


Replay = Callable[[Any, Sequence[AnyArray], Counts], tuple[Leaves, Counts]]


def counting(fn: Callable[[], T], counts: Counts) -> tuple[T, Counts]:
    """`fn()`, and `counts` with its evaluations added."""
    closed, shape = jax.make_jaxpr(lambda: fn(), return_shape=True)()
    before = counts.work  # added last, since a large sum would absorb each small term
    results, counts = _replay(
        False, closed, [], counts if before is None else counts._replace(work=np.float32(0))
    )
    counts = counts if before is None else counts._replace(work=before + counts.work)
    return jax.tree.unflatten(jax.tree.structure(shape), results), counts


def _is_mark(equation: Any) -> bool:
    return equation.primitive.name == "name" and equation.params["name"] in MARKS


def _is_metered(equation: Any) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == METERED


def _counts_within(equation: Any, metering: bool) -> bool:
    """Whether an equation is a construct that we can replay, with something to count in it."""
    if equation.primitive.name not in _CONSTRUCTS or equation.params.get("branches_platforms"):
        return False
    within = itertools.chain([equation], *map(equations, core.jaxprs_in_params(equation.params)))
    if metering:
        return any(x.primitive.name in ("while", "cond") for x in within)
    return any(_is_mark(x) or _is_metered(x) for x in within)


def _work(equation: Any) -> int:
    inner = sum(_work(x) for jaxpr in core.jaxprs_in_params(equation.params) for x in jaxpr.eqns)
    trips = equation.params["length"] if equation.primitive.name == "scan" else 1
    return inner * trips + sum(getattr(x.aval, "size", 0) for x in equation.outvars)


def _replay(metering: bool, closed: Any, args: Sequence[AnyArray], counts: Counts) -> tuple[Leaves, Counts]:
    jaxpr, consts = (closed.jaxpr, closed.consts) if hasattr(closed, "consts") else (closed, [])
    values, work = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True)), 0

    def read(atoms: Sequence[Any]) -> Leaves:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        primitive, params, results = equation.primitive, equation.params, read(equation.invars)
        if _is_mark(equation):
            added = [np.int32(weight * equation.invars[0].aval.size) for weight in MARKS[params["name"]]]
            sums = (x + more if more else x for x, more in zip(counts, added, strict=False))
            counts = Counts._make((*sums, counts.work))
        elif _counts_within(equation, metering):
            replay = functools.partial(_replay, metering or _is_metered(equation))
            results, counts = _CONSTRUCTS[primitive.name](replay, params, results, counts)
        else:
            with equation.ctx.manager:
                results = primitive.bind(*results, **primitive.get_bind_params(params))
            results = results if primitive.multiple_results else [results]
            work += _work(equation) if metering else 0
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars), counts._replace(work=counts.work + np.float32(work)) if work else counts


def _call(replay: Replay, params: Any, args: Leaves, counts: Counts) -> tuple[Leaves, Counts]:
    return replay(called_jaxpr(params), args, counts)


def _linear_solve(replay: Replay, params: Any, args: Leaves, counts: Counts) -> tuple[Leaves, Counts]:
    return replay(*solve_of(params, args), counts)


def _cond(replay: Replay, params: Any, args: Leaves, counts: Counts) -> tuple[Leaves, Counts]:
    return lax.switch(args[0], [lambda x=x: replay(x, args[1:], counts) for x in params["branches"]])


def _while(replay: Replay, params: Any, args: Leaves, counts: Counts) -> tuple[Leaves, Counts]:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def test(carry: Leaves, counts: Counts) -> tuple[AnyArray, Leaves, Counts]:
        (going,), counts = replay(params["cond_jaxpr"], args[:first] + carry, counts)
        return going, carry, counts

    def body(carry: Leaves, counts: Counts) -> tuple[Leaves, Counts]:
        return replay(params["body_jaxpr"], args[first:second] + carry, counts)

    batched = params["cond_jaxpr"].out_avals[0].shape != ()  # by a `vmap` within the step
    if not batched and not any(map(_is_mark, equations(params["cond_jaxpr"]))):
        return lax.while_loop(lambda c: test(*c)[0], lambda c: body(*c), (args[second:], counts))

    def general(state: tuple[AnyArray, Leaves, Counts]) -> tuple[AnyArray, Leaves, Counts]:
        going, old, counts = state
        carry, counts = body(old, counts)
        if batched:
            keep = [lax.broadcast_in_dim(going, x.shape, range(going.ndim)) for x in old]
            carry = list(map(lax.select, keep, carry, old))
        return test(carry, counts)

    return lax.while_loop(lambda c: c[0].any(), general, test(args[second:], counts))[1:]


def _scan(replay: Replay, params: Any, args: Leaves, counts: Counts) -> tuple[Leaves, Counts]:
    consts, carried = scan_counts(params)

    def body(state: tuple[Leaves, Counts], xs: Leaves) -> tuple[Any, Leaves]:
        results, counts = replay(params["jaxpr"], args[:consts] + state[0] + xs, state[1])
        return (results[:carried], counts), results[carried:]

    start, xs = (args[consts : consts + carried], counts), args[consts + carried :]
    (carry, counts), ys = lax.scan(body, start, xs, params["length"], params["reverse"], params["unroll"])
    return carry + ys, counts


# Any other construct runs as it is, and what it holds is not counted.
_CONSTRUCTS = {"cond": _cond, "while": _while, "scan": _scan, "custom_linear_solve": _linear_solve}
_CONSTRUCTS |= dict.fromkeys(CALLS, _call)
