"""Count the evaluations that a pass of the loop makes, however deep in its own loops and branches.

No method keeps a counter, and a user's `step` could not be asked to. Instead `Objective` marks each
evaluation in the trace. Most passes have one mark, which adds one. Where marks lie within loops or branches,
`counting` replays the trace with counters carried through those. In the same way it meters the operations
within an evaluation whose cost depends on the data, so that a slice can end on time without a clock.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from optcompile.base.arrays import Leaves, PyTree, int32
from optcompile.base.primitives import CALLS, applied, called_jaxpr, scan_counts, solve_of
from optcompile.problem.fingerprint import equations
from optcompile.problem.model import MATRICES, bare

T = TypeVar("T")
Functions = Mapping[str, Callable[..., Any]]
Params = Mapping[str, Any]  # of an equation

UNBOUNDED_COST = frozenset({"while", "pure_callback", "io_callback"})
VARIABLE_COST = UNBOUNDED_COST | {"cond", "debug_callback"}

# The counts to which each kind of mark adds one.
_MARKS = {
    "optcompile.value": ("fevals",),
    "optcompile.gradient": ("fevals", "gevals"),
    "optcompile.product": ("gevals",),
    "optcompile.difference": ("fevals", "differences"),
}


class Counts(NamedTuple):
    fevals: Array = int32(0)
    gevals: Array = int32(0)
    differences: Array = int32(0)  # those of the `fevals` that stood in for a derivative
    work: Any = None  # numbers computed, roughly, as a `float32`; None unless that is being metered

    def work_since(self, earlier: "Counts") -> Array:
        """By the meter if it is on, else in evaluations, of which a solver's inner loop may make many."""
        if self.work is not None:
            return self.work - earlier.work
        return (self.fevals + self.gevals - (earlier.fevals + earlier.gevals)).astype(np.float32)


def mark(scalar: Array, kind: Literal["value", "gradient", "product", "difference"]) -> Array:
    """Count one evaluation each time the program computes this scalar, in whatever loop or `vmap`."""
    return checkpoint_name(scalar, f"optcompile.{kind}")


@dataclasses.dataclass(frozen=True)
class _Metered:
    function: Callable[..., Any]

    def __call__(self, *args: PyTree) -> PyTree:
        def optcompile_metered(*args: PyTree) -> PyTree:  # the replay knows the call by this name
            return self.function(*args)

        return jax.jit(optcompile_metered)(*args)


def metered(functions: Functions) -> Functions:
    """The functions of an objective, with their operations added to `Counts.work` as they run."""
    return {name: f if bare(name) in MATRICES else _Metered(f) for name, f in functions.items()}


def unmetered(functions: Functions) -> Functions:
    return {name: f.function if isinstance(f, _Metered) else f for name, f in functions.items()}


def counting(fn: Callable[[], T], counts: Counts) -> tuple[T, Counts]:
    """`fn()`, and `counts` with its evaluations added."""
    jitted = jax.jit(lambda: fn(), inline=True)  # so that calling it reuses this trace
    outermost = jitted.trace().jaxpr.eqns
    if not any(_counts_within(equation, metering=False) for equation in outermost):
        return jitted(), functools.reduce(_with_mark, filter(_is_mark, outermost), counts)

    closed, shape = jax.make_jaxpr(lambda: jitted(), return_shape=True)()
    work_before = counts.work  # added last, since a large sum would absorb each small term
    if work_before is not None:
        counts = counts._replace(work=np.float32(0))
    results, counts = _replay(False, closed, [], counts)
    if work_before is not None:
        counts = counts._replace(work=work_before + counts.work)
    return jax.tree.unflatten(jax.tree.structure(shape), results), counts


Replay = Callable[[core.ClosedJaxpr, Sequence[Array], Counts], tuple[Leaves, Counts]]


def _replay(
    metering: bool, closed: core.ClosedJaxpr | core.Jaxpr, args: Sequence[Array], counts: Counts
) -> tuple[Leaves, Counts]:
    jaxpr = getattr(closed, "jaxpr", closed)
    consts = getattr(closed, "consts", [])
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    work = 0

    def read(atoms: Sequence[core.Var | core.Literal]) -> Leaves:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        primitive = equation.primitive
        operands = read(equation.invars)
        if _is_mark(equation):
            results = operands
            counts = _with_mark(counts, equation)
        elif _counts_within(equation, metering):
            replay = functools.partial(_replay, metering or _is_metered(equation))
            results, counts = _CONSTRUCTS[primitive.name](replay, equation.params, operands, counts)
        else:
            results = applied(equation, operands)
            work += _work(equation) if metering else 0
        values.update(zip(equation.outvars, results, strict=True))
    if work:
        counts = counts._replace(work=counts.work + np.float32(work))
    return read(jaxpr.outvars), counts


def _with_mark(counts: Counts, mark: core.JaxprEqn) -> Counts:
    added = int32(getattr(mark.invars[0].aval, "size", 1))  # under `vmap`, one for each member
    return counts._replace(**{name: getattr(counts, name) + added for name in _MARKS[mark.params["name"]]})


def _is_mark(equation: core.JaxprEqn) -> bool:
    return equation.primitive.name == "name" and equation.params["name"] in _MARKS


def _is_metered(equation: core.JaxprEqn) -> bool:
    return equation.primitive.name == "jit" and equation.params["name"] == "optcompile_metered"


def _counts_within(equation: core.JaxprEqn, metering: bool) -> bool:
    """Whether an equation is a construct that we can replay, with something to count in it."""
    if equation.primitive.name not in _CONSTRUCTS or equation.params.get("branches_platforms"):
        return False
    within = itertools.chain([equation], *map(equations, core.jaxprs_in_params(equation.params)))
    if metering:
        return any(x.primitive.name in ("while", "cond") for x in within)
    return any(_is_mark(x) or _is_metered(x) for x in within)


def operations(closed: core.ClosedJaxpr) -> int:
    """The numbers that a function computes, roughly. The body of a `while` counts once."""
    return sum(map(_work, closed.jaxpr.eqns))


def _work(equation: core.JaxprEqn) -> int:
    inner = sum(_work(x) for jaxpr in core.jaxprs_in_params(equation.params) for x in jaxpr.eqns)
    repeats = equation.params["length"] if equation.primitive.name == "scan" else 1
    return inner * repeats + sum(getattr(x.aval, "size", 0) for x in equation.outvars)


# Each construct, rebuilt with the counts as one more result


def _call(replay: Replay, params: Params, args: Leaves, counts: Counts) -> tuple[Leaves, Counts]:
    return replay(called_jaxpr(params), args, counts)


def _linear_solve(replay: Replay, params: Params, args: Leaves, counts: Counts) -> tuple[Leaves, Counts]:
    return replay(*solve_of(params, args), counts)


def _cond(replay: Replay, params: Params, args: Leaves, counts: Counts) -> tuple[Leaves, Counts]:
    index, *operands = args
    return lax.switch(index, [functools.partial(replay, x, operands, counts) for x in params["branches"]])


def _while(replay: Replay, params: Params, args: Leaves, counts: Counts) -> tuple[Leaves, Counts]:
    first = params["cond_nconsts"]
    second = first + params["body_nconsts"]
    cond_consts = args[:first]
    body_consts = args[first:second]
    start = args[second:]

    def test(carry: Leaves, counts: Counts) -> tuple[Array, Leaves, Counts]:
        (going,), counts = replay(params["cond_jaxpr"], cond_consts + carry, counts)
        return going, carry, counts

    def body(carry: Leaves, counts: Counts) -> tuple[Leaves, Counts]:
        return replay(params["body_jaxpr"], body_consts + carry, counts)

    batched = params["cond_jaxpr"].out_avals[0].shape != ()  # by a `vmap` within the step
    if not batched and not any(map(_is_mark, equations(params["cond_jaxpr"]))):
        return lax.while_loop(lambda c: test(*c)[0], lambda c: body(*c), (start, counts))

    # Otherwise the condition moves to the end of the body, where it can count, and select among members.
    def body_then_test(state: tuple[Array, Leaves, Counts]) -> tuple[Array, Leaves, Counts]:
        going, old, counts = state
        carry, counts = body(old, counts)
        if batched:
            keep = [lax.broadcast_in_dim(going, x.shape, range(going.ndim)) for x in old]
            carry = list(map(lax.select, keep, carry, old))
        return test(carry, counts)

    return lax.while_loop(lambda c: c[0].any(), body_then_test, test(start, counts))[1:]


def _scan(replay: Replay, params: Params, args: Leaves, counts: Counts) -> tuple[Leaves, Counts]:
    consts, carried = scan_counts(params)

    def body(state: tuple[Leaves, Counts], xs: Leaves) -> tuple[tuple[Leaves, Counts], Leaves]:
        results, counts = replay(params["jaxpr"], args[:consts] + state[0] + xs, state[1])
        return (results[:carried], counts), results[carried:]

    start = (args[consts : consts + carried], counts)
    xs = args[consts + carried :]
    (carry, counts), ys = lax.scan(body, start, xs, params["length"], params["reverse"], params["unroll"])
    return carry + ys, counts


# Any other construct runs as it is, and what it holds is not counted.
_CONSTRUCTS = {"cond": _cond, "while": _while, "scan": _scan, "custom_linear_solve": _linear_solve}
_CONSTRUCTS |= dict.fromkeys(CALLS, _call)
