"""The order in which `prepare` leaves the bits of 4-bit values. Does not import the DSL.

Each run of 32 values along K stays in its own 16 bytes. Word q of those holds what lane q of a quad gives
wgmma: pair p is values 8p + 2q and the next. A pair's bits lie where few instructions take them to the halves
of a register: see `dsl_kernels.hopper.nibbles`.
"""

from itertools import product
from typing import Any, Final

from dsl_kernels.quantized.formats import E2M1

RUN: Final = 32
# For each pair, the places of its first value's bits. The second's are 16 further, around the word.
_INTEGERS: Final = ((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15))
_FLOATS: Final = ((6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (3, 4, 0, 1))


def places_of(dtype: str) -> tuple[tuple[int, ...], ...]:
    return _FLOATS if dtype == E2M1 else _INTEGERS


def rewoven(values: Any, out: Any, dtype: str, weaves: bool) -> None:
    """Fills `out` with the bytes `values`, woven or else back in order. They may be of any array library."""
    out[...] = 0
    for pair, half, bit in product(range(4), range(2), range(4)):
        byte, place = divmod((places_of(dtype)[pair][bit] + 16 * half) % 32, 8)
        plain, woven = ((..., pair, slice(None)), 4 * half + bit), ((..., byte), place)
        (source, down), (target, up) = (plain, woven) if weaves else (woven, plain)
        _by_run(out)[target] |= (_by_run(values)[source] >> down & 1) << up


def _by_run(array: Any) -> Any:
    return array.reshape(*array.shape[:-1], array.shape[-1] // 16, 4, 4)
