"""The `cutlass` backend for quantised operands: the Hopper kernel applies fp8's scales, where it can."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import Any, Final

from dsl_kernels import jit
from dsl_kernels.elements import FP8
from dsl_kernels.hopper.config import MATH_GROUPS, config_of, layout_of
from planner.backends import constants
from planner.backends.base import Candidate, Runner, innermost_batch, over_outer_batches, refusal_of
from planner.backends.cost import overlapped
from planner.backends.cutlass import CutlassBackend, quantising
from planner.backends.cutlass import scaled_menu as menu
from planner.backends.cutlass.choices import can_split, fitted_with_label
from planner.backends.cutlass.decoding import DECODING
from planner.backends.cutlass.fitted_menu import fitted_choices
from planner.backends.cutlass.routes import Choice, Route, count_tiles
from planner.backends.cutlass.tiling import tiling_of
from planner.gpu import driver
from planner.model.devices import Device
from planner.model.problem import Form, Problem

_FITTED: Final = 6  # The best few, besides each kernel's best.
_BOUND: Final = ", plus 2^-21 (|A||B|) from scales, whose products must lie in float32's normal range"
# Shares of the arithmetic at its peak rate. The first two were timed; the others follow from instructions.
_SCALES: Final = 0.2
_COLUMN_SCALES: Final = 0.35  # More, where each column has its own.
_ELEMENT_SCALES: Final = 0.25  # Forming one for each element.
_WIDER_ARITHMETIC: Final = 0.65  # Half, which fp8 would save, and the longer lines of b.
_WIDENING_SECONDS: Final = 3e-11  # A warpgroup's, for each weight.
_SHARPNESS: Final = 4
_ROWS_WORTH_EXPANDING: Final = 1024


class ScaledBackend(CutlassBackend):
    operands = DECODING.operands

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if self._own(problem, device):
            return None
        if problem["index"] and menu.is_scalable(problem, device):
            return "it scales only rows that were gathered first"
        return DECODING.refusal(problem, device) if problem.formats else "it takes quantised operands"

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        own = self._own(problem, device)
        if own and (problem.batch_invariant or refusal_of(DECODING, problem, device)):
            return own
        return own + DECODING.estimate(problem, device)

    def likely(self, problem: Problem, device: Device) -> list[Candidate]:
        may_expand = menu.widens(problem) and problem.m > _ROWS_WORTH_EXPANDING * problem.groups
        return [] if may_expand else self._own(problem, device)

    def _own(self, problem: Problem, device: Device) -> list[Candidate]:
        products = _products(innermost_batch(problem), device)
        return self.legal(
            [each for product in products for each in _choices(product, device)], problem, device
        )

    def labelled(self, config: str, problem: Problem, device: Device) -> list[Candidate]:
        if not menu.has_label(config):
            return DECODING.labelled(config, problem, device)
        found = [each for each in self._own(problem, device) if each.config == config]
        if found or problem.form is not Form.DENSE:
            return found
        kernels = [each for product in _products(problem, device) for each in menu.menu_for(product).fitted]
        return self.legal(fitted_with_label(config, problem, kernels), problem, device)

    def lowered(self, problem: Problem, device: Device, choice: Choice) -> Route:
        product = quantising.quantised(problem) if _quantises(problem, choice) else problem
        route = super().lowered(menu.unscaled(product), device, choice)
        return replace(route, scales=menu.steps_of(product, choice.swapped))

    def candidate(self, problem: Problem, device: Device, route: Route) -> Candidate:
        product = quantising.quantised(problem) if _quantises(problem, route.choice) else problem
        plain = super().candidate(values := menu.unscaled(product), device, route)
        scaled = replace(
            plain,
            problem=problem,
            seconds=_seconds(plain.seconds, values, device, route) + quantising.in_epilogue(values, device),
            guarantee=replace(plain.guarantee, bound=plain.guarantee.bound + _BOUND),
        )
        return scaled if product is problem else quantising.before(scaled, problem)

    def kernels(self, candidate: Candidate) -> list[jit.Kernel]:
        own = super().kernels(candidate)
        return (
            [quantising.kernel(candidate.problem, candidate.device), *own]
            if _quantises(candidate.problem, candidate.detail.choice)
            else own
        )

    def build(self, candidate: Candidate) -> Runner:
        if not _quantises(candidate.problem, candidate.detail.choice):
            return super().build(candidate)
        problem = candidate.problem
        multiply = super().build(replace(candidate, problem=innermost_batch(problem)))
        return over_outer_batches(problem, _after_the_pass(candidate)(problem.m, multiply))

    def resizer(self, candidate: Candidate, steps: Mapping[str, int]) -> Callable[[int], Runner] | None:
        if not _quantises(candidate.problem, candidate.detail.choice):
            return super().resizer(candidate, steps)
        multiply, runner = (
            None if "a" in steps else super().resizer(candidate, steps),
            _after_the_pass(candidate),
        )
        return multiply and (lambda rows: runner(rows, multiply(rows)))

    def order_of_sum(self, candidate: Candidate) -> Hashable:
        order = super().order_of_sum(candidate)
        return order and (order, candidate.detail.choice.config.widens)

    def alike(self, candidate: Candidate) -> Iterator[Candidate]:
        order = self.order_of_sum(candidate)
        for other in self._own(candidate.problem, candidate.device) if order else ():
            if self.order_of_sum(other) == order and other.workspace <= candidate.workspace:
                yield other


def _products(problem: Problem, device: Device) -> list[Problem]:
    """What the GEMM kernel may multiply. Under batch_invariant there is only one."""
    products = [quantising.quantised(problem)] if quantising.may_quantise(problem) else []
    products += [problem] * (not (products and problem.batch_invariant))
    return [product for product in products if menu.is_scalable(product, device) and not product["index"]]


def _choices(product: Problem, device: Device) -> Iterator[Choice]:
    tiles, is_dense, seen = menu.menu_for(product), product.form is Form.DENSE, set()
    yield from (
        each for each in (tiles.fixed if is_dense else tiles.ragged) if each.config.cluster <= device.sms
    )
    fitted = (
        fitted_choices(menu.unscaled(product), device, can_split(product), tiles.fitted) if is_dense else ()
    )
    for place, choice in enumerate(fitted):
        if place < _FITTED or choice.config not in seen:
            seen.add(choice.config)
            yield choice


def _quantises(problem: Problem, choice: Any) -> bool:
    return quantising.may_quantise(problem) and not choice.config.widens


def _after_the_pass(candidate: Candidate) -> Callable[[int, Runner], Runner]:
    with driver.relaxed_capture():
        return quantising.runners(candidate.problem, candidate.device, candidate.detail.workspace()[1])


def _seconds(unscaled: float, values: Problem, device: Device, route: Route) -> float:
    """With what the family's own model leaves out."""
    config, scales = config_of(route.spec), layout_of(route.spec).scales
    rows, columns = (name in scales and scales[name].span == 1 for name in "ab")
    share = _SCALES + columns * (_COLUMN_SCALES + rows * _ELEMENT_SCALES)
    share += route.spec.fitted * constants.HOPPER.fp8_mma_factor
    arithmetic = values.flops / device.peak(values.a.dtype)
    if route.spec.b.dtype in FP8:
        return unscaled + share * arithmetic
    # A warpgroup converts and multiplies in turn, so only the other one can hide that.
    tiles = count_tiles(values, route.choice) if route.spec.fitted else tiling_of(values, route.choice).tiles
    blocks, splits = tiles * config.cluster * prod(values.batch[:-1]), route.geometry.splits
    converting = max(blocks / device.sms, 1 / splits) * config.m * values.k * _WIDENING_SECONDS
    in_turn = (arithmetic + converting) / (1 if config.pingpong else MATH_GROUPS)
    return overlapped(_SHARPNESS, unscaled + _WIDER_ARITHMETIC * arithmetic, in_turn)


SCALED: Final = ScaledBackend()
