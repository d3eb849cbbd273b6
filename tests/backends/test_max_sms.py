"""Under `max_sms` every launch of ours is limited. Seen here through a pretended driver and loader."""

from math import prod
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import planner
from dsl_kernels import jit
from dsl_kernels.operands import SLOTS
from dsl_kernels.ozaki.constants import Overlap, Summary
from planner import Ozaki, Spec
from planner.backends import elementwise
from planner.backends.cublas import gemm
from planner.backends.ozaki import gemms, rule, runners
from planner.gpu import driver, faults

MAX_SMS = 20
ODD, SQUARE = Spec((2001, 2001), "bfloat16"), Spec((2048, 2048), "float64")
# name: a, b, the backend, a word of the candidate's, and the kernels that it launches besides the GEMM
ROUTES = {
    "misaligned": (ODD, ODD, "cutlass", "copies a", {"pack"}),
    "split": (
        Spec((64, 2**16), "bfloat16"),
        Spec((2**16, 64), "bfloat16"),
        "cutlass",
        "split",
        {"split_sum"},
    ),
    "moduli": (SQUARE, SQUARE, "ozaki", "", {"statistics", "overlap", "residues"}),
    "slices": (SQUARE, SQUARE, Ozaki(slices=9), "", {"statistics", "slices"}),
}


def candidate_of(name, target="h100", max_sms=MAX_SMS):
    a, b, backend, word, _ = ROUTES[name]
    plan = planner.plan(a, b, backend=backend, target=target, max_sms=max_sms)
    return next(each for each in plan.estimates if word in str((each.config, each.notes)))


def module_of(kernel):
    return kernel.entry.split(":")[0].removesuffix(".device").split(".")[-1]


@pytest.fixture
def cuda(monkeypatch):
    api = MagicMock()
    monkeypatch.setattr(driver, "api", lambda: api)
    monkeypatch.setattr(driver, "checked", lambda result: result)
    monkeypatch.setattr(driver, "current_index", lambda: 0)
    monkeypatch.setattr(driver, "is_capturing", lambda stream: False)
    monkeypatch.setattr(faults, "address_here", lambda kind: 4096)
    for name in ("on_device", "relaxed_capture"):
        monkeypatch.setattr(driver, name, MagicMock())
    return api


@pytest.fixture
def launches(cuda, monkeypatch):
    """Each DSL kernel that is launched, with its arguments. Ozaki's rule asks for the magnitudes' product."""

    def choose(schemes, a, b, k, overlap):
        overlap()
        return rule.Choice(schemes[0], "the test")

    seen, checks = [], [kind._make([0] * len(kind._fields)) for kind in (Summary, Summary, Overlap)]
    monkeypatch.setattr(jit, "load", lambda kernel: lambda *arguments: seen.append((kernel, arguments)))
    monkeypatch.setattr(jit, "constant", lambda values: values)
    monkeypatch.setattr(gemms, "_launcher", gemms._launcher.__wrapped__)  # Its cache would keep the pretence.
    monkeypatch.setattr(runners, "_read_check", lambda *arguments: checks)
    monkeypatch.setattr(rule, "choose", choose)
    return seen


def run(candidate):
    candidate.backend.build(candidate)(*[4096] * SLOTS, 0, 4096, 1.0, 1.0, 0)


@pytest.mark.parametrize(
    ("name", "target"), [*((name, "h100") for name in ROUTES), ("split", "a100"), ("moduli", "a100")]
)
def test_every_kernel_is_told_the_limit(launches, name, target):
    pytest.importorskip("cutlass")
    candidate = candidate_of(name, target)
    run(candidate)
    assert {module_of(kernel) for kernel, _ in launches} == {"kernel", *ROUTES[name][-1]}
    for kernel, arguments in launches:
        sms = arguments[-2] if module_of(kernel) == "pack" else getattr(arguments[0], "blocks", arguments[0])
        assert 0 < sms <= MAX_SMS, kernel
        assert kernel.spec.limited or "hopper" in kernel.entry
        assert kernel in candidate.kernels


@pytest.mark.parametrize("name", ROUTES)
def test_a_limit_is_compiled_in_only_where_there_is_one_and_its_value_never(name):
    pytest.importorskip("cutlass")
    whole, few, fewer = (
        {kernel for kernel in candidate_of(name, max_sms=sms).kernels if module_of(kernel) != "kernel"}
        for sms in (132, 20, 16)
    )
    assert whole and not any(kernel.spec.limited for kernel in whole)
    assert few == fewer


@pytest.mark.parametrize(
    ("name", "module", "barriers"),
    [("misaligned", "pack", 0), ("split", "split_sum", 0), ("slices", "statistics", 3)],
)
def test_a_limited_pass_strides_by_its_grid_and_overlaps_no_kernel(name, module, barriers):
    pytest.importorskip("cutlass")
    text = jit.ptx(next(kernel for kernel in candidate_of(name).kernels if module_of(kernel) == module))
    assert "%nctaid.x" in text
    assert "griddepcontrol" not in text
    assert text.count("bar.sync") == text.count("bar.sync %r") == barriers  # Each team has its own.


def test_the_limited_portable_kernel_lets_no_kernel_start_beside_it():
    pytest.importorskip("cutlass")
    x = Spec((64, 64), "float64")
    (kernel,) = planner.plan(x, x, backend="cutlass", target="h100", max_sms=MAX_SMS).candidate.kernels
    assert "launch_dependents" not in jit.ptx(kernel)


@pytest.mark.parametrize("shape", [(3000, 3000), (9, 40000), (50000, 3), (7, 200, 700), (900, 8, 8)], ids=str)
def test_the_kernel_around_cublas_keeps_to_the_limit_and_uses_most_of_it(cuda, monkeypatch, shape):
    monkeypatch.setattr(elementwise, "loaded", lambda source, kernel, index: SimpleNamespace(ptr=0))
    monkeypatch.setattr(gemm, "bind", MagicMock())
    cuda.cuFuncGetAttribute.return_value = 896
    a, b = Spec((*shape[:-1], 64), "int8"), Spec((*shape[:-2], 64, shape[-1]), "int8")
    run(planner.plan(a, b, activation="relu", backend="cublas", target="h100", max_sms=MAX_SMS).candidate)
    sizes = [(prod(call.args[1:4]), prod(call.args[4:7])) for call in cuda.cuLaunchKernel.call_args_list]
    assert len(sizes) >= 2  # A copy of b, and the epilogue.
    assert all(0 < blocks <= MAX_SMS and threads <= 896 for blocks, threads in sizes)
    assert sizes[-1][0] > MAX_SMS // 2


@pytest.mark.parametrize("backend", ["cutlass", "cublas"])
def test_a_copy_is_predicted_at_its_sms_share_of_the_bandwidth(backend):
    a, b = Spec((4096, 2**16), "bfloat16", (2**17, 2)), Spec((2**16, 8), "bfloat16")
    plan = planner.plan(a, b, backend=backend, target="h100", max_sms=MAX_SMS)
    copying = next(each for each in plan.estimates if "copies a" in str(each.notes))
    assert copying.seconds > 2 * 2**29 / (copying.device.bandwidth * MAX_SMS / 132)


def test_emulation_is_predicted_with_its_passes_on_few_sms():
    a, b = Spec((128, 2**16), "float64"), Spec((2**16, 128), "float64")
    candidate = planner.plan(a, b, backend=Ozaki(moduli=15), target="h100", max_sms=MAX_SMS).candidate
    moved = 2**24 * (8 + 8 + 15)  # Each value is measured, read again, and written as residues.
    assert candidate.seconds > moved / (candidate.device.bandwidth * MAX_SMS / 132)
