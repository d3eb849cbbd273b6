"""The gates of transformers' models, from a config.json and without PyTorch.

Each has the steps of the model's own code in their order, so it traces to the same kernels.
"""

import math
from collections.abc import Callable
from typing import Any, Final

from planner.bench.activations import clamped_swiglu
from planner.model.tracing.activation import Activation

Config = dict[str, Any]

_FUNCTIONS: Final[dict[str, Callable[[Any], Any]]] = {
    "silu": lambda x: x.silu(),
    "swish": lambda x: x.silu(),
    "gelu": lambda x: x.gelu(),
    "gelu_fast": lambda x: 0.5 * x * (1.0 + (x * 0.7978845608 * (1.0 + 0.044715 * x * x)).tanh()),
    "gelu_new": lambda x: 0.5 * x * (1.0 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    "gelu_pytorch_tanh": lambda x: x.gelu(approximate="tanh"),
    "mish": lambda x: x.mish(),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": lambda x: x.relu(),
    "relu2": lambda x: x.relu().square(),
}


def _function(config: Config, field: str) -> Callable[[Any], Any]:
    if not isinstance(name := config.get(field), str) or name not in _FUNCTIONS:
        raise ValueError(f"{field} is {name!r}; the known ones are {', '.join(_FUNCTIONS)}")
    return _FUNCTIONS[name]


def _number(config: Config, field: str) -> float:
    if type(value := config.get(field)) not in (int, float) or not abs(value) < 1e300:  # type: ignore[arg-type]
        raise ValueError(
            f"{field} is {'missing' if value is None else f'{value!r:.60}'}; it must be a number"
        )
    return value  # type: ignore[return-value]


def usual(config: Config, field: str = "hidden_act") -> Activation:
    function = _function(config, field)
    return Activation(lambda gate, up: function(gate) * up, gate="halves")


def swiglu(config: Config) -> Activation:
    return usual({"hidden_act": "silu"})


def gemma(config: Config) -> Activation:
    return usual(config, "hidden_activation")


def nemotron(config: Config) -> Activation:
    return Activation(_function(config, "mlp_hidden_act"))


def clamped(config: Config) -> Activation:
    function, limit = _function(config, "hidden_act"), _number(config, "swiglu_limit")

    def gated(gate: Any, up: Any) -> Any:
        gate, up = gate.clamp(max=limit), up.clamp(min=-limit, max=limit)
        return function(gate) * up

    return Activation(gated, gate="halves")


def clamped_silu(config: Config) -> Activation:
    return clamped(config | {"hidden_act": "silu"})


def minimax(config: Config) -> Activation:
    numbers = _number(config, "swiglu_limit"), _number(config, "swiglu_alpha")
    return Activation(lambda gate, up: clamped_swiglu(gate, up, *numbers), gate="halves")


def gpt_oss(config: Config) -> Activation:
    """Its code fixes the numbers, whatever the config says."""
    return Activation(clamped_swiglu, gate="interleaved")
