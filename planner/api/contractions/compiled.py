"""A contraction under torch.compile, which records its operators and does not read its planning."""

from typing import Any

import torch

from planner.api.contractions.admission import contract
from planner.arrays.modes import uncompiled


@torch.compiler.allow_in_graph
def _in_graph(fields: tuple[Any, ...], out: Any, *operands: Any) -> Any:
    return contract(fields, out, *operands)


def traced(fields: tuple[Any, ...], out: Any, *operands: Any) -> Any:
    """A graph can hold only plain options."""
    *_, out_dtype, _, backend = fields
    is_plain = isinstance(backend, str) and (out_dtype is None or isinstance(out_dtype, (str, torch.dtype)))
    if is_plain and all(isinstance(operand, torch.Tensor) for operand in operands):
        return _in_graph(fields, out, *operands)
    return uncompiled(contract, fields, out, *operands)
