"""`Solution`: what a solve returns."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import numpy as np

from optcompile.base.arrays import AnyArray, PyTree, indexable
from optcompile.base.context import is_tracer, own_precision
from optcompile.base.ordering import order_like
from optcompile.base.results import Storable, read_index, with_leading
from optcompile.core.codes import ROOT, ReturnCode
from optcompile.core.minima import Ends, Minima, distinct_minima
from optcompile.core.plan import Request
from optcompile.core.printing import describe, message
from optcompile.problem import Model
from optcompile.problem.operands import Template


class _Counters(NamedTuple):
    iterations: Any
    fevals: Any
    gevals: Any
    time: Any
    compile_time: Any


@jax.tree_util.register_pytree_with_keys_class
class Stats(_Counters):
    """The work that a solve took. It unpacks as a tuple of these five, without `compiled`.

    Attributes:
        iterations: Steps of the solver.
        fevals: Evaluations of the objective, those in line searches included.
        gevals: Evaluations of a gradient, a Jacobian or a Hessian product.
        time: Seconds of solving, without compiling. NaN under a JAX transformation.
        compile_time: Seconds that this call spent compiling; zero if it found the program in the cache, or
            interpreted it.
    """

    _compiled: Any = 1  # as an integer, since the leaves of a solution are numbers

    def __new__(
        cls, iterations: Any, fevals: Any, gevals: Any, time: Any, compile_time: Any, compiled: Any = True
    ) -> Self:
        stats = super().__new__(cls, iterations, fevals, gevals, time, compile_time)
        stats._compiled = int(compiled) if isinstance(compiled, bool) else compiled.astype(np.int32)
        return stats

    @property
    def compiled(self) -> Any:
        """Whether XLA ran any of the solve. If not, all of it was interpreted."""
        return self._compiled != 0

    def _replace(self, **changes: Any) -> Self:  # type: ignore[misc]
        return type(self)(**{**self._asdict(), "compiled": self.compiled, **changes})

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, compiled={self.compiled!r})"

    def tree_flatten_with_keys(self) -> tuple[Iterator[tuple[Any, Any]], None]:
        names = map(jax.tree_util.GetAttrKey, (*self._fields, "compiled"))
        return zip(names, (*self, self._compiled), strict=True), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Iterable[Any]) -> Self:
        *counters, compiled = leaves
        stats = cls(*counters)
        stats._compiled = compiled
        return stats


class History(NamedTuple):
    """One entry for the start, then one for each iteration. With minibatches, each is of that step's batch.

    Attributes:
        objective: The objective's values.
        optimality: The largest components of the projected gradient.
    """

    objective: AnyArray
    optimality: AnyArray


class Notes(NamedTuple):
    """What the message adds to the return code."""

    differences: AnyArray  # the evaluations that stood in for entries of a derivative
    undetermined: AnyArray | None  # for each real unknown, 1 if the data leave it open
    missed: AnyArray | None = None  # 1 if a sparse matrix had an entry that its pattern lacks
    rootless: AnyArray | None = None  # 1 if the search for a root came to rest at something else
    plateau: AnyArray | None = None  # 1 if the undetermined unknowns do have an effect elsewhere


class Statics(NamedTuple):
    """The parts of a solution that are not numbers."""

    solver: str
    messages: tuple[tuple[ReturnCode, str], ...]
    u: Template | None  # where a module has leaves other than arrays
    state: Template | None
    kinks_rewritten: bool = False

    @classmethod
    def of(cls, model: Model, request: Request) -> "Statics":
        messages = dict(request.method.traits.messages)
        if model.seeks_root:
            messages[ReturnCode.Success] = ROOT
        return cls(
            solver=type(request.solver).__name__,
            messages=tuple(messages.items()),
            u=None if model.unknowns.template.plain else model.unknowns.template,
            state=None if model.state is None or model.state.plain else model.state,
            kinks_rewritten=request.method.traits.rewrites_kinks,
        )

    def _template(self, name: str) -> Template | None:
        return self.u if name == "u" else self.state if name == "state" else None

    def restore(self, name: str, tree: PyTree) -> PyTree:
        """A field with those leaves put back."""
        template = self._template(name)
        return tree if template is None else template.fill(template.arrays(tree))

    def strip(self, name: str, tree: PyTree) -> PyTree:
        """A field with only its arrays."""
        template = self._template(name)
        return tree if template is None else template.only(template.arrays(tree))


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Solution(Storable):
    """The result of a solve: a pytree with numeric leaves. Every field of a batch has its leading axes.

    Attributes:
        u: The unknowns, shaped like `u0`.
        objective: The objective at `u`.
        grad: Its gradient at `u`, or `None` from a solver that takes no derivative.
        optimality: The largest component of the projected gradient.
        retcode: Why the solve ended, as a `ReturnCode`; an integer array in a batch or under `jit`.
        stats: Counts and times.
        history: The course of the solve, with `history=True`.
        aux: The objective's extra output at `u`, with `has_aux=True`.
        state: The problem's `state` after the last step.
        residual: The residuals at `u`, for least squares; zero where they are masked.
        violation: The most by which a constraint is broken.
        multipliers: For each constraint, the derivative of the optimal objective by its active limit.
    """

    u: PyTree
    objective: AnyArray
    grad: PyTree
    optimality: AnyArray
    retcode: Any
    stats: Stats
    history: Any
    aux: PyTree
    state: PyTree
    residual: PyTree
    violation: AnyArray
    multipliers: PyTree
    _statics: Statics
    _notes: Notes | None = dataclasses.field(default_factory=lambda: None)  # a plain default would hide it
    _ends: Ends | None = dataclasses.field(default_factory=lambda: None)

    @functools.cached_property
    def _cause(self) -> str:
        """That of an `InitialFailure`. It is no part of the pytree, so that solutions can be stacked."""
        find = self.__dict__.pop("_find_cause", None)
        return find(self.u) if find else ""

    def _explained_by(self, find: Callable[[PyTree], str]) -> Self:
        """`find(u)` gives the cause, and is called only if the message is read."""
        self.__dict__["_find_cause"] = find
        return self

    # None of these is part of the pytree
    _remark = ""  # on a second solve that followed the first
    _searched = None  # the `Ends` of that, if it was a search
    _by_epigraph = False  # whether it was by `Epigraph`, and gave this solution

    def _with_remark(self, remark: str, searched: Ends | None = None, by_epigraph: bool = False) -> Self:
        by_epigraph |= self._by_epigraph
        self.__dict__.update(_remark=self._remark + remark, _searched=searched, _by_epigraph=by_epigraph)
        return self

    @property
    def _kinks_rewritten(self) -> bool:
        return self._by_epigraph or self._statics.kinks_rewritten

    @property
    def success(self) -> Any:
        """Whether `retcode` is `Success`: `u` is a local minimum to the stated tolerance."""
        return self.retcode == ReturnCode.Success.value

    @property
    def message(self) -> str:
        """What `retcode` means, and what to try next. For a batch, how many fits ended with each code."""
        return message(self)

    @functools.cached_property
    def minima(self) -> Minima | None:
        """After a search: the distinct minima, or roots, that its starts have converged to. Else `None`.

        For a curve fit, those that fit equally well count as one, as when two peaks have changed places.
        """
        ends = self._ends or self._searched
        if ends is None:
            return None
        if is_tracer(self.retcode):
            raise TypeError("The number of minima is traced; read `minima` outside the JAX transformation.")
        if np.ndim(self.retcode):
            raise TypeError("The fits of a batch have different numbers of minima; read `sol[i].minima`.")
        return distinct_minima(ends, functools.partial(self._statics.restore, "u"))

    def __getitem__(self, index: Any) -> Self:
        """One fit of a batch, or some of them."""
        if not np.ndim(self.retcode):
            raise TypeError("This is the solution of one solve, not a batch; its unknowns are `sol.u`.")
        index = read_index(index, np.shape(self.retcode))
        with own_precision():
            part = jax.tree.map(lambda x: indexable(x)[index] if np.ndim(x) else x, self)
        order_like((part.u, part.grad), (self.u, self.grad))
        if np.ndim(part.retcode) or is_tracer(part.retcode):
            return part
        return dataclasses.replace(part, retcode=ReturnCode(int(part.retcode)))

    def _reshaped(self, fits: tuple[int, ...]) -> Self:
        """A batch with other leading axes."""
        new = with_leading(self, np.ndim(self.retcode), fits)
        order_like((new.u, new.grad), (self.u, self.grad))
        return new

    def __repr__(self) -> str:
        return describe(self)

    @classmethod
    def assemble(cls, statics: Statics, **fields: Any) -> Self:
        """A solution from fields whose pytrees hold only arrays."""
        return cls(**{name: statics.restore(name, fields.get(name)) for name in _FIELDS}, _statics=statics)

    def tree_flatten_with_keys(self) -> tuple[Iterator[tuple[Any, PyTree]], Statics]:
        fields = (self._statics.strip(name, getattr(self, name)) for name in _FIELDS)
        return zip(map(jax.tree_util.GetAttrKey, _FIELDS), fields, strict=True), self._statics

    @classmethod
    def tree_unflatten(cls, statics: Statics, fields: Iterable[PyTree]) -> Self:
        return cls.assemble(statics, **dict(zip(_FIELDS, fields, strict=True)))

    # Unpacking every field would take longer than a small solve, so each is unpacked when first read.

    @classmethod
    def deferred(cls, statics: Statics, source: Any) -> Self:
        """A solution that gets each field from `source.read(name)`."""
        solution = object.__new__(cls)
        solution.__dict__.update(_statics=statics, _source=source)
        return solution

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name not in _FIELDS or "_source" not in self.__dict__:
                raise AttributeError(
                    f"Solution has no attribute {name!r}; its fields are {', '.join(_FIELDS[:-2])}."
                )
            value = self.__dict__[name] = self._statics.restore(name, self._source.read(name))
            return value

    def _fields_to_store(self) -> dict[str, PyTree]:
        others = "_statics", "_cause", "_remark", "_searched", "_by_epigraph"
        return {name: getattr(self, name) for name in (*_FIELDS, *others)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_notes": None, "_ends": None} | state)


_FIELDS = tuple(field.name for field in dataclasses.fields(Solution) if field.name != "_statics")
