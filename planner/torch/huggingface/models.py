"""Refuses `experts_implementation="planner"` for a model whose experts would not run here.

transformers accepts any registered name for any model, and has no hook for this, so we wrap its methods.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from planner.model.errors import InvalidProblemError
from planner.torch.huggingface import loading, mxfp4
from planner.torch.huggingface.fp8 import take_linear_layers
from planner.torch.huggingface.layers import check_flags, check_type, refuse

NAME = "planner"
_COUNTS_EXPERTS = re.compile(r"(n|num)_(\w+_)?experts")
_BYPASSED = "its experts never call the implementation that is chosen"


@functools.cache
def guard() -> None:
    _check_after(PreTrainedModel, "post_init", lambda model: model)
    _check_after(PreTrainedModel, "set_use_kernels", lambda model, *_, **__: model)
    _check_after(HfQuantizer, "preprocess_model", lambda _, model, *__, **___: model)  # it replaces layers
    loading.watch(NAME, _check)
    switch, choice = PreTrainedModel.set_experts_implementation, PreTrainedConfig._experts_implementation

    @functools.wraps(switch)
    def set_experts_implementation(model: Any, experts_implementation: Any) -> None:
        _switch(switch, model, experts_implementation)

    def choose(config: Any, request: Any) -> None:
        _check_keys(config, request)
        choice.fset(config, request)

    PreTrainedModel.set_experts_implementation = set_experts_implementation
    PreTrainedConfig._experts_implementation = choice.setter(choose)


def _check_after(owner: type, name: str, model_among: Callable[..., Any]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        _check(model_among(*arguments, **keywords))
        return result

    setattr(owner, name, checked)


def _choice(module: Any) -> str | None:
    return getattr(getattr(module, "config", None), "_experts_implementation", None)


def _is_layer(module: Any) -> bool:
    """Whether `use_experts_implementation` has marked it."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def _our_parts(model: Any) -> list[Any]:
    return [part for part in model.modules() if isinstance(part, PreTrainedModel) and _choice(part) == NAME]


def _our_layers(part: Any) -> list[Any]:
    return [module for module in part.modules() if _is_layer(module) and _choice(module) == NAME]


def _check(model: Any) -> None:
    """A dense model, or a dense part such as a vision tower, has no experts to run and passes."""
    parts = _our_parts(model)
    for part in parts:
        loading.raise_fault(model)
        _check_part(part, model.use_kernels)
    for module in model.modules():
        if isinstance(module, mxfp4.Experts) and _choice(module) != NAME:
            raise mxfp4.only_ours(module)
    take_linear_layers(model, parts)


def _check_part(part: Any, uses_kernels: bool) -> None:
    ours = _our_layers(part)
    for layer in ours:
        check_flags(layer)
        if "down_proj" in layer._parameters:
            check_type(layer, "down_proj", layer.down_proj)
    for module in part.modules():
        experts = module._modules.get("experts")
        if experts is not None and not any(map(_is_layer, experts.modules())):
            refuse(part, f"{_BYPASSED} ({type(experts).__name__} in {type(module).__name__})")
        if experts in ours and uses_kernels and hasattr(module, "kernel_layer_name"):
            refuse(part, f"a kernel from the Hub replaces {type(module).__name__}", "give use_kernels=False")
        if not ours and _is_layer(module):
            cause = f"the config of its {type(module).__name__} says {_choice(module)!r}"
            refuse(part, cause, "choose it for that sub-config too")
    if not ours:
        for module in part.modules():
            if not isinstance(module, PreTrainedModel) and _counts_experts(module):
                refuse(part, f"{_BYPASSED} ({type(module).__name__})")


def _counts_experts(module: Any) -> bool:
    fields = vars(module).items()
    return any(type(value) is int and value > 1 and _COUNTS_EXPERTS.fullmatch(name) for name, value in fields)


def _check_keys(config: Any, request: Any) -> None:
    for key, value in request.items() if isinstance(request, dict) else ():
        if value == NAME and key != "" and key not in config.sub_configs:
            raise InvalidProblemError(
                f"experts_implementation has the key {key!r}; those of {type(config).__name__} are "
                f"{['', *config.sub_configs]}"
            )


def _requests(config: Any, request: Any) -> Iterator[tuple[Any, Any]]:
    """Each config and sub-config, with what the keyword of `from_pretrained` would choose for it."""
    _check_keys(config, request)
    by_key = isinstance(request, dict)
    yield config, request.get("", config._experts_implementation) if by_key else request
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            yield from _requests(part, request.get(key, {}) if by_key else request)


def _layer_requests(module: Any, wanted: dict[int, Any], inherited: Any) -> Iterator[tuple[Any, Any]]:
    """Each layer's config, with its choice. A layer may hold a copy, which follows the config above it."""
    choice = wanted.get(id(getattr(module, "config", None)), inherited)
    if _is_layer(module):
        yield module.config, choice
    for child in module.children():
        yield from _layer_requests(child, wanted, choice)


def _switch(switch: Callable[..., None], model: Any, request: Any) -> None:
    """transformers skips some configs: nested ones, copies, and that of a subclass in a file of its own."""
    requests = list(_requests(model.config, request))
    if not any(NAME in (wanted, config._experts_implementation) for config, wanted in requests):
        return switch(model, request)
    layers = list(_layer_requests(model, {id(config): wanted for config, wanted in requests}, None))
    configs = [config for config, _ in requests + layers] + [m.config for m in model.modules() if _choice(m)]
    before = {id(config): config._experts_implementation for config in configs}
    former_parts = [part for part in _our_parts(model) if _our_layers(part)]
    # Other configs get "eager", since a dense part cannot be built again from one that names "grouped_mm".
    others = [(config, NAME if wanted == NAME else "eager") for config, wanted in requests]
    try:
        switch(model, request)
        for config, choice in others:
            if NAME in (choice, config._experts_implementation):
                config._experts_implementation_internal = choice
        for config, choice in layers:
            if NAME in (choice, before[id(config)]):
                config._experts_implementation_internal = choice
        for part in former_parts:
            if _choice(part) == NAME and not _our_layers(part):  # its sub-configs have all left us
                part.config._experts_implementation_internal = "eager"
        _check(model)
    except BaseException:
        for config in configs:
            config._experts_implementation_internal = before[id(config)]
        raise
