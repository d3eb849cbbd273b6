"""`precision="fp8"`: a pass that quantises a's rows into scratch, gathering them if there is an index."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from math import prod
from typing import Any, Final

from dsl_kernels import jit
from dsl_kernels.elements import HALF
from dsl_kernels.operands import SLOT, A, B
from dsl_kernels.quantized.specs import (
    TOKEN_BLOCK,
    TOKEN_FORMAT,
    TOKEN_STRIP,
    QuantizeTokens,
    Stack,
    TokenRows,
)
from planner.backends import cost
from planner.backends.base import WORKSPACE_ALIGNMENT, Candidate, Runner, innermost_batch
from planner.model.devices import Device
from planner.model.integers import ceil_div, round_up
from planner.model.layouts import FULL_ALIGNMENT, Layout
from planner.model.problem import MAX_EXTENT, Form, Operand, Problem

_BOUND: Final = (
    "; and before that, each element of a moves by up to 2^-4 of itself or 2^-18 of the peak of its 128 terms"
)
_INDEX, _SCALES = SLOT["index"], SLOT["a_scales"]
_READS_OF_A_GATHERED_ROW: Final = 4  # About so many find it in L2.
_ELEMENT_SECONDS: Final = 2.5e-11  # An SM's, in an epilogue. Timed in swapped tiles on an H200.


def may_quantise(problem: Problem) -> bool:
    return (
        problem.precision == "fp8"
        and problem.format_of("a") is None
        and problem.a.dtype in HALF | {"float32"}
        and problem.form in (Form.DENSE, Form.RAGGED_ROWS)
        and _batches(problem) * problem.m <= MAX_EXTENT
    )


def _batches(problem: Problem) -> int:
    return problem.batch[-1] if problem.a.batch_stride else 1


@lru_cache(maxsize=256)
def quantised(problem: Problem) -> Problem:
    """The product that follows the pass."""
    shape = _batches(problem), problem.m
    pitched = Layout.of("uint8", (*shape, round_up(problem.k, TOKEN_STRIP))).strides
    values = Layout.of("uint8", (*shape, problem.k), pitched)
    scales = Layout.of("float32", (*shape, ceil_div(problem.k, TOKEN_BLOCK)))
    outer = (0,) * (len(problem.batch) - 1)  # Each launch over those axes has its own pass.
    own = {
        "a": Operand(TOKEN_FORMAT.dtype, (*outer, *values.strides)),
        "a_scales": Operand(scales.dtype, (*outer, *scales.strides)),
    }
    operands = problem.present | own | {"index": None}
    return problem.with_operands(operands, formats=(TOKEN_FORMAT, problem.formats[B]), precision="strict")


def _starts(problem: Problem, first: int) -> tuple[int, int, int]:
    """Those of the values and the scales, after `first` bytes of the workspace, and the workspace's size."""
    rows, values = _batches(problem) * problem.m, round_up(first, WORKSPACE_ALIGNMENT)
    scales = round_up(values + rows * round_up(problem.k, TOKEN_STRIP), WORKSPACE_ALIGNMENT)
    return values, scales, scales + rows * ceil_div(problem.k, TOKEN_BLOCK) * 4


def before(product: Candidate, problem: Problem) -> Candidate:
    """The candidate for `problem` that runs the pass, and then `product`."""
    start, _, end = _starts(problem, product.workspace)
    reads = problem.a.itemsize / (_READS_OF_A_GATHERED_ROW if problem["index"] else 1)
    seconds = cost.memory_seconds(int((end - start) * (1 + reads)), product.device) * cost.pass_slowdown(
        product.device
    )
    return replace(
        product,
        problem=problem,
        seconds=product.seconds + (cost.LAUNCH_SECONDS + seconds) * prod(problem.batch[:-1]),
        guarantee=replace(product.guarantee, bound=product.guarantee.bound + _BOUND),
        workspace=end,
        notes=(f"quantises a to {TOKEN_FORMAT} ({end - start} bytes) in each call", *product.notes),
    )


def in_epilogue(problem: Problem, device: Device) -> float:
    """The seconds that a product takes to quantise its own result, beyond those of storing it."""
    return problem.m * problem.out_n * _ELEMENT_SECONDS / device.sms if problem["out_scales"] else 0


def kernel(problem: Problem, device: Device) -> jit.Kernel:
    a = innermost_batch(problem).a
    steps = a.alignment, a.batch_stride * a.itemsize, a.row_stride * a.itemsize
    aligned = a.column_stride == 1 and not (problem.k % TOKEN_STRIP or any(x % FULL_ALIGNMENT for x in steps))
    spec = QuantizeTokens(a.dtype, aligned, problem["index"] is not None, device.sm_limit > 0)
    return jit.Kernel(spec.entry, spec, device.arch)


def runners(problem: Problem, device: Device, first: int) -> Callable[[int, Runner], Runner]:
    """For the problem's rows or fewer, given the product's runner, which takes `first` bytes of workspace."""
    launch, (values, scales, _) = jit.load(kernel(problem, device)), _starts(problem, first)
    batches, strides = _batches(problem), problem.a.strides[-3:]

    def run(rows: int, multiply: Runner, *arguments: Any) -> dict[str, Any] | None:
        *addresses, offsets, workspace, alpha, beta, stream = arguments
        x, addresses[A], addresses[_SCALES] = addresses[A], workspace + values, workspace + scales
        arrays = Stack(x, *strides), addresses[_INDEX], addresses[A], addresses[_SCALES]
        launch(TokenRows(*arrays, batches, rows, problem.k, problem.m, device.sm_limit), stream)
        return multiply(*addresses, offsets, workspace, alpha, beta, stream)

    return lambda rows, multiply: partial(run, rows, multiply)
