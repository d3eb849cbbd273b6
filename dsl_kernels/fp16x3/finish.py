"""From sums to the result: undoes the scales, applies the epilogue and stores."""

from typing import Any

from cutlass import Boolean, Constexpr, Float64, Int32, Int64, cute

from dsl_kernels import passes, ptx
from dsl_kernels.arguments import Arguments, Call, Group, arguments_of
from dsl_kernels.epilogue import complexes, numbers
from dsl_kernels.epilogue.terms import Formula
from dsl_kernels.fp16x3.scratch import RowOfSums, record_address, scaled, shift_of
from dsl_kernels.fp16x3.specs import Layout
from dsl_kernels.ozaki.tiles import count_of, unravel
from dsl_kernels.spec import Geometry
from schedulers.stairs import is_within

WARP = 32
ROWS = 4  # Of a piece. Each has a warp.


def _columns(spec: Any) -> int:
    """Those of a piece."""
    return WARP * (4 if spec.is_complex or spec.epilogue.gated else 8)


@cute.jit
def launch(
    spec: Constexpr, layout: Layout, geometry: Geometry, alpha_im: Float64, beta_im: Float64, *flat: Call
) -> None:
    arguments = arguments_of(spec.epilogue, geometry, flat, set())._replace(groups=None)
    passes.launch(
        _finish,
        spec,
        layout,
        arguments,
        alpha_im,
        beta_im,
        pieces=count_of(geometry.n, _columns(spec)) * count_of(geometry.m, ROWS) * layout.entries,
        sms=layout.sms,
        stream=flat[-1],
        threads=WARP * ROWS,
        teams=4,
    )


def _finish(
    piece: passes.Piece, spec: Any, layout: Layout, arguments: Arguments, *imaginary: Float64
) -> None:
    epilogue, geometry, scratch, width = spec.epilogue, arguments.geometry, arguments.scratch, _columns(spec)
    across, down, entry = unravel(piece.index, count_of(geometry.n, width), count_of(geometry.m, ROWS))
    thread, group = Int64(cute.arch.thread_idx()[0]), Group(arguments, Int32(entry))
    row, first = down * ROWS + (thread >> 5), across * width + (thread & (WARP - 1))
    left = ptx.select(row < geometry.m, Int32(geometry.n - first), 0)
    stored: Any = complexes if spec.is_complex else numbers
    formula: Any = (
        complexes.ComplexFormula(epilogue, group, *imaginary) if spec.is_complex else Formula(epilogue, group)
    )
    row_largest = ptx.load_bits(4, record_address(scratch, layout.a, entry, row), left > 0)
    row_of_sums = RowOfSums(spec, layout, scratch, entry, row, 0)

    def fetch(column: Int64, inside: Boolean, half: int) -> tuple[Any, ...]:
        own = 2 * column + half if epilogue.interleaved else column + half * geometry.n
        names = [name for name in formula.arrays if half in epilogue.halves_of(name)]
        return (
            row_of_sums.load(own, inside),
            ptx.load_bits(4, record_address(scratch, layout.b, entry, own), inside),
            {name: formula.fetch(name, row, column, half, inside) for name in names},
        )

    places = [(first + step, left > step) for step in range(0, width, WARP)]
    if spec.triangle:
        places = [(column, inside & is_within(spec.triangle, row, column)) for column, inside in places]
    # No load can pass a store, so all come first.
    fetched = [[fetch(*place, half) for half in range(1 + epilogue.gated)] for place in places]
    out = group.matrix("out", epilogue.out)
    for (column, inside), halves in zip(places, fetched, strict=True):
        sums, terms = [], []
        for loaded, largest, bits in halves:
            exponent = -shift_of(row_largest) - shift_of(largest)
            for native, part in zip(loaded.main, loaded.combined(), strict=False):
                sums.append(ptx.select(loaded.is_native, native, scaled(part, exponent)))
            terms.append({name: formula.value(name, each) for name, each in bits.items()})
        if spec.is_hermitian:
            sums[1] = ptx.select(row != column, sums[1], 0)
        stored.store(out.dtype, out.at(row, column), formula.result(sums, terms), inside)
