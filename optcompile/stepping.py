"""`init`: a solve that the user steps."""

import time
from collections.abc import Hashable
from typing import Any

import jax

from optcompile.base.arrays import UNLIMITED, PyTree
from optcompile.base.checks import check_count
from optcompile.base.context import transforming
from optcompile.core import ReturnCode, Solver
from optcompile.core.solution import Solution
from optcompile.host.session import Session, check_start
from optcompile.problem import OptimizationProblem, instance_of
from optcompile.solving import driver_for, read_request
from optcompile.xla.cache import Cache
from optcompile.xla.detection import request_for
from optcompile.xla.slices import CompiledLoop, compiled_loop

_LIMITS = (ReturnCode.MaxIters, ReturnCode.MaxTime)  # new data do not lift them


class Run:
    """A solve in progress, whose state stays on the device and is updated in place. `init` makes one."""

    def __init__(self, problem: OptimizationProblem, solver: Solver | None, options: dict[str, Any]) -> None:
        instance = instance_of(problem)
        request = read_request(instance, solver, options)
        checked = request.options
        request.require_compiled("to be stepped")
        _refuse_transformations("init")
        if checked.maxiters is None and options.get("epochs") is None:
            checked = checked._replace(maxiters=UNLIMITED)
        if checked.progress == "auto":  # the user's own loop would break up a bar
            checked = checked._replace(progress=False)
        request = request._replace(options=checked)
        check_start(instance)
        self._session = Session(instance, request, compiled_loop(instance, request))
        self._driver = driver_for(self._session, problem)
        self._learns = request.method.traits.stochastic  # and so takes each new `p` for a batch
        self._problem = problem
        self._by_shapes = Cache[tuple[OptimizationProblem, CompiledLoop]](16)  # spares a trace if they recur
        self._by_shapes.put(_shapes(problem.p), (problem, self._session.loop))
        self._code: int = ReturnCode.Default
        self._idle_since = time.perf_counter()
        self._advance(self._session.iteration)

    def step(self, n: int = 1, p: PyTree = None) -> ReturnCode:
        """Take `n` iterations, or fewer if the run ends.

        Args:
            n: The number of iterations.
            p: New data for these iterations and the later ones, such as the next batch. A run that had
                converged goes on. Arrays of new shapes compile once more.

        Returns:
            The return code: `Default`, which is false, while the run is unfinished.
        """
        session = self._session
        until = min(session.iteration + check_count("n", n), UNLIMITED)
        _refuse_transformations("run.step")
        if session.lost:
            raise RuntimeError(
                "An earlier step failed on the device and took the state with it; call init again."
            )
        if self._code in _LIMITS:
            return ReturnCode(self._code)
        if p is not None:
            self._take(p)
        elif session.code or until == session.iteration:
            self._code = session.code or self._code
            return ReturnCode(self._code)
        self._advance(until)
        if self._code == ReturnCode.Success and p is not None and n <= 1 and self._learns:
            self._code = ReturnCode.Default  # one lucky batch shows nothing
        return ReturnCode(self._code)

    def solution(self) -> Solution:
        """The solution so far. It stays valid while the run goes on."""
        self._skip_idle_time()
        return self._session.solution(self._code)

    def __repr__(self) -> str:
        return f"Run({self._session.name}, iteration {self._session.iteration:,}, {ReturnCode(self._code)})"

    def _skip_idle_time(self) -> None:
        now = time.perf_counter()
        self._session.paused += now - self._idle_since
        self._idle_since = now

    def _advance(self, until: int) -> None:
        self._skip_idle_time()
        self._code = ReturnCode.Default
        try:
            self._code = self._driver.run_slices(until)
            for hook in self._driver.hooks if self._code else ():
                hook.rest(self._session)
        except BaseException as error:
            self._driver.hand_over(error)
            raise
        finally:
            self._idle_since = time.perf_counter()

    def _take(self, p: PyTree) -> None:
        session = self._session
        shapes = _shapes(p)
        if session.options.checkpoint is not None:
            raise ValueError(
                "p cannot change in a run with a checkpoint, which is tied to its data; use Stream."
            )
        problem, loop = self._by_shapes.get(shapes) or (self._problem, session.next_loop)
        problem = problem.remake(p=p)
        instance = instance_of(problem)
        old = session.instance.model
        if old.streamed or instance.model.streamed:
            raise ValueError(
                "p cannot change to or from a Stream; give the Stream to init, or step batch by batch."
            )
        if bool(instance.model.feeds) != bool(old.feeds):
            raise ValueError(
                "p must hold Minibatches either in both init and step, or in neither. To pass batches "
                "yourself, build the problem with one batch as p."
            )
        request_for(instance, session.request.solver, session.options)  # which may refuse the new data
        bound = session.bind(instance, loop)
        self._problem = problem
        self._by_shapes.put(shapes, (problem, bound.loop))
        # Where the objective changes anyway, each iteration starts by evaluating it.
        settled = not instance.model.changing or session.code or session.request.method.traits.sees_whole_data
        session.switch_to(bound, refresh=bool(settled))


def _shapes(p: PyTree) -> Hashable:
    return tuple(getattr(leaf, "shape", None) for leaf in jax.tree.leaves(p))


def _refuse_transformations(name: str) -> None:
    if transforming():
        raise ValueError(
            f"{name} cannot run under a JAX transformation, since it needs the host; call solve there."
        )


def init(problem: OptimizationProblem, solver: Solver | None = None, **options: Any) -> Run:
    """Start a run that you step yourself, on the same compiled program as `solve`.

    The arguments are those of `solve`, but there is no limit on iterations unless one is given, and the time
    between steps does not count.

    Example:
        >>> import numpy as np, optcompile as oc
        >>> problem = oc.OptimizationProblem(lambda u, p: ((u - p) ** 2).sum(), np.zeros(1), np.ones(1))
        >>> run = oc.init(problem, oc.GradientDescent(0.25))
        >>> for batch in np.array([[2.0], [5.0]]):
        ...     _ = run.step(p=batch)
        >>> run.solution().u
        array([3.])
    """
    return Run(problem, solver, options)
