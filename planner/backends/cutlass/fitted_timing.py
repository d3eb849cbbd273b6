"""The work of a product in fitted tiles, and the time that it takes.

All of it is arithmetic that NumPy can do on arrays, so that one pass weighs every way to cut a product.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from dsl_kernels.hopper.config import LINE_BYTES, MAX_STAGES, MMA_ROWS, config_of, layout_of
from dsl_kernels.operands import ROW
from dsl_kernels.spec import GemmSpec
from planner.backends.constants import FittedConstants
from planner.backends.cost import effort_of, evicted_share, overlapped, positive, smaller
from planner.backends.cutlass.fitting import GROUP_SMS, count_slots
from planner.backends.cutlass.hopper_timing import misfit
from planner.backends.cutlass.orientation import strides_of
from planner.backends.cutlass.routes import BAND_ELEMENTS
from planner.backends.cutlass.tiling import operand_bytes_of, stage_time
from planner.model.devices import Device
from planner.model.problem import Problem

_RAMP_US = 6  # Shorter streams of reads end before they reach the memory's full rate.
_SHARPNESS = 8  # Of `overlapped`.


class Tiles(NamedTuple):
    """What a kernel fixes: numbers, or an array of them for many kernels."""

    swapped: Any
    rows: Any
    columns: Any  # The most.
    cluster_m: Any
    cluster_n: Any
    pingpong: Any
    ring_lines: Any  # The room for stages.
    late_terms: Any  # The share of a tile's staged terms that have no slot until its epilogue starts.

    @classmethod
    @lru_cache(maxsize=1024)
    def of(cls, spec: GemmSpec) -> Tiles:
        config, layout = config_of(spec), layout_of(spec)
        sides = config.m, config.n, config.cluster_m, config.cluster_n
        return cls(
            spec.swapped, *sides, config.pingpong, layout.buffers_start // LINE_BYTES, layout.late_share
        )


class FittedWork(NamedTuple):
    full_waves: float
    last_share: float  # Of the SMs, in the last wave.
    last_tiles: float  # The share of the tiles that it has.
    stages: float
    last_stages: float
    pingpong: float
    huge: float  # Whether a cluster takes half of a group of SMs.
    crowded: float  # Whether too few SMs are idle for a kernel like it to start early.

    # For one block and stage. Lines are 128 bytes. The band's operand is the one that a wave has all of.
    ring: float
    mma_us: float
    shared_lines: float
    filled_lines: float
    padding_lines: float
    band_lines: float  # Asked of L2, as are the next.
    swept_lines: float
    band_multicast: float
    band_misses: float  # Those of them that no other SM of the group asks for at the same time.
    swept_misses: float
    straddling: float

    # For one block and tile, in thousands.
    elements: float
    unswapped: float
    activated: float
    addends: float
    staged_terms: float
    late_terms: float
    loaded_terms: float
    teams: float  # The parts that meet in a cluster.
    streamed: float  # Those that meet in scratch.

    # For the whole product, at the memory's peak rate.
    read_us: float
    reread_us: float
    write_us: float

    def microseconds(self, c: FittedConstants) -> float:
        filling = self.filled_lines * c.filled_line_ns + self.padding_lines * c.padding_line_ns
        own = overlapped(
            _SHARPNESS,
            self.mma_us * c.mma_factor,
            (c.stage_ns + self.shared_lines * c.shared_line_ns + filling) / 1e3,
            c.latency_us / self.ring,
        )
        l2 = (self.band_lines + self.swept_lines) * c.asked_line_ns + self.band_misses * c.band_line_ns
        l2 += self.band_lines * self.band_multicast * c.band_multicast_ns
        l2 = (l2 + self.swept_misses * c.swept_line_ns) * (1 + self.straddling * c.straddling_factor)
        stage = overlapped(_SHARPNESS, own, l2 / 1e3)
        last_stage = overlapped(_SHARPNESS, own, l2 * self.last_share / 1e3)

        each = c.element_ns + self.activated * c.activation_ns
        each += self.addends * c.addend_ns + self.staged_terms * c.staged_ns + self.late_terms * c.late_ns
        each += self.loaded_terms * c.loaded_ns
        epilogue = self.elements * each * (1 + self.pingpong * c.lone_epilogue_factor) / 1e3
        loop = self.stages * stage
        hidden = c.hidden_share * epilogue + positive(epilogue - loop) / 2
        tile = loop + c.tile_us + epilogue + self.pingpong * (hidden - epilogue)

        memory = (
            self.read_us * c.read_factor + self.reread_us * c.reread_factor + self.write_us * c.write_factor
        )
        busy = overlapped(c.memory_sharpness, self.full_waves * tile, memory * (1 - self.last_tiles))
        busy += overlapped(c.memory_sharpness, self.last_stages * last_stage, memory * self.last_tiles)
        busy *= 1 + self.unswapped * c.unswapped_factor
        return self._start(c) + busy + self._reduction(c) + epilogue / self.teams + self._lost_to_power(c)

    def _start(self, c: FittedConstants) -> float:
        ramp = self.read_us / (self.read_us + _RAMP_US)
        return c.launch_us + self.crowded * ramp * c.crowded_us

    def _reduction(self, c: FittedConstants) -> float:
        sent = self.elements * (1 - 1 / self.teams)
        across = (
            (self.teams > 1) * c.exchange_us
            + (self.teams - 1) * c.team_us
            + self.huge * c.huge_us
            + sent * c.sent_ns / 1e3
        )
        parts = (self.streamed - 1) * c.part_us + self.streamed * self.elements * c.streamed_ns / 1e3
        return across + (self.streamed > 1) * (c.stream_us + parts)

    def _lost_to_power(self, c: FittedConstants) -> float:
        """The GPU lowers its clock as it nears its power limit, so energy costs time, whatever overlaps."""
        stages = self.full_waves * self.stages + self.last_share * self.last_stages
        lost = stages * self.mma_us * c.power_mma_factor + self.reread_us * c.power_reread_factor
        return lost * (1 + c.sustained_factor * lost / (lost + c.sustained_us))


def _unmerged(panels: Any, cluster: Any) -> Any:
    """The share of a group's requests that are distinct, if each cluster reads one of so many panels."""
    clusters = GROUP_SMS / cluster
    return panels / (panels + clusters - 1)


def sides_of(problem: Problem, swapped: Any) -> tuple[Any, Any]:
    """The accumulators' extents along the kernel's m and n."""
    return problem.m + swapped * (problem.n - problem.m), problem.n + swapped * (problem.m - problem.n)


def work_of(problem: Problem, device: Device, t: Tiles, pieces: Any, teams: Any, streamed: Any) -> FittedWork:
    (m, n), size, cluster = sides_of(problem, t.swapped), problem.a.itemsize, t.cluster_m * t.cluster_n
    height, slots, splits = t.rows * t.cluster_m, count_slots(device.sms, cluster), teams * streamed
    row_tiles, stages = -(-m // height), -(-problem.k * size // LINE_BYTES)
    tiles = problem.batch[-1] * row_tiles * pieces
    full = (tiles - 1) // slots
    last = tiles - full * slots
    # With few waves it is the widest tile that ends last, and not a mean one.
    steps = -(-n // 8) / (pieces * t.cluster_n)
    widest = -8 * (-steps // 1)
    width = widest + (8 * steps - widest) * full / (full + 1)
    padding = smaller(row_tiles * height - m, t.rows) / t.cluster_n * (1 + full / row_tiles) / (1 + full)

    rows_banded = t.swapped != (problem.m <= problem.n)
    a_lines, b_lines = t.rows / t.cluster_n, width / t.cluster_m
    band_lines = b_lines + rows_banded * (a_lines - b_lines)
    band_side = width * t.cluster_n + rows_banded * (height - width * t.cluster_n)
    band = smaller(pieces + rows_banded * (row_tiles - pieces), BAND_ELEMENTS / band_side)
    swept_lines, swept = a_lines + b_lines - band_lines, smaller(tiles, slots) / band
    parts = streamed ** (1 / (1 + full))
    swept_side = height + width * t.cluster_n - band_side
    wave_bytes = (band * band_side + slots / band * swept_side) * (problem.k * size)
    a_bytes, b_bytes, _, out_bytes = operand_bytes_of(problem)
    operand_bytes, per_byte = a_bytes + b_bytes, 1e6 / device.bandwidth
    reread = evicted_share(device, wave_bytes) * positive(tiles / slots * wave_bytes - operand_bytes)

    matrices = [name for name, _ in problem.terms if dict(problem.vectors).get(name, ROW[name].axes) == "mn"]
    staged = sum(problem[name].itemsize == problem.out.itemsize for name in matrices)
    misfits = (misfit(strides_of(problem[name], False), size, LINE_BYTES)[0] for name in "ab")
    return FittedWork(
        full_waves=full,
        last_share=last * splits * cluster / device.sms,
        last_tiles=last / tiles,
        stages=stages,
        last_stages=-(-stages // splits),
        pingpong=t.pingpong,
        huge=cluster * teams > 6,
        crowded=2 * tiles * splits * cluster > device.sms,
        ring=smaller(t.ring_lines // (t.rows + widest), MAX_STAGES),
        mma_us=stage_time(t.rows * width, size, device.peak(problem.a.dtype) / device.sms),
        shared_lines=t.rows / MMA_ROWS * (MMA_ROWS + width),
        filled_lines=t.rows + width,
        padding_lines=padding,
        band_lines=band_lines,
        swept_lines=swept_lines,
        band_multicast=t.cluster_m + rows_banded * (t.cluster_n - t.cluster_m) > 1,
        band_misses=band_lines * _unmerged(band * parts, cluster * teams),
        swept_misses=swept_lines * _unmerged(swept * parts, cluster * teams),
        straddling=sum(misfits) / 2,
        elements=t.rows * width / 1e3,
        unswapped=1 - t.swapped,
        activated=effort_of(problem.activation) / (1 + problem.gated),
        addends=len(problem.terms) - len(matrices),
        staged_terms=staged,
        late_terms=staged * t.late_terms,
        loaded_terms=len(matrices) - staged,
        teams=teams,
        streamed=streamed,
        read_us=(operand_bytes + sum(map(problem.bytes_of, matrices))) * per_byte,
        reread_us=reread * per_byte,
        write_us=out_bytes * per_byte,
    )
