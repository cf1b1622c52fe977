"""A second solve as a part of the first: within the same limits, and with one count and one history."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from optcompile.base.arrays import namespace
from optcompile.core import Solver
from optcompile.core.options import Options
from optcompile.core.solution import Solution, Stats
from optcompile.host.hooks import CallbackInfo
from optcompile.problem import Instance

SolveAgain = Callable[[Instance, Solver, Options], Solution]


def what_is_left(options: Options, spent: Stats) -> Options | None:
    """Of the user's limits. A checkpoint is of the first solve, so resuming repeats the second."""
    maxiters = None if options.maxiters is None else options.maxiters - spent.iterations
    maxtime = None if options.maxtime is None else options.maxtime - spent.time
    if any(x is not None and x <= 0 for x in (maxiters, maxtime)):
        return None
    return options._replace(maxiters=maxiters, maxtime=maxtime, checkpoint=None, checkpoint_every=None)


@dataclasses.dataclass
class Watcher:
    """The user's callback, for which the second solve goes on counting iterations."""

    callback: Any
    before: int
    raised: bool = False

    def __call__(self, info: CallbackInfo) -> Any:
        self.raised = True
        answer = self.callback(dataclasses.replace(info, iteration=self.before + info.iteration))
        self.raised = False
        return answer


def joined(chosen: Solution, first: Solution, second: Solution) -> Solution:
    """The `chosen` solution, with the work of both solves."""
    totals = (a + b for a, b in zip(first.stats, second.stats, strict=True))
    stats = Stats(*totals, compiled=first.stats.compiled or second.stats.compiled)  # type: ignore[misc]
    history = jax.tree.map(_continued, first.history, second.history)
    copy = dataclasses.replace(chosen, stats=stats, history=history)
    copy = copy._with_remark(chosen._remark, by_epigraph=chosen._by_epigraph)
    return copy._explained_by(lambda _: chosen._cause)


def _continued(first: Any, second: Any) -> Any:
    return namespace(first).concatenate([first, second[1:]])
