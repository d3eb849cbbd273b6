"""Quantised matrices: made from their arrays, from a checkpoint or from floats."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from planner.arrays.coded import Coded, retyped
from planner.arrays.modes import needs_torch, uncompiled
from planner.checking import quantized as checks
from planner.model.errors import PlannerError


class Quantized(Coded):
    """Matrices whose element (r, c) is `(value - zero_point) * scale * tensor_scale`.

    The zero point and scale are those of block `(r // block[0], c // block[1])`; None in `block` is a whole
    axis. 4-bit values lie two to a byte along the last axis, low half first, and `shape` is needed only where
    that hides an odd length. `tensor_scale` is a number, or has one entry for each matrix or each row.
    Nothing is copied, and any array may be a `Spec` for planning.
    """

    def __init__(
        self,
        values: Any,
        scales: Any,
        *,
        block: Sequence[int | None],
        dtype: Any = None,
        scale_dtype: Any = None,
        zero_points: Any = None,
        tensor_scale: Any = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            *checks.checked(values, scales, block, dtype, scale_dtype, zero_points, tensor_scale, shape)
        )

    @property
    def values(self) -> Any:
        """As the constructor takes them, so those that `prepare` has woven are copied back into order."""
        if not self.format.woven:
            return self.arrays[0]
        from planner.ops.quantized import unwoven

        return uncompiled(unwoven, self).arrays[0]

    @property
    def scales(self) -> Any:
        return self.arrays[1]

    @property
    def zero_points(self) -> Any:
        return self.format.zero_point if self.arrays[2] is None else self.arrays[2]

    @property
    def tensor_scale(self) -> Any:
        return self.format.tensor_scale if self.arrays[3] is None else self.arrays[3]

    @property
    def scale_dtype(self) -> str:
        return self.format.scale_dtype

    @property
    def block(self) -> tuple[int | None, ...]:
        return tuple(None if extent == checks.WHOLE else extent for extent in self.format.block)

    def __repr__(self) -> str:
        return f"<Quantized {self.shape} {self.format}, {self.scale_dtype} scales>"

    def dequantize(self, dtype: Any = "float32") -> Any:
        """A new array of the elements, in the memory order of the values."""
        name = checks.float_type("dtype", dtype)
        if self.is_column_major:
            return self.mT.dequantize(name).mT
        if needs_torch(self):
            from planner.autograd import quantized as operators

            return operators.dequantize(self, name)
        from planner.ops import quantized

        return quantized.dequantize(self, name)

    @classmethod
    def from_checkpoint(cls, tensors: Mapping[str, Any], name: str, config: Any) -> Quantized:
        """The (N, K) weight of the layer `name`. `config` is the `quantization_config` of config.json."""
        from planner.ops import checkpoints

        try:
            return cls(**checkpoints.read(tensors, name, config))
        except PlannerError as error:
            raise type(error)(f"cannot read {name!r}: {error}") from None

    @classmethod
    def stack(cls, parts: Iterable[Quantized]) -> Quantized:
        """A copy of the parts along a new first axis."""
        return cls._joined(
            [part._viewed(lambda x: x[None], part.format) for part in checks.joinable(parts, None)], 0
        )

    @classmethod
    def concatenate(cls, parts: Iterable[Quantized]) -> Quantized:
        """A copy of the parts, each one's rows after those of the one before."""
        return cls._joined(checks.joinable(parts, -2), -2)

    @classmethod
    def _joined(cls, parts: list[Any], axis: int) -> Quantized:
        from planner.ops.quantized import joined

        if parts[0].is_column_major:  # The copy keeps that order.
            return cls._of(*joined([part.mT for part in parts], -1 if axis else -parts[0].ndim)).mT
        return cls._of(*joined(parts, axis or -parts[0].ndim))


def quantize(x: Any, dtype: Any, *, block: Sequence[int | None]) -> Quantized:
    """x to nearest in `dtype`, with a float32 scale for each block that takes its peak to the type's largest.

    An unsigned type gets the middle of its range as the zero point. A NaN or Inf makes its whole block NaN.
    """
    format = checks.format_for(x, dtype, block)
    if needs_torch(x):
        from planner.autograd import quantized as operators

        values, scales = operators.quantize(x, format)
    else:
        from planner.ops import quantized

        values, scales = quantized.quantize(x, format)
    return Quantized._of(
        (values if format.packed else retyped(values, format.dtype), scales, None, None), format
    )
