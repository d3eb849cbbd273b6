"""Compile kernels without a GPU, keep them on disk, and load them as TVM-FFI functions.

An entry point is a `@cute.jit` function `(spec: Constexpr, *run-time arguments, stream)`. Its annotations
stand in for the arguments at compile time, so no size or address is ever compiled in. The loaded function
takes the run-time arguments positionally as Python numbers, and the stream as an integer.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import importlib.metadata
import inspect
import logging
import os
import platform
import tempfile
import threading
import typing
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import schedulers
from dsl_kernels import progress, resources, storage, workers

logger = logging.getLogger("planner.jit")

_SYMBOL = "launch"
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
# The DSL's variables, after CUTE_DSL_, that change the code which it makes.
_DSL_SETTINGS = ("COMPILER_BACKEND", "COMPILER_OPT", "DEBUG", "ENABLE_ASSERTIONS", "LINEINFO")
_ANY_PROCESSOR = {"target_cpu": '"generic"', "target_features": "#llvm.target_features<[]>"}
_dsl_lock = threading.RLock()  # The DSL traces into global state.
_loaded: dict["Kernel", Callable[..., None]] = {}
_unstored: dict["Kernel", bytes] = {}  # Code that the disk cache could not take.
_NICENESS = 10  # Not the lowest priority, since a call may come to wait for a kernel that is under way.
_background = workers.Pool(_NICENESS)
_started: dict["Kernel", Any] = {}  # Each with its future, if it was missing.


@dataclass(frozen=True)
class Kernel:
    """All that decides a kernel's machine code."""

    entry: str  # "module:function"
    spec: Hashable  # Its repr must be complete and stable, as a frozen dataclass's is.
    arch: str  # Such as sm_80. Hopper's own instructions need sm_90a.


def directory() -> Path:
    return storage.cache_directory() / "kernels"


def entry_path(kernel: Kernel) -> Path:
    """Where the disk cache keeps this kernel."""
    key = hashlib.sha256(f"{_toolchain()} {kernel!r}".encode()).hexdigest()[:32]
    return directory() / f"{key}.o"


def load(kernel: Kernel) -> Callable[..., None]:
    """The kernel's launch function: from memory, else from disk, else compiled."""
    if (function := _loaded.get(kernel)) is not None:
        return function
    with _dsl_lock:
        if kernel not in _loaded:
            try:
                _loaded[kernel] = _link(build(kernel))
            except _LinkError:
                _loaded[kernel] = _link(build(kernel, force=True))
        return _loaded[kernel]


def build(kernel: Kernel, *, force: bool = False) -> bytes:
    """The kernel's object code, compiled unless it is cached. Needs no GPU."""
    if not force and (code := _unstored.get(kernel) or stored(kernel)):
        return code
    compiled = functools.cache(_object_code)
    with _dsl_lock, progress.compiling(1):
        try:
            return _store(kernel, compiled, force)
        except OSError as error:  # A cache that is read-only, full or open to others only costs time.
            code = compiled(kernel)
            if not _unstored:
                logger.warning("new kernels will not outlive this process: %s; %s", error, storage.REMEDY)
            _unstored[kernel] = code
            return code


def stored(kernel: Kernel) -> bytes | None:
    """The kernel's code, if the disk cache has it whole and no other user could have put it there."""
    try:
        path = entry_path(kernel)
        storage.require_protected(path.parent)
        storage.require_protected(path)
        return storage.unsealed(path.read_bytes(), path.stem)
    except OSError:
        return None


def is_built(kernel: Kernel) -> bool:
    """Whether `load` would need no compiler."""
    return kernel in _loaded or kernel in _unstored or stored(kernel) is not None


def prepare_directory() -> None:
    """Make the kernels' folder. Raises `OSError` if kernels would not be loaded from there."""
    folder = directory().absolute()
    # Checked first too, so that root leaves no folder of its own in another user's cache.
    storage.require_protected(next(filter(os.path.lexists, folder.parents)), holds_code=False)
    storage.make_folder(folder)
    storage.require_protected(folder)


def build_all(kernels: Iterable[Kernel], processes: int | None = None) -> None:
    """Fill the disk cache in parallel, or raise what keeps a kernel out of it."""
    missing = [kernel for kernel in dict.fromkeys(kernels) if not stored(kernel)]
    with progress.compiling(len(missing)) as advance, workers.running(_jobs(missing), processes) as finished:
        for kernel, outcome in finished:
            outcome.result()
            _log_from_worker(kernel)
            advance()


def build_together(kernels: Iterable[Kernel]) -> None:
    """Build those that are missing, in parallel, and wait. With no workers allowed, leaves them to `load`."""
    if resources.chosen() == 0 or not (missing := _missing(kernels)):
        return
    processes = min(resources.workers(), len(missing))
    jobs = _jobs(missing) if processes > 1 and _can_store() else {}
    with progress.compiling(len(missing)) as advance:
        with workers.running(jobs, processes) as finished:
            for kernel, outcome in finished:
                if not outcome.exception():
                    missing.remove(kernel)
                    _log_from_worker(kernel)
                    advance()
        for kernel in missing:  # Here a kernel needs no disk, and an error comes with its traceback.
            build(kernel)
            advance()


def start_building(kernels: Iterable[Kernel]) -> None:
    """Build those that are missing in the background. The cache's locks keep `load` from repeating one."""
    if resources.chosen() == 0:
        return
    new = [kernel for kernel in kernels if kernel not in _started]
    _started.update(dict.fromkeys(new))
    if (missing := _missing(new)) and _can_store():
        processes = resources.chosen() or -(-resources.room() // 2)
        _started.update(
            zip(missing, _background.submit(list(_jobs(missing).values()), processes), strict=True)
        )


def is_building(kernel: Kernel) -> bool:
    return (outcome := _started.get(kernel)) is not None and not outcome.done()


def ptx(kernel: Kernel) -> str:
    """The kernel's PTX, compiled afresh."""
    with _dsl_lock, tempfile.TemporaryDirectory() as folder:
        _compile(kernel, f"--keep-ptx --dump-dir {folder}")
        return next(Path(folder).glob("*.ptx")).read_text().rstrip("\0")


def constant(values: tuple[Any, ...]) -> Any:
    """A tuple argument converted once, so that passing it costs the same as passing one number."""
    return _array_type()(values)


@functools.cache
def _array_type() -> Any:
    """`tvm_ffi.convert` would take longer to find this than the conversion takes."""
    import tvm_ffi

    return tvm_ffi.Array


def _missing(kernels: Iterable[Kernel]) -> list[Kernel]:
    return [kernel for kernel in dict.fromkeys(kernels) if not is_built(kernel)]


def _can_store() -> bool:
    try:
        prepare_directory()
        storage.require_writable(directory())
    except OSError:
        return False
    return True


def _jobs(kernels: list[Kernel]) -> dict[Kernel, workers.Job]:
    return {each: functools.partial(_store_for_caller, each, entry_path(each).absolute()) for each in kernels}


def _store_for_caller(kernel: Kernel, path: Path) -> None:
    """A worker's job."""
    os.environ["PLANNER_CACHE_DIR"] = str(path.parents[1])
    # The DSL would start CUDA to look for a GPU. This is what it assumes without one; the kernel has its own.
    os.environ.setdefault("CUTE_DSL_ARCH", "sm_100a")
    if entry_path(kernel) != path:
        raise RuntimeError("the compiler or the kernels' sources have changed since this program started")
    _store(kernel, _object_code, force=False)


def _log_from_worker(kernel: Kernel) -> None:
    """The workers' own lines go nowhere."""
    logger.info("compiled %s for %s: %s", kernel.entry, kernel.arch, kernel.spec)


def _forget_background() -> None:
    """A forked child has none of the pool's threads."""
    global _background
    _background = workers.Pool(_NICENESS)
    _started.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_background)


class _LinkError(RuntimeError):
    """An object file could not be loaded."""


def _link(code: bytes) -> Callable[..., None]:
    from cutlass import cute

    try:
        with _file_in_memory() as path:
            path.write_bytes(code)
            module = cute.runtime.load_module(str(path), enable_tvm_ffi=True)
        return typing.cast(Callable[..., None], module[_SYMBOL])
    except Exception as error:
        raise _LinkError(f"cannot load a compiled kernel: {error}") from error


def _store(kernel: Kernel, compiled: Callable[[Kernel], bytes], force: bool) -> bytes:
    from filelock import FileLock

    prepare_directory()
    path, mode = entry_path(kernel), storage.private_mode()
    with FileLock(path.with_suffix(".lock"), mode=0o600):  # So that many processes compile it once.
        if force or not (code := stored(kernel)):
            code = compiled(kernel)
            storage.write_whole(path, storage.sealed(code, path.stem), mode)
        return code


def _object_code(kernel: Kernel) -> bytes:
    logger.info("compiling %s for %s: %s", kernel.entry, kernel.arch, kernel.spec)
    function = _compile(kernel)
    _for_any_processor(function.ir_module)
    with _file_in_memory() as path:
        function.export_to_c(str(path), function_name=_SYMBOL)
        return path.read_bytes()


def _for_any_processor(module: Any) -> None:
    """LLVM would use every instruction of this CPU in the launch code, and a cache may go to an older one."""
    from cutlass._mlir import ir

    for function in module.body.operations:
        if function.operation.name == "llvm.func":
            for name, text in _ANY_PROCESSOR.items():
                function.attributes[name] = ir.Attribute.parse(text, module.context)


@contextlib.contextmanager
def _file_in_memory() -> Iterator[Path]:
    """The DSL writes and links only files. This one needs no disk, and no other user can reach it."""
    # Some builds of Python lack os.memfd_create.
    with open(ctypes.CDLL(None).memfd_create(b"kernel", _CLOSE_ON_EXEC), "rb") as file:
        yield Path(f"/proc/self/fd/{file.fileno()}")


def _compile(kernel: Kernel, options: str = "") -> Any:
    from cutlass import cute

    module, name = kernel.entry.split(":")
    entry = getattr(importlib.import_module(module), name)
    _, *parameters, last = inspect.signature(entry, eval_str=True).parameters.values()
    kinds = [parameter.annotation for parameter in parameters]
    # `*rest: Annotated[Any, kinds_for]` stands for arguments of the kinds for this spec, and the stream.
    for kinds_for in typing.get_args(last.annotation)[1:]:
        kinds += kinds_for(kernel.spec)
    arguments = list(map(_placeholder, kinds))
    options = f"--enable-tvm-ffi --gpu-arch {kernel.arch} {options}"
    return cute.compile(entry, kernel.spec, *arguments, cute.runtime.make_fake_stream(), options=options)


def _placeholder(annotation: Any) -> Any:
    """A stand-in argument: a DSL number, or a NamedTuple of them in which `int` means Int64."""
    from cutlass import Int64

    annotation = (annotation, *typing.get_args(annotation))[-1]  # `Annotated` names what mypy cannot.
    if issubclass(annotation, tuple):
        return annotation(*map(_placeholder, typing.get_type_hints(annotation, include_extras=True).values()))
    return Int64(0) if annotation is int else annotation(0)


@functools.cache
def _toolchain() -> str:
    """A digest of the kernels' sources and of everything that turns them into code."""
    from cutlass import CUDA_VERSION  # The DSL takes its CUDA 12 or 13 compiler, as the driver allows.

    settings = [os.environ.get(f"CUTE_DSL_{name}") for name in _DSL_SETTINGS]
    versions = [importlib.metadata.version(name) for name in ("nvidia-cutlass-dsl", "apache-tvm-ffi")]
    digest = hashlib.sha256(repr((versions, CUDA_VERSION, settings, platform.machine())).encode())
    for package in (Path(__file__).parent, Path(schedulers.__file__).parent):
        for source in sorted(package.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
