"""A CUDA tensor's memory, as the host sees it."""

import contextlib

import torch

_CPU = torch.device("cpu")


def on_host(tensor):
    """A CPU tensor at the same addresses. Like a kernel's pointer, it does not keep them allocated."""
    storage = tensor.untyped_storage()
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    if not tensor.numel():
        return alias.new_empty_strided(tensor.shape, tensor.stride())
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        torch._C._set_conj(alias, True)
    if tensor.is_neg():
        torch._C._set_neg(alias, True)
    return alias


def span(tensor):
    """The addresses from a tensor's first element to its last."""
    if not tensor.numel():
        return range(0)
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start := tensor.data_ptr(), start + (last + 1) * tensor.itemsize)


@contextlib.contextmanager
def unobserved():
    """What the device computes for itself is no business of the caller's modes, autocast or autograd."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        yield
