"""Exact products in Python integers, and the inputs that are hard for an emulated float64."""

import numpy as np


def _integers(x, unit):
    """x / 2^unit, exactly."""
    fractions, exponents = np.frexp(x)
    shifts = np.where(x != 0, exponents - 53 - unit, 0)
    return np.ldexp(fractions, 53).astype(np.int64).astype(object) << shifts.astype(object)


def _unit(*arrays):
    return min(int(np.frexp(x[x != 0])[1].min(initial=53)) for x in arrays) - 53


class Exact:
    """a @ b and |a| @ |b|, the second rounded up where the operands are complex."""

    def __init__(self, a, b):
        self.k = a.shape[1]
        units = [_unit(x.real, x.imag, abs(x)) for x in (a, b)]
        self.unit = sum(units)
        (ar, ai, sa), (br, bi, sb) = (
            [_integers(part, unit) for part in (x.real, x.imag, abs(x))]
            for x, unit in zip((a, b), units, strict=True)
        )
        self.parts = [ar @ br - ai @ bi, ar @ bi + ai @ br] if np.iscomplexobj(a) else [ar @ br]
        self.scale = sa @ sb

    def errors(self, result):
        """Each element's error in units of u (|A||B|), less half of the least subnormal."""
        unit = min(self.unit, _unit(result.real, result.imag), -1075)
        lift, excused = self.unit - unit, 1 << (-1075 - unit)
        squares = 0
        for part, exact in zip((result.real, result.imag), self.parts, strict=False):
            error = np.maximum(abs(_integers(part, unit) - (exact << lift)) - excused, 0)
            # Where |A||B| is 0, any error at all comes out huge.
            squares += (
                np.minimum((error << 73) // np.maximum(self.scale << lift, 1), 2**200).astype(float) ** 2
            )
        return np.sqrt(squares) / 2**20


def normwise_errors(result, a, b):
    """Each element's error in units of u |row of a|_2 |column of b|_2."""
    a_unit, b_unit = (
        (x / np.maximum(x.max(axis, keepdims=True), 5e-324)) for x, axis in ((abs(a), 1), (abs(b), 0))
    )
    norms = np.outer(np.linalg.norm(a_unit, axis=1), np.linalg.norm(b_unit, axis=0))
    # The floor stands for sums of magnitudes that underflow here, and can only overstate an error.
    return Exact(a, b).errors(result) * np.maximum(a_unit @ b_unit, 2.0**-1000) / np.maximum(norms, 1)


def lognormal(rng, shape, phi):
    return (rng.random(shape) - 0.5) * np.exp(phi * rng.standard_normal(shape))


def _graded(rng, n, span):
    scales = 2.0 ** np.rint(np.linspace(-span, span, n))
    return rng.standard_normal((n, n)) * scales, rng.standard_normal((n, n)) / scales[:, None]


def _cyclic(rng, n, span):
    """Demmel's test: no scaling of rows, columns or terms narrows it."""
    x, scales = 1 + rng.random(n), 2.0 ** np.rint(np.linspace(-span, span, n))
    return tuple(
        np.stack([np.roll(values, shift) for shift in range(n)], axis)
        for axis, values in enumerate((x * scales, x / scales))
    )


def hard_inputs(n=64):
    """By name: a, b, and how an automatic count of moduli settles them."""
    rng = np.random.default_rng(5)
    a, b = rng.standard_normal((2, n, n))
    sparse = rng.random((2, n, n)) < 0.05
    zero_rows, even = np.arange(n)[:, None] % 3 > 0, np.arange(n)[:, None] % 2 == 0
    far_apart = 2.0 ** rng.integers(-450, 451, (n, 1))
    statistics, overlap, native = "row statistics", "magnitude product", None
    return {
        "normal": (a, b, statistics),
        "lognormal": (lognormal(rng, (n, n), 1), lognormal(rng, (n, n), 1), statistics),
        "constant": (np.full((n, n), 1 - 2**-53), np.full((n, n), 0.7), statistics),
        "powers of two": (np.full((n, n), -2.0), np.ones((n, n)), statistics),
        "graded 8": (*_graded(rng, n, 8), statistics),
        "graded 16": (*_graded(rng, n, 16), native),
        "graded 40": (*_graded(rng, n, 40), native),
        "cyclic 8": (*_cyclic(rng, n, 8), statistics),
        "cyclic 16": (*_cyclic(rng, n, 16), native),
        "cyclic 400": (*_cyclic(rng, n, 400), native),
        "lower times upper": (np.tril(a), np.triu(b), overlap),
        "upper times upper": (np.triu(a), np.triu(b), overlap),
        "5% dense": (a * sparse[0], b * sparse[1], overlap),
        "complementary zeros": (a * even.T, b * ~even, overlap),
        "identity": (np.eye(n), b, overlap),
        "noisy identities": (np.eye(n) + 1e-20 * a, np.eye(n) + 1e-20 * b, native),
        "zero rows": (a * zero_rows, b * zero_rows.T, statistics),
        "zero": (0 * a, b, statistics),
        "subnormal": (a * 2.0**-1050, b * 2.0**600, statistics),
        "subnormal result": (a * 2.0**-600, b * 2.0**-460, statistics),
        "nearly overflowing": (a / abs(a).max() * np.finfo(float).max, b * 2.0**-20, statistics),
        "rows far apart": (a * far_apart, b * far_apart.T, statistics),
    }
