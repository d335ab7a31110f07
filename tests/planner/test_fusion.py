"""What fuses, how tensors are laid out, and how the arena is packed; each with the right values."""

import itertools

import numpy as np
import pytest

import onnxgpu
from onnxgpu.plan import arena
from tests.support.graphs import assert_same, check, model_of, node, random
from tests.support.launched import launched
from tests.support.plans import plan_for
from tests.support.tiles import implicit_gemms

NORMS = {
    "spelled_out": [
        node("ReduceMean", "s axes", "mean"),
        node("Sub", "s mean", "centred"),
        node("Pow", "centred two", "square"),
        node("ReduceMean", "square axes", "variance"),
        node("Add", "variance small", "safe"),
        node("Sqrt", "safe", "deviation"),
        node("Div", "centred deviation", "standard"),
        node("Mul", "standard gain", "y"),
    ],
    "by_two_moments": [
        node("ReduceMean", "s axes", "mean"),
        node("Mul", "s s", "square"),
        node("ReduceMean", "square axes", "second"),
        node("Mul", "mean mean", "first"),
        node("Sub", "second first", "variance"),
        node("Sub", "s mean", "centred"),
        node("Div", "centred variance", "y"),
    ],
    "operator": [node("LayerNormalization", "s gain", "y")],
    "softmax_across": [node("Softmax", "s", "y", axis=1)],
    "groups": [
        node("Reshape", "s grouped", "g"),
        node("Softmax", "g", "p"),
        node("Reshape", "p whole", "back"),
        node("Mul", "back gain", "y"),
    ],
}


@pytest.mark.parametrize("spelling", NORMS)
def test_a_norm_and_its_residual_are_one_launch(device, spelling):
    feeds = {"x": random(3, 20, 48), "skip": random(3, 20, 48, seed=1)}
    constants = {"axes": [-1], "two": np.float32(2), "small": np.float32(1e-5), "gain": random(48)}
    constants |= {"grouped": [3, 4, 240], "whole": [3, 20, 48]}
    model = model_of([node("Add", "x skip", "s"), *NORMS[spelling]], feeds, constants, outputs="y s")
    assert check(model, feeds, device).launches == 1


def test_an_epilogue_stores_through_a_transpose_and_keeps_inner_outputs(device):
    feeds = {"x": random(2, 18, 24), "skip": random(2, 4, 18, 8)}
    nodes = [
        node("MatMul", "x w", "p"),
        node("Reshape", "p heads", "r"),
        node("Transpose", "r", "t", perm=[0, 2, 1, 3]),
        node("Add", "t skip", "s"),
        node("Sigmoid", "s", "gate"),
        node("Mul", "s gate", "y"),
    ]
    model = model_of(nodes, feeds, {"w": random(24, 32), "heads": [2, 18, 4, 8]}, outputs="y p gate")
    assert check(model, feeds, device).launches == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_a_slice_with_one_element_for_each_row_of_a_softmax_is_not_computed_in_its_loop(device, axis):
    feeds = {"x": random(40, 40)}
    nodes = [node("Softmax", "x", "p", axis=axis), node("Slice", "p zero one zero", "first"), node("Neg", "first", "y")]
    constants = {"zero": np.array([0]), "one": np.array([1])}
    assert check(model_of(nodes, feeds, constants, outputs="p y"), feeds, device).launches == 2


def test_a_consumer_that_reads_other_elements_waits_for_the_whole_product(device):
    feeds = {"x": random(32, 32)}
    nodes = [node("MatMul", "x w", "p"), node("Transpose", "p", "t"), node("Sub", "p t", "y")]
    assert check(model_of(nodes, feeds, {"w": random(32, 32, seed=1)}), feeds, device).launches == 2


def residual_network(blocks):
    feeds, nodes, constants = {"x0": random(2, 16, 10, 10)}, [], {}
    for i in range(blocks):
        constants[f"w{i}"] = random(16, 16, 3, 3, seed=i, scale=0.1)
        constants |= {f"{name}{i}": np.abs(random(16, seed=k + i)) + 0.5 for k, name in enumerate("gbmv")}
        nodes += [
            node("Conv", f"x{i} w{i}", f"c{i}", pads=[1] * 4),
            node("BatchNormalization", f"c{i} g{i} b{i} m{i} v{i}", f"n{i}"),
            node("Add", f"n{i} x{i}", f"s{i}"),
            node("Relu", f"s{i}", f"x{i + 1}"),
        ]
    return model_of(nodes, feeds, constants, outputs=f"x{blocks}"), feeds


def test_batch_norm_residual_and_activation_cost_no_launch_and_layers_share_a_binary(device):
    model, feeds = residual_network(6)
    assert check(model, feeds, device).launches == 6
    assert len({launch.kernel for launch in plan_for(model, feeds, "host").launches}) <= 3


@implicit_gemms()
def test_activations_between_convolutions_stand_channels_last():
    model, feeds = residual_network(3)
    segment = plan_for(model, feeds, "sm_90a")
    assert [launch.kernel.family for launch in segment.launches] == ["map", "wgmma", "wgmma", "wgmma"]
    assert len(plan_for(model, feeds, "sm_90a", disabled={"layout"}).launches) == 6


@pytest.mark.parametrize("disable", ["fusion", "layout", "aliasing", "reuse", "overlap"])
def test_each_optimisation_can_be_turned_off(device, disable):
    launches = check(*residual_network(2), device, disable=[disable]).launches
    assert launches == (8 if disable == "fusion" else 2)


def test_the_arena_reuses_memory_and_never_overlaps_live_buffers():
    spans = arena.lifetimes(plan_for(*residual_network(12), "host").launches)
    sizes = {buffer: buffer.nbytes.attr * (1 + i % 3) for i, buffer in enumerate(spans)}
    offsets, total = arena.pack(spans, sizes)
    for a, b in itertools.combinations(spans, 2):
        if spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]:
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]
    live = max(sum(sizes[x] for x, (first, last) in spans.items() if first <= step <= last) for step in range(12))
    assert total <= 1.2 * live < arena.pack(spans, sizes, reuse=False)[1]


def test_shape_arithmetic_and_constant_nodes_launch_nothing(device):
    feeds = {"x": random(4, 6, 5)}
    nodes = [
        node("Shape", "x", "shape"),
        node("Gather", "shape first", "rows"),
        node("Concat", "rows rest", "flat", axis=0),
        node("Reshape", "x flat", "r"),
        node("Exp", "table", "folded"),
        node("Mul", "r folded", "y"),
    ]
    statistics = check(model_of(nodes, feeds, {"first": [0], "rest": [-1], "table": random(30)}), feeds, device)
    assert (statistics.launches, statistics.segments) == (1, 1)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("shape", "order"), [((3, 64, 50), (0, 2, 1)), ((12, 5, 9), (2, 1, 0))], ids=str)
def test_transposes(device, dtype, shape, order):
    feeds = {"x": random(*shape, dtype=dtype)}
    check(model_of([node("Transpose", "x", "y", perm=order)], feeds), feeds, device, 1e-30)


@pytest.mark.parametrize(("dtype", "channels", "lanes"), [(np.float16, 32, 8), (np.float16, 12, 4), (np.float32, 8, 4)])
def test_a_transpose_to_rows_of_an_odd_length_loads_whole_vectors(device, dtype, channels, lanes):
    feeds = {"x": random(2, 75, channels, dtype=dtype)}
    nodes = [node("Transpose", "x", "t", perm=[0, 2, 1]), node("Pad", "t pads", "y")]
    model = model_of(nodes, feeds, {"pads": [0, 0, 1, 0, 0, 1]})
    (launch,) = plan_for(model, feeds, "sm_90a").launches
    assert f"load<{lanes}>" in launch.kernel.source and "load<1>" not in launch.kernel.source
    check(model, feeds, device, 1e-30)


@pytest.mark.parametrize(("rows", "lanes"), [(8, 1), (8192, 4)])
def test_a_small_map_checks_one_index_in_each_thread(rows, lanes):
    feeds = {"x": np.empty((rows, 64), np.float32), "at": np.empty((rows, 64), np.int64)}
    (launch,) = plan_for(model_of([node("GatherElements", "x at", "y", axis=1)], feeds), feeds, "sm_90a").launches
    assert f"store<{lanes}>" in launch.kernel.source


@pytest.mark.parametrize(("length", "parts"), [(5, 1), (70, 32), (130, 256)])
def test_a_scan_of_many_rows_suits_their_free_length(device, length, parts):
    feeds = {"x": np.round(random(1400 if parts < 256 else 9, length) * 9).astype(np.int32)}
    model = model_of([node("CumSum", "x axis", "y")], feeds, {"axis": 1}, free={"x": ["rows", "length"]})
    with launched() as kernels, onnxgpu.Session(model, device=device, dynamic="x") as session:
        for x in feeds["x"], np.tile(feeds["x"][:3], 9):
            assert_same(session.run(None, {"x": x})[0], x.cumsum(1, dtype=np.int32))
    assert any(f"PARTS = {parts};" in x.source for x in kernels)


def test_a_fused_half_precision_value_equals_its_stored_copy(device):
    """Fused arithmetic keeps float32, but a comparison must see the value that the model's type holds."""
    feeds = {"x": random(8, 40, dtype=np.float16)}
    nodes = [node("Mul", "x x", "s"), node("ReduceMax", "s axes", "top"), node("Equal", "s top", "y")]
    with onnxgpu.Session(model_of(nodes, feeds, {"axes": [1]}), device=device) as session:
        squares = feeds["x"] * feeds["x"]
        assert_same(session.run(None, feeds)[0], squares == squares.max(axis=1, keepdims=True))


def test_long_chains_and_long_rows(device):
    feeds = {"x0": random(200_001)}
    nodes = [node("Sin" if i % 2 else "Neg", f"x{i}", f"x{i + 1}") for i in range(400)]
    nodes += [node("Abs", "x400", "a"), node("ReduceSum", "a", "y")]
    assert check(model_of(nodes, feeds), feeds, device, 1e-4).launches < 12


def test_a_cache_grows_its_keys_and_values_in_one_launch(device):
    feeds = {"new": random(2, 2, 16), "keys": random(2, 5, 8), "values": random(2, 5, 8, seed=1)}
    nodes = [
        node("Split", "new", "k v", axis=2, num_outputs=2),
        node("Concat", "keys k", "all_keys", axis=1),
        node("Concat", "values v", "all_values", axis=1),
    ]
    assert check(model_of(nodes, feeds, outputs="all_keys all_values"), feeds, device).launches == 1


def test_a_widened_tensor_that_is_read_twice_is_not_stored(device):
    """As a rotary embedding in float32 reads its float16 queries."""
    feeds = {"x": random(6, 16, dtype=np.float16)}
    nodes = [
        node("Cast", "x", "wide", to=1),
        node("Split", "wide", "left right", axis=1, num_outputs=2),
        node("Concat", "right left", "turned", axis=1),
        node("Mul", "wide turned", "y"),
    ]
    assert check(model_of(nodes, feeds), feeds, device).launches == 1


def test_a_modulation_by_slices_joins_its_norm(device):
    feeds = {"x": random(2, 9, 40), "both": random(2, 1, 80, seed=1)}
    nodes = [node("Split", "both", "scale shift", axis=-1, num_outputs=2), node("Add", "scale one", "factor")]
    nodes += [node("LayerNormalization", "x gain", "n"), node("Mul", "n factor", "m"), node("Add", "m shift", "y")]
    assert check(model_of(nodes, feeds, {"one": np.float32(1), "gain": random(40)}), feeds, device).launches == 1
