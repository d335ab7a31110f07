"""Pools over regions of interest."""

import math

import numpy as np

from onnxgpu.validation.reference.evaluation import Array
from onnxgpu.validation.reference.overrides.windows import Ints
from onnxgpu.validation.reference.registry import ABSENT, override


@override("RoiAlign", "onnx.reference shifts by half a pixel at opset 10, and is slow")
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    opset: int,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    half_pixel = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else opset >= 16
    boxes = rois * spatial_scale - (0.5 if half_pixel else 0)
    extents = boxes[:, 2:] - boxes[:, :2]
    if not half_pixel:
        extents = np.maximum(extents, 1)
    y = np.zeros((len(rois), x.shape[1], output_height, output_width), x.dtype)
    for result, box, extent, image in zip(y, boxes, extents, batch_indices, strict=True):
        rows, row_weights = _bin_samples(box[1], extent[1], output_height, sampling_ratio, x.shape[2])
        columns, column_weights = _bin_samples(box[0], extent[0], output_width, sampling_ratio, x.shape[3])
        if rows.size and columns.size:
            terms = x[image][:, rows][..., columns] * np.multiply.outer(row_weights, column_weights)
            # The standard's own test takes the maximum of the weighted corners, not of the interpolated samples.
            result[...] = terms.max(axis=(2, 4)) if mode == "max" else 4 * terms.mean(axis=(2, 4))
    return y


def _bin_samples(start: float, extent: float, bins: int, sampling_ratio: int, size: int) -> tuple[Array, Array]:
    """For each bin, the two neighbours of each of its samples, and their weights."""
    samples = sampling_ratio if sampling_ratio > 0 else max(math.ceil(extent / bins), 0)
    points = start + (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples) * extent / bins
    inside = (points >= -1) & (points <= size)
    points = np.clip(points, 0, size - 1)
    low = points.astype(np.intp)
    fraction = points - low
    return np.hstack([low, np.minimum(low + 1, size - 1)]), np.hstack([(1 - fraction) * inside, fraction * inside])


@override("MaxRoiPool", ABSENT)
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Array:
    scaled = rois[:, 1:] * spatial_scale
    boxes = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.int64).tolist()
    y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for result, image, (left, top, right, bottom) in zip(y, rois[:, 0].astype(np.intp), boxes, strict=True):
        for row, rows in enumerate(_bins(top, bottom, pooled_shape[0])):
            for column, columns in enumerate(_bins(left, right, pooled_shape[1])):
                cell = x[image, :, rows, columns]
                if cell.size:
                    result[:, row, column] = cell.max(axis=(1, 2))
    return y


def _bins(first: int, last: int, count: int) -> list[slice]:
    # The edges are float32 products, as in Caffe, from which the operator comes.
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(count))
    return [slice(max(first + math.floor(edges[i]), 0), max(first + math.ceil(edges[i + 1]), 0)) for i in range(count)]
