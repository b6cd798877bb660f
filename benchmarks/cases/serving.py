"""Narrow weights, FP8 products, layers of experts, and float32 on tensor cores."""

from inductor_ext.measure import served, served_attention
from inductor_ext.measure.case import Case
from inductor_ext.measure.programs import split_float32

SGLANG_US = {
    (1, 2048, 768, 128, 8): 44.61,
    (1, 4096, 14336, 8, 2): 314.0,
    (64, 2048, 768, 128, 8): 424.0,
    (64, 4096, 14336, 8, 2): 1268.0,
    (2048, 2048, 768, 128, 8): 593.2,
    (2048, 4096, 14336, 8, 2): 5948.0,
}
"""Recorded by NVIDIA on an H100 (aiconfigurator-core, Apache-2.0), in bfloat16 with balanced routing."""


def case(fn, inputs, sizes, *tags):
    return Case(f"{fn.__name__}-{'x'.join(map(str, sizes))}", lambda: fn, inputs(*sizes), tags)


def layer(*sizes):
    """Tokens, the width, an expert's width, the experts, and how many a token has."""
    return case(
        served.layer_of_experts,
        served.experts_inputs,
        sizes,
        "experts-few" if sizes[0] <= 64 else "experts-many",
    )


_DECODING = [(rows, *weight) for rows in (1, 16) for weight in ((14336, 4096), (4096, 14336))]
NARROW = (
    *(
        case(served.fp8_weights, served.fp8_weights_inputs, x, "fp8-weights", "memory-bound")
        for x in _DECODING
    ),
    *(
        case(served.four_bit_weights, served.four_bit_inputs, x, "four-bit", "memory-bound")
        for x in _DECODING
    ),
    case(served.column_packed_weights, served.column_packed_inputs, _DECODING[2], "four-bit", "memory-bound"),
    case(served.table_weights, served.table_inputs, _DECODING[2], "four-bit", "memory-bound"),
    case(
        served_attention.mxfp4_weights,
        served_attention.mxfp4_inputs,
        _DECODING[2],
        "four-bit",
        "memory-bound",
    ),
    *(
        case(served.fp8_product, served.fp8_product_inputs, (rows, 14336, 4096), "fp8-product")
        for rows in (16, 256, 4096)
    ),
    case(served.fast_fp8_product, served.fp8_product_inputs, (4096, 14336, 4096), "fp8-product"),
    split_float32(4096, 4096, 4096),
    split_float32(8192, 8192, 8192),
)
EXPERTS = (
    *(layer(*sizes) for sizes in SGLANG_US),
    case(served.gathered_experts, served.gathered_inputs, (8, 1536, 2048, 128), "gathered"),
)
RECORDED_US = {layer(*sizes).name: us for sizes, us in SGLANG_US.items()}
