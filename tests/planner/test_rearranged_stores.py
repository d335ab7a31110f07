"""Pixel shuffles, transposes and resizes, whose large side should move in whole vectors."""

import re

import numpy as np
import pytest

from tests.support.graphs import check, model_of, node, random
from tests.support.plans import plan_for

HALF = np.float16
SHUFFLES = {
    "CRD": [node("DepthToSpace", "c", "s", blocksize=2, mode="CRD")],
    "DCR": [node("DepthToSpace", "c", "s", blocksize=2, mode="DCR")],
    "reshapes": [
        node("Reshape", "c apart", "a"),
        node("Transpose", "a", "t", perm=[0, 1, 4, 2, 5, 3]),
        node("Reshape", "t together", "s"),
    ],
}


def widths_in(source):
    """Returns how many elements the loads and stores of an epilogue move at once."""
    return set(re.findall(r"(?:load|store)<(\d+)>", source[source.index("struct Epilogue") :].split("#include")[0]))


def sub_pixel(spelling, free=None):
    feeds = {"x": random(2, 16, 5, 6, dtype=HALF)}
    shapes = {"w": (64, 16, 1, 1), "b": (64,), "slope": (16, 1, 1), "v": (16, 16, 1, 1)}
    constants = {name: random(*shape, dtype=HALF, scale=0.3) for name, shape in shapes.items()}
    constants |= {"apart": np.array([-1, 16, 2, 2, 5, 6]), "together": np.array([-1, 16, 10, 12])}
    nodes = [node("Conv", "x w b", "c"), *SHUFFLES[spelling], node("PRelu", "s slope", "p"), node("Conv", "p v", "y")]
    return model_of(nodes, feeds, constants, free=free), feeds


@pytest.mark.parametrize("spelling", SHUFFLES)
def test_a_pixel_shuffle_stores_whole_vectors(device, spelling):
    *_, first, _ = plan_for(*sub_pixel(spelling), "sm_90a").launches
    assert widths_in(first.kernel.source) in ({"4"}, {"8"})  # as the tile has it
    check(*sub_pixel(spelling), device)


def test_a_pixel_shuffle_of_free_sizes_on_tensor_cores(device, tensor_cores):
    check(*sub_pixel("CRD", {"x": ["n", 16, "h", "w"]}), device, dynamic=["x"])


def test_interleaved_columns_that_are_transposed_apart(device):
    feeds = {"x": random(40, 32, dtype=HALF)}
    constants = {"w": random(32, 96, dtype=HALF, scale=0.2), "b": random(96, dtype=HALF), "s": np.array([40, 2, 16, 3])}
    nodes = [node("Gemm", "x w b", "m"), node("Reshape", "m s", "r"), node("Transpose", "r", "y", perm=[3, 1, 0, 2])]
    model = model_of(nodes, feeds, constants)
    (launch,) = plan_for(model, feeds, "sm_90a").launches
    assert widths_in(launch.kernel.source) == {"8"}
    check(model, feeds, device)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("scale", [0.5, 1.5, 4])
def test_resizing_from_one_layout_to_the_other(device, mode, scale):
    feeds = {"x": random(1, 16, 8, 32, dtype=HALF)}
    constants = {"w": random(16, 16, 1, 1, dtype=HALF, scale=0.25), "s": np.float32([1, 1, scale, scale])}
    nodes = [node("Conv", "x w", "c"), node("Resize", "c - s", "y", mode=mode)]
    nodes += [node("Resize", "x - s", "r", mode=mode), node("Conv", "r w", "z")]
    check(model_of(nodes, feeds, constants, "y z"), feeds, device)


def test_logits_that_are_enlarged_take_the_order_of_the_output():
    feeds = {"x": random(1, 64, 24, 24, dtype=HALF)}
    constants = {"w": random(21, 64, 1, 1, dtype=HALF), "s": np.float32([1, 1, 4, 4])}
    model = model_of([node("Conv", "x w", "c"), node("Resize", "c - s", "y", mode="linear")], feeds, constants)
    assert f" * {24 * 24}" in plan_for(model, feeds, "sm_90a").launches[-1].kernel.source  # a channel's stride
