"""Functions that kernels call to get to and from narrow numbers, each as its lines.

A chip that cannot convert FP8 holds it as bytes. Either way e4m3 saturates, and e5m2 overflows to infinity.
"""

from inductor_ext.emit import assembly
from inductor_ext.region.dtypes import BFLOAT16, E4M3, E5M2, FLOAT16, DType
from inductor_ext.transforms.packed.planes import Field

FLOAT8_NAMES = {E4M3: ("float8e4nv", "fp8e4nv"), E5M2: ("float8e5", "fp8e5")}
"""Triton's, in a kernel and in its signature."""

FROM_BYTE = {
    E4M3: (
        "byte = x.to({tl}.uint16)",
        "half = ((byte & 0x80) << 8 | (byte & 0x7F) << 7).to({tl}.float16, bitcast=True)",
        'return {tl}.where((byte & 0x7F) == 0x7F, float("nan"), half.to({tl}.float32) * 256.0)',
    ),
    E5M2: ("return (x.to({tl}.uint16) << 8).to({tl}.float16, bitcast=True).to({tl}.float32)",),
}

TO_E5M2 = (
    "saturated = x.to({tl}.float8e5).to({tl}.uint8, bitcast=True)",
    "return (saturated + ({tl}.abs(x) >= 61440.0).to({tl}.uint8)).to({tl}.float8e5, bitcast=True)",
)
"""The instruction stops at the greatest finite number, and infinity is the next code."""


def to_byte(dtype: DType) -> tuple[str, ...]:
    """Round to nearest, ties to even. A subnormal is rounded by an addition whose last place is its unit."""
    fraction_bits, bias, limit = (3, 7, 448.0) if dtype == E4M3 else (2, 15, 65536.0)
    dropped, large = 23 - fraction_bits, 2.0 ** (24 - bias - fraction_bits)
    return (
        f"size = {{tl}}.minimum({{tl}}.abs(x), {limit})",
        "bits = size.to({tl}.int32, bitcast=True)",
        f"rounded = (bits + {2 ** (dropped - 1) - 1} + (bits >> {dropped} & 1)) >> {dropped}",
        f"normal = rounded - {(127 - bias) << fraction_bits}",
        f"subnormal = (size + {large}).to({{tl}}.int32, bitcast=True) & 0x7F",
        f"code = {{tl}}.where(x != x, 0x7F, {{tl}}.where(size < {2.0 ** (1 - bias)}, subnormal, normal))",
        "return (code | x.to({tl}.int32, bitcast=True) >> 24 & 0x80).to({tl}.uint8)",
    )


FROM_CODE = ("return (x.to({tl}.int32) + 0x4B400000).to({tl}.float32, bitcast=True) - 12582912.0",)
"""A short integer becomes the last places of 1.5 * 2^23. Its own conversion runs on a slow unit."""

_UNIT_STEPS = {FLOAT16: (1024, 0x6400), BFLOAT16: (128, 0x4300)}
"""The power of two from which a dtype's last place is 1, and its bits."""


def from_field(field: Field, stored: DType, half: DType) -> tuple[str, ...]:
    """Some bits of an integer become the last places of a power of two, which is then subtracted."""
    (low, bits, signed), (power, its_bits) = field, _UNIT_STEPS[half]
    sign_bit, first = signed << bits - 1, low - low % 16 if low % 16 + bits <= 16 else low
    pick = assembly.pick(low - first, 2**bits - 1, its_bits | sign_bit, of_bytes=stored.bits == 8)
    words = "x" if stored.bits == 8 else f"(x >> {first}).to(tl.int16)"
    return (
        f"raised = {pick.call('tl', words, f'tl.{half}')}",
        f"return raised - tl.full([], {power + sign_bit}, tl.{half})",
    )


PARTS = (
    "high = (x.to({tl}.int32, bitcast=True) & -65536).to({tl}.float32, bitcast=True)",
    "rest = x - high",
    "middle = (rest.to({tl}.int32, bitcast=True) + 32768 & -65536).to({tl}.float32, bitcast=True)",
    "return high.to({tl}.bfloat16), middle.to({tl}.bfloat16), (rest - middle).to({tl}.bfloat16)",
)
"""They add up to x exactly. Triton's own `bf16x6` converts on a slow unit, which then sets the pace."""

DOT_OF_PARTS = (
    "a_high, a_middle, a_low = parts_of(a)",
    "b_high, b_middle, b_low = parts_of(b)",
    "small = {tl}.dot(a_middle, b_middle)",
    *(f"small = {{tl}}.dot(a_{x}, b_{y}, small)" for x, y in (("low", "high"), ("high", "low"))),
    *(f"small = {{tl}}.dot(a_{x}, b_{y}, small)" for x, y in (("middle", "high"), ("high", "middle"))),
    "acc += {tl}.where(small == small, small, 0.0)  # An infinity's lower parts are NaN.",
    "return acc + {tl}.dot(a_high, b_high, max_num_imprecise_acc=a.shape[1])",
)
"""Tensor cores truncate as they add, so the small products, and the large one, start each step from zero."""
