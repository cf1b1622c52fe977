"""Passes that run in groups give what a plain loop gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from optcompile.base.context import compiling_for, in_lanes
from optcompile.core.pass_groups import grouped_loop
from optcompile.problem.fingerprint import equations


def collatz(start, padding=1, body=lambda number: number):
    """The steps from `start` to one. Going on beyond that would change them."""

    def step(now):
        number, steps = now
        return body(jnp.where(number % 2, 3 * number + 1, number // 2)), steps + 1

    return grouped_loop(lambda now: now[0] != 1, step, (start, jnp.zeros(padding, int)), is_long=True)[1][0]


def is_grouped(function, *args):
    return any(x.primitive.name == "scan" for x in equations(jax.make_jaxpr(function)(*args)))


STARTS, STEPS = np.int32([1, 2, 3, 4, 6, 8, 16, 27]), [0, 1, 7, 2, 8, 3, 4, 111]


@pytest.mark.parametrize("context", [lambda: compiling_for("gpu"), in_lanes], ids=["gpu", "lanes"])
def test_passes_after_the_end_change_nothing(context):
    with context():
        one = jax.jit(lambda start: collatz(start))
        assert is_grouped(one, STARTS[0])
        assert_array_equal([one(start) for start in STARTS], STEPS)
        assert_array_equal(jax.vmap(one)(STARTS), STEPS)


def printed(number):
    jax.debug.print("{}", number)
    return number


def test_a_pass_that_is_large_or_has_an_effect_never_runs_idle():
    with compiling_for("gpu"):
        assert not is_grouped(lambda start: collatz(start, padding=1 << 17), STARTS[0])
        assert not is_grouped(lambda start: collatz(start, body=printed), STARTS[0])
    with compiling_for("cpu"):
        assert not is_grouped(lambda start: collatz(start), STARTS[0])
