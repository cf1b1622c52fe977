"""A problem as the layers above see it: a `Model`, which shapes decide, and the `Inputs` that fill it."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import scipy.sparse

from optcompile.base.arrays import (
    AnyArray,
    Leaves,
    PyTree,
    cast,
    flatten_real,
    is_array,
    leaf_names,
    namespace,
    real_size,
)
from optcompile.base.context import is_tracer, precision, target, tracing
from optcompile.problem.blackbox import BlackBox
from optcompile.problem.derivatives import Traces
from optcompile.problem.epigraph import Rewriting
from optcompile.problem.fingerprint import Key
from optcompile.problem.minibatches import Feed
from optcompile.problem.operands import Template, holds, is_integer, is_narrowed, narrowing_loss
from optcompile.problem.tracing import Box, Data, Function
from optcompile.problem.unknowns import Raveling, Ties

WHOLE = "whole."  # before a function's name: that function on all of the minibatch data at once
SMOOTH = "smooth."  # likewise, and after any `WHOLE`: that of the problem with its kinks rewritten

# A solver that lists one of these among its needs gets that matrix through a `linalg.structure.Structure`.
KKT = "kkt"  # the constraints' Jacobian, with the Lagrangian's Hessian
RESIDUAL_MATRIX = "residual_matrix"  # the residuals' Jacobian
MATRICES = (KKT, RESIDUAL_MATRIX)

_INEXACT = "has integers that {} cannot hold. Subtract an offset, or convert them to float64."

_PARTLY = 0.3  # of a term; with a half, the slopes of `u` and `abs(u)` would cancel

_OF_CONSTRAINTS = ("constraints", "pullback", "pushforward", "constraint_hvp")
_KKT_PARTS = ("gradient", "hvp", *_OF_CONSTRAINTS)
_SPARSE_JACOBIAN_PARTS = ("value", "residual_pushforward", "residual_pullback")


class Inputs(NamedTuple):
    """The arrays of a problem: all that can change without compiling."""

    u0: Leaves
    box: Box | None
    fixed: Leaves | None
    data: Data
    seeds: Leaves  # one for each feed
    state: Leaves
    constraint_bounds: tuple[AnyArray, AnyArray] | None  # as vectors
    multipliers: AnyArray | None  # to start from, in terms of minimising; NaN where none were given

    def places(self) -> "Inputs":
        """The same structure, with each array's place among the leaves."""
        leaves, tree = jax.tree.flatten(self)
        return jax.tree.unflatten(tree, range(len(leaves)))

    def with_leaves(self, places: Iterable[int], arrays: Iterable[AnyArray]) -> "Inputs":
        leaves, tree = jax.tree.flatten(self)
        for place, array in zip(places, arrays, strict=True):
            leaves[place] = cast(array, leaves[place].dtype)
        return jax.tree.unflatten(tree, leaves)


class Sparsity:
    """Shared by the remakes of a problem. Its patterns only grow, since a solve checks them as it goes.

    Attributes:
        given: The argument `sparsity`: None, `"auto"` or a boolean `csr_array`.
        structures: For each of `MATRICES` that has been examined, its structure; or None for the solver's
            dense form. A pattern that filled up during a solve has a dense structure instead.
        smooth: That of the problem with its kinks rewritten, once it is needed.
    """

    def __init__(self, given: Any = None) -> None:
        self.given = given
        self.structures: dict[str, Any] = {}
        self.smooth: Sparsity | None = None
        self._changes = 0

    @property
    def version(self) -> int:
        """How many times a structure has changed."""
        return self._changes + self.smooth.version if self.smooth else self._changes

    def learn(self, name: str, structure: Any) -> None:
        self.structures = self.structures | {name: structure}
        self._changes += 1

    def sparse(self, name: str) -> Any:
        """The structure of this matrix if it is known to be sparse, or else None."""
        structure = self.structures.get(name)
        return structure if structure is not None and structure.sparse else None

    def pattern(self, shape: tuple[int, int]) -> Any:
        """The user's, if it is for a Jacobian of this shape."""
        return self.given if getattr(self.given, "shape", None) == shape else None


def read_sparsity(given: Any) -> Any:
    """A copy of the argument `sparsity`, in the form that `Sparsity` keeps."""
    if given is None or (isinstance(given, str) and given == "auto"):
        return given
    matrix = given if scipy.sparse.issparse(given) else np.asarray(given)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise ValueError(
            f"sparsity must be 'auto', or a SciPy sparse or boolean matrix that marks the entries of the "
            f"Jacobian, not {given!r:.60}."
        )
    return scipy.sparse.csr_array(matrix != 0)


class _WithoutPulls(NamedTuple):
    """The structure of the residuals that a solution shows: those of the data alone."""

    structure: Any

    def unflatten(self, leaves: Iterable[AnyArray]) -> PyTree:
        return self.structure.unflatten(list(leaves)[:-1])


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """The traced functions of a problem, and its structure. Remakes with a new `u0` or `p` share one.

    Attributes:
        unknowns: The structure of `u0`.
        p: That of `p`, with the data of each `Minibatches` or `Stream` in its place.
        state: That of `state`, or None without one.
        feeds: How a step draws its batch from the arrays of `p`.
        traces: The functions, on one step's data.
        whole: The same on all of the data at once, or why there are none.
        x64: Whether JAX's 64-bit mode is on for this problem.
        types: In which the functions see the arrays of `p`.
        constrained: Whether the constraints in `traces` are to be honoured.
        least_sizes: For differences of a black box, from the start that the functions were traced with.
    """

    unknowns: Raveling
    p: Template
    state: Template | None
    feeds: tuple[Feed, ...]
    traces: Traces
    whole: Traces | Exception
    x64: bool
    sense: str
    types: tuple[np.dtype, ...]
    constrained: bool
    sparsity: Sparsity
    ties: Ties | None = None
    least_sizes: AnyArray = None
    _functions: dict[frozenset[str], "Functions"] = dataclasses.field(default_factory=dict, init=False)

    @property
    def u(self) -> Leaves:
        """The shapes and types of the unknowns' arrays."""
        return self.traces.args[0]

    @property
    def real(self) -> np.dtype:
        """The type in which solvers compute."""
        return self.traces.real

    @property
    def eps(self) -> float:
        """Of the coarser of the unknowns' and the objective's types."""
        return self.traces.eps

    @property
    def loss(self) -> str | None:
        """None unless this is least squares."""
        return self.traces.loss

    @property
    def seeks_root(self) -> bool:
        """Whether only a zero of the residuals is a solution."""
        return self.traces.seeks_root

    @property
    def is_square_system(self) -> bool:
        """Whether there are as many plain equations as unknowns."""
        return self.seeks_root and self.loss == "linear" and self.residual_count == self.size

    @functools.cached_property
    def blackboxes(self) -> frozenset[BlackBox]:
        return frozenset(call.box for calls in self.traces.calls.values() for call in calls)

    @property
    def changing(self) -> bool:
        """Whether the objective differs from step to step."""
        return bool(self.feeds) or self.state is not None

    @property
    def streamed(self) -> bool:
        return any(feed.length is None for feed in self.feeds)

    @property
    def steps_per_epoch(self) -> int | None:
        """The batches in a pass over the longest `Minibatches`. None without any, or with a stream."""
        return None if self.streamed else max((feed.steps_per_epoch for feed in self.feeds), default=None)

    @functools.cached_property
    def size(self) -> int:
        """The number of real unknowns."""
        return sum(map(real_size, self.u))

    @functools.cached_property
    def residual_count(self) -> int:
        """The number of real residuals, with those of the priors."""
        return sum(map(real_size, jax.tree.leaves(self.traces.output.residual))) + self.traces.priors

    @functools.cached_property
    def constraint_count(self) -> int:
        return sum(map(real_size, jax.tree.leaves(self.constraints)))

    @property
    def constraints(self) -> PyTree:
        """The structure, shapes and types of what `cons` returns."""
        return self.traces.roots["cons"].output if self.constrained else None

    @property
    def places_in_p(self) -> PyTree:
        """The structure of `p`, with each array's number in its place."""
        return self.p.only(range(len(self.types)))

    @functools.cached_property
    def trees(self) -> dict[str, Any]:
        """The user's structure for each field of a solution, which a program returns as a list."""
        out = self.traces.output
        state = self.state and self.state.only(out.state)
        fields = {"state": state, "aux": out.aux, "residual": out.residual, "multipliers": self.constraints}
        trees: dict[str, Any] = {name: jax.tree.structure(x) for name, x in fields.items()}
        if self.traces.priors:
            trees["residual"] = _WithoutPulls(trees["residual"])
        return trees | {"u": self.ties or self.unknowns, "grad": self.unknowns}

    def check_data(self, given: Mapping[int, Any], stacked: bool = False) -> None:
        """Refuse arrays that lose their meaning in the types that this model takes them in.

        Args:
            given: As the user has them, by their places among the arrays of `p` and then of the state.
            stacked: Whether their first axis runs over separate fits or batches.
        """
        for place, array in given.items():
            if not self.narrows(place, array):
                continue
            loss = narrowing_loss(array, self._operand_types[place], stacked)
            if not loss and place in self._converted and is_integer(array.dtype):
                loss = None if holds(self.types[place], array) else _INEXACT.format(self.types[place])
            name = loss and self._name_if_read(place)
            if name:
                raise ValueError(f"{name} {loss}")

    def holds(self, p: Leaves) -> bool:
        """Whether the functions would see each integer of these arrays exactly."""
        return all(holds(self.types[place], p[place]) for place in self._converted)

    def narrows(self, place: int, array: AnyArray) -> bool:
        """Whether `check_data` has to look at an array of this type."""
        converted = is_array(array) and place in self._converted
        return converted or is_narrowed(array, self._operand_types[place])

    @functools.cached_property
    def _operand_types(self) -> list[np.dtype]:
        """In which the program takes the arrays of `p`, and then those of the state."""
        _, data, state = self.traces.args
        return [x.dtype for x in (*data.p, *state)]

    @functools.cached_property
    def _converted(self) -> frozenset[int]:
        """The places of the integers that the functions see as floats."""
        integers = (place for place in range(len(self.types)) if is_integer(self._operand_types[place]))
        return frozenset(place for place in integers if not is_integer(self.types[place]))

    def _name_if_read(self, place: int) -> str | None:
        _, data, state = self.traces.args
        if not any(jax.tree.leaves(root.reads[1:3])[place] for root in self.traces.roots.values()):
            return None
        return leaf_names({"p": self.p.only(data.p), "state": self.state and self.state.only(state)})[place]

    def functions(self, names: Collection[str]) -> "Functions":
        names = frozenset(names)
        found = self._functions.get(names)
        if found is None or found.version != self.sparsity.version:
            found = self._functions[names] = Functions(self, names)
        return found

    def given(self, name: str) -> bool:
        """Whether the user supplied the function `grad` or `jac`."""
        return name in self.traces.roots

    def signed(self, value: AnyArray) -> AnyArray:
        """From the user's sign to that of minimising, or back."""
        return -value if self.sense == "max" else value

    def on_whole_data(self) -> Self:
        """The deterministic model that sees all of the minibatch data, with the state held as it is."""
        if isinstance(self.whole, Exception):
            raise self.whole
        return dataclasses.replace(self, traces=self.whole, feeds=(), state=None)

    @property
    def rewriting(self) -> Rewriting:
        with precision(self.x64), tracing():
            return self.traces.rewriting

    def smoothed(self) -> Self:
        """The model of `problem/epigraph.py`, which has one vector of unknowns."""
        with precision(self.x64), tracing():
            traces = self.traces.smooth
        self.sparsity.smooth = self.sparsity.smooth or Sparsity()
        return dataclasses.replace(
            self,
            unknowns=Raveling.of_vector(traces.args[0][0]),
            traces=traces,
            whole=traces,
            sense="min",
            constrained="cons" in traces.roots,
            sparsity=self.sparsity.smooth,
            ties=None,
        )

    def having(self, name: str) -> Self:
        """The model to which the function of this name belongs, by its prefixes."""
        model = self.on_whole_data() if name.startswith(WHOLE) else self
        return model.smoothed() if SMOOTH in name else model


def bare(name: str) -> str:
    """A function's name without its prefixes."""
    return name.rpartition(".")[2]


@dataclasses.dataclass(eq=False)
class Instance:
    """A model with its data. It does not change.

    Attributes:
        sources: The `Minibatches` or `Stream` behind each of the model's feeds.
        on_device: Whether `u0` came as JAX arrays, so that results go back as such.
        arrays: The leaves of the inputs.
        layout: Which inputs there are, and where each lies.
    """

    model: Model
    inputs: Inputs
    sources: tuple[Any, ...]
    on_device: bool

    def __post_init__(self) -> None:
        self.arrays: Leaves = jax.tree.leaves(self.inputs)
        self.layout = self.inputs.box is None, self.inputs.fixed is None, *_shardings(self.arrays)

    @property
    def bounded(self) -> bool:
        return bool(self.inputs.box or self.inputs.fixed)

    def signature(self, names: frozenset[str]) -> Hashable:
        """Equal for instances that differ only in values, as far as these functions can tell."""
        return self.model.functions(names).signature, self.layout

    def with_values(self, u0: Leaves, p: Leaves, multipliers: AnyArray | None) -> "Instance":
        """With NumPy arrays in the place of others like them. Nothing else is worked out again."""
        _, box, fixed, data, seeds, state, constraint_bounds, _ = self.inputs
        inputs = Inputs(u0, box, fixed, Data(p, *data[1:]), seeds, state, constraint_bounds, multipliers)
        new = object.__new__(Instance)
        new.__dict__.update(self.__dict__, inputs=inputs, arrays=jax.tree_util.tree_leaves(inputs))
        return new

    def replace(self, **changes: Any) -> "Instance":
        return dataclasses.replace(self, **changes)

    def with_inputs(self, **changes: Any) -> "Instance":
        return self.replace(inputs=self.inputs._replace(**changes))

    def unbounded(self) -> "Instance":
        return self.with_inputs(box=None, fixed=None) if self.bounded else self

    def unconstrained(self) -> "Instance":
        return self.replace(model=dataclasses.replace(self.model, constrained=False))

    def smoothed(self) -> "Instance":
        """For the smooth problem's pattern. Each term is partly rewritten, so that both forms show."""
        model = self.model
        layout = model.rewriting.layout
        inputs = self.inputs
        x, *box = (flatten_real(x, model.real, namespace(*x)) for x in (inputs.u0, *(inputs.box or ())))
        ones = np.ones(layout.terms, model.real)
        free = np.arange(layout.terms) >= layout.split
        lower, upper = layout.box(box, free)
        smooth = Inputs(
            u0=[layout.extended(x, ones, free)],
            box=([lower], [upper]),
            fixed=None,
            data=layout.data(inputs.data, _PARTLY * ones),
            seeds=[],
            state=inputs.state,
            constraint_bounds=None,
            multipliers=None,
        )
        return self.replace(model=model.smoothed(), inputs=smooth)


def _shardings(arrays: Leaves) -> list[Any]:
    return [
        None
        if type(x) is np.ndarray or not isinstance(x, jax.Array) or is_tracer(x)
        else (x.sharding, x.committed)
        for x in arrays
    ]


class Functions:
    """Some of a model's functions, by their names in `problem.derivatives`, for a program to call.

    A derivative follows from the trace of the user's function, so it is not traced until a program is. Only a
    custom rule can make it differ, and then its own trace joins the key.

    Attributes:
        consts: The arrays that the user's code closes over, each once. They are arguments of the program.
        key: Equal only for functions that compute the same from `consts` and the inputs.
        signature: The key, with where `consts` lie and the structure of `u0`, which a solver may go by.
        primitives: Of the user's code.
        structures: For each of `MATRICES` among the names, its entry in `Sparsity.structures`.
        sparse: Whether there is any.
    """

    def __init__(self, model: Model, names: Collection[str]) -> None:
        self.version = model.sparsity.version
        matrices = [name for name in sorted(names) if bare(name) in MATRICES]
        self.structures = {name: model.having(name).sparsity.structures.get(bare(name)) for name in matrices}
        self.sparse = any(self.structures.values())
        self._x64 = model.x64
        self._traces = {name: model.having(name).traces for name in _needed(names, self.structures, model)}

        distinct = list(dict.fromkeys(self._traces.values()))
        keyed = [root for traces in distinct for root in traces.roots.values()]
        if any(traces.ruled for traces in distinct):
            keyed += self._traced().values()
        unique = {id(x): x for function in keyed for x in function.consts}
        places = {identity: place for place, identity in enumerate(unique)}
        self.consts: Leaves = list(unique.values())
        self.primitives = frozenset().union(*(function.primitives for function in keyed))
        key = (
            (tuple(self._traces), model.feeds, model.sense, model.changing, model.constrained, model.x64),
            tuple(traces.recipe for traces in distinct),
            tuple((name, structure and structure.key) for name, structure in self.structures.items()),
            tuple((function.key, *(places[id(x)] for x in function.consts)) for function in keyed),
        )
        self.key = Key(key)
        structure = str(model.unknowns.template.treedef), model.unknowns.template.orders, model.unknowns.likes
        self.signature = Key((self.key, structure, *_shardings(self.consts)))

    def bound(self, consts: Leaves) -> dict[str, Callable[..., Any]]:
        """The functions, with these arrays in the place of `self.consts`. A matrix's gives its structure."""
        given = dict(zip(map(id, self.consts), consts, strict=True))
        functions: dict[str, Callable[..., Any]] = {}
        for name, function in self._traced().items():
            call = function.portable if target().platform is None else function.jitted
            functions[name] = functools.partial(call, [given.get(id(x), x) for x in function.consts])
        for name, structure in self.structures.items():
            functions[name] = lambda structure=structure: structure
        return functions

    def _traced(self) -> dict[str, Function]:
        with precision(self._x64), tracing():
            return {name: traces[bare(name)] for name, traces in self._traces.items()}


def _needed(names: Collection[str], structures: Mapping[str, Any], model: Model) -> list[str]:
    """The names, with each matrix replaced by the functions from which it is assembled."""
    needed = set()
    for name in names:
        prefix = name.removesuffix(bare(name))
        constrained = model.having(name).constrained
        parts: tuple[str, ...] = (bare(name),)
        if name == prefix + KKT:
            parts = _KKT_PARTS
        elif name == prefix + RESIDUAL_MATRIX:
            parts = ("jacobian",) if structures[name] is None else _SPARSE_JACOBIAN_PARTS
        parts += ("value",)  # which the test for a plateau takes, after any solver
        needed |= {prefix + part for part in parts if constrained or part not in _OF_CONSTRAINTS}
    return sorted(needed)
