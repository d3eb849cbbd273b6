"""How a product's bias and scales lie over its result, for the sake of their gradients."""

from functools import cached_property, partial
from typing import Any, Final

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from planner.autograd.float16 import roomy
from planner.autograd.operators import Operator, is_in_memory
from planner.checking.shapes import vector_readings
from planner.gpu import driver, staging
from planner.ops.adoption import rows_of
from planner.ops.checks import dtype_of
from planner.ops.rows import Segments

# The axis of the result along which a vector runs.
ROW: Final = -2
COLUMN: Final = -1


def product_shape(a: Tensor, b: Tensor, offsets: Tensor | None, ends: bool) -> tuple[Any, ...]:
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    if offsets is None:
        batches = a.shape[:-2], b.shape[:-2]
        batch = torch.broadcast_shapes(*batches) if all(batches) else batches[0] or batches[1]  # it is slow
        return (*batch, *rows, *columns)
    if a.ndim == 2 and b.ndim == 2:
        return (offsets.shape[0] - (0 if ends else 1), *rows, *columns)
    return (*rows, *columns)


def reshaped(tensor: Tensor, shape: Any) -> Tensor:
    """A view takes microseconds, even one that changes nothing."""
    return tensor if is_in_memory(tensor) and tensor.shape == shape else tensor.reshape(shape)


def summed_to(tensor: Tensor, shape: Any) -> Tensor:
    """As `sum_to_size`, but a sum has at least 32 bits, and sizes need not be known."""
    sizes = zip((1,) * (tensor.ndim - len(shape)) + tuple(shape), tensor.shape, strict=True)
    axes = [at for at, (size, full) in enumerate(sizes) if _is_one(size) and not _is_one(full)]
    if axes:
        tensor = tensor.sum(axes, keepdim=True, dtype=torch.promote_types(tensor.dtype, torch.float32))
    return tensor if tensor.ndim == len(shape) else tensor.reshape(shape)


def _is_one(size: Any) -> bool:
    return size == 1 if type(size) is int else guard_or_false(size == 1)


def sent_to(other: Tensor, table: Tensor) -> Tensor:
    """From the host to the other's GPU. PyTorch's own copy would wait, and could not be captured."""
    rows = rows_of(other)
    copy = rows.empty(table.shape, dtype_of(table))
    with driver.on_device(rows.device):
        staging.send(table.numpy().tobytes(), rows.address(copy), rows.library.current_stream(rows.device))
    return copy


@partial(Operator, reads_host=True)
def _segments(a: Tensor, offsets: Tensor, ends: bool, entries: int) -> tuple[Tensor, Tensor]:
    """Valid boundaries, and the segment of each entry, on the device of `a`."""
    rows = rows_of(a)
    offsets = torch.nn.functional.pad(offsets, (1, 0)) if ends else offsets
    offsets = offsets if offsets.device == a.device else sent_to(a, offsets)
    boundaries = rows.boundaries(rows.flat(offsets), entries, closed=True)
    return boundaries, rows.owners(Segments(offsets.shape[0] - 1, boundaries), entries)


@_segments.fake
def _(inputs: Any) -> tuple[Tensor, ...]:
    sizes = inputs.offsets.shape[0] + int(inputs.ends), inputs.entries
    return tuple(inputs.a.new_empty(size, dtype=torch.int32) for size in sizes)


@Operator
def _segment_sum(source: Tensor, boundaries: Tensor) -> Tensor:
    segments = Segments(boundaries.shape[0] - 1, boundaries)
    if not source.is_complex():
        return rows_of(source).reduce(source, segments, uneven=True)
    parts = torch.view_as_real(source).flatten(1)
    return rows_of(parts).reduce(parts, segments, uneven=True).view(source.dtype)


@_segment_sum.fake
def _(inputs: Any) -> Tensor:
    return inputs.source.new_empty((inputs.boundaries.shape[0] - 1, inputs.source.shape[1]))


class EpilogueLayout:
    """For a product of operands that have at least two axes; with 2 `halves`, for its gate's result."""

    def __init__(self, a: Tensor, b: Tensor, offsets: Any, ends: bool, halves: int = 1) -> None:
        self.shape = product_shape(a, b, offsets, ends)
        if halves > 1:
            self.shape = (*self.shape[:-1], self.shape[-1] // halves)
        self._a, self._offsets, self._ends = a, offsets, ends
        # Of the result's axes, the one that the groups share out.
        self._ragged = None if offsets is None else {(2, 3): ROW, (3, 2): COLUMN}.get((a.ndim, b.ndim))
        self._stack = self.shape[:-2] if self._ragged is None else (offsets.shape[0] - (0 if ends else 1),)

    @cached_property
    def _groups(self) -> tuple[Tensor, Tensor]:
        """The boundaries, and the group of each row or column, shaped to broadcast against the result."""
        assert self._ragged is not None
        boundaries, owners = _segments(self._a.detach(), self._offsets, self._ends, self.shape[self._ragged])
        return boundaries, owners.unsqueeze(_across(self._ragged))

    def is_by_group(self, extra: Any) -> bool:
        """Whether an activation's extra has a row for each group."""
        return self._ragged == ROW and isinstance(extra, Tensor) and extra.ndim == 3

    def owned_part(self, grad: Tensor) -> Tensor:
        """With zeros in the rows or columns that no group owns, which depend on nothing."""
        if self._ragged is None:
            return grad
        owners = self._groups[1]
        return torch.where((owners >= 0) & (owners < self._stack[0]), grad, 0)

    def _stacked_shape(self, shape: Any, axis: int) -> tuple[Any, ...]:
        """A vector's shape over (*stack, rows, columns). It may have come with or without the other axis."""
        stack = () if (axis, self._ragged) == (ROW, ROW) else self._stack
        reading = vector_readings(tuple(shape), tuple(stack), self.shape[axis], axis)[0]
        return (1,) * (len(self._stack) - len(stack)) + reading

    def spread(self, vector: Tensor, axis: int) -> Tensor:
        """The vector's values in a shape that broadcasts against the result."""
        if vector.device != self._a.device:  # a scalar on the host
            return vector
        stacked = vector.reshape(self._stacked_shape(vector.shape, axis))
        if self._ragged is None:
            return stacked
        if stacked.shape[0] <= 1:
            return stacked.sum(0)  # with no groups, zeros
        owners = self._groups[1].clamp(0, stacked.shape[0] - 1).long()
        shape = torch.broadcast_shapes(stacked.shape[1:], owners.shape)
        # With take_along_dim, torch.compile would compile again for every T.
        return stacked.expand(-1, *shape).gather(0, owners.expand(1, *shape))[0]

    def collect(self, grad: Tensor, shape: Any, axis: int) -> Tensor:
        """The gradient of a vector of this shape, given that of its spread values."""
        stacked = self._stacked_shape(shape, axis)
        if self._ragged is None:
            return reshaped(summed_to(grad, stacked), shape)
        if stacked[0] == 1:
            return summed_to(self.owned_part(grad), stacked[1:]).reshape(shape)
        boundaries, owners = self._groups
        if not _is_one(stacked[self._ragged]):  # an entry for each group and column: the owner's is used
            groups = torch.arange(stacked[0], device=grad.device).reshape(-1, 1, 1)
            return torch.where(owners == groups, summed_to(grad, stacked[1:]), 0).reshape(shape)
        sums = _segment_sum(roomy(grad if self._ragged == ROW else grad.mT), boundaries)
        return summed_to(sums.unsqueeze(self._ragged), stacked).reshape(shape)


def _across(axis: int) -> int:
    return COLUMN if axis == ROW else ROW
