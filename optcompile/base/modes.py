"""The option `compile`: whether XLA runs a program, or the interpreter."""

import os
import sys
from typing import Any

from optcompile.base.checks import check_choice
from optcompile.base.context import transforming

ALWAYS, AUTO, NEVER = MODES = "always", "auto", "never"

_VARIABLE = "OPTCOMPILE_COMPILE"


def default_mode() -> str:
    """Python defines `sys.ps1` only at a prompt, and IPython in a notebook too."""
    mode = os.environ.get(_VARIABLE)
    if not mode:
        return AUTO if hasattr(sys, "ps1") else ALWAYS
    check_choice(f"The environment variable {_VARIABLE}", mode, MODES)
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
