"""The suite of 4-bit weights beside humming, with bfloat16 tokens. Both repack the weights beforehand."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Final

import planner
from dsl_kernels.quantized.formats import E2M1, POWER_OF_TWO
from planner.bench import layer
from planner.bench.activations import clamped_swiglu
from planner.bench.cases import Case, Contender, Model, Settings, Suite, Trial, rehearse
from planner.bench.checking import CHECKED_ROWS
from planner.bench.toolkit import Toolkit
from planner.bench.workloads import layers, models_named, table
from planner.gpu import driver
from planner.gpu.timing import Call, copies_beyond_l2
from planner.tuning.judging import roughly

_GROUP, _MX_GROUP = 128, 32
_TOKENS: Final = (16, 2048)
_INT4: Final = {
    **{"quant_method": "compressed-tensors", "format": "pack-quantized", "type": "int"},
    **{"num_bits": 4, "strategy": "group", "group_size": _GROUP},
}
# For each gate, humming's name for its layout, and its source in CUDA.
_GATES: Final = {
    False: ("binary_split", "b * a / (1.f + __expf(-a))"),
    True: (
        "binary_interleaved",
        "(1.f + fmaxf(-7.f, fminf(7.f, b))) * fminf(7.f, a) / (1.f + __expf(-1.702f * fminf(7.f, a)))",
    ),
}


def _names(settings: Settings) -> list[str]:
    has_peer = importlib.util.find_spec("humming") and settings.keeps_peer("humming")
    return ["ours", "humming"] if has_peer else ["ours"]


def _humming(toolkit: Toolkit, w: planner.Quantized, bias: Any, rows: int) -> tuple[Callable[..., Any], int]:
    """Its layer for this weight, set as its own heuristic would for so many rows; and its tile's rows."""
    torch, (*experts, n, k) = toolkit.torch, w.shape
    tensors = {"weight": w.values} if w.dtype == E2M1 else {"weight_packed": w.values.view(torch.int32)}
    tensors |= {"weight_scale": w.scales} | ({} if bias is None else {"bias": bias})
    with w.values.device:
        made = importlib.import_module("humming.layer").HummingLayer(
            shape_n=n,
            shape_k=k,
            weight_config={"quant_method": "mxfp4"} if w.dtype == E2M1 else dict(_INT4),
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            num_experts=experts[0] if experts else None,
            has_bias=bias is not None,
            torch_dtype=torch.bfloat16,
        )
    made.load_from_tensors(tensors)
    made.transform()
    kind, heuristic = (
        "indexed" if experts else "dense",
        importlib.import_module("humming.tune").get_heuristics_config,
    )
    tuning = heuristic(made.humming_config, shape_m=rows, gemm_type=kind)
    configs = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(tuning)}
    return partial(made, **configs), tuning["block_shape"][0]


def _int4(toolkit: Toolkit, n: int, k: int) -> planner.Quantized:
    scales = (toolkit.random((n, k // _GROUP), "bfloat16").sigmoid() + 0.5) * k**-0.5
    codes = toolkit.random((n, k // 2), "uint8")
    return planner.Quantized(codes, scales, block=(1, _GROUP), dtype="uint4", zero_points=8)


def _product_trial(m: int, n: int, k: int, settings: Settings, toolkit: Toolkit) -> Trial:
    count = copies_beyond_l2(2 * m * k + n * k // 2, driver.facts(toolkit.index).l2_bytes)
    copies = [(toolkit.random((m, k), "bfloat16"), _int4(toolkit, n, k)) for _ in range(count)]
    (tokens, weight), rows = copies[0], slice(-CHECKED_ROWS, None)
    expected = roughly(tokens[rows].double() @ weight.dequantize("float64").T, 2**-6)

    def call(name: str, x: Any, w: planner.Quantized) -> Call:
        if name == "humming":
            return partial(_humming(toolkit, w, None, m)[0], x)
        return partial(planner.matmul, x, planner.prepare(w.T, "b"), backend=settings.backend)

    def contender(name: str) -> Contender:
        calls = [call(name, *each) for each in copies]
        return Contender(name, calls, lambda: expected.check(calls[0]()[rows]))

    return Trial(list(map(contender, _names(settings))))


class _Experts(layer.Experts):
    """In MXFP4. gpt-oss has biases, and a gate of its own. The reference takes the expanded weights."""

    def __init__(self, toolkit: Toolkit, model: Model, sizes: tuple[int, ...]) -> None:
        super().__init__(toolkit, model, sizes, training=False)
        self.toolkit, self.is_gpt_oss = toolkit, "gpt-oss" in model.name
        self.stored = [self._mxfp4(*w.shape) for w in (self.w_in, self.w_out)]
        self.w_in, self.w_out = (w.dequantize("bfloat16") for w in self.stored)
        self.x, self.weights, self.leaves = self.x.detach(), self.weights.detach(), []
        self.biases: list[Any] = [
            toolkit.random(w.shape[:2], "bfloat16") if self.is_gpt_oss else None for w in self.stored
        ]

    def _mxfp4(self, experts: int, n: int, k: int) -> planner.Quantized:
        codes, scales = (self.toolkit.random((experts, n, k // step), "uint8") for step in (2, _MX_GROUP))
        return planner.Quantized(
            codes, scales % 4 + 118, block=(1, _MX_GROUP), dtype=E2M1, scale_dtype=POWER_OF_TWO
        )

    def one_expert(self, expert: int, x: Any, w_in: Any, w_out: Any) -> Any:
        if not self.is_gpt_oss:
            return super().one_expert(expert, x, w_in, w_out)
        z = x @ w_in.T + self.biases[0][expert]
        return clamped_swiglu(z[:, ::2], z[:, 1::2]) @ w_out.T + self.biases[1][expert]

    def prepared(self) -> Call:
        gate = planner.Activation(clamped_swiglu, gate="interleaved") if self.is_gpt_oss else "swiglu"
        w_in, w_out = (planner.prepare(w.mT, "b") for w in self.stored)
        options: Any = {"activation": gate, "bias_in": self.biases[0], "bias_out": self.biases[1]}
        return partial(planner.moe, self.x, w_in, w_out, self.ids, self.weights, **options)

    def of_humming(self) -> Call:
        """The slots are sorted beforehand. humming has no weighted sum, so it borrows ours."""
        top_k, slots = self.ids.shape[1], self.ids.numel()
        up, down = (
            partial(run, **self._sorted(height))
            for run, height in map(partial(_humming, self.toolkit, rows=slots), self.stored, self.biases)
        )
        activate, (layout, source) = (
            importlib.import_module("humming.ops").process_input,
            _GATES[self.is_gpt_oss],
        )
        bags = self.torch.arange(slots, device=self.ids.device).view_as(self.ids)

        def call() -> Any:
            hidden = activate(up(self.x, top_k=top_k), activation_type=layout, activation_impl=source)[0]
            return planner.embedding_bag(down(hidden), bags, None, per_sample_weights=self.weights)

        return call

    def _sorted(self, height: int) -> dict[str, Any]:
        """Each expert's slots in whole tiles, filled up with a slot that does not exist."""
        ids, slots, owners = self.ids.flatten().cpu(), list[int](), list[int]()
        for expert in range(len(self.w_in)):
            own = (ids == expert).nonzero().flatten().tolist()
            slots += own + [len(ids)] * (-len(own) % height)
            owners += [expert] * (len(slots) // height - len(owners))
        tables = {"sorted_ids": slots, "expert_ids": owners, "num_tokens_padded": len(slots)}
        return {name: self.short_ids.new_tensor(values) for name, values in tables.items()}


def _layer_trial(model: Model, sizes: tuple[int, ...], settings: Settings, toolkit: Toolkit) -> Trial:
    data = _Experts(toolkit, model, sizes)
    calls = {name: data.prepared() if name == "ours" else data.of_humming() for name in _names(settings)}
    return Trial([Contender(name, [call], partial(data.check, call)) for name, call in calls.items()])


def _case(name: str, build: Any, flops: float, moved: float, kind: str, settings: Settings) -> Case:
    jobs = {f"{who} 4 bits {name}": partial(rehearse, build, who) for who in _names(settings)}
    return Case(name, build, flops, moved, groups=(kind,), compile_jobs=jobs)


def _cases(settings: Settings) -> list[Case]:
    cases = []
    for m, n, k in table()["quantised_mnk"]:
        build, moved = (
            partial(_product_trial, m, n, k, settings),
            n * k * (1 / 2 + 2 / _GROUP) + 2 * m * (n + k),
        )
        cases.append(_case(f"{m}x{n}x{k}", build, 2 * m * n * k, moved, "int4", settings))
    models = settings.models or (*models_named("gpt-oss", ""), *models_named("Qwen3-30B", ""))
    for name, model, rows in layers(
        replace(settings, models=models, tokens=settings.tokens or _TOKENS), "decode"
    ):
        build, weights = partial(_layer_trial, model, rows, settings), 3 * model.hidden * model.intermediate
        moved = (
            sum(map(bool, rows)) * weights * (1 / 2 + 1 / _MX_GROUP)
            + 4 * sum(rows) / model.top_k * model.hidden
        )
        cases.append(_case(name, build, 2 * sum(rows) * weights, moved, "MXFP4 layers", settings))
    return cases


FOUR_BITS = Suite("int4 in groups of 128, M x N x K; and expert layers in MXFP4", _cases)
