"""The portable kernel and its companions compile, with no GPU, to the intended instructions."""

from dataclasses import replace

import pytest

import planner
from dsl_kernels import gemm, jit, split_sum
from dsl_kernels.elements import BYTE_INTEGERS, FLOATS
from dsl_kernels.pack import Pack
from dsl_kernels.portable.config import accumulator, configs, refusal
from dsl_kernels.spec import EpilogueSpec, GemmSpec, OperandSpec

SMALLEST_SHARED_LIMIT = 99 * 1024  # Compute capabilities 8.6, 8.9 and 12.0.


def spec_of(a, b=None, layout="KN", form="dense", tf32=False, config=None):
    """`layout` has A's and B's contiguous axis, in capitals if aligned."""
    operands = [OperandSpec(t, x.lower(), x.isupper()) for t, x in zip((a, b or a), layout, strict=True)]
    epilogue = EpilogueSpec(accumulator(a, tf32), "float32")
    return GemmSpec(
        config or configs(a, tf32)[-1], *operands, OperandSpec("float32", "n"), epilogue, form, tf32
    )


def ptx_of(kernel):
    pytest.importorskip("cutlass")
    return jit.ptx(kernel)


@pytest.mark.parametrize(
    ("arch", "spec", "present", "absent"),
    [
        ("sm_80", spec_of("float64"), ["m8n8k4.row.col.f64", "cp.async.cg"], ["griddepcontrol"]),
        ("sm_80", spec_of("float8_e4m3fn", layout="KK"), ["m16n8k16.row.col.f32.f16.f16"], ["e4m3x2"]),
        ("sm_89", spec_of("float8_e5m2", "float8_e4m3fn"), ["cvt.rn.f16x2.e4m3x2"], ["griddepcontrol"]),
        ("sm_90a", spec_of("float32", layout="mk"), ["m16n8k8.row.col.f64", "cp.async.ca"], ["tf32"]),
        ("sm_90a", spec_of("int8", "uint8", form="list"), ["m16n8k32.row.col.s32.s8.u8"], ["satfinite"]),
        ("sm_100", spec_of("float32", form="ragged_k", tf32=True), ["cvt.rna.tf32", "f32.tf32.tf32"], []),
        ("sm_120", spec_of("bfloat16", form="ragged_m"), ["f32.bf16.bf16", "x4.trans", "redux.sync"], []),
    ],
)
def test_gemm_instructions(arch, spec, present, absent):
    text = ptx_of(gemm.kernel(spec, arch))
    assert f".target {arch}" in text
    assert [word for word in present if word not in text] == []
    assert [word for word in [*absent, ".local"] if word in text] == []


@pytest.mark.parametrize(
    ("dtype", "vector", "count"),
    [("float64", "v2.b64", 16), ("float32", "v2.b32", 16), ("float16", "v4.b32", 4)],
)
def test_c_and_the_result_move_in_vectors(dtype, vector, count):
    spec = spec_of(dtype)
    epilogue = replace(spec.epilogue, out=dtype, terms=(("c", dtype),))
    text = ptx_of(gemm.kernel(replace(spec, epilogue=epilogue), "sm_80"))
    assert text.count(f"ld.global.{vector}") == text.count(f"st.global.{vector}") == count
    assert text.rindex("prefetch.global.L2") < text.index("mma.sync")


@pytest.mark.parametrize(("arch", "axis"), [("sm_80", 1), ("sm_90a", 2)])
def test_pack_moves_whole_chunks(arch, axis):
    text = ptx_of(Pack(2, (1, 9, 9), (0, 9, 1), axis).kernel(arch))
    assert "ld.global.v4" in text
    assert "st.global.v4" in text
    assert ("st.shared" in text) == (axis == 1)
    assert ("griddepcontrol.wait" in text) == (arch == "sm_90a")


def test_split_sum_reads_parts_together_and_uses_no_atomics():
    spec = split_sum.SplitSumSpec(OperandSpec("float32", "n"), EpilogueSpec("float32", "bfloat16"))
    text = ptx_of(split_sum.kernel(spec, "sm_90a"))
    assert text.count("ld.global.v4") == 8
    assert text.index("griddepcontrol.wait") < text.index("ld.global")
    assert "atom." not in text
    assert "red." not in text


@pytest.mark.parametrize("dtype", sorted(FLOATS | BYTE_INTEGERS))
def test_listed_tiles_are_legal_on_every_gpu(dtype):
    for tf32 in {False, dtype == "float32"}:
        for config in configs(dtype, tf32):
            assert refusal(spec_of(dtype, tf32=tf32, config=config)) is None
            assert config.blocks_per_sm(dtype, SMALLEST_SHARED_LIMIT) >= 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"n": 96}, "powers of two"),
        ({"warps_m": 4}, "32 rows"),
        ({"n": 256}, "a thread"),
        ({"k": 32}, "deep"),
    ],
)
def test_illegal_tiles_are_refused(change, reason):
    assert reason in refusal(spec_of("float16", config=replace(configs("float16")[-1], **change)))


def test_a_short_kernel_takes_just_its_own_addresses():
    """The launcher refuses a wrong count of arguments before it looks for a GPU."""
    x = planner.Spec((64, 64), "float16")
    (kernel,) = planner.plan(x, x, c=x, backend="cutlass", target="a100").candidate.kernels
    with pytest.raises(TypeError, match=r"[Ee]xpect\w* 10"):
        jit.load(kernel)()
