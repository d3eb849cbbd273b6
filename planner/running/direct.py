"""The path of most calls on a GPU, which need nothing but their addresses. Each 0.1 us here shows."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dsl_kernels.operands import OUT, SLOTS
from planner import arrays
from planner.arrays import Library
from planner.arrays.base import Recogniser
from planner.backends.base import Runner, ShortRunner, shortened
from planner.gpu import driver, faults
from planner.model.layouts import FULL_ALIGNMENT
from planner.running.launches import Launch, NearOut

# shortcut(a, b, out, stream) runs the product and returns True, or does nothing and returns False.
Shortcut = Callable[[Any, Any, Any, Any], bool]


class Setting(NamedTuple):
    """What the number of rows does not change."""

    library: Library
    device: int
    is_only_gpu: bool
    fault_word: Any
    has_offsets: bool
    scratch: int
    record: threading.local
    summary: dict[str, Any]  # for `last_run`
    out_dtype: str
    is_aligned: bool


class Direct:
    """Runs like a `Launch`, and hands a call that needs more to the one that `general(arguments)` makes."""

    __slots__ = ("_general", "_is_short", "_make_general", "near_out", "out_shape", "runner", "setting")

    def __init__(
        self,
        setting: Setting,
        runner: Runner,
        out_shape: Sequence[int],
        near_out: NearOut,
        general: Callable[[tuple[Any, ...]], Launch],
    ) -> None:
        self.setting, self.runner, self.out_shape, self.near_out = setting, runner, out_shape, near_out
        self._make_general = general
        self._general: Launch | None = None
        self._is_short = False  # of memory, once: from then on the general launch watches for that

    @staticmethod
    def of(launch: Launch) -> Direct:
        """For one that `is_direct`."""
        call, out = launch.checked.call, launch.checked.layouts[OUT]
        assert call.library is not None and call.device is not None and out is not None
        candidate, runner, summary = launch.way
        setting = Setting(
            call.library,
            call.device,
            driver.gpu_count() == 1,
            faults.reports_of(call.device).word,
            call.offsets is not None,
            candidate.scratch,
            launch.record,
            summary,
            out.dtype,
            all(layout.alignment == FULL_ALIGNMENT for layout in launch.checked.layouts if layout),
        )
        return Direct(setting, runner, out.shape, launch.near_out, lambda _: launch)

    def general(self, arguments: tuple[Any, ...]) -> Launch:
        if self._general is None:
            self._general = self._make_general(arguments)
        return self._general

    def run(
        self,
        arguments: tuple[Any, ...],
        addresses: list[int],
        alpha: Any,
        beta: Any,
        workspace: Any,
        stream: Any,
    ) -> Any:
        library, device, is_only_gpu, fault_word, has_offsets, size, record, summary, dtype, _ = self.setting
        is_plain = (
            workspace is None
            and not fault_word[0]
            and (is_only_gpu or library.current_device() == device)
            and not (has_offsets and faults.checks_requested())
        )
        out, out_address = arguments[OUT], addresses[OUT]
        for slot, low, high, harmless in self.near_out:
            distance = addresses[slot] - out_address
            if low < distance < high and distance != harmless:
                is_plain = False
        if not is_plain or (size and (stream is not None or (scratch := self._scratch()) is None)):
            return self.general(arguments).run(arguments, addresses, alpha, beta, workspace, stream)

        handle = library.current_stream(device) if stream is None else driver.stream_handle(stream)
        if out is None:
            out = library.empty(self.out_shape, dtype, device, handle)
            addresses[OUT] = library.address(out)
        elif library.mark_written:
            library.mark_written((out,))
        if size:
            with driver.on_device(device):  # Runners with scratch call the driver, which needs a context.
                report = self.runner(*addresses, library.address(scratch), alpha, beta, handle)
        elif type(runner := self.runner) is ShortRunner:
            del addresses[runner.slots : SLOTS]
            report = runner.function(*addresses, 0, alpha, beta, handle)
        else:
            report = runner(*addresses, 0, alpha, beta, handle)
        if stream is not None:
            a, b, _, terms, *others = arguments
            arrays.hold((a, b, out, *terms.values(), *others), device, stream)
        record.last = summary if report is None else {**summary, **report}
        return out

    def _scratch(self) -> Any:
        setting = self.setting
        if not self._is_short:
            try:
                return setting.library.empty((setting.scratch,), "uint8", setting.device)
            except setting.library.out_of_memory:
                self._is_short = True
        return None

    def shortcut(self, a: Any, b: Any, out: Any, alpha: Any, is_one: bool | None) -> Shortcut | None:
        """For a plain product that has just run on these arrays.

        `is_one` says whether a and b start at one address, or is None where that cannot matter.
        """
        library, device, is_only_gpu, fault_word, _, size, record, summary, _, is_aligned = self.setting
        if size or not is_aligned or len(self.near_out) != 2:
            return None
        recognise = library.recogniser(a, b, out)
        if recognise is None:
            return None
        if is_one is not None:
            recognise = _only_if(recognise, is_one)
        (_, a_low, a_high, _), (_, b_low, b_high, _) = self.near_out
        runner, rest = shortened(self.runner, (*[0] * (SLOTS + 2), alpha, 1.0))
        rest = rest[OUT + 1 :]
        current_stream, mark_written = library.current_stream, library.mark_written

        def run(a: Any, b: Any, out: Any, stream: Any) -> bool:
            addresses = recognise(a, b, out)
            if addresses is None or fault_word[0]:
                return False
            a_at, b_at, out_at = addresses
            if (
                (a_at | b_at | out_at) % FULL_ALIGNMENT
                or a_low < a_at - out_at < a_high
                or b_low < b_at - out_at < b_high
                or not (is_only_gpu or library.current_device() == device)
            ):
                return False
            handle = current_stream(device) if stream is None else driver.stream_handle(stream)
            if mark_written:
                mark_written((out,))
            report = runner(*addresses + rest + (handle,))
            if stream is not None:
                arrays.hold((a, b, out), device, stream)
            record.last = summary if report is None else {**summary, **report}
            return True

        return run


def _only_if(recognise: Recogniser, is_one: bool) -> Recogniser:
    def addresses(a: Any, b: Any, out: Any) -> tuple[int, int, int] | None:
        found = recognise(a, b, out)
        return found if found and (found[0] == found[1]) is is_one else None

    return addresses
