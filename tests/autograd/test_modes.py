"""Every public function under each of PyTorch's modes."""

import contextlib
import io
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import CrossRefFakeMode, FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import planner
from planner import PlannerError, UnsupportedError
from tests.support.autograd import assert_close
from tests.support.functions import CASES, ROWS, expected, gradient_for, leaves_of, tensors_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

PLANS = {"plan", "plan's call", "grouped plan"}
NEED_MEMORY = {*PLANS, "prepare"}
NEED_VALUES = {*NEED_MEMORY, "jagged of unknown size"}
CLOSE_OVER = {"prepared operand", "quantised operand", "moe with a quantised weight"}  # ordinary tensors
TRACEABLE = [name for name in CASES if name not in NEED_VALUES]
DIFFERENTIABLE = [name for name, case in CASES.items() if case.differentiable]

each_function = pytest.mark.parametrize("name", CASES)
each_differentiable = pytest.mark.parametrize("name", DIFFERENTIABLE)


def verify(name, out, tensors=(), variant=0, rows=ROWS, dtype=torch.float32):
    """The result, and the gradients of those `tensors` that need one."""
    leaves = leaves_of(tensors)
    found = [out, *(torch.autograd.grad(out, leaves, gradient_for(out)) if leaves else ())]
    for place, actual in enumerate(found):
        assert_close(actual, expected(name, variant, rows)[place], dtype, f"{name}, array {place}", layers=2)


def refused_if(condition, error=UnsupportedError):
    return pytest.raises(error) if condition else contextlib.nullcontext()


def test_the_table_has_every_public_function():
    called = set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code.co_name))
    try:
        for name, case in CASES.items():
            case.call(*tensors_of(name))
    finally:
        sys.setprofile(None)
    public = {*planner.__all__, *planner.jagged.__all__, "grouped_mm"} - {
        "accelerate",
        "jagged",
        "synchronize",
    }
    assert {name for name in public if name.islower()} <= called


# Modes that are on around a call.


@contextlib.contextmanager
def default_type(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


AROUND = {
    "no mode": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "default device": lambda: torch.device("meta"),
    "default type": lambda: default_type(torch.float16),
    "anomaly mode": lambda: torch.autograd.set_detect_anomaly(True),
    "hooks on saved tensors": lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone),
    # The compiler trusts the shapes, types and strides that an operator gives for tensors without data.
    "beside fake tensors": lambda: CrossRefFakeMode(
        lambda op: op.namespace != "planner", only_check_ops_with_meta=False
    ),
}


@each_function
@pytest.mark.parametrize("mode", AROUND)
def test_modes_that_change_no_result(name, mode):
    tensors = tensors_of(name)
    with AROUND[mode]():
        if torch.is_inference_mode_enabled():
            tensors = [tensor.clone() for tensor in tensors]
        out = CASES[name].call(*tensors)
        assert out.requires_grad == (CASES[name].differentiable and torch.is_grad_enabled())
        leaves = leaves_of(tensors) if out.requires_grad else []
        found = [out, *(torch.autograd.grad(out, leaves, gradient_for(out)) if leaves else ())]
    for actual, true in zip(found, expected(name), strict=False):
        assert actual.dtype == torch.float32
        assert_close(actual, true, torch.float32, layers=2)


@each_function
@pytest.mark.parametrize("training", [False, True])
def test_autocast(name, training):
    tensors = tensors_of(name)
    with torch.autocast("cpu", torch.float16), torch.set_grad_enabled(training):
        out = CASES[name].call(*tensors)
    assert out.dtype == (torch.float16 if CASES[name].casts else torch.float32)
    verify(name, out, tensors if training else (), dtype=out.dtype)


# Two for each term of each product, forwards and then in all. A group is charged for the whole ragged axis.
FLOPS = {
    **dict.fromkeys(["out", "prepare"], (660, 660)),
    **dict.fromkeys(["matmul", "boundaries in a list", "grouped_mm", "ragged columns"], (660, 3 * 660)),
    **dict.fromkeys(["jagged dense_bmm", "jagged jagged_bmm"], (660, 3 * 660)),
    **dict.fromkeys(
        ["moe", "moe with a callable", "moe with a traced activation"], (2 * 22 * 60, 3 * 2 * 22 * 60)
    ),
    **dict.fromkeys(["einsum", "tensordot", "traced activation", "triangle"], (660, 3 * 660)),
    "sizes": (3 * 660, 9 * 660),
    "epilogue": (1320, 4 * 1320),  # the scales' gradients need the product again
    "ragged rows": (660, 4 * 660),
    "ragged sum": (528, 3 * 528),
    "list": (780, 3 * 780),
    "quantised operand": (440, 2 * 440),
    "moe with a quantised weight": (1760 + 880, 3 * 1760 + 2 * 880),
    "prepared operand": (660, 2 * 660),
    "jagged block_products": (2 * 29 * 5, 6 * 29 * 5),
    "jagged apply_blocks": (2 * 29 * 6, 6 * 29 * 6),
    "jagged rectangular block_products": (2 * 29 * 5, 6 * 29 * 5),
    "jagged rectangular apply_blocks": (2 * 29 * 5, 6 * 29 * 5),
    "jagged multi-head attention": (2 * 2 * 13 * 14, 2 * 2 * 13 * (3 * 14 + 8)),
    "jagged masked_attention": (2 * 20 * 11, 2 * 20 * (3 * 11 + 5)),
    "jagged dense_attention": (2 * 11 * 36 * 11, 2 * 11 * 36 * (3 * 11 + 5)),
}


@each_function
def test_flop_counter(name):
    tensors, (forward, whole) = tensors_of(name), FLOPS.get(name, (0, 0))
    with refused_if(name in PLANS):
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            CASES[name].call(*tensors)
        assert counter.get_total_flops() == forward
        with FlopCounterMode(display=False) as counter:
            out = CASES[name].call(*tensors)
            if out.requires_grad:
                out.sum().backward()
        assert counter.get_total_flops() == whole
        verify(name, out)


def dual_call(function, first, *others):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(first, first), *others)


TRANSFORMS = {
    "forward mode": dual_call,
    "grad": lambda f, *tensors: torch.func.grad(lambda *given: f(*given).sum())(*tensors),
    "jvp": lambda f, x, *others: torch.func.jvp(lambda x: f(x, *others), (x,), (x,)),
    "vmap": lambda f, x, *others: torch.func.vmap(lambda x: f(x, *others))(x[None]),
    "functionalize": lambda f, *tensors: torch.func.functionalize(f)(*tensors),
    "beside a transformed tensor": lambda f, *t: torch.func.grad(lambda x: x * f(*t).sum())(torch.ones(())),
}


@each_function
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_are_refused(name, transform):
    tensors = [tensor.detach() for tensor in tensors_of(name)]
    CASES[name].call(*tensors)  # so that every cache knows the call
    with pytest.raises(UnsupportedError, match=None if name in NEED_MEMORY else r"torch\.func"):
        TRANSFORMS[transform](CASES[name].call, *tensors)


# Tensors that are not ordinary ones.


@each_function
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_data(name, kind):
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    convert = mode.from_tensor if kind == "fake" else lambda tensor: tensor.to("meta")
    tensors = [convert(tensor) for tensor in tensors_of(name)]
    is_mixed = name in CLOSE_OVER and kind == "meta"
    with refused_if(name in NEED_VALUES or is_mixed, PlannerError):
        with mode if kind == "fake" else contextlib.nullcontext():
            out, leaves = CASES[name].call(*tensors), leaves_of(tensors)
            found = [out, *(torch.autograd.grad(out.sum(), leaves) if leaves else ())]
        assert [(t.shape, t.device, type(t)) for t in found] == [
            (t.shape, tensors[0].device, type(tensors[0])) for t in expected(name)
        ]


def freed(tensor):
    """As FSDP leaves a parameter: a view at an offset into a storage that was resized to 0."""
    flat = tensor.new_zeros(tensor.numel() + 64)
    view = flat[64:].view(tensor.shape).requires_grad_(tensor.requires_grad)
    flat.untyped_storage().resize_(0)
    return view


def negated(tensor):
    return (-tensor.detach())._neg_view().requires_grad_(tensor.requires_grad)


def each_changed(name, change, training):
    """The function's arguments, with each in turn changed."""
    tensors = [tensor if training else tensor.detach() for tensor in tensors_of(name)]
    CASES[name].call(*tensors)  # so that every cache knows the call
    for place, tensor in enumerate(tensors):
        yield [*tensors[:place], change(tensor), *tensors[place + 1 :]]


@each_function
@pytest.mark.parametrize("training", [False, True])
def test_one_tensor_has_no_memory(name, training):
    for change in freed, lambda tensor: tensor.to("meta"), lambda tensor: tensor.to_sparse():
        for tensors in each_changed(name, change, training):
            are_all_meta = all(tensor.is_meta for tensor in tensors if tensor.is_floating_point())
            if are_all_meta and ("jagged" in name or name == "quantize"):
                continue  # offsets may lie on the host, and one tensor alone may be a meta one
            for casts in False, True:
                with pytest.raises(PlannerError), torch.autocast("cpu", enabled=casts):
                    CASES[name].call(*tensors)


@each_function
@pytest.mark.parametrize("training", [False, True])
def test_one_tensor_has_the_negative_bit(name, training):
    for tensors in each_changed(name, negated, training):
        verify(name, CASES[name].call(*tensors), tensors)


@each_function
def test_one_tensor_is_the_result_of_a_collective(name):
    for tensors in each_changed(name, AsyncCollectiveTensor, training=False):
        with refused_if(name in PLANS or (name == "prepare" and type(tensors[1]) is not torch.Tensor)):
            verify(name, CASES[name].call(*tensors))


class Unknowing(torch.Tensor):
    """A subclass that knows none of our operators."""

    def __new__(cls, tensor):
        return cls._make_wrapper_subclass(cls, tensor.shape, dtype=tensor.dtype)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return NotImplemented


@pytest.mark.parametrize("name", sorted({*CASES} - {"out", "einsum", "jagged jagged_bmm"}))
def test_a_subclass_without_rules_is_refused(name):
    first, *others = (tensor.detach() for tensor in tensors_of(name))
    with pytest.raises(UnsupportedError, match="Unknowing"):
        CASES[name].call(Unknowing(first), *others)


@each_differentiable
def test_fp8_takes_no_gradient(name):
    tensors = tensors_of(name, dtype=torch.float8_e4m3fn)
    with pytest.raises(UnsupportedError, match="float8_e4m3fn and requires a gradient"):
        CASES[name].call(*tensors)


@pytest.fixture(scope="module")
def mesh():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        )
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DeviceMesh("cpu", [0])
    dist.destroy_process_group()


@each_function
def test_dtensors(name, mesh):
    tensors = tensors_of(name)
    with refused_if(name in {*NEED_MEMORY, *CLOSE_OVER, "quantize"}, PlannerError):
        out = CASES[name].call(*[DTensor.from_local(tensor, mesh) for tensor in tensors])
        verify(name, out.full_tensor(), tensors)
    indices = [
        tensor if tensor.is_floating_point() else DTensor.from_local(tensor, mesh) for tensor in tensors
    ]
    with refused_if(name in ("grouped plan", "moe with a quantised weight")):
        verify(name, CASES[name].call(*indices), tensors)


# Programs that are traced on some tensors, and run on others.


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def fx(**options):
    def trace(function, tensors):
        graph = make_fx(lambda given: function(*given), _allow_non_fake_inputs=True, **options)(tensors)
        return lambda *given: graph(list(given))

    return trace


def exported(function, tensors, **options):
    return torch.export.export(Module(function), tuple(tensors), **options)


def compiled(**options):
    return lambda function, _: torch.compile(function, backend="aot_eager", fullgraph=True, **options)


TRACERS = {
    "make_fx": fx(),
    "make_fx above autograd": fx(pre_dispatch=True),
    "make_fx on fake tensors": fx(tracing_mode="fake"),
    "jit.trace": lambda function, tensors: torch.jit.trace(function, tuple(tensors), check_trace=False),
    "export": lambda function, tensors: exported(function, tensors).module(),
}


def all_traceable(*tensors):
    """One program for all, as each takes a tracer a while to begin."""
    outs, start = [], 0
    for name in TRACEABLE:
        outs.append(CASES[name].call(*tensors[start : start + len(CASES[name].tensors)]))
        start += len(CASES[name].tensors)
    return tuple(outs)


def all_tensors(variant=0, rows=ROWS):
    return [tensor for name in TRACEABLE for tensor in tensors_of(name, variant, rows)]


def verify_all(program, variant, rows=ROWS):
    each = [tensors_of(name, variant, rows) for name in TRACEABLE]
    outs = program(*[tensor for tensors in each for tensor in tensors])
    sum((out * gradient_for(out)).sum() for out in outs).backward()
    for name, out, tensors in zip(TRACEABLE, outs, each, strict=True):
        found = [out, *(leaf.grad for leaf in leaves_of(tensors))]
        for place, (actual, true) in enumerate(zip(found, expected(name, variant, rows), strict=True)):
            assert_close(actual, true, torch.float32, f"{name}, array {place}", layers=2)


@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_without_gradients_and_run_with_them(tracer):
    verify_all(TRACERS[tracer](all_traceable, [tensor.detach() for tensor in all_tensors()]), 1)


@pytest.mark.parametrize("name", sorted(NEED_VALUES))
@pytest.mark.parametrize("tracer", TRACERS)
def test_no_tracer_takes_a_result_for_a_constant(name, tracer):
    tensors = [tensor.detach() for tensor in tensors_of(name)]
    CASES[name].call(*tensors)
    with refused_if(name != "prepare" or tracer in ("make_fx on fake tensors", "export")):
        verify(name, TRACERS[tracer](CASES[name].call, tensors)(*tensors_of(name, 1)), variant=1)


def test_an_exported_program_takes_any_number_of_rows_in_a_new_process():
    tensors, rows = all_tensors(), torch.export.Dim("rows")
    shapes = [{axis: rows for axis, size in enumerate(tensor.shape) if size == ROWS} for tensor in tensors]
    saved = io.BytesIO()
    torch.export.save(exported(all_traceable, tensors, dynamic_shapes=(tuple(shapes),)), saved)
    code = (
        "import io, sys, torch, planner.torch\n"
        "program = torch.export.load(io.BytesIO(sys.stdin.buffer.read())).module(check_guards=False)\n"
        "from tests.autograd.test_modes import verify_all\n"
        "verify_all(program, 1, 13)"
    )
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, input=saved.getvalue(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_compiling_leaves_a_lazy_module_alone(monkeypatch):
    """CuPy has one."""
    touched = []

    class Lazy:
        def __getattribute__(self, name):
            touched.append(name)
            return object.__getattribute__(self, name)

    def compiled():
        torch.compiler.reset()
        return torch.compile(lambda a: planner.matmul(a, a), backend="eager", fullgraph=True)(
            torch.ones(2, 2)
        )

    compiled()  # PyTorch's own first imports look at every module.
    monkeypatch.setitem(sys.modules, "lazy_module", Lazy())
    assert compiled().eq(2).all() and not touched


def test_compiled_whole_for_any_number_of_rows():
    program = torch.compile(all_traceable, backend="aot_eager", fullgraph=True, dynamic=True)
    verify_all(program, 0)
    with torch.compiler.set_stance("fail_on_recompile"):
        verify_all(program, 1, 13)


def test_compiled_whole_for_a_number_of_rows_that_data_decide():
    def cut(count, *tensors):
        rows = count.item()
        torch._check(rows >= 0)
        return all_traceable(*[t.narrow(t.shape.index(13), 0, rows) if 13 in t.shape else t for t in tensors])

    program = torch.compile(cut, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        verify_all(lambda *tensors: program(torch.tensor(13), *tensors), 1, 13)


@pytest.mark.parametrize("name", sorted(NEED_VALUES))
def test_what_cannot_be_compiled_breaks_the_graph(name):
    program = torch.compile(Module(CASES[name].call), backend="aot_eager")
    for variant in 0, 1:
        tensors = tensors_of(name, variant)
        verify(name, program(*tensors), tensors, variant)
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="cannot be traced"):
        torch.compile(Module(CASES[name].call), backend="aot_eager", fullgraph=True)(*tensors)
