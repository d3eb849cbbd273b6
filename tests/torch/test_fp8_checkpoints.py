"""Tiny fp8 checkpoints in the published layout, against their dequantised twins."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import planner.torch
from planner.torch.huggingface import fp8, layers
from tests.contracts.huggingface import COMMON

TOKENS = torch.arange(2, 9)[None]
SIZES = COMMON | {"hidden_size": 160, "intermediate_size": 256, "initializer_range": 0.1}
CONFIGS = {
    "dense": lambda: transformers.Qwen3Config(**SIZES, head_dim=72, attention_bias=True),
    "experts": lambda: transformers.Qwen3MoeConfig(**SIZES, num_experts=4, moe_intermediate_size=128),
}


@pytest.fixture(autouse=True)
def _keep_fp8(monkeypatch):
    """Without a GPU, transformers would dequantise the model."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    planner.torch.register_transformers()
    yield
    planner.torch.register_transformers()


def drawn(shape, scale_dtype=torch.float32):
    """Values, scales and the elements that they stand for."""
    values = (torch.randn(shape) * 64).to(torch.float8_e4m3fn)
    scales = ((torch.rand([-(-size // 128) for size in shape]) + 0.5) / 640).to(scale_dtype)
    spread = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
    return values, scales, values.float() * spread


def twins(folder, name, scale_dtype=torch.float32, changes=None, fields=None, choice="planner"):
    """`changes` maps the ends of keys to what becomes of those tensors."""
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(CONFIGS[name]()).save_pretrained(folder)
    file, settings = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    plain, coded = load_file(file), {}
    for key in plain:
        if key.endswith("_proj.weight"):
            coded[key], coded[f"{key}_scale_inv"], plain[key] = drawn(plain[key].shape, scale_dtype)
        elif key.endswith("bias"):
            plain[key] = torch.randn_like(plain[key])
    assert name == "dense" or "model.layers.0.mlp.experts.3.up_proj.weight" in coded
    save_file(plain := {key: value.clone() for key, value in plain.items()}, file)
    twin = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")

    (folder := folder / "fp8").mkdir()
    tensors = plain | coded
    for end, change in (changes or {}).items():
        tensors |= {key: change and change(x).clone() for key, x in tensors.items() if key.endswith(end)}
    save_file({key: x for key, x in tensors.items() if x is not None}, folder / file.name)
    method = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    } | (fields or {})
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": method}))
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation=choice
    ), twin


@pytest.mark.parametrize(
    ("name", "scale_dtype", "fields"),
    [
        ("dense", torch.bfloat16, {}),
        ("experts", torch.float32, {}),
        ("experts", torch.float32, {"scale_fmt": "ue8m0"}),  # with scales that are no powers of two
        ("experts", torch.float8_e8m0fnu, {"scale_fmt": "ue8m0"}),
    ],
)
def test_results_and_gradients_are_the_twins(tmp_path, name, scale_dtype, fields):
    model, twin = twins(tmp_path, name, scale_dtype, fields=fields)
    weights = [value for key, value in model.named_parameters() if key.endswith(("_proj", "_proj.weight"))]
    assert weights and all(weight.dtype == torch.float8_e4m3fn for weight in weights)
    found = []
    for each in (model, twin):
        logits = each(TOKENS).logits
        found.append(
            (logits, *torch.autograd.grad(logits.square().mean(), each.get_input_embeddings().weight))
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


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


def test_another_implementation_loads_what_a_switch_refuses(tmp_path):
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
