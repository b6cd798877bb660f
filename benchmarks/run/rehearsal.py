"""A stand-in for `torch.cuda`, so that the timing code runs unchanged on a CPU. It measures nothing."""

import contextlib
import threading
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar
from unittest import mock

import torch

from inductor_ext.measure import device, timing, watch
from inductor_ext.measure.bench import Bench

FORMS = ("mma-sync", "row-in-a-warp")
"""Those that are small enough for the simulator."""
_PLANTED_HANG_SECONDS = 1


def _nothing(*args, **kwargs):
    return contextlib.nullcontext()


@contextlib.contextmanager
def stand_in_cuda():
    cuda = SimpleNamespace(
        # Everything takes a second, so no figure of a rehearsal can be taken for a result.
        Event=lambda enable_timing: SimpleNamespace(record=_nothing, elapsed_time=lambda end: 1000.0),
        CUDAGraph=lambda: SimpleNamespace(replay=_nothing),
        Stream=_nothing,
        stream=_nothing,
        graph=_nothing,
        synchronize=_nothing,
        empty_cache=_nothing,
        get_device_properties=lambda index: SimpleNamespace(name="none (rehearsal)", L2_cache_size=1024),
        reset_peak_memory_stats=_nothing,
        memory_stats=lambda: {"requested_bytes.all.current": 0, "requested_bytes.all.peak": 1},
    )
    with mock.patch.object(timing, "cuda", cuda), mock.patch.object(device, "cuda", cuda):
        yield cuda


@dataclass(frozen=True)
class Rehearsal(Bench):
    """Each field is the name of a job whose first kernel is made to go wrong."""

    where: ClassVar = torch.device("cpu")
    options: ClassVar = {"simulate": "h100"}
    environment: ClassVar = {"CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_VEC_ISA_OK": "1"}
    repeats, most_schedules, rounds = 2, 2, 1

    crash: str | None = None
    hang: str | None = None

    @contextlib.contextmanager
    def staged(self, name, link):
        """As on a GPU, a launch that goes wrong returns, and the trouble shows on waiting for the device."""

        def fault():
            raise RuntimeError("CUDA error: an illegal memory access was encountered (planted)")

        def hang():
            with link.within(_PLANTED_HANG_SECONDS):
                threading.Event().wait()

        def launch_wrongly(spec, tensors, launch):
            cuda.synchronize = fault if name == self.crash else hang

        planted = name in (self.crash, self.hang)
        with stand_in_cuda() as cuda, watch.intercepted(launch_wrongly) if planted else _nothing():
            yield
