"""Results and gradients on PyTorch tensors. `device` and `dtype` are fixtures."""

import functools
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

import planner
import planner.torch
from tests.support.autograd import activate, assert_close, moe_arguments, normal, reference_moe, verify

OFFSETS = [3, 19, 19, 20, 43]  # of 48: some rows are unowned, and a group is empty
SHAPES = {"rows": ((48, 16), (4, 16, 32)), "sum": ((24, 48), (48, 32)), "columns": ((4, 24, 16), (16, 48))}


def reference_product(a, b, c=None, bias=None, alpha=1.0, beta=1.0, row_scale=None, activation=None):
    def across(vector):
        return vector.unsqueeze(-2) if torch.is_tensor(vector) and vector.ndim > 1 else vector

    z = across(alpha) * (a @ b) * (1 if row_scale is None else row_scale.unsqueeze(-1))
    return activate(activation, z + (0 if c is None else beta * c) + (0 if bias is None else across(bias)))


def reference_grouped(a, b, offsets, c=None, activation=None, beta=1.0, **vectors):
    """Each group's epilogue runs on the whole product, of which the group's own part is kept."""
    parts = []
    for group, (begin, end) in enumerate(pairwise(offsets.tolist())):
        own = {n: v[group] if torch.is_tensor(v) and v.ndim == 2 else v for n, v in vectors.items()}
        whole = functools.partial(reference_product, activation=activation, beta=beta, **own)
        places = torch.arange(a.shape[0] if b.ndim == 3 else b.shape[a.ndim - 2])
        owned = (places >= begin) & (places < end)
        if b.ndim == 3:
            parts.append(whole(a, b[group], c) * owned[:, None])
        elif a.ndim == 3:
            parts.append(whole(a[group], b, c) * owned)
        else:
            parts.append(whole(a * owned, b, None if c is None else c[group]))
    return torch.stack(parts) if a.ndim == b.ndim else sum(parts)


def leaves(device, dtype, **shapes):
    """Scales are float32, and `b` is stored as a layer's weights are."""
    return {
        name: normal(
            shape,
            torch.float32 if name in ("alpha", "row_scale") else dtype,
            device,
            scale=0.25 + 0.1 * place,
            transposed=name == "b" and len(shape) > 1,
        )
        for place, (name, shape) in enumerate(shapes.items())
    }


def scale_dtype(dtype, arguments):
    """Two float32 scales may be multiplied in float32."""
    return torch.float32 if dtype.itemsize > 4 and "row_scale" in arguments else dtype


class Products:
    @pytest.mark.parametrize(
        ("a", "b"),
        [
            ((24, 16), (16, 32)),
            ((2, 3, 24, 16), (16, 32)),
            ((24, 16), (3, 16, 32)),
            ((2, 1, 24, 16), (3, 16, 32)),
            ((16,), (3, 16, 32)),
            ((3, 24, 16), (16,)),
            ((16,), (16,)),
            ((0, 16), (16, 32)),
            ((24, 0), (0, 32)),
        ],
        ids=str,
    )
    def test_broadcasting(self, device, dtype, a, b):
        verify(planner.matmul, reference_product, leaves(device, dtype, a=a, b=b), dtype)

    @pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu", "swiglu", "geglu"])
    def test_activations(self, device, dtype, activation):
        arguments = leaves(device, dtype, a=(3, 24, 16), b=(16, 32), bias=(32,))
        functions = (functools.partial(f, activation=activation) for f in (planner.matmul, reference_product))
        out, gradients = verify(*functions, arguments, dtype)
        assert out.dtype == dtype
        assert gradients["b"].stride() == arguments["b"].stride()

    def test_whole_epilogue(self, device, dtype):
        shapes = {"c": (24, 1), "bias": (3, 32), "alpha": (3, 32), "row_scale": (24,)}
        arguments = leaves(device, dtype, a=(3, 24, 16), b=(3, 16, 32), **shapes)
        functions = (
            functools.partial(f, beta=-2, activation="silu") for f in (planner.matmul, reference_product)
        )
        verify(*functions, arguments, scale_dtype(dtype, arguments))

    @pytest.mark.parametrize(
        ("form", "options", "shapes"),
        [
            ("rows", {"alpha": 0.5}, {}),
            ("rows", {"activation": "swiglu"}, {"bias": (4, 32)}),
            ("rows", {"beta": 3}, {"bias": (32,), "c": (48, 32), "alpha": (4, 32), "row_scale": (48,)}),
            ("sum", {}, {}),
            ("sum", {"activation": "gelu"}, {"bias": (4, 32), "c": (4, 24, 32), "alpha": ()}),
            ("columns", {}, {}),
            ("columns", {"activation": "relu"}, {"bias": (48,), "alpha": (4, 48), "row_scale": (4, 24)}),
        ],
        ids=str,
    )
    def test_grouped(self, device, dtype, form, options, shapes):
        a, b = SHAPES[form]
        arguments = leaves(device, dtype, a=a, b=b, **shapes) | {
            "offsets": torch.tensor(OFFSETS, device=device)
        }
        functions = (functools.partial(f, **options) for f in (planner.grouped_matmul, reference_grouped))
        verify(*functions, arguments, scale_dtype(dtype, arguments))

    def test_ends_in_a_list(self, device, dtype):
        verify(
            functools.partial(planner.grouped_matmul, ends=OFFSETS[1:]),
            functools.partial(reference_grouped, offsets=torch.tensor([0, *OFFSETS[1:]])),
            leaves(device, dtype, a=(48, 16), b=(4, 16, 32), bias=(4, 32)),
            dtype,
        )

    def test_lists(self, device, dtype):
        def ours(a, b, other, bias):
            results = planner.grouped_matmul([a, other], [b, b], bias=[bias, None], alpha=[2.0, 3.0])
            return torch.cat(results)

        def reference(a, b, other, bias):
            return torch.cat([2 * a @ b + bias, 3 * other @ b])

        verify(
            ours, reference, leaves(device, dtype, a=(24, 16), b=(16, 32), other=(8, 16), bias=(32,)), dtype
        )

    @pytest.mark.parametrize("form", [*SHAPES, "batch"])
    def test_grouped_mm(self, device, dtype, form):
        a, b = SHAPES.get(form, ((4, 24, 16), (4, 16, 32)))
        offsets = torch.tensor([0, *OFFSETS[1:]], dtype=torch.int32)
        offs = None if form == "batch" else offsets[1:].to(device)
        reference = (
            reference_product if form == "batch" else functools.partial(reference_grouped, offsets=offsets)
        )
        verify(
            lambda a, b: planner.torch.grouped_mm(a, b, offs=offs),
            reference,
            leaves(device, dtype, a=a, b=b),
            dtype,
        )


def clamped_gate(z):
    return z[:, ::2].clamp(max=7) * torch.sigmoid(z[:, 1::2])


class Experts:
    @pytest.mark.parametrize(
        ("activation", "options"),
        [
            ("swiglu", {}),
            ("swiglu", {"tokens": 700, "top_k": 4, "biases": True, "transposed": False}),
            ("swiglu", {"tokens": 300, "experts": 600, "hidden": 8, "inner": 8}),
            ("geglu", {"hidden": 13, "inner": 7}),
            ("gelu_tanh", {"gated": False, "top_k": 1}),
            (clamped_gate, {"biases": True}),
            ("swiglu", {"tokens": 0, "biases": True}),
            ("swiglu", {"top_k": 0}),
        ],
        ids=lambda value: getattr(value, "__name__", str(value)),
    )
    def test_moe(self, device, dtype, activation, options):
        arguments = moe_arguments(device, dtype, **options)
        ours, reference = (functools.partial(f, activation=activation) for f in (planner.moe, reference_moe))
        out, gradients = verify(ours, reference, arguments, dtype)
        assert out.dtype == dtype
        assert all(gradients[name].stride() == arguments[name].stride() for name in ("w_in", "w_out"))
        with torch.no_grad():
            assert_close(ours(**arguments), out, dtype)

    @pytest.mark.parametrize("name", ["x", "w_in", "w_out", "expert_weights", "bias_in", "bias_out"])
    def test_one_argument_needs_a_gradient(self, device, dtype, name):
        arguments = moe_arguments(device, dtype, biases=True)
        arguments = {key: value if key == name else value.detach() for key, value in arguments.items()}
        verify(planner.moe, reference_moe, arguments, dtype)

    def test_dropped_slots_ignore_nan(self, device, dtype):
        arguments = moe_arguments(device, dtype, biases=True)
        ids = arguments["expert_ids"]
        ids[5] = torch.tensor([-7, 2**40, 5])
        dropped = (ids < 0) | (ids >= 5)
        with torch.no_grad():
            arguments["x"][5] = arguments["w_in"][1] = arguments["expert_weights"][dropped] = torch.nan
        out, gradients = verify(planner.moe, reference_moe, arguments, dtype)
        assert not (out[5].any() or gradients["x"][5].any() or gradients["expert_weights"][dropped].any())

    def test_backward_twice_gives_the_same_bits(self, device, dtype):
        """The last pass overwrites what the forward pass kept; the earlier ones must not."""
        arguments = moe_arguments(device, dtype, tokens=700, top_k=4, biases=True, transposed=False)
        inputs = [tensor for tensor in arguments.values() if tensor.requires_grad]
        loss = planner.moe(**arguments).sum()
        first, *others = (
            torch.autograd.grad(loss, inputs, retain_graph=keep) for keep in (True, True, False)
        )
        assert all(torch.equal(one, two) for other in others for one, two in zip(first, other, strict=True))

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing(self, device, dtype, reentrant):
        arguments = moe_arguments(device, dtype)
        (expected,) = torch.autograd.grad(planner.moe(**arguments).sum(), arguments["w_in"])
        out = torch.utils.checkpoint.checkpoint(planner.moe, *arguments.values(), use_reentrant=reentrant)
        out.sum().backward()
        assert torch.equal(arguments["w_in"].grad, expected)


class Embeddings:
    def test_lookup(self, device, dtype):
        def reference(weight, indices):
            return functional.embedding(indices, weight) * (indices != 2).unsqueeze(-1)

        arguments = leaves(device, dtype, weight=(9, 16)) | {
            "indices": torch.arange(30, device=device).view(5, 6) % 7
        }
        verify(lambda **given: planner.embedding(**given, padding_idx=2).mul_(1), reference, arguments, dtype)

    @pytest.mark.parametrize("mode", ["sum", "mean", "max"])
    def test_bags(self, device, dtype, mode):
        arguments = leaves(
            device, dtype, weight=(9, 16), **({"per_sample_weights": (30,)} if mode == "sum" else {})
        )
        arguments["indices"] = torch.arange(30, device=device) % 7
        arguments["offsets"] = torch.tensor([0, 4, 4, 17], device=device)
        options = {"mode": mode, "padding_idx": 2}
        verify(
            functools.partial(planner.embedding_bag, **options),
            lambda indices, **given: functional.embedding_bag(indices, **given, **options),
            arguments,
            dtype,
        )


def small_model(
    table, router, x, w_in, w_out, expert_ids, expert_weights, bias_in, bias_out, library=planner
):
    """Every differentiable function, one after another."""
    tokens = torch.arange(len(x), device=x.device)
    offsets = torch.arange(len(w_in) + 1, device=x.device) * (len(x) // len(w_in))
    x = x + library.embedding(table, tokens % len(table))
    x = library.matmul(x, router, bias=bias_out[0], activation="gelu")
    x = library.moe(x, w_in, w_out, expert_ids, expert_weights, bias_in=bias_in, bias_out=bias_out)
    x = library.grouped_matmul(x, w_in, offsets, bias=bias_in)
    return library.embedding_bag(x, tokens, offsets, mode="mean")


class InPlainPyTorch:
    embedding = staticmethod(lambda weight, indices: weight[indices])
    matmul, moe, grouped_matmul = map(staticmethod, (reference_product, reference_moe, reference_grouped))
    embedding_bag = staticmethod(
        lambda weight, indices, *rest, mode: functional.embedding_bag(indices, weight, *rest, mode=mode)
    )


def model_arguments(device, dtype, tokens=45):
    return leaves(device, dtype, table=(7, 32), router=(32, 32)) | moe_arguments(
        device, dtype, tokens, biases=True
    )


class Modes:
    def test_autocast(self, device):
        arguments = model_arguments(device, torch.float32)
        casting = torch.autocast(device, torch.bfloat16)
        reference = functools.partial(small_model, library=InPlainPyTorch)
        out, gradients = verify(casting(small_model), reference, arguments, torch.bfloat16, layers=4)
        assert out.dtype == torch.bfloat16
        assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}
        with torch.no_grad(), casting:
            assert_close(small_model(**arguments), out, torch.bfloat16)
            x, router = arguments["x"], arguments["router"]
            assert planner.matmul(x, router).dtype == torch.bfloat16
            assert planner.matmul(x.double(), router.double()).dtype == torch.float64
            assert planner.embedding(x, arguments["expert_ids"].abs()).dtype == torch.float32

    def test_compiles_whole_with_any_number_of_tokens(self, device):
        def results(model, tokens):
            arguments = model_arguments(device, torch.bfloat16, tokens)
            out = model(**arguments)
            return out, *torch.autograd.grad(out.sum(), [t for t in arguments.values() if t.requires_grad])

        compiled = torch.compile(small_model, fullgraph=True, dynamic=True, backend="aot_eager")
        for tokens, stance in (45, "default"), (61, "fail_on_recompile"):
            with torch.compiler.set_stance(stance):
                assert all(map(torch.equal, results(compiled, tokens), results(small_model, tokens)))


class TrainingContract(Products, Experts, Embeddings, Modes):
    pass
