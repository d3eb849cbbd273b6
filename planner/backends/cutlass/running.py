"""Loads a route's kernels and strings their launches together."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from dsl_kernels import gemm, jit, split_sum
from dsl_kernels.operands import OUT, SLOT, SLOTS, A, B
from dsl_kernels.spec import Geometry
from planner.backends.base import Runner, ShortRunner
from planner.backends.cutlass.routes import Route
from planner.gpu import driver, faults

_SWAPPED = {"m": "n", "a": "b", "b": "a"}


class Kernels:
    """For any form but a list."""

    def __init__(self, route: Route, arch: str) -> None:
        self._route = route
        kind = faults.Kind.SIZES if route.spec.sizes else faults.Kind.BOUNDARIES
        self._geometry = route.geometry._replace(faults=faults.address_here(kind))
        self._multiply = route.choice.family.launcher(route.spec, jit.load(gemm.kernel(route.spec, arch)))
        if route.scales:
            self._multiply = partial(self._multiply, jit.constant(route.scales))
        self._slots = route.spec.slots
        self._starts, _ = route.workspace()
        slots = (B, A) if route.choice.swapped else (A, B)
        self._packs = [
            (slot, pack.launcher(arch, route.sm_limit), self._starts[name])
            for slot, pack, name in zip(slots, route.packs, "ab", strict=True)
            if pack
        ]
        self._packs += [
            (SLOT[name], pack.launcher(arch, route.sm_limit), self._starts[name])
            for name, pack in route.part_packs
        ]
        self._finish = route.finish and jit.load(split_sum.kernel(route.finish.spec, arch))

    def runner(self) -> Runner:
        return self._strung(self._geometry, self._route.finish and self._route.finish.geometry)

    def resizer(self, axis: str, steps: Mapping[str, int]) -> Callable[[int], Runner] | None:
        """The grid, the band and the scratch stay those of the route: none of them changes a bit."""
        if any(axis == "k" or slot == A for slot, _, _ in self._packs):
            return None
        names, finish = _SWAPPED if self._route.choice.swapped else {}, self._route.finish
        axis, steps = names.get(axis, axis), {names.get(name, name): step for name, step in steps.items()}
        if (out := self._route.spec.out).aligned and out.contiguous == axis:
            return None  # Its stores would run on to the end of a shorter line's last 16 bytes.
        if finish is None:
            geometry = _resizable(self._geometry, axis, steps)
            return lambda extent: self._strung(geometry(extent), None)
        # The parts are the first kernel's `out` and the second's `a`.
        first = _resizable(self._geometry, axis, {name: steps[name] for name in steps if name != "out"})
        second = _resizable(finish.geometry, axis, {name: steps[name] for name in steps if name != "a"})
        return lambda extent: self._strung(first(extent), second(extent))

    def _strung(self, geometry: Any, finish_geometry: Any) -> Runner:
        multiply = partial(self._multiply, jit.constant(geometry))
        finish = self._finish and partial(self._finish, jit.constant(finish_geometry))
        dynamic, packs, starts = self._route.choice.config.dynamic, self._packs, self._starts
        slots = self._slots
        if not (dynamic or packs or finish):
            return ShortRunner(multiply, slots)

        def run(*arguments: Any) -> None:
            *addresses, offsets, workspace, alpha, beta, stream = arguments
            counter, out = workspace + starts["counter"], addresses[OUT]
            if dynamic:
                driver.checked(driver.api().cuMemsetD32Async(counter, 0, 1, stream))
            for slot, pack, start in packs:
                pack(addresses[slot], workspace + start, stream)
                addresses[slot] = workspace + start
            if finish:
                addresses[OUT] = workspace + starts["parts"]
                multiply(*addresses[:slots], *addresses[SLOTS:], offsets, counter, 1.0, 0.0, stream)
                addresses[A], addresses[OUT] = addresses[OUT], out
                finish(*addresses[:SLOTS], offsets, counter, alpha, beta, stream)
            else:
                multiply(*addresses[:slots], *addresses[SLOTS:], offsets, counter, alpha, beta, stream)

        return run


def _resizable(geometry: Geometry, axis: str, steps: Mapping[str, int]) -> Callable[[int], Any]:
    """The geometry's fields for any extent. Strides that stay are converted for the kernel only once."""
    fields: list[Any] = list(geometry)
    strides = geometry.strides
    extent_at, strides_at = Geometry._fields.index(axis), Geometry._fields.index("strides")
    converted = list(map(jit.constant, strides))
    growing = [
        (strides._fields.index(name), step, getattr(strides, name)[1:]) for name, step in steps.items()
    ]
    fields[strides_at] = jit.constant(strides)

    def resized(extent: int) -> tuple[Any, ...]:
        changed = fields.copy()
        changed[extent_at] = extent
        if growing:
            changed[strides_at] = converted.copy()
            for place, step, others in growing:
                changed[strides_at][place] = (step * extent, *others)
        return tuple(changed)

    return resized
