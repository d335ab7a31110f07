import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxgpu.inspection import inspect
from tests.ops.lone_node import Fixed
from tests.ops.single_node import Single, either, seeds
from tests.support.graphs import assert_same, model_of, node, random
from tests.support.tiles import implicit_gemms
from tests.validation.reference.support import Draw, f32


@seeds(3)
def test_conv_agrees_with_onnxruntime(device, seed):
    draw = Draw(seed)
    rank, group, auto_pad = draw.int(1, 3), draw.int(1, 3), draw.pick(None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    depth, width = draw.pick(1, 3, 9), draw.pick(1, 2, 8)
    Single(
        "Conv",
        draw.normal(draw.int(1, 2), group * depth, *draw.ints(5, 8, rank)),
        either(draw, draw.normal(group * width, depth, *draw.ints(1, 3, rank))),
        either(draw, draw.maybe(draw.normal(group * width))),
        group=group,
        auto_pad=auto_pad,
        strides=draw.maybe(draw.ints(1, 3, rank)),
        dilations=None if auto_pad else draw.ints(1, 2, rank),
        pads=None if auto_pad else draw.ints(0, 3, 2 * rank),
    ).check_with_onnxruntime(device)


@seeds(4)
def test_conv_transpose_agrees_with_onnxruntime(device, seed):
    draw = Draw(seed)
    rank, group, depth, width = draw.pick(1, 1, 2), draw.int(1, 2), draw.pick(2, 8), draw.pick(1, 3, 8)
    sizes, kernel, strides, dilations = (draw.ints(*limits, rank) for limits in ((4, 6), (1, 5), (1, 4), (1, 3)))
    whole = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(sizes, kernel, strides, dilations, strict=True)]
    cropping = draw.pick(
        {"pads": [draw.int(0, (size - 1) // 2) for size in whole * 2]},
        {"pads": draw.ints(0, 1, 2 * rank), "output_padding": [draw.int(0, stride - 1) for stride in strides]},
        {"auto_pad": draw.pick("SAME_UPPER", "SAME_LOWER", "VALID")},
        {"output_shape": [size - draw.int(0, 3) for size in whole]},
    )
    Single(
        "ConvTranspose",
        draw.normal(draw.int(1, 2), group * depth, *sizes),
        either(draw, draw.normal(group * depth, width, *kernel)),
        either(draw, draw.maybe(draw.normal(group * width))),
        group=group,
        strides=strides,
        dilations=dilations,
        **cropping,
    ).check_with_onnxruntime(device)


def test_conv_transpose_in_three_dimensions(device):
    weights = Fixed(random(2, 3, 2, 1, 4, dtype=np.float64))
    Single("ConvTranspose", random(1, 2, 3, 2, 4, dtype=np.float64), weights, strides=[2, 3, 2]).check(device)


def test_conv_transpose_spreads_infinity_only_where_it_has_taps(device):
    (y,) = Single("ConvTranspose", f32([[[1, np.inf, 2]]]), f32([[[1, 1, 1]]]), strides=[2]).run(device)
    assert_same(y, f32([[[1, 1, np.inf, np.inf, np.inf, 2, 2]]]))


@pytest.mark.parametrize(("kernel", "pad", "launches"), [(2, 0, ["wgmma"]), (4, 1, ["wgmma", "map"])])
@implicit_gemms()
def test_conv_transpose_takes_tensor_cores_and_multiplies_no_zeros(kernel, pad, launches):
    feeds = {"x": random(1, 64, 30, 30, dtype=np.float16)}
    weights = {"w": random(64, 32, kernel, kernel, dtype=np.float16), "b": random(32, dtype=np.float16)}
    nodes = [node("ConvTranspose", "x w b", "c", strides=[2, 2], pads=[pad] * 4), node("Relu", "c", "y")]
    _channels_last, product, *rest = inspect(model_of(nodes, feeds, weights), feeds).plan.launches
    assert [launch.kernel for launch in (product, *rest)] == launches
    assert product.flops == 2 * (30 + pad) ** 2 * weights["w"].size


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("ConvTranspose", {"strides": [2], "pads": [1, 1]}), ("Conv", {"strides": [2], "auto_pad": "SAME_UPPER"})],
)
def test_new_lengths_need_no_plan(device, op_type, attributes):
    case = Single(op_type, random(1, 8, 9), Fixed(random(8, 8, 4)), **attributes)
    assert case.plans_for(device, [{"x0": random(1, 8, length)} for length in (9, 10, 13, 16)]) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(2, 2, 0), (4, 2, 1), (3, 2, 1), (16, 8, 4)])
def test_conv_transpose_on_tensor_cores(device, dtype, kernel, stride, pad):
    operands = random(2, 64, 9, 11, dtype=dtype), Fixed(random(64, 32, kernel, kernel, dtype=dtype, scale=0.1))
    case = Single("ConvTranspose", *operands, Fixed(random(32, dtype=dtype)), strides=[stride] * 2, pads=[pad] * 4)
    case.check(device, 4e-3 if dtype is np.float32 else None, precision="tf32")


@seeds(1)
def test_deform_conv_agrees_with_onnxruntime(device, seed):
    draw = Draw(seed)
    group, offset_group, stride = draw.int(1, 2), draw.int(1, 2), draw.int(1, 2)
    counts = [(size + 1 - span) // stride + 1 for size, span in ((5, 2), (7, 5))]
    Single(
        "DeformConv",
        draw.normal(2, 4, 5, 7),
        either(draw, draw.normal(8, 4 // group, 2, 3)),
        2 * draw.normal(2, offset_group * 12, *counts),
        draw.maybe(draw.normal(8)),
        draw.maybe(draw.normal(2, offset_group * 6, *counts)),
        group=group,
        offset_group=offset_group,
        strides=[stride] * 2,
        dilations=[1, 2],
        pads=[1, 0, 0, 1],
    ).check_with_onnxruntime(device)


def test_deform_conv_with_whole_offsets_is_a_shifted_conv(device):
    x, weights = random(1, 2, 3, 4, 5), random(3, 2, 2, 2, 2)
    offsets = np.zeros((1, 8, 3, 2, 3, 4), np.float32)
    offsets[:, :, 2] = -1
    (want,) = Single("Conv", x, weights, pads=[0, 0, 1, 0, 0, 0]).run(device)
    assert_same(Single("DeformConv", x, weights, offsets.reshape(1, 24, 2, 3, 4)).run(device)[0], want[..., :4])


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 27, reason="this onnx has no CausalConvWithState")
def test_causal_conv_carries_its_state_across_chunks(device):
    x, weights, state = random(2, 3, 6), Fixed(random(3, 1, 4)), np.zeros((2, 3, 3), np.float32)
    (want,) = Single("Conv", x, weights, group=3, pads=[3, 0]).run(device)
    chunks = []
    for chunk in np.split(x, [2, 4], axis=2):
        y, state = Single("CausalConvWithState", chunk, weights, None, state, outputs="y z", opset=27).run(device)
        chunks.append(y)
    assert_same(np.concatenate(chunks, axis=2), want)


@pytest.mark.parametrize(("op_type", "shape"), [("Conv", (0, 2, 3)), ("ConvTranspose", (0, 2, 7))])
def test_empty_batch(device, op_type, shape):
    assert Single(op_type, random(0, 2, 5), random(2, 2, 3), random(2)).run(device)[0].shape == shape


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("operands", "attributes", "message"),
    [
        ((random(1, 2, 5), random(2, 2)), {}, "do not fit"),
        ((random(1, 2), random(2, 2)), {}, "spatial axis"),
        ((random(1, 3, 5), random(2, 2, 3)), {}, "group"),
        ((random(1, 2, 5), random(2, 2, 3)), {"group": 0}, "group"),
        ((random(1, 2, 5), random(2, 2, 3), random(3)), {}, "bias"),
        ((random(1, 2, 5), random(2, 2, 3, dtype=np.float16)), {}, "type"),
        ((random(1, 2, 5), random(2, 2, 3)), {"strides": [0]}, "strides"),
        ((random(1, 2, 5), random(2, 2, 3)), {"pads": [1, 0, 1]}, "pads"),
        ((random(1, 2, 5), random(2, 2, 3)), {"kernel_shape": [2]}, "kernel_shape"),
        ((random(1, 2, 5), random(2, 2, 3)), {"auto_pad": "SAME"}, "auto_pad"),
    ],
)
def test_what_does_not_fit_is_refused(device, op_type, operands, attributes, message):
    Single(op_type, *operands, **attributes).assert_refused(device, message)


def test_impossible_outputs_are_refused(device):
    x, weights = random(1, 2, 2), random(2, 2, 3)
    Single("Conv", x, weights).assert_refused(device, "larger than the padded input")
    Single("ConvTranspose", x, weights, pads=[3, 3]).assert_refused(device, "pads")
    Single("DeformConv", x, weights, random(1, 3, 1), pads=[1, 1]).assert_refused(device, r"offsets.*\[1, 3, 2\]")
