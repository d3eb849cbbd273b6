"""Times contenders in turns, so that all meet the same clocks, power limit and cache state."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.bench.cases import Call, Contender, Outcome
from planner.bench.toolkit import Toolkit

TURN_SECONDS = 1e-3  # long enough that the few microseconds of a graph launch do not show
MOST_CALLS_IN_A_TURN = 512
FEWEST_ROUNDS = 5
MOST_COPIES = 64


class _Turn(NamedTuple):
    run: Call
    calls: int
    seconds: float  # a first estimate


def copies_beyond_l2(input_bytes: float, l2_bytes: int) -> int:
    """How many copies of the inputs to rotate over, so that no call finds its own in L2."""
    return max(1, min(MOST_COPIES, math.ceil(3 * l2_bytes / max(input_bytes, 1))))


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"[:300]


def race(toolkit: Toolkit, contenders: Sequence[Contender], seconds: float = 0.1) -> list[Outcome]:
    """Check each contender, then time those that pass, for about `seconds` each."""
    outcomes: dict[int, Outcome] = {}
    turns: dict[int, _Turn] = {}
    for place, contender in enumerate(contenders):
        try:
            if contender.check is not None:
                contender.check()
            turns[place] = _prepare(toolkit, contender)
        except Exception as error:
            outcomes[place] = Outcome(contender.name, contender.variant, error=describe(error))
    for place, times in _take_turns(toolkit, turns, seconds).items():
        low, median, high = map(float, np.percentile(times, [25, 50, 75]))
        contender = contenders[place]
        outcomes[place] = Outcome(contender.name, contender.variant, median, (high - low) / median)
    return [outcomes[place] for place in range(len(contenders))]


def _prepare(toolkit: Toolkit, contender: Contender) -> _Turn:
    def turn(laps: int) -> _Turn:
        def work() -> None:
            for call in list(contender.calls) * laps:
                call()

        run = toolkit.capture(work) if contender.graph else work
        run()  # the first replay uploads the graph
        start = toolkit.mark()
        run()
        return _Turn(run, laps * len(contender.calls), toolkit.seconds_between(start, toolkit.mark()))

    if contender.check is None:
        contender.calls[0]()  # loads kernels and makes handles, which a capture may not do
    lap = turn(1)
    laps = min(math.ceil(TURN_SECONDS / lap.seconds), MOST_CALLS_IN_A_TURN // lap.calls)
    return turn(laps) if laps > 1 else lap


def _take_turns(toolkit: Toolkit, turns: dict[int, _Turn], seconds: float) -> dict[int, list[float]]:
    """The time of one call, for each contender and round."""
    if not turns:
        return {}
    rounds = max(FEWEST_ROUNDS, round(seconds * len(turns) / sum(turn.seconds for turn in turns.values())))
    warm_rounds = max(1, rounds // 10)
    # A turn inherits the heat of the one before it, so every round has an order of its own.
    shuffler = random.Random(0)
    order = [place for _ in range(warm_rounds + rounds) for place in shuffler.sample(list(turns), len(turns))]
    marks = [toolkit.mark()]
    for place in order:
        turns[place].run()
        marks.append(toolkit.mark())
    times: dict[int, list[float]] = {place: [] for place in turns}
    for place, start, stop in zip(order, marks, marks[1:], strict=False):
        times[place].append(toolkit.seconds_between(start, stop) / turns[place].calls)
    return {place: samples[warm_rounds:] for place, samples in times.items()}
