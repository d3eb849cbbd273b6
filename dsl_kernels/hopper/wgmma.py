"""The wgmma instruction, written out so that one code path serves every type, layout and width."""

from typing import Any, Final

from cutlass import Boolean, Int32

from dsl_kernels import ptx
from dsl_kernels.elements import BYTE_INTEGERS, ELEMENTS, HALF
from dsl_kernels.hopper.config import LINE_BYTES, MMA_ROWS, Side
from dsl_kernels.spec import GemmSpec

STEPS: Final = 4  # An instruction is 32 bytes deep.

# A matrix descriptor counts in 16 bytes. Its low word has the address and the step between blocks of 64
# places (read only along m or n); its high word has the step between groups of 8 lines and the swizzle.
_DESCRIPTOR_LOW: Final = (MMA_ROWS * LINE_BYTES // 16) << 16
_DESCRIPTOR_HIGH: Final = (8 * LINE_BYTES // 16) | (1 << 30)


def descriptor(shared: Int32) -> Int32:
    """The low word for a tile at this address. Adding `bytes // 16` moves it."""
    return ((shared & 0x3FFFF) >> 4) | _DESCRIPTOR_LOW


def step_distance(side: Side) -> int:
    """What moves a descriptor one instruction along k."""
    return (LINE_BYTES if side.k_major else side.depth * LINE_BYTES) // STEPS // 16


def multiply(
    spec: GemmSpec,
    sides: tuple[Side, Side],
    sums: list[Any],
    a: Int32,
    b: Int32,
    accumulate: Boolean,
    steps: int = STEPS,
) -> list[Any]:
    """Start `sums` (+)= 64 rows of a times `2 * len(sums)` columns of b, over the first steps of a stage."""
    integer = spec.a.dtype in BYTE_INTEGERS
    shape = f"m{MMA_ROWS}n{2 * len(sums)}k{sides[0].depth // STEPS}"
    types = f"{'s32' if integer else 'f32'}.{ELEMENTS[spec.a.dtype].ptx}.{ELEMENTS[spec.b.dtype].ptx}"
    modifiers = "" if integer else ", 1, 1"
    if spec.a.dtype in HALF:
        modifiers += "".join(f", {int(not side.k_major)}" for side in sides)
    count, registers = len(sums), ptx.operands(0, len(sums))
    lines = ["{ .reg .b32 low; .reg .b64 a, b;"]
    for step in range(steps):
        for place, (name, side) in enumerate(zip("ab", sides, strict=True)):
            lines.append(f"add.s32 low, ${count + place}, {step * step_distance(side)};")
            lines.append(f"mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};")
        keep = "1" if step else f"${count + 2}"
        lines.append(
            f"wgmma.mma_async.sync.aligned.{shape}.{types} {{{registers}}}, a, b, {keep}{modifiers};"
        )
    return ptx.asm("\n".join([*lines, "}"]), inputs=[a, b, accumulate], tied=sums)


def multiply_registers(
    dtype: str, sums: list[Any], a: list[list[Int32]], panels: list[Int32], adds: bool = False
) -> list[Any]:
    """Start, and commit, `sums` (+)= a times b. a has four registers for each step, and b lies along k."""
    count, kind = len(sums), ELEMENTS[dtype].ptx
    instruction = f"wgmma.mma_async.sync.aligned.m{MMA_ROWS}n{2 * count}k16.f32.{kind}.{kind}"
    lines = ["{ .reg .b32 low; .reg .b64 b; wgmma.fence.sync.aligned;"]
    for step in range(len(a)):
        panel, place = divmod(step, STEPS)
        lines.append(f"add.s32 low, ${count + panel}, {place * LINE_BYTES // STEPS // 16};")
        lines.append(f"mov.b64 b, {{low, {_DESCRIPTOR_HIGH}}};")
        own = ptx.operands(count + len(panels) + 4 * step, 4)
        lines.append(
            f"{instruction} {{{ptx.operands(0, count)}}}, {{{own}}}, b, {int(adds or step > 0)}, 1, 1, 0;"
        )
    lines.append("wgmma.commit_group.sync.aligned; }")
    return ptx.asm("\n".join(lines), inputs=[*panels, *(each for four in a for each in four)], tied=sums)


def begin() -> None:
    ptx.asm("wgmma.fence.sync.aligned;")


def commit() -> None:
    ptx.asm("wgmma.commit_group.sync.aligned;")


def wait_for_all_but_last() -> None:
    ptx.asm("wgmma.wait_group.sync.aligned 1;")


def finish(sums: list[Any]) -> list[Any]:
    """Wait for every wgmma. The sums pass through, so that the compiler cannot read them earlier."""
    return ptx.asm("wgmma.wait_group.sync.aligned 0;", tied=sums)
