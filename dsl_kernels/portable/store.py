"""Reads result-shaped terms and writes the results, in whole vectors where an array's layout allows.

A warp decides that at run time, for each array, so a layout needs no kernel of its own. A lane holds pairs of
neighbours, and a quad's four pairs fill a sector of memory unless the elements are short. So for 16-bit ones
a quad trades pairs, and each lane moves one block's eight columns.
"""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Constexpr, Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.arguments import Matrix
from dsl_kernels.epilogue import numbers
from dsl_kernels.epilogue.fragments import Accumulators, FragmentEpilogue
from schedulers.stairs import is_within

_QUAD = 4


def store_results(epilogue: FragmentEpilogue, sums: Accumulators) -> None:
    """Reads the terms that the epilogue was told are `loaded`."""
    formula, out = epilogue.formula, epilogue.group.matrix("out", epilogue.spec.out)
    blocks = range(epilogue.columns // 8)
    for i, offset in enumerate(epilogue.row_offsets):
        loaded = {
            (name, 0): Strip(epilogue, formula.arrays[name], offset).read(formula.is_read(name))
            for name in epilogue.matrices
            if name not in epilogue.unread
        }
        Strip(epilogue, out, offset).write(epilogue.results(sums, i, blocks, loaded))


class Strip:
    """A lane's share of 16 of a warp's rows: in each of two rows, a pair from every block of 8 columns."""

    def __init__(self, epilogue: FragmentEpilogue, array: Matrix, offset: int) -> None:
        self.array, self.size = array, array.itemsize
        self._inside = epilogue.inside
        self.first, self.lane = array.at(epilogue.row, epilogue.col), epilogue.lane
        rows, blocks = (offset, offset + 8), range(0, epilogue.columns, 8)
        self.elements = [(r, block + c) for r in rows for block in blocks for c in (0, 1)]
        self.trades = self.size == 2 and len(blocks) % _QUAD == 0
        self.has_vectors = self.trades or self.size >= 4
        width = 8 if self.trades else 2
        # Columns count from the lane's own, which is 2 q for lane q of a quad.
        cols = [block + 3 * epilogue.lane_col for block in blocks[::_QUAD]] if self.trades else blocks
        self.vectors = [(r, c) for r in rows for c in cols]
        # From the warp's first column, so that its lanes agree. No vector may straddle the tile's end.
        start, left = array.at(0, epilogue.col - epilogue.lane_col), epilogue.cols_left + epilogue.lane_col
        is_aligned = (Int32(start) | Int32(array.distance(1, 0))) & (width * self.size - 1) == 0
        self.suits = (array.col == 1) & is_aligned & ((left >= blocks.stop) | (left & (width - 1) == 0))
        if triangle := epilogue.spec.triangle:  # Nor the diagonal, so two corners must lie on its right side.
            below = epilogue.row - (self.lane >> 2) - (epilogue.col - epilogue.lane_col)
            for corner in (blocks.stop - 1 - offset, -15 - offset):
                self.suits &= is_within(triangle, below, corner)

    def read(self, wanted: Boolean) -> list[list[Any]]:
        """The bits of each block's four elements."""

        def singly() -> list[Any]:
            return [
                ptx.load_bits(self.size, self._at(r, c), wanted & self._inside(r, c))
                for r, c in self.elements
            ]

        def in_vectors() -> list[Any]:
            vectors = [self._load(r, c, wanted) for r, c in self.vectors]
            if not self.trades:
                return [bits for vector in vectors for bits in vector]
            pairs = [pair for vector in vectors for pair in self._traded(vector)]
            return [bits & 0xFFFF for pair in pairs for bits in (pair, pair >> 16)]

        bits = self._either(in_vectors, singly, [self._word(0) for _ in self.elements])
        upper, lower = bits[: len(bits) // 2], bits[len(bits) // 2 :]
        return [upper[at : at + 2] + lower[at : at + 2] for at in range(0, len(upper), 2)]

    def write(self, results: Sequence[Sequence[Any]]) -> None:
        dtype, pairs = self.array.dtype, [four[at : at + 2] for at in (0, 2) for four in results]
        if self.trades:
            words = [numbers.encode_pair(dtype, *pair) for pair in pairs]
            bits = [each for word in words for each in (word, word >> 16)]
        else:
            bits = words = [numbers.encode(dtype, value) for pair in pairs for value in pair]

        def singly() -> list[Any]:
            for (r, c), each in zip(self.elements, bits, strict=True):
                ptx.store_bits(self.size, self._at(r, c), each, self._inside(r, c))
            return []

        def in_vectors() -> list[Any]:
            count = len(words) // len(self.vectors)
            for number, (r, c) in enumerate(self.vectors):
                vector = words[number * count :][:count]
                text = f"@$1 st.global.v{count}.b{self._word.width} [$0], {{{ptx.operands(2, count)}}};"
                vector = self._traded(vector) if self.trades else vector
                ptx.asm(text, inputs=[self._vector_at(r, c), self._inside(r, c), *vector])
            return []

        self._either(in_vectors, singly, [])

    @property
    def _word(self) -> Any:
        return Int64 if self.size == 8 else Int32

    def _either(self, in_vectors: Callable[[], Any], singly: Callable[[], Any], like: list[Any]) -> list[Any]:
        return _branch(self.suits, in_vectors, singly, like) if self.has_vectors else singly()

    def _at(self, r: int, c: int) -> Int64:
        return self.first + self.array.distance(r, c)

    def _vector_at(self, r: int, c: Any) -> Int64:
        return self._at(r, 0) + Int64(c * self.size)

    def _load(self, r: int, c: Any, wanted: Boolean) -> list[Any]:
        count = 4 if self.trades else 2
        kind = f"v{count}.b{self._word.width}"
        text = f"@${count + 1} ld.global.{kind} {{{ptx.operands(0, count)}}}, [${count}];"
        inputs = [self._vector_at(r, c), wanted & self._inside(r, c)]
        return ptx.asm(text, inputs=inputs, tied=[self._word(0)] * count)

    def _traded(self, words: Sequence[Int32]) -> list[Int32]:
        """Word j of a quad's lane q becomes word q of its lane j."""
        words = list(words)
        for bit in (1, 2):
            is_upper = self.lane & bit != 0
            for low, high in ((at, at | bit) for at in range(_QUAD) if not at & bit):
                got = Int32(cute.arch.shuffle_sync_bfly(ptx.select(is_upper, words[low], words[high]), bit))
                words[low], words[high] = (
                    ptx.select(is_upper, got, words[low]),
                    ptx.select(is_upper, words[high], got),
                )
        return words


@cute.jit
def _branch(condition: Boolean, if_true: Constexpr, if_false: Constexpr, values: Any) -> Any:
    if condition:
        values = if_true()
    else:
        values = if_false()
    return values
