"""The package as users get it: built, and installed outside the checkout. `make test-install` runs these."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from planner import __version__
from planner.gpu import driver

pytestmark = pytest.mark.install

ROOT = Path(__file__).parent.parent
PACKAGES = ("planner", "dsl_kernels", "schedulers")
UV = (sys.executable, "-m", "uv")


def run(*command, folder=ROOT):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """By way of the source distribution, so that a file missing from either shows."""
    folder = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--python", sys.executable, "--out-dir", folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_holds_the_typed_packages_and_nothing_else(wheel):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == set(
        run("git", "ls-files", "--cached", "--others", "--exclude-standard", *PACKAGES).split()
    )
    assert wheel.name == f"gemm_planner-{__version__}-py3-none-any.whl"
    assert {f"{package}/py.typed" for package in PACKAGES} <= held


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_other_platforms_need_nothing_of_cuda(wheel, platform):
    (distribution,) = metadata.distributions(path=[str(wheel)])
    needed = {
        requirement.name
        for requirement in map(Requirement, distribution.requires)
        if not requirement.marker or requirement.marker.evaluate({"sys_platform": platform, "extra": "cu13"})
    }
    assert needed == {"filelock", "ml_dtypes", "numpy", "opt_einsum", "rich", "scipy"}


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_demo_works_in_a_new_environment(wheel, tmp_path, installer, source):
    python, command = tmp_path / "bin" / "python", tmp_path / "bin" / "gemm-planner"
    extra = f"[cu{min(driver.major_version(), 13)}]" if driver.gpu_count() else ""
    # An older pip insists on a host.
    url = wheel.as_uri() if source == "wheel" else ROOT.as_uri().replace("file://", "git+file://localhost")
    requirement = f"gemm-planner{extra} @ {url}"
    try:
        run(sys.executable, "-m", "venv", tmp_path)
        if installer == "pip":
            run(python, "-m", "pip", "install", "--no-compile", requirement, folder=tmp_path)
        else:
            run(*UV, "pip", "install", "--python", python, requirement, folder=tmp_path)
        assert run(command, "demo", folder=tmp_path).count("Result: verified") == 4
        assert __version__ in run(command, "info", folder=tmp_path)
        assert "Winner" in run(python, "-I", ROOT / "examples" / "quickstart.py", folder=tmp_path)
    finally:
        shutil.rmtree(tmp_path)  # gigabytes, which pytest would keep
