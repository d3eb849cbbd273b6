"""One call, on a GPU or on the host: measure the operands, choose the count, multiply."""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from dsl_kernels import jit
from dsl_kernels.ozaki.constants import Overlap, Summary
from dsl_kernels.ozaki.specs import Planes
from planner.backends import host
from planner.backends.base import WORKSPACE_ALIGNMENT, Runner
from planner.backends.ozaki import reference, rule, statistics
from planner.backends.ozaki.job import CHECK_BYTES, OVERLAP_AT, SUMMARY_BYTES, Job, Rows
from planner.backends.ozaki.kept import Loan, Store
from planner.backends.ozaki.methods import (
    Magnitudes,
    Method,
    Residues,
    abreast,
    launcher,
    method_of,
    statistics_kernel,
    whole_planes,
)
from planner.backends.ozaki.options import Scheme
from planner.backends.ozaki.rule import Choice
from planner.backends.ozaki.walk import walk
from planner.gpu import driver
from planner.model.errors import UnsupportedError
from planner.model.problem import Problem

_FIXED = "the caller"
_CAPTURED = "an automatic count reads the data back, which a graph capture forbids"
_STATISTICS_ABREAST = 5

_Pair = tuple[Store | None, Store | None]


def _refusal(choice: Choice) -> UnsupportedError:
    return UnsupportedError(
        f'backend "ozaki" cannot keep its promised accuracy: {choice.reason}. Use backend="auto", which '
        'takes native float64 then, or precision="normwise", or fix the count, as in Ozaki(moduli=16)'
    )


def host_runner(problem: Problem, schemes: tuple[Scheme, ...], automatic: bool) -> Runner:
    def multiply(scheme: Scheme, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return reference.product(scheme, a, statistics.measure(a)[0], b.T, statistics.measure(b.T)[0])

    def choose(a: np.ndarray, b: np.ndarray) -> Choice:
        """One count for the whole batch, as on a GPU."""

        def largest(fact: Callable[[np.ndarray, np.ndarray], Any]) -> Any:
            return reduce(np.maximum, (np.array(fact(a[at], b[at].T)) for at in np.ndindex(problem.batch)))

        def overlap(x: np.ndarray, y: np.ndarray) -> Overlap:
            return statistics.overlap(x, statistics.measure(x)[0], y, statistics.measure(y)[0])

        first, second = largest(lambda x, y: (statistics.measure(x)[1], statistics.measure(y)[1])).tolist()
        return rule.choose(
            schemes, Summary(*first), Summary(*second), problem.k, lambda: Overlap(*largest(overlap).tolist())
        )

    def run(a: int, b: int, *rest: Any) -> dict[str, Any]:
        views = problem.layout_of("a").view(a), problem.layout_of("b").view(b)
        choice = choose(*views) if automatic else Choice(schemes[0], _FIXED)
        if choice.scheme is None:
            raise _refusal(choice)
        host.runner(problem, partial(multiply, choice.scheme))(a, b, *rest)
        return rule.report(choice)

    return run


def native_runner(native: Runner) -> Runner:
    def run(*arguments: Any) -> dict[str, Any]:
        native(*arguments)
        return rule.report(Choice(None, "in so little scratch, blocks would be much slower"))

    return run


def _clear(address: int, size: int, stream: int) -> None:
    driver.checked(driver.api().cuMemsetD32Async(address, 0, size // 4, stream))


def _read_check(workspace: int, stream: int) -> tuple[Summary, Summary, Overlap]:
    found = bytearray(CHECK_BYTES)
    driver.checked(driver.api().cuMemcpyDtoHAsync(found, workspace, CHECK_BYTES, stream))
    driver.synchronize(stream)
    words, length = struct.unpack(f"{CHECK_BYTES // 4}i", found), len(Summary._fields)
    return Summary(*words[:length]), Summary(*words[length : 2 * length]), Overlap(*words[2 * length :])


class DeviceRunner:
    """A `Runner`. `native` takes the calls that no count can serve; without it they raise."""

    def __init__(self, job: Job, automatic: bool, native: Runner | None) -> None:
        self._job, self._automatic, self._native = job, automatic, native
        self._statistics = launcher(statistics_kernel(job), job.device)
        self._method: Callable[[Scheme], Method] = cache(
            partial(method_of, epilogue=job.epilogue, device=job.device)
        )
        self._magnitudes = Magnitudes(job.is_complex, job.device)
        if not automatic:
            for kernel in self._method(job.schemes[0]).kernels(job):
                jit.load(kernel)

    def __call__(self, *arguments: Any) -> dict[str, Any]:
        return self._run((None, None), *arguments)

    def with_prepared(self, a: Store | None, b: Store | None) -> Runner:
        """The runner for a call whose operands are snapshots with these stores."""
        return partial(self._run, (a, b))

    def _run(self, prepared: _Pair, *arguments: Any) -> dict[str, Any]:
        if self._automatic and driver.is_capturing(arguments[-1]):
            choice = Choice(None, _CAPTURED)
        else:
            with Loan(arguments[-1]) as loan:
                choice = self._emulate(loan, prepared, *arguments)
        if choice.scheme is None:
            if self._native is None:
                raise _refusal(choice)
            self._native(*arguments)
        return rule.report(choice)

    def _emulate(self, loan: Loan, prepared: _Pair, *arguments: Any) -> Choice:
        """Multiply, unless no count will do."""
        job = self._job
        a, b, *others, _offsets, workspace, alpha, beta, stream = arguments
        if job.swapped:
            a, b, prepared = b, a, (prepared[1], prepared[0])
        addresses = (a, b, *others)
        if self._automatic:
            _clear(workspace, CHECK_BYTES, stream)
        of_a = self._records(0, loan, prepared[0], a, workspace, stream)
        if job.problem.symmetric:
            records = of_a, of_a
            driver.copy(workspace + SUMMARY_BYTES, workspace, SUMMARY_BYTES, stream)
        else:
            records = of_a, self._records(1, loan, prepared[1], b, workspace, stream)

        def overlap() -> Overlap:
            walk(
                job,
                self._magnitudes,
                addresses,
                records,
                (None, None),
                workspace,
                workspace + OVERLAP_AT,
                stream,
            )
            return _read_check(workspace, stream)[2]

        choice = Choice(job.schemes[0], _FIXED)
        if self._automatic:
            summaries = _read_check(workspace, stream)[:2]
            first, second = summaries[::-1] if job.swapped else summaries
            choice = rule.choose(job.schemes, first, second, job.problem.k, overlap if job.overlaps else None)
        if choice.scheme is not None:
            method = self._method(choice.scheme)
            # A gate's second half of b would begin within a tile of kept planes.
            kept = (
                _kept_planes(loan, prepared[0], method, job.a, a, records[0], stream),
                _kept_planes(
                    loan, None if job.problem.gated else prepared[1], method, job.b, b, records[1], stream
                ),
            )
            scalars = tuple(map(float, (alpha.real, alpha.imag, beta.real, beta.imag)))
            walk(job, method, addresses, records, kept, workspace, scalars, stream)
        return choice

    def _records(
        self, which: int, loan: Loan, prepared: Store | None, address: int, workspace: int, stream: int
    ) -> int:
        """Measure operand 0 or 1, and return the address of its records. Its summary is in the workspace."""
        job = self._job
        rows, summary = (job.a, job.b)[which], workspace + which * SUMMARY_BYTES

        def measure(records: int, summary: int) -> int:
            for index in rows.indices():
                source, slot, _ = rows.side(address, records, index)
                threads = abreast(source, _STATISTICS_ABREAST)
                self._statistics(source, slot, workspace + job.blocks_at, summary, threads, stream)
            return records

        def fill(memory: int) -> None:
            _clear(memory, SUMMARY_BYTES, stream)
            measure(memory + WORKSPACE_ALIGNMENT, memory)

        if prepared and (
            memory := loan.kept(prepared, "records", rows.key, WORKSPACE_ALIGNMENT + rows.record_bytes, fill)
        ):
            driver.copy(summary, memory, SUMMARY_BYTES, stream)
            return memory + WORKSPACE_ALIGNMENT
        return measure(workspace + job.records_at[which], summary)


def _kept_planes(
    loan: Loan, prepared: Store | None, method: Method, rows: Rows, address: int, records: int, stream: int
) -> list[Planes] | None:
    """A prepared operand's residues, for each slot."""
    if prepared is None or not isinstance(method, Residues):
        return None
    slot_bytes = whole_planes(method, rows.source, 0).entry_step * rows.source.entries

    def planes_at(memory: int) -> list[Planes]:
        return [whole_planes(method, rows.source, memory + slot * slot_bytes) for slot in range(rows.slots)]

    def fill(memory: int) -> None:
        for index, planes in zip(rows.indices(), planes_at(memory), strict=True):
            method.split(rows.side(address, records, index), planes, False, stream)

    memory = loan.kept(prepared, "residues", (rows.key, method.basis), rows.slots * slot_bytes, fill)
    return planes_at(memory) if memory else None
