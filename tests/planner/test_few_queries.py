"""Attention for few queries, and for keys that only the data bounds, against the float64 reference."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import onnxgpu
from onnxgpu.codegen.backends.mma import decode
from onnxgpu.planner.lowering.feed import size_name
from onnxgpu.validation.reference import evaluate
from tests.codegen.test_gpu_kernels_compile import compile_cleanly, kernels_of
from tests.planner.test_attention import heads, masked_attention
from tests.support import decoders
from tests.support.architecture import require
from tests.support.graphs import assert_same, check, check_session, model_of, node, random
from tests.support.plans import plan_for

pytestmark = pytest.mark.usefixtures("tensor_cores")


@pytest.fixture
def always_split(monkeypatch):
    monkeypatch.setattr(decode, "MOST_UNSPLIT_BYTES", 0)


def standard(batch, query_heads, kv_heads, queries, keys, size, dtype=np.float16, value_size=None):
    feeds = heads(batch, kv_heads, queries, keys, size, dtype, value_size)
    feeds["q"] = random(batch, query_heads, queries, size, dtype=dtype)
    return model_of([node("Attention", "q k v", "y")], feeds, opset=23), feeds


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 8, 2, 1, 300, 32),
        (2, 7, 1, 3, 131, 24, np.float16, 40),
        (1, 2, 2, 2, 150, 16, np.float32),
        pytest.param((1, 1, 1, 1, 133, 7, ml_dtypes.bfloat16, 5), marks=pytest.mark.gpu),
        pytest.param((1, 32, 8, 1, 9001, 128), marks=pytest.mark.gpu),
        pytest.param((2, 4, 2, 16, 3000, 256), marks=pytest.mark.gpu),
        pytest.param((1, 4, 1, 1, 700, 256, np.float32), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_split_keys_are_merged(device, always_split, sizes):
    tolerance = 4e-2 if ml_dtypes.bfloat16 in sizes else 6e-3
    is_copied = sizes[5] % 8 != 0
    model, feeds = standard(*sizes)
    require(device, feeds["q"].dtype)
    assert check(model, feeds, device, tolerance, precision="tf32").launches == 2 or is_copied


def test_any_score_and_any_number_of_keys(device, always_split):
    def feeds_for(keys):
        mask = random(2, 1, 2, keys, dtype=np.float16)
        mask[0, 0, 0], mask[1, 0, 1, : keys - 1] = -np.inf, -np.inf
        return heads(2, 2, 2, keys, 16, np.float16) | {"mask": mask}

    free = {"k": [2, 2, "keys", 16], "v": [2, 2, "keys", 16], "mask": [2, 1, 2, "keys"]}
    model = masked_attention(feeds_for(9), cleans_nan=True, free=free)
    with onnxgpu.Session(model, device=device, dynamic=["keys"]) as session:
        for keys in 9, 64, 65, 270:
            check_session(session, model, feeds_for(keys), 6e-3)
        assert (session.statistics.plans, session.statistics.launches) == (1, 2)


def test_exact_float32_stays_off_the_tensor_cores(device):
    check(*standard(1, 2, 1, 8, 130, 8, np.float32), device, precision="fp32")


def test_heads_that_share_keys_are_one_head_of_more_queries():
    (launch,) = plan_for(*standard(2, 12, 3, 2, 200, 64), "sm_80").launches
    assert launch.detail.startswith("6 heads of 64, 8 queries")


def with_dead_keys_as_nan(feeds, lengths, count, window):
    poisoned = {name: x.copy() for name, x in feeds.items()}
    for cache in decoders.CACHES.values():
        for row, length in enumerate(lengths):
            poisoned[cache][row, :, length:] = poisoned[cache][row, :, : max(length - count - window + 1, 0)] = np.nan
    return poisoned


@pytest.mark.parametrize(
    ("spelling", "tier", "count"),
    [
        *(("group_query", *each) for each in [("mma", 1), ("mma", 20), ("portable", 9)]),
        *(("tensor_scatter", *each) for each in [("mma", 3), ("portable", 1)]),
        *(pytest.param(each, None, 70, marks=pytest.mark.gpu) for each in ("group_query", "tensor_scatter")),
    ],
)
def test_dead_keys_are_not_read(device, always_split, spelling, tier, count):
    lengths, window = [count + 97, count + 2], 80
    attributes = {
        "group_query": {"local_window_size": window},
        "tensor_scatter": {"is_causal": 1, "left_window_size": window - 1},
    }
    model, feeds = getattr(decoders, spelling)(lengths, 200, 2, 1, count=count, **attributes[spelling])
    with onnxgpu.Session(model, device=device, tier=tier) as session:
        (got,) = session.run(["y"], with_dead_keys_as_nan(feeds, lengths, count, window))
    assert_same(got, evaluate(model, feeds).outputs["y"], 8e-3)


@pytest.mark.parametrize(
    ("tier", "count"), [("mma", 1), pytest.param("mma", 17, marks=pytest.mark.gpu), ("portable", 8)]
)
def test_a_sequence_without_keys_gives_zeros(device, tier, count):
    check(*decoders.tensor_scatter([0, 30], 40, 2, 1, count=count), device, 6e-3, tier=tier)


@pytest.mark.parametrize(
    ("arch", "size", "count", "launches"), [("sm_80", 256, 1, 2), ("sm_90a", 64, 1, 2), ("sm_90a", 64, 99, 1)]
)
def test_the_kernels_compile_without_spills(arch, size, count, launches):
    model, feeds = decoders.group_query([900], 1000, 8, 2, size, count, local_window_size=512)
    model.graph.initializer.append(numpy_helper.from_array(feeds.pop("total"), "total"))
    del model.graph.input[-1]
    segment = plan_for(model, feeds, arch, dynamic=[size_name(x, 2) for x in decoders.CACHES.values()])
    kernels = kernels_of(segment, "attention")
    assert len(kernels) == launches
    for kernel in kernels:
        compile_cleanly(kernel, arch)


def test_a_position_beyond_the_rotary_tables_is_an_error(device):
    model, feeds = decoders.group_query([21], 30, count=3)
    for table in model.graph.initializer:
        table.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(table)[:20], table.name))
    with onnxgpu.Session(model, device=device) as session:
        check_session(session, model, feeds | {"last": np.int32([19])}, 8e-3)
        with pytest.raises(onnxgpu.IndexOutOfRangeError, match="20"):
            session.run(None, feeds)
