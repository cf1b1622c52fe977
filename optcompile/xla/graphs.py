"""Loops as CUDA graphs. Otherwise the host drives each loop, and waits for every test of its condition."""

import os
import re
from typing import Any

# They are off until a GPU has passed the tests with them: see `is_sound`.
WANTED = os.environ.get("OPTCOMPILE_CUDA_GRAPHS") == "1"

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


def is_sound(compiled: Any) -> bool:
    """Whether the condition of every loop launches a kernel.

    XLA orders the node that reads a loop's predicate after the commands of its condition, and after nothing
    else (`GpuCommandBuffer::CreateWhile`). If there are none, that node races with whatever sets the flag.
    With jaxlib 0.11.2 on an H200, programs with such loops gave false verdicts or never ended.
    """
    text = compiled.as_text()
    bodies = dict(re.findall(r"^%?([\w.-]+) [^\n]*{\n(.*?)^}", text, re.MULTILINE | re.DOTALL))
    return all(" fusion(" in bodies.get(name, "") for name in re.findall(r"\bcondition=%?([\w.-]+)", text))
