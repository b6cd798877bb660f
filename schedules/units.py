"""Element sizes and the integer arithmetic of tiles."""

ITEM_BYTES = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}

VECTOR_BYTES = 16
"""The widest load or store of one thread."""

SECTOR_BYTES = 32
"""The least that a load or a store moves."""

LINE_BYTES = 128
"""Of the caches."""

ASYNC_COPY_BYTES = 4
"""The narrowest asynchronous copy. Narrower loads pass through registers and are not pipelined."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
