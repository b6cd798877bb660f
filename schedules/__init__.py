"""Schedules for GPU kernels, chosen by calculation.

Pure functions on frozen data: nothing here imports torch or Triton, or asks a device anything.
"""

from schedules.cost import predict_us
from schedules.matmul import Matmul, Tile

__all__ = ["Matmul", "Tile", "predict_us"]
