"""Norms between products have no launch, and are as accurate as ones that have, for large means and outliers too."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import onnxgpu
from onnxgpu.planner.planner import size_name
from onnxgpu.planner.schedule import quad_sums
from tests.support.architecture import require
from tests.support.graphs import check, check_session, random, relative_error
from tests.support.plans import plan_for
from tests.support.tiles import MMA_TILES, WGMMA_TILES, MmaTile, WgmmaTile, eager_folds
from tests.support.transformers import HALF, NORM_SPELLINGS, Layers

BRAIN, TOLERANCE = ml_dtypes.bfloat16, 2e-2


@pytest.fixture(autouse=True)
def at_any_size(request):
    with contextlib.nullcontext() if "saves_time" in request.node.name else eager_folds():
        yield


def perceptrons(tokens, spelling="layer", is_first=True, count=2, gain=None, **settings):
    """A product, and then perceptrons with a norm before each or after. The last norm after one keeps its launch."""
    layers = Layers(tokens, **settings)
    x = layers.linear("x", layers.width, layers.width)
    for _ in range(count):
        normed = layers.norm(x, spelling, gain=gain)
        x = layers.add("Add", x if is_first else normed, layers.mlp(normed))
    return layers.model(x)


def families(model, feeds, arch="sm_90a", **options):
    return [launch.kernel.family for launch in plan_for(model, feeds, arch, **options).launches]


@pytest.mark.parametrize("spelling", NORM_SPELLINGS)
@pytest.mark.parametrize("is_first", [True, False])
def test_a_norm_between_products_has_no_launch(spelling, is_first):
    model, feeds = perceptrons(40, spelling, is_first, batch=3)
    for dynamic in (), [size_name("x", 0), size_name("x", 1)]:
        assert families(model, feeds, dynamic=dynamic) == ["wgmma"] * 5
    assert families(model, feeds, "sm_75") == ["turing"] * 5


@pytest.mark.parametrize(
    ("spelling", "is_first"),
    [
        ("layer", False),
        ("rms, spelled out", True),
        *(
            pytest.param(x, y, marks=pytest.mark.slow)
            for x, y in (("layer, spelled out", True), ("rms, one plus", False))
        ),
    ],
)
def test_the_values_are_right(device, tensor_cores, spelling, is_first):
    assert check(*perceptrons(19, spelling, is_first, batch=2), device, TOLERANCE, precision="tf32").launches == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "tile",
    [
        WgmmaTile(1, 1, 32, split_k=2, blocks_per_sm=2),
        WgmmaTile(2, 2, 64, ping_pong=True),
        WgmmaTile(2, 1, 128),
        MmaTile(2, 1, 16, 32, 4),
    ],
    ids=str,
)
def test_tiles_that_the_result_does_not_fill(device, hopper, use_tile, tile):
    use_tile(tile)
    tier = "mma" if isinstance(tile, MmaTile) else None
    tokens = 1100 if tile == WgmmaTile(2, 1, 128) else 70  # more tiles than the host has multiprocessors
    model, feeds = perceptrons(tokens, is_first=False, width=160)
    assert check(model, feeds, device, TOLERANCE, precision="tf32", tier=tier).launches == 5


def check_a_part_of_a_band(device, tile, rows, columns):
    """The last band is partly past the end, and the rows differ in size, so that no other row's sums will do."""
    layers = Layers(rows, 544)
    layers.feeds["x"] *= (1 + np.arange(rows, dtype=HALF) % 7)[:, None]
    model, feeds = layers.model(layers.linear(layers.norm(layers.linear("x", 544, 544)), 544, columns))
    tier = "mma" if isinstance(tile, MmaTile) else None
    assert check(model, feeds, device, TOLERANCE, precision="tf32", tier=tier).launches == 2


@pytest.mark.parametrize(
    ("tile", "columns"),
    [
        (WgmmaTile(1, 1, 32, split_k=2, blocks_per_sm=2), 40),
        pytest.param(WgmmaTile(1, 1, 96, split_k=4, blocks_per_sm=2), 80, marks=pytest.mark.slow),
        pytest.param(WgmmaTile(1, 1, 64, split_k=8, blocks_per_sm=2), 56, marks=pytest.mark.slow),
        pytest.param(WgmmaTile(2, 1, 96, split_k=4), 104, marks=pytest.mark.slow),
        pytest.param(WgmmaTile(3, 1, 192), 200, marks=pytest.mark.slow),
        pytest.param(WgmmaTile(2, 1, 64, blocks_per_sm=2), 40, marks=pytest.mark.slow),
        pytest.param(MmaTile(2, 1, 16, 32, 4), 40, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_threads_past_the_last_column_still_add_up_their_row(device, hopper, use_tile, tile, columns):
    use_tile(tile)
    check_a_part_of_a_band(device, tile, 21, columns)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [*WGMMA_TILES[1::4], *WGMMA_TILES[2:16:5], *MMA_TILES[1::4]], ids=str)
def test_other_tiles(device, use_tile, tile):
    use_tile(tile)
    check_a_part_of_a_band(device, tile, 300, 200)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "precision"),
    [
        ({"spelling": "rms", "bits": 4}, "tf32"),
        ({"spelling": "rms", "dtype": np.float32}, "tf32"),
        ({"dtype": np.float32, "is_first": False}, "fp16"),
        ({"dtype": BRAIN}, "tf32"),
    ],
    ids=str,
)
def test_other_types(device, tensor_cores, form, precision):
    require(device, HALF if precision == "fp16" else form.get("dtype", HALF))
    tolerance = 0.1 if form.get("dtype") is BRAIN else TOLERANCE
    launches = check(*perceptrons(21, count=1, **form), device, tolerance, precision=precision).launches
    assert launches == 3 + (precision == "fp16")  # which first rounds its input


@pytest.mark.slow
def test_a_whole_layer_with_a_free_number_of_tokens(device, tensor_cores):
    def layer(tokens):
        layers = Layers(tokens)
        x = layers.linear("x", 64, 64)
        x = layers.add(
            "Add", x, layers.attention(layers.norm(x), lambda heads: layers.rotary(heads, "rotate half", 32))
        )
        return layers.model(layers.add("Add", x, layers.gated_mlp(layers.norm(x))))

    with onnxgpu.Session(layer(1)[0], device=device, dynamic=["tokens"]) as session:
        for tokens in 20, 31:
            check_session(session, *layer(tokens), TOLERANCE)
            assert session.statistics.launches == 6


@pytest.mark.slow
@pytest.mark.parametrize("is_first", [False, True])
def test_rows_may_change_their_order_before_a_norm_and_after(device, tensor_cores, is_first):
    layers = Layers(7, batch=3)

    def swapped(x):
        return layers.add("Transpose", x, perm=[1, 0, 2])

    x = layers.add("Relu", swapped(layers.linear("x", 64, 64)))
    normed = layers.norm(x)
    output = layers.add("Add", x if is_first else normed, swapped(layers.mlp(swapped(normed))))
    model, feeds = layers.model(output)
    assert check(model, feeds, device, TOLERANCE, precision="tf32").launches == 3
    assert families(model, feeds, dynamic=[size_name("x", 0), size_name("x", 1)]) == ["wgmma"] * 3


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["two products", "split"])
def test_a_norm_after_a_gate(device, tensor_cores, spelling):
    layers = Layers(19)
    output = layers.linear(layers.norm(layers.gate("x", spelling, 80), width=80), 80, 64)
    assert check(*layers.model(output), device, TOLERANCE, precision="tf32").launches == 2


@pytest.mark.slow
def test_rows_that_many_tiles_would_add_up_get_a_launch_for_their_sums(device, tensor_cores, monkeypatch):
    monkeypatch.setattr(quad_sums, "MOST_REPEATED_BYTES", 0)
    assert check(*perceptrons(19, count=1), device, TOLERANCE, precision="tf32").launches == 4


def in_float64(model, x):
    """Returns the result of `after_a_residual` with no rounding."""
    before, bias, gain, *shift, after = (numpy_helper.to_array(w).astype(np.float64) for w in model.graph.initializer)
    x = x["x"].astype(np.float64) @ before + bias + x["skip"]
    x = x - x.mean(-1, keepdims=True) if shift else x
    return (x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain + sum(shift)) @ after


def after_a_residual(spelling, dtype, skip, gain, scale=1.0, mean_weight=0.0):
    width = len(gain)
    layers = Layers(24, width, dtype=dtype)
    layers.feeds |= {"x": layers.feeds["x"] * dtype(scale), "skip": skip.astype(dtype)}
    product = layers.add("MatMul", "x", layers.weight(width, width, scale=width**-0.5))
    x = layers.add("Add", layers.add("Add", product, layers.weight(width, scale=0.1 * scale)), "skip")
    return layers.model(
        layers.add(
            "MatMul", layers.norm(x, spelling, gain=gain), layers.weight(width, 64, scale=0.05, mean=mean_weight)
        )
    )


WIDTH = 256
IS_OUTLIER = np.isin(np.arange(WIDTH), (7, 130))
NOISE, GAIN = random(1, 24, WIDTH, seed=5), 1 + random(WIDTH, scale=0.2)
HARD_ROWS = {
    "ordinary": (NOISE, GAIN),
    "large means": (NOISE + np.linspace(-300, 300, 24)[:, None], GAIN),
    "large means, weights of one sign": (NOISE + 100, GAIN, 1.0, 0.05),
    "outlier channels": (NOISE + 3000 * IS_OUTLIER, np.where(IS_OUTLIER, 0.01, GAIN)),
    "large gains on large values": (NOISE + 30000 * IS_OUTLIER, np.where(IS_OUTLIER, 20, GAIN)),
    "small gains on small values": (NOISE * 0.01, GAIN * 1e-3, 0.01),
    "gains of zero": (NOISE, np.where(IS_OUTLIER, 0, GAIN)),
}


@pytest.mark.parametrize("rows", HARD_ROWS)
@pytest.mark.parametrize(
    ("spelling", "dtype"),
    [("layer", HALF), *(pytest.param(*x, marks=pytest.mark.slow) for x in (("rms", HALF), ("layer", BRAIN)))],
)
def test_hard_rows_are_as_accurate_as_with_a_launch(device, tensor_cores, spelling, dtype, rows):
    require(device, dtype)
    model, feeds = after_a_residual(spelling, dtype, *HARD_ROWS[rows])
    errors, launches = [], []
    for outputs in ([], [model.graph.node[-2].output[0]]):  # a norm that is an output keeps its launch
        model.graph.output.extend(type(model.graph.output[0])(name=name) for name in outputs)
        with onnxgpu.Session(model, device=device) as session:
            errors.append(relative_error(session.run(None, feeds)[0], in_float64(model, feeds)))
            launches.append(session.statistics.launches)
    # A launch subtracts the mean of the rounding errors too, which only weights of one sign let show.
    assert launches == [2, 3] and errors[0] < (1.6 if "one sign" in rows else 1.2) * errors[1]


def residual_stream(is_first=True, mean=0.0, mean_bias=0.0, mean_weight=0.0, has_first_norm=True, is_scaled=False):
    """Two layers in float32, and a product of the last norm."""
    layers, x = Layers(24, 128, dtype=np.float32), "x"
    layers.feeds["x"] += np.float32(mean * np.linspace(-1, 1, 24)[:, None])
    for has_norm in has_first_norm, True:
        normed = layers.norm(x) if has_norm else x
        product = layers.add("MatMul", normed, layers.weight(128, 128, scale=0.1, mean=mean_weight))
        branch = layers.add("Add", product, layers.weight(128, scale=0.1, mean=mean_bias))
        branch = layers.add("Mul", branch, layers.weight(128)) if is_scaled else branch
        x = layers.add("Add", x if is_first else normed, branch)
    return layers.model(layers.linear(layers.norm(x), 128, 64))


@pytest.mark.parametrize(
    ("form", "norms"),
    [
        ({}, 1),
        ({"is_first": False}, 1),
        ({"is_scaled": True}, 1),
        ({"mean_weight": 1}, 3),
        ({"has_first_norm": False}, 1),
    ],
    ids=str,
)
def test_tf32_folds_only_rows_whose_means_are_roughly_known(form, norms):
    assert families(*residual_stream(**form)).count("reduce") == norms


@pytest.mark.parametrize(
    "form",
    [{"mean": 300}, *(pytest.param({"mean_bias": 300, "is_first": x}, marks=pytest.mark.slow) for x in (True, False))],
    ids=str,
)
def test_tf32_does_not_round_a_large_mean(device, tensor_cores, form):
    require(device, np.float32)
    assert check(*residual_stream(**form), device, 3e-3, precision="tf32").launches == 4


def test_a_constant_row_gives_the_shift_alone(device, tensor_cores):
    skip = np.repeat(np.float32([0, 0.1, -7, 1000]), 6)[None, :, None] + np.zeros(WIDTH)
    model, feeds = after_a_residual("layer", HALF, skip, GAIN, scale=0.0)
    with onnxgpu.Session(model, device=device) as session:
        assert relative_error(session.run(None, feeds)[0], in_float64(model, feeds)) < 1e-3
        assert session.statistics.launches == 2


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ({"bits": 4}, {}),
        ({"width": 72}, {}),
        ({"gain": np.where(np.arange(64) == 3, 1000, 1)}, {}),
        ({}, {"disabled": ["fusion"]}),
    ],
    ids=["mean and quantised weights", "no whole bands", "uneven gains", "fusion off"],
)
def test_a_norm_that_keeps_its_launch(form, options):
    assert "reduce" in families(*perceptrons(40, count=1, **form), **options)


@pytest.mark.parametrize("form", [{"spelling": "layer"}, {"spelling": "rms", "bits": 4}], ids=str)
def test_prompt_and_decode_share_one_copy(form):
    model, dynamic = perceptrons(1, **form)[0], [size_name("x", 1)]
    segments = [plan_for(model, perceptrons(rows, **form)[1], "sm_90a", dynamic=dynamic) for rows in (3, 200)]
    few, many = ({x.key for x in segment.constants if x.nbytes.attr >= 2048} for segment in segments)
    assert few == many and len(few) >= 5


@pytest.mark.parametrize(
    ("rows", "spelling", "dtype", "is_folded"),
    [
        (17, "layer", HALF, True),
        (1024, "layer", HALF, True),
        (4096, "layer", HALF, False),
        (4096, "rms", HALF, True),
        (128, "rms", np.float32, False),
        (512, "rms", np.float32, True),
    ],
)
def test_a_norm_is_folded_only_where_that_saves_time(rows, spelling, dtype, is_folded):
    layers = Layers(rows, dtype=dtype)
    output = layers.linear(layers.norm(layers.linear("x", 64, 768), spelling, 768), 768, 3072)
    assert families(*layers.model(output)) == ["wgmma", *["reduce"] * (not is_folded), "wgmma"]
