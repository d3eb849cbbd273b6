"""A recorded call, ready to be queued again on other arrays: its results, one scratch and its launches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from dsl_kernels import jit
from dsl_kernels.elements import ITEMSIZE
from planner.arrays.stand_ins import Recording, StandIn, Unrecordable, located
from planner.backends.base import WORKSPACE_ALIGNMENT, with_arguments
from planner.gpu import driver, faults
from planner.model.integers import round_up
from planner.model.layouts import FULL_ALIGNMENT
from planner.model.symbols import Trace, example
from planner.running.bounded import Bounded

# A call that needs more keeps the GPU busy for longer than the host, and is better off freeing as it goes.
MOST_SCRATCH: Final = 128 << 20
CALLS_BETWEEN_TRIES: Final = 256  # An obstacle may pass, as when a product's best kernel has been built.

# The launches for a replay and its addresses, which repeat in a loop as allocators reuse their blocks.
_bound: Bounded[list[Callable[[int], Any]]] = Bounded(2048)

_Places = dict[int, tuple[int, Any]]  # for each block, which of a replay's addresses it follows, and how far


def _blocks_in(values: tuple[Any, ...]) -> Iterator[int]:
    for value in values:
        if isinstance(value, tuple):
            yield from _blocks_in(value)
        elif place := located(value):
            yield place[0]


def _packed(recording: Recording, taken: _Places) -> tuple[dict[int, Any], Any]:
    """Where the other blocks start in the scratch, and its size. Each lives from first use to last.

    The recorded sizes settle which lies above which, and that order keeps them apart at any other sizes.
    """
    lives: dict[int, tuple[int, int]] = {}
    for step, launch in enumerate(recording.launches):
        for block in _blocks_in(launch.arguments):
            if block not in taken:
                lives[block] = lives.get(block, (step,))[0], step
    sizes = {block: round_up(recording.sizes[block], WORKSPACE_ALIGNMENT) for block in lives}

    def meeting(block: int, others: dict[int, Any]) -> list[Any]:
        first, last = lives[block]
        return [x for other, x in others.items() if lives[other][0] <= last and first <= lives[other][1]]

    spans: dict[int, tuple[int, int]] = {}
    for block in sorted(lives, key=lambda block: -example(sizes[block])):
        start, size = 0, example(sizes[block])
        for low, high in sorted(meeting(block, spans)):
            if low < start + size:
                start = max(start, high)
        spans[block] = start, start + size

    def highest(ends: list[Any]) -> Any:
        return recording.trace.call(max, *ends) if len(ends) > 1 else ends[0] if ends else 0

    starts: dict[int, Any] = {}
    ends: dict[int, Any] = {}
    for block in sorted(spans, key=spans.__getitem__):
        starts[block] = highest(meeting(block, ends))
        ends[block] = starts[block] + sizes[block]
    return starts, highest(list(ends.values()))


def _filled(value: Any, places: _Places, trace: Trace) -> str:
    """An expression for an argument, with a replay's addresses in place of the stand-ins'."""
    if isinstance(value, tuple) and any(True for _ in _blocks_in(value)):
        return f"({', '.join(_filled(each, places, trace) for each in value)},)"
    if place := located(value):
        base, start = places[place[0]]
        return f"addresses[{base}] + {trace.text(start + place[1])}"
    return trace.text(value)


class Program:
    """A recorded call, for all the lengths of its arrays at which its code would go the same way."""

    def __init__(self, recording: Recording, inputs: list[StandIn], returned: Any) -> None:
        self.library, self.device, trace = recording.real, recording.device, recording.trace
        self.fault_word = faults.reports_of(recording.device).word
        # A kernel's own launch gives a new thread its context, and the driver's calls do not.
        self.needs_no_context = all(launch.is_packed for launch in recording.launches)
        self.is_only_gpu = driver.gpu_count() == 1
        places = {block: (block, -(array.address % FULL_ALIGNMENT)) for block, array in enumerate(inputs)}
        is_single = isinstance(returned, StandIn)
        self.gathered = None if is_single else getattr(returned, "_make", type(returned))
        results: list[Any] = []
        self.transposed = []  # the places of the results that are handed back so
        for result in [returned] if is_single else returned:
            if not is_single and result.ndim > 1 and not result.flags.c_contiguous:
                self.transposed.append(len(results))
                result = result.mT
            block, offset = located(result.address) or (0, 0)
            is_whole = not offset and result.size * ITEMSIZE[result.dtype] == recording.sizes[block]
            if block in places or not (is_whole and result.flags.c_contiguous):
                raise Unrecordable("a result that is not a new, packed array")
            places[block] = len(places), 0
            results.append((result.shape, result.dtype))
        starts, size = _packed(recording, places)
        places |= {block: (len(places), start) for block, start in starts.items()}
        launches = []
        for function, arguments, is_packed in recording.launches:
            fields = ", ".join(_filled(each, places, trace) for each in arguments)
            fields = f"{trace.text(jit.constant)}(({fields},))" if is_packed else fields
            launches.append(
                f"{trace.text(partial if is_packed else with_arguments)}({trace.text(function)}, {fields})"
            )
        self.at = trace.function(
            f"{trace.text(tuple(results))}, {trace.text(size)}, lambda addresses: [{', '.join(launches)}]"
        )


class Replay:
    """A program at one set of lengths. Holds no arrays, and may run from many threads at once."""

    __slots__ = ("_allocations", "_launches", "_program", "_rests", "_results")

    def __init__(self, program: Program, results: Any, scratch: int, launches: Callable[..., Any]) -> None:
        self._program, self._results, self._launches = program, len(results), launches
        self._allocations = (*results, ((scratch,), "uint8")) if scratch else results
        self._rests = 0

    def run(self, addresses: list[int]) -> Any:
        """Takes the inputs' addresses. Returns None, with nothing queued, if the call needs more care."""
        program = self._program
        if self._rests > 0:
            self._rests -= 1
            return None
        if program.fault_word[0] or faults.checks_requested():
            return None
        if program.needs_no_context and (
            program.is_only_gpu or program.library.current_device() == program.device
        ):
            return self._queue(program, addresses)
        with driver.on_device(program.device):
            return self._queue(program, addresses)

    def _queue(self, program: Program, addresses: list[int]) -> Any:
        library, device, made = program.library, program.device, []
        try:
            for shape, dtype in self._allocations:
                made.append(array := library.empty(shape, dtype, device))
                addresses.append(library.address(array))
        except library.out_of_memory:
            self._rests = CALLS_BETWEEN_TRIES  # A failed allocation is slow.
            return None
        key, stream = (self, *addresses), library.current_stream(device)
        for launch in _bound.get(key) or _bound.put(key, self._bind(addresses)):
            launch(stream)
        if program.gathered is None:
            return made[0]
        for at in program.transposed:
            made[at] = made[at].mT
        return program.gathered(made[: self._results])

    def _bind(self, addresses: list[int]) -> list[Callable[[int], Any]]:
        return self._launches(addresses)


@dataclass(slots=True)
class Repeats:
    """What is known of the calls with one key, which may leave out the arrays' lengths."""

    calls: int = 0  # that took the ordinary path
    replay: Replay | None = None
    programs: tuple[Program, ...] = ()  # for a key without lengths; the newest first

    def fitted(self, lengths: list[int]) -> tuple[bool, Replay | None]:
        """Whether a program covers these lengths, and its replay unless that needs too much scratch."""
        for program in self.programs:
            if found := program.at(*lengths):
                return True, Replay(program, *found) if found[1] <= MOST_SCRATCH else None
        return False, None
