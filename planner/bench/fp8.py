"""The suite of block-scaled fp8, beside DeepGEMM and cuBLASLt. Every contender gets quantised tokens."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, Final, NamedTuple

import planner
from planner.bench import fp8_layer
from planner.bench.cases import Case, Contender, Settings, Suite, Trial, rehearse
from planner.bench.checking import CHECKED_ROWS
from planner.bench.toolkit import Toolkit
from planner.bench.workloads import layers, table
from planner.gpu import driver
from planner.gpu.timing import Call, copies_beyond_l2
from planner.model.integers import ceil_div, round_up
from planner.tuning.judging import roughly

_TYPE: Final = "float8_e4m3fn"
_BLOCK: Final = 128


class Shape(NamedTuple):
    rows: tuple[int, ...]  # of each group
    n: int
    k: int
    is_grouped: bool

    @property
    def input_bytes(self) -> int:
        return (sum(self.rows) + sum(map(bool, self.rows)) * self.n) * self.k


# Takes tokens (M, K) and weights (G, N, K). Gives a call, and the tokens' rows in its result.
_Prepare = Callable[[Toolkit, Any, Any, Shape], tuple[Call, Any]]


def _ours(backend: str, toolkit: Toolkit, x: Any, w: Any, shape: Shape) -> tuple[Call, Any]:
    options = {"out": toolkit.empty((len(x), shape.n), "bfloat16"), "backend": backend}
    if not shape.is_grouped:
        return partial(planner.matmul, x, w[0].T, **options), ...
    offsets = x.scales.new_tensor([0, *accumulate(shape.rows)], dtype=toolkit.torch.int32)
    return partial(planner.grouped_matmul, x, w.mT, offsets, **options), ...


def _by_columns(scales: Any) -> Any:
    """As both peers load them. Each column starts on 16 bytes."""
    rows, columns = scales.shape
    return scales.new_zeros(columns, round_up(rows, 4)).T[:rows].copy_(scales)


def _cublas(toolkit: Toolkit, x: Any, w: Any, shape: Shape) -> tuple[Call, Any]:
    torch, scales = toolkit.torch, (_by_columns(x.scales), w.scales[0].T)
    return partial(torch._scaled_mm, x.values, w.values[0].T, *scales, out_dtype=torch.bfloat16), ...


def _deepgemm(toolkit: Toolkit, x: Any, w: Any, shape: Shape) -> tuple[Call, Any]:
    """Groups are padded beforehand, for its contiguous layout."""
    torch, places, owners = toolkit.torch, list[int](), list[int]()
    for group, count in enumerate(shape.rows):
        places += range(len(owners), len(owners) + count)
        owners += [group] * count + [-1] * (-count % _BLOCK * shape.is_grouped)
    at, groups = (x.scales.new_tensor(each, dtype=torch.int32) for each in (places, owners))
    values, scales = (
        each.new_zeros(len(owners), each.shape[1]) for each in (x.values.view(torch.uint8), x.scales)
    )
    values[at], scales[at] = x.values.view(torch.uint8), x.scales
    a, out = (
        (values.view(x.values.dtype), _by_columns(scales)),
        toolkit.empty((len(owners), shape.n), "bfloat16"),
    )

    def call() -> Any:
        library = importlib.import_module("deep_gemm")
        if shape.is_grouped:
            library.m_grouped_fp8_gemm_nt_contiguous(a, (w.values, w.scales), out, groups, compiled_dims="nk")
        else:
            library.fp8_gemm_nt(a, (w.values[0], w.scales[0]), out, compiled_dims="nk")
        return out

    return call, at


def _contenders(shape: Shape, settings: Settings) -> dict[str, _Prepare]:
    peers: dict[str, _Prepare] = {"DeepGEMM": _deepgemm} if importlib.util.find_spec("deep_gemm") else {}
    if not shape.is_grouped and shape.rows[0] % 4 == shape.k % (4 * _BLOCK) == 0:
        peers["cuBLASLt"] = _cublas
    return {
        "ours": partial(_ours, settings.backend),
        **{n: p for n, p in peers.items() if settings.keeps_peer(n)},
    }


def _drawn(toolkit: Toolkit, sizes: tuple[int, ...], height: int) -> planner.Quantized:
    grid = (*sizes[:-2], ceil_div(sizes[-2], height), ceil_div(sizes[-1], _BLOCK))
    scales = toolkit.random(grid, "float32").sigmoid() + 0.5
    return planner.Quantized(toolkit.random(sizes, _TYPE), scales, block=(height, _BLOCK))


def _trial(shape: Shape, settings: Settings, toolkit: Toolkit) -> Trial:
    sizes = ((sum(shape.rows), shape.k), 1), ((len(shape.rows), shape.n, shape.k), _BLOCK)
    count = copies_beyond_l2(shape.input_bytes, driver.facts(toolkit.index).l2_bytes)
    copies = [[_drawn(toolkit, *each) for each in sizes] for _ in range(count)]
    (x, w), group = copies[0], shape.rows.index(max(shape.rows))
    end = sum(shape.rows[: group + 1])
    rows = slice(end - min(shape.rows[group], CHECKED_ROWS), end)
    tokens = planner.Quantized(x.values[rows], x.scales[rows], block=x.block)
    expected = roughly(tokens.dequantize().double() @ w[group].dequantize().double().T, 2**-7)

    def contender(name: str, prepare: _Prepare) -> Contender:
        calls, places = zip(*(prepare(toolkit, a, b, shape) for a, b in copies), strict=True)
        return Contender(name, calls, lambda: expected.check(calls[0]()[places[0]][rows]))

    return Trial([contender(*each) for each in _contenders(shape, settings).items()])


def _case(name: str, kind: str, shape: Shape, settings: Settings) -> Case:
    build, elements = partial(_trial, shape, settings), sum(shape.rows) * shape.n
    jobs = {f"{who} fp8 {name}": partial(rehearse, build, who) for who in _contenders(shape, settings)}
    moved = shape.input_bytes + 2 * elements
    return Case(name, build, 2 * elements * shape.k, moved, _TYPE, groups=(kind,), compile_jobs=jobs)


def _cases(settings: Settings) -> list[Case]:
    cases = [
        _case(f"{m}x{n}x{k}", "dense", Shape((m,), n, k, False), settings)
        for m, n, k in table()["quantised_mnk"]
    ]
    for phase in ("train",) if settings.tokens else ("train", "decode"):
        for name, model, rows in layers(settings, phase):
            sides = {"up": (2 * model.intermediate, model.hidden), "down": (model.hidden, model.intermediate)}
            cases += [
                _case(f"{name}: {which}, {phase}", phase, Shape(rows, n, k, True), settings)
                for which, (n, k) in sides.items()
            ]
    return cases + fp8_layer.cases(settings)


FP8 = Suite("fp8 in blocks of 1 x 128 and 128 x 128, M x N x K", _cases)
