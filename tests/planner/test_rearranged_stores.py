"""Pixel shuffles, transposes, unfoldings and resizes, whose large side should move in whole vectors."""

import re

import numpy as np
import pytest

import onnxgpu
from onnxgpu.codegen import rows
from onnxgpu.errors import IndexOutOfRangeError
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


def token_mixing(dtype, free=None):
    feeds = {"x": random(2, 20, 16, dtype=dtype)}
    shapes = {"w": (16, 64), "gain": (64,), "up": (20, 24), "b": (24,), "down": (24, 20)}
    nodes = [
        node("MatMul", "x w", "h"),
        node("LayerNormalization", "h gain", "n"),
        node("Transpose", "n", "t", perm=[0, 2, 1]),
        *(node("MatMul", "t up", "u"), node("Add", "u b", "a"), node("Relu", "a", "r"), node("MatMul", "r down", "d")),
        *(node("Transpose", "d", "back", perm=[0, 2, 1]), node("Add", "h back", "y")),
    ]
    constants = {name: random(*shape, dtype=dtype, scale=0.3) for name, shape in shapes.items()}
    return model_of(nodes, feeds, constants, free=free), feeds


def test_token_mixing_transposes_nothing(device, hopper):
    launches = plan_for(*token_mixing(HALF), "sm_90a").launches
    assert [x.detail.split(",")[0] for x in launches[-2:]] == ["2x24x64x20", "2x20x64x24"]
    assert len(launches) == 4
    assert not any("store<1>" in x.kernel.source for x in launches)
    check(*token_mixing(HALF), device)
    check(*token_mixing(HALF, {"x": ["n", 20, 16]}), device, dynamic=["x"])


@pytest.mark.parametrize(("dtype", "width"), [(HALF, 200), (np.float32, 36), (HALF, 16)])
def test_a_norm_that_stores_across_its_rows_gives_them_to_adjacent_threads(device, dtype, width):
    feeds = {"x": random(3, 371, width, dtype=dtype)}
    nodes = [node("LayerNormalization", "x gain", "n"), node("Transpose", "n", "y", perm=[0, 2, 1])]
    model = model_of(nodes, feeds, {"gain": random(width, dtype=dtype)})
    (launch,) = plan_for(model, feeds, "sm_90a").launches
    assert re.search(r"own_row = .* threadIdx.x % \d", launch.kernel.source)
    check(model, feeds, device)


@pytest.mark.parametrize("width", [4, 8, 12, 16])
def test_short_rows_move_in_vectors(device, width):
    feeds = {"x": random(37, 3, width, dtype=HALF)}
    model = model_of([node("Softmax", "x", "y")], feeds)
    assert not re.search("(load|store)<1>", plan_for(model, feeds, "sm_90a").launches[0].kernel.source)
    check(model, feeds, device)


def test_many_short_rows_take_fewer_threads_each(device, monkeypatch):
    feeds = {"x": random(70000, 30, dtype=HALF)}
    model = model_of([node("LpNormalization", "x", "y")], feeds)
    assert plan_for(model, feeds, "sm_90a").launches[0].detail.endswith(" 4 thread(s) a row")
    monkeypatch.setattr(rows, "FULL_WAVE", 0)
    feeds = {"x": feeds["x"][:333]}
    check(model_of([node("LpNormalization", "x", "y")], feeds), feeds, device)


@pytest.mark.parametrize(
    ("indices", "is_view"),
    [
        (np.arange(5)[:, None] * 3 + np.arange(4), True),
        (np.arange(15, 0, -2, dtype=np.int32)[None], True),
        (np.array([[2, 2], [7, 7]]), True),
        (np.array([0, 1, 3]), False),
        (np.array([-1, 0, 1]), False),
    ],
)
def test_evenly_spaced_indices_are_a_view(device, indices, is_view):
    feeds = {"x": random(3, 16, 8)}
    model = model_of([node("Gather", "x i", "y", axis=1)], feeds, {"i": indices})
    assert ("checked(" not in plan_for(model, feeds, "sm_90a").launches[0].kernel.source) == is_view
    check(model, feeds, device)


def test_evenly_spaced_indices_are_checked_for_each_size(device):
    feeds = {"x": random(16)}
    model = model_of([node("Gather", "x i", "y")], feeds, {"i": np.arange(0, 12, 2)}, free={"x": ["n"]})
    with onnxgpu.Session(model, device=device, dynamic=["x"]) as session:
        np.testing.assert_array_equal(session.run(None, feeds)[0], feeds["x"][:12:2])
        with pytest.raises(IndexOutOfRangeError, match="index 10"):
            session.run(None, {"x": random(10)})


@pytest.mark.parametrize(("count", "blocks"), [(4096, 8), (128, 1)])
def test_many_light_rows_ask_for_a_full_multiprocessor(count, blocks):
    feeds = {"x": np.zeros((count, 768), HALF)}
    constants = {"gain": random(768, dtype=HALF), "bias": random(768, dtype=HALF, seed=1)}
    (launch,) = plan_for(
        model_of([node("LayerNormalization", "x gain bias", "y")], feeds, constants), feeds, "sm_90a"
    ).launches
    assert re.search(rf"KERNEL\(\d+, {blocks}\)", launch.kernel.source)
