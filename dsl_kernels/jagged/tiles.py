"""Products within each sequence, tile by tile: into blocks, from blocks, or through a softmax."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute
from cutlass.memory import SmemAllocator

from dsl_kernels import ptx
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.epilogue.numbers import NUMBER
from dsl_kernels.jagged import fragments
from dsl_kernels.jagged.attention import Backward, Forward
from dsl_kernels.jagged.control import fold, update_when, when
from dsl_kernels.jagged.fragments import Grid
from dsl_kernels.jagged.specs import Tiles, TilesArguments
from dsl_kernels.jagged.unaligned import WRITTEN_COLUMNS, BlockReader, RowWriter, staging_bytes
from dsl_kernels.jagged.work import Item, Matrix, inner_item, launch_items, matrix_of, rectangle_of, take_item
from dsl_kernels.portable.config import LINE_BYTES, configs
from dsl_kernels.portable.layout import TileLayout
from dsl_kernels.portable.loader import Loader, Strip
from dsl_kernels.portable.mma import multiply
from dsl_kernels.portable.reader import A_ORDER, B_ORDER, Fragment, Reader, step_terms
from dsl_kernels.spec import EpilogueSpec, GemmSpec, OperandSpec
from schedulers.tile import count_blocks, divide

_PAIRS = {"scores": 1, "blocks": 0, "attend": 1, "values_grad": 1, "scores_grad": 2}

Operand = Callable[[int], list[Fragment]]  # a step's fragments
State = tuple[Grid, Any]  # the result's sums, and what the softmax keeps


@cute.jit
def launch(spec: Constexpr, arguments: TilesArguments, stream: Any) -> None:
    launch_items(
        _tiles(spec, arguments), arguments.work, 32 * spec.shape.warps, spec.shape.resident, 100, stream
    )


@cute.kernel
def _tiles(spec: Constexpr, arguments: TilesArguments) -> None:
    shared = Int32(SmemAllocator().allocate(_Memory(spec).nbytes, LINE_BYTES).toint())
    ptx.wait_for_earlier_kernels()
    own = _of_own_head(spec, arguments)
    take_item(own.work, spec.out_dtype, 32 * spec.shape.warps, partial(_walk, spec, own, shared))


def _of_own_head(spec: Tiles, arguments: Any) -> Any:
    """The arguments, with each view moved to this thread block's head."""
    if not spec.multi_head:
        return arguments
    head = Int64(cute.arch.block_idx()[1])

    def moved(view: Any, dtype: str) -> Any:
        return view._replace(address=view.address + head * view.head * ITEMSIZE[dtype])

    dtypes = dict.fromkeys(("outer", "inner", "second_outer", "second_inner", "values"), spec.dtype)
    dtypes.update(statistics=spec.score_dtype, deltas=spec.score_dtype)
    views = {name: moved(getattr(arguments, name), dtype) for name, dtype in dtypes.items()}
    work = arguments.work._replace(out=moved(arguments.work.out, spec.out_dtype))
    return arguments._replace(work=work, **views)


def _walk(spec: Tiles, arguments: Any, shared: Int32, item: Item, group: Int32) -> None:
    _Walk(spec, arguments, shared, item, group).run()


class _Memory:
    """Shared memory holds the outer tiles, then the stages. A stage has the inner tiles, then the values."""

    def __init__(self, spec: Tiles) -> None:
        shape, size = spec.shape, ITEMSIZE[spec.dtype]
        self.outer = TileLayout(size, True, shape.outer, shape.depth, 1)
        self.inner = TileLayout(size, True, shape.inner, shape.depth, 1)
        self.values = TileLayout(size, False, shape.depth, shape.inner, 1)
        self.blocks = BlockReader(spec)
        pairs = 1 if spec.deep else _PAIRS[spec.mode]
        # The values of "scores_grad" are its first inner operand, whose tile serves if it is whole.
        self.copies_values = spec.mode != "scores" and (spec.deep or spec.mode != "scores_grad")
        before_values = self.blocks.nbytes if spec.mode == "blocks" else pairs * self.inner.nbytes
        self.values_at = -(-before_values // LINE_BYTES) * LINE_BYTES if self.copies_values else 0
        self.stage_bytes = self.values_at + self.values.nbytes if self.copies_values else before_values
        self.stages_at = pairs * self.outer.nbytes
        end = self.stages_at + (1 if spec.deep else shape.stages) * self.stage_bytes
        self.staging_at = end if spec.mode == "scores" else 0  # other results leave when the walk is over
        self.nbytes = max(end, self.staging_at + staging_bytes(spec))


class _Walk:
    """One thread block's item. Its group says which `depth` columns of the result it computes."""

    def __init__(self, spec: Tiles, arguments: Any, shared: Int32, item: Item, group: Int32) -> None:
        shape = self.shape = spec.shape
        self.spec, self.memory, self.shared, self.first = spec, _Memory(spec), shared, item.first
        self.kind, self.terms = NUMBER[spec.score_dtype], step_terms(ITEMSIZE[spec.dtype])
        operand, epilogue = OperandSpec(spec.dtype, "k"), EpilogueSpec(spec.score_dtype, spec.dtype)
        self.mma = GemmSpec(configs(spec.dtype)[0], operand, operand, operand, epilogue, tf32=spec.tf32)

        inner = inner_item(arguments.work.table, item) if spec.rectangular else item

        def matrix(view: Any, rows: Item, dtype: str = spec.dtype, columns: Item | None = None) -> Matrix:
            if spec.rectangular and columns is not None:
                whole = rectangle_of(view, dtype, rows, columns)
            else:
                whole = matrix_of(view, dtype, rows)
            return replace(whole, column=Int64(ITEMSIZE[dtype]))

        pairs = [(arguments.outer, arguments.inner), (arguments.second_outer, arguments.second_inner)]
        self.pairs = [
            (matrix(o, item).past(item.first, 0), matrix(i, inner)) for o, i in pairs[: _PAIRS[spec.mode]]
        ]
        self.values = matrix(arguments.values, inner).past(0, group * shape.depth)
        down, across = (inner, item) if spec.transposed else (item, inner)
        self.block = matrix(arguments.square, down, columns=across)
        self.length = inner.length if spec.mode == "scores" else self.values.height

        self.warp_row = (cute.arch.thread_idx()[0] >> 5) * shape.rows
        out = matrix(arguments.work.out, item, spec.out_dtype, inner if spec.mode == "scores" else None)
        out = out.past(item.first + self.warp_row, group * shape.depth)
        if spec.mode != "scores":
            out = replace(out, width=cutlass.min(out.width, Int32(shape.depth)))
        self.writer = RowWriter(spec, out, shared + self.memory.staging_at, self.warp_row)
        self.has_rows = out.height > 0
        self.softmax: Any = None
        if spec.mode not in ("scores", "blocks"):
            rule = Forward if spec.mode == "attend" else Backward
            self.softmax = rule(spec, arguments, item, item.first + self.warp_row, self.length, group)

    def run(self) -> None:
        shape = self.shape
        if not self.spec.deep:
            self._fill_pipeline()
        state = (self._zeros(shape.depth), self.softmax.start() if self.softmax else [])
        step = self._deep_step if self.spec.deep else self._pipelined_step
        sums, kept = fold(count_blocks(self.length, shape.inner), step, state)
        ptx.asm("cp.async.wait_all;")
        if self.spec.mode == "scores":
            return
        cute.arch.sync_threads()
        sums = self.softmax.finish(sums, kept) if self.softmax else sums
        for first in range(0, shape.depth, WRITTEN_COLUMNS):
            run = [row[first // 4 :][: WRITTEN_COLUMNS // 4] for row in sums]
            when(
                self.has_rows & (self.writer.rows.width > first),
                partial(self.writer.write, Int32(first), run),
            )

    def _fill_pipeline(self) -> None:
        for pair, (outer, _) in enumerate(self.pairs):
            self._copy(self.memory.outer, outer, self.shared + pair * self.memory.outer.nbytes)
        for number in range(self.shape.stages - 1):
            self._fill_stage(Int32(number))

    def _stage(self, number: Int32) -> Int32:
        place = divide(number, Int32(self.shape.stages))[1]
        return self.shared + self.memory.stages_at + place * self.memory.stage_bytes

    def _fill_stage(self, number: Int32) -> None:
        """Tiles past the last are copied as zeros: a condition would cost more instructions than it saves."""
        memory, stage, first = self.memory, self._stage(number), number * self.shape.inner
        if self.spec.mode == "blocks":
            memory.blocks.copy(memory.blocks.tile_of(self.block, self.first, first), stage)
        for pair, (_, inner) in enumerate(self.pairs):
            self._copy(memory.inner, inner.past(first, 0), stage + pair * memory.inner.nbytes)
        self._copy_values(first, stage)
        ptx.asm("cp.async.commit_group;")

    def _pipelined_step(self, number: Int32, state: State) -> State:
        ptx.asm(f"cp.async.wait_group {self.shape.stages - 2};")
        cute.arch.sync_threads()  # past it nobody reads the stage before this one
        self._fill_stage(number + (self.shape.stages - 1))
        stage = self._stage(number)

        def compute(state: State) -> State:
            products = [self._score(self._zeros(self.shape.inner), stage, p) for p in range(len(self.pairs))]
            return self._consume(number * self.shape.inner, products, stage, state)

        if self.spec.mode == "blocks":  # around this short body, a branch makes the assembler spill the sums
            return compute(state)
        return update_when(self.has_rows, compute, state)

    def _deep_step(self, number: Int32, state: State) -> State:
        memory, shape = self.memory, self.shape
        stage, first = self.shared + memory.stages_at, number * shape.inner

        def add_part(outer: Matrix, inner: Matrix, part: Int32, scores: Grid) -> Grid:
            cute.arch.sync_threads()
            self._copy(memory.outer, outer.past(0, part * shape.depth), self.shared)
            self._copy(memory.inner, inner.past(first, part * shape.depth), stage)
            ptx.asm("cp.async.wait_all;")
            cute.arch.sync_threads()
            return self._score(scores, stage, 0)

        cute.arch.sync_threads()
        self._copy_values(first, stage)
        products = []
        for outer, inner in self.pairs:
            parts = cutlass.max(count_blocks(inner.width, shape.depth), Int32(1))  # one waits for the values
            products.append(fold(parts, partial(add_part, outer, inner), self._zeros(shape.inner)))
        return update_when(self.has_rows, partial(self._consume, first, products, stage), state)

    def _consume(self, first: Int32, products: list[Grid], stage: Int32, state: State) -> State:
        sums, kept = state
        if self.spec.mode == "scores":
            self.writer.write(first, products[0])
            return state
        if self.spec.mode == "blocks":
            tile = self.memory.blocks.tile_of(self.block, self.first, first)
            left = partial(self.memory.blocks.read, tile, stage, self.warp_row)
        else:
            weights, sums, kept = self.softmax.weigh(first, products, sums, kept)
            left = partial(fragments.as_operand, self.spec.dtype, weights)
        values = Reader(self.memory.values, B_ORDER, Int32(0), self.shape.depth)
        return self._multiply(
            sums, left, partial(values.read, stage + self.memory.values_at), self.shape.inner
        ), kept

    def _score(self, scores: Grid, stage: Int32, pair: int) -> Grid:
        memory = self.memory
        outer = Reader(memory.outer, A_ORDER, self.warp_row, self.shape.rows)
        inner = Reader(memory.inner, B_ORDER, Int32(0), self.shape.inner)
        left = partial(outer.read, self.shared + pair * memory.outer.nbytes)
        return self._multiply(
            scores, left, partial(inner.read, stage + pair * memory.inner.nbytes), self.shape.depth
        )

    def _multiply(self, grid: Grid, left: Operand, right: Operand, terms: int) -> Grid:
        sums = fragments.to_fragments(grid)
        for step in range(terms // self.terms):
            sums = multiply(self.mma, sums, left(step), right(step))
        return fragments.to_grid(sums, self.shape.rows)

    def _zeros(self, columns: int) -> Grid:
        return fragments.zeros(self.shape.rows, columns, self.kind)

    def _copy_values(self, first: Int32, stage: Int32) -> None:
        if self.memory.copies_values:
            self._copy(
                self.memory.values, self.values.past(first, 0).transposed(), stage + self.memory.values_at
            )

    def _copy(self, layout: TileLayout, source: Matrix, target: Int32) -> None:
        """Start copying the top left corner of a matrix whose columns are the terms."""
        strip = Strip(source.address, source.row, source.column, source.height, source.width, Int32(0))
        Loader(layout, 32 * self.shape.warps, True, strip).copy(Int32(0), target)
