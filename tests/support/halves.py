"""The `fp16x3` scheme in NumPy, the bound that it must keep, and the inputs that are hard for it.

float64 holds every product of two float32 values exactly, and its sums err by 2^-30 of the bound.
"""

import numpy as np
from hypothesis import strategies as st

from dsl_kernels.fp16x3.specs import LEAST_NORMAL, LOW_BITS, TOP, least_trusted

LARGEST, LEAST = float(np.finfo("float32").max), 2.0**-149


def _parts(x):
    return [x.real, x.imag] if np.iscomplexobj(x) else [x]


def _wide(x):
    return x.astype(np.result_type(x, "float64"))


def _truncated(x):
    """To float32, towards zero."""
    nearest = x.astype("float32")
    return np.where(abs(nearest) > abs(x), np.nextafter(nearest, np.float32(0)), nearest)


def _on_tensor_cores(x, y):
    total = np.zeros((len(x), len(y)), "float32")
    for k in range(0, x.shape[1], 16):
        total = _truncated(total + _wide(x[:, k : k + 16]) @ _wide(y[:, k : k + 16]).T)
    return total


def _split(rows):
    """Each row's shift and doubt, and the highs and lows for each real product."""
    sizes = np.maximum.reduce([abs(part).view("uint32") for part in _parts(rows)])
    largest = sizes.max(axis=1)
    shifts = TOP + 126 - (largest >> 23).astype(int)
    least = np.where(sizes > 0, sizes, largest[:, None]).min(axis=1).view("float32")
    is_doubted = (np.ldexp(least, shifts) < LEAST_NORMAL) | np.isinf(largest.view("float32"))
    doubts = np.where((largest == 0) | np.isnan(largest.view("float32")), -1, is_doubted)
    values = [np.ldexp(part, shifts[:, None]) for part in _parts(rows)]
    values += [sum(values)] * (len(values) > 1)
    highs = [x.astype("float16") for x in values]
    lows = [((x - high) * 2**LOW_BITS).astype("float16") for x, high in zip(values, highs, strict=True)]
    return shifts, doubts, list(zip(highs, lows, strict=True))


@np.errstate(all="ignore")
def emulate(a, b):
    """The emulated product, and which of its elements a native sum replaces."""
    (a_shifts, a_doubts, left), (b_shifts, b_doubts, right) = _split(a), _split(b.T)
    sums, k = [], a.shape[1]
    for (a_high, a_low), (b_high, b_low) in zip(left, right, strict=True):
        main = sum(
            _on_tensor_cores(a_high[:, at : at + 64], b_high[:, at : at + 64]) for at in range(0, k, 64)
        )
        cross = _on_tensor_cores(np.hstack([a_low, a_high]), np.hstack([b_high, b_low]))
        sums.append(main + cross * np.float32(2.0**-LOW_BITS))
    if len(sums) > 1:
        sums = [sums[0] - sums[1], sums[2] - (sums[0] + sums[1])]
    is_large = np.logical_or.reduce([abs(part) >= least_trusted(k, len(sums) > 1) for part in sums])
    result = np.empty(sums[0].shape, a.dtype)
    for target, part in zip(_parts(result), sums, strict=True):
        target[...] = np.ldexp(part, -np.add.outer(a_shifts, b_shifts))
    return result, (np.add.outer(a_doubts, b_doubts) > 0) & ~is_large


@np.errstate(all="ignore")
def errors(result, a, b, underflows=1):
    """Each element's, in units of u (|A||B|) with u = 2^-23, less the roundings to a subnormal."""
    a, b = _wide(a), _wide(b)
    excess = np.maximum(abs(result - a @ b) - underflows * LEAST, 0)
    return np.where(excess == 0, 0, excess / (2.0**-23 * (abs(a) @ abs(b))))


def bound(a):
    """That of a native product, in the same units."""
    return 2 * (a.shape[-1] + 2) if np.iscomplexobj(a) else a.shape[-1]


def normal(rng, shape, dtype):
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if dtype == "complex64" else values).astype(dtype)


def hard_inputs(dtype, m=70, n=75, k=300):
    """By name: a, b, and whether any of their elements needs a native sum."""
    rng = np.random.default_rng(5)
    a, b = (_wide(normal(rng, shape, dtype)) for shape in ((m, k), (k, n)))
    terms, even = np.arange(k), np.arange(k) % 2 == 0

    def graded(span):
        scales = 2.0 ** np.rint(np.linspace(-span, span, k))
        return a * scales, b / scales[:, None]

    def cyclic(span):
        """Demmel's test: no scaling of rows, columns or terms narrows it."""
        x, scales = 1 + rng.random(k), 2.0 ** np.rint(np.linspace(-span, span, k))
        places = terms - np.arange(max(m, n))[:, None]
        return (x * scales)[places[:m]], (x / scales)[places[:n]].T

    def under_a_peak(size):
        """Every term's halves err as far as they can, and all the same way."""
        x, y = np.full((m, k), size), np.full((k, n), size)
        x[:, 0], y[0], x[:, 1], y[1] = 1, 0, 0, 1
        return x, y

    cases = {
        "normal": (a, b, False),
        "positive": (abs(a), abs(b), False),
        "constant": (np.full((m, k), 2 - 2**-23), np.full((k, n), 0.7), False),
        "lognormal": (a * np.exp(2 * rng.standard_normal(a.shape)), b, False),
        "softmax": (np.exp(12 * (a.real - a.real.max(axis=1, keepdims=True))), abs(b) + 1, False),
        "triangles": (np.tril(a), np.triu(b), False),
        "sparse": (a * (rng.random(a.shape) < 0.05), b * (rng.random(b.shape) < 0.05), False),
        "complementary zeros": (a * even, b * ~even[:, None], False),
        "identity": (np.eye(m, k), b, False),
        "zeros against a wide operand": (0 * a, graded(40)[1], False),
        "subnormal": (a * 2.0**-135, b * 2.0**60, False),
        "subnormal result": (a * 2.0**-70, b * 2.0**-70, False),
        "nearly overflowing": (a / abs(a).max() * LARGEST, b * 2.0**-20, False),
        "rows far apart": (
            a * 2.0 ** rng.integers(-55, 56, (m, 1)),
            b * 2.0 ** rng.integers(-55, 56, n),
            False,
        ),
        "the narrowest that is not wide": (*under_a_peak(2.0**-27 * (1 + 2**-11 - 2**-23)), False),
        "just wide": (*under_a_peak(2.0**-28 * (1 + 2**-10 - 2**-23)), True),
        "lost in float16": (*under_a_peak(2.0**-50), True),
        "graded 16": (*graded(16), True),
        "graded 60": (*graded(60), True),
        "cyclic 16": (*cyclic(16), True),
        "cyclic 50": (*cyclic(50), True),
        "noisy identities": (np.eye(m, k) + 1e-15 * a, np.eye(k, n) + 1e-15 * b, True),
    }
    return {name: (x.astype(dtype), y.astype(dtype), is_native) for name, (x, y, is_native) in cases.items()}


@st.composite
def operands(draw, dtype, m=9, n=10):
    """Of any range within a row, sparsity, sign and scale, whose products neither overflow nor all vanish."""
    rng, k = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.sampled_from([256, 257, 383, 1100]))

    def rows(count):
        span, density = draw(st.integers(0, 70)), draw(st.sampled_from([1, 0.5, 0.02]))
        # A few peaks set the scale, and the rest lie near the bottom of the range, or anywhere in it.
        depths = span * (rng.random((count, k)) if draw(st.booleans()) else rng.random((count, k)) > 0.01)
        values = _wide(normal(rng, (count, k), dtype)) * 2.0**-depths * (rng.random((count, k)) < density)
        if draw(st.booleans()):
            values = abs(values.real) + (1j * abs(values.imag) if dtype == "complex64" else 0)
        return (values * 2.0 ** draw(st.integers(-100, 50))).astype(dtype)

    return rows(m), rows(n).T
