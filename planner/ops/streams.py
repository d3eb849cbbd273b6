"""The `stream=` of a layer, whose own code runs on the library's current stream."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from planner import arrays
from planner.arrays.modes import is_compiling, is_tensor
from planner.gpu import driver
from planner.model.errors import UnsupportedError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def takes_stream(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes the keyword `stream` current for the call, which does not get it: a replay would ignore it."""

    @wraps(function)
    def call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        if (stream := keywords.pop("stream", None)) is None:
            return function(*arguments, **keywords)
        if is_compiling():
            raise UnsupportedError(
                "stream was given under torch.compile, which chooses streams itself; leave it out"
            )
        given = [*arguments, *keywords.values()]
        library, device = _place_of(given, driver.stream_handle(stream))
        with arrays.working_on(library, device, stream):
            result = function(*arguments, **keywords)
        arrays.hold(given, device, stream)
        return result

    return call


def _place_of(values: list[Any], stream: int) -> tuple[arrays.Library, int]:
    """The library and the device that the call will work on. Its own checks refuse a mixture."""
    array = next(filter(arrays.find_library, values), None)
    if array is None:
        if (foreign := next(filter(arrays.is_foreign, values), None)) is None:
            return arrays.NUMPY, arrays.HOST_INDEX
        array = arrays.adopt(foreign, "an argument", stream=stream)
    library = arrays.library_of(array)
    # A tensor that PyTorch is tracing has a device, but no memory to describe.
    return library, array.get_device() if is_tensor(array) else library.describe(array).device
