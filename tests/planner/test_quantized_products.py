"""Products between DequantizeLinear and QuantizeLinear, which become products of the codes."""

import re

import ml_dtypes
import numpy as np
import pytest

import onnxgpu
from onnxgpu.codegen import backends
from onnxgpu.devices.toolchain.compilers import Nvrtc
from onnxgpu.inspection import inspect
from tests.support.architecture import require
from tests.support.graphs import assert_same, check, model_of, node, random
from tests.support.plans import plan_for


def codes(dtype, *shape):
    return np.asarray(np.random.default_rng(shape).integers(0, 256, shape)).astype(dtype)


def qdq(op_type, x, weights, axis, channels, w_zero=0, requantises=False, **attributes):
    constants = {
        "x_scale": np.float32(0.02),
        "x_zero": np.array(9, x.dtype),
        "w": weights,
        "w_scale": abs(random(*channels)) / 50,
        "w_zero": codes(weights.dtype, *channels) * w_zero,
    }
    nodes = [
        node("DequantizeLinear", "x x_scale x_zero", "a"),
        node("DequantizeLinear", "w w_scale w_zero", "b", axis=axis),
        node(op_type, "a b", "y", **attributes),
        node("QuantizeLinear", "y x_scale x_zero", "q"),
    ]
    return model_of(nodes, {"x": x}, constants, "q" if requantises else "y"), {"x": x}


def multiplies_bytes(model, feeds, tier=None):
    plan = inspect(model, feeds, tier=tier).plan
    (product,) = (launch for launch in plan.launches if launch.kernel in (*backends.tiers(), "direct"))
    return "using Accumulator = int32;" in plan.sources[product.source_file]


@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("tier", [None, "turing", "portable"])
@pytest.mark.parametrize(
    "case",
    [
        qdq("MatMul", codes(np.uint8, 2, 9, 32), codes(np.int8, 32, 16), 1, (16,)),
        qdq("Gemm", codes(np.int8, 9, 32), codes(np.int8, 16, 32), 0, (16,), w_zero=1, transB=1),
        qdq("Conv", codes(np.uint8, 1, 16, 5, 5), codes(np.uint8, 16, 16, 3, 3), 0, (16,), w_zero=1, pads=[1, 0, 2, 1]),
    ],
)
def test_integer_products_agree_with_the_reference(device, case, tier):
    assert multiplies_bytes(*case, tier)
    check(*case, device, precision="tf32", tier=tier)  # whose rounding of floats the tolerance would not allow


def test_sums_beyond_float32s_integers_are_exact_without_tensor_cores(device):
    x, w = codes(np.uint8, 9, 4096) | 128, codes(np.uint8, 4096, 16) | 128
    nodes = [node("DequantizeLinear", "x one", "a"), node("DequantizeLinear", "w one", "b"), node("MatMul", "a b", "y")]
    model = model_of(nodes, {"x": x}, {"w": w, "one": np.float32(1)})
    with onnxgpu.Session(model, device=device, tier="portable") as session:
        (y,) = session.run(None, {"x": x})
    np.testing.assert_array_equal(y, (x.astype(np.int64) @ w).astype(np.float32))


def test_the_next_quantiser_is_the_epilogue():
    model, feeds = qdq("Conv", codes(np.int8, 1, 64, 8, 8), codes(np.int8, 64, 64, 1, 1), 0, (), requantises=True)
    assert inspect(model, feeds).plan.launches[-1].kernel in ("mma", "wgmma", "direct")
    assert multiplies_bytes(model, feeds)


def test_scales_along_the_sum_keep_the_float_product():
    assert not multiplies_bytes(*qdq("MatMul", codes(np.int8, 9, 32), codes(np.int8, 32, 16), 0, (32,)))


def test_a_sum_that_could_overflow_keeps_the_float_product():
    model, feeds = qdq("MatMul", codes(np.int8, 9, 40000), codes(np.int8, 40000, 16), 1, ())
    assert any("overflow" in remark for remark in inspect(model, feeds).plan.remarks)


@pytest.mark.usefixtures("tensor_cores")
def test_quantised_projections_of_fused_attention(device):
    feeds, constants = {"x": codes(np.uint8, 1, 9, 32)}, {"scale": np.float32(0.004), "zero": np.uint8(120)}
    nodes = [node("DequantizeLinear", "x scale zero", "a")]
    for shift, name in enumerate("qkv"):
        constants[f"{name}_codes"] = np.roll(codes(np.int8, 32, 32), shift)
        nodes += [node("DequantizeLinear", f"{name}_codes scale", f"{name}_w"), node("MatMul", f"a {name}_w", name)]
    nodes.append(node("Attention", "q k v", "y", q_num_heads=2, kv_num_heads=2))
    check(model_of(nodes, feeds, constants, opset=23), feeds, device, 6e-3, precision="tf32")


def test_integer_sums_are_not_stored_in_float16(device):
    feeds = {"x": np.full((9, 16), 255, np.uint8)}
    nodes = [node("MatMulInteger", "x w", "sums"), node("Cast", "sums", "wide", to=1), node("Mul", "wide scale", "y")]
    model = model_of(nodes, feeds, {"w": np.full((16, 16), 127, np.int8), "scale": np.float32(2**-14)})
    check(model, feeds, device, precision="fp16", disable=["fusion"])


E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def float8_layer(op_type, x_shape, w_shape, types=(E4M3, E4M3), dtype=np.float32, zero=0, **attributes):
    """As NVIDIA's ModelOpt writes it: both operands are quantised in the graph, the weights by output channel."""
    axis = int(op_type == "MatMul")
    feeds, channels = {"x": random(*x_shape, dtype=dtype)}, w_shape[axis]
    constants = {
        "w": random(*w_shape, dtype=dtype, scale=0.1),
        "x_scale": dtype(2**-7),
        "w_scale": (2.0 ** -(9 + np.arange(channels) % 3)).astype(dtype),
        "x_zero": np.array(0, types[0]),
        "w_zero": np.full(channels, zero, types[1]),
    }
    nodes = []
    for name in "xw":
        nodes.append(node("QuantizeLinear", f"{name} {name}_scale {name}_zero", f"{name}_codes", axis=axis))
        nodes.append(node("DequantizeLinear", f"{name}_codes {name}_scale {name}_zero", f"{name}_rough", axis=axis))
    return model_of([*nodes, node(op_type, "x_rough w_rough", "y", **attributes)], feeds, constants), feeds


def multiplies_float8(model, feeds, arch, **options):
    launches = plan_for(model, feeds, arch, **options).launches
    return any(re.search(r"using A = float8|\.f32\.e[45]m", x.kernel.source) for x in launches)


FLOAT8_LAYERS = {
    "matrix": lambda: float8_layer("MatMul", (2, 19, 200), (200, 40)),
    "one row": lambda: float8_layer("MatMul", (1, 200), (200, 40)),
    "two types": lambda: float8_layer("MatMul", (19, 77), (77, 131), (E5M2, E4M3), np.float16),
    "convolution": lambda: float8_layer("Conv", (1, 48, 5, 6), (24, 48, 3, 3), (E4M3, E5M2), pads=[1] * 4),
}


@pytest.mark.parametrize("name", FLOAT8_LAYERS)
@pytest.mark.parametrize("tier", ["mma", "wgmma"])
def test_float8_products_agree_with_numpy(device, hopper, monkeypatch, name, tier):
    require(device, E4M3)
    model, feeds = FLOAT8_LAYERS[name]()
    if device == "cuda" and tier == "mma":
        with onnxgpu.Session(model, device=device) as session:
            if session.device.target.capability == 90:
                monkeypatch.setenv("ONNXGPU_FORCE_ARCH", "sm_89")
    constants = onnxgpu.loader.load(model).graph.constants

    def rough(x, name, shape):
        scale, limit = (
            constants[f"{name}_scale"].astype(float).reshape(shape),
            ml_dtypes.finfo(constants[f"{name}_zero"].dtype).max,
        )
        return (x / scale).clip(-float(limit), float(limit)).astype(limit.dtype).astype(float) * scale

    x = rough(feeds["x"], "x", ())
    if name == "convolution":
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
        want = np.einsum("nchwij,ocij->nohw", windows, rough(constants["w"], "w", (-1, 1, 1, 1)))
    else:
        want = x @ rough(constants["w"], "w", -1)
    with onnxgpu.Session(model, device=device, tier=tier) as session:
        assert_same(session.run(None, feeds)[0], want.astype(feeds["x"].dtype), 1e-3)
    assert multiplies_float8(model, feeds, "sm_89") == (name != "one row")


def test_float8_takes_tensor_cores_only_where_they_have_it_and_may_round():
    layer = FLOAT8_LAYERS["matrix"]()
    architectures = "sm_75", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"
    assert [arch for arch in architectures if multiplies_float8(*layer, arch)] == ["sm_89", "sm_90a", "sm_120"]
    assert not multiplies_float8(*layer, "sm_89", precision="fp32")
    assert not multiplies_float8(*float8_layer("MatMul", (19, 200), (200, 40), zero=1), "sm_89")
    for arch, name in ("sm_89", "two types"), ("sm_90a", "two types"), ("sm_120", "convolution"):
        assert Nvrtc(arch).binaries([plan_for(*FLOAT8_LAYERS[name](), arch).launches[-1].kernel.source])
