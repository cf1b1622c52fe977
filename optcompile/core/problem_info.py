"""What a solver may ask of a problem before anything is traced, and how it refuses one."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Literal, Self

import jax

from optcompile.base.context import is_tracer
from optcompile.base.memory import has_room, require_bytes
from optcompile.linalg.structure import Structure
from optcompile.problem import Instance, Model

_FEW = 1 << 20  # numbers, for which it is not worth finding the devices

Feature = Literal["bounds", "constraints", "minibatches"]


class UnsupportedError(ValueError):
    """A solver cannot honour one feature of a problem. A `Chain` may then offer the problem without it."""

    def __init__(self, message: str, feature: Feature | None = None) -> None:
        super().__init__(message)
        self.feature = feature


@dataclasses.dataclass(frozen=True, eq=False)
class ProblemInfo:
    """What `Solver._method` is given.

    Attributes:
        detect: Finds the pattern of one of the instance's matrices, by its name in `MATRICES`.
    """

    instance: Instance
    detect: Callable[[Instance, str], None]

    @property
    def model(self) -> Model:
        return self.instance.model

    @property
    def bounded(self) -> bool:
        return self.instance.bounded

    def structure(self, matrix: str) -> Structure | None:
        """Of one of `problem.model.MATRICES`, or None where a method should use its own dense form."""
        self.detect(self.instance, matrix)
        return self.model.sparsity.structures.get(matrix)

    def unconstrained(self) -> Self:
        return dataclasses.replace(self, instance=self.instance.unconstrained())

    def without_detection(self) -> Self:
        """For a solver that could not use a pattern. Those that are found stay with the problem."""
        return dataclasses.replace(self, detect=lambda *_: None)

    def on_whole_data(self) -> Self:
        """The deterministic problem that sees all of the minibatch data at once."""
        return dataclasses.replace(self, instance=self.instance.replace(model=self.model.on_whole_data()))

    def smoothed(self) -> Self:
        """The problem with its kinks rewritten."""
        return dataclasses.replace(self, instance=self.instance.smoothed())

    def require_support(self, solver: object, constraints: bool = False, minibatches: bool = False) -> None:
        """Refuse a problem with a feature that the solver does not name. `minibatches` covers `state` too."""
        name = type(solver).__name__
        if self.model.constrained and not constraints:
            message = f"{name} cannot honour the constraints in cons; use InteriorPoint()."
            raise UnsupportedError(message, "constraints")
        if self.model.changing and not minibatches:
            cause = "Minibatches or a Stream in p" if self.model.feeds else "state"
            raise UnsupportedError(
                f"{name} needs a deterministic objective, which {cause} changes at every step. Use Adam(), "
                f"or Chain([(Adam(), 1000), {name}()]), whose second stage sees all the data at once.",
                "minibatches",
            )

    def has_room(self, numbers: int) -> bool:
        """Whether the problem's device could hold this many numbers."""
        return _has_room(self.instance, numbers)

    def require_room(
        self, solver: object, what: str, numbers: int, advice: str = "Use LBFGS(), which keeps no matrix."
    ) -> None:
        require_room(self.instance, type(solver).__name__, what, numbers, advice)


def require_room(instance: Instance, who: str, what: str, numbers: int, advice: str) -> None:
    """Raise unless the problem's device could hold this many `numbers`, which `what` describes."""
    if not _has_room(instance, numbers):
        what = f"{what} with the {instance.model.size:,} unknowns in u0"
        require_bytes(_bytes_per_process(instance, numbers), who, what, advice, _devices(instance))


def _has_room(instance: Instance, numbers: int) -> bool:
    return numbers <= _FEW or has_room(_bytes_per_process(instance, numbers), _devices(instance))


def _bytes_per_process(instance: Instance, numbers: int) -> float:
    return numbers * instance.model.real.itemsize / jax.process_count()


def _devices(instance: Instance) -> Collection[object]:
    arrays = [x for x in instance.arrays if isinstance(x, jax.Array) and not is_tracer(x)]
    return {device for x in arrays for device in x.sharding.addressable_devices} or jax.local_devices()[:1]
