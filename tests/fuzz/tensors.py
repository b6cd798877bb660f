"""The inputs of generated programs."""

import torch


def tensor(shape, dtype, order=None, pad=0, step=1, offset=0, scale=1.0, below=None):
    """Random values in a chosen layout. Floats are exact in every dtype, so references start from the same.

    `order` lists the dimensions from slowest to fastest. `pad` lengthens the fastest, and `step` spreads it.
    `below` asks for indices. The memory between a float's elements is NaN.
    """
    if below is not None:
        values = torch.randint(0, below, shape)
    elif dtype.is_floating_point:
        values = (torch.randn(shape) * 32).round().clamp(-127, 127) / 32 * scale
    else:
        values = torch.randint(0 if dtype in (torch.bool, torch.uint8) else -4, 5, shape)
        values = values % 2 if dtype == torch.bool else values
    strides, span = [0] * len(shape), step
    for position, dim in enumerate(reversed(order or range(len(shape)))):
        strides[dim] = span
        span *= max(shape[dim], 1) + (0 if position else pad)
    memory = torch.full((offset + span,), torch.nan if dtype.is_floating_point else 1).to(dtype)
    return memory.as_strided(shape, strides, offset).copy_(values).detach()
