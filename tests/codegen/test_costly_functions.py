"""Costly functions: their quick forms hold for every 16-bit argument, and bulky ones stay out of large epilogues."""

import math

import ml_dtypes
import numpy as np
import pytest

import onnxgpu
from tests.support.graphs import check, model_of, node, random
from tests.support.plans import plan_for

NARROW = [np.float16, ml_dtypes.bfloat16]
FUNCTIONS = {
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Log": np.log,
    "Exp": np.exp,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf),
    "Reciprocal": np.reciprocal,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
}


def every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def assert_nearly_rounded(got, exact, name):
    """Each result is what rounding gives for a value within a third of a step of the exact one."""
    slack = float(ml_dtypes.finfo(got.dtype).eps) / 6
    floor = 2.0**-22 * (name == "Erf" and got.dtype == np.float16)  # the form for GELU has an absolute error near zero
    ends = [
        (exact * (1 + x) + floor * np.sign(x * exact)).astype(got.dtype).astype(np.float64) for x in (-slack, slack)
    ]
    got = got.astype(np.float64)
    is_right = np.where(np.isnan(exact), np.isnan(got), (np.minimum(*ends) <= got) & (got <= np.maximum(*ends)))
    assert is_right.all(), (name, np.argwhere(~is_right)[:5], got[~is_right][:5], exact[~is_right][:5])


@pytest.mark.parametrize("dtype", NARROW)
@np.errstate(all="ignore")
def test_functions_hold_for_every_argument(device, dtype):
    feeds = {"x": every_value(dtype)}
    model = model_of([node(name, "x", name) for name in FUNCTIONS], feeds, outputs=" ".join(FUNCTIONS), opset=22)
    with onnxgpu.Session(model, device=device) as session:
        for (name, function), got in zip(FUNCTIONS.items(), session.run(None, feeds), strict=True):
            assert_nearly_rounded(got, function(feeds["x"].astype(np.float64)), name)


@pytest.mark.parametrize("dtype", NARROW)
@np.errstate(all="ignore")
def test_powers_hold_for_every_base(device, dtype):
    exponents = np.array([0, 1, -1, 2, 3, -3, 0.5, -0.3, 2.2, 17, 255, -1000, 30000, np.inf, -np.inf, np.nan], dtype)
    feeds = {"x": every_value(dtype), "n": exponents[:, None]}
    with onnxgpu.Session(model_of([node("Pow", "x n", "y")], feeds), device=device) as session:
        (got,) = session.run(None, feeds)
    base, exponent = (x.astype(np.float64) * 1 for x in feeds.values())  # which quietens signalling NaNs
    exact = np.power(base, np.repeat(exponent, base.size, 1))  # NumPy would take a square root for a single 0.5
    assert_nearly_rounded(got, exact, "Pow")


def test_a_sine_is_never_over_one(device):
    feeds = {"x": every_value(np.float16)[:0x7C00]}
    nodes = [node("Sin", "x", "s"), node("Asin", "s", "y"), node("Cos", "x", "c"), node("Acos", "c", "z")]
    with onnxgpu.Session(model_of(nodes, feeds, outputs="y z"), device=device) as session:
        assert np.isfinite(session.run(None, feeds)).all()


def snake(dtype, length):
    feeds = {"x": random(1, 16, length, dtype=dtype)}
    constants = {"w": random(32, 16, 1, dtype=dtype, scale=0.25), "alpha": random(32, 1, dtype=dtype)}
    nodes = [node("Conv", "x w", "c"), node("Mul", "c alpha", "a"), node("Sin", "a", "s"), node("Mul", "s s", "q")]
    return model_of([*nodes, node("Add", "c q", "y")], feeds, constants, opset=22), feeds


@pytest.mark.parametrize(
    ("dtype", "length", "is_fused"), [(np.float16, 4096, True), (np.float32, 4096, False), (np.float32, 64, True)]
)
def test_only_a_bulky_sine_leaves_a_large_epilogue(device, dtype, length, is_fused):
    last = plan_for(*snake(dtype, length), "sm_90a").launches[-1].kernel
    assert (last.family != "map") == is_fused
    assert ("quick_sin" if dtype is np.float16 else "op_sin") in last.source
    check(*snake(dtype, length), device)
