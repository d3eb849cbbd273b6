"""One layer of experts: what we understand of it, and its forward pass."""

import ast
import inspect
import re
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from transformers.integrations import moe as stock

from planner.api.layers import embedding_bag, moe
from planner.api.quantized import Quantized
from planner.autograd.glue import is_autocasting
from planner.model.errors import UnsupportedError
from planner.ops.repeats import replayed
from planner.torch.huggingface import fp8
from planner.torch.huggingface.gates import activation_of, has_default_gate

_UNDERSTOOD = {
    *("gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias"),
    *("has_gate", "has_bias", "has_post_expert_norm", "is_transposed", "is_concatenated"),
    *("act_fn", "_apply_gate", "_apply_post_expert_norm", "num_experts", "config"),
    "_is_expert_parallel",  # another rank's slots get the id num_experts, and `moe` always drops those
    *("experts_class", "experts_interface"),  # the decorator's arguments that are no flags
}
_WEIGHT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor, FunctionalTensor, Quantized)


def _unknown_fields() -> dict[str, tuple[Any, ...]]:
    """The fields of a layer that the installed transformers uses and we do not, with their idle values."""
    code = ast.unparse(ast.parse(inspect.getsource(stock)))  # without the comments
    fields: dict[str, tuple[Any, ...]] = dict.fromkeys(
        re.findall(r"\bself(?:\.|, ')(\w+)", code), (None, False)
    )
    for name, flag in inspect.signature(stock.use_experts_implementation).parameters.items():
        fields[name] = (flag.default,)
    return {name: idle for name, idle in fields.items() if name not in _UNDERSTOOD}


_UNKNOWN = _unknown_fields()
_ACCOUNTED_FOR = {*_UNDERSTOOD, *_UNKNOWN, *vars(nn.Module())}


def refuse(module: Any, cause: str, remedy: str = 'use another, such as "eager"') -> NoReturn:
    raise UnsupportedError(
        f'experts_implementation="planner" cannot run {type(module).__name__}: {cause}; {remedy}'
    )


def check_flags(experts: Any) -> None:
    for name, idle_values in _UNKNOWN.items():
        value = getattr(experts, name, None)
        if not any(type(value) is type(idle) and value == idle for idle in idle_values):
            refuse(experts, f"it sets {name}, which this release of gemm-planner does not know")
    # A model with its own code may have its own flags. PyTorch 2.11 cannot trace a walk over a module's
    # fields, so compiled calls rely on the check made when the model was built.
    for name in () if torch.compiler.is_dynamo_compiling() else vars(experts).keys() - _ACCOUNTED_FOR:
        if name.startswith(("has_", "is_")) and getattr(experts, name) is True:
            refuse(experts, f"it sets {name}, which this release of gemm-planner does not know")
    if experts.has_gate and not getattr(experts, "is_concatenated", True) and has_default_gate(experts):
        cause = "is_concatenated=False says that gate and up alternate, but the default gate takes halves"
        refuse(experts, cause, "give the class its own _apply_gate")


def check_type(experts: Any, name: str, weight: Any) -> None:
    if weight.dtype in _WEIGHT_TYPES or type(weight) is Quantized:
        return
    if not fp8.is_fp8(experts, name):
        refuse(experts, f"{name} is quantised to {weight.dtype}", "dequantise the model, or use another")
    if (
        experts.has_gate
        and experts.block_size
        and (rows := experts.down_proj.shape[2]) % experts.block_size[0]
    ):
        cause = f"its {rows} gates end inside a block of scales, so gate_up_proj_scale_inv does not fit"
        refuse(experts, cause, "read the checkpoint with planner.Quantized.from_checkpoint")


def _field(experts: Any, name: str) -> Any:
    """None if it is absent. A module's `__getattr__` takes microseconds to find a parameter, or to fail."""
    if name in experts.__dict__ or hasattr(type(experts), name):
        return getattr(experts, name)
    return experts._parameters[name] if name in experts._parameters else None


def plain_parameter(experts: Any, name: str) -> Any:
    if (weight := _field(experts, name)) is None:
        weight = getattr(experts, name)
    if type(weight) not in _PLAIN_TENSORS and not _is_plain_parameter(type(weight)):
        refuse(
            experts, f"{name} is a {type(weight).__name__}", "give it plain, local tensors, or use another"
        )
    return weight


def _parameter(experts: Any, name: str) -> Any:
    check_type(experts, name, weight := plain_parameter(experts, name))
    if weight.shape[0] != getattr(experts, "num_experts", weight.shape[0]):
        cause = f"{name} holds {weight.shape[0]} experts, and num_experts is {experts.num_experts}"
        refuse(experts, cause, "make them agree")
    return weight


def _is_plain_parameter(kind: Any) -> bool:
    return (
        issubclass(kind, nn.Parameter)
        and kind.__torch_function__ is nn.Parameter.__torch_function__
        and kind.__torch_dispatch__ is nn.Parameter.__torch_dispatch__
    )


@replayed
def _stored_moe(
    x: Any,
    ids: Any,
    weights: Any,
    w_in: Any,
    w_out: Any,
    bias_in: Any,
    bias_out: Any,
    activation: Any,
    is_transposed: bool,
    batch_invariant: bool,
    precision: str | None,
) -> Tensor:
    """Keyed on the parameters as they are stored, so that a replay makes no view of them."""
    if not is_transposed:  # stored as torch.nn.Linear stores them
        w_in, w_out = w_in.mT, w_out.mT
    options = {"activation": activation, "bias_in": bias_in, "bias_out": bias_out}
    return moe(x, w_in, w_out, ids, weights, precision=precision, batch_invariant=batch_invariant, **options)


def forward(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    batch_invariant: bool = False,
    precision: str | None = None,
) -> Tensor:
    check_flags(experts)
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    w_in, w_out = _parameter(experts, first), _parameter(experts, "down_proj")
    activation, bias_in, bias_out = activation_of(experts), None, None
    if experts.has_bias:
        bias_in, bias_out = _parameter(experts, f"{first}_bias"), _parameter(experts, "down_proj_bias")
    dtype, x, matrices = hidden_states.dtype, hidden_states, (w_in, w_out)
    if w_in.dtype in _WEIGHT_TYPES:
        x, precision = x if dtype == w_in.dtype or is_autocasting(x) else x.to(w_in.dtype), None
    elif type(w_in) is not Quantized:
        matrices = fp8.weight_of(experts, first), fp8.weight_of(experts, "down_proj")
    layer = *matrices, bias_in, bias_out, activation, bool(experts.is_transposed), batch_invariant, precision
    if not _field(experts, "has_post_expert_norm"):
        out = _stored_moe(x, top_k_index, top_k_weights, *layer)
        return out if out.dtype == dtype else out.to(dtype)  # even a `to` that does nothing takes time

    # The norm comes before the routing weights, so each slot goes through as a token with one expert.
    ids = top_k_index.reshape(-1, 1)
    x = x.repeat_interleave(top_k_index.shape[1], dim=0)
    rows = _stored_moe(x, ids, torch.ones_like(ids, dtype=torch.float32), *layer)
    valid_ids = ids.clamp(0, w_in.shape[0] - 1)
    dropped = ids != valid_ids
    # A dropped slot's zeros could make the norm divide by zero.
    rows = experts._apply_post_expert_norm(rows.masked_fill(dropped, 1), valid_ids.squeeze(1))
    slots = torch.arange(ids.shape[0], device=ids.device).view(top_k_index.shape)
    weights = top_k_weights.masked_fill(dropped.view(top_k_index.shape), 0)
    return embedding_bag(rows, slots, None, per_sample_weights=weights).to(dtype)
