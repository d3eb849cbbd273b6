"""The kernels that an expert layer can need at any token count, found by running its code on stand-ins."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Final, NamedTuple

from dsl_kernels import jit, resources
from dsl_kernels.quantized.formats import Format
from planner.arrays import Description
from planner.arrays.coded import Coded
from planner.arrays.modes import is_tensor
from planner.arrays.stand_ins import StandIn
from planner.model.devices import Device
from planner.model.errors import PlannerError
from planner.model.layouts import FULL_ALIGNMENT, contiguous_strides
from planner.model.problem import Form
from planner.ops.checks import dtype_of
from planner.ops.device_rows import DeviceRows
from planner.ops.dry_rows import DryRows
from planner.ops.rows import Array, Rows
from planner.routing import buckets
from planner.running import compiling
from planner.running.bounded import Bounded

MOST_TOKENS: Final = 1 << 20
_BY_TOKEN: Final = (0, 3, 4)  # x, expert_ids and expert_weights

# Takes the primitives, `moe`'s seven arrays, the activation, options of its own, and `extras=`.
Program = Callable[..., Any]

_met: Bounded[bool] = Bounded(1024)


class Parts(NamedTuple):
    """The description of a quantised weight."""

    arrays: tuple[Description | None, ...]
    format: Format
    dtype: str


class Layer(NamedTuple):
    """The number of tokens in its arrays does not matter."""

    program: Program
    arrays: Sequence[Any]  # each a Description, Parts or None
    activation: Any  # A callable is never called, so any one will do.
    options: tuple[Hashable, ...] = ()
    batch_invariant: bool = False
    extras: tuple[Description | float, ...] = ()


def build_once(
    rows: Rows,
    program: Program,
    arrays: Sequence[Array],
    activation: Any,
    *options: Hashable,
    extras: Sequence[Any] = (),
) -> None:
    """Build the kernels for every token count, if this is the first layer of its kind on a GPU."""
    if type(rows) is not DeviceRows:
        return
    x, w_in, w_out, ids, weights, bias_in, bias_out = arrays
    key = (
        (rows, program, callable(activation) or activation, options),
        (w_in.shape, w_out.shape, ids.shape[1], x.dtype, ids.dtype, weights.dtype),
        (_layout(w_in), _layout(w_out)),
        (bias_in is None or bias_in.dtype, bias_out is None or bias_out.dtype),
        *[type(extra) is float or (extra.dtype, extra.shape) for extra in extras],
    )
    if key in _met or resources.chosen() == 0:
        return
    dry = dry_run(described(rows, program, arrays, activation, options, extras), rows.facts, ())
    jit.build_together(list(dry.kernels))
    for winner in dry.winners:
        compiling.note_prepared(winner.problem)
    _met.put(key, True)


def _layout(weights: Array) -> Hashable:
    if isinstance(weights, Coded):
        return weights.format, *[None if x is None else (x.dtype, _layout(x)) for x in weights.arrays]
    return weights.stride() if is_tensor(weights) else weights.strides


def described(
    rows: Rows,
    program: Program,
    arrays: Sequence[Array],
    activation: Any,
    options: tuple[Hashable, ...],
    extras: Sequence[Any],
) -> Layer:
    """Equal for calls that differ only in their tokens, addresses and numbers."""

    def describe(array: Array, is_by_token: bool = False) -> Any:
        if isinstance(array, Coded):
            return Parts(array.mapped(describe).arrays, array.format, dtype_of(array))
        if array is None:
            return None
        found = rows.library.describe(array)
        _, shape, strides, _, address = _with_tokens(found, 2) if is_by_token else found
        return Description(found.dtype, (*map(int, shape),), strides, 0, int(address % FULL_ALIGNMENT))

    held = tuple([1.0 if type(extra) is float else describe(extra) for extra in extras])
    own = tuple([describe(array, place in _BY_TOKEN) for place, array in enumerate(arrays)])
    return Layer(program, own, activation, options, rows.batch_invariant, held)


def kernels_of(layer: Layer, device: Device, tokens: Sequence[int] = ()) -> list[jit.Kernel]:
    """For these token counts, or else for all."""
    return list(dry_run(layer, device, tokens).kernels)


def dry_run(layer: Layer, device: Device, tokens: Sequence[int]) -> DryRows:
    rows = DryRows(device)
    rows.batch_invariant = layer.batch_invariant
    for count in tokens:
        _run(layer, rows, count)
    if not tokens:
        _run(layer, rows, 1)
        with suppress(PlannerError):  # From some size on, the call itself would be refused.
            for count in _token_counts(layer.arrays[3].shape[1]):
                _run(layer, rows, count)
    return rows


def _token_counts(top_k: int) -> Iterator[int]:
    """One in each bucket of slots."""
    edges = buckets.edges(Form.RAGGED_ROWS, MOST_TOKENS * top_k)
    return (count for count in dict.fromkeys(slots // top_k for slots in edges) if count > 1)


def _run(layer: Layer, rows: DryRows, tokens: int) -> None:
    arrays: list[Any] = [
        array and _stand_in(rows, _with_tokens(array, tokens) if place in _BY_TOKEN else array)
        for place, array in enumerate(layer.arrays)
    ]

    def activated(before: StandIn) -> StandIn:
        return rows.empty((before.shape[0], arrays[2].shape[1]), before.dtype)

    activation = activated if callable(layer.activation) else layer.activation
    extras = [extra if isinstance(extra, float) else rows.library.stand_in(extra) for extra in layer.extras]
    layer.program(rows, *arrays, activation, *layer.options, extras=extras)


def _stand_in(rows: DryRows, array: Description | Parts) -> Any:
    stand_in = rows.library.stand_in
    return Coded(*array).mapped(stand_in) if isinstance(array, Parts) else stand_in(array)


def _with_tokens(array: Description, tokens: int) -> Description:
    """Rows keep their distance. Other strides would depend on the number of tokens."""
    shape = (tokens, array.shape[1])
    has_rows = array.shape[0] > 1 and array.strides[1] == 1
    return array._replace(shape=shape, strides=array.strides if has_rows else contiguous_strides(shape))
