"""Arrays of any library and layout, each inside a buffer of poison.

Poison is the byte 0xFF, which is NaN in every float type: a read outside an input spoils the result, an
unwritten element stays NaN, and a write outside an output is found. Buffers are laid out on the host and
copied whole, so no kernel of CuPy's or PyTorch's takes part.
"""

from typing import NamedTuple

import numpy as np

from tests.support.elements import dtype_of

POISON = 0xFF
MARGIN = 1024  # bytes before and after an array
PAUSE_CYCLES = 20_000_000  # about 10 ms, far longer than it takes to launch a product
_PAUSE = """
extern "C" __global__ void wait_cycles(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


class NumPy:
    name, margin_after = "numpy", MARGIN

    def allocate(self, size):
        spare = np.empty(size + 64, np.uint8)
        return spare[-spare.ctypes.data % 64 :][:size]

    def write(self, buffer, data):
        buffer[:] = data

    def view(self, buffer, start, shape, dtype, strides):
        """`start` and `strides` count elements."""
        return np.ndarray(shape, dtype, buffer, start * dtype.itemsize, [s * dtype.itemsize for s in strides])

    def read(self, array):
        assert isinstance(array, np.ndarray | np.generic), f"{type(array)} is not NumPy's"
        return np.array(array)


class CuPy:
    name, margin_after = "cupy", MARGIN

    def __init__(self):
        import cupy

        self.xp = cupy

    def allocate(self, size):
        return self.xp.empty(size, np.uint8)

    def write(self, buffer, data):
        self.xp.cuda.runtime.deviceSynchronize()
        buffer.set(data)
        self.xp.cuda.runtime.deviceSynchronize()

    def view(self, buffer, start, shape, dtype, strides):
        address = buffer.data + start * dtype.itemsize
        return self.xp.ndarray(shape, dtype, address, tuple(s * dtype.itemsize for s in strides))

    def read(self, array):
        assert isinstance(array, self.xp.ndarray), f"{type(array)} is not CuPy's"
        self.xp.cuda.runtime.deviceSynchronize()
        return array.get()

    def new_stream(self):
        return self.xp.cuda.Stream(non_blocking=True)

    def use(self, stream):
        return stream

    def copy_late(self, target, source):
        """Copy one buffer to another on the current stream, after a pause."""
        self.xp.RawKernel(_PAUSE, "wait_cycles")((1,), (1,), (np.int64(PAUSE_CYCLES),))
        target.data.copy_from_device_async(source.data, source.nbytes, self.xp.cuda.get_current_stream())

    def capture(self, work):
        """Returns the call that replays `work`, and what `work` returned."""
        with self.new_stream() as stream:
            stream.begin_capture(self.xp.cuda.runtime.streamCaptureModeGlobal)
            try:
                result = work()
            finally:
                graph = stream.end_capture()
        return lambda: graph.launch(), result


class Unguarded(CuPy):
    """For compute-sanitizer, which sees a stray read only past the end of an allocation."""

    margin_after = 0


class Torch:
    margin_after = MARGIN

    def __init__(self, device):
        import torch

        self.xp, self.device, self.name = torch, device, "torch" if device == "cuda" else "torch-cpu"

    def _wait(self):
        if self.device == "cuda":
            self.xp.cuda.synchronize()

    def allocate(self, size):
        return self.xp.empty(size, dtype=self.xp.uint8, device=self.device)

    def write(self, buffer, data):
        self._wait()
        buffer.copy_(self.xp.from_numpy(data))
        self._wait()

    def view(self, buffer, start, shape, dtype, strides):
        typed = buffer.view(getattr(self.xp, dtype.name))
        return typed.as_strided(shape, strides, typed.storage_offset() + start)

    def read(self, array):
        assert isinstance(array, self.xp.Tensor), f"{type(array)} is not PyTorch's"
        assert array.device.type == self.device
        self._wait()
        flat = self.xp.empty(array.numel(), dtype=array.dtype)
        flat.view(array.shape).copy_(array.detach())
        dtype = dtype_of(str(array.dtype).removeprefix("torch."))
        return np.frombuffer(flat.view(self.xp.uint8).numpy(), dtype).reshape(tuple(array.shape))

    def new_stream(self):
        return self.xp.cuda.Stream()

    def use(self, stream):
        return self.xp.cuda.stream(stream)

    def copy_late(self, target, source):
        self.xp.cuda._sleep(PAUSE_CYCLES)
        target.copy_(source)

    def capture(self, work):
        graph = self.xp.cuda.CUDAGraph()
        with self.xp.cuda.graph(graph):
            result = work()
        return lambda: graph.replay(), result


def library_named(name):
    """One of numpy, cupy, torch and torch-cpu. A library object stands for itself."""
    if not isinstance(name, str):
        return name
    if name.startswith("torch"):
        return Torch("cpu" if name == "torch-cpu" else "cuda")
    return {"numpy": NumPy, "cupy": CuPy}[name]()


class Layout(NamedTuple):
    """`order` is "rows" or "columns": which of the last two axes lie along memory. `spacing` is one of:

    compact: no gaps. padded: every line starts on 16 bytes, after a gap. shifted: the first element is one
    past an aligned address, and the lines have an odd step. strided: every second element. reversed: negative
    strides, which PyTorch does not have. `pitch` and `skip` set a line's step and the start, in elements.
    """

    order: str = "rows"
    spacing: str = "compact"
    pitch: int | None = None
    skip: int = 0

    def place(self, shape, itemsize):
        """The first element's place, the strides, and the span, all in elements."""
        axes = list(range(len(shape)))[::-1]
        if self.order == "columns" and len(shape) > 1:
            axes[:2] = axes[1], axes[0]
        strides, step, chunk = [0] * len(shape), 2 if self.spacing == "strided" else 1, 16 // itemsize
        for rank, axis in enumerate(axes):
            strides[axis], step = step, step * max(shape[axis], 1)
            if self.spacing == "padded":
                step = (-(-step // chunk) + 1) * chunk
            elif self.spacing == "shifted":
                step = step + 1 | 1
            if self.pitch and rank == 0:
                step = self.pitch
        start = self.skip + (self.spacing == "shifted")
        last = sum(stride * max(size - 1, 0) for stride, size in zip(strides, shape, strict=True))
        if self.spacing == "reversed":
            return start + last, [-stride for stride in strides], start + last + 1
        return start, strides, start + last + 1


ROWS, COLUMNS = Layout("rows"), Layout("columns")


class Guarded:
    """One array of a library, with the bytes that its buffer should hold."""

    def __init__(self, library, shape, dtype, layout=ROWS, values=None):
        self.library, dtype = library, np.dtype(dtype)
        start, self.strides, span = layout.place(shape, dtype.itemsize)
        self._bytes = np.full(MARGIN + span * dtype.itemsize + library.margin_after, POISON, np.uint8)
        self._geometry = MARGIN // dtype.itemsize + start, tuple(shape), dtype, tuple(self.strides)
        self.buffer = library.allocate(self._bytes.size)
        self.array = library.view(self.buffer, *self._geometry)
        self.fill(values)

    def fill(self, values=None):
        """New values in place; with none, poison."""
        self._bytes[:] = POISON
        if values is not None:
            NumPy().view(self._bytes, *self._geometry)[...] = values
        self.library.write(self.buffer, self._bytes)

    def read(self):
        return NumPy().view(np.array(self.library.read(self.buffer)), *self._geometry)

    def stray_bytes(self, writable):
        """Where the buffer changed, in bytes from the first element; a writable array's elements may."""
        now = np.array(self.library.read(self.buffer))
        if writable:
            NumPy().view(now, *self._geometry)[...] = NumPy().view(self._bytes, *self._geometry)
        start, _, dtype, _ = self._geometry
        return np.flatnonzero(now != self._bytes) - start * dtype.itemsize


def put(library, values, layout=ROWS):
    """`values` as an array of the library."""
    return Guarded(library_named(library), values.shape, values.dtype, layout, values).array
