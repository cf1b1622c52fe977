"""The options of a solve, checked against the problem."""

import math
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax

from optcompile.base import checks
from optcompile.base.arrays import UNLIMITED
from optcompile.base.context import is_tracer
from optcompile.base.modes import ALWAYS, default_mode, read_mode
from optcompile.core.method import Traits
from optcompile.problem import Model

# These act between slices, so only where the host drives the loop.
HOST_OPTIONS = (
    "maxtime",
    "callback",
    "callback_every",
    "progress",
    "donate",
    "checkpoint",
    "checkpoint_every",
)


class Options(NamedTuple):
    """See `solve` for the meaning of each."""

    maxiters: Any = None  # this and the tolerances may be traced
    epochs: int | None = None
    maxtime: float | None = None
    reltol: Any = None
    abstol: Any = 0.0
    callback: Callable[..., Any] | None = None
    callback_every: int = 1
    progress: bool | str = "auto"
    history: bool = False
    save_best: bool = False
    donate: bool = False
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_every: int | None = None
    compile: str = ALWAYS  # `read_options` puts the process's default in its place

    def limit(self, model: Model, traits: Traits) -> Any:
        """The iteration at which the solve ends with `MaxIters`."""
        if self.maxiters is None and self.epochs is None and self.maxtime is None:
            return traits.maxiters if is_tracer(traits.maxiters) else min(traits.maxiters, UNLIMITED)
        limit = UNLIMITED
        if self.epochs is not None and model.steps_per_epoch is not None:
            limit = min(limit, self.epochs * model.steps_per_epoch)
        if is_tracer(self.maxiters):
            return jax.numpy.minimum(self.maxiters, limit)
        return limit if self.maxiters is None else min(limit, self.maxiters)

    def tolerance(self, model: Model) -> Any:
        """`reltol`. Rounding in `f` hides changes in `u` below the square root of the precision."""
        return math.sqrt(model.eps) if self.reltol is None else self.reltol

    def asked(self, names: Collection[str]) -> list[str]:
        """Those of these options that ask for anything."""
        values = {name: getattr(self, name) for name in names}
        return [name for name, x in values.items() if x is not False and x != self._field_defaults[name]]

    def refuse(self, names: Collection[str], reason: str) -> None:
        for name in self.asked(names):
            raise ValueError(f"{name}={getattr(self, name)!r:.60} cannot be honoured {reason}")


def read_options(given: Mapping[str, Any], model: Model) -> Options:
    if not given:
        return Options(compile=default_mode())
    checks.check_names(given, Options._fields, "option")
    given = {name: value for name, value in given.items() if value is not None}
    for name, least in (("maxiters", 0), ("epochs", 0), ("callback_every", 1), ("checkpoint_every", 1)):
        if name in given and not (name == "maxiters" and is_tracer(given[name])):
            given[name] = checks.check_count(name, given[name], least)
    for name, below in (("maxtime", math.inf), ("reltol", 1.0), ("abstol", math.inf)):
        if name in given:
            checks.check_number(name, given[name], below=below)
    for name in given.keys() & {"history", "save_best", "donate"}:
        given[name] = checks.check_flag(name, given[name])
    if given.get("progress", "auto") != "auto":
        given["progress"] = checks.check_flag("progress", given["progress"])
    if "callback" in given:
        checks.check_callable("callback", given["callback"])
    checks.check_folder("checkpoint", given.get("checkpoint", ""))
    for name in ("callback", "checkpoint"):
        if f"{name}_every" in given and name not in given:
            raise ValueError(f"{name}_every={given[f'{name}_every']} has no effect alone; give {name} too.")
    given["compile"] = read_mode(given.get("compile"))
    options = Options(**given)
    if options.epochs is not None and not model.feeds:
        raise ValueError(
            f"epochs={options.epochs} needs Minibatches or a Stream in p; otherwise use maxiters."
        )
    if options.save_best and model.changing:
        raise ValueError(
            "save_best=True would pick the luckiest batch, since minibatches or state change the objective "
            "at every step. Keep the best point on validation data in a callback."
        )
    if options.save_best and model.constrained:
        raise ValueError("save_best=True would pick a point that breaks the constraints; leave it out.")
    return options


def warn_of_idle_tolerances(options: Options, model: Model, traits: Traits) -> None:
    """No batch can show convergence, so tolerances act only on a solver that sees all of the data."""
    if not model.changing or traits.sees_whole_data:
        return
    for name in ("reltol", "abstol"):
        value = getattr(options, name)
        if is_tracer(value) or value:
            warnings.warn(
                f"{name} has no effect where minibatches or state change the objective at every step, since "
                "one lucky batch shows nothing. Stop by epochs, maxiters or a callback.",
                stacklevel=4,
            )
