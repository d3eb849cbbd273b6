"""Made-up data for a problem, in device memory of its own, and a check of the results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy as shallow_copy
from typing import Any, Final

import numpy as np

from dsl_kernels.elements import COMPLEX, FP8, INTEGER_RANGE
from dsl_kernels.operands import ARRAYS_OF, EXTRAS, OPERANDS, OUT, RARE, RESULT_SHAPED, C, number_as_address
from dsl_kernels.quantized.formats import WHOLE
from planner.backends import host, host_coding
from planner.backends.base import Candidate, sized_groups
from planner.backends.cutlass.scaled_menu import unscaled
from planner.gpu import driver
from planner.gpu.timing import copies_beyond_l2
from planner.model.integers import round_up
from planner.model.layouts import FULL_ALIGNMENT, numpy_dtype
from planner.model.problem import Form, Operand, Problem
from planner.tuning.judging import WrongResultError, of_product
from schedulers.stairs import is_within

Allocate = Callable[[int], int]  # From a size in bytes to a device address.

# Memory repeats a pattern, so the host knows any element without holding the array. A prime period keeps rows
# from being equal.
_PERIOD: Final = 65521
_CHECKED_MATRICES, _CHECKED_LINES = 6, 16
_SCALAR: Final = 0.5  # For an alpha or beta that is not 1, and an extra that is a number.
_NUMBERS: Final = dict.fromkeys(EXTRAS, number_as_address(_SCALAR))


class _Array:
    """One operand. Its copies let calls in a row miss L2, as most calls in a model do."""

    def __init__(self, problem: Problem, name: str, copies: int, allocate: Allocate, stream: int) -> None:
        self.operand: Operand = problem[name]
        self.shape, self._format = problem.shape_of(name), problem.format_of(name)
        self._has_zero_points = name in ARRAYS_OF and problem[f"{name}_zero_points"] is not None
        operand, size = self.operand, self.operand.itemsize
        low, high = problem.layout_of(name).span
        self._origin = -low + (operand.alignment + low) % FULL_ALIGNMENT
        self._pitch = round_up(self._origin + high + 1, 256)
        self._copies, total = copies, copies * self._pitch
        self._start = allocate(total)
        self._pattern = _pattern(problem, name)
        filled = min(total, _PERIOD * size)
        driver.copy(self._start, self._pattern.ctypes.data, filled, stream)
        while filled < total:
            driver.copy(self._start + filled, self._start, min(filled, total - filled), stream)
            filled *= 2

    def address(self, copy: int) -> int:
        return self._start + copy % self._copies * self._pitch + self._origin

    def transposed(self) -> _Array:
        """In the same memory."""
        other = shallow_copy(self)
        other.operand = self.operand.transposed()
        return other

    def spoil(self, stream: int) -> None:
        """Fill the first copy with bytes that every float type reads as NaN."""
        driver.checked(driver.api().cuMemsetD8Async(self._start, 0xFF, self._pitch, stream))

    def _places(self, matrix: tuple[int, ...], rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        *stack, row_stride, column_stride = self.operand.strides
        first = self._origin // self.operand.itemsize + sum(map(int.__mul__, matrix, stack))
        return first + rows[:, None] * row_stride + columns * column_stride

    def made_up(self, matrix: tuple[int, ...], rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self._pattern[self._places(matrix, rows, columns) % _PERIOD]

    def elements(self, matrix: tuple[int, ...], rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """What the made-up items stand for. A quantised operand's other arrays hold ones."""
        if (format := self._format) is None:
            return self.made_up(matrix, rows, columns)
        read, kept = [rows, columns], list[Any]([slice(None)] * 2)
        if format.packed:  # Whole lines, as they may be woven.
            kept[format.packed], read[format.packed] = (
                read[format.packed],
                np.arange(self.shape[format.packed]),
            )
        values, one = self.made_up(matrix, *read), np.ones((1, 1))
        arrays, out = (
            (values, one, one if self._has_zero_points else None, None),
            np.empty(format.elements(values.shape)),
        )
        host_coding.expand(arrays, format._replace(block=(WHOLE, WHOLE)), out, host.convert)
        return out[tuple(kept)]

    def fetched(
        self, matrix: tuple[int, ...], rows: np.ndarray, columns: np.ndarray, stream: int
    ) -> np.ndarray:
        places, size = self._places(matrix, rows, columns), self.operand.itemsize
        values = np.empty(places.shape, self._pattern.dtype)
        first = values.ctypes.data
        for number, place in enumerate(places.ravel().tolist()):
            driver.copy(first + number * size, self._start + place * size, size, stream)
        driver.synchronize(stream)
        return values


class Specimen:
    def __init__(self, problem: Problem, l2_bytes: int, allocate: Allocate, stream: int) -> None:
        self._rare = [
            _Array(problem, name, 1, allocate, stream).address(0) if problem[name] else 0
            for name in (RARE if problem.formats else ())
        ]
        self._problem, self._stream = problem, stream
        self._members = problem.members or (problem,)
        self.copies = copies_beyond_l2(problem.bytes_of("a") + problem.bytes_of("b"), l2_bytes)
        self._arrays = [
            {
                name: _Array(member, name, self.copies if name in ("a", "b") else 1, allocate, stream)
                for name in OPERANDS
                if member[name] and not (name == "b" and member.symmetric)
            }
            for member in self._members
        ]
        if problem.symmetric:
            self._arrays[0]["b"] = self._arrays[0]["a"].transposed()
        self._bounds = _sizes(problem) if problem.offsets and problem.offsets.sizes else _boundaries(problem)
        self._offsets = 0
        if problem.offsets:
            sent = self._bounds[int(problem.offsets.ends) :].astype(problem.offsets.dtype)
            self._offsets = allocate(sent.nbytes)
            driver.copy(self._offsets, sent.ctypes.data, sent.nbytes, stream)
            driver.synchronize(stream)

    def arguments(
        self, candidate: Candidate, workspace: int, copy: int, timed: bool = False
    ) -> tuple[Any, ...]:
        """Those of the candidate's runner. Only a timed call may update its result in place."""
        by_member = [
            (
                *(arrays[n].address(copy) if n in arrays else _NUMBERS.get(n, 0) for n in OPERANDS),
                *_scalars(member),
            )
            for member, arrays in zip(self._members, self._arrays, strict=True)
        ]
        values: list[Any] = [*(zip(*by_member, strict=True) if self._problem.members else by_member[0])]
        if timed and self._problem.may_be_in_place and not self._problem.members:
            values[C] = values[OUT]
        offsets = self._offsets
        if offsets and candidate.backend.reads_offsets_on_host:
            offsets = self._bounds.ctypes.data
        return (*values[:-2], *self._rare, offsets, workspace, *values[-2:], self._stream)

    def spoil_result(self) -> None:
        for arrays in self._arrays:
            arrays["out"].spoil(self._stream)

    def result_is_right(self) -> bool:
        """Whether a sample of the result of the first copy, corners included, is within its error bound."""
        for member, arrays, matrix, ranges in self._samples():
            rows, columns, terms = _spread(ranges[0]), _spread(ranges[1]), np.array(ranges[2], np.int64)
            wide = np.concatenate([columns, columns + member.out_n]) if member.gated else columns
            if member.gate == "interleaved":
                wide = np.stack([2 * columns, 2 * columns + 1], -1).ravel()
            cuts = {"a": (rows, terms), "b": (terms, wide), **dict.fromkeys(RESULT_SHAPED, (rows, columns))}
            cut = {n: _doubled(x.elements(matrix, *cuts.get(n, (rows, wide)))) for n, x in arrays.items()}
            cut |= {name: cut[name].conj() for name in member.conjugated}
            a, b, _ = (cut.pop(name) for name in ("a", "b", "out"))
            cut = dict.fromkeys(EXTRAS, np.array(_SCALAR)) | cut
            judged = unscaled(member) if member.formats else member
            expected = of_product(judged, len(b), a @ b, abs(a) @ abs(b), cut, *_scalars(member))
            found = _doubled(arrays["out"].fetched(matrix, rows, columns, self._stream))
            if member.triangle:
                found = np.where(is_within(member.triangle, rows[:, None], columns), found, expected.values)
            try:
                expected.check(found)
            except WrongResultError:
                return False
        return True

    def _samples(self) -> Iterator[tuple[Problem, dict[str, _Array], tuple[int, ...], list[range]]]:
        """Some matrices, each with its rows, result columns and terms."""
        problem = self._problem
        if problem.offsets and problem.offsets.sizes:
            groups = list(sized_groups(problem, self._bounds.ctypes.data))
            for group, first, m, n, k in map(
                groups.__getitem__, _spread(range(len(groups)), _CHECKED_MATRICES)
            ):
                ranges = [range(first, first + m), range(min(n, problem.out_n)), range(k)]
                yield problem, self._arrays[0], (group,), ranges
            return
        ragged = {Form.RAGGED_ROWS: 0, Form.RAGGED_COLUMNS: 1, Form.RAGGED_SUM: 2}.get(problem.form)
        places = np.arange(problem.batch_count * problem.groups)
        if ragged in (0, 1):
            places = np.flatnonzero(np.diff(self._bounds))
        for place in places[_spread(range(len(places)), _CHECKED_MATRICES)].tolist():
            number = place if problem.members else 0
            member = self._members[number]
            ranges = [range(member.m), range(member.out_n), range(member.k)]
            matrix: tuple[int, ...] = (place - number,)
            if ragged is not None:
                ranges[ragged] = range(*self._bounds[place : place + 2])
            elif problem.form is Form.DENSE:
                matrix = tuple(map(int, np.unravel_index(place, problem.batch)))
            yield member, self._arrays[number], matrix, ranges


def _scalars(problem: Problem) -> tuple[float, float]:
    return 1.0 if problem.unit_alpha else _SCALAR, 1.0 if problem.unit_beta else _SCALAR


def _pattern(problem: Problem, name: str) -> np.ndarray:
    """Full-width random values, since a GPU draws less power on simple ones and so runs them faster."""
    dtype, format = problem[name].dtype, problem.format_of(name)
    if format and name in RARE:
        return np.ones(_PERIOD, numpy_dtype(format.scale_dtype if name.endswith("scales") else dtype))
    dtype = format.dtype if format and format.dtype in FP8 else dtype
    generator = np.random.default_rng(OPERANDS.index(name))
    if dtype in INTEGER_RANGE:
        low, high = INTEGER_RANGE["int8" if dtype == "int32" else dtype]
        return generator.integers(low, high + 1, _PERIOD).astype(dtype)
    values: np.ndarray = generator.standard_normal(_PERIOD)
    if dtype in COMPLEX:
        values = values + 1j * generator.standard_normal(_PERIOD)
    # Sums near 1 overflow no type of result.
    return (values * max(problem.k, 1) ** -0.25 if name in ("a", "b") else values).astype(numpy_dtype(dtype))


def _boundaries(problem: Problem) -> np.ndarray:
    """Groups about as uneven as a trained router makes them."""
    total = {Form.RAGGED_ROWS: problem.m, Form.RAGGED_COLUMNS: problem.n}.get(problem.form, problem.k)
    generator = np.random.default_rng(0)
    sizes = generator.multinomial(total, generator.dirichlet(np.full(problem.groups, 2.0)))
    return np.cumsum([0, *sizes], dtype=np.int32)


def _sizes(problem: Problem) -> np.ndarray:
    """Padded groups are about half full."""
    assert problem.offsets
    if not problem.is_padded:
        return np.diff(_boundaries(problem))
    rows = problem.m if problem.form is Form.PADDED else problem.m // problem.groups
    most = np.array([rows, problem.n, problem.k][: problem.offsets.sizes])
    return np.random.default_rng(0).integers(most > 0, most + 1, (problem.groups, len(most)), np.int32)


def _spread(places: range, count: int = _CHECKED_LINES) -> np.ndarray:
    return np.unique(np.linspace(places[0], places[-1], count).round().astype(np.int64))


def _doubled(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)
