"""The ways to run a problem that are worth weighing: kernel family, tile, operand order and split."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from math import ceil, isqrt
from typing import Final

from dsl_kernels.elements import BYTE_INTEGERS, COMPLEX, exact_integer_depth
from dsl_kernels.hopper.config import LINE_BYTES
from planner.backends.cutlass.hopper import HOPPER
from planner.backends.cutlass.portable import PORTABLE
from planner.backends.cutlass.routes import Choice, count_tiles
from planner.backends.cutlass.tiny import TINY
from planner.model.devices import Device
from planner.model.integers import ceil_div
from planner.model.problem import Form, Problem

_LEAST_STAGES_TO_SPLIT: Final = 12
_LEAST_STAGES_IN_A_SPLIT: Final = 4
_LEAST_STAGES_IN_A_LONG_SPLIT: Final = 32


def choices(problem: Problem, device: Device) -> Iterator[Choice]:
    """Some may prove illegal. Those of the portable kernel do only with an index."""
    least = least_splits(problem)
    for whole, divisible in _tilings(problem, device):
        if whole.config.cluster <= device.sms:
            counts = _splits(problem, device, whole) if divisible and can_split(problem) else ()
            for splits in (least, *(count for count in counts if count > least)):
                yield replace(whole, splits=splits)


def labelled(words: str, problem: Problem, device: Device) -> Iterator[Choice]:
    """The choice that reads like this, however slow, if the menu has it for such problems at some size."""
    tile, _, parts = words.partition(" split ")
    splits, least = int(parts or 1), least_splits(problem)
    for whole, divisible in _tilings(problem, device, any_size=True):
        most = _count_stages(problem) if divisible and can_split(problem) else least
        if str(whole) == tile and whole.config.cluster <= device.sms and least <= splits <= max(most, least):
            yield replace(whole, splits=splits)


def is_on_the_menu(words: str) -> bool:
    """Whether some problem has a choice that reads like this."""
    tile = re.sub(r"( swapped)?( split \d+)?$", "", words)
    return tile in map(str, HOPPER.configs() | PORTABLE.configs() | TINY.configs())


def can_split(problem: Problem) -> bool:
    """Whether K may be split for speed, which changes the order of a sum with the number of rows."""
    return has_split_form(problem) and not problem.batch_invariant


def has_split_form(problem: Problem) -> bool:
    return problem.form in (Form.DENSE, Form.RAGGED_SUM)


def least_splits(problem: Problem) -> int:
    """The parts that an integer sum needs, so that none can overflow int32."""
    if problem.a.dtype not in BYTE_INTEGERS or problem.k <= (
        depth := exact_integer_depth(problem.a.dtype, problem.b.dtype)
    ):
        return 1
    return ceil(_count_stages(problem) / (depth // LINE_BYTES))


def _count_stages(problem: Problem) -> int:
    return ceil_div(problem.k * problem.a.itemsize, LINE_BYTES)


def _tilings(problem: Problem, device: Device, any_size: bool = False) -> Iterator[tuple[Choice, bool]]:
    """Each with whether to try splitting K."""
    yield from ((choice, False) for choice in TINY.tilings(problem, any_size))
    if problem.a.dtype in COMPLEX:
        return
    large, small = PORTABLE.tilings(problem)
    # Under batch_invariant one family serves a problem, so it must be one that takes every layout. The Hopper
    # kernel does, by copies, except in a list or with an empty sum.
    needs_portable = problem.batch_invariant and (problem.form is Form.LIST or problem.k == 0)
    if needs_portable or not HOPPER.serves(problem, device):
        yield from ((large, True), (small, True))
        return
    yield from HOPPER.tilings(problem, device, any_size)
    if problem.batch_invariant:
        return
    # Beside wgmma, the portable kernel wins by needing no copies. A list's members are never copied.
    yield small, False
    if problem.form is Form.LIST:
        yield large, False


def _splits(problem: Problem, device: Device, choice: Choice) -> list[int]:
    """Numbers of parts of K that put idle SMs to work."""
    slots, tiles = (
        device.sms * choice.family.resident(choice.config) // choice.config.cluster,
        count_tiles(problem, choice),
    )
    stages = _count_stages(problem) // problem.groups
    if stages < _LEAST_STAGES_TO_SPLIT:
        return []
    # To add a part takes about as long as to multiply a stage, so their sum is least near this many.
    balanced = isqrt(stages)
    if 2 * tiles <= slots:
        filling = min(slots // tiles, stages // _LEAST_STAGES_IN_A_SPLIT)
        return [balanced, min(filling, 3 * balanced)] if filling > 2 * balanced else [filling]
    # A deep product of a wave or two: enough parts that the last wave is nearly full.
    counts = range(1, min(4, stages // _LEAST_STAGES_IN_A_LONG_SPLIT) + 1)
    waves = {count: ceil(tiles * count / slots) / count + count / 20 for count in counts}
    return [min(waves, key=waves.__getitem__)] if waves and tiles < 2 * slots else []
