"""A problem's arrays along the kernel's axes, and what their layouts allow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Final

from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.spec import EpilogueSpec, OperandSpec, Strides
from dsl_kernels.spec import Form as KernelForm
from planner.model.layouts import FULL_ALIGNMENT
from planner.model.problem import Form, Operand, Problem

_LONGEST_STRIDE: Final = 2**33  # Elements. A ragged tensor map subtracts it from 2^34.
_FORMS: Final[dict[Form, tuple[KernelForm, KernelForm]]] = {
    Form.DENSE: ("dense", "dense"),
    Form.RAGGED_ROWS: ("ragged_m", "ragged_n"),
    Form.RAGGED_COLUMNS: ("ragged_n", "ragged_m"),
    Form.RAGGED_SUM: ("ragged_k", "ragged_k"),
    Form.LIST: ("list", "list"),
}


def kernel_form(problem: Problem, swapped: bool) -> KernelForm:
    return _FORMS[problem.form][swapped]


def strides_of(operand: Operand | None, swapped: bool) -> Strides:
    batch, row, col = operand.strides if operand else Strides()
    return Strides(batch, col, row) if swapped else Strides(batch, row, col)


@dataclass(frozen=True, slots=True)
class Stack:
    """A stack of matrices whose rows and columns run along two of the kernel's axes."""

    dtype: str
    axes: str  # "mk", "kn" or "mn"
    shape: tuple[int, int, int]
    strides: Strides
    alignment: int = FULL_ALIGNMENT
    # For rows and columns, a length that must be whole 16 bytes along a contiguous axis: a gate's half,
    # where a load starts, or the result's line, as TMA may write up to the end of its last 16 bytes.
    whole: tuple[int, int] = (0, 0)

    def is_aligned_along(self, axis: str) -> bool:
        """Whether this axis is contiguous and all lines along it start on 16 bytes."""
        place, size = self.axes.index(axis), ITEMSIZE[self.dtype]
        along, across = self.strides[1 + place], self.strides[2 - place]
        steps = (across, self.strides.batch, self.whole[place])
        return (
            (along == 1 or self.shape[1 + place] == 1)
            and (across != 0 or self.shape[2 - place] == 1)
            and self.alignment == FULL_ALIGNMENT
            and gcd(*steps) * size % FULL_ALIGNMENT == 0
            and 0 <= min(steps) <= max(steps) < _LONGEST_STRIDE
        )

    def closest_axis(self) -> str:
        """The axis whose neighbours are nearest in memory."""
        row, col = (abs(stride) or _LONGEST_STRIDE for stride in self.strides[1:])
        return self.axes[col <= row]

    def with_strides(self, strides: Sequence[int]) -> Stack:
        """The same matrices in fresh memory."""
        batch, row, col = strides
        return replace(self, strides=Strides(batch * (self.shape[0] > 1), row, col), alignment=FULL_ALIGNMENT)


def _stack(problem: Problem, swapped: bool, name: str, axes: str, whole: tuple[int, int] = (0, 0)) -> Stack:
    operand = problem[name]
    count, *sides = problem.shape_of(name)
    rows, cols = reversed(sides) if swapped else sides
    shape, strides = (count if operand.batch_stride else 1, rows, cols), strides_of(operand, swapped)
    return Stack(operand.dtype, axes, shape, strides, operand.alignment, (whole[swapped], whole[not swapped]))


def stacks_of(problem: Problem, swapped: bool) -> tuple[Stack, Stack, Stack]:
    """The kernel's a, b and result."""
    a = _stack(problem, swapped, "a", "kn" if swapped else "mk")
    b = _stack(
        problem, swapped, "b", "mk" if swapped else "kn", (0, problem.out_n * (problem.gate == "halves"))
    )
    # A lone column is never taken for whole, so that one kernel serves any number of rows.
    out = _stack(problem, swapped, "out", "mn", (problem.m if problem.out_n > 1 else 1, problem.out_n))
    return (b, a, out) if swapped else (a, b, out)


def lined_up(problem: Problem, epilogue: EpilogueSpec, out: OperandSpec) -> tuple[str, ...]:
    """The terms that can be moved in the same boxes as the result."""

    def lines_up(name: str, dtype: str) -> bool:
        is_paired = epilogue.interleaved and len(epilogue.halves_of(name)) > 1
        if epilogue.axes_of(name) != "mn" or ITEMSIZE[dtype] != ITEMSIZE[out.dtype] or is_paired:
            return False
        return _stack(problem, epilogue.transposed, name, "mn").is_aligned_along(out.contiguous)

    return tuple(name for name, dtype in epilogue.terms if lines_up(name, dtype))


def wide_lines_up(problem: Problem) -> bool:
    """Whether `wide_out` can be stored in the boxes of a row-major result."""
    wide = _stack(problem, False, "wide_out", "mn")
    return wide.dtype == problem.out.dtype and wide.is_aligned_along("n")


def stacks_of_member(member: Problem) -> tuple[Stack, Stack, Stack]:
    """Those of a list's member. One with no terms reads a single zero, which suits the others' layout."""
    a, b, out = stacks_of(member, swapped=False)
    if member.k == 0:
        a, b = (replace(operand, shape=(1, 1, 1)) for operand in (a, b))
    return a, b, out


def common_spec(stacks: Sequence[Stack], allowed: Sequence[str]) -> OperandSpec:
    """The spec that serves all these stacks: aligned along the first allowed axis that they share, if any."""
    first = stacks[0]
    for axis in allowed:
        if all(stack.is_aligned_along(axis) for stack in stacks):
            return OperandSpec(first.dtype, axis)
    return OperandSpec(first.dtype, first.closest_axis(), aligned=False)
