"""Runs a step: reads its arguments, finds memory for its results, and keeps `out` apart from the inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from planner import arrays
from planner.gpu import driver
from planner.model.errors import InvalidProblemError
from planner.model.layouts import overlaps, overlaps_itself
from planner.ops.adoption import adopt
from planner.ops.checks import expect
from planner.ops.jagged.batch import Batch, Offsets
from planner.ops.jagged.steps import STEPS, read_as
from planner.ops.rows import Array


def run(
    step: str,
    given: dict[str, Array],
    offsets: Any,
    y_offsets: Any,
    numbers: Sequence[Any],
    out: Array,
    cut: int,
) -> list[Array]:
    """`out` takes the only result."""
    rows, *inputs, plain_out = adopt(**given, out=out)
    batch = Batch(inputs[0], next(iter(given)), offsets, y_offsets, cut)
    wanted = STEPS[step].results(batch.offsets.array, *inputs, *numbers)
    inputs = [rows.cast(array, read_as(array)) for array in inputs]
    direct = out is not None and _can_take_result(out, wanted[0], inputs, batch) and plain_out is out
    results = [out] if direct else [rows.empty(shape, dtype) for shape, dtype in wanted]
    STEPS[step].run(batch, *results, *inputs, *numbers)
    if out is None:
        return results
    if not direct:
        with driver.on_device(rows.device):
            out[...] = results[0]
    elif rows.library.mark_written:
        rows.library.mark_written([out])
    return [out]


def _can_take_result(
    out: Array, result: tuple[Sequence[int], str], inputs: list[Array], batch: Batch
) -> bool:
    """Whether a kernel may write to `out` directly. Raises if nothing may."""
    library = arrays.library_of(out, "out")
    expect("out", out, result[1:], result[0])
    target = library.describe(out, "out")
    if not library.is_writable(out):
        raise InvalidProblemError("out is read-only; give a writable array")
    if overlaps_itself(target.layout):
        raise InvalidProblemError(
            f"out has strides {target.strides}, so its elements share memory; give each its own"
        )
    offsets = [each.array for each in (batch.offsets, batch.y_offsets) if each]
    sources = (arrays.library_of(array).describe(array) for array in (*inputs, *offsets))
    shared = any(
        source.device == target.device
        and overlaps(target.layout, source.layout, source.address - target.address)
        for source in sources
    )
    return target.layout.is_contiguous and not shared


def read_offsets(name: str, offsets: Any, rows: int, array_name: str, array: Array) -> np.ndarray:
    """For the size of a result that was not given."""
    return Offsets(name, offsets, array_name, adopt(**{array_name: array})[1]).read(rows)
