"""What the benchmarks ask of the GPU, apart from time."""

import functools
import platform
import shutil
import subprocess

import torch
import triton
from torch import cuda

from benchmarks.records import ROOT
from schedules.target import targets


@functools.cache
def environment():
    return {
        "device": cuda.get_device_properties(0).name,
        "driver": _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "cuda": torch.version.cuda,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "python": platform.python_version(),
        "commit": _first_line("git", "describe", "--always", "--dirty"),
    }


def _first_line(*command):
    if not shutil.which(command[0]):
        return None
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    return None if done.returncode else done.stdout.partition("\n")[0]


def target_name():
    """None if no target's file describes this GPU."""
    gpu = cuda.get_device_properties(0).name
    return next((name for name, target in targets().items() if target.is_named_in(gpu)), None)


def where(rehearsal):
    return torch.device("cpu" if rehearsal else "cuda")


def synchronize():
    cuda.synchronize()


def give_back_memory():
    """The workers share the GPU's memory."""
    cuda.empty_cache()


def l2_bytes():
    return cuda.get_device_properties(0).L2_cache_size


def peak_bytes(fn, args):
    """The most that one call adds to the memory in use, its results included.

    Requested bytes are counted, because the allocator's rounding depends on what ran before.
    """
    cuda.reset_peak_memory_stats()
    before = cuda.memory_stats()["requested_bytes.all.current"]
    fn(*args)
    return cuda.memory_stats()["requested_bytes.all.peak"] - before
