"""Moves 16-byte chunks, each four Int32 words, between registers and memory."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Int32, Int64, Uint64

from dsl_kernels import ptx

Chunk = tuple[Int32, ...]


def position(index: Int64, lines: Int32, per_line: Int32) -> tuple[Int64, Int32, Int32]:
    """The matrix, the line and the place in it of chunk `index` of a stack of matrices."""
    lines_before = Int64(Uint64(index) // Uint64(per_line))
    matrix = Int64(Uint64(lines_before) // Uint64(lines))
    return matrix, Int32(lines_before) - Int32(matrix) * lines, Int32(index) - Int32(lines_before) * per_line


def load(address: Int64, enabled: Boolean) -> Chunk:
    """An aligned chunk of global memory, or zeros where not enabled."""
    text = "@$5 ld.global.v4.b32 {$0, $1, $2, $3}, [$4];"
    return tuple(ptx.asm(text, inputs=[address, enabled], tied=[Int32(0)] * 4))


def gather(size: int, address: Int64, step: Int64, count: Int32) -> Chunk:
    """A chunk of `size`-byte elements that lie `step` bytes apart. Those from `count` on are zero, unread."""
    return join(size, [ptx.load_bits(size, address + step * at, count > at) for at in range(16 // size)])


def join(size: int, elements: Sequence[Any]) -> Chunk:
    """The words that hold these elements, each given in the low bytes of a register."""
    if size == 8:
        return tuple(Int32(element >> shift) for element in elements for shift in (0, 32))
    while size < 4:
        pairs = zip(elements[::2], elements[1::2], strict=True)
        elements = [ptx.compute("prmt.b32", Int32, *pair, 0x5410 if size == 2 else 0x1140) for pair in pairs]
        size *= 2
    return tuple(elements)


def store(address: Int64, chunk: Sequence[Any], enabled: Boolean | bool = True) -> None:
    """Write a chunk, or its first one or two words, to an address that is a multiple of their size."""
    words = ptx.operands(2, len(chunk))
    kind, words = (f"v{len(chunk)}.b32", f"{{{words}}}") if len(chunk) > 1 else ("b32", words)
    ptx.asm(f"@$1 st.global.{kind} [$0], {words};", inputs=[address, Boolean(enabled), *chunk])


def store_shared(address: Int32, chunk: Chunk) -> None:
    ptx.asm("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", inputs=[address, *chunk])
