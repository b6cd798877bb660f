"""What a job asks of the GPU, apart from time."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import cuda


def name() -> str:
    return cuda.get_device_properties(0).name


def synchronize() -> None:
    cuda.synchronize()


def give_back_memory() -> None:
    """The workers share the GPU's memory."""
    cuda.empty_cache()


def l2_bytes() -> int:
    return cuda.get_device_properties(0).L2_cache_size


def peak_bytes(fn: Callable[..., Any], args: Sequence[Any]) -> int:
    """The most that one call adds to the memory in use, its results included.

    Requested bytes are counted, because the allocator's rounding depends on what ran before.
    """
    cuda.reset_peak_memory_stats()
    before = cuda.memory_stats()["requested_bytes.all.current"]
    fn(*args)
    return cuda.memory_stats()["requested_bytes.all.peak"] - before
