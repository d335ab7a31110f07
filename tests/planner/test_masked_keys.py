"""Attention skips the keys that a mask hides, and gives what NumPy gives with all of them."""

import numpy as np
import pytest

import onnxgpu
from tests.planner.test_attention import heads, masked_attention
from tests.support.graphs import assert_same, model_of, node, random
from tests.support.plans import plan_for

QUERIES, KEYS, HALF = 70, 330, np.float16
QUERY, KEY = np.arange(QUERIES)[:, None], np.arange(KEYS)
LOWEST = np.finfo(HALF).min
TIERS = [None, pytest.param("turing", marks=pytest.mark.slow), "portable"]


def with_numpy(feeds, mask):
    q, k, v = (feeds[name].astype(float) for name in "qkv")
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[-1]) + mask
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True) @ v).astype(HALF)


def spoiled(feeds, keys):
    """Returns the feeds with NaN in these keys' values, which would spread if they were read."""
    v = feeds["v"].copy()
    v[:, :, keys] = np.nan
    return feeds | {"v": v}


@pytest.mark.parametrize("tier", TIERS)
def test_a_window_that_moves_back_and_forth(device, tensor_cores, tier):
    centre = np.where(QUERY % 48 < 20, 100, 230)
    mask = np.where(abs(KEY - centre) < 24, random(QUERIES, KEYS), -np.inf).astype(HALF)
    feeds = heads(1, 4, QUERIES, KEYS, 16, HALF) | {"mask": mask}
    with onnxgpu.Session(masked_attention(feeds), device=device, tier=tier) as session:
        (y,) = session.run(None, spoiled(feeds, (KEY < 64) | (KEY >= 256)))
    assert_same(y.swapaxes(1, 2), with_numpy(feeds, mask), 6e-3)


@pytest.mark.parametrize("tier", TIERS)
def test_rows_that_are_masked_all_along_or_only_a_little_see_every_key(device, tensor_cores, tier):
    mask = np.where(KEY < 10 + QUERY, 0, LOWEST).astype(HALF)
    mask[3], mask[20], mask[37, 300], mask[66, 10:] = LOWEST, -np.inf, np.nan, -4
    feeds = heads(1, 4, QUERIES, KEYS, 16, HALF) | {"mask": mask}
    with onnxgpu.Session(masked_attention(feeds), device=device, tier=tier) as session:
        (y,) = session.run(None, feeds)
    assert np.isnan(y[0, [20, 37]]).all()
    assert_same(y.swapaxes(1, 2), with_numpy(feeds, mask), 1e-2)  # float32 holds a score near -65504 to 0.004


def test_padding_on_either_side_with_free_sizes(device, tensor_cores):
    feeds = heads(2, 2, 20, KEYS, 16, HALF) | {"present": np.ones((2, 1, 1, KEYS), bool)}
    free = {"k": [2, 2, "keys", 16], "v": [2, 2, "keys", 16], "present": [2, 1, 1, "keys"]}
    nodes = [
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        node("MatMul", "q kt", "products"),
        node("Div", "products four", "scaled"),
        node("Where", "present scaled lowest", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights v", "y"),
    ]
    model = model_of(nodes, feeds, {"four": HALF(4), "lowest": LOWEST}, free=free)
    with onnxgpu.Session(model, device=device, dynamic="keys") as session:
        for keys in 330, 449:
            present = np.stack([np.arange(keys) >= 140, np.arange(keys) < 190]).reshape(2, 1, 1, keys)
            feeds = heads(2, 2, 20, keys, 16, HALF) | {"present": present}
            want = with_numpy(feeds, np.where(present, 0, -np.inf))
            feeds["v"][0, :, :128] = feeds["v"][1, :, 192:] = np.nan
            assert_same(session.run(None, feeds)[0], want, 6e-3)
        assert session.statistics.plans == 1


def test_the_causal_attribute_costs_no_launch(device, tensor_cores):
    feeds = heads(1, 4, QUERIES, KEYS, 16, HALF)
    model = model_of([node("Attention", "q k v", "y", is_causal=1)], feeds, opset=23)
    with onnxgpu.Session(model, device=device) as session:
        (y,) = session.run(None, spoiled(feeds, KEY >= 128))
        assert session.statistics.launches == 1
    assert_same(y, with_numpy(feeds, np.where(KEY <= QUERY, 0, -np.inf)), 6e-3)


def two_layers(between, keys=512, mask_heads=1):
    feeds = heads(1, 8, keys, keys, 64, HALF) | {"mask": random(1, mask_heads, keys, keys, dtype=HALF)}
    nodes = [node("Transpose", "k", "kt", perm=[0, 1, 3, 2])]
    for query, output in ("q", "hidden"), ("hidden", "y"):
        nodes += [node("MatMul", f"{query} kt", f"{query}_products")]
        nodes += [node(between, f"{query}_products mask", f"{query}_scores")]
        nodes += [node("Softmax", f"{query}_scores", f"{query}_weights"), node("MatMul", f"{query}_weights v", output)]
    return plan_for(model_of(nodes, feeds), feeds, "sm_90a").launches


def test_layers_share_one_look_at_the_mask_and_still_read_it_in_vectors():
    launches = two_layers("Add")
    assert [x.kernel.family for x in launches] == ["reduce", "reduce", "attention", "attention"]
    assert all(text in launches[-1].kernel.source for text in ("key_range", "LANES = 8", "DIVIDES_KEYS = true"))


@pytest.mark.parametrize("options", [("Mul",), ("Add", 256), ("Add", 512, 8)], ids=["factor", "short", "dense"])
def test_what_is_no_mask_or_not_worth_a_look_is_left(options):
    assert [x.kernel.family for x in two_layers(*options)] == ["attention", "attention"]


@pytest.mark.parametrize(("outlier", "has_range"), [(1, False), (-np.inf, True), (0, True)])
def test_a_learnt_bias_gets_no_range_unless_it_may_hide_keys_or_leave_them_clear(outlier, has_range):
    feeds = heads(4, 1, QUERIES, KEYS, 64, HALF)
    table = np.append(random(16, dtype=HALF), HALF(outlier))
    nodes = [node("Gather", "table distances", "bias"), node("Attention", "q k v bias", "y")]
    model = model_of(nodes, feeds, {"table": table, "distances": (KEY - QUERY).clip(-8, 8) + 8}, opset=23)
    segment = plan_for(model, feeds, "sm_90a")
    assert any(x.kernel.family == "reduce" for x in segment.prologue) == has_range
