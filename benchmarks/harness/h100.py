"""An H100 that is not there: XLA compiles for it, and tells what the card would be asked to do.

It needs JAX's CUDA plugin and NVIDIA's compiler, but no driver. Import this before JAX compiles anything.
"""

import dataclasses
import importlib.metadata
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jax.experimental import topologies

from optcompile.core.pass_groups import GROUP
from optcompile.xla.internals import graphs_are_sound

MEMORY = 80 << 30

# The SXM5 card, from NVIDIA's data sheet and the limits of compute capability 9.0.
_CARD: dict[str, Any] = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "device_memory_size": MEMORY,
    "memory_bandwidth": 3_350 * 10**9,
    "l2_cache_size": 50 << 20,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    **{f"registers_per_{unit}_limit": 1 << 16 for unit in ("core", "block")},
    **{f"thread_dim_limit_{axis}": most for axis, most in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{axis}": 2**bits - 1 for axis, bits in zip("xyz", (31, 16, 16), strict=True)},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
    "cub_version": '"3.1.2"',
}

_TOOLKIT = Path(str(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")))
os.environ["PATH"] += os.pathsep + str(_TOOLKIT / "bin")
os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={_TOOLKIT}"

_FIELDS = " ".join(f"{name}: {value}" for name, value in _CARD.items())
_TARGET = f'platform_name: "CUDA" device_description_str: {_CARD["name"]} gpu_device_info {{ {_FIELDS} }}'
(DEVICE,) = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology="1x1x1").devices


@dataclasses.dataclass
class Thunk:
    """XLA's word for a step of a program on a GPU: a kernel, a copy, or a loop or graph of further steps."""

    kind: str
    text: str = ""
    steps: list["Thunk"] = dataclasses.field(default_factory=list)

    def walk(self, into_graphs: bool = True) -> Iterator["Thunk"]:
        for step in self.steps:
            yield step
            if into_graphs or step.kind != "CommandBuffer":
                yield from step.walk(into_graphs)

    @property
    def kernels(self) -> int:
        """Those in loops count once. A call to a library counts as one."""
        return sum(not x.steps and not x.copies_memory for x in self.walk())

    @property
    def copies_memory(self) -> bool:
        return "Copy" in self.kind or "Memcpy" in self.kind

    @property
    def copies(self) -> int:
        return sum(x.copies_memory for x in self.walk())

    @property
    def loops(self) -> list["Thunk"]:
        return [x for x in self.walk() if x.kind == "While"]

    @property
    def host_driven(self) -> int:
        """The loops and branches outside any graph. The host waits for each of their tests."""
        return sum(x.kind in ("While", "Conditional") for x in self.walk(into_graphs=False))


def compile_for_card(lowered: Any, options: Mapping[str, Any]) -> tuple[Thunk, str]:
    """The whole program, and its HLO. Like the library, it does without graphs that would be unsound."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile(compiler_options={**options, "xla_dump_to": folder})
        if options and not graphs_are_sound(compiled):
            return compile_for_card(lowered, {})
        # Some versions write it twice. The longer name is that after the graphs were formed.
        dump = max(Path(folder).glob("*.thunk_sequence*.txt"), key=lambda path: len(path.name))
        return _parsed(dump.read_text()), compiled.as_text()


def passes_in_a_group(hlo: str) -> int:
    """The passes between two tests of the main loop, as XLA knows them. It tests no loop of known length."""
    found = re.search(rf' while\(.*{GROUP}\)?/while".*"known_trip_count":{{"n":"(\d+)"', hlo)
    return int(found[1]) if found else 1


def _parsed(dump: str) -> Thunk:
    """A thunk's steps are indented beneath it."""
    open_thunks = [(-1, Thunk("Program"))]
    for line in re.finditer(r"^( *)\d+: k(\w+)(.*)", dump, re.MULTILINE):
        depth, thunk = len(line[1]), Thunk(line[2], line[3])
        while open_thunks[-1][0] >= depth:
            open_thunks.pop()
        open_thunks[-1][1].steps.append(thunk)
        open_thunks.append((depth, thunk))
    return open_thunks[0][1]
