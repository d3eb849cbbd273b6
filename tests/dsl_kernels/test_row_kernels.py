"""The row kernels compile without a GPU, and their PTX keeps their promises."""

import re

import pytest

from dsl_kernels import jit
from dsl_kernels.rows import specs
from planner import Activation
from planner.arrays import Description
from planner.ops.device_rows import widest_strip

pytest.importorskip("cutlass")

GATED = Activation(lambda gate, up, s, t: (gate * s).clamp(max=t) * up, gate="interleaved").expression
VECTORISED = [
    specs.Gather(2, 8, "int64"),
    specs.Reduce("bfloat16", 8, "sum", "int64", "float32"),
    specs.Reduce("float16", 8, "won", "int32", chunked=True),
    specs.Reduce("float32", 4, "argmax", "int32"),
    specs.Reduce("bfloat16", 8, "max_and_rows", "int64"),
    specs.AddByKey(specs.Reduce("bfloat16", 8, "won", "int32", chunked=True), "float32"),
    specs.Dot("bfloat16", "float32", "float32", 8, "int64"),
    specs.Activate("swiglu", "float32", "bfloat16", 4),
    specs.Activate(None, "float32", "float16", 4),
    specs.ActivateScaled("swiglu", 4),
    specs.ActivateBackward("geglu", "bfloat16", "bfloat16", 8, "float32"),
    specs.Activate(GATED, "bfloat16", "bfloat16", 8, ("bfloat16", None)),
    specs.ActivateScaled(GATED, 4, ("bfloat16", None)),
    specs.ActivateBackward(GATED, "bfloat16", "bfloat16", 8, "float32", ("bfloat16", None), (0,)),
]
SCALAR = [
    specs.Reduce("float64", 1, "share", "int64"),
    specs.SortPass("int64"),
    specs.RunningMaximum("int32"),
    specs.Search(),
    specs.DropRepeats(),
]


@pytest.mark.parametrize("spec", VECTORISED + SCALAR, ids=str)
def test_compiles_with_wide_loads_and_no_float_atomics(spec):
    ptx = jit.ptx(jit.Kernel(spec.entry, spec, "sm_80"))
    assert ("ld.global.v4.b32" in ptx) == (spec in VECTORISED)
    assert not re.search(r"\b(atom|red)\.\S*f(16|32|64)", ptx)


@pytest.mark.parametrize(
    ("width", "strides", "address", "strip"),
    [(64, (64, 1), 0, 8), (12, (16, 1), 0, 4), (64, (66, 1), 0, 2), (64, (-64, 1), 8, 4), (64, (1, 9), 0, 1)],
)
def test_strips_stay_aligned(width, strides, address, strip):
    assert widest_strip(width, Description("bfloat16", (9, width), strides, 0, address)) == strip
