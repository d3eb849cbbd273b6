"""A model that accepts `experts_implementation="planner"` runs its experts here."""

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM

import planner.torch
from planner import InvalidProblemError, UnsupportedError
from tests.contracts.huggingface import COMMON, build, watch_activations

TOKENS = torch.arange(2, 9)[None]
BYPASSING = {
    "llama4": lambda: transformers.Llama4TextConfig(**COMMON, num_local_experts=4, intermediate_size_mlp=8),
    "jetmoe": lambda: transformers.JetMoeConfig(vocab_size=64, hidden_size=32, num_hidden_layers=1),
    "doge": lambda: transformers.DogeConfig(**COMMON, is_moe=True, num_experts=16),
    "switch": lambda: transformers.SwitchTransformersConfig(num_layers=2, num_sparse_encoder_layers=1),
}


@pytest.fixture(autouse=True)
def _register():
    planner.torch.register_transformers()


def on_meta(config, **keywords):
    with torch.device("meta"):
        return AutoModel.from_config(config, **keywords)


def choices(model):
    return [module.config._experts_implementation for module in model.modules() if hasattr(module, "config")]


def with_vision(text_config):
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32
    )
    return transformers.LlavaConfig(text_config=text_config, vision_config=vision, image_token_index=63)


def mixtral():
    return transformers.MixtralConfig(**COMMON, num_local_experts=4)


def runs_here(model, monkeypatch):
    activations = watch_activations(monkeypatch)
    model(TOKENS)
    return bool(activations)


@pytest.mark.parametrize("wrap", [lambda config: config, with_vision], ids=["alone", "composite"])
@pytest.mark.parametrize("name", BYPASSING)
def test_experts_that_never_call_us_are_refused(name, wrap):
    with pytest.raises(UnsupportedError, match="never call"):
        on_meta(wrap(BYPASSING[name]()), experts_implementation="planner")
    model = on_meta(wrap(BYPASSING[name]()))
    before = choices(model)
    with pytest.raises(UnsupportedError, match="never call"):
        model.set_experts_implementation("planner")
    assert choices(model) == before


def test_a_checkpoint_is_refused_or_runs_fused(tmp_path, monkeypatch):
    AutoModelForCausalLM.from_config(BYPASSING["llama4"]()).save_pretrained(tmp_path / "llama4")
    with pytest.raises(UnsupportedError, match="Llama4TextExperts"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "llama4", experts_implementation="planner")
    eager = build("mixtral", "eager", "cpu").eval()
    eager.save_pretrained(tmp_path / "mixtral")
    ours = AutoModelForCausalLM.from_pretrained(
        tmp_path / "mixtral", experts_implementation="planner", use_kernels=False
    )
    activations = watch_activations(monkeypatch)
    assert torch.equal(
        *(model.generate(TOKENS, max_new_tokens=3, min_new_tokens=3) for model in (ours, eager))
    )
    assert activations == ["swiglu"] * 3


@pytest.mark.parametrize(
    "config",
    [
        transformers.LlamaConfig(**COMMON),
        transformers.DogeConfig(**COMMON, is_moe=False),
        transformers.Qwen3MoeConfig(**COMMON, mlp_only_layers=[0]),
    ],
    ids=lambda config: config.model_type,
)
def test_a_model_without_experts_has_nothing_to_refuse(config):
    model = AutoModelForCausalLM.from_config(config, experts_implementation="planner")
    expected = model(TOKENS).logits
    for name in ("eager", "planner"):
        model.set_experts_implementation(name)
        assert torch.equal(model(TOKENS).logits, expected)


@pytest.mark.parametrize("choice", ["planner", {"text_config": "planner"}], ids=["name", "dict"])
@pytest.mark.parametrize("leave", ["batched_mm", {"text_config": "batched_mm"}], ids=["name", "dict"])
def test_a_composite_model_runs_its_experts_here(choice, leave, monkeypatch):
    model = AutoModel.from_config(with_vision(mixtral()), experts_implementation=choice)
    assert runs_here(model, monkeypatch)
    model.set_experts_implementation(leave)
    model.set_experts_implementation(model.get_experts_implementation())  # as generate() does
    assert not runs_here(model, monkeypatch)
    assert model.config.text_config._experts_implementation == "batched_mm"
    model.set_experts_implementation(choice)
    model.set_experts_implementation(model.get_experts_implementation())
    assert runs_here(model, monkeypatch)


@pytest.mark.parametrize(
    ("choice", "error", "message"),
    [
        ({"": "planner"}, UnsupportedError, "choose it for that sub-config"),
        ({"text": "planner"}, InvalidProblemError, "has the key 'text'.*text_config"),
    ],
)
def test_a_choice_that_reaches_no_experts_is_refused(choice, error, message):
    with pytest.raises(error, match=message):
        on_meta(with_vision(mixtral()), experts_implementation=choice)
    with pytest.raises(error, match=message):
        on_meta(with_vision(mixtral())).set_experts_implementation(choice)


class OwnMixtral(transformers.MixtralForCausalLM):
    """transformers looks for its decorator in this file, and so takes the model for a dense one."""

    _can_set_experts_implementation_cached_value = None  # or it would inherit the answer of an earlier test


@pytest.mark.parametrize("has_a_copy", [False, True], ids=["subclass", "copied config"])
def test_a_switch_reaches_the_layers_that_transformers_skips(has_a_copy, monkeypatch):
    model = build("mixtral", "eager", "cpu") if has_a_copy else OwnMixtral(mixtral())
    if has_a_copy:  # as models with a config for each layer have
        model.model.layers[0].mlp.experts.config = mixtral()
    model.set_experts_implementation("planner")
    assert runs_here(model, monkeypatch)
    model.set_experts_implementation("eager")
    assert not runs_here(model, monkeypatch)


def test_an_unknown_flag_is_refused_before_any_call():
    model = on_meta(mixtral())
    model.layers[0].mlp.experts.has_pre_expert_norm = True
    with pytest.raises(UnsupportedError, match="has_pre_expert_norm"):
        model.set_experts_implementation("planner")


@pytest.mark.parametrize(
    ("name", "quantisation", "message"),
    [
        ("gpt-oss", transformers.Mxfp4Config, "Mxfp4GptOssExperts"),
        ("mixtral", transformers.FineGrainedFP8Config, "FP8Experts: its 48 gates end inside a block"),
    ],
)
def test_quantised_experts_are_refused_before_their_weights_load(name, quantisation, message, monkeypatch):
    from transformers.integrations import hub_kernels, mxfp4
    from transformers.quantizers import AutoHfQuantizer

    for module in (hub_kernels, mxfp4):  # their kernels would be downloaded
        monkeypatch.setattr(module, "get_kernel", lambda *_, **__: None, raising=False)
    monkeypatch.setattr(mxfp4, "triton_kernels_hub", None, raising=False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)  # it picks by this
    quantiser = AutoHfQuantizer.from_config(quantisation(), pre_quantized=True)
    with pytest.raises(UnsupportedError, match=message):
        quantiser.preprocess_model(model=build(name, "planner", "meta"), use_kernels=True)


def test_a_kernel_of_the_hubs_in_place_of_the_whole_block_is_refused():
    model = build("mixtral", "eager", "meta")
    model.model.layers[0].mlp.kernel_layer_name, model._use_kernels = "MegaBlocksMoeMLP", True
    with pytest.raises(UnsupportedError, match="use_kernels=False"):
        model.set_experts_implementation("planner")
