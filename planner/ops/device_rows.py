"""The row primitives on a GPU. Nothing here waits for the device."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from math import gcd
from typing import Any

import numpy as np

from dsl_kernels import jit
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.formula import gate_of
from dsl_kernels.operands import EXTRAS, number_as_address
from dsl_kernels.rows import specs
from dsl_kernels.rows.specs import Indices, Matrix, accumulator
from planner.arrays import Description, Library
from planner.arrays.modes import is_tensor
from planner.backends import elementwise
from planner.gpu import driver, faults
from planner.model.errors import UnsupportedError
from planner.model.integers import ceil_div
from planner.ops.checks import NO_PADDING, ROW_TYPES, dtype_of
from planner.ops.rows import Array, Rows, Segments, Sorted

_WIDEST_ACCESS = 16
_NO_EXTRAS = specs.Extras()


def _matrix(array: Description) -> Matrix:
    return Matrix(array.address, *array.strides)


def widest_strip(width: int, *matrices: Description) -> int:
    """The most adjacent elements that a thread can move at a time in all of these. It divides `width`."""
    strip = gcd(width, _WIDEST_ACCESS // min(ITEMSIZE[matrix.dtype] for matrix in matrices))
    for dtype, (rows, _), (row_stride, column_stride), _, address in matrices:
        if column_stride != 1:
            return 1
        alignment = gcd(_WIDEST_ACCESS, address, row_stride * ITEMSIZE[dtype] if rows > 1 else 0)
        if alignment < _WIDEST_ACCESS:
            strip = gcd(strip, alignment // ITEMSIZE[dtype])
    return strip


def _span(entries: int, tile: int) -> int:
    """The entries for each block of a sort or a scan."""
    return tile * max(1, ceil_div(entries, tile * specs.MAX_SPANS))


class DeviceRows(Rows):
    def __init__(self, library: Library, device: int) -> None:
        super().__init__(library, device)
        facts = self.facts = driver.facts(device)
        if facts.capability < (8, 0):
            raise UnsupportedError(
                f"the row kernels need compute capability 8.0, and {facts.name} has "
                f"{facts.capability[0]}.{facts.capability[1]}; use arrays on the host"
            )
        self._kernels: dict[Any, Callable[..., None]] = {}
        self.reports = faults.reports_of(device)
        self._index_faults = 0

    def raise_reported(self) -> None:
        if self.reports.word[0]:
            self.reports.raise_any(self.library.current_stream(self.device))

    @cached_property
    def reporting(self) -> Rows:
        twin = copy(self)
        twin._index_faults = self.reports.address(faults.Kind.INDICES)
        return twin

    def _indices(self, indices: Array, limit: int, skip: int) -> Indices:
        return Indices(self.address(indices), limit, skip, self._index_faults)

    def launch(self, spec: Any, arguments: tuple[Any, ...]) -> None:
        with driver.on_device(self.device):
            stream = self.library.current_stream(self.device)
            if (kernel := self._kernels.get(spec)) is not None:
                kernel(arguments, stream)
                return
            with driver.relaxed_capture():  # the first launch loads the code
                kernel = self._kernels[spec] = jit.load(jit.Kernel(spec.entry, spec, self.facts.arch))
                kernel(arguments, stream)

    def cast(self, array: Array, dtype: str) -> Array:
        """CuPy's own casts flush float32 subnormals to zero."""
        source = dtype_of(array)
        if source == dtype or is_tensor(array) or source not in ROW_TYPES or dtype not in ROW_TYPES:
            return super().cast(array, dtype)
        array, out = self.contiguous(array), self.empty(array.shape, dtype)
        with driver.on_device(self.device):
            elementwise.Kernel(elementwise.copy_source(source, dtype), 0)(
                elementwise.Extent(1, 1, out.size, 1, out.size),
                (self.address(array), 0, 0, 1),
                (self.address(out), 0, 0, 1),
                self.library.current_stream(self.device),
            )
        return out

    def values_to_check(self, array: Array) -> np.ndarray | None:
        if not faults.checks_requested():
            return None
        with driver.on_device(self.device):
            if driver.is_capturing(self.library.current_stream(self.device)):
                return None
            return self.library.to_numpy(array)

    def _result(
        self, shape: tuple[int, int], dtype: str, table: Description, out: Array
    ) -> tuple[Array, int]:
        """`out` or a new array, and the strip in which rows can move there from `table`."""
        if out is None:
            return self.empty(shape, dtype), widest_strip(shape[1], table)
        return out, widest_strip(shape[1], table, self.library.describe(out))

    def gather(self, source: Array, indices: Array, skip: int = NO_PADDING, out: Array = None) -> Array:
        table, entries = self.library.describe(source), indices.shape[0]
        rows, width = table.shape
        out, strip = self._result((entries, width), table.dtype, table, out)
        if entries and width:
            named = self._indices(indices, rows, skip)
            self.launch(
                specs.Gather(ITEMSIZE[table.dtype], strip, dtype_of(indices)),
                specs.GatherArguments(_matrix(table), named, self.address(out), entries, width // strip),
            )
        return out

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
        table = self.library.describe(source)
        width, dtype = table.shape[1], "int32" if mode == "argmax" else table.dtype
        out, strip = self._result((segments.number, width), dtype, table, out)
        if segments.number and width:
            chunked = uneven and segments.boundaries is not None
            with self._reduction(table, strip, mode, indices, skip, weights, won, chunked) as (spec, reading):
                self.launch(spec, self._over_segments(reading, segments, out))
        return out

    @contextmanager
    def _reduction(
        self,
        table: Description,
        strip: int,
        mode: str,
        indices: Array,
        skip: int,
        weights: Array = None,
        won: tuple[Array, Array] | None = None,
        chunked: bool = False,
    ) -> Iterator[tuple[specs.Reduce, specs.ReduceArguments]]:
        """A reduction that has no segments and no result yet. Its scratch lasts as long as the block."""
        rows, width = table.shape
        entries = rows if indices is None else indices.shape[0]
        index_dtype, weight_dtype = (
            None if array is None else dtype_of(array) for array in (indices, weights)
        )
        spec = specs.Reduce(table.dtype, strip, "won" if won else mode, index_dtype, weight_dtype, chunked)
        chunk_sums = (
            self.empty((entries // specs.CHUNK, width), accumulator(table.dtype)) if chunked else None
        )
        winners, labels = won or (None, None)
        arguments = specs.ReduceArguments(
            source=_matrix(table),
            indices=self._indices(indices, rows, skip),
            weights=self.address(weights),
            boundaries=0,
            length=0,
            winners=self.address(winners),
            labels=self.address(labels),
            chunk_sums=self.address(chunk_sums),
            out=0,
            entries=entries,
            segments=0,
            strips=width // strip,
        )
        yield spec, arguments

    def _over_segments(
        self, reading: specs.ReduceArguments, segments: Segments, out: Array
    ) -> specs.ReduceArguments:
        return reading._replace(
            boundaries=self.address(segments.boundaries),
            length=segments.length,
            segments=segments.number,
            out=self.address(out),
        )

    def maxima(
        self, source: Array, segments: Segments, indices: Array, skip: int, out: Array = None
    ) -> tuple[Array, Array]:
        table = self.library.describe(source)
        shape = segments.number, table.shape[1]
        (out, strip), winners = self._result(shape, table.dtype, table, out), self.empty(shape, "int32")
        if all(shape):
            with self._reduction(table, strip, "max_and_rows", indices, skip) as (spec, reading):
                arguments = self._over_segments(reading, segments, out)
                self.launch(spec, arguments._replace(winners=self.address(winners)))
        return out, winners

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
        table, total = self.library.describe(source), self.library.describe(target)
        if not (keys.shape[0] and all(total.shape)):
            return
        strip = widest_strip(table.shape[1], table, total)
        named = Indices(self.address(keys), total.shape[0], NO_PADDING)
        with self._reduction(table, strip, "sum", indices, NO_PADDING, weights, won, True) as (spec, reading):
            self.launch(
                specs.AddByKey(spec, total.dtype), specs.AddByKeyArguments(reading, named, _matrix(total))
            )

    def drop_repeats(self, keys: Array, values: Array) -> Array:
        out = self.empty(values.shape, "int32")
        if entries := values.shape[0]:
            addresses = self.address(keys), self.address(values), self.address(out)
            self.launch(specs.DropRepeats(), specs.DropRepeatsArguments(*addresses, entries))
        return out

    def shares(self, segments: Segments, indices: Array, limit: int, skip: int, dtype: str) -> Array:
        out = self.empty((segments.number,), dtype)
        if segments.number:
            arguments = specs.ReduceArguments(
                source=Matrix(0, 0, 0),
                indices=self._indices(indices, limit, skip),
                boundaries=self.address(segments.boundaries),
                length=segments.length,
                out=self.address(out),
                entries=indices.shape[0],
                segments=segments.number,
                strips=1,
            )
            self.launch(specs.Reduce(dtype, 1, "share", dtype_of(indices)), arguments)
        return out

    def dot(
        self,
        left: Array,
        left_rows: Array,
        right: Array,
        right_rows: Array,
        dtype: str,
        skip: int = NO_PADDING,
    ) -> Array:
        one, other, entries = self.library.describe(left), self.library.describe(right), left_rows.shape[0]
        out = self.empty((entries,), dtype)
        if entries:
            strip = widest_strip(one.shape[1], one, other)
            arguments = specs.DotArguments(
                left=_matrix(one),
                left_indices=Indices(self.address(left_rows), one.shape[0], NO_PADDING),
                right=_matrix(other),
                right_indices=self._indices(right_rows, other.shape[0], skip),
                out=self.address(out),
                entries=entries,
                strips=one.shape[1] // strip,
            )
            self.launch(specs.Dot(one.dtype, other.dtype, dtype, strip, dtype_of(right_rows)), arguments)
        return out

    def sort(self, keys: Array, limit: int, skip: int = NO_PADDING, divisor: int | None = None) -> Sorted:
        boundaries = self.empty((limit + 1,), "int32")
        quotients, ranks = (self.empty(keys.shape, "int32") if divisor else None for _ in range(2))
        order, keys = self._sort_passes(keys, limit, skip, boundaries, quotients, ranks, divisor or 1)
        if keys is not None:
            self._search(keys, boundaries, shift=0)
        return Sorted(order, boundaries, quotients, ranks)

    def sort_keys(self, keys: Array, limit: int, skip: int) -> tuple[Array, Array]:
        return self._sort_passes(keys, limit, skip)

    def segments_of(self, keys: Array, limit: int) -> Segments:
        boundaries = self.empty((limit + 1,), "int32")
        self._search(keys, boundaries, shift=0)
        return Segments(limit, boundaries)

    def _sort_passes(
        self,
        keys: Array,
        limit: int,
        skip: int,
        boundaries: Array = None,
        quotients: Array = None,
        ranks: Array = None,
        divisor: int = 1,
    ) -> tuple[Array, Array]:
        """The order and the sorted keys. A single pass fills `boundaries`, if given, and keeps no keys."""
        entries = keys.shape[0]
        span = _span(entries, specs.SORT_TILE)
        counts = self.empty((entries // span + 1, specs.DIGITS), "int32")
        shifts = range(0, max(limit.bit_length(), 1), specs.DIGIT_BITS)
        fills_boundaries = boundaries is not None and len(shifts) == 1
        order = None
        for shift in shifts:
            origins, order = order, self.empty((entries,), "int32")
            sorted_keys = None if fills_boundaries else self.empty((entries,), "int32")
            last = shift == shifts[-1]
            arguments = specs.SortArguments(
                # Later passes see `limit` for each key that names no row.
                keys=Indices(self.address(keys), limit, skip, 0 if shift else self._index_faults),
                origins=self.address(origins),
                counts=self.address(counts),
                sorted_keys=self.address(sorted_keys),
                order=self.address(order),
                quotients=self.address(quotients) if last else 0,
                ranks=self.address(ranks) if last else 0,
                boundaries=self.address(boundaries) if fills_boundaries else 0,
                entries=entries,
                span=span,
                shift=shift,
                divisor=divisor,
            )
            self.launch(specs.SortPass(dtype_of(keys)), arguments)
            keys = sorted_keys
        return order, keys

    def _search(self, values: Array, out: Array, shift: int, step: int = 0) -> None:
        length = 0 if values is None else values.shape[0]
        arguments = specs.SearchArguments(
            self.address(values), length, step, self.address(out), out.shape[0], shift
        )
        self.launch(specs.Search(), arguments)

    def boundaries(self, offsets: Array, entries: int, closed: bool, of_bags: bool = False) -> Array:
        given = offsets.shape[0]
        count = given if closed else given + 1
        out, maxima = self.empty((count,), "int32"), self.empty((specs.MAX_SPANS,), "int32")
        addresses = (self.address(offsets), self.address(maxima), self.address(out))
        report = (self.reports.address(faults.Kind.BAG_OFFSETS), 1) if of_bags else (0, 0)
        self.launch(
            specs.RunningMaximum(dtype_of(offsets)),
            specs.RunningMaximumArguments(
                *addresses, given, count, _span(count, specs.SCAN_TILE), entries, *report
            ),
        )
        return out

    def owners(self, segments: Segments, entries: int) -> Array:
        out = self.empty((entries,), "int32")
        if entries:
            self._search(segments.boundaries, out, shift=1, step=segments.length)
        return out

    def extras_of(self, extras: Sequence[Any]) -> tuple[specs.ExtraTypes, specs.Extras]:
        """For floats, and arrays of up to two axes."""
        if not extras:
            return (), _NO_EXTRAS
        dtypes, matrices = [], []
        for extra in extras:
            layout = None if type(extra) is float else self.library.describe(extra).layout
            address = self.address(extra) if layout else number_as_address(extra)
            dtypes.append(layout.dtype if layout else None)
            matrices.append(Matrix(address, *(0, 0, *(layout.strides if layout else ()))[-2:]))
        return tuple(dtypes), specs.Extras(*matrices)

    def activate(self, z: Array, activation: str | None, dtype: str, extras: Sequence[Any] = ()) -> Array:
        source = self.library.describe(z)
        rows, width = source.shape[0], source.shape[1] // (2 if gate_of(activation) else 1)
        out = self.empty((rows, width), dtype)
        if rows and width:
            strip, (dtypes, matrices) = widest_strip(width, source), self.extras_of(extras)
            self.launch(
                specs.Activate(activation, source.dtype, dtype, strip, dtypes),
                specs.ActivateArguments(_matrix(source), self.address(out), rows, width // strip, matrices),
            )
        return out

    def activate_to_float16(
        self, z: Array, activation: str | None, extras: Sequence[Any] = ()
    ) -> tuple[Array, Array]:
        source = self.library.describe(z)
        rows, width = source.shape[0], source.shape[1] // (2 if gate_of(activation) else 1)
        out, scales = self.empty((rows, width), "float16"), self.empty((rows,), "float32")
        if rows:
            strip, (dtypes, matrices) = widest_strip(width, source), self.extras_of(extras)
            arguments = _matrix(source), self.address(out), rows, width // strip, matrices
            self.launch(
                specs.ActivateScaled(activation, strip, dtypes),
                specs.ActivateScaledArguments(*arguments, self.address(scales)),
            )
        return out, scales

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
        source, incoming = self.library.describe(z), self.library.describe(grad)
        rows, width = incoming.shape
        weights_grad = (
            None if weights is None else self.empty((rows,), accumulator(source.dtype, incoming.dtype))
        )
        if rows and (width or weights is not None):
            strip = widest_strip(width, source, incoming, self.library.describe(z_grad))
            weight_dtype = None if weights is None else dtype_of(weights)
            addresses = (self.address(weights), self.address(z_grad), self.address(weights_grad))
            (dtypes, matrices), learned, shares = self.extras_of(extras), tuple(extra_grads or ()), _NO_EXTRAS
            for at, array in (extra_grads or {}).items():
                shares = shares._replace(**{EXTRAS[at]: _matrix(self.library.describe(array))})
            self.launch(
                specs.ActivateBackward(
                    activation, source.dtype, incoming.dtype, strip, weight_dtype, dtypes, learned
                ),
                specs.ActivateBackwardArguments(
                    _matrix(source), _matrix(incoming), *addresses, rows, width // strip, matrices, shares
                ),
            )
        return weights_grad
