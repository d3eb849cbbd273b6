"""Checks a product before it is timed: nothing left unwritten, and sampled rows against float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dsl_kernels.elements import BYTE_INTEGERS, COMPLEX, FP8, HALF
from planner.bench.toolkit import Toolkit, on_host
from planner.bench.workloads import Arrays, Workload
from planner.tuning.judging import WrongResultError, of_product

CHECKED_ROWS = 64


class Checker:
    """Holds the reference for one copy of a workload's inputs, in up to `blocks` of its plain products."""

    def __init__(self, toolkit: Toolkit, workload: Workload, arrays: Arrays, blocks: int = 8) -> None:
        self._toolkit, self._workload, self._arrays = toolkit, workload, arrays
        self._blocks = functools.partial(workload.blocks, arrays, most=blocks)
        self._double = "complex128" if workload.dtype in COMPLEX else "float64"
        self._blank: Any = -1 if workload.dtype in BYTE_INTEGERS else math.nan
        if "c" in arrays:  # it is the result too, so each run changes it
            self._blank = arrays["c"] * 1
        self._references = list(self._expect())

    def check(self, run: Callable[[Arrays], Any], lenient: bool = False) -> None:
        """`run` returns its result. `lenient` lets a peer round 16-bit values on the way, as cuBLAS may."""
        for out in _members(self._arrays["out"]):
            out[...] = self._blank
        self.judge(run(self._arrays), lenient)

    def judge(self, result: Any, lenient: bool = False) -> float:
        """Returns the largest error as a share of its bound."""
        if any(self._toolkit.xp.isnan(out).any() for out in _members(result)):
            raise WrongResultError("the result holds NaN, or was not written everywhere")
        shares = []
        for (_, _, out), (rows, expected, sizes) in zip(self._blocks(result), self._references, strict=True):
            if lenient and self._workload.out_dtype in HALF:
                expected = expected._replace(bound=4 * expected.bound + 2.0**-10 * sizes)
            shares.append(expected.check(self._wide(out[rows])))
        return max(shares)

    def _wide(self, array: Any) -> Any:
        """In double precision, and on the host if there is an activation, which NumPy evaluates."""
        wide = self._toolkit.cast(array, self._double)
        return on_host(wide) if self._workload.activation else wide

    def _expect(self) -> Iterator[tuple[Any, Any, Any]]:
        """For each block, the sampled rows, what they should hold, and |a| @ |b|."""
        cast, problem = self._toolkit.cast, self._workload.plan("host").problem
        for a, b, _ in self._blocks(self._arrays["out"]):
            drawn = np.random.default_rng(0).permutation(len(a))[:CHECKED_ROWS]
            rows = self._toolkit.upload(np.unique([0, len(a) - 1, *drawn]))
            a = cast(a, "float16") if self._workload.dtype in FP8 else a  # PyTorch cannot index fp8
            a, b = cast(a[rows], self._double), cast(b, self._double)
            sums, sizes = self._wide(a @ b * self._arrays.get("alpha", 1)), self._wide(abs(a) @ abs(b)).real
            terms = {name: self._arrays[name] for name, _ in problem.terms}
            terms = {name: self._wide(x[rows] if x.ndim == 2 else x) for name, x in terms.items()}
            yield rows, of_product(problem, len(b), sums, sizes, terms, None, None), sizes


def _members(out: Any) -> list[Any]:
    return out if isinstance(out, list) else [out]
