"""Steps that combine elements along axes."""

import numpy as np

from tests.fuzz.builder import require
from tests.fuzz.steps.common import least, step, window_for


@step("reduction", 4)
def reduce(b):
    x = b.pick("fi", range(1, 6))
    rank = len(b.shape(x))
    of_floats = ["ReduceMean", "ReduceMean", "ReduceL2", "ReduceLogSumExp"]
    op_type = b.random.choice(["ReduceSum", "ReduceMax", "ReduceMin"] + of_floats * (b.dtype(x).kind == "f"))
    axes = [-1] if b.chance(0.4) else b.random.sample(range(rank), b.random.randint(1, rank))
    keeps = b.chance(0.6)
    y = b.add(op_type, x, b.constant(axes), keepdims=int(keeps))
    if b.chance(0.6 if keeps else 0.2):
        b.add(b.random.choice(["Sub", "Mul"]), x, y)


@step("reduction", 2)
def normalise(b):
    x = b.pick("f", range(1, 6))
    axis = -1 if b.chance(0.5) else b.axis(x)
    if b.chance(0.5):
        b.add(b.random.choice(["Softmax", "LogSoftmax"]), x, axis=axis)
    else:
        b.add("LayerNormalization", x, *(b.fresh(b.shape(x)[axis:]) for _ in range(2)), axis=axis, epsilon=0.01)


@step("reduction")
def arg_max(b):
    x = b.pick("f", range(1, 6), where=b.exact.__contains__)
    b.add(b.random.choice(["ArgMax", "ArgMin"]), x, axis=b.axis(x), keepdims=b.random.randint(0, 1))


@step("reduction")
def scan_or_scatter(b):
    x = b.pick("fi", range(1, 6))
    axis = b.axis(x)
    if b.chance(0.5):
        b.add("CumSum", x, b.constant(axis), exclusive=b.random.randint(0, 1), reverse=b.random.randint(0, 1))
    else:
        indices = b.fresh(b.shape(x), np.int64, between=(0, least(b.shape(x)[axis]) - 1))
        updates = b.pick("fi", where=lambda name: (b.shape(name), b.dtype(name)) == (b.shape(x), b.dtype(x)))
        b.add("ScatterElements", x, indices, updates, axis=axis, reduction=b.random.choice(["add", "max"]))


@step("reduction", 2)
def pool(b):
    x = b.pick("f", range(3, 6))
    op_type = b.random.choice(["MaxPool", "AveragePool", "GlobalAveragePool"])
    b.add(op_type, x, **({} if op_type.startswith("Global") else window_for(b, x)))


@step("reduction")
def normalise_groups(b):
    x = b.pick("f", range(3, 6))
    shape = b.shape(x)
    require(isinstance(shape[1], int))
    groups = b.random.choice([size for size in (1, 2, 3, 4, 8, shape[1]) if shape[1] % size == 0])
    grouped = x if groups == shape[1] else b.add("Reshape", x, b.constant([0, groups, -1]))
    y = b.add("InstanceNormalization", grouped, b.fresh([groups]), b.fresh([groups]), epsilon=0.01)
    if grouped != x:
        b.add("Reshape", y, b.sizes(shape))


@step("reduction")
def spelled_out_norm(b):
    x = b.pick("f", range(1, 6))
    axes = b.constant([-1 if b.chance(0.6) else b.axis(x)])
    centred = b.add("Sub", x, b.add("ReduceMean", x, axes)) if b.chance(0.5) else x
    variance = b.add("ReduceMean", b.add("Mul", centred, centred), axes)
    b.add("Div", centred, b.add("Sqrt", b.add("Add", variance, b.constant(0.125, b.dtype(x)))))


@step("reduction")
def top(b):
    x = b.pick("f", range(1, 6), where=b.exact.__contains__)
    axis = b.axis(x)
    count = b.constant([b.random.randint(1, min(20, least(b.shape(x)[axis])))])
    b.add("TopK", x, count, axis=axis, largest=b.random.randint(0, 1), outputs=2)


@step("reduction")
def stacked_terms(b):
    """A reduction across the parts of a Concat, which mostly takes a term from each part in turn."""
    x = b.pick("f", range(1, 5))
    axis = b.random.randrange(len(b.shape(x)))
    parts = [b.add(name, x, is_pooled=False) for name in b.random.sample(["Tanh", "Abs", "Sigmoid", "Neg"], 3)]
    stack = b.add("Concat", *parts, axis=axis, is_pooled=False)
    axes = b.constant([axis if b.chance(0.8) else -1], np.int64)
    b.add(b.random.choice(["ReduceSum", "ReduceMax", "ReduceMean"]), stack, axes, keepdims=b.random.randint(0, 1))
