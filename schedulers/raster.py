"""The order of one product's blocks, chosen so that clusters running together share operands in L2."""

import cutlass
from cutlass import Int32, select_

from schedulers.tile import divide


def raster(number: Int32, row_blocks: Int32, col_blocks: Int32, band: Int32) -> tuple[Int32, Int32]:
    """The row block and column block that come `number`-th.

    A positive `band` takes that many row blocks at a time and sweeps the columns, rows varying fastest. A
    negative one exchanges the axes. Odd bands sweep backwards, to start on what the last one left in L2.
    """
    band = Int32(band)
    along_m = band >= 0
    banded = Int32(select_(along_m, row_blocks, col_blocks))
    swept = Int32(select_(along_m, col_blocks, row_blocks))
    width = cutlass.max(cutlass.min(cutlass.max(band, -band), banded), Int32(1))

    band_number, inside = divide(number, width * swept)
    first = band_number * width
    step, across = divide(inside, cutlass.min(width, banded - first))
    step = Int32(select_((band_number & 1) == 1, swept - 1 - step, step))
    across = first + across
    return Int32(select_(along_m, across, step)), Int32(select_(along_m, step, across))
