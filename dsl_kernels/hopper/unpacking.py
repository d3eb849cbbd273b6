"""The walk along k where a is 4-bit weights. Threads expand them in their registers, where wgmma reads them.

A *piece* is a few runs of 32 terms, in one block of 64 rows. While one piece's wgmmas run, the next is
expanded, and the one after that is read from shared memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Float64, Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.epilogue import numbers
from dsl_kernels.hopper import nibbles, wgmma
from dsl_kernels.hopper.block import ThreadBlock
from dsl_kernels.hopper.config import LINE_BYTES, UnpackingConfig
from dsl_kernels.hopper.pipeline import Position
from dsl_kernels.quantized.device import decode
from dsl_kernels.quantized.weaving import RUN
from schedulers.tile import Tile

_STEP, _PANEL = 16, 64  # The terms of an instruction, and of a line of b.
_FEW_SUMS = 64
_ROWS = (0, 8)  # A thread's, in its warp's 16.


class _Piece(NamedTuple):
    block: int
    terms: range


class Unpacking:
    """A math warpgroup's. Its blocks of 64 rows start `lines` after `first_line`."""

    def __init__(self, block: ThreadBlock, first_line: Any, lines: list[int]) -> None:
        assert isinstance(block.config, UnpackingConfig) and block.config.weights
        self.block, self.lines, self.side = block, lines, block.layout.a
        self.weights, self.dtype = block.config.weights, block.spec.b.dtype
        self.decoder = nibbles.Decoder(self.weights, self.dtype)
        self.promotes = self.weights.promotes(self.dtype)
        thread = cute.arch.thread_idx()[0]
        self.lane = thread & 31
        self.warp_line = first_line + ((thread & 96) >> 1)
        self.line = self.warp_line + (self.lane >> 2)

        # A partial sum lies within a group. Otherwise two pieces must take turns in the spare registers.
        depth, blocks = self.side.depth, len(lines)
        is_short = blocks * block.config.n // 2 > _FEW_SUMS or depth * blocks == _PANEL
        length = min(_PANEL, self.weights.group) if self.promotes else RUN if is_short else _PANEL
        self.pieces = [
            _Piece(at, range(first, first + length))
            for first in range(0, depth, length)
            for at in range(blocks)
        ]

    def tensor_scales(self, tile: Tile) -> Callable[[list[Any]], list[Any]]:
        """Starts reading them. The function applies them to the tile's sums."""
        kind, (addresses, steps) = self.weights.factor, self.block.arguments.scales
        if kind is None:
            return lambda sums: sums
        if kind == "number":
            return lambda sums: [
                _times(value, Float32(Int64(steps.factor).bitcast(Float64))) for value in sums
            ]
        halves, strides, size = self.side.halves, steps.tensor_scale, ITEMSIZE[kind]
        first, count = (end * (1 + self.side.paired) for end in (tile.row, tile.row_end - tile.row))
        bits = []
        for line in self.lines:
            half, start = divmod(line, self.side.extent // halves)
            for place in (self.line + start + lower for lower in _ROWS):
                row = Int64(first + half * self.block.group(tile).extent("m") + place)
                items = Int64(tile.group) * strides.batch + row * strides.row
                bits.append(ptx.load_bits(size, addresses.tensor_scale + items * size, place < count))

        def apply(sums: list[Any]) -> list[Any]:
            factors, each = [numbers.decode(kind, x, Float32) for x in bits], len(sums) // len(self.lines)
            return [_times(value, factors[2 * (at // each) + at % 4 // 2]) for at, value in enumerate(sums)]

        return apply

    def run(self, width: int, position: Position, tile: Tile) -> list[Any]:
        """The tile's sums, as `Mainloop` lists them."""
        blocks = [[Float32(0)] * (width // 2) for _ in self.lines]
        loop = self._scaling_sums if self.promotes else self._scaling_weights
        stages = Int32(
            cutlass.max(self.block.count_stages(tile), 1)
        )  # So that no path leads around the loop.
        return [value for own in loop(blocks, position, stages) for value in own]

    @cute.jit
    def _scaling_weights(self, blocks: list[Any], position: Position, stages: Int32) -> list[Any]:
        """A stage's last wgmmas are left running, so it is freed only during the next."""
        running, previous = [[Int32(0)] * 4] * (len(self.pieces[0].terms) // _STEP), position.slot
        for number in cutlass.range(stages, unroll=1):
            self.block.wait_for_stage(position)
            blocks, running = self._start_stage(blocks, position.slot, running, previous, number > 0)
            previous = position.slot
            position = self.block.stages.next(position)
        blocks = [wgmma.finish(own) for own in blocks]
        self.block.release_stage(previous, True)
        return blocks

    def _start_stage(
        self, blocks: list[Any], slot: Int32, running: list[Any], previous: Int32, follows: Boolean
    ) -> tuple[list[Any], list[Any]]:
        blocks, stage = list(blocks), _Stage(self, slot)
        for number, piece in enumerate(self.pieces):
            stage.read(self.pieces[number : number + 2])
            fragments = stage.expand(piece)
            blocks[piece.block] = stage.multiply(piece, fragments, blocks[piece.block], True)
            wgmma.wait_for_all_but_last()
            if number == 0:
                _mention(running, previous < 0)
                self.block.release_stage(previous, follows)
        return blocks, fragments

    @cute.jit
    def _scaling_sums(self, blocks: list[Any], position: Position, stages: Int32) -> list[Any]:
        """Were each partial sum a new one, ptxas would keep registers for them all."""
        partial = list(blocks[0])
        for _number in cutlass.range(stages, unroll=1):
            self.block.wait_for_stage(position)
            blocks, partial = self._add_stage(blocks, position.slot, partial)
            position = self.block.stages.next(position)
        return blocks

    def _add_stage(self, blocks: list[Any], slot: Int32, partial: list[Any]) -> tuple[list[Any], list[Any]]:
        blocks, stage = list(blocks), _Stage(self, slot)
        stage.read(self.pieces[:2])
        fragments = stage.expand(self.pieces[0])
        for number, piece in enumerate(self.pieces):
            partial = stage.multiply(piece, fragments, partial, False)
            stage.read(self.pieces[number + 2 : number + 3])
            if piece != self.pieces[-1]:
                fragments = stage.expand(self.pieces[number + 1])
            scales = [decode(self.weights.scale_dtype, x, Float32) for x in stage.bits("scales", piece)]
            partial = wgmma.finish(partial)
            blocks[piece.block] = [
                ptx.asm("fma.rn.f32 $0, $1, $2, $0;", inputs=[new, scales[at % 4 // 2]], tied=[old])[0]
                for at, (old, new) in enumerate(zip(blocks[piece.block], partial, strict=True))
            ]
        self.block.release_stage(slot, True)
        return blocks, partial


def _times(value: Float32, factor: Float32) -> Float32:
    """In place, as there are no registers for both."""
    return ptx.asm("mul.rn.f32 $0, $0, $1;", inputs=[factor], tied=[value])[0]


def _mention(fragments: list[Any], never: Boolean) -> None:
    """Unless the loop itself carries a running wgmma's registers, ptxas reserves them for the whole kernel.

    It would do so for each width, run out, and serialise the wgmmas.
    """
    for four in fragments:
        ptx.asm("@$4 st.shared.v4.b32 [$0], {$0, $1, $2, $3};", inputs=[*four, never])


class _Stage:
    """What a thread has read of one. Nothing is read twice."""

    def __init__(self, walk: Unpacking, slot: Int32) -> None:
        self.walk, self.slot, self.layout = walk, slot, walk.block.layout
        self.start = walk.block.stage(slot, self.layout.a)
        self.b = wgmma.descriptor(walk.block.stage(slot, self.layout.b))
        self.words: dict[_Piece, list[Int32]] = {}
        self.parts: dict[tuple[str, int, int], list[Int32]] = {}

    def read(self, pieces: list[_Piece]) -> None:
        for piece in pieces:
            if piece not in self.words:
                self.words[piece] = self._read_words(piece)
            for name in self.layout.parts:
                for term in piece.terms[::_STEP]:
                    self.bits(name, piece, term)

    def bits(self, name: str, piece: _Piece, term: int | None = None) -> list[Int32]:
        """Those of the scales or zero points of the thread's two rows."""
        walk, (start, box) = self.walk, self.layout.parts[name]
        group = (piece.terms[0] if term is None else term) // walk.weights.group
        if (key := (name, piece.block, group)) not in self.parts:
            half, line = divmod(walk.lines[piece.block], box.inner)
            offset = start + half * box.room + group * box.line_bytes + line * box.itemsize
            first = self.start + walk.line * box.itemsize + offset
            self.parts[key] = [
                ptx.load_shared_bits(box.itemsize, first + row * box.itemsize) for row in _ROWS
            ]
        return self.parts[key]

    def expand(self, piece: _Piece) -> list[list[Int32]]:
        """The four registers of each instruction."""
        walk, decoder, fragments = self.walk, self.walk.decoder, []
        for run, first in enumerate(piece.terms[::RUN]):
            offsets, scales = [], []
            for term in range(first, first + RUN, RUN // 4):
                has_zeros = "zero_points" in self.layout.parts
                offsets.append(decoder.offsets(self.bits("zero_points", piece, term) if has_zeros else None))
                scales.append(None if walk.promotes else decoder.scales(*self.bits("scales", piece, term)))
            words = self.words[piece][2 * run : 2 * run + 2]
            upper, lower = (decoder.pairs(word, row, offsets, scales) for row, word in enumerate(words))
            fragments += [[upper[at], lower[at], upper[at + 1], lower[at + 1]] for at in (0, 2)]
        return fragments

    def multiply(self, piece: _Piece, fragments: list[Any], sums: list[Any], adds: bool) -> list[Any]:
        panel, term = divmod(piece.terms[0], _PANEL)
        b = self.b + panel * (self.walk.block.panel_bytes >> 4) + term * LINE_BYTES // _PANEL // 16
        return wgmma.multiply_registers(self.walk.dtype, sums, fragments, [b], adds)

    def _read_words(self, piece: _Piece) -> list[Int32]:
        """For each run, those of the upper and the lower row."""
        walk, runs = self.walk, [first // 2 for first in piece.terms[::RUN]]
        if walk.weights.woven:
            count, byte = 2 * len(runs), runs[0] + (walk.lane & 16) * (len(runs) - 1)
            text = f"ldmatrix.sync.aligned.m8n8.x{count}.shared.b16 {{{ptx.operands(0, count)}}}, [${count}];"
            return ptx.asm(text, [Int32] * count, [self._at(piece, walk.warp_line + (walk.lane & 15), byte)])
        text, words = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];", []
        for byte in runs:
            for row in _ROWS:
                address = self._at(piece, walk.line, byte) + row * walk.side.line
                words.append(nibbles.gathered(ptx.asm(text, [Int32] * 4, [address]), walk.lane & 3))
        return words

    def _at(self, piece: _Piece, line: Int32, byte: Any) -> Int32:
        """The swizzle repeats every eight lines."""
        size = self.walk.side.line
        offset = line * size
        return (
            self.start
            + (offset + (byte ^ ((offset >> 3) & (size - 16))))
            + self.walk.lines[piece.block] * size
        )
