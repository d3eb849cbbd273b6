"""Checks and times candidates, on a stream and on data of their own."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Final

from planner import arrays
from planner.backends.base import Candidate
from planner.backends.expanding import multiplying
from planner.gpu import driver
from planner.gpu.timing import Timer
from planner.model import devices
from planner.model.errors import PlannerError, UnsupportedError
from planner.model.problem import Problem
from planner.routing import records
from planner.routing.chooser import Choice, ranked
from planner.routing.explanation import headline
from planner.routing.records import Timing, logger
from planner.tuning.specimen import Specimen

_SHORTLIST: Final = 6
_SECONDS_EACH: Final = 0.05

_one_at_a_time = threading.Lock()


def tuned(choice: Choice, backend: Any, index: int | None) -> Choice:
    """The choice led by the fastest right candidate, which is also stored. `index` is the arrays' device."""
    candidates = shortlist(choice.candidates)
    problem, device = candidates[0].problem, candidates[0].device
    if devices.is_named(device):
        raise UnsupportedError(
            f"tune() times a real GPU, and the plan is for target={device.name!r}; leave that out"
        )
    index = driver.current_index() if index in (None, arrays.HOST_INDEX) else index
    assert index is not None
    _refuse_capture(index)
    if len(candidates) == 1:
        return choice
    # Expanding takes as long before each, and is never worth it beside a kernel that applies scales.
    products = [*map(multiplying, candidates)]
    timings = _timings([each for each in products if each.problem.formats] or products, index)
    record = records.record_of(problem, device, backend, headline(problem), timings)
    records.save(record)
    return records.led_by(choice, record.timings[0])


def shortlist(everything: Sequence[Candidate]) -> list[Candidate]:
    """The GPU candidates worth timing: the best few by prediction, and each backend's best."""
    candidates = [candidate for candidate in ranked(everything) if candidate.device.is_gpu]
    leaders = {candidate.backend.name: candidate for candidate in reversed(candidates)}
    return [
        candidate
        for place, candidate in enumerate(candidates)
        if place < _SHORTLIST or candidate is leaders[candidate.backend.name]
    ]


def _timings(candidates: Sequence[Candidate], index: int) -> list[Timing]:
    """The times of those candidates whose result is right, on GPU `index`."""
    with _one_at_a_time, driver.on_device(index), driver.relaxed_capture(), Timer(_stream_of(index)) as timer:
        allocate = partial(_allocate, timer)
        specimen = Specimen(candidates[0].problem, candidates[0].device.l2_bytes, allocate, timer.stream)
        workspace = allocate(max(candidate.workspace for candidate in candidates))
        timer.callback(driver.synchronize, timer.stream)
        turns = {}
        for candidate in candidates:
            runner = candidate.backend.build(replace(candidate, problem=_saturating(candidate.problem)))
            calls = [
                partial(runner, *specimen.arguments(candidate, workspace, copy, timed=True))
                for copy in range(specimen.copies)
            ]
            specimen.spoil_result()
            runner(*specimen.arguments(candidate, workspace, 0))
            if specimen.result_is_right():
                # A capture would keep Ozaki from reading its check of the data back.
                captured = candidate.backend.name != "ozaki"
                turns[candidate.backend.name, candidate.config] = timer.turn(calls, captured)
            else:
                logger.warning("%s %s gave a wrong result", candidate.backend.name, candidate.config)
        if not turns:
            raise PlannerError("no candidate gave the right result, so none was tuned; please report this")
        return [Timing(*name, time.seconds) for name, time in timer.race(turns, _SECONDS_EACH).items()]


def _saturating(problem: Problem) -> Problem:
    """An overflow of made-up data is nobody's fault."""
    return replace(problem, must_fit=False, members=tuple(map(_saturating, problem.members)))


def _refuse_capture(index: int) -> None:
    libraries = {"cupy": arrays.get_cupy, "torch": arrays.get_torch}
    for name, library in libraries.items():
        in_use = name in sys.modules and (name != "torch" or sys.modules[name].cuda.is_initialized())
        if in_use and driver.is_capturing(library().current_stream(index)):
            raise UnsupportedError("tune() cannot time anything while a graph is captured; tune beforehand")


@cache
def _stream_of(index: int) -> int:
    """Never destroyed, since cuBLAS's handle remembers it. The GPU is current."""
    return driver.new_stream()


def _allocate(timer: Timer, size: int) -> int:
    cuda = driver.api()
    result = cuda.cuMemAlloc(max(size, 1))
    if result[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise UnsupportedError(
            f"tune() works on arrays of its own, and the GPU has no room for {size:,} more bytes; "
            "free cached memory, or use `gemm-planner tune` beforehand"
        )
    return int(timer.keep(result, cuda.cuMemFree))
