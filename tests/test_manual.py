"""The manual and the notebooks: their code runs, their commands parse and their links lead somewhere."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

import planner
from planner import cli
from planner.gpu import driver

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("examples/*.ipynb"))


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def cells(notebook, kind):
    return [cell for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == kind]


def prose(path):
    if path.suffix == ".md":
        return re.sub(r"^```.*?^```", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)
    return "\n".join("".join(cell["source"]) for cell in cells(path, "markdown"))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """What an example writes or tunes must reach neither the checkout nor another test."""
    from planner.routing import records

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(records, "directory", lambda: tmp_path / "tuning")


@each([page for page in PAGES if blocks(page, "python")])
def test_a_pages_code_runs_in_order(path):
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks(path, "python"), 1):
        exec(compile(block, f"{path.name}, block {number}", "exec"), namespace)


def test_a_host_backends_refusal_is_not_blamed_on_a_missing_gpu():
    (block,) = (each for each in blocks(ROOT / "docs/architecture.md", "python") if "class Einsum" in each)
    namespace = {}
    exec(block, namespace)
    ones, backend = namespace["ones"], namespace["Einsum"]()
    with pytest.raises(planner.UnsupportedError, match="does not take triangle"):
        planner.matmul(ones, ones, triangle="lower", backend=backend)


@each(NOTEBOOKS)
@pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")
def test_a_notebook_runs_without_a_gpu(path, monkeypatch):
    import matplotlib.pyplot as plt

    plt.switch_backend("agg")
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(driver, "gpu_count", lambda: 0)
    namespace = {"__name__": "__main__"}
    for number, cell in enumerate(cells(path, "code"), 1):
        exec(compile("".join(cell["source"]), f"{path.name}, cell {number}", "exec"), namespace)
    assert plt.get_fignums()
    plt.close("all")


def test_the_commands_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines]
    ours = [words[1:] for words in commands if words[:1] == ["gemm-planner"]]
    assert ours and all(cli.make_parser().parse_args(words).run for words in ours)
    targets = {words[1] for words in commands if words[:1] == ["make"]}
    assert targets and targets <= set(
        re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    )


@each([*PAGES, ROOT / "CHANGELOG.md", *NOTEBOOKS])
def test_links_and_paths_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(path)):
        target = path.parent / file if file else path
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
    named = re.findall(r"`((?:planner|dsl_kernels|schedulers|tests|examples)/[\w./]*)`", prose(path))
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_readme_leads_to_every_page_and_notebook():
    readme = PAGES[0].read_text()
    assert [path for path in PAGES[1:] + NOTEBOOKS if f"({path.relative_to(ROOT)})" not in readme] == []
