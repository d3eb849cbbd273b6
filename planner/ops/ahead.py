"""The kernels that an expert layer can need at any token count, found by running its code on stand-ins."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Final, NamedTuple

from dsl_kernels import jit, resources
from planner.arrays import Description
from planner.arrays.coded import Coded
from planner.arrays.modes import is_tensor
from planner.arrays.stand_ins import StandIn
from planner.model.devices import Device
from planner.model.errors import PlannerError
from planner.model.layouts import contiguous_strides
from planner.model.problem import Form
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


class Layer(NamedTuple):
    """The number of tokens in its arrays does not matter."""

    program: Program
    arrays: Sequence[Description | None]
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
    if type(rows) is not DeviceRows or Coded in (type(arrays[1]), type(arrays[2])):
        return
    x, w_in, w_out, ids, weights, bias_in, bias_out = arrays
    key = (
        (rows, program, callable(activation) or activation, options),
        (w_in.shape, w_out.shape, ids.shape[1], x.dtype, ids.dtype, weights.dtype),
        (w_in.stride(), w_out.stride()) if is_tensor(x) else (w_in.strides, w_out.strides),
        (bias_in is None or bias_in.dtype, bias_out is None or bias_out.dtype),
        *[type(extra) is float or (extra.dtype, extra.shape) for extra in extras],
    )
    if key in _met or resources.chosen() == 0:
        return
    described = [None if array is None else rows.library.describe(array) for array in arrays]
    held = tuple(extra if type(extra) is float else rows.library.describe(extra) for extra in extras)
    dry = _dry_run(Layer(program, described, activation, options, rows.batch_invariant, held), rows.facts, ())
    jit.build_together(list(dry.kernels))
    for problem in dry.problems:
        compiling.note_prepared(problem)
    _met.put(key, True)


def kernels_of(layer: Layer, device: Device, tokens: Sequence[int] = ()) -> list[jit.Kernel]:
    """For these token counts, or else for all."""
    return list(_dry_run(layer, device, tokens).kernels)


def _dry_run(layer: Layer, device: Device, tokens: Sequence[int]) -> DryRows:
    rows = DryRows(device)
    rows.batch_invariant = layer.batch_invariant
    for count in tokens:
        _run(layer, rows, count)
    if not tokens:
        _run(layer, rows, 1)
        with suppress(PlannerError):  # From some size on, the call itself would be refused.
            for count in _token_counts(layer.arrays[3].shape[1]):  # type: ignore[union-attr]
                _run(layer, rows, count)
    return rows


def _token_counts(top_k: int) -> Iterator[int]:
    """One in each bucket of slots."""
    edges = buckets.edges(Form.RAGGED_ROWS, MOST_TOKENS * top_k)
    return (count for count in dict.fromkeys(slots // top_k for slots in edges) if count > 1)


def _run(layer: Layer, rows: DryRows, tokens: int) -> None:
    arrays: list[Any] = [
        array and rows.library.stand_in(_with_tokens(array, tokens) if place in _BY_TOKEN else array)
        for place, array in enumerate(layer.arrays)
    ]

    def activated(before: StandIn) -> StandIn:
        return rows.empty((before.shape[0], arrays[2].shape[1]), before.dtype)

    activation = activated if callable(layer.activation) else layer.activation
    extras = [extra if isinstance(extra, float) else rows.library.stand_in(extra) for extra in layer.extras]
    layer.program(rows, *arrays, activation, *layer.options, extras=extras)


def _with_tokens(array: Description, tokens: int) -> Description:
    """Rows keep their distance. Other strides would depend on the number of tokens."""
    shape = (tokens, array.shape[1])
    has_rows = array.shape[0] > 1 and array.strides[1] == 1
    return array._replace(shape=shape, strides=array.strides if has_rows else contiguous_strides(shape))
