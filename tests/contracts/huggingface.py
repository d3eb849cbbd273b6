"""Every experts class of transformers, and a few small models, give eager's results and gradients."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from transformers.integrations.moe import use_experts_implementation

import planner.torch
from tests.support.autograd import assert_close, normal

COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": 1,
}
# The configuration's class, its own settings, and what `watch_activations` sees.
MODELS = {
    "mixtral": ("MixtralConfig", {"num_local_experts": 4}, "swiglu"),
    "mixtral-gelu": ("MixtralConfig", {"num_local_experts": 4, "hidden_act": "gelu"}, "geglu"),
    "mixtral-mish": ("MixtralConfig", {"num_local_experts": 4, "hidden_act": "mish"}, "halves"),
    "qwen3": ("Qwen3MoeConfig", {"num_experts": 8, "moe_intermediate_size": 24}, "swiglu"),
    "olmoe": ("OlmoeConfig", {"num_experts": 8}, "swiglu"),
    "gpt-oss": ("GptOssConfig", {"num_local_experts": 4, "head_dim": 16}, "interleaved"),
}


def build(name, implementation, device):
    planner.torch.register_transformers()
    kind, settings, _ = MODELS[name]
    config = getattr(transformers, kind)(**COMMON, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation, attn_implementation="eager"
    )
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("bias"):  # they start as zeros
            torch.nn.init.normal_(parameter, std=0.2)
    return model.to(device)


def _decorated_classes():
    """Found in the sources, since importing every model takes long."""
    found = {}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        source = path.read_text(encoding="utf-8")
        for index in [match.start() for match in re.finditer(r"^@use_experts_implementation", source, re.M)]:
            name = re.search(r"^class (\w+)", source[index:], re.M)[1]
            found[f"{path.parent.name}.{name}"] = f"transformers.models.{path.parent.name}.{path.stem}"
    return found


CLASSES = _decorated_classes()
TOKENS, TOP_K, EXPERTS, HIDDEN, INNER = 21, 2, 4, 32, 24
# One size for every class, so that a GPU compiles few kernels.
SIZES = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS),
    **dict.fromkeys(["hidden_size", "moe_hidden_size"], HIDDEN),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"], INNER),
}


def _config_of(kind):
    """Of the model's configs, the one with the most of the fields that the class reads."""
    read = set(re.findall(r"config\.(\w+)", inspect.getsource(kind.__init__)))
    module = importlib.import_module(kind.__module__.replace(".modeling_", ".configuration_"))
    configs = [
        candidate()
        for candidate in vars(module).values()
        if isinstance(candidate, type) and candidate.__module__ == module.__name__
        if issubclass(candidate, transformers.PreTrainedConfig) and "Vision" not in candidate.__name__
    ]
    return max(configs, key=lambda config: sum(hasattr(config, name) for name in read))


def build_layer(kind, dtype=torch.float64, device="cpu", **settings):
    """With limits so low that a gate which clamps does."""
    planner.torch.register_transformers()
    config = _config_of(kind) if kind.__module__.startswith("transformers") else transformers.MixtralConfig()
    for name, value in {**SIZES, **settings}.items():
        if hasattr(config, name):
            vars(config)[config.attribute_map.get(name, name)] = value  # ERNIE VL's setter wants a list
    config._experts_implementation = "planner"
    layer = kind(config, *[0] * ("layer_idx" in inspect.signature(kind).parameters))
    for name in ("limit", "swiglu_limit"):
        if hasattr(layer, name):
            setattr(layer, name, 1.25)
    assert sum(parameter.numel() for parameter in layer.parameters()) < 4 * EXPERTS * HIDDEN * INNER
    generator = torch.Generator().manual_seed(0)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2, generator=generator)
    return layer.to(device, dtype)


def inputs(dtype=torch.float64, device="cpu", tokens=TOKENS):
    """Expert 1 gets no token."""
    scores = torch.rand((tokens, EXPERTS), generator=torch.Generator().manual_seed(0))
    scores[:, 1] = -1
    ids = scores.topk(TOP_K).indices.to(device)
    return normal((tokens, HIDDEN), dtype, device), ids, normal((tokens, TOP_K), dtype, device, 0.5)


def results(layer, x, ids, weights):
    out = layer(x, ids, weights)
    leaves = {"x": x, "the routing weights": weights, **dict(layer.named_parameters())}
    grad = normal(out.shape, torch.bfloat16, out.device, 0.9).detach().to(out.dtype)
    gradients = torch.autograd.grad(out, list(leaves.values()), grad)
    return {"the result": out, **dict(zip(leaves, gradients, strict=True))}


def assert_matches(layer, implementation="eager", arguments=None, dtype=None):
    """Against a float64 copy on the CPU. `dtype` is the narrowest type on the way."""
    weight = next(layer.parameters())
    x, ids, weights = arguments or inputs(weight.dtype, weight.device)
    twin = copy.deepcopy(layer).to("cpu", torch.float64)
    twin.config._experts_implementation = implementation
    wide_x, wide_weights = (leaf.detach().cpu().double().requires_grad_() for leaf in (x, weights))
    expected, actual = results(twin, wide_x, ids.cpu(), wide_weights), results(layer, x, ids, weights)
    with torch.no_grad():  # with no gradient to keep, the activation is in the product's epilogue
        actual["inference"], expected["inference"] = layer(x, ids, weights), expected["the result"]
    assert actual["the result"].dtype == x.dtype
    for name, value in expected.items():
        assert_close(actual[name], value, dtype or weight.dtype, name, layers=2)


def watch_activations(monkeypatch):
    """A list that gains, for each call of `moe`, the fused activation's name or layout, or else None."""
    from planner.torch.huggingface import layers

    activations = []

    def watched(*arguments, activation, **biases):
        activations.append(None if callable(activation) else str(activation).partition("(")[0])
        return planner.moe(*arguments, activation=activation, **biases)

    monkeypatch.setattr(layers, "moe", watched)
    return activations


@use_experts_implementation
class NormedExperts(torch.nn.Module):
    """A norm for each expert after the second product, which 5.17 has no class with."""

    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = EXPERTS, torch.nn.SiLU()
        self.gate_up_proj = torch.nn.Parameter(torch.empty(EXPERTS, 2 * INNER, HIDDEN))
        self.down_proj = torch.nn.Parameter(torch.empty(EXPERTS, HIDDEN, INNER))
        self.gains = torch.nn.Parameter(torch.empty(EXPERTS, HIDDEN))

    def _apply_post_expert_norm(self, rows, expert_ids):
        return rows / rows.square().mean(-1, keepdim=True).sqrt() * self.gains[expert_ids]

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for expert in range(EXPERTS):
            tokens, slots = torch.where(ids == expert)
            rows = self._apply_gate(x[tokens] @ self.gate_up_proj[expert].T) @ self.down_proj[expert].T
            rows = self._apply_post_expert_norm(rows, ids[tokens, slots])
            out = out.index_add(0, tokens, rows * weights[tokens, slots, None])
        return out


def normed_layer(dtype=torch.float64, device="cpu"):
    layer = build_layer(NormedExperts, dtype, device)
    layer.has_post_expert_norm = True
    return layer


class TransformersContract:
    """In float32, to which several classes' eager code rounds."""

    @pytest.mark.parametrize("name", CLASSES)
    def test_every_class_runs_fused_and_agrees_with_its_eager_code(self, device, name, monkeypatch):
        kind = getattr(importlib.import_module(CLASSES[name]), name.split(".")[1])
        layer = build_layer(kind, torch.float32, device)
        activations = watch_activations(monkeypatch)
        assert_matches(layer)
        assert len(activations) == 2 and None not in activations

    def test_a_norm_after_the_experts_with_slots_of_other_ranks(self, device):
        x, ids, weights = inputs(torch.float32, device)
        ids[::3, 0] = ids[4] = EXPERTS
        assert_matches(normed_layer(torch.float32, device), arguments=(x, ids, weights))

    @pytest.mark.parametrize("name", MODELS)
    def test_a_model_agrees_with_eager(self, device, name, monkeypatch):
        tokens = (torch.arange(2 * 21).reshape(2, 21) * 7 % 64).to(device)
        models = [build(name, implementation, device) for implementation in ("planner", "eager")]
        activations = watch_activations(monkeypatch)
        ours, eager = (model(tokens, labels=tokens) for model in models)
        assert activations == [MODELS[name][2]]
        assert_close(ours.logits, eager.logits, torch.float32)
        (ours.loss + eager.loss).backward()
        for (parameter_name, one), other in zip(
            models[0].named_parameters(), models[1].parameters(), strict=True
        ):
            torch.testing.assert_close(one.grad, other.grad, rtol=1e-4, atol=1e-6, msg=parameter_name)
