"""The cost model's measured constants, fitted on an H100 80GB HBM3 by tools/fit.py.

Names end in their unit: `us`, `ns`, or `factor` for a multiple of the time at the device's peak rate.
`sharpness` is that of `cost.overlapped`: 1 adds the times, and a large one takes the longest.
"""

from typing import Final, NamedTuple


class HopperConstants(NamedTuple):
    launch_us: float = 1.41
    cluster_us: float = 0.12
    cold_start_us: float = 0.665  # A first load from memory, beyond one from L2.
    ramp_us: float = 0.133  # To fill and drain the memory's queues.
    idle_ramp_us: float = 1.6  # More, as fewer SMs take part.
    code_ns: float = 10.4  # To fetch the epilogue's instructions for a thousand elements.
    counter_us: float = 3.26  # To clear a dynamic schedule's counter.
    draw_us: float = 0.861  # To draw a tile from it.
    boundaries_us: float = 0.675  # To find the first tile's group.
    search_us: float = 0.19  # To find each later one's.
    group_ns: float = 6.14  # To scan past a group.
    list_us: float = 10.4  # To send a list's table.
    list_member_us: float = 0.0134
    list_tile_us: float = 0.306

    # A stage takes the longest of: its arithmetic,
    mma_factor: float = 0.921
    fp8_mma_factor: float = 0.0418  # More, for the promotion to float32.
    fp8_alone_factor: float = 1.23  # More again, with no second warpgroup to fill the gaps.
    gather_stall_ns: float = 160  # More, beside warps that gather.
    # wgmma's reads of shared memory, in lines of 128 bytes,
    stage_ns: float = 69.1
    shared_line_ns: float = 0.0756
    # TMA's work on each line, with more for lines outside the array or across two of L2's,
    filled_line_ns: float = 0.289
    padding_line_ns: float = 0.386
    straddling_line_ns: float = 0.987
    short_line_ns: float = 0.499
    # the gathering warps' work,
    gather_stage_ns: float = 130
    gathered_line_ns: float = 2.1
    # L2's work when all SMs ask,
    l2_line_ns: float = 1.49
    l2_common_line_ns: float = 0.993
    l2_padding_line_ns: float = 3.5
    l2_straddling_line_ns: float = 1.02
    l2_split_sector_line_ns: float = 0.281
    l2_short_line_ns: float = 3.77
    # and its share of a load's latency.
    latency_us: float = 0.112
    cold_latency_us: float = 1.1
    stage_sharpness: float = 6.98

    # A tile's epilogue,
    tile_us: float = 0.0707
    box_ns: float = 12.8
    # and for each thousand of its elements.
    convert_ns: float = 5.78
    activation_ns: float = 39.3
    addend_ns: float = 15.6  # For a bias or a scale.
    c_ns: float = 548
    tma_byte_ns: float = 12.5
    threads_element_ns: float = 38.1
    threads_slot_ns: float = 41.9
    lone_epilogue_factor: float = 0.0754  # More, by one warpgroup and not two.
    handover_us: float = 0.286  # From one ping-pong warpgroup to the other.
    hidden_share: float = 0.0766  # Of an epilogue that runs beside the other's stages.

    # How many tiles the slowest block falls behind.
    uneven_static: float = 0.0357
    uneven_dynamic: float = 1.8
    drawn_ahead: float = 0.0142
    longest_tile: float = 1.43

    # Device memory.
    read_factor: float = 1.04
    reread_factor: float = 0.538  # What L2 does not keep from wave to wave.
    drift_factor: float = 0.0438  # What it does not keep for blocks that are out of step.
    write_factor: float = 1.06
    static_write_factor: float = 0.189  # More, as SMs far from memory fall behind.
    uneven_write_factor: float = 0.0926  # More again, with unequal tiles.
    straddling_write_factor: float = 0.038
    split_sector_write_factor: float = 0.719
    threads_write_factor: float = 0.814
    memory_sharpness: float = 6.43

    # Time lost to the power limit: for useful arithmetic, arithmetic on padding, and data moved.
    power_mma_factor: float = 0.142
    power_padding_factor: float = 0.274
    power_pingpong_factor: float = 0.691  # Of both.
    power_shared_line_ns: float = 0.0705
    power_l2_line_ns: float = 0.0393
    power_common_line_ns: float = 0.02
    power_memory_factor: float = 0.00891
    power_reread_factor: float = 0.57
    power_unshared_factor: float = 0.0103  # Of what L2 does not keep between blocks that are out of step.
    sustained_factor: float = 0.176  # More, under a load that lasts.
    sustained_us: float = 35.3


class PortableConstants(NamedTuple):
    launch_us: float = 0.78
    boundaries_us: float = 0.559
    group_ns: float = 5.12

    # What keeps an SM busy: for a stage and its lines of 128 bytes, then for each thousand results.
    mma_factor: float = 2.35
    float64_mma_factor: float = 0.865
    line_ns: float = 0.399
    unaligned_line_ns: float = 1.53
    element_ns: float = 325
    activation_ns: float = 45

    # What a block waits for.
    stage_us: float = 0.303
    unaligned_row_ns: float = 1.54  # However short it is.
    unaligned_stage_us: float = 0.719
    unaligned_line_latency_ns: float = 6.65
    tile_us: float = 0.301
    skipped_ns: float = 246  # For each thousand results outside the array.
    element_latency_ns: float = 306

    read_factor: float = 0.98
    write_factor: float = 7.48
    sustained_factor: float = 0.171  # More, as a load that lasts meets the power limit.
    sustained_us: float = 1.77e04


class PassConstants(NamedTuple):
    """Copies before a product and sums after it."""

    pack_us: float = 0.732
    pack_factor: float = 1.09
    pack_cached_factor: float = 0.976  # For as much as fits in L2.
    pack_transposing_factor: float = 0.2
    pack_line_ns: float = 0.00976
    sum_us: float = 0.582
    sum_part_ns: float = 93.6
    sum_factor: float = 1.33
    sum_result_factor: float = 1.43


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
    launch_us: float = 2.73
    memory_factor: float = 2.59


HOPPER: Final = HopperConstants()
PORTABLE: Final = PortableConstants()
PASSES: Final = PassConstants()
CUBLAS_PASSES: Final = CublasPassConstants()

# cuBLAS's families of kernels. "pairs" and "singles" load 16-bit elements so, for want of alignment.
_FAMILIES: Final = {
    "aligned": (2.19, 1.07, 0.322, 0.395, 0.22, 2.13, 1.12, 1.29, 0.625, 0.101, 3.38, 0.0813, 6.29, 1.67),
    "pairs": (2.27, 2.8, 1.9, 5.48, 0.907, 0.552, 1.27, 1.37, 0.208, 0.309, 5.73, 0.0135, 1.71, 1.5),
    "singles": (4.2, 7.24, 0.0676, 0.104, 1.51, 9.49, 1.51, 0.111, 0.182, 0.379, 0.912, 0.255, 0.0744, 0.781),
    "few singles": (2.66, 8.51, 0.177, 7.4, 0.348, 0.4, 1.8, 4.52, 0.247, 0.2, 6.35, 0.0237, 0.14, 1.18),
    "vector": (1.94, 1.31, 0.2, 2.5, 0.196, 0.4, 1.65, 0.645, 0.274, 0.0258, 0.563, 0.0206, 0.13, 0.653),
    "int8": (2.56, 2.21, 0.3, 0.25, 0.0863, 0.4, 1.42, 0.52, 0.6, 0.586, 5.05, 0.0838, 6.2, 3.13),
    "float32": (6.03, 1.37, 0.05, 2.15, 0.216, 0.374, 0.969, 0.847, 0.3, 0.09, 24.9, 0.24, 5, 2.65),
    "float64": (4.5, 1.11, 0.05, 1.76, 0.204, 0.209, 2.02, 1.21, 0.3, 0.1, 3.97, 0.127, 5, 15.8),
    "complex128": (4.72, 1.25, 0.05, 1.09, 0.412, 1.1, 1.1, 1.2, 0.3, 0.1, 4.27, 0.132, 5, 3.76),
}
CUBLAS: Final = {name: CublasConstants(*row) for name, row in _FAMILIES.items()}
