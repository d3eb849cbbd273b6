"""The portable kernel on quantised operands: what is compiled in, and what comes at run time.

Codes wait in shared memory as they were stored, and become 16-bit fragments in registers, exactly. The sum of
each *span* of terms is then scaled in float32, so no weight is rounded. Does not import the DSL.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import ClassVar, Final, NamedTuple

from dsl_kernels.elements import HALF
from dsl_kernels.operands import PARTS
from dsl_kernels.portable.config import LINE_BYTES, PortableConfig
from dsl_kernels.quantized.formats import CODES
from dsl_kernels.spec import GemmSpec, Strides

STEP: Final = 16  # The terms of one MMA, and so the shortest span.
LONGEST_SPAN: Final = 64  # It divides every tile's depth, so all tiles add in one order.
CHUNK: Final = 16  # The bytes of one copy. A line of codes is padded by as many, to start in other banks.


class Coding(NamedTuple):
    """An operand's. Plain fp8 has codes and nothing else."""

    dtype: str
    scale_dtype: str | None = None
    zero_dtype: str | None = None
    tensor_dtype: str | None = None
    zero_point: int = 0

    @property
    def bits(self) -> int:
        return CODES[self.dtype].bits

    def dtype_of(self, part: str) -> str | None:
        return (self.scale_dtype, self.zero_dtype, self.tensor_dtype)[PARTS.index(part)]


class Parts(NamedTuple):
    """Where an operand's PARTS lie. Rows are its places, the rows of a or the columns of b."""

    scales: Strides = Strides()
    zero_points: Strides = Strides()
    tensor_scale: Strides = Strides()
    block_places: int = 1
    block_terms: int = 1
    factor: int = 0  # The tensor scale where that is a number: see `number_as_address`.


class PartsOfBoth(NamedTuple):
    a: Parts
    b: Parts


def scales_pitch(extent: int) -> int:
    """The bytes for one span's scales, or zero points, such that the next span's start in other banks."""
    return 4 * (extent + 8)


@dataclass(frozen=True, kw_only=True)
class DecodingConfig(PortableConfig):
    """Each warp has all the rows, so a weight is decoded once for the tile."""

    warps_m: int = 1
    warps_n: int = 4
    a: Coding | None = None  # None for a 16-bit operand.
    b: Coding | None = None
    span: int = LONGEST_SPAN

    entry: ClassVar = "dsl_kernels.portable.kernel:launch_decoding"

    def __str__(self) -> str:
        return f"{super().__str__()} decoding"

    def starts(self) -> list[int]:
        """Within a stage: a's tile, b's tile, a's scales and zero points, b's, and the end."""
        sides = (self.a, self.m), (self.b, self.n)
        sizes = [self._tile_bytes(*side) for side in sides]
        for coding, extent in sides:
            each = self.k // self.span * scales_pitch(extent)
            sizes += [each * bool(coding and coding.scale_dtype), each * bool(coding and coding.zero_dtype)]
        return [0, *accumulate(size + -size % LINE_BYTES for size in sizes)]

    def shared_bytes(self, dtype: str) -> int:
        return self.stages * self.starts()[-1]

    def _tile_bytes(self, coding: Coding | None, extent: int) -> int:
        """Whichever way its lines run."""
        if coding is None:
            return 2 * extent * self.k
        depth = self.k * coding.bits // 8
        return extent * depth + CHUNK * max(extent, depth)


TILES: Final = (
    DecodingConfig(16, 128, k=128, resident=3),
    DecodingConfig(32, 128, k=128, resident=2),
    DecodingConfig(64, 128, k=64, stages=4, resident=2),
)


def multiplied(a: str, b: str) -> str:
    """The fragments' type, for operands stored in these. float16 holds every code."""
    return next((dtype for dtype in (a, b) if dtype in HALF), "float16")


def refusal(spec: GemmSpec) -> str | None:
    """Why the kernel cannot be built for this spec, if so."""
    config = spec.config
    assert isinstance(config, DecodingConfig)
    if spec.gather or spec.epilogue.written or spec.swapped or spec.form in ("ragged_k", "list"):
        return "a decoding kernel has one result, and no index, swap, ragged sum or list"
    if config.a and config.m * config.k * config.a.bits < 8 * CHUNK * config.threads:
        return "each thread needs a chunk of a's codes to copy"
    return None
