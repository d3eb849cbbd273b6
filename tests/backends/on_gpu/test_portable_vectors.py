"""The portable kernel moves c and the result in vectors or singly, as each lies. One kernel does both."""

import pytest

from planner.backends.cutlass import BACKEND
from planner.backends.cutlass.lowering import lower
from planner.backends.cutlass.portable import PORTABLE
from tests.support.arrays import ROWS, Layout
from tests.support.calls import Call
from tests.support.elements import Values

pytestmark = pytest.mark.gpu

PADDED, SHIFTED = Layout("rows", "padded"), Layout("rows", "shifted")


def verify_on(config, call):
    plan = call.plan("cutlass")
    problem, device = plan.problem, plan.candidate.device
    (choice,) = (each for each in PORTABLE.tilings(problem) if str(each) == config)
    call.verify(plan.with_candidate(BACKEND.candidate(problem, device, lower(problem, device, choice))))


@pytest.mark.parametrize(
    ("dtype", "addend", "out_dtype", "tile"),
    [
        ("float64", "float64", "float64", "128x128x16"),
        pytest.param("bfloat16", "float32", "bfloat16", "64x64x64", marks=pytest.mark.sanitize),
        ("float16", "float16", "float32", "128x128x64"),
    ],
)
def test_c_and_the_result(dtype, addend, out_dtype, tile, k=40):
    draw = Values().small_integers

    def verify(n, c, c_layout, out_layout, **keywords):
        a, b = draw((2, 139, k), dtype), draw((2, k, n), dtype)
        layouts = {"a": PADDED, "b": Layout("columns", "padded"), "c": c_layout, "out": out_layout}
        call = Call("cupy", a, b, c=c, out_dtype=out_dtype, layouts=layouts, exact=True, **keywords)
        verify_on(f"portable {tile}", call)

    # Lines that end with a tile, with a vector, with a pair and with neither.
    for n in (128, 136, 170, 171):
        for layouts in ((PADDED, PADDED), (SHIFTED, ROWS), (ROWS, SHIFTED)):
            verify(n, draw((2, 139, n), addend), *layouts, beta=-2)
    verify(136, draw(136, addend), ROWS, ROWS)
    verify(136, draw((139, 1), addend), ROWS, ROWS)
    verify(136, draw((139, 136), addend), Layout("columns"), ROWS)
    if addend == out_dtype:
        verify(136, draw((2, 139, 136), addend), PADDED, PADDED, in_place=True)
