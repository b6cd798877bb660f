"""What a compiled kernel really uses. This shares nothing with the estimates that chose its schedule."""

import re
import subprocess
from dataclasses import dataclass
from typing import Any

from triton import knobs

from schedules.units import round_up


@dataclass(frozen=True)
class Resources:
    assembly: str
    shared_bytes: int
    registers: int
    spill_bytes: int
    refills_a_stage_in_use: bool = False


def read_resources(compiled: Any) -> Resources:
    if "amdgcn" in compiled.asm:
        text = compiled.asm["amdgcn"]
        registers, spilled = (
            _number(rf"\.{field}:\s*(\d+)", text) for field in ("vgpr_count", "vgpr_spill_count")
        )
        return Resources(text, compiled.metadata.shared, registers, 4 * spilled)
    ptx, usage = compiled.asm["ptx"], _cubin_usage(compiled)
    # Some library functions, such as sin, keep a small array on the stack. That is not a spill.
    declared = sum(round_up(int(size), 8) for size in re.findall(r"__local_depot\d+\[(\d+)\]", ptx))
    spill_bytes = max(_number(r"STACK:(\d+)", usage) - declared, 0)
    return Resources(
        ptx, compiled.metadata.shared, _number(r"REG:(\d+)", usage), spill_bytes, _races(compiled)
    )


def _races(compiled: Any) -> bool:
    """Whether an asynchronous wgmma reads a ring of tiles that has a slot fewer than the loop has stages.

    Triton saves that slot when a tile is also loaded into registers, as if the wgmma had finished.
    """
    text = compiled.asm["ttgir"] if "ttir" in compiled.asm else ""
    if not re.search(r"warp_group_dot_wait.*pendings = [1-9]", text):
        return False
    views = dict(re.findall(r"(%\S+) = ttg.memdesc_(?:index|trans) (%[\w.]+)", text))
    slots = dict(re.findall(r"(%\S+) = ttg.local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x", text))

    def ring(name: str) -> str:
        return ring(views[name]) if name in views else name

    multiplied = {ring(x) for pair in re.findall(r"warp_group_dot (%[\w.]+), (%[\w.]+),", text) for x in pair}
    loaded = {ring(name) for name in re.findall(r"ttg.local_load (%[\w.]+)", text)}
    return any(int(slots[name]) < compiled.metadata.num_stages for name in multiplied & loaded & slots.keys())


def _number(pattern: str, text: str) -> int:
    [found] = re.findall(pattern, text)
    return int(found)


def _cubin_usage(compiled: Any) -> str:
    cubin = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
