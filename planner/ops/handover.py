"""Whether the expert layer's first product quantises its result for the second, by predicted times.

Otherwise the second product quantises in a pass of its own, to the same bits, or not at all. Like any other
choice, this one is made for a bucket of rows at its upper edge.
"""

from collections.abc import Sequence
from typing import Any

from dsl_kernels.quantized.specs import BEFORE_CODES
from planner.arrays.coded import Coded
from planner.model.devices import Device
from planner.model.errors import UnsupportedError
from planner.model.problem import Form
from planner.model.symbols import Symbol
from planner.ops import ahead
from planner.ops.checks import dtype_of
from planner.ops.device_rows import DeviceRows
from planner.ops.rows import Array, Rows
from planner.routing import buckets
from planner.running.products import HANDOVERS


def is_quantised(
    rows: Rows, program: ahead.Program, arrays: Sequence[Array], activation: Any, extras: Sequence[Any]
) -> bool:
    """`program` takes the answer as its one option."""
    x, _, w_out, ids, *_ = arrays
    if not (isinstance(w_out, Coded) and w_out.format.precision == "fp8" and isinstance(rows, DeviceRows)):
        return False
    if dtype_of(x) != BEFORE_CODES or 0 in (*ids.shape, *w_out.shape):
        return False
    tokens, layer = x.shape[0], ahead.described(rows, program, arrays, activation, (), extras)
    if type(tokens) is Symbol:  # A recording asks again at each length.
        return bool(tokens.trace.call(_is_quantised, layer, rows.facts, tokens))
    return _is_quantised(layer, rows.facts, tokens)


def _is_quantised(layer: ahead.Layer, device: Device, tokens: int) -> bool:
    top_k = layer.arrays[3].shape[1]
    key = layer, device, buckets.edge(tokens * top_k, Form.RAGGED_ROWS) // top_k
    known = HANDOVERS.get(key)
    return HANDOVERS.put(key, _is_faster(*key)) if known is None else known


def _is_faster(layer: ahead.Layer, device: Device, tokens: int) -> bool:
    try:
        fused, plain = (
            ahead.dry_run(layer._replace(options=(way,)), device, [tokens]) for way in (True, False)
        )
    except UnsupportedError:
        return False
    # Other token counts may go the other way, whose second product must then multiply the same codes.
    keeps_bits = not layer.batch_invariant or set(fused.winners[-1].kernels) < set(plain.winners[-1].kernels)
    return keeps_bits and fused.seconds < plain.seconds
