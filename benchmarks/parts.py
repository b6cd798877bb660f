"""The parts of a run, and the few cases of each that come before all the rest."""

from dataclasses import dataclass, replace

from benchmarks.cases import attention, chains, finetuning, matmuls, pairs, reductions, serving, small
from benchmarks.cases.models import decoding, half_padded, prefill, training, without_each_overlap
from inductor_ext.calibrate import cases as calibration
from inductor_ext.cli.llama import SIZES, Config
from inductor_ext.measure import programs, served
from inductor_ext.measure.case import Case
from inductor_ext.measure.programs import bias_gelu, bias_relu, matmul, reduction


@dataclass(frozen=True)
class Part:
    cases: tuple[Case, ...]
    rehearsed: tuple[Case, ...]
    """Tiny cases for the simulator."""
    first: tuple[str, ...] = ()
    """The names of its most telling cases."""
    models: bool = False
    """Its cases take minutes to compile, where others take seconds."""


FORMS = "forms"
"""The part that goes first: one correctness check of each form of kernel."""

NUMERICS = "numerics"
"""The project's numerical tests, on the device."""

SANITISER = "sanitiser"
"""The Gluon kernels' numerical tests again, under Triton's concurrency sanitiser."""

CALIBRATION = "calibration"
"""The part that has no contenders: it times our own kernels under many schedules, for the cost model."""

MAX_AUTOTUNE = "max-autotune"
"""The other parts' cases again, beside Inductor's max-autotune, as it is and tuned further."""

_TINY = Config(layers=1, width=16, heads=2, kv_heads=1, ffn_width=7, vocabulary=16)
_FEW_LAYERS = replace(SIZES["135m"], layers=6)

PARTS = {
    "unaligned": Part(
        matmuls.UNALIGNED,
        (matmul(bias_relu, 9, 23, 31, "nn"),),
        (
            "bias_gelu_residual-2047x3073x4095-nt-float16",
            "bias_gelu_residual-2048x50257x768-nt-float16",
            "bias_relu-4096x1002x1002-nt-float16",
        ),
    ),
    "aligned": Part(
        matmuls.ALIGNED,
        (matmul(bias_relu, 16, 16, 32),),
        (
            "bias_gelu_residual-4096x4096x4096-nt-float16",
            "scale_silu-512x1536x576-nt-float16",
        ),
    ),
    "llama": Part(
        (prefill("toy", 128), prefill("135m", 512)),
        (prefill("tiny", 4, _TINY),),
        ("llama_toy-prefill-128", "llama_135m-prefill-512"),
        models=True,
    ),
    "decoding": Part(
        (decoding("toy", cached_tokens=128), decoding("135m"), decoding("1b")),
        (decoding("tiny", _TINY, cached_tokens=4),),
        ("llama_toy-decoding", "llama_135m-decoding"),
        models=True,
    ),
    "overlap": Part(
        (*without_each_overlap(decoding("1b")), decoding("8b", cached_tokens=4096)),
        tuple(without_each_overlap(decoding("tiny", _TINY, cached_tokens=4))[:1]),
        models=True,
    ),
    "small": Part(small.CASES, (small.policy(2),)),
    "skinny": Part(
        matmuls.SKINNY,
        (matmul(programs.int8_weights, 1, 16, 32, tags=("skinny", "memory-bound")),),
        ("plain-1x14336x4096-nt-bfloat16", "int8_weights-4x4096x4096-nt-bfloat16"),
    ),
    "tma": Part(matmuls.TMA, (matmuls.gated_layer(16, 16, 32),), ("gated-4096x14336x4096",)),
    "gluon": Part(
        matmuls.GLUON,
        (matmuls.in_gluon(matmul(bias_gelu, 16, 16, 32)),),
        (
            "gluon-pruned-plain-8192x8192x2048-nt-float16",
            "gluon-pruned-bias_gelu-8192x8192x512-nt-float16",
        ),
    ),
    "softmax": Part(
        reductions.sweep(programs.softmax, programs.cross_entropy),
        (reduction(programs.softmax, 4, 64, "on-chip"),),
        ("softmax-32768x4096", "cross_entropy-2048x65536"),
    ),
    "norms": Part(
        reductions.sweep(programs.layer_norm, programs.rms_norm),
        (reduction(programs.rms_norm, 4, 64, "on-chip"),),
        ("rms_norm-32768x4096",),
    ),
    "long-rows": Part(
        reductions.LONG_ROWS, (reduction(programs.row_sum, 2, 512, "long-rows"),), ("softmax-4x4194304",)
    ),
    "attention": Part(attention.CASES, (attention.attention(attention.on_a_cache, 1, 16, 16, 4),)),
    "encoder": Part(
        (half_padded(8, 2048, num_hidden_layers=6),),
        (half_padded(1, 8, num_hidden_layers=1, hidden_size=24, intermediate_size=16),),
        models=True,
    ),
    "pairs": Part(pairs.CASES, (pairs.case(pairs.causal_silu, *[(1, 16, 16)] * 3),)),
    "launches": Part(chains.CHAINS, (chains.chain(chains.matmuls, 1),), ("softmaxes-32",)),
    "llama-1b": Part((prefill("1b", 512), prefill("1b", 2048)), (prefill("tiny", 5, _TINY),), models=True),
    "llama-long": Part((prefill("135m", 2048),), (prefill("tiny", 6, _TINY),), models=True),
    "llama-8b": Part((prefill("8b", 512), prefill("8b", 2048)), (prefill("tiny", 7, _TINY),), models=True),
    "training": Part((training("135m", 1024, _FEW_LAYERS),), (training("tiny", 4, _TINY),), models=True),
    "heads": Part(
        finetuning.HEADS,
        (finetuning.scoring(4, 16, 300), finetuning.head(4, 16, 300, False, chunk_loss=True)),
    ),
    "lora": Part((finetuning.lora("1b", 2048),), (finetuning.lora("tiny", 4, _TINY),), models=True),
    "narrow": Part(
        serving.NARROW,
        (
            serving.case(
                served.four_bit_weights, served.four_bit_inputs, (2, 16, 128), "four-bit", "memory-bound"
            ),
            serving.case(served.fp8_product, served.fp8_product_inputs, (16, 16, 32), "fp8-product"),
            programs.split_float32(16, 16, 32),
        ),
    ),
    "experts": Part(
        serving.EXPERTS, (serving.case(served.layer_of_experts, served.experts_inputs, (4, 16, 16, 4, 2)),)
    ),
    "sums": Part(
        reductions.sweep(programs.row_sum, programs.residual_norm),
        (reduction(programs.residual_norm, 4, 64, "on-chip"),),
    ),
    "norm-backward": Part(
        reductions.sweep(programs.layer_norm_backward),
        (reduction(programs.layer_norm_backward, 4, 64, "on-chip"),),
        ("layer_norm_backward-32768x4096",),
    ),
    CALIBRATION: Part(
        calibration.CASES, calibration.claimed([matmul(programs.plain, 16, 16, 64)]), calibration.SHORT
    ),
}
"""Those that have cases."""

NAMES = (FORMS, NUMERICS, SANITISER, *PARTS, MAX_AUTOTUNE)

_LIKE_ANOTHER = (
    *("skinny", "tma", "norms", "attention", "overlap", "small", "sums", "norm-backward"),
    *("llama-1b", "llama-long", "llama-8b", "heads", "lora", "narrow", "experts", "pairs", "encoder"),
)
REHEARSED = tuple(name for name in NAMES if name not in _LIKE_ANOTHER)
"""Each tiny case costs seconds, so the others are rehearsed only when they are named."""


def cases_of(names, rehearsal):
    return [case for name in names for case in (PARTS[name].rehearsed if rehearsal else PARTS[name].cases)]
