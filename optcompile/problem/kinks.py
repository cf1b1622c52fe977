"""Find the kinks in a trace, and evaluate it with other values in their place.

A kink is an `abs`, or a maximum or minimum of some arrays or along an axis. Up to its sign, each element of
its result is a *term*: the maximum of several smooth *pieces*. Those of `abs(r)` are `r` and `-r`.
"""

import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from optcompile.base.arrays import Leaves, spec
from optcompile.base.primitives import CALLS, CUSTOM_RULES, applied, called_jaxpr, scan_counts
from optcompile.problem.tracing import is_in_library, shown, users_frame

_SIGNS = {"abs": 1, "max": 1, "reduce_max": 1, "min": -1, "reduce_min": -1}
KINKS = frozenset({*_SIGNS, "clamp"})

_LOOPS = ("scan", "while", "cond")
_STEPS = frozenset({"sign", "floor", "ceil", "round"})
_COPIES = ("broadcast_in_dim", "convert_element_type")
# For these, the magnitude of the result is the same operation on the magnitudes of the operands; or for
# `neg`, that of its operand.
_KEEP_MAGNITUDES = frozenset(
    """
    broadcast_in_dim concatenate convert_element_type copy div dynamic_slice gather mul neg pad reshape
    rev select_n slice split squeeze stack transpose unstack
    """.split()  # noqa: SIM905
)
_PIECEWISE_LINEAR = _KEEP_MAGNITUDES | {*_SIGNS, "add", "cumsum", "dot_general", "reduce_sum", "sub"}
_RECTIFIERS = tuple(f"{name} at {os.path.dirname(jax.__file__)}" for name in ("relu", "relu6"))

# Given the pieces, one in each row, and the vector of their maxima, it returns the terms to go on with.
Substitute = Callable[[Array, Array], Array]


class _Step(NamedTuple):
    """An equation, with numbers for its variables, since a function that is called twice repeats its own."""

    equation: core.JaxprEqn
    operands: list[int]
    results: list[int]
    callers: tuple[core.JaxprEqn, ...]

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def size(self) -> int:
        return spec(self.equation.outvars[0].aval).size

    @property
    def pieces(self) -> int:
        """Of all the terms of a kink."""
        return spec(self.equation.invars[0].aval).size if "axes" in self.equation.params else 2 * self.size

    @property
    def users_frame(self) -> Any:
        frames = map(users_frame, (self.equation, *reversed(self.callers)))
        return next(filter(None, frames), None)


class Kinks:
    """Those of a jaxpr that depend on the unknowns, and that give a slope to a result which counts.

    A function with its own rule for derivatives, such as `softplus`, is taken to be smooth, but for `relu`. A
    kink whose result is compared with something, as in Huber's loss, is left alone: it chooses a branch.

    Args:
        closed: The function.
        varying: For each argument, whether it depends on the unknowns.
        counted: How many of the first results count; by default all.
        unknowns: The place among the arguments of the vector of unknowns, if it is one of them.

    Attributes:
        of_unknowns: Whether any kink lies where an unknown is zero. All those follow from the magnitudes of
            the unknowns, which then are the first terms.
        linear: Whether all pieces are linear in the unknowns and in other terms.
        sizes: The number of terms in each kink, in the order of evaluation.
        curved: For each kink, whether its terms enter a nonlinear function, which may have a domain.
        pieces: Of all terms but those magnitudes.
    """

    def __init__(
        self, closed: Any, varying: Sequence[bool], counted: int | None = None, unknowns: int | None = None
    ) -> None:
        self._numbers = itertools.count()
        self._constants: dict[int, Any] = {}
        self._steps: list[_Step] = []
        self._arguments = [next(self._numbers) for _ in varying]
        self._results = self._inline(closed, self._arguments, ())
        self._makers = {number: step for step in self._steps for number in step.results}
        self._unknowns = None if unknowns is None else self._arguments[unknowns]
        self._varying = self._reached(itertools.compress(self._arguments, varying))
        self._multiples = set() if unknowns is None else self._only_through(_KEEP_MAGNITUDES)
        self._sloped, compared = self._trace_backwards(self._results[:counted])

        kinks = [x for x in self._steps if self._is_kink(x)]
        self._at_zero = {x.results[0] for x in kinks if self._is_at_zero(x)}
        self._general = {x.results[0]: x for x in kinks if x.results[0] not in self._at_zero | compared}
        before_curve = self._before_curves()
        self.linear = self._only_through(_PIECEWISE_LINEAR).issuperset(self._general)
        self.of_unknowns = bool(self._at_zero)
        self.sizes = [x.size for x in self._general.values()]
        self.curved = [number in before_curve for number in self._general]
        self.pieces = sum(x.pieces for x in self._general.values())
        if self.of_unknowns:
            self.sizes.insert(0, closed.in_avals[unknowns].size)
            self.curved.insert(0, False)
        self._largest = max(kinks, key=lambda step: step.pieces, default=None)

    def _inline(self, closed: Any, arguments: list[int], callers: tuple[core.JaxprEqn, ...]) -> list[int]:
        """Add the steps of a function, and of all that it calls."""
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = map(self._constant, getattr(closed, "consts", ()))
        numbers = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atoms: Sequence[Any]) -> list[int]:
            return [self._constant(x.val) if isinstance(x, core.Literal) else numbers[x] for x in atoms]

        for equation in jaxpr.eqns:
            operands = read(equation.invars)
            body = _body(equation)
            if body is None:
                results = [next(self._numbers) for _ in equation.outvars]
                self._steps.append(_Step(equation, operands, results, callers))
            else:
                results = self._inline(body, operands, (*callers, equation))
            numbers.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _constant(self, value: Any) -> int:
        number = next(self._numbers)
        self._constants[number] = value
        return number

    def _reached(self, start: Iterable[int]) -> set[int]:
        """These variables, and all that follows from them."""
        reached = set(start)
        for step in self._steps:
            if reached.intersection(step.operands):
                reached.update(step.results)
        return reached

    def _is_among(self, step: _Step, names: Collection[str]) -> bool:
        """Whether it is one of these operations on real numbers, and no product of varying operands."""
        factors = [x in self._varying for x in step.operands]
        is_product = step.name in ("mul", "dot_general") and all(factors)
        is_quotient = step.name == "div" and factors[1]
        is_real = all(map(_is_real, step.equation.outvars))
        return step.name in names and is_real and not (is_product or is_quotient)

    def _only_through(self, names: Collection[str]) -> set[int]:
        """What follows from the unknowns by such operations alone."""
        others = (x for step in self._steps if not self._is_among(step, names) for x in step.results)
        return self._varying - self._reached(self._varying.intersection(others))

    def _before_curves(self) -> set[int]:
        """What gives a slope to the results through a nonlinear operation."""
        found: set[int] = set()
        for step in reversed(self._steps):
            is_curve = self._sloped.intersection(step.results) and not self._is_among(step, _PIECEWISE_LINEAR)
            if is_curve or found.intersection(step.results):
                found.update(step.operands)
        return found

    def _trace_backwards(self, results: list[int]) -> tuple[set[int], set[int]]:
        """What gives a slope to the results, and what reaches them through a comparison or an index."""
        sloped = set(results)
        compared: set[int] = set()
        for step in reversed(self._steps):
            pairs = zip(step.results, step.equation.outvars, strict=True)
            types = [spec(variable.aval).dtype for number, variable in pairs if number in sloped]
            has_slope = step.name not in _STEPS and any(jnp.issubdtype(x, jnp.inexact) for x in types)
            is_isnan = step.name == "ne" and len(set(step.operands)) == 1
            if step.name == "stop_gradient" or is_isnan:
                continue
            if has_slope:
                sloped.update(step.operands)
            if (types and not has_slope) or compared.intersection(step.results):
                compared.update(step.operands)
        return sloped, compared

    def _is_kink(self, step: _Step) -> bool:
        if step.name not in _SIGNS or not all(map(_is_real, step.equation.invars)):
            return False
        is_empty = any(spec(x.aval).size == 0 for x in step.equation.invars)
        counts = step.results[0] in self._varying and step.results[0] in self._sloped and not is_empty
        return counts and not (step.name == "abs" and self._is_positive(step.operands[0]))

    def _is_at_zero(self, step: _Step) -> bool:
        """Whether it is `abs` of multiples of unknowns, or their maximum or minimum with zero."""
        others = [x for x in step.operands if x not in self._multiples]
        if step.name in ("max", "min") and len(others) == 1:
            return self._is_zero(others[0])
        return step.name == "abs" and not others

    def _is_zero(self, number: int) -> bool:
        """Whether the trace holds it as a literal zero, perhaps of another type or shape."""
        value = self._constants.get(self._source(number, _COPIES), 1)
        return not isinstance(value, jax.Array) and not jnp.ndim(value) and bool(value == 0)

    def _is_positive(self, number: int) -> bool:
        """Whether it is a sum of exponentials, of which `logsumexp` takes the magnitude."""
        source = self._makers.get(self._source(number, (*_COPIES, "reduce_sum")))
        return source is not None and source.name == "exp"

    def _source(self, number: int, through: Collection[str]) -> int:
        while number in self._makers and self._makers[number].name in through:
            number = self._makers[number].operands[0]
        return number

    def largest(self) -> str:
        """The user's line with the kink that has the most pieces."""
        frame = self._largest and self._largest.users_frame
        return shown(frame) if frame else "an unknown line"

    def hidden(self) -> str | None:
        """The line of the user's first kink within a loop or a branch, where no term can be substituted."""
        for step in self._steps:
            if step.name in _LOOPS and self._sloped.intersection(step.results):
                for body in self._bodies(step):
                    frames = [x.users_frame for x in body._general.values()]
                    own = [x for x in frames if x and not is_in_library(x.file_name)]
                    if found := shown(own[0]) if own else body.hidden():
                        return found
        return None

    def _bodies(self, step: _Step) -> Iterator["Kinks"]:
        """Of a loop or a branch that depends on the unknowns, as all that a loop carries then may."""
        params = step.equation.params
        flags = [x in self._varying for x in step.operands]
        if not any(flags):
            return
        if step.name == "cond":
            yield from (Kinks(branch, flags[1:]) for branch in params["branches"])
        elif step.name == "scan":
            constants, carried = scan_counts(params)
            yield Kinks(params["jaxpr"], flags[:constants] + [True] * carried + flags[constants + carried :])
        else:
            of_body = flags[params["cond_nconsts"] :][: params["body_nconsts"]]
            yield Kinks(params["body_jaxpr"], of_body + [True] * len(step.results))

    def evaluate(self, arguments: Leaves, substitute: Substitute) -> Leaves:
        """The function, with `substitute` called for each entry of `sizes` in turn."""
        values = self._constants | dict(zip(self._arguments, arguments, strict=True))
        magnitudes = {}
        if self.of_unknowns:
            assert self._unknowns is not None
            u = values[self._unknowns]
            magnitudes[self._unknowns] = substitute(jnp.stack([u, -u]), lax.abs(u))

        def magnitude(number: int) -> Array:
            if number in magnitudes:
                return magnitudes[number]
            return lax.abs(values[number]) if jnp.result_type(values[number]).kind == "f" else values[number]

        for step in self._steps:
            operands = [values[x] for x in step.operands]
            results = applied(step.equation, operands)
            if self.of_unknowns and self._multiples.intersection(step.results):
                sizes = list(map(magnitude, step.operands))
                sizes = sizes if step.name == "neg" else applied(step.equation, sizes)
                magnitudes.update(zip(step.results, sizes, strict=True))
            elif self._at_zero.intersection(step.results):
                ((x, size),) = ((values[x], magnitudes[x]) for x in step.operands if x in magnitudes)
                term = size if step.name == "abs" else (x + _SIGNS[step.name] * size) / 2
                results = [jnp.broadcast_to(term, results[0].shape)]
            elif step.results and step.results[0] in self._general:
                (result,) = results
                sign = _SIGNS[step.name]
                terms = substitute(sign * _pieces(step.equation, operands), sign * result.ravel())
                results = [sign * terms.reshape(result.shape).astype(result.dtype)]
            values.update(zip(step.results, results, strict=True))
        return [values[x] for x in self._results]


def _body(equation: core.JaxprEqn) -> Any:
    """The function that an equation calls, if its kinks are to be seen."""
    name = equation.primitive.name
    if name == "clamp":
        likes = [spec(x.aval) for x in equation.invars]
        return jax.make_jaxpr(lambda low, x, high: lax.min(lax.max(low, x), high))(*likes)
    if name not in CALLS:
        return None
    body = called_jaxpr(equation.params)
    is_opaque = name in CUSTOM_RULES and not body.jaxpr.debug_info.func_src_info.startswith(_RECTIFIERS)
    return None if is_opaque else body


def _pieces(equation: core.JaxprEqn, operands: Leaves) -> Array:
    """A row for each piece, and a column for each term."""
    shape = spec(equation.outvars[0].aval).shape
    if "axes" in equation.params:
        axes = equation.params["axes"]
        pieces = jnp.moveaxis(operands[0], axes, range(len(axes)))
    elif len(operands) == 1:
        pieces = jnp.stack([operands[0], -operands[0]])
    else:
        pieces = jnp.stack([jnp.broadcast_to(x, shape) for x in operands])
    return pieces.reshape(-1, math.prod(shape))


def _is_real(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jnp.floating)
