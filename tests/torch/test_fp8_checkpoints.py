"""fp8 checkpoints on the CPU, and those that are refused."""

import pytest
import torch
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import planner.torch
from planner.torch.huggingface import fp8, layers
from tests.contracts.fp8_checkpoints import TOKENS, Fp8Contract, drawn, twins


@pytest.fixture(autouse=True)
def _default_options():
    planner.torch.register_transformers()
    yield
    planner.torch.register_transformers()


class TestOnTheHost(Fp8Contract):
    @pytest.fixture
    def device(self):
        return "cpu"


def test_the_gate_is_fused_and_the_options_reach_every_layer(tmp_path, monkeypatch):
    model, calls = twins(tmp_path, "experts")[0], []
    planner.torch.register_transformers(precision="fp8", batch_invariant=True)
    for owner, name in ((fp8, "matmul"), (layers, "moe")):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *x, real=real, **options: calls.append(options) or real(*x, **options)
        )
    model(TOKENS)
    assert [(call["precision"], call["batch_invariant"]) for call in calls] == [("fp8", True)] * 5
    assert calls[-1]["activation"] == "swiglu"


def test_a_switch_gives_the_linear_layers_back(tmp_path):
    model = twins(tmp_path, "experts")[0]
    for choice, kind in (("eager", finegrained_fp8.FP8Linear), ("planner", fp8.Linear)):
        model.set_experts_implementation(choice)
        assert type(model.model.layers[0].self_attn.q_proj) is kind


@pytest.mark.parametrize(
    ("changes", "fields", "words"),
    [
        ({"q_proj.weight_scale_inv": None}, {}, "no tensor for .*q_proj.weight_scale_inv"),
        ({"o_proj.weight": None}, {}, "no tensor for .*o_proj.weight$"),
        ({"down_proj.weight_scale_inv": None}, {}, "no tensor for .*experts.down_proj_scale_inv"),
        ({"experts.2.down_proj.weight_scale_inv": None}, {}, r"down_proj_scale_inv the shape \(3, 2, 1\)"),
        ({"k_proj.weight": lambda x: x[:-1]}, {}, "k_proj.weight the shape"),
        ({}, {"weight_block_size": [64, 128]}, "_scale_inv the shape"),
        ({}, {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        ({}, {"store_dtype": "mxfp4"}, "field store_dtype"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(tmp_path, changes, fields, words):
    with pytest.raises(planner.PlannerError, match=words):
        twins(tmp_path, "experts", changes=changes, fields=fields)


def test_another_implementation_loads_what_a_switch_refuses(tmp_path, monkeypatch):
    # Without a GPU, transformers would dequantise the model.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model = twins(tmp_path, "experts", fields={"store_dtype": "mxfp4"}, choice="eager")[0]
    with pytest.raises(planner.UnsupportedError, match="store_dtype"):
        model.set_experts_implementation("planner")
    assert type(model.model.layers[0].self_attn.q_proj) is finegrained_fp8.FP8Linear


def test_a_checkpoint_with_one_scale_for_each_matrix(tmp_path):
    changes = {"_scale_inv": lambda x: x[0, 0]}
    model = twins(tmp_path, "dense", changes=changes, fields={"weight_block_size": None})[0]
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(3, 160)
    torch.testing.assert_close(layer(x), x @ (layer.weight.float() * layer.weight_scale_inv).T)


def test_scales_that_change_are_read_and_checked_again():
    layer, x = fp8.Linear(160, 256, (128, 128)), torch.randn(3, 160)
    for dtype in (torch.float32, torch.float32, torch.float8_e8m0fnu, torch.float8_e8m0fnu):
        layer.weight.data, layer.weight_scale_inv.data, elements = drawn((256, 160), dtype)
        torch.testing.assert_close(layer(x), x @ elements.T, rtol=1e-4, atol=1e-4)
    layer.weight_scale_inv.data = torch.ones(1, 2)
    with pytest.raises(planner.InvalidProblemError, match="scales has shape"):
        layer(x)


def test_a_linear_layer_with_groups():
    layer, x = fp8.GroupedLinear(160, 256, 2, (128, 128), has_bias=True), torch.randn(2, 3, 2, 160)
    layer.weight.data, layer.weight_scale_inv.data, elements = drawn((256, 160))
    torch.nn.init.normal_(layer.bias)
    expected = torch.einsum("btgk,gnk->btgn", x, elements.view(2, 128, 160)) + layer.bias.view(2, 128)
    torch.testing.assert_close(layer(x), expected, rtol=1e-4, atol=1e-4)


def test_one_scale_for_a_matrix_or_for_each_half():
    layer = fp8.Linear(8, 6)
    for values, scales in ((torch.ones(6, 8), torch.tensor(3.0)), (torch.ones(2, 6, 8), torch.rand(2, 2, 1))):
        layer.weight.data, layer.weight_scale_inv.data = values.to(torch.float8_e4m3fn), scales
        expected = values * (scales.repeat_interleave(3, 1) if scales.ndim else scales)
        assert torch.equal(fp8.weight_of(layer, "weight").dequantize(), expected)
