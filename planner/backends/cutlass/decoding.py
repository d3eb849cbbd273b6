"""The `cutlass` backend for quantised operands on any GPU: the portable kernel decodes, or a pass expands."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Final

from dsl_kernels.portable.coded import multiplied
from planner.backends.base import Candidate, innermost_batch, refusal_of
from planner.backends.cutlass import BACKEND, CutlassBackend
from planner.backends.cutlass import decoding_menu as menu
from planner.backends.cutlass.choices import can_split
from planner.backends.cutlass.routes import Choice, Route, count_tiles
from planner.backends.expanding import expanding
from planner.model.devices import Device
from planner.model.integers import ceil_div
from planner.model.problem import Problem

_EXPANDING: Final = expanding(BACKEND)
_BOUND: Final = (
    ", plus 2^-21 (|A||B|) from scales, while they and the unscaled sums lie in float32's normal range"
)
_LEAST_STAGES_IN_A_SPLIT: Final = 3


class DecodingBackend(CutlassBackend):
    """Under batch_invariant, what it can decode is never expanded, as that gives other bits."""

    operands = _EXPANDING.operands

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if self._own(problem, device):
            return None
        if problem["index"] and problem.batch_invariant and menu.is_decodable(problem, device):
            return "it decodes only beside rows that were gathered first"
        return _EXPANDING.refusal(problem, device)

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        own = self._own(problem, device)
        if own and (problem.batch_invariant or refusal_of(_EXPANDING, problem, device)):
            return own
        return own + _EXPANDING.estimate(problem, device)

    likely = estimate

    def _own(self, problem: Problem, device: Device) -> list[Candidate]:
        inner = innermost_batch(problem)
        choices = [
            replace(whole, splits=splits)
            for whole in _tilings(inner, device)
            for splits in _splits(inner, device, whole)
        ]
        return self.legal(choices, problem, device)

    def labelled(self, config: str, problem: Problem, device: Device) -> list[Candidate]:
        if not menu.has_label(config):
            return _EXPANDING.labelled(config, problem, device)
        tile, _, count = config.partition(" split ")
        splits, inner = int(count) if count.isdecimal() else 1, innermost_batch(problem)
        choices = [
            replace(whole, splits=splits)
            for whole in _tilings(inner, device)
            if str(whole) == tile and 1 <= splits <= _most_splits(inner, whole)
        ]
        return self.legal(choices, problem, device)

    def lowered(self, problem: Problem, device: Device, choice: Choice) -> Route:
        return replace(super().lowered(problem, device, choice), scales=menu.parts_of(problem))

    def candidate(self, problem: Problem, device: Device, route: Route) -> Candidate:
        plain, dtype = super().candidate(problem, device, route), multiplied(problem.a.dtype, problem.b.dtype)
        guarantee = replace(plain.guarantee, multiply=dtype, bound=plain.guarantee.bound + _BOUND)
        return replace(plain, guarantee=guarantee)

    def alike(self, candidate: Candidate) -> Iterator[Candidate]:
        problem, device, splits = candidate.problem, candidate.device, candidate.detail.choice.splits
        others = [replace(whole, splits=splits) for whole in _tilings(innermost_batch(problem), device)]
        for other in self.legal(others, problem, device):
            # Parts are whole stages, so they end elsewhere in a tile of another depth.
            if splits == 1 or other.detail.choice.config.k == candidate.detail.choice.config.k:
                yield other


def _tilings(problem: Problem, device: Device) -> list[Choice]:
    return menu.tilings(problem) if menu.is_decodable(problem, device) and not problem["index"] else []


def _most_splits(problem: Problem, whole: Any) -> int:
    return ceil_div(problem.k, whole.config.k) if can_split(problem) else 1


def _splits(problem: Problem, device: Device, whole: Choice) -> set[int]:
    """One part of K, and as many as give every SM one block, or all that it can hold."""
    config, tiles = whole.config, count_tiles(problem, whole)
    most = _most_splits(problem, whole) // _LEAST_STAGES_IN_A_SPLIT
    rooms = 0, device.sms, device.sms * config.blocks_per_sm(problem.a.dtype, device.shared_memory)
    return {max(1, min(room // tiles, most)) for room in rooms}


DECODING: Final = DecodingBackend()
