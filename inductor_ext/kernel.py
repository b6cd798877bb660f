"""What Inductor's wrapper calls: one region, launched on a GPU or run in the simulator.

It stands alone because every generated wrapper imports it, and it is all that a cached graph needs.
"""

import functools
from collections.abc import Sequence

import torch

from inductor_ext.codegen import pipeline
from inductor_ext.emit.source import Source
from inductor_ext.region import op
from inductor_ext.region.region import Region
from inductor_ext.runtime.launch import Launcher, Shortcut, device_launch
from inductor_ext.runtime.overlap import kept_apart, must_lie_apart
from inductor_ext.simulate.launch import simulate
from inductor_ext.transforms.specialise import specialise
from inductor_ext.verify.compare import run_verified
from schedules.units import VECTOR_BYTES

_REMEMBERED_LAUNCHES = 4096


class Kernel:
    def __init__(self, spec: str, signals_early: bool = False) -> None:
        """It `signals_early` only where the next launch on its stream is known to be one of ours."""
        self.spec, self.signals_early = op.loads(spec), signals_early
        self._launch_for = functools.lru_cache(_REMEMBERED_LAUNCHES)(self._prepare)
        self._shortcuts: dict[tuple[int, ...], Shortcut] = {}
        self._verified: set[Source] = set()

    def signalling_early(self) -> "Kernel":
        return Kernel(op.dumps(self.spec), signals_early=True)

    def __call__(self, tensors: Sequence[torch.Tensor], sizes: tuple[int, ...]) -> None:
        """`tensors` are the inputs and then the outputs. This runs on every launch, so it does little."""
        if (shortcut := self._shortcuts.get(sizes)) and shortcut(tensors):
            return
        addresses = [tensor.data_ptr() for tensor in tensors]
        aligned = tuple(address % VECTOR_BYTES == 0 for address in addresses)
        launch = self._launch_for(sizes, aligned, tensors[0].get_device())
        if all(aligned) and hasattr(launch, "shortcut") and len(self._shortcuts) < _REMEMBERED_LAUNCHES:
            self._shortcuts[sizes] = launch.shortcut
        launch(tensors, addresses)

    def _prepare(self, sizes: tuple[int, ...], aligned: tuple[bool, ...], device: int) -> Launcher:
        """Pick the variant that is true of these arguments, and build it if it is new."""
        spec = self.spec
        tensors = spec.region.tensors
        # What was traced misaligned is never promised, so that such a graph needs only the one variant.
        flags = [tensor.aligned and aligned[i] for i, tensor in enumerate(tensors)]
        variant = specialise(spec.region, sizes, flags)
        source = pipeline.build(spec, variant, sizes).source
        arguments = variant.arguments(sizes)
        call = source.call(arguments, self.signals_early)
        if call.programs == 0:
            return lambda tensors, addresses: None
        apart = must_lie_apart(spec.region, sizes)
        launch: Launcher = (
            device_launch(source, spec.chip, device, call, apart)
            if device >= 0
            else lambda tensors, addresses: simulate(source, call, tensors, len(spec.region.inputs))
        )
        if spec.options.verify:
            launch = functools.partial(self._verifying, launch, source, variant.region, arguments)
        return kept_apart(launch, spec.region, apart)

    def _verifying(
        self,
        launch: Launcher,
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
