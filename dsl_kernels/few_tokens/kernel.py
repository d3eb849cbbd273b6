"""Each slot's vector times its own expert's matrix, at the speed of memory.

A block makes a few columns of one row of the result. A task is one part of the summed axis of one of that
row's slots, and takes a warp. The tasks' sums meet in shared memory, and are added in a fixed order.
"""

import operator
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.epilogue import arithmetic
from dsl_kernels.few_tokens.specs import MOST_SLOTS, SlotProducts, SlotProductsArguments
from dsl_kernels.formula import activate, gate_of
from dsl_kernels.rows.memory import Strip, Value, read, read_extra, read_index, write
from schedulers.warp import LANES, over_lanes

_CARVEOUT = 14  # percent of shared memory: room for every resident block, and the rest is cache


class Task(NamedTuple):
    slot: Int32
    expert: Int32  # negative if the slot is dropped
    part: Int32
    vector: Int64  # addresses
    matrix: Int64  # of the block's first column
    first: Int32  # of this lane's strips
    end: Int32
    step: Int32


@cute.jit
def launch(spec: Constexpr, arguments: SlotProductsArguments, stream: Any) -> None:
    # Rows that have an expert in common read its columns at the same time, and so once from memory.
    grid = arguments.sharing, arguments.rows // arguments.sharing, arguments.width // spec.columns
    _slot_products(spec, _in_use(spec, arguments)).launch(
        grid=(Int32(grid[0]), Int32(grid[1]), Int32(grid[2])),
        block=(spec.tiling.warps * LANES, 1, 1),
        min_blocks_per_mp=spec.tiling.resident,
        preferred_smem_carveout=_CARVEOUT,
        use_pdl=ptx.has_dependent_launch(),
        stream=stream,
    )


def _in_use(spec: SlotProducts, arguments: Any) -> Any:
    """The driver copies a kernel's parameters one by one."""
    return arguments if spec.extras else arguments._replace(extras=None)


@cute.kernel
def _slot_products(spec: Constexpr, arguments: SlotProductsArguments) -> None:
    sums = _shared_floats(spec.tiling.lines + 1, MOST_SLOTS)  # for each task: its lines' sums, and its weight
    thread, lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
    warp, parts = thread // LANES, Int32(1) << Int32(arguments.part_bits)
    if cutlass.const_expr(spec.weight_dtype is not None):
        _prefetch(spec, arguments, _task(spec, arguments, warp))
    # In this order, all that came before the first product has ended when the second reads the ids above.
    ptx.wait_for_earlier_kernels()
    ptx.let_next_kernel_start()
    for number in cutlass.range(warp, Int32(arguments.slots) * parts, spec.tiling.warps, unroll=1):
        value = _run_task(spec, arguments, _task(spec, arguments, number))
        if lane <= spec.tiling.lines:
            sums[lane, number] = value
    cute.arch.sync_threads()
    if thread < spec.columns:
        position = Int64(_row(arguments)) * arguments.width + Int64(_first_column(spec) + thread)
        total = _sum_slots(
            spec, sums, thread, Int32(arguments.slots), parts, _extras(spec, arguments, thread)
        )
        write(spec.out_dtype, arguments.out, position, total, Boolean(True))


def _shared_floats(*shape: int) -> cute.Tensor:
    layout = cute.make_layout(shape)
    return cute.make_tensor(cute.arch.alloc_smem(Float32, cute.cosize(layout)), layout)


def _row(arguments: SlotProductsArguments) -> Int32:
    x, y, _ = cute.arch.block_idx()
    return y * Int32(arguments.sharing) + x


def _first_column(spec: SlotProducts) -> Int32:
    return cute.arch.block_idx()[2] * spec.columns


def _first_line(spec: SlotProducts) -> Int64:
    """The column of an expert's matrix at which the block starts."""
    return Int64(
        _first_column(spec) * 2 if gate_of(spec.activation) == "interleaved" else _first_column(spec)
    )


def _extras(spec: SlotProducts, arguments: SlotProductsArguments, column: Int32) -> list[Float32]:
    """Only the first product has any, and its rows are slots."""
    if not spec.extras:
        return []
    expert = read_index(spec.index_dtype, arguments.ids, _row(arguments), Boolean(True))
    return [
        read_extra(dtype, matrix, expert, _first_column(spec) + column, expert >= 0, Float32)
        for dtype, matrix in zip(spec.extras, arguments.extras, strict=False)
    ]


def _task(spec: SlotProducts, arguments: SlotProductsArguments, number: Int32) -> Task:
    slots, bits = Int32(arguments.slots), Int32(arguments.part_bits)
    in_row = number >> bits
    slot, part = _row(arguments) * slots + in_row, number - (in_row << bits)
    expert = read_index(spec.index_dtype, arguments.ids, slot, in_row < slots)
    vector = Int64(cute.arch.block_idx()[1] * slots + in_row) * arguments.vector_stride
    matrix = Int64(expert) * arguments.expert_stride + _first_line(spec) * arguments.column_stride
    return Task(
        slot,
        expert,
        part,
        vector=Strip(spec.vector_dtype).at(arguments.vectors, vector),
        matrix=Strip(spec.dtype).at(arguments.matrices, matrix),
        first=part * LANES + cute.arch.lane_idx(),
        end=ptx.select(expert >= 0, Int32(arguments.strips), 0),
        step=Int32(LANES) << bits,
    )


def _line_offset(spec: SlotProducts, arguments: SlotProductsArguments, line: Value) -> Int64:
    """How many columns after the block's first a line is. A gate's second half lies a width further on."""
    if gate_of(spec.activation) == "interleaved":
        return Int64(line % spec.columns * 2 + line // spec.columns)
    return arguments.width * Int64(line // spec.columns) + Int64(line % spec.columns)


def _addresses(spec: SlotProducts, arguments: SlotProductsArguments, task: Task, place: Int32) -> list[Int64]:
    """Of one strip in each line."""
    top, stride = Strip(spec.dtype, spec.strip).at(task.matrix, place), arguments.column_stride
    offsets = (_line_offset(spec, arguments, line) for line in range(spec.tiling.lines))
    return [top + offset * stride * ITEMSIZE[spec.dtype] for offset in offsets]


def _prefetch(spec: SlotProducts, arguments: SlotProductsArguments, task: Task) -> None:
    """Keeps memory busy between the two products."""
    for turn in range(spec.tiling.prefetched * spec.tiling.unroll):
        place = task.first + turn * task.step
        for address in _addresses(spec, arguments, task, place):
            ptx.asm("@$1 prefetch.global.L2 [$0];", inputs=[address, place < task.end])


@cute.jit
def _run_task(spec: Constexpr, arguments: SlotProductsArguments, task: Task) -> Float32:
    """Each lane gets the sum of the line of its number, and the lane after those the slot's weight."""
    value = _bias_or_weight(spec, arguments, task)
    totals = [Float32(0)] * spec.tiling.lines
    for place in cutlass.range(task.first, task.end, task.step * spec.tiling.unroll, unroll=1):
        totals = _add_round(spec, arguments, task, place, totals)
    return ptx.select(cute.arch.lane_idx() < spec.tiling.lines, value + _sum_over_lanes(totals), value)


def _sum_over_lanes(totals: list[Float32]) -> Float32:
    """Lane n gets the warp's sum of totals[n % len(totals)]. Each exchange halves what a lane holds."""
    distances = [1, 2, 4, 8, 16]
    while len(totals) > 1:
        distance = distances.pop(0)
        is_odd = (cute.arch.lane_idx() & distance) != 0
        totals = [
            ptx.select(is_odd, odd, even)
            + Float32(cute.arch.shuffle_sync_bfly(ptx.select(is_odd, even, odd), distance))
            for even, odd in zip(totals[::2], totals[1::2], strict=True)
        ]
    return over_lanes(totals[0], operator.add, distances)


def _bias_or_weight(spec: SlotProducts, arguments: SlotProductsArguments, task: Task) -> Float32:
    """Only a slot's first part has them."""
    lane, value = cute.arch.lane_idx(), Float32(0)
    wanted = (task.expert >= 0) & (task.part == 0)
    if spec.bias_dtype:
        element, column = (
            Strip(spec.bias_dtype),
            _first_line(spec) + _line_offset(spec, arguments, lane),
        )
        address = element.within(arguments.bias, task.expert, column)
        value = Float32(element.load(address, wanted & (lane < spec.tiling.lines))[0])
    if spec.weight_dtype:
        weight = Float32(read(spec.weight_dtype, arguments.weights, task.slot, wanted))
        value = ptx.select(lane < spec.tiling.lines, value, weight)
    return value


def _add_round(
    spec: SlotProducts, arguments: SlotProductsArguments, task: Task, first: Int32, totals: list[Float32]
) -> list[Float32]:
    of_vector, of_matrix = Strip(spec.vector_dtype, spec.strip), Strip(spec.dtype, spec.strip)
    loaded = []
    for turn in range(spec.tiling.unroll):
        place = first + turn * task.step
        wanted = place < task.end if turn else Boolean(True)
        lines = [of_matrix.load_words(at, wanted) for at in _addresses(spec, arguments, task, place)]
        loaded.append((of_vector.load_words(of_vector.at(task.vector, place), wanted), lines))
    totals = list(totals)
    for vector, lines in loaded:
        factors = of_vector.values(vector)
        for line, words in enumerate(lines):
            for factor, element in zip(factors, of_matrix.values(words), strict=True):
                totals[line] = arithmetic.fma(factor, element, totals[line])
    return totals


@cute.jit
def _sum_slots(
    spec: Constexpr, sums: cute.Tensor, column: Int32, slots: Int32, parts: Int32, extras: list[Float32]
) -> Float32:
    total = Float32(0)
    for first in cutlass.range(0, slots * parts, parts, unroll=1):
        halves = [Float32(0)] * (spec.tiling.lines // spec.columns)
        for number in cutlass.range(first, first + parts, unroll=1):
            halves = _add_part(spec, sums, column, number, halves)
        value = activate(arithmetic, spec.activation, halves + extras)
        if cutlass.const_expr(spec.weight_dtype is not None):
            value = value * sums[spec.tiling.lines, first]
        total = total + value
    return total


def _add_part(
    spec: SlotProducts, sums: cute.Tensor, column: Int32, number: Int32, halves: list[Float32]
) -> list[Float32]:
    return [total + sums[column + half * spec.columns, number] for half, total in enumerate(halves)]
