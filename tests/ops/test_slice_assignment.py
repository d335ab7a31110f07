"""ScatterND with evenly spaced indices, as PyTorch exports `x[1:] = y`. ONNX Runtime gives the right values."""

import numpy as np
import pytest

import onnxgpu
from onnxgpu.errors import IndexOutOfRangeError
from onnxgpu.ops import scatters
from onnxgpu.validation.reference import evaluate_with_onnxruntime
from tests.ops.lone_node import Fixed, agrees_with_onnxruntime, counting, ints, refuses
from tests.support.graphs import assert_same, model_of, node, random


@pytest.fixture
def tables(monkeypatch):
    """An entry for each scatter that looks its rows up."""
    made, last_writers = [], scatters._last_writers
    monkeypatch.setattr(scatters, "_last_writers", lambda *args: made.append(args) or last_writers(*args))
    return made


def grid(*axes, indexing="ij"):
    return np.stack(np.meshgrid(*map(ints, axes), indexing=indexing), axis=-1)


def assigns(device, indices):
    data = counting(90, 6, 5)
    updates = -counting(*indices.shape[:-1], *data.shape[indices.shape[-1] :])
    agrees_with_onnxruntime(device, "ScatterND", data, Fixed(indices), updates)


def check_with_onnxruntime(session, model, feeds, tolerance=None):
    assert_same(session.run(None, feeds)[0], evaluate_with_onnxruntime(model, feeds).outputs["y"], tolerance)


SLICES = {
    "tail": grid(range(1, 90)),
    "all": grid(range(90)),
    "stepped": grid(range(2, 90, 3)),
    "stepped, to the last": grid(range(1, 90, 4)),
    "one row": ints([7]),
    "box": grid(range(3, 80), range(1, 6, 2), [4]),
    "transposed box": grid(range(3, 80), range(2, 5), indexing="xy"),
}
NEAR_MISSES = {
    "uneven": grid([*range(1, 80), 81]),
    "falling": grid(range(89, 3, -1)),
    "negative": grid(range(-80, 0)),
    "across zero": grid(range(-2, 80)),
    "diagonal": ints([[i, i] for i in range(6)]),
    "two axes in one": np.arange(80).reshape(8, 10, 1),
}


@pytest.mark.parametrize("name", [*SLICES, *NEAR_MISSES])
def test_only_a_box_needs_no_table(device, tables, name):
    assigns(device, (SLICES | NEAR_MISSES)[name])
    assert bool(tables) == (name in NEAR_MISSES)


def test_the_last_of_equal_indices_wins(device):
    assigns(device, np.full((80, 1), 3))


def test_a_range_beyond_the_data_is_an_error(device):
    operands = counting(90, 2), Fixed(grid(range(11, 91))), counting(80, 2)
    refuses(device, "index 90 is out of range", "ScatterND", *operands, error=IndexOutOfRangeError)


def test_one_plan_assigns_to_a_range_of_any_length(device, tables):
    nodes = [
        node("Shape", "u", "shape", end=1),
        node("Squeeze", "shape", "count"),
        node("Add", "count two", "end"),
        node("Range", "two end one", "rows"),
        node("Unsqueeze", "rows last", "indices"),
        node("ScatterND", "x indices u", "y"),
    ]

    def feeds(count):
        return {"x": counting(40, 3), "u": -counting(count, 3)}

    constants = {"one": ints(1), "two": ints(2), "last": ints([-1])}
    model = model_of(nodes, feeds(5), constants, free={"u": ["n", 3]})
    with onnxgpu.Session(model, device=device, dynamic=["n"], plan_ahead=False) as session:
        for count in 5, 38, 9:
            check_with_onnxruntime(session, model, feeds(count))
        assert not tables and session.statistics.plans == 1
        with pytest.raises(IndexOutOfRangeError, match="index 40"):
            session.run(None, feeds(39))


def added_to_the_corner(x, term, y):
    """The nodes of `x[:, 1:, 1:] += term`, which writes the slice, and then copies it onto itself."""

    def corner(source):
        return [
            node("Slice", f"{source} one far one", f"{source}.rows"),
            node("Slice", f"{source}.rows one far two", f"{source}.corner"),
        ]

    def written(base, indices, values, result, order):
        return [
            node("Transpose", base, f"{result}.base", perm=order),
            node("Transpose", values, f"{result}.values", perm=order),
            node("ScatterND", f"{result}.base {indices} {result}.values", f"{result}.moved"),
            node("Transpose", f"{result}.moved", result, perm=order),
        ]

    def assigned(base, values, result):
        inner = written(f"{base}.rows", "keys", values, f"{result}.inner", [2, 1, 0])
        return [*inner, *written(base, "queries", f"{result}.inner", result, [1, 0, 2])]

    first = [*corner(x), node("Add", f"{x}.corner {term}", "sum"), *assigned(x, "sum", "once")]
    return [*first, *corner("once"), *assigned("once", "once.corner", y)]


def attention_with_a_class_token(queries, keys, dtype=np.float16):
    """Attention whose bias leaves out the first query and key, as in MViT."""
    shapes = {"q": (2, queries, 16), "k": (2, 16, keys), "v": (2, keys, 16), "bias": (2, queries - 1, keys - 1)}
    feeds = {name: random(*shape, dtype=dtype, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    feeds["q"] /= 4  # the root of the head's size
    nodes = [
        node("MatMul", "q k", "scores"),
        *added_to_the_corner("scores", "bias", "biased"),
        node("Softmax", "biased", "weights"),
        node("MatMul", "weights v", "y"),
    ]
    constants = {"one": ints([1]), "two": ints([2]), "far": ints([1 << 40])}
    return model_of(nodes, feeds, constants | {"queries": grid(range(1, queries)), "keys": grid(range(1, keys))}), feeds


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(("queries", "keys"), [(9, 17), (70, 99), (33, 270)])
def test_a_bias_on_a_slice_of_the_scores_is_fused_into_attention(device, queries, keys):
    model, feeds = attention_with_a_class_token(queries, keys)
    with onnxgpu.Session(model, device=device) as session:
        check_with_onnxruntime(session, model, feeds, 6e-3)
        assert session.statistics.launches <= 2  # keys with an odd stride may be copied
