"""Tiny fp8 checkpoints in the published layout, against their dequantised twins, on a `device`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import planner.torch
from tests.contracts.huggingface import COMMON

TOKENS = torch.arange(2, 9)[None]
SIZES = COMMON | {"hidden_size": 160, "intermediate_size": 256, "initializer_range": 0.1}
CONFIGS = {
    "dense": lambda: transformers.Qwen3Config(**SIZES, head_dim=72, attention_bias=True),
    "experts": lambda: transformers.Qwen3MoeConfig(**SIZES, num_experts=4, moe_intermediate_size=128),
}


def drawn(shape, scale_dtype=torch.float32):
    """Values, scales and the elements that they stand for."""
    values = (torch.randn(shape) * 64).to(torch.float8_e4m3fn)
    scales = ((torch.rand([-(-size // 128) for size in shape]) + 0.5) / 640).to(scale_dtype)
    spread = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
    return values, scales, values.float() * spread


def twins(folder, name, scale_dtype=torch.float32, changes=None, fields=None, choice="planner"):
    """`changes` maps the ends of keys to what becomes of those tensors."""
    planner.torch.register_transformers()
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


class Fp8Contract:
    @pytest.mark.parametrize(
        ("name", "scale_dtype", "fields"),
        [
            ("dense", torch.bfloat16, {}),
            ("experts", torch.float32, {}),
            ("experts", torch.float32, {"scale_fmt": "ue8m0"}),  # with scales that are no powers of two
            ("experts", torch.float8_e8m0fnu, {"scale_fmt": "ue8m0"}),
        ],
    )
    def test_fp8_results_and_gradients_are_the_twins(self, device, tmp_path, name, scale_dtype, fields):
        model, twin = twins(tmp_path, name, scale_dtype, fields=fields)
        weights = [
            value for key, value in model.named_parameters() if key.endswith(("_proj", "_proj.weight"))
        ]
        assert weights and all(weight.dtype == torch.float8_e4m3fn for weight in weights)
        found = []
        for each in (model.to(device), twin):
            logits = each(TOKENS.to(each.device)).logits
            found.append(
                (logits, *torch.autograd.grad(logits.square().mean(), each.get_input_embeddings().weight))
            )
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4, check_device=False)

    def test_fp8_layers_keep_bfloat16_tokens(self, device, tmp_path):
        twin = twins(tmp_path, "experts")[1].model.layers[0]
        options = {"dtype": torch.bfloat16, "experts_implementation": "planner"}
        layer = AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", **options).to(device).model.layers[0]
        x, ids, shares = torch.randn(7, 160).bfloat16(), torch.rand(7, 4).topk(2).indices, torch.rand(7, 2)
        for path, others in (("self_attn.q_proj", ()), ("mlp.experts", (ids, shares))):
            with torch.no_grad():
                found = layer.get_submodule(path)(*(each.to(device) for each in (x, *others)))
                expected = twin.get_submodule(path)(x.float(), *others)
            assert found.dtype == x.dtype
            assert (found.cpu() - expected).abs().max() <= 2**-6 * expected.abs().max()
