"""The cost model's measured constants, fitted on an H100 80GB HBM3 by tools/fit.py.

Names end in their unit: `us`, `ns`, or `factor` for a multiple of the time at the device's peak rate.
`sharpness` is that of `cost.overlapped`: 1 adds the times, and a large one takes the longest.
"""

from typing import Final, NamedTuple


class HopperConstants(NamedTuple):
    launch_us: float = 1.67
    cluster_us: float = 0.115
    cold_start_us: float = 0.45  # A first load from memory, beyond one from L2.
    code_ns: float = 9.92  # To fetch the epilogue's instructions for a thousand elements.
    counter_us: float = 3.33  # To clear a dynamic schedule's counter.
    draw_us: float = 0.786  # To draw a tile from it.
    boundaries_us: float = 0.796  # To find the first tile's group.
    search_us: float = 0.204  # To find each later one's.
    group_ns: float = 5.15  # To scan past a group.
    list_us: float = 9.57  # To send a list's table.
    list_member_us: float = 0.0165
    list_tile_us: float = 0.368

    # A stage takes the longest of: its arithmetic,
    mma_factor: float = 0.927
    fp8_mma_factor: float = 0.053  # More, for the promotion to float32.
    fp8_alone_factor: float = 1.36  # More again, with no second warpgroup to fill the gaps.
    gather_stall_ns: float = 120  # More, beside warps that gather.
    # wgmma's reads of shared memory, in lines of 128 bytes,
    stage_ns: float = 64.1
    shared_line_ns: float = 0.0539
    # TMA's work on each line, with more for lines outside the array or across two of L2's,
    filled_line_ns: float = 0.309
    padding_line_ns: float = 0.325
    straddling_line_ns: float = 0.919
    # the gathering warps' work,
    gather_stage_ns: float = 120
    gathered_line_ns: float = 1.7
    # L2's work when all SMs ask,
    l2_line_ns: float = 1.42
    l2_common_line_ns: float = 0.937
    l2_padding_line_ns: float = 3.26
    l2_straddling_line_ns: float = 1.38
    l2_split_sector_line_ns: float = 0.19
    # and its share of a load's latency.
    latency_us: float = 0.0753
    cold_latency_us: float = 1.08
    stage_sharpness: float = 5.49

    # A tile's epilogue,
    tile_us: float = 0.0149
    box_ns: float = 7.98
    # and for each thousand of its elements.
    convert_ns: float = 2.39
    activation_ns: float = 38.3
    addend_ns: float = 15.4  # For a bias or a scale.
    c_ns: float = 627
    tma_byte_ns: float = 12.9
    threads_element_ns: float = 38.8
    threads_slot_ns: float = 43.1
    lone_epilogue_factor: float = 0.0327  # More, by one warpgroup and not two.
    handover_us: float = 0.321  # From one ping-pong warpgroup to the other.
    hidden_share: float = 0.0408  # Of an epilogue that runs beside the other's stages.

    # How many tiles the slowest block falls behind.
    uneven_static: float = 0.0153
    uneven_dynamic: float = 1.42
    drawn_ahead: float = 0.0208
    longest_tile: float = 1.39

    # Device memory.
    read_factor: float = 1.06
    reread_factor: float = 0.511  # What L2 does not keep from wave to wave.
    drift_factor: float = 0.0251  # What it does not keep for blocks that are out of step.
    write_factor: float = 1.06
    static_write_factor: float = 0.145  # More, as SMs far from memory fall behind.
    uneven_write_factor: float = 0.206  # More again, with unequal tiles.
    straddling_write_factor: float = 0.0457
    split_sector_write_factor: float = 0.536
    threads_write_factor: float = 1.03
    memory_sharpness: float = 5.13

    # Time lost to the power limit: for useful arithmetic, arithmetic on padding, and data moved.
    power_mma_factor: float = 0.184
    power_padding_factor: float = 0.27
    power_pingpong_factor: float = 0.748  # Of both.
    power_shared_line_ns: float = 0.0398
    power_l2_line_ns: float = 0.0187
    power_common_line_ns: float = 0.00888
    power_memory_factor: float = 0.0117
    power_reread_factor: float = 0.642
    sustained_factor: float = 0.0829  # More, under a load that lasts.
    sustained_us: float = 51.7


class PortableConstants(NamedTuple):
    launch_us: float = 1.13
    boundaries_us: float = 0.657
    group_ns: float = 9.1

    # What keeps an SM busy: for a stage and its lines of 128 bytes, then for each thousand results.
    mma_factor: float = 2.67
    float64_mma_factor: float = 0.865
    line_ns: float = 0.391
    unaligned_line_ns: float = 5.6
    element_ns: float = 389
    activation_ns: float = 48.4

    # What a block waits for.
    stage_us: float = 0.261
    unaligned_stage_us: float = 0.711
    unaligned_line_latency_ns: float = 4.43
    tile_us: float = 0.719
    element_latency_ns: float = 140

    read_factor: float = 0.982
    write_factor: float = 7.61
    sustained_factor: float = 0.177  # More, as a load that lasts meets the power limit.
    sustained_us: float = 1.11e04


class PassConstants(NamedTuple):
    """Copies before a product and sums after it."""

    pack_us: float = 0.631
    pack_factor: float = 1.08
    pack_cached_factor: float = 1.21  # For as much as fits in L2.
    pack_transposing_factor: float = 0.2
    sum_us: float = 0.496
    sum_part_ns: float = 91.2
    sum_factor: float = 1.27
    sum_result_factor: float = 1.49


class CublasConstants(NamedTuple):
    launch_us: float
    mma_factor: float
    straddling_factor: float  # More, where the operands' lines are not whole 128 bytes.
    ramp_us: float  # For the root of the arithmetic's microseconds: idle SMs in the first and last waves.
    epilogue_factor: float  # Of the result's write, as the tensor cores wait for it.
    reread_factor: float  # Of what L2 does not keep from wave to wave, which costs power.
    read_factor: float
    write_factor: float
    straddling_write_factor: float
    stage_us: float  # For each 128 bytes of K, if it is not split.
    split_us: float
    split_root_us: float  # For the root of their number, if it is.
    matrix_ns: float
    sharpness: float


class CublasPassConstants(NamedTuple):
    launch_us: float = 2.96
    memory_factor: float = 2.75


HOPPER: Final = HopperConstants()
PORTABLE: Final = PortableConstants()
PASSES: Final = PassConstants()
CUBLAS_PASSES: Final = CublasPassConstants()

# cuBLAS's families of kernels. "pairs" and "singles" load 16-bit elements so, for want of alignment.
_FAMILIES: Final = {
    "aligned": (2.19, 1.08, 0.331, 0.374, 0.204, 2.09, 1.12, 1.3, 0.63, 0.101, 3.38, 0.0809, 6.29, 1.68),
    "pairs": (2.23, 2.44, 1.13, 6.19, 0.514, 0.4, 1.26, 1.94, 0.244, 0.281, 5.67, 0.0182, 1.89, 1.39),
    "singles": (4.22, 7.77, 0.0774, 0.117, 1.45, 6.21, 1.65, 0.144, 0.221, 0.427, 1.25, 0.271, 0.102, 0.846),
    "few singles": (2.66, 8.5, 0.18, 7.11, 0.342, 0.4, 1.49, 4.34, 0.26, 0.21, 5.79, 0.0315, 0.158, 1.08),
    "vector": (2.01, 1.34, 0.2, 1.51, 0.161, 0.4, 1.82, 0.535, 0.261, 0.0234, 0.544, 0.0225, 0.0826, 0.661),
    "int8": (2.56, 2.02, 0.3, 0.266, 0.0888, 0.4, 1.33, 0.549, 0.6, 0.563, 4.68, 0.0821, 6.2, 2.46),
    "float32": (6.07, 1.37, 0.05, 1.95, 0.236, 0.379, 1.14, 0.848, 0.3, 0.0851, 21.8, 0.236, 5, 1.98),
    "float64": (4.81, 1.11, 0.05, 1.73, 0.199, 0.232, 1.99, 1.21, 0.3, 0.0998, 3.69, 0.124, 5, 13.4),
    "complex128": (4.52, 1.26, 0.05, 0.817, 0.308, 0.749, 1.1, 1.2, 0.3, 0.1, 4.27, 0.132, 5, 3.76),
}
CUBLAS: Final = {name: CublasConstants(*row) for name, row in _FAMILIES.items()}
