"""Emulated products beside cuBLAS's: speed, error, and how both move with the count."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import planner
from dsl_kernels.elements import COMPLEX, ELEMENTS, ITEMSIZE
from dsl_kernels.ozaki.constants import VARIANTS, moduli_counts
from planner.bench.cases import Case, Contender, Result, Settings, Suite, Trial
from planner.bench.toolkit import Toolkit, on_host
from planner.bench.workloads import table
from planner.tuning.judging import WrongResultError

SIZES = {"float64": table()["float64_n"], "complex128": (2048, 4096, 8192)}
SINGLE_SIZES = (256, 512, 768, 1024, 1536, 2048, 3000, 4096, 6000, 7001, 8192, 9000)
NATIVE_SIZE = 8192
SWEEP_SIZE = 4096
SWEPT_SLICES = (4, 6, 8, 10)
SAMPLED = 64  # rows and columns

Spoil = Callable[[Toolkit, Any, Any], None]


def _with_nan(toolkit: Toolkit, a: Any, b: Any) -> None:
    a[1, 1] = math.nan  # in a row that is not sampled


def _with_wide_range(toolkit: Toolkit, a: Any, b: Any) -> None:
    scales = toolkit.upload(2.0 ** np.rint(np.linspace(-40, 40, len(b))))
    a *= scales
    b /= scales[:, None]


def _with_zeros(toolkit: Toolkit, a: Any, b: Any) -> None:
    a *= a > 0


def _with_softmax(toolkit: Toolkit, a: Any, b: Any) -> None:
    a[...] = toolkit.xp.exp(8 * (a - 4))  # A row spans about 2^90.


def _error_meter(a: Any, b: Any, roundoff: float) -> Callable[[Any], float]:
    """A result's largest error in units of u (|A||B|), over a grid of elements summed in long double."""
    step = max(len(a) // SAMPLED, 1)
    rows, columns = on_host(a[::step]), on_host(b[:, ::step])
    wide = np.result_type(rows, np.longdouble)
    exact = rows.astype(wide) @ columns.astype(wide, order="F")
    unit = roundoff * (abs(rows) @ abs(columns))
    return lambda out: float((abs(on_host(out[::step, ::step]) - exact) / unit).max())


def _compile(n: int, dtype: str, **options: Any) -> None:
    square = planner.Spec((n, n), dtype)
    planner.plan(square, square, out=square, **options).compile()


def _case(
    name: str,
    n: int,
    dtype: str,
    backend: Any,
    group: str,
    spoil: Spoil | None = None,
    precision: str = "strict",
) -> Case:
    options: dict[str, Any] = {"backend": backend, "precision": precision}
    graph = dtype not in SIZES  # An automatic count of moduli reads back.

    def build(toolkit: Toolkit) -> Trial:
        a, b, out = toolkit.random((n, n), dtype), toolkit.random((n, n), dtype), toolkit.empty((n, n), dtype)
        if spoil:
            spoil(toolkit, a, b)
        plan = planner.plan(a, b, out=out, **options)
        error_of = _error_meter(a, b, ELEMENTS[dtype].roundoff)
        notes: dict[str, Any] = {}

        def ours() -> None:
            plan(a, b, out=out)

        def native() -> None:
            toolkit.xp.matmul(a, b, out=out)

        def measure(column: str, call: Callable[[], None]) -> None:
            out[...] = math.nan
            call()
            notes[column] = error_of(out)

        def check_ours() -> None:
            measure("error", ours)
            run = plan.last_run or {}
            counts = [f"{run[unit]} {unit}" for unit in ("moduli", "slices") if unit in run]
            notes["ran"] = counts[0] if counts else plan.backend if graph else "native"
            notes["bytes stated"] = plan.workspace_size
            # A fixed count may be as coarse as it likes, but it must write numbers near the product.
            bound = 2.0**40 if backend != "auto" else math.sqrt(n) + 3 if counts else 2 * (n + 2)
            if not notes["error"] <= bound:
                raise WrongResultError(f"the error is {notes['error']:.3g} u (|A||B|), above {bound:.3g}")

        contenders = [
            Contender("ours", [ours], check_ours, graph=graph),
            Contender("cuBLAS", [native], functools.partial(measure, "cuBLAS's error", native), graph=graph),
        ]
        return Trial(contenders, notes)

    flops = (8 if dtype in COMPLEX else 2) * n**3
    jobs = {f"ozaki {dtype} {n} {options}": functools.partial(_compile, n, dtype, **options)}
    return Case(name, build, flops, 3 * n * n * ITEMSIZE[dtype], dtype, groups=(group,), compile_jobs=jobs)


def _cases(settings: Settings) -> list[Case]:
    cases = [_case(f"auto {dtype} {n}", n, dtype, "auto", dtype) for dtype in SIZES for n in SIZES[dtype]]
    for label, spoil in (("NaN", _with_nan), ("wide range", _with_wide_range)):
        cases.append(
            _case(f"auto {label} {NATIVE_SIZE}", NATIVE_SIZE, "float64", "auto", "going native", spoil)
        )
    for dtype in SIZES:
        name = f"normwise {dtype} {NATIVE_SIZE}"
        cases.append(_case(name, NATIVE_SIZE, dtype, "auto", "normwise", precision="normwise"))
    sweeps = {"moduli": [planner.Ozaki(moduli=count) for count in moduli_counts(is_complex=False)]}
    for variant in VARIANTS:
        sweeps[f"slices {variant}"] = [planner.Ozaki(slices=count, variant=variant) for count in SWEPT_SLICES]
    for label, sweep in sweeps.items():
        for options in sweep:
            name = f"fixed {SWEEP_SIZE}, {label}: {options.moduli or options.slices}"
            cases.append(_case(name, SWEEP_SIZE, "float64", options, label))
    return cases


def _single_cases(settings: Settings) -> list[Case]:
    types = ("float32", "complex64")
    cases = [_case(f"{dtype} {n}", n, dtype, "auto", dtype) for dtype in types for n in SINGLE_SIZES]
    spoils = {
        "zeros": _with_zeros,
        "NaN": _with_nan,
        "softmax": _with_softmax,
        "wide range": _with_wide_range,
    }
    for label, spoil in spoils.items():
        cases.append(_case(f"{label} {NATIVE_SIZE}", NATIVE_SIZE, "float32", "auto", "other data", spoil))
    return cases


def _plot(results: Sequence[Result], path: Path) -> None:
    """Error and speed against the count, with cuBLAS's as a line across."""
    from matplotlib.figure import Figure

    swept = [result for result in results if result.case.name.startswith("fixed") and result.ours.seconds]
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    errors, speeds = figure.subplots(1, 2)
    for label in dict.fromkeys(result.case.groups[0] for result in swept):
        line = [result for result in swept if result.case.groups[0] == label]
        counts = [int(result.case.name.rpartition(": ")[2]) for result in line]
        errors.plot(counts, [result.notes["error"] for result in line], marker="o", label=label)
        speeds.plot(counts, [result.ratios.get("cuBLAS", math.nan) for result in line], marker="o")
    if native := [result.notes["cuBLAS's error"] for result in swept if "cuBLAS's error" in result.notes]:
        errors.axhline(np.median(native), color="black", linestyle="--", label="cuBLAS")
        errors.legend()
    speeds.axhline(1, color="black", linestyle="--")
    errors.set(xlabel="count", ylabel="largest sampled error, in u (|A||B|)", yscale="log")
    speeds.set(xlabel="count", ylabel="speed over cuBLAS's")
    figure.suptitle(f"float64, n = {SWEEP_SIZE}, standard normal data")
    figure.savefig(path, dpi=120)


OZAKI = Suite(
    f"Emulated float64; errors are the largest of {SAMPLED} x {SAMPLED} elements, in u (|A||B|)",
    _cases,
    _plot,
)
SINGLE = Suite(
    f"float32 and complex64; errors are the largest of {SAMPLED} x {SAMPLED} elements, in 2^-24 (|A||B|)",
    _single_cases,
)
