"""Reads 16-bit MMA fragments from a tile of codes in shared memory. Every conversion is exact."""

import struct
from collections.abc import Sequence
from typing import Any, Final

from cutlass import Int32, cute

from dsl_kernels import ptx
from dsl_kernels.elements import ELEMENTS, FP8
from dsl_kernels.portable.coded import STEP, Coding
from dsl_kernels.portable.layout import TileLayout
from dsl_kernels.portable.mma import fp8_pair
from dsl_kernels.portable.reader import Fragment, first_places
from dsl_kernels.quantized.formats import E2M1

_TO_BFLOAT16: Final = """{ .reg .b16 h<2>; .reg .b32 w<2>; mov.b32 {h0, h1}, $1;
    cvt.f32.f16 w0, h0; cvt.f32.f16 w1, h1; prmt.b32 $0, w0, w1, 0x7632; }"""


class CodeReader:
    """As a `Reader`. A register's two terms are neighbours, so 4-bit ones are one byte."""

    def __init__(
        self,
        layout: TileLayout,
        order: Sequence[tuple[int, int]],
        first: Int32,
        count: int,
        coding: Coding,
        dtype: str,
    ) -> None:
        self.layout, self.order, self.coding, self.dtype = layout, order, coding, dtype
        self.places = first_places(layout, count)
        lane = cute.arch.lane_idx()
        self.offset = layout.offset(first + (lane >> 2), (lane & 3) * (coding.bits // 4))

    def read(self, stage: Int32, step: int, zeros: dict[int, Int32] | None = None) -> list[Fragment]:
        """`zeros` has the negated zero point, twice, for each 8 places."""
        return [
            [
                pair_of(self.coding, self.dtype, self._codes(stage, at, term), zeros[at] if zeros else None)
                for at, term in ((place + 8 * lower, STEP * step + 8 * later) for lower, later in self.order)
            ]
            for place in self.places
        ]

    def _codes(self, stage: Int32, place: int, term: int) -> Int32:
        def load(bits: int, byte: int) -> Int32:
            text = f"ld.shared.u{bits} $0, [$1+{self.layout.offset(place, byte)}];"
            return ptx.asm(text, [Int32], [stage + self.offset])[0]

        if self.coding.bits == 4:
            return load(8, term // 2)
        if self.layout.k_major:
            return load(16, term)
        return ptx.compute("prmt.b32", Int32, load(8, term), load(8, term + 1), 0x1140)


def decoded_in(coding: Coding, dtype: str) -> str:
    """The type in which a zero point is subtracted. bfloat16 has no room for 8 bits beside a leading one."""
    return dtype if coding.bits == 4 else "float16"


def pair_of(coding: Coding, dtype: str, codes: Int32, zeros: Int32 | None) -> Int32:
    """Two codes, in a word's low bits, less their zero point."""
    own = decoded_in(coding, dtype)
    if coding.dtype in FP8:
        pair = fp8_pair(coding.dtype, codes, 0)
    elif coding.bits == 8:
        pair = _integers(coding, own, ptx.compute("prmt.b32", Int32, codes, 0, 0x4140))
    else:
        spread = (codes * 0x1001) & 0x000F000F
        pair = _e2m1(own, spread) if coding.dtype == E2M1 else _integers(coding, own, spread)
    if zeros is not None:
        pair = _fma(own, pair, _twice(own, 1), zeros)
    return pair if own == dtype else ptx.asm(_TO_BFLOAT16, [Int32], [pair], pure=True)[0]


def _integers(coding: Coding, dtype: str, spread: Int32) -> Int32:
    """A code becomes the last digits of a number whose last place is 1. A signed one is offset first."""
    base = 2 ** (ELEMENTS[dtype].digits - 1)
    offset = 0 if coding.dtype.startswith("u") else 2 ** (coding.bits - 1)
    shifted = spread ^ _twice(dtype, base + offset)
    return _fma(dtype, shifted, _twice(dtype, 1), _twice(dtype, -base - offset - coding.zero_point))


def _e2m1(dtype: str, spread: Int32) -> Int32:
    """With its exponent in the lowest bits of the type's, it is too small by the difference of the biases."""
    digits = ELEMENTS[dtype].digits
    moved = (spread << (digits - 2)) | (spread << 12)
    small = moved & _word(0x8000 | 7 << (digits - 2))
    return _fma(dtype, small, _twice(dtype, 2.0 ** (2 ** (15 - digits) - 2)), _twice(dtype, -0.0))


def _fma(dtype: str, *pairs: Any) -> Int32:
    """Compute capability 8.0 has no other arithmetic on bfloat16."""
    return ptx.compute(f"fma.rn.{ELEMENTS[dtype].ptx}x2", Int32, *pairs)


def _twice(dtype: str, value: float) -> int:
    return _word(int.from_bytes(struct.pack("<e" if dtype == "float16" else "<f", value)[-2:], "little"))


def _word(half: int) -> int:
    return int.from_bytes(2 * half.to_bytes(2, "little"), "little", signed=True)
