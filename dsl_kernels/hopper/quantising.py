"""A store that quantises the result for the next product: `out` gets the codes, and `out_scales` the scales.

A token's block of features is spread over lanes and, in a swapped product, over warps and perhaps both
warpgroups. Rounded to bfloat16, it is brought together in shared memory, and then quantised as the pass over
a stored result would do it. So both ways give the same bits, and no token meets another's values.
"""

from typing import Any, Final

import cutlass
from cutlass import Int32, cute

from dsl_kernels import ptx
from dsl_kernels.arguments import Matrix
from dsl_kernels.epilogue.fragments import Accumulators, FragmentEpilogue, zero_tile
from dsl_kernels.hopper.block import ThreadBlock
from dsl_kernels.hopper.boxes import SharedBox
from dsl_kernels.hopper.config import LINE_BYTES, MMA_ROWS, Box
from dsl_kernels.quantized.specs import BEFORE_CODES, TOKEN_BLOCK, TOKEN_LANES, TOKEN_STRIP
from dsl_kernels.quantized.tokens import quantised, store_codes
from dsl_kernels.rows.memory import Strip
from schedulers.tile import Tile, count_blocks

_SWAPPED_BOX: Final = Box("m", MMA_ROWS, "n", 16, 2)
_BOX: Final = Box("n", TOKEN_BLOCK // 2, "m", MMA_ROWS, 2)
_TOGETHER: Final = 2 * _SWAPPED_BOX.outer  # Tokens between branches, whose activations overlap.
_BLOCK_SHIFT: Final = TOKEN_BLOCK.bit_length() - 1


class QuantisingStore:
    """One warpgroup's, for one tile. Its team is the one or two warpgroups that have a block."""

    def __init__(self, block: ThreadBlock, group: Int32, warp: Int32, tile: Tile, first_row: Any) -> None:
        assert block.layout.transposing is not None
        self.block, self.room = block, block.layout.transposing
        self.group, self.arrays = group, block.group(tile)
        self.is_swapped, self.is_shared = block.spec.epilogue.transposed, self.room.team > 1
        self.box = SharedBox(block.layout, warp, _SWAPPED_BOX if self.is_swapped else _BOX)
        # The team's first token and feature, and how many the tile has from there on.
        skipped = 0 if self.is_shared else first_row
        rows, cols = (
            (tile.row + skipped, tile.row_end - tile.row - skipped),
            (tile.col, tile.col_end - tile.col),
        )
        (self.token, self.tokens), (self.feature, self.features) = (
            (cols, rows) if self.is_swapped else (rows, cols)
        )
        own = 0 if self.is_shared else group * 2 * self.room.half_bytes
        self.halves = block.shared + block.layout.buffers_start + own

    @cute.jit
    def store(self, epilogue: FragmentEpilogue, sums: Accumulators) -> None:
        if cutlass.const_expr(self.is_swapped):
            for token in cutlass.range_constexpr(0, self.block.layout.columns, self.room.tokens):
                if self.tokens > token:
                    self._store_tokens(epilogue, sums, token)
        else:
            for feature in cutlass.range_constexpr(0, self.block.layout.columns, TOKEN_BLOCK):
                if (self.tokens > 0) & (self.features > feature):
                    self._store_block(epilogue, sums, feature)

    def _store_block(self, epilogue: FragmentEpilogue, sums: Accumulators, feature: int) -> None:
        for half, col in enumerate(range(feature, feature + TOKEN_BLOCK, _BOX.inner)):
            results = epilogue.results(sums, 0, range(col // 8, (col + _BOX.inner) // 8))
            self.box.write(self.halves + half * self.room.half_bytes, BEFORE_CODES, results)
        self._send(range(0, MMA_ROWS, self.room.step), feature)

    @cute.jit
    def _store_tokens(self, epilogue: FragmentEpilogue, sums: Accumulators, first: cutlass.Constexpr) -> None:
        end = min(first + self.room.tokens, self.block.layout.columns)
        for col in cutlass.range_constexpr(first, end, _TOGETHER):
            if self.tokens > col:
                self._write(epilogue, sums, range(col, min(col + _TOGETHER, end), _SWAPPED_BOX.outer), first)
        self._send(range(first, end, self.room.step), 0)

    def _write(self, epilogue: FragmentEpilogue, sums: Accumulators, boxes: range, first: int) -> None:
        for i in range(len(epilogue.row_offsets)):
            half = self.halves + (self.group if self.is_shared else i) * self.room.half_bytes
            results = [epilogue.results(sums, i, range(col // 8, (col + boxes.step) // 8)) for col in boxes]
            for col, fragments in zip(boxes, results, strict=True):
                self.box.write(half + (col - first) * LINE_BYTES, BEFORE_CODES, fragments)

    def _send(self, steps: range, feature: int) -> None:
        """The block from `feature` on. Tokens past the tile's end hold anything, and are not stored."""
        # Read afresh, or what follows from it would take registers from tile to tile.
        thread = ptx.asm("mov.u32 $0, %tid.x;", [Int32])[0] & (128 * self.room.team - 1)
        token, lane = thread >> (TOKEN_LANES.bit_length() - 1), thread & (TOKEN_LANES - 1)
        half, byte = self.halves + (lane >> 2) * self.room.half_bytes, (lane & 3) * 32
        places = [half + self.box.swizzled(token, byte + more) for more in (0, 16)]
        self._meet()
        strips = [
            [word for place in places for word in _load(place, (step - steps.start) * LINE_BYTES)]
            for step in steps
        ]
        self._meet()  # The room is free again.

        out, scales = self._by_token("out", "uint8"), self._by_token("out_scales", "float32")
        own = feature + lane * TOKEN_STRIP
        codes_at = out.at(self.token + token, self.feature + own)
        scale_at = scales.at(self.token + token, (self.feature + feature) >> _BLOCK_SHIFT)
        is_inside = self.features > own
        left = ptx.select(is_inside, self.tokens - token, 0)
        for step, words in zip(steps, strips, strict=True):
            coded = quantised(Strip(BEFORE_CODES, TOKEN_STRIP).values(words), is_inside)
            store_codes(
                coded,
                codes_at + out.distance(step, 0),
                scale_at + scales.distance(step, 0),
                left > step,
                lane,
            )

    def _by_token(self, name: str, dtype: str) -> Matrix:
        matrix = self.arrays.matrix(name, dtype)
        return Matrix(dtype, matrix.address, matrix.col, matrix.row) if self.is_swapped else matrix

    def _meet(self) -> None:
        if self.is_shared:
            self.block.sync_both_groups()
        else:
            self.block.sync_group(self.group)


def zero_scales(block: ThreadBlock, tile: Tile, thread: Int32, threads: int) -> None:
    """Those of a tile that no group owns."""
    if block.spec.epilogue.transposed:
        blocks = tile._replace(row=tile.row >> _BLOCK_SHIFT, row_end=count_blocks(tile.row_end, TOKEN_BLOCK))
    else:
        blocks = tile._replace(col=tile.col >> _BLOCK_SHIFT, col_end=count_blocks(tile.col_end, TOKEN_BLOCK))
    zero_tile(block.group(tile).matrix("out_scales", "float32"), blocks, "n", thread, threads)


def _load(address: Int32, offset: int) -> list[Int32]:
    return ptx.asm(f"ld.shared.v4.b32 {{$0, $1, $2, $3}}, [$4+{offset}];", [Int32] * 4, [address])
