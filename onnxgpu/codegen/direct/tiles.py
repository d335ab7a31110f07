"""The tiles of a direct convolution, and where each puts its parts in shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from onnxgpu.codegen.backends.interface import WarpInstructions
from onnxgpu.plan.options import Target

SLAB = 16  # pixels
_PLANE_BYTES = 64  # of a pixel, in each plane of the result that a window reads


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


@dataclass(frozen=True)
class Axis:
    """A sliding window along one axis, and the size of its result."""

    size: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1

    def reach(self, outputs: int) -> int:
        """Returns how many inputs so many adjacent outputs span."""
        return (outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    def outputs(self, inputs: int) -> int:
        return (inputs - self.reach(1)) // self.stride + 1


@dataclass(frozen=True)
class Computing:
    """The work for one chunk of an input that is computed."""

    instructions: int
    words: int  # that it loads
    shared_words: int  # that a thread loads once for all its chunks
    new_bytes: int  # of those words, that no neighbour has brought into the L1 cache


@dataclass(frozen=True)
class Finishing:
    """An epilogue's work for each element."""

    lanes: int  # the most that divide the columns
    operations: int
    read_bytes: int
    written_bytes: int
    column_bytes: int

    @property
    def moved_bytes(self) -> int:
        return self.read_bytes + self.written_bytes


@dataclass(frozen=True)
class WindowWork:
    """The pool or depthwise convolution that follows."""

    y: Axis
    x: Axis
    weights: int  # for each tap and channel
    itemsize: int  # of its input
    pads: tuple[int | None, int | None]  # before that, along each axis whose sizes are fixed
    finishing: Finishing
    takes_pairs: bool  # of 16-bit values, as they are


@dataclass(frozen=True)
class Workload:
    """All that a tile's time depends on. Where pixels are overlapping runs, `x` counts its input in chunks."""

    images: int  # with the groups, and any axes before the last two
    y: Axis
    x: Axis
    outer_taps: int  # along those axes
    chunks: int  # of a pixel's channels
    columns: int
    itemsize: int
    run_bytes: int  # of a pixel, if pixels overlap
    computing: Computing | None  # of the input, if it is not copied
    input_bytes: int
    finishing: Finishing
    window: WindowWork | None
    has_totals: bool
    growth: int  # by how much free sizes may exceed these
    instructions: WarpInstructions
    has_warpgroups: bool
    target: Target

    @property
    def taps(self) -> int:
        return self.y.kernel * self.x.kernel

    @property
    def elements(self) -> int:
        return self.images * self.y.size * self.x.size * self.columns

    def is_whole(self, axis: int, length: int) -> bool:
        """Returns whether a tile so long is all of a window's input along an axis, and so need compute no padding."""
        return self.window is not None and self.window.pads[axis] is not None and length == (self.y, self.x)[axis].size

    def outputs(self, axis: int, length: int) -> int:
        """Returns how many of the kernel's last results a tile so long gives along an axis."""
        if self.window is None:
            return length
        own = (self.window.y, self.window.x)[axis]
        return own.size if self.is_whole(axis, length) else own.outputs(length)


@dataclass(frozen=True)
class Warps:
    """How a block's warps share its tile. Each takes `slabs` of 16 pixels by `columns`, in each of its `passes`."""

    along_m: int
    along_n: int
    along_k: int
    slabs: int
    columns: int
    passes: int = 1
    are_grouped: bool = False  # in fours, for the back end's warpgroup instructions
    teams: int = 1  # of so many warps. With several, the block is persistent, and they share its weights

    @property
    def count(self) -> int:
        return self.along_m * self.along_n * self.along_k

    @property
    def pixels(self) -> int:
        return SLAB * self.along_m * self.slabs * self.passes


@dataclass(frozen=True)
class Tile:
    """A block's pixels of the convolution's result, its warps, and its ring of stages."""

    height: int
    width: int
    warps: Warps
    chunks: int  # of channels in one step
    stages: int
    strip: int = 1  # the outputs of the window that a thread takes at once,
    window_lanes: int = 1  # and their channels

    @property
    def columns(self) -> int:
        return self.warps.along_n * self.warps.columns

    def __str__(self) -> str:
        warps = self.warps
        notes = {
            f"{warps.along_k} along K": warps.along_k > 1,
            f"{warps.teams} teams": warps.teams > 1,
            f"{warps.passes} passes": warps.passes > 1,
            f"{self.stages} stage{'s' * (self.stages > 1)} of {16 * self.chunks} bytes": True,
            f"strips of {self.strip}x{self.window_lanes}": self.window_lanes > 1,
        }
        who = f"{warps.count // 4}wg" if warps.are_grouped else f"{warps.count} warps"
        return ", ".join([f"{self.height}x{self.width}x{self.columns} {who}", *filter(notes.get, notes)])


class Geometry:
    """What follows from a tile for a workload. The input's pitches count rows of a panel, one to a pixel."""

    def __init__(self, work: Workload, tile: Tile) -> None:
        self.work, self.tile, warps, window = work, tile, tile.warps, work.window
        self.lanes = min(work.finishing.lanes, warps.columns // 4)
        self.steps_per_tap = ceil_div(work.chunks, tile.chunks)
        self.steps = work.outer_taps * self.steps_per_tap
        self.turns = tile.chunks // 2 // warps.along_k
        self.shares_rows = (tile.width, tile.height * SLAB) == (SLAB, warps.pixels) and work.y.dilation == 1
        self.shares_rows &= work.y.kernel > work.y.stride and warps.slabs > 1
        # What a warp loads of the pixels at once, for one tap or a column of them.
        self.fragments = work.y.reach(warps.slabs) if self.shares_rows else warps.slabs

        self.input_height, self.input_width = work.y.reach(tile.height), work.x.reach(tile.width) + (work.run_bytes > 0)
        self.chunks = 1 if work.run_bytes else tile.chunks  # of a pixel
        self.phases = work.x.stride & -work.x.stride
        self.phase_pitch = ceil_div(self.input_width, self.phases)
        self.pitch = self._pitch()
        self.slab_rows = self._slab_rows()
        spare_rows = (warps.pixels - tile.height * tile.width) * self.slab_rows // SLAB
        self.panel_rows = _round_up(self.pitch * self.input_height + spare_rows, 8)
        self.row_chunks = 8 if tile.chunks % 8 in (0, 6) else 4 if tile.chunks > 2 else 2
        self.weight_chunks = work.taps * tile.columns * tile.chunks
        self.weight_bytes = work.taps * tile.columns * _round_up(tile.chunks, self.row_chunks) * 16
        self.pixel_chunks = self.input_height * self.input_width * self.chunks
        self.pixel_bytes = self.panel_rows * (1 if work.run_bytes else _round_up(tile.chunks, self.row_chunks)) * 16
        self.alignment = 1024 if warps.are_grouped else 128
        self.pixels_start = self.weight_bytes * (self.steps if warps.teams > 1 else tile.stages)

        self.outputs = work.outputs(0, tile.height), work.outputs(1, tile.width)
        kept_bytes = window_weight_bytes = 0
        if window is not None:
            # The frame is what the window reads: the tile, with the padding around it along an axis that is whole.
            (self.top, self.frame_height), (self.left, self.frame_width) = self._framed(0), self._framed(1)
            self.plane_columns = min(tile.columns, _PLANE_BYTES // window.itemsize)
            self.skew = int(window.y.stride * self.frame_width % 2 == 0)
            overrun = -self.outputs[1] % tile.strip * window.x.stride
            self.kept_plane = self.frame_height * (self.frame_width + self.skew) + overrun | 1
            kept_bytes = self.kept_plane * tile.columns * window.itemsize
            window_weight_bytes = window.weights * window.y.kernel * window.x.kernel * tile.columns * 4
        ring = self.pixels_start + warps.teams * tile.stages * self.pixel_bytes
        partial_sums = warps.along_k * warps.pixels * tile.columns * 4 if warps.along_k > 1 else 0
        self.reuses_ring = warps.passes == 1 and kept_bytes + partial_sums > 0
        self.kept_start = partial_sums if self.reuses_ring else ring
        self.window_weights_start = _round_up(max(ring, self.kept_start + kept_bytes), 16)
        self.totals_start = self.window_weights_start + window_weight_bytes
        self.shared_bytes = self.totals_start + work.has_totals * warps.count * tile.columns * 4 + self.alignment - 128

        y, x = (window.y, window.x) if window else (work.y, work.x)
        self.tiles = ceil_div(y.size, self.outputs[0]) * ceil_div(x.size, self.outputs[1])  # in an image
        self.all_tiles = work.images * self.tiles * ceil_div(work.columns, tile.columns)

    def _framed(self, axis: int) -> tuple[int, int]:
        """Returns where the tile starts in the frame, and the frame's length."""
        window, length = self.work.window, (self.tile.height, self.tile.width)[axis]
        if window is None or not self.work.is_whole(axis, length):
            return 0, length
        pad = window.pads[axis] or 0
        return pad, max(pad + length, (window.y, window.x)[axis].reach(self.outputs[axis]))

    def _slab_rows(self) -> int:
        """Returns how far apart the slabs' pixels are, if that is the same for all. Otherwise it is 0."""
        tile, along_x, along_y = self.tile, self.work.x.stride // self.phases, self.work.y.stride * self.pitch
        if tile.height == 1 or along_y == tile.width * along_x:
            return SLAB * along_x
        return along_y if tile.width == SLAB else 0

    def _pitch(self) -> int:
        """Returns a pitch at which eight pixels that run on into the next row lie in different banks, if one does."""
        work, tile, least = self.work, self.tile, self.phases * self.phase_pitch
        run = tile.width * work.x.stride // self.phases
        if tile.height == 1 or tile.width % 8 == 0:
            return least
        return next((x for x in range(least, least + 8) if (x * work.y.stride - run) % 8 == 0), least)
