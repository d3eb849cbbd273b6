"""Unchanged CuPy and PyTorch programs, under `accelerate()` and by themselves."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import planner
from planner.accelerating.referee import COMPILING, UNPLANNED
from planner.arrays.cupy_library import import_cupy
from planner.bench.cases import Case, Contender, Settings, Suite, Trial
from planner.bench.toolkit import Toolkit
from planner.bench.workloads import Product
from planner.tuning.judging import roughly

SIDE = 90  # of a tensor's four axes, so that its matrices have 8100 rows
TURNS, TINY_TURNS, TINY_CALLS, TINY_SIDE = 5, 40, 1000, 8
_CHECKED_ROWS = 2

Program = Callable[[Any, Any, Any], Any]  # of a library and two arrays

_LARGE: dict[str, Program] = {
    "einsum": lambda xp, x, y: xp.einsum("abij,icjd->abcd", x, y),
    "tensordot": lambda xp, x, y: xp.tensordot(x, y, 2),
    "@": lambda xp, x, y: x.reshape(-1, SIDE**2) @ y.reshape(SIDE**2, -1),
}
_TINY: dict[tuple[str, str], Program] = {
    ("CuPy", "@"): lambda xp, x, y: x @ y,
    ("CuPy", "einsum"): lambda xp, x, y: xp.einsum("ij,jk", x, y),
    ("PyTorch", "@"): lambda xp, x, y: x @ y,
    ("PyTorch", "linear"): lambda xp, x, y: xp.nn.functional.linear(x, y),
}


def _large(names: list[str], _: Toolkit) -> Trial:
    cupy, notes = import_cupy(), dict[str, Any]()
    x, y = cupy.random.RandomState(0).standard_normal((2, *[SIDE] * 4))

    def stock() -> list[Any]:
        results = [_LARGE[name](cupy, x, y) for name in names]
        cupy.cuda.get_current_stream().synchronize()
        return results

    def ours() -> tuple[list[Any], Any]:
        with planner.accelerate() as acceleration:
            return stock(), acceleration.report()

    def warm() -> None:
        results, report = ours()
        while any(row.reason in (COMPILING, UNPLANNED) for row in report.rows):
            time.sleep(0.1)
            results, report = ours()
        notes["routed"] = f"{report.routed} of {len(names)}"
        for result, true in zip(results, stock(), strict=True):
            roughly(true[:_CHECKED_ROWS].get(), 1e-13).check(result[:_CHECKED_ROWS].get())

    contenders = [Contender("ours", [ours] * TURNS, warm), Contender("stock", [stock] * TURNS)]
    return Trial(contenders, notes, steps=len(names))


def _tiny(library: str, program: Program, toolkit: Toolkit) -> Trial:
    xp = import_cupy() if library == "CuPy" else toolkit.torch
    shape = (TINY_SIDE, TINY_SIDE)
    x = xp.ones(shape, "float32") if library == "CuPy" else toolkit.random(shape, "float32")
    times: dict[str, list[float]] = {"ours": [], "stock": []}
    notes: dict[str, Any] = {}

    def loop(name: str) -> None:
        start = time.perf_counter()
        for _ in range(TINY_CALLS):
            program(xp, x, x)
        times[name].append((time.perf_counter() - start) / TINY_CALLS)
        if all(times.values()):
            ours, stock = (sorted(each)[len(each) // 2] for each in times.values())
            notes["us lost, median"] = 1e6 * (ours - stock)

    def accelerated() -> None:
        with planner.accelerate():
            loop("ours")

    turns: dict[str, Any] = {"ours": accelerated, "stock": partial(loop, "stock")}
    return Trial([Contender(name, [turn] * TINY_TURNS) for name, turn in turns.items()], notes, TINY_CALLS)


def _cases(_: Settings) -> list[Case]:
    large, tiny = Product(*[SIDE**2] * 3, dtype="float64"), Product(*[TINY_SIDE] * 3, dtype="float32")
    jobs: dict[str, Any] = {f"{large!r} auto": partial(large.compile, "auto")}
    programs = {name: [name] for name in _LARGE} | {"all three": list(_LARGE)}
    return [
        *(
            Case(
                f"CuPy float64, {name}",
                partial(_large, names),
                large.flops,
                large.bytes,
                "float64",
                compile_jobs=jobs,
            )
            for name, names in programs.items()
        ),
        *(
            Case(
                f"{library} tiny, {name}", partial(_tiny, library, program), tiny.flops, tiny.bytes, "float32"
            )
            for (library, name), program in _TINY.items()
        ),
    ]


ACCELERATE = Suite("Unchanged programs under accelerate(), by the wall clock: the mean of a product", _cases)
