"""Compiles CUDA C++ with no GPU."""

import pytest


def compile_with_nvrtc(source):
    nvrtc, options = pytest.importorskip("cuda.bindings.nvrtc"), [b"-arch=sm_75"]
    try:
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    except RuntimeError:
        pytest.skip("NVRTC is not installed")
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert not status, log.decode()
