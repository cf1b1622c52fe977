"""Any function of a problem's objective, compiled: for derivatives, error bars and loops on the host."""

import functools
import time
from collections.abc import Callable, Collection, Hashable

import jax

from optcompile.base.arrays import Leaves, PyTree
from optcompile.base.context import precision, tracing, transforming
from optcompile.base.modes import default_mode
from optcompile.core import Objective
from optcompile.interpreter import WorkLimitError
from optcompile.problem import Inputs, Instance
from optcompile.problem.blackbox import deferring_errors
from optcompile.problem.model import WHOLE, Functions
from optcompile.xla.builder import Computation, Loose, build, code_of
from optcompile.xla.executable import Arguments, Executable
from optcompile.xla.placement import Placement


class Compiled:
    """`fn(objective, u, *args)`, built at its first call. All calls must pass the same types.

    Results are NumPy arrays, or large ones JAX arrays; `on_device` makes them all the latter.

    Args:
        instance: The problem. Unknowns that it fixes are held at `u`, which must then be a list of leaves.
        fn: A function of ours that holds no data, or a `functools.partial` of one with plain arguments.
        names: Those of the problem's functions that `fn` calls. With the prefix `WHOLE`, the objective is
            that on all of the minibatch data.
        mode: The option `compile`; by default that of the process.

    Attributes:
        compiled: Whether XLA has run any call.
        build_time: The seconds spent on anything but running it.
        compile_time: Those of them in which it was compiled.
    """

    def __init__(
        self,
        instance: Instance,
        fn: Callable[..., PyTree],
        names: Collection[str],
        mode: str | None = None,
        on_device: bool = False,
    ) -> None:
        self.instance, self.fn, self.names = instance, fn, names
        self.mode, self.on_device = mode or default_mode(), on_device
        self.compiled = False
        self.build_time = self.compile_time = 0.0
        self._ready: tuple[Executable, Arguments] | None = None

    @property
    def _functions(self) -> Functions:
        return self.instance.model.functions(self.names)

    @property
    def key(self) -> Hashable:
        return code_of(self.fn), self._functions.key

    @property
    def sparse(self) -> bool:
        return self._functions.sparse

    @property
    def operands(self) -> tuple[Leaves, Inputs]:
        return self._functions.consts, self.instance.inputs._replace(u0=[])

    @functools.cached_property
    def placement(self) -> Placement:
        return Placement.of(jax.tree.leaves((self.instance.inputs.u0, self.operands)))

    def __call__(self, u: PyTree, *args: PyTree) -> PyTree:
        """Under a JAX transformation it is a plain JAX function."""
        if transforming():
            with tracing():
                return self.apply(*self.operands, u, args)
        executable, operands = self._ready or self._build(functools.partial(self._first_executable, u, args))
        try:
            return self._run(executable, operands, u, args)
        except WorkLimitError:
            return self._run(*self._build(executable.successor), u, args)

    def _run(self, executable: Executable, operands: Arguments, u: PyTree, args: PyTree) -> PyTree:
        self.compiled |= not executable.interpreted
        arguments = executable.prepare(jax.tree.leaves((u, args)), operands, lasting=False)
        if not (boxes := self.instance.model.blackboxes):
            return executable.run((None, []), arguments)[1].all()
        with deferring_errors(boxes):
            return jax.block_until_ready(executable.run((None, []), arguments)[1].all())

    def _build(self, way: Callable[[], tuple[Executable, float]]) -> tuple[Executable, Arguments]:
        began = time.perf_counter()
        executable, self.compile_time = way()
        self._ready = executable, executable.prepare(jax.tree.leaves(self.operands))
        self.build_time += time.perf_counter() - began
        return self._ready

    def _first_executable(self, *given: PyTree) -> tuple[Executable, float]:
        def stateless(_: None, *args: PyTree) -> tuple[None, PyTree]:
            results = self.apply(*args)
            return None, Loose(results) if self.on_device else results

        with precision(self.instance.model.x64):
            key, args = (self.key, self.on_device), (*self.operands, *given)
            return build(Computation(key, stateless, args, self.placement, sparse=self.sparse), self.mode)

    def apply(self, consts: Leaves, inputs: Inputs, u: PyTree, args: PyTree) -> PyTree:
        """In a trace, with arrays in the place of the `operands`."""
        objective = Objective.of(self.instance.model, self._functions.bound(consts), inputs._replace(u0=u))
        whole = any(x.startswith(WHOLE) for x in self.names)
        return self.fn(objective.frozen() if whole else objective, u, *args)
