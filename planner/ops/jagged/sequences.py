"""The primitives over a batch of sequences. Each works on parts: arrays seen as a matrix per sequence."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Any, Final, Literal, NamedTuple

from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.jagged.specs import Reduction, View
from planner.gpu import driver
from planner.model.problem import MAX_EXTENT
from planner.ops.rows import Array, Rows

NO_BLOCKS: Final = 2**63 - 1  # the capacity in a call that has none
UNCUT: Final = MAX_EXTENT

Operation = Literal["copy", "add", "subtract", "multiply"]


class Part(NamedTuple):
    array: Array  # keeps the memory alive
    dtype: str
    view: View
    size: int = 0  # as a result, the elements of a head, in which all that no sequence owns is zeroed
    heads: int = 1

    def transposed(self) -> Part:
        return self._replace(view=self.view.transposed())

    def changed(self, skipped: int = 0, **fields: int) -> Part:
        """Another view of the array, which starts `skipped` elements later."""
        address = self.view.address + skipped * ITEMSIZE[self.dtype]
        return Part(self.array, self.dtype, self.view._replace(address=address, **fields), 0, self.heads)

    def of_head(self, head: int) -> Part:
        return self.changed(head * self.view.head, head=0)._replace(heads=1)


class Attention(NamedTuple):
    """softmax(queries @ keys.T + bias) @ values / divisor. A mask then drops the keys before each query."""

    queries: Part
    keys: Part
    values: Part
    bias: Part | None
    statistics: Part  # for each query, a score near its largest, and 1 over the sum of exp(scores - that)
    divisor: int
    masked: bool
    tf32: bool


class Gradients(NamedTuple):
    queries: Part
    keys: Part
    values: Part
    bias: Part | None


class Extent(NamedTuple):
    """What the arrays of a call can hold. A block's side is its sequence's length less `trim`.

    Rows and columns past `cut` keep their places, but are not read, and are zero in a result.
    """

    rows: int
    capacity: int
    trim: int
    room: int  # the most rows of one sequence
    cut: int


def _view_of_rows(address: int, shape: Sequence[int], strides: Sequence[int]) -> View:
    width = (*shape, 1)[1]
    # An axis of one element may have any stride, and zeroing needs a result's true pitch.
    row, column = strides[0] if shape[0] > 1 else width, strides[1] if width > 1 else 1
    return View(address, 0, row, row, column, width=width)


class Sequences(ABC):
    """Given `inner` sequences, the two block products take `right` and `values` from those."""

    def __init__(self, rows: Rows, count: int, extent: Extent) -> None:
        self.primitives, self.count, self.extent = rows, count, extent

    def rows(self, array: Array) -> Part:
        """Of an array (T,) or (T, D)."""
        dtype, shape, strides, _, address = self.primitives.library.describe(array)
        return Part(array, dtype, _view_of_rows(address, shape, strides), prod(shape))

    def heads(self, array: Array) -> Part:
        """Of an array (H, T) or (H, T, D), which only attention takes."""
        dtype, (heads, *shape), (step, *strides), _, address = self.primitives.library.describe(array)
        view = _view_of_rows(address, shape, strides)._replace(head=step if heads > 1 else 0)
        return Part(array, dtype, view, prod(shape), heads)

    def dense(self, array: Array) -> Part:
        """Of an array (B, L) or (B, L, D)."""
        dtype, shape, strides, _, address = self.primitives.library.describe(array)
        view = View(address, strides[0], 0, strides[1], (*strides, 1)[2], shape[1], (*shape, 1)[2])
        return Part(array, dtype, view)

    def blocks(self, array: Array) -> Part:
        array = self.primitives.contiguous(array)
        dtype, shape, _, _, address = self.primitives.library.describe(array)
        return Part(array, dtype, View(address, column=1, blocked=1), shape[0])

    def zeroed(self, array: Array) -> Array:
        with driver.on_device(self.primitives.device):
            array[...] = 0
        return array

    @abstractmethod
    def lengthen(self, out: Array) -> None:
        """Write the offsets of sequences that have one more row each."""

    @abstractmethod
    def combine(self, operation: Operation, out: Part, *operands: Part, fill: Any = 0) -> None:
        """Element by element. Beyond an operand's extents, a copy reads `fill` and the others read 0."""

    @abstractmethod
    def overlay(self, out: Part, left: Part, right: Part) -> None:
        """The one matrix of `out` is the sum of left * right over all blocks, laid on its top left corner."""

    @abstractmethod
    def reduce(self, mode: Reduction, out: Part, *operands: Part, rowwise: bool = False) -> None:
        """Down each column, or along each row: the softmax, the gradient behind one, or the sum.

        A gradient takes the softmax, or if recomputed its input, and the softmax's gradient.
        Each sum fills a row of `out`.
        """

    @abstractmethod
    def block_products(self, out: Part, left: Part, right: Part, tf32: bool) -> None:
        """The blocks left @ right.T. `tf32` allows float32 factors to be rounded to that type."""

    @abstractmethod
    def apply_blocks(self, out: Part, blocks: Part, values: Part, transposed: bool, tf32: bool) -> None:
        """The rows blocks @ values, or blocks.T @ values. Either way they are the rows of these sequences."""

    @abstractmethod
    def attend(self, out: Part, attention: Attention) -> None:
        """Also writes the statistics. `out` may have their type."""

    @abstractmethod
    def attend_backward(self, out: Gradients, attention: Attention, grad: Part, deltas: Part) -> None:
        """`deltas` holds, for each query, the inner product of its result with `grad`."""
