"""The protocol that every backend follows: refuse or estimate, then build."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from math import gcd
from typing import TYPE_CHECKING, Any, Final, Protocol

from dsl_kernels.elements import ELEMENTS
from dsl_kernels.operands import ARRAYS_OF, SLOTS
from dsl_kernels.quantized.formats import CODES, POWER_OF_TWO
from planner.model.devices import Device
from planner.model.integers import round_up
from planner.model.layouts import Layout
from planner.model.problem import Form, Operand, Problem
from schedulers.stairs import OPPOSITE

if TYPE_CHECKING:
    from dsl_kernels import jit

WORKSPACE_ALIGNMENT: Final = 256  # bytes; backends also keep it between the pieces of their scratch
NAME_A_TYPE: Final = 'give out_dtype="float64" for the true values, or "int32" to saturate'
# In a backend's `operands`, these say that it heeds the problem's fields of those names.
STRUCTURE: Final = frozenset({"triangle", "conjugated"})

# runner(*addresses, offsets, workspace, alpha, beta, stream), by position, with an address for each operand.
#
# The RARE operands have one only in a problem with `formats`.
# An address is 0 for what is absent; alpha and beta are numbers; stream is a raw handle. For a list, the
# operands' addresses, alpha and beta are tuples with one entry for each member.
# The plan sees to it that the device is current, the result is not empty, there is at least one group, the
# workspace is aligned (it holds garbage), and `out` overlaps no input, except that `c` may be
# exactly `out`. K may be 0. A runner may be called from several threads at once, and in a capture.
# What it returns, unless None, is added to the plan's `last_run`: a dict of facts about this one call.
Runner = Callable[..., "dict[str, Any] | None"]


class ShortRunner:
    """A runner whose `function` takes only the first `slots` addresses. A hurried caller calls that."""

    __slots__ = ("function", "slots")

    def __init__(self, function: Runner, slots: int) -> None:
        self.function, self.slots = function, slots

    def __call__(self, *arguments: Any) -> dict[str, Any] | None:
        return self.function(*arguments[: self.slots], *arguments[SLOTS:])


def shortened(runner: Runner, arguments: Sequence[Any]) -> tuple[Runner, tuple[Any, ...]]:
    """`arguments` may stop anywhere after the addresses."""
    if type(runner) is ShortRunner:
        return runner.function, (*arguments[: runner.slots], *arguments[SLOTS:])
    return runner, tuple(arguments)


def with_arguments(runner: Runner, *arguments: Any) -> Runner:
    """`partial`, for a call that will be made many times."""
    runner, arguments = shortened(runner, arguments)
    return partial(runner, *arguments)


@dataclass(frozen=True, slots=True)
class Guarantee:
    """How a route multiplies and sums, and the bound on each element's error before the epilogue."""

    multiply: str
    accumulate: str
    bound: str

    def __str__(self) -> str:
        return f"multiplies in {self.multiply}, sums in {self.accumulate}; {self.bound}"


def native_guarantee(problem: Problem, accumulate: str | None = None) -> Guarantee:
    """The guarantee of an ordinary product that sums in `accumulate` (by default, the narrowest allowed)."""
    accumulate = accumulate or problem.accumulator
    multiply = (
        accumulate if problem.formats else " x ".join(dict.fromkeys((problem.a.dtype, problem.b.dtype)))
    )
    if problem.accumulator == "int32":
        return Guarantee(multiply, accumulate, "exact")
    if problem.precision == "tf32":
        return Guarantee("tf32", accumulate, "|error| <= (2^-9 + K u) (|A||B|), u = 2^-23")
    # Tensor cores truncate their float32 sums, which doubles the unit roundoff.
    unit = "2^-53" if problem.accumulator in ("float64", "complex128") else "2^-23"
    terms = "2 (K + 2)" if problem.accumulator.startswith("complex") else "K"
    return Guarantee(multiply, accumulate, f"|error| <= {terms} u (|A||B|), u = {unit}")


def with_expansion(guarantee: Guarantee, problem: Problem, dtype: str) -> Guarantee:
    """That of a product whose quantised operands are first worked out, and rounded to `dtype`."""

    def is_rounded(name: str) -> bool:
        if (format := problem.format_of(name)) is None:
            return False
        scale_digits = 0 if format.scale_dtype == POWER_OF_TWO else ELEMENTS[format.scale_dtype].digits
        has_more = (
            format.zero_point or format.tensor_scale != 1 or any(problem[x] for x in ARRAYS_OF[name][2:])
        )
        return bool(has_more) or CODES[format.dtype].digits + scale_digits > ELEMENTS[dtype].digits

    if not (rounded := sum(map(is_rounded, "ab"))):
        return guarantee
    # Each step of an element's formula rounds, as does a number that stands for an array.
    share = {"bfloat16": "(2^-8 + 2^-21)", "float32": f"2^{rounded - 22}", "float64": "2^-50"}[dtype]
    return replace(guarantee, bound=f"{guarantee.bound}, plus {share} (|A||B|) from expanding")


@dataclass(frozen=True, slots=True)
class Candidate:
    """One way to run one problem on one device."""

    backend: Backend
    problem: Problem
    device: Device
    config: str  # a label that is the same for other sizes and in other processes
    seconds: float
    guarantee: Guarantee
    workspace: int = 0  # bytes
    notes: tuple[str, ...] = ()  # what explain() should say, such as copies
    detail: Any = field(default=None, compare=False)  # whatever the backend wants back in build()
    measured: float | None = None  # seconds, on a problem of about this size, if tuning picked it
    margin: float = 0  # the share of its time that another must be predicted to save
    mirrors: bool = False  # `detail` is for one triangle: see `mirroring`

    @property
    def label(self) -> tuple[str, str]:
        return self.backend.name, self.config

    @property
    def uploads_offsets(self) -> bool:
        offsets, wanted_on_gpu = self.problem.offsets, not self.backend.reads_offsets_on_host
        return offsets is not None and offsets.on_host and self.device.is_gpu and wanted_on_gpu

    @property
    def scratch(self) -> int:
        """The backend's workspace and, after it, the boundaries that the plan sends from the host."""
        if self.uploads_offsets and (offsets := self.problem.offsets):
            entries = self.problem.groups * offsets.sizes or self.problem.groups + 1
            return round_up(self.workspace, WORKSPACE_ALIGNMENT) + 4 * entries
        return self.workspace

    @property
    def kernels(self) -> list[jit.Kernel]:
        return self.backend.kernels(self)


class Backend(Protocol):
    """`refusal` and `estimate` are pure, and import neither CuPy nor the DSL."""

    @property
    def name(self) -> str: ...

    @property
    def operands(self) -> frozenset[str]:
        """Those that it applies. `refusal_of` refuses a problem with any other."""

    @property
    def reads_offsets_on_host(self) -> bool:
        """Whether its runners take the host address of host offsets. Otherwise the plan uploads them."""

    def refusal(self, problem: Problem, device: Device) -> str | None:
        """Why it cannot run the problem, or None if it can. `batch_invariant` is its to keep or refuse."""

    def estimate(self, problem: Problem, device: Device) -> list[Candidate]:
        """Its candidates, at least one, for a problem that it did not refuse.

        When a plan meets another T, alignment or kind of scalar, it asks again and takes the candidate with
        its own label, or failing that the fastest. So for ragged rows the labels must not depend on T.

        A backend may have two shortcuts for another extent of the rows, or of a ragged axis. Each may give
        None. `resize(candidate, problem)` gives the candidate with the same label.
        `resizer(candidate, steps)` gives a function from any smaller extent, above 1, to a runner with the
        same scratch and bits; the batch stride of each operand in `steps` is its step times the extent.
        For a list, `list_resizer(candidate)` gives a runner that first takes each member's rows, from 1 to
        the candidate's. The rows of each `a` and `out` are contiguous.

        For `Plan.candidates` it may have `labelled(config, problem, device)`, which also finds those that
        it would not offer at these sizes, and `kernel_of(candidate)`: the family, tile and schedule.
        """

    def kernels(self, candidate: Candidate) -> list[jit.Kernel]:
        """Those of the DSL that the candidate may launch."""

    def build(self, candidate: Candidate) -> Runner:
        """Compile if need be, and load. The device is current; a capture may be under way."""


def refusal_of(backend: Backend, problem: Problem, device: Device) -> str | None:
    needed = (*problem.present, *(name for name in sorted(STRUCTURE) if getattr(problem, name)))
    if unknown := [name for name in needed if name not in backend.operands]:
        return f"it does not take {unknown[0]}"
    is_plain_sum = problem.form is Form.DENSE and not problem.scaled
    if device.is_gpu and problem.must_fit and problem.is_too_deep and is_plain_sum:
        return f"a sum of {problem.k} terms could overflow int32, the default type; {NAME_A_TYPE}"
    return backend.refusal(problem, device)


def innermost_batch(problem: Problem) -> Problem:
    """The problem with one batch axis that `over_outer_batches` runs again and again."""
    if len(problem.batch) == 1:
        return problem

    def inner(operand: Operand) -> Operand:
        steps = (stride * operand.itemsize for stride in operand.strides[:-3])
        return Operand(operand.dtype, operand.strides[-3:], gcd(operand.alignment, *steps))

    return problem.mapped(inner, batch=problem.batch[-1:])


def sized_groups(problem: Problem, address: int) -> Iterator[tuple[int, int, int, int, int]]:
    """From sizes on the host: the number, first row, m, n and k of each group that has a result."""
    assert problem.offsets
    table, first = Layout.of("int32", (problem.groups, problem.offsets.sizes)).view(address), 0
    for group, (m, *others) in enumerate(table.tolist()):
        n, k = others or (problem.n, problem.k)
        if m and n:
            yield group, first, m, n, min(k, problem.k)
        if problem.form is Form.RAGGED_ROWS:
            first += problem.m // problem.groups if problem.offsets.is_padded else m


def transposed(problem: Problem) -> Problem:
    """For the transpose of a dense result. Its runner takes b's address for a, and a's for b."""
    turned = problem.mapped(Operand.transposed, m=problem.n, n=problem.m)
    conjugated = {"a": "b", "b": "a"}.get(problem.conjugated, problem.conjugated)
    return replace(turned, a=turned.b, b=turned.a, triangle=OPPOSITE[problem.triangle], conjugated=conjugated)


def over_members(members: Sequence[Runner]) -> Runner:
    """A list's runner, which calls one for each member in turn. They share the workspace."""

    def run(*arguments: Any) -> dict[str, Any] | None:
        *operands, _offsets, workspace, alphas, betas, stream = arguments
        report = None
        for member, *addresses, alpha, beta in zip(members, *operands, alphas, betas, strict=True):
            report = member(*addresses, 0, workspace, alpha, beta, stream) or report
        return report

    return run


def over_outer_batches(problem: Problem, runner: Runner) -> Runner:
    """Turn a runner for `innermost_batch(problem)` into one for `problem`. The calls share the workspace."""
    outer = problem.batch[:-1]
    if not outer:
        return runner
    steps = [
        [stride * operand.itemsize for stride in operand.strides[:-3]] if operand else [0] * len(outer)
        for operand in problem.operands
    ]

    def run(*arguments: Any) -> dict[str, Any] | None:
        addresses, rest = arguments[: len(steps)], arguments[len(steps) :]
        report = None
        for index in product(*map(range, outer)):
            moved = (
                address + sum(map(int.__mul__, index, step))
                for address, step in zip(addresses, steps, strict=True)
            )
            report = runner(*moved, *rest)
        return report

    return run
