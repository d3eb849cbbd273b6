"""Calls gemmEx or cuBLASLt through nvmath's bindings: CuPy's own refuse to run in a capture."""

from __future__ import annotations

import struct
from collections.abc import Callable
from ctypes import addressof, create_string_buffer
from functools import lru_cache
from typing import Any

from dsl_kernels.elements import COMPLEX, ELEMENTS, HALF, ITEMSIZE
from planner.backends.cublas import handles
from planner.backends.cublas.bucketed import FEWEST_ROWS, MOST_ROWS, Shape
from planner.backends.cublas.handles import nvmath
from planner.backends.cublas.routes import Route
from planner.gpu import driver
from planner.model.devices import Device
from planner.model.errors import UnsupportedError
from planner.model.layouts import FULL_ALIGNMENT
from planner.model.problem import MAX_EXTENT, RAGGED_AXES, Form, Problem

Report = dict[str, Any] | None  # for `last_run`
# gemm(m, n, k, batch, a, b, product, alpha, beta, stream)
Gemm = Callable[[int, int, int, int, int, int, int, Any, Any, int], Report]

_KINDS = {"float": ("R", "F"), "complex": ("C", "F"), "integer": ("R", "I")}  # in cudaDataType's names
_SCALAR_CODES = {"int8": "i", "float64": "d", "complex128": "d"}  # of alpha and beta, for `struct`
_FLOAT32_MAX = 3.4028235677973362e38  # the largest float64 that rounds to a finite float32
_STEP_BYTES = 128  # of K that a tensor core kernel takes at a time
_FEWEST_STEPS = 4  # in one split of K; cuBLAS has not been seen to go below 15
_ADJOINT = 2  # CUBLAS_OP_C
_NO_WORKSPACE = {"memory": "the GPU had no room for cuBLAS's workspace"}

_emulation_was_asked_for = False


def _data_type(dtype: str) -> int:
    element = ELEMENTS[dtype]
    field, kind = _KINDS[element.kind]
    bits = element.bits // (2 if dtype in COMPLEX else 1)
    return int(nvmath().CudaDataType[f"CUDA_{field}_{bits}{'BF' if dtype == 'bfloat16' else kind}"])


def _compute_types(dtype: str, precision: str) -> tuple[int, int | None]:
    """The usual one and, for float64, the one to use where the environment asks for emulation.

    Only the pedantic types ignore NVIDIA_TF32_OVERRIDE and the emulation variables. They may forgo tensor
    cores, which strict float32 cannot use anyway.
    """
    types = nvmath().bindings.cublas.ComputeType
    if dtype in ("float64", "complex128"):
        return int(types.COMPUTE_64F), int(types.COMPUTE_64F_PEDANTIC)
    if dtype in HALF or dtype == "int8":
        return int(types.COMPUTE_32F if dtype in HALF else types.COMPUTE_32I), None
    return int(types.COMPUTE_32F_FAST_TF32 if precision == "tf32" else types.COMPUTE_32F_PEDANTIC), None


def _may_emulate_float64() -> bool:
    """cuBLAS does not say when it reads the variable, so having seen it once counts for good."""
    global _emulation_was_asked_for
    if driver.getenv()(b"CUBLAS_EMULATE_DOUBLE_PRECISION") not in (None, b"0"):
        _emulation_was_asked_for = True
    return _emulation_was_asked_for


@lru_cache(maxsize=4096)
def safe_splits(k: int, step: int, sms: int) -> int | None:
    """The most parts that cuBLAS may split K into, or None for any number.

    From 12.6.3 to 13.7, on Hopper and later, a part is K // parts terms, rounded up to whole steps. Where
    that rounds nothing up, the remainder is left out of the sum.
    """
    counts = range(2, min(sms, k // (step * _FEWEST_STEPS)) + 1)
    return next((parts - 1 for parts in counts if 0 < k % (parts * step) < parts), None)


def _scalar_parts(dtype: str, alpha: Any, beta: Any) -> tuple[Any, ...]:
    if dtype == "int8":
        return int(alpha), int(beta)
    parts = (alpha.real, alpha.imag, beta.real, beta.imag) if dtype in COMPLEX else (alpha, beta)
    if dtype in _SCALAR_CODES:
        return parts
    return tuple([part * float("inf") if abs(part) > _FLOAT32_MAX else part for part in parts])


def _shape_for_lt(problem: Problem, way: Route, device: Device) -> Shape | None:
    """For one 16-bit product in which only the rows vary, along no contiguous axis."""
    if way.dtype not in HALF or problem.batch[-1] != 1 or RAGGED_AXES.get(problem.form, "m") != "m":
        return None
    if problem.triangle or problem.form is Form.PADDED or not (way.a.row_major and way.product.row_major):
        return None
    types = _data_type(way.dtype), _data_type(way.product_dtype)
    leading = way.a.leading, way.b.leading, way.product.leading
    return Shape(*types, problem.n, problem.k, *leading, way.b.row_major, device.sm_limit)


def bind(problem: Problem, way: Route, device: Device) -> Gemm:
    """For the current GPU."""
    cublas, index, this_thread = nvmath().bindings.cublas, driver.current_index(), handles.this_thread
    this_thread.handles[index]  # so that a broken installation shows before anything is written
    usual, pedantic = _compute_types(way.dtype, problem.precision)
    algorithm = int(cublas.GemmAlgo.DEFAULT)
    is_narrow = way.dtype in HALF or way.dtype == "int8" or problem.precision == "tf32"
    step = _STEP_BYTES // ITEMSIZE[way.dtype] if is_narrow and device.capability >= (9, 0) else 0
    scalars = struct.Struct(_SCALAR_CODES.get(way.dtype, "f") * (4 if way.dtype in COMPLEX else 2))
    dtype, product_type = _data_type(way.dtype), _data_type(way.product_dtype)
    sm_target, shape = device.sm_limit, _shape_for_lt(problem, way, device)
    to_beta = scalars.size // 2

    # cuBLAS is column-major, so a row-major product is computed as its transpose, b.T @ a.T.
    swap = way.product.row_major
    left, right = (way.b, way.a) if swap else (way.a, way.b)
    transpose_left, transpose_right = (
        _ADJOINT if name in problem.conjugated and matrix.scratch is None else int(matrix.row_major != swap)
        for name, matrix in zip("ba" if swap else "ab", (left, right), strict=True)
    )

    def pack(alpha: Any, beta: Any) -> Any:
        return create_string_buffer(scalars.pack(*_scalar_parts(way.dtype, alpha, beta)), 32)

    one_and_zero = pack(1.0, 0.0)

    matrices = ((way.a, way.dtype), (way.b, way.dtype), (way.product, way.product_dtype))
    batch_steps = [matrix.batch_stride * ITEMSIZE[dtype] for matrix, dtype in matrices]
    # Not all of cuBLAS's batched kernels go beyond offsets of 32 bits.
    most = max(1, MAX_EXTENT // max(1, *(matrix.batch_stride for matrix, _ in matrices)))

    def gemm(
        m: int, n: int, k: int, batch: int, a: int, b: int, product: int, alpha: Any, beta: Any, stream: int
    ) -> Report:
        packed = one_and_zero
        if alpha != 1.0 or beta != 0.0:
            packed = pack(alpha, beta)  # cuBLAS reads them before it returns
        address = addressof(packed)
        compute = pedantic if pedantic and _may_emulate_float64() else usual
        rows, columns, first, second = (n, m, b, a) if swap else (m, n, a, b)

        own = this_thread.handles[index]
        handle, workspace = own.pointer, own.workspace(stream)
        room = own.workspace_size if workspace.address else 0
        if step and (parts := safe_splits(k, step, device.total_sms)):
            # Each part's sums lie in the workspace, so its size is the one way to limit their number.
            room = min(room, parts * m * n * batch * 4 // 256 * 256)
        try:
            if (
                shape
                and FEWEST_ROWS <= m <= MOST_ROWS
                and room == own.workspace_size  # Its algorithms are chosen for the whole of it.
                and not (a | b | product) % FULL_ALIGNMENT
                and own.matmul(shape).run(
                    m, a, b, product, address, address + to_beta, workspace.address, stream
                )
            ):
                return None
            setting = stream, workspace.address, room, sm_target
            if setting != own.setting or stream > driver.LEGACY_STREAM:  # whose handle a new stream may have
                own.setting = None
                cublas.set_stream(handle, stream)  # also resets the workspace
                cublas.set_workspace(handle, workspace.address, room)
                cublas.set_sm_count_target(handle, sm_target)
                own.setting = setting
            # fmt: off
            if batch == 1:
                cublas.gemm_ex(
                    handle, transpose_left, transpose_right, rows, columns, k, address,
                    first, dtype, left.leading,
                    second, dtype, right.leading, address + to_beta,
                    product, product_type, way.product.leading, compute, algorithm,
                )
            else:
                cublas.gemm_strided_batched_ex(
                    handle, transpose_left, transpose_right, rows, columns, k, address,
                    first, dtype, left.leading, left.batch_stride,
                    second, dtype, right.leading, right.batch_stride, address + to_beta,
                    product, product_type, way.product.leading, way.product.batch_stride,
                    batch, compute, algorithm,
                )
            # fmt: on
        except cublas.cuBLASError as error:
            if batch == 1 or error.status not in (cublas.Status.NOT_SUPPORTED, cublas.Status.INVALID_VALUE):
                raise UnsupportedError(f"cuBLAS could not run the {way.dtype} product: {error}") from error
            # Its manual does not say which batch strides it refuses.
            return in_parts(m, n, k, batch, a, b, product, alpha, beta, stream, size=1)
        finally:
            if workspace.used is not None:
                driver.checked(driver.api().cuEventRecord(workspace.used, stream))
        return None if workspace.address else _NO_WORKSPACE

    def in_parts(m: int, n: int, k: int, batch: int, *rest: Any, size: int = most) -> Report:
        report = None
        for start in range(0, batch, size):
            moved = [address + start * each for address, each in zip(rest[:3], batch_steps, strict=True)]
            report = gemm(m, n, k, min(size, batch - start), *moved, *rest[3:]) or report
        return report

    return gemm if problem.batch[-1] <= most else in_parts
