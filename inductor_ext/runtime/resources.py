"""What a compiled kernel really uses. This shares nothing with the estimates that chose its schedule."""

import re
import subprocess
from dataclasses import dataclass, field
from typing import Any

from triton import knobs

from inductor_ext.runtime.hazards import fault_of
from inductor_ext.runtime.toolchain import cubin_of, require_intact
from schedules.units import round_up

OUT_OF_TENSOR_MEMORY = "its accumulators do not fit in Blackwell's tensor memory"
_TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class Resources:
    assembly: str = field(repr=False)
    shared_bytes: int
    registers: int
    spill_bytes: int
    fault: str | None = None
    """Why it must not run, although it fits."""


def read_resources(compiled: Any) -> Resources:
    require_intact(compiled)
    if "amdgcn" in compiled.asm:
        text = compiled.asm["amdgcn"]
        registers, spilled = (
            _number(rf"\.{key}:\s*(\d+)", text) for key in ("vgpr_count", "vgpr_spill_count")
        )
        return Resources(text, compiled.metadata.shared, registers, 4 * spilled)
    ptx, usage = compiled.asm["ptx"], _usage(cubin_of(compiled))
    # Some library functions, such as sin, keep a small array on the stack. That is not a spill.
    declared = sum(round_up(int(size), 8) for size in re.findall(r"__local_depot\d+\[(\d+)\]", ptx))
    spill_bytes = max(_number(r"STACK:(\d+)", usage) - declared, 0)
    registers = _number(r"REG:(\d+)", usage)
    fault = fault_of(compiled)
    if (compiled.metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
        fault = OUT_OF_TENSOR_MEMORY
    return Resources(ptx, compiled.metadata.shared, registers, spill_bytes, fault)


def _number(pattern: str, text: str) -> int:
    [found] = re.findall(pattern, text)
    return int(found)


def _usage(cubin: str) -> str:
    command = [knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
