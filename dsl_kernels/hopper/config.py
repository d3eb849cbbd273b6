"""The Hopper kernel's configurations, and how each divides shared memory. Does not import the DSL."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Final, NamedTuple

from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.hopper.four_bits import DEEPEST, Weights
from dsl_kernels.hopper.scaling import BATCH, BATCHES, Scales, StagedScales, pitch_of
from dsl_kernels.hopper.transposing import Transposing
from dsl_kernels.spec import GemmSpec, TileConfig

SHARED_BYTES: Final = 232448
LINE_BYTES: Final = 128  # A stage's depth, and the span of the widest swizzle.
MMA_ROWS: Final = 64
MATH_GROUPS: Final = 2
MOST_IN_A_CLUSTER: Final = 8
FLAG_BYTES: Final = 256

_CONTROL_BYTES: Final = 1024  # Barriers and the tile queue.
MAX_STAGES: Final = 24
_ENOUGH_STAGES: Final = 4
_MAX_TERM_SLOTS: Final = 8
_SMALL_BUFFER, _LARGE_BUFFER = 4096, 8192
_BUFFER_OF_SEVERAL: Final = 2048  # With further results, which also leave few registers for a box.
_WIDEST_WHOLE: Final = 192
DOT_BYTES: Final = 256  # For one box: a float32 for each column and warp.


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


@dataclass(frozen=True)
class ScaledConfig(HopperConfig):
    """Each stage's sum is multiplied by its operands' scales as it is promoted to float32."""

    a: Scales | None = None
    b: Scales | None = None
    widens: bool = False  # b has 16 bits, and a is converted to its type in registers.

    entry: ClassVar = "dsl_kernels.hopper.kernel:launch_scaled"

    def __str__(self) -> str:
        return f"{super().__str__()}{' widened' * self.widens} scaled"


@dataclass(frozen=True)
class UnpackingConfig(HopperConfig):
    """a is the bytes of 4-bit weights, which are converted to b's type in registers."""

    depth: int = DEEPEST  # A stage's terms.
    weights: Weights | None = None

    entry: ClassVar = "dsl_kernels.hopper.kernel:launch_unpacking"

    def __str__(self) -> str:
        return f"{super().__str__()} depth {self.depth} unpacking"


class Box(NamedTuple):
    """What one TMA instruction moves: `outer` lines of `inner` contiguous elements, swizzled over a line."""

    inner_axis: str
    inner: int
    outer_axis: str
    outer: int
    itemsize: int
    swizzled: bool = True

    @property
    def line_bytes(self) -> int:
        return self.inner * self.itemsize

    @property
    def bytes(self) -> int:
        return self.outer * self.line_bytes

    @property
    def room(self) -> int:
        """From one box to the next, as TMA aligns them."""
        return self.bytes + -self.bytes % LINE_BYTES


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
    step: int = 0  # If not 0, only as many lines are loaded as a tile needs, in whole steps.
    paired: bool = False  # A gate's two places for each of the result's lie side by side.
    panels: int = 1  # So many such parts, one after the other along k, are as deep as the other operand's.
    line: int = LINE_BYTES
    packing: int = 1  # The terms in an item.

    @property
    def depth(self) -> int:
        return self.line // self.itemsize * self.packing

    @property
    def bytes(self) -> int:
        return self.extent * self.line

    @property
    def boxes(self) -> list[Box]:
        """A tensor map's box is fixed, so a share of any length goes as a sum of powers of two."""
        if not self.k_major:
            return [Box(self.axis, self.depth, "k", self.depth // self.peers, self.itemsize)]
        share = self.extent // self.halves // self.peers
        lines = [share]
        if self.step:
            lines = [self.step << bit for bit in reversed(range((-(-share // self.step)).bit_length()))]
        return [Box("k", self.depth // self.packing, self.axis, count, self.itemsize) for count in lines]


class SharedLayout:
    """Shared memory from its start: the stages, each math warpgroup's buffers, barriers, then scales.

    A warpgroup has `buffers` sets for the staged store, each with a buffer for every half of every result.
    Then come its `term_slots`, likewise for the terms that TMA loads. The warps' dots follow the last of all.
    """

    def __init__(self, spec: GemmSpec) -> None:
        config, epilogue = config_of(spec), spec.epilogue
        a_size, b_size = ITEMSIZE[spec.a.dtype], ITEMSIZE[spec.b.dtype]
        step = 0 if spec.gather else config.narrowing
        a = Side("m", config.m, epilogue.halves_m, config.cluster_n, spec.a.contiguous == "k", a_size)
        b = Side("n", config.n, epilogue.halves_n, config.cluster_m, spec.b.contiguous == "k", b_size, step)
        weights = None
        if isinstance(config, UnpackingConfig):
            a, weights = a._replace(line=config.depth // 2, packing=2), config.weights
        b = b._replace(panels=a.depth // b.depth)
        self.a, self.b = (
            side._replace(halves=1, paired=side.halves > 1) if epilogue.interleaved else side
            for side in (a, b)
        )
        # Of 64 rows of the result, a warp has eight from `warp_rows` times its number, and eight more `lower`
        # rows further down. Where two blocks of accumulators make them, each gives one of the eights.
        self.warp_rows, self.lower = (8, MMA_ROWS // 2) if self.a.paired else (16, 8)
        self.rows, self.columns = config.m // epilogue.halves_m, config.n // epilogue.halves_n  # The result's
        self.parts, self.b_start = self._parts(weights)
        self.stage_bytes = self.b_start + self.b.panels * self.b.bytes
        self.terms = [(name, half) for name in spec.lined_up for half in epilogue.halves_of(name)]

        self.scales = self._scales(config) if isinstance(config, ScaledConfig) else {}
        self.scales_pitch = pitch_of(max((side.end for side in self.scales.values()), default=0))
        scales_bytes = (
            BATCHES * (BATCH * self.scales_pitch + 16) if self.scales else 0
        )  # With their barriers.

        wide = [("wide_out", half) for half in epilogue.halves_of("wide_out")]
        self.results = [("out", 0), *(wide if "wide_out" in epilogue.written else ())]

        # A warpgroup's: two boxes' shares of dots, and for each of a tile's columns its row_scale and dots.
        self.dot_room = 2 * DOT_BYTES + 4 * config.n * (1 + config.group_rows // MMA_ROWS)
        dot_bytes = MATH_GROUPS * self.dot_room * ("dots" in epilogue.written)
        free = SHARED_BYTES - _CONTROL_BYTES - scales_bytes - dot_bytes
        staged, each = is_staged(spec), len(self.results)
        small = _BUFFER_OF_SEVERAL if epilogue.written else _SMALL_BUFFER
        least = MATH_GROUPS * 2 * (staged * each + len(self.terms)) * small
        least += Transposing.least_bytes(epilogue)
        # Nothing hides a scaled tile's epilogue, so it should not wait for its stores as well.
        is_exposed = self.scales and self.b.panels == 1 and not (config.pingpong or spec.fitted or self.terms)
        reserved = MATH_GROUPS * 3 * _LARGE_BUFFER if is_exposed and staged else 0
        self.stages = min((free - max(least, reserved)) // self.stage_bytes, MAX_STAGES)
        if self.terms and self.stages > _ENOUGH_STAGES:  # Terms that arrive early are worth a stage.
            self.stages -= free - self.stages * self.stage_bytes < 2 * least
        spare = (free - self.stages * self.stage_bytes) // MATH_GROUPS
        roomy = spare >= 2 * (1 + 2 * len(self.terms)) * _LARGE_BUFFER
        self.buffer_bytes = _LARGE_BUFFER if roomy and not epilogue.written else small
        self.out_box = self._out_box(spec) if staged else None
        self.tma_out_box = self.out_box if stores_by_tma(spec) else None
        count, self.term_slots, self.late_share = spare // self.buffer_bytes, 0, 0.0
        if self.terms and self.out_box:
            elements = config.group_rows * config.n // (1 + epilogue.gated)
            boxes = elements // (self.out_box.inner * self.out_box.outer)
            self.term_slots = min((count - 2 * each) // len(self.terms), boxes, _MAX_TERM_SLOTS)
            self.late_share = 1 - self.term_slots / boxes  # Of the boxes, loaded only during the epilogue.
        sets = (count - self.term_slots * len(self.terms)) // each
        self.buffers = min(sets, 2 if dot_bytes else 4) if staged else 0

        self.buffers_start = self.stages * self.stage_bytes
        self.group_bytes = (self.buffers * each + self.term_slots * len(self.terms)) * self.buffer_bytes
        self.transposing = Transposing.of(epilogue, config.group_rows, config.n, MATH_GROUPS * spare)
        self.group_bytes += spare // 16 * 16 * epilogue.quantises
        self.dots_start = self.buffers_start + MATH_GROUPS * self.group_bytes
        self.control_start = self.dots_start + dot_bytes
        self.scales_start = self.control_start + _CONTROL_BYTES
        self.bytes = self.scales_start + scales_bytes

    def _scales(self, config: ScaledConfig) -> dict[str, StagedScales]:
        """Those of b come first, as they are read in aligned pairs."""
        scales, start = {}, 0
        for name, own, side, unit in (
            ("b", config.b, self.b, config.narrowing or config.n // self.b.halves),
            ("a", config.a, self.a, config.group_rows // self.a.halves),
        ):
            if own:
                scales[name] = StagedScales.of(own, side.extent // side.halves, side.halves, unit, start)
                start = scales[name].end
        return scales

    def _parts(self, weights: Weights | None) -> tuple[dict[str, tuple[int, Box]], int]:
        """Where a stage has the boxes of 4-bit weights' scales and zero points, half by half; and then b."""
        if weights is None:
            return {}, self.a.bytes
        parts, start, groups = {}, self.a.bytes, -(-self.a.depth // weights.group)
        for name, size in weights.itemsizes.items():
            parts[name] = start, (box := Box("m", self.a.extent // self.a.halves, "k", groups, size, False))
            start += self.a.halves * box.room
        return parts, start + -start % (8 * LINE_BYTES)

    def fitted_stages(self, columns: int) -> tuple[int, int]:
        """The bytes of a stage for a block's tile of this width, and how many the stages' room then holds."""
        stage_bytes = self.b_start + self.b.panels * columns * LINE_BYTES
        return stage_bytes, min(self.buffers_start // stage_bytes, MAX_STAGES)

    def _out_box(self, spec: GemmSpec) -> Box:
        size = ITEMSIZE[spec.out.dtype]
        columns = math.gcd(self.columns, self.buffer_bytes // (MMA_ROWS * size))
        if spec.form == "ragged_m":
            columns = math.gcd(columns, spec.config.narrowing)
        if spec.out.contiguous == "n":
            return Box("n", columns, "m", MMA_ROWS, size)
        return Box("m", MMA_ROWS, "n", columns, size)


@lru_cache(maxsize=1024)
def layout_of(spec: GemmSpec) -> SharedLayout:
    return SharedLayout(spec)


def part_bytes(config: TileConfig) -> int:
    """The scratch in which one block leaves its part of a sum: a word for each math warp, then the sums."""
    return FLAG_BYTES + config.m * config.n * 4


def config_of(spec: GemmSpec) -> HopperConfig:
    assert isinstance(spec.config, HopperConfig)
    return spec.config


def ragged_axis(spec: GemmSpec) -> str | None:
    return spec.form[-1] if spec.form.startswith("ragged") else None


def summed_columns(spec: GemmSpec) -> int:
    """Those of one wgmma. Beside the sums of a wide scaled tile, registers hold only half of a stage's."""
    config = spec.config
    is_wide = config.n > _WIDEST_WHOLE and config.narrowing in (0, config.n // 2)
    return config.n // 2 if is_wide and isinstance(config, ScaledConfig) and not config.widens else config.n


def folds(spec: GemmSpec) -> bool:
    """Whether both warpgroups take the rows of a tile that has only 64, and share out its columns."""
    config = config_of(spec)
    has_a_block_each = config.m == MATH_GROUPS * MMA_ROWS and not config.pingpong
    return spec.form == "ragged_m" and has_a_block_each and config.narrowing > 0


def has_unowned_tiles(spec: GemmSpec) -> bool:
    return ragged_axis(spec) in ("m", "n")


def is_staged(spec: GemmSpec) -> bool:
    """Whether the result goes through shared memory. Only 16-bit elements can be transposed on the way."""
    size = ITEMSIZE[spec.out.dtype]
    return size == 2 or (size < 8 and spec.out.contiguous == "n" and not spec.epilogue.quantises)


def stores_by_tma(spec: GemmSpec) -> bool:
    return is_staged(spec) and spec.out.aligned and spec.out.contiguous != ragged_axis(spec)
