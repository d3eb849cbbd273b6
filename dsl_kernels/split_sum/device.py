"""The kernel. It is bound by latency, so a thread takes 16 bytes of each part and reads many at once."""

from typing import Any

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from dsl_kernels import chunks, passes, ptx
from dsl_kernels.arguments import Arguments, Call, Group, Matrix, arguments_of
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.epilogue import numbers
from dsl_kernels.epilogue.terms import Formula
from dsl_kernels.spec import Geometry
from dsl_kernels.split_sum import SplitSumSpec
from schedulers.stairs import is_within
from schedulers.tile import count_blocks

THREADS = 128
TEAMS = 4  # More would leave a long epilogue too few registers.
IN_FLIGHT = 8  # Chunks that a thread reads before it adds any.


@cute.jit
def launch(spec: Constexpr, geometry: Geometry, *flat: Call) -> None:
    arguments = arguments_of(spec.epilogue, geometry, flat, {"a"})._replace(groups=None, scratch=None)
    lines, length, width = _shape(spec, geometry)
    runs = geometry.batches * Int64(lines) * Int64(count_blocks(length, width))
    passes.launch(
        _split_sum,
        spec,
        arguments,
        pieces=(runs + THREADS - 1) // THREADS,
        sms=geometry.blocks,
        stream=flat[-1],
        threads=THREADS,
        teams=TEAMS,
        early=True,
    )


@cute.jit
def _split_sum(piece: passes.Piece, spec: Constexpr, arguments: Arguments) -> None:
    run = Run(spec, arguments, piece.index)
    piece.follow_earlier_kernels()
    formula = Formula(spec.epilogue, run.group)
    terms = run.fetch_terms(formula)
    sums, add_parts = run.zeros(), run.add_parts  # The DSL would carry `run` through a loop that calls it.
    for first in cutlass.range(0, run.splits, IN_FLIGHT // len(run.halves), unroll=1):
        sums = add_parts(sums, first)
    bits, address, step = run.finish(formula, sums, terms)
    size = ITEMSIZE[spec.epilogue.out]
    if cutlass.const_expr(size * run.width in (4, 8, 16)):
        if run.inside[0] & run.inside[-1] & (step == size) & ((Int32(address) & (size * run.width - 1)) == 0):
            chunks.store(address, chunks.join(size, bits))
        else:
            _scatter(size, address, step, bits, run.inside)
    else:
        _scatter(size, address, step, bits, run.inside)


class Run:
    """One thread's results: `width` neighbours along the parts' lines, of which `count` or all exist."""

    def __init__(self, spec: SplitSumSpec, arguments: Arguments, piece: Int32) -> None:
        geometry = arguments.geometry
        self.spec = spec
        self.along_n = spec.parts.contiguous == "n"
        self.halves = range(2 if spec.epilogue.gated else 1)
        self.number = numbers.NUMBER[spec.epilogue.accumulator]
        self.splits = Int32(geometry.splits)
        lines, length, self.width = _shape(spec, geometry)
        index = Int64(piece) * THREADS + Int64(cute.arch.thread_idx()[0])
        batch, self.line, run = chunks.position(index, lines, count_blocks(length, self.width))
        self.first = run * self.width
        self.count = ptx.select(batch < geometry.batches, length - self.first, 0)
        self.inside = [self.count > at for at in range(self.width)]
        if triangle := spec.epilogue.triangle:
            within = [is_within(triangle, *self._place(at)) for at in range(self.width)]
            self.inside = [exists & is_wanted for exists, is_wanted in zip(self.inside, within, strict=True)]
            self.count = ptx.select(within[0] | within[-1], self.count, 0)

        self.group = Group(arguments, Int32(batch))
        parts = self.group.matrix("a", spec.parts.dtype)
        second_half = geometry.m * parts.row if spec.epilogue.transposed else geometry.n * parts.col
        if spec.epilogue.interleaved:
            row, col = (2, 1) if spec.epilogue.transposed else (1, 2)
            second_half = parts.row if spec.epilogue.transposed else parts.col
            parts = Matrix(parts.dtype, parts.address, parts.row * row, parts.col * col)
        self.sources = [
            parts.at(*self._place(0)) + second_half * half * parts.itemsize for half in self.halves
        ]
        self.step = (parts.col if self.along_n else parts.row) * parts.itemsize
        self.split_step = geometry.batches * geometry.strides.a.batch * parts.itemsize

    def zeros(self) -> list[list[Any]]:
        return [[self.number(0) for _ in range(self.width)] for _ in self.halves]

    def fetch_terms(self, formula: Formula) -> list[list[dict[str, Any]]]:
        """The bits of the epilogue's arrays, for each result and half."""
        fetch = formula.fetch
        names = [[name for name in formula.arrays if half in formula.halves(name)] for half in self.halves]
        return [
            [
                {name: fetch(name, *self._place(at), half, self.count > at) for name in names[half]}
                for half in self.halves
            ]
            for at in range(self.width)
        ]

    def add_parts(self, sums: list[list[Any]], first: Int32) -> list[list[Any]]:
        splits = [first + ahead for ahead in range(IN_FLIGHT // len(self.halves))]
        parts = [
            [
                self._read(source + Int64(split) * self.split_step, split < self.splits)
                for source in self.sources
            ]
            for split in splits
        ]
        for part in parts:
            sums = [
                [
                    total + numbers.decode(self.spec.parts.dtype, bits, self.number)
                    for total, bits in zip(*half, strict=True)
                ]
                for half in zip(sums, part, strict=True)
            ]
        return sums

    def finish(
        self, formula: Formula, sums: list[list[Any]], fetched: list[list[dict[str, Any]]]
    ) -> tuple[list[Any], Int64, Int64]:
        """The results' bits, the first one's address, and the bytes from one to the next."""
        out = self.group.matrix("out", self.spec.epilogue.out)
        results = []
        for at, halves in enumerate(fetched):
            terms = [{name: formula.value(name, bits) for name, bits in half.items()} for half in halves]
            results.append(formula.result([half[at] for half in sums], terms))
        if self.spec.epilogue.must_fit:
            formula.report_overflow(results, self.inside)
        bits = [numbers.encode(out.dtype, value) for value in results]
        return bits, out.at(*self._place(0)), (out.col if self.along_n else out.row) * out.itemsize

    def _place(self, at: int) -> tuple[Int32, Int32]:
        return (self.line, self.first + at) if self.along_n else (self.first + at, self.line)

    def _read(self, address: Int64, exists: Boolean) -> list[Any]:
        size, count = ITEMSIZE[self.spec.parts.dtype], ptx.select(exists, self.count, 0)
        if not self.spec.parts.aligned:
            return [ptx.load_bits(size, address + self.step * at, count > at) for at in range(self.width)]
        words = chunks.load(address, count > 0)
        if size == 4:
            return list(words)
        return [ptx.asm("mov.b64 $0, {$1, $2};", [Int64], words[at : at + 2], pure=True)[0] for at in (0, 2)]


def _shape(spec: SplitSumSpec, geometry: Geometry) -> tuple[Int32, Int32, int]:
    """A matrix's lines, their length, and the elements that a thread takes."""
    lines, length = (geometry.m, geometry.n) if spec.parts.contiguous == "n" else (geometry.n, geometry.m)
    return Int32(lines), Int32(length), 16 // ITEMSIZE[spec.parts.dtype]


def _scatter(size: int, address: Int64, step: Int64, elements: list[Any], inside: list[Boolean]) -> None:
    for at, bits in enumerate(elements):
        ptx.store_bits(size, address + step * at, bits, inside[at])
