"""Fetches one element's terms and evaluates the formula, however a kernel lays its elements out."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float64, Int32, Int64, Uint32

from dsl_kernels import ptx
from dsl_kernels.arguments import Group, Matrix
from dsl_kernels.epilogue import arithmetic, numbers
from dsl_kernels.formula import ACTIVATIONS, activate, before_activation
from dsl_kernels.operands import FACTORS, ROW
from dsl_kernels.spec import EpilogueSpec

Step = tuple[int, int]


class Formula:
    """One group's epilogue: fetches its terms and combines them. Making one may read beta from memory."""

    def __init__(self, spec: EpilogueSpec, group: Group) -> None:
        self.spec = spec
        self.number = Int32 if spec.modular else numbers.NUMBER[spec.arithmetic]
        self.listed, self.overflow = group.listed, group.arguments.geometry.overflow
        self.arrays = {name: group.matrix(name, dtype) for name, dtype in spec.terms}
        alpha, beta = group.scalars()
        if held := self.arrays.pop("beta", None):
            exists = held.address != 0  # A list's member may have a number instead.
            beta = ptx.select(exists, numbers.load(held.dtype, held.address, Float64, exists), beta)
        self.alpha, self.beta = self.number(alpha), self.number(beta)
        self.reads_c = beta != 0.0
        self.numbers = {n: self.number(group.number(n)) for n in spec.extras if n not in self.arrays}
        self.second_half = group.extent("m" if spec.transposed else "n") if spec.gated else None
        self.modulus = _Modulus(group.matrix("bias", "int32")) if spec.modular else None

    def axis(self, name: str) -> str:
        """The kernel's axis that a vector lies along, or "mn" for a term of the result's shape."""
        axes = self.spec.axes_of(name)
        return {"m": "n", "n": "m"}.get(axes, axes) if self.spec.transposed else axes

    def halves(self, name: str) -> range:
        return self.spec.halves_of(name)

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
        is_doubled = len(self.halves(name)) > 1 and "n" in ROW[name].axes
        down, across = (1, 0) if self.spec.transposed else (0, 1)  # One of the caller's columns.
        first = array
        if is_doubled and self.spec.interleaved:
            first = Matrix(array.dtype, array.address, array.row * (1 + down), array.col * (1 + across))
        address = first.at(row, col) + first.distance(*step)
        if half and is_doubled:
            distance = 1 if self.spec.interleaved else self.second_half
            address += array.distance(*((distance, 0) if down else (0, distance)))
        return address, inside & self.is_read(name)

    def is_read(self, name: str) -> Boolean:
        """Not c if beta is 0, nor a term that a list's member lacks."""
        wanted = self.reads_c if ROW[name].takes_beta else Boolean(True)
        return wanted & (self.arrays[name].address != 0) if self.listed else wanted

    def value(self, name: str, bits: Any) -> Any:
        array = self.arrays[name]
        value = numbers.decode(array.dtype, bits, self.number)
        if self.listed and name in FACTORS:
            value = ptx.select(array.address != 0, value, 1)
        return value

    def result(self, accumulators: Sequence[Any], terms: Sequence[dict[str, Any]]) -> Any:
        """The element, not yet rounded, from one accumulator or from a gate's two."""
        if self.modulus is not None:
            return self.modulus.reduce(sum(terms[0].values(), accumulators[0]))
        if self.spec.is_identity:
            return accumulators[0]
        scalars = (None, None) if self.spec.exact else (self.alpha, self.beta)
        pairs = zip(map(self.number, accumulators), terms, strict=True)
        halves = [before_activation(arithmetic, *pair, *scalars) for pair in pairs]
        extras = [(self.numbers | terms[0])[name] for name in self.spec.extras]
        return activate(arithmetic, self.spec.activation, halves + extras)

    def all_results(self, accumulators: Sequence[Any], terms: Sequence[dict[str, Any]]) -> list[Any]:
        """That of `out`, then each half's of `wide_out`, and then any share of a dot."""
        extras = [(self.numbers | terms[0])[name] for name in self.spec.extras]
        if "kept" in self.arrays:
            others = {name: value for name, value in terms[0].items() if name != "row_scale"}
            y = before_activation(arithmetic, accumulators[0], others, self.alpha, self.beta)
            inputs = [y, *extras, terms[0]["row_scale"], *(half["kept"] for half in terms)]
            return ACTIVATIONS[self.spec.activation].evaluate(arithmetic, inputs)
        pairs = zip(accumulators, terms, strict=True)
        halves = [before_activation(arithmetic, *pair, self.alpha, self.beta) for pair in pairs]
        return [activate(arithmetic, self.spec.activation, halves + extras), *halves]

    def report_overflow(self, results: Sequence[Any], inside: Sequence[Boolean]) -> None:
        """If any of those that are inside the result is NaN, or rounds past int32."""
        low, high = (self.number(end - (0 if self.spec.exact else 0.5)) for end in (-(2**31), 2**31))
        lost = Boolean(False)
        for value, is_inside in zip(map(self.number, results), inside, strict=True):
            lost = ptx.select((value >= low) & (value < high), lost, lost | is_inside)
        ptx.report(self.overflow, lost)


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
