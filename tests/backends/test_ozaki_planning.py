"""When the chooser takes the Ozaki route, how much scratch it asks for, and that its kernels compile."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import planner
from dsl_kernels import jit
from dsl_kernels.ozaki import specs
from planner import Ozaki, Spec
from planner.backends.ozaki import blocking
from planner.bench import ozaki as suite
from planner.bench.cases import Outcome, Result, Settings
from planner.tuning.judging import WrongResultError


def plan(m, n, k, dtype="float64", target="h100", **keywords):
    return planner.plan(Spec((m, k), dtype), Spec((k, n), dtype), target=target, **keywords)


@pytest.mark.parametrize(
    ("shape", "dtype", "target", "chosen"),
    [
        ((8192, 8192, 8192), "float64", "h100", True),
        ((4096, 4096, 4096), "float64", "h100", True),
        ((2048, 2048, 2048), "complex128", "h100", True),
        ((1024, 1024, 1024), "float64", "h100", False),
        ((16384, 16384, 256), "float64", "h100", False),
        ((1024, 1024, 1024), "float64", "rtx4090", True),
        ((512, 512, 512), "float64", "rtx4090", False),
        ((16, 8192, 8192), "float64", "rtx4090", False),
        ((8192, 8192, 8192), "float32", "h100", False),
    ],
)
def test_the_chooser_takes_it_only_for_a_gain(shape, dtype, target, chosen):
    assert (plan(*shape, dtype, target).backend == "ozaki") == chosen


def test_the_guarantee_states_both_bounds_only_where_both_can_apply():
    chosen, named = plan(8192, 8192, 8192), plan(8192, 8192, 8192, backend="ozaki")
    assert "(sqrt(K) + 3) u" in chosen.guarantee.bound
    assert "native, |error| <= K u" in chosen.guarantee.bound
    assert "(sqrt(K) + 3) u" in named.guarantee.bound
    assert "native" not in named.guarantee.bound


def test_grouped_products_are_refused():
    with pytest.raises(planner.UnsupportedError, match="not grouped"):
        planner.grouped_matmul(np.ones((4, 3)), np.ones((2, 3, 5)), [0, 1, 4], backend="ozaki")


SIDES = st.sampled_from([1, 7, 129, 1000, 5000, 40000, 2**20])
OPTIONS = [Ozaki(), Ozaki(moduli=20), Ozaki(slices=18, variant="base"), Ozaki(slices=9)]


@settings(max_examples=60)
@given(m=SIDES, n=SIDES, k=SIDES, batch=st.sampled_from([1, 300]), options=st.sampled_from(OPTIONS))
def test_scratch_stays_within_the_promise(m, n, k, batch, options):
    a, b = Spec((batch, m, k), "float64"), Spec((batch, k, n), "float64")
    operands = 8 * batch * (m * k + k * n + m * n)
    assume(operands < 40 << 30)  # They must leave room on the GPU.
    size = planner.plan(a, b, backend=options, target="h100").workspace_size
    assert size <= max(2.5 * operands, 32 << 20)


def test_a_smaller_workspace_makes_blocks_that_split_each_operand_once_where_they_can():
    whole = plan(8192, 8192, 8192, backend=Ozaki(moduli=15)).candidate
    assert not whole.notes
    device = replace(whole.device, workspace_limit=whole.workspace * 2 // 3)
    (blocked,) = whole.backend.estimate(whole.problem, device)
    job = blocked.detail.job
    block = job.block(blocking.footprint_of(job.schemes[0]))
    assert blocked.workspace <= device.workspace_limit
    assert "blocks of" in blocked.notes[0]
    assert block.k == 8192
    assert 8192 in (block.m, block.n)


def test_auto_keeps_its_counts_in_less_scratch_until_blocks_are_far_slower_than_native():
    whole = plan(8192, 8192, 8192).candidate
    half, scarce = (
        whole.backend.estimate(whole.problem, replace(whole.device, workspace_limit=limit))[0]
        for limit in (whole.workspace // 2, 8 << 20)
    )
    assert half.detail.job.schemes == whole.detail.job.schemes
    assert (scarce.config, scarce.seconds) == (whole.config, whole.detail.native.seconds)
    assert scarce.workspace <= 8 << 20


def test_kernels_compile_for_the_oldest_gpu():
    """The GPU tests build all the others, for their own GPU."""
    digits = specs.SplitSpec("digits")
    for kernel in (
        specs.statistics_kernel(specs.PassSpec(), "sm_80"),
        specs.split_kernel(specs.SplitSpec("residues"), "sm_80"),
        specs.finish_kernel(
            specs.FinishSpec(digits, "float32", terms=(("c", "float64"),), activation="swiglu"), "sm_80"
        ),
    ):
        assert jit.build(kernel).startswith(b"\x7fELF")


class HostToolkit:
    """Arrays that the suite's cases can run on here."""

    def __init__(self):
        self.xp = torch = pytest.importorskip("torch")
        self.upload, self._generator = torch.tensor, torch.Generator().manual_seed(0)

    def random(self, shape, dtype):
        return self.empty(shape, dtype).normal_(generator=self._generator)

    def empty(self, shape, dtype):
        return self.xp.empty(shape, dtype=getattr(self.xp, dtype))


def test_the_suite_of_single_precision_measures_both_errors(monkeypatch):
    monkeypatch.setattr(suite, "SINGLE_SIZES", (64,))
    monkeypatch.setattr(suite, "NATIVE_SIZE", 128)
    for case in suite.SINGLE.cases(Settings()):
        trial = case.build(HostToolkit())
        for contender in trial.contenders:
            contender.check()
        assert 0.1 < trial.notes["error"] < 20 and 0.1 < trial.notes["cuBLAS's error"] < 20


def test_the_bench_suite_measures_errors_and_plots_them(monkeypatch, tmp_path):
    monkeypatch.setattr(suite, "SIZES", {"complex128": (128,)})
    monkeypatch.setattr(suite, "NATIVE_SIZE", 128)
    monkeypatch.setattr(suite, "SWEEP_SIZE", 32)
    results = {}
    for case in suite.OZAKI.cases(Settings()):
        trial = case.build(HostToolkit())
        for contender in trial.contenders:
            contender.check()
        results[case.name] = Result(case, [Outcome("ours", "", 1), Outcome("cuBLAS", "", 2)], 1, trial.notes)
    coarse, fine = (results[f"fixed 32, moduli: {count}"].notes for count in (8, 20))
    assert coarse["error"] > 1e5 > fine["cuBLAS's error"] > fine["error"] > 0
    suite.OZAKI.plot(list(results.values()), tmp_path / "errors.png")
    assert (tmp_path / "errors.png").stat().st_size > 10000

    monkeypatch.setattr(planner.Plan, "__call__", lambda *arrays, out: out.zero_())
    monkeypatch.setattr(planner.Plan, "last_run", {})
    with pytest.raises(WrongResultError):
        case.build(HostToolkit()).contenders[0].check()
