"""What the host does between slices. None of it is compiled, and none of it changes a result."""

import dataclasses
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from optcompile.base.arrays import UNLIMITED, AnyArray, PyTree
from optcompile.core import ReturnCode
from optcompile.core.solution import Solution

if TYPE_CHECKING:
    from optcompile.host.driver import Job

PROGRESS_DELAY = 2.0  # seconds before `progress="auto"` shows a bar


class Hook:
    """Something to do between slices."""

    def next_pause(self, job: "Job") -> int:
        """Prepare for a slice, and give the latest iteration at which it may pause."""
        return UNLIMITED

    def meanwhile(self, job: "Job") -> None:
        """Work while the device runs a slice. Whatever goes wrong must wait for `attend` or `next_pause`."""

    def attend(self, job: "Job") -> ReturnCode | None:
        """Act after a slice. A code halts the solve."""
        return None

    def rest(self, job: "Job") -> None:
        """The solve has stopped, for whatever reason. One that the user steps may yet go on."""

    def close(self, job: "Job") -> None:
        """The solve is over."""
        self.rest(job)


@dataclasses.dataclass(frozen=True)
class CallbackInfo:
    """What a callback is given. It stays valid after the callback returns.

    Attributes:
        iteration: Iterations so far.
        epoch: Whole passes over the minibatches so far.
    """

    iteration: int
    epoch: int
    _solution: Solution = dataclasses.field(repr=False)

    @property
    def u(self) -> PyTree:
        """The current unknowns."""
        return self._solution.u

    @property
    def objective(self) -> AnyArray:
        """The objective at `u`; with minibatches, on the last batch."""
        return self._solution.objective

    @property
    def grad(self) -> PyTree:
        """Its gradient."""
        return self._solution.grad

    @property
    def aux(self) -> PyTree:
        """The objective's extra output."""
        return self._solution.aux

    @property
    def state(self) -> PyTree:
        """The problem's current `state`."""
        return self._solution.state


def _halts(answer: object) -> bool:
    """Whether a callback's answer is True. Any other value, such as a count from `write`, is not."""
    return (
        isinstance(answer, bool | np.bool_ | np.ndarray | jax.Array)
        and np.asarray(answer).dtype == bool
        and bool(answer)
    )


def _visible() -> bool:
    """Whether someone can see a progress bar: on a terminal, or in a notebook."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class Callback(Hook):
    def __init__(self, callback: Callable[[CallbackInfo], Any], every: int) -> None:
        self.callback = callback
        self.every = every
        self.before = 0  # the iteration at which the slice began

    def next_pause(self, job: "Job") -> int:
        self.before = job.iteration
        return (job.iteration // self.every + 1) * self.every

    def attend(self, job: "Job") -> ReturnCode | None:
        if job.iteration == self.before or job.iteration % self.every:
            return None
        info = CallbackInfo(job.iteration, job.epoch, job.snapshot())
        return ReturnCode.Terminated if _halts(self.callback(info)) else None


class Progress(Hook):
    bar: Any = None

    def __init__(self, always: bool) -> None:
        self.always = always

    def attend(self, job: "Job") -> None:
        if self.bar is None:
            if not self.always and (job.code or job.seconds < PROGRESS_DELAY or not _visible()):
                return
            from tqdm.auto import tqdm  # slow to import, and seldom needed

            self.bar = tqdm(
                desc=job.name, total=job.total, initial=job.iteration, unit=job.unit, dynamic_ncols=True
            )
        objective = job.objective
        if objective is not None:
            self.bar.set_postfix_str(f"objective={objective:.6g}", refresh=False)
        self.bar.update(job.iteration - self.bar.n)

    def rest(self, job: "Job") -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None


def solution_in(info: CallbackInfo) -> Solution:
    """All that is known at a callback, for our own."""
    return info._solution
