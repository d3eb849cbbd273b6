"""The host route: plain NumPy, with the same meaning as the GPU routes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dsl_kernels import formula
from dsl_kernels.elements import ELEMENTS, INTEGER_RANGE
from dsl_kernels.expressions.functions import Function
from dsl_kernels.operands import ARRAYS_OF, EXTRAS, IN_FORMULA, RARE, ROW, SLOT, address_as_number
from dsl_kernels.quantized.formats import Format
from planner.backends import cost, host_coding
from planner.backends.base import (
    NAME_A_TYPE,
    STRUCTURE,
    Candidate,
    Runner,
    native_guarantee,
    over_members,
    sized_groups,
    with_expansion,
)
from planner.model.devices import Device
from planner.model.errors import InvalidProblemError
from planner.model.layouts import Layout, numpy_dtype
from planner.model.pieces import PIECE, pieces, runs
from planner.model.problem import RAGGED_AXES, Form, Problem, matrix_axes
from schedulers.stairs import is_within

Multiply = Callable[[np.ndarray, np.ndarray], np.ndarray]
_Views = dict[str, np.ndarray]

_WANTED = "wanted"  # Among the views of a triangle: whether each element belongs to it.
_NARROWEST_STRIP, _STRIPS = 256, 16


class NumPyArithmetic:
    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return a * b + c

    def apply(self, function: Function, *arguments: Any) -> Any:
        return function.numpy(*arguments)

    def constant(self, number: float, like: np.ndarray) -> Any:
        return like.dtype.type(number)


ARITHMETIC: Any = NumPyArithmetic()


def halves_of(activation: str | None, x: np.ndarray) -> list[np.ndarray]:
    """Views of a gate's two values, which lie along the last axis; or x alone."""
    expression = formula.ACTIVATIONS[activation]
    if expression.gate == "interleaved":
        return [x[..., 0::2], x[..., 1::2]]
    return np.split(x, expression.halves, -1)


def activated(activation: str | None, x: np.ndarray, extras: Sequence[Any] = ()) -> np.ndarray:
    """The extras have the type of x."""
    halves = halves_of(activation, x)
    result = formula.activate(ARITHMETIC, activation, [*halves, *extras])
    return result if result.shape == halves[0].shape else np.broadcast_to(result, halves[0].shape)


def convert(values: np.ndarray, dtype: str) -> np.ndarray:
    """Round once, to nearest even. Integers and fp8 saturate; NaN becomes the integer 0."""
    if dtype in INTEGER_RANGE:
        if values.dtype.kind == "f":
            values = np.rint(np.nan_to_num(values.astype(np.float64), nan=0.0))
        return np.clip(values, *INTEGER_RANGE[dtype]).astype(dtype)
    if limits := ELEMENTS[dtype].limits:
        values = np.clip(values, *limits)
    if values.dtype == np.float64 and dtype.startswith(("float8", "bfloat16")):
        values = _float32_rounded_to_odd(values)
    return values.astype(numpy_dtype(dtype), copy=False)


def _float32_rounded_to_odd(values: np.ndarray) -> np.ndarray:
    """ml_dtypes converts by way of float32. Rounding that step to odd keeps the two from compounding."""
    nearest = values.astype(np.float32)
    inexact = (nearest != values) & ~np.isnan(values)
    truncated = nearest.view(np.uint32) - (inexact & (np.abs(nearest) > np.abs(values)))
    return (truncated | inexact).view(np.float32)


def _distinct(array: np.ndarray) -> np.ndarray:
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def _widened(array: np.ndarray, dtype: str) -> np.ndarray:
    """Converted, without expanding its broadcast axes."""
    return array if array.dtype == dtype else np.broadcast_to(_distinct(array).astype(dtype), array.shape)


def _cut(views: _Views, stack: Sequence[Any], **axes: slice) -> _Views:
    """Part of a product: an index for each leading axis, and a slice of m, n or k."""
    return {
        name: view[(*stack, *(axes.get(axis, slice(None)) for axis in _axes(name)))]
        for name, view in views.items()
    }


def _axes(name: str) -> str:
    return "mn" if name == _WANTED else matrix_axes(name)


def _stored(problem: Problem, values: np.ndarray) -> np.ndarray:
    stored = convert(values, problem.out.dtype)
    if problem.must_fit and (lost := stored != np.rint(values)).any():
        raise InvalidProblemError(
            f"a result is {values[lost][0]}, which does not fit int32, the default type; {NAME_A_TYPE}"
        )
    return stored


def _finish(
    problem: Problem, product: np.ndarray, views: _Views, alpha: Any, beta: Any, numbers: dict[str, float]
) -> None:
    dtype = problem.epilogue_dtype
    number = np.dtype(dtype).type
    if "beta" in views:
        beta = views["beta"].item(0)
    scalars = None if problem.unit_alpha else number(alpha), None if problem.unit_beta else number(beta)
    if problem.accumulator == "int32":
        product = product.astype(np.int64)
    read = [name for name, _ in problem.terms if not (ROW[name].takes_beta and beta == 0)]
    for piece in pieces(product.shape[:-1], product.shape[-1]):
        terms = {name: _widened(views[name][piece], dtype) for name in read}
        x = formula.before_activation(ARITHMETIC, product[piece].astype(dtype, copy=False), terms, *scalars)
        extras = [terms[name] if name in terms else number(numbers[name]) for name in numbers]
        result = activated(problem.activation, x, extras)
        if _WANTED in views:  # An element that is not wanted must not be reported as too large.
            wanted = views[_WANTED][piece]
            np.copyto(views["out"][piece], _stored(problem, np.where(wanted, result, 0)), where=wanted)
        else:
            views["out"][piece] = _stored(problem, result)


def _strips(views: _Views, wide: str, gated: bool) -> Iterator[_Views]:
    """Parts whose operands are `wide`. The smaller one is converted once, the larger a strip at a time."""
    if sum(views[name].size for name in ("a", "b", "out")) <= PIECE:
        yield views | {name: _widened(views[name], wide) for name in "ab"}
        return
    sizes = {name: _distinct(views[name]).size for name in "ab"}
    *stack, m, k = views["a"].shape
    n = views["b"].shape[-1]
    whole, cut, axis, count, across = (
        ("a", "b", "n", n, m) if sizes["a"] < sizes["b"] and not gated else ("b", "a", "m", m, n)
    )
    views = views | {whole: _widened(views[whole], wide)}
    # BLAS packs the whole operand again for each strip, so strips grow with the operands.
    most = max(2 * PIECE, sum(sizes.values()) // 4)
    for *entries, run in pieces((*stack, count), across + k * (views[cut].dtype != wide), most):
        strip = _cut(views, entries, **{axis: run})
        yield strip | {cut: _widened(strip[cut], wide)}


def _single_rows(views: _Views, wide: str) -> Iterator[_Views]:
    """BLAS picks its order of summing by sizes and strides, so each row goes through the very same calls."""
    for entry in np.ndindex(views["out"].shape[:-2]):
        matrices = _cut(views, entry)
        matrices["b"] = _widened(matrices["b"], wide)
        for place in range(len(matrices["out"])):
            row = _cut(matrices, (), m=slice(place, place + 1))
            yield row | {"a": np.array(row["a"], wide, order="C")}


def _with_triangle(views: _Views, triangle: str) -> _Views:
    """A diagonal is wanted or not as a whole, so the flags take little memory."""
    *_, m, n = shape = views["out"].shape
    diagonals = is_within(triangle, 0, np.arange(1 - m, n))
    wanted = np.lib.stride_tricks.sliding_window_view(diagonals, n)[::-1]
    return views | {_WANTED: np.broadcast_to(wanted, shape)}


def _from_the_diagonal(views: _Views) -> Iterator[tuple[list[Any], slice, slice]]:
    """Strips that cover a triangle: the entries of each, its short side and its long side."""
    *stack, m, n = views["out"].shape
    width = min(max(_NARROWEST_STRIP, min(m, n) // _STRIPS), m, n)
    for entries in pieces(stack, width * max(m, n)):
        yield from ((list(entries), run, slice(run.start, None)) for run in runs(min(m, n), most=width))


def _of_triangle(views: _Views, triangle: str) -> Iterator[_Views]:
    for entries, short, long in _from_the_diagonal(views):
        yield (
            _cut(views, entries, m=long, n=short)
            if triangle == "lower"
            else _cut(views, entries, m=short, n=long)
        )


def _symmetric(
    problem: Problem, views: _Views, wide: str, multiply: Multiply
) -> Iterator[tuple[np.ndarray, _Views]]:
    """Parts of the product, with their views. Each strip of the lower triangle serves the upper one too."""
    views = views | {name: _widened(views[name], wide) for name in "ab"}
    for entries, short, long in _from_the_diagonal(views):
        strip, width = _cut(views, entries, m=long, n=short), short.stop - short.start
        product = multiply(strip["a"], strip["b"])
        square, turned = product[..., :width, :], product.conj().mT if problem.is_hermitian else product.mT
        square[...] = np.where(np.tri(width, dtype=bool), square, turned[..., :width])
        if problem.is_hermitian:
            square.imag[..., range(width), range(width)] = 0
        yield product, strip
        if problem.triangle != "lower" and short.stop < problem.m:
            yield turned[..., width:], _cut(views, entries, m=short, n=slice(short.stop, None))


def _is_syrk(problem: Problem) -> bool:
    """Whether NumPy too recognises a symmetric product, and mirrors one triangle of it."""
    is_packed = problem.a.strides[-2:] in ((problem.k, 1), (1, problem.m))
    return is_packed and problem.k > 1 and not problem.conjugated


@dataclass(frozen=True)
class _Quantized:
    """Stands for a stack of matrices, each of which is expanded when its group is cut out."""

    arrays: list[Any]
    format: Format
    dtype: str

    def __getitem__(self, index: Any) -> Any:
        return self._with(index[0]).expanded()[index[1:]]

    def _with(self, index: Any) -> _Quantized:
        return _Quantized([None if x is None else x[index] for x in self.arrays], self.format, self.dtype)

    def expanded(self) -> np.ndarray:
        """What is broadcast is worked out once."""
        steps = zip(*(x.strides[:-2] for x in self.arrays if x is not None), strict=True)
        distinct = self._with(tuple(slice(None) if any(each) else slice(1) for each in steps)).arrays
        out = np.empty(self.format.elements(distinct[0].shape), self.dtype)
        host_coding.expand(distinct, self.format, out, convert)
        return np.broadcast_to(out, self.format.elements(self.arrays[0].shape))


def _views(problem: Problem, addresses: Sequence[int]) -> _Views:
    """Every operand has the whole batch axes, or the group axis."""
    stack = problem.batch if problem.form is Form.DENSE else (problem.groups,)
    layouts = {name: problem.layout_of(name) for name in problem.present}
    views: dict[str, Any] = {
        name: layout._replace(shape=(*stack, *layout.shape[-2:])).view(addresses[SLOT[name]])
        for name, layout in layouts.items()
    }
    if problem.symmetric:
        views["b"] = views["a"].mT
    for name in problem.conjugated:
        views[name] = np.broadcast_to(_distinct(views[name]).conj(), views[name].shape)
    if problem.triangle:
        views = _with_triangle(views, problem.triangle)
    for name, format in zip("ab", problem.formats, strict=False):
        if format:
            operand = _Quantized(
                [views.pop(each, None) for each in ARRAYS_OF[name]], format, problem.accumulator
            )
            is_by_group = problem.form is not Form.DENSE and any(
                x.strides[0] for x in operand.arrays if x is not None
            )
            views[name] = operand if is_by_group else operand.expanded()
    return views


def _groups(problem: Problem, views: _Views, bounds: np.ndarray) -> Iterator[_Views]:
    """The matrices of each group that is not empty. Then deals with what those leave unwritten."""
    filled = np.flatnonzero(np.diff(bounds))
    for group in filled:
        yield _cut(views, [group], **{RAGGED_AXES[problem.form]: slice(*bounds[group : group + 2])})
    if problem.form is Form.RAGGED_SUM:
        edges = np.concatenate(([-1], filled, [problem.groups]))
        for gap in np.flatnonzero(np.diff(edges) > 1):
            yield _cut(views, [slice(edges[gap] + 1, edges[gap + 1])], k=slice(0))
    else:
        out = views["out"][0] if problem.form is Form.RAGGED_ROWS else views["out"][0].T
        out[: bounds[0]] = out[bounds[-1] :] = 0


def runner(problem: Problem, multiply: Multiply | None = None) -> Runner:
    """A runner on host addresses. `multiply`, if given, replaces NumPy's product of two matrices."""
    if problem.form is Form.LIST:
        return over_members([runner(member, multiply) for member in problem.members])
    # float64 holds every sum of byte products exactly, and has a BLAS.
    wide = "float64" if problem.accumulator == "int32" else problem.accumulator
    is_plain = not (multiply or problem.terms or problem.scaled or problem.activation)
    by_row = problem.batch_invariant and not multiply  # Ozaki's, at a fixed count, keeps rows apart.
    is_direct = is_plain and not by_row and problem.a.dtype == problem.out.dtype == wide
    is_direct &= not problem.triangle and (not problem.symmetric or _is_syrk(problem))
    extras = EXTRAS[: formula.count_extras(problem.activation)]

    def products(part: _Views) -> Iterator[tuple[np.ndarray, _Views]]:
        if problem.symmetric:
            yield from _symmetric(problem, part, wide, multiply or np.matmul)
            return
        for some in _of_triangle(part, problem.triangle) if problem.triangle and not by_row else [part]:
            for strip in _single_rows(some, wide) if by_row else _strips(some, wide, problem.gated):
                yield (multiply or np.matmul)(strip["a"], strip["b"]), strip

    def run(*arguments: Any) -> None:
        *addresses, offsets, _workspace, alpha, beta, _stream = arguments
        views = _views(problem, addresses)
        numbers = {name: address_as_number(addresses[SLOT[name]]) for name in extras}
        parts: Iterator[_Views] = iter([views])
        if problem.offsets and problem.offsets.sizes:
            parts = (
                _cut(views, [group], m=slice(first, first + m), n=slice(n), k=slice(k))
                for group, first, m, n, k in sized_groups(problem, offsets)
            )
        elif problem.form is not Form.DENSE:
            parts = _groups(problem, views, Layout.of("int32", (problem.groups + 1,)).view(offsets))
        if multiply:
            parts = (_cut(part, at) for part in parts for at in np.ndindex(part["out"].shape[:-2]))
        with np.errstate(all="ignore"):
            for part in parts:
                if is_direct and part["out"].flags.c_contiguous:
                    np.matmul(part["a"], part["b"], out=part["out"])
                    continue
                for product, strip in products(part):
                    _finish(problem, product, strip, alpha, beta, numbers)

    return run


class HostBackend:
    name = "host"
    operands = IN_FORMULA | frozenset(RARE) | STRUCTURE
    reads_offsets_on_host = True

    def refusal(self, problem: Problem, device: Device) -> str | None:
        return "it runs only on arrays in host memory" if device.is_gpu else None

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        seconds = cost.HOST_CALL_SECONDS * problem.groups + cost.roofline_seconds(problem, device)
        accumulate = "int64" if problem.accumulator == "int32" else None
        guarantee = with_expansion(native_guarantee(problem, accumulate), problem, problem.accumulator)
        notes = tuple(f"copies {name}, to conjugate it" for name in problem.conjugated)
        return [Candidate(self, problem, device, "numpy", seconds, guarantee, notes=notes)]

    def kernels(self, candidate: Candidate) -> list[Any]:
        return []

    def build(self, candidate: Candidate) -> Runner:
        return runner(candidate.problem)


BACKEND = HostBackend()
