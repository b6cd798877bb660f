"""The pointwise ops that regions understand. Adding one is a row of `OPS`.

A row is keyed by ATen's name and gives the op's Triton spelling for each class of dtype that it
supports. `{0}` is the first operand, and `{tl}` the language's namespace. Inductor's decompositions
have already reduced activations and the like to these.
"""

import math
from dataclasses import dataclass
from typing import Literal

from inductor_ext.region.dtypes import BOOL, FLOAT32, DType

MOST_INLINED = 400
"""The `length` of all of a kernel's ops together. A thread may hold 128 elements, each with its own copy
of every function, and the time to compile grows faster than the code."""


@dataclass(frozen=True)
class Op:
    floats: str | None = None
    integers: str | None = None
    booleans: str | None = None
    operands: Literal["result", "promoted", "bool"] = "result"
    """The dtype that the operands are converted to: the result's, their common one, or bool."""
    approximate: str | None = None
    """A faster spelling for float32, whose error a later rounding to 16 bits hides."""
    length: int = 0
    """For a long function of floats: about how many PTX instructions it inlines for each element."""
    result: DType | None = None
    """Its dtype, where that does not follow from the operands'."""

    @property
    def arity(self) -> int:
        text = self.floats or self.integers or self.booleans or ""
        return sum(f"{{{position}}}" in text for position in range(3))

    @property
    def calls_library(self) -> bool:
        return "libdevice." in (self.approximate or self.floats or "")

    def result_dtype(self, operands: DType) -> DType:
        return self.result or (BOOL if self.operands == "promoted" else operands)

    def spelling(self, dtype: DType, approximates: bool = False) -> str | None:
        if approximates and self.approximate and dtype == FLOAT32:
            return self.approximate
        return self.floats if dtype.is_float else self.booleans if dtype == BOOL else self.integers


def _numeric(text: str, booleans: str | None = None) -> Op:
    return Op(text, text, booleans)


def _bitwise(text: str) -> Op:
    return Op(None, text, text)


def _comparison(operator: str) -> Op:
    text = f"{{0}} {operator} {{1}}"
    return Op(text, text, f"{{0}}.to({{tl}}.int8) {operator} {{1}}.to({{tl}}.int8)", "promoted")


def _libdevice(name: str, arity: int = 1, integers: str | None = None, length: int = 0) -> Op:
    return Op(f"libdevice.{name}({', '.join(f'{{{i}}}' for i in range(arity))})", integers, length=length)


def _extremum(name: str, booleans: str) -> Op:
    return Op(f"{{tl}}.{name}({{0}}, {{1}}, tl.PropagateNan.ALL)", f"{{tl}}.{name}({{0}}, {{1}})", booleans)


def _fast_exp(sign: str = "") -> str:
    """Triton's `exp` is the same, with three more instructions for results that are subnormal."""
    return f"{{tl}}.exp2({{0}} * {sign}{math.log2(math.e)})"


def _signs_differ(remainder: str) -> str:
    """Where C's truncating division and torch's flooring one part ways."""
    return f"(({remainder} != 0) & (({remainder} < 0) != ({{1}} < 0)))"


def _floored(remainder: str) -> str:
    return f"{{tl}}.where({_signs_differ(remainder)}, {remainder} + {{1}}, {remainder})"


_MAGNITUDES = tuple(f"{x}_size = {{tl}}.abs({x}.to({{tl}}.int64)).to({{tl}}.uint64)" for x in "ab")
FUNCTIONS = {
    "quotient": (
        *_MAGNITUDES,
        "size = (a_size // b_size).to(a.dtype)",
        "return {tl}.where((a < 0) != (b < 0), -size, size)",
    ),
    "remainder": (
        *_MAGNITUDES,
        "size = (a_size % b_size).to(a.dtype)",
        "return {tl}.where(a < 0, -size, size)",
    ),
}
"""What spellings may call, as functions of `a` and `b`.

These are C's division of integers. Triton's own is wrong for a run of consecutive negative numbers.
"""

_FMOD, _DIV, _MOD = "libdevice.fmod({0}, {1})", "quotient({0}, {1})", "remainder({0}, {1})"
_ROUNDED_DIVISION = "{tl}.div_rn({0}, {1}) if {0}.dtype == {tl}.float32 else {0} / {1}"
_WHERE = "{tl}.where({0}, {1}, {2})"
_SIGN = "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)"
_WIDTH = "{0}.dtype.primitive_bitwidth"
_IN_WIDTH = f"({{1}} >= 0) & ({{1}} < {_WIDTH})"
_RIGHT_SHIFT = (
    f"{{0}} >> {{tl}}.where({_IN_WIDTH}, {{1}}, {_WIDTH} - 1) if {{0}}.dtype.is_int_signed() "
    f"else {{tl}}.where({_IN_WIDTH}, {{0}} >> {{1}}, 0)"
)
"""The choice is of the count where it can be, since that is seldom different for each element."""

OPS: dict[str, Op] = {
    "add": _numeric("{0} + {1}", "{0} | {1}"),
    "sub": _numeric("{0} - {1}"),
    "mul": _numeric("{0} * {1}", "{0} & {1}"),
    "div": Op("{0} / {1}"),
    "fma": Op("{tl}.fma({0}, {1}, {2})", "{0} * {1} + {2}"),
    "neg": Op("{0} * -1.0", "-{0}"),  # Triton's own minus subtracts from zero, and so loses the sign of 0.
    "abs": _numeric("{tl}.abs({0})"),
    "sign": Op(_SIGN, _SIGN, "{0}"),
    "reciprocal": Op("1.0 / {0}"),
    "fmod": _libdevice("fmod", 2, _MOD, length=75),
    "remainder": Op(_floored(_FMOD), _floored(_MOD), length=80),
    "rounded_divide": Op(_ROUNDED_DIVISION),
    "trunc_divide": Op(f"libdevice.trunc({_ROUNDED_DIVISION})", _DIV),
    "floor_divide": Op(
        f"{{tl}}.where({{1}} == 0, {{0}} / {{1}}, "
        f"libdevice.nearbyint(({{0}} - {_FMOD}) / {{1}}) - {_signs_differ(_FMOD)}.to({{0}}.dtype))",
        f"{_DIV} - {_signs_differ(_MOD)}.to({{0}}.dtype)",
        length=85,
    ),
    "maximum": _extremum("maximum", "{0} | {1}"),
    "minimum": _extremum("minimum", "{0} & {1}"),
    "relu": Op("{tl}.maximum({0}, 0.0, tl.PropagateNan.ALL)", "{tl}.where({0} > 0, {0}, 0)"),
    "sigmoid": Op("1.0 / (1.0 + libdevice.exp(-{0}))", approximate=f"1.0 / (1.0 + {_fast_exp('-')})"),
    "where": Op(_WHERE, _WHERE, _WHERE),
    "exp": Op("libdevice.exp({0})", approximate=_fast_exp()),
    "exp2": _libdevice("exp2"),
    "ldexp": Op("libdevice.ldexp({0}, {1}.to({tl}.int32))", length=15),
    "expm1": _libdevice("expm1", length=35),
    "log": Op("{tl}.log({0})", length=40),
    "log2": _libdevice("log2", length=40),
    "log10": _libdevice("log10", length=40),
    "log1p": _libdevice("log1p", length=40),
    "pow": _libdevice("pow", 2, length=115),
    "sqrt": Op("{tl}.sqrt_rn({0}) if {0}.dtype == {tl}.float32 else libdevice.sqrt({0})"),
    "rsqrt": _libdevice("rsqrt"),
    "hypot": _libdevice("hypot", 2, length=20),
    "sin": _libdevice("sin", length=95),
    "cos": _libdevice("cos", length=95),
    "tan": _libdevice("tan", length=95),
    "asin": _libdevice("asin", length=35),
    "acos": _libdevice("acos", length=40),
    "atan": _libdevice("atan", length=30),
    "atan2": _libdevice("atan2", 2, length=50),
    "sinh": _libdevice("sinh", length=40),
    "cosh": _libdevice("cosh", length=25),
    "tanh": _libdevice("tanh", length=25),
    "asinh": _libdevice("asinh", length=60),
    "acosh": _libdevice("acosh", length=90),
    "atanh": _libdevice("atanh", length=55),
    "erf": _libdevice("erf", length=35),
    "erfc": _libdevice("erfc", length=70),
    "erfinv": _libdevice("erfinv", length=45),
    "lgamma": _libdevice("lgamma", length=305),
    "copysign": _libdevice("copysign", 2),
    "floor": _libdevice("floor", integers="{0}"),
    "ceil": _libdevice("ceil", integers="{0}"),
    "trunc": _libdevice("trunc", integers="{0}"),
    "round": _libdevice("nearbyint", integers="{0}"),
    # A uniform number in [0, 1), from a seed and a position.
    "philox": Op(integers="{tl}.rand({0}, {1}.to({tl}.uint32))", length=70, result=FLOAT32),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "gt": _comparison(">"),
    "ge": _comparison(">="),
    "isnan": Op("{0} != {0}", operands="promoted"),
    "isinf": Op('{tl}.abs({0}) == float("inf")', operands="promoted"),
    "signbit": Op("libdevice.signbit({0}) != 0", "{0} < 0", operands="promoted"),
    "logical_and": Op(booleans="{0} & {1}", operands="bool"),
    "logical_or": Op(booleans="{0} | {1}", operands="bool"),
    "logical_xor": Op(booleans="{0} ^ {1}", operands="bool"),
    "logical_not": Op(booleans="~{0}", operands="bool"),
    "bitwise_and": _bitwise("{0} & {1}"),
    "bitwise_or": _bitwise("{0} | {1}"),
    "bitwise_xor": _bitwise("{0} ^ {1}"),
    "bitwise_not": _bitwise("~{0}"),
    "bitwise_left_shift": Op(integers=f"{{tl}}.where({_IN_WIDTH}, {{0}} << {{1}}, 0)"),
    "bitwise_right_shift": Op(integers=_RIGHT_SHIFT),
}

ALIASES = {
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "true_divide": "div",
    "__and__": "bitwise_and",
    "__or__": "bitwise_or",
    "__xor__": "bitwise_xor",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
}
"""Other ATen names for the same rows."""
