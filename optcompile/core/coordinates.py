"""The form in which a solver sees the unknowns."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from optcompile.base.arrays import Leaves, PyTree, cast, flatten_real, real_size, unflatten_real
from optcompile.problem.template import FLATTEN_UP_TO, Raveling

# "tree": shaped like u0. "arrays": any list of arrays. "real": any list of real arrays of one type.
# "vector": one real vector. "leaves": the arrays that a program takes for u0.
Form = Literal["tree", "arrays", "real", "vector", "leaves"]


@dataclasses.dataclass(frozen=True)
class Coordinates:
    """Converts between the arrays of `u0` and a solver's form."""

    unknowns: Raveling
    like: Leaves
    real: Any
    sharded: bool  # if so, joining the leaves would gather them
    form: Form = "tree"

    @property
    def size(self) -> int:
        """The number of real unknowns."""
        return sum(map(real_size, self.like))

    @property
    def flat(self) -> bool:
        if self.form in ("tree", "vector", "leaves"):
            return self.form == "vector"
        if any(leaf.dtype != self.real for leaf in self.like):
            return self.form == "real"
        return self.size <= FLATTEN_UP_TO and not self.sharded

    def encode(self, leaves: Leaves) -> PyTree:
        if self.flat:
            return flatten_real(leaves, self.real)
        if self.form == "tree":
            return self.unknowns.unflatten(leaves)
        return list(leaves) if self.form == "leaves" else self.unknowns.split(leaves)

    def decode(self, u: PyTree) -> Leaves:
        if self.flat:
            return unflatten_real(u, self.like)
        return jax.tree.leaves(u) if self.form == "leaves" else self.unknowns.join(jax.tree.leaves(u))

    def conform(self, u: PyTree) -> PyTree:
        """What a solver proposes, checked and in the right types."""
        like = self.like if self.form == "leaves" else self.unknowns.likes
        like = [jax.ShapeDtypeStruct((self.size,), self.real)] if self.flat else like
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(u)]
        if (found := [x.shape for x in leaves]) != (wanted := [x.shape for x in like]):
            raise ValueError(f"u must be shaped like point.u, with leaves {wanted}, but has {found}.")
        leaves = [cast(x, spec.dtype) for x, spec in zip(leaves, like, strict=True)]
        if self.flat:
            return leaves[0]
        return self.unknowns.template.only(leaves) if self.form == "tree" else leaves
