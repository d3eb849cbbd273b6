"""Row statistics in NumPy, integer for integer those of the kernels in dsl_kernels.ozaki.statistics."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dsl_kernels.ozaki.constants import (
    INFINITE_KEY,
    INFINITE_LEVEL,
    KEY_BIAS,
    KEY_BITS,
    LARGEST_OVERLAP,
    LOG_BITS,
    LOG_SLACK,
    MEAN_BITS,
    NAN_LEVEL,
    NORM_BITS,
    SEGMENT,
    SMALLEST_MAGNITUDE,
    SQUARE_BITS,
    SQUARE_DROP,
    SUBNORMAL_LIFT,
    Overlap,
    Summary,
)


class Rows(NamedTuple):
    """One integer for each row. The norms are logarithms, and those of the row scaled to below 1."""

    level: np.ndarray
    top: np.ndarray  # the exponent of its largest key
    one_norm: np.ndarray
    two_norm: np.ndarray


def parts_of(x: np.ndarray) -> tuple[np.ndarray, ...]:
    return (x.real, x.imag) if np.iscomplexobj(x) else (x,)


def _keys(x: np.ndarray) -> np.ndarray:
    """Indexed by part, row and term."""
    magnitudes = np.abs(np.stack(parts_of(x)))
    subnormal = magnitudes < 2.0**-1022
    magnitudes[subnormal] *= 2.0**SUBNORMAL_LIFT
    return (magnitudes.view(np.int64) >> 32) + np.where(subnormal, 0, SUBNORMAL_LIFT << KEY_BITS)


def _log_below(x: np.ndarray) -> np.ndarray:
    return (x.astype(np.float64).view(np.int64) >> (52 - LOG_BITS)) - (1023 << LOG_BITS)


def _shifted_up(x: np.ndarray, bits: np.ndarray | int) -> np.ndarray:
    return -(-x >> np.minimum(bits, 32))


def measure(x: np.ndarray) -> tuple[Rows, Summary]:
    """The statistics of the rows of `x`."""
    rows, k = x.shape
    length = min(max(k, 1), SEGMENT)
    keys = np.pad(_keys(x), ((0, 0), (0, 0), (0, -k % length)))
    keys = keys.reshape(len(keys), rows, -(-k // length), length)
    larger = keys.max(axis=0)
    tops = larger.max(axis=2) >> KEY_BITS

    fractions = keys & ((1 << KEY_BITS) - 1) | (1 << KEY_BITS)
    drops = tops[..., None] - (keys >> KEY_BITS) + KEY_BITS + 1 - NORM_BITS
    bounds = np.where(keys > 0, (fractions >> np.minimum(drops, 31)) + 1, 0)
    top = tops.max(axis=1, initial=0)
    gaps = top[:, None] - tops
    ones = _shifted_up(bounds.sum(axis=(0, 3)), gaps).sum(axis=1)
    squares = _shifted_up(_shifted_up((bounds * bounds).sum(axis=(0, 3)), SQUARE_DROP), 2 * gaps).sum(axis=1)

    one_norm = _log_below(ones) + 1 + LOG_SLACK - (NORM_BITS << LOG_BITS)
    square = _log_below(squares) + 1 - (SQUARE_BITS << LOG_BITS)
    two_norm = (square + LOG_SLACK + 1) >> 1
    largest = larger.max(axis=(1, 2), initial=0)
    level = np.select(
        [largest > INFINITE_KEY, largest == INFINITE_KEY, largest > 0],
        [NAN_LEVEL, INFINITE_LEVEL, square + ((top - KEY_BIAS) << (LOG_BITS + 1))],
    )

    nonzeros = np.count_nonzero(larger, axis=(1, 2))
    logs = (larger >> (KEY_BITS - MEAN_BITS)).sum(axis=(1, 2))
    depth = -(-((nonzeros * ((top + 1) << MEAN_BITS) - logs) << (LOG_BITS - MEAN_BITS)) // max(k, 1))
    facts = (one_norm + depth, two_norm + depth, depth, k - nonzeros, level >= INFINITE_LEVEL)
    summary = Summary(*(int(fact[largest > 0].max(initial=0)) for fact in facts))
    return Rows(level, top, one_norm, two_norm), summary


def _magnitudes(x: np.ndarray, rows: Rows) -> np.ndarray:
    """Scaled magnitudes, rounded down to bfloat16. Tiny ones are raised, so that only 0 becomes 0."""
    keys = _keys(x).max(axis=0)
    logs = (keys >> (KEY_BITS - 7)) - ((rows.top[:, None] + 1) << 7)
    bits = np.where(keys > 0, np.maximum(logs, SMALLEST_MAGNITUDE << 7) + (127 << 7), 0)
    return (bits << 16).astype(np.int32).view(np.float32)


def overlap(a: np.ndarray, a_rows: Rows, b: np.ndarray, b_rows: Rows) -> Overlap:
    """How little the rows of `a` and the rows of `b` have in common."""
    product = _magnitudes(a, a_rows) @ _magnitudes(b, b_rows).T
    inverse = -_log_below(product)
    norms = np.maximum(
        np.add.outer(a_rows.two_norm, b_rows.one_norm), np.add.outer(a_rows.one_norm, b_rows.two_norm)
    )
    facts = (norms + inverse, inverse + (LARGEST_OVERLAP << LOG_BITS))
    return Overlap(*(int(fact[product > 0].max(initial=0)) for fact in facts))
