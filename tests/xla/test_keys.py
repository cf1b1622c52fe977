"""Cache keys: equal for the same computation and only for it, in memory and on disk."""

import importlib.resources
import itertools
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend import core

import optcompile as oc
from optcompile.core.plan import Plan
from optcompile.problem import instance_of
from optcompile.solving import read_request
from optcompile.xla.digest import _compiler_flags, _source_digest, digest

DATA = np.array([1.0, 2.0], np.float32)
START = np.zeros(2, np.float32)


def key(problem, solver=None):
    instance = instance_of(problem)
    plan = Plan.uninterrupted(instance.model, read_request(instance, solver, {}), "here")
    return plan.key(plan.operands(instance.inputs))


def name(key):
    return digest(key, jax.devices()[:1])


def general(f, **options):
    return oc.OptimizationProblem(f, START, **options)


def fit(**options):
    return oc.LeastSquaresProblem(lambda u: u - DATA, START, **options)


def with_slope(slope):
    f = jax.custom_jvp(lambda u: jnp.sum(u))
    f.defjvp(lambda x, dx: (f(*x), slope * jnp.sum(*dx)))
    return f


def with_constraint(shared):
    a = jnp.ones(2)
    b = a if shared else jnp.ones(2)
    return general(lambda u: u @ a, cons=lambda u: u @ b, lcons=0)


DIFFERENT = [
    lambda: key(general(lambda u: jnp.sum(u**2))),
    lambda: key(general(lambda u: jnp.sum(u**3))),
    lambda: key(general(lambda u: jnp.sum(u**2), sense="max")),
    lambda: key(general(lambda u: jnp.sum(u**2), autodiff="forward")),
    lambda: key(general(lambda u: jnp.sum(u**2), grad=lambda u: 2 * u)),
    lambda: key(general(lambda u: jnp.sum(u**2), grad=lambda u: 3 * u)),
    lambda: key(general(lambda u: jnp.sum(u * 0.0))),
    lambda: key(general(lambda u: jnp.sum(u * -0.0))),
    lambda: key(general(lambda u: u[0] - u[1])),
    lambda: key(general(lambda u: u[1] - u[0])),
    lambda: key(general(jax.jit(lambda u: u @ DATA))),
    lambda: key(general(jax.jit(lambda u: u @ (DATA + 1)))),
    lambda: key(general(with_slope(1.0))),
    lambda: key(general(with_slope(2.0))),
    lambda: key(general(lambda u: jax.lax.scan(lambda c, x: (c * x, None), u[0], u)[0])),
    lambda: key(general(lambda u: jax.lax.scan(lambda c, x: (c * x, None), u[0], u, reverse=True)[0])),
    lambda: key(general(lambda u: jax.nn.softplus(jnp.linalg.solve(jnp.outer(u, u), jnp.sort(u))).sum())),
    lambda: key(general(lambda u: u @ jax.random.normal(jax.random.key(0), (2,)))),
    lambda: key(general(lambda u: jnp.searchsorted(DATA, u, side="left") @ u)),
    lambda: key(general(lambda u: jnp.searchsorted(DATA, u, side="right") @ u)),
    lambda: key(general(lambda u: jax.lax.map(jax.nn.softplus, jnp.interp(u, DATA, DATA)).sum())),
    lambda: key(with_constraint(shared=True), oc.AugmentedLagrangian()),
    lambda: key(with_constraint(shared=False), oc.AugmentedLagrangian()),
    lambda: key(fit()),
    lambda: key(fit(loss="huber")),
    lambda: key(fit(mask=True)),
    lambda: key(fit(), oc.LBFGS(memory=3)),
    lambda: key(fit(), oc.BFGS()),
    lambda: key(fit(), oc.Chain([oc.BFGS(), oc.LBFGS()])),
    lambda: key(fit(), oc.Chain([oc.BFGS(), (oc.LBFGS(), 5)])),
    lambda: key(fit(), oc.Chain([(oc.BFGS(), 5), oc.LBFGS()])),
    lambda: key(fit(), oc.Optax(optax.sgd(0.1))),
    lambda: key(fit(), oc.Optax(optax.sgd(0.2))),
    lambda: key(fit(), oc.MultiStart(oc.Adam(lambda step: 0.1))),
    lambda: key(fit(), oc.MultiStart(oc.Adam(lambda step: 0.2))),
]


def test_a_key_and_its_name_are_equal_only_for_the_same_computation():
    keys, again = ([make() for make in DIFFERENT] for _ in range(2))
    assert keys == again and list(map(name, keys)) == list(map(name, again))
    assert [(i, j) for (i, a), (j, b) in itertools.combinations(enumerate(keys), 2) if a == b] == []
    assert [i for i, x in enumerate(keys) if name(x) is None] == []
    assert len(set(map(name, keys))) == len(keys)


def test_values_and_names_are_no_part_of_a_key():
    first = oc.OptimizationProblem(lambda u, p: u["a"] @ DATA + p, {"a": START}, 1.0)
    second = oc.OptimizationProblem(lambda u, p: u["b"] @ (DATA + 1) + p, {"b": DATA}, 2.0)
    assert key(first, oc.Adam(0.1)) == key(second, oc.Adam(0.2))


def test_what_has_a_meaning_only_in_this_process_has_no_name():
    own = core.Primitive("sin")
    own.def_abstract_eval(lambda x: x)
    for f in (lambda u: own.bind(u).sum(), lambda u: jax.pure_callback(np.sum, u[0], u)):
        assert name(key(general(f), oc.NelderMead())) is None


def test_a_name_follows_the_flags_of_xla_and_the_settings_of_jax(monkeypatch):
    usual = name("key")
    with jax.default_matmul_precision("bfloat16"):
        assert name("key") != usual
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert name("key") != usual


@pytest.mark.parametrize("part", ["_SOURCE", "_installation"])
def test_a_name_follows_our_source_and_the_installation(part, monkeypatch):
    usual = name("key")
    monkeypatch.setattr(f"optcompile.xla.digest.{part}", b"other" if part == "_SOURCE" else lambda: "other")
    assert name("key") != usual


def test_objectives_that_differ_only_in_their_kind_of_random_numbers():
    def draw(partitionable):
        with jax.threefry_partitionable(partitionable):
            return jax.random.uniform(jax.random.key(0), (2,), np.float32)

    for partitionable in (True, False):
        problem = general(lambda u: jnp.sum((u - draw(partitionable)) ** 2))  # noqa: B023
        sol = oc.solve(problem, oc.GradientDescent(0.5), maxiters=1, reltol=0, compile="auto")
        np.testing.assert_allclose(sol.u, draw(partitionable))


def test_our_source_is_read_from_a_zip_archive_too(tmp_path, monkeypatch):
    def source(**modules):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.zip"
        with zipfile.ZipFile(path, "w") as archive:
            for module, text in modules.items():
                archive.writestr(f"optcompile/core/{module}.py", text)
        monkeypatch.setattr(importlib.resources, "files", lambda name: zipfile.Path(path, f"{name}/"))
        return _source_digest()

    assert source(loop="1") == source(loop="1") != source(loop="2")
    monkeypatch.setattr("optcompile.xla.digest._SOURCE", source())
    assert name("key") is None


@pytest.mark.slow
def test_the_flags_are_those_that_xla_has_read(python, monkeypatch):
    script = """
        import os, jax
        from optcompile.xla.digest import _compiler_flags

        jax.devices()
        os.environ["XLA_FLAGS"] = ""
        print(_compiler_flags())
    """
    monkeypatch.setenv("XLA_FLAGS", "")
    assert python(script, XLA_FLAGS="--xla_cpu_enable_fast_math=true").strip() != str(_compiler_flags())
