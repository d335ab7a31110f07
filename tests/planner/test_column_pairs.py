"""Gates and rotary embeddings run in their product's epilogue, and all plans of a model share the reordered weights."""

import ml_dtypes
import numpy as np
import pytest

import onnxgpu
from onnxgpu.planner.planner import size_name
from tests.support.architecture import require
from tests.support.graphs import check, check_session, model_of, node, random
from tests.support.plans import plan_for
from tests.support.tiles import MMA_TILES, WGMMA_TILES, WgmmaTile, eager_splits
from tests.support.transformers import ROTARY_SPELLINGS, Layers

GATES = ("two products", "split", "alternating")
TOLERANCE = 1.5e-2


def gated(tokens, spelling="two products", hidden=96, has_bias=True, **settings):
    layers = Layers(tokens, **settings)
    return layers.model(layers.gate("x", spelling, hidden, has_bias))


def turned(tokens, spelling="rotate half", size=32, turned_size=None, is_packed=False, head_norm=None, **settings):
    layers = Layers(tokens, **settings)

    def turn(heads):
        return layers.rotary(heads, spelling, turned_size or size)

    return layers.model(layers.attention("x", turn, size, is_packed=is_packed, head_norm=head_norm))


def families(model, feeds, arch="sm_90a", **options):
    return [launch.kernel.family for launch in plan_for(model, feeds, arch, **options).launches]


def free_sizes(feeds):
    return [size_name("x", 1), *(size_name(name, 0) for name in feeds if name != "x")]


@pytest.mark.parametrize("spelling", GATES)
def test_a_gate_is_one_launch(device, tensor_cores, spelling):
    assert check(*gated(37, spelling, batch=2), device, TOLERANCE, precision="tf32").launches == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tier", "form"),
    [
        *((tier, form) for tier in ("wgmma", "turing") for form in ({"bits": 4}, {"tokens": 3})),
        ("wgmma", {"dtype": np.float32, "spelling": "split"}),
        ("mma", {"dtype": ml_dtypes.bfloat16, "hidden": 36}),
    ],
    ids=str,
)
def test_gates_of_each_type_on_each_tier(device, hopper, tensor_cores, tier, form):
    require(device, form.get("dtype", np.float16))
    tolerance = 6e-2 if "hidden" in form else TOLERANCE
    assert check(*gated(**{"tokens": 70} | form), device, tolerance, precision="tf32", tier=tier).launches == 1


def test_the_first_half_of_a_gated_products_columns_is_not_taken_for_one_of_each_pair(device, tensor_cores):
    layers = Layers(37)
    both = layers.linear("x", layers.width, 192)
    gate = layers.add("Mul", *(layers.slice(both, start, 192, 2) for start in (0, 1)))
    transposed = layers.add("Relu", layers.add("Transpose", both, perm=[0, 2, 1]))
    first_half = layers.add("Neg", layers.slice(transposed, 0, 96, axis=1))
    model, feeds = layers.model(gate)
    for name in transposed, first_half:
        model.graph.output.add(name=name)
    with onnxgpu.Session(model, device=device, dynamic=["tokens"]) as session:
        check_session(session, model, feeds, TOLERANCE)


@pytest.mark.parametrize(("rows", "axis"), [(1, 1), (1, 0), (37, 0)])
@pytest.mark.parametrize("ending", ["Concat", "Pad"])
def test_a_gate_that_is_extended_to_its_products_size_is_written_whole(device, tensor_cores, ending, rows, axis):
    nodes = [node("MatMul", "x w0", "a"), node("MatMul", "x w1", "b"), node("Mul", "a b", "gate")]
    if ending == "Concat":
        nodes += [node("Sub", "gate b", "other"), node("Concat", "gate other", "joined", axis=axis)]
    else:
        nodes += [node("Pad", "gate pads seven", "joined")]
    constants = {f"w{i}": random(64, 96, seed=i, scale=0.125) for i in (0, 1)}
    constants |= {"pads": [0, 0, 0, 96] if axis else [0, 0, rows, 0], "seven": np.float32(7)}
    feeds = {"x": random(rows, 64)}
    check(model_of(nodes, feeds, constants, "gate joined"), feeds, device, TOLERANCE, precision="tf32")


def test_a_gate_after_a_split_of_k(device, hopper, use_tile):
    use_tile(WgmmaTile(1, 1, 32, split_k=2, blocks_per_sm=2))
    assert check(*gated(70, width=256), device, TOLERANCE, precision="tf32").launches == 1


@pytest.mark.slow
def test_a_gate_after_splits_that_have_blocks_of_their_own(device, tensor_cores):
    with eager_splits():
        assert check(*gated(20, width=256, hidden=32), device, TOLERANCE, precision="tf32", tier="mma").launches == 2


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [*WGMMA_TILES[::4], *MMA_TILES[::4]], ids=str)
def test_a_gate_with_other_tiles(device, use_tile, tile):
    use_tile(tile)
    tier = "mma" if tile in MMA_TILES else None
    check(*gated(300, width=512, hidden=320), device, TOLERANCE, precision="tf32", tier=tier)


@pytest.mark.slow
def test_a_width_that_no_vector_divides_keeps_two_products(device, tensor_cores):
    assert check(*gated(20, hidden=33), device, TOLERANCE, precision="tf32").launches == 2


@pytest.mark.parametrize("spelling", ROTARY_SPELLINGS)
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_rotary_embedding_has_no_launch(spelling, is_packed):
    model, feeds = turned(40, spelling, is_packed=is_packed)
    for dynamic in (), free_sizes(feeds):
        assert families(model, feeds, dynamic=dynamic) == ["wgmma", "attention", "wgmma"]


@pytest.mark.parametrize(
    "spelling",
    [x if x in ("rotate half", "complex") else pytest.param(x, marks=pytest.mark.slow) for x in ROTARY_SPELLINGS],
)
def test_a_rotary_embedding_gives_the_right_values(device, tensor_cores, spelling):
    model, feeds = turned(19, spelling, batch=1 if "operator" in spelling else 2)
    assert check(model, feeds, device, TOLERANCE, precision="tf32").launches == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        {"spelling": "operator", "size": 64, "turned_size": 32},
        {"spelling": "operator, interleaved", "size": 40, "turned_size": 16},
        {"size": 24, "is_packed": True},
        {"bits": 4},
        {"dtype": np.float32},
    ],
    ids=str,
)
def test_other_heads_and_types(device, hopper, form):
    require(device, form.get("dtype", np.float16))
    assert check(*turned(33, **form), device, TOLERANCE, precision="tf32").launches == 3


@pytest.mark.parametrize("head_norm", ["rms, spelled out", pytest.param("layer", marks=pytest.mark.slow)])
def test_a_norm_of_each_head_takes_the_rotary_embedding(device, tensor_cores, head_norm):
    assert check(*turned(19, head_norm=head_norm), device, TOLERANCE, precision="tf32").launches == 5


@pytest.mark.slow
def test_a_class_token_is_not_turned(device, tensor_cores):
    layers = Layers(18, batch=2)

    def turn(heads):
        layers.tokens = 17
        patches = layers.rotary(layers.slice(heads, 1, 18, axis=2), "stacked", 32)
        return layers.add("Concat", layers.slice(heads, 0, 1, axis=2), patches, axis=2)

    output = layers.attention("x", turn, counts=(2, 2, 2))
    layers.free.clear()
    assert check(*layers.model(output), device, TOLERANCE, precision="tf32").launches == 3
    source = plan_for(*layers.model(output), "sm_90a").launches[0].kernel.source
    (fetched,) = (line for line in source.splitlines() if "struct ElementValues" in line)
    assert fetched.count("item") == 4  # a sine and a cosine for each side, and no bias


def test_a_view_of_turned_columns_that_becomes_a_reduction(device, tensor_cores):
    layers = Layers(20)
    heads = layers.reshape(layers.slice(layers.linear("x", 64, 16), 8, 12), 1, 1, -1, 4)
    output = layers.linear(layers.rotary(heads, "complex", 4), 4, 24)
    check(*layers.model(output), device, TOLERANCE, precision="tf32")


@pytest.mark.slow
def test_keys_that_are_read_unturned_too_keep_their_values(device, tensor_cores):
    layers, unturned = Layers(19), []
    output = layers.attention("x", lambda heads: unturned.append(heads) or layers.rotary(heads, "rotate half", 32))
    check(*layers.model(output, unturned[1]), device, TOLERANCE, precision="tf32")


@pytest.mark.parametrize("bits", [None, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("build", "spelling"),
    [(gated, "two products"), (gated, "split"), (turned, "rotate half"), (turned, "two halves"), (turned, "operator")],
)
def test_prompt_and_decode_share_one_copy(build, spelling, bits):
    model, feeds = build(1, spelling, bits=bits)
    segments = [
        plan_for(model, build(rows, spelling, bits=bits)[1], "sm_90a", dynamic=dynamic)
        for rows, dynamic in ((9, ()), (3, free_sizes(feeds)), (200, free_sizes(feeds)), (200, ()))
    ]
    assert len({frozenset(x.key for x in segment.constants) for segment in segments}) == 1


@pytest.mark.slow
def test_one_session_turns_few_rows_and_many(device, tensor_cores):
    model = turned(1)[0]
    with onnxgpu.Session(model, device=device, dynamic=["tokens"]) as session:
        for rows in 20, 1, 5:
            check_session(session, model, turned(rows)[1], TOLERANCE)
