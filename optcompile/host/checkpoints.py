"""Save a solve between slices, and resume it."""

import itertools
import re
import time
from pathlib import Path
from typing import Any, NoReturn

import jax
import numpy as np
from jax import ShapeDtypeStruct

from optcompile.base.arrays import UNLIMITED, AnyArray, Leaves, PyTree, leaf_names, raw, typed, zeros_like
from optcompile.base.context import precision
from optcompile.core import SolverState
from optcompile.core.loop import LoopState
from optcompile.core.method import is_nested
from optcompile.host.archive import Archive
from optcompile.host.driver import Job, deferring_interrupts
from optcompile.host.hooks import Hook
from optcompile.host.identity import FunctionValues, difference, identify, outline
from optcompile.host.session import Session
from optcompile.host.streaming import Streaming
from optcompile.migration import (
    implied_leaves,
    in_todays_type,
    migrated_identity,
    renamed,
    stored_type,
    with_gradient_norms,
)
from optcompile.xla.slices import Slices, compiled_loop

_INTERVAL = 60.0  # seconds between saves, unless `checkpoint_every` is given


class Checkpointing(Hook):
    """Resumes from the newest checkpoint in the folder, if there is one, as soon as it is made."""

    def __init__(self, session: Session, streaming: Streaming | None = None) -> None:
        began = time.perf_counter()
        instance = session.instance
        options = session.options
        self._session = session
        self._streaming = streaming
        self._every = options.checkpoint_every
        self._archive = Archive(options.checkpoint or "", session.placement)
        self._identity = identify(instance, session.request)
        differentiates = session.loop.slice.layout.places.report.grad is not None
        self._values = FunctionValues(instance, differentiates, options.compile)
        with precision(instance.model.x64):
            state = Slices(instance, session.request).state(session.loop.slice)
        self._unknowns = unknowns = instance.model.unknowns
        shardings = itertools.cycle(self._values.shardings)  # there is one for all, if the leaves are joined
        u = unknowns.template.only(x.update(sharding=next(shardings)) for x in unknowns.likes)
        self._state_specs = _by_name("state", state)
        self._u_specs = _by_name("u", u)
        self._stepped = _stepped(state)
        self._saved = 0  # the iteration of the newest checkpoint
        if paths := self._archive.checkpoints():
            self._resume(paths[-1])
        self._saved_at = time.perf_counter()
        session.paused += self._saved_at - began

    def next_pause(self, job: Job) -> int:
        return UNLIMITED if self._every is None else (job.iteration // self._every + 1) * self._every

    def attend(self, job: Job) -> None:
        if self._every is None:
            due = time.perf_counter() - self._saved_at >= _INTERVAL
        else:
            due = job.iteration % self._every == 0
        if job.placement.least(int(due)):
            self.rest(job)

    def rest(self, job: Job) -> None:
        if job.iteration > self._saved and not self._session.lost:
            self._saved = job.iteration  # a save that failed is not tried again
            with deferring_interrupts():
                self._save()
            self._saved_at = time.perf_counter()

    def _save(self) -> None:
        session = self._session
        u = self._unknowns.template.arrays(session.snapshot().u)
        arrays = dict(zip([*self._state_specs, *self._u_specs], session.state_leaves() + u, strict=True))
        if session.options.history:
            arrays["history"] = session.history()
        manifest = {
            "iteration": session.iteration,
            "identity": self._identity,
            "state": {name: outline(like) for name, like in self._state_specs.items()},
            **self._values.record(self._unknowns.join(u)),
            "stream": self._streaming and self._streaming.digest(session.iteration),
        }
        with precision(session.instance.model.x64):
            stored = {
                name: _storable(x) for name, x in arrays.items() if x.size
            }  # Orbax takes no empty array
            self._archive.write(session.iteration, stored, manifest)

    def _resume(self, path: Path) -> None:
        session = self._session
        manifest = self._archive.manifest(path)
        iteration = manifest["iteration"]
        identity = migrated_identity(manifest["identity"], session.instance.inputs.data.domain)
        if what := difference(identity, self._identity):
            _refuse(path, what)
        names, specs = self._usable_leaves(path, manifest["state"])
        if iteration > session.limit:
            _refuse(path, f"{iteration} iterations, more than maxiters or epochs now allow")

        arrays = self._load(path, manifest["arrays"], specs | self._u_specs)
        u = self._unknowns.join(arrays[name] for name in self._u_specs)
        saved = {name: arrays[old] for name, old in names.items()}
        if self._values.has_own_gradient and self._state_has_gradient():
            manifest = with_gradient_norms(manifest, saved)
        if what := self._values.difference(manifest, u):
            _refuse(path, what)
        if self._streaming and self._streaming.seek(iteration) != manifest["stream"]:
            _refuse(
                path, "more epochs, or a Stream of other batches; a loader that shuffles needs a fixed seed"
            )

        state = {} if len(saved) == len(self._state_specs) else self._started_at(u)
        state |= implied_leaves(saved, self._state_specs)
        with precision(session.instance.model.x64):
            state |= {name: in_todays_type(x, self._state_specs[name]) for name, x in saved.items()}
        session.resume([state[name] for name in self._state_specs], iteration, arrays.get("history"))
        self._saved = iteration

    def _usable_leaves(
        self, path: Path, outlines: dict[str, str]
    ) -> tuple[dict[str, str], dict[str, ShapeDtypeStruct]]:
        """For those of today's leaves that a checkpoint has: their names there, and by those their types."""
        today = self._state_specs
        found = renamed(outlines, today)
        names = {}
        specs = {}
        for name, old in found.items():
            if name in today:
                like = stored_type(name, today[name], outlines[old])
                if outline(like) == outlines[old]:
                    names[name] = old
                    specs[old] = like
        # The fields of our own solvers decide their state, so that can differ only after a release.
        unmatched = {*found, *today} - names.keys()
        if self._session.request.is_foreign and any(f"{x}.".startswith(self._stepped) for x in unmatched):
            _refuse(path, "a solver whose state has another structure")
        return names, specs

    def _state_has_gradient(self) -> bool:
        """Whether the state's point has the gradient of the problem's first batch at the saved unknowns."""
        session = self._session
        model = session.instance.model
        indirect = model.changing or model.constrained or session.placement.sharded
        return not (indirect or session.options.save_best or is_nested(session.request.method))

    def _load(self, path: Path, stored: list[str], specs: dict[str, ShapeDtypeStruct]) -> dict[str, AnyArray]:
        shardings = {name: x.sharding for name, x in specs.items() if not x.sharding.is_fully_replicated}
        with precision(self._session.instance.model.x64):
            arrays = self._archive.read(path, stored, shardings)
            for name, like in specs.items():
                arrays[name] = typed(arrays[name], like) if like.size else zeros_like(like)
        return arrays

    def _started_at(self, u: Leaves) -> dict[str, AnyArray]:
        """The leaves of the state with which the solver would start from there."""
        session = self._session
        if session.instance.on_device:
            with precision(session.instance.model.x64):
                u = list(map(session.placement.put, u, self._values.shardings))
        instance = session.instance.with_inputs(u0=u)
        request = session.request._replace(options=session.options._replace(donate=False))
        fresh = Session(instance, request, compiled_loop(instance, request))
        fresh.advance(pause=0, seconds=0.0, meanwhile=None)
        return dict(zip(self._state_specs, fresh.state_leaves(), strict=True))


def _refuse(path: Path, what: str) -> NoReturn:
    raise ValueError(
        f"The checkpoint {path} belongs to a solve with {what}. It was left as it is. To start "
        "afresh, give checkpoint another folder or delete this one."
    )


def _by_name(prefix: str, tree: PyTree) -> dict[str, Any]:
    """Each leaf under a distinct name, from its path, in characters that any store takes."""
    names = [re.sub(r"[^\w.]", "_", f"{prefix}.{x}".rstrip(".")) for x in leaf_names(tree)]
    if len(set(names)) < len(names):
        names = [f"{name}.{index}" for index, name in enumerate(names)]
    return dict(zip(names, jax.tree.leaves(tree), strict=True))


def _stepped(state: LoopState) -> tuple[str, ...]:
    """How the names begin of the leaves that an `init` and a `step` alone decide."""

    def is_state(node: object) -> bool:
        return isinstance(node, SolverState)

    def is_innermost(node: PyTree) -> bool:
        return is_state(node) and not any(map(is_state, jax.tree.leaves(node.state, is_state)))

    def mark(node: PyTree) -> bool | None:
        return True if is_innermost(node) and node.phase is None else None

    return tuple(
        f"{name}.state." for name in _by_name("state", jax.tree.map(mark, state, is_leaf=is_innermost))
    )


def _storable(array: AnyArray) -> AnyArray:
    array = raw(array)
    return array if isinstance(array, jax.Array) and not array.is_fully_replicated else np.asarray(array)
