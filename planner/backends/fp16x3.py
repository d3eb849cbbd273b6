"""The `fp16x3` route: float32 and complex64 as three products of float16 halves. See docs/accuracy.md."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from itertools import accumulate
from math import prod
from typing import Any, Final, NamedTuple

from dsl_kernels import gemm, jit
from dsl_kernels.fp16x3 import specs
from dsl_kernels.fp16x3.specs import DEPTHS, RECORD_BYTES, RUN, Layout, PassSpec, Side
from dsl_kernels.hopper.config import HopperConfig
from dsl_kernels.operands import IN_FORMULA
from dsl_kernels.portable import config as portable
from dsl_kernels.spec import EpilogueSpec, GemmSpec, Geometry, OperandSpec, OperandStrides, Strides
from planner.backends import cost, mirroring
from planner.backends.base import (
    STRUCTURE,
    WORKSPACE_ALIGNMENT,
    Candidate,
    Runner,
    innermost_batch,
    native_guarantee,
    over_outer_batches,
    transposed,
)
from planner.backends.cutlass import require_dsl
from planner.gpu import driver
from planner.model.devices import Device
from planner.model.integers import ceil_div, round_up
from planner.model.problem import Form, Operand, Problem
from schedulers.block import Block
from schedulers.stairs import Stairs

LABEL: Final = "halves"
_CROSS_TILE: Final = HopperConfig(128, 256, cluster_m=2)
_MAIN_TILE: Final = HopperConfig(128, 192, cluster_m=2)  # Promoting takes a second set of accumulators.
_SQUARE_MAIN_TILE: Final = HopperConfig(256, 128, cluster_n=2)  # For a triangle's `Stairs`.
_PITCH_BYTES: Final = 128

# The share of the float16 peak that the GEMMs reach. The portable one lacks Blackwell's instructions.
_EFFICIENCY: Final = {9: 0.72, 10: 0.15}
_PORTABLE_EFFICIENCY: Final = 0.55
_WRITING_TERMS: Final = 256  # To store a tile takes as long as this many more terms would.
_LAUNCHES_SECONDS: Final = 3e-5  # With the host's share, which short kernels cannot hide.


# Each new row count asks for these, and a dataclass is slow to make.
_pass_spec: Final = cache(PassSpec)


@cache
def _gemm_spec(is_main: bool, on_hopper: bool, triangle: str | None, is_limited: bool) -> GemmSpec:
    """The cross terms are so small that the tensor cores' own sum will do for them."""
    main = _SQUARE_MAIN_TILE if triangle else _MAIN_TILE
    config = (main if is_main else _CROSS_TILE) if on_hopper else portable.configs("float16")[0]
    halves, sums = OperandSpec("float16", "k"), OperandSpec("float32", "n")
    return GemmSpec(
        config,
        halves,
        halves,
        sums,
        EpilogueSpec("float32", "float32"),
        limited=is_limited and not on_hopper,
        short=True,
        triangle=triangle,
        promotes=is_main,
    )


class _Job(NamedTuple):
    """One batch axis of a problem, as the kernels see it."""

    problem: Problem
    device: Device
    swapped: bool  # The problem is the caller's transposed, as the last pass writes along rows.

    @classmethod
    def of(cls, problem: Problem, device: Device) -> _Job:
        problem = innermost_batch(problem)
        if problem.gated or not 0 < abs(problem.out.row_stride) < abs(problem.out.column_stride):
            return cls(problem, device, False)
        return cls(transposed(problem), device, True)

    @property
    def spec(self) -> PassSpec:
        problem = self.problem
        return _pass_spec(problem.a.dtype == "complex64", self.device.sm_limit > 0, problem.conjugated)

    @property
    def depth(self) -> int:
        return round_up(self.problem.k, RUN)

    @property
    def products(self) -> int:
        """The real ones, which are the GEMMs' batch."""
        return self.problem.batch[0] * self.spec.products

    def layout(self) -> tuple[Layout, int]:
        """With the size of the scratch. The records come first."""
        problem, entries = self.problem, self.problem.batch[0]
        rows, pitch = (problem.m, problem.n), round_up(4 * problem.n, _PITCH_BYTES)
        sizes = [entries * count * RECORD_BYTES for count in rows]
        sizes += [self.products * count * 4 * self.depth for count in rows]
        sizes += [self.products * problem.m * pitch] * 2
        starts = [0, *accumulate(round_up(size, WORKSPACE_ALIGNMENT) for size in sizes)]

        def side(which: int, operand: Operand) -> Side:
            entry, row, term = (stride * operand.itemsize for stride in operand.strides)
            records_at = starts[0 if problem.symmetric else which]
            return Side(rows[which], entry, row, term, records_at, starts[2 + which])

        a, b = side(0, problem.a), side(1, problem.b.transposed())
        return Layout(entries, problem.k, a, b, starts[4], starts[5], pitch, self.device.sm_limit), starts[6]

    def gemm_spec(self, is_main: bool) -> GemmSpec:
        on_hopper = self.device.capability == (9, 0) and self.device.sms > 1
        return _gemm_spec(is_main, on_hopper, self.problem.triangle, self.device.sm_limit > 0)

    def tiles(self, spec: GemmSpec) -> tuple[int, int]:
        """Their number, and how many run at a time."""
        config, device, m, n = spec.config, self.device, self.problem.m, self.problem.n
        tile = Block(config.m * config.cluster_m, config.n * config.cluster_n, 0)
        tiles = (
            Stairs(spec.triangle, tile, m, n).tiles
            if spec.triangle
            else ceil_div(m, tile.m) * ceil_div(n, tile.n)
        )
        blocks = device.sm_limit or device.sms * config.blocks_per_sm("float16", device.shared_memory)
        return tiles * self.products, blocks // config.cluster

    def kernels(self) -> list[jit.Kernel]:
        """In the order in which they run."""
        problem, arch = self.problem, self.device.arch
        epilogue = EpilogueSpec(problem.accumulator, problem.out.dtype, problem.terms, problem.activation)
        repair = replace(self.spec, triangle=problem.triangle)
        finish = replace(repair, conjugated="", epilogue=epilogue, is_hermitian=problem.is_hermitian)
        return [
            specs.kernel("split", replace(self.spec, is_shared=problem.symmetric), arch),
            *(gemm.kernel(self.gemm_spec(is_main), arch) for is_main in (False, True)),
            specs.kernel("repair", repair, arch),
            specs.kernel("finish", finish, arch),
        ]

    def seconds(self) -> float:
        """For data that needs no native sums."""
        problem, device = self.problem, self.device
        rate = device.rates.half * _EFFICIENCY.get(device.capability[0], _PORTABLE_EFFICIENCY)
        halves = 4 * self.products * (problem.m + problem.n) * self.depth
        sums = int(4 * self.products * problem.m * problem.n * problem.wanted_share)
        seconds = _LAUNCHES_SECONDS
        for is_main, share in ((False, 1), (True, 0.5)):
            spec = self.gemm_spec(is_main)
            config, (tiles, abreast) = spec.config, self.tiles(spec)
            elements = round_up(tiles, abreast) * config.m * config.n * config.cluster
            arithmetic = 2 * elements * (2 * share * self.depth + _WRITING_TERMS) / rate
            seconds += max(arithmetic, cost.memory_seconds(int(share * halves) + sums, device))
        operands = problem.batch[0] * (problem.m + problem.n) * problem.k * problem.a.itemsize
        others = cost.traffic(problem) - problem.bytes_of("a") - problem.bytes_of("b")
        reads = 1 if problem.symmetric else 2  # of both operands' bytes
        passes = cost.memory_seconds(
            reads * operands + halves + 2 * sums + int(others * problem.wanted_share), device
        )
        return seconds + passes * cost.pass_slowdown(device)

    def runner(self, functions: list[Callable[..., None]]) -> Runner:
        """`functions` are the loaded kernels."""
        split, multiply_cross, multiply_main, repair, finish = functions
        problem, swapped, (fields, _) = self.problem, self.swapped, self.layout()
        m, n, line, pitch = problem.m, problem.n, 2 * self.depth, fields.pitch // 4
        of_halves = OperandStrides(
            Strides(m * line, line, 1), Strides(n * line, 1, line), Strides(m * pitch, pitch, 1)
        )

        def geometry(is_main: bool) -> Any:
            spec = self.gemm_spec(is_main)
            blocks = min(self.tiles(spec)) * spec.config.cluster
            return jit.constant(
                Geometry(m, n, self.depth if is_main else line, self.products, blocks, of_halves)
            )

        strides = OperandStrides(**{name: Strides(*each.strides) for name, each in problem.present.items()})
        result = jit.constant(Geometry(m, problem.out_n, problem.k, fields.entries, 0, strides))
        layout, cross, main = jit.constant(fields), geometry(False), geometry(True)
        trusted, clear = specs.least_trusted(problem.k, self.spec.is_complex), driver.api().cuMemsetD32Async

        def run(*arguments: Any) -> None:
            *addresses, _offsets, scratch, alpha, beta, stream = arguments
            a, b = addresses[1::-1] if swapped else addresses[:2]
            a_halves, b_halves = scratch + fields.a.halves_at, scratch + fields.b.halves_at
            a_highs = a_halves + line  # Half of a line, at two bytes an element.
            driver.checked(clear(scratch, 0, fields.a.halves_at // 4, stream))
            split(layout, a, b, scratch, stream)
            multiply_cross(cross, a_halves, b_halves, scratch + fields.cross_at, 0, 0, 1.0, 0.0, stream)
            multiply_main(main, a_highs, b_halves, scratch + fields.main_at, 0, 0, 1.0, 0.0, stream)
            repair(layout, trusted, a, b, scratch, stream)
            finish(
                layout, result, alpha.imag, beta.imag, *addresses, 0, scratch, alpha.real, beta.real, stream
            )

        return run


class Fp16x3Backend:
    name = "fp16x3"
    operands = IN_FORMULA | STRUCTURE
    reads_offsets_on_host = False

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.a.dtype not in ("float32", "complex64"):
            return f"it emulates float32 and complex64, not {problem.a.dtype}"
        if problem.precision == "tf32":
            return "it has nothing to gain on tf32, which is one product on tensor cores"
        if problem.form is not Form.DENSE:
            return "it runs dense and batched products, not grouped ones"
        if not DEPTHS[0] <= problem.k <= DEPTHS[-1]:  # `in` would walk the range for a traced size.
            return f"it keeps the bound of float32 for K from {DEPTHS[0]} to {DEPTHS[-1]}, not {problem.k}"
        if problem.batch_invariant:
            return "it wins only on many rows, and with batch_invariant their number may not decide the route"
        if not device.is_gpu:
            return "it needs a GPU"
        if device.capability < portable.LEAST_CAPABILITY:
            return "it needs compute capability 8.0 or later"
        return None

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        if mirroring.is_needed(problem):
            return mirroring.candidates(problem, device, self.estimate)
        job = _Job.of(problem, device)
        seconds = prod(problem.batch[:-1]) * job.seconds()
        guarantee = replace(native_guarantee(problem), multiply="two float16 halves of each value")
        return [Candidate(self, problem, device, LABEL, seconds, guarantee, job.layout()[1], detail=job)]

    def kernels(self, candidate: Candidate) -> list[jit.Kernel]:
        require_dsl()
        return candidate.detail.kernels()

    def build(self, candidate: Candidate) -> Runner:
        if candidate.mirrors:
            return mirroring.runner(candidate, self.build)
        return over_outer_batches(candidate.problem, candidate.detail.runner(self._loaded(candidate)))

    def resizer(self, candidate: Candidate, steps: Mapping[str, int]) -> Callable[[int], Runner]:
        problem, functions = candidate.problem, self._loaded(candidate)

        def runner(rows: int) -> Runner:
            operands = problem.present
            for name, step in steps.items():
                operands[name] = replace(operands[name], strides=(step * rows, *operands[name].strides[1:]))
            return _Job.of(problem.with_operands(operands, m=rows), candidate.device).runner(functions)

        return runner

    def _loaded(self, candidate: Candidate) -> list[Callable[..., None]]:
        with driver.relaxed_capture():
            return list(map(jit.load, self.kernels(candidate)))


BACKEND: Final = Fp16x3Backend()
