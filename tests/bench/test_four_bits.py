"""The 4-bit suite's data and checks, with CPU tensors and a humming that multiplies in float32."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

import planner
from planner.bench import four_bits
from planner.bench.activations import clamped_swiglu
from planner.bench.cases import Model, Settings
from planner.bench.layer import swiglu
from planner.gpu import driver
from planner.tuning.judging import WrongResultError
from tests.bench.test_bench import PaperToolkit

HEIGHT = 8


class Layer:
    humming_config, sign = None, 1

    def __init__(self, **sizes):
        self.transform = lambda: None

    def load_from_tensors(self, tensors):
        if "weight" in tensors:
            codes = tensors["weight"]
            kind = {"block": (1, 32), "dtype": "float4_e2m1fn", "scale_dtype": "float8_e8m0fnu"}
        else:
            codes = tensors["weight_packed"].view(torch.uint8)
            kind = {"block": (1, 128), "dtype": "uint4", "zero_points": 8}
        self.w = self.sign * planner.Quantized(codes, tensors["weight_scale"], **kind).dequantize()
        self.bias = tensors.get("bias", torch.zeros(self.w.shape[:-1]))

    def __call__(self, x, sorted_ids=None, expert_ids=None, top_k=1, **configs):
        if sorted_ids is None:
            return x.float() @ self.w.T
        out = x.new_empty(len(x) * top_k, self.w.shape[1])
        for expert, slots in zip(expert_ids, sorted_ids.view(-1, HEIGHT), strict=True):
            slots = slots[slots < len(out)]
            out[slots] = (x[slots // top_k].float() @ self.w[expert].T + self.bias[expert]).bfloat16()
        return out


def process_input(z, activation_type, activation_impl):
    return [swiglu(z) if activation_type == "binary_split" else clamped_swiglu(z[:, ::2], z[:, 1::2])]


@pytest.mark.parametrize(
    ("build", "sizes"),
    [
        (four_bits._product_trial, (5, 136, 256)),
        *((four_bits._layer_trial, (Model(name, 64, 32, 3, 2), (11, 0, 3))) for name in ("gpt-oss", "other")),
    ],
)
def test_each_contender_is_checked(monkeypatch, build, sizes):
    peer = SimpleNamespace(
        HummingLayer=Layer, process_input=process_input, __spec__=ModuleSpec("humming", None)
    )
    peer.get_heuristics_config = lambda *_, **__: {"block_shape": (HEIGHT, 128, 128)}
    for name in ("humming", "humming.layer", "humming.tune", "humming.ops"):
        monkeypatch.setitem(sys.modules, name, peer)
    monkeypatch.setattr(driver, "facts", lambda index: SimpleNamespace(l2_bytes=1))
    for contender in build(*sizes, Settings(backend="host"), PaperToolkit()).contenders:
        contender.check()
    monkeypatch.setattr(Layer, "sign", -1)
    with pytest.raises(WrongResultError):
        build(*sizes, Settings(backend="host"), PaperToolkit()).contenders[1].check()
