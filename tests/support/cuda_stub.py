"""Build the recording stub of the CUDA driver library, put Triton on it, and read what it was given."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import threading
from dataclasses import dataclass
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from tests.support.stand_in_process import Process

DEVICE_INDEX = 1
"""Not 0, so that a launcher that forgets the index gets another stream."""

_thread = threading.local()


@dataclass(frozen=True)
class DriverLaunch:
    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    attributes: int
    stream: int
    arguments: bytes


class OnDevice(torch.Tensor):
    """CPU memory that says it is on the GPU. The stub never reads it."""

    def get_device(self):
        return DEVICE_INDEX


def process(directory):
    """A process in which `libcuda.so.1` is the stub, built in `directory`."""
    headers = Path(nvidia.__file__).with_name("include")
    library, source = directory / "libcuda.so.1", Path(__file__).with_suffix(".c")
    flags = ["-shared", "-fPIC", f"-I{headers}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["gcc", *flags, source, "-o", library], check=True)
    search_path = os.pathsep.join(filter(None, [str(directory), os.environ.get("LD_LIBRARY_PATH")]))
    return Process(directory / "cache", TRITON_LIBCUDA_PATH=str(directory), LD_LIBRARY_PATH=search_path)


@functools.cache
def activate():
    """Triton's real CUDA driver, with only its questions to torch answered here."""
    driver = nvidia.CudaDriver()
    driver.get_current_device = lambda: DEVICE_INDEX
    driver.get_device_capability = lambda device: (9, 0)
    driver.get_current_stream = lambda device: _thread.stream if device == DEVICE_INDEX else 0
    triton.runtime.driver.set_active(driver)


@contextlib.contextmanager
def on_stream(handle):
    """As in torch, each thread has a current stream of its own."""
    _thread.stream = handle
    try:
        yield
    finally:
        del _thread.stream


def record(launch, ptx):
    """What the driver receives from `launch()`. As on a GPU, the kernel's code gives each argument's size."""
    stub = ctypes.CDLL("libcuda.so.1")

    def read(name, type):
        return type.in_dll(stub, name)

    declared = re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
    found = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?", declared)
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in found]
    read("parameter_bytes", ctypes.c_int * 64)[: len(sizes) + 1] = [*sizes, 0]
    count = read("launch_count", ctypes.c_int)
    count.value = 0
    launch()
    assert count.value == 1, f"{count.value} launches reached the driver"
    return DriverLaunch(
        name=read("launch_name", ctypes.c_char * 256).value.decode(),
        grid=tuple(read("launch_grid", ctypes.c_uint * 3)),
        block=tuple(read("launch_block", ctypes.c_uint * 3)),
        shared_bytes=read("launch_shared_bytes", ctypes.c_uint).value,
        attributes=read("launch_attributes", ctypes.c_uint).value,
        stream=read("launch_stream", ctypes.c_uint64).value,
        arguments=read("launch_arguments", ctypes.c_char * sum(sizes)).raw,
    )
