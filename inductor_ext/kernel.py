"""What Inductor's wrapper calls: one region, launched on a GPU or run in the simulator."""

import functools
from collections.abc import Sequence

import torch

from inductor_ext import pipeline
from inductor_ext.emit.source import Source
from inductor_ext.region import op
from inductor_ext.region.region import Region
from inductor_ext.runtime.launch import Launch, device_launch
from inductor_ext.runtime.overlap import kept_apart
from inductor_ext.simulate.launch import simulate
from inductor_ext.transforms.specialise import specialise
from inductor_ext.verify.compare import run_verified
from schedules.units import VECTOR_BYTES

_REMEMBERED_LAUNCHES = 4096
_address = torch.Tensor.data_ptr


class Kernel:
    def __init__(self, spec: str) -> None:
        self.spec = op.loads(spec)
        self._launch_for = functools.lru_cache(_REMEMBERED_LAUNCHES)(self._prepare)
        self._verified: set[Source] = set()

    def __call__(self, tensors: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> None:
        """`tensors` are the inputs and then the outputs. This runs on every launch, so it does little."""
        addresses = [*map(_address, tensors)]
        bits = 0
        for address in addresses:
            bits |= address
        aligned = tuple(address % VECTOR_BYTES == 0 for address in addresses) if bits % VECTOR_BYTES else None
        self._launch_for(sizes, aligned, tensors[0].get_device())(tensors, addresses)

    def _prepare(self, sizes: tuple[int, ...], aligned: tuple[bool, ...] | None, device: int) -> Launch:
        """Pick the variant that is true of these arguments, and build it if it is new."""
        spec = self.spec
        tensors = spec.region.tensors
        # What was traced misaligned is never promised, so that such a graph needs only the one variant.
        flags = [tensor.aligned and (aligned is None or aligned[i]) for i, tensor in enumerate(tensors)]
        variant = specialise(spec.region, sizes, flags)
        source = pipeline.build(spec, variant, sizes).source
        arguments = variant.arguments(sizes)
        call = source.call(arguments)
        if call.programs == 0:
            return lambda tensors, addresses: None
        launch: Launch = (
            device_launch(source, spec.chip, device, call)
            if device >= 0
            else lambda tensors, addresses: simulate(source, call, tensors, len(spec.region.inputs))
        )
        if spec.options.verify:
            launch = functools.partial(self._verifying, launch, source, variant.region, arguments)
        return kept_apart(launch, spec.region, sizes)

    def _verifying(
        self,
        launch: Launch,
        source: Source,
        region: Region,
        sizes: tuple[int, ...],
        tensors: Sequence[torch.Tensor],
        addresses: Sequence[int],
    ) -> None:
        """Nothing can be read back while a CUDA graph is recorded, but the warm-up before that is checked."""
        if source in self._verified or (tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            launch(tensors, addresses)
        else:
            run_verified(self.spec.name, region, lambda: launch(tensors, addresses), tensors, sizes)
            self._verified.add(source)
