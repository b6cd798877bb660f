"""Eager, as the random programs need it on a CPU."""

import torch

from inductor_ext.measure.accuracy import Float64Products


class EveryProduct(Float64Products):
    """A CPU has no FP8 product with scales for blocks. The exact one, rounded, stands in for it."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch._scaled_mm and args[0].dtype != torch.float64 and _has_blocks(args[2]):
            exact = super().__torch_function__(func, types, [each.double() for each in args], kwargs)
            return exact.to(kwargs["out_dtype"])
        return super().__torch_function__(func, types, args, kwargs)


def _has_blocks(scales):
    return scales.ndim == 2 and scales.shape[1] > 1
