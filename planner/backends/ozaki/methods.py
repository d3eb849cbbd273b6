"""Three ways to multiply through planes, with the same steps: split both operands, multiply, finish."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

from dsl_kernels import jit
from dsl_kernels.ozaki import specs
from dsl_kernels.ozaki.constants import Basis, Slicing
from dsl_kernels.ozaki.specs import Block, FinishSpec, PassSpec, Planes, Side, Source, SplitSpec
from planner.backends.ozaki import gemms
from planner.backends.ozaki.blocking import MAGNITUDES, Extent, Footprint, footprint_of, padded
from planner.backends.ozaki.job import Job
from planner.backends.ozaki.options import Scheme
from planner.model.devices import Device


def abreast(source: Source, interleaved: int) -> int:
    """See `tiles.OperandThread`. `interleaved` is the best value where rows lie closer than terms."""
    return interleaved if 0 < abs(source.row_step) < abs(source.k_step) else 0


_SPLIT_ABREAST = 3


def statistics_kernel(job: Job) -> jit.Kernel:
    return specs.statistics_kernel(PassSpec(job.is_complex, job.device.sm_limit > 0), job.device.arch)


def launcher(kernel: jit.Kernel, device: Device) -> Callable[..., None]:
    """That of any pass."""
    return partial(jit.load(kernel), device.sm_limit)


class Method(ABC):
    """Extents are padded, and addresses are those of a block's regions of the scratch."""

    planes_per_sum = 1
    splits_alike = True  # Whether a's planes can stand for those of a b with the same rows.

    def __init__(self, spec: SplitSpec, footprint: Footprint, device: Device) -> None:
        self.spec = replace(spec, limited=device.sm_limit > 0)
        self.footprint = footprint
        self.device = device

    @abstractmethod
    def own_kernels(self) -> dict[str, jit.Kernel]: ...

    def kernels(self, job: Job) -> list[jit.Kernel]:
        adds = job.adds(self.footprint, self.planes_per_sum)
        products = [
            gemms.kernels(self.spec.planes, self.device, adds, t) for t in job.triangles(self.footprint)
        ]
        return [*self.own_kernels().values(), *chain(*products)]

    @cached_property
    def launch(self) -> dict[str, Callable[..., None]]:
        return {name: launcher(kernel, self.device) for name, kernel in self.own_kernels().items()}

    def planes(self, address: int, rows: int, k: int) -> Planes:
        """Where an operand's planes lie. Here they follow each other in a row, making one long sum."""
        row = self.footprint.planes * k
        return Planes(address, rows * row, k, row)

    def products(self, address: int, m: int, n: int) -> Planes:
        return Planes(address, m * n * self.footprint.product_bytes, 4 * m * n, 4 * n)

    def begin(self, moduli: int, entries: int, stream: int) -> None:  # noqa: B027
        """Runs once, before the first product."""

    def scale(self, side: Side, stream: int) -> None:  # noqa: B027
        """Runs on whole rows, before they are split."""

    @abstractmethod
    def split(self, side: Side, planes: Planes, is_b: bool, stream: int) -> None: ...

    @abstractmethod
    def multiply(
        self, extent: Extent, a: Planes, b: Planes, products: Planes, adds: bool, moduli: int, stream: int
    ) -> None: ...

    @abstractmethod
    def finish(self, block: Block, target: Any, stream: int) -> None: ...


class Residues(Method):
    def __init__(self, basis: Basis, epilogue: FinishSpec, device: Device) -> None:
        super().__init__(SplitSpec("residues", basis.is_complex, basis.wide), footprint_of(basis), device)
        self.basis = basis
        self._finish_spec = replace(epilogue, split=self.spec)

    def own_kernels(self) -> dict[str, jit.Kernel]:
        arch = self.device.arch
        return {
            "moduli": specs.moduli_kernel(PassSpec(self.spec.is_complex, self.spec.limited), arch),
            "split": specs.split_kernel(self.spec, arch),
            "finish": specs.finish_kernel(self._finish_spec, arch),
        }

    @cached_property
    def _table(self) -> Any:
        return jit.constant(self.basis.table())

    def planes(self, address: int, rows: int, k: int) -> Planes:
        return Planes(address, self.basis.planes * rows * k, rows * k, k)

    def products(self, address: int, m: int, n: int) -> Planes:
        return self.planes(address, m, n)

    def begin(self, moduli: int, entries: int, stream: int) -> None:
        self.launch["moduli"](moduli, self.basis.planes, entries * self.basis.planes, stream)

    def split(self, side: Side, planes: Planes, is_b: bool, stream: int) -> None:
        threads = abreast(side.source, _SPLIT_ABREAST)
        self.launch["split"](side, planes, threads, self.basis.count, self.basis.budget, stream)

    def multiply(
        self, extent: Extent, a: Planes, b: Planes, products: Planes, adds: bool, moduli: int, stream: int
    ) -> None:
        # A modulus has two planes of a complex operand, and those of its conjugate are the same, exchanged.
        conjugated = self._finish_spec.conjugated
        every = 2 if conjugated else 1
        shape = (extent.entries * self.basis.planes // every, extent.m, extent.n, extent.k)
        for first in range(every):
            left, right = (_from_plane(x, first ^ (name in conjugated)) for name, x in (("a", a), ("b", b)))
            planes = left, right, _from_plane(products, first)
            gemms.multiply(
                "residues", self.device, shape, *planes, adds, moduli, stream, extent.triangle, every
            )

    def finish(self, block: Block, target: Any, stream: int) -> None:
        """`target` is the real and imaginary parts of alpha and beta."""
        self.launch["finish"](block, target, self._table, stream)


class Digits(Method):
    """B's slices lie in reverse, so that the pairs of a group make one stretch of each operand's rows."""

    splits_alike = False

    def __init__(self, slicing: Slicing, epilogue: FinishSpec, device: Device) -> None:
        super().__init__(SplitSpec("digits"), footprint_of(slicing), device)
        self.slicing = slicing
        self.planes_per_sum = slicing.pairs_per_group
        self._finish_spec = replace(epilogue, split=self.spec)
        self._rule = (
            slicing.count,
            slicing.width,
            int(slicing.rounds),
            int(slicing.rescales),
            slicing.pairs_per_group,
        )

    def own_kernels(self) -> dict[str, jit.Kernel]:
        arch = self.device.arch
        return {
            "exponents": specs.exponents_kernel(PassSpec(limited=self.spec.limited), arch),
            "split": specs.split_kernel(self.spec, arch),
            "finish": specs.finish_kernel(self._finish_spec, arch),
        }

    def scale(self, side: Side, stream: int) -> None:
        self.launch["exponents"](side, self._rule, stream)

    def split(self, side: Side, planes: Planes, is_b: bool, stream: int) -> None:
        if is_b:
            planes = _from_plane(planes, self.slicing.count - 1)._replace(plane_step=-planes.plane_step)
        self.launch["split"](side, planes, abreast(side.source, _SPLIT_ABREAST), self._rule, stream)

    def multiply(
        self, extent: Extent, a: Planes, b: Planes, products: Planes, adds: bool, moduli: int, stream: int
    ) -> None:
        for index, (diagonal, first, pairs) in enumerate(self.slicing.groups):
            shape = (extent.entries, extent.m, extent.n, pairs * extent.k)
            operands = _from_plane(a, first), _from_plane(b, self.slicing.count - 1 - diagonal + first)
            gemms.multiply(
                "digits",
                self.device,
                shape,
                *operands,
                _from_plane(products, index),
                adds,
                0,
                stream,
                extent.triangle,
            )

    def finish(self, block: Block, target: Any, stream: int) -> None:
        """`target` is the real and imaginary parts of alpha and beta."""
        self.launch["finish"](block, target, self._rule, stream)


class Magnitudes(Method):
    """Not a scheme, but the product that bounds |A||B| from below."""

    def __init__(self, is_complex: bool, device: Device) -> None:
        super().__init__(SplitSpec("magnitudes", is_complex), MAGNITUDES, device)

    def own_kernels(self) -> dict[str, jit.Kernel]:
        arch = self.device.arch
        return {
            "split": specs.split_kernel(self.spec, arch),
            "finish": specs.overlap_kernel(PassSpec(limited=self.spec.limited), arch),
        }

    def split(self, side: Side, planes: Planes, is_b: bool, stream: int) -> None:
        self.launch["split"](side, planes, abreast(side.source, _SPLIT_ABREAST), stream)

    def multiply(
        self, extent: Extent, a: Planes, b: Planes, products: Planes, adds: bool, moduli: int, stream: int
    ) -> None:
        gemms.multiply("magnitudes", self.device, extent[:4], a, b, products, adds, 0, stream)

    def finish(self, block: Block, target: Any, stream: int) -> None:
        """`target` is the address of an `Overlap`."""
        for half in (block.first, block.second)[: 1 + (block.second.offset > 0)]:
            self.launch["finish"](block.a, half.b, block.entries, half.products, target, stream)


def method_of(scheme: Scheme, epilogue: FinishSpec, device: Device) -> Method:
    return (
        Residues(scheme, epilogue, device) if isinstance(scheme, Basis) else Digits(scheme, epilogue, device)
    )


def whole_planes(method: Method, source: Source, address: int) -> Planes:
    """The planes of all of `source`."""
    return method.planes(address, padded(source.rows), padded(source.k))


def _from_plane(planes: Planes, index: int) -> Planes:
    return planes._replace(address=planes.address + index * planes.plane_step)
