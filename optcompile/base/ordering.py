"""Keep the order of the keys in a pytree's dicts, which JAX sorts whenever it rebuilds one."""

import collections
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax

from optcompile.base.arrays import PyTree

Orders = tuple[tuple[Any, ...], ...]  # the keys of each dict, in the order in which JAX meets the dicts

_SORTED_BY_JAX = (dict, collections.defaultdict)


def _flatten(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Any, list[Any]]:
    """The leaves, the structure and the dicts."""
    dicts = []

    def visit(node: Any) -> bool:
        if is_leaf is not None and is_leaf(node):
            return True
        if type(node) in _SORTED_BY_JAX:
            dicts.append(node)
        return False

    return *jax.tree_util.tree_flatten(tree, visit), dicts


def _reorder(dicts: Iterable[Any], orders: Iterable[Collection[Any]]) -> None:
    for node, keys in zip(dicts, orders, strict=True):
        for key in list(keys):
            node[key] = node.pop(key)


def flatten_with_orders(tree: PyTree) -> tuple[list[Any], Any, Orders]:
    """As `jax.tree.flatten`. The orders are empty if JAX's are the same."""
    leaves, treedef, dicts = _flatten(tree)
    return leaves, treedef, () if all(list(x) == sorted(x) for x in dicts) else tuple(map(tuple, dicts))


def in_order(tree: PyTree, orders: Orders) -> PyTree:
    """A pytree that JAX has just built, with its dicts put in these orders."""
    if orders:
        _reorder(_flatten(tree)[2], orders)
    return tree


def map_in_order(
    fn: Callable[[Any], Any], tree: PyTree, is_leaf: Callable[[Any], bool] | None = None
) -> PyTree:
    """As `jax.tree.map`."""
    leaves, treedef, dicts = _flatten(tree, is_leaf)
    leaves = list(map(fn, leaves))
    mapped = treedef.unflatten(leaves)
    if dicts:
        new = set(map(id, leaves))
        _reorder(_flatten(mapped, lambda node: id(node) in new)[2], dicts)
    return mapped


def order_like(tree: PyTree, like: PyTree, exempt: Collection[int] = ()) -> None:
    """If two pytrees have one structure, give the dicts of the first the orders of the second.

    Those whose identities are `exempt` keep their own.
    """
    _, treedef, dicts = _flatten(tree)
    _, other, orders = _flatten(like)
    if dicts and treedef == other:
        _reorder(dicts, (() if id(x) in exempt else keys for x, keys in zip(dicts, orders, strict=True)))


def _leaves_in_order(tree: PyTree) -> list[Any]:
    """As `jax.tree.leaves`, but with each dict in its own order."""
    nodes = jax.tree.leaves(tree, lambda node: type(node) in _SORTED_BY_JAX)
    return [
        leaf
        for node in nodes
        for leaf in (_leaves_in_order(list(node.values())) if type(node) in _SORTED_BY_JAX else [node])
    ]


def user_order(tree: PyTree) -> list[int]:
    """The places of the leaves among JAX's, in the order in which the user wrote them."""
    places = itertools.count()
    return _leaves_in_order(map_in_order(lambda _: next(places), tree))


def check_order(name: str, given: PyTree, like: PyTree, remedy: str) -> None:
    """Refuse what is `given` by position for the leaves of `like`, if those have two orders.

    It could mean the order in which the user wrote a dict, or the sorted one of JAX.
    """
    dicts = _flatten(like)[2]
    by_key = list(map(sorted, _flatten(given)[2])) == list(map(sorted, dicts))
    if by_key:
        return
    order = user_order(like)
    if order == sorted(order):
        return
    keys = next(list(x) for x in dicts if list(x) != sorted(x))
    raise ValueError(
        f"{name} goes by position, which could mean the order {keys!r:.60} or JAX's sorted one, "
        f"{sorted(keys)!r:.60}. Write that dict with its keys sorted, or {remedy}."
    )
