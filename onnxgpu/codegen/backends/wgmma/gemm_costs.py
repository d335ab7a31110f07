"""The cost model that ranks the wgmma GEMM's tiles. benchmarks/tile_costs measures the tiles and refits it."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxgpu.codegen.backends.wgmma.gemm_tiles import Tile, Workload


@dataclass(frozen=True)
class Costs:
    """The model's constants: microseconds on an H100, except for the shares."""

    launch: float = 1.19
    multiply: float = 1.37e-07  # for each byte of K in each accumulator
    copied_byte: float = 1.4e-06
    im2col_row: float = 0.00163
    copy_latency: float = 1.24
    multicast_share: float = 0.607  # of B's copy time, which is left with multicast
    l2_byte: float = 8.28e-08  # for all multiprocessors together
    epilogue_byte: float = 1.57e-05
    epilogue_operation: float = 6.61e-06
    overlap_share: float = 0.719  # of the shorter, which still shows when a main loop and an epilogue overlap
    split_k: float = 0.5
    split_k_block: float = 0.0303
    split_k_element: float = 0.000151
    idle_device: float = 3.0  # when large tiles leave most multiprocessors with no weights to fetch
    multicast: float = 0.301


COSTS = Costs()
# A short product's time also depends on how its blocks get on with those of the launches beside it.
SHORT_COSTS = Costs(
    launch=1.04,
    multiply=9.81e-08,
    copied_byte=7.31e-06,
    im2col_row=0.00113,
    l2_byte=6.76e-08,
    epilogue_operation=5.45e-06,
    overlap_share=0.851,
    split_k=0.234,
    split_k_block=0.0901,
    idle_device=2.83,
)
_NO_ROOM = 0.99  # microseconds, when all multiprocessors are too full for the next launch's blocks
_CROWDING = 0.11  # how often two blocks share a multiprocessor in a grid that has one for each
_LONE_SHORT_EPILOGUE = 1.75  # times as long on one warpgroup as on two
_LONE_WARPGROUP = 1.3  # times as long as two
_FEW_REGISTERS = 1.25  # times as long, for an epilogue that cannot fetch far ahead
_UNALIGNED_ROWS = 5.5  # times as long, through shared memory and with one element to a store
_RESTART_CYCLES = 70  # from the end of one wgmma to the start of another that was issued only then


def costs_for(work: Workload) -> Costs:
    return SHORT_COSTS if work.is_short else COSTS


def estimate(tile: Tile, work: Workload, multiprocessors: int, costs: Costs | None = None) -> float:
    """Returns the microseconds that a GEMM takes with this tile, in a chain of dependent launches."""
    costs = costs or costs_for(work)
    blocks, elements = tile.count(work), tile.rows * tile.columns
    usable = multiprocessors - (multiprocessors // 11 if tile.cluster > 2 else 0)  # large clusters leave some over
    waves, steps = math.ceil(blocks / usable), -(-work.steps // tile.split_k)

    multiply = elements * work.k_bytes * costs.multiply
    if work.run_steps and (tile.ping_pong or tile.warpgroups * min(waves, tile.blocks_per_sm) == 1):
        # No other warpgroup uses the tensor cores while this one adds a run's sums.
        width = tile.piece_columns(work)
        multiply *= 1 + (width / 2 + _RESTART_CYCLES) / (width * work.run_steps * work.k_bytes / 64)
    b_bytes = tile.columns * (costs.multicast_share if tile.multicast else 1) * work.k_bytes
    copy_a = tile.rows * max(work.k_bytes * costs.copied_byte, costs.im2col_row * work.uses_im2col)
    latency = costs.copy_latency / (tile.stages(work) * min(waves, tile.blocks_per_sm))
    traffic = (tile.rows * work.k_bytes + b_bytes) * costs.l2_byte * blocks / waves
    # The slowest of the four sets the pace, softly.
    main_loop = steps * sum(x**4 for x in (multiply, copy_a + b_bytes * costs.copied_byte, latency, traffic)) ** 0.25

    per_byte = costs.epilogue_byte * (_UNALIGNED_ROWS if work.lanes == 1 else 1)
    per_element = work.epilogue_bytes * per_byte + work.epilogue_operations * costs.epilogue_operation
    epilogue = elements / tile.split_k * per_element * (_FEW_REGISTERS if tile.warpgroups == 3 else 1)
    # Making bytes is bound by arithmetic: little hides behind it, and one warpgroup alone takes longer over it.
    makes_bytes = work.lanes == 16
    shown = costs.overlap_share if (tile.ping_pong or tile.blocks_per_sm > 1) and not makes_bytes else 1
    never_overlaps = makes_bytes or (tile.ping_pong and waves == 1)
    lone = _LONE_SHORT_EPILOGUE if work.is_short else _LONE_WARPGROUP if never_overlaps else 1
    last_epilogue = epilogue * (lone if tile.ping_pong or tile.warpgroups == 1 else 1)
    later_wave = max(main_loop, epilogue) + shown * min(main_loop, epilogue)
    total = costs.launch + main_loop + last_epilogue + (waves - 1) * later_wave + costs.multicast * tile.multicast
    total += costs.idle_device * max(0, 0.5 - blocks / multiprocessors) * (tile.blocks_per_sm == 1)
    if work.is_short and tile.fills_a_multiprocessor(work):
        total += _NO_ROOM * min(1, blocks / multiprocessors)
    elif work.is_short and waves == 1:
        total += _CROWDING * blocks / usable * later_wave
    if tile.split_k > 1:
        sent = elements * (1 - 1 / tile.split_k)
        total += costs.split_k + costs.split_k_block * tile.split_k + costs.split_k_element * sent * waves
    return float(total)
