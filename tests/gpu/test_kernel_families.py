"""One small call for each kernel family and form, few enough to run under compute-sanitizer:

compute-sanitizer --tool memcheck --error-exitcode 1 python -m pytest -m sanitize
"""

import pytest

from tests.contracts.grouped import RAGGED_FORMS, int32, listed, ragged
from tests.support.arrays import COLUMNS, CuPy, Layout
from tests.support.calls import Call
from tests.support.elements import Values

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize]


class Unpooled(CuPy):
    """The sanitizer knows only the driver's allocations, so each array ends where its own does."""

    margin_after = 0


@pytest.fixture
def library():
    library = Unpooled()
    with library.xp.cuda.using_allocator(None):
        yield library


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k", "spacing"),
    [
        ("bfloat16", 194, 72, 72, "compact"),
        ("bfloat16", 194, 67, 67, "compact"),
        ("bfloat16", 194, 72, 72, "strided"),
        ("bfloat16", 3, 264, 8200, "compact"),
        ("float32", 194, 72, 72, "compact"),
        ("int8", 194, 80, 80, "compact"),
    ],
)
def test_dense(library, dtype, m, n, k, spacing):
    values, addend = Values(), "int32" if dtype == "int8" else dtype
    a, b = values.small_integers((m, k), dtype), values.small_integers((k, n), dtype)
    addends = {"c": values.small_integers((m, n), addend), "bias": values.small_integers(n, addend)}
    Call(library, a, b, **addends, layouts={"a": Layout(spacing=spacing), "b": COLUMNS}, exact=True).verify(
        "cutlass"
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("form", [*RAGGED_FORMS, "list"])
def test_grouped(library, form, dtype):
    if form == "list":
        operands = listed([(size, 72, 72) for size in (1, 63, 130)], dtype)
    else:
        operands = ragged(form, 4, 194, side=72, dtype=dtype) | {"offsets": int32([2, 3, -7, 64, 500])}
    Call(library, **operands, exact=True).verify("cutlass")


def test_gate(library):
    values = Values()
    a, b, bias = values.random((300, 64)), values.random((3, 64, 400)), values.random((3, 400))
    epilogue = {"bias": bias, "alpha": 0.25, "activation": "swiglu"}
    Call(library, a, b, ends=int32([1, 170, 300]), **epilogue, layouts={"b": COLUMNS}).verify("cutlass")
