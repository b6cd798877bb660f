"""What compiled graphs ask of the virtual GPU: launches and allocations, in order."""

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.multiprocessing.reductions import StorageWeakRef

from inductor_ext.kernel import Kernel
from inductor_ext.region.op import Spec


@dataclass(frozen=True)
class Launch:
    kind: Literal["ours", "triton", "extern"]
    """`triton` is any Triton kernel but ours, and `extern` an ATen op."""
    name: str
    stream: int
    reads: tuple[range, ...] = ()
    writes: tuple[range, ...] = ()
    """The addresses of each tensor, from its first element to its last."""
    spec: Spec | None = None
    backward: bool = False
    cuda_graph: int | None = None
    """Which CUDA graph replayed it."""
    dependent: bool = False
    open_before: int = 0
    """How many earlier launches may still be running when it starts."""


@dataclass
class Recording:
    launches: list[Launch] = field(default_factory=list)
    allocations: list[tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=list)
    """The shape and strides of each buffer."""
    peak_bytes: int = 0
    result: Any = None
    eager: Any = None
    exact: Any = None
    """Eager's result in float64. These three are what `assert_accurate` takes; `gpu.run` fills them."""


class _Recorder:
    def __init__(self):
        self.recording = None
        self.live_bytes = {}
        self.backward = None
        """Whether the compiled graph that is running is a backward pass. None outside any."""

    @contextlib.contextmanager
    def in_graph(self, backward):
        outer, self.backward = self.backward, backward
        try:
            yield
        finally:
            self.backward = outer

    @property
    def listens(self):
        return self.recording is not None and self.backward is not None

    def launched(self, launch):
        if self.listens:
            self.recording.launches.append(replace(launch, backward=self.backward))

    def allocated(self, tensor):
        if self.listens:
            storage, recording = tensor.untyped_storage(), self.recording
            self.live_bytes = {each: size for each, size in self.live_bytes.items() if not each.expired()}
            self.live_bytes[StorageWeakRef(storage)] = storage.nbytes()
            recording.allocations.append((tuple(tensor.shape), tensor.stride()))
            recording.peak_bytes = max(recording.peak_bytes, sum(self.live_bytes.values()))
        return tensor


RECORDER = _Recorder()


@contextlib.contextmanager
def recording():
    """Collects what compiled graphs do. Eager code between them is not seen."""
    RECORDER.recording, RECORDER.live_bytes = Recording(), {}
    try:
        yield RECORDER.recording
    finally:
        RECORDER.recording = None


@contextlib.contextmanager
def counting_only():
    """Triton kernels are recorded and do not run, and Inductor's are not compiled. Results are garbage."""

    def note_ours(kernel, tensors, sizes):
        stream = torch.cuda.current_stream().cuda_stream
        RECORDER.launched(Launch("ours", kernel.spec.name, stream, spec=kernel.spec))

    def note_inductors(autotuner, *args, stream, **kwargs):
        RECORDER.launched(Launch("triton", autotuner.fn.__name__, stream))

    with (
        mock.patch.object(Kernel, "__call__", note_ours),
        mock.patch.multiple(CachingAutotuner, run=note_inductors, precompile=lambda *args, **kwargs: None),
    ):
        yield
