"""Checks of the layers' arguments. They read only shapes and types, so that PyTorch can trace them."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Final

import numpy as np

from dsl_kernels.formula import ACTIVATION_NAMES, gate_of, in_words, is_traced
from dsl_kernels.rows.specs import accumulator
from planner.arrays.modes import agree, surely, symbolic_kind
from planner.arrays.operations import dtype_of
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.model.problem import MAX_EXTENT, MAX_GROUPS

ROW_TYPES: Final = ("float16", "bfloat16", "float32", "float64")
INDEX_TYPES: Final = ("int32", "int64")
_ANY_FLOAT: Final = (*ROW_TYPES, "float8_e4m3fn", "float8_e5m2")
_BAG_MODES: Final = ("sum", "mean", "max")
NO_PADDING: Final = -1


def is_a(value: Any, *kinds: type) -> bool:
    """The built-in kinds come first, as torch.compile knows only those for its symbolic numbers."""
    return isinstance(value, kinds)


def is_integer(value: Any) -> bool:
    """A truth value is none."""
    return not is_a(value, bool) and is_a(value, int, Integral, symbolic_kind("SymInt"))


def expect_flag(name: str, value: Any) -> bool:
    if not (is_a(value, bool, np.bool_, symbolic_kind("SymBool")) or (is_integer(value) and 0 <= value <= 1)):
        raise InvalidProblemError(f"{name} is {value!r}; give True or False")
    return bool(value)


def expect(name: str, array: Any, dtypes: Sequence[str], shape: Sequence[int | str] | None = None) -> None:
    """An extent given as a letter may be anything."""
    if not hasattr(array, "dtype"):
        raise InvalidProblemError(f"{name} is a {type(array).__name__}; give an array")
    if dtype_of(array) not in dtypes:
        raise InvalidProblemError(f"{name} has type {dtype_of(array)}; give {' or '.join(dtypes)}")
    if shape is None:
        return
    pairs = zip(array.shape, shape, strict=False)
    if array.ndim != len(shape) or not all(
        isinstance(wanted, str) or agree(size, wanted) for size, wanted in pairs
    ):
        raise InvalidProblemError(
            f"{name} has shape {tuple(array.shape)}; it must be ({', '.join(map(str, shape))})"
        )


def _within_limit(what: str, shape: Sequence[int], limit: int = MAX_EXTENT) -> None:
    count = 1
    for extent in shape:
        count = count * extent
    if surely(count > limit):
        raise UnsupportedError(f"there are {count} {what}; the limit is {limit}")


def check_lookup(weight: Any, indices: Any, padding_idx: int | None) -> int:
    """Returns the padding row, counted from the start, or NO_PADDING."""
    expect("weight", weight, ROW_TYPES, ("rows", "width"))
    expect("indices", indices, INDEX_TYPES)
    rows = weight.shape[0]
    _within_limit("rows in weight", (rows,), MAX_EXTENT - 1)
    _within_limit("columns in weight", weight.shape[1:])
    _within_limit("indices", indices.shape, MAX_EXTENT - 8)  # a thread counts a few entries past the last
    if padding_idx is None:
        return NO_PADDING
    if not is_integer(padding_idx) or not -rows <= int(padding_idx) < rows:
        raise InvalidProblemError(
            f"padding_idx is {padding_idx!r}; give an integer in {-rows}..{rows - 1}, or None"
        )
    return int(padding_idx) % rows


def skips_out_of_range(out_of_range: Any) -> bool:
    if not isinstance(out_of_range, str) or out_of_range not in ("raise", "skip"):
        raise InvalidProblemError(f'out_of_range is {out_of_range!r}; give "raise" or "skip"')
    return out_of_range == "skip"


def check_bags(
    indices: Any, offsets: Any, mode: str, per_sample_weights: Any, include_last_offset: bool
) -> int:
    """Returns the number of bags."""
    if not isinstance(mode, str) or mode not in _BAG_MODES:
        raise InvalidProblemError(f"mode is {mode!r}; give one of {', '.join(_BAG_MODES)}")
    if per_sample_weights is not None:
        if mode != "sum":
            raise InvalidProblemError(f'per_sample_weights needs mode="sum", but mode is {mode!r}')
        expect("per_sample_weights", per_sample_weights, ROW_TYPES, indices.shape)
    if indices.ndim != (2 if offsets is None else 1):
        raise InvalidProblemError(
            f"indices has shape {tuple(indices.shape)}; give 1-D indices with offsets, "
            "or 2-D indices, a bag in each row, with offsets=None"
        )
    if offsets is None:
        return indices.shape[0]
    expect("offsets", offsets, INDEX_TYPES, ("bags",))
    _within_limit("offsets", offsets.shape, MAX_EXTENT - 1)
    if include_last_offset and surely(offsets.shape[0] == 0):
        raise InvalidProblemError("offsets is empty; with include_last_offset it needs at least one entry")
    return offsets.shape[0] - (1 if include_last_offset else 0)


def expect_maximum(what: str, mode: Any) -> None:
    if not isinstance(mode, str) or mode != "max":
        raise InvalidProblemError(f'{what} needs mode="max", but mode is {mode!r}')


def check_lookup_gradient(grad: Any, weight: Any, indices: Any, c: Any) -> None:
    expect("grad", grad, (dtype_of(weight),), (*indices.shape, weight.shape[1]))
    _check_addend(c, weight)


def check_bag_gradient(grad: Any, weight: Any, bags: int, mode: str, rows: Any, c: Any) -> None:
    expect("grad", grad, (dtype_of(weight),), (bags, weight.shape[1]))
    if rows is not None:
        expect_maximum("rows", mode)
        expect("rows", rows, ("int32",), grad.shape)
    _check_addend(c, weight)


def _check_addend(c: Any, weight: Any) -> None:
    if c is not None:
        own, wide = dtype_of(weight), accumulator(dtype_of(weight))
        expect("c", c, (own,) if own == wide else (own, wide), weight.shape)


def check_experts(
    x: Any,
    w_in: Any,
    w_out: Any,
    expert_ids: Any,
    expert_weights: Any,
    activation: Any,
    bias_in: Any,
    bias_out: Any,
    extras: Sequence[Any] = (),
) -> None:
    known = ACTIVATION_NAMES
    if not (
        activation is None
        or callable(activation)
        or (isinstance(activation, str) and activation in known)
        or is_traced(activation)
    ):
        raise InvalidProblemError(
            f"activation is {activation!r}; give one of {', '.join(known)}, a planner.Activation "
            "or a callable"
        )
    expect("x", x, ROW_TYPES, ("tokens", "hidden"))
    tokens, hidden = x.shape
    expect("w_in", w_in, (dtype_of(x),), ("experts", hidden, "width"))
    experts, _, width = w_in.shape
    expect("w_out", w_out, (dtype_of(x),), (experts, "intermediate", hidden))
    if not callable(activation):
        halves = 2 if gate_of(activation) else 1
        if width != halves * w_out.shape[1]:
            raise InvalidProblemError(
                f"w_in has {width} columns; with activation={in_words(activation)} and the {w_out.shape[1]} "
                f"rows of w_out, it needs {halves * w_out.shape[1]}"
            )
    expect("expert_ids", expert_ids, INDEX_TYPES, (tokens, "top_k"))
    expect("expert_weights", expert_weights, _ANY_FLOAT, expert_ids.shape)
    if bias_in is not None:
        expect("bias_in", bias_in, ROW_TYPES, (experts, width))
    if bias_out is not None:
        expect("bias_out", bias_out, ROW_TYPES, (experts, hidden))
    check_slots(expert_ids, experts)
    for at, extra in enumerate(extras):
        if hasattr(extra, "shape"):
            expect(f"extras[{at}]", extra, ROW_TYPES)
            shape = experts, w_out.shape[1]
            sizes = zip(reversed(extra.shape), reversed(shape), strict=False)
            if extra.ndim > 2 or not all(size == 1 or agree(size, full) for size, full in sizes):
                raise InvalidProblemError(
                    f"extras[{at}] has shape {tuple(extra.shape)}; it must broadcast to "
                    f"(experts, intermediate), which is {shape}"
                )


def check_slots(expert_ids: Any, experts: int) -> None:
    if experts == 0:
        raise InvalidProblemError("w_in holds no experts; give at least one")
    _within_limit("experts", (experts,), MAX_GROUPS)
    _within_limit("slots in expert_ids", expert_ids.shape, MAX_EXTENT - 8)


def check_activated(hidden: Any, before: Any, w_out: Any) -> None:
    expect("the result of activation", hidden, ROW_TYPES, (before.shape[0], w_out.shape[1]))
