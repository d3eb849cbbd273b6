"""A repeated call as one host step.

When a call comes a second time with the same layouts and options, at any lengths of its arrays, its code runs
once more, on stand-ins. Later calls replay its launches. A call that does anything else is not replayed.
"""

import inspect
import logging
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import partial, wraps
from typing import Any, Final, ParamSpec, TypeVar

from planner import arrays
from planner.arrays import HOST_INDEX, READERS, Unreadable
from planner.arrays.coded import Coded
from planner.arrays.modes import torch_is_watching
from planner.arrays.stand_ins import Noted, Recording, Unrecordable
from planner.model.errors import UnsupportedError
from planner.model.tracing.activation import Activation
from planner.ops.adoption import holds_foreign_inputs, rows_of
from planner.ops.checks import dtype_of
from planner.ops.device_rows import DeviceRows
from planner.ops.rows import Array
from planner.running.products import REPEATS
from planner.running.replays import CALLS_BETWEEN_TRIES, Program, Repeats

logger = logging.getLogger("planner.repeats")

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_OPTIONS: Final = frozenset((str, int, bool))
# What a reader raises for another kind of argument, or a tensor that has no memory or needs a gradient.
_NOT_READABLE: Final = (KeyError, Unreadable, RuntimeError, UnsupportedError)
_MOST_PROGRAMS: Final = 16  # for calls that differ only in their lengths


class _RecordingRows(DeviceRows):
    library: Recording

    def __init__(self, recording: Recording, real: DeviceRows) -> None:
        super().__init__(recording, real.device)
        self._kernels = real._kernels  # The call has just run, so it has loaded all that it launches.

    def launch(self, spec: Any, arguments: tuple[Any, ...]) -> None:
        self.library.launches.append(Noted(self._kernels[spec], arguments, is_packed=True))

    def raise_reported(self) -> None:
        """A report is left for the next call, as an error here would be lost."""

    def cast(self, array: Array, dtype: str) -> Array:
        if dtype_of(array) != dtype:
            raise Unrecordable("a cast")
        return array


def _read(values: Sequence[Any], key: list[Any], addresses: list[int], takes_lists: bool = False) -> None:
    for value in values:
        kind = type(value)
        if value is None:
            key.append(None)
        elif reader := READERS.get(kind):
            layout, address = reader(value)
            key.append(layout)
            addresses.append(address)
        elif kind in _OPTIONS:
            key += kind, value
        elif kind is float:
            key.append(struct.pack("d", value))  # 0.0 equals -0.0, and NaN nothing
        elif kind is Activation:
            key += kind, value.expression
        elif takes_lists and kind in (tuple, list):
            key += kind, len(value)
            _read(value, key, addresses)
        elif isinstance(value, Coded):
            key += value.format, value.dtype
            _read(value.arrays, key, addresses)
        else:
            raise KeyError(kind)


def _kin_of(parts: list[Any]) -> tuple[Repeats, list[int]]:
    """What is known of the call at any lengths, and its own. Only an array's part of a key is a tuple."""
    pattern, lengths = [None, *parts], []
    for at, part in enumerate(pattern):
        if type(part) is tuple and (shape := part[1]):
            lengths.append(shape[0])
            pattern[at] = part[0], shape[1:], part[2:]
    return REPEATS.get(key := tuple(pattern)) or REPEATS.put(key, Repeats()), lengths


def _is_array(value: Any) -> bool:
    return value is not None and type(value) in READERS


def _recorded(function: Callable[..., Any], arguments: Any, keywords: dict[str, Any]) -> Program | None:
    given = list(filter(_is_array, (*arguments, *keywords.values())))
    if not given or (rows := rows_of(given[0])).device == HOST_INDEX:
        return None
    assert isinstance(rows, DeviceRows)
    recording, inputs = Recording(rows.library, rows.device), []
    recording.rows = _RecordingRows(recording, rows)

    def replaced(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(replaced, value))
        if isinstance(value, Coded):
            return value.mapped(replaced)
        if not _is_array(value):
            return value
        if arrays.library_of(value) is not rows.library:
            raise Unrecordable("arrays of two libraries")
        inputs.append(recording.stand_in(value))
        return inputs[-1]

    try:
        positional = list(map(replaced, arguments))  # first, as the addresses come in this order
        returned = function(*positional, **{name: replaced(value) for name, value in keywords.items()})
        return Program(recording, inputs, returned)
    except Exception as error:  # The real call has succeeded, so this is something that stand-ins cannot do.
        logger.debug("%s was not recorded: %s", function.__name__, repr(error))
        return None


def _learn(known: Repeats, parts: list[Any], record: Callable[[], Program | None]) -> None:
    """After an ordinary call. New lengths are recorded ever more rarely while no recording serves another."""
    kin, lengths = _kin_of(parts)
    kin.calls += 1
    if known.calls > 1 or (kin.calls > 1 and kin.calls.bit_count() == 1):
        is_covered, known.replay = kin.fitted(lengths)
        if not is_covered and (program := record()):
            kin.programs = (program, *kin.programs)[:_MOST_PROGRAMS]
            known.replay = kin.fitted(lengths)[1]


def replayed(
    function: Callable[_Parameters, _Result], *, is_public: bool = True
) -> Callable[_Parameters, _Result]:
    """For a function of arrays, numbers and strings that returns a new array, or a list or tuple of them.

    One that is not public is an operator's body, which PyTorch's modes have already dealt with.
    """
    on_anything = holds_foreign_inputs(function) if is_public else function
    # A public call's other lists hold data, such as offsets.
    takes_lists = not is_public or "extras" in inspect.signature(function).parameters

    @wraps(function)
    def call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        if is_public and torch_is_watching(True):
            return on_anything(*arguments, **keywords)
        parts: list[Any] = [function, *keywords]
        addresses: list[int] = []
        try:
            _read((*arguments, *keywords.values()) if keywords else arguments, parts, addresses, takes_lists)
            key: Hashable = tuple(parts)
        except _NOT_READABLE:
            key = None
        if key is None:
            return on_anything(*arguments, **keywords)
        if (known := REPEATS.get(key)) is None:
            kin, lengths = _kin_of(parts)
            known = REPEATS.put(key, Repeats(replay=kin.fitted(lengths)[1]))
            if known.replay:
                kin.calls = 0
        if known.replay and (result := known.replay.run(addresses)) is not None:
            return result
        result = function(*arguments, **keywords)
        known.calls += 1
        if not known.replay and (known.calls == 1 or known.calls % CALLS_BETWEEN_TRIES == 2):
            _learn(known, parts, partial(_recorded, function, arguments, keywords))
        return result

    return call
