"""The modules that pickles from earlier releases name, and where their classes are now.

Importing `optcompile` puts a stand-in for each into `sys.modules`, which is where `pickle` looks.
"""

import importlib
import sys
import types
from typing import Any, NamedTuple

# The old module's path, and the modules in which to look for what it held.
_MOVED = {
    "engine.solution": ["core.solution"],
    "frontends.comparing": ["comparing"],
    "frontends.differentiating": ["differentiating"],
    "frontends.program": ["program"],
    "frontends.stepping": ["stepping"],
    "model": ["problem"],
    "model.data": ["problem.data"],
    "model.fingerprint": ["problem.fingerprint"],
    "model.inputs": ["problem.template"],
    "protocol": ["core"],
    "protocol.codes": ["core.codes"],
    "protocol.fields": ["core.fields", "_moved"],
    "protocol.solver": ["core.solver"],
    "runtime.duties": ["host.hooks"],
    **{package: [] for package in ("engine", "frontends", "runtime")},
}


class Split(NamedTuple):
    """What a solver that had been used kept beside its fields. Loading the solver drops it."""

    structure: Any
    leaves: Any
    opaque: bool


class _StandIn(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        for path in () if name.startswith("__") else _MOVED[self.__name__.removeprefix("optcompile.")]:
            if hasattr(module := importlib.import_module(f"optcompile.{path}"), name):
                return getattr(module, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


sys.modules.update({f"optcompile.{path}": _StandIn(f"optcompile.{path}") for path in _MOVED})
