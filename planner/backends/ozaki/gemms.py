"""Products of planes, on the library's own GEMM kernels."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from dsl_kernels import gemm, jit
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.hopper.config import HopperConfig
from dsl_kernels.operands import Addresses
from dsl_kernels.ozaki.constants import MAX_DEPTH
from dsl_kernels.ozaki.specs import Planes
from dsl_kernels.portable import config as portable
from dsl_kernels.spec import EpilogueSpec, GemmSpec, Geometry, OperandSpec, OperandStrides, Strides
from planner.backends.ozaki.blocking import padded, parts_in
from planner.model.devices import Device
from schedulers.block import Block
from schedulers.stairs import Stairs

# For each kind of plane: its element type, the type that sums it and the type that is stored.
_TYPES = {
    "residues": ("int8", "int32", "int8"),
    "digits": ("int8", "int32", "int32"),
    "magnitudes": ("bfloat16", "float32", "float32"),
}
_HOPPER = HopperConfig(128, 256, cluster_m=2)


def _spec(kind: str, adds: bool, device: Device, triangle: str | None) -> GemmSpec:
    element, accumulator, out = _TYPES[kind]
    on_hopper = device.capability == (9, 0) and device.sms > 1
    config = _HOPPER if on_hopper else portable.configs(element)[0]
    epilogue = EpilogueSpec(
        accumulator, out, (("c", out),) * adds, exact=kind == "digits", modular=kind == "residues"
    )
    operands = OperandSpec(element, "k"), OperandSpec(element, "k"), OperandSpec(out, "n")
    return GemmSpec(
        config, *operands, epilogue, limited=device.sm_limit > 0 and not on_hopper, triangle=triangle
    )


def kernels(kind: str, device: Device, adds: bool, triangle: str | None = None) -> list[jit.Kernel]:
    """The kernel that writes products, and if `adds` the one that adds to them."""
    return [gemm.kernel(_spec(kind, c, device, triangle), device.arch) for c in (False, True)[: 1 + adds]]


@lru_cache(maxsize=1024)
def _launcher(
    kind: str,
    adds: bool,
    device: Device,
    triangle: str | None,
    every: int,
    shape: tuple[int, ...],
    a: Planes,
    b: Planes,
    out: Planes,
) -> Callable[..., None]:
    spec = _spec(kind, adds, device, triangle)
    config, (batches, m, n, k) = spec.config, shape
    tile = Block(config.m * config.cluster_m, config.n * config.cluster_n, 0)
    tiles = batches * (
        Stairs(triangle, tile, m, n).tiles if triangle else parts_in(m, tile.m) * parts_in(n, tile.n)
    )
    resident = device.sm_limit or device.sms * config.blocks_per_sm(spec.a.dtype, device.shared_memory)
    blocks = min(tiles, resident // config.cluster) * config.cluster

    def strides(planes: Planes, dtype: str) -> Strides:
        # Residues multiply plane by plane, so each plane of each entry is a batch entry of its own.
        step = planes.plane_step * every if kind == "residues" else planes.entry_step
        return Strides(step // ITEMSIZE[dtype], planes.row_step // ITEMSIZE[dtype], 1)

    result = strides(out, spec.out.dtype)
    operands = strides(a, spec.a.dtype), strides(b, spec.b.dtype).transposed()
    steps = OperandStrides(*operands, out=result, c=result, bias=Strides(batch=every))
    return gemm.launcher(gemm.kernel(spec, device.arch), Geometry(m, n, k, batches, blocks, steps))


def multiply(
    kind: str,
    device: Device,
    shape: tuple[int, int, int, int],
    a: Planes,
    b: Planes,
    out: Planes,
    adds: bool,
    moduli: int,
    stream: int,
    triangle: str | None = None,
    every: int = 1,
) -> None:
    """out = a @ b.T, or out += a @ b.T, in chunks that int32 can sum. `shape` is (batches, m, n, k).

    Tiles are whole runs of the planes' shuffled rows, so those that meet a `triangle` hold all of it.
    Of residues it takes one plane in `every`.
    """
    batches, m, n, k = shape
    chunk, size = padded(parts_in(k, parts_in(k, MAX_DEPTH))), ITEMSIZE[_TYPES[kind][0]]
    layouts = [Planes(0, *planes[1:]) for planes in (a, b, out)]
    for start in range(0, k, chunk):
        launch = _launcher(
            kind, adds or start > 0, device, triangle, every, (batches, m, n, min(chunk, k - start)), *layouts
        )
        operands = a.address + start * size, b.address + start * size
        launch(*Addresses(*operands, out=out.address, c=out.address, bias=moduli), 0, 0, 1.0, 1.0, stream)
