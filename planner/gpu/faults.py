"""Bad device data, reported with no wait: a kernel sets a byte of pinned memory, and a later call sees it."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from enum import Enum
from typing import Any, Final

from planner.gpu import driver
from planner.model.errors import InvalidProblemError

_WORD_BYTES: Final = 8
_TRUTH: Final = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("", "0", "false", "no", "off"), False
)


class Kind(Enum):
    """At most eight: each has a byte of the word."""

    BOUNDARIES = "group boundaries (offsets or ends) that decrease or lie outside 0..T"
    SIZES = "group sizes that are negative or do not fit the arrays"
    INDICES = 'embedding indices outside the table, which out_of_range="skip" would allow'
    BAG_OFFSETS = "bag offsets that do not start at 0, decrease or lie outside the indices"
    SEQUENCES = "jagged offsets that decrease, or whose sequences do not fit the call's arrays"
    OVERFLOW = (
        "integer operands whose results do not fit int32, the default type, which out_dtype can replace"
    )


_PLACES: Final = {kind: place for place, kind in enumerate(Kind)}


class Reports:
    """One GPU's. Callers test `word[0]` themselves, which takes a tenth of the time of a Python call."""

    def __init__(self, index: int) -> None:
        self._index = index
        with driver.on_device(index), driver.relaxed_capture():
            # Under unified addressing, kernels reach pinned memory by its host address.
            self._address = int(driver.checked(driver.api().cuMemHostAlloc(_WORD_BYTES, 0)))
        self._bytes = (ctypes.c_char * _WORD_BYTES).from_address(self._address)
        self.word = memoryview(self._bytes).cast("B").cast("q")
        self.word[0] = 0

    def address(self, kind: Kind) -> int:
        """The byte that a kernel sets."""
        return self._address + _PLACES[kind]

    def raise_any(self, stream: int | None = None, culprit: str = "an earlier call") -> None:
        """Waits for `stream` first, or the guilty kernels could set the word again and fail a second call."""
        if not self.word[0]:
            return
        if stream is not None and not driver.is_capturing(stream):
            with driver.on_device(self._index), driver.relaxed_capture():
                driver.synchronize(stream)
        with _lock:
            found = [kind for kind, place in _PLACES.items() if self._bytes[place] != b"\0"]
            for kind in found:
                self._bytes[_PLACES[kind]] = b"\0"
        if found:
            kinds = " and ".join(kind.value for kind in found)
            raise InvalidProblemError(
                f"{culprit} on GPU {self._index} was given {kinds}. They were clipped or skipped, so its "
                "result is wrong; PLANNER_CHECK=1 raises in the guilty call itself"
            )


_lock = threading.Lock()
_reports: dict[int, Reports] = {}


def reports_of(index: int) -> Reports:
    with _lock:
        if index not in _reports:
            _reports[index] = Reports(index)
        return _reports[index]


def address_here(kind: Kind) -> int:
    return reports_of(driver.current_index()).address(kind)


def synchronize() -> None:
    """Wait for every GPU that this library has used, and raise if a kernel has met bad data."""
    for index, reports in list(_reports.items()):
        with driver.on_device(index):
            driver.checked(driver.api().cuCtxSynchronize())
        reports.raise_any()


def checks_requested() -> bool:
    if (given := driver.getenv()(b"PLANNER_CHECK")) is None:
        return False
    text = os.fsdecode(given)
    if (truth := _TRUTH.get(text.strip().lower())) is None:
        raise InvalidProblemError(f"PLANNER_CHECK is {text!r}; set it to 1 or 0")
    return truth


def raising_if_checked(runner: Callable[..., Any], reports: Reports) -> Callable[..., Any]:
    """For a fault that only running can find. The runner's last argument is its stream."""

    def run(*arguments: Any) -> Any:
        waits = checks_requested() and not driver.is_capturing(arguments[-1])
        result = runner(*arguments)
        if waits:
            driver.synchronize(arguments[-1])
            reports.raise_any(None, "this call")
        return result

    return run


@atexit.register
def _say_what_was_never_raised() -> None:
    for index, reports in _reports.items():
        with driver.on_device(index):
            lost = driver.api().cuCtxSynchronize()[0]  # A context that has failed is not ours to report.
        try:
            if not lost:
                reports.raise_any()
        except InvalidProblemError as error:
            print(f"gemm-planner: {error}", file=sys.stderr)


def _forget_in_child() -> None:
    """A forked process does not get the pinned memory, and would die on reading it."""
    for reports in _reports.values():
        reports.word.release()
    _reports.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
