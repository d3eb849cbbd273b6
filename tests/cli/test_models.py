"""`compile --model` builds what the layer loads, for a model's name, folder or config.json."""

import json

import pytest

import planner
from dsl_kernels import jit
from planner import cli
from planner.bench.activations import clamped_swiglu
from planner.cli import gates, models
from tests.support.pretended_gpu import pretended_gpu
from tests.support.pretended_layer import TOKEN_COUNTS, call_layer

QWEN = {
    "model_type": "qwen3_moe",
    "hidden_act": "silu",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "torch_dtype": "bfloat16",
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
QWEN_LAYER = {"sizes": (2048, 768, 128, 8)}
GPT_OSS_LAYER = {
    "sizes": (2880, 2880, 32, 4),
    "activation": planner.Activation(clamped_swiglu, gate="interleaved"),
    "has_bias": True,
    "is_linear": False,
}


@pytest.fixture
def compile_(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANNER_CACHE_DIR", str(tmp_path / "cache"))

    def compile_(config, line, status=0):
        built = set()
        monkeypatch.setattr(jit, "build_all", lambda kernels, processes: built.update(kernels))
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        assert cli.main(["compile", "--target=h100", "--model", *line.format(tmp_path).split()]) == status
        return built

    return compile_


@pytest.mark.parametrize(
    ("config", "line", "layer"),
    [
        (None, "qwen", QWEN_LAYER),
        (
            {"model_type": "vl", "dtype": "bfloat16", "text_config": QWEN | {"torch_dtype": None}},
            "{}",
            QWEN_LAYER,
        ),
        (GPT_OSS, "{}/config.json --dtype bf16", GPT_OSS_LAYER),
    ],
)
def test_it_builds_exactly_what_calls_load(compile_, config, line, layer):
    built = compile_(config, line)
    with pretended_gpu() as launched:
        for tokens in TOKEN_COUNTS:
            call_layer(tokens, **layer)
            call_layer(tokens, **layer, router="float32")
    assert {each.kernel for each in launched} == built


def test_tokens_narrow_the_set_and_training_widens_it(compile_):
    some, every, training = (compile_(QWEN, line) for line in ("{} --tokens 64", "{}", "{} --training"))
    assert set() < some < every < training


@pytest.mark.parametrize(
    ("config", "line", "cause"),
    [
        (QWEN, "{}/other", "there is no file"),
        (QWEN, "{} --bias", "describes the layer"),
        (QWEN, "{} --dtype int8", "describes the layer"),
        ("", "{}", "is not JSON"),
        pytest.param("[" * 100000, "{}", "is not JSON", id="deep"),
        ([QWEN], "{}", "no JSON object"),
        ('{"hidden_size": 1, "hidden_size": 2}', "{}", "'hidden_size' is given twice"),
        (GPT_OSS, "{}", "quantization_config"),
        (QWEN | {"model_type": "llama"}, "{}", "model_type is 'llama'"),
        (QWEN | {"num_local_experts": 64}, "{}", "num_experts is 128 and num_local_experts is 64"),
        (QWEN | {"moe_intermediate_size": None}, "{}", "moe_intermediate_size is missing"),
        (QWEN | {"hidden_size": "2048"}, "{}", "hidden_size is '2048'"),
        (QWEN | {"num_experts_per_tok": [2, 4]}, "{}", "num_experts_per_tok is [2, 4]"),
        (QWEN | {"num_experts": 4}, "{}", "only 4"),
        (QWEN | {"hidden_act": None}, "{}", "hidden_act is None"),
        (QWEN | {"hidden_act": "SiLU "}, "{}", "hidden_act is 'SiLU '"),
        (QWEN | {"model_type": "hy_v4"}, "{}", "swiglu_limit is missing"),
        (QWEN | {"model_type": "hy_v4", "swiglu_limit": "7"}, "{}", "swiglu_limit is '7'"),
        (QWEN | {"torch_dtype": None}, "{}", "dtype is missing"),
        (QWEN | {"torch_dtype": "int8"}, "{}", "torch_dtype is 'int8'"),
        (QWEN | {"dtype": "float16"}, "{}", "dtype is 'float16' and torch_dtype is 'bfloat16'"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(compile_, capsys, config, line, cause):
    assert not compile_(config, line, 1) and cause in capsys.readouterr().err


def test_each_familys_config_gives_the_layer_that_the_hook_passes(tmp_path, monkeypatch):
    import importlib
    import inspect

    import torch

    from planner.torch.huggingface import layers
    from tests.contracts.huggingface import CLASSES, _config_of

    passed, seen = [], set()
    monkeypatch.setattr(layers, "moe", lambda x, *arrays, **options: passed.append((*arrays, options)) or x)
    unset = {"num_experts": 6, "n_routed_experts": 6, "moe_intermediate_size": 40}
    for name, module in CLASSES.items():
        kind = getattr(importlib.import_module(module), name.split(".")[1])
        if (config := _config_of(kind)).model_type not in models._FAMILIES:
            continue
        for field, value in {**unset, "num_experts_per_tok": 2, "top_k_experts": 2}.items():
            if getattr(config, field, 0) is None:
                setattr(config, field, value)
        config.to_json_file(tmp_path / "config.json")
        ours = next(models.read(str(tmp_path), "float32").layers(False))
        with torch.device("meta"):
            layer = kind(config, *[0] * ("layer_idx" in inspect.signature(kind).parameters))
            layers.forward(layer, torch.empty(1), None, None)
        w_in, w_out, _, _, options = passed.pop()
        theirs = w_in, w_out, options["bias_in"], options["bias_out"]
        for given, array in zip(theirs, (*ours.arrays[1:3], *ours.arrays[5:]), strict=True):
            assert (array and (array.shape, array.strides)) == (
                None if given is None else (given.shape, given.stride())
            ), name
        assert ours.activation == options["activation"], name
        seen.add(config.model_type)
    assert seen == set(models._FAMILIES)


@pytest.mark.parametrize("name", gates._FUNCTIONS)
def test_each_function_traces_as_that_of_transformers(name):
    from transformers.activations import ACT2FN

    theirs = ACT2FN[name]
    assert gates.nemotron({"mlp_hidden_act": name}) == planner.Activation(lambda y: theirs(y))
