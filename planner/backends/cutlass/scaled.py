"""The `cutlass` backend for quantised operands: the Hopper kernel applies fp8's scales, or a pass expands."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Final

from dsl_kernels import jit
from dsl_kernels.hopper.config import MMA_ROWS, config_of, layout_of
from planner.backends import constants
from planner.backends.base import Candidate, Runner, innermost_batch, over_outer_batches, refusal_of
from planner.backends.cutlass import BACKEND, CutlassBackend, quantising
from planner.backends.cutlass import scaled_menu as menu
from planner.backends.cutlass.choices import can_split, fitted_with_label
from planner.backends.cutlass.fitted_menu import fitted_choices
from planner.backends.cutlass.routes import Choice, Route
from planner.backends.expanding import expanding
from planner.gpu import driver
from planner.model.devices import Device
from planner.model.problem import Form, Problem

_EXPANDING: Final = expanding(BACKEND)
_FITTED: Final = 4  # The best few, besides each kernel's best.
_BOUND: Final = ", plus 2^-21 (|A||B|) from scales, whose products must lie in float32's normal range"
# Estimates from instruction counts, as shares of the arithmetic at its peak rate.
_COLUMN_SCALES: Final = 0.2  # Reading one for each column, which a warpgroup's blocks share.
_ELEMENT_SCALES: Final = 0.25  # Forming one for each element.


class ScaledBackend(CutlassBackend):
    operands = _EXPANDING.operands

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if self.likely(problem, device):
            return None
        return _EXPANDING.refusal(problem, device) if problem.formats else "it takes quantised operands"

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        own = self.likely(problem, device)
        if own and (problem.batch_invariant or refusal_of(_EXPANDING, problem, device)):
            return own
        return own + _EXPANDING.estimate(problem, device)

    def likely(self, problem: Problem, device: Device) -> list[Candidate]:
        if not menu.is_scalable(product := _product(problem), device):
            return []
        return self.legal(self._choices(innermost_batch(product), device), problem, device)

    def _choices(self, problem: Problem, device: Device) -> Iterator[Choice]:
        fixed = menu.with_scales(menu.FIXED if problem.form is Form.DENSE else menu.RAGGED, problem)
        yield from (choice for choice in fixed if choice.config.cluster <= device.sms)
        if problem.form is Form.DENSE:
            kernels, seen = tuple(menu.with_scales(menu.FITTED, problem)), set()
            fitted = fitted_choices(menu.unscaled(problem), device, can_split(problem), kernels)
            for place, choice in enumerate(fitted):
                if place < _FITTED or choice.config not in seen:
                    seen.add(choice.config)
                    yield choice

    def labelled(self, config: str, problem: Problem, device: Device) -> list[Candidate]:
        if not menu.has_label(config):
            return [each for each in self.estimate(problem, device) if each.config == config]
        found = [each for each in self.likely(problem, device) if each.config == config]
        if (
            found
            or problem.form is not Form.DENSE
            or not menu.is_scalable(product := _product(problem), device)
        ):
            return found
        kernels = menu.with_scales(menu.FITTED, product)
        return self.legal(fitted_with_label(config, problem, kernels), problem, device)

    def lowered(self, problem: Problem, device: Device, choice: Choice) -> Route:
        route = super().lowered(menu.unscaled(product := _product(problem)), device, choice)
        return replace(route, scales=menu.steps_of(product, choice.swapped))

    def candidate(self, problem: Problem, device: Device, route: Route) -> Candidate:
        plain = super().candidate(values := menu.unscaled(product := _product(problem)), device, route)
        scaled = replace(
            plain,
            problem=problem,
            seconds=plain.seconds + _promotion(route) * values.flops / device.peak(values.a.dtype),
            guarantee=replace(plain.guarantee, bound=plain.guarantee.bound + _BOUND),
        )
        return scaled if product is problem else quantising.before(scaled, problem)

    def kernels(self, candidate: Candidate) -> list[jit.Kernel]:
        own = super().kernels(candidate)
        return (
            [quantising.kernel(candidate.problem, candidate.device), *own] if _quantises(candidate) else own
        )

    def build(self, candidate: Candidate) -> Runner:
        if not _quantises(candidate):
            return super().build(candidate)
        problem = candidate.problem
        multiply = super().build(replace(candidate, problem=innermost_batch(problem)))
        return over_outer_batches(problem, _after_the_pass(candidate)(problem.m, multiply))

    def resizer(self, candidate: Candidate, steps: Mapping[str, int]) -> Callable[[int], Runner] | None:
        if not _quantises(candidate):
            return super().resizer(candidate, steps)
        multiply, runner = (
            None if "a" in steps else super().resizer(candidate, steps),
            _after_the_pass(candidate),
        )
        return multiply and (lambda rows: runner(rows, multiply(rows)))

    def order_of_sum(self, candidate: Candidate) -> Hashable:
        order = super().order_of_sum(candidate)
        return order and (self, order)

    def alike(self, candidate: Candidate) -> Iterator[Candidate]:
        order = self.order_of_sum(candidate)
        for other in self.likely(candidate.problem, candidate.device) if order else ():
            if self.order_of_sum(other) == order and other.workspace <= candidate.workspace:
                yield other


def _product(problem: Problem) -> Problem:
    """What the GEMM kernel multiplies."""
    return quantising.quantised(problem) if quantising.may_quantise(problem) else problem


def _quantises(candidate: Candidate) -> bool:
    return quantising.may_quantise(candidate.problem)


def _after_the_pass(candidate: Candidate) -> Callable[[int, Runner], Runner]:
    with driver.relaxed_capture():
        return quantising.runners(candidate.problem, candidate.device, candidate.detail.workspace()[1])


def _promotion(route: Route) -> float:
    """What the family's own model leaves out."""
    config, scales = config_of(route.spec), layout_of(route.spec).scales
    rows, columns = (name in scales and scales[name].span == 1 for name in "ab")
    share = columns * (_COLUMN_SCALES * MMA_ROWS / config.group_rows + rows * _ELEMENT_SCALES)
    return share + route.spec.fitted * constants.HOPPER.fp8_mma_factor


SCALED: Final = ScaledBackend()


def for_quantised(backend: Any) -> Any:
    return SCALED if backend is BACKEND else expanding(backend)
