"""Builds and launches elementwise.cu, which copies operands and applies the epilogue after a product."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import resources
from itertools import chain
from math import isfinite
from typing import Any, NamedTuple, cast

from dsl_kernels.elements import COMPLEX, ELEMENTS
from dsl_kernels.expressions.functions import Function
from dsl_kernels.formula import ACTIVATIONS, activate, before_activation
from dsl_kernels.operands import EXTRAS, IN_EPILOGUE, SCALES, number_as_address
from planner.arrays.cupy_library import import_cupy, install_command
from planner.gpu import driver, faults
from planner.model.errors import UnsupportedError
from planner.model.integers import ceil_div
from planner.model.problem import Operand, Problem

Array = tuple[int, int, int, int]  # an address, and the batch, row and column strides
NOTHING: Array = (0, 0, 0, 0)

_PARAMETERS = struct.Struct(f"{4 * (2 + len(IN_EPILOGUE))}q5q4dq")  # struct Parameters
_THREADS = 256
_ROWS_PER_THREAD = 4
_MAX_BLOCKS = 65535  # along one axis of the grid
_IS_WANTED = {None: "true", "lower": "column <= row", "upper": "row <= column"}


def array_of(operand: Operand | None, address: int) -> Array:
    if operand is None:
        return address, 0, 0, 0  # An extra's may be a number.
    return address, operand.batch_stride, operand.row_stride, operand.column_stride


class Extent(NamedTuple):
    batches: int
    rows: int
    columns: int
    source_rows: int
    source_columns: int


class _Code(str):
    """An expression in CUDA C++."""

    def __add__(self, other: Any) -> _Code:
        return _Code(f"({self} + {other})")

    def __mul__(self, other: Any) -> _Code:
        return _Code(f"({self} * {other})")

    def fma(self, factor: Any, addend: Any) -> _Code:
        return self * factor + addend


class _Arithmetic:
    """Gives each result a variable, as an activation may read it many times."""

    def __init__(self) -> None:
        self.statements: list[str] = []

    def _named(self, code: str) -> str:
        name = f"t{len(self.statements)}"
        self.statements.append(f"auto {name} = {code};")
        return name

    def fma(self, a: str, b: str, c: str) -> str:
        return self._named(f"{a} * {b} + {c}")

    def apply(self, function: Function, *arguments: str) -> str:
        return self._named(function.cuda.format(*arguments))

    def constant(self, number: float, like: str) -> str:
        text = repr(number) if isfinite(number) else f"__longlong_as_double({number_as_address(number)}LL)"
        return f"MATH({text})"


def _source(
    source: str,
    out: str,
    math: str,
    linear: str = "x",
    activation: str | None = None,
    extras: Sequence[str] = (),
    triangle: str | None = None,
    imaginary_part: str | None = None,
) -> str:
    expression, arithmetic = ACTIVATIONS[activation], _Arithmetic()
    result = activate(arithmetic, activation, [*(f"x[{half}]" for half in range(expression.halves)), *extras])
    types = {
        "SOURCE": source,
        "OUT": out,
        "MATH": math,
        "TERMS": len(IN_EPILOGUE),
        "HALVES": expression.halves,
    }
    formula = {
        "COLUMN": "2 * column + half" if expression.gate == "interleaved" else "column + half * p.columns",
        "IS_WANTED": _IS_WANTED[triangle],
        **({"IMAGINARY_PART": imaginary_part} if imaginary_part else {}),
        "BEFORE_ACTIVATION": linear,
        "ACTIVATE": " ".join([*arithmetic.statements, f"result = {result}"]),
    }
    return defining(types | formula, "elementwise")


def defining(names: Mapping[str, Any], kernel: str) -> str:
    """A kernel's source, after these macros."""
    return "".join(f"#define {name} {text}\n" for name, text in names.items()) + _kernel_text(kernel)


@cache
def _kernel_text(kernel: str) -> str:
    return resources.files(__package__).joinpath(f"{kernel}.cu").read_text()


@cache
def copy_source(source: str, out: str, conjugates: bool = False) -> str:
    """For a copy that rounds at most once."""
    real = "float64" if "float64" in (source, out) else "int64" if out == "int32" else "float32"
    return _source(
        source, out, out if out in COMPLEX else real, imaginary_part="-x.im" if conjugates else None
    )


def epilogue_source(problem: Problem, source: str) -> str:
    math = problem.epilogue_dtype
    real = f"float{ELEMENTS[math].bits // 2}" if math in COMPLEX else math
    terms = {}
    for name, dtype in problem.terms:
        # A real scale stays real, or its zero imaginary part would turn an Inf into NaN.
        kind = real if name in SCALES and dtype not in COMPLEX else math
        terms[name] = _Code(f"{kind}(TERM({IN_EPILOGUE.index(name)}, {dtype}))")
    if "beta" in terms:
        terms["c"] = _Code(f"({terms['beta']} != {real}(0) ? {terms['c']} : MATH(0))")
    beta = None if problem.unit_beta else terms.get("beta", _Code("beta"))
    scalars = None if problem.unit_alpha else _Code("alpha"), beta
    linear = before_activation(cast(Any, _Code), _Code("x"), terms, *scalars)
    extras = [
        terms.get(name, f"MATH(NUMBER({IN_EPILOGUE.index(name)}))")
        for name in EXTRAS[: ACTIVATIONS[problem.activation].extras]
    ]
    real_diagonal = "row == column ? 0 : x.im" if problem.is_hermitian else None
    return _source(
        source, problem.out.dtype, math, linear, problem.activation, extras, problem.triangle, real_diagonal
    )


@cache
def loaded(source: str, kernel: str, index: int) -> Any:
    """Not a RawKernel, which CuPy compiles with -ftz=true: that flushes float32 subnormals to zero."""
    cupy = import_cupy()
    try:
        cupy.cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(f"NVRTC did not load ({error}): {install_command()}") from error
    code, _ = cupy.cuda.compiler.compile_using_nvrtc(source, cache_in_memory=True)
    module = cupy.cuda.Module()
    with driver.relaxed_capture():
        module.load(code)
        return module.get_function(kernel)


def _at_most(limit: int, grid: list[int]) -> list[int]:
    """A grid of no more than `limit` blocks in all. The longest axis is served first."""
    limited = grid.copy()
    for axis in sorted(range(3), key=lambda axis: -grid[axis]):
        limited[axis] = min(grid[axis], limit)
        limit //= limited[axis]
    return limited


class Kernel:
    """For the GPU that is current when it is made."""

    def __init__(self, source: str, sm_limit: int, must_fit: bool = False) -> None:
        self._overflow = faults.address_here(faults.Kind.OVERFLOW) if must_fit else 0
        self._index = driver.current_index()
        # Held, as threads that meet at an empty cache each load a module, and it keeps only one.
        self._owner = loaded(source, "elementwise", self._index)
        self._function = self._owner.ptr
        self._sm_limit, self._threads = sm_limit, _THREADS
        if sm_limit:  # A block has its SM to itself, so it is as large as its registers allow.
            most = driver.api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
            self._threads = driver.checked(driver.api().cuFuncGetAttribute(most, self._function))

    def __call__(
        self,
        extent: Extent,
        source: Array,
        out: Array,
        stream: int,
        terms: Sequence[Array] = (NOTHING,) * len(IN_EPILOGUE),
        alpha: Any = 1.0,
        beta: Any = 1.0,
    ) -> None:
        if not (extent.rows and extent.columns):
            return
        scalars = (alpha.real, alpha.imag, beta.real, beta.imag)
        packed = _PARAMETERS.pack(*source, *out, *chain(*terms), *extent, *scalars, self._overflow)
        parameters = ctypes.c_char_p(packed)

        width = min(_THREADS, 1 << (extent.columns - 1).bit_length())
        height = self._threads // width
        blocks = (
            ceil_div(extent.columns, width),
            ceil_div(extent.rows, height * _ROWS_PER_THREAD),
            extent.batches,
        )
        grid = [min(count, _MAX_BLOCKS) for count in blocks]
        if self._sm_limit:
            grid = _at_most(self._sm_limit, grid)
        with driver.on_device(self._index):
            launch = driver.api().cuLaunchKernel
            driver.checked(
                launch(self._function, *grid, width, height, 1, 0, stream, ctypes.addressof(parameters), 0)
            )
