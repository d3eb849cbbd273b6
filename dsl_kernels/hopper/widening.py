"""An a that is narrower than b. Threads convert it in their registers, where wgmma can read it."""

from typing import Any, Final

from cutlass import Float32, Int32, cute

from dsl_kernels import ptx
from dsl_kernels.elements import ELEMENTS
from dsl_kernels.hopper import wgmma
from dsl_kernels.hopper.block import ThreadBlock
from dsl_kernels.hopper.config import LINE_BYTES

_CHUNK: Final = 16  # The bytes that the swizzle moves together, and an instruction's terms.
_TO_BFLOAT16: Final = """mov.b32 {low, high}, $0; cvt.f32.f16 x, low; cvt.f32.f16 y, high;
    mov.b32 u, x; mov.b32 v, y; prmt.b32 $0, u, v, 0x7632;"""


def start_product(block: ThreadBlock, slot: Int32, first_line: Any, line: int, sums: int) -> list[Any]:
    """Start the wgmmas for a stage's 64 rows from `first_line + line`, which give a thread `sums` sums."""
    layout, thread = block.layout, cute.arch.thread_idx()[0]
    eighth = (thread & 31) >> 2  # Of the thread's rows, modulo 8, which is what the swizzle takes.
    row = first_line + ((thread & 96) >> 1) + eighth
    first = block.stage(slot, layout.a) + row * LINE_BYTES + eighth * _CHUNK + (thread & 3) * 2
    fragments = [
        [
            _pair(block, first ^ chunk, (line + lower) * LINE_BYTES + further)
            for further in (0, 8)
            for lower in (0, 8)
        ]
        for chunk in range(0, LINE_BYTES, _CHUNK)
    ]
    panels = [wgmma.descriptor(block.stage(slot, layout.b) + at * block.panel_bytes) for at in range(2)]
    return wgmma.multiply_registers(block.spec.b.dtype, [ptx.undefined(Float32)] * sums, fragments, panels)


def _pair(block: ThreadBlock, address: Int32, offset: int) -> Int32:
    """Two neighbouring elements. Every fp8 value is exact in both 16-bit types."""
    text = f"""{{ .reg .b16 codes, low, high; .reg .f32 x, y; .reg .b32 u, v;
        ld.shared.b16 codes, [$1+{offset}];
        cvt.rn.f16x2.{ELEMENTS[block.spec.a.dtype].ptx}x2 $0, codes;
        {_TO_BFLOAT16 if block.spec.b.dtype == "bfloat16" else ""} }}"""
    return ptx.asm(text, [Int32], [address])[0]
