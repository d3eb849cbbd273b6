"""The epilogue of one element, however a kernel lays its elements out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32

from dsl_kernels import ptx
from dsl_kernels.arguments import Group, Matrix
from dsl_kernels.epilogue import numbers
from dsl_kernels.epilogue.activations import activate
from dsl_kernels.spec import EpilogueSpec

Step = tuple[int, int]


class Terms(NamedTuple):
    """What joins one accumulator. Those that the spec lacks are None."""

    alpha: Any = None
    row_scale: Any = None
    bias: Any = None
    c: Any = None


class Formula:
    """One group's epilogue: fetches its terms and combines them."""

    def __init__(self, spec: EpilogueSpec, group: Group) -> None:
        self.spec = spec
        self.number = Int32 if spec.modular else numbers.NUMBER[spec.arithmetic]
        self.listed = group.listed
        alpha, beta = group.scalars()
        self.alpha, self.beta = self.number(alpha), self.number(beta)
        self.reads_c = beta != 0.0
        dtypes = {
            "alpha": "float32" if spec.alpha_vector else None,
            "row_scale": "float32" if spec.row_scale else None,
            "bias": None if spec.modular else spec.bias,
            "c": spec.c,
        }
        self.arrays: dict[str, Matrix] = {
            name: group.matrix(name, dtype) for name, dtype in dtypes.items() if dtype is not None
        }
        self.second_half = group.extent("m" if spec.transposed else "n") if spec.gated else None
        self.modulus = _Modulus(group.matrix("bias", "int32")) if spec.modular else None

    def axis(self, name: str) -> str:
        """The axis that a vector (alpha, row_scale or bias) lies along."""
        return "m" if (name == "row_scale") != self.spec.transposed else "n"

    def fetch(self, name: str, row: Any, col: Any, half: int, inside: Boolean, step: Step = (0, 0)) -> Any:
        """Start reading a term's bits, which `value` turns into a number once they are needed.

        A constant `step` from (row, col) costs less address arithmetic than a changed row and column.
        """
        address, inside = self._locate(name, row, col, half, inside, step)
        return ptx.load_bits(self.arrays[name].itemsize, address, inside)

    def prefetch(self, name: str, row: Any, col: Any, half: int, inside: Boolean, step: Step) -> None:
        """Bring a term into L2."""
        ptx.asm("@$1 prefetch.global.L2 [$0];", inputs=self._locate(name, row, col, half, inside, step))

    def _locate(
        self, name: str, row: Any, col: Any, half: int, inside: Boolean, step: Step
    ) -> tuple[Int64, Boolean]:
        array = self.arrays[name]
        address = array.at(row, col) + array.distance(*step)
        if half and name != "row_scale":
            second = (self.second_half, 0) if self.spec.transposed else (0, self.second_half)
            address += array.distance(*second)
        if name == "c":
            inside &= self.reads_c
        if self.listed:
            inside &= array.address != 0
        return address, inside

    def value(self, name: str, bits: Any) -> Any:
        array = self.arrays[name]
        value = numbers.decode(array.dtype, bits, self.number)
        if self.listed and name in ("alpha", "row_scale"):
            value = ptx.select(array.address != 0, value, 1)
        return value * self.alpha if name == "alpha" else value

    def result(self, accumulators: Sequence[Any], terms: Sequence[Terms]) -> Any:
        """The element, not yet rounded, from one accumulator or from a gate's two."""
        if self.modulus is not None:
            c = terms[0].c
            return self.modulus.reduce(accumulators[0] if c is None else accumulators[0] + c)
        if self.spec.is_identity:
            return accumulators[0]
        return activate(self.spec.activation, *map(self._linear, accumulators, terms))

    def _linear(self, accumulator: Any, terms: Terms) -> Any:
        value = self.number(accumulator)
        if terms.row_scale is not None:
            value *= terms.row_scale
        alpha = self.alpha if terms.alpha is None else terms.alpha
        if self.spec.exact:
            value = value if terms.bias is None else value + terms.bias
            return value if terms.c is None else value + terms.c
        value = value * alpha if terms.bias is None else numbers.fma(value, alpha, terms.bias)
        return value if terms.c is None else numbers.fma(terms.c, self.beta, value)


class _Modulus:
    """Symmetric residues by Barrett's method, for |x| <= 2^31 - 2p."""

    def __init__(self, source: Matrix) -> None:
        self.p = Uint32(ptx.load_bits(4, source.address))
        self.half = self.p >> 1
        self.reciprocal = Uint32(0xFFFFFFFF) // self.p
        # Makes x unsigned, and turns the symmetric range into 0..p-1.
        self.shift = Uint32(0x7FFFFFFF) // self.p * self.p + self.half

    def reduce(self, x: Int32) -> Int32:
        shifted = Uint32(x) + self.shift
        rest = shifted - ptx.compute("mul.hi.u32", Uint32, shifted, self.reciprocal) * self.p  # Below 2p.
        return Int32(ptx.compute("min.u32", Uint32, rest, rest - self.p) - self.half)
