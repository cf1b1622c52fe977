"""Any function of a problem's objective, compiled: for derivatives, error bars and loops on the host."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence

import jax

from optcompile.base.arrays import Array, Leaves, PyTree
from optcompile.base.context import precision, tracing, transforming
from optcompile.core import Objective
from optcompile.problem import Inputs, Instance
from optcompile.problem.model import WHOLE, Functions
from optcompile.xla.builder import Arguments, Computation, Executable, Loose, build
from optcompile.xla.placement import Placement


class Compiled:
    """`fn(objective, u, *args)`, compiled at its first call. All calls must pass the same types.

    Results are NumPy arrays, or large ones JAX arrays; `on_device` makes them all the latter.

    Args:
        instance: The problem. Unknowns that it fixes are held at `u`, which must then be a list of leaves.
        fn: A function of ours that holds no data, or a `functools.partial` of one with plain arguments.
        names: Those of the problem's functions that `fn` calls. With the prefix `WHOLE`, the objective is
            that on all of the minibatch data.
        varying: Places among the leaves of the inputs. If given, a call takes `rows`, with an array for each
            place; they and the other arguments have a leading axis of fits, as have the results.
    """

    def __init__(
        self,
        instance: Instance,
        fn: Callable[..., PyTree],
        names: Collection[str],
        varying: Sequence[int] | None = None,
        on_device: bool = False,
    ) -> None:
        self.instance, self.fn, self.names = instance, fn, names
        self.varying, self.on_device = None if varying is None else tuple(varying), on_device
        self.compile_time = 0.0
        self._ready: tuple[Executable, Arguments] | None = None

    @property
    def _functions(self) -> Functions:
        return self.instance.model.functions(self.names)

    @property
    def _operands(self) -> tuple[Leaves, Inputs]:
        return self._functions.consts, self.instance.inputs._replace(u0=[])

    @functools.cached_property
    def placement(self) -> Placement:
        return Placement.of(jax.tree.leaves((self.instance.inputs.u0, self._operands)))

    def __call__(self, u: PyTree, *args: PyTree, rows: Sequence[Array] = ()) -> PyTree:
        """Under a JAX transformation it is a plain JAX function."""
        given = u, args, list(rows)
        if transforming():
            with tracing():
                return self._apply(*self._operands, u, args, list(rows))
        if self._ready is None:
            self._ready = self._build(given)
        executable, operands = self._ready
        arguments = executable.prepare(jax.tree.leaves(given), operands, lasting=False)
        return executable.run((None, []), arguments)[1].all()

    def _build(self, given: tuple[PyTree, ...]) -> tuple[Executable, Arguments]:
        def stateless(_: None, *args: PyTree) -> tuple[None, PyTree]:
            results = self._apply(*args)
            return None, Loose(results) if self.on_device else results

        fn = self.fn
        code: Hashable = (fn.func, *fn.args) if isinstance(fn, functools.partial) else fn
        with precision(self.instance.model.x64):
            key = code, self._functions.key, self.varying, self.on_device
            args, sparse = (*self._operands, *given), self._functions.sparse
            computation = Computation(key, stateless, args, self.placement, sparse=sparse)
            executable, self.compile_time = build(computation)
        return executable, executable.prepare(jax.tree.leaves(self._operands))

    def _apply(self, consts: Leaves, inputs: Inputs, u: PyTree, args: PyTree, rows: Leaves) -> PyTree:
        model, functions = self.instance.model, self._functions.bound(consts)

        def one(u: PyTree, args: PyTree, rows: Leaves) -> PyTree:
            own = inputs._replace(u0=u).with_leaves(self.varying or (), rows)
            objective = Objective.of(model, functions, own).replace(counted=False)
            whole = any(name.startswith(WHOLE) for name in self.names)
            return self.fn(objective.frozen() if whole else objective, u, *args)

        return (one if self.varying is None else jax.vmap(one))(u, args, rows)
