"""What quantised matrices mean, in NumPy. The GPU's kernels give the same bits."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from dsl_kernels.elements import FP8
from dsl_kernels.quantized.formats import CODES, E2M1, E2M1_SIZES, POWER_OF_TWO, Format, nearest_e2m1
from dsl_kernels.quantized.specs import LEAST_SCALE, arithmetic
from dsl_kernels.quantized.weaving import rewoven
from planner.model.layouts import numpy_dtype
from planner.model.pieces import pieces


@cache
def _table(dtype: str) -> np.ndarray:
    """The value of each code."""
    codes = np.arange(256, dtype=np.uint8)
    if dtype == POWER_OF_TWO:
        return np.append(2.0 ** np.arange(-127, 128), np.nan)
    if dtype == E2M1:
        return np.array([*E2M1_SIZES, *(-size for size in E2M1_SIZES)])
    if CODES[dtype].bits == 4:
        return np.arange(16) - 16 * (codes[:16] > 7) * (dtype == "int4")
    return codes.view(numpy_dtype(dtype)).astype(np.float32)


def expand(
    arrays: Sequence[Any], format: Format, out: np.ndarray, convert: Callable[..., np.ndarray]
) -> None:
    """Fills `out` from the values and the PARTS. `convert(elements, dtype)` rounds."""
    if format.packed == -2:
        arrays, format, out = [None if x is None else x.mT for x in arrays], format.transposed(), out.mT
    (values, scales, zero_points, tensor_scale), dtype = arrays, out.dtype.name
    number = np.dtype(arithmetic(dtype, *(part.dtype.name for part in arrays[1:] if part is not None))).type
    table, columns = _table(format.dtype).astype(number), out.shape[-1]
    across = np.arange(columns) // format.block[1]
    scale_bytes = format.scale_dtype if scales.dtype == np.uint8 else None

    def spread(array: np.ndarray, piece: tuple[slice, ...], bytes_of: str | None = None) -> np.ndarray:
        blocks = array[piece[:-1]][..., np.arange(piece[-1].start, piece[-1].stop) // format.block[0], :]
        return (blocks if bytes_of is None else _table(bytes_of)[blocks]).astype(number)[..., across]

    with np.errstate(all="ignore"):
        for piece in pieces(out.shape[:-1], columns):
            codes = values[piece].view(np.uint8)
            if format.woven:
                rewoven(codes, codes := np.empty(codes.shape, np.uint8), format.dtype, weaves=False)
            if format.packed:
                pairs = np.stack((codes & 15, codes >> 4), -1)
                codes = pairs.reshape(*codes.shape[:-1], 2 * codes.shape[-1])[..., :columns]
            zero = number(format.zero_point) if zero_points is None else spread(zero_points, piece)
            last = number(format.tensor_scale)
            if tensor_scale is not None:
                last = np.broadcast_to(tensor_scale, out.shape)[piece].astype(number)
            out[piece] = convert((table[codes] - zero) * spread(scales, piece, scale_bytes) * last, dtype)


def quantize(x: np.ndarray, format: Format, values: np.ndarray, scales: np.ndarray) -> None:
    """Fills `values`, which are bytes, and the float32 `scales`. x is not empty."""
    code, columns, (height, width) = CODES[format.dtype], x.shape[-1], format.block
    starts, across = np.arange(0, columns, width), np.arange(columns) // width
    cuts = [
        (piece, np.arange(piece[-1].start, piece[-1].stop) // height)
        for piece in pieces(x.shape[:-1], columns)
    ]
    scales[...] = 0
    with np.errstate(all="ignore"):
        for piece, down in cuts:
            peaks = np.maximum.reduceat(np.abs(x[piece].astype(np.float32)), starts, -1)
            firsts = np.flatnonzero(np.diff(down, prepend=-1))
            so_far = scales[piece[:-1]][..., down[0] : down[-1] + 1, :]
            np.maximum(so_far, np.maximum.reduceat(peaks, firsts, -2), out=so_far)
        scales[...] = np.maximum(scales / np.float32(code.largest), np.float32(LEAST_SCALE))
        for piece, down in cuts:
            ratios = x[piece].astype(np.float32) / scales[piece[:-1]][..., down, :][..., across]
            if format.packed and columns % 2:
                ratios = np.concatenate((ratios, np.zeros_like(ratios[..., :1])), -1)
            codes = _codes(np.where(np.isnan(ratios), np.float32(0), ratios), format.dtype)
            values[piece] = codes[..., ::2] & 15 | codes[..., 1::2] << 4 if format.packed else codes


def _codes(ratios: np.ndarray, dtype: str) -> np.ndarray:
    """No ratio passes the largest value by more than a rounding."""
    if dtype in FP8:
        return ratios.astype(numpy_dtype(dtype)).view(np.uint8)
    if dtype == E2M1:
        return nearest_e2m1(np.abs(ratios), np.uint8) | np.uint8(8) * np.signbit(ratios)
    return (np.rint(ratios).astype(np.int32) + CODES[dtype].middle).astype(np.uint8)
