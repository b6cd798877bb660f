"""What the stand-in device was asked to do: launches and allocations, in order."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_ext.region.op import Spec

_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_NOT_ON_THE_DEVICE = ("_local_scalar_dense", "_reinterpret_tensor", "_unsafe_view", "set_")


@dataclass(frozen=True)
class Launch:
    kind: Literal["ours", "triton", "extern"]
    """`triton` is one of Inductor's own kernels, and `extern` an ATen op."""
    name: str
    backward: bool
    cuda_graph: int | None
    """Which CUDA graph would have recorded it."""
    spec: Spec | None


@dataclass
class Recording:
    launches: list[Launch] = field(default_factory=list)
    allocations: list[tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=list)
    """The shape and strides of each buffer."""
    peak_bytes: int = 0
    result: Any = None
    eager: Any = None
    exact: Any = None
    """Eager's result in float64. These three are what `assert_accurate` takes; `stand_in.run` fills them."""


class Recorder(TorchDispatchMode):
    """Entered while a wrapper runs, to see its ATen calls."""

    def __init__(self):
        super().__init__()
        self.recording, self.live_bytes = Recording(), {}
        self.backward, self.cuda_graph = False, None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if op.is_view or name in _NOT_ON_THE_DEVICE:
            return result
        if name.startswith("convolution"):
            # Inductor expects the strides of a GPU without cuDNN, and the CPU may keep channels last.
            result = tree_map_only(torch.Tensor, torch.Tensor.contiguous, result)
        if name not in _ALLOCATIONS:
            self._note("extern", name)
        if not op._schema.is_mutable:
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor):
                    self.allocated(tensor)
        return result

    def kernel(self, kind, name, spec=None):
        """Note a launch, and hide the ATen calls that simulate it."""
        self._note(kind, name, spec)
        return _disable_current_modes()

    def allocated(self, tensor):
        storage, recording = tensor.untyped_storage(), self.recording
        self.live_bytes = {each: size for each, size in self.live_bytes.items() if not each.expired()}
        self.live_bytes[StorageWeakRef(storage)] = storage.nbytes()
        recording.allocations.append((tuple(tensor.shape), tensor.stride()))
        recording.peak_bytes = max(recording.peak_bytes, sum(self.live_bytes.values()))
        return tensor

    def _note(self, kind, name, spec=None):
        self.recording.launches.append(Launch(kind, name, self.backward, self.cuda_graph, spec))


RECORDER = Recorder()


@contextlib.contextmanager
def recording():
    """In the stand-in's process: collects what compiled graphs do. Eager code between them is not seen."""
    RECORDER.recording, RECORDER.live_bytes = Recording(), {}
    try:
        yield RECORDER.recording
    finally:
        RECORDER.recording = Recording()
