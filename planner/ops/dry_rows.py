"""Row primitives that run nothing, but note the kernels that they would need and the time of these."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from dsl_kernels import jit
from dsl_kernels.elements import ITEMSIZE
from dsl_kernels.operands import OUT
from planner.arrays import Description, Library
from planner.arrays.coded import Coded
from planner.arrays.stand_ins import StandIn
from planner.backends import cost, gathering
from planner.backends.base import Candidate
from planner.checking import calls
from planner.checking.validation import check
from planner.model.devices import Device
from planner.model.layouts import Spec, contiguous_strides
from planner.ops.checks import NO_PADDING, dtype_of
from planner.ops.device_rows import DeviceRows
from planner.ops.rows import Array, Rows
from planner.routing import placement


class _NoMemory(Library):
    name = "stand-in"

    def stand_in(self, description: Description) -> StandIn:
        return StandIn(self, description)  # type: ignore[arg-type]

    def describe(self, array: Any, argument: str = "an array") -> Description:
        return array.description

    def empty(self, shape: Sequence[int], dtype: str, device: int, stream: int | None = None) -> StandIn:
        return self.stand_in(Description(dtype, tuple(shape), contiguous_strides(shape), device, 0))

    def address(self, array: Any) -> int:
        return array.address

    @staticmethod
    def read(array: Any) -> NoReturn:
        raise TypeError("a stand-in has no memory")

    def from_dlpack(self, producer: Any) -> NoReturn:
        self.read(producer)

    def to_numpy(self, array: Any) -> NoReturn:
        self.read(array)


class DryRows(DeviceRows):
    """Notes the kernels that the real ones would load on this GPU, which need not be there."""

    library: _NoMemory

    def __init__(self, facts: Device) -> None:
        Rows.__init__(self, _NoMemory(), 0)
        self.facts, self._index_faults = facts, 0
        self.kernels: dict[jit.Kernel, None] = {}
        self.winners: list[Candidate] = []  # of the products
        self.seconds = 0.0  # Predicted, of the products and of the passes that they can take over.

    def launch(self, spec: Any, arguments: tuple[Any, ...]) -> None:
        self.kernels[jit.Kernel(spec.entry, spec, self.facts.arch)] = None

    def empty(self, shape: Sequence[int], dtype: str) -> StandIn:
        return self.library.empty(shape, dtype, self.device)

    def filled(self, shape: Sequence[int], dtype: str, values: Array | int) -> StandIn:
        return self.empty(shape, dtype)

    def cast(self, array: Array, dtype: str) -> StandIn:
        return array if dtype_of(array) == dtype else self.empty(array.shape, dtype)

    def add_to(self, total: Array, part: Array) -> None:
        """The array library does this."""

    def gather(self, source: Array, indices: Array, skip: int = NO_PADDING, out: Array = None) -> Array:
        out = super().gather(source, indices, skip, out)
        self.seconds += gathering.pass_seconds(_bytes(out), self.facts)
        return out

    def activate(self, z: Array, *options: Any) -> Array:
        self.seconds += cost.memory_seconds(_bytes(z, out := super().activate(z, *options)), self.facts)
        return out

    def activate_backward(self, z: Array, grad: Array, *options: Any) -> Array:
        self.seconds += cost.memory_seconds(2 * _bytes(z, grad), self.facts)
        return super().activate_backward(z, grad, *options)

    def narrow(self, wide: Array) -> tuple[StandIn, StandIn]:
        return self.empty(wide.shape, "float16"), self.empty((), "float32")

    def multiply(
        self,
        a: Array,
        b: Array,
        offsets: Array,
        out_dtype: str | None = None,
        *,
        activation: str | None = None,
        out: Array = None,
        **terms: Any,
    ) -> StandIn:
        precision = b.format.precision if isinstance(b, Coded) else None
        options = calls.Options(True, activation, out_dtype, precision, "auto", self.batch_invariant)
        given = calls.Arguments(a, b, out, terms, 1.0, offsets).unpacked()
        call = calls.describe(given.mapped(lambda _, value: _spec(value)), options, True)
        # Specs have no alignment.
        layouts = (each.description.layout if isinstance(each, StandIn) else None for each in given.operands)
        checked = check(replace(call, layouts=tuple(layouts)), options)
        if checked.needs_backend:
            self.winners.append(winner := placement.winner_on(self.facts, checked.problem, options))
            self.kernels |= dict.fromkeys(winner.kernels)
            self.seconds += winner.seconds
        layout = checked.layouts[OUT]
        assert layout is not None
        return self.empty(layout.shape, layout.dtype) if out is None else out


def _bytes(*arrays: StandIn) -> int:
    return sum(array.size * ITEMSIZE[array.dtype] for array in arrays)


def _spec(array: Any) -> Any:
    return Spec(array.shape, array.dtype, array.strides) if isinstance(array, StandIn) else array
