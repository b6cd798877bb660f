"""Run what a launcher hands the driver: a cubin's PTX goes to the emulator, with the bytes of its arguments.

The driver sees only pointers. So whoever knows a kernel's tensors says so first, in `launching`.
"""

import contextlib
import ctypes
import functools
import threading
from pathlib import Path

import torch

from inductor_ext import kernel
from tests.virtual_gpu import library, streams
from tests.virtual_gpu.cubin import ptx_at
from tests.virtual_gpu.emulator import launch as emulator
from tests.virtual_gpu.emulator.syntax import parse
from tests.virtual_gpu.memory import on_host, span, unobserved
from tests.virtual_gpu.recording import Launch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MODULES = []
"""The PTX of each. A module's handle is its position plus one."""


class _Thread(threading.local):
    spec = None
    """That of the `Kernel` that is being called."""
    reads = writes = blanks = ()


_THREAD = _Thread()


def install():
    library.set_callbacks(_load, _launch, streams.replay)
    call, device_launch = kernel.Kernel.__call__, kernel.device_launch

    def call_with_spec(self, tensors, sizes):
        _THREAD.spec = self.spec
        try:
            call(self, tensors, sizes)
        finally:
            _THREAD.spec = None

    def launch_with_tensors(source, *rest):
        launch = device_launch(source, *rest)
        watched = functools.partial(_launch_ours, launch, source)
        if hasattr(launch, "shortcut"):
            watched.shortcut = functools.partial(_launch_ours, launch.shortcut, source)
        return watched

    kernel.Kernel.__call__, kernel.device_launch = call_with_spec, launch_with_tensors


@contextlib.contextmanager
def launching(reads, writes, blanks=()):
    """Names the tensors of the launch within. `blanks` are outputs that it has to write in full."""
    with unobserved():
        _THREAD.reads, _THREAD.writes = tuple(map(span, reads)), tuple(map(span, writes))
        _THREAD.blanks = [on_host(each).view(_INTEGERS[each.itemsize]) for each in blanks]
    try:
        yield
    finally:
        _THREAD.reads = _THREAD.writes = _THREAD.blanks = ()


def _launch_ours(launch, source, tensors, *addresses):
    count = len(_THREAD.spec.region.inputs)
    inputs, outputs = tensors[:count], tensors[count:]
    blanks = [
        output
        for output, parameter in zip(outputs, source.parameters[count:], strict=False)
        if not (parameter.in_place or any(streams.overlap(span(output), span(each)) for each in inputs))
    ]
    with launching(inputs, outputs, blanks):
        return launch(tensors, *addresses)


def _load(cubin, path, module):
    if path:
        contents = ctypes.create_string_buffer(Path(path.decode()).read_bytes())
        cubin = ctypes.addressof(contents)
    _MODULES.append(ptx_at(cubin))
    module[0] = len(_MODULES)


def _launch(module, name, grid, threads, shared_bytes, dependent, stream, parameters):
    ptx, spec, reads, writes = _MODULES[module - 1], _THREAD.spec, _THREAD.reads, _THREAD.writes
    sizes = _parameter_sizes(ptx)
    arguments = b"".join(ctypes.string_at(parameters[position], size) for position, size in enumerate(sizes))
    if spec:
        launch = Launch("ours", spec.name, stream, reads, writes, spec, dependent=dependent)
        buffers = [*(_buffer(each, False) for each in reads), *(_buffer(each, True) for each in writes)]
        run = functools.partial(_run_ours, spec.name, _THREAD.blanks)
    else:
        launch = Launch("triton", name.decode(), stream, reads, writes)
        buffers = [_buffer(library.device_memory(), True)]
        run = functools.partial(emulator.run, checked_blocks=0)
    request = emulator.Launch(tuple(grid[:3]), threads, shared_bytes, arguments, buffers, dependent)
    streams.submit(launch, functools.partial(run, ptx, request))


@functools.cache
def _parameter_sizes(ptx):
    return [each.size for each in parse(ptx).kernel.parameters]


def _buffer(addresses, writable):
    return emulator.Buffer(addresses.start, len(addresses), writable)


def _run_ours(name, blanks, ptx, request):
    """Returns whether it signalled before it waited.

    An output starts as NaNs, since the allocator may well hand out memory that holds the right answer.
    """
    with unobserved():
        for blank in blanks:
            blank.fill_(-1)
    outcome = emulator.run(ptx, request)
    if hazards := outcome.hazards:
        lines = ptx.splitlines()
        described = (
            f"{each.kind}, at line {each.line}: {' '.join(lines[each.line - 1].split())[:120]}"
            + f" (and line {each.other_line})" * bool(each.other_line)
            for each in hazards
        )
        raise emulator.Fault(f"in {name}, {'; '.join(described)}")
    return outcome.signalled_early
