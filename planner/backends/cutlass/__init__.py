"""The `cutlass` backend: this library's own kernels."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any, Final

from dsl_kernels import jit
from dsl_kernels.elements import COMPLEX, exact_integer_depth
from dsl_kernels.operands import FOR_LAYERS, IN_FORMULA
from dsl_kernels.portable.config import LEAST_CAPABILITY
from planner.backends import mirroring
from planner.backends.base import (
    STRUCTURE,
    Candidate,
    Runner,
    innermost_batch,
    native_guarantee,
    over_outer_batches,
)
from planner.backends.cutlass import padded, timing
from planner.backends.cutlass.choices import (
    choices,
    has_split_form,
    labelled,
    least_splits,
    likely_choices,
    with_splits,
)
from planner.backends.cutlass.lists import ListRunner
from planner.backends.cutlass.lowering import lower
from planner.backends.cutlass.portable import PORTABLE
from planner.backends.cutlass.routes import Choice, IllegalChoiceError, Route, count_tiles, most_tiles
from planner.backends.cutlass.running import Kernels
from planner.backends.cutlass.tiny import TINY, WHERE_TINY
from planner.gpu import driver, faults
from planner.model.devices import Device
from planner.model.errors import UnsupportedError
from planner.model.problem import MAX_EXTENT, RAGGED_AXES, Form, Problem


class CutlassBackend:
    name = "cutlass"
    operands = IN_FORMULA | FOR_LAYERS | STRUCTURE
    reads_offsets_on_host = False

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if not device.is_gpu:
            return "it needs a GPU"
        if device.capability < LEAST_CAPABILITY:
            return "its kernels need compute capability 8.0, and {} has {}.{}".format(
                device.name, *device.capability
            )
        if problem.a.dtype in COMPLEX and problem.batch_invariant:
            return f"with batch_invariant its kernels multiply real types, not {problem.a.dtype}"
        if problem.a.dtype in COMPLEX and not TINY.tilings(problem):
            return f"its kernels multiply {problem.a.dtype} only {WHERE_TINY}"
        if least_splits(problem) > 1 and not has_split_form(problem):
            depth = exact_integer_depth(problem.a.dtype, problem.b.dtype)
            return f"K = {problem.k} could overflow int32; for {problem.form.value}, K up to {depth} works"
        if problem.batch_invariant and problem.offsets and problem.ragged_extent == MAX_EXTENT:
            return f"with batch_invariant, the ragged axis must be shorter than {MAX_EXTENT}; split the call"
        _, small = PORTABLE.tilings(problem)  # Always on the menu.
        tiles = count_tiles(problem, small) * least_splits(problem)
        if tiles > most_tiles(device):
            return f"the result has {tiles} tiles, past the limit of {most_tiles(device)}; split the call"
        if (own := FOR_LAYERS & problem.present.keys()) and not self.estimate(problem, device):
            return f"its kernels cannot take {' and '.join(sorted(own))} here"
        return None

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        return self._weighed(choices, problem, device)

    def likely(self, problem: Problem, device: Device) -> list[Candidate]:
        return self._weighed(likely_choices, problem, device)

    def labelled(self, config: str, problem: Problem, device: Device) -> list[Candidate]:
        return self._weighed(partial(labelled, config), problem, device)

    def _weighed(
        self, menu: Callable[[Problem, Device], Iterable[Choice]], problem: Problem, device: Device
    ) -> list[Candidate]:
        if problem.form is Form.PADDED:
            found = self._weighed(menu, padded.as_list(problem), device)
            fitting = (
                each for each in found if count_tiles(problem, each.detail.choice) <= most_tiles(device)
            )
            return [padded.from_list(each, problem) for each in fitting]
        found = self.legal(menu(innermost_batch(problem), device), problem, device)
        if not mirroring.is_needed(problem):
            return found
        # Where every element adds its terms in one order, the whole product is symmetric as it stands.
        found = mirroring.candidates(problem, device, partial(self._weighed, menu)) + found
        exact = (each for each in found if not each.detail.choice.streams)
        return list({each.config: each for each in sorted(exact, key=lambda each: -each.seconds)}.values())

    def kernel_of(self, candidate: Candidate) -> dict[str, Any]:
        choice = candidate.detail.choice
        tile, schedule = choice.config, str(choice).removeprefix(f"{choice.family.name} ").partition(" ")[2]
        return {"family": choice.family.name, "tile": (tile.m, tile.n), "schedule": schedule or "plain"}

    def legal(self, menu: Iterable[Choice], problem: Problem, device: Device) -> list[Candidate]:
        inner = innermost_batch(problem)
        candidates = []
        for choice in menu:
            with contextlib.suppress(IllegalChoiceError):
                candidates.append(self.candidate(problem, device, self.lowered(inner, device, choice)))
        return candidates

    def lowered(self, problem: Problem, device: Device, choice: Choice) -> Route:
        return lower(problem, device, choice)

    def resize(self, candidate: Candidate, problem: Problem) -> Candidate | None:
        choice, device = candidate.detail.choice, candidate.device
        if least_splits(problem) > choice.splits or problem.form is Form.PADDED:
            return None
        if choice.pieces:  # As many as there were, since they decide which tiles are split.
            choice = replace(choice, pieces=candidate.detail.geometry.fit.pieces)
        found = self.legal([choice], problem, device)
        return replace(found[0], config=candidate.config) if found else None

    def candidate(self, problem: Problem, device: Device, route: Route) -> Candidate:
        launches = prod(problem.batch[:-1])
        seconds = launches * timing.seconds(innermost_batch(problem), device, route)
        notes = (
            *_notes(route),
            *[f"runs {launches} times, over batch axes that do not merge"] * (launches > 1),
        )
        native = native_guarantee(problem, (route.finish or route).spec.epilogue.accumulator)
        guarantee = route.choice.family.guarantee(problem, native)
        return Candidate(
            self, problem, device, str(route.choice), seconds, guarantee, route.workspace()[1], notes, route
        )

    def order_of_sum(self, candidate: Candidate) -> Hashable:
        """Candidates of one problem that agree in this, unless it is None, give the same bits."""
        choice = candidate.detail.choice
        return (choice.family, choice.splits) if choice.family.has_one_order and not choice.streams else None

    def alike(self, candidate: Candidate) -> Iterator[Candidate]:
        """One for each kernel that can give the same bits, in no more scratch."""
        problem, device, order = candidate.problem, candidate.device, self.order_of_sum(candidate)
        for choice in (
            with_splits(candidate.detail.choice.splits, innermost_batch(problem), device) if order else ()
        ):
            for other in self.legal([choice], problem, device):
                if self.order_of_sum(other) == order and other.workspace <= candidate.workspace:
                    yield other

    def kernels(self, candidate: Candidate) -> list[jit.Kernel]:
        require_dsl()
        problem, route, arch = candidate.problem, candidate.detail, candidate.device.arch
        return [
            *([padded.kernel(problem, route, arch)] if problem.form is Form.PADDED else []),
            *route.kernels(arch),
        ]

    def build(self, candidate: Candidate) -> Runner:
        if candidate.mirrors:
            return mirroring.runner(candidate, self.build)
        problem, route, arch = candidate.problem, _reporting(candidate), candidate.device.arch
        with driver.relaxed_capture():
            if problem.form is Form.LIST:
                return ListRunner(problem, route, arch)
            if problem.form is Form.PADDED:
                return padded.runner(problem, route, arch)
            return over_outer_batches(problem, Kernels(route, arch).runner())

    def resizer(self, candidate: Candidate, steps: Mapping[str, int]) -> Callable[[int], Runner] | None:
        axis = RAGGED_AXES.get(candidate.problem.form, "m")
        with driver.relaxed_capture():
            return Kernels(_reporting(candidate), candidate.device.arch).resizer(axis, steps)

    def list_resizer(self, candidate: Candidate) -> Runner:
        with driver.relaxed_capture():
            return ListRunner(candidate.problem, _reporting(candidate), candidate.device.arch).with_rows


def _reporting(candidate: Candidate) -> Route:
    require_dsl()
    if not candidate.problem.must_fit:
        return candidate.detail
    return candidate.detail.reporting_overflow(faults.address_here(faults.Kind.OVERFLOW))


def _notes(route: Route) -> list[str]:
    names = "ba" if route.choice.swapped else "ab"
    notes = [
        f"copies {name} ({pack.nbytes} bytes) into a layout that TMA and wgmma can read"
        for name, pack in zip(names, route.packs, strict=True)
        if pack
    ]
    notes += [
        f"reads {name} element by element, as its lines are not aligned to 16 bytes"
        for name, operand in zip(names, (route.spec.a, route.spec.b), strict=True)
        if not operand.aligned
    ]
    choice = route.choice
    inside = "across a cluster" if choice.in_cluster else "for its last wave"
    where = "in a second kernel" if route.finish else inside
    return notes + [f"sums {route.geometry.splits} parts of K {where}"] * (route.geometry.splits > 1)


@cache
def require_dsl() -> None:
    if importlib.util.find_spec("cutlass") is None:
        raise UnsupportedError(
            "the cutlass backend needs the CuTe DSL, which runs on Linux: pip install nvidia-cutlass-dsl"
        )


BACKEND: Final = CutlassBackend()
