"""Check one target's file with pydantic, against the annotated fields of `records.py`."""

import dataclasses
import difflib
import re
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
)
from pydantic_core import ErrorDetails

from schedules.loading.records import Chip, Instruction, Rates
from schedules.units import ITEM_BYTES

_ARCHITECTURES = {"cuda": (r"\d{2,3}", "90"), "hip": (r"gfx\w+", "gfx942")}
"""For each backend, a pattern and an example."""


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def _model(record: type, *, optional: bool = False) -> Any:
    """A table with a dataclass's fields."""
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(record):
        required = field.default is dataclasses.MISSING and not optional
        fields[field.name] = field.type, ... if required else None
    return create_model(record.__name__, __base__=_Table, **fields)


_ChipFields: Any = _model(Chip)
_InstructionFields: Any = _model(Instruction)
_SomeRates: Any = _model(Rates, optional=True)


class _Chip(_ChipFields):
    @field_validator("arch")
    @classmethod
    def _arch_of_backend(cls, arch: str, info: ValidationInfo) -> str:
        if backend := info.data.get("backend"):
            pattern, example = _ARCHITECTURES[backend]
            if not re.fullmatch(pattern, arch):
                raise ValueError(f"should be an architecture of {backend}, such as {example!r}")
        return arch

    @field_validator("shared_bytes_per_multiprocessor")
    @classmethod
    def _holds_a_block(cls, shared_bytes: int, info: ValidationInfo) -> int:
        if shared_bytes < info.data.get("shared_bytes_per_block", 0):
            raise ValueError("should be at least shared_bytes_per_block")
        return shared_bytes


class _Instruction(_InstructionFields):
    @field_validator("dtypes")
    @classmethod
    def _known_dtypes(cls, dtypes: tuple[str, ...]) -> tuple[str, ...]:
        known = (*ITEM_BYTES, "tf32")
        if not dtypes or not set(dtypes) <= set(known):
            raise ValueError(f"should list some of {', '.join(known)}")
        return dtypes


class _File(_Table):
    borrows: str | None = None
    chip: _Chip
    instructions: Annotated[list[_Instruction], Field(min_length=1)]
    rates: _SomeRates = None
    fitted: _SomeRates = None


_KEYS = sorted({key for model in (_File, _Chip, _Instruction, _SomeRates) for key in model.model_fields})


def problems_in(table: dict[str, Any], model: Any = _File) -> list[str]:
    """A line for each wrong key. Whether the rates are complete depends on what the file borrows."""
    try:
        model.model_validate(table)
    except ValidationError as error:
        return [_described(each) for each in error.errors()]
    return []


def problems_in_rates(rates: dict[str, float]) -> list[str]:
    return problems_in(rates, _SomeRates)


def _described(error: ErrorDetails) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])[1:]
    if error["type"] == "missing":
        return f"{path}: is missing"
    if error["type"] == "extra_forbidden":
        key = str(error["loc"][-1])
        if key in _KEYS:
            return f"{path}: belongs in another table"
        hints = (f"; did you mean {near}?" for near in difflib.get_close_matches(key, _KEYS, n=1))
        return f"{path}: is not a known key{''.join(hints)}"
    reason = error["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return f"{path}: {reason}, not {error['input']!r}"
