"""Each product on wgmma prefetches the next one's weights."""

import numpy as np

from onnxgpu.plan.data import NextWeights, TensorMap
from onnxgpu.planner import prefetches
from tests.support.graphs import check, model_of, node, random
from tests.support.plans import plan_for

WIDTHS = 64, 136, 64, 136, 72


def chain():
    """Four products, with a softmax after the second."""
    feeds = {"h0": random(40, WIDTHS[0], dtype=np.float16)}
    weights = {f"w{i}": random(*WIDTHS[i : i + 2], dtype=np.float16, scale=0.1, seed=i) for i in range(4)}
    nodes = []
    for i in range(4):
        nodes += [node("MatMul", f"h{i} w{i}", f"p{i}"), node("Softmax" if i == 1 else "Tanh", f"p{i}", f"h{i + 1}")]
    return model_of(nodes, feeds, weights, "h4"), feeds


def products(**options):
    return [x for x in plan_for(*chain(), "sm_90a", **options).launches if x.kernel.family == "wgmma"]


def prefetched(launch):
    (found,) = (x for x in launch.arguments if isinstance(x, NextWeights))
    return found


def test_each_tile_prefetches_the_weights_of_the_next_product():
    launches = products(tune=True)
    weights = [[x.buffer for x in launch.arguments if isinstance(x, TensorMap)][1] for launch in launches]
    expected = [*(NextWeights(x, x.nbytes.attr) for x in weights[1:]), NextWeights()]
    for launch, wanted in zip(launches, expected, strict=True):
        assert launch.variants and {prefetched(x) for x in (launch, *launch.variants)} == {wanted}


def test_what_follows_does_not_change_the_source():
    first, _, third, _ = products()
    assert first.kernel == third.kernel and prefetched(first) != prefetched(third)


def test_only_the_start_of_large_weights_is_prefetched(monkeypatch):
    monkeypatch.setattr(prefetches, "MOST_BYTES", 4096)
    assert [prefetched(x).nbytes for x in products()] == [4096, 4096, 4096, 0]


def test_the_values_are_right(device, hopper):
    assert check(*chain(), device, 1e-2, precision="tf32").launches == 5
