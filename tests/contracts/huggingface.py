"""Small random transformers models give the same logits and gradients with our experts as with theirs."""

import pytest
import torch
import transformers

import planner.torch
from planner.torch import huggingface
from tests.support.autograd import assert_close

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
# The configuration's class, its own settings, and the activation that we fuse.
MODELS = {
    "mixtral": ("MixtralConfig", {"num_local_experts": 4}, "swiglu"),
    "mixtral-gelu": ("MixtralConfig", {"num_local_experts": 4, "hidden_act": "gelu"}, "geglu"),
    "mixtral-mish": ("MixtralConfig", {"num_local_experts": 4, "hidden_act": "mish"}, None),
    "qwen3": ("Qwen3MoeConfig", {"num_experts": 8, "moe_intermediate_size": 24}, "swiglu"),
    "olmoe": ("OlmoeConfig", {"num_experts": 8}, "swiglu"),
    "gpt-oss": ("GptOssConfig", {"num_local_experts": 4, "head_dim": 16}, None),
}


def build(name, implementation, device):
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


class TransformersContract:
    @pytest.mark.parametrize("name", MODELS)
    def test_agrees_with_eager(self, device, name, monkeypatch):
        planner.torch.register_transformers()
        activations = []

        def watched(*arguments, activation, **biases):
            activations.append(None if callable(activation) else activation)
            return planner.moe(*arguments, activation=activation, **biases)

        monkeypatch.setattr(huggingface, "moe", watched)
        tokens = (torch.arange(2 * 21).reshape(2, 21) * 7 % 64).to(device)
        models = [build(name, implementation, device) for implementation in ("planner", "eager")]
        ours, eager = (model(tokens, labels=tokens) for model in models)
        assert activations == [MODELS[name][2]]
        assert_close(ours.logits, eager.logits, torch.float32)
        (ours.loss + eager.loss).backward()
        for (parameter_name, one), other in zip(
            models[0].named_parameters(), models[1].parameters(), strict=True
        ):
            torch.testing.assert_close(one.grad, other.grad, rtol=1e-4, atol=1e-6, msg=parameter_name)
