"""A row's record and an element's sums, as the passes read them."""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from dsl_kernels import ptx
from dsl_kernels.epilogue.arithmetic import fma, rounded
from dsl_kernels.fp16x3.specs import LOW_BITS, NATIVE, RECORD_BYTES, TOP, Layout, PassSpec, Side


def record_address(scratch: Int64, side: Side, entry: Int64, row: Any) -> Int64:
    return scratch + side.records_at + (entry * side.rows + Int64(row)) * RECORD_BYTES


def shift_of(largest: Int32) -> Int32:
    """The power of two that scales a row, from the bits of its largest magnitude."""
    return (TOP + 126) - (largest >> 23)


def scaled(x: Float32, exponent: Int32) -> Float32:
    """x * 2^exponent in two steps, as that power may not be a float32. Together they round only once."""
    last = _clipped(exponent)
    for step in (_clipped(exponent - last), last):
        x = rounded("mul", x, ((step + 127) << 23).bitcast(Float32))
    return x


def _clipped(exponent: Int32) -> Int32:
    return ptx.compute("min.s32", Int32, ptx.compute("max.s32", Int32, exponent, -126), 127)


class Sums(NamedTuple):
    """One element's, for each real product."""

    main: list[Float32]
    cross: list[Float32]

    @property
    def is_native(self) -> Boolean:
        return self.cross[0].bitcast(Int32) == NATIVE

    def combined(self) -> list[Float32]:
        """The parts of the scaled result."""
        sums = [fma(cross, Float32(2.0**-LOW_BITS), main) for main, cross in zip(*self, strict=True)]
        if len(sums) == 1:
            return sums
        real, imag, both = sums
        return [rounded("sub", real, imag), rounded("sub", both, rounded("add", real, imag))]


class RowOfSums:
    """One row of the result, from column `first` on."""

    def __init__(
        self, spec: PassSpec, layout: Layout, scratch: Int64, entry: Int64, row: Any, first: Any
    ) -> None:
        start = (
            scratch + (entry * spec.products * layout.a.rows + Int64(row)) * layout.pitch + Int64(first) * 4
        )
        starts = [start + layout.a.rows * layout.pitch * product for product in range(spec.products)]
        self._main, self._cross = ([at + each for each in starts] for at in (layout.main_at, layout.cross_at))

    def load(self, column: Any, enabled: Boolean) -> Sums:
        main, cross = (
            [ptx.load_bits(4, start + 4 * column, enabled).bitcast(Float32) for start in starts]
            for starts in (self._main, self._cross)
        )
        return Sums(main, cross)

    def store_native(self, column: int, parts: list[Float32], enabled: Boolean) -> None:
        for start, part in zip(self._main, parts, strict=False):
            ptx.store_bits(4, start + 4 * column, part.bitcast(Int32), enabled)
        ptx.store_bits(4, self._cross[0] + 4 * column, Int32(NATIVE), enabled)
