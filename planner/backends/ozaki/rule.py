"""The least count that keeps every element within (sqrt(K) + 3) u (|A||B|).

Both schemes err by an amount that depends on norms of the rows, while the promise is relative to |A||B|. So
the rule needs a lower bound on |A||B|, and has two. One costs nothing more than the statistics: the mean of
the nonzero products is at least their geometric mean. The other, for sparse or wide data, costs a bfloat16
product of the magnitudes. The 3 u pay for rounding the result. Everything here is a base 2 logarithm.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import log2
from typing import Any, NamedTuple

import numpy as np

from dsl_kernels.ozaki.constants import LARGEST_OVERLAP, LOG_BITS, SMALLEST_MAGNITUDE, Basis, Overlap, Summary
from planner.backends.ozaki.options import Scheme

_UNIT = 1 << LOG_BITS
_SECOND_ORDER = log2(1.02)  # for products of two errors


class Spread(NamedTuple):
    """Upper bounds over all elements, with each row scaled to below 1."""

    ratio: float  # (|a|_2 |b|_1 + |a|_1 |b|_2) / (|a| . |b|)
    smallness: float  # 1 / (|a| . |b|)


class Choice(NamedTuple):
    """A scheme and what vouches for it; or None, and why."""

    scheme: Scheme | None
    reason: str


def spread_from_means(a: Summary, b: Summary, k: int) -> Spread | None:
    terms = k - a.zeros - b.zeros  # every element has at least so many nonzero products
    if terms <= 0:
        return None
    depth = (a.depth + b.depth) / _UNIT
    norms = np.logaddexp2(
        (a.two_norm_and_depth + b.one_norm_and_depth) / _UNIT,
        (a.one_norm_and_depth + b.two_norm_and_depth) / _UNIT,
    )
    return Spread(norms + depth * (k / terms - 1) - log2(terms), depth * k / terms - log2(terms))


def spread_from_overlap(overlap: Overlap, k: int) -> Spread | None:
    smallness = overlap.smallness / _UNIT - LARGEST_OVERLAP
    # Raising tiny magnitudes added up to K 2^-60 to each sum, which must stay a negligible share of it.
    if smallness + log2(k) + SMALLEST_MAGNITUDE > -10:
        return None
    inflation = k * log2(1 + 2**-22) + 2**-8  # of a float32 sum, and that share
    return Spread(overlap.ratio / _UNIT + 1 + inflation, smallness + inflation)


def relative_error(scheme: Scheme, spread: Spread, k: int) -> float:
    """A bound on error / (|A||B|), before the result is rounded."""
    if isinstance(scheme, Basis):
        return spread.ratio - scheme.bits + (0.5 if scheme.is_complex else 0)
    dropped = (scheme.count + 1) * k * (1 if scheme.rounds else 4)
    return spread.smallness + log2(dropped) - scheme.width * scheme.count


def least(schemes: Sequence[Scheme], spread: Spread | None, k: int) -> Scheme | None:
    if spread is None:
        return None
    allowed = log2(k) / 2 - 53 - _SECOND_ORDER
    return next((scheme for scheme in schemes if relative_error(scheme, spread, k) <= allowed), None)


def least_normwise(schemes: Sequence[Scheme], k: int) -> Scheme | None:
    """The first that keeps (sqrt(K) + 3) u |a|_2 |b|_2 on any finite data, with that in place of |a| . |b|.

    A 1-norm is at most sqrt(K) times the 2-norm, and a 2-norm at least the largest value.
    """
    k = max(k, 1)
    overstated = log2(1 + 2**-13 * k**0.5) + 0.1  # The statistics round a row's norm up.
    return least(schemes, Spread(1 + log2(k) / 2 + overstated, 2), k)


def choose(
    schemes: Sequence[Scheme], a: Summary, b: Summary, k: int, overlap: Callable[[], Overlap] | None
) -> Choice:
    """The first of `schemes` that keeps the promise. `overlap` is called only if the statistics find none."""
    if a.non_finite or b.non_finite:
        return Choice(None, f"{'a' if a.non_finite else 'b'} holds NaN or Inf")
    if k == 0:
        return Choice(schemes[0], "row statistics")
    if scheme := least(schemes, spread_from_means(a, b, k), k):
        return Choice(scheme, "row statistics")
    if overlap and (scheme := least(schemes, spread_from_overlap(overlap(), k), k)):
        return Choice(scheme, "magnitude product")
    unit = "moduli" if isinstance(schemes[-1], Basis) else "slices"
    return Choice(None, f"the data is too sparse or too wide in range for {schemes[-1].count} {unit}")


def report(choice: Choice) -> dict[str, Any]:
    """What `last_run` says of a choice."""
    if choice.scheme is None:
        return {"native": True, "reason": choice.reason}
    unit = "moduli" if isinstance(choice.scheme, Basis) else "slices"
    return {"native": False, unit: choice.scheme.count, "chosen_by": choice.reason}
