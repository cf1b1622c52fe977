"""Many Adam steps on a small network, where a Python loop spends its time in dispatch."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optcompile as oc
from benchmarks.harness.report import Report, Speedup, Target, timing_table
from benchmarks.harness.timing import OURS, Call, Check, Contender, race, ratio, speedup

BATCHES = BATCH_SIZE = 32
EPOCHS = 200
STEPS = EPOCHS * BATCHES
LEARNING_RATE = 1e-3
SPEED_OVER_PYTHON = {4: 6, 32: 3}  # by width
LOSS_AGREEMENT = 0.1  # relative; `float32` rounding grows over thousands of steps

PYTHON_LOOP = "Python loop over a jitted Optax step"
FORI_LOOP = "Hand-written fori_loop"

Layers = list[dict[str, Any]]
Batch = tuple[Any, Any]


def initial_layers(width: int) -> Layers:
    rng = np.random.default_rng(0)
    return [
        {"w": rng.normal(0, inputs**-0.5, (inputs, outputs)).astype("f4"), "b": np.zeros(outputs, "f4")}
        for inputs, outputs in itertools.pairwise([2, width, width, 2])
    ]


def samples() -> Batch:
    x = np.random.default_rng(1).normal(size=(BATCHES * BATCH_SIZE, 2)).astype("f4")
    return x, x**2


def loss(layers: Layers, batch: Batch) -> jax.Array:
    x, y = batch
    for layer in layers[:-1]:
        x = jax.nn.gelu(x @ layer["w"] + layer["b"])
    return jnp.mean((x @ layers[-1]["w"] + layers[-1]["b"] - y) ** 2)


def adam_step(carry: tuple[Layers, Any], batch: Batch) -> tuple[Layers, Any]:
    layers, state = carry
    updates, state = optax.adam(LEARNING_RATE).update(jax.grad(loss)(layers, batch), state)
    return optax.apply_updates(layers, updates), state


def adam_start(layers: Layers) -> tuple[Layers, Any]:
    return layers, optax.adam(LEARNING_RATE).init(layers)


def stacked_batches() -> Batch:
    return jax.tree.map(lambda a: jnp.asarray(a.reshape(BATCHES, BATCH_SIZE, -1)), samples())


def ours(width: int) -> Call:
    data = oc.Minibatches(samples(), BATCH_SIZE, shuffle=False)
    problem = oc.OptimizationProblem(loss, initial_layers(width), data)
    return lambda: oc.solve(problem, oc.Adam(LEARNING_RATE), epochs=EPOCHS, reltol=0, progress=False).u


def python_loop(width: int) -> Call:
    layers, batches = initial_layers(width), list(zip(*stacked_batches(), strict=True))
    start, step = jax.jit(adam_start), jax.jit(adam_step, donate_argnums=0)

    def call() -> Layers:
        carry = start(layers)
        for _ in range(EPOCHS):
            for batch in batches:
                carry = step(carry, batch)
        return jax.device_get(carry[0])

    return call


def fori_loop(width: int) -> Call:
    @jax.jit
    def train(layers: Layers, x: jax.Array, y: jax.Array) -> Layers:
        def step(i: jax.Array, carry: tuple[Layers, Any]) -> tuple[Layers, Any]:
            return adam_step(carry, (x[i % BATCHES], y[i % BATCHES]))

        return jax.lax.fori_loop(0, STEPS, step, adam_start(layers))[0]

    layers, (x, y) = jax.device_put(initial_layers(width)), stacked_batches()
    return lambda: jax.device_get(train(layers, x, y))


def agreement_with(reference: Layers) -> Check:
    full_loss = functools.partial(jax.jit(loss), batch=samples())
    expected = float(full_loss(reference))

    def check(layers: Layers) -> tuple[bool, str]:
        value = float(full_loss(layers))
        return abs(value - expected) <= LOSS_AGREEMENT * expected, f"loss = {value:.5g}"

    return check


def run(only: str) -> Report:
    *_, report = by_width(only)
    return report


def by_width(only: str = "") -> Iterator[Report]:
    """The report, each time that it has grown."""
    report = Report(
        f"An MLP with two hidden layers and GELU learns `y = x^2` by Adam in `float32`: {EPOCHS} epochs of "
        f"{BATCHES} batches of {BATCH_SIZE}, unshuffled, so that every contender takes the same steps. The "
        f"final loss must be within {LOSS_AGREEMENT:.0%} of the hand-written loop's."
    )
    for width, wanted in SPEED_OVER_PYTHON.items():
        shape = f"2-{width}-{width}-2"
        contenders = [
            Contender(OURS, functools.partial(ours, width), units=STEPS),
            Contender(PYTHON_LOOP, functools.partial(python_loop, width), units=STEPS, rounds=3),
            Contender(FORI_LOOP, functools.partial(fori_loop, width), units=STEPS),
        ]
        timings = race(contenders, agreement_with(fori_loop(width)()), only, rounds=7)
        over_python, over_fori = speedup(timings, PYTHON_LOOP), speedup(timings, FORI_LOOP)
        report.tables.append(timing_table(f"MLP {shape}", timings, "Time per step"))
        report.targets += [
            Target(f"Speed over the Python loop, width {width}", over_python, "at least", wanted),
            Target(f"Time over the hand-written loop's, width {width}", ratio(1, over_fori), "at most", 1.3),
        ]
        report.speedups += [
            Speedup(f"train: {shape}, against a Python loop", jax=over_python),
            Speedup(f"train: {shape}, against a fori_loop", jax=over_fori),
        ]
        yield report
