"""Ask a GPU for its limits, and find the target to plan for."""

from typing import Any

import torch

from inductor_ext.errors import Unsupported
from inductor_ext.options import Options
from schedules.target import Chip, Target, UnsupportedChip, target_for, target_named


def chip_of(device: torch.device) -> Chip:
    properties: Any = torch.cuda.get_device_properties(device)
    amd = torch.version.hip is not None
    return Chip(
        name=properties.name,
        backend="hip" if amd else "cuda",
        arch=properties.gcnArchName.split(":")[0] if amd else f"{properties.major}{properties.minor}",
        multiprocessors=properties.multi_processor_count,
        warp_size=properties.warp_size,
        shared_bytes_per_block=(
            properties.shared_memory_per_block if amd else properties.shared_memory_per_block_optin
        ),
        shared_bytes_per_multiprocessor=(
            properties.shared_memory_per_block if amd else properties.shared_memory_per_multiprocessor
        ),
        registers_per_multiprocessor=properties.regs_per_multiprocessor,
        threads_per_multiprocessor=properties.max_threads_per_multi_processor,
        l2_bytes=properties.L2_cache_size,
    )


def device_target(device: torch.device, options: Options) -> Target:
    if device.type == "cuda":
        try:
            return target_for(chip_of(device))
        except UnsupportedChip as error:
            raise Unsupported(str(error)) from None
    if device.type == "cpu" and options.simulate:
        return target_named(options.simulate)
    raise Unsupported(
        f"it is on {device.type}" + ", and the option simulate is not set" * (device.type == "cpu")
    )
