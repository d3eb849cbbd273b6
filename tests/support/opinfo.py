"""Runs PyTorch's OpInfo samples with every call forced our way: `python -m tests.support.opinfo cpu host`.

It is a program, since importing OpInfo changes the settings of PyTorch and of Hypothesis.
"""

import sys
from functools import partial, reduce

import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.contracts.accelerated import Accelerated

OPERATIONS = ["matmul", "mm", "bmm", "addmm", "baddbmm", "tensordot", "einsum", "nn.functional.linear"]


def plain(info, sample, **more):
    """OpInfo holds the functions as they were when it was imported."""
    function = reduce(getattr, info.name.split("."), torch)
    if info.name == "einsum":
        return function(*sample.args, sample.input)
    return function(sample.input, *sample.args, **sample.kwargs, **more)


@torch.no_grad()
def into_out(info, sample):
    out = torch.full_like(plain(info, sample), torch.nan)
    assert plain(info, sample, out=out) is out
    return out


def in_place(info, sample):
    return getattr(sample.input.detach().clone(), f"{info.name}_")(*sample.args, **sample.kwargs)


def gradients(info, sample):
    given = [*(sample.input if info.name == "einsum" else [sample.input]), *sample.args]
    leaves = [each for each in given if isinstance(each, torch.Tensor) and each.requires_grad]
    result = plain(info, sample)
    grad = torch.arange(result.numel(), device=result.device).remainder(5).reshape(result.shape)
    return torch.cat([each.flatten() for each in torch.autograd.grad(result, leaves, grad.to(result.dtype))])


def main():
    check, routed = Accelerated(), {}
    check.device, check.backend = sys.argv[1:]
    for info in (info for info in op_db if info.name in OPERATIONS):
        forms = [plain, gradients, *[into_out] * (info.name != "einsum"), *[in_place] * ("add" in info.name)]
        for dtype in torch.float64, torch.complex128:
            for sample in info.sample_inputs(check.device, dtype, requires_grad=True):
                for form in forms:
                    name = f"{info.name} {form.__name__}"
                    try:
                        report = check.same(partial(form, info, sample), rtol=1e-11, atol=1e-11).report()
                    except AssertionError as error:
                        error.add_note(f"{name}: {sample.summary()}")
                        raise
                    routed[name] = routed.get(name, 0) + report.routed
        for error in info.error_inputs(check.device) if info.error_inputs_func else ():
            check.same(partial(plain, info, error.sample_input))
    assert all(routed.values()) and all(f"{name} plain" in routed for name in OPERATIONS), routed
    print(routed)


if __name__ == "__main__":
    main()
