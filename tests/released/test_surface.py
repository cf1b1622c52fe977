"""Every public name and argument of the release is still there. New names and optional arguments may join."""

import importlib
import json

import numpy as np
import pytest

import optcompile as oc
from tests.released import definitions, surface

RELEASED = json.loads((definitions.FIXTURES / definitions.FIRST / "surface.json").read_text())
POSITIONAL, VARIADIC = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD"), ("VAR_POSITIONAL", "VAR_KEYWORD")


def breaks(released, today):
    """The parameters for which a call that suited the released signature could fail or change its meaning."""
    released, today = ([(*text.split(" ", 2), None)[:3] for text in x] for x in (released, today))
    unmatched, broken = dict(enumerate(today)), []
    for position, (name, kind, default) in enumerate(released):
        for index, (new_name, new_kind, new_default) in unmatched.items():
            if (
                (new_kind == kind or (new_kind == "POSITIONAL_OR_KEYWORD" and kind not in VARIADIC))
                and (new_name == name or kind in ("POSITIONAL_ONLY", *VARIADIC))
                and (index == position or kind not in (*POSITIONAL, "VAR_POSITIONAL"))
                and (default in (None, new_default) or (default == surface.FACTORY and new_default))
            ):
                del unmatched[index]
                break
        else:
            broken.append(name)
    return broken + [name for name, kind, default in unmatched.values() if not (default or kind in VARIADIC)]


@pytest.mark.parametrize(
    ("today", "broken"),
    [
        (lambda a, b=1, c=2, *, d=0, e=0, **rest: None, set()),
        (lambda a, b=1, d=0, **others: None, set()),
        (lambda a, b=2, *, d=0, **rest: None, {"b"}),
        (lambda a, c=2, b=1, *, d=0, **rest: None, {"b"}),
        (lambda a, *, b=1, d=0, **rest: None, {"b"}),
        (lambda x, b=1, *, d=0, **rest: None, {"a", "x"}),
        (lambda a, b=1, *, d=0, e, **rest: None, {"e"}),
        (lambda a, b=1: None, {"d", "rest"}),
    ],
)
def test_the_comparison_of_signatures(today, broken):
    released = surface.signature(lambda a, b=1, *, d=0, **rest: None)
    assert set(breaks(released, surface.signature(today))) == broken


def assert_has(owner, members):
    for name, parameters in members.items():
        member = getattr(owner, name)
        if parameters is not None:
            assert breaks(parameters, surface.signature(member)) == [], name


@pytest.mark.parametrize("name", RELEASED["exports"])
def test_exports_and_their_signatures(name):
    module = importlib.import_module(name)
    assert set(RELEASED["exports"][name]) <= set(module.__all__)
    assert_has(module, RELEASED["exports"][name])


@pytest.fixture(scope="module")
def instances():
    return surface.instances()


@pytest.mark.parametrize("kind", RELEASED["members"])
def test_members(kind, instances):
    assert_has(instances[kind], RELEASED["members"][kind])


@pytest.mark.parametrize("kind", RELEASED["tuples"])
def test_tuples_unpack_as_they_did(kind, instances):
    assert isinstance(instances[kind], tuple) and list(instances[kind]._fields) == RELEASED["tuples"][kind]


def test_return_codes():
    assert {name: oc.ReturnCode[name] for name in RELEASED["return codes"]} == RELEASED["return codes"]


def test_the_options_of_solve(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    seen, descent = [], oc.GradientDescent(0.25)
    batches = oc.Minibatches((definitions.X, definitions.Y), 5)
    common = {"maxiters": 5, "maxtime": 600.0, "progress": False, "history": True, "donate": False}
    training = {"epochs": 2, "callback": seen.append, "callback_every": 2}
    saving = {"checkpoint": tmp_path, "checkpoint_every": 3}
    stopping = {"reltol": 1e-6, "abstol": 1.0, "save_best": True}
    assert {*common, *training, *saving, *stopping} == set(RELEASED["options"])

    problem = oc.OptimizationProblem(definitions.squares, np.zeros(2), batches)
    sol = oc.solve(problem, descent, **common, **training, **saving)
    assert [info.iteration for info in seen] == [2, 4] and len(sol.history.objective) == 5
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["3", "4"]
    sol = oc.solve(definitions.bowl(), descent, **common, **stopping)
    assert sol.success and sol.stats.iterations == 2  # the gradient falls from 1.5 by a quarter each time
