"""The few CUDA driver calls that the plan layer needs. The bindings load on first use."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from planner.model import devices
from planner.model.errors import InvalidProblemError, PlannerError, UnsupportedError

LEGACY_STREAM = 1  # and so is 0
PER_THREAD_STREAM = 2  # one handle for many streams

_OLDEST_CUDA = 12
_PCI_DEVICES = "/sys/bus/pci/devices"


@cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise UnsupportedError("the GPU routes need cuda-python: pip install cuda-python") from error
    return driver


@cache
def getenv() -> Callable[[bytes], bytes | None]:
    """libc's, which is quicker than os.environ and sees what C code has set."""
    return ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.PyDLL(None)))


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status."""
    if result[0]:
        raise PlannerError(f"a CUDA driver call failed with {result[0].name}")
    return result[1] if len(result) > 1 else None


@cache
def gpu_count() -> int:
    """0 where there is no GPU. Where there is one that cannot be used, raises or warns with the remedy."""
    try:
        (status,) = api().cuInit(0)
    except (UnsupportedError, RuntimeError) as error:
        return _no_cuda(f"CUDA did not load ({error})", "install what is missing")
    if status.name == "CUDA_ERROR_NO_DEVICE" and _kernel_driver_is_loaded():
        return 0  # they are hidden, as by CUDA_VISIBLE_DEVICES
    if status:
        return _no_cuda(
            f"its driver did not start ({status.name})",
            "check nvidia-smi, restart after a driver update, and do not fork after using CUDA",
        )
    if major_version() < _OLDEST_CUDA:
        raise UnsupportedError(
            f"the NVIDIA driver is for CUDA {version()}: update it to one for CUDA {_OLDEST_CUDA} or later. "
            "backend='host' works without it"
        )
    return int(checked(api().cuDeviceGetCount()))


def _no_cuda(fault: str, remedy: str) -> int:
    if _kernel_driver_is_loaded():
        raise UnsupportedError(
            f"this machine has an NVIDIA GPU, but {fault}: {remedy}. backend='host' works without it"
        )
    # Only a warning: a container sees the GPUs on the bus even if it was meant to have none.
    if _gpu_is_on_the_bus():
        import logging  # too slow for `import planner`

        logging.getLogger("planner").warning(
            "this machine has an NVIDIA GPU but no driver for it, so products run on the host: install the "
            "NVIDIA driver or, in a container, pass the GPU in"
        )
    return 0


def _kernel_driver_is_loaded() -> bool:
    return os.path.exists("/dev/nvidiactl")


def _gpu_is_on_the_bus() -> bool:
    from pathlib import Path  # too slow for `import planner`

    for device in Path(_PCI_DEVICES).glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith("0x10de") and kind.startswith("0x03"):  # NVIDIA, a display controller
                return True
    return False


def major_version() -> int:
    return int(version().partition(".")[0])


def suitable_cuda() -> int:
    """The CUDA, 12 or 13, whose wheels to install. 13 dropped the GPUs before Turing; its driver did not."""
    capabilities = [facts(index).capability for index in range(gpu_count())]
    return 12 if major_version() == 12 or max(capabilities, default=(7, 5)) < (7, 5) else 13


def version() -> str:
    """The newest CUDA that the driver supports, such as 13.1."""
    number = checked(api().cuDriverGetVersion())
    return f"{number // 1000}.{number % 1000 // 10}"


@cache
def facts(index: int) -> devices.Device:
    gpu_count()  # starts the driver
    cuda = api()
    device = checked(cuda.cuDeviceGet(index))

    def attribute(name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cuda.cuDeviceGetAttribute(which, device)))

    transfers_per_second = 2e3 * attribute("MEMORY_CLOCK_RATE")
    return devices.from_attributes(
        name=checked(cuda.cuDeviceGetName(128, device)).split(b"\0")[0].decode().strip(),
        capability=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        sms=attribute("MULTIPROCESSOR_COUNT"),
        shared_memory=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=attribute("L2_CACHE_SIZE"),
        bandwidth=transfers_per_second * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8,
        memory=int(checked(cuda.cuDeviceTotalMem(device))),
        float64_slowdown=attribute("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO"),
    )


def free_bytes() -> int:
    """Of the current GPU, outside every library's pool."""
    return int(checked(api().cuMemGetInfo()))


@cache
def _fails_to_start(process: int) -> bool:
    with suppress(UnsupportedError, RuntimeError):
        return api().cuInit(0)[0].name == "CUDA_ERROR_NOT_INITIALIZED"
    return False


def is_lost_to_a_fork() -> bool:
    """Whether this process was forked after its parent started CUDA, and so cannot use a GPU."""
    return _fails_to_start(os.getpid())


def current_index() -> int:
    """This thread's GPU; the first if it has used none."""
    status, device = api().cuCtxGetDevice()
    return 0 if status else int(device)


@cache
def _primary_context(index: int) -> Any:
    gpu_count()  # starts the driver
    return checked(api().cuDevicePrimaryCtxRetain(checked(api().cuDeviceGet(index))))


class on_device:
    """Makes a GPU current for a block, for CuPy and PyTorch too. The host, index -1, needs nothing."""

    __slots__ = ("_index", "_pushed")

    def __init__(self, index: int) -> None:
        self._index = index
        self._pushed = False

    def __enter__(self) -> None:
        if self._index < 0:
            return
        cuda = api()
        status, device = cuda.cuCtxGetDevice()
        if status and self._index == 0:
            # A new thread. The CUDA runtime would give it this context, and for good.
            checked(cuda.cuCtxSetCurrent(_primary_context(0)))
        elif status or int(device) != self._index:
            checked(cuda.cuCtxPushCurrent(_primary_context(self._index)))
            self._pushed = True

    def __exit__(self, *exception: object) -> None:
        if self._pushed:
            checked(api().cuCtxPopCurrent())


def is_capturing(stream: int) -> bool:
    if stream <= LEGACY_STREAM:
        return False
    answer = api().cuStreamIsCapturing(stream)
    if answer[0]:  # As in a new thread, whose own default stream exists only once it has a context.
        with on_device(current_index()):
            return bool(checked(api().cuStreamIsCapturing(stream)))
    return bool(answer[1])


def capture_of(stream: int) -> tuple[int, Any]:
    """The number of the capture under way, which no other in the process has, and its graph."""
    info = api().cuStreamGetCaptureInfo(stream)
    checked(info)
    return int(info[2]), info[3]


def new_stream() -> int:
    return int(checked(api().cuStreamCreate(int(api().CUstream_flags.CU_STREAM_NON_BLOCKING))))


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate, load kernels and query events without spoiling a capture under way."""
    cuda = api()
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = checked(cuda.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        checked(cuda.cuThreadExchangeStreamCaptureMode(previous))


def new_event() -> Any:
    return checked(api().cuEventCreate(int(api().CUevent_flags.CU_EVENT_DISABLE_TIMING)))


def has_happened(event: Any) -> bool:
    with relaxed_capture():
        return not api().cuEventQuery(event)[0]


def wait_for(producer: int, stream: int) -> None:
    """Make `stream` wait for the work now on `producer`. A graph cannot wait for work outside it."""
    if producer != stream and is_capturing(producer) == is_capturing(stream):
        event = new_event()
        checked(api().cuEventRecord(event, producer))
        checked(api().cuStreamWaitEvent(stream, event, 0))
        checked(api().cuEventDestroy(event))


def copy(destination: int, source: int, size: int, stream: int) -> None:
    """Copy bytes in stream order, between any two kinds of memory."""
    checked(api().cuMemcpyAsync(destination, source, size, stream))


def zero(address: int, size: int, stream: int) -> None:
    checked(api().cuMemsetD8Async(address, 0, size, stream))


def synchronize(stream: int) -> None:
    checked(api().cuStreamSynchronize(stream))


def wait_on_host(stream: int) -> None:
    """Orders work on the host after what a caller's stream has queued. With no GPU, that is nothing."""
    if not is_lost_to_a_fork() and gpu_count():
        with on_device(current_index()):
            if is_capturing(stream):
                raise UnsupportedError("a call on the host cannot be captured; move its arrays to the GPU")
            synchronize(stream)


def stream_handle(stream: Any) -> int:
    """The raw handle of what a caller passed as `stream=`."""
    if type(stream) is int and stream >= 0:
        return stream
    for attribute in ("ptr", "cuda_stream"):  # CuPy, PyTorch
        if isinstance(handle := getattr(stream, attribute, None), int):
            return handle
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if type(stream).__name__ in ("CUstream", "cudaStream_t"):
        return int(stream)
    if isinstance(stream, getattr(torch := sys.modules.get("torch"), "Stream", ())):  # of any accelerator
        identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        return torch.cuda.Stream(**identity).cuda_stream if stream.device.type == "cuda" else 0  # type: ignore[union-attr]
    raise InvalidProblemError(
        f"stream is {stream!r}; give a CuPy or PyTorch stream, an object with __cuda_stream__, or a handle"
    )
