"""The one driver. It owns the time limit, Ctrl-C, progress and callbacks, whatever the job."""

import contextlib
import math
from collections.abc import Sequence

from optcompile.base.arrays import UNLIMITED
from optcompile.core import ReturnCode
from optcompile.core.options import Options
from optcompile.core.solution import Solution
from optcompile.host.hooks import Callback, Hook, Progress
from optcompile.host.interrupts import deferring_interrupts
from optcompile.host.job import Job
from optcompile.problem.blackbox import deferring_errors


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
        self.job, self.maxtime = job, math.inf if options.maxtime is None else options.maxtime
        self.hooks = [*first]
        if options.callback is not None:
            self.hooks.append(Callback(options.callback, options.callback_every))
        if options.progress:
            self.hooks.append(Progress(options.progress is True))
        self.hooks += last
        self._meanwhile = self._between if first else None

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
        job, code, over = self.job, 0, False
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
                        halt = job.placement.least(halt or UNLIMITED) % UNLIMITED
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

    def _between(self) -> None:
        for hook in self.hooks:
            hook.meanwhile(self.job)

    def _close(self, hooks: list[Hook]) -> None:
        """Close every hook, the last first, even if one of them raises."""
        if hooks:
            try:
                hooks[-1].close(self.job)
            finally:
                self._close(hooks[:-1])
