"""The element types of a region, by torch's names."""

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily

from inductor_ext.errors import Unsupported
from schedules.units import ITEM_BYTES

HALVES = ("float16", "bfloat16")


def name_of(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in ITEM_BYTES:
        raise Unsupported(f"{name} is not supported")
    return name


def is_float(dtype: str) -> bool:
    return "float" in dtype


def computed_in(dtype: str) -> str:
    """Between ops, 16-bit floats are held in float32."""
    return "float32" if dtype in HALVES else dtype


def literal(number: float, dtype: str) -> str:
    """The text of a Python number after conversion to a dtype."""
    if dtype == "bool":
        return repr(bool(number))
    if is_float(dtype):
        with unset_fake_temporarily():
            exact = torch.tensor(number, dtype=torch.float64, device="cpu")
            return repr(exact.to(getattr(torch, dtype)).item())
    limits = torch.iinfo(getattr(torch, dtype))
    if not limits.min <= number <= limits.max:
        raise Unsupported(f"{number} does not fit in {dtype}")
    return repr(int(number))
