"""The tiny kernel as a family: many products whose N and K are at most 32. And the time that it takes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Final, NamedTuple

from dsl_kernels.elements import COMPLEX
from dsl_kernels.operands import IN_FORMULA, ROW
from dsl_kernels.spec import GemmSpec, OperandSpec
from dsl_kernels.tiny.config import LONGEST_SIDE, THREADS, TinyConfig, configs
from planner.backends import constants, cost
from planner.backends.constants import TinyConstants
from planner.backends.cost import Piece, overlapped
from planner.backends.cutlass.orientation import Stack
from planner.backends.cutlass.routes import Array, Choice, Family, Route
from planner.model.devices import Device
from planner.model.integers import ceil_div, round_up
from planner.model.problem import Form, Operand, Problem

# With less of both, any route takes little more than its launch, which is not worth another kernel.
# Entries that share their b become rows, and the second is the edge of a bucket.
_LEAST_BATCH, _FEW_ROWS = 64, 4096
WHERE_TINY: Final = (
    f"with N and K up to {LONGEST_SIDE}, in batches from {_LEAST_BATCH} or with over {_FEW_ROWS} rows"
)
_WAVES: Final = 4  # Threads take patches in a loop, and a few waves even out the SMs.
_WARP, _LINE_BYTES = 32, 128


class Tiny(Family):
    name = "tiny"

    def tilings(self, problem: Problem, any_size: bool = False) -> list[Choice]:
        """Rows are chosen for at their bucket's edge, so it is N and K that rule out a patch too large."""
        side = max(problem.n, problem.k)
        is_many = problem.batch[-1] >= _LEAST_BATCH or problem.m > _FEW_ROWS
        if side > LONGEST_SIDE or problem.form is not Form.DENSE or problem.gated:
            return []
        if problem.batch_invariant or not problem.present.keys() <= IN_FORMULA:
            return []
        worth = (is_many, is_many and side > 4, is_many and problem.n > 8)
        menu = zip(configs(problem.a.dtype), worth, strict=True)
        return [Choice(self, config) for config, is_worth in menu if is_worth or any_size]

    def configs(self) -> set[Any]:
        return {each for dtype in ("float32", *COMPLEX) for each in configs(dtype)}

    def operand(self, stacks: tuple[Stack, ...], ragged: str | None, may_copy: bool) -> Array:
        return stacks[0], OperandSpec(stacks[0].dtype, "k", aligned=False), None

    def accumulator(self, problem: Problem) -> str:
        return problem.accumulator

    def finished(self, spec: GemmSpec) -> GemmSpec | str:
        """One kernel serves every layout."""
        return replace(spec, out=OperandSpec(spec.out.dtype, "n", aligned=False), tf32=False, triangle=None)

    def launcher(self, spec: GemmSpec, function: Callable[..., None]) -> Callable[..., None]:
        if spec.a.dtype not in COMPLEX:
            return function

        def with_complex_scalars(geometry: Any, *arguments: Any) -> None:
            *addresses, alpha, beta, stream = arguments
            function(geometry, alpha.imag, beta.imag, *addresses, alpha.real, beta.real, stream)

        return with_complex_scalars

    def clusters(self, problem: Problem, device: Device, config: Any, tiles: int) -> int:
        down, across = _patches(problem, config)
        needed = ceil_div(problem.batch[-1] * down * across, THREADS * config.turns)
        return min(needed, device.sm_limit or _WAVES * device.sms * config.resident)

    def piece(self, problem: Problem, device: Device, route: Route) -> Piece:
        return Piece(_work_of(problem, device, route), constants.TINY)


TINY: Final = Tiny()


class TinyWork(NamedTuple):
    """The counts are of one SM's warps."""

    memory_us: float
    arithmetic_us: float
    instructions: float
    lines: float  # That loads and stores touch in L1.
    waits: float  # For memory, one after another.

    def microseconds(self, c: TinyConstants) -> float:
        issuing = self.instructions * c.instruction_ns / 1e3 + self.arithmetic_us * c.arithmetic_factor
        memory = self.memory_us * c.memory_factor
        return c.launch_us + overlapped(
            3, memory, issuing, self.lines * c.line_ns / 1e3, self.waits * c.wait_us
        )


def _patches(problem: Problem, config: TinyConfig) -> tuple[int, int]:
    return ceil_div(problem.m, config.rows), ceil_div(problem.n, config.cols)


def _work_of(problem: Problem, device: Device, route: Route) -> TinyWork:
    config: Any = route.choice.config
    down, across = _patches(problem, config)
    warps = problem.batch[-1] * down * across / _WARP / device.sms
    results, terms = config.rows * config.cols, round_up(problem.k, config.depth)
    # The entries, rows and columns that a warp's lanes spread over.
    spread = max(1, _WARP / down / across), min(down, _WARP / across), across
    lines = problem.k * config.rows * _lines(problem.a, spread[0], spread[1], 1)
    lines += problem.k * config.cols * _lines(problem.b, spread[0], 1, spread[2])
    around = [operand for name, operand in problem.present.items() if ROW[name].role != "matrix"]
    lines += results * sum(_lines(operand, *spread) for operand in around)
    # As the machine code has them: for a patch, for a load of a factor, and for each array of a result.
    epilogue = 10 * len(around) + 40 * cost.effort_of(problem.activation)
    instructions = 30 + 5 * terms * (config.rows + config.cols) + results * epilogue
    flops = (8 if problem.a.dtype in COMPLEX else 2) * _WARP * warps * device.sms * results * terms
    is_wide = problem.accumulator in ("float64", "complex128")
    resident = THREADS // _WARP * config.turns * (1 if device.sm_limit else config.resident)
    return TinyWork(
        cost.traffic(problem) * 1e6 / device.bandwidth,
        flops * 1e6 / (device.peak("float64") / 2 if is_wide else device.peak("float32")),  # No tensor cores.
        warps * instructions,
        warps * lines,
        max(1, warps / resident) * (terms / config.depth + bool(problem.terms)),
    )


def _lines(operand: Operand, *counts: float) -> float:
    """About how many hold so many entries by so many rows by so many columns of it."""
    lines, span = 1.0, float(operand.itemsize)
    for stride, count in sorted(zip(map(abs, operand.strides), counts, strict=True)):
        span += (count - 1) * stride * operand.itemsize
        lines = min(lines * count, max(1, span / _LINE_BYTES))
    return lines
