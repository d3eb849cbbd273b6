"""A route for rows named by an index: a pass that gathers them, then the best route for the plain product."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import gcd
from typing import Any

from dsl_kernels import jit
from dsl_kernels.operands import FOR_LAYERS, IN_FORMULA, RARE, SLOT, A
from dsl_kernels.rows import specs
from planner.backends.base import WORKSPACE_ALIGNMENT, Candidate, Runner
from planner.model.devices import Device
from planner.model.integers import round_up
from planner.model.layouts import FULL_ALIGNMENT, Layout
from planner.model.problem import MAX_EXTENT, Form, Operand, Problem

_TRAFFIC = 1.25  # For each byte written: a row goes to about four experts, and L2 keeps it between them.
_EFFICIENCY = 0.92  # Of the memory's peak rate.
_LAUNCH_SECONDS = 2e-6


def pass_seconds(size: int, device: Device) -> float:
    """Of gathering this many bytes."""
    return _LAUNCH_SECONDS + _TRAFFIC * size / (device.bandwidth * _EFFICIENCY)


def _gathered(problem: Problem) -> Problem:
    count, width, source = problem.gathered_rows
    rows = Operand(source.dtype, Layout.of(source.dtype, (1, count, width)).strides)
    a = rows.transposed() if problem.form is Form.RAGGED_SUM else rows
    return problem.with_operands(problem.present | {"a": a, "index": None})


def _spec(problem: Problem) -> specs.Gather:
    _, width, a = problem.gathered_rows
    widest = gcd(a.alignment, a.row_stride * a.itemsize, FULL_ALIGNMENT) // a.itemsize
    return specs.Gather(a.itemsize, gcd(width, widest) if a.column_stride == 1 else 1, "int32")


@dataclass(frozen=True)
class GatherFirst:
    best: Callable[[Problem, Device], Candidate]

    name = "gather"
    operands = IN_FORMULA | FOR_LAYERS | set(RARE)
    reads_offsets_on_host = False

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return "the boundaries must be on the device" if problem.offsets and problem.offsets.on_host else None

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        return [self._before(self.best(_gathered(problem), device), problem)]

    def resize(self, candidate: Candidate, problem: Problem) -> Candidate | None:
        resized = candidate.detail.backend.resize(candidate.detail, _gathered(problem))
        return resized and self._before(resized, problem)

    def _before(self, plain: Candidate, problem: Problem) -> Candidate:
        size = problem.m * problem.k * problem.a.itemsize
        seconds = plain.seconds + pass_seconds(size, plain.device)
        workspace = round_up(plain.workspace, WORKSPACE_ALIGNMENT) + size
        return replace(
            plain, backend=self, problem=problem, seconds=seconds, workspace=workspace, detail=plain
        )

    def kernels(self, candidate: Candidate) -> list[jit.Kernel]:
        spec = _spec(candidate.problem)
        return [jit.Kernel(spec.entry, spec, candidate.device.arch), *candidate.detail.kernels]

    def build(self, candidate: Candidate) -> Runner:
        return self._gathering(candidate)(
            candidate.problem.gathered_rows[0], candidate.detail.backend.build(candidate.detail)
        )

    def resizer(self, candidate: Candidate, steps: Mapping[str, int]) -> Callable[[int], Runner] | None:
        plain, gathering = (
            candidate.detail.backend.resizer(candidate.detail, steps),
            self._gathering(candidate),
        )
        return plain and (lambda rows: gathering(rows, plain(rows)))

    def _gathering(self, candidate: Candidate) -> Callable[[int, Runner], Runner]:
        problem, gather = candidate.problem, jit.load(self.kernels(candidate)[0])
        start = round_up(candidate.detail.workspace, WORKSPACE_ALIGNMENT)
        _, width, a = problem.gathered_rows
        strips, strides = width // _spec(problem).strip, (a.row_stride, a.column_stride)

        def run(rows: int, multiply: Runner, *arguments: Any) -> dict[str, Any] | None:
            *addresses, offsets, workspace, alpha, beta, stream = arguments
            source = specs.Matrix(addresses[A], *strides)
            index, addresses[A] = specs.Indices(addresses[SLOT["index"]], MAX_EXTENT, -1), workspace + start
            if strips:
                gather(specs.GatherArguments(source, index, addresses[A], rows, strips), stream)
            return multiply(*addresses, offsets, workspace, alpha, beta, stream)

        return lambda rows, multiply: partial(run, rows, multiply)
