"""`gemm-planner run`: a program behaves as under `python`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys, helper
print(__name__, sys.argv[1:], [name for name in ("torch", "cupy") if name in sys.modules])
if "--fail" in sys.argv:
    open("no such file")
sys.exit(3)
"""
LATE = """
import threading
from torch import matmul, ones
import torch
print(type(torch.__loader__).__name__, type(torch.__spec__.loader).__name__)
main = threading.main_thread()
threading.Thread(target=lambda: main.join() or print(matmul(ones(2, 2), ones(2, 2)).sum().item())).start()
"""


def python(folder, *words):
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path.rstrip(os.pathsep)}
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    "words",
    [
        ["in/program.py", "--report", "-m", "--", "-h"],
        ["in/program.py", "--fail"],
        ["-m", "program", "-v", "--", "x"],
    ],
)
def test_arguments_path_status_and_errors_are_pythons(words, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/program.py").write_text(PROGRAM)
    (tmp_path / "in/helper.py").touch()
    folder = tmp_path / "in" if words[0] == "-m" else tmp_path
    assert python(folder, "-m", "planner", "run", *words) == python(folder, *words)


def test_names_that_the_program_imports_and_its_last_threads_are_covered(tmp_path):
    (tmp_path / "late.py").write_text(LATE)
    status, printed, report = python(tmp_path, "-m", "planner", "run", "--report", "late.py")
    assert (status, printed) == (0, "SourceFileLoader SourceFileLoader\n8.0\n")
    assert report.endswith("1  torch.matmul  left: too small to gain\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to run"),
        (["absent.py"], "absent.py"),
        (["--precision", "fast", "-m", "this"], "precision"),
    ],
)
def test_bad_commands(words, message, capsys):
    from planner import cli

    assert cli.main(["run", *words]) == 1
    assert message in capsys.readouterr().err
