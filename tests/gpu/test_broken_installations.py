"""A missing or mismatched part of CUDA is named with its remedy, and never passed over in silence."""

import sys
import tomllib
from collections import defaultdict
from dataclasses import replace
from enum import IntEnum
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import planner
from planner import arrays
from planner.arrays import cupy_library
from planner.backends import cutlass, elementwise
from planner.backends.cublas import handles
from planner.cli import main
from planner.gpu import driver
from planner.model import devices
from planner.running.products import dispatcher_for

LARGE = np.zeros((2048, 2048), "float32")  # worth sending to a GPU
CACHED = (
    driver.gpu_count,
    dispatcher_for,
    arrays.get_cupy,
    cupy_library.import_cupy,
    cutlass.require_dsl,
    handles.nvmath,
    elementwise.loaded,
)


class Status(IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_NO_DEVICE = 100
    CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A sound installation with one H100, for a test to break."""
    ok = Status.CUDA_SUCCESS
    machine = SimpleNamespace(
        driver=SimpleNamespace(
            cuInit=lambda flags: (ok,),
            cuDriverGetVersion=lambda: (ok, 13010),
            cuDeviceGetCount=lambda: (ok, 1),
            cuCtxGetDevice=lambda: (ok, 0),
            cuThreadExchangeStreamCaptureMode=lambda mode: (ok, mode),
            CUstreamCaptureMode=SimpleNamespace(CU_STREAM_CAPTURE_MODE_RELAXED=2),
        ),
        cupy=SimpleNamespace(
            driver=SimpleNamespace(get_build_version=lambda: 13000),
            nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
            memory=SimpleNamespace(OutOfMemoryError=MemoryError),
            runtime=SimpleNamespace(getDevice=lambda: 0),
            get_current_stream=None,
        ),
        cublas=SimpleNamespace(create=lambda: 1),
        has_kernel_driver=True,
        card=tmp_path / "0000:01:00.0",
    )
    machine.card.mkdir()
    (machine.card / "vendor").write_text("0x10de\n")
    (machine.card / "class").write_text("0x030200\n")
    monkeypatch.setattr(driver, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(driver, "_kernel_driver_is_loaded", lambda: machine.has_kernel_driver)
    monkeypatch.setattr(driver, "api", lambda: machine.driver)
    monkeypatch.setattr(driver, "facts", lambda index: devices.TARGETS["h100"])
    monkeypatch.setattr(handles, "this_thread", handles._Thread())
    monkeypatch.setattr(handles, "_idle", defaultdict(list))
    monkeypatch.setattr("nvmath.bindings.cublas.create", lambda: machine.cublas.create())
    monkeypatch.setattr("nvmath.bindings.cublasLt.create", lambda: 1)
    monkeypatch.setattr("nvmath.bindings.cublas.set_math_mode", lambda handle, mode: None)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=machine.cupy, __version__="14.0.0"))
    for function in CACHED:
        function.cache_clear()
    yield machine
    for function in CACHED:
        function.cache_clear()


def refusal(**keywords):
    out = np.full_like(LARGE, 7)
    with pytest.raises(planner.UnsupportedError) as caught:
        planner.matmul(LARGE, LARGE, out=out, **keywords)
    assert (out == 7).all()
    return str(caught.value)


def test_a_sound_installation_takes_the_gpu(machine):
    assert planner.plan(LARGE, LARGE).backend != "host"


def test_no_driver_library(machine, capsys):
    machine.driver.cuInit = failing(RuntimeError("libcuda.so.1 was not found"))
    assert all(words in refusal() for words in ("has an NVIDIA GPU", "libcuda", "backend='host'"))
    assert planner.plan(LARGE, LARGE, backend="host").backend == "host"
    assert main(["demo"]) == 1
    assert "libcuda" in capsys.readouterr().err
    assert main(["info"]) == 0
    assert "libcuda" in capsys.readouterr().out


def test_a_driver_updated_without_a_restart(machine):
    machine.driver.cuInit = lambda flags: (Status.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,)
    assert all(words in refusal() for words in ("DRIVER_MISMATCH", "restart"))


def test_a_driver_that_is_too_old(machine):
    machine.driver.cuDriverGetVersion = lambda: (Status.CUDA_SUCCESS, 11080)
    assert "for CUDA 11.8: update it" in refusal()


@pytest.mark.parametrize("start", [failing(RuntimeError()), lambda flags: (Status.CUDA_ERROR_NO_DEVICE,)])
@pytest.mark.parametrize(("vendor", "warnings"), [("0x10de", 1), ("0x8086", 0)])
def test_a_gpu_with_no_driver_at_all_is_warned_of_once(machine, caplog, start, vendor, warnings):
    machine.driver.cuInit, machine.has_kernel_driver = start, False
    (machine.card / "vendor").write_text(vendor)
    assert [planner.plan(LARGE, LARGE).backend for _ in range(2)] == ["host"] * 2
    assert caplog.text.count("install the NVIDIA driver") == warnings


def test_gpus_hidden_on_purpose_are_no_fault(machine, caplog):
    machine.driver.cuInit = lambda flags: (Status.CUDA_ERROR_NO_DEVICE,)
    assert planner.plan(LARGE, LARGE).backend == "host" and not caplog.text


@pytest.mark.parametrize(("version", "wheel"), [(12080, "cupy-cuda12x"), (13010, "cupy-cuda13x")])
def test_no_cupy(machine, monkeypatch, version, wheel):
    machine.driver.cuDriverGetVersion = lambda: (Status.CUDA_SUCCESS, version)
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert f"pip install '{wheel}[ctk]'" in refusal()


def test_cupy_newer_than_the_driver(machine):
    machine.driver.cuDriverGetVersion = lambda: (Status.CUDA_SUCCESS, 12080)
    assert all(words in refusal() for words in ("CUDA 12.8", "uninstall cupy-cuda13x", "'cupy-cuda12x[ctk]'"))


def test_cupy_13(machine):
    sys.modules["cupy"].__version__ = "13.6.0"
    assert all(words in refusal() for words in ("13.6.0", "--upgrade 'cupy-cuda13x[ctk]'"))


def test_a_v100_needs_cuda_12_though_its_driver_is_for_13(machine, monkeypatch):
    v100 = replace(devices.TARGETS["a100"], name="Tesla V100", capability=(7, 0))
    monkeypatch.setattr(driver, "facts", lambda index: v100)
    assert all(
        words in refusal() for words in ("Tesla V100", "uninstall cupy-cuda13x", "'cupy-cuda12x[ctk]'")
    )


def test_the_extras_and_the_manual_ask_for_a_pytorch_that_can_compile_our_calls():
    root = Path(__file__).parents[2]
    extras = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert "torch>=2.9" in extras["torch"] and "torch>=2.9" in extras["test"]
    assert "PyTorch from 2.9 on" in (root / "docs" / "installing.md").read_text()


def test_no_cublas(machine):
    machine.cublas.create = failing(RuntimeError("libcublas.so.13 was not found"))
    assert all(words in refusal(backend="cublas") for words in ("libcublas", "'cupy-cuda13x[ctk]'"))


def test_no_room_for_cublas(machine, monkeypatch):
    monkeypatch.setattr("nvmath.bindings.cublas.cuBLASError", MemoryError)
    machine.cublas.create = failing(MemoryError("ALLOC_FAILED"))
    assert all(words in refusal(backend="cublas") for words in ("ALLOC_FAILED", "free some"))


def test_no_nvrtc(machine):
    machine.cupy.nvrtc.getVersion = failing(RuntimeError("libnvrtc.so.13 was not found"))
    message = refusal(backend="cublas", activation="relu")
    assert "libnvrtc" in message and "'cupy-cuda13x[ctk]'" in message


@pytest.mark.parametrize(
    ("module", "backend", "package"),
    [("nvmath.bindings.cublas", "cublas", "nvmath-python"), ("cutlass", "cutlass", "nvidia-cutlass-dsl")],
)
def test_a_dependency_that_was_left_out(machine, monkeypatch, module, backend, package):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install {package}" in refusal(backend=backend)
