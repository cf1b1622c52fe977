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

    With jaxlib 0.11.2 on an H200, programs with a loop that only reads a flag gave false verdicts and never
    ended. Such a loop seems to lose its place in a graph's order, and to race with what came before it.
    """
    text = compiled.as_text()
    bodies = dict(re.findall(r"^%?([\w.-]+) [^\n]*{\n(.*?)^}", text, re.MULTILINE | re.DOTALL))
    return all(" fusion(" in bodies.get(name, "") for name in re.findall(r"\bcondition=%?([\w.-]+)", text))
