"""Regions and schedules as JSON data, and the names of regions."""

import dataclasses
import functools
import hashlib
import json
import pkgutil
import typing
from typing import Any

import sympy

from inductor_ext.region.dtypes import DTYPES, DType
from inductor_ext.region.index import Within
from inductor_ext.region.naming import words_for
from inductor_ext.region.notation import parse, spell
from inductor_ext.region.region import Axis, Region, Tensor
from inductor_ext.region.values import Store, Value, fields_of

_RECORDS = {kind.__name__: kind for kind in (Region, Axis, Tensor, Store, Within, *typing.get_args(Value))}
_SPELLED = {"=": parse, "dtype": DTYPES.__getitem__}


def encode(data: object) -> Any:
    """A record becomes `{"Load": [fields...]}`, and an expression `{"=": "m * 64 + k"}`.

    A record of the package `schedules` is named with its module, as in `matmul:Tile`.
    """
    if isinstance(data, sympy.Basic):
        return {"=": spell(data)}
    if isinstance(data, DType):
        return {"dtype": data.name}
    if isinstance(data, tuple):
        return [encode(item) for item in data]
    if dataclasses.is_dataclass(data):
        package, _, module = type(data).__module__.partition(".")
        name = f"{module}:" * (package == "schedules") + type(data).__name__
        return {name: [encode(field) for field in fields_of(data)]}
    return data


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(decode(item) for item in data)
    if isinstance(data, dict):
        [(kind, content)] = data.items()
        if kind in _SPELLED:
            return _SPELLED[kind](content)
        return (_RECORDS.get(kind) or pkgutil.resolve_name(f"schedules.{kind}"))(*decode(content))
    return data


@functools.lru_cache(maxsize=4096)
def name_of(region: Region) -> str:
    """Such as `matmul_bias_gelu_5f3a09c1`: what it does, for profiles, and a hash, for telling it apart."""
    hashed = region
    if region.invariant:  # Its tensors' shapes would count its rows.
        tensors = tuple(dataclasses.replace(each, shape=(), strides=()) for each in region.tensors)
        hashed = dataclasses.replace(region, inputs=tensors, outputs=())
    digest = hashlib.sha256(json.dumps(encode(hashed)).encode()).hexdigest()
    return "_".join([region.kind, *words_for(region), digest[:8]])
