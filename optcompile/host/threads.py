"""A solve whose method is divisible, shared among the cores of a CPU.

Each part runs through the same executable as the whole would, so the result is the same to the bit.
"""

import concurrent.futures
import threading
from collections.abc import Callable

import jax
import numpy as np

from optcompile.base.arrays import UNLIMITED, AnyArray, is_key
from optcompile.base.context import usable_cores
from optcompile.core import SolverState
from optcompile.core.loop import LoopState
from optcompile.core.plan import Request
from optcompile.host.driver import Driver, deferring_interrupts
from optcompile.host.session import Session
from optcompile.problem import Instance
from optcompile.xla.placement import copied
from optcompile.xla.slices import CompiledLoop

_IN_ORDER = ("maxiters", "abstol", "callback", "history", "save_best", "donate", "checkpoint")  # options
_SLICE_SECONDS = 0.1
# A part costs the host some tenths of a millisecond, but more parts keep the threads busy to the end.
_MOST_PARTS = 8  # for each thread
_ITERATION_FOR_A_PART = 50e-6  # seconds: each thread gets one more part for each of these in an iteration


def session_for(instance: Instance, request: Request, loop: CompiledLoop) -> Session:
    """One that uses all cores, unless an option follows the iterations in order or the calls take turns."""
    place = loop.placement
    can_share = request.method.traits.divisible and place.platform == "cpu" and not place.sharded
    if (
        can_share
        and usable_cores() > 1
        and not (request.options.asked(_IN_ORDER) or instance.model.blackboxes)
    ):
        return SharedSession(instance, request, loop)
    return Session(instance, request, loop)


class SharedSession(Session):
    """After its first slice, it hands the method's parts to threads, and joins them when all have ended."""

    _whole: LoopState  # from which the running parts were made

    def __init__(self, instance: Instance, request: Request, loop: CompiledLoop) -> None:
        super().__init__(instance, request, loop)
        self._threads = usable_cores()
        self._pool = concurrent.futures.ThreadPoolExecutor(self._threads, "optcompile")
        self._halted = threading.Event()
        self._parts: list[concurrent.futures.Future[LoopState]] = []
        self._progress: list[int] = []  # the iterations of each

    def run(self, driver: Driver) -> int:
        """However it ends, the state gets all that the parts have done."""
        try:
            return super().run(driver)
        finally:
            with deferring_interrupts():
                self._halted.set()
                self._pool.shutdown()
                self._join()

    def advance(self, pause: int, seconds: float, meanwhile: Callable[[], None] | None) -> None:
        self._parts = self._parts or self._started_parts()
        if not self._parts:
            super().advance(pause, seconds, meanwhile)
            return
        timeout = min(max(seconds, 0), _SLICE_SECONDS)
        ended, running = concurrent.futures.wait(self._parts, timeout, concurrent.futures.FIRST_EXCEPTION)
        self.iteration = int(self._whole.iteration) + sum(self._progress)
        for part in ended:
            part.result()  # which raises its exception
        if not running:
            self._join()

    def _started_parts(self) -> list[concurrent.futures.Future[LoopState]]:
        """There are none until the pace is known, or while the interpreter runs, which has one thread."""
        if self._outputs is None or self._pace is None or self.loop.slice.interpreted:
            return []
        self._whole = self._state_of(self)
        each = min(1 + int(1 / (self._pace.iterations * _ITERATION_FOR_A_PART)), _MOST_PARTS)
        parts = self.request.method.parts(self._whole.solver, self._threads * each)
        if len(parts) < 2:
            return []
        self._progress = [0] * len(parts)
        return [self._pool.submit(self._run_part, index, part) for index, part in enumerate(parts)]

    def _run_part(self, index: int, part: SolverState) -> LoopState:
        state = self._whole._replace(solver=part)
        if self._halted.is_set():
            return state
        first = int(state.iteration)
        session = Session(self.instance, self.request, self.loop)
        session.resume(jax.tree.leaves(state), first, history=None, pace=self._pace)
        while not (session.code or self._halted.is_set()):
            session.advance(UNLIMITED, _SLICE_SECONDS, None)
            self._progress[index] = session.iteration - first
        return self._state_of(session)

    def _join(self) -> None:
        """Take over the parts, but for any that has raised an exception."""
        parts = [part.result() for part in self._parts if not part.exception()]
        self._parts = []
        if not parts:
            return

        def summed(before: AnyArray, *after: AnyArray) -> AnyArray:
            return before + sum(x - before for x in after)

        state = self._whole._replace(
            solver=self.request.method.joined([part.solver for part in parts]),
            iteration=summed(self._whole.iteration, *(part.iteration for part in parts)),
            counts=jax.tree.map(summed, self._whole.counts, *(part.counts for part in parts)),
        )
        self.resume(jax.tree.leaves(state), int(state.iteration), history=None, pace=self._pace)
        super().advance(self.iteration, 0.0, None)  # no iteration, but a new report

    def _state_of(self, session: Session) -> LoopState:
        """In NumPy arrays of its own."""
        leaves = [copied(x) if is_key(x) else np.array(x) for x in session.state_leaves()]
        return self.loop.state_structure(self.instance, self.request).unflatten(leaves)
