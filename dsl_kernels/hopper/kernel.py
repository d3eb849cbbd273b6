"""The persistent kernel, and which warp does what.

Two warpgroups multiply and store. In the third, one warp loads by TMA, one runs the tile scheduler,
and two gather rows or load scales, if there are any.
"""

from typing import Any, Final

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from dsl_kernels.arguments import Arguments, Call, QuantisedCall, unpacked, without_rare
from dsl_kernels.hopper.block import MATH_WARPS, ThreadBlock
from dsl_kernels.hopper.config import SharedLayout, config_of, has_unowned_tiles
from dsl_kernels.hopper.consumer import MathGroup
from dsl_kernels.hopper.four_bits import Parts, PartSteps
from dsl_kernels.hopper.legality import refusal
from dsl_kernels.hopper.producers import GatherWarp, LoadWarp, ScheduleWarp, TermsGatherWarp
from dsl_kernels.hopper.scales import ScaleWarp
from dsl_kernels.hopper.scaling import ScaleSteps
from dsl_kernels.hopper.tma import Maps, make_maps
from dsl_kernels.operands import PARTS
from dsl_kernels.spec import GemmSpec, Geometry

_LOAD_WARP: Final = MATH_WARPS
_SCHEDULE_WARP: Final = MATH_WARPS + 1
_FIRST_GATHER_WARP: Final = MATH_WARPS + 2
_THREADS: Final = 32 * (MATH_WARPS + 4)
_MATH_REGISTERS, _OTHER_REGISTERS = 232, 40


@cute.jit
def launch(spec: cutlass.Constexpr, geometry: Geometry, *flat: Call) -> None:
    _launch(spec, *unpacked(spec, geometry, flat))


@cute.jit
def launch_scaled(
    spec: cutlass.Constexpr, steps: ScaleSteps, geometry: Geometry, *flat: QuantisedCall
) -> None:
    _launch(spec, *_with_scales(spec, steps, geometry, flat))


@cute.jit
def launch_unpacking(
    spec: cutlass.Constexpr, steps: PartSteps, geometry: Geometry, *flat: QuantisedCall
) -> None:
    _launch(spec, *_with_scales(spec, steps, geometry, flat))


def _with_scales(
    spec: GemmSpec, steps: ScaleSteps | PartSteps, geometry: Geometry, flat: tuple[Any, ...]
) -> tuple[Arguments, CUstream]:
    flat, rare = without_rare(spec, flat)
    arguments, stream = unpacked(spec, geometry, flat)
    if isinstance(steps, PartSteps):
        return arguments._replace(scales=(Parts(*(rare[f"b_{name}"] for name in PARTS)), steps)), stream
    a, b = (rare[f"{name}_scales"] for name in ("ba" if spec.swapped else "ab"))
    return arguments._replace(scales=((a, steps.a), (b, steps.b))), stream


def _launch(spec: GemmSpec, arguments: Arguments, stream: CUstream) -> None:
    if reason := refusal(spec):
        raise ValueError(f"{reason}: {spec}")
    layout, cluster = SharedLayout(spec), config_of(spec).cluster
    blocks = cluster * Int32(arguments.geometry.fit.cluster_k) if spec.fitted else cluster
    maps = make_maps(spec, arguments, layout)
    hopper_gemm(spec, _beside(maps, spec, arguments), maps).launch(
        grid=(Int32(arguments.geometry.blocks), 1, 1),
        block=(_THREADS, 1, 1),
        cluster=(blocks, 1, 1) if spec.fitted or cluster > 1 else None,
        smem=layout.bytes,
        min_blocks_per_mp=1,  # Without it, ptxas ignores the moves of registers between warpgroups.
        use_pdl=True,
        stream=stream,
    )


def _beside(maps: Maps, spec: GemmSpec, arguments: Arguments) -> Arguments:
    """Without what the maps already say, as each of a kernel's parameters costs host time."""
    zeroes = has_unowned_tiles(spec)  # Without TMA.
    mapped = ["a", *["b"] * bool(maps.b), *["out"] * (maps.out is not None and not zeroes)]
    unused: Any = None
    strides = arguments.geometry.strides
    batch_only = {name: getattr(strides, name)._replace(row=unused, col=unused) for name in mapped}
    geometry = arguments.geometry._replace(blocks=unused, strides=strides._replace(**batch_only))
    scratch = arguments.scratch if spec.fitted or spec.config.dynamic else unused
    addresses = arguments.addresses._replace(**dict.fromkeys(mapped))
    return arguments._replace(geometry=geometry, addresses=addresses, scratch=scratch)


@cute.kernel
def hopper_gemm(spec: cutlass.Constexpr, arguments: Arguments, maps: Maps) -> None:
    block = ThreadBlock(spec, arguments)
    warp = Int32(cute.arch.make_warp_uniform(cute.arch.warp_idx()))
    if spec.form != "list" and warp == _LOAD_WARP:
        _prefetch(*maps.a, *maps.b, *maps.terms, *maps.parts, maps.out, maps.wide_out)
    block.initialise(warp)

    if warp < MATH_WARPS:
        cute.arch.setmaxregister_increase(_MATH_REGISTERS)
        MathGroup(block, maps, warp >> 2, warp & 3).run()
    else:
        cute.arch.setmaxregister_decrease(_OTHER_REGISTERS)
        if warp == _SCHEDULE_WARP:
            ScheduleWarp(block).run()
        elif warp == _LOAD_WARP:
            LoadWarp(block, maps).run()
        elif cutlass.const_expr(spec.gather and spec.form == "ragged_k"):
            TermsGatherWarp(block, warp - _FIRST_GATHER_WARP).run()
        elif cutlass.const_expr(spec.gather):
            GatherWarp(block, warp - _FIRST_GATHER_WARP).run()
        elif cutlass.const_expr(bool(block.layout.scales)):
            ScaleWarp(block, warp - _FIRST_GATHER_WARP).run()


def _prefetch(*maps: Any) -> None:
    for tensor_map in filter(None, maps):
        cpasync.prefetch_descriptor(tensor_map.atom)
