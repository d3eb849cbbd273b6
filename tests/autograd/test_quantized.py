"""Quantised operands under autograd and PyTorch's modes, against their dequantised twins."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import planner
from planner import Quantized, UnsupportedError
from tests.contracts.quantized import QuantizedGradientContract, fp8_blocks, mxfp4, normal
from tests.support.arrays import library_named


class TestOnTheHost(QuantizedGradientContract):
    @pytest.fixture
    def library(self):
        return library_named("torch-cpu")

    def test_a_traced_gate_with_extras(self, library):
        gate = planner.Activation(
            lambda g, up, size, shift: torch.tanh(g) * size * (up + shift), gate="interleaved"
        )
        ids, samples = (
            torch.tensor([[0], [3], [1]]),
            [mxfp4((4, 128, 64), size=0.2), mxfp4((4, 64, 64), seed=1)],
        )

        def layers(w_in, w_out, x, size):
            options = {"activation": gate, "extras": (size, 1.0)}
            y = planner.moe(x, w_in.mT, w_out.mT, ids, torch.ones(3, 1), **options)
            return y + planner.matmul(x, w_in[2].T, **options)

        self.compare(library, layers, samples, [normal((3, 64), "bfloat16"), normal((64,), "float32")])


def _layer(x, values, scales, w):
    own = Quantized(
        values, scales, block=(1, 32), dtype="float4_e2m1fn", scale_dtype="float8_e8m0fnu", tensor_scale=0.5
    )
    hidden = planner.matmul(x, own[1].T, activation="gelu")
    rounded = planner.quantize(hidden.detach(), "float8_e4m3fn", block=(1, 16))
    ids = torch.zeros(x.shape[0], 1, dtype=torch.int32)
    return (
        planner.moe(hidden, w.mT, w, ids, x[:, :1], activation="relu")
        + rounded.dequantize()
        + planner.matmul(rounded, w[0])
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_whole(dynamic):
    w = mxfp4((2, 32, 32)).on("torch-cpu")
    torch._dynamo.reset()
    results = []
    for run in (_layer, torch.compile(_layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")):
        x = torch.linspace(-1, 1, 5 * 32).reshape(5, 32).requires_grad_()
        y = run(x, w.values, w.scales, w)
        results.append((y, *torch.autograd.grad(y.sum(), x)))
    torch.testing.assert_close(*results)


def test_woven_weights_are_traced_whole_and_differentiated():
    w = mxfp4((2, 32, 32)).on("torch-cpu").mT
    ids, shares = torch.tensor([[0], [1], [1]]), torch.ones(3, 1)

    def layer(x, w):
        return planner.moe(planner.matmul(x, w[1]), w, w, ids, shares, activation="relu")

    found, compiled = [], torch.compile(layer, fullgraph=True, backend="aot_eager")
    for function, weights in ((layer, w), (compiled, planner.prepare(w, "b"))):
        y = function(leaf := torch.linspace(-1, 1, 96).reshape(3, 32).requires_grad_(), weights)
        found.append((y, *torch.autograd.grad(y.sum(), leaf)))
    torch.testing.assert_close(*found)


def test_precision_fp8_is_traced_whole():
    w = [fp8_blocks((2, 128, 128), seed=seed).on("torch-cpu").mT for seed in range(2)]
    x, ids, shares = torch.randn(3, 128).bfloat16(), torch.tensor([[0], [1], [1]]), torch.ones(3, 1)

    def layer(x):
        y = planner.matmul(x, w[0][0], precision="fp8", activation="gelu")
        return planner.moe(y, *w, ids, shares, activation=None, precision="fp8")

    found = []
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        y = function(leaf := x.clone().requires_grad_())
        found.append((y, *torch.autograd.grad(y.sum(), leaf)))
    torch.testing.assert_close(*found)


def test_fake_tensors_flops_and_autocast():
    w, x = mxfp4((6, 32)).on("torch-cpu"), torch.ones(5, 32)
    with FlopCounterMode(display=False) as counter:
        planner.matmul(x, w.T)
    assert counter.get_total_flops() == 2 * 5 * 6 * 32
    with torch.autocast("cpu"):
        assert torch.equal(planner.matmul(x, w.T), planner.matmul(x.bfloat16(), w.T))
    with FakeTensorMode():
        q = planner.quantize(torch.empty(3, 6, 33), "int4", block=(1, 8))
        y = planner.matmul(torch.empty(5, 33, dtype=torch.float16), q.mT)
        assert (y.shape, y.dtype, q.mT.dequantize().shape) == ((3, 5, 6), torch.float16, (3, 33, 6))


def test_an_fp8_operand_beside_a_quantised_one_gives_the_factors_their_gradients():
    w, x = mxfp4((6, 32)).on("torch-cpu"), torch.linspace(-1, 1, 64).reshape(2, 32).to(torch.float8_e4m3fn)
    alpha = torch.ones(6, requires_grad=True)
    planner.matmul(x, w.T, alpha=alpha).sum().backward()
    torch.testing.assert_close(alpha.grad, (x.float() @ w.dequantize().T).sum(0))


def test_a_change_to_a_saved_weight_is_noticed():
    w = mxfp4((6, 32)).on("torch-cpu")
    y = planner.matmul(torch.ones(5, 32, requires_grad=True), w.T)
    w.scales.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_gradient_that_would_be_dropped_is_refused():
    x, scales = torch.ones(4, 4, requires_grad=True), torch.ones(4, 1, requires_grad=True)
    q = Quantized(torch.ones(4, 4, dtype=torch.int8), scales, block=(1, 4))
    for call in (
        lambda: planner.matmul(x.detach(), q),
        q.dequantize,
        lambda: planner.quantize(x, "int8", block=(1, 4)),
    ):
        with pytest.raises(UnsupportedError, match="detach"):
            call()
        with torch.no_grad():
            assert call().shape == (4, 4)
    with pytest.raises(UnsupportedError, match=r"Quantized\.stack"):
        planner.grouped_matmul([x], [q])
