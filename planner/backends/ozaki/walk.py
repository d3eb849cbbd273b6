"""One product on the device, block by block."""

from __future__ import annotations

from itertools import product
from typing import Any

from dsl_kernels.operands import OPERANDS, RESULT_SHAPED
from dsl_kernels.ozaki.specs import Array, Arrays, Block, Half, Planes, Records, Side, Source
from dsl_kernels.spec import Strides
from planner.backends.ozaki.blocking import Extent, padded, regions_of
from planner.backends.ozaki.job import Job, outer_offset
from planner.backends.ozaki.methods import Method
from planner.model.problem import Operand
from schedulers.stairs import is_within

_Span = tuple[int, int]  # a start and a length


def _spans(size: int, step: int) -> list[_Span]:
    return [(start, min(step, size - start)) for start in range(0, max(size, 1), step)]


def _cut(side: Side, entries: _Span, rows: _Span, exponents: int) -> Side:
    source, records = side.source, side.records
    address = source.address + entries[0] * source.entry_step + rows[0] * source.row_step
    first = records.address + entries[0] * records.entry_step + 4 * rows[0]
    return Side(Source(address, entries[1], rows[1], *source[3:]), Records(first, *records[1:]), exponents)


class _Panel:
    """The planes of a block of one operand. They are made again only when the block changes."""

    def __init__(
        self, method: Method, address: int, rows: int, block: Extent, is_b: bool, stream: int
    ) -> None:
        self._method, self._address, self._is_b, self._stream = method, address, is_b, stream
        self._exponents = address + block.entries * rows * block.k * method.footprint.planes
        self._held: tuple[Side, _Span] | None = None
        self._kept: Planes | None = None

    def select(self, whole: Side, kept: Planes | None, entries: _Span, rows: _Span) -> Side:
        """Turn to these rows. `kept` holds the planes of all of `whole`, if it was prepared."""
        if kept:
            entry = entries[0] if whole.source.entries > 1 else 0
            kept = kept._replace(address=kept.address + entry * kept.entry_step + rows[0] * kept.row_step)
        self._kept = kept
        self._side = _cut(whole, entries, rows, self._exponents)
        return self._side

    def planes(self, terms: _Span) -> Planes:
        if self._kept:
            return self._kept._replace(address=self._kept.address + terms[0])
        side, source = self._side, self._side.source
        planes = self._method.planes(self._address, padded(source.rows), padded(terms[1]))
        if self._held != (side, terms):
            if self._held is None or self._held[0] != side:
                self._method.scale(side, self._stream)
            part = Source(source.address + terms[0] * source.k_step, *source[1:3], terms[1], *source[4:])
            self._method.split(Side(part, *side[1:]), planes, self._is_b, self._stream)
            self._held = side, terms
        return planes


def _array(operand: Operand | None, address: int, index: tuple[int, ...]) -> Array:
    if operand is None:
        return Array(address)
    return Array(address + outer_offset(operand, index), Strides(*operand.strides[-3:]))


def walk(
    job: Job,
    method: Method,
    addresses: tuple[int, ...],
    records: tuple[int, int],
    kept: tuple[list[Planes] | None, list[Planes] | None],
    workspace: int,
    target: Any,
    stream: int,
) -> None:
    """`addresses` are those of the job's operands. `kept` has a prepared operand's planes for each slot."""
    problem, whole = job.problem, job.whole
    # One stride cannot walk a batch's planes while it stands still on the planes that an operand keeps.
    shared = any(
        planes and rows.source.entries == 1 for planes, rows in zip(kept, (job.a, job.b), strict=True)
    )
    block = job.block(method.footprint, batched=not shared)
    regions, moduli = regions_of(block, method.footprint), workspace + job.blocks_at
    halves_at = [
        moduli + regions.moduli + regions.a + half * (regions.b + regions.products)
        for half in range(whole.halves)
    ]
    a_panel = _Panel(method, moduli + regions.moduli, block.m, block, False, stream)
    b_panels = [_Panel(method, address, block.n, block, True, stream) for address in halves_at]
    entry_spans, m_spans, n_spans, k_spans = map(_spans, whole[:4], block[:4])
    steps = [2 if problem.gate == "interleaved" and name in RESULT_SHAPED else 1 for name in OPERANDS]
    begun = False

    for index in product(*map(range, problem.batch[:-1])):
        a_whole, b_whole = (
            job.a.side(addresses[0], records[0], index),
            job.b.side(addresses[1], records[1], index),
        )
        a_kept = kept[0][job.a.slot(index)] if kept[0] else None
        b_kept = kept[1][job.b.slot(index)] if kept[1] else None
        for entries, rows, columns in product(entry_spans, m_spans, n_spans):
            if problem.triangle and not is_within(problem.triangle, rows[0], columns[0]):
                continue
            triangle = problem.triangle if rows[0] == columns[0] else None
            is_split_once = problem.symmetric and rows == columns and method.splits_alike
            m, n = padded(rows[1]), padded(columns[1])
            a = a_panel.select(a_whole, a_kept, entries, rows)
            halves = [
                Half(
                    panel.select(b_whole, b_kept, entries, (columns[0] + half * whole.n, columns[1])),
                    method.products(halves_at[half] + regions.b, m, n),
                    half * whole.n,
                )
                for half, panel in enumerate(b_panels)
            ]
            for terms, (half, panel) in product(k_spans, zip(halves, b_panels, strict=True)):
                planes = a_panel.planes(terms), (a_panel if is_split_once else panel).planes(terms)
                if not begun:  # Only now, as the GPU has been idle since the read-back.
                    method.begin(moduli, block.entries, stream)
                    begun = True
                extent = Extent(entries[1], m, n, padded(terms[1]), triangle=triangle)
                method.multiply(extent, *planes, half.products, terms[0] > 0, moduli, stream)
            corners = [(*index, entries[0], rows[0], columns[0] // step) for step in steps]
            arrays = Arrays(*map(_array, problem.operands, addresses, corners))
            method.finish(
                Block(entries[1], a, halves[0], halves[-1], arrays, rows[0] - columns[0]), target, stream
            )
