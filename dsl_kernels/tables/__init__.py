"""Makes a list's table on the device, from each group's sizes. Does not import the DSL."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from dsl_kernels import jit
from dsl_kernels.operands import Addresses


@dataclass(frozen=True)
class TableSpec:
    axes: str  # Those that a group has a size for: "m" or "mnk".
    is_wide: bool  # The sizes are int64 and not int32.
    maps: tuple[str, ...]  # The inner and outer axis of each tensor map, in the order of the operands.
    limited: bool = False  # See `dsl_kernels.passes`.


class Stacks(NamedTuple):
    groups: int
    m: int  # The most that each size may be.
    n: int
    k: int
    steps: Annotated[Any, Addresses]  # The bytes from one group to the next.
    faults: int  # The address of a byte to set if a size is outside its range.
    sms: int


def kernel(spec: TableSpec, arch: str) -> jit.Kernel:
    return jit.Kernel("dsl_kernels.tables.device:launch", spec, arch)
