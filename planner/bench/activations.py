"""The suite of activations that users write: beside `torch.compile`, and gpt-oss's gate beside SwiGLU."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import planner
from planner.bench import layer
from planner.bench.cases import Case, Contender, Model, Settings, Suite, Trial, rehearse
from planner.bench.checking import CHECKED_ROWS
from planner.bench.toolkit import Toolkit
from planner.bench.workloads import Product, layers, models_named, table
from planner.gpu import driver
from planner.gpu.timing import copies_beyond_l2
from planner.tuning.judging import roughly

# These are written with methods, which tensors and traced values share.


def soft_cap(y: Any) -> Any:
    return (y * 0.2).tanh() * 5


def output_gate(y: Any, values: Any) -> Any:
    return values * y.sigmoid()


def clamped_swiglu(gate: Any, up: Any, limit: float = 7.0, alpha: float = 1.702) -> Any:
    """gpt-oss's."""
    gate, up = gate.clamp(max=limit), up.clamp(min=-limit, max=limit)
    glu = gate * (gate * alpha).sigmoid()
    return (up + 1) * glu


_EXTRAS = {soft_cap: 0, output_gate: 1}  # each of the result's shape


def _product_trial(function: Any, product: Product, backend: str, toolkit: Toolkit) -> Trial:
    torch, activation = toolkit.torch, planner.Activation(function)

    def allocate() -> dict[str, Any]:
        arrays = product.allocate(toolkit)
        arrays["b"].mul_(2 / math.sqrt(product.k))  # so that neither function is saturated
        extras = tuple(
            toolkit.random((product.m, product.n), product.dtype) for _ in range(_EXTRAS[function])
        )
        return {**arrays, "bias": toolkit.random((product.n,), product.dtype), "extras": extras}

    def in_torch(a: Any, b: Any, bias: Any, extras: tuple[Any, ...]) -> Any:
        return function(torch.addmm(bias, a, b), *extras)

    torch.compiler.reset()  # Each case would count against one limit of recompilations.
    compiled = torch.compile(in_torch, fullgraph=True, dynamic=False, options={"compile_threads": 1})
    runs = {
        "ours": lambda arrays: planner.matmul(**arrays, activation=activation, backend=backend),
        "torch.compile": lambda x: compiled(x["a"], x["b"], x["bias"], x["extras"]),
    }
    count = copies_beyond_l2(product.input_bytes, driver.facts(toolkit.index).l2_bytes)
    copies = [allocate() for _ in range(count)]

    def check(run: Any) -> None:
        x, rows = copies[0], slice(None, None, max(product.m // CHECKED_ROWS - 1, 1))
        extras = tuple(extra[rows].double() for extra in x["extras"])
        expected = in_torch(x["a"][rows].double(), x["b"].double(), x["bias"].double(), extras)
        x["out"].fill_(math.nan)
        roughly(expected, 2**-7).check(run(x)[rows])

    return Trial(
        [
            Contender(name, [functools.partial(run, x) for x in copies], functools.partial(check, run))
            for name, run in runs.items()
        ]
    )


def _product_case(function: Any, product: Product, settings: Settings) -> Case:
    name = f"{product.sides()} {function.__name__}"
    build = functools.partial(_product_trial, function, product, settings.backend)
    names = ["ours", *filter(settings.keeps_peer, ["torch.compile"])]
    jobs = {f"{who} {name}": functools.partial(rehearse, build, who) for who in names}
    moved = product.bytes + _EXTRAS[function] * product.layout()["out"].nbytes
    return Case(name, build, product.flops, moved, groups=("products",), compile_jobs=jobs)


class _GptOss(layer.Experts):
    """As transformers holds it: biases, gate and up interleaved, and the matrices the other way round."""

    def __init__(self, toolkit: Toolkit, model: Model, sizes: tuple[int, ...], training: bool) -> None:
        super().__init__(toolkit, model, sizes, training)
        matrices = [w.detach().mT.contiguous().mT for w in (self.w_in, self.w_out)]
        # Small, so that no sum nears the limit: there its rounding would switch a slope that is checked.
        biases = [toolkit.random(w.shape[:2], "bfloat16").mul_(0.25) for w in matrices]
        self.leaves[2:] = [leaf.requires_grad_() for leaf in (*matrices, *biases)]
        self.w_in, self.w_out, self.bias_in, self.bias_out = self.leaves[2:]
        self._gate = planner.Activation(clamped_swiglu, gate="interleaved")

    def ours(self) -> Any:
        options = {"activation": self._gate, "bias_in": self.bias_in, "bias_out": self.bias_out}
        return planner.moe(self.x, self.w_in.mT, self.w_out.mT, self.ids, self.weights, **options)

    def one_expert(self, expert: int, x: Any, w_in: Any, w_out: Any) -> Any:
        z = x @ w_in.T + self.bias_in[expert].detach()
        return clamped_swiglu(z[:, ::2], z[:, 1::2]) @ w_out.T + self.bias_out[expert].detach()


_LAYERS = {"ours": _GptOss, "our SwiGLU": layer.Experts}


def _layer_trial(model: Model, sizes: tuple[int, ...], training: bool, toolkit: Toolkit) -> Trial:
    def contender(name: str, data: layer.Experts) -> Contender:
        run, check = (functools.partial(step, data.ours) for step in (data.run, data.check))
        return Contender(name, [run], check, graph=False)

    return Trial([contender(name, kind(toolkit, model, sizes, training)) for name, kind in _LAYERS.items()])


def _cases(settings: Settings) -> list[Case]:
    products = [Product(*mnk) for mnk in table()["bias_activation_mnk"]]
    cases = [_product_case(function, product, settings) for function in _EXTRAS for product in products]
    models = settings.models or tuple(models_named("gpt-oss", ""))
    for name, model, rows in layers(replace(settings, models=models), "train"):
        for training in (False, True):
            build = functools.partial(_layer_trial, model, rows, training)
            cases.append(layer.case_of(f"{name}, own gate", build, list(_LAYERS), model, rows, training))
    return cases


ACTIVATIONS = Suite("Activations that users write, in bfloat16, M x N x K", _cases)
