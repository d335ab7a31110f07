import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxgpu.validation.reference import evaluate_with_onnxruntime
from tests.ops.lone_node import Fixed, agrees, either, ints, plans_for_sizes, refuses, run
from tests.support.graphs import check, model_of, node, random
from tests.support.plans import plan_for

NAN, INF = np.nan, np.inf
NAMES = [
    f"Reduce{name}" for name in ("Sum", "Prod", "Max", "Min", "Mean", "SumSquare", "L1", "L2", "LogSum", "LogSumExp")
]


def random_shape(rng):
    return [int(size) for size in rng.choice([1, 2, 3, 5, 33], rng.integers(1, 5), p=[0.2, 0.25, 0.25, 0.2, 0.1])]


@pytest.mark.parametrize("seed", range(20))
def test_random_reductions_agree_with_onnxruntime(device, seed):
    rng, name = np.random.default_rng(seed), NAMES[seed % len(NAMES)]
    shape, opset = random_shape(rng), (11, 18)[seed // len(NAMES)]
    x = rng.uniform(0.9 if name in ("ReduceLogSum", "ReduceProd") else -1, 1.1, shape).astype(np.float32)
    axes = rng.permutation(len(shape))[: rng.integers(0, len(shape) + 1)]
    axes = axes - len(shape) * rng.integers(2, size=len(axes))
    attributes, operands = {"keepdims": int(rng.integers(2))}, [either(rng, x)]
    if opset >= 18:
        operands.append(either(rng, ints(axes)))
    elif len(axes):
        attributes["axes"] = axes.tolist()
    agrees(device, name, *operands, oracle=evaluate_with_onnxruntime, opset=opset, **attributes)


@pytest.mark.parametrize("seed", range(4))
def test_random_positions_agree_with_onnxruntime(device, seed):
    rng = np.random.default_rng(seed)
    shape, dtype = random_shape(rng), (np.float32, np.int32, np.uint8, np.float64)[seed]
    agrees(
        device,
        ("ArgMax", "ArgMin")[seed % 2],
        either(rng, rng.integers(0, 3, shape).astype(dtype)),
        oracle=evaluate_with_onnxruntime,
        axis=int(rng.integers(-len(shape), len(shape))),
        keepdims=int(rng.integers(2)),
        select_last_index=int(rng.integers(2)),
    )


def all_of(names, x, axes, **attributes):
    nodes = [node(name, "x axes", name, **attributes) for name in names]
    return model_of(nodes, {"x": x}, {"axes": ints(axes)}, " ".join(names)), {"x": x}


def test_nan_and_infinity_propagate(device):
    x = np.float32([[1, NAN, 2], [-INF, -INF, -INF], [INF, 1, 2], [INF, -INF, 0], [1000, 999, -1000]])
    check(*all_of(NAMES, x, [1]), device)


@pytest.mark.parametrize(("shape", "axes"), [((2, 0), [1]), ((2, 0), [0]), ((), [])])
def test_empty_tensors_and_scalars(device, shape, axes):
    check(*all_of(NAMES, np.full(shape, 3, np.float32), axes), device)


def test_no_axes_leave_only_the_elementwise_steps(device):
    check(*all_of(NAMES, random(3, 4), [], noop_with_empty_axes=1), device)


@pytest.mark.parametrize("dtype", [np.int32, np.uint64])
def test_integers_are_exact(device, dtype):
    x = np.iinfo(dtype).max // 64 - np.arange(80, dtype=dtype).reshape(2, 40) * 3
    check(*all_of(NAMES[:7], x, [1]), device)


def test_mean_of_integers_whose_sum_overflows(device):
    assert run(device, "ReduceMean", np.full(9, -(2**31) + 1, np.int32), keepdims=0) == -(2**31) + 1


@pytest.mark.parametrize("dtype", [np.bool_, np.int8])
def test_extremes_of_bytes(device, dtype):
    check(*all_of(["ReduceMax", "ReduceMin"], (random(5, 70) + 2).astype(np.int8).astype(dtype), [1]), device)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_accumulate_in_float32(device, dtype):
    check(*all_of(["ReduceSum", "ReduceMean", "ReduceL2"], np.full((4096, 2), [1, 300], dtype), [0]), device)


@pytest.mark.parametrize(("last", "want"), [(0, [1, 0, 0]), (1, [2, 3, 3])])
def test_the_position_of_nan_and_of_ties(device, last, want):
    x = np.float32([[INF, NAN, NAN, -INF], [-INF] * 4, [INF] * 4])
    assert run(device, ("ArgMax", "ArgMin")[last], x, axis=1, keepdims=0, select_last_index=last).tolist() == want


def test_position_in_a_row_that_is_split_into_chunks(device):
    x = np.zeros(100_001, np.float16)
    x[[70_000, 99_999]] = 1
    assert run(device, "ArgMax", x, keepdims=0) == 70_000


def test_one_plan_serves_any_size(device):
    free = {"x0": [3, "n"]}
    assert plans_for_sizes(device, "ReduceMean", lambda n: (random(3, n), Fixed(ints([1]))), [40, 50], free) == 1
    assert plans_for_sizes(device, "ArgMin", lambda n: (random(3, n),), [40, 50], free, axis=1) == 1


def test_wrong_nodes_are_refused(device):
    refuses(device, "out of range", "ReduceSum", random(2), ints([1]))
    refuses(device, "has the type float32", "ReduceSum", random(2), np.float32([0]))
    refuses(device, "has the type bool", "ReduceSum", np.ones(2, bool))
    refuses(device, "no element", "ArgMax", random(0, 2))
    refuses(device, "out of range", "ArgMax", random(2), axis=1)


@pytest.mark.parametrize("length", [0, 70])
def test_flags_in_int64_are_compared_in_32_bits(device, length):
    feeds = {"x": random(3, length) > np.float32([[-9], [0], [9]])}
    nodes = [node("Cast", "x", "flags", to=onnx.TensorProto.INT64)]
    nodes += [node("ReduceMax", "flags axes", "any"), node("ReduceMin", "flags axes", "all")]
    model = model_of(nodes, feeds, {"axes": [1]}, "any all")
    check(model, feeds, device)
    assert not any("int64 part0" in x.kernel.source for x in plan_for(model, feeds, "sm_90a").launches)
