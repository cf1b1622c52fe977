"""Run a traced program with NumPy, which gives a first answer long before XLA could compile it."""

from optcompile.interpreter.program import Program
from optcompile.interpreter.values import NoRuleError, WorkLimitError

__all__ = ["NoRuleError", "Program", "WorkLimitError"]
