"""From 4-bit codes to pairs of 16-bit numbers, exactly and in few instructions.

A word holds the four pairs that a thread needs of a row's run of 32 terms.
"""

from typing import Any, Final

from cutlass import Float32, Int32

from dsl_kernels import ptx
from dsl_kernels.elements import ELEMENTS
from dsl_kernels.epilogue import numbers
from dsl_kernels.hopper.four_bits import Weights
from dsl_kernels.quantized.formats import E2M1, POWER_OF_TWO

_LOW_NIBBLES: Final = 0x000F
# An integer's code, inverted, becomes the last bits of the negative number whose last bit counts 1. That
# gives the code less `top`; and `top` less any uint8 is exact in bfloat16.
_INTEGER_BASE: Final = {"bfloat16": (0xC300, 128 + 15), "float16": (0xE400, 1024 + 15)}
# E2M1's bits at the sign and around the lowest bit of the exponent, and the power of two that they then lack.
_FLOAT_BITS: Final = {"bfloat16": (0x81C0, 0x7E80), "float16": (0x8E00, 0x7400)}


def _twice(bits: int) -> Int32:
    word = bits * 0x10001
    return Int32(word - (word >> 31 << 32))


def gathered(words: list[Int32], lane: Int32) -> Int32:
    """The word for this lane of a quad, from a run that is not woven. Each byte is a pair."""
    low, high = (ptx.compute("prmt.b32", Int32, *words[at : at + 2], lane * 0x11 + 0x40) for at in (0, 2))
    return ptx.compute("prmt.b32", Int32, low, high, 0x5410)


class Decoder:
    """A `both` is a register with two 16-bit numbers: for the thread's upper row, then for its lower."""

    def __init__(self, weights: Weights, dtype: str) -> None:
        self.weights, self.dtype = weights, dtype

    def pairs(self, word: Int32, row: int, offsets: list[Any], scales: list[Any]) -> list[Int32]:
        """Each pair less its zero point, and times its scale unless that is None. Both come as a `both`."""
        if self.weights.dtype == E2M1:
            lacking = _twice(_FLOAT_BITS[self.dtype][1])
            values = [self._apply("mul", pair, lacking, 0) for pair in self._floats(word)]
        else:
            biased = zip(self._integers(word), offsets, strict=True)
            values = [self._apply("add", pair, offset, row) for pair, offset in biased]
        return [
            value if scale is None else self._apply("mul", value, scale, row)
            for value, scale in zip(values, scales, strict=True)
        ]

    def offsets(self, zero_points: list[Int32] | None) -> Any:
        """What takes `_integers` to the values less these two zero points, or less the format's own."""
        top = _INTEGER_BASE[self.dtype][1] - 8 * (self.weights.dtype == "int4")
        if zero_points is None:
            return numbers.encode_pair(self.dtype, *[Float32(top - (self.weights.zero_point or 0))] * 2)
        shifted = ((zero | 0x4B000000).bitcast(Float32) for zero in zero_points)  # Each plus 2^23.
        return numbers.encode_pair(self.dtype, *(Float32(2**23 + top) - zero for zero in shifted))

    def scales(self, upper: Int32, lower: Int32) -> Int32:
        """From their bits."""
        if self.weights.scale_dtype == POWER_OF_TWO:  # The least is subnormal, and the greatest NaN, not Inf.
            text = "{ .reg .b32 x; max.bf16x2 x, $1, $2; fma.rn.bf16x2 $0, x, $3, x; }"
            inputs = [upper * 2**7 + lower * 2**23, _twice(0x0040), 0]
            return ptx.asm(text, [Int32], inputs, pure=True)[0]
        if self.weights.scale_dtype == self.dtype:
            return upper + lower * 2**16
        text = "{ .reg .b16 low, high; mov.b32 {low, high}, $1; cvt.rn.f16x2.e4m3x2 $0, low; }"
        (both,) = ptx.asm(text, [Int32], [upper + lower * 2**8], pure=True)
        if self.dtype == "float16":
            return both
        return numbers.encode_pair(
            self.dtype, *(numbers.decode("float16", x, Float32) for x in (both, both >> 16))
        )

    def _nibbles(self, word: Int32) -> list[Int32]:
        """Each pair at the bottom of a register's halves, under other bits."""
        if self.weights.woven:
            return [word >> 4 * pair for pair in range(4)]
        return [ptx.compute("prmt.b32", Int32, word, word >> 4, 0x4400 + 0x1111 * pair) for pair in range(4)]

    def _integers(self, word: Int32) -> list[Int32]:
        base = _twice(_INTEGER_BASE[self.dtype][0] | (7 if self.weights.dtype == "int4" else 15))
        text = "lop3.b32 $0, $1, $2, $3, 0x6A;"  # (a & b) ^ c
        return [
            ptx.asm(text, [Int32], [x, _twice(_LOW_NIBBLES), base], pure=True)[0] for x in self._nibbles(word)
        ]

    def _floats(self, word: Int32) -> list[Int32]:
        """A product is several shifts at once, where their bits do not meet."""
        if self.weights.woven:
            turned = [ptx.compute("shf.r.wrap.b32", Int32, word, word, count) for count in (3, 6)]
            placed = [word, *turned, (word & _twice(0x001B)) * (2**3 + 2**8 + 2**14)]
        else:
            placed = [(pair & _twice(_LOW_NIBBLES)) * (2**6 + 2**12) for pair in self._nibbles(word)]
        pairs = [pair & _twice(_FLOAT_BITS["bfloat16"][0]) for pair in placed]
        if self.dtype == "float16":
            pairs = [pair * (1 + 2**3) & _twice(_FLOAT_BITS["float16"][0]) for pair in pairs]
        return pairs

    def _apply(self, operation: str, pair: Int32, both: Int32, row: int) -> Int32:
        """Not pure, so that it stays below the wait for the wgmmas whose registers it may take."""
        text = f"""{{ .reg .b16 half<2>; .reg .b32 twice;
            mov.b32 {{half0, half1}}, $2; mov.b32 twice, {{half{row}, half{row}}};
            {operation}.rn.{ELEMENTS[self.dtype].ptx}x2 $0, $1, twice; }}"""
        return ptx.asm(text, [Int32], [pair, both])[0]
