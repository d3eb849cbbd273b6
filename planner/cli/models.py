"""A model's expert layer, as `planner.moe` gets it: from the model's name, or from its config.json."""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple

from dsl_kernels.formula import ACTIVATIONS
from planner.arrays import Description
from planner.bench.cases import Model
from planner.bench.workloads import Stored, models_named
from planner.cli import gates
from planner.model.errors import InvalidProblemError
from planner.model.layouts import dtype_name
from planner.model.problem import MAX_EXTENT
from planner.model.tracing.activation import Activation
from planner.ops import expert_gradients, experts
from planner.ops.ahead import Layer
from planner.ops.checks import ROW_TYPES, check_slots

_MOST_BYTES: Final = 16 << 20
_EXPERTS: Final = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K: Final = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


class _Family(NamedTuple):
    """What a model's code decides, and its config.json does not say."""

    width: str = "moe_intermediate_size"
    gate: Callable[[gates.Config], Activation] = gates.usual
    has_bias: bool = False
    is_linear: bool = True  # Its weights are stored as torch.nn.Linear's are.


_FAMILIES: Final = {
    name: family
    for family, names in {
        _Family(): """afmoe axk1 axk2 deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe
            glm4_moe glm4_moe_lite glm4v_moe_text glm_moe_dsa hy_v3 inkling_text kimi_linear laguna mellum
            mimo_v2_flash mistral4 qwen2_moe qwen3_5_moe_text qwen3_moe qwen3_next qwen3_vl_moe_text
            qwen4_exp_text solar_open zaya""",
        _Family("intermediate_size"): """cohere2_moe flex_olmo granitemoe granitemoe_swa granitemoehybrid
            granitemoeshared hunyuan_v1_moe jamba minimax minimax_m2 mixtral olmoe phimoe""",
        _Family(gate=gates.swiglu): "lfm2_moe",
        _Family(gate=gates.clamped): "deepseek_v4",
        _Family(gate=gates.clamped_silu): "glm5_next_text hy_v4",
        _Family(gate=gates.gemma): "gemma4_text",
        _Family(gate=gates.nemotron): "nemotron_h",
        _Family("intermediate_size", gates.minimax): "minimax_m3_vl_text",
        _Family("intermediate_size", gates.gpt_oss, has_bias=True, is_linear=False): "gpt_oss",
    }.items()
    for name in names.split()
}


class Experts(NamedTuple):
    model: Model
    dtype: str
    activation: str | None
    has_bias: bool
    is_linear: bool

    def layers(self, training: bool) -> Iterator[Layer]:
        """Routers give their weights in the model's type or in float32."""
        _, hidden, inner, count, top_k = self.model

        def array(*shape: int, dtype: str = self.dtype, transposed: bool = False) -> Description:
            return Description(dtype, shape, Stored(shape, dtype, transposed).spec().strides, 0, 0)

        sides = (hidden, ACTIVATIONS[self.activation].halves * inner), (inner, hidden)
        weights = [array(count, *side, transposed=self.is_linear) for side in sides]
        biases = [array(count, columns) if self.has_bias else None for _, columns in sides]
        ids = array(1, top_k, dtype="int64")
        check_slots(ids, count)
        for dtype in dict.fromkeys((self.dtype, "float32")):
            arrays = (array(1, hidden), *weights, ids, array(1, top_k, dtype=dtype), *biases)
            yield Layer(experts.forward, arrays, self.activation)
            if training:
                wanted = tuple(each is not None for each in arrays)
                yield Layer(expert_gradients.rehearse, arrays, self.activation, (wanted,))


def is_path(text: str) -> bool:
    return "/" in text or text.lower().endswith(".json") or Path(text, "config.json").is_file()


def named(text: str, args: argparse.Namespace) -> list[Experts]:
    return [
        Experts(model, args.dtype, args.activation or "swiglu", args.bias, args.layout[1] == "t")
        for model in models_named(text, "a model's folder or config.json")
    ]


def read(text: str, dtype: str | None) -> Experts:
    """`dtype` is the type that the model will be loaded in, if that is not the file's."""
    path = Path(text).expanduser()
    path = path / "config.json" if path.is_dir() else path
    if not path.is_file():
        raise InvalidProblemError(f"there is no file {path}; give a downloaded model's folder or config.json")
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it has over {_MOST_BYTES >> 20} MiB; give the model's config.json")
        return _experts(str(path), json.loads(path.read_bytes(), object_pairs_hook=_fields), dtype)
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise InvalidProblemError(f"{path} is not JSON ({error}); give the model's config.json") from None
    except (ValueError, InvalidProblemError) as error:
        raise InvalidProblemError(f"{path}: {error}") from None


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for name, value in pairs:
        if value is not fields[name] and value != fields[name]:
            raise ValueError(f"{name!r} is given twice, with different values; keep one")
    return fields


def _experts(name: str, whole: Any, dtype: str | None) -> Experts:
    config = (whole.get("text_config") or whole) if isinstance(whole, dict) else None
    if not isinstance(config, dict):
        raise ValueError("it, or its text_config, is no JSON object; give the model's config.json")
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in _FAMILIES:
        raise ValueError(
            f"model_type is {kind!r}, whose expert layer is not known; the known ones are "
            f"{', '.join(sorted(_FAMILIES))}. Any other compiles at its first use"
        )
    family = _FAMILIES[kind]
    hidden = _size(config, "moe_latent_size" if config.get("moe_latent_size") else "hidden_size")
    model = Model(name, hidden, _size(config, family.width), _size(config, *_EXPERTS), _size(config, *_TOP_K))
    if model.top_k > model.experts:
        raise ValueError(f"each token takes {model.top_k} experts, and there are only {model.experts}")
    activation = family.gate(config).expression
    return Experts(model, dtype or _dtype(whole, config), activation, *family[2:])


def _one_of(config: dict[str, Any], names: tuple[str, ...]) -> tuple[str, Any]:
    given = [(name, config[name]) for name in names if config.get(name) is not None]
    if any(value != given[0][1] for _, value in given):
        raise ValueError(" and ".join(f"{name} is {value!r}" for name, value in given) + "; keep one")
    return given[0] if given else (" or ".join(names), None)


def _size(config: dict[str, Any], *names: str) -> int:
    name, value = _one_of(config, names)
    if isinstance(value, list) and value and value.count(value[0]) == len(value):  # one for each layer
        value = value[0]
    if type(value) is not int or not 0 < value <= MAX_EXTENT // 2:
        state = "missing" if value is None else f"{value!r:.60}"
        raise ValueError(f"{name} is {state}; it must be one whole number, from 1 to {MAX_EXTENT // 2}")
    return value


def _dtype(*configs: dict[str, Any]) -> str:
    remedy = "give --dtype, the type that the experts will be loaded in"
    if any(config.get("quantization_config") for config in configs):
        cause = "it has a quantization_config, and quantised experts compile at their first use"
        raise ValueError(f"{cause}; if they will be dequantised, {remedy}")
    for name, value in (_one_of(config, ("dtype", "torch_dtype")) for config in configs):
        if value is not None:
            if not isinstance(value, str) or dtype_name(value, name) not in ROW_TYPES:
                raise ValueError(f"{name} is {value!r}, which moe does not take; {remedy}")
            return dtype_name(value)
    raise ValueError(f"dtype is missing; {remedy}")
