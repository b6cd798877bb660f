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
    return Resources(ptx, compiled.metadata.shared, _number(r"REG:(\d+)", usage), spill_bytes)


def _number(pattern: str, text: str) -> int:
    [found] = re.findall(pattern, text)
    return int(found)


def _cubin_usage(compiled: Any) -> str:
    cubin = next(path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
