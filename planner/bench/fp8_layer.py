"""The fp8 suite's whole expert layers, beside our own layer on the same weights in bfloat16."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Final

import planner
from planner.bench.cases import Case, Contender, Model, Settings, Trial
from planner.bench.layer import Experts, case_of
from planner.bench.toolkit import Toolkit
from planner.bench.workloads import layers
from planner.tuning.judging import Expected

_TYPE: Final = "float8_e4m3fn"
_PEER: Final = "ours in bfloat16"
# Of a token's norm. Rounding to four bits moves a sum by 3%, and the gate, up and down products each do so.
_ROUNDED_ERROR: Final = 0.1


class QuantisedExperts(Experts):
    """The bfloat16 weights are the quantised ones, expanded, so one reference serves both."""

    def __init__(self, toolkit: Toolkit, model: Model, sizes: tuple[int, ...], precision: str | None) -> None:
        super().__init__(toolkit, model, sizes, training=False)
        self.precision, weights = precision, (self.w_in.detach(), self.w_out.detach())
        self.quantised = [planner.quantize(w, _TYPE, block=(128, 128)).mT for w in weights]
        for w, q in zip(weights, self.quantised, strict=True):
            w.copy_(q.mT.dequantize("bfloat16"))

    def in_fp8(self) -> Any:
        w_in, w_out = self.quantised
        return planner.moe(self.x, w_in, w_out, self.ids, self.weights, precision=self.precision)

    def check_in_fp8(self) -> None:
        if self.precision is None:
            return self.check(self.in_fp8)
        (found,), expected = self.run(self.in_fp8), self._reference[0]
        errors = (found - expected).norm(dim=1)
        Expected(0, _ROUNDED_ERROR * expected.norm(dim=1)).check(errors, "the tokens' errors")


def _trial(model: Model, sizes: tuple[int, ...], precision: str | None, toolkit: Toolkit) -> Trial:
    data = QuantisedExperts(toolkit, model, sizes, precision)
    ways = ("ours", data.in_fp8, data.check_in_fp8), (_PEER, data.ours, partial(data.check, data.ours))
    return Trial([Contender(who, [partial(data.run, call)], check, graph=False) for who, call, check in ways])


def _case(name: str, model: Model, rows: tuple[int, ...], precision: str | None, settings: Settings) -> Case:
    kind = "layer, precision fp8" if precision else "layer, fp8 weights"
    compiled = ["ours", *[_PEER] * settings.keeps_peer(_PEER)]
    case = case_of(f"{name}: {kind}", partial(_trial, model, rows, precision), compiled, model, rows, False)
    saved = min(model.experts, sum(rows)) * 3 * model.hidden * model.intermediate  # a byte for each weight
    dtype = _TYPE if precision else case.dtype
    return replace(case, name=f"{name}: {kind}", bytes=case.bytes - saved, dtype=dtype, groups=(kind,))


def cases(settings: Settings) -> list[Case]:
    """Many tokens are quantised too. A few stay as they are, by default."""
    return [
        _case(*layer, precision, settings)
        for phase, precision in (("train", "fp8"), ("decode", None))
        for layer in layers(settings, phase)
    ]
