"""The Hopper kernel's configurations, which are legal, and how each divides shared memory.

Does not import the DSL.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Final, NamedTuple

from dsl_kernels.elements import BYTE_INTEGERS, FP8, HALF, ITEMSIZE
from dsl_kernels.spec import GemmSpec, TileConfig

SHARED_BYTES: Final = 232448
LINE_BYTES: Final = 128  # A stage's depth, and the span of the widest swizzle.
MMA_ROWS: Final = 64
MATH_GROUPS: Final = 2

_CONTROL_BYTES: Final = 1024  # Barriers and the tile queue.
_MAX_STAGES: Final = 24
_SMALL_BUFFER, _LARGE_BUFFER = 4096, 8192
_MAX_ACCUMULATORS: Final = 192  # A thread's, which leaves registers for the epilogue.


@dataclass(frozen=True)
class HopperConfig(TileConfig):
    pingpong: bool = False  # Each math warpgroup takes every other tile, and not half of each.

    entry: ClassVar = "dsl_kernels.hopper.kernel:launch"

    @property
    def group_rows(self) -> int:
        """Accumulator rows of one math warpgroup."""
        return self.m if self.pingpong else self.m // MATH_GROUPS

    def __str__(self) -> str:
        words = [f"{self.m}x{self.n}", "ping-pong" if self.pingpong else "cooperative"]
        words += [f"cluster {self.cluster_m}x{self.cluster_n}"] * (self.cluster > 1)
        words += [f"narrowing {self.narrowing}"] * bool(self.narrowing) + ["dynamic"] * self.dynamic
        return " ".join(words)


class Box(NamedTuple):
    """What one TMA instruction moves: `outer` lines of `inner` contiguous elements, swizzled over a line."""

    inner_axis: str
    inner: int
    outer_axis: str
    outer: int
    itemsize: int

    @property
    def line_bytes(self) -> int:
        return self.inner * self.itemsize

    @property
    def bytes(self) -> int:
        return self.outer * self.line_bytes


class Side(NamedTuple):
    """An operand's part of a stage: `extent` rows of a or columns of b, a line deep.

    Along k it is `extent` lines. Along m or n it is blocks of 64 places, each with one line for each term.
    """

    axis: str
    extent: int
    halves: int  # A gate's halves lie one after the other.
    peers: int  # Blocks of the cluster that need the same data. Each loads its share for all.
    k_major: bool
    itemsize: int

    @property
    def depth(self) -> int:
        return LINE_BYTES // self.itemsize

    @property
    def bytes(self) -> int:
        return self.extent * LINE_BYTES

    @property
    def box(self) -> Box:
        if self.k_major:
            return Box("k", self.depth, self.axis, self.extent // self.halves // self.peers, self.itemsize)
        return Box(self.axis, self.depth, "k", self.depth // self.peers, self.itemsize)


class SharedLayout:
    """Shared memory from its start: the stages, the buffers of the staged store, then barriers."""

    def __init__(self, spec: GemmSpec) -> None:
        config, epilogue = config_of(spec), spec.epilogue
        a_size, b_size = ITEMSIZE[spec.a.dtype], ITEMSIZE[spec.b.dtype]
        self.a = Side("m", config.m, epilogue.halves_m, config.cluster_n, spec.a.contiguous == "k", a_size)
        self.b = Side("n", config.n, epilogue.halves_n, config.cluster_m, spec.b.contiguous == "k", b_size)
        self.rows, self.columns = config.m // epilogue.halves_m, config.n // epilogue.halves_n  # The result's
        self.stage_bytes = self.a.bytes + self.b.bytes

        free = SHARED_BYTES - _CONTROL_BYTES
        staged = is_staged(spec)
        self.stages = min((free - staged * MATH_GROUPS * 2 * _SMALL_BUFFER) // self.stage_bytes, _MAX_STAGES)
        spare = (free - self.stages * self.stage_bytes) // MATH_GROUPS
        self.buffer_bytes = _LARGE_BUFFER if spare >= 2 * _LARGE_BUFFER else _SMALL_BUFFER
        self.buffers = min(spare // self.buffer_bytes, 4) if staged else 0  # For each math warpgroup.
        self.out_box = self._out_box(spec) if staged else None
        self.tma_out_box = self.out_box if stores_by_tma(spec) else None

        self.buffers_start = self.stages * self.stage_bytes
        self.control_start = self.buffers_start + MATH_GROUPS * self.buffers * self.buffer_bytes
        self.bytes = self.control_start + _CONTROL_BYTES

    def _out_box(self, spec: GemmSpec) -> Box:
        size = ITEMSIZE[spec.out.dtype]
        columns = math.gcd(self.columns, self.buffer_bytes // (MMA_ROWS * size))
        if spec.out.contiguous == "n":
            return Box("n", columns, "m", MMA_ROWS, size)
        return Box("m", MMA_ROWS, "n", columns, size)


def config_of(spec: GemmSpec) -> HopperConfig:
    assert isinstance(spec.config, HopperConfig)
    return spec.config


def ragged_axis(spec: GemmSpec) -> str | None:
    return spec.form[-1] if spec.form.startswith("ragged") else None


def is_staged(spec: GemmSpec) -> bool:
    """Whether the result goes through shared memory. Only 16-bit elements can be transposed on the way."""
    size = ITEMSIZE[spec.out.dtype]
    return size == 2 or (size < 8 and spec.out.contiguous == "n")


def stores_by_tma(spec: GemmSpec) -> bool:
    return is_staged(spec) and spec.out.aligned and spec.out.contiguous != ragged_axis(spec)


def contiguous_axes(dtype: str, own_axis: str, ragged: str | None) -> list[str]:
    """The axes along which an operand may be contiguous. TMA cannot start a line at a group's boundary."""
    return [axis for axis in (["k", own_axis] if dtype in HALF else ["k"]) if axis != ragged]


def multiplies(dtype: str, tf32: bool) -> bool:
    """Whether wgmma has this element type."""
    return dtype in HALF | FP8 | BYTE_INTEGERS or (dtype == "float32" and tf32)


def refusal(spec: GemmSpec) -> str | None:
    """Why the kernel cannot be built for this spec, or None."""
    config, epilogue = config_of(spec), spec.epilogue
    if not multiplies(spec.a.dtype, spec.tf32):
        return f"wgmma does not multiply {spec.a.dtype}"
    if (
        config.group_rows % (MMA_ROWS * epilogue.halves_m)
        or config.n % (16 * epilogue.halves_n)
        or config.n > 256
    ):
        return "the tile is not made of whole wgmma instructions"
    # fp8 needs one more block of accumulators, in which each stage is summed.
    blocks = config.group_rows // MMA_ROWS + (spec.a.dtype in FP8)
    if blocks * config.n // 2 > _MAX_ACCUMULATORS:
        return "the accumulators do not fit in registers"
    if config.narrowing and (config.narrowing % 16 or config.n % config.narrowing or spec.form != "ragged_n"):
        return "narrowing is for ragged columns, in steps that divide the tile"
    if spec.form == "ragged_m":
        return "ragged rows must be swapped, so that they lie along n"
    if epilogue.interleaved:
        return "it cannot pair an interleaved gate's columns"
    if epilogue.halves_n > 1 and spec.form == "ragged_n":
        return "a gate's halves cannot lie along the ragged axis"
    layout = SharedLayout(spec)
    for operand, side in ((spec.a, layout.a), (spec.b, layout.b)):
        if not operand.aligned or operand.contiguous not in contiguous_axes(
            operand.dtype, side.axis, ragged_axis(spec)
        ):
            return "TMA cannot address an operand"
        if side.extent // side.halves % (8 * side.peers if side.k_major else side.depth):
            return "the tile is not made of whole swizzle patterns"
    if spec.gather and (spec.form != "ragged_n" or layout.b.peers > 1 or not layout.b.k_major):
        return "gathered rows must be ragged and contiguous, and cannot be multicast"
    return None
