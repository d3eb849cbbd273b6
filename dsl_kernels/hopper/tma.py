"""Arrays as TMA sees them: tensor maps of (inner axis, outer axis, batch), moved a box at a time.

An axis can be bounded to any range with no change of the map. It gets extent R = 2^30, and the map two more
axes with strides 2^34 - s and s, where s is its own stride. Places first..first+count are then addressed as
(R - count, R, first + count). The surplus R * 2^34 wraps away modulo 2^64, while places past `count` exceed
R, so they load as zeros and are not stored. Along the inner axis, the two more count in 16 bytes.
"""

from functools import partial
from typing import Any, Final, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.tensor_utils import TensorMapManager, TensorMapUpdateMode

from dsl_kernels import ptx
from dsl_kernels.arguments import Arguments, Group
from dsl_kernels.hopper.config import Box, SharedLayout, has_unowned_tiles, layout_of, ragged_axis
from dsl_kernels.operands import PARTS, RESULT_SHAPED, SLOT, WIDE
from dsl_kernels.spec import GemmSpec, ListRecord

_RANGE: Final = 2**30
_WRAP: Final = 2**34
_STORED: Final = ("out", "wide_out")
_STORAGE: Final = {1: cutlass.Uint8, 2: cutlass.Uint16, 4: cutlass.Float32}


class TensorMap(NamedTuple):
    atom: cute.CopyAtom
    coordinates: cute.Tensor


class Maps(NamedTuple):
    """A kernel's. An operand has one for each of its boxes."""

    a: tuple[TensorMap, ...]
    b: tuple[TensorMap, ...]
    out: TensorMap | None
    terms: tuple[TensorMap, ...]
    wide_out: TensorMap | None
    parts: tuple[TensorMap, ...]  # Of 4-bit weights.


def make_maps(spec: GemmSpec, arguments: Arguments, layout: SharedLayout) -> Maps:
    """On the host. A list's kernel replaces them with each member's own."""
    make, box = partial(_make_map, spec, arguments), layout.tma_out_box
    return Maps(
        tuple(make("a", box, layout.a.peers) for box in layout.a.boxes),
        tuple(make("b", box, layout.b.peers) for box in layout.b.boxes if not spec.gather),
        make("out", box) if box else None,
        tuple(make(name, box) for name in spec.lined_up),
        make("wide_out", box) if "wide_out" in spec.epilogue.written else None,
        tuple(make(name, box) for name, (_, box) in layout.parts.items()),
    )


def _bounded_axis(spec: GemmSpec, name: str) -> str | None:
    """Columns past a tile's end are harmless to load, and quicker than zeros. Terms of a sum are not."""
    if name in _STORED:
        return "n" if spec.fitted else ragged_axis(spec) if has_unowned_tiles(spec) else None
    return "k" if ragged_axis(spec) == "k" and name in ("a", "b") else None


def _strides(arguments: Arguments, name: str) -> Any:
    return getattr(arguments.scales[1] if name in PARTS else arguments.geometry.strides, name)


def _make_map(spec: GemmSpec, arguments: Arguments, name: str, box: Any, peers: int = 1) -> TensorMap:
    geometry, epilogue = arguments.geometry, spec.epilogue
    strides = _strides(arguments, name)
    stride = strides.row if box.outer_axis == ("k" if name == "b" else "m") else strides.col
    extents = {"m": geometry.m, "n": geometry.n, "k": geometry.k}
    if name in WIDE:
        extents.update(m=geometry.m * len(epilogue.halves_of(name)))
    elif name not in RESULT_SHAPED:
        extents.update(m=geometry.m * epilogue.halves_m, n=geometry.n * epilogue.halves_n)
    if name in PARTS:
        extents.update(k=((geometry.k - 1) >> arguments.scales[1].group_shift) + 1)
    elif name == "a" and layout_of(spec).a.packing > 1:
        extents.update(k=(geometry.k + 1) >> 1)
    bounded = _bounded_axis(spec, name)
    modes: list[Any] = [
        (_RANGE if axis == bounded else Int32(extents[axis]), step)
        for axis, step in ((box.inner_axis, 1), (box.outer_axis, stride))
    ]
    if bounded:
        unit = _unit(box, bounded)
        step = stride if bounded == box.outer_axis else Int64(unit)
        modes += [(2**31 - 1, Int64(_WRAP * unit) - step), (2**31 - 1, step)]
    if box.outer_axis != ragged_axis(spec):
        entries = geometry.batches * (geometry.splits if name == "out" and not spec.fitted else 1)
        modes += [(Int32(ptx.select(strides.batch != 0, entries, 1)), strides.batch)]
    shape, steps = zip(*modes, strict=True)
    layout = cute.make_layout(shape, stride=steps)
    pointer = cute.make_ptr(
        _STORAGE[box.itemsize],
        getattr(arguments.scales[0] if name in PARTS else arguments.addresses, name),
        cutlass.AddressSpace.gmem,
        assumed_align=16,
    )
    if name in _STORED:
        operation = cpasync.CopyBulkTensorTileS2GOp()
    else:
        operation = (
            cpasync.CopyBulkTensorTileG2SMulticastOp() if peers > 1 else cpasync.CopyBulkTensorTileG2SOp()
        )
    # As tf32, TMA rounds to nearest while it loads. wgmma would only cut the low bits off.
    internal_type = cutlass.TFloat32 if spec.tf32 and name in ("a", "b") else None
    shared = cute.make_composed_layout(_swizzle(box), 0, _box_layout(box))
    atom, coordinates = cpasync.make_tiled_tma_atom(
        operation,
        cute.make_tensor(pointer, layout),
        shared,
        (box.inner, box.outer),
        internal_type=internal_type,
    )
    return TensorMap(atom, coordinates)


class TmaView:
    """One group's part of an array, inside the kernel. A whole warp calls its methods."""

    def __init__(
        self, spec: GemmSpec, tensor_map: TensorMap, box: Box, name: str, group: Group, once: Any = None
    ) -> None:
        """If `once` is not 0 at run time, L2 is told that the lines will not be read again."""
        self.map = tensor_map
        self.box = box
        self.bounded = _bounded_axis(spec, name)
        self.stacked = box.outer_axis != ragged_axis(spec)
        self.options: dict[str, Any] = {}
        if once is not None:
            policy = "createpolicy.fractional.L2::evict_{}.b64 $0, 1.0;"
            first, usual = (
                ptx.asm(policy.format(kind), [Int64], pure=True)[0] for kind in ("first", "normal")
            )
            self.options["cache_policy"] = ptx.select(once != 0, first, usual)
        if group.listed:
            address = group.record(ListRecord.TENSOR_MAPS + 16 * SLOT[name])
            # Another map may have had this address, and TMA caches maps by address. The host wrote this
            # one, so the scope is the system's.
            ptx.asm("fence.proxy.tensormap::generic.acquire.sys [$0], 128;", inputs=[address])
            pointer = cute.make_ptr(Int64, address, cutlass.AddressSpace.gmem, assumed_align=64)
            maps = TensorMapManager(TensorMapUpdateMode.GMEM, 128)
            self.options["tma_desc_ptr"] = maps.get_tensormap_ptr(pointer, cutlass.AddressSpace.generic)
            self.entry = Int32(0)
        else:
            geometry = group.arguments.geometry
            entry = Int32(group.index) + Int32(geometry.batches) * (group.split if name == "out" else 0)
            self.entry = ptx.select(_strides(group.arguments, name).batch != 0, entry, 0)

    def load(
        self, shared: Int32, inner: Int32, outer: Int32, end: Int32, barrier: Int32, blocks: Any
    ) -> None:
        """Fetch a box, multicast if `blocks` is a mask. Only a bounded axis heeds `end`."""
        tSbox, tGbox = self._partition(shared, inner, outer, end)
        options = self.options if blocks is None else {**self.options, "mcast_mask": cutlass.Int16(blocks)}
        pointer = cute.make_ptr(Int64, barrier, cutlass.AddressSpace.smem, assumed_align=8)
        cute.copy(self.map.atom, tGbox, tSbox, tma_bar_ptr=pointer, **options)

    def prefetch(self, inner: Int32, outer: Int32) -> None:
        """Bring a box into L2."""
        cute.prefetch(self.map.atom, self._partition(Int32(0), inner, outer, outer)[1])

    def store(self, shared: Int32, inner: Int32, outer: Int32, end: Int32) -> None:
        cute.copy(self.map.atom, *self._partition(shared, inner, outer, end), **self.options)

    def _partition(self, shared: Int32, inner: Int32, outer: Int32, end: Int32) -> Any:
        box = self.box
        corner: tuple[Any, ...] = (inner, outer)
        if self.bounded:
            is_outer, unit = self.bounded == box.outer_axis, _unit(box, self.bounded)
            first, size = (outer, box.outer) if is_outer else (inner, box.inner)
            count = cutlass.max(cutlass.min(end - first, size), 0)
            corner = (inner, _RANGE - count) if is_outer else (_RANGE - count, outer)
            corner += (_RANGE // unit, (first + count) >> (unit.bit_length() - 1))
        corner += (self.entry,) * self.stacked
        mShifted = cute.domain_offset(corner, self.map.coordinates)
        gBox = cute.local_tile(
            mShifted[(None, None, *[0] * (len(corner) - 2))], (box.inner, box.outer), (0, 0)
        )
        pointer = cute.make_ptr(
            _STORAGE[box.itemsize],
            shared,
            cutlass.AddressSpace.smem,
            assumed_align=1024 if box.swizzled else 128,
        )
        sBox = cute.make_tensor(cute.recast_ptr(pointer, _swizzle(box)), _box_layout(box))
        return cpasync.tma_partition(
            self.map.atom, 0, cute.make_layout(1), cute.group_modes(sBox, 0, 2), cute.group_modes(gBox, 0, 2)
        )


def _unit(box: Box, bounded: str) -> int:
    return 1 if bounded == box.outer_axis else 16 // box.itemsize


def _swizzle(box: Box) -> cute.Swizzle:
    return cute.make_swizzle((box.line_bytes // 16).bit_length() - 1 if box.swizzled else 0, 4, 3)


def _box_layout(box: Box) -> cute.Layout:
    return cute.make_layout((box.inner, box.outer))
