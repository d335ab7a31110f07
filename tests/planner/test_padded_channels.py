"""Convolutions whose channels no vector divides."""

import re

import numpy as np
import pytest

from tests.codegen.test_direct_convolutions import Layers, check_direct, direct_launches, features
from tests.codegen.test_gpu_kernels_compile import compile_cleanly
from tests.support.graphs import check
from tests.support.plans import plan_for
from tests.support.tiles import DirectTile, implicit_gemms, with_tile


def residual_block():
    return features(2, 16, 5, 7).conv(21).name("trunk").conv(13, 3).conv(21, activation=None).then("Add", "trunk")


def shuffled(channels):
    """Returns a channel shuffle's second half, as a ShuffleNet's block takes it."""
    layers = features(2, 16, 5, 6).conv(2 * channels)
    layers.then("Reshape", layers.constant(np.int64([2, 2, channels, 5, 6]))).then("Transpose", perm=[0, 2, 1, 3, 4])
    layers.then("Reshape", layers.constant(np.int64([2, 2 * channels, 5, 6])))
    layers.then("Slice", *(layers.constant(np.int64([x])) for x in (channels, 2 * channels, 1)))
    layers.channels = channels
    return layers


# By name: the layers, and the columns of their products.
STRETCHES = {
    "plain": (lambda: features(2, 16, 5, 7).conv(45, 3).conv(16, 3), [48, 16]),
    "volume": (lambda: features(1, 16, 3, 4, 5).conv(67, (1, 3, 3)).scale().conv(16, (3, 1, 1)), [72, 16]),
    "depthwise": (lambda: features(2, 16, 5, 7).conv(58).depthwise(3, 2).conv(58), [64, 58]),
    "pooled": (lambda: features(1, 16, 8, 7).conv(20).pool("AveragePool", 3, 2, 1).conv(16), [24, 16]),
    "excited": (lambda: features(2, 16, 5, 7).conv(27).excite().conv(16), [32, 8, 32, 16]),
    "residual": (lambda: residual_block().conv(16), [24, 16, 24, 16]),
    "residual_output": (residual_block, [21, 16, 21]),
    "grouped_reader": (lambda: features(1, 16, 5, 7).conv(36).conv(36, 3, group=2).conv(16), [40, 18, 16]),
    "softmax": (lambda: features(1, 16, 5, 7).conv(21).then("Softmax", axis=1).conv(16), [21, 16]),
    "tf32": (lambda: features(1, 16, 5, 7, dtype=np.float32).conv(19).conv(20).conv(16), [24, 24, 16]),
}


def products_of(model, feeds, **options):
    with implicit_gemms():
        launches = plan_for(model, feeds, "sm_90a", **options).launches
    return [x for x in launches if x.kernel.family in ("wgmma", "mma", "portable")]


def columns_of(launches):
    return [int(re.match(r"[\dx]+", x.detail)[0].split("x")[-2]) for x in launches]


@pytest.mark.parametrize("name", STRETCHES)
def test_only_what_convolutions_read_is_padded(name):
    build, columns = STRETCHES[name]
    assert columns_of(products_of(*build().model())) == columns


def test_nothing_is_padded_without_the_layout_step():
    assert columns_of(products_of(*STRETCHES["plain"][0]().model(), disabled=["layout"])) == [45, 16]


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x != "depthwise")) for x in STRETCHES])
def test_a_stretch_is_right(device, tensor_cores, name):
    check(*STRETCHES[name][0]().model(), device, 6e-3, precision="tf32", tier="mma")


@pytest.mark.slow
def test_free_sizes(device, tensor_cores):
    layers = Layers(2, 16, 5, 7, free=["n", 16, "h", "w"]).conv(21, 3).depthwise().conv(16)
    check(*layers.model(), device, 6e-3, tier="mma", dynamic=["x"])


@pytest.mark.slow
@pytest.mark.parametrize("way", [implicit_gemms, lambda: with_tile(DirectTile())], ids=["implicit", "direct"])
def test_an_infinite_last_channel_gives_no_nan(device, tensor_cores, way):
    """It would if the next convolution multiplied its repeats by zeros."""
    layers = features(1, 16, 4, 5).conv(21)
    layers.then("Add", layers.constant(np.float16([0] * 20 + [np.inf]).reshape(21, 1, 1)))
    with way():
        check(*layers.then("Mul", layers.last).conv(16, activation=None).model(), device, 6e-3, tier="mma")


def test_a_computed_input_is_read_in_vectors():
    with with_tile(DirectTile()):
        last = direct_launches(*features(2, 16, 5, 7).conv(27).excite().conv(16).model())[-1]
    assert "computed input" in last.detail
    assert "load<1>" not in last.kernel.source


def test_threads_run_along_shuffled_channels(device, tensor_cores):
    model, feeds = shuffled(18).conv(16).model()
    with with_tile(DirectTile()):
        assert "KEEPS_CHANNELS = true" in direct_launches(model, feeds)[-1].kernel.source
    check_direct(model, feeds, device)


@pytest.mark.parametrize(
    ("channels", "columns", "lanes"), [(16, 116, 4), (16, 36, 4), (16, 58, 1), (64, 58, 8), (16, 21, 8), (64, 150, 1)]
)
def test_lanes_of_a_result_that_is_not_padded(channels, columns, lanes):
    (launch,) = products_of(*features(1, channels, 9, 9).conv(columns, 3).model())
    assert f"int LANES = {lanes};" in launch.kernel.source


def result_of(columns, is_planar):
    layers = features(2, 16, 7, 9).conv(columns).name("first").back_to("features").conv(columns)
    layers.then("Add", "first")
    return (layers if is_planar else layers.then("Transpose", perm=[0, 2, 3, 1])).model()


@pytest.mark.parametrize("is_planar", [True, False])
def test_threads_run_along_the_results_memory(is_planar):
    launch = products_of(*result_of(150, is_planar))[-1]
    assert f"IS_PLANAR = {str(is_planar).lower()}" in launch.kernel.source
    compile_cleanly(launch.kernel)


@pytest.mark.parametrize("tier", ["mma", pytest.param("wgmma", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("columns", "is_planar"), [(75, True), pytest.param(44, False, marks=pytest.mark.slow)])
def test_a_result_that_is_not_padded_is_right(request, device, tier, columns, is_planar):
    request.getfixturevalue("hopper" if tier == "wgmma" else "tensor_cores")
    with implicit_gemms():
        check(*result_of(columns, is_planar), device, 5e-3, tier=tier)
