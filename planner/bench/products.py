"""Turns a workload into a case: our plan against every peer, on the same data."""

from __future__ import annotations

import functools
from typing import Any

from planner.bench.cases import Case, Contender, Settings, Trial
from planner.bench.checking import Checker
from planner.bench.peers import Peer, peers_of, quack_compile_jobs
from planner.bench.toolkit import Toolkit
from planner.bench.workloads import Workload
from planner.gpu import driver
from planner.gpu.timing import copies_beyond_l2


class Data:
    """A workload's arrays on the device, in enough copies to exceed L2, and contenders that run on them."""

    def __init__(self, toolkit: Toolkit, workload: Workload) -> None:
        count = copies_beyond_l2(workload.input_bytes, driver.facts(toolkit.index).l2_bytes)
        self._toolkit, self._workload = toolkit, workload
        self.copies = [workload.allocate(toolkit) for _ in range(count)]
        self._checker = Checker(toolkit, workload, self.copies[0])

    def _contender(self, peer: Peer, lenient: bool) -> Contender:
        check = functools.partial(self._checker.check, peer.run, lenient) if peer.checked else None
        calls = [functools.partial(peer.run, arrays) for arrays in self.copies]
        return Contender(peer.name, calls, check, peer.variant, graph=not self._workload.may_read_back)

    def contender(self, plan: Any, name: str = "ours", variant: str = "") -> Contender:
        """One of our plans."""
        return self._contender(Peer(name, lambda arrays: plan(**arrays), variant), lenient=False)

    def peers(self) -> list[Contender]:
        return [self._contender(peer, lenient=True) for peer in peers_of(self._toolkit, self._workload)]


def product_case(
    name: str,
    workload: Workload,
    settings: Settings,
    groups: tuple[str, ...] = (),
    flags: tuple[str, ...] = (),
) -> Case:
    """Each of `flags` is a keyword of `plan`, and a peer: our own plan with that keyword set."""
    flags = tuple(filter(settings.keeps_peer, flags))

    def build(toolkit: Toolkit) -> Trial:
        data = Data(toolkit, workload)
        plan = workload.plan(settings.backend, data.copies[0])
        ours = data.contender(plan)
        notes = {
            "plan": f"{plan.backend} {plan.candidate.config}",
            "bytes stated": plan.workspace_size,
            "bytes taken": toolkit.peak_bytes(ours.calls[0]),
        }
        flagged = [
            data.contender(workload.plan("auto", data.copies[0], **{flag: True}), flag) for flag in flags
        ]
        return Trial([ours, *flagged, *data.peers()], notes)

    jobs = quack_compile_jobs(workload) if settings.keeps_peer("quack") else {}
    jobs[f"{settings.backend} {workload}"] = functools.partial(workload.compile, settings.backend)
    for flag in flags:
        jobs[f"{flag} {workload}"] = functools.partial(workload.compile, "auto", **{flag: True})
    precision = workload.precision or "strict"
    return Case(name, build, workload.flops, workload.bytes, workload.dtype, precision, groups, jobs)
