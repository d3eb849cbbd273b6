"""The portable kernel on quantised operands."""

import numpy as np
import pytest

from tests.support.arrays import Guarded, library_named
from tests.support.decoding import CASES, EVERY_CODE, check_every_code

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_type_layout_and_form(case):
    case.check(library_named("torch"))


@pytest.mark.parametrize("types", EVERY_CODE, ids=" ".join)
def test_every_code_against_every_scale_byte(types):
    check_every_code(library_named("torch"), *types)


def test_a_block_takes_many_tiles():
    CASES[2].check(library_named("torch"), max_sms=2)


def test_a_split_sum_repeats_its_bits():
    case, library = CASES[1], library_named("torch")
    out = Guarded(library, case.expected()[0].shape, case.out)
    plan, arguments, terms = case.plan(library, case.configs[1], out.array)
    assert len({library.read(plan(*arguments, **terms)).tobytes() for _ in range(100)}) == 1
    assert np.isfinite(out.read()).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("case", [CASES[0], CASES[2], CASES[5]], ids=str)
def test_arrays_that_end_at_the_edge_of_mapped_memory(case):
    from tests.support.edge import EdgeCuPy

    with EdgeCuPy() as library:
        case.check(library)
