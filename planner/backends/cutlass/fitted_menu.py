"""The fitted kernels, and the ways in which each could cut a product, all weighed in one pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, Final, NamedTuple

import numpy as np

from dsl_kernels.hopper.config import LINE_BYTES, MOST_IN_A_CLUSTER, HopperConfig
from dsl_kernels.spec import GemmSpec
from planner.backends import constants
from planner.backends.cutlass.fitted_timing import Tiles, sides_of, work_of
from planner.backends.cutlass.fitting import count_slots
from planner.backends.cutlass.hopper import HOPPER
from planner.backends.cutlass.lowering import kind_of
from planner.backends.cutlass.routes import Choice
from planner.model.devices import Device
from planner.model.integers import ceil_div
from planner.model.problem import Problem

_STEP: Final = 8
_LEAST_STAGES_IN_A_PART: Final = 4
_MOST_STREAMED: Final = 4  # One block reads them all, in turn.


def _kernel(swapped: bool, m: int, n: int, pingpong: bool, cluster_m: int, cluster_n: int) -> Choice:
    return Choice(HOPPER, HopperConfig(m, n, cluster_m, cluster_n, _STEP, pingpong=pingpong), swapped)


# A cluster shares the weights: the SMs of a group already share what they all read at once.
KERNELS: Final = (
    _kernel(True, 128, 192, True, 1, 2),
    _kernel(True, 64, 256, True, 1, 1),
    _kernel(True, 192, 128, True, 1, 2),
    _kernel(True, 128, 256, False, 1, 1),
    _kernel(True, 64, 256, True, 1, 2),
    _kernel(True, 128, 256, False, 1, 2),
    _kernel(False, 128, 256, False, 2, 1),
)


class _Way(NamedTuple):
    """How to find a number of pieces: `more` than the least, or than fill the fewest waves."""

    fills: Any
    more: Any
    teams: Any = 1
    streams: Any = False


_WAYS: Final = (
    *(_Way(False, more, streams=streams) for more in range(3) for streams in (False, True)),
    *(_Way(True, more) for more in range(2)),
    *(_Way(fills, 0, teams) for teams in (2, 3, 4, 6) for fills in (False, True)),
)


def fitted_choices(
    problem: Problem, device: Device, may_split: bool, menu: tuple[Choice, ...] = KERNELS
) -> Iterator[Choice]:
    """All that are legal, the fastest first. Each is made only when it is asked for."""
    if not count_slots(device.sms, MOST_IN_A_CLUSTER - 2):
        return
    kernels, t, way = _table(
        kind_of(problem, menu[0].family, True), kind_of(problem, menu[0].family, False), may_split, menu
    )
    if not kernels:
        return
    (m, n), cluster = sides_of(problem, t.swapped), t.cluster_m * t.cluster_n
    stages = ceil_div(problem.k * problem.a.itemsize, LINE_BYTES)
    row_tiles = problem.batch[-1] * np.ceil(m / (t.rows * t.cluster_m))
    slots, least = count_slots(device.sms, cluster * way.teams), np.ceil(n / (t.columns * t.cluster_n))
    filling = (np.ceil(row_tiles * least / slots) + way.more) * slots // row_tiles
    pieces = np.minimum(np.where(way.fills, filling, least + way.more), np.ceil(n / (_STEP * t.cluster_n)))
    tiles, most = row_tiles * pieces, stages // _LEAST_STAGES_IN_A_PART
    streamed = (
        np.minimum(slots // ((tiles - 1) % slots + 1), max(min(most, _MOST_STREAMED), 1)) ** way.streams
    )
    is_legal = (way.teams == 1) | ((tiles <= slots) & (way.teams <= most))
    times = work_of(problem, device, t, pieces, way.teams, streamed).microseconds(constants.FITTED)

    seen = set()
    for place in np.argsort(np.where(is_legal, times, np.inf), kind="stable")[: is_legal.sum()].tolist():
        kernel, teams = kernels[place], int(way.teams[place])
        cut = int(teams * streamed[place]), int(pieces[place]), teams > 1
        if (choice := Choice(kernel.family, kernel.config, kernel.swapped, *cut)) not in seen:
            seen.add(choice)
            yield choice


@lru_cache(maxsize=256)
def _table(
    swapped: GemmSpec, plain: GemmSpec, may_split: bool, menu: tuple[Choice, ...]
) -> tuple[list[Choice], Tiles, _Way]:
    """An entry for each legal kernel and way. No size enters here."""
    entries = []
    for kernel in menu:
        spec = HOPPER.finished(replace(swapped if kernel.swapped else plain, config=kernel.config))
        if isinstance(spec, GemmSpec) and spec.out.aligned:
            tiles = Tiles.of(spec)
            entries += [(kernel, tiles, way) for way in _WAYS if _suits(way, kernel, may_split)]
    sides = np.array([entry[1] for entry in entries], float).reshape(-1, len(Tiles._fields))
    ways = np.array([entry[2] for entry in entries], float).reshape(-1, len(_Way._fields))
    return [entry[0] for entry in entries], Tiles(*sides.T.copy()), _Way(*ways.T.copy())


def _suits(way: _Way, kernel: Choice, may_split: bool) -> bool:
    if way.streams:  # Only swapped do the tiles, and so the last wave, stay the same over a bucket of rows.
        return may_split and kernel.swapped
    return way.teams == 1 or (may_split and way.teams * kernel.config.cluster <= MOST_IN_A_CLUSTER)
