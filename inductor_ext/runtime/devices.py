"""Ask a GPU for its limits, and find the target to plan for."""

import os
from dataclasses import replace
from typing import Any

import torch

from inductor_ext.errors import Unsupported
from inductor_ext.options import Options
from inductor_ext.runtime import profile
from schedules.target import Chip, Target, UnsupportedChip, target_for, target_named

LOCAL = "local"
"""In place of a target's name: this machine's GPU."""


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
            return gpu_target(device)
        except UnsupportedChip as error:
            raise Unsupported(str(error)) from None
    if device.type == "cpu" and options.simulate:
        return named_target(options.simulate)
    raise Unsupported(
        f"it is on {device.type}" + ", and the option simulate is not set" * (device.type == "cpu")
    )


def gpu_target(device: torch.device) -> Target:
    """With its calibration, if it has one."""
    target = target_for(chip_of(device))
    profile.warn_if_missing()
    if not ((path := profile.path_for(target.chip.name)) and (found := profile.read(path))):
        return target
    return target.calibrated(profile.calibration_in(found, path, profile.machine_with(target.chip.name)))


def named_target(name: str) -> Target:
    """Calibrated if this machine has such a GPU, or if the environment names a profile from elsewhere."""
    if name == LOCAL:
        if not torch.cuda.is_available():
            raise ValueError(f"the target {LOCAL!r} is this machine's GPU, and torch finds none")
        return gpu_target(torch.device("cuda"))
    target, path = target_named(name), profile.place()
    profile.warn_if_missing()
    if not (path and path.exists()):
        return target
    if torch.cuda.is_available() and target.describes(chip_of(torch.device("cuda")).name):
        return target.calibrated(gpu_target(torch.device("cuda")).calibration)
    if path.is_dir():
        named = (x for x in sorted(path.glob("*.json")) if target.describes(x.stem.replace("-", " ")))
        path = next(named, None) if profile.VARIABLE in os.environ else None
    if not (path and (found := profile.read(path))):
        return target
    gpu = found.machine.gpu if target.describes(found.machine.gpu) else name
    wanted = replace(profile.machine_with(gpu), driver=found.machine.driver)
    return target.calibrated(profile.calibration_in(found, path, wanted))
