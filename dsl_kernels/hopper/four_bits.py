"""4-bit weights as the kernel's a: what is compiled in, and what comes at run time. Imports no DSL."""

from typing import Any, Final, NamedTuple

from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.quantized.formats import E2M1, POWER_OF_TWO, WHOLE, Format
from dsl_kernels.quantized.weaving import RUN
from dsl_kernels.spec import Strides

_LEAST_GROUP: Final = 16  # An instruction's terms.
DEEPEST: Final = 256  # A stage whose weights fill a line.
_EXACT_IN: Final = {
    "bfloat16": ("bfloat16", "float8_e4m3fn", POWER_OF_TWO),
    "float16": ("float16", "float8_e4m3fn"),
}


def group_of(format: Format, k: int) -> int:
    """The terms that share a scale, in a (K, N) weight."""
    return WHOLE if format.block[0] >= k else format.block[0]


def can_unpack(format: Format, k: int, zero_dtype: str | None) -> bool:
    """Whether a (K, N) weight's values, blocks and zero points suit the kernel, for some tokens."""
    group, zero = group_of(format, k), format.zero_point
    least = _LEAST_GROUP if any(format.scale_dtype in each for each in _EXACT_IN.values()) else RUN
    return (
        (format.packed, format.block[1]) == (-2, 1)
        and (group == WHOLE or (group.bit_count() == 1 and group >= least))
        and (zero_dtype == "uint8" if zero_dtype else zero in range(256))
        and not (format.dtype == E2M1 and (zero_dtype or zero))
    )


class Weights(NamedTuple):
    dtype: str
    woven: bool  # See `dsl_kernels.quantized.weaving`.
    scale_dtype: str
    group: int  # The terms of a row that share a scale: a power of two, counted only up to DEEPEST.
    zero_point: int | None  # None: there is a uint8 for each scale.
    factor: str | None  # The tensor scale: "number", or the type of its array.

    def promotes(self, dtype: str) -> bool:
        """Whether scales multiply float32 sums and not the weights, as the tokens' type cannot hold them."""
        return self.scale_dtype not in _EXACT_IN[dtype]

    @property
    def itemsizes(self) -> dict[str, int]:
        """Of the arrays that come with each stage."""
        scales = {"scales": 1 if self.scale_dtype == POWER_OF_TWO else ITEMSIZE[self.scale_dtype]}
        return scales | ({"zero_points": 1} if self.zero_point is None else {})


class Parts(NamedTuple):
    """The addresses of the weights' other arrays."""

    scales: Any
    zero_points: Any
    tensor_scale: Any


class PartSteps(NamedTuple):
    """How they lie. Scales and zero points are contiguous along m."""

    scales: Strides
    zero_points: Strides
    tensor_scale: Strides
    group_shift: int
    factor: int  # The bits of a float64.
