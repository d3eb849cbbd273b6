"""What a training step asks of its products, where they take over the activation and the gathers."""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from unittest import mock

import numpy as np
import pytest
import torch

import planner
from dsl_kernels import jit
from dsl_kernels.formula import ACTIVATIONS, wide_gate
from dsl_kernels.hopper.legality import refusal
from dsl_kernels.operands import DOT_COLUMNS, EXTRAS
from dsl_kernels.spec import GemmSpec
from planner.backends.host import ARITHMETIC
from planner.gpu import driver
from planner.model import devices
from planner.ops import expert_ways, repeats
from planner.ops.host_rows import HostRows
from planner.running import replays
from planner.running.bounded import Bounded
from tests.contracts.activations import GATES
from tests.contracts.fused_training import forced, verify_with_extras
from tests.support.autograd import moe_arguments, reference_moe, verify
from tests.support.pretended_tensors import pretended_tensors

_multiply = HostRows.multiply


def with_every_row(rows, a, b, offsets, dtype=None, *, index=None, wide_out=None, kept=None, **options):
    """The product as the operand table describes it, from the host's plain one."""
    if index is not None:
        a = a[index.long()] if b.ndim == 3 else a[:, index.long()]
    if wide_out is not None and kept is None:
        wide_out[...] = _multiply(rows, a, b, offsets, dtype, bias=options["bias"])
    if kept is None:
        return _multiply(rows, a, b, offsets, dtype, **options)
    y, activation = _multiply(rows, a, b, offsets, dtype).numpy(), options["activation"]
    owners = np.searchsorted(offsets[1:-1].numpy(), np.arange(len(y)), "right")
    extras = [options[name] for name in EXTRAS if name in options]
    extras = [x if type(x) is float else x.numpy()[owners, 0] if x.ndim == 3 else x.numpy() for x in extras]
    halves = {None: [np.s_[:]], "halves": [np.s_[: y.shape[1]], np.s_[y.shape[1] :]]}.get(
        wide_gate(activation), [np.s_[::2], np.s_[1::2]]
    )
    inputs = [y, *extras, options["row_scale"].numpy()[:, None], *(kept.numpy()[:, at] for at in halves)]
    out, *gradients, shares = ACTIVATIONS[activation].evaluate(ARITHMETIC, inputs)
    for at, gradient in zip(halves, gradients, strict=True):
        wide_out.numpy()[:, at] = gradient
    options["dots"].numpy()[...] = np.add.reduceat(shares, range(0, y.shape[1], DOT_COLUMNS), axis=1)
    return torch.from_numpy(out)


@pytest.fixture
def emulated():
    with mock.patch.object(HostRows, "multiply", with_every_row), forced(gathers=True):
        yield


@GATES
@pytest.mark.parametrize("is_linear", [True, False])
def test_gradients_with_extras(emulated, gate, is_linear):
    verify_with_extras(gate, 9, torch.float64, "cpu", 1e-6, inner=128, is_linear=is_linear)


@pytest.mark.parametrize("activation", ["swiglu", "gelu", "relu", None])
def test_gradients_with_biases(emulated, activation):
    arguments = moe_arguments("cpu", torch.float32, inner=64, gated=activation == "swiglu", biases=True)
    ours, reference = (partial(f, activation=activation) for f in (planner.moe, reference_moe))
    verify(ours, reference, arguments, torch.float32)


def step(
    tokens,
    hidden=1536,
    inner=256,
    dtype=torch.bfloat16,
    linear=True,
    shares=torch.float32,
    activation="swiglu",
):
    """Narrow experts, whose products are bound by memory."""
    shapes = (16, inner * (2 if activation else 1), hidden), (16, hidden, inner)
    weights = [torch.empty(shape, dtype=dtype).mT for shape in shapes]
    weights = weights if linear else [torch.empty(each.shape, dtype=dtype) for each in weights]
    leaves = [torch.empty(tokens, hidden, dtype=dtype), *weights, torch.ones(tokens, 8, dtype=shares)]
    x, w_in, w_out, shares = (leaf.requires_grad_() for leaf in leaves)
    out = planner.moe(
        x, w_in, w_out, torch.zeros(tokens, 8, dtype=torch.int64), shares, activation=activation
    )
    gradients = torch.autograd.grad(out, leaves, torch.empty_like(out))
    assert [(each.shape, each.stride()) for each in gradients] == [(x.shape, x.stride()) for x in leaves]


def passes(launched):
    return [type(each.kernel.spec).__name__ for each in launched if type(each.kernel.spec) is not GemmSpec]


@pytest.mark.parametrize("linear", [True, False])
def test_narrow_experts_need_no_pass_for_the_activation_or_the_tokens(linear):
    with pretended_tensors() as (_, launched):
        step(4096, linear=linear)
    specs = [each.kernel.spec for each in launched if type(each.kernel.spec) is GemmSpec]
    assert [(spec.form[-1], spec.gather, spec.epilogue.written) for spec in specs] == [
        ("n", True, ("wide_out",)),
        ("n", False, ()),
        ("n", True, ("wide_out", "dots")),
        ("k", True, ()),
        ("n", False, ()),
        ("k", True, ()),
    ]
    assert not {"Activate", "ActivateBackward"} & set(passes(launched))
    assert passes(launched).count("Gather") == 2  # the routing weights, and their gradient


@pytest.mark.parametrize(
    "change",
    [{"inner": 264}, {"dtype": torch.float16}, {"dtype": torch.float32}, {"shares": torch.float64}, "a100"],
)
def test_the_passes_remain_where_no_kernel_fuses(change):
    with pretended_tensors() as (_, launched):
        gpu = devices.TARGETS[change] if change == "a100" else driver.facts(0)
        with mock.patch.object(driver, "facts", lambda index: gpu):
            step(64, **{} if change == "a100" else change)
    assert "ActivateBackward" in passes(launched)


def peak_bytes():
    with pretended_tensors(), torch.profiler.profile(profile_memory=True) as profile:
        step(4096)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def test_fusing_lowers_the_peak_memory_of_narrow_experts():
    fused = peak_bytes()
    with mock.patch.object(expert_ways, "_fastest", lambda *_: expert_ways.Way()):
        assert 0 < fused < peak_bytes()


def test_further_results_refuse_a_term_that_their_loop_could_not_index():
    with pretended_tensors() as (_, launched):
        step(4096)
    spec = next(each.kernel.spec for each in launched if type(each.kernel.spec) is GemmSpec)
    scaled = replace(spec, epilogue=replace(spec.epilogue, terms=(("row_scale", "float32"),)))
    assert refusal(spec) is None and "varies with the rows" in refusal(scaled)


def test_without_an_activation_the_first_product_is_written_once():
    with pretended_tensors() as (_, launched):
        step(64, activation=None)
    first = next(each.kernel.spec for each in launched if type(each.kernel.spec) is GemmSpec)
    assert not first.epilogue.written and "Activate" not in passes(launched)


def test_new_token_counts_are_replayed_with_the_same_launches():
    def launches(tokens):
        launched.clear()
        step(tokens)
        return [(kernel, [n for n in flat(given) if abs(n) < 1 << 32]) for kernel, given in launched]

    def flat(values):
        return [n for value in values for n in (flat(value) if isinstance(value, tuple) else [value])]

    with pretended_tensors() as (_, launched):
        for tokens in (1000, 1001, 1002):
            step(tokens)
        with mock.patch.object(
            replays.Replay, "_bind", autospec=True, side_effect=replays.Replay._bind
        ) as bind:
            replayed = launches(1003)
        with mock.patch.object(repeats, "REPEATS", Bounded(100)):
            assert launches(1003) == replayed
    assert bind.call_count == 5
    assert any(type(kernel.spec) is GemmSpec and kernel.spec.gather for kernel, _ in replayed[-1:])


def test_the_first_step_builds_all_that_later_ones_load(monkeypatch):
    built = []
    monkeypatch.setenv("PLANNER_COMPILE_WORKERS", "2")
    monkeypatch.setattr(jit, "build_together", built.extend)
    monkeypatch.setattr(jit, "is_built", built.__contains__)
    monkeypatch.setattr(jit, "start_building", lambda kernels: None)
    with pretended_tensors() as (_, launched), mock.patch.object(torch.Tensor, "is_cuda", True):
        for tokens in (77, 1, 2, 9, 300, 2000, 5000):
            step(tokens)
    assert {each.kernel for each in launched} <= set(built)
