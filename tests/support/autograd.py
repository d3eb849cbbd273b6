"""Compare a differentiable call with the same mathematics in PyTorch's float64 operators."""

import torch
from torch.nn import functional

PLAIN = {
    None: lambda z: z,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "silu": functional.silu,
}
GATES = {"swiglu": "silu", "geglu": "gelu"}


def activate(activation, z):
    if callable(activation):
        return activation(z)
    if activation in GATES:
        gate, up = z.tensor_split(2, dim=-1)
        return PLAIN[GATES[activation]](gate) * up
    return PLAIN[activation](z)


def normal(shape, dtype, device, scale=1.0, transposed=False):
    """A seeded leaf. A transposed one lies in memory with its last two axes swapped."""
    generator = torch.Generator().manual_seed(hash((*shape, round(1000 * scale))) % 2**31)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = (torch.randn(shape, dtype=wide, generator=generator) * scale).to(dtype).to(device)
    return (values.mT.contiguous().mT if transposed else values).requires_grad_()


def _widen(tensor):
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.cpu()
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().cpu().to(wide).requires_grad_(tensor.requires_grad)


def assert_close(actual, expected, dtype, name="the result", layers=1):
    """Each element within a few roundings in `dtype`, of itself or of a typical element. Zeros are exact."""
    assert actual.shape == expected.shape, name
    actual, expected = _widen(actual).detach(), _widen(expected).detach()
    unit = layers * torch.finfo(dtype).eps * (3 if dtype.itemsize < 4 else 32)
    nonzero = expected[expected != 0].abs()
    bound = unit * (expected.abs() + 2 * nonzero.square().mean().sqrt().nan_to_num())
    errors = (actual - expected).abs()
    assert (errors <= bound).all(), f"{name}: the error is up to {(errors / bound).max():.3g} times the bound"


def verify(function, reference, arguments, dtype, layers=1):
    """Both take the tensors in `arguments` as keywords. `dtype` is the narrowest type on the way."""
    wide = {name: _widen(tensor) for name, tensor in arguments.items()}
    out, expected = function(**arguments), reference(**wide)
    assert_close(out, expected, dtype, layers=layers)
    grad = normal(out.shape, out.dtype, out.device, scale=0.9).detach()
    names = [name for name, tensor in arguments.items() if tensor.requires_grad]
    gradients = torch.autograd.grad(out, [arguments[name] for name in names], grad)
    wanted = torch.autograd.grad(
        expected, [wide[name] for name in names], _widen(grad), materialize_grads=True
    )
    for name, actual, true in zip(names, gradients, wanted, strict=True):
        narrowest = max(dtype, actual.dtype, key=lambda kind: torch.finfo(kind).eps)
        assert_close(actual, true, narrowest, f"the gradient of {name}", layers)
    return out, dict(zip(names, gradients, strict=True))


def reference_moe(
    x, w_in, w_out, expert_ids, expert_weights, activation="swiglu", bias_in=None, bias_out=None
):
    out = torch.zeros_like(x)
    for expert in range(len(w_in)):
        tokens, slots = torch.where(expert_ids == expert)
        hidden = activate(activation, x[tokens] @ w_in[expert] + (0 if bias_in is None else bias_in[expert]))
        part = hidden @ w_out[expert] + (0 if bias_out is None else bias_out[expert])
        out = out.index_add(0, tokens, part * expert_weights[tokens, slots, None])
    return out


def moe_arguments(
    device,
    dtype,
    tokens=37,
    hidden=32,
    inner=24,
    experts=5,
    top_k=3,
    *,
    gated=True,
    biases=False,
    transposed=True,
):
    """Expert 1 gets no token, and some slots are dropped."""
    width = inner * (2 if gated else 1)
    ids = torch.randint(-1, experts + 1, (tokens, top_k), generator=torch.Generator().manual_seed(0))
    arguments = {
        "x": normal((tokens, hidden), dtype, device),
        "w_in": normal((experts, hidden, width), dtype, device, hidden**-0.5, transposed),
        "w_out": normal((experts, inner, hidden), dtype, device, inner**-0.5, transposed),
        "expert_ids": ids.masked_fill(ids == 1, 0).to(device),
        "expert_weights": normal((tokens, top_k), torch.promote_types(dtype, torch.float32), device, 0.5),
    }
    if biases:
        arguments["bias_in"] = normal((experts, width), dtype, device, 0.3)
        arguments["bias_out"] = normal((experts, hidden), dtype, device, 0.4)
    return arguments
