"""A problem as the device passes see it: two stacks of rows, and the layout of the workspace. Pure."""

from __future__ import annotations

from functools import cached_property
from itertools import product
from math import prod
from operator import mul
from typing import Any

from dsl_kernels.ozaki.constants import MAX_DEPTH, SEGMENT, Basis, Overlap, Summary
from dsl_kernels.ozaki.specs import RECORD_FIELDS, SEGMENT_BYTES, FinishSpec, Records, Side, Source, SplitSpec
from planner.backends import cost
from planner.backends.base import WORKSPACE_ALIGNMENT, transposed
from planner.backends.ozaki import blocking
from planner.backends.ozaki.blocking import Extent, Footprint, padded, parts_in
from planner.backends.ozaki.options import Scheme
from planner.model.devices import Device
from planner.model.problem import Operand, Problem

# The workspace begins with what the host reads back: a's summary, b's summary and their overlap.
SUMMARY_BYTES = 4 * len(Summary._fields)
OVERLAP_AT = 2 * SUMMARY_BYTES
CHECK_BYTES = OVERLAP_AT + 4 * len(Overlap._fields)

_SCRATCH_RATIO = 2.5
_LEAST_LIMIT = 32 << 20
_DIAGONAL_WASTE = 128  # For each row of a triangle: half of a tile of the GEMM.
# The last pass waits for the formula's terms, such as c, once it has recombined. From one timing, at K = 256.
_TERM_SLOWDOWN = 3


def outer_offset(operand: Operand, index: tuple[int, ...]) -> int:
    """The bytes before an entry of the outer batch axes."""
    return sum(map(mul, index, operand.strides)) * operand.itemsize


class Rows:
    """An operand's rows. Each distinct entry of the outer batch axes has a slot for its records."""

    def __init__(self, operand: Operand, batch: tuple[int, ...], count: int, k: int) -> None:
        self.operand = operand
        self._outer = [
            size if stride else 1 for size, stride in zip(batch[:-1], operand.strides, strict=False)
        ]
        steps = (stride * operand.itemsize for stride in operand.strides[-3:])
        self.source = Source(0, batch[-1] if operand.batch_stride else 1, count, k, *steps)
        self.slots = prod(self._outer)
        self.total = self.slots * self.source.entries * count
        self.record_bytes = padded(4 * len(RECORD_FIELDS) * self.total, WORKSPACE_ALIGNMENT)
        self.segment_bytes = self.source.entries * count * parts_in(k, SEGMENT) * SEGMENT_BYTES

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for two views of an array only if they have the same rows in the same order."""
        return self.source, self.operand.strides, *self._outer

    def indices(self) -> list[tuple[int, ...]]:
        """One for each slot, in order."""
        return list(product(*map(range, self._outer)))

    def slot(self, index: tuple[int, ...]) -> int:
        slot = 0
        for place, size in zip(index, self._outer, strict=True):
            slot = slot * size + place % size
        return slot

    def side(self, address: int, records: int, index: tuple[int, ...]) -> Side:
        """The rows at `index` of the outer axes, given where the operand and its records begin."""
        _, entries, rows, *rest = self.source
        first = records + 4 * self.slot(index) * entries * rows
        return Side(
            Source(address + outer_offset(self.operand, index), entries, rows, *rest),
            Records(first, 4 * self.total, 4 * rows if entries > 1 else 0),
        )


class Job:
    def __init__(self, problem: Problem, device: Device, schemes: tuple[Scheme, ...], overlaps: bool) -> None:
        """`schemes` may run, cheapest first; so may the product of the magnitudes, if `overlaps`."""
        # The last pass writes along rows. The CRT scheme gives the same bits for the transposed product.
        down_columns = 0 < abs(problem.out.row_stride) < abs(problem.out.column_stride)
        self.swapped = down_columns and not problem.gated and isinstance(schemes[0], Basis)
        if self.swapped:
            problem = transposed(problem)
        self.problem, self.device, self.schemes, self.overlaps = problem, device, schemes, overlaps
        self.is_complex = problem.a.dtype == "complex128"
        self.a = Rows(problem.a, problem.batch, problem.m, problem.k)
        self.b = Rows(problem.b.transposed(), problem.batch, problem.n, problem.k)
        halves = 2 if problem.gate == "halves" else 1
        self.whole = Extent(problem.batch[-1], problem.m, problem.n // halves, problem.k, halves)
        self.records_at = (WORKSPACE_ALIGNMENT, WORKSPACE_ALIGNMENT + self.a.record_bytes)
        self.blocks_at = (
            self.records_at[1] + self.b.record_bytes
        )  # The statistics' segments come and go here.

    @cached_property
    def epilogue(self) -> FinishSpec:
        problem = self.problem
        return FinishSpec(
            SplitSpec("residues"),
            problem.out.dtype,
            problem.terms,
            problem.activation,
            problem.triangle,
            problem.conjugated,
        )

    @cached_property
    def limit(self) -> int:
        problem = self.problem
        inputs = (self.a.total + self.b.total) * problem.k * problem.a.itemsize
        promised = max(int(_SCRATCH_RATIO * (inputs + problem.bytes_of("out"))), _LEAST_LIMIT)
        return promised if self.device.workspace_limit is None else min(promised, self.device.workspace_limit)

    def block(self, footprint: Footprint, batched: bool = True) -> Extent:
        room = self.limit - self.blocks_at
        block = blocking.choose_block(
            self.whole, footprint, self.problem.a.itemsize, self.device, room, batched
        )
        if self.problem.triangle and (side := min(block.m, block.n)) < min(self.whole.m, self.whole.n):
            return block._replace(m=side, n=side)  # The diagonal must enter a block at its corner.
        return block

    def triangles(self, footprint: Footprint) -> list[str | None]:
        """Those that blocks may have."""
        block, triangle = self.block(footprint), self.problem.triangle
        if not triangle or footprint == blocking.MAGNITUDES:
            return [None]
        return [triangle, None] if block.m < self.whole.m or block.n < self.whole.n else [triangle]

    @cached_property
    def footprints(self) -> list[Footprint]:
        return [*map(blocking.footprint_of, self.schemes), *[blocking.MAGNITUDES] * self.overlaps]

    @cached_property
    def workspace(self) -> int:
        blocks = (blocking.scratch_bytes(self.block(footprint), footprint) for footprint in self.footprints)
        return self.blocks_at + max(self.a.segment_bytes, self.b.segment_bytes, *blocks)

    def adds(self, footprint: Footprint, pairs: int = 1) -> bool:
        """Whether a sum, `pairs` planes long, takes more than one GEMM."""
        depth = self.block(footprint).k
        return depth < self.problem.k or pairs * depth > MAX_DEPTH

    @property
    def statistics_seconds(self) -> float:
        rows = self.a.total + self.b.total * (not self.problem.symmetric)
        size = rows * self.problem.k * self.problem.a.itemsize
        reading = cost.memory_seconds(size, self.device) * cost.pass_slowdown(self.device)
        return reading + 2 * (self.a.slots + self.b.slots) * cost.LAUNCH_SECONDS

    @property
    def terms_seconds(self) -> float:
        size = sum(self.problem.bytes_of(name) for name, _ in self.problem.terms)
        size = int(size * self.problem.wanted_share)
        return _TERM_SLOWDOWN * cost.memory_seconds(size, self.device) * cost.pass_slowdown(self.device)

    def seconds(self, footprint: Footprint) -> float:
        """The predicted time after the statistics, less that of reading the terms."""
        problem, share = self.problem, 1.0
        if self.triangles(footprint)[0]:
            share = min(problem.wanted_share + _DIAGONAL_WASTE / max(problem.m, problem.n), 1)
        each = blocking.seconds(
            self.whole,
            self.block(footprint),
            footprint,
            problem.a.itemsize,
            self.device,
            share,
            problem.symmetric,
        )
        return each * prod(self.problem.batch[:-1])
