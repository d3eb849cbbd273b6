"""From products of planes to the result, for either scheme: repair, epilogue and store."""

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any, NamedTuple, cast

import cutlass
from cutlass import Boolean, Float64, Int32, Int64, cute

from dsl_kernels import ptx
from dsl_kernels.elements import COMPLEX, ITEMSIZE
from dsl_kernels.epilogue import arithmetic, numbers
from dsl_kernels.formula import activate, before_activation, count_extras
from dsl_kernels.operands import EXTRAS, FACTORS, ROW
from dsl_kernels.ozaki import tiles
from dsl_kernels.ozaki.arithmetic import fma, largest, multiply
from dsl_kernels.ozaki.constants import INFINITE_LEVEL
from dsl_kernels.ozaki.specs import Array, Block, FinishSpec, Source
from dsl_kernels.passes import Piece
from schedulers.stairs import is_within

Value = list[Float64]  # Its real part, then its imaginary part if it has one.


class Scalars(NamedTuple):
    alpha_real: Float64
    alpha_imag: Float64
    beta_real: Float64
    beta_imag: Float64


def launch(
    body: Any, spec: FinishSpec, sms: Int32, stream: Any, block: Block, *arguments: Any, resident: int = 0
) -> None:
    blocks = tiles.product_blocks(block.a.source, block.first.b.source, block.entries)
    tiles.launch(
        body,
        spec,
        block,
        *arguments,
        pieces=blocks,
        sms=sms,
        stream=stream,
        teams=spec.resident,
        resident=resident,
    )


def finish(
    piece: Piece, spec: FinishSpec, block: Block, scalars: Scalars, recombine: Callable[..., list[Value]]
) -> None:
    """A kernel's body. `recombine(thread, a, half, row_level, column_levels)` gives a thread's products."""
    thread = tiles.ProductThread(piece.index, block.a.source, block.first.b.source)
    if not spec.triangle:
        return _finish(thread, spec, block, scalars, recombine)
    within = [is_within(spec.triangle, thread.row + block.below, column) for column in thread.columns]
    thread.inside = [inside & is_wanted for inside, is_wanted in zip(thread.inside, within, strict=True)]
    _run_if(reduce(or_, thread.inside), partial(_finish, thread, spec, block, scalars, recombine))


@cute.jit
def _run_if(condition: Boolean, work: cutlass.Constexpr) -> None:
    if condition:
        work()


def _finish(thread: Any, spec: FinishSpec, block: Block, scalars: Scalars, recombine: Any) -> None:
    halves = []
    for half in (block.first, block.second)[: 2 if spec.gate == "halves" else 1]:
        row_level, column_levels = thread.records(block.a.records, half.b.records, "level")
        values = recombine(thread, block.a, half, row_level, column_levels)
        values = _repaired(
            values, thread, block.a.source, half.b.source, row_level, column_levels, spec.conjugated
        )
        halves.append(
            [
                _linear(spec, block.arrays, scalars, value, _Element(thread, column + half.offset, inside))
                for value, column, inside in zip(values, thread.columns, thread.inside, strict=True)
            ]
        )
    for *values, column, inside in zip(*halves, thread.columns, thread.inside, strict=True):
        if spec.gate == "interleaved":  # The next lane has the next column.
            values.append([Float64(cute.arch.shuffle_sync_bfly(values[0][0], 1))])
            column, inside = column >> 1, inside & ((column & 1) == 0)
        element = _Element(thread, column, inside)
        extras = [
            _extra(spec, block.arrays, name, element) for name in EXTRAS[: count_extras(spec.activation)]
        ]
        result = [activate(arithmetic, spec.activation, [*x, *extras]) for x in zip(*values, strict=True)]
        element.store(spec.out, block.arrays.out, result)


class _Element:
    """One place in the arrays of the epilogue."""

    def __init__(self, thread: tiles.ProductThread, column: Int64, inside: Boolean) -> None:
        self.index = (thread.entry, thread.row, column)
        self.inside = inside

    def load(self, dtype: str, array: Array, enabled: Boolean | bool = True) -> Value:
        parts = self._parts(dtype, array)
        return [numbers.load(part, address, Float64, self.inside & enabled) for part, address in parts]

    def store(self, dtype: str, array: Array, value: Value) -> None:
        for (part, address), number in zip(self._parts(dtype, array), [*value, Float64(0)], strict=False):
            numbers.store(part, address, number, self.inside)

    def _parts(self, dtype: str, array: Array) -> list[tuple[str, Int64]]:
        size = ITEMSIZE[dtype]
        address = array.address
        for index, stride in zip(self.index, array.strides, strict=True):
            address += index * (stride * size)
        if dtype not in COMPLEX:
            return [(dtype, address)]
        return [(f"float{size * 4}", address), (f"float{size * 4}", address + size // 2)]


class _Number:
    """Real or complex. Each step rounds by itself, as NumPy's do."""

    def __init__(self, parts: Value) -> None:
        self.parts = parts

    def __add__(self, other: "_Number") -> "_Number":
        return _Number([x + y for x, y in zip(self.parts, other.parts, strict=True)])

    def __mul__(self, other: "_Number") -> "_Number":
        if len(other.parts) == 1:
            return _Number([multiply(part, other.parts[0]) for part in self.parts])
        real, imag = other.parts
        # A real factor must not turn the other part's Inf into NaN.
        cross = [ptx.select(imag == 0, imag, multiply(part, imag)) for part in self.parts]
        return _Number([fma(self.parts[0], real, -cross[1]), fma(self.parts[1], real, cross[0])])

    def fma(self, factor: "_Number", addend: "_Number") -> "_Number":
        return self * factor + addend


def _extra(spec: FinishSpec, arrays: Any, name: str, element: _Element) -> Float64:
    array, dtype = getattr(arrays, name), dict(spec.terms).get(name)
    return element.load(dtype, array)[0] if dtype else Int64(array.address).bitcast(Float64)


def _linear(spec: FinishSpec, arrays: Any, scalars: Scalars, value: Value, element: _Element) -> Value:
    terms, dtypes = {}, {name: dtype for name, dtype in spec.terms if name not in EXTRAS}
    alpha, beta = (_Number(list(scalars[first : first + len(value)])) for first in (0, 2))
    if "beta" in dtypes:
        beta = _Number(element.load(dtypes.pop("beta"), arrays.beta))
    has_beta = (beta.parts[0] != 0) | (beta.parts[-1] != 0)
    for name, dtype in dtypes.items():
        parts = element.load(dtype, getattr(arrays, name), has_beta if ROW[name].takes_beta else True)
        terms[name] = _Number(parts if name in FACTORS else [*parts, Float64(0)][: len(value)])
    return before_activation(cast(Any, _Number), _Number(value), terms, alpha, beta).parts


@cute.jit
def _repaired(
    values: list[Value],
    thread: Any,
    a: Source,
    b: Source,
    row_level: Int32,
    column_levels: list[Int32],
    conjugated: cutlass.Constexpr,
) -> list[Value]:
    """Where a row or column holds NaN or Inf, its planes are meaningless: those elements sum natively."""
    width = len(values[0])
    flat = [part for value in values for part in value]
    row = a.address + thread.entry * a.entry_step + thread.row * a.row_step
    columns = [b.address + thread.entry * b.entry_step + column * b.row_step for column in thread.columns]
    levels = [
        ptx.select(thread.inside[index], largest([row_level, column_levels[index]]), 0)
        for index in range(tiles.COLUMNS)
    ]
    if largest([row_level, *column_levels]) >= INFINITE_LEVEL:
        native = [
            _native(row, columns[index], a, b, levels[index], width, conjugated)
            for index in range(tiles.COLUMNS)
        ]
        flat = [
            ptx.select(
                levels[index // width] >= INFINITE_LEVEL, native[index // width][index % width], flat[index]
            )
            for index in range(len(flat))
        ]
    return [flat[index : index + width] for index in range(0, len(flat), width)]


@cute.jit
def _native(
    row: Int64,
    column: Int64,
    a: Source,
    b: Source,
    level: Int32,
    width: cutlass.Constexpr,
    conjugated: cutlass.Constexpr,
) -> Value:
    """Only an Inf needs the sum: a NaN decides it."""
    needed = level == INFINITE_LEVEL
    total = [ptx.select(needed, Float64(0), float("nan")) for _ in range(width)]
    for term in cutlass.range(ptx.select(needed, Int32(a.k), 0), unroll=1):
        x = tiles.load_value(row + Int64(term) * a.k_step, width == 2)
        y = tiles.load_value(column + Int64(term) * b.k_step, width == 2)
        total = _multiply_add(x, y, total, conjugated)
    return total


def _multiply_add(x: Value, y: Value, total: Value, conjugated: str) -> Value:
    if len(x) == 1:
        return [fma(x[0], y[0], total[0])]
    x, y = ([z[0], -z[1]] if name in conjugated else z for name, z in (("a", x), ("b", y)))
    return [fma(x[0], y[0], fma(-x[1], y[1], total[0])), fma(x[0], y[1], fma(x[1], y[0], total[1]))]
