"""The portable kernel as a family: it reads any layout as it lies. And the time that it takes."""

from dataclasses import replace
from typing import Any, Final, NamedTuple

from dsl_kernels.elements import FP8, ITEMSIZE
from dsl_kernels.portable import config as kernel
from dsl_kernels.spec import GemmSpec
from planner.backends import constants
from planner.backends.constants import PortableConstants
from planner.backends.cost import FITTED_ON, Piece, effort_of, overlapped
from planner.backends.cutlass.orientation import Stack, common_spec
from planner.backends.cutlass.routes import Array, Choice, Family, Route
from planner.backends.cutlass.tiling import memory_times, stage_time, tiling_of
from planner.model.devices import Device
from planner.model.problem import MAX_EXTENT, Form, Problem


class Portable(Family):
    name = "portable"
    has_one_order = True  # One MMA after another along k, whatever the tile and the layouts.

    def tilings(self, problem: Problem) -> list[Choice]:
        """A large tile and a small one."""
        return [
            Choice(self, config) for config in kernel.configs(problem.a.dtype, problem.precision == "tf32")
        ]

    def configs(self) -> set[Any]:
        return {each for dtype in ITEMSIZE for tf32 in (False, True) for each in kernel.configs(dtype, tf32)}

    def operand(self, stacks: tuple[Stack, ...], ragged: str | None, may_copy: bool) -> Array:
        axes = [axis for axis in ("k", stacks[0].axes.replace("k", "")) if axis != ragged]
        return stacks[0], common_spec(stacks, axes), None

    def accumulator(self, problem: Problem) -> str:
        return kernel.accumulator(problem.a.dtype, problem.precision == "tf32")

    def finished(self, spec: GemmSpec) -> GemmSpec | str:
        return kernel.refusal(spec) or replace(spec, out=replace(spec.out, aligned=False))

    def clusters(self, problem: Problem, device: Device, config: Any, tiles: int) -> int:
        if device.sm_limit:
            return min(tiles, device.sms)
        if problem.form is Form.DENSE:
            return min(tiles, MAX_EXTENT - tiles)  # See `most_tiles`.
        return min(tiles, device.sms * config.blocks_per_sm(problem.a.dtype, device.shared_memory))

    def piece(self, problem: Problem, device: Device, route: Route) -> Piece:
        return Piece(_work_of(problem, device, route), constants.PORTABLE)

    def resident(self, config: Any) -> int:
        return config.resident


PORTABLE: Final = Portable()


class PortableWork(NamedTuple):
    groups: int
    shared: float  # Tiles for the busiest SM.
    in_turn: float  # Those of them that cannot be resident together.
    stages: float
    mma_us: float
    float64: bool
    lines: float
    unaligned: bool
    unaligned_rows: float
    unaligned_lines: float
    elements: float
    skipped: float
    activated: float
    read_us: float
    write_us: float

    def microseconds(self, c: PortableConstants) -> float:
        mma = self.mma_us * (self.float64 * c.float64_mma_factor + (1 - self.float64) * c.mma_factor)
        loads = self.lines * c.line_ns + self.unaligned_lines * c.unaligned_line_ns
        loads = (loads + self.unaligned_rows * c.unaligned_row_ns) / 1e3
        epilogue = (
            self.elements * c.element_ns + self.skipped * c.skipped_ns + self.activated * c.activation_ns
        ) / 1e3
        waiting = c.stage_us + self.unaligned * c.unaligned_stage_us
        waiting += self.unaligned_lines * c.unaligned_line_latency_ns / 1e3
        storing = (self.elements * c.element_latency_ns + self.activated * c.activation_ns) / 1e3
        # The blocks on an SM share its units, and fill each other's waits only in part.
        working = self.shared * (self.stages * (mma + loads) + epilogue)
        waits = self.in_turn * (self.stages * waiting + c.tile_us + storing)
        memory = self.read_us * c.read_factor + self.write_us * c.write_factor
        busy = overlapped(3, overlapped(1.5, working, waits), memory)
        start = c.launch_us + (self.groups > 0) * c.boundaries_us + self.groups * c.group_ns / 1e3
        return start + busy * (1 + c.sustained_factor * busy / (busy + c.sustained_us))


def _work_of(problem: Problem, device: Device, route: Route) -> PortableWork:
    spec, config, tiling = route.spec, route.choice.config, tiling_of(problem, route.choice)
    float64 = spec.epilogue.accumulator == "float64"
    # The portable kernel widens fp8 to 16 bits.
    dtype = "float64" if float64 else "float16" if problem.a.dtype in FP8 else problem.a.dtype
    # Newer GPUs have their higher rates only in instructions that this kernel lacks.
    peak = min(gpu.peak(dtype, problem.precision) / gpu.sms for gpu in (device, FITTED_ON))
    resident = max(1, config.blocks_per_sm(problem.a.dtype, device.shared_memory))
    if device.sm_limit:
        resident = 1
    unaligned = tiling.rows * (not spec.a.aligned) + tiling.columns * (not spec.b.aligned)
    elements = tiling.rows * tiling.columns / 1e3
    shared = max(tiling.rounded_up(tiling.tiles / device.sms), tiling.longest)
    # Blocks start as the kernel before leaves. Unless both fit, the SMs that it leaves first are filled up.
    is_crowded = device.capability >= (9, 0) and 2 * tiling.tiles > resident * device.sms
    return PortableWork(
        problem.groups * (problem.form is not Form.DENSE),
        max(shared, resident) if is_crowded else shared,
        max(tiling.rounded_up(tiling.tiles / device.sms / resident), tiling.longest),
        tiling.stages,
        stage_time(config.m * config.n, problem.a.itemsize, peak),
        float64,
        config.m + config.n,
        unaligned > 0,
        unaligned,
        unaligned * tiling.depth * 2 / problem.a.itemsize,
        elements,
        config.m * config.n / 1e3 - elements,
        elements * effort_of(spec.epilogue.activation),
        *memory_times(device, route, tiling),
    )
