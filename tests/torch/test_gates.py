"""A gate is fused only if that skips none of the user's code, and follows every change to its layer."""

import functools
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.nn.modules import module as every_module
from transformers.activations import ACT2FN, GELUTanh, SiLUActivation
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

from tests.contracts.huggingface import assert_matches, build_layer, inputs, watch_activations

GATED = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu"}
PLAIN = {
    **{"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"},
    **{"gelu_pytorch_tanh": "gelu_tanh", "linear": "None"},
}


@pytest.fixture(params=[MixtralExperts, NemotronHExperts], ids=["gated", "plain"])
def layer(request):
    return build_layer(request.param, hidden_act="silu", mlp_hidden_act="silu")


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def is_fused_when_compiled(layer):
    graphs = []

    def record(graph, _):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(layer, fullgraph=True, backend=record)
    assert torch.equal(compiled(*inputs()), layer(*inputs()))
    return bool(re.search(r"'(halves|interleaved|plain|swiglu|geglu|silu|gelu\w*)[(']", graphs[-1]))


@pytest.mark.parametrize("name", sorted(set(ACT2FN) - {"xielu"}))  # which has no float64 form
def test_every_activation_of_transformers(layer, name, monkeypatch):
    layer.act_fn = ACT2FN[name].double()
    activations = watch_activations(monkeypatch)
    assert_matches(layer, dtype=torch.float32 if name == "sqrtsoftplus" else None)
    fused = GATED.get(name, "halves") if layer.has_gate else PLAIN.get(name, "plain")
    assert set(activations) == {None if name == "prelu" else fused}  # which has a parameter


# Each doubles what passes through it.
HOOKS = {
    "forward_hook": lambda module, arguments, result: 2 * result,
    "forward_pre_hook": lambda module, arguments: (2 * arguments[0],),
    "full_backward_hook": lambda module, gradients, _: (2 * gradients[0],),
    "full_backward_pre_hook": lambda module, gradients: (2 * gradients[0],),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_runs_for_as_long_as_it_is_there(layer, kind, monkeypatch):
    assert_matches(layer)
    with getattr(layer.act_fn, f"register_{kind}")(HOOKS[kind]):
        assert_matches(layer)
    activations = watch_activations(monkeypatch)
    assert_matches(layer)
    assert None not in activations


@pytest.mark.parametrize("kind", HOOKS)
def test_a_global_hook_runs(layer, kind, monkeypatch):
    def hook(module, *values):
        return HOOKS[kind](module, *values) if isinstance(module, SiLUActivation) else None

    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)  # removal does not reset it
    with getattr(every_module, f"register_module_{kind}")(hook):
        assert_matches(layer)


class Shifted(SiLUActivation):
    def forward(self, x):
        return super().forward(x) + 1


def _with_act(module, act):
    module.act = act
    return module


@functools.wraps(SiLUActivation.forward)
def _disguised(self, x):
    return x.tanh()


CHANGES = {
    "subclass": lambda layer, patch: setattr(layer, "act_fn", Shifted()),
    "instance's forward": lambda layer, patch: setattr(layer.act_fn, "forward", torch.tanh),
    "class's forward": lambda layer, patch: patch.setattr(SiLUActivation, "forward", _disguised),
    "class's call": lambda layer, patch: patch.setattr(SiLUActivation, "__call__", _disguised),
    "gelu's act": lambda layer, patch: setattr(layer, "act_fn", _with_act(ACT2FN["gelu"], torch.tanh)),
    "gelu's approximation": lambda layer, patch: setattr(
        layer, "act_fn", _with_act(GELUTanh(), functools.partial(functional.gelu, approximate="none"))
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_activation_runs(layer, change, monkeypatch):
    assert_matches(layer)
    CHANGES[change](layer, monkeypatch)
    assert_matches(layer)


def test_a_patch_from_before_the_registration_runs():
    program = (
        "from transformers.activations import SiLUActivation\n"
        "SiLUActivation.forward = lambda self, x: x.tanh()\n"
        "from transformers.models.mixtral.modeling_mixtral import MixtralExperts\n"
        "from tests.contracts.huggingface import assert_matches, build_layer\n"
        "assert_matches(build_layer(MixtralExperts))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True)


def _swapped_gate(self, gate_up):
    up, gate = gate_up.chunk(2, dim=-1)
    return self.act_fn(gate) * up


@pytest.mark.parametrize("owner", ["instance", "class"])
def test_a_gate_of_the_users_runs(owner, monkeypatch):
    """Mixtral's eager code never calls `_apply_gate`; its other implementations do."""
    layer = build_layer(MixtralExperts)
    if owner == "class":
        monkeypatch.setattr(MixtralExperts, "_apply_gate", _swapped_gate)
    else:
        layer._apply_gate = types.MethodType(_swapped_gate, layer)
    assert_matches(layer, "batched_mm")


def test_silu_as_a_function_is_fused(layer):
    del layer.act_fn
    layer.act_fn = functional.silu
    assert_matches(layer)
    assert is_fused_when_compiled(layer)


class Silu(torch.nn.Module):
    """Stands for the Hub's layer of this name."""

    def forward(self, x):
        return functional.silu(x)


def test_the_hubs_stock_kernel_is_fused_and_no_other(layer):
    """On a GPU, recent releases put it into every model that they load."""
    layer.act_fn.forward = types.MethodType(Silu.forward, layer.act_fn)
    layer.act_fn._kernel_repo = types.SimpleNamespace(_repo_id="kernels-community/activation")
    assert is_fused_when_compiled(layer)
    layer.act_fn._kernel_repo._repo_id = "someone/activation"
    assert not is_fused_when_compiled(layer)
    layer.act_fn._kernel_repo._repo_id = "kernels-community/activation"
    layer.act_fn.forward = types.MethodType(_disguised, layer.act_fn)
    assert_matches(layer)


@pytest.mark.parametrize("name", ["silu", "gelu_python", "gelu_pytorch_tanh"])
def test_the_compiler_traces_the_decision(layer, name):
    layer.act_fn = ACT2FN[name]
    assert is_fused_when_compiled(layer)
    torch.compiler.reset()  # by default it does not guard on hooks, whatever the implementation
    layer.act_fn.register_forward_hook(HOOKS["forward_hook"])
    assert not is_fused_when_compiled(layer)


@pytest.mark.parametrize("dynamic", [None, False, True], ids=["eager", "static", "dynamic"])
def test_a_changed_number_is_followed(dynamic):
    layer, reference = build_layer(GptOssExperts), build_layer(GptOssExperts)
    reference.config._experts_implementation = "eager"
    run = layer if dynamic is None else torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="eager")
    for name, value in [("limit", 0.5), ("limit", 0.25), ("alpha", 3), ("limit", 0.5)]:
        setattr(layer, name, value)
        setattr(reference, name, value)
        torch.testing.assert_close(run(*inputs()), reference(*inputs()))
    assert is_fused_when_compiled(layer)


def test_a_gate_that_cannot_be_traced_runs_and_learns(monkeypatch):
    layer = build_layer(GptOssExperts)
    layer.alpha = torch.nn.Parameter(torch.tensor(1.5, dtype=torch.float64))
    activations = watch_activations(monkeypatch)
    assert_matches(layer)
    assert set(activations) == {None}


def test_a_users_gate_is_called_every_time(layer):
    calls = []
    del layer.act_fn
    layer.act_fn = torch.enable_grad()(
        lambda x: calls.append(x) or x.tanh()
    )  # The wrapper is PyTorch's code.
    for _ in range(3):
        layer(*inputs())
    assert len(calls) == 3 and all(isinstance(x, torch.Tensor) for x in calls)
