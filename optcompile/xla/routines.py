"""Small functions that only move arrays about on a device: gathers, scatters and zeros."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import Leaves, PyTree, spec
from optcompile.base.modes import at_once
from optcompile.xla.builder import Computation, Loose, build, code_of
from optcompile.xla.placement import Placement


class Routines:
    """Compiles each function at its first call, and adds up the time. No array that they return is packed."""

    compile_time = 0.0

    def __init__(self, mode: str) -> None:
        self.mode = at_once(mode)

    def update(self, fn: Callable[..., PyTree], placement: Placement, owned: PyTree, *args: PyTree) -> PyTree:
        """`fn(owned, *args)`, which returns a tree like `owned` in the memory that this had."""
        leaves, tree = jax.tree.flatten(owned)
        return jax.tree.unflatten(tree, self._run(fn, placement, leaves, tree, args))

    def make(self, fn: Callable[..., Leaves], placement: Placement, *args: PyTree) -> Leaves:
        """`fn(None, *args)`, which returns a list."""
        return self._run(fn, placement, *jax.tree.flatten(None), args)

    def zeros(self, likes: PyTree, placement: Placement) -> PyTree:
        """Made where they are wanted, so that nothing is uploaded."""
        leaves, tree = jax.tree.flatten(likes)
        kinds = tuple((x.shape, x.dtype) for x in leaves)
        # Without an argument a program would run on the default device.
        return jax.tree.unflatten(tree, self.make(functools.partial(_zeros, kinds), placement, np.int32(0)))

    def _run(
        self, fn: Callable[..., PyTree], placement: Placement, owned: Leaves, tree: Any, args: tuple[Any, ...]
    ) -> Leaves:
        def call(owned: Leaves, *args: PyTree) -> tuple[Loose, None]:
            return Loose(jax.tree.leaves(fn(tree.unflatten(owned), *args))), None

        key = code_of(fn), tree, tuple((x.shape, x.dtype) for x in owned)
        executable, seconds = build(
            Computation(key, call, args, placement, lambda: Loose(list(map(spec, owned))), fusable=False),
            self.mode,
        )
        self.compile_time += seconds
        arguments = executable.prepare(jax.tree.leaves(args), lasting=False)
        return executable.run((None, owned), arguments)[0][1]


def _zeros(kinds: tuple[tuple[tuple[int, ...], np.dtype], ...], *_: Any) -> Leaves:
    return [jnp.zeros(shape, dtype) for shape, dtype in kinds]
