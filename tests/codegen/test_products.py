"""Matrix products and convolutions on every tier. The host device emulates the tensor cores."""

import ml_dtypes
import numpy as np
import pytest

import onnxgpu
from onnxgpu.codegen import backends
from onnxgpu.executor.capacity import capacity_for
from onnxgpu.plan.options import target_named
from onnxgpu.planner.planner import size_name
from onnxgpu.validation.reference import evaluate
from tests.support.architecture import require
from tests.support.graphs import assert_same, check, check_session, model_of, node, random, relative_error
from tests.support.launched import launched
from tests.support.plans import plan_for
from tests.support.tiles import MMA_TILES, WGMMA_TILES, MmaTile, WgmmaTile, implicit_gemms

MODES = {"float16": (np.float16, "tf32", 4e-3), "tf32": (np.float32, "tf32", 4e-3), "fp32": (np.float32, "fp32", 3e-5)}
MODES["bfloat16"] = (ml_dtypes.bfloat16, "tf32", 3e-2)
ON_A_GPU = [("tf32", None), ("tf32", "mma"), ("bfloat16", None), ("bfloat16", "mma")]
ON_TURING, ON_HOPPER = (pytest.param("float16", tier, marks=pytest.mark.slow) for tier in ("turing", "wgmma"))
every_mode = pytest.mark.parametrize(
    ("mode", "tier"),
    [
        ("float16", "mma"),
        ("fp32", None),
        ON_TURING,
        ON_HOPPER,
        *(pytest.param(*x, marks=pytest.mark.gpu) for x in ON_A_GPU),
    ],
    indirect=["tier"],
)
every_tier = pytest.mark.parametrize("tier", [None, "mma"], indirect=True)


@pytest.fixture(autouse=True)
def _without_direct_convolutions():
    with implicit_gemms():
        yield


@pytest.fixture
def tier(request):
    if request.param is not None:
        request.getfixturevalue("hopper" if request.param == "wgmma" else "tensor_cores")
    return request.param


def linear(rows, depth, columns, dtype):
    feeds = {"x": random(rows, depth, dtype=dtype), "skip": random(rows, columns, dtype=dtype, seed=1)}
    weights = {"w": random(depth, columns, dtype=dtype, scale=depth**-0.5), "b": random(columns, dtype=dtype)}
    nodes = [node("MatMul", "x w", "p"), node("Sum", "p b skip", "s"), node("Relu", "s", "y")]
    return model_of(nodes, feeds, weights), feeds


def convolution(shape, columns, kernel, dtype, free=None, **attributes):
    feeds, channels = {"x": random(*shape, dtype=dtype)}, shape[1] // attributes.get("group", 1)
    weights = {"w": random(columns, channels, *kernel, dtype=dtype, scale=(channels * np.prod(kernel)) ** -0.5)}
    weights["b"] = random(columns, dtype=dtype)
    nodes = [node("Conv", "x w b", "c", **attributes), node("Relu", "c", "y")]
    return model_of(nodes, feeds, weights, opset=22, free=free), feeds


@every_mode
@pytest.mark.parametrize("sizes", [(130, 200, 72), (1, 96, 1000), (77, 25, 51), (150, 64, 203), (300, 16, 24)], ids=str)
def test_linear_layer(device, mode, tier, sizes):
    dtype, precision, tolerance = MODES[mode]
    check(*linear(*sizes, dtype), device, tolerance, precision=precision, tier=tier)


@every_mode
@pytest.mark.parametrize(
    ("a", "b", "transposes_b"),
    [((2, 3, 70, 40), (2, 3, 40, 136), False), ((2, 3, 70, 40), (1, 3, 50, 40), True), ((33, 21), (5, 21, 19), False)],
    ids=str,
)
def test_product_of_two_inputs(device, mode, tier, a, b, transposes_b):
    dtype, precision, tolerance = MODES[mode]
    feeds = {"a": random(*a, dtype=dtype), "b": random(*b, dtype=dtype)}
    first = node("Transpose", "b", "t", perm=[0, 1, 3, 2]) if transposes_b else node("Identity", "b", "t")
    check(
        model_of([first, node("MatMul", "a t", "y")], feeds), feeds, device, tolerance, precision=precision, tier=tier
    )


CONVOLUTIONS = {
    "uneven": ((3, 72, 9, 13), 40, (3, 2), {"strides": [2, 1], "pads": [1, 0, 2, 1]}),
    "stem": ((2, 3, 37, 41), 24, (7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    "stem_dilated": ((1, 2, 19, 23), 16, (3, 3), {"dilations": [1, 2], "pads": [1, 2, 0, 1]}),
    "one_channel_audio": ((2, 1, 700), 34, (64,), {"strides": [32]}),
    "pointwise_strided": ((2, 24, 10, 9), 33, (1, 1), {"strides": [2, 2]}),
    "odd_channels": ((1, 27, 8, 8), 21, (1, 1), {}),
    "dilated_1d": ((2, 48, 150), 48, (5,), {"dilations": [6], "pads": [12, 12]}),
    "volume": ((1, 32, 5, 6, 7), 16, (3, 2, 3), {"pads": [1, 0, 1, 1, 1, 0], "strides": [1, 2, 1]}),
    "grouped": ((2, 64, 7, 7), 48, (3, 3), {"group": 2, "pads": [1, 1, 1, 1]}),
    "patches": ((2, 3, 20, 30), 24, (10, 10), {"strides": [10, 10]}),
    "long_strides": ((1, 16, 30, 30), 16, (3, 3), {"strides": [9, 9]}),
    "depthwise": ((2, 24, 11, 11), 24, (3, 3), {"group": 24, "pads": [1, 1, 1, 1], "strides": [2, 2]}),
}


@every_mode
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(device, mode, tier, name):
    (dtype, precision, tolerance), (shape, columns, kernel, attributes) = MODES[mode], CONVOLUTIONS[name]
    check(*convolution(shape, columns, kernel, dtype, **attributes), device, tolerance, precision=precision, tier=tier)


@every_tier
def test_one_graph_serves_many_image_sizes(device, tier):
    model, _ = convolution((1, 32, 9, 9), 32, (3, 3), np.float16, free={"x": ["n", 32, "h", "w"]}, pads=[1] * 4)
    with onnxgpu.Session(model, device=device, dynamic=["x"], tier=tier) as session:
        for n, h, w in (2, 7, 7), (1, 12, 8), (2, 6, 8), (2, 7, 7):
            check_session(session, model, {"x": random(n, 32, h, w, dtype=np.float16)})
        assert session.statistics.plans == 1


@pytest.mark.parametrize("depth", [16, 184])
def test_narrow_weights_stay_in_the_ring(device, hopper, use_tile, depth):
    """A block has more tiles than its ring has stages."""
    use_tile(WgmmaTile(1, 1, 32))
    model, feeds = linear(64 * 14 * (8 if device == "host" else 132) + 9, depth, 24, np.float16)
    assert "KEEPS_B = true" in plan_for(model, feeds, "sm_90a").launches[-1].kernel.source
    check(model, feeds, device)


@pytest.mark.parametrize(
    "tile",
    [WgmmaTile(2, 1, 160, split_k=2), pytest.param(WgmmaTile(2, 1, 160, split_k=4), marks=pytest.mark.slow)],
    ids=str,
)
def test_a_large_tile_splits_a_long_k(device, hopper, use_tile, tile):
    use_tile(tile)
    check(*linear(140, 1352, 168, np.float16), device)


def test_few_pixels_of_many_channels_take_large_tiles_and_share_their_prefetches():
    launch = plan_for(*convolution((2, 640, 32, 32), 640, (3, 3), np.float16, pads=[1] * 4), "sm_90a").launches[-1]
    assert "2wg split-K" in launch.detail and "PREFETCHERS = 16;" in launch.kernel.source


@pytest.mark.gpu
@pytest.mark.parametrize("tile", WGMMA_TILES, ids=str)
def test_every_wgmma_tile(device, use_tile, tile):
    """Ragged in every direction, and except with split-K, with several tiles for each block."""
    use_tile(tile)
    rows = 150 if tile.split_k > 1 else 128 * 201 + 9
    check(*linear(rows, 584, 520, np.float16), device)
    check(*convolution((5, 72, 9, 13), 264, (3, 2), np.float32, pads=[1, 0, 2, 1]), device, 4e-3, precision="tf32")


@pytest.mark.slow
@pytest.mark.parametrize("tile", MMA_TILES, ids=str)
def test_every_mma_tile(device, tensor_cores, use_tile, tile):
    """It has more steps than the ring holds. Turing has no room for some tiles."""
    use_tile(tile)
    model, feeds = linear(tile.rows + 11, 648, tile.columns + 8, np.float16)
    for tier in ("mma", "turing")[: 1 + (tile.rows + tile.columns <= 256)]:
        check(model, feeds, device, tier=tier)


def test_blocks_cover_a_result_of_several_panels(device, tensor_cores, use_tile):
    use_tile(MMA_TILES[-1])
    check(*linear(16 * 9 + 3, 16, 32 * 11 + 8, np.float16), device, tier="mma")
    check(*linear(16 * 25, 16, 32 * 9, np.float16), device, tier="mma")


def two_inputs(a, b, dtype):
    feeds = {"a": random(*a, dtype=dtype), "b": random(*b, dtype=dtype, scale=a[-1] ** -0.5)}
    return model_of([node("MatMul", "a b", "y")], feeds), feeds


LONG_PRODUCTS = {
    "linear": lambda dtype: linear(21, 768, 40, dtype),
    "grouped": lambda dtype: convolution((2, 256, 3, 4), 48, (3, 2), dtype, group=2, pads=[1, 0, 1, 1]),
    "batched": lambda dtype: two_inputs((2, 1, 19, 768), (2, 768, 24), dtype),
}


@pytest.fixture
def three_splits(monkeypatch):
    monkeypatch.setattr(backends, "splits", lambda context, problem: 3)


@pytest.mark.parametrize(("mode", "tier"), [("float16", "mma"), ("fp32", None), ON_TURING], indirect=["tier"])
@pytest.mark.parametrize("name", LONG_PRODUCTS)
def test_split_k(device, three_splits, mode, tier, name):
    dtype, precision, tolerance = MODES[mode]
    assert check(*LONG_PRODUCTS[name](dtype), device, tolerance, precision=precision, tier=tier).launches > 1


def test_split_k_with_free_rows_keeps_its_partial_sums_wide(device, three_splits):
    """Two of the splits' sums are beyond float16, and cancel."""
    x = np.repeat(np.float32([[200, -200, 0.01]]), 256, axis=1)
    model = model_of(
        [node("MatMul", "x w", "y")], {"x": x}, {"w": np.full((768, 16), 4, np.float32)}, free={"x": ["n", 768]}
    )
    with onnxgpu.Session(model, device=device, precision="fp16", tier="portable", dynamic="n") as session:
        for rows in 9, 30:
            np.testing.assert_allclose(session.run(None, {"x": x.repeat(rows, 0)})[0], np.full((rows, 16), 10.24), 2e-3)


@pytest.mark.parametrize(("arch", "dtype"), [("sm_75", np.float16), ("sm_75", np.float32), ("sm_80", np.float16)])
def test_k_is_split_if_tiles_leave_the_gpu_idle_and_a_norm_adds_the_splits_up(arch, dtype):
    nodes = [node("MatMul", "x w", "p"), node("LayerNormalization", "p scale", "y")]
    weights = {"w": np.ones((8192, 256), dtype), "scale": np.ones(256, dtype)}
    for rows, is_split in (64, True), (16384, False):
        feeds = {"x": np.empty((rows, 8192), dtype)}
        product, _ = plan_for(model_of(nodes, feeds, weights), feeds, arch).launches
        assert ("split-K" in product.detail) == is_split


def test_a_norm_reads_the_sums_of_many_splits_once(device, monkeypatch):
    monkeypatch.setattr(backends, "splits", lambda context, problem: 8)
    feeds, weights = {"x": random(9, 128)}, {"w": random(128, 1000, scale=0.1), "scale": random(1000)}
    model = model_of([node("MatMul", "x w", "p"), node("LayerNormalization", "p scale", "y")], feeds, weights)
    with launched() as kernels:
        check(model, feeds, device, 3e-5, precision="fp32", tier="portable")
    (norm,) = (x for x in kernels if x.family == "reduce")
    assert norm.source.count("load<") == 8 + 1


@pytest.mark.parametrize(("arch", "depth", "most"), [("sm_90a", 768, 1), ("sm_90a", 320, 2), ("sm_80", 768, 2)])
def test_a_small_grid_cannot_crowd_onto_few_multiprocessors(use_tile, arch, depth, most):
    use_tile(MmaTile(2, 1, 16, 32, 4))
    launch = plan_for(*linear(128, depth, 768, np.float16), arch, tier_limit="mma").launches[-1]
    assert target_named(arch).shared_memory // launch.kernel.shared_bytes == most


@pytest.mark.parametrize(
    ("shape", "tile"),
    [
        ((197, 3072, 768), "128x64 2wg split-K 4 1/SM"),
        ((384, 768, 3072), "128x96 2wg 1/SM"),
        ((6304, 3072, 768), "192x192 3wg 1/SM"),
    ],
)
def test_the_tile_that_was_quickest_in_a_whole_network(shape, tile):
    assert plan_for(*linear(*shape, np.float16), "sm_90a").launches[-1].detail.endswith(tile)


@pytest.mark.parametrize("split_k", [2, 4])
def test_equal_rows_get_equal_sums_whichever_block_of_a_split_adds_them(device, hopper, use_tile, split_k):
    use_tile(WgmmaTile(1, 1, 32, split_k=split_k, blocks_per_sm=2))
    model, feeds = linear(40, 256, 32, np.float32)
    with onnxgpu.Session(model, device=device) as session:
        (y,) = session.run(None, {name: x[:1].repeat(40, 0) for name, x in feeds.items()})
    assert y.any() and (y == y[0]).all()


def test_each_gpu_gets_tiles_for_its_own_shared_memory():
    layer = linear(4096, 1024, 4096, np.float16)
    for arch, least, most in ("sm_75", 48, 64), ("sm_86", 64, 99), ("sm_80", 99, 163):
        launch = plan_for(*layer, arch, tune=True).launches[-1]
        assert least < max(x.kernel.shared_bytes for x in (launch, *launch.variants)) / 1024 <= most


@pytest.mark.parametrize("tier", ["wgmma", "mma"], indirect=True)
def test_tf32_operands_are_rounded_to_nearest(device, tier):
    """Truncation would make every positive product too small, by about 7e-4 on average."""
    require(device, np.float32)
    feeds = {"a": np.abs(random(128, 512)), "b": np.abs(random(512, 128))}
    model = model_of([node("MatMul", "a b", "y")], feeds)
    with onnxgpu.Session(model, device=device, tier=tier) as session:
        error = relative_error(session.run(None, feeds)[0], feeds["a"].astype(np.float64) @ feeds["b"])
    assert 2e-6 < error < 5e-5


def test_fp16_precision_keeps_float32_inputs_and_outputs(device):
    model, feeds = convolution((2, 32, 9, 9), 32, (3, 3), np.float32)
    with onnxgpu.Session(model, device=device, precision="fp16") as session:
        (got,) = session.run(None, feeds)
    want = evaluate(model, feeds).outputs["y"]
    assert_same(got, want, 4e-3)
    assert relative_error(got, want) > 1e-5


def test_a_graph_is_captured_up_to_the_end_of_its_tile_range():
    """At 20 rows an image, that range ends at a width of 819, which no rounding of the width would hit."""
    model, feeds = convolution((1, 32, 20, 544), 32, (1, 1), np.float16, free={"x": [1, 32, 20, "w"]})
    width = size_name("x", 3)
    segment = plan_for(model, feeds, "sm_90a", dynamic=[width])
    assert capacity_for(segment, {width: 544}).ranges[width].stop == 16384 // 20 + 1


@pytest.mark.parametrize(("rows", "depth", "is_shared"), [(200, 13824, True), (200, 1024, False), (60, 13824, False)])
def test_large_weights_are_prefetched_by_all_rows_of_tiles(rows, depth, is_shared):
    launches = plan_for(*linear(rows, depth, 512, np.float16), "sm_90a").launches
    (source,) = (x.kernel.source for x in launches if x.kernel.family == "wgmma")
    assert ("PREFETCHERS = 1;" not in source) == is_shared
