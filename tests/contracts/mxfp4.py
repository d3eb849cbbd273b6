"""A tiny gpt-oss checkpoint in the published layout, against its dequantised twin, on a `device`."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import planner.torch
from tests.contracts.huggingface import COMMON
from tests.support.quantized import E8M0, Sample, packed

TOKENS = torch.arange(2, 9)[None]
SIDE = 96  # H = I, so that only values tell a transpose; and no multiple of a tile's depth.
LAYER = "model.layers.0.mlp.experts"
METHOD = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}


def write(folder, changes=None, fields=None, seed=0):
    """Gives the twin, in float32. `changes` maps the ends of keys to what becomes of those tensors."""
    planner.torch.register_transformers()
    sizes = COMMON | {"hidden_size": SIDE, "intermediate_size": SIDE, "initializer_range": 0.1}
    config = transformers.GptOssConfig(**sizes, num_local_experts=4, head_dim=16)
    torch.manual_seed(0)
    twin = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    experts, coded = twin.get_submodule(LAYER), {}
    for name, width in (("gate_up_proj", 2 * SIDE), ("down_proj", SIDE)):
        # Large enough that the gate clamps.
        sample = Sample.drawn((4, width, SIDE), "float4_e2m1fn", (1, 32), E8M0, seed=seed + width)
        getattr(experts, name).data = torch.from_numpy(sample.elements()).float().mT.contiguous()
        getattr(experts, f"{name}_bias").data = torch.randn(4, width).bfloat16().float()
        coded[f"{LAYER}.{name}_blocks"] = torch.from_numpy(packed(sample.codes)).view(4, width, -1, 16)
        coded[f"{LAYER}.{name}_scales"] = torch.from_numpy(sample.scales.view("uint8"))
    twin.save_pretrained(folder)
    file, settings = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    tensors = {key: x.clone() for key, x in load_file(file).items() if f"{key}_blocks" not in coded} | coded
    for end, change in (changes or {}).items():
        tensors |= {key: change and change(x).clone() for key, x in tensors.items() if key.endswith(end)}
    save_file({key: x for key, x in tensors.items() if x is not None}, file)
    settings["quantization_config"] = METHOD | (fields or {})
    (folder / "config.json").write_text(json.dumps(settings))
    return twin


def load(folder, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, **{"experts_implementation": "planner", "attn_implementation": "eager"} | options
    )


def assert_holds(state, folder):
    stored = load_file(folder / "model.safetensors")
    assert state.keys() == stored.keys()
    for key, tensor in stored.items():
        torch.testing.assert_close(state[key].cpu(), tensor, rtol=0, atol=0)


def assert_agrees(experts, twin, tokens=7):
    """Routed by hand, as rounding could make a router choose other experts."""
    bias, generator = experts.down_proj_bias, torch.Generator().manual_seed(0)
    x = torch.randn(tokens, SIDE, generator=generator).to(bias.dtype)
    ids = torch.rand(tokens, 4, generator=generator).topk(2).indices
    shares = torch.rand(tokens, 2, generator=generator).to(bias.dtype)
    with torch.no_grad():
        found = experts(*(each.to(bias.device) for each in (x, ids, shares)))
        expected = twin.get_submodule(LAYER)(x.float(), ids, shares.float())
    assert found.dtype == x.dtype
    share = 1e-5 if x.dtype == torch.float32 else 2**-7
    torch.testing.assert_close(found.cpu().float(), expected, rtol=share, atol=share * expected.abs().max())


class Mxfp4Contract:
    def test_results_and_gradients_are_the_twins(self, device, tmp_path):
        twin, model = write(tmp_path), load(tmp_path).to(device)
        found = []
        for each in (model, twin):
            logits = each(TOKENS.to(each.device)).logits
            leaves = each.get_input_embeddings().weight, each.get_submodule(LAYER).gate_up_proj_bias
            found.append([x.cpu() for x in (logits, *torch.autograd.grad(logits.square().mean(), leaves))])
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_the_experts_stay_in_four_bits(self, device, dtype, tmp_path):
        twin, experts = write(tmp_path), load(tmp_path, dtype).to(device).get_submodule(LAYER)
        for tokens in (7, 7, 7, 1):
            assert_agrees(experts, twin, tokens)
        held = [x for x in (*experts.parameters(), *experts.buffers()) if x.ndim > 2]
        assert {x.dtype for x in held} == {torch.uint8}
        assert sum(x.untyped_storage().nbytes() for x in held) <= 4 * 3 * SIDE * (SIDE // 2 + 16)

    def test_a_model_is_saved_moved_copied_and_filled_in_the_checkpoints_layout(self, device, tmp_path):
        first, second, saved = (tmp_path / name for name in ("first", "second", "saved"))
        twin, other = write(first), write(second, seed=1)
        model = load(first).to(device)
        assert_holds(model.state_dict(), first)
        model.save_pretrained(saved)
        assert_holds(load(saved).state_dict(), first)
        assert_agrees(copy.deepcopy(model).get_submodule(LAYER), twin)
        model.load_state_dict(load_file(second / "model.safetensors"))
        assert_agrees(model.get_submodule(LAYER), other)
        assert_agrees(model.cpu().get_submodule(LAYER), other)
        assert_holds(model.state_dict(), second)
        assert_agrees(model.to(device, torch.bfloat16).get_submodule(LAYER), other)
