"""A plan's call bound to its arrays: checked once, and then run with little more than a launch."""

from __future__ import annotations

from collections.abc import Callable
from operator import is_
from typing import Any

from dsl_kernels.operands import OUT
from planner import arrays
from planner.arrays import Library, modes
from planner.backends.base import with_arguments
from planner.checking import calls
from planner.checking.calls import Arguments
from planner.model.errors import InvalidProblemError, UnsupportedError
from planner.running.direct import Direct
from planner.running.dispatch import Found

Bound = Callable[[], Any]


def bind(given: Arguments, found: Found, workspace: Any, call: Callable[[], Any]) -> Bound:
    """`found` is what the dispatcher made of `given`, and `call` runs it with all of the plan's checks."""
    launch, adopted, (addresses, alpha, beta) = found
    named = {**_by_name(given), "workspace": workspace}
    held = {
        name: (x, of, of.describe(x, name)) for name, x in named.items() if (of := arrays.find_library(x))
    }
    # What had to be converted, such as a DLPack producer or a list of boundaries, is converted in each call.
    is_as_given = all(map(is_, named.values(), _by_name(adopted).values()))
    out = given.out

    def watcher() -> Callable[[], bool]:
        return _watcher([(x, library) for x, library, _ in held.values()]) if is_as_given else bool

    is_unchanged = watcher()

    def run_checked(_: Arguments) -> Any:
        """Something is not as it was. If that is harmless, as autocast is, it becomes the new normal."""
        nonlocal is_unchanged
        if modes.torch_is_watching(False):
            refuse_unseen(given)
        for name, (array, library, before) in held.items():
            if library.address(array) != before.address or library.describe(array, name) != before:
                raise InvalidProblemError(
                    f"the storage of {name} has moved, or its layout has changed, since the call was bound; "
                    "bind again, or change arrays only by writing into them"
                )
        result = call()
        is_unchanged = watcher()
        return result

    def run() -> Any:
        if is_unchanged():
            result = launch.run(adopted, addresses.copy(), alpha, beta, workspace, None)
        else:
            result = modes.uncompiled(run_checked, given)  # torch.compile skips a frame with no tensor
        return result if out is None else list(out) if isinstance(out, list) else out  # which stays ours

    if not (isinstance(launch, Direct) and is_as_given and out is not None and workspace is None):
        return run
    library, device, is_only_gpu, fault_word, has_offsets, scratch, record, summary, *_ = launch.setting
    distances = ((addresses[slot] - addresses[OUT], *limits) for slot, *limits in launch.near_out)
    if scratch or has_offsets or any(low < at < high and at != safe for at, low, high, safe in distances):  # type: ignore[operator]
        return run
    queue = with_arguments(launch.runner, *addresses, 0, alpha, beta)
    current_stream, current_device = library.current_stream, library.current_device
    mark_written, written = library.mark_written, (out,)

    def run_directly() -> Any:
        """Each 50 ns here shows."""
        if not is_unchanged() or fault_word[0] or not (is_only_gpu or current_device() == device):
            return run()
        if mark_written:
            mark_written(written)
        report = queue(current_stream(device))
        record.last = summary if report is None else {**summary, **report}
        return out

    return run_directly


def refuse_unseen(arguments: tuple[Any, ...]) -> None:
    """A plan is no operator of PyTorch's."""
    if modes.needs_torch(*arguments):
        remedy = "call planner.matmul or planner.grouped_matmul in place of a plan"
        modes.refuse_unseen("this call's result", remedy)
        if modes.flop_counters():
            raise UnsupportedError(f"FlopCounterMode is on, and would not count this call; {remedy}")


def _by_name(arguments: Arguments) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in arguments.named().items():
        if calls.is_sequence(value) and name not in ("offsets", "ends"):
            named |= {f"{name}[{place}]": entry for place, entry in enumerate(value)}
        else:
            named[name] = value
    return named


def _watcher(held: list[tuple[Any, Library]]) -> Callable[[], bool]:
    distinct: dict[Library, dict[int, Any]] = {}
    for array, library in held:
        distinct.setdefault(library, {})[id(array)] = array
    watchers = [library.watcher(tuple(own.values())) for library, own in distinct.items()]
    return watchers[0] if len(watchers) == 1 else lambda: all(watcher() for watcher in watchers)
