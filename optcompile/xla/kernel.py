"""Tune a program for its device. What XLA refuses is compiled plainly.

XLA's CPU runtime dispatches each operation of a loop separately, which is most of a small problem's time.
A call tagged as small is emitted whole instead, as one kernel. The tag can abort the process, so it is used
only on versions that were tested, and where every primitive is known to be safe.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

from optcompile.base.arrays import AnyArray, Leaves, PyTree, raw
from optcompile.base.primitives import CUSTOM_RULES
from optcompile.problem.fingerprint import equations
from optcompile.problem.jaxprs import rewritten, without_rule
from optcompile.xla import callbacks
from optcompile.xla.graphs import ONE_GRAPH, is_sound
from optcompile.xla.packing import word_type
from optcompile.xla.placement import Placement
from optcompile.xla.scratch import is_used, overwritten, scratch_for
from optcompile.xla.versions import is_tested

try:
    from jax.experimental.xla_metadata import set_xla_metadata
except ImportError:
    set_xla_metadata = None  # type: ignore[assignment, misc]

_SAFE = frozenset(
    """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bitcast_convert_type
    broadcast_in_dim cbrt ceil clamp closed_call complex concatenate cond conj convert_element_type copy cos
    cosh cumlogsumexp cummax cummin cumprod cumsum custom_jvp_call custom_vjp_call digamma div dot_general
    dynamic_slice dynamic_update_slice eq eq_to erf erf_inv erfc exp exp2 expm1 floor gather ge gt imag
    integer_pow iota is_finite jit le le_to lgamma log log1p logistic lt lt_to max min mul name ne neg
    nextafter not optimization_barrier or pad pow random_bits random_fold_in random_seed random_split
    random_unwrap random_wrap real reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum
    rem reshape rev round rsqrt scan select_n shift_left shift_right_arithmetic shift_right_logical sign
    sin sinh slice split sqrt square squeeze stack stop_gradient sub tan tanh threefry2x32 tile transpose
    unstack while xor
    empty empty2 eval_jaxpr
    """.split()  # noqa: SIM905
)
_PLUMBING = frozenset(
    {"while", "scan", "cond", "jit", "closed_call", "eval_jaxpr", "dynamic_update_slice", "concatenate"}
)
_LARGEST_ARRAY = 1 << 16  # elements; beyond it dispatch is cheap beside the work, which threads can share
_LARGEST_PRODUCT = 1 << 12  # multiplications in a matrix product; beyond it the library's kernels win

_LONGEST_PLAIN_SUM = 1 << 12  # elements; a longer sum is made in blocks, to limit rounding
_NO_LIBRARY = {"xla_cpu_experimental_ynn_fusion_type": ""}
_FRUGAL = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}  # the default keeps more alive


def _fused_options(jaxpr: Any) -> dict[str, Any]:
    skipped = ["cpu-parallel-task-assigner"]  # an operation split among threads would break the kernel up
    if not any(map(_long_sum, equations(jaxpr))):
        skipped.append("tree_reduction_rewriter")  # a kernel runs sums in blocks several times slower
    # Library calls cannot be emitted inside a kernel. Level 1 compiles a third faster, and runs no slower.
    return _NO_LIBRARY | {"xla_backend_optimization_level": 1, "xla_disable_hlo_passes": ",".join(skipped)}


def _large_options(jaxpr: Any) -> dict[str, Any]:
    """The library stores its scalar operands as arrays."""
    return _FRUGAL if any(map(_needs_library, equations(jaxpr))) else _FRUGAL | _NO_LIBRARY


def _needs_library(equation: Any) -> bool:
    name = equation.primitive.name
    return name == "conv_general_dilated" or (name == "dot_general" and not _with_vector(equation))


def _contracted(product: Any) -> int:
    return math.prod(product.invars[0].aval.shape[axis] for axis in product.params["dimension_numbers"][0][0])


def _with_vector(product: Any) -> bool:
    return any(x.aval.size == _contracted(product) for x in product.invars)


def _small_and_safe(equation: Any) -> bool:
    name = equation.primitive.name
    if name == "dot_general":
        limit = _LARGEST_ARRAY if _with_vector(equation) else _LARGEST_PRODUCT
        return equation.outvars[0].aval.size * _contracted(equation) <= limit
    return name in _SAFE and (
        name in _PLUMBING or all(x.aval.size <= _LARGEST_ARRAY for x in equation.outvars)
    )


def _long_sum(equation: Any) -> bool:
    if equation.primitive.name != "reduce_sum":
        return False
    return equation.invars[0].aval.size > _LONGEST_PLAIN_SUM * equation.outvars[0].aval.size


def _drop_precisions(module: Any) -> None:
    """XLA's CPU code never rounds a product's operands, yet jaxlib 0.12 vectorises none that forbids it."""

    def drop(operation: Any) -> Any:
        if operation.name == "stablehlo.dot_general" and "precision_config" in operation.attributes:
            del operation.attributes["precision_config"]
        return ir.WalkResult.ADVANCE

    module.operation.walk(drop)


def _touch(arrays: Sequence[AnyArray]) -> AnyArray:
    """A number that depends on every array. An operand that XLA finds dead in a tagged call aborts it."""
    return sum((jnp.ravel(raw(x))[0] != 0).astype(np.int32) for x in arrays)


class Kernel:
    """`fn(state, *args) -> (state, results, words)`, traced for arguments of given types and devices.

    Args:
        donate: Whether a call consumes the state.
        loose: Whether the state is a list of arrays as they came. Each then reaches the results, and the new
            state may lie otherwise on a mesh.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[PyTree, ...],
        placement: Placement,
        donate: bool,
        loose: bool,
    ) -> None:
        self._args, self._loose, self._platform = args, loose, placement.platform
        self._again = functools.partial(Kernel, args=args, placement=placement, donate=donate, loose=loose)
        self._on_cpu = placement.platform == "cpu" and not placement.sharded
        self._inner = jax.jit(fn)
        self.traced = self._inner.trace(*args)
        self._jaxpr = self.traced.jaxpr
        self._lowered: Any = None  # by `text_key`, for the first compilation
        self._jit: dict[str, Any] = {"donate_argnums": (0,) if donate else (), "keep_unused": True}
        if placement.sharded:
            arrays = None if loose else [x.sharding for x in args[0][1]]
            self._jit["out_shardings"] = (placement.everywhere, arrays), None, placement.everywhere
        self.fused, self._large, self._everywhere = False, False, placement.everywhere
        self.scratch: Leaves = []  # the shapes of a further argument and result, if any
        self.options: dict[str, Any] = ONE_GRAPH if placement.makes_graphs else {}

    def detached(self) -> Callable[[], "Kernel"]:
        """Makes this kernel again, from its jaxpr. Unlike `fn`, that holds no data and reads no global."""
        closed, results = self._jaxpr, self.traced.out_tree
        if any(x.primitive.name in CUSTOM_RULES for x in equations(closed)):
            closed = rewritten(closed, without_rule)

        def program(*args: PyTree) -> PyTree:
            return results.unflatten(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves(args)))

        return functools.partial(self._again, program)

    def try_to_fuse(self) -> None:
        """Ask for one kernel, if there is a loop to gain from it and that is known to be safe."""
        found = list(equations(self._jaxpr))
        tested = set_xla_metadata is not None and is_tested()
        loops = any(x.primitive.name in ("while", "scan") for x in found)
        if self._on_cpu and tested and loops and all(map(_small_and_safe, found)):
            self.fused, self.options = True, _fused_options(self._jaxpr)

    def save_memory(self) -> None:
        """Ask for what suits a large state."""
        if self._on_cpu:
            self.options, self._large = _large_options(self._jaxpr), self._jit["donate_argnums"] != ()

    def run_serially(self) -> None:
        """Ask for what suits many short operations, which would spend their time waiting for threads."""
        if self._on_cpu:
            self.options = _fused_options(self._jaxpr) | _FRUGAL

    def lower(self) -> Any:
        def whole(like: Any, x: AnyArray | None) -> AnyArray:
            return jnp.zeros(like.shape, like.dtype) if x is None else x

        def kernel(state: PyTree, *args: PyTree) -> PyTree:
            *results, words = self._inner(*jax.tree.map(whole, self._args, (state, *args)))
            operands = args if self._loose else (state, args)  # XLA would copy a loose state that is touched
            touched = jnp.asarray(_touch(jax.tree.leaves(operands)), word_type())[None]
            return *results, touched if words is None else jnp.concatenate([words, touched])

        def optcompile_program(*args: PyTree) -> PyTree:
            if not self.fused:
                return self._inner(*args)
            filled = jax.tree.map(lambda x: x if x.size else None, args)  # an empty operand is always dead
            *results, words = jax.jit(kernel)(*filled)
            return *results, set_xla_metadata(words, xla_cpu_small_call="true", inlineable="false")

        def optcompile_program_with_scratch(scratch: Leaves, *args: PyTree) -> PyTree:
            results = self._inner(*args)
            return overwritten(scratch, results[-1]), results

        if self.scratch:
            program = jax.jit(optcompile_program_with_scratch, donate_argnums=(0, 1), keep_unused=True)
            return program.trace(self.scratch, *self._args).lower()
        return jax.jit(optcompile_program, **self._jit).trace(*self._args).lower()

    def text_key(self) -> tuple[Hashable, Sequence[Any]] | None:
        """All that XLA would be given, and the Python callbacks, which the text only numbers.

        None if those may not be left out of a stored program.
        """
        self._lowered = lowered = self.lower()
        text = lowered.as_text()
        key = text, lowered.in_tree, lowered.out_tree, tuple(self.options.items())
        if "callback" not in text:
            return key, ()
        return (key, callbacks.callbacks_of(lowered)) if callbacks.can_be_kept(self._jaxpr) else None

    def compile(self, state: Sequence[Any]) -> Any:
        """With what was asked for, and with `scratch` if the arrays of this new state are long enough."""
        compiled = self._compile_or_fall_back()
        if self._large and (scratch := scratch_for(compiled, state, word_type())):
            self.scratch = [x.update(sharding=self._everywhere) for x in scratch]
            if is_used(scratch, compiled, other := self._compile_or_fall_back()):
                return other
            self.scratch = []
        return compiled

    def _compile_or_fall_back(self) -> Any:
        if self.options:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                compiled = self._compile(self.options)
                if self.options is not ONE_GRAPH or is_sound(compiled):
                    return compiled
        self.fused = False
        return self._compile({})

    def _compile(self, options: dict[str, Any]) -> Any:
        lowered = self._lowered or self.lower()
        self._lowered = None
        if self._platform == "cpu":
            _drop_precisions(lowered.compiler_ir())
        return lowered.compile(compiler_options=options)
