"""`Wrapper`: the base of solvers that run other solvers."""

from collections.abc import Mapping
from typing import Any

from optcompile.core.codes import ReturnCode
from optcompile.core.coordinates import Form
from optcompile.core.solver import Solver, check_solver
from optcompile.problem import Instance


class Wrapper(Solver):
    """By default it needs, supports and checks what its inner solvers do.

    A subclass keeps each inner solver's `SolverState` in its own, and writes `_begin`, `_advance` and
    `_finish` in terms of theirs.
    """

    @property
    def _inner(self) -> tuple[Solver, ...]:
        """The inner solvers. The last one gives the verdict."""
        raise NotImplementedError

    @property
    def _form(self) -> Form:  # type: ignore[override]
        return self._inner[-1]._form

    @property
    def _needs(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset[str]().union(*(solver._needs for solver in self._inner))

    @property
    def _supports(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset.intersection(*(solver._supports for solver in self._inner))

    @property
    def _messages(self) -> Mapping[ReturnCode, str]:  # type: ignore[override]
        return self._inner[-1]._messages

    @property
    def _maxiters(self) -> Any:  # type: ignore[override]
        return self._inner[-1]._maxiters

    def _check(self, instance: Instance) -> None:
        for index, solver in enumerate(self._inner):
            solver._check(self._subproblem_for(index, instance))
        super()._check(instance)

    def _has_rare_work(self, size: int) -> bool:
        return False  # it would have to pass an inner solver's pause on

    def _subproblem_for(self, index: int, instance: Instance) -> Instance:
        """The problem as one of the inner solvers sees it, for that solver to check."""
        return instance

    def _foreign(self) -> list[Solver]:
        return [part for solver in self._inner for part in solver._foreign()]


def check_inner(solver: Any, name: str) -> None:
    """Refuse what a wrapper cannot run."""
    check_solver(solver, name)
    solver._require_compiled("inside another solver", name)
