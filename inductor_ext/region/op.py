"""The op that stands for one launch in an FX graph."""

import functools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from inductor_ext.options import Options
from inductor_ext.region import codec
from inductor_ext.region.notation import evaluate
from inductor_ext.region.region import Region
from schedules.target import Calibration, Chip, Target, target_for


@dataclass(frozen=True)
class Spec:
    """All that it takes to build a kernel. The wrapper carries it, since on a cache hit no pass runs."""

    region: Region
    chip: Chip
    hints: tuple[int, ...]
    """The sizes that were traced. Their kernel is built ahead of the first launch."""
    options: Options
    strategy: str
    schedule: Any
    """Both were chosen when the graph was planned. They serve the traced sizes, and those close to them."""
    calibration: Calibration | None = None

    @property
    def target(self) -> Target:
        return target_for(self.chip).calibrated(self.calibration)

    @property
    def name(self) -> str:
        return codec.name_of(self.region)


@functools.lru_cache(maxsize=4096)
def dumps(spec: Spec) -> str:
    """One line of JSON."""
    fields = {"region": codec.encode(spec.region), "chip": asdict(spec.chip), "hints": spec.hints}
    fields |= {"options": asdict(spec.options), "strategy": spec.strategy}
    fields["schedule"] = codec.encode(spec.schedule)
    if spec.calibration:
        fields["calibration"] = asdict(spec.calibration)
    return json.dumps(fields, separators=(",", ":"))


@functools.lru_cache(maxsize=4096)
def loads(text: str) -> Spec:
    fields = json.loads(text)
    region, chip = codec.decode(fields["region"]), Chip(**fields["chip"])
    options = Options(**fields["options"])
    calibration = None
    if found := fields.get("calibration"):
        constants, barred = (tuple(map(tuple, found[key])) for key in ("constants", "barred"))
        calibration = Calibration(constants, barred, tuple(found["trusted"]))
    hints, schedule = tuple(fields["hints"]), codec.decode(fields["schedule"])
    return Spec(region, chip, hints, options, fields["strategy"], schedule, calibration)


_library = torch.library.Library("inductor_ext", "DEF")
_library.define("launch(str spec, Tensor[] inputs, SymInt[] sizes) -> Tensor[]")
LAUNCH = torch.ops.inductor_ext.launch.default


@torch.library.register_fake("inductor_ext::launch", lib=_library)
def empty_outputs(spec: str, inputs: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
    """An output that is written in place is a new tensor too, until the op is lowered."""
    region = loads(spec).region
    values = region.bind(sizes)
    return [
        inputs[0].new_empty_strided(
            [evaluate(extent, values) for extent in tensor.shape],
            [evaluate(stride, values) for stride in tensor.strides],
            dtype=tensor.dtype.in_torch,
        )
        for tensor in region.outputs
    ]
