"""Complex elements: what `numbers` and `terms` do for real ones. They lie on a multiple of their size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

from cutlass import Boolean, Float32, Float64, Int64

from dsl_kernels import ptx
from dsl_kernels.arguments import Group
from dsl_kernels.elements import COMPLEX
from dsl_kernels.epilogue import numbers
from dsl_kernels.epilogue.arithmetic import fma
from dsl_kernels.formula import before_activation
from dsl_kernels.operands import ROW
from dsl_kernels.spec import EpilogueSpec

PART: Final = {"complex64": Float32, "complex128": Float64}


@dataclass(frozen=True)
class Complex:
    re: Any
    im: Any

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.re + other.re, self.im + other.im)

    def conjugate(self) -> "Complex":
        return Complex(self.re, -self.im)

    def __mul__(self, scale: "Complex") -> "Complex":
        """A real scale stays real, or its zero imaginary part would turn an Inf into NaN."""
        re, im, is_real = self.re * scale.re, self.im * scale.re, scale.im == 0.0
        return Complex(
            ptx.select(is_real, re, fma(-self.im, scale.im, re)),
            ptx.select(is_real, im, fma(self.re, scale.im, im)),
        )

    def fma(self, scale: "Complex", addend: "Complex") -> "Complex":
        return self * scale + addend


def add_product(total: Sequence[Any], x: Complex, y: Complex) -> list[Any]:
    re, im = total
    return [fma(-x.im, y.im, fma(x.re, y.re, re)), fma(x.im, y.re, fma(x.re, y.im, im))]


def add_product_symmetrically(total: Sequence[Any], x: Complex, y: Complex) -> list[Any]:
    """An FMA would round only one of the imaginary part's two products. The `rn` forbids making one."""
    part = type(total[1])
    one, other = (ptx.compute(f"mul.rn.f{part.width}", part, *pair) for pair in ((x.re, y.im), (x.im, y.re)))
    return [add_product(total, x, y)[0], total[1] + (one + other)]


def fetch(dtype: str, address: Int64, enabled: Boolean) -> Any:
    """An element of any type, as `decode` takes it; zero where not enabled."""
    if dtype not in COMPLEX:
        return numbers.fetch(dtype, address, enabled)
    text = f"@$3 ld.global.v2.f{PART[dtype].width} {{$0, $1}}, [$2];"
    return ptx.asm(text, inputs=[address, enabled], tied=[PART[dtype](0)] * 2)


def decode(dtype: str, fetched: Any, number: Any) -> Complex:
    if dtype not in COMPLEX:
        return Complex(numbers.decode(dtype, fetched, number), number(0))
    return Complex(*map(number, fetched))


def store(dtype: str, address: Int64, value: Complex, enabled: Boolean) -> None:
    part = PART[dtype]
    text = f"@$1 st.global.v2.f{part.width} [$0], {{$2, $3}};"
    ptx.asm(text, inputs=[address, enabled, part(value.re), part(value.im)])


class ComplexFormula:
    """Like `terms.Formula`, for a dense product. There is no activation."""

    def __init__(self, spec: EpilogueSpec, group: Group, alpha_im: Float64, beta_im: Float64) -> None:
        self.number = Float64 if "complex128" in (spec.accumulator, spec.out) else Float32
        self.arrays = {name: group.matrix(name, dtype) for name, dtype in spec.terms}
        alpha, beta = map(Complex, group.scalars(), (alpha_im, beta_im))
        if held := self.arrays.pop("beta", None):
            beta = decode(held.dtype, fetch(held.dtype, held.address, Boolean(True)), Float64)
        self.alpha, self.beta = (Complex(self.number(z.re), self.number(z.im)) for z in (alpha, beta))
        self.reads_c = (beta.re != 0.0) | (beta.im != 0.0)

    def fetch(self, name: str, row: Any, col: Any, half: int, inside: Boolean) -> Any:
        array = self.arrays[name]
        return fetch(
            array.dtype, array.at(row, col), inside & self.reads_c if ROW[name].takes_beta else inside
        )

    def value(self, name: str, fetched: Any) -> Complex:
        return decode(self.arrays[name].dtype, fetched, self.number)

    def result(self, parts: Sequence[Any], terms: Sequence[dict[str, Complex]]) -> Complex:
        math: Any = Complex  # Only its `fma` is needed.
        return before_activation(math, Complex(*map(self.number, parts)), terms[0], self.alpha, self.beta)
