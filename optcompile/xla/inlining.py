"""Functions for the caller's own JAX transformation to compile, traced once and kept without the data."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from optcompile.base.arrays import Leaves, PyTree, spec
from optcompile.base.context import target, tracing
from optcompile.problem.fingerprint import Key, fingerprint
from optcompile.problem.jaxprs import bare, rewritten, without_rule
from optcompile.xla import cache


def reusable(
    key: Hashable, fn: Callable[..., PyTree], args: tuple[Any, ...], by_trace: bool
) -> tuple[Callable[..., PyTree], Leaves]:
    """A jitted `fn` for arguments of these types, and the constants to pass before them.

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
    def trace() -> tuple[Any, PyTree]:
        with tracing():
            return jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(
                *jax.tree.unflatten(tree, specs)
            )

    def build() -> Callable[..., PyTree]:
        closed, shape = trace()
        own = [] if by_trace else closed.consts
        return jax.jit(_evaluator(rewritten(bare(closed), without_rule), own, jax.tree.structure(shape)))

    traced, consts = (fingerprint(trace()[0]), list(trace()[0].consts)) if by_trace else (None, [])
    return cache.programs.fetch(
        Key((key, tree, tuple(specs), traced, target(), cache.settings())), build
    ), consts


def _evaluator(jaxpr: Any, own: Leaves, tree: Any) -> Callable[..., PyTree]:
    def optcompile_solve(consts: Leaves, *args: PyTree) -> PyTree:
        return tree.unflatten(jax.core.eval_jaxpr(jaxpr, [], *own, *consts, *jax.tree.leaves(args)))

    return optcompile_solve
