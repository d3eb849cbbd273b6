"""A caller's `out`, which gets the result as if every input had been read first."""

from collections.abc import Sequence

import numpy as np

from planner import arrays
from planner.arrays.numpy_library import is_irregular
from planner.gpu import driver
from planner.model.errors import InvalidProblemError
from planner.model.layouts import overlaps_itself
from planner.ops.checks import expect
from planner.ops.rows import Array, Rows


class Output:
    """Made once the call's other checks have passed, as it counts as a write. `out` may be None."""

    def __init__(self, rows: Rows, out: Array, dtype: str, shape: Sequence[int]) -> None:
        self._rows, self._out = rows, out
        self._direct = None  # `out`, if its memory holds its values as the primitives would write them
        if out is None:
            return
        library = rows.library
        if arrays.find_library(out) is not library:
            raise InvalidProblemError(f"out is a {type(out).__name__}; give a {library.name} array")
        expect("out", out, (dtype,), shape)
        if not library.is_writable(out):
            raise InvalidProblemError("out is read-only; give a writable array")
        target = library.describe(out, "out")
        if overlaps_itself(target.layout):
            raise InvalidProblemError(
                f"out overlaps itself (shape {target.shape}, strides {target.strides}); give a plain array"
            )
        if not (library.is_lazy(out) or (isinstance(out, np.ndarray) and is_irregular(out))):
            self._direct = out
        if library.mark_written:
            library.mark_written([out])

    def _meets(self, array: Array) -> bool:
        """Whether it spans some of the memory that `out` spans."""
        if self._direct is None or array is None:
            return False
        one, other = map(self._rows.library.describe, (self._direct, array))
        (low, high), (start, end) = one.layout.span, other.layout.span
        return one.address + low < other.address + end and other.address + start < one.address + high

    def apart(self, array: Array) -> Array:
        """An input, copied if writing to `out` could change it."""
        return self._rows.copy(array) if self._meets(array) else array

    def packed(self, shape: tuple[int, int], *inputs: Array) -> Array:
        """`out` as a matrix for a primitive that reads these inputs, or None if it must make its own."""
        if self._direct is None or any(map(self._meets, inputs)):
            return None
        if not self._rows.library.describe(self._direct).layout.is_contiguous:
            return None
        return self._direct.reshape(shape)

    def holding(self, c: Array) -> Array:
        """An array with c's values, to which the result is added. If c is `out`, nothing is copied."""
        if self._direct is None:
            return self._rows.copy(c)
        if self._rows.library.describe(c) != self._rows.library.describe(self._direct):
            self._write(self.apart(c))
        return self._direct

    def finish(self, result: Array) -> Array:
        """What the call returns. A result that was made elsewhere is copied to `out`."""
        if self._out is None:
            return result
        if self._rows.address(result) != self._rows.address(self._out):
            self._write(result)
        return self._out

    def _write(self, values: Array) -> None:
        with driver.on_device(self._rows.device):
            self._out[...] = values
