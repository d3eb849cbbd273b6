"""Checks a result before it is timed: nothing left unwritten, and sampled rows against float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dsl_kernels.elements import BYTE_INTEGERS, FP8
from planner.bench.cases import WrongResultError
from planner.bench.toolkit import Toolkit
from planner.bench.workloads import Arrays, Workload

CHECKED_ROWS = 48
UNIT_ROUNDOFF = {
    "bfloat16": 2.0**-8,
    "float16": 2.0**-11,
    "float32": 2.0**-24,
    "float64": 2.0**-53,
    "int32": 0.0,
}
NARROW_ROUNDOFF = 2.0**-10  # two tf32 operands, an fp8 unit's short sum, or a hardware tanh


class Checker:
    """Holds the reference for one copy of a workload's inputs."""

    def __init__(self, toolkit: Toolkit, workload: Workload, arrays: Arrays) -> None:
        self._toolkit, self._workload, self._arrays = toolkit, workload, arrays

    def check(self, run: Callable[[Arrays], Any], lenient: bool = False) -> None:
        """`run` returns its result. `lenient` lets a peer round 16-bit values on the way, as cuBLAS may."""
        exact = self._workload.dtype in BYTE_INTEGERS
        for out in _members(self._arrays["out"]):
            out[...] = -1 if exact else math.nan
        result = run(self._arrays)
        if not exact and not bool(sum(self._toolkit.xp.isnan(out).any() for out in _members(result)) == 0):
            raise WrongResultError("the result holds NaN, or was not written everywhere")
        blocks = self._workload.blocks(self._arrays, result)
        for (_, _, out), (rows, expected, bound, size) in zip(blocks, self._references, strict=True):
            if lenient and UNIT_ROUNDOFF[self._workload.out_dtype] > 2**-24:
                bound = 4 * bound + NARROW_ROUNDOFF * size
            errors = abs(self._wide(out[rows]) - expected)
            if wrong := int((errors > bound).sum()):
                raise WrongResultError(
                    f"{wrong} of {math.prod(errors.shape)} sampled elements of one product are outside the "
                    f"error bound; the largest error is {float(errors.max()):.3g}"
                )

    def _wide(self, array: Any) -> Any:
        return self._toolkit.cast(array, "float64")

    @functools.cached_property
    def _references(self) -> list[tuple[Any, Any, Any, Any]]:
        return [self._reference(a, b) for a, b, _ in self._workload.blocks(self._arrays, self._arrays["out"])]

    def _reference(self, a: Any, b: Any) -> tuple[Any, Any, Any, Any]:
        """The sampled rows, their values, their error bound and |a| @ |b|."""
        workload, (height, depth) = self._workload, a.shape
        drawn = np.random.default_rng(0).integers(height, size=CHECKED_ROWS)
        rows = self._toolkit.upload(np.unique([0, height - 1, *drawn]))
        if workload.dtype in FP8:
            a = self._toolkit.cast(a, "float16")  # PyTorch cannot index fp8
        a, b = self._wide(a[rows]), self._wide(b)
        expected, size = a @ b, abs(a) @ abs(b)
        bound = self._sum_roundoff(depth) * size
        if workload.activation:
            expected = expected + self._wide(self._arrays["bias"])
            bound = 2 * bound + NARROW_ROUNDOFF * abs(expected)
            expected = _activate(self._toolkit.xp, workload.activation, expected)
        return rows, expected, bound + UNIT_ROUNDOFF[workload.out_dtype] * (abs(expected) + bound), size

    def _sum_roundoff(self, depth: int) -> float:
        """Relative to |a| @ |b|. On random data, errors grow as the root of the depth."""
        dtype = self._workload.dtype
        if dtype in BYTE_INTEGERS:
            return 0.0
        if dtype in FP8 or self._workload.precision == "tf32":
            return NARROW_ROUNDOFF
        return 2 * (math.sqrt(depth) + 8) * UNIT_ROUNDOFF["float64" if dtype == "float64" else "float32"]


def _members(out: Any) -> list[Any]:
    return out if isinstance(out, list) else [out]


def _activate(xp: Any, activation: str, x: Any) -> Any:
    argument = {"silu": x / 2, "gelu_tanh": math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)}[activation]
    return x * (1 + xp.tanh(argument)) / 2
