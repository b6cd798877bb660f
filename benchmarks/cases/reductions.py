"""Reductions over the rows of a bfloat16 matrix."""

from inductor_ext.measure.programs import cross_entropy, layer_norm, reduction, rms_norm, row_sum, softmax

ROW_LENGTHS = (64, 256, 1024, 4096, 16384, 65536, 262144)
_ELEMENTS = 2**27  # 256 MiB, five times an H100's L2 cache
_LONGEST_ROW_ON_CHIP = 32768  # As float32, half of one multiprocessor's registers


def sweep(*functions):
    return tuple(
        reduction(
            fn, _ELEMENTS // length, length, "on-chip" if length <= _LONGEST_ROW_ON_CHIP else "streamed"
        )
        for length in ROW_LENGTHS
        for fn in functions
    )


LONG_ROWS = tuple(
    reduction(fn, rows, length, "long-rows")
    for rows, length in ((4, 2**22), (32, 2**20))
    for fn in (softmax, row_sum, layer_norm, rms_norm, cross_entropy)
)
