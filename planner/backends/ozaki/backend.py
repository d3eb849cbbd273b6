"""The `ozaki` route: when it can run, what it costs and what it promises."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from dsl_kernels import jit
from dsl_kernels.operands import IN_FORMULA
from dsl_kernels.ozaki.constants import MAX_SLICED_DEPTH, Basis, moduli_counts
from dsl_kernels.portable.config import LEAST_CAPABILITY
from planner.backends import cost, mirroring
from planner.backends.base import (
    STRUCTURE,
    Backend,
    Candidate,
    Guarantee,
    Runner,
    native_guarantee,
    refusal_of,
)
from planner.backends.ozaki.blocking import MAGNITUDES, footprint_of, parts_in
from planner.backends.ozaki.job import Job
from planner.backends.ozaki.methods import Magnitudes, method_of, statistics_kernel
from planner.backends.ozaki.options import Ozaki, Scheme, is_automatic, schemes_of
from planner.backends.ozaki.rule import least_normwise
from planner.backends.ozaki.runners import DeviceRunner, host_runner, native_runner
from planner.model.devices import Device
from planner.model.problem import Form, Problem

# Below these the chooser leaves a product alone, whatever the rates: a read-back stalls the caller's stream.
_LEAST_SIDE = 256
_LEAST_FLOPS = 2**30
_READ_BACK_SECONDS = 9e-5
# Checks may take this share of a native product's time, since the data may go native after all.
_CHECK_SHARE = 0.1
# Blocks keep the bits of a call with full scratch, which is worth this much more time than going native.
_MOST_SLOWDOWN = 1.5


class _Detail(NamedTuple):
    job: Job | None  # None where the scratch is so small that every call goes native
    native: Candidate | None


def _usual(schemes: tuple[Scheme, ...]) -> Scheme:
    """The one that well-scaled dense data takes."""
    first = schemes[0]
    count = (16 if first.is_complex else 15) if isinstance(first, Basis) else (9 if first.rounds else 10)
    return min(schemes, key=lambda scheme: abs(scheme.count - count))


def _fixed_bound(scheme: Scheme) -> str:
    if isinstance(scheme, Basis):
        bits = int(10 * (scheme.bits - 0.5 * scheme.is_complex - 0.1)) / 10
        return f"2^-{bits} (1 + 2^-13 sqrt(K)) (|a|_2 |b|_1 + |a|_1 |b|_2) + 3 u (|A||B|)"
    factor = (scheme.count + 1) * (4 if scheme.rounds else 16)
    return f"{factor} K 2^-{scheme.width * scheme.count} max|a| max|b| + 3 u (|A||B|)"


@dataclass(frozen=True)
class OzakiBackend:
    options: Ozaki
    natives: tuple[Backend, ...] = ()  # For the calls that no count can serve, which otherwise raise.

    name = "ozaki"
    operands = IN_FORMULA | STRUCTURE
    reads_offsets_on_host = False

    def refusal(self, problem: Problem, device: Device) -> str | None:
        options, is_complex = self.options, problem.a.dtype == "complex128"
        if problem.a.dtype not in ("float64", "complex128"):
            return f"it emulates float64 and complex128, not {problem.a.dtype}"
        if problem.form is not Form.DENSE:
            return "it runs dense and batched products, not grouped ones"
        if device.is_gpu and device.capability < LEAST_CAPABILITY:
            return "it needs compute capability 8.0 or later"
        if is_complex and options.slices is not None:
            return "the sliced scheme is for float64; give moduli= for complex128"
        if isinstance(options.moduli, int) and options.moduli not in (counts := moduli_counts(is_complex)):
            return f"moduli is {options.moduli}; complex128 takes {counts[0]} to {counts[-1]}"
        if options.slices is not None and problem.k > MAX_SLICED_DEPTH:
            return "the sliced scheme takes K up to 2^29; give moduli= instead"
        # A fixed count scales each row by itself. Beside native routes, the rows would decide which runs.
        if problem.batch_invariant and (self.natives or self._schemes(problem)[1]):
            return "all rows decide an automatic count; batch_invariant takes a fixed one: Ozaki(moduli=16)"
        if not self.natives:
            return None
        if not device.is_gpu:
            return "on the host it is slower than native float64"
        if min(problem.m, problem.n, problem.k) < _LEAST_SIDE or problem.flops < _LEAST_FLOPS:
            return "the product is too small to gain"
        return (
            None
            if self._native(problem, device)
            else "there is no native route for data that it cannot serve"
        )

    def _schemes(self, problem: Problem) -> tuple[tuple[Scheme, ...], bool]:
        """Those that may run, and whether the data chooses among them."""
        schemes = schemes_of(self.options, problem.k, problem.a.dtype == "complex128")
        if problem.precision == "normwise" and (enough := least_normwise(schemes, problem.k)):
            return (enough,), False
        return schemes, is_automatic(self.options)

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        if device.is_gpu and mirroring.is_needed(problem):
            return mirroring.candidates(problem, device, self.estimate)
        schemes, automatic = self._schemes(problem)
        job, usual = Job(problem, device, schemes, automatic), _usual(schemes)
        footprint = footprint_of(usual)
        native = self._native(problem, device) if automatic else None
        if native:
            roomy = Job(problem, replace(device, workspace_limit=None), schemes, automatic)
            job = Job(problem, device, *_worth_trying(roomy, usual, native.seconds))
            if job.seconds(footprint) > _MOST_SLOWDOWN * max(native.seconds, roomy.seconds(footprint)):
                return [
                    replace(native, backend=self, config=repr(self.options), detail=_Detail(None, native))
                ]
        notes = [
            f"predicted for {usual.count} {'moduli' if isinstance(usual, Basis) else 'slices'}"
        ] * automatic
        if device.is_gpu:
            seconds = job.statistics_seconds + automatic * _READ_BACK_SECONDS + job.seconds(footprint)
            seconds += job.terms_seconds
            workspace = max(job.workspace, native.workspace if native else 0)
            block = job.block(footprint)
            if max(map(parts_in, job.whole[1:4], block[1:4])) > 1:
                notes.append(f"works in blocks of {block.m} x {block.n} x {block.k} to limit its scratch")
        else:
            seconds, workspace = cost.roofline_seconds(problem, device, slowdown=2 * footprint.gemms), 0
        guarantee, detail = self._guarantee(problem, usual), _Detail(job, native)
        return [
            Candidate(
                self, problem, device, repr(self.options), seconds, guarantee, workspace, (*notes,), detail
            )
        ]

    def _guarantee(self, problem: Problem, scheme: Scheme) -> Guarantee:
        automatic = self._schemes(problem)[1]
        scale = "(|A||B|)" if automatic else "|a|_2 |b|_2"
        bound = f"(sqrt(K) + 3) u {scale}" if is_automatic(self.options) else _fixed_bound(scheme)
        bound = f"|error| <= {bound}, u = 2^-53, barring underflow"
        if self.natives and automatic:
            bound += f"; where the data goes native, {native_guarantee(problem).bound.split(', u')[0]}"
        return Guarantee("int8", "int32", bound)

    def kernels(self, candidate: Candidate) -> list[jit.Kernel]:
        job, native = candidate.detail
        kernels = native.kernels if native else []
        if job and job.device.is_gpu:
            methods = [method_of(scheme, job.epilogue, job.device) for scheme in job.schemes]
            methods += [Magnitudes(job.is_complex, job.device)] * job.overlaps
            kernels.append(statistics_kernel(job))
            kernels += [kernel for method in methods for kernel in method.kernels(job)]
        return kernels

    def build(self, candidate: Candidate) -> Runner:
        if candidate.mirrors:
            return mirroring.runner(candidate, self.build)
        job, native = candidate.detail
        if job is None:
            return native_runner(native.backend.build(native))
        automatic = self._schemes(candidate.problem)[1]
        if not job.device.is_gpu:
            return host_runner(candidate.problem, job.schemes, automatic)
        return DeviceRunner(job, automatic, native.backend.build(native) if native else None)

    def _native(self, problem: Problem, device: Device) -> Candidate | None:
        able = [backend for backend in self.natives if refusal_of(backend, problem, device) is None]
        candidates = [candidate for backend in able for candidate in backend.estimate(problem, device)]
        return min(candidates, key=lambda candidate: candidate.seconds, default=None)


def _worth_trying(job: Job, usual: Scheme, native_seconds: float) -> tuple[tuple[Scheme, ...], bool]:
    """The schemes that beat a native product, and whether the magnitudes' product is cheap beside it."""
    schemes = tuple(
        scheme
        for scheme in job.schemes
        if scheme.count <= usual.count
        or job.seconds(footprint_of(scheme)) + job.terms_seconds < native_seconds
    )
    checks = job.statistics_seconds + job.seconds(MAGNITUDES) + 2 * _READ_BACK_SECONDS
    return schemes, checks <= _CHECK_SHARE * native_seconds
