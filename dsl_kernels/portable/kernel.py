"""The kernel: every warp finds the tile, takes part in loading it, and multiplies its own share."""

from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, cute
from cutlass.memory import SmemAllocator

from dsl_kernels import ptx
from dsl_kernels.arguments import (
    Arguments,
    Call,
    Group,
    QuantisedCall,
    make_scheduler,
    report_bad_boundaries,
    unpacked,
    without_rare,
)
from dsl_kernels.epilogue.fragments import FragmentEpilogue, zero_tile
from dsl_kernels.operands import PARTS
from dsl_kernels.portable import coded
from dsl_kernels.portable.config import LINE_BYTES, refusal
from dsl_kernels.portable.decoding import DecodingMainloop
from dsl_kernels.portable.mainloop import Mainloop, accumulate
from dsl_kernels.portable.store import store_results
from dsl_kernels.spec import Geometry
from schedulers.tile import DONE, UNOWNED, Block, Tile


@cute.jit
def launch(spec: Constexpr, geometry: Geometry, *flat: Call) -> None:
    _launch(spec, refusal(spec), *unpacked(spec, geometry, flat))


@cute.jit
def launch_decoding(
    spec: Constexpr, parts: coded.PartsOfBoth, geometry: Geometry, *flat: QuantisedCall
) -> None:
    _launch(spec, coded.refusal(spec), *_with_parts(spec, parts, geometry, flat))


def _with_parts(
    spec: Any, parts: coded.PartsOfBoth, geometry: Geometry, flat: tuple[Any, ...]
) -> tuple[Arguments, CUstream]:
    flat, rare = without_rare(spec, flat)
    arguments, stream = unpacked(spec, geometry, flat)

    def used(name: str) -> Any:
        """The addresses and the `Parts`, less those of absent arrays."""
        coding = getattr(spec.config, name)
        if not (coding and coding.scale_dtype):
            return None
        absent = dict.fromkeys(part for part in PARTS if not coding.dtype_of(part))
        addresses = tuple(absent.get(part, rare[f"{name}_{part}"]) for part in PARTS)
        return addresses, getattr(parts, name)._replace(**absent)

    return arguments._replace(scales=(used("a"), used("b"))), stream


def _launch(spec: Any, reason: str | None, arguments: Arguments, stream: CUstream) -> None:
    if reason:
        raise ValueError(reason)
    _gemm(spec, arguments).launch(
        grid=(Int32(arguments.geometry.blocks), 1, 1),
        block=(spec.config.threads, 1, 1),
        min_blocks_per_mp=spec.config.resident,
        preferred_smem_carveout=100,  # Left out, the DSL would ask a GPU while compiling.
        stream=stream,
        use_pdl=ptx.has_dependent_launch() and not spec.limited,
    )


@cute.kernel
def _gemm(spec: Constexpr, arguments: Arguments) -> None:
    config, epilogue = spec.config, spec.epilogue
    shared = Int32(SmemAllocator().allocate(config.shared_bytes(spec.a.dtype), LINE_BYTES).toint())
    block = Block(config.m // epilogue.halves_m, config.n // epilogue.halves_n, config.k)
    scheduler = make_scheduler(spec, arguments, block)
    index = cute.arch.block_idx()[0]
    ptx.wait_for_earlier_kernels()
    if cutlass.const_expr(not spec.limited):
        ptx.let_next_kernel_start()

    cursor, tile = scheduler.locate(scheduler.start(), index)
    while tile.group != DONE:
        if cutlass.const_expr(spec.form in ("ragged_m", "ragged_n")):
            if tile.group == UNOWNED:
                _zero(spec, arguments, tile)
            else:
                _compute(spec, arguments, tile, shared)
        else:
            _compute(spec, arguments, tile, shared)
        index += cute.arch.grid_dim()[0]
        cursor, tile = scheduler.locate(cursor, index)
    report_bad_boundaries(spec, arguments, cute.arch.thread_idx()[0], config.threads)


def _compute(spec: Any, arguments: Arguments, tile: Tile, shared: Int32) -> None:
    group = Group(arguments, tile.group, listed=spec.form == "list", split=tile.split)
    decodes = isinstance(spec.config, coded.DecodingConfig)
    mainloop = (DecodingMainloop if decodes else Mainloop)(spec, group, tile, shared)
    row, col = tile.row + mainloop.warp_row, tile.col + mainloop.warp_col
    rows = range(0, mainloop.rows, 16)
    epilogue = partial(FragmentEpilogue, spec.epilogue, group, tile, row, rows, col, mainloop.cols)
    # Making one sends for the terms, which L2 then holds. The registers could not keep it through the sum.
    sums = mainloop.arrange(accumulate(mainloop, meanwhile=epilogue))
    loaded = [] if spec.epilogue.gated else [name for name, _ in spec.epilogue.terms]
    store_results(epilogue(loaded), sums)


def _zero(spec: Any, arguments: Arguments, tile: Tile) -> None:
    out = Group(arguments, Int32(0)).matrix("out", spec.out.dtype)
    zero_tile(out, tile, spec.out.contiguous, cute.arch.thread_idx()[0], spec.config.threads)
