"""The time of a product whose 4-bit weights the Hopper kernel expands, and the ways to cut one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import Any, Final, NamedTuple

from dsl_kernels.hopper.config import MOST_IN_A_CLUSTER
from dsl_kernels.operands import ARRAYS_OF
from dsl_kernels.quantized.formats import E2M1
from planner.backends.cost import Piece, effort_of, overlapped
from planner.backends.cutlass.fitting import count_slots
from planner.backends.cutlass.routes import Choice, count_tiles
from planner.backends.cutlass.tiling import tiling_of
from planner.model.devices import Device
from planner.model.integers import ceil_div
from planner.model.problem import Form, Problem

_TEAMS: Final = (2, 3, 4, 6)
_MOST_STREAMED: Final = 4
_LEAST_TERMS_IN_A_PART: Final = 512


class Constants(NamedTuple):
    """Fitted to 150 timings on an H200, except `read_factor`: its memory was never the limit."""

    launch_us: float = 1.35
    boundaries_us: float = 0.917
    counter_us: float = 4.49
    instruction_ns: float = 0.786  # For each that expands, of a warp on each of an SM's schedulers.
    mma_factor: float = 0.844
    gathering_factor: float = 0.191
    line_ns: float = 0.288
    stage_ns: float = 76.5
    sharpness: float = 1.4
    read_factor: float = 1.08
    memory_sharpness: float = 3.32
    tile_us: float = 0.076
    element_ns: float = 70.7
    activation_ns: float = 87.7
    exchange_us: float = 1.29
    stream_us: float = 0.59
    sent_ns: float = 239.0


class Work(NamedTuple):
    full_waves: float
    last_tiles: float  # The share of the tiles that the last wave has.
    stages: int
    last_stages: int
    instructions: float  # For one block and stage, as are the next two.
    mma_us: float
    lines: float  # Asked of L2.
    gathered: float  # Rows, in hundreds. Few of them cost nothing that could be measured.
    elements: float  # Of one block's tile, in thousands.
    activated: float
    teams: int  # The parts that meet in a cluster.
    streamed: int  # Those that meet in scratch.
    memory_us: float
    ragged: bool
    dynamic: bool

    def microseconds(self, c: Constants) -> float:
        mma = self.mma_us * c.mma_factor * (1 + self.gathered * c.gathering_factor)
        busy = overlapped(
            c.sharpness, self.instructions * c.instruction_ns / 1e3, mma, self.lines * c.line_ns / 1e3
        )
        stage, memory = busy + c.stage_ns / 1e3, self.memory_us * c.read_factor
        epilogue = c.tile_us + self.elements * (c.element_ns + self.activated * c.activation_ns) / 1e3
        full = self.full_waves * (self.stages * stage + epilogue)
        time = overlapped(c.memory_sharpness, full, memory * (1 - self.last_tiles))
        time += overlapped(c.memory_sharpness, self.last_stages * stage, memory * self.last_tiles)
        time += (self.teams > 1) * c.exchange_us + (self.streamed - 1) * c.stream_us
        time += (1 - 1 / self.teams + (self.streamed - 1) / 2) * self.elements * c.sent_ns / 1e3
        start = c.launch_us + self.ragged * c.boundaries_us + self.dynamic * c.counter_us
        return start + time + epilogue / self.teams


CONSTANTS: Final = Constants()


def _instructions(config: Any, dtype: str, width: float) -> float:
    """A warp's for 16 x 16 weights, as counted in the machine code."""
    weights = config.weights
    own = (16 + 8 * (dtype == "float16")) if weights.dtype == E2M1 else 15
    own += (not weights.woven) * (20 if weights.dtype == E2M1 else 10)
    for_a_group = 2 + 4 * (weights.scale_dtype != dtype) + 7 * (weights.zero_point is None)
    own += for_a_group * 16 / min(weights.group, config.depth)
    return own + 4 + weights.promotes(dtype) * width / 2 * 16 / min(weights.group, 64)


def piece(problem: Problem, device: Device, choice: Choice) -> Piece:
    config: Any = choice.config
    slots, stages = device.sms // config.cluster, ceil_div(problem.k, config.depth)
    read = float(sum(map(problem.bytes_of, ARRAYS_OF["b"])))
    teams, streamed = (choice.splits, 1) if choice.in_cluster else (1, choice.splits)
    if problem.form is Form.DENSE:
        tiles: float = count_tiles(problem, choice)
        waves: float = ceil(tiles / slots)
        steps = ceil_div(problem.m, config.narrowing) / choice.count_pieces(problem.m) / config.cluster_n
        width = config.narrowing * (steps + (ceil(steps) - steps) / waves)  # The widest tile ends last.
    else:
        tiling = tiling_of(problem, choice)
        tiles, waves, width = (
            tiling.tiles,
            tiling.rounded_up(tiling.tiles / slots),
            tiling.width / config.cluster_n,
        )
        read *= (tiling.operand_bytes - problem.bytes_of("a")) / max(problem.bytes_of("b"), 1)
    moved = read + sum(map(problem.bytes_of, ("a", "c", "out")))
    work = Work(
        full_waves=waves - 1,
        last_tiles=max(1 - (waves - 1) * slots / tiles, 0),
        stages=stages,
        last_stages=ceil_div(stages, choice.splits),
        instructions=config.m * config.depth / 1024 * _instructions(config, problem.a.dtype, width),
        mma_us=2e6 * config.m * width * config.depth * device.sms / device.peak(problem.a.dtype),
        lines=config.m / config.cluster_n + width * config.depth / 64 / config.cluster_m,
        gathered=width / 100 if problem["index"] else 0,
        elements=config.m * width / 1e3,
        activated=effort_of(problem.activation) / (1 + problem.gated),
        teams=teams,
        streamed=streamed,
        memory_us=1e6 * moved / device.bandwidth,
        ragged=problem.form is not Form.DENSE,
        dynamic=config.dynamic,
    )
    return Piece(work, CONSTANTS)


def cuts(problem: Problem, device: Device, tile: Choice, may_split: bool) -> list[Choice]:
    """The ways in which a fitted kernel could cut a dense product, the fastest first."""
    found = dict.fromkeys(_cuts(problem, device, tile, may_split))
    return sorted(found, key=lambda choice: piece(problem, device, choice).work.microseconds(CONSTANTS))


def _cuts(problem: Problem, device: Device, tile: Choice, may_split: bool) -> Iterator[Choice]:
    config, least = tile.config, tile.count_pieces(problem.m)
    slots, most = device.sms // config.cluster, problem.k // _LEAST_TERMS_IN_A_PART if may_split else 1
    down = count_tiles(problem, replace(tile, pieces=least)) // least
    filling = ((ceil_div(down * least, slots) + more) * slots // down for more in range(2))
    for wanted in dict.fromkeys((least, least + 1, *filling)):
        pieces = max(min(wanted, ceil_div(problem.m, config.narrowing * config.cluster_n)), 1)
        yield (whole := replace(tile, pieces=pieces))
        if (parts := min(slots // ((down * pieces - 1) % slots + 1), most, _MOST_STREAMED)) > 1:
            yield replace(whole, splits=parts)
        for teams in _TEAMS:
            cluster = teams * config.cluster
            if (
                teams <= most
                and cluster <= MOST_IN_A_CLUSTER
                and down * pieces <= count_slots(device.sms, cluster)
            ):
                yield replace(whole, splits=teams, in_cluster=True)
