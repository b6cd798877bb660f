"""Regions as JSON data, and their names."""

import dataclasses
import functools
import hashlib
import json
import typing
from typing import Any

import sympy

from inductor_ext.regions.index import Within
from inductor_ext.regions.naming import words_for
from inductor_ext.regions.notation import parse, spell
from inductor_ext.regions.region import Axis, Region, Store, Tensor, Value, as_named

_RECORDS = {kind.__name__: kind for kind in (Region, Axis, Tensor, Store, Within, *typing.get_args(Value))}


def encode(data: object) -> Any:
    """A record becomes `{"Load": [fields...]}`, and an expression `{"=": "m * 64 + k"}`."""
    if isinstance(data, sympy.Basic):
        return {"=": spell(data)}
    if isinstance(data, tuple):
        return [encode(item) for item in data]
    if dataclasses.is_dataclass(data):
        return {type(data).__name__: [encode(field) for field in vars(data).values()]}
    return data


def decode(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(decode(item) for item in data)
    if isinstance(data, dict):
        [(kind, content)] = data.items()
        return parse(content) if kind == "=" else _RECORDS[kind](*decode(content))
    return data


@functools.lru_cache(maxsize=4096)
def name_of(region: Region) -> str:
    """Such as `matmul_bias_gelu_5f3a09c1`: what it does, for profiles, and a hash, for telling it apart."""
    region = as_named(region)
    digest = hashlib.sha256(json.dumps(encode(region)).encode()).hexdigest()
    return "_".join([region.kind, *words_for(region), digest[:8]])
