"""Checks on scalar arguments, with errors that give the name, the value and the rule."""

import difflib
import inspect
import itertools
import numbers
import os
import re
import traceback
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from optcompile.base.context import is_tracer

_URL = re.compile(r"[a-zA-Z][\w+.-]+:/")  # `Path` leaves one slash of the two; one letter is a drive


def check_number(
    name: str, value: Any, *, least: float = 0.0, strict: bool = False, below: float = np.inf
) -> None:
    """Require `least <= value < below`, or `least < value` if `strict`. A tracer passes."""
    if is_tracer(value):
        return
    is_scalar_array = isinstance(value, np.ndarray | jax.Array) and value.ndim == 0
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) or is_scalar_array):
        raise TypeError(f"{name} must be a number, not {value!r:.60}.")
    number = float(value)
    if not (least < number < below or (number == least and not strict)):
        rule = f"{'above' if strict else 'at least'} {least:g}"
        rule += " and finite" if below == np.inf else f" and below {below:g}"
        raise ValueError(f"{name} must be {rule}, but is {value}.")


def check_count(name: str, value: Any, least: int = 0) -> int:
    """Require a whole number; `1e4` counts as one."""
    if type(value) is int and value >= least:
        return value
    if is_tracer(value):
        raise TypeError(f"{name} must be a plain integer, not a traced value; make it a static argument.")
    check_number(name, value, least=least)
    if value != int(value):
        raise ValueError(f"{name} must be a whole number, but is {value}.")
    return int(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r:.60}.")
    return bool(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r:.60}.")


def check_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r:.60}.")


def check_functions(name: str, value: Any, example: str) -> None:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a dict such as {{{example}}}, not {value!r:.60}.")
    for key, fn in value.items():
        check_callable(f"{name}[{key!r}]", fn)


def check_folder(name: str, value: Any) -> None:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a folder, not {value!r:.60}.")
    if _URL.match(os.fsdecode(value)):
        raise ValueError(
            f"{name}={os.fspath(value)!r} is a URL, but must be a folder in the file system; mount the "
            "bucket, or use a local folder and copy it."
        )


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """A warning that shows the caller's own line, however deep within this package it arises."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = itertools.takewhile(lambda x: x.f_globals.get("__name__", "").startswith("optcompile."), frames)
    warnings.warn(message, category, stacklevel=1 + len(list(inside)))


def check_names(given: Iterable[str], known: Collection[str], what: str) -> None:
    """Refuse a misspelt keyword, suggesting the nearest."""
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"Choose from {', '.join(known)}."
            raise TypeError(f"Unknown {what} {name!r}. {hint}")
