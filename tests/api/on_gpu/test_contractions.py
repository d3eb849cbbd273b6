"""`einsum` and `tensordot` on a GPU. Their products are `matmul`'s, so one route with no kernels serves."""

import numpy as np
import pytest

from tests.contracts.contractions import Contractions

pytestmark = pytest.mark.gpu


class TestCuPy(Contractions):
    backend, examples = "cublas", 24  # CuPy compiles a copy or a sum for each new rank.

    def put(self, values):
        import cupy

        return cupy.asarray(values)

    def get(self, array):
        return array.get()


class TestPyTorch(Contractions):
    backend, examples = "cublas", 60

    def put(self, values):
        import torch

        return torch.tensor(np.asarray(values), device="cuda")

    def get(self, array):
        return array.numpy(force=True)
