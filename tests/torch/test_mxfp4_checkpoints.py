"""gpt-oss's checkpoint on the CPU, as it is stored and as a GPU would prepare it."""

import json

import pytest
import torch
import transformers

import planner
from planner.torch.huggingface import mxfp4
from tests.contracts.huggingface import build, watch_activations
from tests.contracts.mxfp4 import LAYER, METHOD, TOKENS, Mxfp4Contract, assert_agrees, load, write


@pytest.fixture(params=["as stored", "prepared"])
def device(request, monkeypatch):
    if request.param == "prepared":
        monkeypatch.setattr(mxfp4, "_is_worth_preparing", lambda blocks: not blocks.is_meta)
    return "cpu"


class TestOnTheHost(Mxfp4Contract):
    def test_the_gate_is_fused_and_generation_is_the_twins(self, device, tmp_path, monkeypatch):
        twin, model, activations = write(tmp_path), load(tmp_path), watch_activations(monkeypatch)
        assert torch.equal(*(each.generate(TOKENS, max_new_tokens=3) for each in (model, twin)))
        assert set(activations) == {"interleaved"}

    def test_torch_compile_traces_the_layer_whole(self, device, tmp_path):
        twin, experts = write(tmp_path), load(tmp_path).get_submodule(LAYER)
        assert_agrees(torch.compile(experts, fullgraph=True, backend="aot_eager"), twin)


def test_weights_are_prepared_once_for_each_device(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(mxfp4, "_is_worth_preparing", lambda blocks: not blocks.is_meta)
    monkeypatch.setattr(mxfp4, "prepare", lambda *x: calls.append(x) or planner.prepare(*x))
    write(tmp_path)
    model = load(tmp_path)
    model.to("cpu").to(torch.bfloat16)(TOKENS)
    model.state_dict()
    assert len(calls) == 2 and not hasattr(model.get_submodule(LAYER), "down_proj_blocks")
    assert model.to("meta").get_submodule(LAYER).down_proj_blocks.shape == (4, 96, 3, 16)


@pytest.mark.parametrize(
    ("changes", "fields", "words"),
    [
        ({"down_proj_scales": None}, {}, "no tensor for .*down_proj_scales"),
        ({"gate_up_proj_bias": None}, {}, "no tensor for .*gate_up_proj_bias"),
        ({"gate_up_proj_blocks": lambda x: x.flatten(-2)}, {}, "gate_up_proj_blocks the shape"),
        ({"down_proj_scales": lambda x: x[:3]}, {}, r"down_proj_scales the shape \(3, 96, 3\)"),
        ({"down_proj_scales": lambda x: 2.0 ** (x.float() - 127)}, {}, "down_proj_scales is not uint8"),
        ({}, {"group_size": 16}, "field group_size"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(tmp_path, changes, fields, words):
    write(tmp_path, changes, fields)
    with pytest.raises(planner.PlannerError, match=words):
        load(tmp_path)


def test_another_model_in_mxfp4_is_refused(tmp_path):
    build("mixtral", "eager", "cpu").save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": METHOD}))
    with pytest.raises(planner.UnsupportedError, match="only gpt-oss's experts"):
        load(tmp_path)


def test_a_switch_away_is_refused_and_changes_nothing(tmp_path):
    twin, model = write(tmp_path), load(tmp_path)
    with pytest.raises(planner.UnsupportedError, match="'eager' cannot run MXFP4 experts"):
        model.set_experts_implementation("eager")
    assert_agrees(model.get_submodule(LAYER), twin)


@pytest.mark.parametrize("choice", ["planner", "eager"])
def test_transformers_dequantises_on_request_to_the_same_weights(tmp_path, choice):
    twin, request = write(tmp_path), transformers.Mxfp4Config(dequantize=True)
    experts = load(tmp_path, quantization_config=request, experts_implementation=choice).get_submodule(LAYER)
    for name in ("gate_up_proj", "down_proj"):
        assert torch.equal(getattr(experts, name).float(), getattr(twin.get_submodule(LAYER), name))
