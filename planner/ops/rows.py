"""The row primitives that layers are made of, on arrays of one library and one device.

Every temporary comes from `empty`, never from the library's own operators, so that a capture owns it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from planner.arrays import Library
from planner.arrays.modes import is_tensor
from planner.checking.shapes import boundaries as checked_boundaries
from planner.gpu import driver
from planner.model.errors import InvalidProblemError
from planner.ops.checks import NO_PADDING, dtype_of
from planner.running.products import multiply

Array = Any  # of CuPy, PyTorch or NumPy; None where an argument is optional


class Segments(NamedTuple):
    """Runs of consecutive entries: between `number + 1` ordered int32 boundaries, or else of one `length`."""

    number: int
    boundaries: Array = None
    length: int = 0


class Sorted(NamedTuple):
    """The int32 results of a stable sort. Keys that name no row come last, past the boundaries."""

    order: Array  # the entry at each sorted place
    boundaries: Array  # limit + 1 values: the place at which each key begins
    quotients: Array = None  # order // divisor
    ranks: Array = None  # the sorted place of each entry, or -1 if its key names no row


class Rows(ABC):
    """Matrices may have any strides; 1-D arrays must be contiguous. Results are new and row-major.

    An index that is out of range or equals `skip` names no row. An `out` takes the place of the new result;
    it is contiguous, and shares no memory with what is read.
    """

    batch_invariant = False

    def __init__(self, library: Library, device: int) -> None:
        self.library, self.device = library, device

    def invariant_if(self, batch_invariant: bool) -> Rows:
        """The same primitives, whose products then give a row the same bits in any batch."""
        return self._invariant if batch_invariant else self

    @cached_property
    def _invariant(self) -> Rows:
        twin = copy(self)
        twin.batch_invariant = True
        return twin

    @abstractmethod
    def gather(self, source: Array, indices: Array, skip: int = NO_PADDING, out: Array = None) -> Array:
        """source[indices], with zeros where no row is named."""

    @abstractmethod
    def reduce(
        self,
        source: Array,
        segments: Segments,
        mode: str = "sum",
        *,
        indices: Array = None,
        skip: int = NO_PADDING,
        weights: Array = None,
        won: tuple[Array, Array] | None = None,
        uneven: bool = False,
        out: Array = None,
    ) -> Array:
        """The "sum", "mean" or "max" of weights[j] * source[indices[j]] over each segment's entries j.

        A segment with no rows gives 0. "argmax" gives the first entry that holds the maximum, or -1. With
        `won=(winners, labels)`, a sum takes only the elements where winners[indices[j]] equals labels[j].
        `uneven` says that a few segments of a sum may be very long.
        """

    @abstractmethod
    def maxima(
        self, source: Array, segments: Segments, indices: Array, skip: int, out: Array = None
    ) -> tuple[Array, Array]:
        """The "max" of `reduce`, and the int32 row of `source` that each element comes from, or -1."""

    @abstractmethod
    def add_by_key(
        self,
        target: Array,
        keys: Array,
        source: Array,
        *,
        indices: Array,
        weights: Array = None,
        won: tuple[Array, Array] | None = None,
    ) -> None:
        """Add to target[k] the sum that `reduce` makes of the entries whose key is k, and round once.

        The keys come from `sort_keys`. No other row is read or written, and none costs time or memory.
        """

    @abstractmethod
    def drop_repeats(self, keys: Array, values: Array) -> Array:
        """The int32 values, with -1 for each entry whose key and value are those of the entry before it."""

    @abstractmethod
    def shares(self, segments: Segments, indices: Array, limit: int, skip: int, dtype: str) -> Array:
        """1 over the number of rows that each segment names among `limit`; 1 where it names none."""

    @abstractmethod
    def dot(
        self,
        left: Array,
        left_rows: Array,
        right: Array,
        right_rows: Array,
        dtype: str,
        skip: int = NO_PADDING,
    ) -> Array:
        """left[left_rows[j]] . right[right_rows[j]], or 0. `left_rows` is int32; `skip` is for the right."""

    @abstractmethod
    def sort(self, keys: Array, limit: int, skip: int = NO_PADDING, divisor: int | None = None) -> Sorted:
        """Sort keys that lie in 0..limit-1. A `divisor` asks for the quotients and ranks too."""

    @abstractmethod
    def sort_keys(self, keys: Array, limit: int, skip: int) -> tuple[Array, Array]:
        """The order of `sort`, and the int32 keys in that order, with `limit` for those that name no row."""

    @abstractmethod
    def segments_of(self, keys: Array, limit: int) -> Segments:
        """A segment for each of 0..limit-1, given the keys from `sort_keys`."""

    @abstractmethod
    def boundaries(self, offsets: Array, entries: int, closed: bool, of_bags: bool = False) -> Array:
        """The running maximum of offsets, clipped to 0..entries. Unless `closed`, `entries` is appended.

        A GPU reports bad offsets `of_bags`.
        """

    @abstractmethod
    def owners(self, segments: Segments, entries: int) -> Array:
        """Each entry's segment: -1 before the first, and `segments.number` after the last."""

    @abstractmethod
    def activate(self, z: Array, activation: str | None, dtype: str, extras: Sequence[Any] = ()) -> Array:
        """Each extra is a float, or an array that broadcasts to the result."""

    @abstractmethod
    def activate_to_float16(
        self, z: Array, activation: str | None, extras: Sequence[Any] = ()
    ) -> tuple[Array, Array]:
        """activation(z) for a float32 z, as float16 rows and a power of two to multiply each by.

        A row's largest magnitude lands in 2^14..2^15.
        """

    @abstractmethod
    def activate_backward(
        self,
        z: Array,
        grad: Array,
        activation: str | None,
        z_grad: Array,
        weights: Array = None,
        extras: Sequence[Any] = (),
        extra_grads: Mapping[int, Array] | None = None,
    ) -> Array:
        """Write z's gradient to the row-major `z_grad`, which has `grad`'s type and may be z itself.

        With `weights`, `grad` is the gradient of weights[:, None] * activation(z). That product then replaces
        `grad`, and the gradient of the weights is returned. `extra_grads` has, by an extra's place, a
        row-major array like `grad`, in the arithmetic's type, for each element's share of its gradient.
        """

    @abstractmethod
    def values_to_check(self, array: Array) -> np.ndarray | None:
        """The values of an integer array, if bad ones should raise here."""

    def multiply(
        self, a: Array, b: Array, offsets: Array, out_dtype: str | None = None, **options: Any
    ) -> Array:
        return multiply(a, b, offsets, out_dtype, batch_invariant=self.batch_invariant, **options)

    def add_to(self, total: Array, part: Array) -> None:
        total += part

    def empty(self, shape: Sequence[int], dtype: str) -> Array:
        with driver.on_device(self.device):
            return self.library.empty(tuple(shape), dtype, self.device)

    def filled(self, shape: Sequence[int], dtype: str, values: Array | int) -> Array:
        out = self.empty(shape, dtype)
        with driver.on_device(self.device):
            out[...] = values
        return out

    def copy(self, array: Array) -> Array:
        return self.filled(array.shape, dtype_of(array), array)

    def cast(self, array: Array, dtype: str) -> Array:
        return array if dtype_of(array) == dtype else self.filled(array.shape, dtype, array)

    def contiguous(self, array: Array) -> Array:
        is_contiguous = array.is_contiguous() if is_tensor(array) else array.flags.c_contiguous
        return array if is_contiguous else self.copy(array)

    def flat(self, array: Array) -> Array:
        array = self.contiguous(array)
        return array if array.ndim == 1 else array.reshape(prod(array.shape))

    def take(self, values: Array, indices: Array) -> Array:
        """`gather` for a 1-D array."""
        return self.gather(values[:, None], indices).reshape(indices.shape)

    def address(self, array: Array) -> int:
        return 0 if array is None else self.library.address(array)

    def strides(self, array: Array) -> tuple[int, ...]:
        return self.library.describe(array).strides

    def raise_reported(self) -> None:  # noqa: B027
        """Raise if an earlier kernel met bad data."""

    @property
    def reporting(self) -> Rows:
        """The same primitives, which on a GPU report an index that is out of range."""
        return self

    def check_indices(self, indices: Array, rows: int, skips: bool) -> Rows:
        """Returns the primitives to read these indices with."""
        if skips:
            return self
        values = self.values_to_check(indices)
        if values is not None and (outside := (values < 0) | (values >= rows)).any():
            at = tuple(np.argwhere(outside)[0].tolist())
            raise InvalidProblemError(
                f"indices{list(at)} is {values[at]}; weight has {rows} rows, so it must lie in 0..{rows - 1},"
                ' unless out_of_range is "skip"'
            )
        return self.reporting

    def check_offsets(self, offsets: Array, entries: int) -> None:
        values = self.values_to_check(offsets)
        if values is not None and len(values):
            checked_boundaries(values, False, entries)
            if values[0]:
                raise InvalidProblemError(
                    f"offsets[0] is {values[0]}; offsets hold where each bag starts, so the first must be 0"
                )
