"""The words that describe a form of kernel. Profiles store them, so none may be renamed or removed."""

import typing

from inductor_ext.region.combiners import COMBINERS
from schedules.loading.records import InstructionName
from schedules.main_loops import MAIN_LOOPS
from schedules.units import ITEM_BYTES

TRAITS = {
    *(*MAIN_LOOPS, "keys", "rows", "warps", "tiles"),
    *(*typing.get_args(InstructionName), *ITEM_BYTES, "tf32", *COMBINERS),
    # Of any kernel
    *("dependent launch", "split", "second stage of a split K", "second stage of split keys", "scatter"),
    *("input read at several places", "column swap", "update in place", "random numbers", "padded copy"),
    # Of a matmul
    *("batched", "side by side", "several accumulators", "computed operand", "converted operand", "planes"),
    *("statistic in a pass", "statistic in the loop", "reducing epilogue", "thin product", "packed operand"),
    *("FP8 operand", "gathered operand", "groups of rows", "promoted", "scaled steps", "split_float32"),
    # Of attention and other nested products
    *("bounds for each row", "gathered keys", "unmasked interior", "no softmax", "inner loop", "all pairs"),
    *("gate", "statistics alone", "products ahead of the loop"),
    # Of a reduction
    *("across warps", "within a warp", "streamed", "on chip", "peeled", "across rows", "column sums"),
}
