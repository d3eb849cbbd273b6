"""Plans for a named GPU, what they explain, and what a plan keeps."""

import gc
import weakref

import numpy as np
import pytest

import planner
from planner import Spec
from tests.support.scenarios import DENSE_SCENARIOS, GROUPED_SCENARIOS, call_of


def plan(m=4096, n=4096, k=4096, dtype="bfloat16", target="h100", **options):
    return planner.plan(Spec((m, k), dtype), Spec((k, n), dtype, (1, k)), target=target, **options)


def as_spec(value):
    if isinstance(value, list):
        return [as_spec(member) for member in value]
    if isinstance(value, np.ndarray):
        return Spec(value.shape, value.dtype.name, tuple(step // value.itemsize for step in value.strides))
    if hasattr(value, "stride"):
        return Spec(tuple(value.shape), value.dtype, value.stride())
    return value


@pytest.mark.parametrize("scenario", DENSE_SCENARIOS + GROUPED_SCENARIOS, ids=str)
def test_cutlass_has_a_plan_for_every_real_problem_on_every_target(scenario):
    call = call_of(scenario, on_gpu=False)
    call.arguments = {name: as_spec(value) for name, value in call.arguments.items()}
    for target in ("a100", "rtx4090", "h100", "b200"):
        assert call.plan("cutlass", target=target).backend == "cutlass"


def test_explain_gives_every_backend_a_time_or_a_reason():
    planned = plan()
    text = planned.explain()
    assert all(name in text for name in ("cutlass", "cublas", "ozaki"))
    assert planned.candidate.config in text and "float64" in text


def test_explain_says_why_the_winner_is_not_predicted_to_be_fastest():
    planned = plan()
    slowest = max(planned.estimates, key=lambda each: each.seconds)
    fastest = min(planned.estimates, key=lambda each: each.seconds)
    assert "Why not the least time" in planned.with_candidate(slowest).explain()
    assert "Why not the least time" not in planned.with_candidate(fastest).explain()


def test_explain_names_a_copy():
    strided = planner.plan(
        Spec((4096, 4096), "bfloat16", (8192, 2)),
        Spec((4096, 4096), "bfloat16"),
        target="h100",
        backend="cutlass",
    )
    assert "cop" in strided.explain() and strided.workspace_size >= 4096 * 4096 * 2
    assert plan(backend="cutlass").workspace_size == 0


@pytest.mark.parametrize(
    ("dtype", "precision", "words"),
    [
        ("bfloat16", None, ("bfloat16", "float32")),
        ("float32", "tf32", ("tf32", "float32")),
        ("int8", None, ("int8", "exact")),
        ("float64", None, ("float64", "2^-53")),
    ],
)
@pytest.mark.parametrize("backend", ["cutlass", "cublas"])
def test_the_guarantee_gives_the_types_and_the_bound(backend, dtype, precision, words):
    guarantee = str(plan(dtype=dtype, precision=precision, backend=backend).guarantee)
    assert all(word in guarantee for word in words), guarantee


def test_float32_is_strict_unless_asked():
    assert "tf32" not in str(plan(dtype="float32").guarantee)


@pytest.mark.parametrize(("backend", "dtype"), [("cutlass", "complex64"), ("ozaki", "float16")])
def test_a_named_backend_never_gives_way(backend, dtype):
    with pytest.raises(planner.UnsupportedError, match=backend):
        plan(dtype=dtype, backend=backend)


def test_a_plan_for_another_gpu_does_not_run_here():
    a = np.ones((8, 8), np.float32)
    with pytest.raises(planner.UnsupportedError, match="L40S"):
        planner.plan(a, a, target="l40s", backend="cutlass")(a, a)


@pytest.mark.parametrize("option", [{"target": "h9000"}, {"max_sms": 0}, {"max_sms": 1.5}], ids=str)
def test_bad_planning_options(option):
    with pytest.raises(planner.InvalidProblemError, match=next(iter(option))):
        plan(**option)


def test_fewer_sms_are_predicted_to_take_longer():
    assert (
        plan(max_sms=66, backend="cutlass").candidate.seconds
        > 1.5 * plan(backend="cutlass").candidate.seconds
    )


def test_a_plan_is_immutable_and_keeps_no_arrays():
    arrays = {name: np.ones((8, 8), np.float32) for name in ("a", "b", "c", "out")}
    planned = planner.plan(**arrays, backend="host")
    assert (planned(**arrays) == 9).all()
    for name in ("backend", "workspace_size", "guarantee"):
        with pytest.raises(AttributeError):
            setattr(planned, name, None)
    watched = list(map(weakref.ref, arrays.values()))
    del arrays
    gc.collect()
    assert [reference() for reference in watched] == [None] * 4


def test_a_plan_from_specs_runs_arrays():
    planned = planner.plan(Spec((4, 6), "float32"), Spec((6, 8), np.float32, (1, 6)), backend="host")
    a, b = np.arange(24, dtype=np.float32).reshape(4, 6), np.arange(48, dtype=np.float32).reshape(8, 6).T
    assert (planned(a, b) == a @ b).all()


def test_small_numpy_products_stay_on_the_host():
    a = np.ones((8, 8), np.float32)
    planned = planner.plan(a, a)
    assert planned.backend == "host" and "host" in planned.explain()


@pytest.mark.parametrize("form", ["dense", "rows", "sum", "list"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_sizes_strides_and_group_counts_need_no_kernel_of_their_own(form, dtype):
    def kernels_by_configuration(groups, m, n, k, gap):
        def spec(*shape):
            return planner.Spec(
                shape, dtype, (shape[-2] * (shape[-1] + gap), shape[-1] + gap, 1)[-len(shape) :]
            )

        ends = planner.Spec((groups,), "int32")
        make, a, b, boundaries = {
            "dense": (planner.plan, spec(groups, m, k), spec(groups, k, n), {}),
            "rows": (planner.plan_grouped, spec(m, k), spec(groups, k, n), {"ends": ends}),
            "sum": (planner.plan_grouped, spec(m, k), spec(k, n), {"ends": ends}),
            "list": (planner.plan_grouped, [spec(m, k)] * groups, [spec(k, n)] * groups, {}),
        }[form]
        plan = make(a, b, **boundaries, backend="cutlass", target="h100")
        return {each.config: list(each.detail.kernels("sm_90a")) for each in plan.estimates}

    one, other = kernels_by_configuration(3, 512, 512, 512, 0), kernels_by_configuration(70, 1000, 264, 72, 8)
    shared = one.keys() & other.keys()
    assert shared and all(one[config] == other[config] for config in shared)


@pytest.mark.parametrize("depths", [(0, 300, 77), (300, 77, 0)], ids=str)
def test_an_empty_sum_does_not_change_a_lists_kernels(depths):
    def kernels(depths):
        a = [Spec((1024, k), "bfloat16", (1, 1024)) for k in depths]
        b = [Spec((k, 512), "bfloat16") for k in depths]
        candidates = planner.plan_grouped(a, b, backend="cutlass", target="h100").estimates
        return {each.detail.spec for each in candidates}

    assert kernels(depths) == kernels((300, 77))


def test_tile_numbers_stay_in_int32():
    def batch_of(count):
        ones = Spec((count, 1, 1), "float16")
        return planner.plan(ones, ones, backend="cutlass", target="h100")

    for count in (2**30 + 5, 2**31 - 1000):
        for candidate in batch_of(count).estimates:
            room = 2**31 if "tiny" in candidate.config else 2**31 - count  # That kernel counts unsigned.
            assert 0 < candidate.detail.geometry.blocks < room
    with pytest.raises(planner.UnsupportedError, match="tiles, past the limit"):
        batch_of(2**31 - 1)


@pytest.mark.parametrize(("rows", "has_tma"), [(2**31 - 2, True), (2**31 - 1, False)])
def test_the_longest_ragged_axis_is_left_to_the_portable_kernel(rows, has_tma):
    a, b, ends = Spec((rows, 8), "float16"), Spec((2, 8, 8), "float16"), Spec((2,), "int32")
    candidates = planner.plan_grouped(a, b, ends=ends, backend="cutlass", target="h100").estimates
    assert any("portable" not in each.config for each in candidates) == has_tma
