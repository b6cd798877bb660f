"""The region that copies a matmul operand into an aligned buffer, with zeros past its edges."""

from torch.fx import Node

from inductor_ext.fx.placement import BATCH, COLUMN, ROW
from inductor_ext.fx.sizes import Sizes
from inductor_ext.fx.translator import Translator
from inductor_ext.plan.fusion import Fusion
from inductor_ext.region.candidate import Candidate
from inductor_ext.region.index import ONE, Space, Within, ceiling, contiguous_strides
from inductor_ext.region.region import Tensor


def padded_copy(
    anchor: Node, operand: Node, pad: tuple[bool, bool], transposed: bool, fusion: Fusion
) -> Candidate:
    """`pad` says which of the last two dimensions are rounded up to whole vectors.

    The copy is row-major, or column-major if `transposed`. Callers keep the operand's own orientation,
    so that both the reads and the writes coalesce.
    """
    sizes = Sizes()
    source = sizes.tensor(operand)
    vector = source.dtype.vector
    *batch, height, width = source.shape
    padded = [
        vector * ceiling(extent, vector) if grows else extent
        for extent, grows in zip((height, width), pad, strict=True)
    ]
    order = slice(None, None, -1 if transposed else 1)
    rows, columns = padded[order]
    space = Space({BATCH: batch[0] if batch else ONE, ROW: rows, COLUMN: columns})
    *batch_stride, row_stride, column_stride = contiguous_strides((*batch, rows, columns))
    result = Tensor(source.dtype, (*batch, *padded), (*batch_stride, *(row_stride, column_stride)[order]))

    index = (*space.index[: len(batch)], *space.index[1:][order])
    mask = tuple(map(Within, (ROW, COLUMN)[order], (height, width)))
    translator = Translator(space, ROW, sizes, ())
    element = translator.load(operand, index, mask, fusion.views_behind(anchor, operand)[1])
    translator.store(result, element, (ROW, COLUMN), (), index)
    return translator.candidate("copy")
