"""What a direct convolution's block takes of a multiprocessor, and the choices that its registers bound."""

from __future__ import annotations

from onnxgpu.codegen.direct.tiles import Geometry, ceil_div

_MOST_EARLY_REGISTERS = 32
_RESERVED_BYTES = 1024  # of shared memory, for each block


def early_rows(geometry: Geometry) -> int:
    """Returns for how many of a thread's rows the epilogue's reads are under way at once."""
    warps, read_bytes = geometry.tile.warps, geometry.work.finishing.read_bytes
    fitting = _MOST_EARLY_REGISTERS * 16 // max(1, read_bytes * warps.columns)
    return max(1, min(fitting, ceil_div(2 * warps.slabs, warps.along_k)))


def batch_of_chunks(geometry: Geometry) -> int:
    """Returns how many chunks a thread has under way at once, where they wait in registers."""
    work = geometry.work
    return max(1, min(8 if geometry.steps == 1 else 6, 72 // max(4, work.computing.words if work.computing else 0)))


def _tap_addresses(geometry: Geometry) -> int:
    """Returns the registers for the taps' addresses. Runs are not swizzled, and warpgroups' weights take none."""
    work = geometry.work
    return 0 if work.run_bytes and geometry.tile.warps.are_grouped else min(12, work.taps)


def registers(geometry: Geometry) -> int:
    """Returns an estimate of a thread's registers."""
    work, tile, warps, finishing = geometry.work, geometry.tile, geometry.tile.warps, geometry.work.finishing
    copies = (geometry.pixel_chunks + geometry.weight_chunks) // (32 * warps.count)
    staged = 32 * (not work.instructions.copies_by_itself)
    if computing := work.computing:
        staged = max(32, computing.words + 2 * computing.shared_words)
    filling = (geometry.steps * warps.teams > 1) * (min(copies, 16) + staged)
    operands = geometry.fragments * (8 if warps.are_grouped else 4) + 8 + _tap_addresses(geometry)
    early = (finishing.column_bytes + early_rows(geometry) * finishing.read_bytes) * warps.columns // 16
    count = warps.slabs * warps.columns // 2 + operands + filling + early
    if window := work.window:
        pixels = window.x.reach(tile.strip) // (2 if window.takes_pairs and warps.are_grouped else 1)
        count = max(count, (tile.strip + pixels + 4) * tile.window_lanes)
    return max(count, staged, 36) + 28


def resident_blocks(geometry: Geometry) -> int:
    """Returns how many blocks a multiprocessor can hold."""
    work, count = geometry.work, registers(geometry)
    by_memory = work.instructions.blocks_in_shared_memory(work.target, geometry.shared_bytes)
    teams, warps = geometry.tile.warps.teams, geometry.tile.warps.count
    most = 1 if teams > 1 else 32 // warps
    return min(by_memory, 2048 // (teams * warps * (count + -count % 8)), most) if count <= 248 else 0


def claimed_bytes(geometry: Geometry) -> int:
    """Returns the shared memory to launch with, which may be more than the kernel uses.

    A dependent launch's blocks go wherever there is room first, and would crowd onto a few multiprocessors. So they
    claim enough that no more fit than an even share; or two, which leaves room for the next kernel.
    """
    work, target = geometry.work, geometry.work.target
    share = max(2, ceil_div(work.growth * geometry.all_tiles, target.multiprocessors))
    if not target.has_dependent_launch or share > max(2, resident_blocks(geometry)):
        return geometry.shared_bytes
    return max(geometry.shared_bytes, ((target.shared_memory + _RESERVED_BYTES) // share - _RESERVED_BYTES) & -128)
