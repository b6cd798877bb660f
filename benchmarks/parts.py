"""The parts of a run, the most telling first. Each is meant to take well under eight minutes on an H100."""

from dataclasses import dataclass, replace

from benchmarks.case import Case
from benchmarks.cases import calibration, chains, matmuls, reductions
from benchmarks.cases.models import decoding, prefill, training
from inductor_ext.report.llama import SIZES, Config


@dataclass(frozen=True)
class Part:
    cases: tuple[Case, ...]
    rehearsed: tuple[Case, ...] = ()
    """Tiny cases for the simulator. Each costs seconds, so one serves all the parts that are like it."""


NUMERICS = "numerics"
"""The part that goes first. It has no cases: it runs the project's numerical tests on the device."""

CALIBRATION = "calibration"
"""The part that has no contenders: it times our own kernels under many schedules, for the cost model."""

SANITISER = "sanitiser"
"""The Gluon kernels' numerical tests again, under Triton's concurrency sanitiser."""

_TINY = Config(layers=1, width=16, heads=2, kv_heads=1, ffn_width=7, vocabulary=16)
_FEW_LAYERS = replace(SIZES["135m"], layers=6)

PARTS = {
    "unaligned": Part(matmuls.UNALIGNED, (matmuls.matmul(matmuls.bias_relu, 9, 23, 31, "nn"),)),
    "aligned": Part(matmuls.ALIGNED, (matmuls.matmul(matmuls.bias_relu, 16, 16, 32),)),
    "llama": Part((prefill("toy", 128), prefill("135m", 512)), (prefill("tiny", 4, _TINY),)),
    "decoding": Part((decoding("135m"), decoding("1b")), (decoding("tiny", _TINY, cached_tokens=4),)),
    "skinny": Part(matmuls.SKINNY),
    "gluon": Part(matmuls.GLUON, (matmuls.in_gluon(matmuls.matmul(matmuls.bias_gelu, 16, 16, 32)),)),
    "softmax": Part(
        reductions.sweep(reductions.softmax, reductions.cross_entropy),
        (reductions.reduction(reductions.softmax, 4, 64, "on-chip"),),
    ),
    "norms": Part(reductions.sweep(reductions.layer_norm, reductions.rms_norm)),
    "long-rows": Part(reductions.LONG_ROWS, (reductions.reduction(reductions.row_sum, 2, 512, "long-rows"),)),
    "launches": Part(chains.CHAINS, (chains.chain(chains.matmuls, 1),)),
    "llama-1b": Part((prefill("1b", 512), prefill("1b", 2048))),
    "llama-long": Part((prefill("135m", 2048),)),
    "llama-8b": Part((prefill("8b", 512), prefill("8b", 2048))),
    "training": Part((training("135m", 1024, _FEW_LAYERS),), (training("tiny", 4, _TINY),)),
    "sums": Part(reductions.sweep(reductions.row_sum, reductions.residual_norm)),
    "norm-backward": Part(reductions.sweep(reductions.layer_norm_backward)),
    CALIBRATION: Part(calibration.CASES, calibration.REHEARSED),
}


def cases_of(names, rehearsal):
    return [case for name in names for case in (PARTS[name].rehearsed if rehearsal else PARTS[name].cases)]
