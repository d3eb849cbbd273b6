"""The jagged steps as one operator, and their gradients, which are steps too."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.types import Number

from dsl_kernels.jagged.specs import SHORT_RANGE
from planner.arrays.modes import has_own_dispatch, refuse_unseen
from planner.autograd.glue import as_tensor, call, is_distributed
from planner.autograd.operators import Operator, is_in_memory, refuse_second_derivative
from planner.model.errors import UnsupportedError
from planner.model.problem import MAX_EXTENT
from planner.ops.checks import dtype_of
from planner.ops.jagged import running
from planner.ops.jagged.batch import size_of
from planner.ops.jagged.steps import STEPS, has_dense_keys
from planner.ops.repeats import replayed


def run(
    step: str, given: dict[str, Any], offsets: Any, y_offsets: Any, numbers: Sequence[Any], out: Any, cut: int
) -> list[Tensor]:
    def compute(offsets: Tensor, y_offsets: Tensor | None, **arrays: Tensor) -> list[Tensor]:
        return _step(step, arrays, offsets, y_offsets, numbers, cut)

    tensors = {**given, "offsets": as_tensor(offsets), "y_offsets": as_tensor(y_offsets, "y_offsets")}
    results = call(compute, tensors, out)
    return results if out is None else [out.copy_(results[0])]


def measure(trim: int | None, *each: tuple[str, Any, Any]) -> int:
    """The size of a result that was not given, from each set of offsets with its name and its rows."""
    return size_of(trim, *(_read_offsets(*one) for one in each))


def _read_offsets(name: str, offsets: Any, rows: Any) -> np.ndarray:
    """It needs the offsets' values, and nothing else."""
    holder: Any = np.empty(0)
    if not isinstance(offsets, (list, tuple, range, np.ndarray)):
        refuse_unseen("the size of this result", "give total=")
        holder = offsets.full_tensor() if is_distributed(offsets) else as_tensor(offsets, name)
        holder = offsets = holder.clone() if has_own_dispatch(holder) else holder  # waits for a collective
        if not is_in_memory(holder):
            raise UnsupportedError("the result's size depends on offsets that have no values; give total=")
    return running.read_offsets(name, offsets, rows if isinstance(rows, int) else MAX_EXTENT, name, holder)


def _step(
    step: str,
    arrays: dict[str, Tensor],
    offsets: Tensor,
    y_offsets: Tensor | None,
    numbers: Sequence[Any],
    cut: int,
) -> list[Tensor]:
    """A traced program can hold a list only of integers, so the padding's value goes apart."""
    *counts, fill = numbers if step == "pad" else (*numbers, None)
    counts = [int(count) if isinstance(count, bool) else count for count in counts]
    return _jagged(step, " ".join(arrays), list(arrays.values()), offsets, y_offsets, counts, fill, cut)


@partial(Operator, reads_host=True)
def _jagged(
    step: str,
    names: str,
    arrays: list[Tensor],
    offsets: Tensor,
    y_offsets: Tensor | None,
    numbers: list[int],
    fill: Number | None,
    cut: int,
) -> list[Tensor]:
    return _run_step(
        step, names, offsets, y_offsets, cut, *arrays, *numbers, *([] if fill is None else [fill])
    )


@partial(replayed, is_public=False)
def _run_step(
    step: str, names: str, offsets: Any, y_offsets: Any, cut: int, *arrays_then_numbers: Any
) -> list[Any]:
    given = dict(zip(names.split(), arrays_then_numbers, strict=False))
    return running.run(step, given, offsets, y_offsets, arrays_then_numbers[len(given) :], None, cut)


@_jagged.fake
def _(inputs: Any) -> list[Tensor]:
    numbers = inputs.numbers if inputs.fill is None else [*inputs.numbers, inputs.fill]
    results = STEPS[inputs.step].results(inputs.offsets, *inputs.arrays, *numbers)
    return [inputs.arrays[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in results]


@_jagged.flops
def _(inputs: Any) -> int:
    """Of the products, by the arrays' sizes. Attention's need the lengths, and take equal ones if unknown."""
    step, arrays, offsets = inputs.step, inputs.arrays, inputs.offsets
    if step in ("block_products", "apply_blocks"):
        return (
            2 * (inputs.numbers[0] if step == "block_products" else arrays[0].shape[0]) * arrays[1].shape[1]
        )
    if step not in ("attend", "attend_backward"):
        return 0
    q, k, v = arrays[:3] if step == "attend" else arrays[3:6]
    if has_dense_keys(q, k):
        scores = q.shape[0] * k.shape[2]
    elif is_in_memory(offsets):
        scores = int(offsets.long().diff().clamp(0, inputs.cut).square().sum())
    else:
        scores = q.shape[-2] * q.shape[-2] // torch.sym_max(offsets.shape[0] - 1, 1)
    # The backward pass computes the scores again, and has two products for each of the forward pass's.
    heads, depth = q.shape[0] if q.ndim == 3 else 1, q.shape[-1] + v.shape[-1]
    return 2 * heads * scores * (depth if step == "attend" else 2 * depth + q.shape[-1])


class _Backward:
    """A method for each step that has a gradient. It gives those of the step's arrays."""

    def __init__(self, ctx: Any, saved: Sequence[Tensor], grad: Tensor, wanted: list[bool]) -> None:
        self.offsets, self.y_offsets, *self.saved = saved
        self.shapes, self.numbers, self.cut = ctx.shapes, ctx.numbers, ctx.cut
        self.grad, self.wanted = grad, wanted

    def _run(self, step: str, arrays: Sequence[Tensor], *numbers: Any, swapped: bool = False) -> list[Tensor]:
        """With `swapped`, the two sets of offsets change places."""
        named = {f"array{place}": array for place, array in enumerate(arrays)}
        if swapped and self.y_offsets is not None:
            return _step(step, named, self.y_offsets, self.offsets, numbers, self.cut)
        return _step(step, named, self.offsets, self.y_offsets, numbers, self.cut)

    def _if_wanted(
        self, place: int, step: str, arrays: Sequence[Tensor], *numbers: Any, swapped: bool = False
    ) -> Tensor | None:
        return self._run(step, arrays, *numbers, swapped=swapped)[0] if self.wanted[place] else None

    def _of_rows(self, place: int, blocks: Tensor, rows: Tensor, transposed: bool) -> Tensor | None:
        """The gradient of a block product's x, at place 0, or y."""
        total = () if self.y_offsets is None else self.shapes[place][:1]
        numbers = transposed, self.numbers[1], *total
        return self._if_wanted(place, "apply_blocks", [blocks, rows], *numbers, swapped=place == 1)

    def block_products(self) -> list[Tensor | None]:
        x, y = self.saved
        return [self._of_rows(0, self.grad, y, False), self._of_rows(1, self.grad, x, True)]

    def apply_blocks(self) -> list[Tensor | None]:
        (blocks, y), (transposed, tf32, *_) = self.saved, self.numbers
        factors = [y, self.grad] if transposed else [self.grad, y]
        return [
            self._if_wanted(0, "block_products", factors, blocks.shape[0], tf32, swapped=transposed),
            self._of_rows(1, blocks, self.grad, not transposed),
        ]

    def softmax(self) -> list[Tensor]:
        return self._run("softmax_gradient", [*self.saved, self.grad], *self.numbers)

    def pad(self) -> list[Tensor]:
        return self._run("unpad", [self.grad], self.numbers[0], True, self.shapes[0][0])

    def unpad(self) -> list[Tensor]:
        return self._run("pad", [self.grad], self.numbers[0], self.shapes[0][1], 0)

    def owned(self) -> list[Tensor]:
        return self._run("owned", [self.grad])

    def add(self) -> list[Tensor | None]:
        return [
            self._if_wanted(0, "owned", [self.grad]),
            self._if_wanted(1, "pad", [self.grad], False, self.shapes[1][1], 0),
        ]

    def multiply(self) -> list[Tensor | None]:
        blocks, y = self.saved
        return [
            self._if_wanted(0, "multiply", [self.grad, y]),
            self._if_wanted(1, "overlay", [self.grad, blocks], *y.shape),
        ]

    def prepend(self) -> list[Tensor]:
        return self._run("split", [self.grad])

    def differences(self) -> list[Tensor]:
        as_minuend, as_subtrahend = self._run("difference_sums", [self.grad], self.shapes[0][0])
        return [as_minuend - as_subtrahend]

    def attend(self) -> list[Tensor]:
        q_grad, k_grad, *others = self._run("attend_backward", [self.grad, *self.saved], *self.numbers)
        return [q_grad, k_grad.mT if has_dense_keys(q_grad, k_grad) else k_grad, *others]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.step, _, arrays, offsets, y_offsets, ctx.numbers, _, ctx.cut = inputs
    ctx.shapes = [array.shape for array in arrays]
    results = output if ctx.step in ("softmax", "attend") else []
    operands = arrays if ctx.step in ("block_products", "apply_blocks", "multiply", "attend") else []
    if ctx.step == "softmax" and dtype_of(arrays[0]) == SHORT_RANGE:
        results, operands = [], arrays
    ctx.save_for_backward(offsets, y_offsets, *results, *operands)


def _differentiate(ctx: Any, saved: Sequence[Tensor], grad: Tensor, wanted: Any) -> dict[str, Any]:
    backward = _Backward(ctx, saved, grad, wanted.arrays)
    formula: Callable[[], Any] = getattr(backward, ctx.step, refuse_second_derivative)
    return {"arrays": formula()}


_jagged.gradient(_save, _differentiate)
