"""The benchmark's problems, checks, bookkeeping and command, with CPU tensors and a made-up clock."""

import functools
import json
import os
import pickle
import re
import resource
import sys
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

import planner
from planner.bench import (
    activations,
    chooser,
    dense,
    grouped,
    jagged,
    layer,
    overhead,
    peers,
    report,
    running,
    specialists,
    toolkit,
    workloads,
)
from planner.bench.cases import Case, Contender, Model, Outcome, Result, Settings, Trial, rehearse
from planner.bench.products import Data, product_case
from planner.bench.workloads import Listed, Packed, Product, Ragged, Residual, TrailingUpdate
from planner.cli import main
from planner.gpu import driver
from planner.model import devices
from planner.tuning.judging import WrongResultError

torch = pytest.importorskip("torch")

SIZES = (24, 0, 8, 40)
WORKLOADS = [
    Product(16, 32, 64),
    Product(16, 32, 64, 3),
    Packed(3, 3, 3, 70, dtype="complex64"),
    Residual(16, 32, 64),
    Product(16, 32, 64, activation="silu"),
    Product(16, 32, 64, dtype="float64"),
    Product(16, 32, 64, dtype="float32", precision="tf32"),
    Product(16, 32, 64, dtype="float8_e4m3fn"),
    Ragged(SIZES, 32, 64),
    Ragged(SIZES, 32, 64, "input gradient"),
    Ragged(SIZES, 32, 64, "weight gradient"),
    Listed(((8, 16, 24), (40, 8, 16))),
]


class PaperToolkit(toolkit.TorchToolkit):
    """Time passes only when a contender says so, and by a millisecond at each event."""

    def __init__(self):
        toolkit.Toolkit.__init__(self, torch, torch.Generator().manual_seed(0), index=0)
        self._device, self.now = "cpu", 0.0

    def capture(self, work):
        return work

    def durations(self, runs):
        marks = [self.now]
        for run in runs:
            run()
            marks.append(self.now)
        return [stop - start + 1e-3 for start, stop in pairwise(marks)]

    def peak_bytes(self, work):
        return 0

    def release(self):
        pass


@pytest.fixture
def paper(monkeypatch):
    paper = PaperToolkit()
    monkeypatch.setattr(driver, "facts", lambda _: replace(devices.named("h100"), l2_bytes=4096))
    monkeypatch.setattr(toolkit, "open_toolkit", lambda _: paper)
    monkeypatch.setattr(peers, "is_usable", lambda _: False)
    return paper


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_we_and_the_peers_pass_the_check(paper, workload):
    settings = Settings(backend="host", seconds=1e-3)
    result = running.run_case(paper, product_case("case", workload, settings), settings)
    assert [outcome.error for outcome in result.outcomes if outcome.error] == []
    assert result.ratios


@pytest.mark.parametrize("workload", [*WORKLOADS, Product(16, 32, 64, dtype="int8")], ids=str)
@pytest.mark.parametrize("fault", ["unwritten", "one element"])
def test_a_wrong_result_fails_the_check(paper, workload, fault):
    data = Data(paper, workload)
    plan = workload.plan("host", data.copies[0])
    data.contender(plan).check()

    def faulty(**arrays):
        if fault == "one element":
            out = plan(**arrays)
            (out[0] if isinstance(out, list) else out).view(-1)[0] += 1
        return arrays["out"]

    with pytest.raises(WrongResultError):
        data.contender(faulty).check()


@pytest.mark.parametrize("workload", WORKLOADS, ids=str)
def test_compiling_ahead_plans_the_problem_that_is_timed(paper, workload):
    ahead, timed = (workload.plan("host", arrays).problem for arrays in (None, workload.allocate(paper)))
    assert replace(ahead, offsets=None) == replace(timed, offsets=None)  # CPU tensors keep theirs on the host


def test_contenders_take_turns_in_changing_order_and_a_failure_spares_the_rest(paper):
    turns = []

    def contender(name, seconds):
        def call():
            turns.append(name)
            paper.now += seconds

        return Contender(name, [call])

    broken = Contender("broken", [lambda: 1 / 0])
    contenders = [contender("a", 0.099), broken, contender("b", 0.199), contender("c", 0.299)]
    a, failed, b, c = running.race(paper, contenders, seconds=6)
    assert [a.seconds, b.seconds, c.seconds] == pytest.approx([0.1, 0.2, 0.3])
    assert failed.seconds is None and "ZeroDivisionError" in failed.error
    assert len(set(Counter(turns).values())) == 1
    assert len({tuple(turns[start : start + 3]) for start in range(9, len(turns), 3)}) == 6


def test_the_summary_takes_each_peer_at_its_best_and_counts_what_is_missing():
    def result(ours, *variants):
        outcomes = [Outcome("ours", seconds=ours), *(Outcome("peer", seconds=each) for each in variants)]
        return Result(Case("case", None, 1, 1), outcomes, 1)

    (line,) = report.summarise([result(1, 9, 8, None), result(4, 2), result(1, None), result(None)])
    assert line["geometric_mean"] == pytest.approx(2)
    assert (line["least"], line["cases"], line["missing"]) == (0.5, 2, 2)


def test_decoding_counts_only_the_weights_that_rows_need():
    assert Ragged((3, 0, 1), 8, 16).bytes == 2 * (4 * 16 + 2 * 8 * 16 + 4 * 8)


def test_the_suites_hold_every_problem():
    suites = (dense.DENSE, dense.SKINNY, dense.BATCHED, dense.BIAS, grouped.MOE, grouped.MANY_GROUPS)
    assert [len(suite.cases(Settings())) for suite in suites] == [8, 8, 4, 6, 20, 8]
    assert [len(suite.cases(Settings())) for suite in (dense.LINEAR, dense.RESIDUAL)] == [90, 11]


@pytest.fixture
def small_run(paper, monkeypatch):
    plan = Ragged.plan
    monkeypatch.setattr(Ragged, "plan", lambda self, _, arrays=None: plan(self, "host", arrays))
    options = "bench moe --sizes 32 16 4 2 --tokens 24 --jobs 0 --seconds 0.001".split()
    return lambda *more: main([*options, *map(str, more)])


@pytest.mark.parametrize(("option", "name"), [("--json", "old.json"), ("--plot", "old.png")])
def test_an_old_result_outlives_a_disk_that_fills_up(small_run, tmp_path, capsys, monkeypatch, option, name):
    import matplotlib.figure  # noqa: F401  # It writes a cache of its own.

    (old := tmp_path / name).write_text("earlier figures")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # An import would leave its .pyc cut short.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        status = small_run(option, old)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and len(capsys.readouterr().err.splitlines()) == 1
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "earlier figures"


def test_a_result_keeps_its_link_and_its_permissions_and_may_go_to_a_pipe(small_run, tmp_path):
    (target := tmp_path / "target.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(target)
    assert small_run("--json", link) == 0
    assert link.is_symlink() and "suites" in target.read_text() and target.stat().st_mode & 0o777 == 0o600
    reading, writing = os.pipe()
    with open(reading) as reader:
        with open(writing, "w"):
            assert small_run("--json", f"/dev/fd/{writing}") == 0
        assert "suites" in json.load(reader)


def test_the_command_writes_a_table_json_and_a_plot(small_run, tmp_path, capsys):
    record, plot = tmp_path / "moe.json", tmp_path / "moe.png"
    assert small_run("--json", record, "--plot", plot) == 0
    assert "geometric mean" in capsys.readouterr().out
    written = json.loads(record.read_text())
    assert written["hardware"]["name"] == "H100" and "torch" in written["versions"]
    assert len(written["suites"]["moe"]["cases"]) == 4
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_chooser_meets_every_candidate_and_on_plain_products_cublas(paper, monkeypatch, capsys):
    plan = workloads.Workload.plan
    monkeypatch.setattr(workloads.Workload, "plan", lambda self, _, arrays=None: plan(self, "host", arrays))
    monkeypatch.setattr(chooser, "_LONGEST_SIDE", 16)
    monkeypatch.setattr(chooser, "JUDGED_PROBLEMS", 6)
    assert main("bench chooser --jobs 0 --seconds 0.001".split()) == 0
    assert re.findall(r"against ([\w ]+):.*\((\d) cases", capsys.readouterr().out) == [
        ("best candidate", "6"),
        ("cuBLAS", "3"),
    ]


def test_the_overhead_suite_times_calls_and_reports_the_start_up(paper, monkeypatch):
    def first_call(command, env):
        compile(command[-1], "first call", "exec")
        caches.append(env["PLANNER_CACHE_DIR"])
        return f"[0.1, {3 - len(caches)}]".encode()

    caches, settings = [], Settings("host", seconds=0.001)
    monkeypatch.setattr(overhead.subprocess, "check_output", first_call)
    results = running.run_cases(paper, overhead.OVERHEAD.cases(settings), settings)
    assert [list(result.ratios) for result in results] == [["torch.mm"]] * 3
    assert list(results[2].notes.values()) == [0.1, 2, 1] and caches[0] == caches[1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("sparse", "no suite 'sparse'"),
        ("moe --model llama", "Mixtral"),
        ("moe --sizes 64 64 2 4", "TOP_K"),
        ("dense --only 7777", "7777"),
        ("dense --plot plot.png", "no plot"),
        ("dense --json no/such/folder.json", "folder"),
        ("moe --sizes 8 8 99999999999 2", "EXPERTS is 99999999999, past the limit"),
        ("moe --tokens 99999999999999999999", "past the limit"),
        ("moe --plot run-0.5", "no format"),
        ("moe --plot keep", "no format"),
        ("moe --json a.png --plot ./a.png", "two results"),
        ("moe decode --json a-decode.png --plot a.png", "two results"),
        ("moe dense --only 8192 --plot a.png", "no plot"),
        ("moe --json /proc/a.json", "cannot write"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(options, words, capsys):
    assert main(["bench", *options.split()]) != 0
    assert words in capsys.readouterr().err


def test_every_case_counts_in_the_mean_of_its_suite():
    outcomes = [[Outcome("ours", seconds=1), Outcome("peer", seconds=peer)] for peer in (2, 8)]
    cases = [Case("case", None, 1, 1, groups=groups) for groups in [("forward",), ()]]
    summary = report.summarise([Result(case, each, 1) for case, each in zip(cases, outcomes, strict=True)])
    means = {line["group"]: line["geometric_mean"] for line in summary}
    assert means == pytest.approx({"forward": 2, "all": 4})


def test_a_trailing_update_must_subtract(paper):
    workload, settings = TrailingUpdate(16, 32, 8, dtype="float64"), Settings(backend="host", seconds=1e-3)
    result = running.run_case(paper, product_case("case", workload, settings), settings)
    assert [outcome.error for outcome in result.outcomes] == [None, None]
    with pytest.raises(WrongResultError):
        Data(paper, workload).contender(lambda a, b, c, out, alpha: out.addmm_(a, b)).check()


def test_a_residual_that_overwrites_its_result_fails_the_check(paper):
    data = Data(paper, Residual(16, 32, 64))
    with pytest.raises(WrongResultError):
        data.contender(lambda a, b, c, out: torch.mm(a, b, out=out)).check()


@pytest.mark.parametrize(
    ("sides", "strong"),
    [
        ((1, 6144, 4096), "128x16s/2"),
        ((16, 4096, 14336), "128x16s/4"),
        ((1024, 1024, 65536), "128x256/4"),
        ((1024, 1024, 65536), "128x256c/4"),
        ((640, 4096, 4096), "128x160pcs"),  # 128 tiles, where 128 x 192 makes 110 that are a fifth larger
    ],
)
def test_quack_swaps_few_rows_splits_a_long_k_and_fills_its_waves(sides, strong):
    assert strong in map(str, specialists.quack_tiles(Product(*sides)))


def test_quack_gets_neither_where_it_refuses_them_or_has_tiles_enough():
    for workload in (Ragged(SIZES, 4096, 4096), Product(4096, 4096, 4096)):
        assert not any(tiles.swap_ab or tiles.split_k > 1 for tiles in specialists.quack_tiles(workload))


def test_quack_is_told_each_split_and_a_failing_variant_spares_the_rest(paper, monkeypatch):
    def gemm(a, b, out, *, config, split_k, add_to_output):
        assert split_k == config.split_k and configs.setdefault(str(config), config) is config
        if config.tile_n == 192:
            raise RuntimeError("no kernel")
        out.addmm_(a, b, beta=add_to_output)

    configs, interface = {}, SimpleNamespace(gemm_tuned=SimpleNamespace(fn=gemm))
    monkeypatch.setitem(sys.modules, "quack.gemm_interface", interface)
    monkeypatch.setitem(sys.modules, "quack.gemm_config", SimpleNamespace(GemmConfig=SimpleNamespace))
    monkeypatch.setattr(specialists, "_config", functools.cache(specialists._config.__wrapped__))
    monkeypatch.setattr(peers, "is_usable", lambda _: True)
    settings = Settings(backend="host", seconds=1e-3)
    case = product_case("case", Residual(8, 32, 1024), settings)
    result = running.run_case(paper, case, settings)
    assert [each.variant for each in result.outcomes if each.error] == ["128x192pc"]
    assert list(result.ratios) == ["addmm_", "quack"] and any(c.split_k == 2 for c in configs.values())
    assert len(pickle.loads(pickle.dumps(case.compile_jobs))) == 1 + len(configs)


def who_fails(paper, cases):
    assert any(pickle.loads(pickle.dumps(case.compile_jobs)) for case in cases)
    results = running.run_cases(paper, cases, Settings(seconds=1e-3, without=("SDPA",)))
    assert all(result.ours.seconds and result.peers for result in results)
    return [each.name for result in results for each in result.outcomes if each.error]


@pytest.mark.parametrize("step", [": forward", "backward"])
@pytest.mark.parametrize(("factor", "failed"), [(1, []), (1.3, ["SonicMoE"]), (None, ["SonicMoE"])])
def test_sonic_is_checked_beside_the_layer(paper, monkeypatch, step, factor, failed):
    def sonic(x, weights, w_in, w_out, ids, training):
        assert ids.dtype == torch.int32 and training == torch.is_grad_enabled()
        return planner.moe(x, w_in.mT, w_out.mT, ids, weights) * factor

    monkeypatch.setattr(layer, "sonic_layer", sonic)
    monkeypatch.setattr(layer, "is_usable", lambda peer: peer == "SonicMoE")
    monkeypatch.setattr(layer.Experts, "peak_activation_bytes", lambda self, call: 0)
    cases = layer.LAYER.cases(Settings(models=(Model("small", 32, 16, 4, 2),), tokens=(24,)))
    assert who_fails(paper, [case for case in cases if case.name.endswith(step)]) == failed


def test_sonics_sums_are_compiled_side_by_side_and_its_products_once(paper, monkeypatch):
    def add(rows, weights, sums, places, offsets, tokens, top_k, hidden, is_ragged):
        assert rows.shape == (len(places), hidden) and sums.shape == (tokens, hidden)
        assert places.dtype == torch.int32 and places.max() == tokens * top_k - 1
        added.append((hidden, top_k, None if weights is None else weights.dtype))

    added, sonic = [], SimpleNamespace(forward=SimpleNamespace(token_gather_and_sum_varlen_K_triton=add))
    monkeypatch.setattr(specialists, "_sonic", lambda: sonic)
    monkeypatch.setattr(specialists, "open_toolkit", lambda _: paper)
    monkeypatch.setattr(layer, "is_usable", lambda peer: peer == "SonicMoE")
    sizes = Model("a", 32, 16, 4, 2), Model("b", 32, 8, 8, 2), Model("c", 64, 16, 4, 1)
    cases = layer.LAYER.cases(Settings(models=sizes, tokens=(24,)))
    jobs = {key: job for case in cases if "backward" in case.name for key, job in case.compile_jobs.items()}
    for key in filter(lambda key: key.startswith("SonicMoE sum"), jobs):
        pickle.loads(pickle.dumps(jobs[key]))()
    assert added == [(*size, kind) for size in ((32, 2), (64, 1)) for kind in (None, torch.float32)]
    assert sum(key.startswith("SonicMoE products") for key in jobs) == 1


@pytest.mark.parametrize(("error", "failed"), [(1, []), (0.5, ["FlashAttention-4"])])
def test_flash_attention_is_checked_beside_jagged_attention(paper, monkeypatch, error, failed):
    def attend(q, k, v, *, softmax_scale, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
        lengths = cu_seqlens_k.diff().tolist()
        assert cu_seqlens_q.dtype == torch.int32 and min(max_seqlen_q, max_seqlen_k) >= max(lengths)
        sequences = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True)
        one = functools.partial(torch.nn.functional.scaled_dot_product_attention, scale=softmax_scale * error)
        return torch.cat([one(*sequence) for sequence in sequences], 1).transpose(0, 1), None

    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_varlen_func=attend))
    monkeypatch.setenv("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "0")
    monkeypatch.setattr(jagged, "is_usable", lambda _: True)
    monkeypatch.setattr(jagged, "SEQUENCES", 24)
    monkeypatch.setattr(jagged, "MEAN_LENGTH", 6)
    assert who_fails(paper, jagged.JAGGED.cases(Settings())) == failed


def test_a_rehearsal_runs_only_the_named_contender(paper, monkeypatch):
    monkeypatch.setattr("planner.bench.cases.open_toolkit", lambda _: paper)
    ran = []
    rehearse(lambda _: Trial([Contender(name, [functools.partial(ran.append, name)]) for name in "ab"]), "b")
    assert ran == ["b"]


def test_embeddings_pass_their_check(paper, monkeypatch):
    monkeypatch.setattr(layer, "TABLE_ROWS", 100)
    monkeypatch.setattr(layer, "BAGS", 8)
    monkeypatch.setattr(layer, "ADDED_ROWS", 8)
    cases = [case for case in layer.LAYER.cases(Settings()) if "embedding" in case.name]
    results = running.run_cases(paper, cases, Settings(seconds=1e-3))
    in_place = ["ours, a tenth of the rows", "torch index_add_"]
    assert [sorted(result.ratios) for result in results] == [["torch"]] * 4 + [in_place] * 2


@pytest.mark.parametrize(("factor", "failed"), [(1, []), (1.1, ["torch.compile"] * 2)])
def test_written_activations_are_checked(paper, monkeypatch, factor, failed):
    monkeypatch.setitem(workloads.table(), "bias_activation_mnk", [[24, 32, 64]])
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *arrays: function(*arrays) * factor)
    cases = activations.ACTIVATIONS.cases(
        Settings("host", models=(Model("small", 32, 16, 4, 2),), tokens=(24,))
    )
    assert len(cases) == 4 and who_fails(paper, cases) == failed
