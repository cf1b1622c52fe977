"""The option `compile`: whether XLA runs a program, or the interpreter."""

import os
import sys
from typing import Any

from optcompile.base.checks import check_choice
from optcompile.base.context import transforming

ALWAYS, AUTO, NEVER = MODES = "always", "auto", "never"

_VARIABLE = "OPTCOMPILE_COMPILE"
# Within `os.environ.get`, a missing name raises an exception, which would add a tenth to a small solve.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_ENCODED = os.environ.encodekey(_VARIABLE)


def default_mode() -> str:
    """Python defines `sys.ps1` only at a prompt, and IPython in a notebook too."""
    mode = os.environ[_VARIABLE] if _ENCODED in _ENVIRONMENT else ""
    if not mode:
        return AUTO if "ps1" in sys.__dict__ else ALWAYS
    check_choice("The environment variable OPTCOMPILE_COMPILE", mode, MODES)
    return mode


def read_mode(given: Any) -> str:
    if given is None:
        return default_mode()
    check_choice("compile", given, MODES)
    if given == NEVER and transforming():
        raise ValueError(
            "compile='never' cannot be honoured under jit, vmap or another JAX transformation, where JAX "
            "compiles; leave it out, or call this outside."
        )
    return given


def at_once(mode: str) -> str:
    """The mode for work that is likely to repay compiling, so that `"auto"` does not wait."""
    return ALWAYS if mode == AUTO else mode
