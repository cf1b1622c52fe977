"""The one driver. It runs any job in slices, and owns the time limit, Ctrl-C, progress and callbacks."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from optcompile.base.arrays import UNLIMITED
from optcompile.core import ReturnCode
from optcompile.core.options import Options
from optcompile.core.solution import Solution
from optcompile.host.hooks import Callback, Hook, Progress
from optcompile.problem.blackbox import BlackBox, deferring_errors
from optcompile.xla.placement import Placement

try:  # the public module wraps this one, and takes longer over a handler than a small step takes
    import _signal as signal  # type: ignore[import-not-found]
except ImportError:
    import signal  # type: ignore[no-redef]


class Job:
    """One solve, a batch, or another library's loop. It takes no decisions: the `Driver` does.

    Attributes:
        iteration: Its progress, in `unit`s.
        total: The progress at which it will end, if that is known.
        code: Its own verdict, or zero while it is unfinished.
        paused: Seconds since it began that were not spent solving.
    """

    unit = "it"
    iteration = 0
    code = 0
    total: int | None = None
    paused = 0.0
    blackboxes: frozenset[BlackBox] = frozenset()  # whose turn each slice takes

    def __init__(self, name: str, placement: Placement) -> None:
        self.name = name
        self.placement = placement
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


class Driver:
    """Runs a job's slices, and its hooks between them.

    Args:
        job: What to run.
        options: Those of `solve`.
        first: Hooks that act before the callback.
        last: Hooks that act after it, so that a kill may repeat a callback but never skip one.
    """

    def __init__(
        self, job: Job, options: Options, first: Sequence[Hook] = (), last: Sequence[Hook] = ()
    ) -> None:
        self.job = job
        self.maxtime = math.inf if options.maxtime is None else options.maxtime
        self.hooks = [*first]
        if options.callback is not None:
            self.hooks.append(Callback(options.callback, options.callback_every))
        if options.progress:
            self.hooks.append(Progress(options.progress is True))
        self.hooks += last
        self._meanwhile = self._work_meanwhile if first else None

    def solve(self) -> Solution:
        """Run the job to its end. Whatever is raised carries the solution so far."""
        try:
            try:
                code = self.job.run(self)
            finally:
                self._close(self.hooks)
            return self.job.solution(code, final=True)
        except BaseException as error:
            with deferring_interrupts():  # a second Ctrl-C would raise an error without the solution
                self.hand_over(error)
                raise

    def run_slices(self, until: int = UNLIMITED) -> int:
        """Run until the job ends or its iteration is `until`. Returns the code, or 0 if it is unfinished."""
        job = self.job
        code = 0
        over = False
        try:
            while not over:
                pause = until
                for hook in self.hooks:
                    pause = min(pause, hook.next_pause(job))
                # This context costs microseconds, which a small solve would feel.
                turn = deferring_errors(job.blackboxes) if job.blackboxes else contextlib.nullcontext()
                with turn, deferring_interrupts():  # a donated state is in flight
                    job.advance(pause, self.maxtime - job.seconds, self._meanwhile)
                halt = self.attend()
                if job.placement.sharded:
                    with deferring_interrupts():  # no process may miss an exchange that the others wait for
                        halt = job.placement.least(halt or UNLIMITED) % UNLIMITED  # 0 only if none halts
                        over = bool(job.code or halt or job.iteration >= until)
                code = job.code or halt
                over = bool(code or job.iteration >= until)
        except BaseException as error:
            if not over:
                job.placement.abandon(error)
            raise
        return code

    def attend(self) -> int:
        """Act between two slices. Returns the code with which to halt, or 0."""
        halt = 0
        for hook in self.hooks:
            code = hook.attend(self.job)
            halt = halt or code or 0
        return halt or (ReturnCode.MaxTime if self.job.seconds >= self.maxtime else 0)

    def hand_over(self, error: BaseException) -> None:
        """Put the solution so far on an exception."""
        # It may have slots, there may be no solution, or a black box may raise again.
        with contextlib.suppress(Exception):
            error.solution = self.job.solution(self.job.code or ReturnCode.Terminated)  # type: ignore[attr-defined]

    def _work_meanwhile(self) -> None:
        for hook in self.hooks:
            hook.meanwhile(self.job)

    def _close(self, hooks: list[Hook]) -> None:
        """Close every hook, the last first, even if one of them raises."""
        if hooks:
            try:
                hooks[-1].close(self.job)
            finally:
                self._close(hooks[:-1])


# Holding Ctrl-C back while a state is in flight


class _Holder:
    """A signal handler that keeps what it receives for the handler that it replaces."""

    holding = True
    received: tuple[int, FrameType | None] | None = None

    def __init__(self, once: bool) -> None:
        self.once = once

    def __enter__(self) -> None:
        self.handler = _handler()
        if callable(self.handler):
            signal.signal(signal.SIGINT, self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if callable(self.handler):
            signal.signal(signal.SIGINT, self.handler)
            if kind is None:
                self.release()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.holding and not (self.once and self.received):
            self.received = number, frame
        else:
            self.handler(number, frame)

    def release(self) -> None:
        self.holding = False
        received = self.received
        self.received = None
        if received:
            self.handler(*received)


def _handler() -> Any:
    """What Ctrl-C calls, if it can reach this thread."""
    return signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None


def deferring_interrupts(once: bool = False) -> contextlib.AbstractContextManager[None]:
    """Deliver a Ctrl-C only at the end of this block, within which work would be lost.

    With `once`, a second Ctrl-C gets through.
    """
    return _Holder(once)


def stop_deferring() -> None:
    """End the enclosing `deferring_interrupts(once=True)`, if there is one, ahead of its block."""
    holder = _handler()
    if isinstance(holder, _Holder) and holder.once:
        holder.release()


@contextlib.contextmanager
def allowing_interrupts() -> Iterator[None]:
    """Within `deferring_interrupts`, a block that may wait for long and that catches what Ctrl-C raises."""
    holder = _handler()
    if not isinstance(holder, _Holder):
        yield
        return
    try:
        holder.release()
        yield
    finally:
        holder.holding = True
