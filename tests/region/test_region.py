"""Regions as data: how they print, travel and are verified."""

import json
from dataclasses import replace
from textwrap import dedent

import pytest

from inductor_ext.region import codec
from inductor_ext.region.dtypes import FLOAT16, FLOAT32, DType
from inductor_ext.region.index import symbol
from inductor_ext.region.printer import print_region
from inductor_ext.region.verifier import InvalidRegion, verify_region
from tests.support.by_hand import Sketch
from tests.support.harness import meta


def layer():
    sketch = Sketch(m=8, n=16, k=32)
    m, n, k = sketch.axes
    product = sketch.dot(sketch.load(meta(8, 32), m, k), sketch.load(meta(32, 16), k, n), k, n)
    sketch.store(sketch.cast(sketch.apply("relu", product), FLOAT16), m, n)
    return sketch.region()


def test_it_prints_each_value_with_its_axes():
    assert print_region(layer()) == dedent("""\
        matmul over m < 8, n < 16, k < 32
        in0: float16[8, 32], strides [32, 1], 16-byte aligned
        in1: float16[32, 16], strides [16, 1], 16-byte aligned
        out0: float16[8, 16], strides [16, 1], 16-byte aligned
        %0: float16[m, k] = in0[m * 32 + k] if m < 8 and k < 32
        %1: float16[n, k] = in1[k * 16 + n] if k < 32 and n < 16
        %2: float32[m, n] = dot(%0, %1) along k if k < 32
        %3: float32[m, n] = relu(%2)
        %4: float16[m, n] = cast(%3)
        out0[m * 16 + n] = %4 if m < 8 and n < 16""")


def test_it_survives_json():
    verify_region(layer())
    assert codec.decode(json.loads(json.dumps(codec.encode(layer())))) == layer()


FAULTS = {
    "not an earlier value": (3, {"args": (4,)}),
    "no such op": (3, {"op": "bitwise_not"}),
    "no such input": (0, {"dtype": FLOAT32}),
    "is no axis": (0, {"address": symbol("stray")}),
    "varies along the other one's axis": (2, {"left": 1}),
    "no online softmax": (2, {"peak": 0}),
    "which the store does not span": (4, {"args": (0,)}),
}


@pytest.mark.parametrize("message", FAULTS)
def test_the_verifier_names_a_fault(message):
    region, (position, changes) = layer(), FAULTS[message]
    values = list(region.values)
    values[position] = replace(values[position], **changes)
    with pytest.raises(InvalidRegion, match=message):
        verify_region(replace(region, values=tuple(values)))


def test_a_dtype_may_be_narrower_than_a_byte():
    nibble = DType("int4", 4)
    assert (nibble.vector, nibble.bytes(7)) == (32, 4)
