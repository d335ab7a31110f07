import ml_dtypes
import numpy as np
import pytest

from onnxgpu.errors import IndexOutOfRangeError
from tests.ops.lone_node import Fixed
from tests.ops.single_node import Single, either, seeds
from tests.support.graphs import assert_same, random
from tests.validation.reference.support import Draw, f32, i64

NAN, INF = np.nan, np.inf


@seeds(2)
@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_pool_agrees_with_onnxruntime(device, op_type, seed):
    draw = Draw(seed)
    rank = draw.int(1, 3)
    kernel, strides = draw.ints(1, 3, rank), draw.ints(1, 3, rank)
    window = {"dilations": draw.ints(1, 2, rank), "pads": [draw.int(0, k - 1) for k in kernel * 2]}
    window["ceil_mode"] = draw.int(0, 1)
    if draw.int(0, 2) == 0:
        window, strides = {"auto_pad": draw.pick("SAME_UPPER", "SAME_LOWER", "VALID")}, np.minimum(strides, kernel)
    own = {
        "MaxPool": {"outputs": draw.pick("y", "y where"), "storage_order": draw.int(0, 1)},
        "AveragePool": {"count_include_pad": draw.int(0, 1)},
        "LpPool": {"p": draw.int(1, 3)},
    }
    x = either(draw, draw.normal(2, draw.pick(1, 4), *draw.ints(5, 8, rank)))
    case = Single(op_type, x, kernel_shape=kernel, strides=list(strides), **window, **own[op_type])
    case.check_with_onnxruntime(device)


def test_max_pool_indices_with_ties_nan_and_padding(device):
    x = f32([[[-INF, -INF, 3, 3, 1, NAN, NAN, 9]]])
    y, where = Single("MaxPool", x, kernel_shape=[3], strides=[2], pads=[3, 0], outputs="y where").run(device)
    assert_same(y, f32([[[-INF, -INF, 3, NAN, NAN]]]))
    assert_same(where, i64([[[-1, 0, 2, 5, 5]]]))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.bfloat16])
def test_max_pool_types(device, dtype):
    x = np.array([[[-128, -128, 5, 127, 0]]]).astype(dtype)
    Single("MaxPool", x, kernel_shape=[2], pads=[1, 1], outputs="y where").check(device)


@pytest.mark.parametrize("sides", [(4,), (2, 2), (2, 1, 2)])
def test_a_global_max_pool_takes_every_spatial_axis(device, sides):
    case = Single("GlobalMaxPool", f32([3, 1, 2, 0, -4, -1, -2, -3]).reshape(1, 2, *sides))
    assert_same(case.run(device)[0], f32([3, -1]).reshape(1, 2, *[1] * len(sides)))
    case.check(device)


def test_half_sums_are_kept_in_float32(device):
    x = np.full((1, 1, 4096), 300, np.float16)
    assert Single("AveragePool", x, kernel_shape=[4096]).run(device)[0].item() == 300
    assert Single("GlobalLpPool", x).run(device)[0].item() == 300 * 64


def test_rounding_up_needs_no_plan_for_new_sizes(device):
    case = Single("AveragePool", random(1, 2, 9), kernel_shape=[2], strides=[3], pads=[1, 1], ceil_mode=1)
    assert case.plans_for(device, [{"x0": random(1, 2, length)} for length in range(9, 15)]) == 0


def test_max_unpool_undoes_max_pool(device):
    x, window = random(2, 2, 5, 4), {"kernel_shape": [2, 2], "strides": [2, 1]}
    y, where = Single("MaxPool", x, outputs="y where", **window).run(device)
    want = np.where(np.isin(np.arange(x.size), where).reshape(x.shape), x, 0)
    assert_same(Single("MaxUnpool", y, where, i64(x.shape), **window).run(device)[0], want)


def test_max_unpool_keeps_the_last_duplicate_and_reports_bad_indices(device):
    case = Single("MaxUnpool", f32([[[7, 5]]]), i64([[[2, 2]]]), kernel_shape=[2], strides=[2])
    with case.session(device) as session:
        for bad in 4, -1:
            with pytest.raises(IndexOutOfRangeError, match=f"subject.*index {bad}"):
                session.run(None, case.feeds | {"x1": i64([[[0, bad]]])})
        assert_same(session.run(None, case.feeds)[0], f32([[[0, 0, 5, 0]]]))


def boxes(draw, count):
    corners = draw.uniform(-4, 16, count, 2)
    return np.hstack([corners, corners + draw.uniform(0, 14, count, 2)])


@seeds(2)
def test_roi_align(device, seed):
    draw = Draw(seed)
    opset = draw.pick(10, 16)
    Single(
        "RoiAlign",
        draw.normal(2, 3, 9, 11),
        either(draw, boxes(draw, 6)),
        i64(draw.ints(0, 1, 6)),
        opset=opset,
        mode=draw.pick("avg", "max"),
        coordinate_transformation_mode=draw.maybe("output_half_pixel") if opset == 16 else None,
        output_height=draw.int(1, 3),
        output_width=draw.int(1, 3),
        sampling_ratio=draw.pick(0, 0, 1, 2),
        spatial_scale=draw.pick(1.0, 0.5),
    ).check(device)


def test_roi_align_of_vast_empty_and_changing_regions(device):
    case = Single("RoiAlign", random(1, 2, 4, 5), f32([[0, 0, 3, 3]] * 5), i64([0] * 5))
    regions = [[0, 0, 3, 3], [1, 0, 5, 2], [-200, -90, 312, 166], [2, 2, 2, 2], [3, 3, 1, 1], [40, 40, 50, 50]]
    assert case.plans_for(device, [{"x1": f32([region] * 5)} for region in regions]) == 0


def test_roi_align_reports_a_bad_batch_index(device):
    with pytest.raises(IndexOutOfRangeError, match=r"subject.*index 3"):
        Single("RoiAlign", random(1, 2, 4, 5), f32([[0, 0, 3, 3]]), i64([3]), sampling_ratio=1).run(device)


@seeds(1)
def test_max_roi_pool_agrees_with_onnxruntime(device, seed):
    draw = Draw(seed)
    rois = np.hstack([f32(draw.ints(0, 1, 6))[:, None], boxes(draw, 6)])
    attributes = {"pooled_shape": draw.ints(1, 3, 2), "spatial_scale": draw.pick(1.0, 0.5)}
    Single("MaxRoiPool", draw.normal(2, 3, 9, 11), rois, opset=21, **attributes).check_with_onnxruntime(device)


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (Single("MaxPool", random(0, 2, 5), kernel_shape=[2], outputs="y where"), (0, 2, 4)),
        (Single("AveragePool", random(1, 0, 5), kernel_shape=[2]), (1, 0, 4)),
        (Single("LpPool", random(1, 2, 1), kernel_shape=[2]), (1, 2, 0)),
        (Single("MaxUnpool", random(0, 1, 2), i64([]).reshape(0, 1, 2), kernel_shape=[2]), (0, 1, 3)),
        (Single("RoiAlign", random(1, 2, 4, 4), random(0, 4), i64([])), (0, 2, 1, 1)),
        (Single("MaxRoiPool", random(1, 2, 4, 4), random(0, 5), pooled_shape=[2, 3]), (0, 2, 2, 3)),
    ],
)
def test_empty_results(device, case, shape):
    assert {y.shape for y in case.run(device)} == {shape}


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Single("MaxPool", random(1, 2, 5), kernel_shape=[2, 2]), "kernel sizes"),
        (Single("MaxPool", random(1, 2, 2), kernel_shape=[5]), "larger than the padded input"),
        (Single("MaxPool", random(1, 2, 5), kernel_shape=[2], storage_order=2), "storage_order"),
        (Single("AveragePool", i64([[[1, 2]]]), kernel_shape=[2]), "int64"),
        (Single("LpPool", random(1, 2, 5), kernel_shape=[2], p=0), "p must be positive"),
        (Single("GlobalMaxPool", random(5)), "channel axis"),
        (Single("MaxUnpool", random(1, 1, 2), i64([[[0]]]), kernel_shape=[2]), "indices"),
        (Single("MaxUnpool", random(1, 1, 1), i64([[[0]]]), Fixed(i64([1, 1, 0])), kernel_shape=[2]), "unpooled"),
        (Single("RoiAlign", random(1, 2, 4, 4), random(1, 5), i64([0])), "regions of shape"),
        (Single("RoiAlign", random(1, 2, 4, 4), random(1, 4), i64([0, 0])), "batch index"),
        (Single("RoiAlign", random(1, 2, 4, 4), random(1, 4), i64([0]), mode="sum"), "mode"),
        (Single("MaxRoiPool", random(1, 2, 4, 4), random(1, 5), pooled_shape=[0, 1]), "positive"),
    ],
)
def test_what_does_not_fit_is_refused(device, case, message):
    case.assert_refused(device, message)
