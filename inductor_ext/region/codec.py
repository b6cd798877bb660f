"""Regions as JSON data, and their names."""

import dataclasses
import functools
import hashlib
import json
import typing
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from inductor_ext.region.dtypes import DTYPES, DType
from inductor_ext.region.index import ONE, Within, symbol
from inductor_ext.region.naming import words_for
from inductor_ext.region.notation import parse, spell
from inductor_ext.region.region import Axis, Region, Tensor
from inductor_ext.region.values import Dot, Reduce, Store, Subscript, Swap, Value, fields_of

_RECORDS = {kind.__name__: kind for kind in (Region, Axis, Tensor, Store, Within, *typing.get_args(Value))}
_SPELLED = {"=": parse, "dtype": DTYPES.__getitem__}


def encode(data: object, fields: Callable[[Any], Sequence[Any]] = fields_of) -> Any:
    """A record becomes `{"Load": [fields...]}`, and an expression `{"=": "m * 64 + k"}`."""
    if isinstance(data, sympy.Basic):
        return {"=": spell(data)}
    if isinstance(data, DType):
        return {"dtype": data.name}
    if isinstance(data, tuple):
        return [encode(item, fields) for item in data]
    if dataclasses.is_dataclass(data):
        return {type(data).__name__: [encode(field, fields) for field in fields(data)]}
    return data


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(decode(item) for item in data)
    if isinstance(data, dict):
        [(kind, content)] = data.items()
        return _SPELLED[kind](content) if kind in _SPELLED else _RECORDS[kind](*decode(content))
    return data


@functools.lru_cache(maxsize=4096)
def name_of(region: Region) -> str:
    """Such as `matmul_bias_gelu_5f3a09c1`: what it does, for profiles, and a hash, for telling it apart."""
    digest = hashlib.sha256(json.dumps(encode(region, _hashed_fields)).encode()).hexdigest()
    return "_".join([region.kind, *words_for(region), digest[:8]])


def _hashed_fields(record: Any) -> Sequence[Any]:
    """Users write names into the option `skip`, so what is hashed stays as it was in release 0.1.0."""
    x, fields = record, fields_of(record)
    match record:
        case Region():
            axes = (Axis(symbol("b"), ONE),) * (x.kind == "reduction" and not x.outer) + x.axes
            inputs, outputs = (
                # An invariant region's shapes would count its rows.
                tuple(
                    dataclasses.replace(each, shape=(), strides=()) if x.invariant else each
                    for each in tensors
                )
                for tensors in (x.inputs, x.outputs)
            )
            fields = [x.kind, axes, x.sizes, inputs, outputs, x.values, x.stores, x.exact, x.invariant]
        case Dot():
            fields = [
                x.dtype,
                x.args,
                x.mask,
                x.tf32,
                x.axis,
                x.columns,
                *[x.precision] * (x.promoted or x.split),
            ]
        case Reduce():
            fields = [x.dtype, x.combiner, x.args, x.mask, x.field, x.axis, x.group or 0]
        case Swap():
            fields = [x.dtype, x.args, x.distance]
        case Subscript() if not x.clamped:
            fields = fields[:-1]
        case Store():
            fields = [x.output, x.value, x.address, x.mask, x.subscripts]
    return [each.name if isinstance(each, DType) else each for each in fields]
