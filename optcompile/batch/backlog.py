"""The fits that are still to be done, shared among the workers of one process."""

import collections
import heapq
import math
import threading
from typing import NamedTuple

from optcompile.base.arrays import AnyArray

_PARKED_BYTES = 1 << 27  # of states; beyond it, parked fits must end before new ones start
_MOST_PARKED = 1 << 15
_PARKED_SHARE = 0.25  # of the iterations, while other fits wait to start
_SMALLEST_SHARE = 1 / 32  # of a worker's fits; shares shrink to it, so that all workers end together
_FEWEST = 16  # fits in a share, since a call costs as much as many small ones; what it leaves comes back


class Parked(NamedTuple):
    """A fit that has outlasted its turn, with the state to resume it from.

    Turns go to the least `priority`, which is the iteration times the rank. So an endless fit starves no
    other, and if all fits are long, the first ones still end early.
    """

    priority: int
    rank: int  # in the order of first parking
    turn: int  # its place in the pass
    iteration: int
    state: AnyArray  # on the host, since any device may take the next turn


class Backlog:
    """Hands out work. Whoever uses `take` must `settle` what it got.

    Attributes:
        finished: The fits that this pass is done with.
        deferred: Those among them that need the full program.
    """

    def __init__(self, size: int, workers: int) -> None:
        self.size, self.workers = size, workers
        self.finished = self.deferred = 0
        self._waiting = size  # fits in `_fresh`
        self._fresh = collections.deque([range(size)] if size else [])
        self._parked: list[Parked] = []
        self._ranks = self._busy = 0
        self._ran = self._iterations = 0  # the finished fits that iterated at all, and how often
        self._work = self._parked_work = 0
        self.halted = False
        self._changed = threading.Condition()

    @property
    def typical(self) -> float:
        """The mean number of iterations in a finished fit, or zero while there is none."""
        return self._iterations / max(self._ran, 1)

    @property
    def waiting(self) -> bool:
        """Whether some fit has yet to start."""
        return self._waiting > 0

    def halt(self) -> None:
        with self._changed:
            self.halted = True
            self._changed.notify_all()

    def take_fresh(self, most: int) -> range:
        """Up to this many fits that have not started."""
        with self._changed:
            rows = self._fresh.popleft() if self._fresh and not self.halted else range(0)
            self._waiting -= len(rows)
            self._put_back(rows[most:])
            return rows[:most]

    def take(self, most: int) -> range | Parked | None:
        """Fresh fits, or a parked one. With neither, wait in case another worker gives some back."""
        with self._changed:
            self._changed.wait_for(lambda: self.halted or self._fresh or self._parked or not self._busy)
            if self.halted or not (self._fresh or self._parked):
                return None
            self._busy += 1
            if self._fresh and not self._parked_turn():
                share = max(self._waiting, self.size * _SMALLEST_SHARE) / self.workers
                least = min(_FEWEST, math.ceil(self.size / self.workers))
                return self.take_fresh(min(most, max(int(share), least)))
            return heapq.heappop(self._parked)

    def _parked_turn(self) -> bool:
        count = len(self._parked)
        return count > 0 and (
            self._parked_work < _PARKED_SHARE * self._work
            or count >= _MOST_PARKED
            or count * self._parked[0].state.nbytes >= _PARKED_BYTES
        )

    def park(self, turn: int, iteration: int, state: AnyArray, before: Parked | None) -> None:
        with self._changed:
            self._ranks += before is None
            rank = self._ranks if before is None else before.rank
            heapq.heappush(self._parked, Parked(iteration * rank, rank, turn, iteration, state))

    def count(self, finished: int, deferred: int) -> None:
        with self._changed:
            self.finished, self.deferred = self.finished + finished, self.deferred + deferred

    def settle(
        self, finished: AnyArray, unstarted: range = range(0), work: int = 0, parked: bool = False
    ) -> None:
        """End a turn: the iterations of each fit that `finished`, those left over, and the work done."""
        ran, iterations = int((finished > 0).sum()), int(finished.sum())
        with self._changed:
            self._ran, self._iterations = self._ran + ran, self._iterations + iterations
            self._work += work
            self._parked_work += work if parked else 0
            self._put_back(unstarted)
            self._busy -= 1
            self._changed.notify_all()

    def _put_back(self, rows: range) -> None:
        if rows:
            self._waiting += len(rows)
            if self._fresh and self._fresh[0].start == rows.stop:
                rows = range(rows.start, self._fresh.popleft().stop)
            self._fresh.appendleft(rows)
