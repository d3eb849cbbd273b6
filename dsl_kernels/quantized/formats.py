"""How a quantised operand's arrays are to be read. Does not import the DSL."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import pairwise
from operator import add
from typing import Any, Final, NamedTuple

WHOLE: Final = 2**31 - 1  # A block's extent that covers any axis.
POWER_OF_TWO: Final = "float8_e8m0fnu"  # A scale byte s is 2^(s - 127), and 255 is NaN.
E2M1: Final = "float4_e2m1fn"
E2M1_SIZES: Final = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # By a code's low bits. Bit 3 is the sign.


class Code(NamedTuple):
    bits: int
    digits: int  # Of the significand that holds any of its values.
    largest: int  # What `quantize` takes a block's peak to.
    middle: int = 0  # The zero point that `quantize` gives it.


CODES: Final = {
    "float8_e4m3fn": Code(8, 4, 448),
    "float8_e5m2": Code(8, 3, 57344),
    "int8": Code(8, 7, 127),
    "uint8": Code(8, 8, 127, 128),
    E2M1: Code(4, 2, 6),
    "int4": Code(4, 3, 7),
    "uint4": Code(4, 4, 7, 8),
}


def nearest_e2m1(size: Any, integer: Callable[[Any], Any]) -> Any:
    """The code for a magnitude, in NumPy or the DSL. A tie goes to the even code."""
    middles = enumerate((low + high) / 2 for low, high in pairwise(E2M1_SIZES))
    return reduce(add, [integer(size >= middle if below % 2 else size > middle) for below, middle in middles])


class Format(NamedTuple):
    """Element (r, c) is (value - zero point) * scale * tensor scale, in that order.

    An array of zero points or tensor scales takes the place of the number here, which is then neutral.
    """

    dtype: str
    scale_dtype: str
    block: tuple[int, int]
    packed: int = 0  # The axis, -2 or -1, along which two values share a byte, low half first; else 0.
    odd: bool = False  # The last byte along that axis holds only one.
    zero_point: float = 0.0
    tensor_scale: float = 1.0
    woven: bool = False  # `prepare` has reordered the bits along the packed axis: see `weaving`.
    precision: str = "strict"  # Inside a layer: that of the products which have this weight.

    def __str__(self) -> str:
        block = " x ".join("all" if extent == WHOLE else str(extent) for extent in self.block)
        return f"{self.dtype} in blocks of {block}{', woven' * self.woven}"

    def transposed(self) -> "Format":
        packed = -3 - self.packed if self.packed else 0
        block = self.block[1], self.block[0]
        return Format(
            self.dtype,
            self.scale_dtype,
            block,
            packed,
            self.odd,
            self.zero_point,
            self.tensor_scale,
            self.woven,
            self.precision,
        )

    def with_precision(self, precision: str) -> "Format":
        """torch.compile cannot follow `_replace`."""
        fields: Any = (*self[:-1], precision)
        return Format(*fields)

    def elements(self, stored: Sequence[int]) -> tuple[int, ...]:
        """The shape that an array of values stands for."""
        shape = list(stored)
        if self.packed:
            shape[self.packed] = 2 * shape[self.packed] - (1 if self.odd else 0)
        return tuple(shape)

    def extents(self, part: str, rows: int, columns: int) -> tuple[int, int]:
        """Those of the "values", or of one of the PARTS, of a matrix. A tensor scale is broadcast to them."""
        steps = self.block
        if part in ("values", "tensor_scale"):
            packed = self.packed if part == "values" else 0
            steps = 2 if packed == -2 else 1, 2 if packed == -1 else 1
        return -(-rows // steps[0]), -(-columns // steps[1])
