"""The numbers that define both schemes, for the kernels and for NumPy alike. Does not import the DSL.

A "row" is a row of A or a column of B: the K values that share one scale.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from math import ldexp, log2, prod
from typing import Final, NamedTuple

# Pairwise coprime. Modulo each complex one, -1 has a square root.
REAL_MODULI: Final = (
    *(256, 255, 253, 251, 247, 241, 239, 233, 229, 227),
    *(223, 217, 211, 199, 197, 193, 191, 181, 179, 173),
)
COMPLEX_MODULI: Final = (
    241,
    233,
    229,
    221,
    205,
    197,
    193,
    181,
    173,
    157,
    149,
    137,
    113,
    109,
    101,
    97,
    89,
    73,
)
FEWEST_MODULI: Final = 8
LIMB_BITS: Final = 42
TABLE_ROWS: Final = 2 * len(COMPLEX_MODULI)
TABLE_SCALE: Final = -98  # the kernel's sums carry this power of two: see `Basis.table`

SLICE_COUNTS: Final = range(3, 19)
VARIANTS: Final = ("base", "ef", "rn", "h")
MAX_SLICED_DEPTH: Final = 2**29  # beyond it a slice would have no bits

TILE: Final = 128  # planes are padded to this many rows and bytes
MAX_DEPTH: Final = 2**17 - TILE  # so many products of two int8 values cannot overflow int32

# Statistics are integers, so that no order of summation can change them.
SEGMENT: Final = 256  # values that are summed against their own largest exponent
KEY_BITS: Final = 20  # a key is a magnitude's biased exponent, then this many bits of its fraction
SUBNORMAL_LIFT: Final = 80  # added to the bias, so that subnormals have true exponents and only 0 has key 0
KEY_BIAS: Final = 1022 + SUBNORMAL_LIFT  # a magnitude is below 2 ** (its key's exponent - KEY_BIAS)
INFINITE_KEY: Final = (2047 + SUBNORMAL_LIFT) << KEY_BITS
NORM_BITS: Final = 15  # magnitudes are rounded up to this many bits below their segment's top
SQUARE_DROP: Final = 8  # bits that a segment's sum of squares sheds, upwards, to fit 32
SQUARE_BITS: Final = 2 * NORM_BITS - SQUARE_DROP
MEAN_BITS: Final = 8  # fraction bits of the logarithms that make a geometric mean

# A logarithm is a float's bits read as fixed point: at most LOG_SLACK below log2, and exact under doubling.
LOG_BITS: Final = 16
LOG_SLACK: Final = 5642  # 0.0861
# A row's level is such a logarithm of its squared norm, or one of these.
INFINITE_LEVEL: Final = 2**30
NAN_LEVEL: Final = INFINITE_LEVEL + 1

SMALLEST_MAGNITUDE: Final = -60  # bfloat16 stand-ins stop at this power of two: their products stay normal
LARGEST_OVERLAP: Final = 32  # and no sum of their products reaches this one


class Summary(NamedTuple):
    """Maxima over an operand's nonzero rows, each scaled to below 1. Logarithms are upper bounds.

    A row's depth is the sum of -log2 over its nonzero magnitudes, divided by K.
    """

    one_norm_and_depth: int = 0
    two_norm_and_depth: int = 0
    depth: int = 0
    zeros: int = 0
    non_finite: int = 0


class Overlap(NamedTuple):
    """Logarithms of maxima over the nonzero elements of Q, a bfloat16 product of the scaled magnitudes."""

    ratio: int = 0  # the larger of |a|_2 |b|_1 and |a|_1 |b|_2, over Q
    smallness: int = 0  # 2^LARGEST_OVERLAP / Q


def moduli_counts(is_complex: bool) -> range:
    return range(FEWEST_MODULI, len(COMPLEX_MODULI if is_complex else REAL_MODULI) + 1)


def symmetric(value: int, modulus: int) -> int:
    """The residue in [-modulus / 2, modulus / 2)."""
    return (value + modulus // 2) % modulus - modulus // 2


def imaginary_unit(modulus: int) -> int:
    return next(root for root in range(modulus) if (root * root + 1) % modulus == 0)


@dataclass(frozen=True)
class Basis:
    """The first `count` moduli, and the weights that turn residues back into an integer.

    A real product has one plane for each modulus. A complex one has two, re + i im and re - i im with i the
    modulus's own imaginary unit: their sum gives the real part and their difference the imaginary part.
    """

    count: int
    is_complex: bool

    @cached_property
    def moduli(self) -> tuple[int, ...]:
        return (COMPLEX_MODULI if self.is_complex else REAL_MODULI)[: self.count]

    @cached_property
    def product(self) -> int:
        return prod(self.moduli)

    @property
    def planes(self) -> int:
        return self.count * (2 if self.is_complex else 1)

    @cached_property
    def wide(self) -> bool:
        """Whether scaled inputs outgrow 64 bits, and results three limbs."""
        return self.product.bit_length() > 3 * LIMB_BITS - 1

    @cached_property
    def bits(self) -> float:
        """log2 of the largest norm of a scaled row. The spare 2% cover rounding, there and in quotients."""
        return log2(0.49 * self.product) / 2

    @cached_property
    def budget(self) -> int:
        """The highest level that a scaled row may have."""
        (bits,) = struct.unpack("<q", struct.pack("<d", 0.49 * self.product))
        return (bits >> (52 - LOG_BITS)) - (1023 << LOG_BITS)

    @cached_property
    def weights(self) -> tuple[tuple[tuple[int, ...], ...], ...]:
        """Limbs, indexed by part (real, imaginary), then modulus."""

        def weight(modulus: int, divisor: int) -> tuple[int, ...]:
            others = self.product // modulus
            return self.limbs_of(symmetric(others * pow(others * divisor, -1, modulus), self.product))

        if not self.is_complex:
            return (tuple(weight(modulus, 1) for modulus in self.moduli),)
        return (
            tuple(weight(modulus, 2) for modulus in self.moduli),
            tuple(weight(modulus, 2 * imaginary_unit(modulus)) for modulus in self.moduli),
        )

    def table(self) -> tuple[object, ...]:
        """The weights as the kernel takes them: a `residues.Table`.

        It reads each residue plus 128 as a multiple of the least subnormal, 2^-1074. So the weights are
        scaled up as far as they can be, and the sums start from minus the share of those 128s.
        """

        def row(limbs: Iterable[int], exponent: int) -> tuple[float, ...]:
            return (*(ldexp(limb, exponent) for limb in limbs), 0.0, 0.0, 0.0, 0.0)[:4]

        excess = 256 if self.is_complex else 128
        starts, weights = [row((), 0)] * 2, [row((), 0)] * TABLE_ROWS
        for part, limbs in enumerate(self.weights):
            starts[part] = row((-excess * sum(column) for column in zip(*limbs, strict=True)), TABLE_SCALE)
            for index, weight in enumerate(limbs):
                weights[part * TABLE_ROWS // 2 + index] = row(weight, 1074 + TABLE_SCALE)
        period = row(self.limbs_of(self.product), TABLE_SCALE)
        return self.count, self.budget, ldexp(1 / self.product, -TABLE_SCALE), period, *starts, tuple(weights)

    def limbs_of(self, value: int) -> tuple[int, ...]:
        """Signed digits, lowest first."""
        limbs = []
        for _ in range(3 if self.wide else 2):
            limbs.append(symmetric(value, 1 << LIMB_BITS))
            value = (value - limbs[-1]) >> LIMB_BITS
        return (*limbs, value)


basis = cache(Basis)


def most_moduli(is_complex: bool, wide: bool) -> int:
    return max(count for count in moduli_counts(is_complex) if basis(count, is_complex).wide == wide)


class Group(NamedTuple):
    """Pairs of slices that share an accumulator: (first + i, diagonal - first - i) for i below `pairs`."""

    diagonal: int
    first: int
    pairs: int


@dataclass(frozen=True)
class Slicing:
    """`count` slices of rows that are `k` long."""

    count: int
    variant: str
    k: int

    @property
    def _spare_bits(self) -> int:
        return 31 - (max(self.k, 1) - 1).bit_length()

    @property
    def width(self) -> int:
        """Bits in a slice, so few that K products fit int32."""
        return min(7, self._spare_bits // 2)

    @property
    def rounds(self) -> bool:
        """Whether digits are rounded to nearest, rather than towards zero."""
        return self.variant in ("rn", "h")

    @property
    def rescales(self) -> bool:
        """Whether a slice takes its weight from what is left of the row, and not from the slice before."""
        return self.variant == "rn"

    @property
    def pairs_per_group(self) -> int:
        if self.variant in ("base", "rn"):
            return 1
        return min(self.count, 1 << (self._spare_bits - 2 * self.width))

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        """In the order in which they are summed."""
        return tuple(
            Group(diagonal, first, min(self.pairs_per_group, diagonal + 1 - first))
            for diagonal in range(self.count)
            for first in range(0, diagonal + 1, self.pairs_per_group)
        )
