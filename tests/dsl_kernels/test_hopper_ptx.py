"""The Hopper kernel compiles, with no GPU, to the intended instructions, and fits in shared memory."""

from dataclasses import replace
from itertools import product

import pytest

from dsl_kernels import gemm, jit
from dsl_kernels.formula import ACTIVATIONS, backward_of
from dsl_kernels.hopper.config import SHARED_BYTES, HopperConfig, SharedLayout
from dsl_kernels.hopper.legality import refusal
from dsl_kernels.spec import EpilogueSpec, GemmSpec, OperandSpec

COOPERATIVE = HopperConfig(128, 256, cluster_m=2)
PINGPONG = HopperConfig(64, 64, pingpong=True)
RAGGED = HopperConfig(128, 32, cluster_n=2, pingpong=True, narrowing=16, dynamic=True)
FITTED = HopperConfig(64, 32, cluster_n=2, pingpong=True, narrowing=8)
EVERY_KERNEL_HAS = [
    "cp.async.bulk.tensor",
    "mbarrier.try_wait",
    "setmaxnreg.inc",
    "griddepcontrol.wait",
    "griddepcontrol.launch_dependents",
]


def spec_of(config, a="bfloat16", b=None, out="bfloat16", axes="kkn", form="dense", gather=False, **epilogue):
    """`axes` has the contiguous axis of a, b and the result."""
    operands = map(OperandSpec, (a, b or a, out), axes)
    terms = EpilogueSpec("int32" if "int" in a else "float32", out, **epilogue)
    return GemmSpec(config, *operands, terms, form, tf32=a == "float32", gather=gather)


INTERLEAVED = ACTIVATIONS["swiglu"]._replace(gate="interleaved").text
KERNELS = {
    "a gate that keeps its input": (
        spec_of(
            RAGGED, axes="kkm", form="ragged_n", activation="swiglu", transposed=True, written=("wide_out",)
        ),
        ["stmatrix", "tensor.4d.global.shared::cta"],
        ["shfl.sync.bfly"],
    ),
    "the backward pass of an interleaved gate": (
        replace(
            spec_of(
                RAGGED,
                axes="mkm",
                form="ragged_n",
                activation=backward_of(INTERLEAVED),
                terms=(("row_scale", "float32"), ("kept", "bfloat16")),
                transposed=True,
                written=("wide_out", "dots"),
            ),
            lined_up=("kept",),
        ),
        ["st.shared.b32", "shfl.sync.bfly", "ld.shared.v4.f32"],
        ["ldmatrix"],
    ),
    "a ragged sum of gathered terms": (
        spec_of(PINGPONG, axes="mnn", form="ragged_k", gather=True),
        ["cp.async.cg.shared.global", "cp.async.mbarrier.arrive.noinc"],
        [],
    ),
    "cooperative": (
        spec_of(COOPERATIVE),
        ["m64n256k16.f32.bf16.bf16", "multicast::cluster", "stmatrix", "tensor.3d.global.shared::cta"],
        ["bar.arrive", "atom."],
    ),
    "ping-pong with an epilogue": (
        spec_of(
            PINGPONG,
            "float16",
            out="float32",
            axes="mnn",
            terms=(("c", "float16"), ("bias", "float32")),
            activation="silu",
        ),
        ["m64n64k16.f32.f16.f16", "1, 1, 1, 1;", "bar.arrive", "ex2.approx", "prefetch.global.L2"],
        ["multicast"],
    ),
    "gathered ragged rows behind a gate": (
        spec_of(RAGGED, axes="kkm", form="ragged_n", gather=True, transposed=True, activation="swiglu"),
        [
            "m64n16k16",
            "m64n32k16",
            "x4.trans",
            "tensor.4d",
            "vote.sync.ballot",
            "shfl.sync",
            "cp.async.cg",
            "st.async",
        ],
        [],
    ),
    "fitted, with c": (
        replace(spec_of(FITTED, axes="kkm", transposed=True, terms=(("c", "bfloat16"),)), lined_up=("c",)),
        [
            "m64n8k16",
            "m64n24k16",
            "tensor.5d.global",
            "st.async",
            "ld.acquire.gpu",
            "ldmatrix",
            "prefetch.tensor",
        ],
        ["atom.", "ld.global.u16"],
    ),
    "ragged sum": (spec_of(PINGPONG, axes="mnn", form="ragged_k"), ["tensor.4d.shared"], []),
    "list in tf32": (
        spec_of(PINGPONG, "float32", out="float32", form="list"),
        ["k8.f32.tf32.tf32", "fence.proxy.tensormap::generic.acquire.sys"],
        [],
    ),
    "integers": (
        spec_of(PINGPONG, "uint8", "int8", "int32", exact=True),
        ["k32.s32.u8.s8"],
        ["satfinite", "cvt.rn.f32.s32"],
    ),
    "fp8": (spec_of(PINGPONG, "float8_e4m3fn", "float8_e5m2"), ["k32.f32.e4m3.e5m2", "add.f32"], []),
}


@pytest.mark.parametrize("name", KERNELS)
def test_instructions(name):
    pytest.importorskip("cutlass")
    spec, present, absent = KERNELS[name]
    text = jit.ptx(gemm.kernel(spec, "sm_90a"))
    assert [word for word in [*EVERY_KERNEL_HAS, *present] if word not in text] == []
    assert [word for word in [*absent, ".local"] if word in text] == []


def test_every_legal_tile_fits_in_shared_memory():
    legal = 0
    for m, n, pingpong, out, axis in product(
        (64, 128, 256), range(16, 257, 16), (False, True), ("int8", "float16", "float32"), "mn"
    ):
        spec = spec_of(HopperConfig(m, n, pingpong=pingpong), out=out, axes=f"kk{axis}")
        if refusal(spec) is None:
            layout, legal = SharedLayout(spec), legal + 1
            assert layout.bytes <= SHARED_BYTES
            assert layout.stages >= 3
            if box := layout.out_box:
                assert layout.buffers >= 2
                assert box.bytes <= layout.buffer_bytes
                assert box.line_bytes in (16, 32, 64, 128)
    assert legal > 100


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (spec_of(PINGPONG, "float64"), "does not multiply float64"),
        (spec_of(HopperConfig(64, 64)), "whole wgmma"),
        (spec_of(HopperConfig(256, 256)), "registers"),
        (spec_of(PINGPONG, "int8", axes="knn"), "TMA cannot address"),
        (spec_of(PINGPONG, form="ragged_k"), "TMA cannot address"),
        (spec_of(HopperConfig(64, 16, pingpong=True), axes="knn"), "swizzle"),
        (spec_of(COOPERATIVE, form="ragged_n", gather=True), "multicast"),
    ],
)
def test_illegal_specs_are_refused(spec, reason):
    assert reason in refusal(spec)
