"""ATen's CUDA ops, computed on the CPU over the same memory."""

from tests.virtual_gpu.aten.dispatch import install

__all__ = ["install"]
