"""Both libraries under `accelerate()` on a GPU. Most calls are forced to `cublas`, which needs no kernels."""

import numpy as np
import pytest

import planner
from tests.support.accelerated import forced, reasons

torch = pytest.importorskip("torch")
from tests.contracts.accelerated import Accelerated  # noqa: E402

pytestmark = pytest.mark.gpu


class TestPyTorch(Accelerated):
    device, backend = "cuda", "cublas"

    def test_grouped_mm(self):
        a, b = (self.random(*shape, dtype=torch.bfloat16) for shape in [(24, 16), (3, 16, 8)])
        ends = torch.tensor([8, 16, 24], dtype=torch.int32, device="cuda")
        self.backend = "cutlass"
        assert self.same(lambda: torch._grouped_mm(a, b, offs=ends)).report().routed == 1

    def test_a_capture_is_left_to_pytorch(self):
        a, graph = self.random(8, 8), torch.cuda.CUDAGraph()
        true = a @ a
        with forced(self.backend) as acceleration, torch.cuda.graph(graph):
            result = a @ a
        graph.replay()
        assert torch.equal(result, true) and "captured" in reasons(acceleration)


def test_cupy():
    import cupy

    a, b = cupy.asarray(np.random.default_rng(0).integers(-4, 5, (2, 4, 4, 4, 4)).astype("float64"))
    x, y = a.reshape(16, 16), b.reshape(16, 16)
    for call in (
        lambda: a @ b[0],
        lambda: x.T @ y,
        lambda: cupy.dot(a, y[:4]),
        lambda: cupy.matmul(x, y, out=cupy.full((16, 16), np.nan).T),
        lambda: cupy.tensordot(a, b, ([0, 2], [3, 1])),
        lambda: cupy.einsum("abij,icjd->dcba", a, b),
    ):
        true = call()
        with forced("cublas") as acceleration:
            result = call()
        assert (type(result), result.dtype, result.strides) == (type(true), true.dtype, true.strides)
        np.testing.assert_array_equal(result.get(), true.get())
        assert (acceleration.report().routed, acceleration.report().declined) == (1, 0)


def test_a_large_float64_product_is_routed_by_itself(large_memory):
    import cupy

    a, b = cupy.random.RandomState(0).standard_normal((2, 8192, 8192))
    with planner.accelerate() as acceleration:
        for _ in range(3):  # The first may not repay planning.
            result = a @ b
    assert acceleration.report().rows[0][2:] == (True, "ozaki, float64")
    np.testing.assert_allclose(result[:2].get(), a[:2].get() @ b.get(), rtol=0, atol=1e-11)
