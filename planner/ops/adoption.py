"""Finds the row primitives for a layer's arguments, and makes those arguments readable by them."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, cast

from dsl_kernels.operands import PARTS
from planner import arrays
from planner.arrays import HOST_INDEX, Library
from planner.arrays.coded import Coded
from planner.arrays.modes import is_tensor
from planner.arrays.stand_ins import Recording
from planner.checking.calls import place
from planner.gpu import driver, lifetimes
from planner.model.errors import InvalidProblemError
from planner.ops.device_rows import DeviceRows
from planner.ops.host_rows import HostRows
from planner.ops.rows import Array, Rows

_Parameters = ParamSpec("_Parameters")


@cache
def _real_rows(library: Library, device: int) -> Rows:
    return (HostRows if device == HOST_INDEX else DeviceRows)(library, device)


def _rows_on(library: Library, device: int) -> Rows:
    return library.rows if type(library) is Recording else _real_rows(library, device)


def rows_of(array: Array) -> Rows:
    library = arrays.library_of(array)
    return _rows_on(library, library.describe(array).device)


def adopt(**given: Array) -> list[Any]:
    """The primitives for these arguments, then each argument as an array that they can read."""
    into = next(filter(None, map(arrays.find_library, given.values())), None)
    first = next(iter(given))
    adopted: list[Any] = []
    for name, array in given.items():
        if name in ("w_in", "w_out") and isinstance(array, Coded):  # The products read it as it is.
            parts = {f"{name}.{part}": x for part, x in zip(PARTS, array.arrays[1:], strict=True)}
            adopt(**{first: adopted[1], name: array.arrays[0]}, **parts)
        elif array is not None or name == first:
            array = arrays.adopt(array, name, into)
            library = arrays.library_of(array, name)
            rows = _rows_on(library, library.describe(array, name).device)
            adopted = adopted or [rows]
            if rows is not adopted[0]:
                raise InvalidProblemError(
                    f"{name} is {_origin(rows)} and {first} {_origin(adopted[0])}; "
                    "give arrays of one library on one device"
                )
        adopted.append(array.resolve_neg() if is_tensor(array) else array)
    adopted[0].raise_reported()
    return adopted


def _origin(rows: Rows) -> str:
    return f"a {rows.library.name} array on {place(rows.device)}"


def holds_foreign_inputs(function: Callable[_Parameters, Array]) -> Callable[_Parameters, Array]:
    """A DLPack producer knows nothing of our stream, and could reuse memory that a kernel still reads."""

    @wraps(function)
    def call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> Array:
        result = function(*arguments, **keywords)
        # torch.compile cannot look for an attribute of a symbolic number.
        given = *arguments, *keywords.values(), *cast(Any, keywords.get("extras") or ())
        others = [v for v in given if not isinstance(v, (int, float))]
        foreign = [
            v
            for v in others
            if not is_tensor(v) and (hasattr(v, "__dlpack__") or hasattr(v, "__cuda_array_interface__"))
        ]
        if foreign and (foreign := list(filter(arrays.is_foreign, foreign))):
            rows = rows_of(result[0] if isinstance(result, tuple) else result)
            if rows.device != HOST_INDEX:
                with driver.on_device(rows.device):
                    lifetimes.keep(foreign, rows.library.current_stream(rows.device))
        return result

    return call
