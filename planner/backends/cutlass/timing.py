"""The predicted time of a route.

`pieces` counts a route's work, in numbers that no constant enters. Each piece turns its counts into time by
plain arithmetic, so the same code prices one route here and whole arrays of them in a fit.
"""

from __future__ import annotations

from math import ceil, gcd
from typing import NamedTuple

from dsl_kernels.elements import BYTE_INTEGERS, FP8, ITEMSIZE
from dsl_kernels.hopper.config import LINE_BYTES, MMA_ROWS, HopperConfig, SharedLayout
from dsl_kernels.portable.config import PortableConfig
from dsl_kernels.spec import Strides
from planner import constants, cost, devices
from planner.backends.cutlass.lowering import Route
from planner.backends.cutlass.tiling import Tiling, tiling_of
from planner.constants import HopperConstants, PassConstants, PortableConstants
from planner.cost import Piece, overlapped, positive
from planner.devices import Device
from planner.problem import Form, Problem

_SECTOR_BYTES = 32
_FITTED_ON = devices.TARGETS["h100"]
# Where the portable kernel has not been timed, it must promise this much more to be chosen over cuBLAS.
_UNTIMED_MARGIN = 1.2


class HopperWork(NamedTuple):
    """Lines are 128 bytes, for one block and stage. Elements are thousands, for one block and tile."""

    ring: int
    clustered: bool
    pingpong: bool
    dynamic: bool
    listed: bool
    groups: int  # 0 for a dense product.
    cold: float  # From 0 to 1, as the operands grow too large to have stayed in L2.
    waves: float
    rounds: float  # The tiles of the busiest block.
    spread: float  # Of the tiles' times, over their mean.
    longest: float  # The same for the longest tile.
    stages: float
    mma_us: float  # For a stage.
    useful: float  # The share of that which is not padding.
    fp8: bool
    int8: bool
    shared_lines: float
    filled_lines: float
    own_lines: float  # Asked of L2.
    common_lines: float  # Asked of L2 by the neighbouring SM too.
    padding_lines: float
    straddling_lines: float
    split_sector_lines: float
    gathered_lines: float
    elements: float
    staged_bytes: float
    activated: float
    addends: float
    c_elements: float
    direct: float
    direct_skipped: float
    read_us: float
    write_us: float
    straddling_writes: float
    split_sector_writes: float
    direct_writes: bool
    swapped: bool

    def microseconds(self, c: HopperConstants) -> float:
        arithmetic, epilogue = self.stages * self._arithmetic(c), self._epilogue(c)
        read, write = (
            self.read_us * c.read_factor / self.waves,
            self.write_us * self._write_factor(c) / self.waves,
        )

        # All waves but the last keep every SM busy, and the next tile's loads go on during an epilogue.
        full = self.rounds - 1
        hidden = c.handover_us + c.hidden_share * epilogue + positive(epilogue - arithmetic) / 2
        tile = arithmetic + self.pingpong * hidden + (1 - self.pingpong) * epilogue
        search = (self.groups > 0) * c.search_us + self.listed * c.list_tile_us
        tile = overlapped(c.stage_sharpness, tile, self.stages * self._loads(c, 1), search)
        tile = overlapped(c.memory_sharpness, tile, read + write)

        share = 1 - positive(1 - (self.waves - full))
        loop = overlapped(c.stage_sharpness, arithmetic, self.stages * self._loads(c, share))
        last = overlapped(c.memory_sharpness, loop + epilogue, share * (read + write))
        overrun = self.dynamic * (c.drawn_ahead + self.spread * c.uneven_dynamic)
        overrun += (1 - self.dynamic) * self.spread * c.uneven_static * full**0.5
        busy = full * tile + last + overrun * full / (full + 1) * loop
        longest = loop * (self.longest > 1) * self.longest * c.longest_tile
        busy = overlapped(c.stage_sharpness, busy, longest, self.groups * c.group_ns / 1e3)

        start = c.launch_us + self.ring * c.ring_slot_us + self.cold * c.cold_start_us
        start += self.clustered * c.cluster_us + self.dynamic * (1 - self.listed) * c.counter_us
        start += (self.groups > 0) * c.boundaries_us + self.listed * (
            c.list_us + self.groups * c.list_member_us
        )
        # The clock falls only under a load that lasts.
        energy = self._energy(c)
        return start + overlapped(
            c.power_sharpness, busy, energy * (1 + c.sustained_factor * busy / (busy + 100))
        )

    def _arithmetic(self, c: HopperConstants) -> float:
        fp8 = self.fp8 * (c.fp8_mma_factor + self.pingpong * c.fp8_alone_factor)
        reads = c.stage_ns + self.shared_lines * c.shared_line_ns
        return overlapped(c.stage_sharpness, self.mma_us * (c.mma_factor + fp8), reads / 1e3)

    def _loads(self, c: HopperConstants, busy_share: float) -> float:
        """Those of a stage, while this share of the SMs works."""
        tma = (
            self.filled_lines * c.filled_line_ns
            + self.padding_lines * c.padding_line_ns
            + self.straddling_lines * c.straddling_line_ns
            + self.gathered_lines * c.gathered_line_ns
        )
        l2 = busy_share * (
            self.own_lines * c.l2_line_ns
            + self.common_lines * c.l2_common_line_ns
            + self.padding_lines * c.l2_padding_line_ns
            + self.straddling_lines * c.l2_straddling_line_ns
            + self.split_sector_lines * c.l2_split_sector_line_ns
        )
        latency = (c.latency_us + self.cold * c.cold_latency_us) / self.ring
        return overlapped(c.stage_sharpness, tma / 1e3, l2 / 1e3, latency)

    def _write_factor(self, c: HopperConstants) -> float:
        return (
            c.write_factor
            + (1 - self.dynamic) * c.static_write_factor
            + self.straddling_writes * c.straddling_write_factor
            + self.split_sector_writes * c.split_sector_write_factor
            + self.direct_writes
            * (self.swapped * c.direct_swapped_factor + (1 - self.swapped) * c.direct_write_factor)
        )

    def _epilogue(self, c: HopperConstants) -> float:
        return c.tile_us + (1 + self.pingpong * c.lone_epilogue_factor) / 1e3 * (
            self.elements * c.convert_ns
            + self.staged_bytes * c.staged_byte_ns
            + self.activated * c.activation_ns
            + self.addends * c.addend_ns
            + self.c_elements * c.c_ns
            + self.direct * c.direct_ns
            + self.direct_skipped * c.direct_skipped_ns
        )

    def _energy(self, c: HopperConstants) -> float:
        """As the time that it takes at the power limit."""
        arithmetic = self.useful * c.power_mma_factor + (1 - self.useful) * c.power_padding_factor
        arithmetic *= c.power_int8_factor**self.int8 * c.power_pingpong_factor**self.pingpong
        moved = (
            self.shared_lines * c.power_shared_line_ns
            + (self.own_lines + self.common_lines) * c.power_l2_line_ns
        )
        on_chip = self.waves * self.stages * (self.mma_us * arithmetic + moved / 1e3)
        return on_chip + (self.read_us + self.write_us) * c.power_memory_factor


class PortableWork(NamedTuple):
    groups: int
    shared: float  # Tiles for the busiest SM.
    in_turn: float  # Those of them that cannot be resident together.
    stages: float
    mma_us: float
    float64: bool
    lines: float
    unaligned: bool
    unaligned_lines: float
    elements: float
    activated: float
    read_us: float
    write_us: float

    def microseconds(self, c: PortableConstants) -> float:
        mma = self.mma_us * (self.float64 * c.float64_mma_factor + (1 - self.float64) * c.mma_factor)
        loads = (self.lines * c.line_ns + self.unaligned_lines * c.unaligned_line_ns) / 1e3
        epilogue = (self.elements * c.element_ns + self.activated * c.activation_ns) / 1e3
        throughput = self.shared * (self.stages * overlapped(c.sharpness, mma, loads) + epilogue)
        waiting = c.stage_us + self.unaligned * c.unaligned_stage_us
        waiting += self.unaligned_lines * c.unaligned_line_latency_ns / 1e3
        storing = (self.elements * c.element_latency_ns + self.activated * c.activation_ns) / 1e3
        latency = self.in_turn * (self.stages * waiting + c.tile_us + storing)
        memory = self.read_us * c.read_factor + self.write_us * c.write_factor
        start = c.launch_us + (self.groups > 0) * c.boundaries_us + self.groups * c.group_ns / 1e3
        return start + overlapped(c.sharpness, throughput, latency, memory)


class PassWork(NamedTuple):
    packs: int
    pack_us: float
    cached_us: float
    transposing_us: float
    parts: int
    sum_us: float
    result_us: float

    def microseconds(self, c: PassConstants) -> float:
        packing = (
            self.packs * c.pack_us + self.pack_us * c.pack_factor + self.cached_us * c.pack_cached_factor
        )
        summing = (self.parts > 0) * c.sum_us + self.parts * c.sum_part_ns / 1e3 + self.sum_us * c.sum_factor
        return (
            packing
            + self.transposing_us * c.pack_transposing_factor
            + summing
            + self.result_us * c.sum_direct_factor
        )


def seconds(problem: Problem, device: Device, route: Route) -> float:
    margin = 1 if device.capability == _FITTED_ON.capability else _UNTIMED_MARGIN
    return margin * cost.seconds(pieces(problem, device, route))


def pieces(problem: Problem, device: Device, route: Route) -> list[Piece]:
    config, tiling = route.choice.config, tiling_of(problem, route.choice)
    if isinstance(config, HopperConfig):
        product = Piece(_on_hopper(problem, device, route, config, tiling), constants.HOPPER)
    else:
        product = Piece(_on_any_gpu(problem, device, route, config, tiling), constants.PORTABLE)
    if not (route.finish or any(route.packs)):
        return [product]
    return [product, Piece(_passes(problem, device, route), constants.PASSES)]


def _on_hopper(
    problem: Problem, device: Device, route: Route, config: HopperConfig, tiling: Tiling
) -> HopperWork:
    spec, geometry, epilogue, layout = (
        route.spec,
        route.geometry,
        route.spec.epilogue,
        SharedLayout(route.spec),
    )
    rows, columns = tiling.rows / config.cluster_m, tiling.columns / config.cluster_n
    width = tiling.width / config.cluster_n
    a_lines, b_lines = tiling.depth * rows / config.cluster_n, tiling.depth * columns / config.cluster_m
    # Tiles that follow each other run on neighbouring SMs, and lie across the raster's band.
    common = b_lines * (geometry.m > config.m) if geometry.band > 0 else a_lines * (geometry.n > config.n)
    common *= config.cluster == 1
    size, out_size, halves = problem.a.itemsize, ITEMSIZE[spec.out.dtype], 1 + epilogue.gated
    (a_straddles, a_splits), (b_straddles, b_splits) = (
        _misfit(x, size, LINE_BYTES) for x in (geometry.a, geometry.b)
    )
    out_straddles, out_splits = (
        _misfit(geometry.out, out_size, layout.out_box.line_bytes)
        if layout.out_box and spec.out.aligned
        else (0, 0)
    )
    padding = (config.m - rows) / config.cluster_n + (config.n - columns) / config.cluster_m * (
        not spec.gather
    )
    waves = tiling.tiles / (device.sms // config.cluster)
    inside, converted, staged = rows * columns / 1e3, config.m * columns / 1e3, spec.out.aligned
    read_us, write_us = _memory_times(problem, device, route, tiling)
    return HopperWork(
        ring=layout.stages,
        clustered=config.cluster > 1,
        pingpong=config.pingpong,
        dynamic=config.dynamic,
        listed=problem.form is Form.LIST,
        groups=problem.groups * (problem.form is not Form.DENSE),
        cold=read_us / (read_us + 0.3),
        waves=waves,
        rounds=_whole_waves(waves, tiling),
        spread=tiling.spread,
        longest=tiling.longest,
        stages=tiling.stages,
        mma_us=_stage_time(config.m * width, size, device.peak(problem.a.dtype, "tf32"), device),
        useful=rows * columns / (config.m * width) * tiling.depth,
        fp8=problem.a.dtype in FP8,
        int8=problem.a.dtype in BYTE_INTEGERS,
        shared_lines=config.m / MMA_ROWS * (MMA_ROWS + width),
        filled_lines=config.m + config.n,
        own_lines=a_lines + b_lines - common,
        common_lines=common,
        padding_lines=padding,
        straddling_lines=a_lines * a_straddles + b_lines * b_straddles,
        split_sector_lines=a_lines * a_splits + b_lines * b_splits,
        gathered_lines=b_lines * spec.gather,
        elements=converted,
        staged_bytes=staged * inside * out_size / halves,
        activated=converted / halves * (epilogue.activation not in (None, "relu")),
        addends=converted * (bool(epilogue.bias) + epilogue.alpha_vector + epilogue.row_scale),
        c_elements=inside * bool(epilogue.c),
        direct=inside / halves * (not staged),
        direct_skipped=(config.m * config.n / 1e3 - inside) * (not staged),
        read_us=read_us,
        write_us=write_us,
        straddling_writes=out_straddles,
        split_sector_writes=out_splits,
        direct_writes=not staged,
        swapped=route.choice.swapped,
    )


def _on_any_gpu(
    problem: Problem, device: Device, route: Route, config: PortableConfig, tiling: Tiling
) -> PortableWork:
    spec = route.spec
    float64 = spec.epilogue.accumulator == "float64"
    # The portable kernel widens fp8 to 16 bits.
    dtype = "float64" if float64 else "float16" if problem.a.dtype in FP8 else problem.a.dtype
    # Newer GPUs have their higher rates only in instructions that this kernel lacks.
    peak = min(
        device.peak(dtype, problem.precision),
        _FITTED_ON.peak(dtype, problem.precision) * device.sms / _FITTED_ON.sms,
    )
    resident = (
        max(1, config.blocks_per_sm(problem.a.dtype, device.shared_memory))
        if device.sms == device.total_sms
        else 1
    )
    unaligned = tiling.rows * (not spec.a.aligned) + tiling.columns * (not spec.b.aligned)
    elements = tiling.rows * tiling.columns / 1e3
    return PortableWork(
        problem.groups * (problem.form is not Form.DENSE),
        max(_whole_waves(tiling.tiles / device.sms, tiling), tiling.longest),
        max(_whole_waves(tiling.tiles / device.sms / resident, tiling), tiling.longest),
        tiling.stages,
        _stage_time(config.m * config.n, problem.a.itemsize, peak, device),
        float64,
        config.m + config.n,
        unaligned > 0,
        unaligned * tiling.depth * 2 / problem.a.itemsize,
        elements,
        elements * (spec.epilogue.activation not in (None, "relu")),
        *_memory_times(problem, device, route, tiling),
    )


def _passes(problem: Problem, device: Device, route: Route) -> PassWork:
    packs = [pack for pack in route.packs if pack]
    copied = 2 * sum(pack.nbytes for pack in packs)
    cached = min(copied, device.l2_bytes // 2)
    transposed = sum(pack.nbytes for pack in packs if abs(pack.source_strides[pack.axis]) > 1)
    parts, result = (
        (route.finish.parts_bytes, problem.bytes_of("out") + problem.bytes_of("c"))
        if route.finish
        else (0, 0)
    )
    per_byte = 1e6 / device.bandwidth
    return PassWork(
        len(packs),
        (copied - cached) * per_byte,
        cached * per_byte,
        transposed * per_byte,
        route.choice.splits * bool(route.finish),
        parts * per_byte,
        result * per_byte,
    )


def _stage_time(elements: float, itemsize: int, peak: float, device: Device) -> float:
    return 2e6 * elements * LINE_BYTES / itemsize * device.sms / peak


def _whole_waves(waves: float, tiling: Tiling) -> float:
    """Rounded up; or where offsets make the number of tiles uncertain, by as much as can be expected."""
    doubt = min(1, 3 * waves * tiling.doubt / tiling.tiles)
    return max(1, (1 - doubt) * ceil(waves) + doubt * (waves + 1 / 2))


def _memory_times(problem: Problem, device: Device, route: Route, tiling: Tiling) -> tuple[float, float]:
    """Those of reading and of writing, at the memory's peak rate."""
    per_byte = 1e6 / device.bandwidth
    if route.finish:  # Its parts stay in L2, as far as they fit.
        return tiling.operand_bytes * per_byte, max(
            route.finish.parts_bytes - device.l2_bytes / 4, 0
        ) * per_byte
    return (tiling.operand_bytes + tiling.c_bytes) * per_byte, tiling.out_bytes * per_byte


def _misfit(strides: Strides, itemsize: int, line_bytes: int) -> tuple[float, float]:
    """For each 128 bytes that TMA moves: how often a line of L2 is entered midway, and how often a sector."""
    step = gcd(max(strides.row, strides.col) * itemsize, LINE_BYTES)
    return 1 - step / LINE_BYTES, (step < _SECTOR_BYTES) * LINE_BYTES / line_bytes
