"""A transformers layer gives eager's result, or the field that we do not understand is named."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from transformers.integrations import moe as stock
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import planner.torch
from planner import UnsupportedError
from tests.contracts.huggingface import (
    CLASSES,
    EXPERTS,
    HIDDEN,
    TransformersContract,
    assert_matches,
    build_layer,
    inputs,
    normed_layer,
    results,
)
from tests.support.autograd import assert_close, reference_moe


@pytest.fixture
def device():
    return "cpu"


class TestTransformers(TransformersContract):
    pass


def test_the_search_finds_the_classes():
    assert len(CLASSES) >= 55 and {"mixtral.MixtralExperts", "gpt_oss.GptOssExperts"} <= set(CLASSES)


@pytest.mark.parametrize("compiles", [False, True])
def test_batch_invariance_is_chosen_at_the_registration(compiles):
    layer, arguments = build_layer(MixtralExperts, torch.float32), inputs(torch.float32)
    planner.torch.register_transformers(batch_invariant=True)
    try:
        run = torch.compile(layer, fullgraph=True, backend="eager") if compiles else layer
        alone = [
            layer(*(each[token : token + 1] for each in arguments)) for token in range(len(arguments[0]))
        ]
        assert torch.equal(run(*arguments), torch.cat(alone))
    finally:
        planner.torch.register_transformers()


def test_slots_of_other_ranks_are_dropped():
    layer, (x, ids, weights) = build_layer(MixtralExperts), inputs()
    layer._is_expert_parallel = True
    ids[::2, 1] = EXPERTS
    expected = reference_moe(x, layer.gate_up_proj.mT, layer.down_proj.mT, ids, weights)
    assert_close(layer(x, ids, weights), expected, torch.float64)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_a_norm_after_the_experts(dtype):
    layer = normed_layer(dtype)
    assert_matches(layer)
    assert layer(*inputs(dtype, tokens=0)).shape == (0, HIDDEN)


def test_a_norm_after_the_experts_compiles_for_any_row_count():
    layer = normed_layer(torch.float32)
    expected = [results(layer, *inputs(torch.float32, tokens=tokens)) for tokens in (9, 13)]
    layer.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(results(layer, *inputs(torch.float32, tokens=9)), expected[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(results(layer, *inputs(torch.float32, tokens=13)), expected[1])


def test_a_norm_after_the_experts_under_autocast():
    layer, arguments = normed_layer(torch.float32), inputs(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(*arguments)
    layer.config._experts_implementation = "eager"
    assert out.dtype == torch.float32
    assert_close(out, layer(*arguments), torch.bfloat16, layers=2)


@pytest.mark.parametrize("flag", ["has_pre_expert_norm", "is_shuffled"])
def test_a_flag_of_the_models_own_is_refused(flag):
    layer = build_layer(MixtralExperts)
    setattr(layer, flag, False)
    assert_matches(layer)
    setattr(layer, flag, True)
    with pytest.raises(UnsupportedError, match=f"MixtralExperts: it sets {flag}"):
        layer(*inputs())


FUTURE_RELEASE = """
def use_experts_implementation(experts_class=None, *, has_gate=True, weighs_outputs=True, norm="none"): ...

def grouped_mm_experts_forward(self, x, ids, weights):
    # Not self.hidden_dim, which only this comment names.
    if self._shuffles or self.output_scale is not None or getattr(self, "softcap", None) is not None: ...
"""


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("weighs_outputs", False),
        ("norm", "rms"),
        ("_shuffles", True),
        ("output_scale", torch.ones(EXPERTS)),
        ("softcap", 0.0),
    ],
)
def test_a_field_that_a_future_release_adds_is_refused_once_it_is_used(field, value, tmp_path, monkeypatch):
    layer = build_layer(MixtralExperts)
    from planner.torch.huggingface import layers

    source = tmp_path / Path(stock.__file__).name
    source.write_text(FUTURE_RELEASE)
    with monkeypatch.context() as patch:
        patch.setattr(stock, "__file__", str(source))
        decorator = runpy.run_path(source)["use_experts_implementation"]
        patch.setattr(stock, "use_experts_implementation", decorator)
        monkeypatch.setattr(layers, "_UNKNOWN", layers._unknown_fields())
    layer.weighs_outputs, layer.norm, layer._shuffles, layer.output_scale = True, "none", False, None
    assert_matches(layer)
    setattr(layer, field, value)
    with pytest.raises(UnsupportedError, match=f"it sets {field},"):
        layer(*inputs())


def test_every_field_of_the_installed_release_is_understood():
    from planner.torch.huggingface import layers

    assert layers._UNKNOWN == {}


def test_interleaved_weights_with_the_default_gate_are_refused():
    layer = build_layer(MixtralExperts)
    layer.is_concatenated = False
    with pytest.raises(UnsupportedError, match=r"is_concatenated=False.*_apply_gate"):
        layer(*inputs())


def test_a_count_of_experts_that_the_weights_do_not_have_is_refused():
    layer = build_layer(MixtralExperts)
    layer.num_experts = EXPERTS - 1
    with pytest.raises(UnsupportedError, match="holds 4 experts, and num_experts is 3"):
        layer(*inputs())


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint8], ids=str)
def test_quantised_weights_are_refused(name, dtype):
    layer = build_layer(MixtralExperts)
    setattr(layer, name, torch.nn.Parameter(getattr(layer, name).detach().to(dtype), requires_grad=False))
    with pytest.raises(UnsupportedError, match=f"{name} is quantised to {dtype}"):
        layer(*inputs())


class Doubled(torch.Tensor):
    """Gives its values a meaning of its own, as the weights of some quantisers do."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, types, arguments, keywords)
        return 2 * result if function is torch.nn.functional.linear else result


@pytest.mark.parametrize("wrap", [lambda w: w.as_subclass(Doubled), lambda w: TwoTensor(w, w.clone())])
def test_weights_of_a_tensor_subclass_are_refused(wrap):
    layer = build_layer(MixtralExperts)
    layer.down_proj = torch.nn.Parameter(wrap(layer.down_proj.detach()))
    with pytest.raises(UnsupportedError, match=r"down_proj is a (Doubled|TwoTensor)"):
        layer(*inputs())


def test_a_subclass_of_parameter_that_changes_nothing_works():
    class Tagged(torch.nn.Parameter):
        pass

    layer = build_layer(MixtralExperts)
    layer.down_proj = Tagged(layer.down_proj.detach())
    assert_matches(layer)


def test_parametrised_weights_work():
    layer = build_layer(MixtralExperts)
    torch.nn.utils.parametrize.register_parametrization(layer, "down_proj", torch.nn.Tanh())
    assert_matches(layer)


def test_distributed_weights_run_only_once_transformers_has_made_them_local():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from transformers.distributed.tensor_parallel import _use_local_dtensor_params

    layer = build_layer(MixtralExperts)
    expected = layer(*inputs())
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=torch.distributed.HashStore())
    try:
        mesh = init_device_mesh("cpu", (1,))
        for name, weight in list(layer.named_parameters()):
            setattr(
                layer,
                name,
                torch.nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None)),
            )
        with pytest.raises(UnsupportedError, match="gate_up_proj is a DTensor"):
            layer(*inputs())
        with _use_local_dtensor_params(layer):
            assert torch.equal(layer(*inputs()), expected)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("strict", [False, True])
def test_a_layer_exports(strict):
    layer, arguments = build_layer(MixtralExperts), inputs()
    program = torch.export.export(layer, arguments, strict=strict)
    assert torch.equal(program.module()(*arguments), layer(*arguments))
