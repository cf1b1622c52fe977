"""All that we use of JAX and XLA that they do not promise. After an upgrade of either, look here first."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jaxlib
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr
from jax.extend.mlir import ir
from jax.stages import Compiled, Lowered

from optcompile.problem.fingerprint import equations

try:
    from jax.experimental.xla_metadata import set_xla_metadata
except ImportError:
    set_xla_metadata = None  # type: ignore[assignment, misc]

# What could abort the process is used only on these versions of jaxlib. To add one, list it here and run all
# tests on it: `tests/xla/test_kernel.py` has the hard cases.
TESTED_VERSIONS = frozenset({"0.10.2", "0.11.2", "0.12.1", "0.12.2"})


def is_tested() -> bool:
    return jaxlib.__version__ in TESTED_VERSIONS


# The CPU

# The primitives that XLA is known to emit within one kernel.
FUSABLE = frozenset(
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

NO_LIBRARY = {"xla_cpu_experimental_ynn_fusion_type": ""}
LEAST_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def can_fuse() -> bool:
    return set_xla_metadata is not None and is_tested()


def as_one_kernel(result: Array) -> Array:
    """Tag the call that gave this result, so that XLA emits it whole."""
    return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")


def serial_options(sums_in_blocks: bool) -> dict[str, Any]:
    """A library call, or an operation that is split among threads, would break a kernel up."""
    skipped = ["cpu-parallel-task-assigner"]
    if not sums_in_blocks:  # a kernel runs those several times slower
        skipped.append("tree_reduction_rewriter")
    # Level 1 compiles a third faster, and runs no slower.
    return NO_LIBRARY | {"xla_backend_optimization_level": 1, "xla_disable_hlo_passes": ",".join(skipped)}


def drop_precisions(lowered: Lowered) -> None:
    """XLA's CPU code never rounds a product's operands, yet jaxlib 0.12 vectorises none that forbids it."""

    def drop(operation: ir.Operation) -> ir.WalkResult:
        if operation.name == "stablehlo.dot_general" and "precision_config" in operation.attributes:
            del operation.attributes["precision_config"]
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    module.operation.walk(drop)


@functools.cache
def synchronous_cpu() -> jax.Device:
    """It runs programs in the calling thread. It has a client of its own, since JAX's setting is global."""
    from jaxlib import xla_client

    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.local_devices()[0]


# Loops as CUDA graphs. Otherwise the host drives each loop, and waits for every test of its condition.

# They are off until a GPU has passed the tests with them: see `graphs_are_sound`.
GRAPHS_WANTED = os.environ.get("OPTCOMPILE_CUDA_GRAPHS") == "1"

ONE_GRAPH = {
    # XLA's own list lacks WHILE.
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
    ),
    # On jaxlib 0.11 a whole loop counts as one command.
    "xla_gpu_graph_min_graph_size": 1,
    # This pass has the host work out where a `scan` slices its inputs, which keeps all loops around it out.
    "xla_disable_hlo_passes": "dynamic-slice-annotator",
}


def graphs_are_sound(compiled: Compiled) -> bool:
    """Whether the condition of every loop launches a kernel.

    XLA orders the node that reads a loop's predicate after the commands of its condition, and after nothing
    else (`GpuCommandBuffer::CreateWhile`). If there are none, that node races with whatever sets the flag.
    With jaxlib 0.11.2 on an H200, programs with such loops gave false verdicts or never ended.
    """
    text: Any = compiled.as_text()
    bodies = dict(re.findall(r"^%?([\w.-]+) [^\n]*{\n(.*?)^}", text, re.MULTILINE | re.DOTALL))
    return all(" fusion(" in bodies.get(name, "") for name in re.findall(r"\bcondition=%?([\w.-]+)", text))


# Executables on disk
#
# Equinox's checks, which Diffrax has, are Python callbacks. Those do not pickle, and an executable calls them
# by their numbers. So it is stored without them, and gets those of a new lowering with the same text.

CACHE_HIT = "/cache_hits"  # this and the next end the names of events in JAX's own persistent cache
CACHE_MISS = "/cache_misses"


def reattachable_callbacks(jaxpr: ClosedJaxpr, lowered: Lowered) -> Sequence[Any] | None:
    """The program's callbacks, if they are all Equinox's."""
    callbacks = [x.params.get("callback") for x in equations(jaxpr) if "callback" in x.primitive.name]
    modules = [getattr(getattr(x, "callback_func", None), "__module__", None) for x in callbacks]
    if is_tested() and modules and all(str(module).startswith("equinox.") for module in modules):
        return lowered._lowering.compile_args["host_callbacks"]
    return None


def serialize(compiled: Compiled, calls_back: bool) -> tuple[Any, ...] | None:
    """Something to pickle; or None for a GPU's calls to LAPACK, which work only after a lowering."""
    from jax.experimental import serialize_executable

    with _without_callbacks(compiled) if calls_back else contextlib.nullcontext():
        serialized = serialize_executable.serialize(compiled)
    return None if b"hybrid_" in serialized[0] else serialized


def deserialize(
    serialized: tuple[Any, ...], devices: Sequence[jax.Device], callbacks: Sequence[Any]
) -> Compiled:
    from jax.experimental.serialize_executable import deserialize_and_load

    code, arguments, results = serialized
    if b"lapack_" in code:  # JAX finds LAPACK when it lowers a call to it; without that, XLA crashes
        one = jax.ShapeDtypeStruct((1, 1), np.float32)
        jax.jit(jax.lax.linalg.cholesky).trace(one).lower(lowering_platforms=("cpu",))
    client: Any = _ClientWithCallbacks(devices[0].client, callbacks) if callbacks else devices[0].client
    return deserialize_and_load(code, arguments, results, client, devices)


@contextlib.contextmanager
def _without_callbacks(compiled: Any) -> Iterator[None]:
    unloaded = compiled._executable._unloaded_executable
    callbacks = unloaded.host_callbacks
    unloaded.host_callbacks = [None] * len(callbacks)
    try:
        yield
    finally:
        unloaded.host_callbacks = callbacks


class _ClientWithCallbacks:
    """Stands for a client, and gives these callbacks to the executable that it loads."""

    def __init__(self, client: Any, callbacks: Sequence[Any]) -> None:
        self._client = client
        self._callbacks = callbacks

    def __eq__(self, other: object) -> bool:
        return other is self._client

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def deserialize_executable(self, serialized: bytes, executable_devices: Any) -> Any:
        return self._client.deserialize_executable(serialized, executable_devices, None, self._callbacks)
