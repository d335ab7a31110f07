"""Attention reads its masks and biases in vectors, however the model lays them out."""

import numpy as np
import pytest

from tests.planner.test_attention import heads, masked_attention
from tests.support.graphs import check, model_of, node, random
from tests.support.plans import plan_for

HALF, TOKENS = np.float16, 49
DISTANCES = np.arange(TOKENS)[:, None] - np.arange(TOKENS) + TOKENS - 1
pytestmark = pytest.mark.usefixtures("hopper")


def with_bias(nodes, constants, free=None, **inputs):
    """The nodes compute "mask"."""
    feeds = heads(4, 3, TOKENS, TOKENS, 16, HALF) | inputs
    model, bias = masked_attention(feeds, free=free), model_of(nodes, {}, constants, "")
    for each in reversed(bias.graph.node):
        model.graph.node.insert(0, each)
    model.graph.initializer.extend(bias.graph.initializer)
    return model, feeds


def gathered(name="mask"):
    """Swin's: a flat gather from a table of relative positions, with the heads last."""
    nodes = [node("Gather", "table distances", "flat"), node("Reshape", "flat square", "squares")]
    constants = {"table": random(2 * TOKENS - 1, 3, dtype=HALF), "distances": DISTANCES.ravel()}
    return [*nodes, node("Transpose", "squares", name, perm=[2, 0, 1])], constants | {"square": np.int64([49, 49, 3])}


def transposed():
    return with_bias([node("Transpose", "table", "mask", perm=[2, 0, 1])], {"table": random(49, 49, 3, dtype=HALF)})


def gated():
    """WavLM's: a factor for each query."""
    nodes, constants = gathered("bias")
    return with_bias([*nodes, node("Mul", "gate bias", "mask")], constants, gate=random(4, 3, TOKENS, 1, dtype=HALF))


def fetched_by(launch):
    """Returns the loads ahead of the products, and any after them."""
    score = launch.kernel.source.partition("fetch_scores(")[2].partition("struct Epilogue")[0]
    return [[x.partition(">")[0] for x in part.split("load<")[1:]] for part in score.split("void apply(")]


@pytest.mark.parametrize("tier", ["wgmma", pytest.param("mma", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("build", "loads"), [(transposed, ["8"]), (lambda: with_bias(*gathered()), ["8"]), (gated, ["1", "8"])]
)
def test_a_constant_bias(device, build, loads, tier):
    model, feeds = build()
    assert check(model, feeds, device, 6e-3, tier=tier).launches == 1
    (launch,) = plan_for(model, feeds, "sm_90a").launches
    assert fetched_by(launch) == [loads, []]


def test_a_gather_from_activations_reads_narrow_indices_ahead(device):
    """DeBERTa's: one index tensor is transposed."""
    nodes = [node("GatherElements", "by_distance distances", "across", axis=3)]
    nodes.append(node("Transpose", "across", "mask", perm=[0, 1, 3, 2]))
    constants = {"distances": np.broadcast_to(DISTANCES - 60, (4, 3, TOKENS, TOKENS))}  # some count from the end
    model, feeds = with_bias(nodes, constants, by_distance=random(4, 3, TOKENS, 2 * TOKENS - 1, dtype=HALF))
    assert check(model, feeds, device, 6e-3).launches == 1
    assert "ScoreValues { Packed<uint16" in plan_for(model, feeds, "sm_90a").launches[0].kernel.source


def test_a_ragged_mask_of_any_length_is_copied_if_many_scores_share_it(device, monkeypatch):
    monkeypatch.setattr("onnxgpu.planner.passes.bias_tables.FEWEST_SCORES", 0)
    free = {"k": [4, 3, "n", 16], "v": [4, 3, "n", 16], "mask": [TOKENS, "n"]}
    model, feeds = with_bias([], {}, free, mask=random(TOKENS, TOKENS, dtype=HALF))
    assert check(model, feeds, device, 6e-3, dynamic=["n"]).launches == 2
    assert fetched_by(plan_for(model, feeds, "sm_90a", dynamic=["n"]).launches[-1]) == [["8"], []]


def by_rows_and_columns(width, height=6):
    """SAM's: each query has a term for each row of keys, and one for each column."""
    feeds = heads(1, 2, 70, height * width, 16, HALF)
    feeds |= {"rows": random(1, 2, 70, height, 1, dtype=HALF), "columns": random(1, 2, 70, 1, width, dtype=HALF)}
    nodes = [node("Add", "rows columns", "grid"), node("Reshape", "grid flat", "bias")]
    nodes.append(node("Attention", "q k v bias", "y"))
    return model_of(nodes, feeds, {"flat": np.int64([1, 2, 70, -1])}, opset=23), feeds


@pytest.mark.parametrize(("width", "height", "reuses"), [(32, 6, True), (96, 2, False), (32, 5, False)])
def test_what_every_step_would_load_again_is_loaded_once(device, width, height, reuses):
    model, feeds = by_rows_and_columns(width, height)
    assert check(model, feeds, device, 6e-3).launches == 1
    assert ("REUSES = true" in plan_for(model, feeds, "sm_90a").launches[0].kernel.source) == reuses


def test_the_rows_of_a_constant_table_start_on_cache_lines():
    assert "m * 64" in plan_for(*transposed(), "sm_90a").launches[0].kernel.source.partition("fetch_scores(")[2]
