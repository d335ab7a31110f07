"""The geometry of a sliding window, shared by convolutions and pools."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from onnxgpu.validation.reference.evaluation import Array

Ints = Sequence[int]


@dataclass(frozen=True)
class WindowAxis:
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int
    """How many positions the window takes."""

    @property
    def reach(self) -> int:
        """The length that the windows cover, from the start of the padding."""
        return (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    def tap(self, offset: int) -> slice:
        """Where one kernel element falls in the padded axis, over all window positions."""
        start = offset * self.dilation
        return slice(start, start + self.count * self.stride, self.stride)

    def coordinates(self) -> Array:
        """The unpadded coordinate of each [window position, kernel element]."""
        return np.add.outer(np.arange(self.count) * self.stride, np.arange(self.kernel) * self.dilation) - self.before


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    smaller = total // 2
    return (smaller, total - smaller) if auto_pad == "SAME_UPPER" else (total - smaller, smaller)


def window_axes(
    sizes: Ints,
    kernel_shape: Ints,
    *,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[WindowAxis]:
    axes = []
    for i, (size, kernel) in enumerate(zip(sizes, kernel_shape, strict=True)):
        stride, dilation = strides[i] if strides else 1, dilations[i] if dilations else 1
        span = (kernel - 1) * dilation + 1
        before, after = (pads[i], pads[i + len(sizes)]) if pads and auto_pad != "VALID" else (0, 0)
        if auto_pad.startswith("SAME"):
            before, after = split_padding(max((-(-size // stride) - 1) * stride + span - size, 0), auto_pad)
        room = size + before + after - span
        count = (-(-room // stride) if ceil_mode else room // stride) + 1
        if ceil_mode and (count - 1) * stride >= size + before:
            count -= 1  # no window starts in the trailing padding
        if count < 0:
            raise ValueError(f"a window of {span} does not fit an axis of {size}")
        axes.append(WindowAxis(size, kernel, stride, dilation, before, after, count))
    return axes


def _tap_index(axes: Sequence[WindowAxis], offsets: Ints) -> tuple[EllipsisType | slice, ...]:
    return (..., *map(WindowAxis.tap, axes, offsets))


def taps(x: Array, axes: Sequence[WindowAxis], fill: float = 0) -> Iterator[Array]:
    """For each kernel element in row-major order, the value that it meets at every window position."""
    widths = [(axis.before, max(axis.reach - axis.size - axis.before, 0)) for axis in axes]
    if any(map(any, widths)):
        x = np.pad(x, [(0, 0)] * (x.ndim - len(axes)) + widths, constant_values=fill)
    for offsets in np.ndindex(*(axis.kernel for axis in axes)):
        yield x[_tap_index(axes, offsets)]


def overlap_add(columns: Array, axes: Sequence[WindowAxis]) -> Array:
    """The transpose of `taps`: sums [batch, channel, kernel element, *window position] into an image."""
    extents = [max(axis.reach, axis.before + axis.size) for axis in axes]
    image = np.zeros((*columns.shape[:2], *extents), columns.dtype)
    for element, offsets in enumerate(np.ndindex(*(axis.kernel for axis in axes))):
        image[_tap_index(axes, offsets)] += columns[:, :, element]
    return image[:, :, *(slice(axis.before, axis.before + axis.size) for axis in axes)]


def per_channel(values: Array, rank: int) -> Array:
    return values.reshape(-1, *[1] * (rank - 2))
