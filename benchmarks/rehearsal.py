"""A stand-in for `torch.cuda`, so that the timing code runs unchanged on a CPU. It measures nothing."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from benchmarks import device
from inductor_ext.report import timing


def _nothing(*args, **kwargs):
    return contextlib.nullcontext()


_CUDA = SimpleNamespace(
    # Everything takes a second, so no figure of a rehearsal can be taken for a result.
    Event=lambda enable_timing: SimpleNamespace(record=_nothing, elapsed_time=lambda end: 1000.0),
    CUDAGraph=lambda: SimpleNamespace(replay=_nothing),
    Stream=_nothing,
    stream=_nothing,
    graph=_nothing,
    synchronize=_nothing,
    get_device_properties=lambda index: SimpleNamespace(name="none (rehearsal)", L2_cache_size=1024),
    reset_peak_memory_stats=_nothing,
    memory_stats=lambda: {"requested_bytes.all.current": 0, "requested_bytes.all.peak": 1},
)


@contextlib.contextmanager
def stand_in_cuda():
    with mock.patch.object(timing, "cuda", _CUDA), mock.patch.object(device, "cuda", _CUDA):
        yield
