"""Quantised weights on the host's path: replays, building ahead, new row counts, and who quantises what."""

from unittest import mock

import numpy as np
import pytest
import torch

import planner
from dsl_kernels import jit
from dsl_kernels.hopper.config import SHARED_BYTES, layout_of
from dsl_kernels.quantized.specs import QuantizeTokens
from planner import Quantized, Spec
from planner.checking import calls
from planner.checking.validation import check
from planner.ops import experts, handover
from planner.routing import placement
from planner.running import dispatch
from tests.backends.test_expanding import launched  # noqa: F401
from tests.backends.test_scaled import fp8
from tests.ops.test_ahead import built  # noqa: F401
from tests.ops.test_repeats import gpu, is_replayed, replays_like_an_ordinary_call  # noqa: F401
from tests.support.arrays import library_named
from tests.support.pretended_gpu import Array
from tests.support.pretended_layer import TOKEN_COUNTS
from tests.support.quantising import CASES, SPOILED, judge

pytest.importorskip("cutlass")


def four_bits(shape, _, make):
    grid = (*shape[:-1], shape[-1] // 32)
    parts = {"zero_points": make(grid, "uint8"), "tensor_scale": make((*shape[:-1], 1), "float32")}
    values = make((*shape[:-1], shape[-1] // 2), "uint8")
    return Quantized(values, make(grid, "bfloat16"), block=(1, 32), dtype="uint4", **parts)


def prepared(shape, *others):
    return planner.prepare(four_bits(shape, *others).mT, "b").mT


def tensor(shape, dtype="bfloat16"):
    return torch.empty(shape, dtype=getattr(torch, dtype))


def layer(tokens, sizes=(256, 128, 8, 2), kind=fp8, make=tensor, dtype="bfloat16", block=(128, 128)):
    hidden, inner, count, top_k = sizes
    weights = [kind(shape, block, make).mT for shape in ((count, 2 * inner, hidden), (count, hidden, inner))]
    return [
        make((tokens, hidden), dtype),
        *weights,
        make((tokens, top_k), "int32"),
        make((tokens, top_k), dtype),
    ]


def in_fp8(*arrays, **options):
    return planner.moe(*arrays, precision="fp8", **options)


def quantising(launches):
    """The passes, and the products that do it themselves."""
    specs = [each.kernel.spec for each in launches]
    products = [spec for spec in specs if hasattr(spec, "config") and spec.epilogue.quantises]
    return sum(isinstance(spec, QuantizeTokens) for spec in specs), len(products)


@pytest.mark.parametrize(
    ("kind", "call"), [(fp8, planner.moe), (fp8, in_fp8), (four_bits, planner.moe), (prepared, planner.moe)]
)
def test_replays_at_new_token_counts(gpu, kind, call):  # noqa: F811
    counts = np.random.default_rng(0).permutation([1, 1, 1, *range(2, 12), *range(40, 3000, 137)]).tolist()
    replayed = [replays_like_an_ordinary_call(gpu, call, layer(count, kind=kind)) for count in counts]
    assert sum(replayed) > 0.7 * len(counts)


def test_a_replay_asks_again_which_product_quantises(gpu):  # noqa: F811
    with mock.patch.object(handover, "_is_faster", lambda layer, device, tokens: tokens > 128):
        for tokens in (100, 100, 200, 200):
            in_fp8(*layer(tokens))
        for tokens in (128, 129, 90, 300):
            gpu[1].clear()
            assert is_replayed(lambda tokens=tokens: in_fp8(*layer(tokens)))
            assert quantising(gpu[1])[1] == (tokens > 128)


def test_a_replay_tells_formats_apart_and_takes_prepared_weights(gpu):  # noqa: F811
    x, *weights, ids, shares = layer(4, (136, 72, 8, 2))
    weights = [planner.prepare(w, "b") for w in weights]
    assert [is_replayed(lambda: planner.moe(x, *weights, ids, shares)) for _ in range(3)][-1]
    for format in (weights[0].format._replace(tensor_scale=2.0), weights[0].format._replace(dtype="int8")):
        other = Quantized._of(weights[0].arrays, format)
        assert not is_replayed(lambda other=other: planner.moe(x, other, weights[1], ids, shares))


@pytest.mark.parametrize(("kind", "call"), [(fp8, planner.moe), (fp8, in_fp8), (four_bits, planner.moe)])
def test_the_first_call_builds_exactly_what_all_token_counts_load(built, launched, kind, call):  # noqa: F811
    for tokens in (77, *TOKEN_COUNTS):
        call(*layer(tokens, (2048, 768, 16, 4), kind, Array))
    assert {each.kernel for each in launched} == set(*built)


def test_prepared_weights_are_built_for_too(built, gpu):  # noqa: F811
    weights = layer(1, kind=prepared)[1:3]
    gpu[1].clear()
    for tokens in (50, 1, 700, 9000):
        x, _, _, *slots = layer(tokens)
        planner.moe(x, *weights, *slots)
    assert {each.kernel for each in gpu[1]} <= set(*built)


def test_scales_of_another_library_are_refused_before_anything_is_built(built, gpu):  # noqa: F811
    x, w_in, *others = layer(4)
    mixed = Quantized._of((w_in.values, w_in.scales.numpy(), None, None), w_in.format)
    with pytest.raises(planner.InvalidProblemError, match=r"w_in\.scales is a NumPy array"):
        in_fp8(x, mixed, *others)
    assert not built


def test_training_builds_ahead_too(built, gpu):  # noqa: F811
    with mock.patch.object(torch.Tensor, "is_cuda", True), torch.enable_grad():
        for tokens in (50, 3, 700):
            x, *others = layer(tokens)
            out = planner.moe(x.requires_grad_(), *others)
            out.backward(torch.empty_like(out))
    (late,) = {each.kernel for each in gpu[1]} - set(*built)
    assert type(late.spec).__name__ == "Expand"  # which serves any number of tokens


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, (1, 1)),
        ({"sizes": (2880, 2880, 32, 4)}, (1, 1)),
        ({"sizes": (2048, 776, 128, 8)}, (2, 0)),
        ({"dtype": "float16"}, (2, 0)),
    ],
)
def test_many_tokens_are_quantised_by_the_first_product_where_it_can(launched, change, expected):  # noqa: F811
    in_fp8(*layer(8192, **{"sizes": (2048, 768, 128, 8), "make": Array} | change))
    assert quantising(launched) == expected


def test_the_second_product_reads_what_the_first_wrote(launched):  # noqa: F811
    with mock.patch.object(experts, "contract", wraps=experts.contract) as contract:
        in_fp8(*layer(8192, (2880, 2880, 32, 4), make=Array))
    codes, scales = contract.call_args.args[1].arrays[:2]
    first, second = (each.arguments for each in launched if hasattr(each.kernel.spec, "config"))
    assert (codes.shape, scales.shape) == ((32768, 2880), (32768, 23))
    assert sorted(first[1].strides.out_scales) == [0, 1, 23] and (0, 23, 1, 0, 7) in second[0]
    assert {codes.address, scales.address} <= set(first[2:]) & set(second[2:])


def test_batch_invariance_rules_out_codes_that_the_other_way_would_not_multiply(launched):  # noqa: F811
    arrays = layer(8192, (2048, 768, 128, 8), make=Array)
    arrays[2] = layer(1, (2048, 768, 128, 8), make=Array, block=(64, 64))[2]
    in_fp8(*arrays, batch_invariant=True)
    assert quantising(launched) == (1, 0)


@pytest.mark.parametrize("kind", [fp8, four_bits])
@pytest.mark.parametrize("block", [None, (1, 128), (None, None)])
def test_a_product_at_a_new_row_count_is_not_checked_again(launched, kind, block):  # noqa: F811
    w = kind((1024, 512), (128, 128), Array).T

    def multiply(rows):
        launched.clear()
        planner.matmul(fp8((rows, 512), block, Array) if block else Array((rows, 512)), w)
        return [each.kernel for each in launched]

    kernels = multiply(320)
    with mock.patch.object(dispatch, "check", side_effect=AssertionError):
        assert all(multiply(rows) == kernels for rows in (319, 300, 257))


@pytest.mark.parametrize(("block", "rows"), [((128, 128), 700), ((3, 5), 8000)], ids=["widened", "expanded"])
def test_a_new_row_count_takes_a_kernel_that_is_built(launched, monkeypatch, block, rows):  # noqa: F811
    w = fp8((4096, 512), block, Array).T
    planner.matmul(Array((200, 512)), w, backend="cutlass")
    ready, started = [each.kernel for each in launched], []
    monkeypatch.setenv("PLANNER_COMPILE_WORKERS", "2")
    monkeypatch.setattr(jit, "is_built", ready.__contains__)
    monkeypatch.setattr(jit, "is_building", started.__contains__)
    monkeypatch.setattr(jit, "start_building", started.extend)
    planner.matmul(Array((rows, 512)), w, backend="cutlass")
    assert set(started) - set(ready) and {each.kernel for each in launched} == set(ready)


def kernel_of(case):
    rows, columns = case.expected()[0].shape
    results = Spec((rows, columns), "uint8"), Spec((rows, -(-columns // 128)), "float32")
    arguments, options = case.call(library_named("numpy"), *results)
    checked = check(calls.describe(arguments.unpacked(), options, True), options)
    return placement.choices(checked, options, "h100").winner.kernels[-1]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_transposed_tile_fits_between_the_stages_and_the_barriers(case):
    layout = layout_of(kernel_of(case).spec)
    room = layout.transposing
    assert room.tokens > 0 and room.tokens % room.step == 0 and layout.control_start % 16 == 0
    assert 4 // room.team * room.half_bytes <= layout.control_start - layout.buffers_start
    assert layout.bytes <= SHARED_BYTES


@pytest.mark.parametrize("case", CASES[:2], ids=str)
def test_the_cases_accept_the_hosts_codes_and_no_others(case):
    expected, bound = case.expected()
    q = planner.quantize(expected.astype(np.float32), "float8_e4m3fn", block=(1, 128))
    assert not np.isfinite(expected[SPOILED]).any()
    judge(codes := q.values.view(np.uint8), q.scales, expected, bound)
    with pytest.raises(AssertionError, match="codes at"):
        judge(np.roll(codes, 1, 1), q.scales, expected, bound)


def test_codes_are_stored_in_whole_strips_behind_two_barriers():
    ptx = jit.ptx(kernel_of(CASES[3]))
    assert ptx.count("st.global.v4.b32") == 4 and ptx.count("bar.sync 5, 256") == 2
    assert ptx.count("stmatrix") == 7 and "div.rn" not in ptx
