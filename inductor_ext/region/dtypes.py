"""The element types of a region."""

from dataclasses import dataclass

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from inductor_ext.errors import Unsupported
from schedules.units import VECTOR_BYTES, ceil_div


@dataclass(frozen=True)
class DType:
    name: str
    """As torch and `schedules` call it."""
    bits: int
    """In memory."""
    is_float: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def in_torch(self) -> torch.dtype:
        return getattr(torch, self.name)

    @property
    def vector(self) -> int:
        """How many elements the widest load of a thread holds."""
        return 8 * VECTOR_BYTES // self.bits

    def bytes(self, elements: int = 1) -> int:
        return ceil_div(elements * self.bits, 8)

    @property
    def computed_in(self) -> "DType":
        """Between ops, narrow floats are held in float32."""
        return FLOAT32 if self.is_float and self.bits < 32 else self

    def literal(self, number: float) -> str:
        """The text of a Python number after conversion to this type."""
        if self == BOOL:
            return repr(bool(number))
        if self.is_float:
            with unset_fake_temporarily():
                return repr(torch.tensor(number, dtype=torch.float64, device="cpu").to(self.in_torch).item())
        limits = torch.iinfo(self.in_torch)
        if not limits.min <= number <= limits.max:
            raise Unsupported(f"{number} does not fit in {self}")
        return repr(int(number))


BOOL, UINT8 = DType("bool", 8), DType("uint8", 8)
INT8, INT16, INT32, INT64 = (DType(f"int{bits}", bits) for bits in (8, 16, 32, 64))
FLOAT16, FLOAT32, FLOAT64 = (DType(f"float{bits}", bits, is_float=True) for bits in (16, 32, 64))
BFLOAT16 = DType("bfloat16", 16, is_float=True)
HALVES = (FLOAT16, BFLOAT16)
E4M3, E5M2 = FLOAT8S = tuple(DType(f"float8_{name}", 8, is_float=True) for name in ("e4m3fn", "e5m2"))
NARROW_FLOATS = (*FLOAT8S, *HALVES)

DTYPES = {x.name: x for x in (BOOL, UINT8, INT8, INT16, INT32, INT64, *NARROW_FLOATS, FLOAT32, FLOAT64)}


def dtype_of(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise Unsupported(f"{name} is not supported")
    return DTYPES[name]
