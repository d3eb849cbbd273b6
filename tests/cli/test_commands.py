"""The commands explain, compile, tune, cache and info, on a machine without a GPU, and plans in notebooks."""

import errno
import hashlib
import io
import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import planner
from dsl_kernels import jit
from planner import cli
from planner.gpu import driver
from planner.model import devices
from planner.model.versions import installed_versions
from planner.routing import records
from planner.running.dispatch import Dispatcher

FIXTURE = Path(__file__).parents[1] / "data" / "tuning_format_1.json"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PLANNER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(driver, "gpu_count", lambda: 0)

    def run(line, status=0):
        try:
            assert cli.main(line.split()) == status
        except SystemExit as stop:
            assert stop.code == status
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("4096 6144 4096", "M=4096 N=6144 K=4096, bfloat16 -> bfloat16, on H100"),
        ("64x64x64", "no GPU: planning for h100"),
        ("64 64 64 --dtype fp32 --precision tf32 --target RTX-4090", "as tf32 -> float32, on RTX 4090"),
        ("64 64 64 --dtype int8 --bias --batch 3 --layout tn", "batch 3, int8 -> int32, bias"),
        ("512 64 64 --groups 8 --bias --activation swiglu --max-sms 100", "(100 of 132 SMs)"),
        ("8192 8192 8192 --dtype float64 --backend ozaki", "Winner: ozaki"),
        ("0 4 4", "nothing to compute"),
        ("4096 x 6144 x 4096", "M=4096 N=6144 K=4096"),
        ("4096, 6144, 512", "M=4096 N=6144 K=512"),
        ("4096\N{MULTIPLICATION SIGN}6144\N{MULTIPLICATION SIGN}512", "M=4096 N=6144 K=512"),
        ("64 64 64 --dtype half --out-dtype torch.float32", "float16 -> float32"),
    ],
)
def test_explain(run, line, expected):
    assert expected in run(f"explain {line}")


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("explain 4 4 4.5", 1, "'4.5' is not a size"),
        ("explain 4 4", 1, "give MxNxK"),
        ("explain 4,096x512", 1, "ambiguous"),
        ("explain 1,500 512", 1, "ambiguous"),
        ("explain 4,096,512", 1, "ambiguous"),
        ("compile 4,096x512", 1, "ambiguous"),
        pytest.param("explain 4 4 " + "9" * 5000, 1, "past the limit", id="5000 digits"),
        ("explain 4 4 4 --dtype half-float", 2, "not a type"),
        ("explain 4 4 4 --batch 2 --groups 2", 2, "not allowed with"),
        ("explain 4 4 4 --target tpu", 1, "the known GPUs are"),
        ("explain 4 4 4 --backend ozaki", 1, "emulates float64"),
        ("explain 4 4 4294967296", 1, "past the limit"),
        ("explain 67108863 67108863 67108863 --dtype float64", 1, "there is room for"),
        ("explain 2147483647 2147483647 2147483647 --dtype complex128", 1, "there is room for"),
        ("compile", 1, "no product is named"),
        ("compile 4x4", 1, "give MxNxK"),
        ("compile 4x4x4 --jobs 0", 2, "1 or more"),
        ("compile 4x4x4 --tokens 8", 1, "give --model too"),
        ("compile --model llama", 1, "Mixtral"),
        ("tune 64x64x64", 1, "shows none"),
        ("cache empty", 2, "invalid choice"),
    ],
)
def test_bad_arguments_name_their_cause(run, line, status, expected):
    assert expected in run(line, status)


def test_compile_fills_the_cache_that_a_plan_reads(run):
    line = "compile 64x64x64 64x64x128 --backend cutlass --target a100"
    assert "Compiled 1 new kernel " in run(line)
    a, b = planner.Spec((64, 64), "bfloat16"), planner.Spec((64, 64), "bfloat16", (1, 64))
    (kernel,) = planner.plan(a, b, backend="cutlass", target="a100").candidate.detail.kernels("sm_80")
    assert jit.entry_path(kernel).exists()
    assert "Compiled 0 new kernels" in run(line)
    assert "kernels 1 " in run("cache")


def test_compile_builds_what_each_plan_would(run, monkeypatch):
    by_command, by_plan = set(), set()
    monkeypatch.setattr(jit, "build_all", lambda kernels, *_: by_command.update(kernels))
    monkeypatch.setattr(jit, "build", by_plan.add)
    assert "Compiled 0 new" in run("compile 0x0x0 0 x 64 x 64 --backend cutlass") and not by_command
    for k, dtype, backend in [(0, "float16", "cutlass"), (64, "float64", "ozaki")]:
        run(f"compile 64x64x{k} --layout nn --dtype {dtype} --backend {backend}")
        a, b = planner.Spec((64, k), dtype), planner.Spec((k, 64), dtype)
        planner.plan(a, b, backend=backend, target="h100").compile()
        assert by_command == by_plan != set()


def test_with_an_option_that_moe_lacks_a_model_stands_for_its_products(run, monkeypatch):
    monkeypatch.setattr(jit, "build_all", lambda *arguments: None)
    shown = run("compile --backend cutlass --model olmoe --tokens 16")
    assert re.findall(r"T=128 N=2048 K=(\d+), 64 groups", shown) == ["2048", "1024"] and "swiglu" in shown
    shown = run("compile --backend cutlass --model olmoe --tokens 16 --training")
    assert (shown.count("ragged rows"), shown.count("ragged sum"), shown.count("swiglu")) == (4, 2, 0)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_models_products_are_those_that_moe_runs(run, monkeypatch, dtype, training):
    """As `tune` times them, and as `compile` builds them for a named backend."""
    torch = pytest.importorskip("torch")

    def kind(problem):
        shapes = {name: problem.shape_of(name) for name in problem.present if name != "index"}
        return problem.form, problem.activation, problem.out.dtype, frozenset(shapes.items())

    def record(self, checked, candidate):
        ran.add(kind(checked.problem))
        return bind(self, checked, candidate)

    ran, planned, bind = set(), [], Dispatcher._bind
    monkeypatch.setattr(Dispatcher, "_bind", record)
    model = SimpleNamespace(experts=4, top_k=2, hidden=64, intermediate=24)
    monkeypatch.setattr("planner.cli.products.models_named", lambda *arguments: [model])
    monkeypatch.setattr("planner.cli.compile.compile_all", lambda *arguments: 0)
    monkeypatch.setattr("planner.cli.compile.headline", planned.append)
    run(f"compile --model any --tokens 8 --backend cutlass --dtype {dtype}" + " --training" * training)

    x, w_in, w_out = (
        torch.ones(shape, dtype=getattr(torch, dtype), requires_grad=training)
        for shape in ((8, 64), (4, 48, 64), (4, 64, 24))
    )
    out = planner.moe(x, w_in.mT, w_out.mT, torch.zeros(8, 2, dtype=torch.int64), torch.ones(8, 2))
    if training:
        out.sum().backward()
    assert set(map(kind, planned)) == ran


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("cause", ["File exists", "other users can write", "No space left"])
def test_compile_refuses_at_once_a_cache_that_would_keep_nothing(run, tmp_path, monkeypatch, cause):
    if cause == "File exists":
        (tmp_path / "kernels").write_text("a file")
    elif cause == "No space left":
        monkeypatch.setattr("tempfile.TemporaryFile", full_disk)
    else:
        tmp_path.chmod(0o777)
    monkeypatch.setattr(jit, "build_all", lambda *_: pytest.fail("it compiled"))
    (line,) = run("compile 64x64x64 --backend cutlass --target h100", 1).splitlines()
    assert cause in line and "set PLANNER_CACHE_DIR" in line


def test_tune_refuses_at_once_a_cache_that_would_keep_no_winner(run, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "gpu_count", lambda: 1)
    monkeypatch.setattr(driver, "current_index", lambda: 0)
    monkeypatch.setattr(driver, "facts", lambda index: devices.TARGETS["h100"])
    monkeypatch.setattr(jit, "build_all", lambda *_: pytest.fail("it compiled"))
    (tmp_path / "tuning").write_text("a file")
    assert "set PLANNER_CACHE_DIR" in run("tune 64x64x64", 1)


@pytest.mark.parametrize(
    ("line", "status"),
    [("info", 0), ("cache", 1), ("cache clear", 1), ("compile 8x8x8 --backend cutlass", 1)],
)
def test_without_a_home_folder_a_command_says_so(run, no_home, line, status):
    assert "no home folder" in run(line, status).splitlines()[-1]


def test_explain_needs_no_home_folder(run, no_home):
    assert "Winner" in run("explain 64 64 64")


@pytest.mark.parametrize(("line", "status"), [("info", 0), ("cache", 1), ("cache clear", 1)])
def test_a_cache_that_is_closed_to_this_user_is_one_line(run, tmp_path, monkeypatch, line, status):
    def closed(path, real=os.stat, **options):  # Permission bits would not stop root.
        if tmp_path in Path(path).parents:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real(path, **options)

    monkeypatch.setattr(os, "stat", closed)
    assert "Permission denied" in run(line, status).splitlines()[-1]


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"PLANNER_CACHE_DIR": "~/mine", "XDG_CACHE_HOME": "/x"}, "{home}/mine"),
        ({"PLANNER_CACHE_DIR": "", "XDG_CACHE_HOME": "/x"}, "/x/gemm-planner"),
        ({"XDG_CACHE_HOME": "~/x"}, "{home}/x/gemm-planner"),
        ({"XDG_CACHE_HOME": "relative"}, "{home}/.cache/gemm-planner"),
        ({"XDG_CACHE_HOME": ""}, "{home}/.cache/gemm-planner"),
    ],
)
def test_the_caches_place(run, tmp_path, monkeypatch, variables, folder):
    monkeypatch.delenv("PLANNER_CACHE_DIR")
    for name, value in {"HOME": str(tmp_path), **variables}.items():
        monkeypatch.setenv(name, value)
    assert run("cache").startswith(folder.format(home=tmp_path) + ":")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_output_to_a_full_disk_is_one_line():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "planner", "cache"]
        done = subprocess.run(command, cwd=FIXTURE.parents[2], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stderr == "gemm-planner: [Errno 28] No space left on device\n"


def test_cache_lists_and_clears_only_its_own_files(run, tmp_path):
    records.save(records.read(FIXTURE))
    (tmp_path / "kernels").mkdir()
    ours = {
        f"kernels/{'a' * 32}.o": b"code" + hashlib.sha256(b"code").digest(),
        f"kernels/{'a' * 32}.lock": b"",
        f"kernels/{'a' * 32}.0123abcd.draft": b"co",
    }
    theirs = {
        "kernels/thesis.o": b"bytes",
        f"kernels/{'b' * 32}.o": b"\x7fELF, from a build that names its objects by MD5",
        f"kernels/{'b' * 32}.lock": b"pinned versions",
        f"tuning/{'c' * 32}.json": b'{"learning_rate": 0.1}',
        f"tuning/{'d' * 32}.json": FIXTURE.read_bytes(),
    }
    for name, content in (ours | theirs).items():
        (tmp_path / name).write_bytes(content)
    shown = run("cache")
    assert "Removed 3 files" in run("cache clear kernels") and "gemmEx" in run("cache")
    assert "left 2" in run("cache clear")
    assert {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.glob("*/*")} == theirs
    assert "cublas gemmEx, 180.0 us" in shown and "kernels 1 " in shown and "renamed" in shown


def test_cache_says_when_its_kernels_are_not_loaded(run, tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / f"{'a' * 32}.o").write_bytes(hashlib.sha256(b"").digest())
    assert "no kernel is loaded" not in run("cache")
    tmp_path.chmod(0o777)
    assert f"no kernel is loaded from here, as other users can write to {tmp_path}" in run("cache")


def tuned_here(backend="cublas", config="gemmEx", **changes):
    versions = installed_versions(["nvidia-cutlass-dsl", "nvidia-cublas", "nvidia-cublas-cu12"])
    versions["gemm-planner"] = planner.__version__
    record = records.read(FIXTURE)._replace(
        versions=versions, timings=(records.Timing(backend, config, 1e-4),)
    )
    records.save(record._replace(**changes))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"backend": "cutlass", "config": "999x999 cooperative"}, "no candidate"),
        ({"backend": "rocblas"}, "no candidate"),
        ({"versions": {"gemm-planner": "0.0.1"}}, "another gemm-planner"),
    ],
)
def test_a_tuning_file_that_no_plan_would_take_is_listed_as_unused(run, changes, reason):
    tuned_here(**changes)
    shown = run("cache")
    assert "tuned winners 0" in shown and re.search(f"is unused: .*{reason}", shown)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8", "float32", "float64"])
def test_every_real_candidate_is_listed_as_a_winner(run, dtype):
    def spec(*shape):
        return planner.Spec(shape, dtype)

    plans = [planner.plan(spec(m, 8192), spec(8192, 8192), target="h100") for m in (16, 8192)]
    plans.append(
        planner.plan_grouped(spec(999, 512), spec(8, 512, 512), planner.Spec((9,), "int32"), target="h100")
    )
    names = {(each.backend.name, each.config) for plan in plans for each in plan.estimates}
    for name in names:
        tuned_here(*name, bucket=json.dumps(name))
    shown = run("cache")
    assert f"tuned winners {len(names)}" in shown and "unused" not in shown


def test_a_files_words_and_name_cannot_command_the_terminal(run, tmp_path):
    tuned_here(measured_on="\x1b[2Jd\xe9j\xe0\n\x9b\ud800")
    (tmp_path / "tuning" / "\x1b]0;title\a.json").write_text("{")
    shown = run("cache")
    assert "\\x1b[2Jd\xe9j\xe0\\n\\x9b\\ud800" in shown and shown.replace("\n", "").isprintable()


def test_a_name_that_the_locale_cannot_spell_is_escaped(run, monkeypatch):
    tuned_here(measured_on="caf\xe9")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert cli.main(["cache"]) == 0 and b"caf\\xe9" in written.getvalue()


def test_the_version_needs_no_command(run):
    assert run("--version") == f"gemm-planner {planner.__version__}\n"


def test_info_says_how_to_install_what_is_missing(run, monkeypatch):
    installed = metadata.version

    def version(name):
        if name.startswith("cupy"):
            raise metadata.PackageNotFoundError(name)
        return installed(name)

    monkeypatch.setattr(metadata, "version", version)
    shown = run("info")
    assert re.search(r"CuPy +missing.*pip install 'gemm-planner\[cu13\]'", shown)
    assert re.search(rf"NumPy +{installed('numpy')}", shown) and re.search("GPU +none", shown)


def test_a_notebook_shows_a_row_for_each_candidate_and_refusal():
    plan = planner.plan(
        planner.Spec((256, 256), "float16"), planner.Spec((256, 256), "float16"), target="h100"
    )
    page = ElementTree.fromstring(f"<div>{plan._repr_html_().replace('<br>', ' ')}</div>")
    rows = [[cell.text or "" for cell in row] for row in page.find("table/tbody")]
    assert rows[0][:3] == ["*", plan.backend, plan.candidate.config]
    assert [row[1] for row in rows[len(plan.estimates) :]] == ["ozaki", "fp16x3", "host"]
    assert plan.guarantee.bound in "".join(page.itertext())
