"""Copies an operand's tiles from global to shared memory. What lies outside is zero, and is never read."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.portable.layout import TileLayout
from schedulers.tile import divide

Store = Callable[[], object]


class Places(NamedTuple):
    """Those of an operand that one tile of the result needs."""

    first: Int32
    end: Int32
    second_half: Int32


class Strip(NamedTuple):
    """The part of an operand that one tile of the result needs. Steps are in bytes."""

    address: Int64
    place_step: Int64
    term_step: Int64
    places: Int32
    terms: Int32
    second_half: Int32
    """Behind a gate, how many places after the first half it lies."""


class Loader:
    """Each thread copies one unit, of 16 bytes or of one element, from every few lines of a tile."""

    def __init__(self, layout: TileLayout, threads: int, by_chunk: bool, strip: Strip) -> None:
        self.layout = layout
        self.unit = 16 if by_chunk else layout.itemsize
        per_unit = self.unit // layout.itemsize
        units = layout.line_length // per_unit
        self.lines = range(0, layout.depth * layout.extent // layout.line_length, threads // units)
        line, unit = divide(cute.arch.thread_idx()[0], Int32(units))
        place, term = (line, unit * per_unit) if layout.k_major else (unit * per_unit, line)
        self.offset = layout.offset(place, term)

        half, place = divide(place, Int32(layout.extent // layout.halves))
        self.to_second_half = Int64(strip.second_half) * strip.place_step
        self.address = strip.address + Int64(place) * strip.place_step + Int64(term) * strip.term_step
        if layout.halves > 1 and not layout.k_major:
            self.address += Int64(half) * self.to_second_half
        self.line_step = (strip.place_step if layout.k_major else strip.term_step) * self.lines.step
        self.tile_step = strip.term_step * layout.depth
        self.places_left, self.terms_left = strip.places - place, strip.terms - term

    def copy(self, number: Int32, stage: Int32, part: int = 0, parts: int = 1) -> list[Store]:
        """Start a part of the copy of tile `number` to the address `stage`.

        cp.async cannot move fewer than 4 bytes. Such units pass through registers, and the caller runs the
        returned stores once it has other work behind it.
        """
        terms_left = self.terms_left - number * self.layout.depth
        across, along = (
            (self.places_left, terms_left) if self.layout.k_major else (terms_left, self.places_left)
        )
        across = ptx.select(along > 0, across, 0)
        size = cutlass.min(along, Int32(self.unit // self.layout.itemsize)) * self.layout.itemsize
        stores: list[Store] = []
        for index, (line, distance, source) in enumerate(self._sources(number)):
            if index * parts // len(self.lines) != part:
                continue
            position = (line, 0) if self.layout.k_major else (0, line)
            base, offset = self.layout.shifted(stage + self.offset, *position)
            if self.unit >= 4:
                cache = "cg" if self.unit == 16 else "ca"
                read = ptx.select(
                    across > distance, size if self.unit > self.layout.itemsize else Int32(self.unit), 0
                )
                text = f"cp.async.{cache}.shared.global [$0+{offset}], [$1], {self.unit}, $2;"
                ptx.asm(text, inputs=[base, source, read])
            else:
                bits = ptx.load_bits(self.unit, source, across > distance)
                stores.append(
                    partial(ptx.asm, f"st.shared.b{self.unit * 8} [$0+{offset}], $1;", inputs=[base, bits])
                )
        return stores

    def _sources(self, number: Int32) -> Iterator[tuple[int, int, Int64]]:
        """Each line in the tile, its distance from the first of its half, and the address of its unit."""
        first = source = self.address + Int64(number) * self.tile_step
        per_half = self.lines.stop // (self.layout.halves if self.layout.k_major else 1)
        for line in self.lines:
            if line == per_half:
                source = first + self.to_second_half
            yield line, line % per_half, source
            # Opaque, or the compiler would keep every line's own offset in a pair of registers.
            source = ptx.compute("add.s64", Int64, source, self.line_step)
