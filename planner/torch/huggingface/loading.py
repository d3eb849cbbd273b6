"""Notes what is wrong with an fp8 or MXFP4 checkpoint as it loads.

transformers drops fields that it does not know, leaves a missing tensor unset, and may compare no shapes.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from math import prod
from typing import Any

from transformers import PreTrainedModel, modeling_utils
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from planner.model.errors import InvalidProblemError, PlannerError
from planner.ops.checkpoints import check_fields
from planner.torch.huggingface import mxfp4

_FIELDS, _FAULT = "_planner_fields", "_planner_fault"
_SCALES = "_scale_inv"
_LAYERS = FP8Linear, FP8Experts, mxfp4.Experts
_IS_ALL_OURS = ContextVar("is_all_ours", default=False)  # Of the model whose quantiser is being made.


def raise_fault(model: Any) -> None:
    if fault := vars(model).get(_FAULT):
        kind, cause = fault
        raise kind(f'experts_implementation="planner" cannot run this checkpoint: {cause}')


def watch(name: str, check: Callable[[Any], None]) -> None:
    """`name` is our implementation's. `check` gets a model as soon as it has a fault."""
    make_quantizer, load = modeling_utils.get_hf_quantizer, PreTrainedModel._load_pretrained_model
    validate = FineGrainedFP8HfQuantizer.validate_environment

    @functools.wraps(make_quantizer)
    def get_hf_quantizer(config: Any, requested: Any, device_map: Any, *rest: Any, **named: Any) -> Any:
        configs = config, config.get_text_config(decoder=True)
        fields = next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), None)
        is_ours = any(each._experts_implementation == name for each in configs)
        if is_ours and (own := mxfp4.quantizer_for(config, fields, requested)):
            setattr(own, _FIELDS, fields)
            return own, config, device_map
        before = _IS_ALL_OURS.set(config._experts_implementation == name)
        try:
            quantizer, *others = make_quantizer(config, requested, device_map, *rest, **named)
        finally:
            _IS_ALL_OURS.reset(before)
        if isinstance(quantizer, FineGrainedFP8HfQuantizer):
            setattr(quantizer, _FIELDS, fields)
            if quantizer.pre_quantized and is_ours:
                quantizer.quantization_config.scale_fmt = "float"  # or it rounds scales, but not their values
        return quantizer, *others

    @functools.wraps(validate)
    def validate_environment(quantizer: Any, *arguments: Any, **keywords: Any) -> None:
        """It would dequantise the model wherever transformers' own kernels cannot run."""
        if not (quantizer.pre_quantized and _IS_ALL_OURS.get()):
            validate(quantizer, *arguments, **keywords)

    @functools.wraps(load)
    def load_weights(model: Any, state: Any, files: Any, load_config: Any, *rest: Any, **named: Any) -> Any:
        shapes = {key: tuple(getattr(layer, name).shape) for key, layer, name in _tensors(model)}
        if shapes and (fields := getattr(load_config.hf_quantizer, _FIELDS, None)):
            _note(model, check, check_fields, fields)
        if isinstance(load_config.hf_quantizer, mxfp4.Quantizer):
            _note(model, check, mxfp4.check_types, state, files)
        result = load(model, state, files, load_config, *rest, **named)
        _note(model, check, _check_tensors, model, shapes, result[0])
        return result

    modeling_utils.get_hf_quantizer = get_hf_quantizer
    FineGrainedFP8HfQuantizer.validate_environment = validate_environment
    PreTrainedModel._load_pretrained_model = staticmethod(load_weights)


def _note(model: Any, check: Callable[[Any], None], test: Callable[..., None], *arguments: Any) -> None:
    """A model that runs elsewhere is refused only if it is switched to us."""
    try:
        test(*arguments)
    except PlannerError as error:
        vars(model).setdefault(_FAULT, (type(error), str(error)))
        check(model)


def _tensors(model: Any) -> Iterator[tuple[str, Any, str]]:
    """Those that our quantised layers read: each one's key, layer and name."""
    for path, layer in model.named_modules():
        for name, tensor in layer._parameters.items() if isinstance(layer, _LAYERS) else ():
            if tensor is None or name.endswith("activation_scale"):
                continue
            if not name.endswith(_SCALES) or getattr(layer, name.removesuffix(_SCALES)).element_size() == 1:
                yield f"{path}.{name}", layer, name


def _check_tensors(model: Any, shapes: Mapping[str, tuple[int, ...]], report: Any) -> None:
    left_out = {key: shape for key, shape, _ in report.mismatched_keys}
    for key, layer, name in _tensors(model):
        if key in report.missing_keys and key not in model.all_tied_weights_keys:
            raise InvalidProblemError(f"it has no tensor for {key}")
        found = tuple(left_out.get(key, getattr(layer, name).shape))
        needed = shapes.get(key, found)
        is_by_matrix = name.endswith(_SCALES) and layer.block_size is None  # stored with any number of axes
        fits = prod(found) in (prod(needed), prod(needed[:1])) if is_by_matrix else found == needed
        if key in left_out or not fits:
            raise InvalidProblemError(
                f"its tensors give {key} the shape {found}, and its configuration needs {needed}"
            )
