"""Padded groups whose sizes are on the device, beside the same products given in other ways."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

import planner
from planner.bench.cases import Case, Contender, Settings, Suite, Trial
from planner.bench.toolkit import Toolkit, on_host
from planner.bench.workloads import layers
from planner.tuning.judging import of_product

_DTYPE = "bfloat16"
_CHECKED_GROUPS, _CHECKED_LINES = 4, 16
_DECODED_TOKENS = 64  # The least padding, as all of a step's tokens may go to one expert.

Shapes = Sequence[tuple[int, int, int]]


def _trial(shapes: Shapes, rows: int | None, toolkit: Toolkit) -> Trial:
    """With `rows`, groups differ only in theirs, and are padded to that many."""
    m, n, k = np.max(shapes, axis=0).tolist()
    groups, m = len(shapes), max(m, rows or 0)
    a, b = toolkit.random((groups, m, k), _DTYPE), toolkit.random((groups, n, k), _DTYPE).swapaxes(1, 2)
    out, table = toolkit.empty((groups, m, n), _DTYPE), np.array(shapes, "int32")
    members = [(a[g, :m, :k], b[g, :k, :n], out[g, :m, :n]) for g, (m, n, k) in enumerate(shapes) if m]
    arrays = {"a": a, "b": b, "out": out, "sizes": toolkit.upload(table[:, 0].copy() if rows else table)}
    plan = planner.plan_grouped(**arrays)

    def contender(name: str, call: Any, products: Sequence[Any]) -> Contender:
        def check() -> None:
            for *_, result in products:
                result[...] = np.nan
            call()
            for x, y, z in products[:: max(len(products) // _CHECKED_GROUPS, 1)]:
                last = slice(-_CHECKED_LINES, None)
                x, y, z = (
                    on_host(toolkit.cast(each, "float64")) for each in (x[last], y[:, last], z[last, last])
                )
                of_product(plan.problem, len(y), x @ y, abs(x) @ abs(y), {}, None, None).check(z)

        return Contender(name, [call], check)

    def loop() -> None:
        for x, y, result in members:
            toolkit.xp.matmul(x, y, out=result)

    ours, notes = contender("ours", partial(plan, **arrays), members), {"plan": plan.candidate.config}
    if not rows:
        return Trial([ours, contender("cuBLAS loop", loop, members)], notes)
    ends = table[:, 0].cumsum(dtype="int32")
    x, y = toolkit.xp.concatenate([x for x, *_ in members]), toolkit.empty((int(ends[-1]), n), _DTYPE)
    ragged = {"a": x, "b": b, "out": y, "ends": toolkit.upload(ends)}
    cuts = [(g, slice(end - m, end)) for g, (end, m) in enumerate(zip(ends, table[:, 0], strict=True)) if m]
    call = partial(planner.plan_grouped(**ragged), **ragged)
    return Trial([ours, contender("ragged rows", call, [(x[own], b[g], y[own]) for g, own in cuts])], notes)


def _case(name: str, shapes: Shapes, rows: int | None = None) -> Case:
    size = 2 * sum(m * k + k * n + m * n for m, n, k in shapes if m)
    return Case(name, partial(_trial, shapes, rows), 2.0 * sum(map(prod, shapes)), size)


def _cases(settings: Settings) -> list[Case]:
    sides = np.random.default_rng(0).choice(np.arange(64, 2049, 8), size=(64, 3)).tolist()
    return [
        *(
            _case(f"{name}: {step}", [(m, n, k) for m in rows], _DECODED_TOKENS)
            for name, model, rows in layers(settings, "decode")
            for step, n, k in [
                ("up", 2 * model.intermediate, model.hidden),
                ("down", model.hidden, model.intermediate),
            ]
        ),
        _case("64 products with sides 64..2048", sides),
    ]


SIZES = Suite("Padded bfloat16 groups, with their sizes on the device", _cases)
