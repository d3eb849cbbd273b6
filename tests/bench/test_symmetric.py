"""The `symmetric` suite's checks, in NumPy."""

import numpy as np
import pytest

from planner.bench import symmetric
from planner.bench.toolkit import Toolkit
from planner.tuning.judging import WrongResultError


@pytest.mark.parametrize("dtype", ["float64", "complex64", "bfloat16"])
def test_right_results_pass_and_the_wrong_triangle_does_not(dtype, monkeypatch):
    def lower_only(toolkit, gram, a, out, fill):
        return lambda: np.copyto(out, a.T.conj() @ a, where=np.tri(gram.n, dtype=bool))

    monkeypatch.setattr(symmetric, "_cublas_triangle", lower_only)
    ours, whole, *triangular = symmetric._trial(symmetric.Gram(dtype, 70, 300), Toolkit()).contenders
    for contender in (ours, whole, *triangular[1:]):  # cuBLAS's upper triangle is a row-major lower one.
        contender.check()
    for contender in triangular[:1]:
        with pytest.raises(WrongResultError):
            contender.check()
