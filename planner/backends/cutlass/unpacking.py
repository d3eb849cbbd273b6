"""The `cutlass` backend for quantised operands. It adds the Hopper kernel's tiles for 4-bit weights."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, Final

from dsl_kernels.elements import ELEMENTS
from dsl_kernels.quantized.formats import E2M1, POWER_OF_TWO
from planner.backends.base import Candidate, innermost_batch, refusal_of
from planner.backends.cutlass import BACKEND, CutlassBackend, decoding_menu, scaled_menu
from planner.backends.cutlass import unpacking_menu as menu
from planner.backends.cutlass.choices import can_split, fitted_with_label
from planner.backends.cutlass.decoding import DECODING
from planner.backends.cutlass.routes import Choice, Route
from planner.backends.cutlass.scaled import SCALED
from planner.backends.cutlass.unpacking_timing import cuts
from planner.backends.expanding import expanding
from planner.model.devices import Device
from planner.model.problem import Form, Problem

_CUTS: Final = 3  # Of each kernel, the best few.
_ROWS_WORTH_EXPANDING: Final = 512


class UnpackingBackend(CutlassBackend):
    """Under batch_invariant, what it can unpack takes no other route, as that would give other bits."""

    operands = SCALED.operands

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if self._own(problem, device, 1):
            return None
        if problem["index"] and problem.batch_invariant and any(menu.tiles_for(problem, device)):
            return "it unpacks only beside rows that it can gather, or that were gathered first"
        return SCALED.refusal(problem, device)

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        own = self._own(problem, device, _CUTS)
        if own and (problem.batch_invariant or refusal_of(SCALED, problem, device)):
            return own
        return own + SCALED.estimate(problem, device)

    def likely(self, problem: Problem, device: Device) -> list[Candidate]:
        if not (own := self._own(problem, device, 1)):
            return SCALED.likely(problem, device)
        return own if problem.m <= _ROWS_WORTH_EXPANDING * problem.groups else []

    def _own(self, problem: Problem, device: Device, count: int) -> list[Candidate]:
        inner = innermost_batch(problem)
        choices = list(menu.tiles_for(inner, device))
        if inner.form is Form.DENSE:
            choices = [cut for tile in choices for cut in cuts(inner, device, tile, can_split(inner))[:count]]
        return self.legal(choices, problem, device)

    def labelled(self, config: str, problem: Problem, device: Device) -> list[Candidate]:
        if not menu.has_label(config):
            return SCALED.labelled(config, problem, device)
        tiles = list(menu.tiles_for(inner := innermost_batch(problem), device))
        if inner.form is Form.DENSE:
            return self.legal(fitted_with_label(config, inner, tiles), problem, device)
        return self.legal([tile for tile in tiles if str(tile) == config], problem, device)

    def lowered(self, problem: Problem, device: Device, choice: Choice) -> Route:
        return menu.with_parts(super().lowered(problem, device, choice), problem)

    def candidate(self, problem: Problem, device: Device, route: Route) -> Candidate:
        plain, dtype = super().candidate(problem, device, route), problem.a.dtype
        bound = plain.guarantee.bound + _added_bound(route.choice.config, dtype)
        notes = [
            f"copies {name} ({pack.nbytes} bytes), which prepare() spares" for name, pack in route.part_packs
        ]
        guarantee = replace(plain.guarantee, multiply=dtype, bound=bound)
        return replace(plain, guarantee=guarantee, notes=(*notes, *plain.notes))

    def order_of_sum(self, candidate: Candidate) -> Hashable:
        """Parts of K are whole stages."""
        order, choice = super().order_of_sum(candidate), candidate.detail.choice
        return order and (order, choice.splits > 1 and choice.config.depth)

    def alike(self, candidate: Candidate) -> Iterator[Candidate]:
        order = self.order_of_sum(candidate)
        for other in self._own(candidate.problem, candidate.device, _CUTS) if order else ():
            if self.order_of_sum(other) == order and other.workspace <= candidate.workspace:
                yield other


def _added_bound(config: Any, dtype: str) -> str:
    weights = config.weights
    if weights.promotes(dtype):
        return ", plus 2^-21 (|A||B|) from scales, while the scaled sums lie in float32's normal range"
    is_exact = weights.scale_dtype == POWER_OF_TWO or (weights.dtype == E2M1 and weights.scale_dtype != dtype)
    shares = [f"2^-{ELEMENTS[dtype].digits}"] * (not is_exact) + ["2^-21"] * bool(weights.factor)
    if not shares:
        return ""
    share = f"({' + '.join(shares)})" if len(shares) > 1 else shares[0]
    return f", plus {share} (|A||B|) from scales, while the scaled values lie in {dtype}'s range"


UNPACKING: Final = UnpackingBackend()


def for_quantised(backend: Any) -> Any:
    return UNPACKING if backend is BACKEND else expanding(backend)


def owner_of(config: str) -> CutlassBackend | None:
    """The backend whose own tiles have such a label, if they read quantised operands."""
    owners = (scaled_menu, SCALED), (menu, UNPACKING), (decoding_menu, DECODING)
    return next((backend for its_menu, backend in owners if its_menu.has_label(config)), None)
