"""What is done for a GPU or a TPU, as far as any machine can check it. `make gpu-compile` checks more."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optcompile as oc
from optcompile.base.context import compiling_for
from optcompile.base.hints import when
from optcompile.xla import internals
from optcompile.xla.placement import Placement

pytestmark = pytest.mark.compiled

MATRIX = np.ones((64, 37), np.float32)


def loss(u, rows):
    return jnp.sum(jnp.tanh(rows @ u))


def precisions(text):
    """Of the products with the user's matrix, whose shape no other has."""
    products = [x for x in re.findall(r"dot_general.*", text) if re.search(r"<(64|32)x37xf32>", x)]
    return {"HIGHEST" in x for x in products}


def on_gpu(problem, solver):
    return precisions(oc.compile(problem, solver, maxiters=1).export(["cuda"]).mlir_module())


@pytest.mark.slow
def test_products_are_exact_unless_the_user_chose_or_trains_on_minibatches():
    start, descent = MATRIX[0], oc.GradientDescent(0.1)
    assert on_gpu(oc.OptimizationProblem(loss, start, MATRIX), descent) == {True}
    assert on_gpu(oc.OptimizationProblem(loss, start, oc.Minibatches(MATRIX, 32)), descent) == {False}
    with jax.default_matmul_precision("bfloat16"):
        rounded = oc.OptimizationProblem(loss, start, MATRIX)
    assert on_gpu(rounded, descent) == {False}


def test_under_jit_a_cpu_is_spared_the_request():
    problem = oc.OptimizationProblem(loss, MATRIX[0], MATRIX)
    traced = jax.jit(lambda p: oc.solve(problem.remake(p=p), oc.GradientDescent(0.1)).u).trace(MATRIX)
    found = [precisions(traced.lower(lowering_platforms=(x,)).as_text()) for x in ("cpu", "tpu")]
    assert found == [{False}, {True}]


def test_under_jit_a_product_within_shard_map_is_left_alone():
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    total = jax.shard_map(
        lambda u, rows: jax.lax.psum(jnp.sum(rows @ u), "x"),
        mesh=mesh,
        in_specs=(jax.P(), jax.P("x")),
        out_specs=jax.P(),
    )
    problem = oc.OptimizationProblem(total, MATRIX[0], MATRIX)
    step = jax.jit(lambda p: oc.solve(problem.remake(p=p), oc.GradientDescent(1 / 64), maxiters=1).u)
    np.testing.assert_allclose(step(MATRIX), 0, atol=1e-6)


def test_a_tpu_refuses_float64(monkeypatch, compiles):
    problem = oc.OptimizationProblem(lambda u: (u - 1.25) ** 4, jnp.zeros(()), dtype=np.float64)
    monkeypatch.setattr(Placement, "platform", "tpu")
    with compiles(0), pytest.raises(ValueError, match=r"float64, which a TPU lacks.*dtype=np.float32"):
        oc.solve(problem, oc.GradientDescent(0.1))
    assert oc.solve(problem.remake(dtype=np.float32), oc.GradientDescent(0.1), maxiters=1).u == 0.78125


def test_options_that_xla_refuses_are_dropped(monkeypatch):
    monkeypatch.setattr(Placement, "makes_graphs", True)
    monkeypatch.setattr(internals, "can_fuse", lambda: False)
    monkeypatch.setitem(internals.ONE_GRAPH, "xla_gpu_enable_command_buffer", "NO_SUCH_COMMAND")
    attempts, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self, **x: attempts.append(x) or compile_(self, **x)
    )
    sol = oc.solve(oc.OptimizationProblem(lambda u: (u - 2.75) ** 2, 0.0), oc.GradientDescent(0.5))
    assert sol.u == 2.75 and [x["compiler_options"] for x in attempts] == [internals.ONE_GRAPH, {}]


def test_a_loop_that_only_reads_a_flag_is_kept_out_of_graphs():
    def halving(going):
        def loop(x):
            return jax.lax.while_loop(going, lambda c: (c[1] > 2, c[1] / 2), (x > 1, x))[1]

        return jax.jit(loop).lower(np.float32(9)).compile()

    assert internals.graphs_are_sound(halving(lambda c: c[0] & (c[1] > 3)))
    assert not internals.graphs_are_sound(halving(lambda c: c[0]))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_branch_runs_once_or_not_at_all_in_the_form_for_each_device(platform):
    with compiling_for(platform):
        doubled = jax.jit(lambda x: when(x > 0, lambda y: 2 * y, x)).lower(np.float32(0)).compile()
    assert [doubled(np.float32(x)) for x in (3, -3)] == [6, -3]
    assert platform == "cpu" or internals.graphs_are_sound(doubled)
