"""The `info` command: the GPUs, the installed libraries, and what is missing."""

from __future__ import annotations

import argparse
import platform
import sys
from typing import Any, NamedTuple

from dsl_kernels.portable.config import LEAST_CAPABILITY
from planner.cli import cache
from planner.gpu import driver
from planner.model import devices
from planner.model.errors import PlannerError
from planner.model.versions import __version__, installed_versions


class _Library(NamedTuple):
    name: str
    distributions: tuple[str, ...]
    serves: str
    install: str  # May hold {cuda}, the major version that suits this machine.
    linux_only: bool = True


_LIBRARIES = (
    _Library("NumPy", ("numpy",), "everything", "numpy", linux_only=False),
    _Library("SciPy", ("scipy",), "GELU on the host", "scipy", linux_only=False),
    _Library("ml_dtypes", ("ml_dtypes",), "bfloat16 and fp8 arrays", "ml_dtypes", linux_only=False),
    _Library("cuda-python", ("cuda-bindings", "cuda-python"), "every GPU route", "cuda-python"),
    _Library(
        "CuTe DSL", ("nvidia-cutlass-dsl",), "the cutlass, fp16x3 and ozaki routes", "nvidia-cutlass-dsl"
    ),
    _Library("TVM-FFI", ("apache-tvm-ffi",), "the cutlass, fp16x3 and ozaki routes", "apache-tvm-ffi"),
    _Library(
        "CuPy",
        ("cupy-cuda13x", "cupy-cuda12x", "cupy"),
        "the cublas route, and NumPy or DLPack arrays on a GPU",
        "'gemm-planner[cu{cuda}]'",
    ),
    _Library("nvmath", ("nvmath-python",), "the cublas route", "nvmath-python"),
    _Library(
        "cuBLAS",
        ("nvidia-cublas", "nvidia-cublas-cu12"),
        "the cublas route, unless a CUDA Toolkit is installed",
        "'gemm-planner[cu{cuda}]'",
    ),
    _Library("PyTorch", ("torch",), "planner.torch only", "'gemm-planner[torch]'", linux_only=False),
    _Library("matplotlib", ("matplotlib",), "bench --plot only", "'gemm-planner[plot]'", linux_only=False),
)


def register(subparsers: Any) -> None:
    summary = "show the GPUs and library versions, and how to install what is missing"
    subparsers.add_parser("info", help=summary, description=summary).set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    rows = [
        ("gemm-planner", __version__),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
    ]
    cuda = "13"
    try:
        gpus = [(f"GPU {index}", _describe(driver.facts(index))) for index in range(driver.gpu_count())]
        if gpus:
            cuda = str(driver.suitable_cuda())
            gpus.append(("Driver", f"for CUDA {driver.version()}"))
        rows += gpus or [("GPU", "none: products run on the host; explain and compile take --target")]
    except PlannerError as error:
        rows.append(("GPU", f"unusable: {error}"))
    rows += [(library.name, _state(library, cuda)) for library in _LIBRARIES]
    try:
        rows.append(("Cache", cache.overview()))
    except OSError as error:
        rows.append(("Cache", f"unusable: {error}"))
    width = max(len(name) for name, _ in rows)
    print("\n".join(f"{name.ljust(width)}  {text}" for name, text in rows))
    return 0


def _describe(device: devices.Device) -> str:
    if device.capability == (9, 0):
        kernels = "the Hopper and portable kernels"
    else:
        kernels = "the portable kernel" if device.capability >= LEAST_CAPABILITY else "cuBLAS only"
    major, minor = device.capability
    return (
        f"{device.name}, compute capability {major}.{minor}, {device.sms} SMs, "
        f"{device.l2_bytes >> 20} MiB of L2, {device.bandwidth / 1e12:.2f} TB/s; runs {kernels}"
    )


def _state(library: _Library, cuda: str) -> str:
    if versions := installed_versions(library.distributions):
        return next(iter(versions.values()))
    if library.linux_only and sys.platform != "linux":
        return f"missing, and only for Linux; needed for {library.serves}"
    return f"missing; needed for {library.serves}: pip install {library.install.format(cuda=cuda)}"
