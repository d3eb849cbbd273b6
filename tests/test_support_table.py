"""docs/support.md must say what the backends do."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import planner
from dsl_kernels.elements import ITEMSIZE
from planner import Spec
from planner.model import devices
from planner.routing import chooser

PAGE = (Path(__file__).parents[1] / "docs" / "support.md").read_text()
ROWS = [[cell.strip() for cell in line.strip("|").split("|")] for line in re.findall(r"^\| `.*", PAGE, re.M)]
TYPE_ROWS = [row for row in ROWS if len(row) == 7]
DEPTH_ROWS = [row for row in ROWS if len(row) == 2]


def plan(a_type, b_type=None, k=512, **options):
    """None if the backend refuses."""
    try:
        return planner.plan(Spec((512, k), a_type), Spec((k, 512), b_type or a_type, (1, k)), **options)
    except planner.UnsupportedError:
        return None


def kernels(planned):
    if planned is None:
        return "no"
    families = {"portable" if "portable" in each.config else "wgmma" for each in planned.estimates}
    return ", ".join(sorted(families, reverse=True))


def test_every_operand_type_has_a_row():
    assert {row[0].split("`")[1] for row in TYPE_ROWS} == set(ITEMSIZE) - {"int32", "int64"}


@pytest.mark.parametrize("row", TYPE_ROWS, ids=lambda row: row[0])
def test_a_type_runs_as_its_row_says(row):
    dtype, *precision = re.findall(r"`(\w+)`", row[0])

    def on(backend, target="h100"):
        return plan(dtype, backend=backend, target=target, precision=next(iter(precision), None))

    (elsewhere,) = {kernels(on("cutlass", target)) for target in ("a100", "l40s", "b200")}
    handed_to_cublas = on("cublas").candidate.detail[0].dtype
    others = ["yes" if planned else "no" for planned in (on("fp16x3"), on("ozaki"), on("host", None))]
    assert row[1:] == [kernels(on("cutlass")), elsewhere, handed_to_cublas, *others]


@pytest.mark.parametrize("row", DEPTH_ROWS, ids=lambda row: row[0])
def test_deep_integer_sums_are_split_or_refused_past_the_stated_depth(row):
    types, depth = re.findall(r"`(\w+)`", row[0]), int(row[1])
    assert plan(*types, depth, backend="cublas", target="h100")
    assert not plan(*types, depth + 1, out_dtype="int32", backend="cublas", target="h100")
    assert not plan(*types, depth + 1, backend="cutlass", target="h100")
    deeper = plan(*types, depth + 1, out_dtype="int32", backend="cutlass", target="h100")
    assert {each.guarantee.accumulate for each in deeper.estimates} == {"int64"}


def test_older_gpus_take_cublas():
    problem = plan("float16", target="h100").problem
    choice = chooser.choose(
        problem, replace(devices.named("a100"), capability=(7, 5)), chooser.backends_for("auto")
    )
    assert choice.winner.backend.name == "cublas" and "8.0" in dict(choice.refusals)["cutlass"]
