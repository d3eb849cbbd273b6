"""Judges results element by element, for tuning, the benchmarks and the demo."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from dsl_kernels import formula
from dsl_kernels.elements import ELEMENTS, FP8, HALF
from dsl_kernels.operands import EXTRAS
from planner.backends.host import ARITHMETIC, halves_of
from planner.model.layouts import numpy_dtype
from planner.model.problem import Problem


class WrongResultError(Exception):
    """A result is outside its error bound."""


class Expected(NamedTuple):
    """Arrays of any one library."""

    values: Any
    bound: Any
    limits: tuple[float, float] | None = None  # All that lies beyond one counts as it: an overflow too.

    def check(self, found: Any, what: str = "the result") -> float:
        """Returns the largest error as a share of its bound. NaN is wrong under any finite bound."""
        errors = abs((found.clip(*self.limits) if self.limits else found) - self.values)
        if wrong := int((~((errors <= self.bound) | (self.bound == math.inf))).sum()):
            raise WrongResultError(
                f"{wrong} of {math.prod(errors.shape)} checked elements of {what} are outside the error "
                f"bound; the largest error is {float(errors.max()):.3g}"
            )
        return float((errors / (self.bound + 1e-30)).max())


def roughly(values: Any, tolerance: float) -> Expected:
    """For what is more than one product: relative to each element and to the typical one."""
    return Expected(values, tolerance * (abs(values) + 4 * (values * values).mean() ** 0.5))


def of_product(
    problem: Problem, depth: int, sums: Any, sizes: Any, terms: Mapping[str, Any], *scalars: float | None
) -> Expected:
    """From a @ b, |a| @ |b| and the formula's terms, in double precision; an activation needs NumPy's.

    `scalars` are alpha and beta, each positive or None.
    """
    values = formula.before_activation(ARITHMETIC, sums, terms, *scalars)
    magnitudes = formula.before_activation(ARITHMETIC, sizes, {n: abs(x) for n, x in terms.items()}, *scalars)
    bound = _roundoff(problem, depth) * magnitudes
    if problem.activation:
        values, bound = _activated(problem, values, bound, terms)
    out = ELEMENTS[problem.out.dtype]
    limits: tuple[float, float] | None = out.limits
    step = 0.0 if problem.epilogue_dtype == "int64" or out.kind == "complex" else 1.0
    if out.kind == "float":
        import ml_dtypes  # too slow for every command to pay for

        facts = ml_dtypes.finfo(numpy_dtype(problem.out.dtype))
        limits, step = (float(facts.min), float(facts.max)), float(facts.smallest_subnormal)
    values = values.clip(*limits) if limits else values
    return Expected(values, bound + out.roundoff * (abs(values) + bound) + step / 2, limits)


@np.errstate(all="ignore")
def _activated(problem: Problem, values: Any, bound: Any, terms: Mapping[str, Any]) -> tuple[Any, Any]:
    activation = problem.activation
    halves, bounds = halves_of(activation, values), halves_of(activation, bound)
    extras = [terms[name] for name in EXTRAS[: formula.count_extras(activation)]]
    values, slopes = formula.with_slopes(ARITHMETIC, activation, [*halves, *extras])
    # The 1 allows for a slope that changes within the bound, as at a kink.
    bound = sum((abs(slope) + 1) * half for slope, half in zip(slopes, bounds, strict=True))
    if formula.is_traced(activation):
        # It may jump, leave its domain, or lose digits in the epilogue's own type, as the host's would.
        kind = np.dtype(problem.epilogue_dtype).type
        for signs in product((-1, 1), repeat=len(halves)):
            moved = [half + sign * step for half, sign, step in zip(halves, signs, bounds, strict=True)]
            other = formula.activate(ARITHMETIC, activation, [kind(x) for x in (*moved, *extras)])
            bound = np.maximum(bound, 4 * abs(other - values))
        bound += 64 * ELEMENTS[problem.epilogue_dtype].roundoff * (abs(values) + 1)
        values, bound = (np.where(np.isfinite(bound), x, lost) for x, lost in ((values, 0), (bound, np.inf)))
    return values, bound


def _roundoff(problem: Problem, depth: int) -> float:
    """The error before the activation, relative to the sum of the terms' magnitudes, on random data."""
    root = math.sqrt(max(depth, 1))
    if problem.precision == "fp8":  # a may be rounded to four bits
        return min(2.0**-3, 2.0**-1 / root)
    if problem.a.dtype in FP8 or problem.precision == "tf32":  # a short sum, or two rounded operands
        return min(2.0**-9, 2.0**-4 / root)
    # Tensor cores truncate the sums of 16-bit products, so those errors keep growing. Others round.
    growth = root if problem.a.dtype in HALF else min(root, 16)
    unit = ELEMENTS[problem.accumulator].roundoff or ELEMENTS[problem.epilogue_dtype].roundoff
    return 2 * (growth + 8) * unit
