"""Save a solve between slices, and resume it."""

import itertools
import re
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from optcompile.base.arrays import UNLIMITED, AnyArray, Leaves, PyTree, leaf_names, raw, typed, zeros_like
from optcompile.base.context import precision
from optcompile.core import SolverState
from optcompile.core.method import is_nested
from optcompile.host.archive import Archive
from optcompile.host.checkpoint_check import CheckpointCheck
from optcompile.host.hooks import Hook
from optcompile.host.identity import difference, identify, outline
from optcompile.host.interrupts import deferring_interrupts
from optcompile.host.job import Job
from optcompile.host.session import Session
from optcompile.host.streaming import Streaming
from optcompile.migration import in_todays_type, migrated_identity, renamed, stored_type
from optcompile.xla.binding import bind
from optcompile.xla.slices import Slices

_INTERVAL = 60.0  # seconds between saves, unless `checkpoint_every` is given


class Checkpointing(Hook):
    """Resumes from the newest checkpoint in the folder, if there is one, as soon as it is made."""

    def __init__(self, session: Session, streaming: Streaming | None = None) -> None:
        began, model, options = time.perf_counter(), session.instance.model, session.options
        self.session, self.every, self.streaming = session, options.checkpoint_every, streaming
        self.archive = Archive(options.checkpoint or "", session.placement)
        differentiates = session.binding.loop.layout.places.report.grad is not None
        self.identity = identify(session)
        self.check = CheckpointCheck(session.instance, differentiates, options.compile)
        with precision(model.x64):
            state = Slices(session.instance, session.request).state(session.binding.loop)
        self.unknowns, shardings = model.unknowns, itertools.cycle(self.check.shardings)  # one, if joined
        u = self.unknowns.template.only(x.update(sharding=next(shardings)) for x in self.unknowns.likes)
        self.state, self.u = _by_name("state", state), _by_name("u", u)  # their types
        self.stepped = _stepped(state)
        self.saved = 0  # the iteration of the newest checkpoint
        for path in self.archive.checkpoints()[-1:]:
            self._resume(path)
        self.saved_at = time.perf_counter()
        session.paused += self.saved_at - began

    def next_pause(self, job: Job) -> int:
        return UNLIMITED if self.every is None else (job.iteration // self.every + 1) * self.every

    def attend(self, job: Job) -> None:
        if self.every is None:
            due = time.perf_counter() - self.saved_at >= _INTERVAL
        else:
            due = job.iteration % self.every == 0
        if job.placement.least(int(due)):
            self.rest(job)

    def rest(self, job: Job) -> None:
        if job.iteration > self.saved and not self.session.lost:
            self.saved = job.iteration  # a save that failed is not tried again
            with deferring_interrupts():
                self._save()
            self.saved_at = time.perf_counter()

    def _save(self) -> None:
        session = self.session
        u = self.unknowns.template.arrays(session.snapshot().u)
        state = session.binding.loop.state_leaves(session.state)
        arrays = dict(zip([*self.state, *self.u], state + u, strict=True))
        if session.history is not None:
            arrays["history"] = np.concatenate(session.history, axis=1)
        manifest = {
            "iteration": session.iteration,
            "identity": self.identity,
            "state": {name: outline(like) for name, like in self.state.items()},
            **self.check.record(self.unknowns.join(u)),
            "stream": self.streaming and self.streaming.digest(session.iteration),
        }
        with precision(session.instance.model.x64):
            stored = {name: _storable(x) for name, x in arrays.items() if x.size}
            self.archive.write(session.iteration, stored, manifest)

    def _resume(self, path: Path) -> None:
        def refuse_if(condition: Any, what: str | None) -> None:
            if condition:
                raise ValueError(
                    f"The checkpoint {path} belongs to a solve with {what}. It was left as it is. To start "
                    "afresh, give checkpoint another folder or delete this one."
                )

        session, manifest = self.session, self.archive.manifest(path)
        iteration, saved = manifest["iteration"], manifest["state"]
        identity = migrated_identity(manifest["identity"], session.instance.inputs.data.domain)
        refuse_if(what := difference(identity, self.identity), what)
        found = renamed(saved, self.state)
        types = {x: stored_type(x, self.state[x], saved[old]) for x, old in found.items() if x in self.state}
        names = {x: found[x] for x, like in types.items() if saved[found[x]] == outline(like)}
        # The fields of our own solvers decide their state, so that can differ only after a release.
        changed = any(f"{x}.".startswith(self.stepped) for x in {*found, *self.state} - names.keys())
        refuse_if(session.request.is_foreign and changed, "a solver whose state has another structure")
        refuse_if(
            iteration > session.limit, f"{iteration} iterations, more than maxiters or epochs now allow"
        )
        arrays = self._load(path, manifest["arrays"], {old: types[x] for x, old in names.items()} | self.u)
        u = self.unknowns.join(arrays[name] for name in self.u)
        grad = [arrays[old] for x, old in names.items() if f"{x}.".startswith("state.solver.point.grad.")]
        refuse_if(what := self.check.difference(manifest, u, grad if self._holds_gradient else []), what)
        refuse_if(
            self.streaming and self.streaming.seek(iteration) != manifest["stream"],
            "more epochs, or a Stream of other batches; a loader that shuffles needs a fixed seed",
        )
        state = {} if len(names) == len(self.state) else self._begun_at(u)
        with precision(session.instance.model.x64):
            state |= {x: in_todays_type(arrays[old], self.state[x]) for x, old in names.items()}
        session.resume([state[name] for name in self.state], iteration, arrays.get("history"))
        self.saved = iteration

    @property
    def _holds_gradient(self) -> bool:
        """Whether the state's point has the gradient of the problem's first batch at the saved unknowns."""
        session, model = self.session, self.session.instance.model
        indirect = model.changing or model.constrained or session.placement.sharded
        return not (indirect or session.options.save_best or is_nested(session.request.method))

    def _load(self, path: Path, stored: list[str], likes: dict[str, Any]) -> dict[str, AnyArray]:
        spread = {name: x.sharding for name, x in likes.items() if not x.sharding.is_fully_replicated}
        with precision(self.session.instance.model.x64):
            arrays = self.archive.read(path, stored, spread)
            # Orbax stores no empty array.
            return arrays | {
                x: typed(arrays[x], like) if like.size else zeros_like(like) for x, like in likes.items()
            }

    def _begun_at(self, u: Leaves) -> dict[str, AnyArray]:
        """The leaves of the state with which the solver would start from there."""
        instance, placement = self.session.instance, self.session.placement
        with precision(instance.model.x64):
            u = list(map(placement.put, u, self.check.shardings)) if instance.on_device else u
        request = (
            instance.with_inputs(u0=u),
            self.session.request._replace(options=self.session.options._replace(donate=False)),
        )
        fresh = Session(*request, bind(*request))
        fresh.advance(0, 0.0, None)
        return dict(zip(self.state, fresh.binding.loop.state_leaves(fresh.state), strict=True))


def _by_name(prefix: str, tree: PyTree) -> dict[str, Any]:
    """Each leaf under a distinct name, from its path, in characters that any store takes."""
    names = [re.sub(r"[^\w.]", "_", f"{prefix}.{x}".rstrip(".")) for x in leaf_names(tree)]
    names = names if len(set(names)) == len(names) else [f"{x}.{i}" for i, x in enumerate(names)]
    return dict(zip(names, jax.tree.leaves(tree), strict=True))


def _stepped(state: PyTree) -> tuple[str, ...]:
    """How the names begin of the leaves that an `init` and a `step` alone decide."""

    def nested(node: Any) -> bool:
        return any(
            isinstance(x, SolverState) for x in jax.tree.leaves(node, lambda x: isinstance(x, SolverState))
        )

    def is_innermost(node: Any) -> bool:
        return isinstance(node, SolverState) and not nested(node.state)

    marked = jax.tree.map(
        lambda x: True if is_innermost(x) and x.phase is None else None, state, is_leaf=is_innermost
    )
    return tuple(f"{name}.state." for name in _by_name("state", marked))


def _storable(array: AnyArray) -> AnyArray:
    array = raw(array)
    return array if isinstance(array, jax.Array) and not array.is_fully_replicated else np.asarray(array)
