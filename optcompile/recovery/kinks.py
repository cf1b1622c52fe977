"""Go on with `Epigraph`, if the default solver stalls or crawls at a kink."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from optcompile.base.arrays import UNLIMITED, Leaves, flatten_real
from optcompile.base.modes import AUTO, NEVER
from optcompile.core import Objective, ProblemInfo, ReturnCode
from optcompile.core.options import Options
from optcompile.core.printing import is_readable, on_plateau
from optcompile.core.solution import Solution
from optcompile.host.driver import Job
from optcompile.host.hooks import Hook
from optcompile.problem import Instance, Model
from optcompile.problem.derivatives import NotDifferentiableError
from optcompile.problem.kinks import KINKS
from optcompile.recovery.joining import SolveAgain, Watcher, joined, what_is_left
from optcompile.solvers import Epigraph
from optcompile.solvers.epigraph import obstacle
from optcompile.solvers.epigraph.survey import SURVEY, Survey, survey
from optcompile.solvers.interior_point import is_affordable
from optcompile.xla.detection import examine
from optcompile.xla.functions import Compiled

_FIRST_LOOK = 512  # the iteration at which a solve may be crawling; each later look is at twice the last
_RECENT = 8  # iterations before a look, whose movement shows which kinks the solver keeps crossing
UNWATCHED = _FIRST_LOOK - _RECENT - 1  # iterations that may run before the hook is made

_FAILURES = (ReturnCode.Stalled, ReturnCode.MaxIters, ReturnCode.Infeasible)
_REACH = 1e-3  # of an unknown: a kink as near as this may hold it too
_FEW_UNKNOWNS = 64  # with more, rounds would hardly settle the terms that the problem rises with
_MOST_NEWTON_STEPS = 1000


def may_rewrite(model: Model) -> bool:
    """It takes no tracing."""
    has_kinks = any(root.primitives & KINKS for root in model.traces.roots.values())
    return has_kinks and not (model.changing or model.seeks_root or model.blackboxes)


class KinkWatch(Hook):
    """It tries `Epigraph` at most once. Unless that succeeds, the solve goes on unchanged."""

    def __init__(self, instance: Instance, options: Options, solve: SolveAgain) -> None:
        self._instance = instance
        self._options = options
        self._solve = solve
        self._due = _FIRST_LOOK
        self._earlier: Leaves | None = None  # the unknowns, just before a look
        self._second: Solution | None = None
        self._iterations_left: int | None = None  # for that, of the user's `maxiters`
        self._remark = ""

    def next_pause(self, job: Job) -> int:
        while self._due <= job.iteration:
            self._due *= 2
        earlier = self._due - _RECENT
        pause = earlier if job.iteration < earlier else self._due
        return UNLIMITED if self._remark else min(pause, UNLIMITED)

    def attend(self, job: Job) -> ReturnCode | None:
        if job.iteration == self._due - _RECENT:
            self._earlier = self._arrays(job.snapshot())
        if job.iteration != self._due or job.code or self._remark or self._earlier is None:
            return None
        first = job.snapshot()
        began = job.seconds
        self._attempt(first, self._earlier)
        job.paused += job.seconds - began  # the second solution has its own time
        second = self._second
        is_over = second is not None and (
            self._was_halted(second) or (second.success and self._is_better(second, first))
        )
        return ReturnCode.Stalled if is_over else None

    def concluded(self, first: Solution) -> Solution:
        """The better of the default solver's solution and any by `Epigraph`."""
        needs_search = self._instance.model.loss is not None and on_plateau(first)
        has_failed = first.retcode in _FAILURES and not needs_search
        if has_failed and not self._remark:
            self._attempt(first, None)
        second = self._second
        if second is None:
            return first._with_remark(self._remark) if has_failed else first
        if not has_failed:
            return joined(first, first, second)
        if not self._is_better(second, first):
            if not self._was_halted(second):
                return joined(first, first, second)._with_remark(self._remark)
            halted = dataclasses.replace(first, retcode=second.retcode)
            return joined(halted, first, second)._with_remark(" Epigraph had just taken over, at a kink.")
        notes = jax.tree.map(lambda x: 0 * x, first._notes) if on_plateau(first) else first._notes
        chosen = dataclasses.replace(second, _statics=first._statics, _notes=notes)
        remark = f" {first._statics.solver} stopped at a kink, so this is the result of Epigraph."
        return joined(chosen, first, second)._with_remark(remark, by_epigraph=True)

    def _was_halted(self, second: Solution) -> bool:
        """By the user."""
        at_limit = second.retcode == ReturnCode.MaxIters and second.stats.iterations == self._iterations_left
        return at_limit or second.retcode in (ReturnCode.Terminated, ReturnCode.MaxTime)

    def _arrays(self, solution: Solution) -> Leaves:
        unknowns = self._instance.model.unknowns
        return unknowns.join(unknowns.template.arrays(solution.u))

    def _attempt(self, first: Solution, earlier: Leaves | None) -> None:
        """If it finds a kink to blame, it leaves a remark. A solve that has ended has nothing `earlier`."""
        model = self._instance.model
        u = self._arrays(first)
        options = what_is_left(self._options, first.stats)
        if options is None or not all(map(is_readable, u)):
            return
        instance = self._instance.with_inputs(u0=u)
        problem = ProblemInfo(instance, functools.partial(examine, options.compile))
        if reason := obstacle(problem):
            self._remark = f" {reason}"
            return
        if not self._is_at_kink(instance, first, earlier):
            return
        self._iterations_left = options.maxiters
        smooth = problem.smoothed()
        if smooth.model.constrained:
            if not is_affordable(smooth):
                line = model.rewriting.kinks.largest()
                self._remark = f" Epigraph() can rewrite the kinks at {line}, but would be slow at this size."
                return
            options = options._replace(maxiters=min(options.maxiters or UNLIMITED, _MOST_NEWTON_STEPS))
        watcher = options.callback and Watcher(options.callback, first.stats.iterations)
        self._remark = " Epigraph, which rewrites kinks, found nothing better."
        self._second = self._solve(instance, Epigraph(), options._replace(callback=watcher, donate=False))

    def _is_at_kink(self, instance: Instance, first: Solution, earlier: Leaves | None) -> bool:
        """Whether the problem rises with a term whose kink is near; or, once it has failed, with every term.

        A large problem must fall with none that is near, as a network of rectifiers does.
        """
        model = instance.model
        if not model.rewriting.layout.terms:
            return False
        multipliers = [model.signed(x) for x in jax.tree.leaves(first.multipliers)]
        u = instance.inputs.u0
        mode = NEVER if self._options.compile == NEVER else AUTO
        try:
            near = Compiled(instance, _surveyed, SURVEY, mode)(u, earlier or u, multipliers)
        except NotDifferentiableError:  # it has only the user's own derivatives
            return False
        weights, jumps = map(np.asarray, near)
        only_rises = earlier is None and (weights > 0).any() and not (weights < 0).any()
        is_manageable = model.size <= _FEW_UNKNOWNS or not (jumps < 0).any()
        return bool(only_rises or ((jumps > 0).any() and is_manageable))

    def _is_better(self, second: Solution, first: Solution) -> bool:
        """Lower; or a minimum, and as low to within the tolerance. With constraints, only a verdict is."""
        if first.violation is not None:
            is_infeasible = second.retcode == ReturnCode.Infeasible and second.violation <= first.violation
            return bool(second.success or is_infeasible)
        model = self._instance.model
        old, new = (model.signed(np.asarray(x.objective)) for x in (first, second))
        return bool(new < old or (second.success and new <= old + model.eps**0.5 * abs(old)))


def _surveyed(objective: Objective, u: Leaves, earlier: Leaves, multipliers: Leaves) -> Survey:
    x = flatten_real(u, objective.dtype)
    sizes = jnp.maximum(abs(x), _REACH * abs(x).max())
    reach = 2 * abs(x - flatten_real(earlier, x.dtype)) + _REACH * sizes
    reach = jnp.where(reach > 0, reach, objective.eps)
    vector = flatten_real(multipliers, x.dtype) if multipliers else None
    return survey(objective.as_vector(), x, reach, vector)
