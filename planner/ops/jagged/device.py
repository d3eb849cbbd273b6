"""The jagged primitives on a GPU. Nothing here waits for the device."""

from math import gcd, isqrt
from typing import Any

import numpy as np

from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.jagged import specs
from dsl_kernels.jagged.specs import OWN, Mode, Reduction, Table, Work
from planner.gpu import faults
from planner.model.errors import UnsupportedError
from planner.model.integers import ceil_div
from planner.model.layouts import numpy_dtype
from planner.model.problem import MAX_EXTENT
from planner.ops.checks import dtype_of
from planner.ops.device_rows import DeviceRows
from planner.ops.jagged.sequences import (
    NO_BLOCKS,
    UNCUT,
    Attention,
    Extent,
    Gradients,
    Operation,
    Part,
    Sequences,
)
from planner.ops.rows import Array

_CHUNK = 16  # bytes: the widest access
_SAME_SIZE = {2: "bfloat16", 4: "int32", 8: "int64"}  # for a copy, which only moves bits
_STRIPS_TO_COMBINE = 1024  # for each thread block
_BLOCK_ROWS_TO_COMBINE = 16
_BLOCK_LINES = 32  # for each item of a reduction
_REDUCED_BYTES = 128  # of each row, for each thread block


def _strip(*parts: Part) -> int:
    """The most adjacent elements that a thread can move at a time in all of these."""
    strip = _CHUNK // max(ITEMSIZE[part.dtype] for part in parts)
    for _, dtype, view, *_ in parts:
        if view.column != 1 or view.width == OWN:
            return 1
        steps = view.head, view.sequence, view.begin, view.row
        strip = gcd(strip, view.address // ITEMSIZE[dtype], *steps, view.width)
    return strip


class DeviceSequences(Sequences):
    primitives: DeviceRows

    def __init__(
        self, rows: DeviceRows, extent: Extent, offsets: Array, inner: "DeviceSequences | None" = None
    ) -> None:
        super().__init__(rows, offsets.shape[0] - 1, extent)
        self._offsets, self._inner = offsets, inner
        self._tables: dict[int, tuple[Table, Array]] = {}
        # The sum of the sides of squares is largest where they are equal.
        self._most_rows = extent.rows if inner else min(extent.rows, isqrt(self.count * extent.capacity))

    def _listed_items(self, tile: int) -> int:
        return max(self._most_rows // tile + self.count, 1)

    def _schedule(self, tile: int, lengthened: int = 0) -> Table:
        address_of, edges, inner = self.primitives.library.address, self.count + 1, self._inner
        words = [
            specs.SUMMARY_WORDS,
            specs.RECORD_WORDS * self._listed_items(tile),
            edges,
            ceil_div(edges, 2),
            ceil_div(edges, 2) if inner else 0,
        ]
        scratch = self.primitives.empty((sum(words),), "int64")
        places = [address_of(scratch) + 8 * sum(words[:field]) for field in range(len(words))]
        table = Table._make((*places, self.count, tile, self.extent.trim, self.extent.cut))
        if self.extent.capacity == NO_BLOCKS:
            table = table._replace(starts=0)
        if not inner:
            table = table._replace(inner_begins=0)
        arguments = (table, address_of(self._offsets), self.extent.rows, self.extent.capacity, lengthened)
        checks = self.extent.room, self.primitives.reports.address(faults.Kind.SEQUENCES)
        of_inner = (address_of(inner._offsets), inner.extent.rows) if inner else (0, 0)
        spec = specs.Schedule(dtype_of(self._offsets), dtype_of(inner._offsets) if inner else None)
        self.primitives.launch(spec, specs.ScheduleArguments(*arguments, *checks, *of_inner))
        self._tables[tile] = table, scratch
        return table

    def _table(self, tile: int) -> Table:
        return self._tables[tile][0] if tile in self._tables else self._schedule(tile)

    def _work(self, out: Part, tile: int, groups: int = 1) -> Work:
        height = out.view.height
        items = self._listed_items(tile) if height == OWN else self.count * ceil_div(height, tile)
        if items * groups > MAX_EXTENT:
            raise UnsupportedError(
                f"the call needs {items * groups} thread blocks, of at most {MAX_EXTENT}; split the batch"
            )
        if out.size and self.extent.cut != UNCUT:  # a kernel zeroes only what lies around the sequences
            self.zeroed(out.array)
        return Work(self._table(tile), items, groups, out.view, out.size, out.heads)

    def _launch(self, spec: Any, arguments: Any) -> None:
        if arguments.work.items * arguments.work.groups * arguments.work.heads:
            self.primitives.launch(spec, arguments)

    def lengthen(self, out: Array) -> None:
        self._schedule(_STRIPS_TO_COMBINE, self.primitives.library.address(out))

    def combine(self, operation: Operation, out: Part, *operands: Part, fill: Any = 0) -> None:
        strip, width = _strip(out, *operands), out.view.width
        tile = _BLOCK_ROWS_TO_COMBINE if width == OWN else ceil_div(_STRIPS_TO_COMBINE * strip, max(width, 1))
        dtypes = [part.dtype for part in (out, *operands)]
        if operation == "copy":
            dtypes = [_SAME_SIZE[ITEMSIZE[out.dtype]]] * 2
        with np.errstate(over="ignore"):  # a fill beyond the type's range is infinite
            bits = np.full(8 // ITEMSIZE[out.dtype], fill, numpy_dtype(out.dtype)).view(np.int64).item()
        arguments = specs.CombineArguments(self._work(out, tile), operands[0].view, operands[-1].view, bits)
        self._launch(specs.Combine(operation, tuple(dtypes), strip), arguments)

    def overlay(self, out: Part, left: Part, right: Part) -> None:
        arguments = specs.OverlayArguments(self._table(MAX_EXTENT), left.view, right.view, out.view)
        self.primitives.launch(specs.Overlay(left.dtype, out.dtype), arguments)

    def reduce(self, mode: Reduction, out: Part, *operands: Part, rowwise: bool = False) -> None:
        _, dtype, view, *_ = operands[0]
        if view.blocked:
            spec = specs.Lines(mode, dtype, 1, 4 if rowwise else _BLOCK_LINES, rowwise, unroll=8)
            work = self._work(out, _BLOCK_LINES, _BLOCK_LINES // spec.across)
        else:
            strip = _strip(out, *operands)
            strips = view.width // strip
            across = min(_REDUCED_BYTES // (strip * ITEMSIZE[dtype]), 1 << (strips - 1).bit_length(), 32)
            # Few large blocks: each then has enough of the bandwidth to finish a long sequence in time.
            threads, resident = (256, 3) if across >= 8 else (128, 6)
            resident = resident * 2 // 3 if "gradient" in mode else resident  # it holds two arrays
            spec = specs.Lines(mode, dtype, strip, across, threads=threads, resident=resident)
            work = self._work(out, MAX_EXTENT, ceil_div(strips, across))
        self._launch(spec, specs.LinesArguments(work, view, operands[-1].view))

    def _aligned(self, part: Part) -> Part:
        """The part, or a copy of it, with contiguous rows that start on whole chunks."""
        strip, view = _CHUNK // ITEMSIZE[part.dtype], part.view
        if _strip(part.changed(width=0)) == strip:
            return part
        pitch = ceil_div(max(view.width, 1), strip) * strip
        if view.height == OWN:
            copy = self.heads(self.primitives.empty((part.heads, self.extent.rows, pitch), part.dtype))
        else:
            copy = self.dense(self.primitives.empty((self.count, view.height, pitch), part.dtype))
        copy = copy.changed(width=view.width)
        for head in range(part.heads):
            self.combine("copy", copy.of_head(head), part.of_head(head))
        return copy

    def _tiles(self, mode: Mode, out: Part, parts: dict[str, Part], divisor: int = 1, **options: Any) -> None:
        dtype, views = parts.get("values", out).dtype, {name: part.view for name, part in parts.items()}
        depth = max((views[name].width for name in ("inner", "second_inner") if name in views), default=0)
        shape = specs.tile_shape(mode, dtype, max(depth, out.view.width), options.get("bias") is not None)
        # Wide types always take the general path, as their time goes to the products either way.
        deep = mode != "blocks" and (depth > shape.depth or ITEMSIZE[dtype] > 2)
        work = self._work(out, shape.outer, max(ceil_div(out.view.width, shape.depth), 1))
        arguments = specs.TilesArguments(work, divisor=divisor, **views)
        options.update(wide=out.dtype != dtype, rectangular=self._inner is not None, multi_head=out.heads > 1)
        self._launch(specs.Tiles(mode, dtype, shape, deep, **options), arguments)

    def block_products(self, out: Part, left: Part, right: Part, tf32: bool) -> None:
        left, right = self._aligned(left), (self._inner or self)._aligned(right)
        self._tiles("scores", out, {"outer": left, "inner": right}, tf32=tf32)

    def apply_blocks(self, out: Part, blocks: Part, values: Part, transposed: bool, tf32: bool) -> None:
        values = (self._inner or self)._aligned(values)
        self._tiles("blocks", out, {"square": blocks, "values": values}, transposed=transposed, tf32=tf32)

    def _pass(self, mode: Mode, out: Part, attention: Attention, transposed: bool, **parts: Part) -> None:
        """One walk over the scores: the queries are the outer rows, or if `transposed` the keys."""
        outer, inner = attention[1::-1] if transposed else attention[:2]
        parts.update(outer=outer, inner=inner, statistics=attention.statistics)
        if bias := attention.bias:
            parts["square"] = bias.transposed() if transposed else bias
        options = {"transposed": transposed, "masked": attention.masked, "bias": bias and bias.dtype}
        self._tiles(mode, out, parts, attention.divisor, tf32=attention.tf32, **options)

    def _with_aligned_operands(self, attention: Attention) -> Attention:
        queries, keys, values = map(self._aligned, attention[:3])
        return attention._replace(queries=queries, keys=keys, values=values)

    def attend(self, out: Part, attention: Attention) -> None:
        attention = self._with_aligned_operands(attention)
        self._pass("attend", out, attention, False, values=attention.values)

    def attend_backward(self, out: Gradients, attention: Attention, grad: Part, deltas: Part) -> None:
        """Each gradient has a walk of its own, so that no two thread blocks add to one element."""
        attention, grad = self._with_aligned_operands(attention), self._aligned(grad)
        queries, keys, values = attention[:3]
        self._pass("values_grad", out.values, attention, True, values=grad)
        of_queries = {"values": keys, "second_outer": grad, "second_inner": values}
        self._pass("scores_grad", out.queries, attention, False, deltas=deltas, **of_queries)
        of_keys = {"values": queries, "second_outer": values, "second_inner": grad}
        if out.bias:
            of_keys["square_grad"] = out.bias.transposed()
        self._pass("scores_grad", out.keys, attention, True, deltas=deltas, **of_keys)
