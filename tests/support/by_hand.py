"""Write a region by hand, and run it as the backend would."""

import torch
from sympy import Integer

from inductor_ext.codegen import pipeline
from inductor_ext.codegen.strategies import scheduled
from inductor_ext.kernel import Kernel
from inductor_ext.options import Options
from inductor_ext.region import op
from inductor_ext.region.dtypes import dtype_of
from inductor_ext.region.index import Space, contiguous_strides, symbol
from inductor_ext.region.region import Axis, Region, Tensor
from inductor_ext.region.scalars import Scalars
from inductor_ext.region.values import Dot, Load, Reduce, Store
from inductor_ext.runtime.devices import chip_of
from schedules.target import target_for, target_named
from tests.support.harness import DEVICE, F32

H100 = target_named("h100")


class Sketch(Scalars):
    """The first axis is the rows. Tensors are dense, and are indexed by axes."""

    def __init__(self, **extents):
        super().__init__()
        self.space = Space({symbol(name): Integer(extent) for name, extent in extents.items()})
        self.axes = list(self.space.extents)
        self.arguments, self._inputs, self._outputs, self._stores = [], [], [], []

    def _dense(self, dtype, axes):
        shape = tuple(self.space.extents[axis] for axis in axes)
        tensor = Tensor(dtype, shape, contiguous_strides(shape))
        return tensor, self.space.linearize(axes, tensor.strides)

    def load(self, argument, *axes):
        tensor, address = self._dense(dtype_of(argument.dtype), axes)
        self.arguments.append(argument)
        self._inputs.append(tensor)
        return self.add(Load(tensor.dtype, len(self._inputs) - 1, address, self.space.edges(axes)))

    def dot(self, left, right, axis, columns, mask=(), **more):
        mask = self.space.edges([axis]) + mask
        return self.add(Dot(dtype_of(F32), left, right, mask, self.axes[0], axis, columns, **more))

    def reduce(self, combiner, element, axis, mask=(), **more):
        mask = self.space.edges([axis]) + mask
        return self.add(Reduce(self.dtype(element), combiner, (element,), mask, axis, **more))

    def store(self, value, *axes, batch=()):
        tensor, address = self._dense(self.dtype(value), (*batch, *axes))
        self._stores.append(Store(len(self._outputs), value, axes, address, self.space.edges(axes)))
        self._outputs.append(tensor)

    def region(self, kind="matmul"):
        axes = tuple(Axis(*each) for each in self.space.extents.items())
        program = map(tuple, (self._inputs, self._outputs, self.values, self._stores))
        return Region(kind, axes, self.axes[0], 0, *program, whole_rows=kind == "reduction")


def spec_of(region, target=H100, **options):
    return scheduled(region, (), target, Options(**options))


def built(region, **options):
    """Compiled for sm_90."""
    spec = spec_of(region, **options)
    return pipeline.build(spec, pipeline.traced_variant(spec), ())


def run(region, arguments, **options):
    """On the GPU if there is one. The option `verify` checks every element."""
    target = target_for(chip_of(torch.device(DEVICE, 0))) if DEVICE == "cuda" else H100
    spec = spec_of(region, target, **{"verify": True} | options)
    outputs = op.empty_outputs(op.dumps(spec), arguments, ())
    Kernel(op.dumps(spec))([*arguments, *outputs], ())
    return outputs
