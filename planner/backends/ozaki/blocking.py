"""How much scratch and time a product takes, and the blocks that keep it within a limit. Pure functions."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from dsl_kernels.ozaki.constants import TILE, Basis
from planner.backends import cost
from planner.backends.base import WORKSPACE_ALIGNMENT
from planner.backends.ozaki.options import Scheme
from planner.model.devices import Device
from planner.model.integers import ceil_div

_MOST_ENTRIES = 4096
_LAUNCH_SECONDS = 8e-6  # with the host's share, which short kernels cannot hide
# The share of the int8 peak that the GEMM reaches. The portable one lacks Blackwell's instructions.
_EFFICIENCY = {9: 0.75, 10: 0.2}
_PORTABLE_EFFICIENCY = 0.6
# The GEMM's epilogue takes as long as this many more terms would: when it writes, and when it adds.
_WRITING_TERMS, _ADDING_TERMS = 256, 1536


class Extent(NamedTuple):
    """The size of a product or of a block. Behind a gate there are two `halves` of `n` columns each."""

    entries: int
    m: int
    n: int
    k: int
    halves: int = 1
    triangle: str | None = None  # Only this one is wanted.


class Footprint(NamedTuple):
    """What one way of multiplying takes."""

    planes: int  # bytes for each value of an operand
    product_bytes: int  # for each element of the result
    row_bytes: int  # for each row of an operand
    gemms: int  # in int8 products of the whole size
    sums: int  # that the GEMM writes for each element of the result
    launches: int  # of the GEMM
    float64_steps: int  # for each element of the result


MAGNITUDES = Footprint(planes=2, product_bytes=4, row_bytes=0, gemms=2, sums=1, launches=1, float64_steps=1)


def footprint_of(scheme: Scheme) -> Footprint:
    if isinstance(scheme, Basis):
        return Footprint(scheme.planes, scheme.planes, 0, scheme.planes, scheme.planes, 1, 4 * scheme.planes)
    groups, pairs = len(scheme.groups), scheme.count * (scheme.count + 1) // 2
    return Footprint(scheme.count, 4 * groups, 4 * scheme.count, pairs, groups, groups, 10 * groups)


def parts_in(size: int, part: int) -> int:
    return ceil_div(max(size, 1), part)


def padded(size: int, multiple: int = TILE) -> int:
    return parts_in(size, multiple) * multiple


class Regions(NamedTuple):
    """The bytes of a block's parts of the scratch, which lie in this order. The last two come once a half."""

    moduli: int
    a: int
    b: int
    products: int


def regions_of(block: Extent, footprint: Footprint) -> Regions:
    row = block.k * footprint.planes + footprint.row_bytes
    return Regions(
        padded(4 * block.entries * footprint.planes, WORKSPACE_ALIGNMENT),
        block.entries * block.m * row,
        block.entries * block.n * row,
        block.entries * block.m * block.n * footprint.product_bytes,
    )


def scratch_bytes(block: Extent, footprint: Footprint) -> int:
    regions = regions_of(block, footprint)
    return regions.moduli + regions.a + block.halves * (regions.b + regions.products)


def seconds(
    whole: Extent,
    block: Extent,
    footprint: Footprint,
    itemsize: int,
    device: Device,
    share: float = 1,
    is_split_once: bool = False,
) -> float:
    """The predicted time of all that follows the statistics, for this `share` of the result."""
    entries, m, n, k = whole.entries, padded(whole.m), padded(whole.n) * whole.halves, padded(whole.k)
    entry_parts, m_parts, n_parts, k_parts = map(parts_in, whole[:4], block[:4])
    a_splits, b_splits = n_parts if k_parts > 1 else 1, m_parts if n_parts * k_parts > 1 else 1
    b_splits -= is_split_once
    rate = device.rates.int8 * _EFFICIENCY.get(device.capability[0], _PORTABLE_EFFICIENCY)
    plane_traffic = (m * n_parts + n * m_parts) * k * footprint.gemms
    plane_traffic += m * n * footprint.product_bytes * (2 * k_parts - 1)
    terms = footprint.gemms * k + footprint.sums * (_WRITING_TERMS + (k_parts - 1) * _ADDING_TERMS)
    multiplying = max(2 * m * n * terms / rate, cost.memory_seconds(plane_traffic, device))
    splitting = cost.memory_seconds((m * a_splits + n * b_splits) * k * (itemsize + footprint.planes), device)
    splitting *= cost.pass_slowdown(device)
    finishing = max(
        cost.memory_seconds(m * n * (itemsize + footprint.product_bytes), device)
        * cost.pass_slowdown(device),
        m * n * footprint.float64_steps * 2 / device.rates.float64,
    )
    launches = entry_parts * m_parts * n_parts * (1 + k_parts * (2 + footprint.launches))
    return entries * (share * (multiplying + finishing) + splitting) + launches * _LAUNCH_SECONDS


def _block_sizes(size: int) -> Iterator[int]:
    """Sizes that divide `size` almost evenly, from all of it down to one tile."""
    parts = 1
    while (block := padded(parts_in(size, parts))) > TILE:
        yield block
        parts += max(parts // 3, 1)
    yield TILE


@lru_cache(maxsize=1024)
def choose_block(
    whole: Extent, footprint: Footprint, itemsize: int, device: Device, room: int, batched: bool = True
) -> Extent:
    """The fastest block that fits `room` bytes; the smallest one if none does."""
    single = Extent(1, padded(whole.m), padded(whole.n), padded(whole.k), whole.halves)
    if entries := min(max(room, 0) // scratch_bytes(single, footprint), _MOST_ENTRIES if batched else 1):
        return single._replace(entries=parts_in(whole.entries, parts_in(whole.entries, entries)))

    blocks = []
    for k in _block_sizes(whole.k):
        for m in _block_sizes(whole.m):
            fixed = scratch_bytes(Extent(1, m, 0, k, whole.halves), footprint)
            each_tile = scratch_bytes(Extent(1, m, TILE, k, whole.halves), footprint) - fixed
            if (tiles := (room - fixed) // each_tile) > 0:
                n = padded(parts_in(whole.n, parts_in(whole.n, tiles * TILE)))
                blocks.append(Extent(1, m, n, k, whole.halves))
    smallest = Extent(1, TILE, TILE, TILE, whole.halves)
    return min(blocks, key=lambda block: seconds(whole, block, footprint, itemsize, device), default=smallest)
