"""The warp MMA of each element type, and the widening of types that are multiplied as another."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Float64, Int32

from dsl_kernels import ptx
from dsl_kernels.elements import ELEMENTS, FP8
from dsl_kernels.portable.reader import A_ORDER, B_ORDER, Fragment
from dsl_kernels.spec import GemmSpec


def multiply(
    spec: GemmSpec, sums: list[Fragment], a: Sequence[Fragment], b: Sequence[Fragment]
) -> list[Fragment]:
    """Adds one step's products to the 16 x 8 accumulators, which are listed row by row."""
    if spec.a.dtype not in FP8:
        widened = ([[_widen(spec, word) for word in fragment] for fragment in side] for side in (a, b))
        return _outer_product(spec, sums, *widened)
    for terms in (0, 1):
        wide_a = [_widen_fp8(spec.a.dtype, fragment, A_ORDER, terms) for fragment in a]
        wide_b = [_widen_fp8(spec.b.dtype, fragment, B_ORDER, terms) for fragment in b]
        sums = _outer_product(spec, sums, wide_a, wide_b)
    return sums


def _outer_product(
    spec: GemmSpec, sums: list[Fragment], a: Sequence[Fragment], b: Sequence[Fragment]
) -> list[Fragment]:
    columns = [fragment[first : first + 2] for fragment in b for first in (0, 2)]
    sums = list(sums)
    for i, rows in enumerate(a):
        for j in range(len(columns))[:: -1 if i % 2 else 1]:  # Turning round reuses an operand's registers.
            sums[i * len(columns) + j] = _mma(spec, sums[i * len(columns) + j], rows, columns[j])
    return sums


def _mma(spec: GemmSpec, four: Fragment, a: Fragment, b: Fragment) -> Fragment:
    if spec.epilogue.accumulator == "int32":
        kinds = f"{ELEMENTS[spec.a.dtype].ptx}.{ELEMENTS[spec.b.dtype].ptx}"
        return _issue(f"m16n8k32.row.col.s32.{kinds}.s32", four, a, b)
    if spec.epilogue.accumulator == "float32":
        kind = ELEMENTS["float16" if spec.a.dtype in FP8 else spec.a.dtype].ptx
        variant = f"m16n8k{8 if kind == 'tf32' else 16}.row.col.f32.{kind}.{kind}.f32"
        if spec.promotes:
            return [old + new for old, new in zip(four, _issue(variant, [Float32(0)] * 4, a, b), strict=True)]
        return _issue(variant, four, a, b)
    if ptx.target_capability() >= 90:
        return _issue("m16n8k8.row.col.f64.f64.f64.f64", four, a, b)
    pairs = [four[:2], four[2:]]
    for word, (rows, terms) in zip(a, A_ORDER, strict=True):
        pairs[rows] = _issue("m8n8k4.row.col.f64.f64.f64.f64", pairs[rows], [word], [b[terms]])
    return [*pairs[0], *pairs[1]]


def _issue(variant: str, c: Fragment, a: Fragment, b: Fragment) -> Fragment:
    sums, left, right = (
        ptx.operands(0, len(c)),
        ptx.operands(len(c), len(a)),
        ptx.operands(len(c) + len(a), len(b)),
    )
    text = f"mma.sync.aligned.{variant} {{{sums}}}, {{{left}}}, {{{right}}}, {{{sums}}};"
    return ptx.asm(text, inputs=[*a, *b], tied=c)


def _widen(spec: GemmSpec, word: Any) -> Any:
    if spec.a.dtype != "float32":
        return word
    if spec.tf32:  # The instruction itself would truncate.
        return ptx.compute("cvt.rna.tf32.f32", Int32, word.bitcast(Float32))
    return ptx.compute("cvt.f64.f32", Float64, word.bitcast(Float32))


def _widen_fp8(dtype: str, fragment: Fragment, order: Sequence[tuple[int, int]], terms: int) -> Fragment:
    """Half a step as a float16 fragment. That permutes the terms, but those of A and B alike."""
    return [fp8_pair(dtype, fragment[order.index((places, terms))], pair) for places, pair in order]


def fp8_pair(dtype: str, word: Int32, pair: int) -> Int32:
    """The low or the high two bytes of a word, exactly, as two float16."""
    if dtype == "float8_e4m3fn" and ptx.target_capability() >= 89:
        text = f"{{ .reg .b16 x0, x1; mov.b32 {{x0, x1}}, $1; cvt.rn.f16x2.e4m3x2 $0, x{pair}; }}"
        return ptx.asm(text, [Int32], [word], pure=True)[0]
    spread = ptx.compute("prmt.b32", Int32, word, 0, 0x3424 if pair else 0x1404)
    if dtype == "float8_e5m2":
        return spread
    magnitude = spread & 0x7F007F00
    shifted = magnitude >> 1  # As a float16 it is 2^8 too small.
    nan = (shifted + 0x00800080) & 0x40004000  # Only the code of NaN carries into the exponent's top bit.
    return ptx.compute("mul.rn.f16x2", Int32, (spread ^ magnitude) | shifted | nan, 0x5C005C00)
