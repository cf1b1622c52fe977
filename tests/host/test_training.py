"""Minibatches, model state and streams. Most tests share two programs, which record the batches they see."""

import gc
import itertools
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optcompile as oc

RNG = np.random.default_rng(0)
X = RNG.normal(size=(22, 3))
Y = X @ [1.0, -2.0, 0.5] + 0.1 * RNG.normal(size=22)
BATCHES = [(X[i : i + 8], Y[i : i + 8]) for i in (0, 8, 16)]  # the last is short


def squares(u, batch):
    return jnp.mean((batch[0] @ u - batch[1]) ** 2)


def adam_by_hand(batches, rate=0.05):
    """The unknowns after each batch, from the paper's equations."""
    u, m, v, path = np.zeros(3), 0, 0, []
    for t, (x, y) in enumerate(batches, 1):
        g = 2 * x.T @ (x @ u - y) / len(y)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        u = u - rate * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        path.append(u)
    return path


def streamed(batches, **options):
    return oc.solve(
        oc.OptimizationProblem(squares, np.zeros(3), oc.Stream(batches)), oc.Adam(0.05), **options
    )


def recording(u, rows, seen):
    return (u - rows.mean()) ** 2, jnp.concatenate([seen[len(rows) :], rows])


def order_of(seed, epochs=2):
    """The rows of two epochs over 37 samples, in batches of 5."""
    data = oc.Minibatches(np.arange(37), 5, seed=seed)
    sol = oc.solve(oc.OptimizationProblem(recording, 0.0, data, state=np.full(80, -1)), epochs=epochs)
    assert sol.stats.iterations == 8 * epochs
    return sol.state.reshape(2, 40)


@given(st.integers(0, 2**32 - 1))
def test_each_epoch_holds_every_sample_in_a_new_order(seed):
    first, second = order_of(seed)
    for epoch in (first, second):
        assert sorted(epoch[:37]) == list(range(37))
        assert list(epoch[37:]) == list(epoch[:3])
    assert list(first) != list(second)


def test_the_seed_decides_the_order_and_compiles_nothing(compiles):
    first = order_of(1)
    with compiles(0):
        assert (order_of(1) == first).all()
        assert (order_of(2) != first).any()


def test_unshuffled_minibatches_match_a_plain_optax_loop(x64):
    problem = oc.OptimizationProblem(squares, np.zeros(3), oc.Minibatches((X, Y), 11, shuffle=False))
    epochs = []
    sol = oc.solve(problem, oc.Adam(0.05), epochs=3, history=True, callback=lambda i: epochs.append(i.epoch))
    adam, u, values = optax.adam(0.05), np.zeros(3), []
    state, update = adam.init(u), jax.jit(adam.update)
    for x, y in [(X[:11], Y[:11]), (X[11:], Y[11:])] * 3:
        values.append(np.mean((x @ u - y) ** 2))
        step, state = update(2 * x.T @ (x @ u - y) / 11, state)
        u = u + np.asarray(step)
    np.testing.assert_allclose(sol.u, u, rtol=1e-12)
    np.testing.assert_allclose(sol.history.objective[1:], values, rtol=1e-12)
    assert sol.objective == pytest.approx(np.mean((X[11:] @ u - Y[11:]) ** 2))
    assert epochs == [0, 1, 1, 2, 2, 3]

    fitted = problem.remake(
        p=oc.Minibatches((X, 0 * Y), 11, shuffle=False)
    )  # every batch has a zero gradient
    assert oc.solve(fitted, oc.Adam(0.05), epochs=3, history=True).retcode == oc.ReturnCode.MaxIters


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda p: oc.solve(p, oc.LBFGS()), "deterministic"),
        (lambda p: oc.solve(p, save_best=True), "luckiest"),
        (lambda p: oc.solve(p.remake(p=(X, Y)), epochs=1), "epochs=1 needs"),
        (lambda p: oc.Minibatches((X, Y[1:]), 4), "leading length"),
        (lambda p: oc.Minibatches(X, 0), "batch_size"),
        (lambda p: oc.Stream([]), "empty"),
        (lambda p: oc.Stream(lambda: BATCHES), "call it"),
        (lambda p: streamed(iter(BATCHES), epochs=2), "cannot restart"),
        (
            lambda p: oc.solve(p.remake(p=oc.Stream(BATCHES)), oc.Chain([oc.Adam(), oc.LBFGS()])),
            "Minibatches",
        ),
    ],
)
def test_mistakes_are_refused_before_compiling(attempt, words, compiles):
    problem = oc.OptimizationProblem(squares, np.zeros(3), oc.Minibatches((X, Y), 11))
    with compiles(0), pytest.raises((TypeError, ValueError), match=words):
        attempt(problem)


def test_a_stream_with_a_short_last_batch_makes_every_update():
    seen = []
    sol = streamed(BATCHES, epochs=4, callback=lambda info: seen.append((info.epoch, info.u)))
    np.testing.assert_allclose([u for _, u in seen], adam_by_hand(BATCHES * 4), rtol=1e-12)
    assert [epoch for epoch, _ in seen] == [(i + 1) // 3 for i in range(12)]
    assert sol.objective == pytest.approx(np.mean((X[16:] @ sol.u - Y[16:]) ** 2))
    assert (sol.retcode, sol.stats.iterations) == (oc.ReturnCode.MaxIters, 12)
    assert (streamed(BATCHES, epochs=4).u == sol.u).all()
    assert (streamed(BATCHES, maxiters=7).u == seen[6][1]).all()


def test_a_stream_is_read_boundedly_ahead_and_may_reuse_its_buffers():
    read, leads = [0], []

    def endless():
        x, y = np.empty((8, 3)), np.empty(8)
        for x[:], y[:] in itertools.cycle(BATCHES[:2]):
            read[0] += 1
            yield x, y

    sol = streamed(endless(), maxiters=1000, callback=lambda i: leads.append(read[0] - i.iteration))
    np.testing.assert_allclose(sol.u, adam_by_hand(BATCHES[:2] * 500)[-1], rtol=1e-9)
    assert min(leads[:-1]) > 0 and max(leads) <= 256 and read == [1000]


def test_a_generator_goes_on_where_a_solve_left_it():
    batches = [BATCHES[i % 2] for i in range(9)]
    problem = oc.OptimizationProblem(squares, np.zeros(3), oc.Stream(x for x in batches))
    oc.solve(problem, oc.Adam(0.05), callback=lambda info: info.iteration == 3)
    np.testing.assert_allclose(oc.solve(problem, oc.Adam(0.05)).u, adam_by_hand(batches[3:])[-1])
    with pytest.raises(ValueError, match="cannot restart"):
        oc.solve(problem, oc.Adam(0.05))


def test_an_iterable_that_only_seems_to_restart_is_found_out():
    class Once:
        batches = iter(BATCHES)

        def __iter__(self):
            return self.batches

    with pytest.raises(ValueError, match=r"epoch 2.*cannot restart") as caught:
        streamed(Once(), epochs=2)
    assert caught.value.solution.stats.iterations == 3


@pytest.mark.parametrize("count", [1, 3, 200])
def test_a_failing_stream_hands_over_all_that_came_before(count):
    batches = list(itertools.islice(itertools.cycle(BATCHES[:2]), count))

    def failing():
        yield from batches
        raise OSError("the disk went away")

    with pytest.raises(OSError, match="went away") as caught:
        streamed(failing(), epochs=1)
    np.testing.assert_allclose(caught.value.solution.u, adam_by_hand(batches)[-1], rtol=1e-10)


def test_a_batch_that_is_not_finite_ends_with_the_last_finite_point():
    sol = streamed([*BATCHES[:2], (X[:8], np.full(8, np.nan))], epochs=2)
    assert sol.retcode == oc.ReturnCode.Unstable
    assert np.isfinite([*sol.u, *sol.grad, sol.objective]).all()


def test_flax_statistics_and_keys_go_in_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it can lag behind a new JAX

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(3, momentum=0.5, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    with pytest.raises(TypeError, match=r"nnx\.split.*state="):
        oc.OptimizationProblem(lambda model: model(X).sum(), model)
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, x, rest):
        model = nnx.merge(graph, params, rest, copy=True)
        return jnp.mean((model(x) - 1) ** 2), nnx.split(model, nnx.Param, ...)[2]

    data = oc.Minibatches(X.astype("f4"), 11, shuffle=False)
    sol = oc.solve(oc.OptimizationProblem(loss, params, data, state=rest), oc.Adam(0.1), epochs=1)
    norm, dropout = nnx.merge(graph, sol.u, sol.state).layers
    np.testing.assert_allclose(norm.mean[...], X[:11].mean(0) / 4 + X[11:].mean(0) / 2, atol=1e-6)
    assert np.asarray(dropout.rngs.count[...]) == 2
    assert (np.asarray(norm.bias[...]) > 0.15).all()


@pytest.mark.slow
@pytest.mark.compiled
def test_memory_stays_flat_over_a_million_steps_and_a_thousand_solves():
    problem = oc.OptimizationProblem(squares, np.zeros(3), oc.Minibatches((X, Y), 11, shuffle=False))
    held = []

    def measure(_=None):
        gc.collect()
        held.append((tracemalloc.get_traced_memory()[0], sum(x.nbytes for x in jax.live_arrays())))

    oc.compile(problem, oc.Adam(0.05))
    tracemalloc.start()
    try:
        oc.solve(problem, oc.Adam(0.05), maxiters=10**6, callback=measure, callback_every=500_000)
        for count in (100, 1000):
            for index in range(count):
                oc.solve(problem.remake(u0=np.full(3, float(index))), oc.Adam(0.05), epochs=1)
            measure()
    finally:
        tracemalloc.stop()
    for before, after in (held[:2], held[2:]):
        assert after[0] - before[0] < 100_000 and after[1] == before[1]
