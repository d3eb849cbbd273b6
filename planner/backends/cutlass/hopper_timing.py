"""The Hopper kernel's work, counted, and the time that it takes."""

from __future__ import annotations

from math import ceil, gcd, sqrt
from typing import NamedTuple

from dsl_kernels.elements import FP8, ITEMSIZE
from dsl_kernels.hopper.config import LINE_BYTES, MMA_ROWS, Box, config_of, layout_of
from dsl_kernels.spec import Strides
from planner.backends.constants import HopperConstants
from planner.backends.cost import effort_of, evicted_share, overlapped, positive, wave_footprint
from planner.backends.cutlass.routes import Route
from planner.backends.cutlass.tiling import Tiling, memory_times, stage_time
from planner.model.devices import Device
from planner.model.problem import Form, Problem

_SECTOR_BYTES = 32
_RAMP_US = 6  # Shorter streams of reads end before they reach the memory's full rate.
_DEEP_STAGES, _MANY_WAVES = 192, 10
_ABSORBED_US = 8  # L2 takes in a result that would take about this long to write.
_ALWAYS_CACHED_US = 0.3  # Operands that take less than this to read tend to be in L2 already.


class HopperWork(NamedTuple):
    ring: int  # Stages in shared memory.
    clustered: bool
    pingpong: bool
    dynamic: bool
    listed: bool
    groups: int  # 0 for a dense product.
    waves: float
    rounds: float  # The tiles of the busiest block.
    spread: float
    longest: float
    stages: float

    # For one block and stage. Lines are 128 bytes.
    mma_us: float
    useful: float  # The share of that which is not padding.
    fp8: bool
    shared_lines: float
    filled_lines: float
    own_lines: float  # Asked of L2.
    common_lines: float  # Asked of L2 by the neighbouring SM too.
    padding_lines: float
    short_lines: float  # Those that the end of K cuts short.
    straddling_lines: float
    split_sector_lines: float
    gathered_lines: float
    gathers_terms: bool  # And not rows.

    # For one block and tile. Elements are in thousands.
    boxes: float
    code: float  # The elements that its epilogue is unrolled over, which a first tile must fetch.
    converted: float
    activated: float
    sloped: float  # By a backward pass.
    addends: float
    staged_terms: float  # Of the result's shape, by TMA.
    late_terms: float  # Those of them that find no slot before the epilogue.
    c_elements: float  # The others.
    tma_bytes: float
    threads_elements: float  # Stored without TMA.
    threads_slots: float  # The same, with the idle threads of a line that is not full.

    # For the whole product, at the memory's peak rate.
    read_us: float
    reread_us: float
    drift_us: float
    unshared_us: float
    write_us: float
    straddling_writes: float
    split_sector_writes: float
    threads_write: bool

    def microseconds(self, c: HopperConstants) -> float:
        cold = self.read_us / (self.read_us + _ALWAYS_CACHED_US)
        start = (
            c.launch_us + cold * c.cold_start_us + self.clustered * c.cluster_us + self.code * c.code_ns / 1e3
        )
        start += (
            self.read_us / (self.read_us + _RAMP_US) * (c.ramp_us + positive(1 - self.waves) * c.idle_ramp_us)
        )
        start += (self.groups > 0) * c.boundaries_us + self.dynamic * (1 - self.listed) * c.counter_us
        start += self.listed * (c.list_us + self.groups * c.list_member_us)
        return start + self._busy(c, cold) * (1 + self._parting(c)) + self._lost_to_power(c)

    def _parting(self, c: HopperConstants) -> float:
        """Over many deep tiles, ping-pong blocks on a dynamic schedule were timed to fall behind."""
        depth = positive(self.stages / _DEEP_STAGES - 1) * self.waves / (self.waves + _MANY_WAVES)
        return self.pingpong * self.dynamic * depth * c.parting_factor

    def _busy(self, c: HopperConstants, cold: float) -> float:
        arithmetic, epilogue = self.stages * self._arithmetic(c), self._epilogue(c)
        memory = self._memory(c) / self.waves

        # All waves but the last keep every SM busy, and the next tile's loads go on during an epilogue.
        full = self.rounds - 1
        hidden = c.handover_us + c.hidden_share * epilogue + positive(epilogue - arithmetic) / 2
        tile = arithmetic + self.pingpong * hidden + (1 - self.pingpong) * epilogue
        search = (self.groups > 0) * c.search_us + self.listed * c.list_tile_us + self.dynamic * c.draw_us
        tile = overlapped(c.stage_sharpness, tile, self.stages * self._loads(c, cold, 1), search)
        tile = overlapped(c.memory_sharpness, tile, memory)

        share = 1 - positive(1 - (self.waves - full))
        loop = overlapped(c.stage_sharpness, arithmetic, self.stages * self._loads(c, cold, share))
        last = overlapped(c.memory_sharpness, loop + epilogue, share * memory)

        static_overrun = self.spread * c.uneven_static * full**0.5
        overrun = (
            self.dynamic * (c.drawn_ahead + self.spread * c.uneven_dynamic)
            + (1 - self.dynamic) * static_overrun
        )
        busy = full * tile + last + overrun * full / (full + 1) * tile
        longest = loop * (self.longest > 1) * self.longest * c.longest_tile
        return overlapped(c.stage_sharpness, busy, longest, self.groups * c.group_ns / 1e3)

    def _arithmetic(self, c: HopperConstants) -> float:
        fp8 = self.fp8 * (c.fp8_mma_factor + self.pingpong * c.fp8_alone_factor)
        reads = c.stage_ns + self.shared_lines * c.shared_line_ns
        stall = (self.gathered_lines > 0) * c.gather_stall_ns * self._gathering(c) / 1e3
        return overlapped(c.stage_sharpness, self.mma_us * (c.mma_factor + fp8), reads / 1e3) + stall

    def _loads(self, c: HopperConstants, cold: float, busy_share: float) -> float:
        """Those of a stage, while this share of the SMs works."""
        tma = self.filled_lines * c.filled_line_ns + self.padding_lines * c.padding_line_ns
        tma += self.straddling_lines * c.straddling_line_ns + self.short_lines * c.short_line_ns
        gather = (self.gathered_lines > 0) * c.gather_stage_ns + self.gathered_lines * c.gathered_line_ns
        gather *= self._gathering(c)
        l2 = self.own_lines * c.l2_line_ns + self.common_lines * c.l2_common_line_ns
        l2 += self.padding_lines * c.l2_padding_line_ns + self.straddling_lines * c.l2_straddling_line_ns
        l2 += self.split_sector_lines * c.l2_split_sector_line_ns + self.short_lines * c.l2_short_line_ns
        latency = 1e3 * (c.latency_us + cold * c.cold_latency_us) / self.ring
        return overlapped(c.stage_sharpness, tma, gather, busy_share * l2, latency) / 1e3

    def _gathering(self, c: HopperConstants) -> float:
        return c.gathered_terms_factor**self.gathers_terms

    def _epilogue(self, c: HopperConstants) -> float:
        ns = self.converted * c.convert_ns + self.activated * c.activation_ns
        ns += self.addends * c.addend_ns + self.c_elements * c.c_ns + self.tma_bytes * c.tma_byte_ns
        ns += self.sloped * c.slope_ns
        ns += self.staged_terms * c.staged_ns + self.late_terms * c.late_ns
        ns += self.threads_elements * c.threads_element_ns + self.threads_slots * c.threads_slot_ns
        return c.tile_us + (self.boxes * c.box_ns + ns * (1 + self.pingpong * c.lone_epilogue_factor)) / 1e3

    def _memory(self, c: HopperConstants) -> float:
        beyond_l2 = self.write_us / (self.write_us + _ABSORBED_US)
        write = c.write_factor + (1 - self.dynamic) * beyond_l2 * (
            c.static_write_factor + self.spread * c.uneven_write_factor
        )
        write += (
            self.straddling_writes * c.straddling_write_factor + self.threads_write * c.threads_write_factor
        )
        write += self.split_sector_writes * c.split_sector_write_factor
        read = (
            self.read_us * c.read_factor + self.reread_us * c.reread_factor + self.drift_us * c.drift_factor
        )
        return read + self.write_us * write

    def _lost_to_power(self, c: HopperConstants) -> float:
        """The GPU lowers its clock as it nears its power limit, so energy costs time, whatever overlaps."""
        arithmetic = self.useful * c.power_mma_factor + (1 - self.useful) * c.power_padding_factor
        arithmetic *= c.power_pingpong_factor ** (self.pingpong * (1 - 1 / self.rounds))
        lines = self.shared_lines * c.power_shared_line_ns + self.own_lines * c.power_l2_line_ns
        lines += self.common_lines * c.power_common_line_ns
        memory = (self.read_us + self.write_us) * c.power_memory_factor
        memory += self.reread_us * c.power_reread_factor + self.unshared_us * c.power_unshared_factor
        lost = self.waves * self.stages * (self.mma_us * arithmetic + lines / 1e3) + memory
        return lost * (1 + c.sustained_factor * lost / (lost + c.sustained_us))


def work_of(problem: Problem, device: Device, route: Route, tiling: Tiling) -> HopperWork:
    spec, geometry, epilogue = route.spec, route.geometry, route.spec.epilogue
    config, layout, size = config_of(spec), layout_of(spec), problem.a.itemsize
    waves = tiling.tiles / (device.sms // config.cluster)
    rounds = tiling.rounded_up(waves)
    in_step = problem.form is Form.DENSE and not config.dynamic

    rows, columns = tiling.rows / config.cluster_m, tiling.columns / config.cluster_n
    width = tiling.width / config.cluster_n
    a_lines, b_lines = tiling.depth * rows / config.cluster_n, tiling.depth * columns / config.cluster_m
    b_padding = 0 if spec.gather else (config.n - columns) / config.cluster_m
    # Tiles that follow each other across the raster's band run on neighbouring SMs. Stores by threads take
    # uneven times, which soon puts them out of step.
    common = b_lines * (geometry.m > config.m) if geometry.band > 0 else a_lines * (geometry.n > config.n)
    common *= (in_step and config.cluster == 1) / (1 if spec.out.aligned else rounds)
    a_straddles, a_splits = misfit(geometry.strides.a, size, LINE_BYTES)
    b_straddles, b_splits = misfit(geometry.strides.b, size, LINE_BYTES)

    out_rows, out_columns = rows / epilogue.halves_m, columns / epilogue.halves_n
    if problem.form is Form.DENSE:  # With few waves it is a whole tile that ends last, and not a mean one.
        out_rows += (min(layout.rows, geometry.m) - out_rows) / rounds
        out_columns += (min(layout.columns, geometry.n) - out_columns) / rounds
    by_tma, out_size = spec.out.aligned, ITEMSIZE[spec.out.dtype]
    box = layout.out_box or Box("n", layout.columns, "m", MMA_ROWS, out_size)
    box_columns = box.inner if box.inner_axis == "n" else box.outer
    boxes_across = ceil(out_columns / box_columns)
    stored, converted = out_rows * out_columns / 1e3, layout.rows * boxes_across * box_columns / 1e3
    slots = out_rows * boxes_across * box_columns if box.inner_axis == "n" else layout.rows * out_columns
    halves, activated = 1 + epilogue.gated, effort_of(epilogue.activation)
    ranks = [len(epilogue.axes_of(name)) for name, _ in epilogue.terms]
    out_straddles, out_splits = misfit(geometry.strides.out, out_size, box.line_bytes)

    read_us, write_us = memory_times(device, route, tiling)
    wave_bytes, missed = wave_footprint(device, config.m * config.n, tiling.stages * LINE_BYTES)
    # On a static schedule, blocks with unequal tiles drift apart as a random walk does, and share less.
    drift = tiling.spread * (tiling.operand_bytes + tiling.out_bytes) / sqrt(rounds) * (not config.dynamic)
    filled = sqrt(rows * columns / (config.m * config.n))
    per_byte = 1e6 / device.bandwidth
    requested_bytes = tiling.tiles * config.cluster * tiling.stages * (a_lines + b_lines) * LINE_BYTES
    shared_bytes = tiling.operand_bytes * positive(1 - tiling.operand_bytes / max(requested_bytes, 1))
    return HopperWork(
        ring=layout.stages,
        clustered=config.cluster > 1,
        pingpong=config.pingpong,
        dynamic=config.dynamic,
        listed=problem.form is Form.LIST,
        groups=problem.groups * (problem.form is not Form.DENSE),
        waves=waves,
        rounds=rounds,
        spread=tiling.spread,
        longest=tiling.longest,
        stages=tiling.stages,
        mma_us=stage_time(config.m * width, size, device.peak(problem.a.dtype, "tf32") / device.sms),
        useful=rows * columns / (config.m * width) * tiling.depth,
        fp8=problem.a.dtype in FP8,
        shared_lines=config.m / MMA_ROWS * (MMA_ROWS + width),
        filled_lines=config.m + config.n,
        own_lines=a_lines + b_lines - common,
        common_lines=common,
        padding_lines=(config.m - rows) / config.cluster_n + b_padding,
        short_lines=(1 - tiling.depth) * (rows / config.cluster_n + columns / config.cluster_m),
        straddling_lines=a_lines * a_straddles + b_lines * b_straddles,
        split_sector_lines=a_lines * a_splits + b_lines * b_splits,
        gathers_terms=spec.gather and spec.form == "ragged_k",
        gathered_lines=columns * spec.gather,
        boxes=boxes_across * config.group_rows / MMA_ROWS / epilogue.halves_m,
        code=config.group_rows * config.n / 1e3 * (1 + activated + (not by_tma)),
        converted=converted * max(halves, len(layout.results)),
        activated=converted * activated,
        sloped=converted * ("kept" in spec.lined_up),
        addends=converted * halves * ranks.count(1),
        staged_terms=stored * len(layout.terms),
        late_terms=stored * len(layout.terms) * layout.late_share,
        c_elements=stored * halves * (ranks.count(2) - len(spec.lined_up)),
        tma_bytes=stored * out_size * by_tma * len(layout.results),
        threads_elements=stored * (not by_tma),
        threads_slots=slots / 1e3 * (not by_tma),
        read_us=read_us,
        reread_us=per_byte * missed * positive(waves * filled * wave_bytes - tiling.operand_bytes),
        unshared_us=per_byte * missed * positive(requested_bytes - tiling.operand_bytes) * (not in_step),
        drift_us=per_byte * evicted_share(device, drift) * shared_bytes,
        write_us=write_us,
        straddling_writes=out_straddles,
        split_sector_writes=out_splits,
        threads_write=not by_tma,
    )


def misfit(strides: Strides, itemsize: int, line_bytes: int) -> tuple[float, float]:
    """For each 128 bytes that are moved: how often a line of L2 is entered midway, and how often a sector."""
    step = gcd(max(strides.row, strides.col) * itemsize, LINE_BYTES)
    return 1 - step / LINE_BYTES, (step < _SECTOR_BYTES) * LINE_BYTES / line_bytes
