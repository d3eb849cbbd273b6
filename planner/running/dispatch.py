"""The path of every call: read each array once, look the launch up by what was read, and run it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from operator import attrgetter, getitem, is_not
from typing import Any

from dsl_kernels.operands import (
    BETA,
    EXTRAS,
    FACTORS,
    MAY_BE_NUMBERS,
    OUT,
    RARE,
    SLOT,
    SLOTS,
    A,
    B,
)
from planner import arrays
from planner.arrays import HOST_INDEX, READERS, Unreadable
from planner.arrays.stand_ins import Noted, Recording, StandIn, Unrecordable
from planner.backends.base import Candidate
from planner.checking import aliasing, calls
from planner.checking.calls import FORMATS, Arguments, Options
from planner.checking.validation import Checked, check, check_options
from planner.gpu import driver, lifetimes
from planner.model.errors import InvalidProblemError
from planner.model.layouts import turned
from planner.routing import chooser
from planner.running.bounded import Bounded
from planner.running.direct import Direct, Shortcut
from planner.running.launches import Launch
from planner.running.lists import Lists, read_list
from planner.running.prepared import Prepared
from planner.running.resizing import MAY_BE_SYMMETRIC, STANDS_IN, Resizer, pattern_of
from planner.running.uploads import UploadingLaunch

# A dispatcher keeps this many launches, for this many products in all, which take about 3 kB each.
MAX_LAUNCHES = 1024
MAX_MEMBERS = 2**14
_CALLS_BETWEEN_SHORTCUTS = 256  # Making one costs a few calls, which is wasted if shapes alternate.

# A reader fails with one of these on a type that it has not seen, or on an array with no plain memory.
_NOT_READABLE = (KeyError, Unreadable, RuntimeError)
_NO_PRODUCTS = "a is an empty list; a plan is for at least one product"


_Reading = tuple[Any, list[int], Any, Any]  # a key, and the addresses, alpha and beta for its launch
# A launch, the arguments as arrays, and their addresses, alpha and beta.
Found = tuple[Direct | Launch | UploadingLaunch, Arguments, list[Any]]
_ABSENT = (0,) * (SLOTS - OUT)  # the addresses after the result's, those of the boundaries included


def _read(arguments: tuple[Any, ...], readers: dict[type, Any] = READERS) -> _Reading:
    a, b, out, terms, beta, offsets, ends = arguments
    a_key, a_at = readers[type(a)](a)
    b_key, b_at = readers[type(b)](b)
    out_key, out_at = readers[type(out)](out)
    key: tuple[Any, ...] = (a_key, b_key, out_key)
    if a_at == b_at and _are_turned(a_key, b_key):
        key += (MAY_BE_SYMMETRIC,)
    addresses = [a_at, b_at, out_at, *_ABSENT]
    alpha: Any = 1.0
    for name, value in terms.items():
        if value is None:
            continue
        if type(value) is float and name in FACTORS:
            alpha *= value
        elif (
            type(value) not in readers and name in FACTORS and (number := calls.as_number(value)) is not None
        ):
            alpha *= number
            key += (type(number),)
        elif type(value) not in readers and name in EXTRAS and calls.as_number(value) is not None:
            addresses[SLOT[name]] = calls.extra_address(name, value)
            key += (name,)
        else:
            term_key, addresses[SLOT[name]] = readers[type(value)](value)
            key += (name, term_key)
    if offsets is not None:
        bounds_key, addresses[SLOTS] = readers[type(offsets)](offsets)
        key += ("offsets", bounds_key)
    if ends is not None:
        bounds_key, addresses[SLOTS] = readers[type(ends)](ends)
        key += ("ends", bounds_key)
    if type(beta) is not float:
        if (number := calls.as_number(beta)) is None:
            beta_key, addresses[BETA] = readers[type(beta)](beta)
            key += ("beta", beta_key)
        beta = 1.0 if number is None else number
        key += (type(beta),)
    if alpha != 1.0 or beta != 1.0:
        key += (alpha == 1.0, alpha == 0.0, beta == 1.0, beta == 0.0)
    return key, addresses, alpha, beta


def _are_turned(a_key: Any, b_key: Any) -> bool:
    """Whether the shapes are those of an array and its transpose."""
    return bool(a_key and b_key) and a_key[1] == turned(b_key[1])


def _read_any(arguments: Arguments, is_list: bool, readers: dict[type, Any] = READERS) -> _Reading:
    """Lists too, and calls with quantised operands that have been unpacked."""
    if FORMATS not in (terms := arguments.terms):
        return read_list(arguments) if is_list else _read(arguments, readers)
    usual, rare = terms.copy(), [0] * len(RARE)
    parts: Any = FORMATS, usual.pop(FORMATS)
    for at, name in enumerate(RARE):
        if (part := usual.pop(name, None)) is not None:
            part_key, rare[at] = readers[type(part)](part)
            parts += name, part_key
    key, addresses, alpha, beta = _read((*arguments[: OUT + 1], usual, *arguments[OUT + 2 :]), readers)
    addresses[SLOTS:SLOTS] = rare
    return key + parts, addresses, alpha, beta


class Dispatcher:
    """Runs calls that share their options. `select` picks the candidate for each new signature."""

    def __init__(
        self,
        options: Options,
        select: Callable[[Checked], Candidate],
        promised_workspace: int | None = None,
        offsets_dtype: str = "int64",
        any_rows: bool = True,
    ) -> None:
        self.record = threading.local()  # `last` is what this thread's last call did
        self.launches: Bounded[Direct | Launch | UploadingLaunch] = Bounded(MAX_LAUNCHES, MAX_MEMBERS)
        self._options, self._select = options, select
        self._promised_workspace = promised_workspace
        self._offsets_dtype = offsets_dtype
        self._shortcut: Shortcut | None = None
        self._plain_calls = 0
        self._resizer = Resizer(options, select, self._bind, promised_workspace is None) if any_rows else None
        self._lists = Lists(options, self.record) if promised_workspace is None else None

    def run(self, arguments: tuple[Any, ...], workspace: Any, stream: Any) -> Any:
        """`arguments` are the fields of Arguments, in a plain tuple because that is quicker to make."""
        try:
            key, addresses, alpha, beta = _read(arguments)
        except _NOT_READABLE:
            pass
        else:
            if launch := self.launches.get(key) or self._resized(key, stream is None):
                return launch.run(arguments, addresses, alpha, beta, workspace, stream)
        return self._run_unusual(Arguments._make(arguments), workspace, stream)

    def run_plain(self, arguments: tuple[Any, ...], stream: Any) -> Any:
        """For a, b and out alone. A loop over arrays that are alike recognises them without reading each."""
        if shortcut := self._shortcut:
            if shortcut(arguments[A], arguments[B], arguments[OUT], stream):
                return arguments[OUT]
            self._shortcut = None
        result = self.run(arguments, None, stream)
        self._plain_calls += 1
        if self._plain_calls % _CALLS_BETWEEN_SHORTCUTS == 2:
            self._shortcut = self.shortcut(arguments)
        return result

    def _resized(self, key: Hashable, may_stand_in: bool = False) -> Direct | None:
        if self._resizer and (pattern := pattern_of(key, self._options.grouped)):
            if direct := self._resizer.direct(pattern, self._general, may_stand_in):
                if STANDS_IN not in direct.setting.summary:
                    self.launches.put(key, direct)
                return direct
        return None

    def _general(self, arguments: tuple[Any, ...]) -> Any:
        checked = check(calls.describe(Arguments._make(arguments), self._options), self._options)
        return self._bind(checked, self._select(checked))

    def shortcut(self, arguments: tuple[Any, ...]) -> Shortcut | None:
        """For more calls like this one, which has run, and had no array but a, b and out."""
        try:
            key, _, alpha, _ = _read(arguments)
        except _NOT_READABLE:
            return None
        launch = None if EXTRAS[0] in arguments[OUT + 1] else self.launches.get(key)
        if not isinstance(launch, Direct):
            return None
        is_one = MAY_BE_SYMMETRIC in key if _are_turned(*key[:2]) else None
        return launch.shortcut(arguments[A], arguments[B], arguments[OUT], alpha, is_one)

    def _run_unusual(self, given: Arguments, workspace: Any, stream: Any) -> Any:
        """A list, a new signature, or arguments that must first become arrays."""
        is_list = calls.is_list_call(given, self._options)
        given = given if is_list else given.unpacked()
        if type(given.a) is StandIn:
            return self._note(given, given.a.library)
        if FORMATS in given.terms:  # As in `run`.
            try:
                key, *reading = _read_any(given, False)
            except _NOT_READABLE:
                pass
            else:
                if launch := self.launches.get(key) or self._resized(key, stream is None):
                    return launch.run(given, *reading, workspace, stream)  # type: ignore[call-arg]
        if is_list and not given.a:
            if self._promised_workspace is not None:  # which only a plan has
                raise InvalidProblemError(_NO_PRODUCTS)
            _check_empty_list(given, self._options, stream)
            return []
        if is_list and self._lists and (results := self._lists.run(given, stream)):
            return results
        given = calls.with_host_scales_as_numbers(given, is_list)
        try:
            key, *reading = _read_any(given, is_list)
        except _NOT_READABLE:
            pass
        else:
            return self._launch_for(key, given).run(given, *reading, workspace, stream)  # type: ignore[call-arg]

        handle = None if stream is None else driver.stream_handle(stream)
        launch, arguments, reading = self.find(given, handle)
        a, b = (operand.store if isinstance(operand, Prepared) else None for operand in given[:2])
        if a is not None or b is not None:
            if not isinstance(launch, Direct):
                launch = launch.with_prepared(a, b)
            elif hasattr(launch.runner, "with_prepared"):
                launch = launch.general(arguments).with_prepared(a, b)
        result = launch.run(arguments, *reading, workspace, stream)  # type: ignore[call-arg]
        _keep_foreign(given, arguments, is_list, handle)
        return _written_back(result, given.out, is_list)

    def _note(self, given: Arguments, recording: Recording) -> StandIn:
        """Adds to a recording the very launch that real arrays of any length would have."""
        key, addresses, alpha, beta = _read_any(given, False, {**READERS, StandIn: recording.read})
        trace, direct = recording.trace, recording.trace.call(self._lasting, key)
        if not direct or (given.out is not None and "index" not in given.terms):  # a layer's own
            raise Unrecordable("a product that needs more than its addresses")
        shape, size, runner = (
            trace.call(attrgetter(name), direct) for name in ("out_shape", "setting.scratch", "runner")
        )
        length, *others = (trace.call(getitem, shape, axis) for axis in range(len(shape.value)))
        if (out := given.out) is None:
            out = recording.empty(
                (length, *map(int, others)), direct.value.setting.out_dtype, recording.device
            )
        scratch = recording.empty((size,), "uint8", recording.device)
        addresses[OUT] = out.address
        recording.launches.append(Noted(runner, (*addresses, scratch.address, alpha, beta)))
        return out

    def _lasting(self, key: Hashable) -> Direct | None:
        launch = self.launches.get(key) or self._resized(key, True)
        return launch if isinstance(launch, Direct) and STANDS_IN not in launch.setting.summary else None

    def find(self, given: Arguments, handle: int | None) -> Found:
        """A call's launch, which does not run. Foreign arrays are made ready on the stream `handle`."""
        is_list = calls.is_list_call(given, self._options)
        if is_list and not given.a:
            raise InvalidProblemError(_NO_PRODUCTS)
        arguments = calls.adopt(given, is_list, handle, self._offsets_dtype)
        outs = list(calls.flattened([given.out], is_list))
        if any(map(is_not, outs, calls.flattened([arguments.out], is_list))):
            aliasing.check_irregular_results(outs)
        try:
            key, *reading = _read_any(arguments, is_list)
        except _NOT_READABLE:
            calls.describe(arguments, self._options)  # says which argument is at fault
            raise
        return self._launch_for(key, arguments), arguments, reading

    def _launch_for(self, key: Hashable, arguments: Arguments) -> Direct | Launch | UploadingLaunch:
        is_list = calls.is_list_call(arguments, self._options)
        if launch := self.launches.get(key) or (not is_list and self._resized(key)):
            return launch
        bound = self._general(arguments)
        if not (isinstance(bound, Launch) and bound.is_direct):
            return self.launches.put(key, bound, len(arguments.a) if is_list else 1)
        if self._resizer and (pattern := pattern_of(key, self._options.grouped)):
            self._resizer.learn(pattern, bound.checked)
        return self.launches.put(key, Direct.of(bound))

    def _bind(self, checked: Checked, candidate: Candidate) -> Launch | UploadingLaunch:
        library, index = checked.call.library, checked.call.device
        assert library is not None and index is not None
        promised = candidate.scratch if self._promised_workspace is None else self._promised_workspace
        if checked.needs_backend and any(scalars.zero_alpha for scalars in checked.call.scalars):
            candidate = chooser.without_zero_products(candidate)
        if index == HOST_INDEX and candidate.device.is_gpu and checked.needs_backend:
            return UploadingLaunch(checked, self._options, candidate, self.record, promised)
        return Launch(checked, self._options, candidate, library, index, self.record, promised)


def _check_empty_list(arguments: Arguments, options: Options, stream: Any) -> None:
    """There is nothing to run, but what would be wrong beside any product is wrong here too."""
    calls.members_of(arguments)
    check_options(options)
    chooser.backends_for(options.backend)
    if stream is not None:
        driver.stream_handle(stream)
    for name, value in {**arguments.terms, "beta": arguments.beta}.items():
        is_number = name in MAY_BE_NUMBERS and calls.as_number(value) is not None
        if not (value is None or is_number or calls.is_sequence(value)):
            arrays.library_of(arrays.adopt(value, name), name)


def _keep_foreign(given: Arguments, adopted: Arguments, is_list: bool, stream: int | None) -> None:
    """Another library does not know our stream, and would reuse a dropped array while a kernel reads it."""
    pairs = zip(*(calls.flattened(each.named().values(), is_list) for each in (given, adopted)), strict=True)
    for producer, view in pairs:
        if isinstance(producer, Prepared):
            producer.keep_for(stream)
        elif arrays.is_foreign(producer):
            library = arrays.library_of(view)
            if (index := library.describe(view).device) != HOST_INDEX:
                with driver.on_device(index):
                    lifetimes.keep(view, library.current_stream(index) if stream is None else stream)


def _written_back(result: Any, out: Any, is_list: bool) -> Any:
    """The result, copied into an `out` that `adopt` had to replace."""
    if out is None:
        return result
    if is_list:
        return [_written_back(*pair, is_list=False) for pair in zip(result, out, strict=True)]
    if result is not out:
        out[...] = result
    return out
