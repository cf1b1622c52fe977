"""`Job`: what the driver runs, a slice at a time; and how long a slice may be."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from optcompile.base.arrays import UNLIMITED
from optcompile.core.solution import Solution
from optcompile.problem.blackbox import BlackBox
from optcompile.xla.placement import Placement
from optcompile.xla.slices import work_level

if TYPE_CHECKING:
    from optcompile.host.driver import Driver

_MOSTLY_OVERHEAD = 1e-3  # seconds: a call this short says little about the speed within it
_SLACK = 1.2


class Job:
    """One solve, a batch, or another library's loop. It takes no decisions: the `Driver` does.

    Attributes:
        iteration: Its progress, in `unit`s.
        total: The progress at which it will end, if that is known.
        code: Its own verdict, or zero while it is unfinished.
        paused: Seconds since it began that were not spent solving.
    """

    unit = "it"
    iteration = code = 0
    total: int | None = None
    paused = 0.0
    blackboxes: frozenset[BlackBox] = frozenset()  # whose turn each slice takes

    def __init__(self, name: str, placement: Placement) -> None:
        self.name, self.placement = name, placement
        self.began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began - self.paused

    @property
    def epoch(self) -> int:
        """Whole passes over the minibatches so far."""
        return 0

    @property
    def objective(self) -> float | None:
        """The latest value, for a progress bar."""
        return None

    def run(self, driver: "Driver") -> int:
        """Run to the end, and return the code. A loop that cannot be sliced calls `driver.attend` instead."""
        return driver.run_slices()

    def advance(self, pause: int, seconds: float, meanwhile: Callable[[], None] | None) -> None:
        """Run one slice: not beyond the iteration `pause`, nor for much more than these seconds.

        It calls `meanwhile` while the device works.
        """
        raise NotImplementedError

    def snapshot(self) -> Solution:
        """The solution so far, for a callback."""
        return self.solution()

    def solution(self, code: int = 0, final: bool = False) -> Solution:
        """The solution so far. Raises `RuntimeError` where there is none."""
        raise NotImplementedError


class Pace(NamedTuple):
    """What a call did in a second: iterations, and work as `Counts.work_since` measures it.

    A call that keeps within both takes no longer than planned, however the data shift the cost between them.
    """

    iterations: float
    work: float

    @classmethod
    def after(cls, before: "Pace | None", seconds: float, iterations: int, work: float) -> "Pace":
        now = cls(iterations / seconds, work / seconds)
        return cls(*map(max, before, now)) if before and seconds < _MOSTLY_OVERHEAD else now

    def iterations_in(self, seconds: float) -> int:
        return 1 + int(min(self.iterations * seconds, UNLIMITED // 2))

    def work_in(self, seconds: float) -> int:
        """As a `work_level`. It has some slack, so that at a steady cost the iterations end a call."""
        return work_level(_SLACK * self.work * seconds)
