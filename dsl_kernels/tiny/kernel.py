"""The kernel. A warp's loads fall on a few whole lines of memory, which L1 then serves to every thread that
shares them. So it needs no shared memory and no barrier, and takes all sizes and strides at run time."""

from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Float64, Int32, Int64, Uint32, cute

from dsl_kernels import ptx
from dsl_kernels.arguments import Arguments, Call, Group, unpacked
from dsl_kernels.elements import COMPLEX
from dsl_kernels.epilogue import arithmetic, complexes, numbers
from dsl_kernels.epilogue.terms import Formula
from dsl_kernels.spec import Geometry
from dsl_kernels.tiny.config import THREADS, Walk
from schedulers.stairs import is_within

Sum = list[Any]  # A number, or a complex one's two parts.


@cute.jit
def launch(spec: Constexpr, geometry: Geometry, *flat: Call) -> None:
    _launch(spec, *unpacked(spec, geometry, flat), (None, None))


@cute.jit
def launch_complex(
    spec: Constexpr, geometry: Geometry, alpha_im: Float64, beta_im: Float64, *flat: Call
) -> None:
    _launch(spec, *unpacked(spec, geometry, flat), (alpha_im, beta_im))


def _launch(spec: Any, arguments: Arguments, stream: Any, imaginary: tuple[Any, Any]) -> None:
    _products(spec, arguments._replace(scratch=None), *imaginary).launch(
        grid=(Int32(arguments.geometry.blocks), 1, 1),
        block=(THREADS, 1, 1),
        min_blocks_per_mp=spec.config.resident,
        preferred_smem_carveout=0,  # It is all L1.
        stream=stream,
        use_pdl=ptx.has_dependent_launch() and not spec.limited,
    )


@cute.kernel
def _products(spec: Constexpr, arguments: Arguments, alpha_im: Any, beta_im: Any) -> None:
    worker = Worker(spec, arguments, (alpha_im, beta_im))
    ptx.wait_for_earlier_kernels()
    if cutlass.const_expr(not spec.limited):
        ptx.let_next_kernel_start()
    entry, line = worker.walk.start
    batches, compute = worker.batches, worker.compute  # The DSL would carry `worker` through the loop.
    while entry < batches:
        entry, line = compute(entry, line)


class Worker:
    """One thread."""

    def __init__(self, spec: Any, arguments: Arguments, imaginary: tuple[Any, Any]) -> None:
        self.spec, self.arguments, self.imaginary = spec, arguments, imaginary
        geometry = arguments.geometry
        self.m, self.n, self.k, self.batches = map(
            Uint32, (geometry.m, geometry.n, geometry.k, geometry.batches)
        )
        thread = Uint32(cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0])
        threads = Uint32(cute.arch.grid_dim()[0] * THREADS)
        self.walk = Walk(spec.config, self.m, self.n, self.batches, thread, threads, ptx.select)

    def compute(self, entry: Uint32, line: Uint32) -> tuple[Uint32, Uint32]:
        """The patches from this one on that are computed together. Gives the one after them."""
        patches = []
        for _ in range(self.spec.config.turns):
            patches.append(Patch(self, entry, line))
            entry, line = self.walk.after(entry, line)

        def add_terms(sums: list[list[Sum]], first: Int32) -> list[list[Sum]]:
            for fetched in [
                [patch.fetch_factors(first + ahead) for patch in patches]
                for ahead in range(self.spec.config.depth)
            ]:
                sums = [patch.add(*rest) for patch, *rest in zip(patches, sums, fetched, strict=True)]
            return sums

        sums = _sum(add_terms, [patch.zeros() for patch in patches], Int32(self.k), self.spec.config.depth)
        terms = [patch.fetch_terms() for patch in patches]  # No load can pass a store.
        for patch, totals, fetched in zip(patches, sums, terms, strict=True):
            patch.finish(totals, fetched)
        return entry, line


@cute.jit
def _sum(add_terms: Constexpr, sums: Any, k: Int32, depth: Constexpr) -> Any:
    for first in cutlass.range(0, k, depth, unroll=1):
        sums = add_terms(sums, first)
    return sums


class Patch:
    """Results of one batch entry. One outside the matrix repeats the work of the first, and is not stored."""

    def __init__(self, worker: Worker, entry: Uint32, line: Uint32) -> None:
        spec, walk, exists = worker.spec, worker.walk, entry < worker.batches
        self.spec, self.imaginary = spec, worker.imaginary
        self.is_complex = spec.a.dtype in COMPLEX
        self.stored: Any = complexes if self.is_complex else numbers
        self.number = (complexes.PART if self.is_complex else numbers.NUMBER)[spec.epilogue.accumulator]
        self.group = Group(worker.arguments, entry)
        self.terms = Int32(ptx.select(exists, worker.k, 0))
        rows = _spread(line, walk.down, spec.config.rows, worker.m)
        cols = _spread(walk.place, walk.across, spec.config.cols, worker.n)
        self.results = [
            (row, col, exists & has_row & has_col) for row, has_row in rows for col, has_col in cols
        ]
        if triangle := spec.epilogue.triangle:
            self.results = [(*at, inside & is_within(triangle, *at)) for *at, inside in self.results]
        a, b = self.group.matrix("a", spec.a.dtype), self.group.matrix("b", spec.b.dtype)
        self.sides = (
            (a.dtype, [a.at(row, 0) for row, _ in rows], a.distance(0, 1)),
            (b.dtype, [b.at(0, col) for col, _ in cols], b.distance(1, 0)),
        )

    def zeros(self) -> list[Sum]:
        return [[self.number(0) for _ in range(1 + self.is_complex)] for _ in self.results]

    def fetch_factors(self, term: Int32) -> list[list[Any]]:
        """The bits of a column of a and of a row of b. Past the last term they are zero."""
        return [
            [
                self.stored.fetch(dtype, start + Int64(Uint32(term)) * step, term < self.terms)
                for start in starts
            ]
            for dtype, starts, step in self.sides
        ]

    def add(self, sums: list[Sum], fetched: list[list[Any]]) -> list[Sum]:
        column, row = (
            [self.stored.decode(dtype, bits, self.number) for bits in side]
            for (dtype, _, _), side in zip(self.sides, fetched, strict=True)
        )
        column, row = (
            [x.conjugate() for x in side] if name in self.spec.conjugated else side
            for name, side in (("a", column), ("b", row))
        )
        pairs = [(x, y) for x in column for y in row]
        add: Any = complexes.add_product if self.is_complex else _add_product
        add = complexes.add_product_symmetrically if self.spec.symmetric else add
        return [add(total, *pair) for total, pair in zip(sums, pairs, strict=True)]

    def fetch_terms(self) -> tuple[Any, list[dict[str, Any]]]:
        formula: Any = (
            complexes.ComplexFormula(self.spec.epilogue, self.group, *self.imaginary)
            if self.is_complex
            else Formula(self.spec.epilogue, self.group)
        )
        return formula, [
            {name: formula.fetch(name, row, col, 0, inside) for name in formula.arrays}
            for row, col, inside in self.results
        ]

    def finish(self, sums: list[Sum], terms: tuple[Any, list[dict[str, Any]]]) -> None:
        (formula, fetched), out = terms, self.group.matrix("out", self.spec.epilogue.out)
        values = [
            formula.result(total, [{name: formula.value(name, bits) for name, bits in each.items()}])
            for total, each in zip(sums, fetched, strict=True)
        ]
        if self.spec.epilogue.must_fit:
            formula.report_overflow(values, [inside for _, _, inside in self.results])
        for value, (row, col, inside) in zip(values, self.results, strict=True):
            self.stored.store(out.dtype, out.at(row, col), value, inside)


def _spread(first: Uint32, step: Uint32, count: int, extent: Uint32) -> list[tuple[Uint32, Boolean]]:
    """Each row or column, and whether it exists."""
    others = [first + step * at for at in range(1, count)]
    return [(first, Boolean(True)), *((ptx.select(at < extent, at, first), at < extent) for at in others)]


def _add_product(total: Sum, x: Any, y: Any) -> Sum:
    return [total[0] + x * y if isinstance(x, Int32) else arithmetic.fma(x, y, total[0])]
