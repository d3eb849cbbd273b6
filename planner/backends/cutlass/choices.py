"""The ways to run a problem that are worth weighing: kernel family, tile, operand order and split."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from math import ceil, isqrt
from typing import Final

from dsl_kernels.elements import COMPLEX, HALF, exact_integer_depth
from dsl_kernels.formula import ACTIVATIONS
from dsl_kernels.hopper.config import LINE_BYTES
from dsl_kernels.portable import coded
from planner.backends.cutlass import scaled_menu, unpacking_menu
from planner.backends.cutlass.fitted_menu import KERNELS, fitted_choices
from planner.backends.cutlass.hopper import HOPPER
from planner.backends.cutlass.portable import PORTABLE
from planner.backends.cutlass.routes import Choice, count_tiles
from planner.backends.cutlass.tiny import TINY
from planner.model.devices import Device
from planner.model.integers import ceil_div
from planner.model.problem import Form, Problem

_FITTED: Final = 6
_LEAST_FITTED_SIDE: Final = 512
_SHALLOW_K: Final = 1024
_WIDE_TILE: Final = 128
_FEW_WAVES: Final = 4
_LABEL: Final = re.compile(
    r"(?P<tile>.+?)(?: pieces (?P<pieces>[1-9]\d*))?"
    r"(?: (?P<how>split|cluster-k|stream-k) (?P<splits>[1-9]\d*))?"
)
_LEAST_STAGES_TO_SPLIT: Final = 12
_LEAST_STAGES_IN_A_SPLIT: Final = 4
_LEAST_STAGES_IN_A_LONG_SPLIT: Final = 32


def choices(problem: Problem, device: Device, most_fitted: int | None = _FITTED) -> Iterator[Choice]:
    """Some may prove illegal. Those of the portable kernel do only with an index.

    Of the many ways to fit tiles come the fastest few, or with None all.
    """
    yield from islice(_fitted(problem, device), most_fitted)
    yield from _fixed(problem, device)


def likely_choices(problem: Problem, device: Device) -> Iterator[Choice]:
    """Those that may win. A new size waits while they are weighed, so they are few."""
    if best := next(iter(_fitted(problem, device)), None):
        yield best
        if _is_best_fitted(problem) and not problem.symmetric:
            return
    yield from (choice for choice in _fixed(problem, device) if _suits_the_groups(problem, device, choice))


def _fixed(problem: Problem, device: Device) -> Iterator[Choice]:
    least = least_splits(problem)
    for whole, divisible in _tilings(problem, device):
        if whole.config.cluster <= device.sms:
            counts = _splits(problem, device, whole) if divisible and can_split(problem) else ()
            for splits in (least, *(count for count in counts if count > least)):
                yield replace(whole, splits=splits) if splits > 1 else whole


def with_splits(splits: int, problem: Problem, device: Device) -> Iterable[Choice]:
    """For each kernel, a choice that cuts the sum of every tile into this many parts."""
    spare = (replace(kernel, splits=splits, pieces=1, in_cluster=splits > 1) for kernel in KERNELS)
    found: dict[Hashable, Choice] = {}
    for choice in chain(choices(problem, device, None), spare if _may_fit(problem, device) else ()):
        if choice.splits == splits and not choice.streams:
            found.setdefault((choice.config, choice.swapped), choice)
    return found.values()


def labelled(words: str, problem: Problem, device: Device) -> Iterator[Choice]:
    """The choice that reads like this, however slow, if the menu has it for such problems at some size."""
    if not (label := _LABEL.fullmatch(words)):
        return
    tile, splits, least = label["tile"], int(label["splits"] or 1), least_splits(problem)
    if label["pieces"]:
        yield from fitted_with_label(words, problem, KERNELS if _may_fit(problem, device) else ())
        return
    for whole, divisible in _tilings(problem, device, any_size=True):
        most = _count_stages(problem) if divisible and can_split(problem) else least
        if str(whole) == tile and whole.config.cluster <= device.sms and least <= splits <= max(most, least):
            yield replace(whole, splits=splits)


def fitted_with_label(words: str, problem: Problem, kernels: Iterable[Choice]) -> Iterator[Choice]:
    if (label := _LABEL.fullmatch(words)) and label["pieces"]:
        cut = int(label["splits"] or 1), int(label["pieces"]), label["how"] == "cluster-k"
        if cut[0] == 1 or can_split(problem):
            yield from (
                Choice(k.family, k.config, k.swapped, *cut) for k in kernels if str(k) == label["tile"]
            )


def is_on_the_menu(words: str) -> bool:
    """Whether some problem has a choice that reads like this."""
    configs = HOPPER.configs() | PORTABLE.configs() | TINY.configs() | set(coded.TILES)
    configs |= {
        k.config for k in (*KERNELS, *scaled_menu.EVERY_TILE, *unpacking_menu.DENSE, *unpacking_menu.RAGGED)
    }
    label = _LABEL.fullmatch(words)
    return label is not None and label["tile"].removesuffix(" swapped") in map(str, configs)


def _may_fit(problem: Problem, device: Device) -> bool:
    return (
        problem.form is Form.DENSE
        and problem.k > 0
        and not problem.triangle
        and problem.a.dtype in HALF
        and HOPPER.serves(problem, device)
    )


def _fitted(problem: Problem, device: Device) -> Iterable[Choice]:
    return fitted_choices(problem, device, can_split(problem)) if _may_fit(problem, device) else ()


def _is_best_fitted(problem: Problem) -> bool:
    """Other tiles win only on small or shallow products, long epilogues, or many parts of K."""
    is_large = problem.k > _SHALLOW_K and max(problem.m, problem.n) >= _LEAST_FITTED_SIDE
    is_light = ACTIVATIONS[problem.activation].selects and not problem["c"]
    return problem.batch[-1] == 1 and is_large and is_light


def _suits_the_groups(problem: Problem, device: Device, choice: Choice) -> bool:
    """A ragged tile should leave little room unused, and hold most groups whole unless SMs would idle."""
    if problem.form is not Form.RAGGED_ROWS or problem["index"] or choice.family is not HOPPER:
        return True
    rows, width = problem.m / problem.groups, choice.config.n
    is_needed = count_tiles(problem, choice) <= _FEW_WAVES * device.sms
    return (width >= min(rows, _WIDE_TILE) or is_needed) and width <= max(4 * rows, 32)


def can_split(problem: Problem) -> bool:
    """Whether K may be split for speed, which changes the order of a sum with the number of rows."""
    return has_split_form(problem) and not problem.batch_invariant


def has_split_form(problem: Problem) -> bool:
    return problem.form in (Form.DENSE, Form.RAGGED_SUM)


def least_splits(problem: Problem) -> int:
    """The parts that an integer sum needs, so that none can overflow int32."""
    if problem.accumulator != "int32" or problem.k <= (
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
