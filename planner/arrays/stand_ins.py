"""Arrays without memory, on which a call's code runs to be recorded.

They can be described, viewed and zeroed, and anything else fails. Their addresses lie beyond 64 bits, so no
other number is taken for one, and no kernel can be launched on one. The length of each of the call's arrays
is a symbol, so that one recording serves other lengths.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from types import SimpleNamespace
from typing import Any, Final, NamedTuple, NoReturn

from dsl_kernels.elements import ITEMSIZE
from planner.arrays.base import Description, Library
from planner.gpu import driver
from planner.model.layouts import FULL_ALIGNMENT, contiguous_strides
from planner.model.symbols import Trace, example

_SPACING: Final = 1 << 80


class Unrecordable(Exception):
    """The call does something that a replay would not repeat."""


class Noted(NamedTuple):
    """A launch: `function(*arguments, stream)`, or if `is_packed`, `function(arguments, stream)`."""

    function: Any  # or a symbol for one
    arguments: tuple[Any, ...]
    is_packed: bool = False


def located(value: Any) -> tuple[int, Any] | None:
    """The number of the block that an address lies in, and its distance from the block's start."""
    if type(address := example(value)) is not int or address < _SPACING // 2:
        return None
    block = (address - _SPACING // 2) // _SPACING
    return block, value - (block + 1) * _SPACING


class StandIn:
    def __init__(self, library: Recording, description: Description) -> None:
        self.library, self.description = library, description
        self.dtype, self.shape, self.strides, _, self.address = description
        self.ndim, self.size = len(self.shape), prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def flags(self) -> Any:
        return SimpleNamespace(c_contiguous=self.description.layout.is_contiguous)

    def _view(self, shape: Sequence[int], strides: Sequence[int]) -> StandIn:
        return StandIn(self.library, self.description._replace(shape=tuple(shape), strides=tuple(strides)))

    @property
    def T(self) -> StandIn:
        return self._view(self.shape[::-1], self.strides[::-1])

    @property
    def mT(self) -> StandIn:
        return self._view(*((*axes[:-2], axes[-1], axes[-2]) for axes in (self.shape, self.strides)))

    def swapaxes(self, *axes: int) -> StandIn:
        if sorted(axes) != [-2, -1]:
            raise Unrecordable("a transpose of other axes than the last two")
        return self.mT

    def reshape(self, *given: Any) -> StandIn:
        wanted = given[0] if isinstance(given[0], tuple) else given
        shape = [self.size // -prod(wanted) if extent == -1 else extent for extent in wanted]
        if not self.flags.c_contiguous:
            raise Unrecordable("a reshape that may copy")
        return self._view(shape, contiguous_strides(shape))

    def __getitem__(self, index: Any) -> StandIn:
        if index not in (None, (slice(None), None)):
            raise Unrecordable("an index that does more than add an axis")
        at, shape, strides = 0 if index is None else 1, list(self.shape), list(self.strides)
        step = shape[at] * strides[at] if at < self.ndim else 1
        strides.insert(at, 0 if self.library.name == "CuPy" else step)  # as in the real array's key
        shape.insert(at, 1)
        return self._view(shape, strides)

    def __setitem__(self, index: Any, value: Any) -> None:
        if index is not ... or type(value) is not int or value or not self.flags.c_contiguous:
            raise Unrecordable("the library's own copy")
        if self.size:
            self.library.launches.append(Noted(driver.zero, (self.address, self.size * ITEMSIZE[self.dtype])))


class Recording(Library):
    """The library of one call's stand-ins. Its blocks are the call's arrays, and then what it allocates."""

    rows: Any  # the row primitives, which note their launches here

    def __init__(self, real: Library, device: int) -> None:
        self.real, self.device, self.name = real, device, real.name
        self.current_stream, self.current_device = real.current_stream, real.current_device
        self.sizes: list[int] = []  # of the blocks, in bytes
        self.launches: list[Noted] = []
        self.trace = Trace()

    def _block(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.sizes) * _SPACING

    def stand_in(self, array: Any) -> StandIn:
        """Its block starts at the last aligned address, so that the stand-in has the array's alignment."""
        given = self.real.describe(array)
        shape: Any = (*map(self.trace.parameter, given.shape[:1]), *given.shape[1:])
        if given.device != self.device or 0 in shape or self.real.is_lazy(array):
            raise Unrecordable("an array that is elsewhere, empty or lazy")
        address = self._block(0) + given.address % FULL_ALIGNMENT
        return StandIn(self, given._replace(shape=shape, address=address))

    def empty(self, shape: Sequence[Any], dtype: str, device: int, stream: int | None = None) -> StandIn:
        size = prod(shape) * ITEMSIZE[dtype]
        strides, address = contiguous_strides(shape), self._block(size) if size else 0
        return StandIn(self, Description(dtype, tuple(shape), strides, device, address))

    @staticmethod
    def read(array: Any) -> tuple[Hashable, int]:
        return array.library.real.key_of(array.description), array.address

    def describe(self, array: Any, argument: str = "an array") -> Description:
        return array.description

    def address(self, array: Any) -> int:
        return array.address

    def from_dlpack(self, producer: Any) -> NoReturn:
        raise Unrecordable("an array of another library")

    def to_numpy(self, array: Any) -> NoReturn:
        raise Unrecordable("a read-back")
