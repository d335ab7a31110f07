"""Quantisers in kernels: their cheaper forms give exactly the codes of the standard's formula."""

import ml_dtypes
import numpy as np
import pytest

import onnxgpu
from onnxgpu.codegen import conversions
from onnxgpu.ir import dtypes
from tests.planner.test_quantized_products import E4M3, E5M2, codes
from tests.support.graphs import model_of, node
from tests.support.plans import plan_for

SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-40, 2**22 + 1, -(2**23), 2**31, -(2**40)])


def quantised(x, scale, zero):
    """The standard's formula, in NumPy. An integer takes its least value for NaN, as in onnxruntime."""
    with np.errstate(all="ignore"):
        scaled = x.astype(np.float32) / np.float32(scale)
    if zero.dtype.kind not in "iu":
        limit = float(ml_dtypes.finfo(zero.dtype).max)
        return scaled.clip(-limit, limit).astype(zero.dtype)
    limits = np.iinfo(zero.dtype)
    return np.fmax(np.rint(scaled) + np.float32(zero), limits.min).clip(None, limits.max).astype(zero.dtype)


def dequantised(x, scale, zero):
    return ((x.astype(np.float32) - np.float32(zero)) * np.float32(scale)).astype(scale.dtype)


def around_every_step(scale, dtype):
    """Returns the nine float32 nearest to each place where the code changes, and the special values."""
    values = np.arange(-260.0, 261) if np.dtype(dtype).kind in "iu" else np.arange(256, dtype=np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        values = np.unique(values[np.isfinite(values)].astype(float))
    middles = ((values[:-1] + values[1:]) / 2 * float(scale)).astype(np.float32)
    near = (middles.view(np.int32)[:, None] + np.arange(-4, 5, dtype=np.int32)).view(np.float32)
    return np.resize(np.concatenate([SPECIAL, near.ravel()]), 4800)


def run(device, nodes, feeds, constants, outputs="y"):
    with onnxgpu.Session(model_of(nodes, feeds, constants, outputs), device=device) as session:
        return session.run(None, feeds)


def assert_equal(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))


ZEROS = np.int8(0), np.int8(-128), np.int8(7), np.uint8(0), np.uint8(128), np.uint8(201), E4M3(0), E5M2(0)


@pytest.mark.parametrize("zero", ZEROS, ids=lambda zero: f"{zero.dtype} {zero}")
def test_codes_are_the_standards_at_every_step(device, zero):
    scales = np.float32([0.1, 0.0234567, 1 / 3, 1.9999999, 2**-5, -0.07, 1e-30])
    feeds = {f"x{i}": around_every_step(scale, zero.dtype) for i, scale in enumerate(scales)}
    constants = {f"s{i}": scale for i, scale in enumerate(scales)} | {"zero": zero}
    nodes = [node("QuantizeLinear", f"x{i} s{i} zero", f"q{i}") for i in range(len(scales))]
    nodes += [node("DequantizeLinear", f"q{i} s{i} zero", f"y{i}") for i in range(len(scales))]
    got = iter(run(device, nodes, feeds, constants, " ".join(f"q{i} y{i}" for i in range(len(scales)))))
    for x, scale in zip(feeds.values(), scales, strict=True):
        assert_equal(next(got), quantised(x, scale, zero))
        assert_equal(next(got), dequantised(quantised(x, scale, zero), scale, zero))


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 6, 4801])
def test_vectors_of_any_width_with_parameters_that_are_inputs(device, count):
    x, scale = np.resize(around_every_step(0.3, np.int8), count), np.array(0.3, np.float32)
    zeros = {"a": np.array(-3, np.int8), "b": np.array(0, E4M3)}
    nodes = [node("QuantizeLinear", f"x scale {name}", f"y{name}") for name in zeros]
    for got, zero in zip(
        run(device, nodes, {"x": x, "scale": scale} | zeros, {}, "ya yb"), zeros.values(), strict=True
    ):
        assert_equal(got, quantised(x, scale, zero))


def test_a_scale_whose_reciprocal_could_change_a_code_is_divided_by():
    scale = np.float32(2 - 2**-23)  # 1 / scale is 2^-49 away from the middle between 0.5 and the next float32
    assert conversions._reciprocal_parts(float(scale), dtypes.INT8) is None
    drawn = np.random.default_rng(0).lognormal(-4, 2, 200).astype(np.float32)
    assert all(conversions._reciprocal_parts(float(x), dtypes.INT8) for x in drawn)


def requantising(activation, first, second, zero):
    constants = {"first": first, "second": second, "zero": zero, "low": first.dtype.type(-1.234), "high": first * 60}
    return [
        node("DequantizeLinear", "codes first zero", "a"),
        node(activation, "a low high" if activation == "Clip" else "a", "b"),
        node("QuantizeLinear", "b second zero", "y"),
    ], constants


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float16, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("activation", "second", "zero"),
    [
        ("Relu", 0.0471, np.int8(0)),
        ("Clip", 0.0471, np.uint8(99)),
        ("Identity", 0.0471, np.int8(-128)),
        ("Relu", 0.03, np.uint8(0)),
    ],
)
def test_requantising_after_an_activation(device, dtype, activation, second, zero):
    first, second = dtype(0.0471), dtype(second)
    nodes, constants = requantising(activation, first, second, zero)
    bounds = {"Relu": (0, None), "Clip": (constants["low"], constants["high"]), "Identity": (-np.inf, None)}[activation]
    with np.errstate(over="ignore"):
        x = around_every_step(first, zero.dtype).astype(dtype)
    for feeds, before, given in (
        ({"x": x}, [node("QuantizeLinear", "x first zero", "codes")], quantised(x, first, zero)),
        ({"codes": codes(zero.dtype, 4800)}, [], codes(zero.dtype, 4800)),
    ):
        (got,) = run(device, before + nodes, feeds, constants)
        assert_equal(got, quantised(dequantised(given, first, zero).clip(*bounds), second, zero))


def test_a_quantised_relu_is_one_conversion_without_a_division():
    nodes, constants = requantising("Relu", np.float32(0.0471), np.float32(0.0471), np.int8(0))
    feeds = {"x": np.zeros(64, np.float32)}
    model = model_of([node("QuantizeLinear", "x first zero", "codes"), *nodes], feeds, constants)
    (launch,) = plan_for(model, feeds, "sm_90a").launches
    source = launch.kernel.source
    assert (source.count("op_fma("), source.count("store_saturated"), source.count("op_div"), source.count("rint")) == (
        1,
        1,
        0,
        0,
    )
