"""Products of int8, uint8 and float8 codes on wgmma."""

import numpy as np
import pytest

import onnxgpu
from onnxgpu.codegen.backends.wgmma import gemm
from tests.planner.test_quantized_products import E4M3, E5M2, codes
from tests.support.graphs import check, model_of, node, random, relative_error
from tests.support.plans import plan_for
from tests.support.tiles import WGMMA_TILES, WgmmaTile

pytestmark = pytest.mark.usefixtures("hopper")

KINDS_OF_TILE = [
    WgmmaTile(1, 1, 64, split_k=2, blocks_per_sm=2),
    WgmmaTile(2, 2, 64, ping_pong=True),
    WgmmaTile(2, 1, 256, multicast=True),
]
every_tile = pytest.mark.parametrize(
    "tile",
    [pytest.param(x, marks=[] if x in KINDS_OF_TILE else pytest.mark.gpu) for x in WGMMA_TILES if x.columns % 64 == 0],
    ids=str,
)


def requantised(rows, depth, columns, types=(np.uint8, np.int8)):
    """The scales are powers of two, so that every result is exact."""
    x, w = codes(types[0], rows, depth), codes(types[1], depth, columns)
    constants = {"w": w, "one": np.float32(1), "step": np.float32(2**12), "x0": types[0](0), "w0": types[1](0)}
    return model_of([node("QLinearMatMul", "x one x0 w one w0 step x0", "y")], {"x": x}, constants), {"x": x}


def float8_product(x, w):
    nodes = [node("DequantizeLinear", "x one", "a"), node("DequantizeLinear", "w one", "b"), node("MatMul", "a b", "y")]
    return model_of(nodes, {"x": x}, {"w": w, "one": np.float32(1)}), {"x": x}


def float8_error(device, x, w):
    model, feeds = float8_product(x, w)
    with onnxgpu.Session(model, device=device) as session:
        return relative_error(session.run(None, feeds)[0], x.astype(float) @ w.astype(float))


@every_tile
def test_every_tile_multiplies_integers_exactly(device, use_tile, tile):
    use_tile(tile)
    check(*requantised(150, 1100, 320), device)


@pytest.mark.slow
def test_a_residual_of_bytes_in_ragged_tiles(device, use_tile):
    use_tile(WgmmaTile(2, 1, 256))
    feeds = {"x": codes(np.uint8, 150, 40), "residual": codes(np.uint8, 150, 320)}
    constants = {"w": codes(np.int8, 40, 320), "one": np.float32(1), "step": np.float32(2**10), "w0": np.int8(0)}
    nodes = [node("QLinearMatMul", "x one x0 w one w0 step x0", "sums")]
    nodes.append(node("QLinearAdd", "sums one x0 residual one x0 one x0", "y", domain="com.microsoft"))
    check(model_of(nodes, feeds, constants | {"x0": np.uint8(77)}), feeds, device)


@every_tile
def test_every_tile_adds_up_runs_of_float8(device, use_tile, tile):
    use_tile(tile)
    assert float8_error(device, random(150, 1100).astype(E4M3), random(1100, 264).astype(E5M2)) < 5e-4


@pytest.mark.slow
@pytest.mark.parametrize("types", [(np.int8, np.int8), (np.uint8, np.uint8), (np.int8, np.uint8)], ids=str)
def test_integers_of_either_sign(device, types):
    x, w = codes(types[0], 2, 40, 5, 7), codes(types[1], 131, 40, 3, 2)
    convolution = node("ConvInteger", "x w", "y", pads=[1, 0, 2, 1], strides=[2, 1])
    check(model_of([convolution], {"x": x}, {"w": w}), {"x": x}, device)


def test_two_batches_of_computed_integers(device):
    feeds = {"a": codes(np.uint8, 2, 70, 50), "b": codes(np.int8, 2, 50, 41)}
    check(model_of([node("MatMulInteger", "a b", "y")], feeds), feeds, device)


def test_a_long_sum_of_positive_float8_keeps_its_digits(device, use_tile, monkeypatch):
    use_tile(WgmmaTile(1, 1, 32, blocks_per_sm=2))
    x, w = abs(random(20, 8192)).astype(E4M3), abs(random(8192, 32)).astype(E4M3)
    assert float8_error(device, x, w) < 1e-3
    monkeypatch.setattr(gemm, "FLOAT8_RUN", 8192)
    assert float8_error(device, x, w) > 3e-3  # which is what the runs prevent


@pytest.mark.slow
@pytest.mark.parametrize("depth", [88, 150, 190, 400])
def test_runs_of_several_short_steps(device, use_tile, depth):
    use_tile(WgmmaTile(2, 2, 64, ping_pong=True))
    assert float8_error(device, random(140, depth).astype(E4M3), random(depth, 72).astype(E4M3)) < 5e-4


@pytest.mark.parametrize(("arch", "columns", "lanes"), [("sm_90a", 128, 16), ("sm_90a", 72, 8), ("sm_86", 128, 8)])
def test_bytes_are_stored_in_wide_vectors(arch, columns, lanes):
    assert f"LANES = {lanes};" in plan_for(*requantised(150, 128, columns), arch).launches[-1].kernel.source
