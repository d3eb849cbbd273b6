"""Both schemes in NumPy. The kernels give the same bits.

Operands come as rows, so `b` is N x K. Products of int8 values are exact in float64, which lets BLAS do them.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dsl_kernels.ozaki.constants import INFINITE_LEVEL, LIMB_BITS, LOG_BITS, Basis, Slicing, imaginary_unit
from planner.backends.ozaki.options import Scheme
from planner.backends.ozaki.statistics import Rows, parts_of

_HALF_BITS = 40  # scaled values reach 2^78, so they are reduced in two halves


def product(scheme: Scheme, a: np.ndarray, a_rows: Rows, b: np.ndarray, b_rows: Rows) -> np.ndarray:
    """a @ b.T. Rows that hold NaN or Inf are multiplied natively."""
    bad_a, bad_b = a_rows.level >= INFINITE_LEVEL, b_rows.level >= INFINITE_LEVEL
    finite_a, finite_b = np.where(bad_a[:, None], 0, a), np.where(bad_b[:, None], 0, b)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        if isinstance(scheme, Basis):
            result = _by_residues(scheme, finite_a, a_rows.level, finite_b, b_rows.level)
        else:
            result = _by_slices(scheme, finite_a, finite_b)
        result[bad_a] = a[bad_a] @ b.T
        result[:, bad_b] = a @ b[bad_b].T
    return result


def _symmetric(x: np.ndarray, modulus: int) -> np.ndarray:
    """Exact for integers below 2^50, and several times faster than the integer remainder."""
    return x - modulus * np.floor((x + modulus // 2) / modulus)


def _residues(basis: Basis, x: np.ndarray, shifts: np.ndarray) -> Iterator[list[np.ndarray]]:
    """For each modulus, its planes."""
    halves = []
    for part in parts_of(x):
        whole = np.rint(np.ldexp(part, shifts[:, None]))
        high = np.rint(whole * 2.0**-_HALF_BITS)
        halves.append((high, whole - high * 2.0**_HALF_BITS))
    for modulus in basis.moduli:
        planes = [high * pow(2, _HALF_BITS, modulus) + low for high, low in halves]
        if basis.is_complex:
            real, turned = planes[0], planes[1] * imaginary_unit(modulus)
            planes = [real + turned, real - turned]
        yield [_symmetric(plane, modulus) for plane in planes]


def _from_limbs(limbs: np.ndarray) -> np.ndarray:
    value = limbs[-1]
    for limb in limbs[-2::-1]:
        value = value * 2.0**LIMB_BITS + limb
    return value


def _by_residues(
    basis: Basis, a: np.ndarray, a_levels: np.ndarray, b: np.ndarray, b_levels: np.ndarray
) -> np.ndarray:
    a_shifts, b_shifts = (
        ((basis.budget - levels) >> (LOG_BITS + 1)).astype(np.int32) for levels in (a_levels, b_levels)
    )
    weights = np.array(basis.weights, np.float64)
    sums = np.zeros((len(weights), weights.shape[2], len(a), len(b)))  # exact: every limb stays below 2^53
    planes = zip(basis.moduli, _residues(basis, a, a_shifts), _residues(basis, b, b_shifts), strict=True)
    for index, (modulus, a_planes, b_planes) in enumerate(planes):
        terms = [_symmetric(x @ y.T, modulus) for x, y in zip(a_planes, b_planes, strict=True)]
        if basis.is_complex:
            terms = [terms[0] + terms[1], terms[0] - terms[1]]
        for part, term in enumerate(terms):
            sums[part] += np.multiply.outer(weights[part, index], term)

    result = np.empty((len(a), len(b)), a.dtype)
    period = np.array(basis.limbs_of(basis.product), np.float64)
    for out, limbs in zip(parts_of(result), sums, strict=True):
        limbs -= np.multiply.outer(period, np.rint(_from_limbs(limbs) / float(basis.product)))
        np.ldexp(_from_limbs(limbs), -np.add.outer(a_shifts, b_shifts), out=out)
    return result


def _slices(slicing: Slicing, x: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each slice's digits, and for each row the exponent of their weight."""
    digits, exponents = [], []
    exponent = np.zeros(len(x), np.int32)
    for index in range(slicing.count):
        top = np.full(len(x), -1, np.int32)  # which puts a slice right below the one before
        if index == 0 or slicing.rescales:
            fraction, above = np.frexp(np.abs(x).max(axis=1, initial=0))
            top = np.where(fraction > 0, above - ((fraction == 0.5) & slicing.rounds), top)
        step = top + 1 - slicing.width
        x = np.ldexp(x, -step[:, None])
        digits.append(np.rint(x) if slicing.rounds else np.trunc(x))
        x -= digits[-1]
        exponent = exponent + step
        exponents.append(exponent)
    return digits, exponents


def _by_slices(slicing: Slicing, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    (a_digits, a_exponents), (b_digits, b_exponents) = _slices(slicing, a), _slices(slicing, b)
    leading = np.add.outer(a_exponents[0], b_exponents[0])
    total, lost = np.zeros(leading.shape), np.zeros(leading.shape)
    for diagonal, first, pairs in slicing.groups:
        exact = sum(a_digits[p] @ b_digits[diagonal - p].T for p in range(first, first + pairs))
        term = np.ldexp(exact, np.add.outer(a_exponents[first], b_exponents[diagonal - first]) - leading)
        # Up to 171 plain additions would break the bound, so each one's rounding error is kept.
        rounded = total + term
        share = rounded - total
        lost += (total - (rounded - share)) + (term - share)
        total = rounded
    return np.ldexp(total + lost, leading)
