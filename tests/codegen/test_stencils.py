"""Depthwise convolutions, small groups and pools, where a thread takes several outputs of a sliding window."""

import re

import ml_dtypes
import numpy as np
import pytest

import onnxgpu
from onnxgpu.codegen import stencil, stencil_tiles
from onnxgpu.codegen.stencil_tiles import Tile
from onnxgpu.planner.planner import size_name
from tests.codegen.test_gpu_kernels_compile import compile_cleanly
from tests.codegen.test_products import convolution
from tests.support.graphs import check, check_session, model_of, node, random
from tests.support.plans import plan_for
from tests.support.tiles import implicit_gemms

TOLERANCES = {np.float16: 4e-3, np.float32: 3e-5, ml_dtypes.bfloat16: 3e-2}


def layer(shape, columns, kernel, dtype, free=None, weights=None, **attributes):
    """A convolution and an activation on an input whose channels come last."""
    feeds, channels = {"x": random(*shape, dtype=dtype)}, shape[-1] // attributes["group"]
    if weights is None:
        weights = random(columns, channels, *kernel, dtype=dtype, scale=(channels * np.prod(kernel)) ** -0.5)
    spatial = list(range(1, len(shape) - 1))
    nodes = [
        node("Transpose", "x", "t", perm=[0, len(shape) - 1, *spatial]),
        node("Conv", "t w b", "c", **attributes),
        node("LeakyRelu", "c", "r"),
        node("Transpose", "r", "y", perm=[0, *(axis + 1 for axis in spatial), 1]),
    ]
    return model_of(nodes, feeds, {"w": weights, "b": random(columns, dtype=dtype)}, opset=22, free=free), feeds


def take(monkeypatch, tile):
    """Makes this tile the only choice, if the layer can have it."""
    ranked = stencil_tiles.ranked
    monkeypatch.setattr(stencil_tiles, "ranked", lambda *args: [x for x in ranked(*args) if x == tile])


def last_launch(model, feeds, **options):
    return plan_for(model, feeds, "sm_90a", **options).launches[-1]


LAYERS = {
    "7x7": ((2, 9, 13, 16), 16, (7, 7), {"group": 16, "pads": [3] * 4}, Tile(8, 7, False)),
    "7x7_unrolled": ((1, 6, 11, 6), 6, (7, 7), {"group": 6, "pads": [3] * 4}, Tile(2, 3, True)),
    "strided": ((2, 9, 21, 8), 8, (5, 5), {"group": 8, "pads": [1, 2, 2, 1], "strides": [2, 2]}, Tile(4, 4, False)),
    "dilated": ((1, 7, 19, 8), 8, (3, 3), {"group": 8, "pads": [2] * 4, "dilations": [2, 3]}, Tile(4, 2, True)),
    "groups_of_4": ((2, 5, 11, 16), 16, (3, 3), {"group": 4, "pads": [1] * 4}, Tile(8, 4, False)),
    "groups_of_8": ((1, 5, 9, 16), 16, (3, 3), {"group": 2, "strides": [1, 2]}, Tile(4, 2, False)),
    "groups_of_3": ((1, 5, 10, 12), 12, (3, 3), {"group": 4, "pads": [1] * 4}, Tile(6, 4, False)),
    "5_to_7": ((1, 4, 7, 15), 21, (1, 1), {"group": 3}, Tile(7, 2, True)),
    "multiplier": ((1, 6, 9, 4), 8, (3, 3), {"group": 4, "pads": [1] * 4}, Tile(8, 3, True)),
    "1d": ((2, 45, 8), 8, (31,), {"group": 8, "pads": [30, 0]}, Tile(2, 4, True)),
    "long": ((1, 90, 4), 4, (66,), {"group": 4, "pads": [3, 0]}, Tile(2, 4, False)),
    "groups_of_12": ((1, 4, 9, 24), 24, (3, 3), {"group": 2, "pads": [1] * 4}, Tile(6, 3, False)),
    "3d": ((1, 4, 5, 7, 8), 8, (3, 2, 3), {"group": 4, "pads": [1, 0, 1, 1, 1, 2]}, Tile(4, 4, False)),
    "column": ((1, 11, 5, 8), 8, (5, 1), {"group": 8, "pads": [2, 0, 2, 0]}, Tile(4, 3, True)),
}


@pytest.mark.parametrize("dtype", [np.float16, pytest.param(np.float32, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", LAYERS)
def test_a_tile_gives_the_reference(device, monkeypatch, name, dtype):
    shape, columns, kernel, attributes, tile = LAYERS[name]
    model, feeds = layer(shape, columns, kernel, dtype, **attributes)
    monkeypatch.setattr(stencil_tiles, "MOST_REGISTERS", 1000)
    take(monkeypatch, tile)
    assert last_launch(model, feeds, precision="fp32").detail.endswith(str(tile))
    check(model, feeds, device, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_groups_of_an_input_whose_channels_come_first(device, dtype):
    model, feeds = convolution((2, 12, 7, 9), 12, (3, 3), dtype, group=3, pads=[1] * 4)
    assert last_launch(model, feeds).kernel.family == "stencil"
    check(model, feeds, device, TOLERANCES[dtype])


def test_nan_and_infinity_stay_in_their_group(device, monkeypatch):
    weights = random(16, 4, 3, 3)
    weights[9, 2, 0, 0] = np.inf
    model, feeds = layer((1, 6, 11, 16), 16, (3, 3), np.float32, weights=weights, group=4, pads=[1] * 4)
    feeds["x"][0, 2, 3, 1], feeds["x"][0, 4, 10, 6] = np.nan, np.inf
    take(monkeypatch, Tile(4, 4, False))
    assert last_launch(model, feeds, precision="fp32").kernel.family == "stencil"
    with onnxgpu.Session(model, device=device, precision="fp32") as session:
        (y,) = check_session(session, model, feeds)
    assert np.isfinite(y[..., [8, 10, 11, 12, 13, 14, 15]]).all()
    assert np.isnan(y[..., :4]).sum() == 4 * 9


def test_free_sizes(device, monkeypatch):
    def build(*sizes):
        return layer((*sizes, 8), 8, (5, 5), np.float32, {"x": ["n", "h", "w", 8]}, group=4, pads=[2] * 4)

    ranked = stencil_tiles.ranked
    monkeypatch.setattr(stencil_tiles, "ranked", lambda *args: sorted(ranked(*args), key=lambda tile: -tile.outputs))
    model, feeds = build(2, 6, 9)
    assert "tile 4x" in last_launch(model, feeds, dynamic=[size_name("x", axis) for axis in range(3)]).detail
    with onnxgpu.Session(model, device=device, precision="fp32") as session:
        for sizes in (1, 5, 6), (2, 6, 9), (3, 1, 4), (2, 7, 8), (1, 3, 15), (2, 4, 3), (2, 2, 1):
            check_session(session, model, build(*sizes)[1])


def test_an_epilogue_with_a_residual_and_two_outputs(device, monkeypatch):
    model, feeds = layer((2, 5, 10, 8), 8, (5, 5), np.float16, group=8, pads=[2] * 4)
    model.graph.node.append(node("Add", "r t", "z"))
    model.graph.output.add(name="z")
    take(monkeypatch, Tile(8, 4, False))
    assert [x.kernel.family for x in plan_for(model, feeds, "sm_90a").launches] == ["stencil"]
    check(model, feeds, device)


def test_a_pool_with_indices(device, monkeypatch):
    feeds = {"x": np.round(random(1, 7, 13, 8))}
    pool = node("MaxPool", "t", "y at", kernel_shape=[3, 3], pads=[1] * 4, strides=[1, 2])
    model = model_of([node("Transpose", "x", "t", perm=[0, 3, 1, 2]), pool], feeds, outputs="y at")
    monkeypatch.setattr(stencil, "_is_plain_quicker", lambda *_: False)
    take(monkeypatch, Tile(2, 3, True))
    assert last_launch(model, feeds).kernel.family == "stencil"
    check(model, feeds, device)


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_a_pool_whose_windows_overlap(device, operator):
    feeds = {"x": random(2, 6, 11, 16, dtype=np.float16)}
    nodes = [
        node("Transpose", "x", "t", perm=[0, 3, 1, 2]),
        node(operator, "t", "p", kernel_shape=[5, 5], pads=[2, 1, 2, 3]),
        node("Transpose", "p", "y", perm=[0, 2, 3, 1]),
    ]
    assert last_launch(model_of(nodes, feeds), feeds).kernel.family == "stencil"
    check(model_of(nodes, feeds), feeds, device)


def test_tuning_may_choose_the_plain_reduction():
    launch = last_launch(*layer((8, 14, 14, 64), 64, (5, 5), np.float16, group=64), tune=True)
    choices = [launch, *launch.variants]
    assert {x.kernel.family for x in choices} == {"stencil", "reduce"}
    assert len({x.detail for x in choices}) == len(choices)


@pytest.mark.parametrize(
    ("shape", "kernel", "groups", "dtype"),
    [
        ((32, 56, 56, 128), 3, 32, np.float16),
        ((32, 28, 28, 192), 7, 192, np.float32),
        ((1, 56, 56, 96), 7, 96, np.float16),
    ],
)
def test_the_chosen_tile_fits_in_registers(shape, kernel, groups, dtype):
    launch = last_launch(*layer(shape, shape[-1], (kernel, kernel), dtype, group=groups, pads=[kernel // 2] * 4))
    assert launch.kernel.family == "stencil"
    compile_cleanly(launch.kernel)


@implicit_gemms()
def test_the_copy_for_a_stem_walks_along_the_image_rows():
    copy = plan_for(*convolution((1, 3, 48, 64), 16, (7, 7), np.float16, strides=[2, 2]), "sm_90a").launches[0]
    assert re.search(r"const Index (t\d+) = item \* 8;\n *store<8>\(p.buffer1 \+ \1,", copy.kernel.source)
