"""Write the fixtures: the public names, pickles and checkpoints of a release.

They must come from the release itself, so never write them again to make a test pass. From the root of this
repository, in an environment with the test extras and the oldest supported JAX (0.10):

    git worktree add ../release 28a26da
    cp -r tests/released ../release/tests/ && touch ../release/tests/__init__.py
    (cd ../release && python -m tests.released.make_fixtures "$OLDPWD/tests/released/28a26da")

With `-m`, Python imports the `optcompile` of the current folder, whichever is installed.
"""

import importlib
import inspect
import json
import pickle
import re
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import optcompile as oc
import optcompile.scipy
from tests.released import definitions, surface
from tests.released.definitions import CHECKPOINTS, FIRST, FOLLOWED, READINGS, SOLVERS, flat, run_until

# No document names these members of `Solution`: they serve JAX and the library itself.
UNDOCUMENTED = {"assemble", "deferred", "tree_flatten_with_keys", "tree_unflatten"}


def members(value):
    """The names that a user may read or call."""
    fields = getattr(value, "__dataclass_fields__", {})  # a solution shows them to `dir` only once read
    names = {name for name in [*dir(value), *fields] if not name.startswith("_")} - UNDOCUMENTED
    if isinstance(value, tuple):
        return sorted(names - set(dir(tuple)))
    if isinstance(value, oc.OptimizationProblem):  # its arguments are attributes, which `dir` does not show
        arguments = {
            x for cls in (type(value), oc.OptimizationProblem) for x in inspect.signature(cls).parameters
        }
        names |= {name for name in arguments if hasattr(value, name)}
    return sorted(names | {name for name in ("__call__", "__getitem__") if hasattr(value, name)})


def public_surface():
    def export(value):
        ours = callable(value) and value.__module__.startswith("optcompile")
        return surface.signature(value) if ours and value not in (oc.Solution, oc.ReturnCode) else None

    def member(owner, value):
        built_in_solver = isinstance(owner, oc.Solver) and type(owner) is not oc.Solver
        return surface.signature(value) if inspect.ismethod(value) and not built_in_solver else None

    instances = surface.instances()
    return {
        "exports": {
            module.__name__: {name: export(getattr(module, name)) for name in module.__all__}
            for module in map(importlib.import_module, surface.MODULES)
        },
        "members": {
            kind: {name: member(value, getattr(value, name)) for name in members(value)}
            for kind, value in instances.items()
        },
        "tuples": {kind: value._fields for kind, value in instances.items() if isinstance(value, tuple)},
        "options": re.findall(r"^\s+(\w+) \(.*\):", oc.solve.__doc__, re.MULTILINE),
        "return codes": {code.name: code.value for code in oc.ReturnCode},
    }


def recorded(value):
    """All that a user can read of a value, as JSON holds it."""
    kind = type(value).__name__
    if isinstance(value, oc.ReturnCode):
        return {"code": value.name}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        library = "jax" if isinstance(value, jax.Array) else "numpy"
        return {"array": np.asarray(value).tolist(), "dtype": str(value.dtype), "library": library}
    if isinstance(value, bool | int | float | str | None):
        return {"plain": value}
    if isinstance(value, dict):
        return {"type": kind, "keys": {key: recorded(item) for key, item in value.items()}}
    if type(value) in (tuple, list):
        return {"type": kind, "items": [recorded(item) for item in value]}
    if inspect.isfunction(value) or inspect.isclass(value):
        return {"named": value.__name__}
    if hasattr(value, "todense"):
        return {"dense": value.todense().tolist()}
    # The wording of a message may change.
    found = {name: getattr(value, name) for name in members(value) if name != "message"}
    return {"type": kind, "attributes": {x: recorded(y) for x, y in found.items() if not inspect.ismethod(y)}}


def results():
    line, descent, seen = definitions.line(), oc.GradientDescent(0.5), []
    curves = np.stack([READINGS, 2 * READINGS[::-1], np.nan * READINGS])
    fit, batch = oc.solve(line), oc.solve_batch(line, p=curves)
    errors = oc.uncertainty(line, fit)
    with_aux = oc.OptimizationProblem(lambda u: ((u - 3) ** 2 / 2, {"twice": 2 * u}), 0.0, has_aux=True)
    layer = definitions.Layer(np.zeros(2), definitions.halved, "first")
    labelled = oc.OptimizationProblem(lambda u: jnp.sum((u.activation(u.weight) - 3) ** 2), layer)
    counting = oc.OptimizationProblem(
        lambda u, batch, count: (definitions.squares(u, batch), count + 1),
        np.zeros(2),
        oc.Minibatches((definitions.X, definitions.Y), 5),
        state=0,
    )
    trained = oc.solve(counting, oc.Adam(0.125), epochs=2, callback=seen.append)
    likelihood = oc.OptimizationProblem(
        lambda u: jnp.sum((u["slope"] * definitions.TIMES + u["offset"] - READINGS) ** 2) / 2, line.u0
    )
    return {
        "solution": oc.solve(definitions.valley()),
        "solution-history": oc.solve(definitions.valley(), history=True, maxiters=5),
        "solution-aux": oc.solve(with_aux, descent),
        "solution-state": trained,
        "solution-constraints": oc.solve(definitions.disc()),
        "solution-least-squares": fit,
        "solution-batch": batch,
        "solution-static-leaves": oc.solve(labelled, descent),
        "solution-jax-arrays": oc.solve(definitions.bowl().remake(u0=jnp.zeros(2)), descent),
        "solution-no-gradient": oc.solve(definitions.bowl(), oc.NelderMead()),
        "solution-scipy": oc.solve(definitions.valley(), oc.SciPy("BFGS", maxiter=3)),
        "errors": errors,
        "errors-read": read(oc.uncertainty(line, fit, absolute_sigma=True)),
        "errors-batch": oc.uncertainty(line, batch, p=curves),
        "errors-likelihood": oc.uncertainty(likelihood, oc.solve(likelihood)),
        "estimate": errors.propagate(definitions.derived),
        "comparison-row": oc.compare(line, [oc.LevenbergMarquardt()])[0],
        "program-report": oc.compile(line).report(),
        "callback-info": seen[2],
        "scipy-result": optcompile.scipy.minimize(definitions.rosenbrock, [-1.25, 1], (100.0,), "L-BFGS-B"),
        "minibatches": oc.Minibatches((definitions.X, definitions.Y), 3, seed=5),
    }


def later_results():
    """Of what the first release did not have."""
    peak, sparse, disc = definitions.peak(sigma=0.5), definitions.sparse_valleys(), definitions.disc()
    counted = definitions.peak(noise="poisson", lb={"width": 0})
    tied = definitions.peak(tied={"width": lambda u: u["centre"] / 4})
    curves = np.stack([definitions.COUNTS, 2 * definitions.COUNTS[::-1]])
    fit, batch = oc.solve(peak), oc.solve_batch(peak, y=curves)
    return {
        "solution-curve": fit,
        "solution-tied": oc.solve(tied),
        "solution-root": oc.solve(definitions.crossing()),
        "solution-blackbox": oc.solve(definitions.opaque_valley()),
        "solution-failure": oc.solve(definitions.bowl().remake(p=[np.nan, 1.0])),
        "fit-errors-curve": oc.uncertainty(peak, fit),
        "fit-errors-batch": oc.uncertainty(peak, batch, y=curves),
        "fit-errors-counts": oc.uncertainty(counted, oc.solve(counted)),
        "fit-errors-tied": oc.uncertainty(tied, oc.solve(tied)),
        "fit-errors-sparse": oc.uncertainty(sparse, oc.solve(sparse), absolute_sigma=True),
        "fit-errors-constrained": oc.uncertainty(disc, oc.solve(disc)),
        "profile": oc.profile(peak, fit),
        "fresh-InteriorPoint": oc.InteriorPoint(),
    }


def read(errors):
    """Reading `stderr` caches it in the report, and so in its pickle."""
    assert errors.stderr
    return errors


def write_pickles(release, folder):
    values = results() | ({} if release == FIRST else later_results())
    for name, make in SOLVERS.items():
        values[f"fresh-{name}"] = make()
        if name not in definitions.HOLDING_FUNCTIONS:
            values[f"used-{name}"] = make()
            assert oc.solve(definitions.bowl_for(name), values[f"used-{name}"]).success, name
    for name, value in values.items():
        (folder / f"{name}.pkl").write_bytes(pickle.dumps(value))  # first, since reading may cache
        record = {"value": recorded(value)}
        if name.startswith("errors"):
            record["propagated"] = flat(value.propagate(definitions.derived))
        if name.startswith("fit-errors"):
            record["propagated"] = flat(value.propagate(definitions.total))
        if name.startswith("solution"):
            record["solver"] = re.search(r"(?:\(|by )(\w+)", str(value))[1]
        (folder / f"{name}.json").write_text(json.dumps(record))


def write_checkpoints(release, folder):
    for name, case in CHECKPOINTS[release].items():
        halted, _ = run_until(case, case.iteration, checkpoint=folder / name)
        later, seen = run_until(case, case.iteration + FOLLOWED)
        assert halted.retcode == oc.ReturnCode.Terminated and len(seen) == case.iteration + FOLLOWED, name
        _, afresh = run_until(case, FOLLOWED, case.problem().remake(u0=halted.u))
        record = {
            "iterates": seen[-FOLLOWED:],
            "counts": [int(count) for count in later.stats[:3]],
            "multipliers": flat(later.multipliers),
            "history": later.history and [part.tolist() for part in later.history],
            "afresh": afresh,
            "end": flat(oc.solve(case.problem(), case.solver, **dict(case.options)).u),
        }
        (folder / f"{name}.json").write_text(json.dumps(record))


def write_in_brackets(_, folder):
    """Orbax took this name for a pattern, and left the checkpoint without its index."""
    case = definitions.HALTED["HeavyBall"]
    run_until(case, case.iteration, checkpoint=folder / "run[1]")


def write_wide(_, folder):
    oc.solve(definitions.wide_bowl(), oc.LBFGS(2), maxiters=5, checkpoint=folder / "run")


def write_problem(_, folder):
    (folder / "curve.pkl").write_bytes(pickle.dumps(definitions.peak()))


def archive(write, path):
    def anonymous(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tempfile.TemporaryDirectory() as folder:
        write(path.parent.name, Path(folder))
        with tarfile.open(path, "w:xz") as file:
            for entry in sorted(Path(folder).iterdir()):
                file.add(entry, entry.name, filter=anonymous)


def main(target):
    target.mkdir(exist_ok=True)
    if target.name == FIRST:
        text = json.dumps(public_surface(), indent=1)
        one_line_lists = re.sub(r"\[\n[^{}]*?\n *\]", lambda match: json.dumps(json.loads(match[0])), text)
        (target / "surface.json").write_text(one_line_lists + "\n")
    else:
        archive(write_in_brackets, target / "brackets.tar.xz")
        archive(write_wide, target / "wide.tar.xz")
        archive(write_problem, target / "problem.tar.xz")
    archive(write_pickles, target / "pickles.tar.xz")
    archive(write_checkpoints, target / "checkpoints.tar.xz")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
