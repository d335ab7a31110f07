"""GridSample of any spatial rank."""

import itertools

import numpy as np

from onnxgpu.validation.reference.evaluation import Array
from onnxgpu.validation.reference.overrides.resize import cubic_weight, linear_weight
from onnxgpu.validation.reference.registry import override


@override("GridSample", "onnx.reference loops over elements in Python")
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    # The grid lists coordinates from the innermost axis outwards.
    neighbours = [
        _neighbours(grid[..., -1 - i], size, mode.removeprefix("bi"), padding_mode, align_corners)
        for i, size in enumerate(x.shape[2:])
    ]
    # A border of zeros stands for everything outside the image.
    pixels = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *[(1, 1)] * len(neighbours), (0, 0)])
    batch = np.arange(len(x)).reshape(-1, *[1] * (grid.ndim - 2))
    y = np.zeros((*grid.shape[:-1], x.shape[1]), np.float64)
    for corner in itertools.product(*neighbours):
        indices, weights = zip(*corner, strict=True)
        y += pixels[batch, *(index + 1 for index in indices)] * np.prod(weights, axis=0)[..., None]
    return np.moveaxis(y, -1, 1).astype(x.dtype)


def _neighbours(grid: Array, size: int, mode: str, padding: str, align_corners: int) -> list[tuple[Array, Array]]:
    """Along one axis, the index (from -1 to `size`) and the weight of each pixel that a sample touches."""
    points = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    points = points.astype(np.float64)
    if mode == "nearest":
        found = [(np.rint(points), np.ones_like(points))]
    elif mode == "linear":
        found = [(pixel, linear_weight(pixel - points)) for pixel in (np.floor(points) + i for i in (0, 1))]
    elif mode == "cubic":
        found = [(pixel, cubic_weight(pixel - points)) for pixel in (np.floor(points) + i for i in (-1, 0, 1, 2))]
    else:
        raise NotImplementedError(f"mode {mode!r} has no reference")
    return [(_padded_index(pixel, size, padding, align_corners), weight) for pixel, weight in found]


def _padded_index(pixel: Array, size: int, padding: str, align_corners: int) -> Array:
    if padding == "reflection":
        # The mirror stands on the outer pixels' centres with align_corners, else on their edges.
        period = max(2 * size - 2, 1) if align_corners else 2 * size
        pixel = pixel % period
        pixel = np.where(pixel < size, pixel, period - pixel - (0 if align_corners else 1))
    low, high = (-1, size) if padding == "zeros" else (0, size - 1)
    return np.asarray(np.clip(np.nan_to_num(pixel), low, high), np.intp)
