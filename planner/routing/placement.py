"""Decides where a call may run: on its arrays' GPU, on the host, or on a GPU that gets a copy of them."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from planner.arrays import HOST_INDEX, NUMPY
from planner.backends import cost
from planner.backends.base import Backend, Candidate, refusal_of
from planner.checking.calls import Options
from planner.checking.validation import Checked, check
from planner.gpu import driver
from planner.model import devices
from planner.model.errors import UnsupportedError
from planner.model.layouts import Layout, turned
from planner.model.problem import Form, Problem
from planner.routing import buckets, chooser
from planner.routing.chooser import Choice

FORKED = "this process was forked after CUDA began; start it with 'spawn' to use the GPU"
_UPLOAD_NOTE = "copies the NumPy arrays to the GPU and the result back"


def uploaded(checked: Checked, options: Options) -> Checked:
    """A call on NumPy arrays as the GPU gets it: aligned, and packed where there were gaps or reversals."""

    def on_gpu(layout: Layout) -> Layout:
        keeps_strides = not layout.has_gaps and layout.span[0] == 0
        return Layout.of(layout.dtype, layout.shape, layout.strides if keeps_strides else None)

    layouts = tuple(layout and on_gpu(layout) for layout in checked.call.layouts)
    if checked.call.own_transpose and (a := layouts[0]):  # One copy serves as both.
        layouts = (a, a._replace(shape=turned(a.shape), strides=turned(a.strides)), *layouts[2:])
    return check(replace(checked.call, layouts=layouts), options)


def choices(
    checked: Checked, options: Options, target: str | None = None, max_sms: int | None = None
) -> Choice:
    """Every way to run the call, on the `target` GPU or else on this machine."""
    call, backends = checked.call, chooser.backends_for(options.backend)
    devices.HOST.limited_to(max_sms)  # a bad value is refused on every machine
    if target is not None:
        return _on_gpu(checked, options, devices.named(target).limited_to(max_sms), backends)
    if call.device not in (None, HOST_INDEX):
        return _on_gpu(checked, options, driver.facts(call.device).limited_to(max_sms), backends)

    host = chooser.choose(checked.problem, devices.HOST, backends)
    absent = _why_no_gpu(checked, options, host)
    if absent is not None:
        return Choice(host.candidates, tuple(_reworded(host, backends, checked, absent)))
    gpu = _on_gpu(checked, options, driver.facts(driver.current_index()).limited_to(max_sms), backends)
    if call.device is None:  # only Specs
        return gpu
    if host.candidates and cost.traffic(checked.problem) > driver.facts(driver.current_index()).memory:
        return Choice(
            host.candidates, tuple(_reworded(host, backends, checked, "the arrays exceed the GPU's memory"))
        )
    candidates = tuple(heapq.merge(host.candidates, gpu.candidates, key=lambda candidate: candidate.seconds))
    able = {candidate.backend.name for candidate in candidates}
    return Choice(candidates, tuple(refusal for refusal in gpu.refusals if refusal[0] not in able))


def _reworded(
    host: Choice, backends: Sequence[Backend], checked: Checked, absent: str
) -> Iterator[tuple[str, str]]:
    """The host's refusals, with `absent` as the reason where a GPU would make a difference."""
    by_name = {backend.name: backend for backend in backends}
    for name, reason in host.refusals:
        problem, gpu = checked.problem, devices.TARGETS["h100"]
        backend = by_name[name]
        regardless = not problem.formats and (
            reason == refusal_of(backend, problem, gpu) or reason == backend.refusal(problem, gpu)
        )
        yield name, reason if regardless else absent


def _why_no_gpu(checked: Checked, options: Options, host: Choice) -> str | None:
    """Why no GPU is considered for a call whose arrays are on none."""
    library = checked.call.library
    if getattr(options.backend, "backend", options.backend) == "host":  # by name, or by its candidate
        return "the host was asked for"
    if library not in (None, NUMPY):
        return "the tensors are on the CPU; move them to a GPU"
    if library and host.candidates and checked.problem.batch_invariant:
        return 'with batch_invariant no size may decide where a call runs; backend="cutlass" takes the GPU'
    # Starting CUDA takes a second, which a small product should not pay.
    if library and host.candidates and host.winner.seconds < cost.transfer_seconds(checked.problem):
        return "sending the arrays to a GPU would take longer than the whole product"
    if driver.is_lost_to_a_fork():
        return FORKED
    if driver.gpu_count() == 0:
        return "this machine has no NVIDIA GPU; target= plans for one without it"
    return None


def _on_gpu(
    checked: Checked, options: Options, device: devices.Device, backends: Sequence[Backend]
) -> Choice:
    if checked.call.library is not NUMPY:
        return tuned_choice(checked.problem, device, backends, options)
    problem = uploaded(checked, options).problem
    choice = tuned_choice(problem, device, backends, options)
    transfer = cost.transfer_seconds(problem)
    slower = (
        replace(c, seconds=c.seconds + transfer, notes=(*c.notes, _UPLOAD_NOTE)) for c in choice.candidates
    )
    return Choice(tuple(slower), choice.refusals)


def winner(checked: Checked, options: Options) -> Candidate:
    """That of `choices`. On a GPU the other candidates are not priced again for each size."""
    index = checked.call.device
    if index is None or index == HOST_INDEX:
        return choices(checked, options).winner
    return winner_on_gpu(checked.problem, index, options)


def winner_on_gpu(problem: Problem, index: int | None, options: Options) -> Candidate:
    return winner_on(driver.facts(index), problem, options)


def winner_on(device: devices.Device, problem: Problem, options: Options) -> Candidate:
    return _winner(problem, device, chooser.backends_for(options.backend), options.backend)


def tuned_choice(
    problem: Problem, device: devices.Device, backends: Sequence[Backend], options: Options
) -> Choice:
    """Led by the winner of the problem's bucket, and then fastest first."""
    choice = chooser.choose(problem, device, _allowed(problem, backends, options.backend))
    if not choice.candidates:
        return choice
    first = _winner(problem, device, backends, options.backend, choice)
    return replace(choice, candidates=(first, *(c for c in choice.candidates if c.label != first.label)))


def _allowed(problem: Problem, backends: Sequence[Backend], backend: Any) -> Sequence[Backend]:
    from planner.backends.cutlass.unpacking import for_quantised
    from planner.backends.gathering import GatherFirst

    allowed = tuple(map(for_quantised, backends)) if problem.formats else backends
    if not problem["index"]:
        return allowed
    return (*allowed, GatherFirst(lambda plain, gpu: _winner(plain, gpu, backends, backend)))


def has_tuning() -> bool:
    """Whether any winner may be stored."""
    from planner.routing import records  # too slow for `import planner`

    with suppress(OSError):
        return records.directory().is_dir()
    return False


def tuned_for(problem: Problem, device: devices.Device, backend: Any) -> Any:
    """The timing of the stored winner, if there is one."""
    from planner.routing import records  # too slow for `import planner`

    record = records.recalled(problem, device, backend)
    return record.timings[0] if record else None


def _winner(
    problem: Problem,
    device: devices.Device,
    backends: Sequence[Backend],
    backend: Any,
    exact: Choice | None = None,
) -> Candidate:
    """`exact` is the choice for the problem itself, if that is at hand."""
    from planner.routing import records  # too slow for `import planner`

    tuned = tuned_for(problem, device, backend)
    if problem.form is Form.LIST:
        at_edge = buckets.evened(problem)
    elif problem.triangle or problem.symmetric or problem.is_padded:  # More rows would change its shape.
        at_edge = problem
    else:
        extent = getattr(problem, buckets.axis_of(problem.form))
        edge = (buckets.fine_edge if tuned else buckets.edge)(extent, problem.form)
        at_edge = buckets.with_extent(problem, edge)
    if first := winner_at_edge(at_edge, device, tuple(backends), backend, tuned):  # type: ignore[arg-type]
        with suppress(UnsupportedError):
            return replace(chooser.resized(first, problem), measured=first.measured)
    exact = exact or chooser.choose(problem, device, _allowed(problem, backends, backend))
    return records.led_by(exact, tuned).winner


@lru_cache(maxsize=4096)
def winner_at_edge(
    problem: Problem,
    device: devices.Device,
    backends: tuple[Backend, ...],
    backend: Any,
    tuned: Any,
) -> Candidate | None:
    from planner.routing import records

    allowed = _allowed(problem, backends, backend)
    choice = records.led_by(chooser.choose(problem, device, allowed, briefly=True), tuned)
    return choice.winner if choice.candidates else None


def device_for(checked: Checked, planned: devices.Device, max_sms: int | None) -> devices.Device:
    """The device on which a plan for `planned` runs this call."""
    index = checked.call.device
    assert index is not None
    if not planned.is_gpu:
        if index != HOST_INDEX:
            raise UnsupportedError(f"the plan is for the host, and the arrays are on GPU {index}; plan again")
        return planned
    if index == HOST_INDEX:
        if checked.call.library is NUMPY and driver.is_lost_to_a_fork():
            return planned  # Its launch turns to the host, or raises.
        if driver.gpu_count() == 0:
            raise UnsupportedError(
                f"the plan is for {planned.name}, and this machine has no NVIDIA GPU; plan without target="
            )
        if checked.call.library is not NUMPY:
            raise UnsupportedError(f"the plan is for {planned.name}; move the CPU tensors to it")
        index = driver.current_index()
    actual = driver.facts(index)
    if actual.capability != planned.capability or planned.name not in actual.name:
        raise UnsupportedError(
            f"the plan is for {planned.name}, and GPU {index} is {actual.name}; plan again"
        )
    return actual.limited_to(max_sms)
