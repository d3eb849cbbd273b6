"""How one operand's tile lies in shared memory.

A and B are treated alike: a tile is `extent` places (rows of A, columns of B) by `depth` terms. It is kept as
lines along the operand's contiguous axis, so that nothing is transposed on the way in.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32

from dsl_kernels.portable.coded import CHUNK

_SWIZZLED_BITS = 0x70  # Which 16-byte chunk of a row of banks.


@dataclass(frozen=True)
class TileLayout:
    itemsize: int
    k_major: bool
    extent: int
    depth: int
    halves: int
    """2 behind a gate: the tile's second half then comes from the operand's second half."""

    @property
    def nbytes(self) -> int:
        return self.extent * self.depth * self.itemsize

    @property
    def line_length(self) -> int:
        return self.depth if self.k_major else self.extent

    @property
    def by_matrix(self) -> bool:
        """Whether `ldmatrix` can read it, which transposes only 16-bit units."""
        return self.itemsize <= (4 if self.k_major else 2)

    @property
    def interleaved(self) -> bool:
        """Whether reading it deals each 16 places out as the even ones, then the odd ones."""
        return self.itemsize == 1 and not self.k_major

    def offset(self, place: Any, term: Any) -> Any:
        """In bytes. The lines that a warp reads together have their chunks moved onto different banks."""
        line, along = (place, term) if self.k_major else (term, place)
        if self.interleaved:
            chunk = (line & 1) | ((line >> 1) & 6)
        else:
            chunk = line & 7 if self.by_matrix else (line & 3) * 2
        return ((line * self.line_length + along) * self.itemsize) ^ (chunk * 16)

    def shifted(self, address: Int32, place: int, term: int) -> tuple[Int32, int]:
        """A register and an immediate that add up to the address so many places and terms further on.

        The distances must have no bit in common with the place and term that `address` stands for.
        """
        offset = self.offset(place, term)
        return address ^ (offset & _SWIZZLED_BITS), offset & ~_SWIZZLED_BITS


class CodeLayout(TileLayout):
    """Its terms are bytes. Lines may be shorter than a row of banks, so they are padded, and not swizzled."""

    @property
    def interleaved(self) -> bool:
        return False

    def offset(self, place: Any, term: Any) -> Any:
        line, along = (place, term) if self.k_major else (term, place)
        return line * (self.line_length + CHUNK) + along

    def shifted(self, address: Int32, place: int, term: int) -> tuple[Int32, int]:
        return address, self.offset(place, term)
