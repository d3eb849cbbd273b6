"""The portable kernel's tiles, and which specs it can run. Does not import the DSL."""

from dataclasses import dataclass
from typing import ClassVar, Final

from dsl_kernels.elements import ELEMENTS, ITEMSIZE
from dsl_kernels.spec import GemmSpec, TileConfig

LEAST_CAPABILITY: Final = (8, 0)
LINE_BYTES: Final = 128  # One row of the shared memory's banks.

_RESERVED_SHARED_BYTES: Final = 1024  # What the driver keeps for each block.


@dataclass(frozen=True, kw_only=True)
class PortableConfig(TileConfig):
    """An m x n x k tile shared by `warps_m` x `warps_n` warps, with `stages` tiles of k in shared memory."""

    k: int
    warps_m: int = 2
    warps_n: int = 2
    stages: int = 3
    resident: int  # The blocks whose registers must fit one SM together.

    entry: ClassVar = "dsl_kernels.portable.kernel:launch"

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    def __str__(self) -> str:
        return f"portable {self.m}x{self.n}x{self.k}"

    def shared_bytes(self, dtype: str) -> int:
        return self.stages * (self.m + self.n) * self.k * ITEMSIZE[dtype]

    def blocks_per_sm(self, dtype: str, shared_limit: int) -> int:
        each = self.shared_bytes(dtype) + _RESERVED_SHARED_BYTES
        return min(self.resident, (shared_limit + _RESERVED_SHARED_BYTES) // each)


def accumulator(dtype: str, tf32: bool) -> str:
    """The type that products of `dtype` are summed in."""
    return "float64" if dtype == "float32" and not tf32 else ELEMENTS[dtype].accumulator


def configs(dtype: str, tf32: bool = False) -> tuple[PortableConfig, ...]:
    """A large tile and a small one. Both fit the shared memory of every supported GPU."""
    k = LINE_BYTES // ITEMSIZE[dtype]
    small = PortableConfig(64, 64, k=k, resident=3)
    if dtype == "float64":  # Bound by power, so the tile that moves the fewest bytes is the fastest.
        return PortableConfig(128, 128, k=k, warps_n=4, resident=1), small
    if accumulator(dtype, tf32) == "float64":
        return PortableConfig(128, 64, k=k, stages=4, resident=2), small
    return PortableConfig(128, 128, k=k, resident=2), small


def refusal(spec: GemmSpec) -> str | None:
    """Why the kernel cannot be built for this spec, if so."""
    config = spec.config
    assert isinstance(config, PortableConfig)
    sides = (config.m, config.n, config.k, config.warps_m, config.warps_n)
    if spec.gather:
        return "the portable kernel does not gather rows"
    if spec.epilogue.written:
        return "the portable kernel writes one result"
    if spec.epilogue.accumulator != (summed := accumulator(spec.a.dtype, spec.tf32)):
        return f"the portable kernel sums {spec.a.dtype} in {summed}, not {spec.epilogue.accumulator}"
    if any(side & (side - 1) for side in sides):
        return f"tile sides and warp counts must be powers of two, not {sides}"
    if min(config.m // config.warps_m, config.n // config.warps_n) < 32 or min(config.m, config.n) < 64:
        return "a warp needs 32 rows and columns, and a block 64"
    if not max(config.m, config.n, config.k) <= config.threads <= 256:
        return "a block needs a thread for each element along a side of its tile, and has at most 256"
    if config.k * ITEMSIZE[spec.a.dtype] < LINE_BYTES or config.stages < 2:
        return f"the pipeline needs two stages, each {LINE_BYTES} bytes deep"
    return None
