"""What the releases pickled opens whole, and works."""

import json
import pickle
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import optcompile as oc
from tests.released import definitions
from tests.released.definitions import COEFFICIENTS, FIRST, SECOND, SOLVERS, X, Y, flat

ROOT = Path(__file__).resolve().parents[2]
FILES = {}
for release in (FIRST, SECOND):
    with tarfile.open(definitions.FIXTURES / release / "pickles.tar.xz") as archive:
        FILES |= {f"{release}/{entry.name}": archive.extractfile(entry).read() for entry in archive}
NAMES = [name.removesuffix(".pkl") for name in FILES if name.endswith(".pkl")]
each_release = pytest.mark.parametrize("release", [FIRST, SECOND])


def starting(*prefixes):
    return [name for name in NAMES if name.partition("/")[2].startswith(prefixes)]


def load(name):
    if "Jaxopt" in name:
        pytest.importorskip("jaxopt")
    return pickle.loads(FILES[f"{name}.pkl"])


def record(name):
    return json.loads(FILES[f"{name}.json"])


def assert_matches(value, recorded, path):
    """`recorded` is as `make_fixtures.recorded` gives it."""
    if "type" in recorded:
        assert type(value).__name__ == recorded["type"], path
    match recorded:
        case {"code": name}:
            assert value is oc.ReturnCode[name], path
        case {"array": numbers, "dtype": dtype, "library": library}:
            assert isinstance(value, jax.Array if library == "jax" else np.ndarray | np.generic), path
            computed = "sparse.co" in path  # the covariance and correlation, from a factor when they are read
            expected = np.array(numbers, dtype)
            assert_allclose(np.asarray(value), expected, rtol=1e-14 * computed, err_msg=path, strict=True)
        case {"plain": plain}:
            assert type(value) is type(plain) and value == plain, path
        case {"named": name}:
            assert value.__name__ == name, path
        case {"dense": matrix}:
            assert_array_equal(value.todense(), matrix, path)
        case {"items": items}:
            for index, (item, expected) in enumerate(zip(value, items, strict=True)):
                assert_matches(item, expected, f"{path}[{index}]")
        case {"keys": keys}:
            assert value.keys() == keys.keys(), path
            for key, expected in keys.items():
                assert_matches(value[key], expected, f"{path}[{key!r}]")
        case _:
            for name, expected in recorded["attributes"].items():
                assert_matches(getattr(value, name), expected, f"{path}.{name}")


@pytest.mark.parametrize("name", NAMES)
def test_every_field_is_as_it_was_and_pickles_again(name):
    assert_matches(load(name), record(name)["value"], name)
    assert_matches(pickle.loads(pickle.dumps(load(name))), record(name)["value"], name)
    assert repr(load(name))


@pytest.mark.parametrize("name", starting("solution"))
def test_a_solution_prints_and_is_a_pytree(name):
    sol = load(name)
    heading = str(sol).splitlines()[0]
    assert record(name)["solver"] in heading and sol.message in heading
    assert all(np.asarray(leaf).dtype.kind in "fi" for leaf in jax.tree.leaves(sol))
    assert_matches(jax.tree.map(lambda leaf: leaf, sol), record(name)["value"], name)


@each_release
def test_messages_and_the_fits_of_a_batch(release):
    assert "SciPy says" in load(f"{release}/solution-scipy").message
    batch, errors = load(f"{release}/solution-batch"), load(f"{release}/errors-batch")
    assert batch.message == "2 Success, 1 InitialFailure"
    assert batch[2].retcode is oc.ReturnCode.InitialFailure and batch[1].u["slope"] == batch.u["slope"][1]
    assert_array_equal(errors[1].covariance, errors.covariance[1])


@pytest.mark.parametrize("name", starting("errors"))
def test_an_error_report_prints_and_propagates(name):
    errors = load(name)
    assert "slope" in str(errors) and "offset" in str(errors)
    assert_allclose(flat(errors.propagate(definitions.derived)), record(name)["propagated"], rtol=1e-10)


@pytest.mark.parametrize("name", starting("fit-errors"))
def test_the_errors_of_later_kinds_of_fit_propagate(name):
    assert_allclose(flat(load(name).propagate(definitions.total)), record(name)["propagated"], rtol=1e-10)


@each_release
def test_a_solution_gets_its_errors(release):
    errors = oc.uncertainty(definitions.line(), load(f"{release}/solution-least-squares"))
    covariance = np.polyfit(definitions.TIMES, definitions.READINGS, 1, cov=True)[1]
    assert_allclose(errors.covariance, covariance)


@each_release
def test_hess_inv_is_an_operator(release):
    assert_allclose(load(f"{release}/scipy-result").hess_inv @ [802.0, -400.0], [1, 0], atol=1e-5)


@each_release
def test_minibatches_train_as_new_ones_do(release):
    old, new = (
        oc.solve(oc.OptimizationProblem(definitions.squares, np.zeros(2), data), oc.Adam(0.125), epochs=9).u
        for data in (load(f"{release}/minibatches"), oc.Minibatches((X, Y), 3, seed=5))
    )
    assert_array_equal(old, new)
    assert_allclose(old, COEFFICIENTS, atol=0.3)


def test_a_curve_fit_can_be_remade(tmp_path):
    definitions.unpack(SECOND, "problem.tar.xz", tmp_path)
    problems = pickle.loads((tmp_path / "curve.pkl").read_bytes()), definitions.peak()
    old, new = (oc.solve(problem.remake(y=2 * problem.y, lb=0)) for problem in problems)
    assert old.success
    assert_array_equal(flat(old.u), flat(new.u))


QUICK = ("GradientDescent", "HeavyBall", "Chain")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in SOLVERS]
)
def test_a_solver_solves_as_a_new_one_does(name):
    solvers = [load(x) for x in NAMES if x.endswith((f"/used-{name}", f"/fresh-{name}"))]
    solutions = [oc.solve(definitions.bowl_for(name), solver) for solver in solvers]
    new = oc.solve(definitions.bowl_for(name), SOLVERS[name]())
    assert new.success and all(solver == SOLVERS[name]() for solver in solvers)
    assert_allclose(new.u, [1, 2], rtol=1e-6)
    for sol in solutions:
        assert (sol.retcode, sol.stats[:3], sol.u.tolist()) == (new.retcode, new.stats[:3], new.u.tolist())


@pytest.mark.parametrize(
    "first",
    [
        "solution",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("errors", "scipy-result", "used-Chain")),
    ],
)
def test_a_process_that_has_imported_only_pickle(first, python, tmp_path):
    script = """
        import pickle, sys
        for path in sys.argv[1:]:
            with open(path, "rb") as file:
                print(type(pickle.load(file)).__name__)
    """
    names = [f"{FIRST}/{first}", *(name for name in NAMES if "Jaxopt" not in name)]
    for release in (FIRST, SECOND):
        definitions.unpack(release, "pickles.tar.xz", tmp_path / release)
    printed = python(script, *(tmp_path / f"{name}.pkl" for name in names), PYTHONPATH=str(ROOT))
    assert printed.split() == [record(name)["value"]["type"] for name in names]
