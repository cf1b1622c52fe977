"""Checkpoints: the same call resumes, and ends where an uninterrupted one would."""

import errno
import json
import os
import pathlib
import shutil
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optcompile as oc
from optcompile.host.archive import Archive
from optcompile.host.identity import FunctionValues
from optcompile.xla.placement import Placement

pytestmark = pytest.mark.compiled

pytest.importorskip("orbax.checkpoint")

MODE = "never" if jax.default_backend() == "cpu" else "always"  # for the tests that need no compilation
RNG = np.random.default_rng(0)
X, Y, WEIGHTS = RNG.normal(size=(22, 3)), RNG.normal(size=22), np.array([1.0, 2.0, 3.0])


def noisy_fit(weights=WEIGHTS, power=2):
    def loss(u, batch, key):
        key, used = jax.random.split(key)
        noise = jax.random.key_data(used)[0] / 2.0**32
        return jnp.mean((batch[0] @ (weights * u["w"]) - batch[1] - noise) ** power), key

    return oc.OptimizationProblem(
        loss, {"w": np.zeros(3)}, oc.Minibatches((X, Y), 5), state=jax.random.key(0)
    )


PROBLEM = noisy_fit()


def train(problem=PROBLEM, solver=oc.Adam(0.05), **options):  # noqa: B008
    return oc.solve(problem, solver, **{"epochs": 8, "history": True, **options})


def numbers(sol):
    return np.concatenate([*jax.tree.leaves((sol.u, sol.grad, sol.history)), [sol.objective, *sol.stats[:3]]])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def upgrade(monkeypatch):
    monkeypatch.setattr("optcompile.host.identity.software_digest", lambda: "another JAX")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    train(checkpoint=folder, epochs=3)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    """Holds a checkpoint of iteration 15."""
    return shutil.copytree(saved, tmp_path / "run")


def test_a_run_goes_on_bit_for_bit_and_leaves_other_files_alone(folder, compiles):
    (folder / "notes.partial").mkdir()
    expected, seen = numbers(train()), []

    def interrupt(info):
        seen.append(info.iteration)
        if info.iteration == 23:
            raise KeyboardInterrupt

    with compiles(0):
        with pytest.raises(KeyboardInterrupt):
            train(checkpoint=folder, callback=interrupt)
        for _ in range(2):  # the second finds the run finished
            np.testing.assert_array_equal(numbers(train(checkpoint=folder, callback=interrupt)), expected)
    assert seen == list(range(16, 41))
    assert sorted(os.listdir(folder)) == ["notes.partial", "optcompile-0000000023", "optcompile-0000000040"]


def test_a_stepped_run_resumes_too(folder):
    run = oc.init(PROBLEM, oc.Adam(0.05), history=True, checkpoint=folder)
    run.step(25)
    np.testing.assert_array_equal(numbers(run.solution()), numbers(train()))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"solver": oc.Adam(0.01)}, r"its solver: Adam\(learning_rate=0.05"),
        ({"problem": PROBLEM.remake(p=oc.Minibatches((X, -Y), 5))}, "data in p"),
        ({"problem": PROBLEM.remake(p=oc.Minibatches((X, Y), 5, seed=1))}, "batching"),
        ({"problem": PROBLEM.remake(u0={"w": np.ones(3)})}, "u0"),
        ({"problem": noisy_fit(weights=WEIGHTS + 1e-12)}, "close over"),
        ({"problem": noisy_fit(power=4)}, "objective"),
        ({"epochs": 2}, "15 iterations"),
    ],
)
def test_the_checkpoint_of_another_solve_is_refused_and_left_untouched(folder, change, words):
    before = contents(folder)
    with pytest.raises(ValueError, match=f"optcompile-0000000015.*{words}"):
        train(checkpoint=folder, **change)
    assert contents(folder) == before


def test_a_transformation_is_known_by_its_numbers(tmp_path):
    problem = oc.OptimizationProblem(lambda u: (u - 1) ** 2, 0.0, state=None)
    for limit in (1, 2):
        sol = oc.solve(problem, oc.Optax(optax.sgd(0.25)), maxiters=limit, checkpoint=tmp_path, compile=MODE)
    assert sol.u == 0.75
    with pytest.raises(ValueError, match="transformation"):
        oc.solve(problem, oc.Optax(optax.sgd(0.5)), checkpoint=tmp_path, compile=MODE)


def test_damage_to_any_file_is_refused(folder):
    for path, content in contents(folder).items():
        path.write_bytes(content[: len(content) // 2] + b"7" + content[len(content) // 2 :])
        before = contents(folder)
        with pytest.raises(ValueError, match="optcompile-0000000015 is damaged"):
            train(checkpoint=folder)
        assert contents(folder) == before
        path.write_bytes(content)


def test_a_later_format_is_refused(folder):
    (path,) = folder.glob("*/manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(ValueError, match="has format 3"):
        train(checkpoint=folder)


def test_a_full_disk_loses_no_earlier_checkpoint(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(folder)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left") as caught:
        train(checkpoint=folder, checkpoint_every=10)
    assert caught.value.solution.stats.iterations == 20
    assert contents(folder) == before


def test_a_stream_resumes_in_the_order_that_it_would_have_had(tmp_path):
    class Loader:
        def __init__(self, seed):
            self.rng = np.random.default_rng(seed)

        def __iter__(self):
            return ((X[rows], Y[rows]) for rows in np.split(self.rng.permutation(22), [8, 16]))

    def fit(seed=0, **options):
        problem = oc.OptimizationProblem(
            lambda u, p: jnp.mean((p[0] @ u - p[1]) ** 2), np.zeros(3), oc.Stream(Loader(seed))
        )
        return oc.solve(problem, oc.Adam(0.05), **options)

    for limit in ({"maxiters": 2}, {"epochs": 2}, {"epochs": 2}, {"epochs": 4}):
        np.testing.assert_array_equal(numbers(fit(checkpoint=tmp_path, **limit)), numbers(fit(**limit)))
    with pytest.raises(ValueError, match="belongs to a solve with"):
        fit(seed=1, checkpoint=tmp_path)


KILLS = """
import os, signal, sys
import numpy as np, optax, orbax.checkpoint
import optcompile as oc

oc.enable_persistent_cache("cache")

def solve(**options):
    data = oc.Minibatches(np.arange(23.0), 4)
    problem = oc.OptimizationProblem(lambda u, x: ((u - x) ** 2).mean(), 0.0, data)
    sol = oc.solve(problem, oc.Adam(0.1), maxiters=50, history=True, **options)
    return sol.u, sol.stats[:3], sol.history.objective.tolist()

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def die_at(event, path):
    sys.addaudithook(lambda name, args: name == event and str(args[0]).endswith(path) and die())

moments = [
    lambda: {"callback": lambda info: info.iteration == 13 and die()},  # between saves
    lambda: die_at("open", "20.partial/manifest.json"),  # during a save
    lambda: die_at("shutil.rmtree", "10.partial"),  # while an old checkpoint is deleted
]
for moment in moments:  # forking spares the imports, and is safe until JAX has computed something
    if not (child := os.fork()):
        solve(checkpoint="run", checkpoint_every=10, **moment() or {})
        os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    print(*sorted(name.removeprefix("optcompile-00000000") for name in os.listdir("run")))
assert solve(checkpoint="run") == solve()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_a_killed_run_ends_where_an_uninterrupted_one_does(python):
    assert python(KILLS).splitlines() == ["10", "10 20.partial", "10.partial 20 30"]


def test_a_state_that_a_release_has_changed_keeps_all_that_still_has_a_meaning(folder):
    """The checkpoint is rewritten as if by a release whose Adam had other leaves than today's."""
    archive = Archive(folder, Placement.of([]))
    (path,) = archive.checkpoints()
    manifest = archive.manifest(path)
    with jax.enable_x64(True):
        arrays = archive.read(path, manifest.pop("arrays"), {})
    shutil.rmtree(path)
    for names in (arrays, manifest["state"]):
        names["state.solver.obsolete"] = names.pop("state.solver.point.grad")
    del manifest["files"]
    archive.write(15, arrays, manifest)
    np.testing.assert_array_equal(numbers(train(checkpoint=folder)), numbers(train()))


def test_a_users_solver_whose_state_has_changed_is_refused(tmp_path):
    class Counting(oc.Solver):
        def init(self, objective, point):
            return jnp.zeros(size)

        def step(self, objective, point, state):
            return objective.evaluate(point.u + 1), state + 1

    problem, size = oc.OptimizationProblem(lambda u: -u, 0.0), 1
    oc.solve(problem, Counting(), maxiters=1, checkpoint=tmp_path, compile=MODE)
    size = 2
    with pytest.raises(ValueError, match="another structure"):
        oc.solve(problem, Counting(), checkpoint=tmp_path, compile=MODE)


@pytest.mark.parametrize(("upgraded", "recorded"), [(False, True), (True, True), (True, False)])
def test_a_mended_gradient_does_not_resume_the_wrong_one(upgraded, recorded, tmp_path, monkeypatch):
    def solve(grad):
        problem = oc.OptimizationProblem(lambda u: jnp.sum((u - 1) ** 2), np.zeros(2), grad=grad)
        return oc.solve(problem, oc.GradientDescent(0.25), maxiters=3, checkpoint=tmp_path, compile=MODE)

    def wrong(u):
        return 2 * (u - np.array([1, 0.5]))

    if not recorded:
        record = FunctionValues.record
        monkeypatch.setattr(FunctionValues, "record", lambda *args: {"values": record(*args)["values"]})
    first = solve(wrong)
    if upgraded:
        upgrade(monkeypatch)
    for mended in [lambda u: 2 * (u - 1), None][: 1 + recorded]:
        with pytest.raises(ValueError, match="other derivatives" if upgraded else "another objective"):
            solve(mended)
    assert solve(wrong).u.tolist() == first.u.tolist()


@pytest.mark.parametrize("url", ["gs://bucket/run", pathlib.Path("s3://bucket/run")], ids=str)
def test_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"checkpoint=.* is a URL"):
        train(checkpoint=url)
    assert not list(tmp_path.iterdir())


def test_a_donated_start_is_evaluated_before_it_goes(tmp_path):
    for steps, expected in ((1, 0.5), (2, 0.75)):
        u0 = jnp.zeros(2)
        problem = oc.OptimizationProblem(lambda u: jnp.sum((u - 1) ** 2), u0, grad=lambda u: 2 * (u - 1))
        sol = oc.solve(problem, oc.GradientDescent(0.25), maxiters=steps, checkpoint=tmp_path, donate=True)
        assert sol.u.tolist() == [expected] * 2


def descend(f, folder, steps, start=0.0):
    problem = oc.OptimizationProblem(f, start)
    options = {"maxiters": steps, "reltol": 0, "checkpoint": folder, "compile": MODE}
    return oc.solve(problem, oc.GradientDescent(0.25), **options)


def posterior(width, constant=1e6):
    return lambda u: constant + (u - 1) ** 2 + (u / width) ** 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (posterior(10.0), posterior(5.0)),
        (lambda u: (u - 1) ** 2 + jax.nn.relu(u - 7), lambda u: (u - 1) ** 2 + jax.nn.relu(u - 0.75)),
        (oc.blackbox(posterior(10.0)), oc.blackbox(posterior(9.0))),
    ],
    ids=["a prior", "only further on", "a black box"],
)
def test_only_the_same_objective_resumes(first, second, tmp_path):
    descend(first, tmp_path, 1)
    with pytest.raises(ValueError, match="objective"):
        descend(second, tmp_path, 2)
    assert descend(first, tmp_path, 2).stats.iterations == 2


def test_after_an_upgrade_the_trace_may_differ_and_the_values_only_by_rounding(tmp_path, monkeypatch):
    descend(posterior(10.0), tmp_path / "prior", 1)
    times = 1.7e9 + np.linspace(0, 1, 9) ** 2  # whose residuals keep only seven digits
    descend(lambda u: jnp.mean((1.7 * u - times) ** 2) / 4, tmp_path / "times", 1, 1e9)
    upgrade(monkeypatch)
    with pytest.raises(ValueError, match="other values"):
        descend(posterior(9.0), tmp_path / "prior", 2)
    descend(lambda u: jnp.mean((1.7 * u + np.spacing(1.7e9) - times) ** 2) / 4, tmp_path / "times", 2, 1e9)


@pytest.mark.slow
def test_the_same_objective_has_the_same_trace_in_another_process(python, capsys):
    """It holds a callback, closures and containers, whose printed forms have addresses."""
    script = """
        import jax, numpy as np, optcompile as oc
        from optcompile.problem import instance_of
        from optcompile.problem.fingerprint import partial_digest

        def add(total, x):
            return jax.tree_util.Partial(total.func, total.args[0] + x), None

        def f(u):
            bent = jax.checkpoint(jax.nn.relu, policy=lambda *_, **__: True)(u)
            bent = jax.pure_callback(lambda x: x, bent, bent)
            return jax.lax.scan(add, jax.tree_util.Partial(lambda x: x, 0.0), bent)[0]()

        print(partial_digest(instance_of(oc.OptimizationProblem(f, np.zeros(2))).model.traces.roots["f"].key))
    """
    exec(textwrap.dedent(script), {})
    assert python(script) == capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems allow fewer names")
@pytest.mark.parametrize("name", ["run[1]", "a.__lock", os.fsdecode(b"a\\b*?\xff")], ids=ascii)
def test_a_folder_may_have_any_name(name, tmp_path):
    f = posterior(np.inf, 0.0)
    assert [descend(f, tmp_path / name / "run", steps).u for steps in (1, 2)] == [0.5, 0.75]
    assert os.listdir(tmp_path) == [name]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
@pytest.mark.slow
def test_a_failed_write_prints_nothing_beside_its_error(python):
    script = """
        import os, resource, signal, traceback
        import numpy as np, optcompile as oc

        os.dup2(1, 2)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        problem = oc.OptimizationProblem(lambda u: (u**4).sum(), np.random.default_rng(0).random(5000))
        try:
            oc.solve(problem, oc.Adam(), maxiters=1, checkpoint="run", compile="never")
        except OSError as error:
            print(error.errno, "".join(traceback.format_exception(error)).count("Traceback"))
    """
    assert python(script, JAX_PLATFORMS="cpu").split() == [str(errno.EFBIG), "1"]
