"""PyTorch tensors. This module is imported only once the caller has passed one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from dsl_kernels.elements import ITEMSIZE
from planner.arrays.base import HOST_INDEX, Description, Library, NeedsGradientError, Recogniser, Unreadable
from planner.arrays.foreign import Unreversed
from planner.arrays.modes import has_own_dispatch
from planner.gpu import driver, lifetimes
from planner.model.errors import UnsupportedError
from planner.model.layouts import Layout

# Without memory, a tensor's address is its offset from null. No storage is this large.
_PAST_ANY_OFFSET = 2**40
_is_grad_enabled = torch.is_grad_enabled
_COMPLEX = frozenset({torch.complex64, torch.complex128})


def _is_offset(address: int, tensor: Any) -> bool:
    return address == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def address_of(tensor: Any, argument: str) -> int:
    """Raises unless its values lie in strided memory."""
    try:
        if has_own_dispatch(tensor) or tensor.is_nested:
            raise Unreadable
        address = tensor.data_ptr()
    except (Unreadable, RuntimeError):
        raise UnsupportedError(
            f"{argument} is a {type(tensor).__name__} with layout {tensor.layout} and no strided "
            "memory of its own; pass an ordinary dense tensor"
        ) from None
    if address < _PAST_ANY_OFFSET and _is_offset(address, tensor):
        raise UnsupportedError(
            f"{argument} has no memory, as when its storage was resized to 0; give it memory and values first"
        )
    return address


class TorchLibrary(Library):
    name = "PyTorch"

    def __init__(self) -> None:
        self.out_of_memory = torch.OutOfMemoryError
        # The public forms of these three cost microseconds. Builds without CUDA lack the first two.
        self.current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
        self.current_stream = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda device: torch.cuda.current_stream(device).cuda_stream,
        )
        self.mark_written = getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version)

    @staticmethod
    def read(array: Any) -> tuple[Hashable, int]:
        address = array.data_ptr()
        if address < _PAST_ANY_OFFSET and _is_offset(address, array):
            raise Unreadable
        if array.requires_grad and _is_grad_enabled():  # before anything is planned or compiled
            raise NeedsGradientError(
                "a tensor requires gradients, which this call would not record; use planner.matmul or "
                "planner.grouped_matmul without out=, or torch.no_grad()"
            )
        dtype = array.dtype
        lazy = array.is_neg() or (dtype in _COMPLEX and array.is_conj() and "conjugated")
        return (dtype, array.shape, array.stride(), array.get_device(), lazy, address & 15), address

    def key_of(self, array: Description) -> Hashable:
        return (
            getattr(torch, array.dtype),
            array.shape,
            array.strides,
            array.device,
            False,
            array.address & 15,
        )

    def describe(self, array: Any, argument: str = "an array") -> Description:
        if not (array.is_cuda or array.is_cpu):
            raise UnsupportedError(
                f"{argument} is on {array.device}; tensors must be on the CPU or a CUDA GPU"
            )
        address = address_of(array, argument)
        dtype = _name_of(array.dtype)
        return Description(dtype, tuple(array.shape), array.stride(), array.get_device(), address)

    def empty(self, shape: Sequence[int], dtype: str, device: int, stream: int | None = None) -> Any:
        # Given by position, a shape takes half as long again: it is first tried as a single extent.
        element, place = _element_and_place(dtype, device)
        if device == HOST_INDEX:
            return torch.empty(size=shape, dtype=element, device=place)
        current = self.current_stream(device)
        if stream is not None and stream != current:
            return self._empty_on(stream, shape, dtype, device)
        if not driver.is_capturing(current) or self.owns_capture(device, current):
            return torch.empty(size=shape, dtype=element, device=place)
        # On the captured stream, an asynchronous allocator would add a node to the graph.
        with driver.relaxed_capture(), self.on_stream(device, aside := _idle_stream(device)):
            array = torch.empty(size=shape, dtype=element, device=place)
            driver.synchronize(aside)
        lifetimes.keep(array.untyped_storage(), current)
        return array

    def empties(self, shapes: Iterable[Sequence[int]], dtype: str, device: int, stream: int) -> list[Any]:
        if stream != self.current_stream(device) or driver.is_capturing(stream):
            return super().empties(shapes, dtype, device, stream)
        # The quickest public form: parsing a tuple and keywords takes longer than the allocation.
        return list(starmap(self.empty((0,), dtype, device).new_empty, shapes))

    def available(self, device: int, free: int) -> int:
        counts = torch.cuda.memory_stats_as_nested_dict(device)
        reserved, used = (counts[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes"))
        limit = int(torch.cuda.get_per_process_memory_fraction(device) * driver.facts(device).memory)
        return max(min(free + reserved, limit) - used, 0)

    def owns_capture(self, device: int, stream: int) -> bool:
        return stream == self.current_stream(device) and _allocates_for(driver.capture_of(stream)[0], device)

    def _owner_of(self, array: Any) -> Any:
        return array.untyped_storage()

    def protect(self, array: Any, device: int, stream: Any, handle: int) -> Any:
        if not array.is_cuda:
            return None
        # The allocator can wait for recorded memory when it runs short. But it uses the stream when the
        # tensor dies, by when a foreign one may be gone, and it knows nothing of others' captures.
        if isinstance(stream, torch.Stream) and not (
            _is_foreign(stream, handle) or driver.is_capturing(handle)
        ):
            if handle != self.current_stream(device):
                array.record_stream(stream)
            return None
        return super().protect(array, device, stream, handle)

    def address(self, array: Any) -> int:
        return array.data_ptr()

    def recogniser(self, a: Any, b: Any, out: Any) -> Recogniser | None:
        if (are_alike := _guard((a, b, out))) is None:
            return None
        address, is_compiling = torch.Tensor.data_ptr, torch.compiler.is_dynamo_compiling
        modes, requires_grad = torch._C._len_torch_dispatch_stack, any(t.requires_grad for t in (a, b, out))

        def addresses(a: Any, b: Any, out: Any) -> tuple[int, int, int] | None:
            if is_compiling() or modes() or forward_ad._current_level >= 0 or not are_alike(a, b, out):
                return None
            a_at, b_at, out_at = address(a), address(b), address(out)
            if a_at < _PAST_ANY_OFFSET or b_at < _PAST_ANY_OFFSET or out_at < _PAST_ANY_OFFSET:
                if any(map(_is_offset, (a_at, b_at, out_at), (a, b, out))):
                    return None
            return None if requires_grad and _is_grad_enabled() else (a_at, b_at, out_at)

        return addresses

    def watcher(self, arrays: tuple[Any, ...]) -> Callable[[], bool]:
        if (are_alike := _guard(arrays)) is None:
            return bool  # never sure
        is_compiling, modes = torch.compiler.is_dynamo_compiling, torch._C._len_torch_dispatch_stack
        requires_grad = any(tensor.requires_grad for tensor in arrays)
        # Three are spelled out, since a loop would take a twentieth of a bound call's time.
        places = [(tensor.data_ptr, tensor.data_ptr()) for tensor in arrays]
        (a, a_at), (b, b_at), (c, c_at), *others = places if len(places) > 2 else (places * 3)[:3]

        def is_unchanged() -> bool:
            if is_compiling() or modes() or forward_ad._current_level >= 0 or not are_alike(*arrays):
                return False
            if a() != a_at or b() != b_at or c() != c_at:
                return False
            if others:
                for address, place in others:
                    if address() != place:
                        return False
            return not (requires_grad and _is_grad_enabled())

        return is_unchanged

    def from_dlpack(self, producer: Any) -> Any:
        with Unreversed(producer) as forwards:
            view = torch.from_dlpack(forwards)
        if not forwards.axes:
            return view
        # PyTorch has no negative strides, and no `flip` for fp8.
        copy = (
            view.view(torch.uint8 if view.itemsize == 1 else view.dtype).flip(forwards.axes).view(view.dtype)
        )
        if view.is_cuda:
            lifetimes.keep((view, copy), self.current_stream(view.get_device()))
        return copy

    def to_numpy(self, array: Any) -> np.ndarray:
        return array.numpy(force=True)

    def on_stream(self, device: int, stream: int) -> AbstractContextManager[Any]:
        if device == HOST_INDEX or stream == self.current_stream(device):
            return nullcontext()
        if stream <= driver.LEGACY_STREAM:
            return torch.cuda.stream(torch.cuda.default_stream(device))
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, device))

    def needs_gradient(self, array: Any) -> bool:
        return array.requires_grad and _is_grad_enabled()

    def is_lazy(self, array: Any) -> bool:
        return array.is_conj() or array.is_neg()

    def is_conjugated(self, array: Any) -> bool:
        return array.is_conj() and not array.is_neg()

    def resolved(self, array: Any, layout: Layout) -> Any:
        span = array.detach().as_strided((layout.span[1] // ITEMSIZE[layout.dtype],), (1,))
        return self.empty(span.shape, layout.dtype, array.get_device()).copy_(span)


def _guard(tensors: tuple[Any, ...]) -> Callable[..., bool] | None:
    """torch.compile's guards check type, device, shape, strides, lazy bits and requires_grad in one call, and
    that jit.trace and torch.func are as they were. They are private, so they are used only if they tell
    these tensors from others.
    """
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        are_alike = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        *others, last = tensors
        if not are_alike(*tensors) or are_alike(*others, last[None]) or are_alike(*others, None):
            return None
    except (AttributeError, RuntimeError, TypeError):
        return None
    return are_alike


@cache
def _name_of(element: Any) -> str:
    return str(element).removeprefix("torch.")


@cache
def _element_and_place(dtype: str, device: int) -> tuple[Any, Any]:
    return getattr(torch, dtype), torch.device("cpu") if device == HOST_INDEX else torch.device(
        "cuda", device
    )


@cache
def _idle_stream(device: int) -> int:
    return driver.new_stream()  # PyTorch's own are shared, so one of them might be the captured one


def _is_foreign(stream: Any, handle: int) -> bool:
    return stream.stream_id == handle != 0


@lru_cache(maxsize=16)
def _allocates_for(capture: int, device: int) -> bool:
    """Whether PyTorch began the capture on its current stream, so that its allocator serves the graph.

    It has no call that says so, but the memory that it hands out then lies in a private pool.
    """
    if torch.cuda.get_allocator_backend() != "native":  # the others have no pools to look at
        stream, cupy = torch.cuda.current_stream(device), sys.modules.get("cupy")
        is_cupys = cupy is not None and cupy.cuda.get_current_stream(device).ptr == stream.cuda_stream
        return not (is_cupys or _is_foreign(stream, stream.cuda_stream))
    with driver.relaxed_capture():
        sample = torch.empty(1, dtype=torch.uint8, device=torch.device("cuda", device))
        return any(
            any(segment["segment_pool_id"])
            for segment in torch.cuda.memory_snapshot()
            if 0 <= sample.data_ptr() - segment["address"] < segment["total_size"]
        )
