"""The program of a copy: one tile for each block."""

from inductor_ext.ir.program import Program
from inductor_ext.ir.tiles import Frame, Tiles, overhang
from inductor_ext.regions.index import ceiling, expand
from inductor_ext.regions.region import BATCH, COLUMN, ROW, Region
from schedules.copy import CopySchedule


def build_copy(region: Region, schedule: CopySchedule, wide: bool) -> Program:
    frame, extents = Frame.of(region, wide), region.space.extents
    builder, height, width = frame.builder, schedule.block_rows, schedule.block_columns
    down, across = ceiling(extents[ROW], height), ceiling(extents[COLUMN], width)
    batch, block = frame.peel_off("batch", builder.program_id(), extents[BATCH], expand(down * across))
    tile_row, tile_column = frame.peel_off("tile_row", block, down, across)
    coordinates = {
        BATCH: batch,
        ROW: builder.let("row", tile_row * height + builder.lanes("rows", height, 0)),
        COLUMN: builder.let("column", tile_column * width + builder.lanes("columns", width, 1)),
    }
    reach = extents | {ROW: overhang(extents[ROW], height), COLUMN: overhang(extents[COLUMN], width)}
    tiles = Tiles(frame, coordinates, reach)
    for store in region.stores:
        tiles.store(store)
    return Program(builder.finish(), expand(extents[BATCH] * down * across), schedule.warps, stages=1)
