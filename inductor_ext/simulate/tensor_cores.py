"""A product of 16-bit operands, with the roundings of tensor cores.

One instruction multiplies 16 pairs exactly. It aligns them and the accumulator to the largest, drops what
lies more than two bits below that one's last place, adds them up, and truncates the sum. That is what
Hopper is reported to do.
"""

import numpy as np

_INSTRUCTION_DEPTH, _KEPT_BITS = 16, 26


def truncating_dot(left: np.ndarray, right: np.ndarray, total: np.ndarray) -> np.ndarray:
    for first in range(0, left.shape[1], _INSTRUCTION_DEPTH):
        depth = slice(first, first + _INSTRUCTION_DEPTH)
        total = _instruction(left[:, depth].astype(np.float64), right[depth], total)
    return total


def _instruction(a: np.ndarray, b: np.ndarray, accumulator: np.ndarray) -> np.ndarray:
    terms = np.concatenate([a.T[:, :, None] * b[:, None, :], accumulator[None]])
    unit = np.ldexp(1.0, np.frexp(np.abs(terms).max(0))[1] - _KEPT_BITS)
    return _truncated(np.trunc(terms / unit).sum(0) * unit)


def _truncated(exact: np.ndarray) -> np.ndarray:
    nearest = exact.astype(np.float32)
    is_too_far = (np.abs(nearest) > np.abs(exact)) & np.isfinite(nearest)
    return np.where(is_too_far, np.nextafter(nearest, np.float32(0)), nearest)
