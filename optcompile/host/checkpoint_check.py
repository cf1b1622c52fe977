"""Evaluate a problem's functions, to tell them from others where their traces cannot."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import AnyArray, Leaves, flatten_real
from optcompile.base.context import precision
from optcompile.core import Objective
from optcompile.problem import Instance
from optcompile.xla.functions import Compiled

_NUDGE = 4  # units in the last place of the unknowns, which change a function by its rounding error
_NOISE_MARGIN = 16  # times one sample of that error


def _values(objective: Objective, u: Leaves) -> AnyArray:
    point = objective.uncounted(u)
    if objective.constraint_bounds is None:
        return point.value[None]
    return jnp.stack([point.value, jnp.abs(objective.call("constraints", point.u)).sum()])


def _gradient_norms(objective: Objective, u: Leaves) -> AnyArray:
    """The gradient's 1-norm, and a weighted one that changes with the signs and the order of its entries."""
    grad = flatten_real(objective.uncounted(u).grad, objective.dtype)
    weights = jnp.linspace(1, 2, grad.size, dtype=grad.dtype) * jnp.where(grad > 0, 2, 1)
    return jnp.stack([jnp.abs(grad).sum(), (weights * jnp.abs(grad)).sum()])


class CheckpointCheck:
    """On the problem's first batch. A derivative counts only where the user wrote it, and may have mended it.

    Attributes:
        shardings: Of the arrays of `u0`.
    """

    def __init__(self, instance: Instance, differentiates: bool, mode: str) -> None:
        self._model, self._u0 = instance.model, instance.inputs.u0
        self._programs = {
            "values": Compiled(instance, _values, ("value", "constraints"), mode),
            "gradient_norms": Compiled(instance, _gradient_norms, ("gradient",), mode),
        }
        self.shardings = [self._programs["values"].placement.sharding(x) for x in self._u0]
        self._given = differentiates and any(map(self._model.given, ("grad", "jac")))
        self._at_start = functools.cache(lambda name: self._at(name, self._u0))
        self._recorded = ["values", *["gradient_norms"] * self._given]
        for name in self._recorded:  # now, since the solve may donate `u0`
            self._at_start(name)

    def record(self, u: Leaves) -> dict[str, Any]:
        """Entries for the manifest of a checkpoint at `u`."""
        found = {name: {"at u0": self._at_start(name), "at u": self._at(name, u)} for name in self._recorded}
        return dict.fromkeys(self._programs) | found

    def difference(self, manifest: Mapping[str, Any], u: Leaves, grad: Leaves) -> str | None:
        """In words, what differs by more than rounding could explain.

        Where an earlier release recorded no norms, any `grad` that its state holds for `u` stands in.
        """
        if not self._agrees("values", manifest["values"], u):
            return "another problem: its objective or constraints had other values"
        gradient_norms = manifest.get("gradient_norms")
        if "gradient_norms" not in manifest and self._given and grad:
            norm = float(np.abs(flatten_real(list(map(np.asarray, grad)), float, np)).sum())
            gradient_norms = (
                {"at u0": self._at_start("gradient_norms"), "at u": [norm]} if math.isfinite(norm) else None
            )
        if gradient_norms and not self._agrees("gradient_norms", gradient_norms, u):
            return "other derivatives: its grad or jac had other values"
        return None

    def _at(self, name: str, u: Leaves) -> list[float]:
        program = self._programs[name]
        with precision(self._model.x64):
            return np.asarray(program(list(map(program.placement.put, u, self.shardings)))).tolist()

    def _agrees(self, name: str, saved: Mapping[str, Sequence[float]], u: Leaves) -> bool:
        model, at_start, at_u = self._model, self._at_start(name), self._at(name, u)
        if len(saved["at u0"]) != len(at_start):
            return False
        # Earlier releases computed with narrow data in their own type.
        floats = [
            model.real,
            *(x.dtype for x in model.traces.args[1].p if jnp.issubdtype(x.dtype, jnp.inexact)),
        ]
        rounding = max(model.eps, *(float(jnp.finfo(dtype).eps) ** (2 / 3) for dtype in floats))
        tolerance = rounding**0.5 if model.feeds else rounding  # a GPU rounds their products to a few digits
        with precision(model.x64):
            nudged = [x * (1 - _NUDGE * float(jnp.finfo(x.dtype).eps)) for x in u]
        with np.errstate(invalid="ignore"):
            noise = np.nan_to_num(np.subtract(self._at(name, nudged), at_u))
        floors = rounding * np.abs(np.nan_to_num(at_start)) + _NOISE_MARGIN * np.abs(noise)
        return all(
            math.isclose(old, new, rel_tol=tolerance, abs_tol=floor) or (math.isnan(old) and math.isnan(new))
            for where, now in (("at u0", at_start), ("at u", at_u))
            for old, new, floor in zip(saved[where], now, floors, strict=False)
        )
