"""The epilogue on a warp's accumulators, in the layout that wgmma and warp MMA share.

A fragment is 16 x 8. Lane l holds four of its elements: rows l // 4 and l // 4 + 8 (slowest) by
columns 2 * (l % 4) and the next. `accumulators[half][i][j]` is the four of row block i, column block j.
"""

from collections.abc import Sequence
from itertools import islice, product
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute

from dsl_kernels import ptx
from dsl_kernels.arguments import Group, Matrix
from dsl_kernels.epilogue import numbers
from dsl_kernels.epilogue.gates import halves_of
from dsl_kernels.epilogue.terms import Formula
from dsl_kernels.spec import EpilogueSpec
from schedulers.stairs import is_within
from schedulers.tile import Tile

_PREFETCH_BYTES = 64
_DIRECT_BLOCKS = 4  # Column blocks whose reads of `c` are in flight together.

Accumulators = Sequence[Sequence[Sequence[Sequence[Any]]]]


class FragmentEpilogue:
    """Built before the mainloop, so that its reads of the vectors arrive under the MMAs.

    The warp owns the 16 result rows from `row + offset` for each of `row_offsets`, and `columns` columns
    from `col`. Whatever lies past the tile's ends is neither read nor written. The caller reads the terms
    that `loaded` names. A fragment's last eight rows may lie `lower` rows after its first, and not 8.
    """

    def __init__(
        self,
        spec: EpilogueSpec,
        group: Group,
        tile: Tile,
        row: Int32,
        row_offsets: Sequence[int],
        col: Int32,
        columns: int,
        loaded: Sequence[str] = (),
        lower: int = 8,
    ) -> None:
        self.lower = lower
        self.places = [(0, 0), (0, 1), (lower, 0), (lower, 1)]  # A lane's four elements, from its first.
        self.spec = spec
        self.group = group
        self.formula = Formula(spec, group)
        self.row_offsets = row_offsets
        self.columns = columns
        self.halves = spec.halves_of("kept")
        self.lane = cute.arch.lane_idx()
        self.lane_col = (self.lane & 3) * 2
        self.row, self.col = row + (self.lane >> 2), col + self.lane_col
        # Limits are kept as distances, as a position past the end could overflow.
        self.rows_left = tile.row_end - row - (self.lane >> 2)
        self.cols_left = tile.col_end - col - self.lane_col
        self.matrices = [
            name for name in self.formula.arrays if self.formula.axis(name) == "mn" or name in loaded
        ]
        self.vectors = {
            (name, half): self._fetch_vector(name, half, col, tile.col_end - col)
            for name in self.formula.arrays
            if name not in self.matrices
            for half in self.formula.halves(name)
        }
        self.unread = [name for name in self.matrices if name not in loaded]
        for name in self.unread:
            self._prefetch(name, tile, row, col)

    def results(self, accumulators: Accumulators, i: int, blocks: range, loaded: Any = ()) -> list[list[Any]]:
        """The lane's four unrounded results for each of these column blocks of row block i.

        `loaded` has the fours of bits for the same blocks, by term and half. With further results, each of
        the four is a list: see `Formula.all_results`.
        """
        places = {j: [(self.row_offsets[i] + dr, 8 * j + dc) for dr, dc in self.places] for j in blocks}
        bits = {
            (name, half, r, c): self.formula.fetch(name, self.row, self.col, half, self.inside(r, c), (r, c))
            for name, j in product(self.unread, blocks)
            for r, c in places[j]
            for half in self.formula.halves(name)
        }
        for name, half in loaded:
            for j, four in zip(blocks, loaded[name, half], strict=True):
                bits |= {(name, half, *place): value for place, value in zip(places[j], four, strict=True)}
        shared: dict[tuple[str, int, int], Any] = {}

        def terms(half: int, r: int, c: int) -> dict[str, Any]:
            read = (name for name in self.matrices if (name, half, r, c) in bits)
            found = {name: self.formula.value(name, bits[name, half, r, c]) for name in read}
            for name in (name for name, its_half in self.vectors if its_half == half):
                place = r if self.formula.axis(name) == "m" else c
                if (name, half, place) not in shared:
                    shared[name, half, place] = self._vector_value(name, half, place)
                found[name] = shared[name, half, place]
            return found

        sums = {j: halves_of(self.spec, accumulators, i, j) for j in blocks}
        evaluate = self.formula.all_results if "wide_out" in self.spec.written else self.formula.result
        results = [
            [
                evaluate(
                    [four[e] for four in sums[j]],
                    [terms(half, r, c) for half in self.halves],
                )
                for e, (r, c) in enumerate(places[j])
            ]
            for j in blocks
        ]
        if self.spec.must_fit:
            inside = [self.inside(r, c) for j in blocks for r, c in places[j]]
            self.formula.report_overflow([value for four in results for value in four], inside)
        return results

    def store_directly(self, accumulators: Accumulators) -> None:
        """Write the results from registers, with any strides and alignment."""
        out = self.group.matrix("out", self.spec.out)
        first = out.at(self.row, self.col)
        for i, offset in enumerate(self.row_offsets):
            for start in range(0, self.columns // 8, _DIRECT_BLOCKS):
                blocks = range(start, min(start + _DIRECT_BLOCKS, self.columns // 8))
                for j, four in zip(blocks, self.results(accumulators, i, blocks), strict=True):
                    for (dr, dc), value in zip(self.places, four, strict=True):
                        r, c = offset + dr, 8 * j + dc
                        numbers.store(out.dtype, first + out.distance(r, c), value, self.inside(r, c))

    def inside(self, r: int, c: Any) -> Boolean:
        inside, triangle = (self.rows_left > r) & (self.cols_left > c), self.spec.triangle
        return inside & is_within(triangle, self.row - self.col, c - r) if triangle else inside

    def _prefetch(self, name: str, tile: Tile, row: Int32, col: Int32) -> None:
        """No registers are free to hold it early, but L2 can. It most likely lies along the caller's rows."""
        span = _PREFETCH_BYTES // self.formula.arrays[name].itemsize
        if self.spec.transposed:
            down, across, rows, stride = Int32(0), self.lane, range(0, self.lower + 8, span), 32
        else:
            down, across, rows, stride = self.lane & 15, (self.lane >> 4) * span, range(1), 2 * span
        rows_left = tile.row_end - row - down
        cols_left = cutlass.min(tile.col_end - col, self.columns) - across
        for half, offset, r, c in product(
            self.formula.halves(name), self.row_offsets, rows, range(0, self.columns, stride)
        ):
            inside = (rows_left > offset + r) & (cols_left > c)
            self.formula.prefetch(name, row + down, col + across, half, inside, (offset + r, c))

    def _fetch_vector(self, name: str, half: int, col: Int32, cols_left: Int32) -> dict[int, Any]:
        """Along m a lane reads its own rows. Along n the warp shares the reads, 32 columns a register."""
        fetch = self.formula.fetch
        if self.formula.axis(name) == "m":
            rows = [offset + dr for offset in self.row_offsets for dr in (0, self.lower)]
            return {r: fetch(name, self.row + r, 0, half, self.rows_left > r) for r in rows}
        return {
            c: fetch(name, 0, col + self.lane + c, half, cols_left - self.lane > c)
            for c in range(0, self.columns, 32)
        }

    def _vector_value(self, name: str, half: int, place: int) -> Any:
        held = self.vectors[name, half]
        if self.formula.axis(name) == "m":
            return self.formula.value(name, held[place])
        value = self.formula.value(name, held[place - place % 32])
        return type(value)(cute.arch.shuffle_sync(value, self.lane_col + place % 32))


def fragments_at(accumulators: Accumulators, place: Int32, count: int) -> Accumulators:
    """Copies of `count` column blocks from block `place * count`. Only a jump can index registers."""
    rows = [row for half in accumulators for row in half]
    cases = [
        [value for row in rows for four in row[start : start + count] for value in four]
        for start in range(0, len(rows[0]), count)
    ]
    size, labels = len(cases[0]), [f"CASE{case}" for case in range(len(cases))]
    lines = [f"{{ CASES: .branchtargets {', '.join(labels)};", f"brx.idx.uni ${size}, CASES;"]
    for case, label in enumerate(labels):
        moves = (f"mov.b32 ${at}, ${(case + 1) * size + 1 + at};" for at in range(size))
        lines.append(f"{label}: {' '.join(moves)} bra.uni DONE;")
    inputs = [place, *(value for case in cases for value in case)]
    copies = iter(ptx.asm("\n".join([*lines, "DONE: }"]), [type(inputs[1])] * size, inputs))
    return [[[list(islice(copies, 4)) for _ in range(count)] for _ in half] for half in accumulators]


@cute.jit
def zero_tile(out: Matrix, tile: Tile, contiguous: str, thread: Int32, threads: int) -> None:
    """Zero a tile that no group owns. `threads` threads, in whole warps, share the work."""
    rows, cols = (tile.row_end - tile.row, out.row), (tile.col_end - tile.col, out.col)
    (lines, line_step), (length, step) = (
        (rows, cols) if cutlass.const_expr(contiguous == "n") else (cols, rows)
    )
    first, zero = out.at(tile.row, tile.col), numbers.encode(out.dtype, numbers.NUMBER["float32"](0))
    for line in cutlass.range(thread >> 5, lines, threads // 32, unroll=1):
        for place in cutlass.range(thread & 31, length, 32, unroll=1):
            ptx.store_bits(out.itemsize, first + (line * line_step + place * step) * out.itemsize, zero)
