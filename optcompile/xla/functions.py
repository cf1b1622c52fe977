"""Programs other than the loop: functions of a problem, routines on arrays, and functions under `jit`."""

import functools
import time
from collections.abc import Callable, Collection, Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.tree_util import PyTreeDef

from optcompile.base.arrays import Leaves, PyTree, spec
from optcompile.base.context import precision, target, tracing, transforming
from optcompile.base.modes import at_once, default_mode
from optcompile.core import Objective
from optcompile.interpreter import WorkLimitError
from optcompile.problem import Inputs, Instance
from optcompile.problem.blackbox import deferring_errors
from optcompile.problem.fingerprint import Key, fingerprint
from optcompile.problem.jaxprs import bare, rewritten, without_rule
from optcompile.problem.model import WHOLE, Functions
from optcompile.xla import cache
from optcompile.xla.builder import Computation, Loose, build, code_of
from optcompile.xla.executable import Arguments, Executable
from optcompile.xla.placement import Placement


class Compiled:
    """`fn(objective, u, *args)`, compiled: for derivatives, error bars and loops on the host.

    It is built at its first call, and all calls must pass the same types. Results are NumPy arrays, or large
    ones JAX arrays; `on_device` makes them all the latter.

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
        self.instance = instance
        self.fn = fn
        self.names = names
        self.mode = mode or default_mode()
        self.on_device = on_device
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
            assert executable.successor is not None
            return self._run(*self._build(executable.successor), u, args)

    def _run(self, executable: Executable, operands: Arguments, u: PyTree, args: PyTree) -> PyTree:
        self.compiled |= not executable.interpreted
        arguments = executable.prepare(jax.tree.leaves((u, args)), operands, lasting=False)
        blackboxes = self.instance.model.blackboxes
        if not blackboxes:
            return executable.run((None, []), arguments)[1].all()
        with deferring_errors(blackboxes):
            return jax.block_until_ready(executable.run((None, []), arguments)[1].all())

    def _build(self, make: Callable[[], tuple[Executable, float]]) -> tuple[Executable, Arguments]:
        began = time.perf_counter()
        executable, self.compile_time = make()
        self._ready = executable, executable.prepare(jax.tree.leaves(self.operands))
        self.build_time += time.perf_counter() - began
        return self._ready

    def _first_executable(self, u: PyTree, args: PyTree) -> tuple[Executable, float]:
        def stateless(_: None, *arrays: PyTree) -> tuple[None, PyTree]:
            results = self.apply(*arrays)
            return None, Loose(results) if self.on_device else results

        with precision(self.instance.model.x64):
            computation = Computation(
                key=(self.key, self.on_device),
                fn=stateless,
                args=(*self.operands, u, args),
                placement=self.placement,
                sparse=self.sparse,
            )
            return build(computation, self.mode)

    def apply(self, consts: Leaves, inputs: Inputs, u: PyTree, args: PyTree) -> PyTree:
        """In a trace, with arrays in the place of the `operands`."""
        objective = Objective.of(self.instance.model, self._functions.bound(consts), inputs._replace(u0=u))
        whole = any(x.startswith(WHOLE) for x in self.names)
        return self.fn(objective.frozen() if whole else objective, u, *args)


class Routines:
    """Runs small functions that only move arrays about on a device: gathers, scatters and zeros.

    It compiles each at its first call, and adds up the time. No array that they return is packed.
    """

    compile_time = 0.0

    def __init__(self, mode: str) -> None:
        self.mode = at_once(mode)

    def update(self, fn: Callable[..., PyTree], placement: Placement, owned: PyTree, *args: PyTree) -> PyTree:
        """`fn(owned, *args)`, which returns a tree like `owned` in the memory that this had."""
        leaves, tree = jax.tree.flatten(owned)
        return jax.tree.unflatten(tree, self._run(fn, placement, leaves, tree, args))

    def make(self, fn: Callable[..., Leaves], placement: Placement, *args: PyTree) -> Leaves:
        """`fn(None, *args)`, which returns a list."""
        return self._run(fn, placement, [], jax.tree.structure(None), args)

    def zeros(self, likes: PyTree, placement: Placement) -> PyTree:
        """Made where they are wanted, so that nothing is uploaded."""
        leaves, tree = jax.tree.flatten(likes)
        kinds = tuple((x.shape, x.dtype) for x in leaves)
        # Without an argument a program would run on the default device.
        return jax.tree.unflatten(tree, self.make(functools.partial(_zeros, kinds), placement, np.int32(0)))

    def _run(
        self, fn: Callable[..., PyTree], placement: Placement, owned: Leaves, tree: PyTreeDef, args: PyTree
    ) -> Leaves:
        def call(owned: Leaves, *args: PyTree) -> tuple[Loose, None]:
            return Loose(jax.tree.leaves(fn(jax.tree.unflatten(tree, owned), *args))), None

        computation = Computation(
            key=(code_of(fn), tree, tuple((x.shape, x.dtype) for x in owned)),
            fn=call,
            args=args,
            placement=placement,
            state=lambda: Loose(list(map(spec, owned))),
            fusable=False,
        )
        executable, seconds = build(computation, self.mode)
        self.compile_time += seconds
        arguments = executable.prepare(jax.tree.leaves(args), lasting=False)
        (_, arrays), _ = executable.run((None, owned), arguments)
        return arrays


def _zeros(kinds: tuple[tuple[tuple[int, ...], np.dtype], ...], *_: object) -> Leaves:
    return [jnp.zeros(shape, dtype) for shape, dtype in kinds]


def reusable(
    key: Hashable, fn: Callable[..., PyTree], args: tuple[PyTree, ...], by_trace: bool
) -> tuple[Callable[..., PyTree], Leaves]:
    """A jitted `fn` for the caller's own transformation, and the constants to pass before its arguments.

    It is kept as a jaxpr, since a closure would keep the problem. It loses its custom derivative rules for
    the same reason, so if it has any it must not be differentiated.

    Args:
        key: What tells `fn` from other functions.
        fn: The function, which takes all of the user's arrays as arguments.
        args: Its arguments.
        by_trace: Whether `fn` runs code that `key` does not cover, so that only a trace identifies it.
    """
    specs, tree = jax.tree.flatten(jax.tree.map(spec, args))

    @functools.cache
    def trace() -> tuple[ClosedJaxpr, PyTree]:
        with tracing():  # in a new function, since JAX would reuse an earlier trace of `fn`
            return jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(
                *jax.tree.unflatten(tree, specs)
            )

    def jitted() -> Callable[..., PyTree]:
        closed, shape = trace()
        own = [] if by_trace else closed.consts
        return jax.jit(_evaluator(rewritten(bare(closed), without_rule), own, jax.tree.structure(shape)))

    traced = fingerprint(trace()[0]) if by_trace else None
    consts = list(trace()[0].consts) if by_trace else []
    whole_key = Key((key, tree, tuple(specs), traced, target(), cache.settings()))
    return cache.programs.fetch(whole_key, jitted), consts


def _evaluator(jaxpr: Jaxpr, own: Leaves, tree: PyTreeDef) -> Callable[..., PyTree]:
    def optcompile_solve(consts: Leaves, *args: PyTree) -> PyTree:
        return jax.tree.unflatten(tree, jax.core.eval_jaxpr(jaxpr, [], *own, *consts, *jax.tree.leaves(args)))

    return optcompile_solve
