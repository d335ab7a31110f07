"""Attention with a TMA producer gives what NumPy gives. The host device emulates it, on 8 multiprocessors."""

import ml_dtypes
import numpy as np
import pytest

import onnxgpu
from models import llama
from onnxgpu.codegen import backends
from tests.codegen.test_gpu_kernels_compile import compile_cleanly, kernels_of
from tests.planner.test_attention import heads, masked_attention
from tests.planner.test_masked_keys import with_numpy
from tests.support.architecture import require
from tests.support.graphs import assert_same, check, model_of, node, random
from tests.support.plans import plan_for
from tests.support.tiles import TMA_ATTENTION_TILES, TmaAttentionTile

HALF = np.float16
pytestmark = pytest.mark.usefixtures("hopper")


def standard(feeds, constants=None, free=None, opset=23, **attributes):
    inputs = " ".join([*feeds, *(constants or ())]).replace("lengths", "- - - lengths")
    return model_of([node("Attention", inputs, "y", **attributes)], feeds, constants, free=free, opset=opset)


def run(model, feeds, device):
    with onnxgpu.Session(model, device=device) as session:
        return session.run(None, feeds)[0]


def causal(queries, keys):
    return np.where(np.arange(keys) <= np.arange(queries)[:, None], 0, -np.inf)


@pytest.mark.slow
@pytest.mark.parametrize("tile", TMA_ATTENTION_TILES, ids=str)
def test_every_tile_with_several_jobs_a_block_of_different_lengths(device, use_tile, tile):
    use_tile(tile)
    feeds = heads(1, 5 if device == "host" else 150, 270, 300, 40, HALF)
    assert_same(run(standard(feeds, is_causal=1), feeds, device), with_numpy(feeds, causal(270, 300)), 6e-3)


@pytest.mark.parametrize("keys", [328, pytest.param(324, marks=pytest.mark.slow), 331])
def test_a_mask_is_left_out_only_where_it_changes_nothing(device, use_tile, keys):
    use_tile(TmaAttentionTile(2, 64, holds_queries=True))
    mask = np.zeros((140, keys), HALF)
    mask[:32, 200:], mask[5, 70], mask[40, 127], mask[50, 128], mask[139, -1] = -np.inf, 5, 5, 5, 5
    mask[64:80, :65], mask[100] = -np.inf, random(keys)
    feeds = heads(1, 4, 140, keys, 16, HALF) | {"mask": mask}
    assert_same(run(standard(feeds), feeds, device), with_numpy(feeds, mask), 6e-3)


@pytest.mark.parametrize("window", [{}, pytest.param({"left_window_size": 90}, marks=pytest.mark.slow)], ids=str)
def test_keys_beyond_a_range_may_hold_nan_and_a_range_may_be_empty(device, use_tile, window):
    use_tile(TmaAttentionTile(2, 32))
    feeds, lengths = heads(3, 2, 140, 260, 16, HALF), np.int64([251, 0, 7])
    behind = (np.arange(140) + lengths[:, None] - 140)[:, None, :, None] - np.arange(260)
    is_seen = (behind >= 0) & (behind <= window.get("left_window_size", 260))
    want = with_numpy(feeds, np.where(is_seen, 0, -np.inf))
    for sequence, length in enumerate(lengths):
        feeds["k"][sequence, :, length:] = feeds["v"][sequence, :, length:] = np.nan
    feeds["lengths"] = lengths
    y, is_empty = run(standard(feeds, opset=25, is_causal=1, **window), feeds, device), np.isnan(want)
    assert_same(y[~is_empty], want[~is_empty], 6e-3)
    assert (y[is_empty] == 0).all()


@pytest.mark.parametrize("tile", [TmaAttentionTile(2, 32), TmaAttentionTile(1, 32), None], ids=str)
def test_huge_scores_that_keep_rising_pick_the_best_key(device, use_tile, tile):
    if tile:
        use_tile(tile)
    feeds = heads(1, 1, 40, 170, 16, HALF)
    feeds["q"] *= 8000
    feeds["k"] *= np.linspace(1, 8000, 170, dtype=HALF)[:, None]
    assert_same(run(standard(feeds), feeds, device), with_numpy(feeds, 0), 2e-3)


@pytest.mark.parametrize("rise", [7, 20, 200])
def test_a_late_key_far_above_the_shift_is_noticed(device, use_tile, rise):
    use_tile(TmaAttentionTile(2, 32))
    feeds = heads(1, 1, 40, 170, 16, HALF)
    feeds["q"][..., 0], feeds["k"][..., 0] = np.arange(40) % 3 * 2, 0
    feeds["k"][0, 0, [101, 150], 0] = rise
    assert_same(run(standard(feeds), feeds, device), with_numpy(feeds, 0), 6e-3)


@pytest.mark.slow
def test_shared_keys_a_cap_and_free_sizes(device, use_tile):
    use_tile(TmaAttentionTile(2, 64))
    free = {"q": ["b", "m", 96], "k": ["b", "n", 48], "v": ["b", "n", 160]}

    def feeds(batch, queries, keys):
        shapes = {"q": (queries, 96), "k": (keys, 48), "v": (keys, 160)}
        return {x: random(batch, *shapes[x], dtype=ml_dtypes.bfloat16, seed=i) for i, x in enumerate(shapes)}

    model = standard(feeds(2, 70, 90), free=free, q_num_heads=4, kv_num_heads=2, softcap=2.0)
    for sizes in (2, 70, 90), (3, 133, 64):
        check(model, feeds(*sizes), device, 3e-2, dynamic=["b", "m", "n"])


@pytest.mark.slow
@pytest.mark.parametrize(("size", "is_causal"), [(40, 0), (64, 0), (64, 1), (128, 0), (128, 1), (256, 1)])
def test_long_sequences_take_it_without_spills_or_serialised_products(size, is_causal):
    feeds = {name: np.broadcast_to(HALF(0), (2, 16, 2048, size)) for name in "qkv"}
    (kernel,) = kernels_of(plan_for(standard(feeds, is_causal=is_causal), feeds, "sm_90a"), "attention")
    assert "WgmmaTmaAttention" in kernel.source and f"HAS_CLEAR_KEYS = {str(bool(is_causal)).lower()}" in kernel.source
    compile_cleanly(kernel)


def test_a_key_range_tells_the_clear_keys_without_a_look_at_any_mask():
    feeds = {name: np.broadcast_to(HALF(0), (2, 16, 2048, 64)) for name in "qkv"} | {"lengths": np.int64([9, 2000])}
    (launch,) = plan_for(standard(feeds, opset=24, is_causal=1), feeds, "sm_90a").launches
    assert "HAS_CLEAR_KEYS = true" in launch.kernel.source


def grouped_query(tokens, past, lengths, heads=2, size=16, **attributes):
    shapes = {"q": (tokens, heads * size), "k": (tokens, size), "v": (tokens, size)}
    shapes |= {"past_k": (1, past, size), "past_v": (1, past, size)}
    feeds = {x: random(len(lengths), *shapes[x], dtype=HALF, seed=i) for i, x in enumerate(shapes)}
    feeds["last"] = np.int32(lengths) - 1
    attributes |= {"domain": "com.microsoft", "num_heads": heads, "kv_num_heads": 1}
    attention = node("GroupQueryAttention", " ".join([*feeds, "total"]), "y present_k present_v", **attributes)
    return model_of([attention], feeds, {"total": np.int32([max(lengths)])}), feeds


@pytest.mark.parametrize(
    ("past", "lengths", "window"), [(0, [140, 75], -1), pytest.param(37, [177], 100, marks=pytest.mark.slow)]
)
def test_a_language_models_prompt_has_clear_keys(device, use_tile, past, lengths, window):
    use_tile(TmaAttentionTile(2, 32))
    model, feeds = grouped_query(140, past, lengths, local_window_size=window)
    (kernel,) = kernels_of(plan_for(model, feeds, "sm_90a"), "attention")
    assert "HAS_CLEAR_KEYS = true" in kernel.source
    check(model, feeds, device, 6e-3)


@pytest.mark.slow
def test_a_generator_reads_its_cache_in_chunks(device, use_tile, tmp_path):
    llama.write(llama.SHAPES["tiny"], "fp16", path := tmp_path / "tiny.onnx")

    def logits(**options):
        with onnxgpu.Generator(path, device=device, chunk_size=90, **options) as generator:
            return generator.next_logits(np.arange(170) * 7 % 256)

    want = logits(tier="portable")
    use_tile(TmaAttentionTile(2, 32))
    assert_same(logits(), want, 1e-2)


@pytest.mark.parametrize(("count", "length", "size"), [(24, 1701, 64), (256, 256, 24)])
def test_it_is_taken_for_a_thin_last_wave_and_for_many_small_heads(count, length, size):
    feeds = {name: np.broadcast_to(HALF(0), (1, count, length, size)) for name in "qkv"}
    assert "TMA" in plan_for(standard(feeds), feeds, "sm_90a").launches[0].detail


@pytest.mark.parametrize("size", [30, *(pytest.param(x, marks=pytest.mark.slow) for x in (36, 58))])
@pytest.mark.parametrize("tier", ["wgmma", pytest.param("turing", marks=pytest.mark.slow)])
def test_short_heads_that_are_aligned_only_to_words_are_read_in_place(device, tier, size):
    feeds = heads(1, 3, 40, 37, size, HALF) | {"mask": random(37, dtype=HALF)}
    assert check(masked_attention(feeds), feeds, device, 6e-3, tier=tier).launches == 1


@pytest.mark.parametrize(
    ("tier", "size", "value_size"),
    [
        ("wgmma", 512, 512),
        pytest.param("mma", 512, 512, marks=pytest.mark.slow),
        pytest.param("wgmma", 320, 64, marks=pytest.mark.slow),
        pytest.param("wgmma", 64, 304, marks=pytest.mark.slow),
    ],
)
def test_wide_heads(device, monkeypatch, tier, size, value_size):
    require(device, tier)
    monkeypatch.setattr(backends.named(tier), "fewest_wide_scores", 0)
    feeds = heads(1, 1, 40, 70, size, HALF, value_size) | {"mask": random(70, dtype=HALF)}
    assert check(masked_attention(feeds), feeds, device, 6e-3, tier=tier).launches == 1
