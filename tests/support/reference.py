"""What a call must return, in float64, with a bound for every element. It shares no code with the library."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tests.support.elements import FP8, dtype_of, is_complex, is_integer, round_to, roundoff, widen

STEEPEST_SLOPE = 1.13  # of any activation
GATES = {"swiglu": "silu", "geglu": "gelu"}

_erfc = np.vectorize(math.erfc, otypes=[float])


def _sigmoid(x):
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * _sigmoid(x),
}


class Expected(NamedTuple):
    """The true values, and how far from them a route may be before it rounds to `dtype`."""

    values: np.ndarray
    bound: np.ndarray
    dtype: np.dtype

    def exactly(self):
        """For data on which no sum needs to round."""
        return self._replace(bound=np.zeros_like(self.bound))


def result_dtype(a, out_dtype=None):
    default = "int32" if is_integer(a.dtype) else "bfloat16" if a.dtype.name in FP8 else a.dtype.name
    return dtype_of(out_dtype or default)


def _sum_roundoff(dtype, depth, precision):
    """The error of a product, relative to |a| @ |b|."""
    if is_integer(dtype):
        return 0.0
    # Tensor cores truncate, which doubles the unit; in float64 the reference errs as much as the route.
    unit = 2.0**-52 if dtype.name in ("float64", "complex128") else 2.0**-23
    sums = (depth + 2) * unit * (2 if is_complex(dtype) else 1)
    if precision == "tf32":
        return sums + 2.0**-9
    return sums + 2.0**-10 if dtype.name in FP8 else sums  # fp8 units keep about 13 bits in their short sums


def _per_column(values, product):
    """A bias or alpha, shaped to meet the product's columns."""
    values = widen(values)
    return values if values.ndim < 2 else values.reshape(*product.shape[:-2], 1, product.shape[-1])


def matmul(
    a,
    b,
    *,
    c=None,
    bias=None,
    activation=None,
    alpha=1.0,
    beta=1.0,
    row_scale=None,
    out_dtype=None,
    precision=None,
):
    dtype = result_dtype(a, out_dtype)
    left, right = widen(a[None] if a.ndim == 1 else a), widen(b[:, None] if b.ndim == 1 else b)
    absent = tuple(axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1)
    with np.errstate(invalid="ignore", over="ignore"):
        product = left @ right
        bound = _sum_roundoff(a.dtype, left.shape[-1], precision) * (abs(left) @ abs(right))
        scale = _per_column(alpha, product) * (1 if row_scale is None else widen(row_scale).reshape(-1, 1))
        terms = [scale * product]
        if c is not None and beta != 0:
            terms.append(
                beta * np.expand_dims(np.broadcast_to(widen(c), product.squeeze(absent).shape), absent)
            )
        if bias is not None:
            terms.append(_per_column(bias, product))
        unit = _epilogue_roundoff(a.dtype, dtype)
        values, bound = sum(terms), abs(scale) * bound + 8 * unit * sum(map(abs, terms))
        if activation:
            values, bound = _activate(activation, values, bound, unit)
    return Expected(values.squeeze(absent), bound.squeeze(absent), dtype)


def _epilogue_roundoff(operands, result):
    wide = {operands.name, result.name} & {"float64", "complex128", "int32"}
    return 2.0**-53 if wide else 2.0**-24


def _activate(name, x, bound, unit):
    if name not in GATES:
        return ACTIVATIONS[name](x), STEEPEST_SLOPE * bound + 32 * unit * abs(x)
    (gate, up), (gate_bound, up_bound) = np.split(x, 2, -1), np.split(bound, 2, -1)
    gate, gate_bound = _activate(GATES[name], gate, gate_bound, unit)
    return gate * up, gate_bound * (abs(up) + up_bound) + abs(gate) * up_bound + 2 * unit * abs(gate * up)


def boundaries(total, offsets=None, ends=None):
    """G + 1 boundaries, as bad ones on the device must act: their running maximum, clipped."""
    given = np.asarray(offsets if ends is None else [0, *ends], np.int64)
    return np.clip(np.maximum.accumulate(given), 0, total).tolist()


def grouped_matmul(a, b, offsets=None, *, ends=None, **keywords):
    """A loop over the groups."""
    if isinstance(a, list):
        members = [
            {name: value[i] if isinstance(value, list) else value for name, value in keywords.items()}
            for i in range(len(a))
        ]
        return [matmul(left, right, **own) for left, right, own in zip(a, b, members, strict=True)]
    form = {(2, 3): "rows", (2, 2): "sum", (3, 2): "columns"}[a.ndim, b.ndim]
    m, k, n = a.shape[-2], a.shape[-1], b.shape[-1]
    spans = list(pairwise(boundaries({"rows": m, "sum": k, "columns": n}[form], offsets, ends)))
    stack = (len(spans),) if form == "sum" else ()
    width = n // 2 if keywords.get("activation") in GATES else n
    values = np.zeros((*stack, m, width), np.complex128 if is_complex(a.dtype) else np.float64)
    bound = np.zeros(values.shape)
    for group, (start, stop) in enumerate(spans):
        if start == stop and form != "sum":
            continue
        span, own = slice(start, stop), dict(keywords)
        left, right, place = {
            "rows": lambda g, s: (a[s], b[g], s),
            "sum": lambda g, s: (a[:, s], b[s], g),
            "columns": lambda g, s: (a[g], b[:, s], (slice(None), s)),
        }[form](group, span)
        if own.get("c") is not None:
            own["c"] = np.broadcast_to(own["c"], (*stack, m, n))[place]
        for name in ("bias", "alpha"):
            if np.ndim(own.get(name)) == 2:
                own[name] = own[name][group]
            if np.ndim(own.get(name)) == 1 and form == "columns":
                own[name] = own[name][span]
        if np.ndim(own.get("row_scale")) == 1 and form == "rows":
            own["row_scale"] = own["row_scale"][span]
        values[place], bound[place], _ = matmul(left, right, **own)
    return Expected(values, bound, result_dtype(a, keywords.get("out_dtype")))


def wrong_elements(actual, expected):
    """Rounding keeps order, so a result rounded once lies between the rounded ends of its interval."""
    values, bound, dtype = expected
    actual = widen(actual)
    with np.errstate(invalid="ignore"):
        bound = np.where(np.isfinite(values), bound, 0)
        if is_complex(dtype):
            right = abs(actual - values) <= bound + 2 * roundoff(dtype) * abs(values)
        else:
            low, high = (widen(round_to(values + side * bound, dtype)) for side in (-1, 1))
            right = (low <= actual) & (actual <= high)
    return ~(right | (np.isnan(actual) & np.isnan(values)))


def mismatch(actual, expected):
    """A short account of what is wrong, or None."""
    if (actual.shape, actual.dtype) != (expected.values.shape, expected.dtype):
        return f"the result is {actual.dtype} {actual.shape}, not {expected.dtype} {expected.values.shape}"
    wrong = np.atleast_1d(wrong_elements(actual, expected))
    if not wrong.any():
        return None
    actual, values, bound = (np.atleast_1d(each) for each in (widen(actual), expected.values, expected.bound))
    places = np.argwhere(wrong)
    axes = ", ".join(f"{axis.min()}..{axis.max()} ({len(set(axis.tolist()))})" for axis in places.T)
    samples = (tuple(places[i].tolist()) for i in sorted({0, len(places) // 2, len(places) - 1}))
    examples = "; ".join(f"{at}: {actual[at]:.9g}, not {values[at]:.9g} +- {bound[at]:.2g}" for at in samples)
    return (
        f"{len(places)} of {wrong.shape} wrong, {np.isnan(actual[wrong]).sum()} of them NaN; "
        f"index ranges (distinct) {axes}; {examples}"
    )


def assert_matches(actual, expected):
    __tracebackhide__ = True
    if problem := mismatch(actual, expected):
        raise AssertionError(problem)
