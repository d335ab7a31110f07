"""Fused attention in exporters' spellings, with and without tensor cores, which the host device emulates."""

import functools

import ml_dtypes
import numpy as np
import pytest

import onnxgpu
from tests.support.graphs import check, check_session, model_of, node, random
from tests.support.tiles import ATTENTION_TILES


@pytest.fixture(autouse=True, params=["tensor cores", "portable"])
def either_kind_of_back_end(request, monkeypatch):
    if request.param == "tensor cores":
        request.getfixturevalue("tensor_cores")
    else:
        monkeypatch.setattr(onnxgpu, "Session", functools.partial(onnxgpu.Session, tier="portable"))
    return request.param


def heads(batch, count, queries, keys, size, dtype, value_size=None):
    return {
        "q": random(batch, count, queries, size, dtype=dtype),
        "k": random(batch, count, keys, size, dtype=dtype, seed=1),
        "v": random(batch, count, keys, value_size or size, dtype=dtype, seed=2),
    }


def masked_attention(feeds, cleans_nan=False, outputs="y", free=None):
    nodes = [
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        node("Mul", "q scale", "qs"),
        node("Mul", "kt scale", "ks"),
        node("MatMul", "qs ks", "s"),
        node("Add", "s mask", "masked"),
        node("Softmax", "masked", "p"),
        *(
            [node("IsNaN", "p", "bad"), node("Where", "bad zero p", "w")]
            if cleans_nan
            else [node("Identity", "p", "w")]
        ),
        node("MatMul", "w v", "o"),
        node("Transpose", "o", "y", perm=[0, 2, 1, 3]),
    ]
    dtype = feeds["q"].dtype
    constants = {"scale": np.array(feeds["q"].shape[-1] ** -0.25, dtype), "zero": np.array(0, dtype)}
    return model_of(nodes, feeds, constants, outputs, free=free)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (np.float16, (2, 2, 70, 133, 40, 24)),
        (np.float32, (1, 2, 20, 66, 32, 32)),
        pytest.param(np.float16, (1, 2, 1, 1000, 256, 256), marks=pytest.mark.gpu),
        pytest.param(np.float32, (1, 2, 77, 77, 256, 256), marks=pytest.mark.gpu),
        pytest.param(np.float16, (8, 12, 300, 300, 128, 128), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_is_one_launch(device, dtype, sizes, either_kind_of_back_end):
    feeds = heads(*sizes[:5], dtype, sizes[5]) | {"mask": random(sizes[0], 1, *sizes[2:4], dtype=dtype)}
    stays_reductions = either_kind_of_back_end == "portable" and sizes[2] == 1  # which fill a GPU better
    launches = 4 if stays_reductions else 2 if sizes[2] == 1 else 1  # one query's many keys are split, and merged
    launches += 2 * (sizes[2] > 1 and sizes[3] > 256)  # which find the keys that the mask hides
    launches += sizes[:4] == (8, 12, 300, 300)  # so many scores repay a copy of the mask in rows of whole vectors
    assert check(masked_attention(feeds), feeds, device, 6e-3, precision="tf32").launches == launches


@pytest.mark.gpu
@pytest.mark.parametrize("tile", ATTENTION_TILES, ids=str)
@pytest.mark.parametrize("either_kind_of_back_end", ["tensor cores"], indirect=True)
def test_every_tile(device, use_tile, tile):
    use_tile(tile)
    feeds = heads(2, 3, 197, 197, 64, np.float16) | {"mask": random(2, 1, 1, 197, dtype=np.float16)}
    check(masked_attention(feeds), feeds, device, 6e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("size", "value_size"), [(16, 16), (20, 20), (40, 24), (72, 200), (96, 96), (256, 256)])
def test_every_head_size_under_a_causal_mask(device, dtype, size, value_size):
    lowest = ml_dtypes.finfo(dtype).min
    feeds = heads(2, 3, 200, 200, size, dtype, value_size) | {
        "mask": np.triu(np.full((200, 200), lowest), 1).astype(dtype)
    }
    check(masked_attention(feeds), feeds, device, 6e-3 if dtype is np.float16 else 5e-2)


@pytest.mark.gpu
def test_scores_may_keep_rising_and_a_hidden_nan_still_spreads(device):
    feeds = heads(1, 2, 70, 640, 64, np.float16) | {"mask": np.arange(640, dtype=np.float16) / 32}
    feeds["mask"][320:448] = -np.inf
    feeds["v"][0, 1, 400, 5] = np.nan
    with onnxgpu.Session(model := masked_attention(feeds), device=device) as session:
        (y,) = check_session(session, model, feeds, 2e-2)  # scores near 20 are coarse in the reference's float16
    assert np.isnan(y[0, :, 1, 5]).all() and np.isnan(y).sum() == 70


@pytest.mark.parametrize("queries", [8, pytest.param(40, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("cleans_nan", [False, True])
def test_masked_rows_are_as_the_model_says(device, cleans_nan, queries):
    feeds = heads(1, 1, queries, 72, 16, np.float16) | {"mask": np.zeros((queries, 72), np.float16)}
    feeds["mask"][0] = -np.inf
    feeds["mask"][1, :70] = -np.inf  # a whole tile of keys is masked before any that is not
    feeds["mask"][2, 3] = np.nan
    model = masked_attention(feeds, cleans_nan)
    with onnxgpu.Session(model, device=device) as session:
        (y,) = check_session(session, model, feeds, 6e-3)
        assert session.statistics.launches == 1
    assert (y[0, [0, 2]] == 0).all() if cleans_nan else np.isnan(y[0, [0, 2]]).all()


@pytest.mark.parametrize("size", [3e5, 3e-6])
def test_an_operand_that_only_its_scale_brings_into_range_is_scaled_before_it_is_rounded(device, size):
    feeds = {"raw": random(1, 20, 16, scale=size), "k": random(1, 16, 20, scale=4), "v": random(1, 20, 16)}
    nodes = [
        node("Mul", "raw scale", "q"),
        node("MatMul", "q k", "s"),
        node("Softmax", "s", "p"),
        node("MatMul", "p v", "y"),
    ]
    check(model_of(nodes, feeds, {"scale": np.float32(0.5 / size)}), feeds, device, 6e-3, precision="fp16")


def test_weights_that_are_an_output_are_still_computed(device):
    feeds = heads(1, 2, 16, 16, 16, np.float16) | {"mask": random(16, 16, dtype=np.float16)}
    assert check(masked_attention(feeds, outputs="y p"), feeds, device, 6e-3).launches > 1


def test_softmax_over_the_queries_is_not_attention(device):
    feeds = {name: random(2, 16, 16, dtype=np.float16, seed=i, scale=0.5) for i, name in enumerate("qkv")}
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p", axis=1), node("MatMul", "p v", "y")]
    check(model_of(nodes, feeds), feeds, device, 6e-3)


def test_any_length_runs_in_one_plan(device, hopper):
    free = {"q": [1, 2, "m", 16], "k": [1, 2, "n", 16], "v": [1, 2, "n", 16], "mask": ["n"]}
    cases = [heads(1, 2, m, n, 16, np.float16) | {"mask": random(n, dtype=np.float16)} for m, n in ((17, 19), (25, 67))]
    model = masked_attention(cases[0], free=free)
    with onnxgpu.Session(model, device=device, dynamic=["m", "n"]) as session:
        for feeds in cases:
            check_session(session, model, feeds, 6e-3)
        assert (session.statistics.plans, session.statistics.launches) == (1, 1)


def test_projections_merge_and_grouped_keys_are_read_in_place(device):
    feeds = {"x": random(2, 19, 32, dtype=np.float16)}
    constants = {"split": np.array([2, 19, -1, 16]), "group": np.array([2, 2, 2, 19, 16]), "axis": np.array([2])}
    constants |= {"all": np.array([2, 4, 19, 16]), "merged": np.array([2, 19, 64]), "root": np.float16(4)}
    nodes = []
    for seed, (name, width) in enumerate({"q": 64, "k": 32, "v": 32}.items()):
        constants[f"w{name}"] = random(32, width, dtype=np.float16, seed=seed, scale=0.2)
        constants[f"b{name}"] = random(width, dtype=np.float16, seed=seed)
        nodes += [
            node("MatMul", f"x w{name}", f"{name}0"),
            node("Identity", "k0", "k1") if name == "k" else node("Add", f"b{name} {name}0", f"{name}1"),
            node("Reshape", f"{name}1 split", f"{name}2"),
            node("Transpose", f"{name}2", f"{name}3", perm=[0, 2, 1, 3]),
        ]
    for name in "kv":
        nodes += [node("Unsqueeze", f"{name}3 axis", f"{name}4"), node("Expand", f"{name}4 group", f"{name}5")]
        nodes.append(node("Reshape", f"{name}5 all", name))
    nodes += [node("Transpose", "k", "kt", perm=[0, 1, 3, 2]), node("MatMul", "q3 kt", "s"), node("Div", "s root", "d")]
    nodes += [node("Cast", "d", "wide", to=1), node("Softmax", "wide", "p"), node("Cast", "p", "w", to=10)]
    nodes += [
        node("MatMul", "w v", "o"),
        node("Transpose", "o", "t", perm=[0, 2, 1, 3]),
        node("Reshape", "t merged", "y"),
    ]
    assert check(model_of(nodes, feeds, constants), feeds, device, 1e-2).launches == 2
