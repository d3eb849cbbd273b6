"""The cost model's measured constants, fitted on an H100 80GB HBM3 by tools/fit.py.

Names end in their unit: `us`, `ns`, or `factor` for a multiple of the time at the device's peak rate.
`sharpness` is that of `cost.overlapped`: 1 adds the times, and a large one takes the longest.
"""

from typing import Final, NamedTuple


class HopperConstants(NamedTuple):
    launch_us: float = 1.58
    ring_slot_us: float = 0.01  # To set up each stage of the pipeline.
    cluster_us: float = 0.202
    cold_start_us: float = 0.457  # A first load from memory, beyond one from L2.
    counter_us: float = 3.34  # To clear a dynamic schedule's counter.
    boundaries_us: float = 0.499  # To find the first tile's group.
    search_us: float = 0.39  # To find each later one's.
    group_ns: float = 6.25  # To scan past a group.
    list_us: float = 11.9  # To send a list's table.
    list_member_us: float = 0.0725
    list_tile_us: float = 1.48

    # A stage takes the longest of: its arithmetic,
    mma_factor: float = 0.878
    fp8_mma_factor: float = 0.108  # More, for the promotion to float32.
    fp8_alone_factor: float = 0.7  # More again, with no second warpgroup to fill the gaps.
    # wgmma's reads of shared memory, in lines of 128 bytes,
    stage_ns: float = 43.7
    shared_line_ns: float = 0.181
    # TMA's work on each line, with more for lines outside the array, across two of L2's, or gathered,
    filled_line_ns: float = 0.381
    padding_line_ns: float = 0.314
    straddling_line_ns: float = 0.565
    gathered_line_ns: float = 3.5
    # L2's work on them when all SMs ask,
    l2_line_ns: float = 1.53
    l2_common_line_ns: float = 0.829
    l2_padding_line_ns: float = 2.67
    l2_straddling_line_ns: float = 1.06
    l2_split_sector_line_ns: float = 0.22
    # and its share of a load's latency.
    latency_us: float = 0.257
    cold_latency_us: float = 1.07
    stage_sharpness: float = 12.5

    # A tile's epilogue, and for each thousand of its elements:
    tile_us: float = 0.185
    convert_ns: float = 7.98
    staged_byte_ns: float = 11.4
    activation_ns: float = 25.1
    addend_ns: float = 13.6  # For a bias or a scale.
    c_ns: float = 60
    direct_ns: float = 60  # Stored without TMA.
    direct_skipped_ns: float = 13.9  # Outside the result.
    lone_epilogue_factor: float = 0.054  # More, by one warpgroup and not two.
    handover_us: float = 0.135  # From one ping-pong warpgroup to the other.
    hidden_share: float = 0.0836  # Of an epilogue that runs beside the other's stages.

    # How many tiles the slowest block falls behind.
    uneven_static: float = 0.367
    uneven_dynamic: float = 0.606
    drawn_ahead: float = 0.0943
    longest_tile: float = 1.51

    # Device memory.
    read_factor: float = 0.893
    write_factor: float = 0.956
    static_write_factor: float = 0.179  # More, as SMs far from memory fall behind.
    straddling_write_factor: float = 0.496
    split_sector_write_factor: float = 0.36
    direct_write_factor: float = 1
    direct_swapped_factor: float = 1
    memory_sharpness: float = 7.33

    # The power limit: useful arithmetic, arithmetic on padding, and data moved.
    power_mma_factor: float = 0.0914
    power_padding_factor: float = 0.183
    power_int8_factor: float = 1.25  # Of both.
    power_pingpong_factor: float = 0.843  # The same.
    power_shared_line_ns: float = 0.0678
    power_l2_line_ns: float = 0.0825
    power_memory_factor: float = 0.0977
    sustained_factor: float = 0.246
    power_sharpness: float = 0.937


class PortableConstants(NamedTuple):
    launch_us: float = 1.22
    boundaries_us: float = 0.722
    group_ns: float = 3.28
    mma_factor: float = 1.05
    float64_mma_factor: float = 0.684
    line_ns: float = 0.345
    stage_us: float = 0.186  # The latency that a block alone on its SM sees.
    unaligned_stage_us: float = 0.744
    unaligned_line_ns: float = 3.21
    unaligned_line_latency_ns: float = 2.63
    tile_us: float = 0.488
    element_ns: float = 305  # For each thousand.
    element_latency_ns: float = 83.6
    activation_ns: float = 54.8
    read_factor: float = 0.523
    write_factor: float = 2.05
    sharpness: float = 0.975


class PassConstants(NamedTuple):
    """Copies before a product and sums after it."""

    pack_us: float = 0.725
    pack_factor: float = 1.12
    pack_cached_factor: float = 1.23  # For as much as fits in L2.
    pack_transposing_factor: float = 0.2
    sum_us: float = 0.46
    sum_part_ns: float = 77.4
    sum_factor: float = 1.51
    sum_direct_factor: float = 1.19


class CublasConstants(NamedTuple):
    launch_us: float
    mma_factor: float
    straddling_factor: float  # More, where the operands' lines are not whole 128 bytes.
    ramp_us: float  # For the root of the arithmetic's microseconds: idle SMs in the first and last waves.
    epilogue_factor: float  # Of the result's write, as the tensor cores wait for it.
    read_factor: float
    write_factor: float
    straddling_write_factor: float
    stage_us: float  # For each 128 bytes of K, if it is not split.
    split_us: float
    split_root_us: float  # For the root of their number, if it is.
    matrix_ns: float
    sharpness: float


class CublasPassConstants(NamedTuple):
    launch_us: float = 3.08
    memory_factor: float = 2.64


HOPPER: Final = HopperConstants()
PORTABLE: Final = PortableConstants()
PASSES: Final = PassConstants()
CUBLAS_PASSES: Final = CublasPassConstants()

# cuBLAS's families of kernels. "pairs" and "singles" load 16-bit elements so, for want of alignment.
_FAMILIES: Final = {
    "aligned": (2.19, 1.15, 0.232, 0.331, 0.146, 1.11, 1.2, 0.85, 0.0959, 3.36, 0.0763, 6.29, 1.59),
    "pairs": (2.21, 2.5, 1.48, 6.85, 1.42, 1.78, 0.955, 0.215, 0.323, 5.8, 0.0469, 3.62, 1.96),
    "singles": (4.18, 7.73, 0.122, 0.232, 1.04, 1.74, 0.508, 0.277, 0.444, 1.69, 0.224, 0.359, 0.883),
    "few singles": (2.69, 8.18, 0.192, 2.3, 0.345, 1.16, 5.08, 0.323, 0.191, 4.05, 0.122, 0.362, 0.824),
    "vector": (2.03, 1.37, 0.2, 0.536, 0.209, 1.96, 0.693, 0.268, 0.0279, 0.532, 0.041, 0.191, 0.739),
    "float32": (3, 1.3, 0.05, 0.5, 0.3, 1.2, 1.2, 0.3, 0.1, 4, 0.14, 5, 2),
    "float64": (4, 1.13, 0.05, 0.48, 0.18, 1.1, 1.2, 0.3, 0.1, 4.27, 0.132, 5, 3.76),
    "complex128": (4, 1.28, 0.05, 0.48, 0.18, 1.1, 1.2, 0.3, 0.1, 4.27, 0.132, 5, 3.76),
}
CUBLAS: Final = {name: CublasConstants(*row) for name, row in _FAMILIES.items()}
