"""The suite of whole layers: mixture of experts beside its peers, and embeddings beside PyTorch's."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

import planner
from dsl_kernels.elements import ELEMENTS, ITEMSIZE
from planner.bench.cases import Call, Case, Contender, Model, Settings, Suite, Trial, rehearse
from planner.bench.specialists import compile_sonic_sum, is_usable, sonic_layer
from planner.bench.toolkit import Toolkit
from planner.bench.workloads import layers, models, table
from planner.tuning.judging import roughly

TABLE_ROWS, TABLE_WIDTH, BAGS, BAG_LENGTH = 4_000_000, 128, 65536, 32
ADDED_ROWS = 65536  # of a gradient that is added to a table
MIB = 2**20


def swiglu(z: Any) -> Any:
    gate, up = z.chunk(2, dim=-1)
    return sys.modules["torch"].nn.functional.silu(gate) * up


def as_transformers_layer(w_in: Any, w_out: Any) -> Any:
    return SimpleNamespace(
        gate_up_proj=w_in,
        down_proj=w_out,
        num_experts=len(w_in),
        has_gate=True,
        has_bias=False,
        has_post_expert_norm=False,
        is_transposed=False,
        _is_expert_parallel=False,
        _apply_gate=swiglu,
    )


class Experts:
    """One layer's data in bfloat16, with weights stored as transformers stores them."""

    def __init__(self, toolkit: Toolkit, model: Model, sizes: tuple[int, ...], training: bool) -> None:
        self.torch, self.training = toolkit.torch, training
        _, hidden, intermediate, experts, top_k = model
        tokens = sum(sizes) // top_k
        ids = np.random.default_rng(0).permutation(np.repeat(np.arange(experts), sizes))
        self.ids, self.busiest = toolkit.upload(ids.reshape(tokens, top_k)), int(np.argmax(sizes))
        self.short_ids = self.ids.int()  # as SonicMoE's router gives them
        self.grad, self.x = (toolkit.random((tokens, hidden), "bfloat16") for _ in range(2))
        self.weights = toolkit.random((tokens, top_k), "bfloat16").softmax(1)
        self.w_in = toolkit.random((experts, 2 * intermediate, hidden), "bfloat16").mul_(hidden**-0.5)
        self.w_out = toolkit.random((experts, hidden, intermediate), "bfloat16").mul_(intermediate**-0.5)
        self.leaves = [leaf.requires_grad_() for leaf in (self.x, self.weights, self.w_in, self.w_out)]

    def ours(self) -> Any:
        return planner.moe(self.x, self.w_in.mT, self.w_out.mT, self.ids, self.weights)

    def one_expert(self, expert: int, x: Any, w_in: Any, w_out: Any) -> Any:
        """For the reference."""
        return swiglu(x @ w_in.T) @ w_out.T

    def of_sonic(self) -> Any:
        return sonic_layer(self.x, self.weights, self.w_in, self.w_out, self.short_ids, self.training)

    def of_transformers(self) -> Any:
        from transformers.integrations.moe import grouped_mm_experts_forward

        layer = as_transformers_layer(self.w_in, self.w_out)
        return grouped_mm_experts_forward(layer, self.x, self.ids, self.weights)

    def run(self, layer: Call) -> list[Any]:
        """The result and, in training, the gradients of the leaves."""
        with self.torch.set_grad_enabled(self.training):
            out = layer()
        return [out, *self.torch.autograd.grad(out, self.leaves, self.grad)] if self.training else [out]

    def check(self, layer: Call) -> None:
        results = self.run(layer)
        results[3:] = [gradient[self.busiest] for gradient in results[3:]]
        names = ("the result", *(f"the gradient of {leaf}" for leaf in ("x", "the routing", "w_in", "w_out")))
        for name, actual, expected in zip(names, results, self._reference, strict=False):
            roughly(expected, 0.03).check(actual.detach(), name)

    @functools.cached_property
    def _reference(self) -> list[Any]:
        """In float32, an expert at a time. Of the matrices' gradients it keeps the busiest expert's."""
        x, weights = (leaf.detach().float().requires_grad_(self.training) for leaf in (self.x, self.weights))
        out, kept = self.torch.zeros_like(x), []
        for expert in range(len(self.w_in)):
            keep = self.training and expert == self.busiest
            w_in, w_out = (w[expert].detach().float().requires_grad_(keep) for w in (self.w_in, self.w_out))
            tokens, slots = self.torch.where(self.ids == expert)
            part = self.one_expert(expert, x[tokens], w_in, w_out) * weights[tokens, slots, None]
            out.index_add_(0, tokens, part.detach())
            if self.training:
                part.backward(self.grad[tokens].float())
            if keep:
                kept = [w_in.grad, w_out.grad]
        return [out, x.grad, weights.grad, *kept]

    def peak_activation_bytes(self, layer: Call) -> int:
        """The most held at once, from the allocator's own record, leaving out the two matrices' gradients."""
        memory = self.torch.cuda.memory
        memory._record_memory_history("all", context=None, clear_history=True)
        try:
            results = self.run(layer)
            events = memory._snapshot()["device_traces"][self.x.device.index]
        finally:
            memory._record_memory_history(None)
        return peak_without(events, [gradient.untyped_storage().data_ptr() for gradient in results[3:]])


def peak_without(events: list[dict[str, Any]], addresses: list[int]) -> int:
    """The peak of an allocator's trace, less the blocks that were allocated last at these addresses."""
    latest = {event["addr"]: at for at, event in enumerate(events) if event["action"] == "alloc"}
    left_out = {latest[address] for address in addresses}
    held: dict[int, int] = {}
    peak = 0
    for at, event in enumerate(events):
        if event["action"] == "alloc" and at not in left_out:
            held[event["addr"]] = event["size"]
            peak = max(peak, sum(held.values()))
        elif event["action"] == "free_requested":
            held.pop(event["addr"], None)
    return peak


_LAYERS = {"ours": Experts.ours, "transformers": Experts.of_transformers, "SonicMoE": Experts.of_sonic}


def _experts_trial(
    names: list[str], model: Model, sizes: tuple[int, ...], training: bool, toolkit: Toolkit
) -> Trial:
    data = Experts(toolkit, model, sizes, training)
    calls = {who: functools.partial(_LAYERS[who], data) for who in names}
    notes: dict[str, Any] = {}

    def check(who: str) -> None:
        data.check(calls[who])
        notes[f"activation MiB, {who}"] = mib = round(data.peak_activation_bytes(calls[who]) / MIB)
        if who != "ours" and "activation MiB, ours" in notes:
            notes[f"memory ratio, {who}"] = notes["activation MiB, ours"] / max(mib, 1)

    # All run eagerly, as a model runs them, so the time of the host counts where it shows.
    contenders = [
        Contender(who, [functools.partial(data.run, call)], functools.partial(check, who), graph=False)
        for who, call in calls.items()
    ]
    return Trial(contenders, notes)


def _experts_case(name: str, model: Model, rows: tuple[int, ...], training: bool, settings: Settings) -> Case:
    names = [who for who in _LAYERS if who == "ours" or (settings.keeps_peer(who) and is_usable(who))]
    build = functools.partial(_experts_trial, names, model, rows, training)
    case = case_of(name, build, ["ours"], model, rows, training)
    if "SonicMoE" not in names:
        return case
    # Its products' kernels serve every model, so any one model's run will do. Its sums' follow the sizes.
    jobs: dict[str, Call] = {f"SonicMoE products {training=}": functools.partial(rehearse, build, "SonicMoE")}
    for weighted in (False, True) if training else (True,):
        sizes = sum(rows) // model.top_k, model.top_k, model.hidden, weighted
        jobs[f"SonicMoE sum {sizes}"] = functools.partial(compile_sonic_sum, *sizes)
    return replace(case, compile_jobs={**case.compile_jobs, **jobs})


def case_of(
    name: str, build: Any, compiled: list[str], model: Model, rows: tuple[int, ...], training: bool
) -> Case:
    """`compiled` names the contenders that have kernels to compile."""
    step, passes = ("forward and backward", 3) if training else ("forward", 1)
    slots, per_expert = sum(rows), 3 * model.hidden * model.intermediate
    flops = passes * 2.0 * slots * per_expert
    moved = passes * 2.0 * (min(model.experts, slots) * per_expert + 2 * slots // model.top_k * model.hidden)
    jobs = {f"{who} {name} {step}": functools.partial(rehearse, build, who) for who in compiled}
    return Case(f"{name}: {step}", build, flops, moved, groups=(step,), compile_jobs=jobs)


def _embedding_case(function: str, dtype: str) -> Case:
    bagged, lookups = function == "embedding_bag", BAGS * BAG_LENGTH

    def build(toolkit: Toolkit) -> Trial:
        torch, weight = toolkit.torch, toolkit.random((TABLE_ROWS, TABLE_WIDTH), dtype)
        indices = toolkit.upload(np.random.default_rng(0).integers(TABLE_ROWS, size=lookups))
        offsets = [toolkit.upload(np.arange(0, lookups, BAG_LENGTH))] if bagged else []
        options = {"mode": "sum"} if bagged else {}
        calls: dict[str, Call] = {
            "ours": lambda: getattr(planner, function)(weight, indices, *offsets, **options),
            "torch": lambda: getattr(torch.nn.functional, function)(indices, weight, *offsets, **options),
        }

        def check(call: Call) -> None:
            expected = weight[indices].float()
            if bagged:
                expected = expected.reshape(BAGS, BAG_LENGTH, TABLE_WIDTH).sum(1)
            roughly(expected, 4 * ELEMENTS[dtype].roundoff if bagged else 0).check(call())

        return Trial([Contender(who, [call], functools.partial(check, call)) for who, call in calls.items()])

    moved = (lookups + (BAGS if bagged else lookups)) * TABLE_WIDTH * ITEMSIZE[dtype] + 8 * lookups
    return Case(f"{function}, {dtype}", build, 0.0, moved, dtype, groups=("embeddings",))


def _added_gradient_case(dtype: str) -> Case:
    """The same call on a tenth of the rows is a peer: a ratio near 1 shows that the table costs no time."""

    def build(toolkit: Toolkit) -> Trial:
        grad = toolkit.random((ADDED_ROWS, TABLE_WIDTH), dtype)

        def ours(total: Any, indices: Any) -> None:
            planner.embedding_backward(grad, total, indices, c=total, out=total)

        def contender(name: str, add: Callable[[Any, Any], Any], table_rows: int) -> Contender:
            total = toolkit.random((table_rows, TABLE_WIDTH), dtype)
            indices = toolkit.upload(np.random.default_rng(0).integers(table_rows, size=ADDED_ROWS))

            def check() -> None:
                named, places = indices.unique(return_inverse=True)
                expected = total[named].float().index_add_(0, places, grad.float())
                add(total, indices)
                roughly(expected, 4 * ELEMENTS[dtype].roundoff).check(total[named])

            return Contender(name, [functools.partial(add, total, indices)], check)

        return Trial(
            [
                contender("ours", ours, TABLE_ROWS),
                contender("ours, a tenth of the rows", ours, TABLE_ROWS // 10),
                contender("torch index_add_", lambda total, at: total.index_add_(0, at, grad), TABLE_ROWS),
            ]
        )

    moved = ADDED_ROWS * (3 * TABLE_WIDTH * ITEMSIZE[dtype] + 8)
    return Case(f"embedding gradient in place, {dtype}", build, 0.0, moved, dtype, groups=("embeddings",))


def _cases(settings: Settings) -> list[Case]:
    narrow = Model("narrow experts", **table()["moe"]["narrow"])
    chosen = list(layers(replace(settings, models=settings.models or (*models(), narrow)), "train"))
    experts = [_experts_case(*layer, training, settings) for training in (False, True) for layer in chosen]
    functions, dtypes = ("embedding_bag", "embedding"), ("float32", "bfloat16")
    lookups = [_embedding_case(name, dtype) for name in functions for dtype in dtypes]
    return [*experts, *lookups, *map(_added_gradient_case, dtypes)]


LAYER = Suite("Whole layers: mixture of experts in bfloat16, and embeddings", _cases)
