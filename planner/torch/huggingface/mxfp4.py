"""gpt-oss's experts, kept in MXFP4. transformers' own layer for them never asks for an implementation."""

from collections.abc import Callable
from typing import Any, Final

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.integrations.moe import use_experts_implementation
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from dsl_kernels.quantized.formats import E2M1, POWER_OF_TWO, Format
from planner.api.products import prepare
from planner.api.quantized import Quantized
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.ops.quantized import unwoven
from planner.torch.huggingface.layers import plain_parameter, refuse

_BLOCK: Final = 32
_WEIGHTS: Final = ("gate_up_proj", "down_proj")
_PARTS: Final = ("blocks", "scales")


@use_experts_implementation(is_concatenated=False, has_bias=True)
class Experts(nn.Module):
    """Its parameters have the checkpoint's names and layout.

    On a GPU, buffers that `prepare` has made take the weights' place. They have other names, so that nothing
    mistakes one layout for the other.
    """

    _apply_gate = GptOssExperts._apply_gate

    def __init__(self, config: Any, plain: Any) -> None:
        super().__init__()
        self.num_experts, self.alpha, self.limit = plain.num_experts, plain.alpha, plain.limit
        self._formats: dict[str, Format] = {}  # Of the weights that are prepared.
        for name in _WEIGHTS:
            count, depth, width = getattr(plain, name).shape
            if depth % _BLOCK:
                refuse(plain, f"{name} sums {depth} terms, which are no whole blocks of {_BLOCK}")
            grid = count, width, depth // _BLOCK
            self._store(name, *(torch.empty(s, dtype=torch.uint8) for s in ((*grid, _BLOCK // 2), grid)))
            setattr(self, f"{name}_bias", getattr(plain, f"{name}_bias"))

    def forward(self, *_: Any) -> Tensor:
        raise only_ours(self)

    @property
    def gate_up_proj(self) -> Quantized:
        return self._weight("gate_up_proj")

    @property
    def down_proj(self) -> Quantized:
        return self._weight("down_proj")

    def _weight(self, name: str) -> Quantized:
        """(E, N, K). Views are not kept, as they would hold a weight that has been moved."""
        if name in self._formats:
            values, scales = self._buffers[f"_{name}_blocks"], self._buffers[f"_{name}_scales"]
            return Quantized._of((values, scales, None, None), self._formats[name])
        blocks, scales = plain_parameter(self, f"{name}_blocks"), plain_parameter(self, f"{name}_scales")
        return Quantized(blocks.flatten(-2), scales, block=(1, _BLOCK), dtype=E2M1, scale_dtype=POWER_OF_TWO)

    def prepare(self) -> None:
        for name in _WEIGHTS:
            if name not in self._formats and _is_worth_preparing(self._parameters[f"{name}_blocks"]):
                q = prepare(self._weight(name).mT, "b").mT
                for part, array in zip(_PARTS, q.arrays, strict=False):
                    delattr(self, f"{name}_{part}")
                    self.register_buffer(f"_{name}_{part}", array, persistent=False)
                self._formats[name] = q.format

    def _store(self, name: str, *arrays: Tensor) -> None:
        for part, array in zip(_PARTS, arrays, strict=True):
            setattr(self, f"{name}_{part}", nn.Parameter(array, requires_grad=False))

    def _as_stored(self, name: str) -> tuple[Tensor, Tensor]:
        values, scales, *_ = unwoven(self._weight(name)).arrays
        return values.contiguous().unflatten(-1, (-1, _BLOCK // 2)), scales.contiguous()

    def _restore(self) -> None:
        for name in list(self._formats):
            self._store(name, *self._as_stored(name))
            for part in _PARTS:
                delattr(self, f"_{name}_{part}")
            del self._formats[name]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Behind `to`. What is prepared suits one kind of device."""
        if any(fn(array.new_empty(0)).device != array.device for array in self.buffers()):
            self._restore()
        super()._apply(fn, recurse)
        self.prepare()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Copies of prepared weights go to the host, as a GPU may not hold the model twice."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._formats:
            for part, array in zip(_PARTS, self._as_stored(name), strict=True):
                destination[f"{prefix}{name}_{part}"] = array.to("cpu", copy=True)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._restore()
        super()._load_from_state_dict(*arguments)
        self.prepare()


def _is_worth_preparing(blocks: Any) -> bool:
    return type(blocks) is nn.Parameter and blocks.is_cuda


def only_ours(experts: Experts) -> UnsupportedError:
    return UnsupportedError(
        f"{experts.config._experts_implementation!r} cannot run MXFP4 experts that were loaded for "
        'experts_implementation="planner"; load the checkpoint again'
    )


class Quantizer(HfQuantizer):
    """It reads a checkpoint, and quantises nothing."""

    is_trainable = is_compileable = True  # Gradients pass through the frozen weights.

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        left_out = self.quantization_config.modules_to_not_convert
        layers = {path: layer for path, layer in model.named_modules() if type(layer) is GptOssExperts}
        if not layers:
            refuse(model, "its checkpoint is in MXFP4, and only gpt-oss's experts are read so")
        for path, layer in layers.items():
            if should_convert_module(path, left_out):
                with torch.device("meta"):
                    model.set_submodule(path, Experts(layer.config, layer))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for layer in model.modules():
            if isinstance(layer, Experts):
                layer.prepare()


def check_types(state: Any, files: Any) -> None:
    """transformers would convert other types to bytes by their values."""
    are_bytes = {key: tensor.dtype == torch.uint8 for key, tensor in (state or {}).items()}
    for name in (name for name in files or () if str(name).endswith(".safetensors")):
        with safe_open(name, "pt") as file:
            are_bytes |= {key: file.get_slice(key).get_dtype() == "U8" for key in file.keys()}
    ends = tuple(f"{name}_{part}" for name in _WEIGHTS for part in _PARTS)
    if other := next(
        (key for key, is_bytes in are_bytes.items() if key.endswith(ends) and not is_bytes), None
    ):
        raise InvalidProblemError(f"its tensor {other} is not uint8")


def quantizer_for(config: Any, fields: Any, requested: Any) -> Quantizer | None:
    """`fields` are the checkpoint's `quantization_config`, and `requested` is the caller's."""
    method = fields.get("quant_method") if isinstance(fields, dict) else getattr(fields, "quant_method", None)
    if (
        method != "mxfp4"
        or (merged := AutoHfQuantizer.merge_quantization_configs(fields, requested)).dequantize
    ):
        return None
    config.quantization_config = merged
    return Quantizer(merged)
