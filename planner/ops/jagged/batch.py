"""A call's offsets, wherever they lie: checks them against the arrays, and binds the primitives to them."""

from typing import Any

import numpy as np

from planner import arrays
from planner.arrays import HOST_INDEX
from planner.arrays.modes import agree, is_tensor, surely
from planner.checking.calls import boundaries_array
from planner.checking.shapes import boundaries
from planner.gpu import driver, staging
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.problem import MAX_EXTENT, MAX_GROUPS
from planner.ops.adoption import adopt, rows_of
from planner.ops.checks import INDEX_TYPES, dtype_of, expect
from planner.ops.jagged.sequences import NO_BLOCKS, Extent, Sequences
from planner.ops.rows import Array, Rows


def count_sequences(offsets: Any, name: str = "offsets") -> int:
    """Reads only shapes and types, so that PyTorch can trace it."""
    if isinstance(offsets, (list, tuple, range)):
        count = len(offsets) - 1
    else:
        expect(name, offsets, INDEX_TYPES, ("sequences + 1",))
        count = offsets.shape[0] - 1
    if surely(count < 0):
        raise InvalidProblemError(f"{name} is empty; B sequences need B + 1 offsets")
    if surely(count > MAX_GROUPS):
        raise UnsupportedError(f"there are {count} sequences; the limit is {MAX_GROUPS}")
    return count


def expect_same_count(offsets: Any, y_offsets: Any) -> None:
    count, y_count = count_sequences(offsets), count_sequences(y_offsets, "y_offsets")
    if not agree(count, y_count):
        raise InvalidProblemError(
            f"y_offsets has {y_count} sequences and offsets {count}; give as many in both"
        )


def _sides(edges: np.ndarray, trim: int) -> np.ndarray:
    return (np.diff(edges).astype(np.int64) - trim).clip(min=0)


def size_of(trim: int | None, edges: np.ndarray, y_edges: np.ndarray | None = None) -> int:
    """Where the last sequence ends or, given a `trim`, the last block."""
    if trim is None:
        return int(edges[-1])
    return int(_sides(edges, trim) @ _sides(edges if y_edges is None else y_edges, trim))


class Offsets:
    """The argument called `name`. It may lie with `array`, or on the host."""

    def __init__(self, name: str, offsets: Any, array_name: str, array: Array) -> None:
        self._name, self._rows = name, rows_of(array)
        if isinstance(offsets, (list, tuple, range)):
            offsets = boundaries_array(name, offsets, "int64")
            expect(name, offsets, INDEX_TYPES, ("sequences + 1",))
        offsets = arrays.adopt(offsets, name, self._rows.library)
        self.array = offsets = offsets.resolve_neg() if is_tensor(offsets) else offsets
        holder = rows_of(offsets)
        self._on_device = None
        if holder.device != HOST_INDEX:
            self._on_device = self._rows.contiguous(adopt(**{array_name: array, name: offsets})[2])
        self.values = holder.values_to_check(offsets)

    def checked(self, rows: int) -> np.ndarray | None:
        """The values, if they are at hand."""
        return None if self.values is None else boundaries(self.values, False, rows, self._name)

    def read(self, rows: int) -> np.ndarray:
        """The checked values. Those on a device are read back."""
        if (edges := self.checked(rows)) is not None:
            return edges
        library, device = self._rows.library, self._rows.device
        with driver.on_device(device):
            if driver.is_capturing(library.current_stream(device)):
                raise UnsupportedError(
                    "the result's size depends on device offsets, which cannot be read in a capture; "
                    "give total= or out="
                )
            return boundaries(library.to_numpy(self._on_device), False, rows, self._name)

    def on_device(self) -> Array:
        if self._on_device is not None:
            return self._on_device
        assert self.values is not None
        library, device = self._rows.library, self._rows.device
        copy = self._rows.empty(self.array.shape, dtype_of(self.array))
        with driver.on_device(device):
            staging.send(self.values.tobytes(), library.address(copy), library.current_stream(device))
        return copy


class Batch:
    """`y_offsets`, if given, are those of the inner sequences."""

    def __init__(self, array: Array, name: str, offsets: Any, y_offsets: Any, cut: int) -> None:
        self.rows: Rows = rows_of(array)
        self.offsets = Offsets("offsets", offsets, name, array)
        self.y_offsets = None if y_offsets is None else Offsets("y_offsets", y_offsets, name, array)
        self._cut = cut

    def over(
        self,
        rows: int = MAX_EXTENT,
        blocks: tuple[str, int] | None = None,
        trim: int = 0,
        room: tuple[str, int] | None = None,
        y_rows: int = 0,
    ) -> Sequences:
        """The primitives. `blocks` is an array's name and size, `room` one's name and rows per sequence."""
        longest = room[1] if room and room[1] < self._cut else MAX_EXTENT
        extent = Extent(rows, blocks[1] if blocks else NO_BLOCKS, trim, longest, self._cut)
        edges = self.offsets.checked(rows)
        y_edges = self.y_offsets.checked(y_rows) if self.y_offsets else edges
        if edges is not None:
            if blocks and y_edges is not None and (needed := size_of(trim, edges, y_edges)) > blocks[1]:
                raise InvalidProblemError(
                    f"{blocks[0]} has room for {blocks[1]} elements, and the blocks of these offsets take "
                    f"{needed}; offsets count rows, not the elements of blocks"
                )
            if room and (sides := _sides(edges, trim)).max(initial=0) > longest:
                raise InvalidProblemError(
                    f"sequence {sides.argmax()} has {sides.max()} rows, and {room[0]} has room for {room[1]}"
                )
            if self.rows.device == HOST_INDEX:
                from planner.ops.jagged.host import HostSequences

                assert y_edges is not None
                return HostSequences(self.rows, extent, edges, y_edges)
        from planner.ops.device_rows import DeviceRows
        from planner.ops.jagged.device import DeviceSequences

        assert isinstance(self.rows, DeviceRows)
        inner = None
        if self.y_offsets:
            of_y = extent._replace(rows=y_rows, capacity=NO_BLOCKS)
            inner = DeviceSequences(self.rows, of_y, self.y_offsets.on_device())
        return DeviceSequences(self.rows, extent, self.offsets.on_device(), inner)

    def check_total(self, total: int) -> None:
        if (values := self.offsets.values) is not None and values[-1] > total:
            raise InvalidProblemError(
                f"total or out gives the result {total} rows, and the offsets end at {values[-1]}"
            )
