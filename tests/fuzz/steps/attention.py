"""Attention in many spellings, and near misses that must not be taken for it."""

import numpy as np

from tests.fuzz.builder import require
from tests.fuzz.steps.common import broadcastable, least, partner, step
from tests.fuzz.steps.products import columns_for, epilogue


@step("attention")
def attention_over_old_values(b):
    query = b.pick("f", range(2, 6))
    shape = b.shape(query)
    key, value = (b.pick("f", where=lambda name: b.shape(name) == shape) for _ in range(2))
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    scores = b.add("MatMul", query, b.add("Transpose", key, perm=order))
    scores = b.add("Mul", scores, b.constant(0.125, b.float))
    if b.chance(0.5):
        scores = b.add("Add", scores, partner(b, scores))
    b.add("MatMul", b.add("Softmax", scores, axis=-1), value)


@step("attention", 4)
def attention_layer(b):
    x = b.pick("f", [3])
    heads, size = b.random.choice([1, 2, 2, 3, 4]), b.random.choice([4, 8, 8, 12, 16, 20, 32, 64])
    key_heads = b.random.choice([heads, heads, 1])
    query, key, value = _projections(b, x, [heads, key_heads, key_heads], size)
    if b.chance(0.35):
        query, key = _rotated(b, query), _rotated(b, key)
    if b.chance(0.35):
        length = b.some_free_size([0, 1, 7, 15, 16, 33, 64]) if b.free_size and b.chance(0.7) else b.size()
        past = [*b.shape(key)[:2], length, size]
        key, value = (b.add("Concat", b.fresh(past, is_weight=False), each, axis=2) for each in (key, value))
    if key_heads != heads and b.chance(0.7):
        key, value = (_inner(b, "Tile", each, b.constant([1, heads, 1, 1])) for each in (key, value))
    mixed = b.add("MatMul", _weights(b, _masked(b, _scores(b, query, key))), value)
    if b.chance(0.8):
        b.add("Reshape", b.add("Transpose", mixed, perm=[0, 2, 1, 3]), b.constant([0, 0, -1]))
    epilogue(b)


@step("product", 2)
def gated_product(b):
    x = b.pick("f", range(2, 5))
    width = columns_for(b, x, 2)
    if b.chance(0.5):
        halves = [_linear(b, x, width) for _ in range(2)]
    else:
        halves = b.add("Split", _linear(b, x, 2 * width), axis=-1, num_outputs=2, outputs=2, is_pooled=b.chance(0.1))
    gate, up = b.random.sample(halves, 2)
    gate = _inner(b, b.random.choice(["Sigmoid", "Tanh", "Relu"]), gate)
    result = b.add(b.random.choice(["Mul", "Mul", "Sub"]), gate, up)
    if b.chance(0.2):  # as large as the product again
        b.add("Concat", result, _inner(b, "Sub", result, up), axis=b.axis(result))
    epilogue(b)


@step("attention")
def long_attention(b):
    """Enough queries for wgmma, and keys for several steps and for a key range."""
    heads, size = b.random.choice([1, 4]), b.random.choice([8, 8, 10, 24])
    queries, lengths = b.random.choice([33, 49, 70, 140]), (49, 64, 132, 192, 264, 301)
    keys = b.some_free_size(lengths) if b.free_size and b.chance(0.5) else b.random.choice(lengths)
    query, key, value = (b.fresh([1, heads, n, size], is_weight=False) for n in (queries, keys, keys))
    scores = _scores(b, query, key)
    if isinstance(keys, int) and b.chance(0.7):
        scores = b.add("Add", scores, _by_distance(b, heads, queries, keys), is_pooled=False)
    b.add("MatMul", _weights(b, _masked(b, scores)), value)
    epilogue(b)


def _by_distance(b, heads, queries, keys):
    """A window, or a bias that repeats, or is gathered from a table or from activations."""
    distances = np.arange(keys) - np.arange(queries)[:, None]
    near, offset = b.random.choice([9, 70, 200]), b.random.randint(0, keys - queries) if keys > queries else 0
    match b.random.choice(["window", "table", "activations", *["columns"] * 3 * (keys % 16 == 0)]):
        case "columns":
            return _inner(b, "Tile", b.fresh([heads, queries, 16], is_weight=False), b.constant([1, 1, keys // 16]))
        case "window":
            return b.constant(np.where(abs(distances - offset) < near + max(queries - keys, 0), 0, -np.inf), b.float)
        case "table":
            rows = _inner(b, "Gather", b.fresh([17, heads]), b.constant(distances.clip(-8, 8)))
            return _inner(b, "Transpose", rows, perm=[2, 0, 1])
    indices = b.constant(np.broadcast_to(distances.clip(-8, 8), (heads, queries, keys)))
    return _inner(b, "GatherElements", b.fresh([heads, queries, 17], is_weight=False), indices, axis=2)


@step("product", 2)
def norm_between_products(b):
    first = b.pick("f", range(2, 5))
    width = b.random.choice([64, 64, 96, 160])
    require(max(values[first].size for values in b.runs) * width <= b.most_terms)
    x, gain = _linear(b, first, width), b.fresh([width], between=(b.random.choice([-2, 0.5]), 2), is_weight=True)
    if b.chance(0.5):
        normed = _inner(b, "LayerNormalization", x, gain, *(b.fresh([width]) for _ in range(b.chance(0.7))))
    else:
        mean = _inner(b, "ReduceMean", _inner(b, "Mul", x, x), b.constant([-1]))
        root = _inner(b, "Sqrt", _inner(b, "Add", mean, b.constant(0.01, b.dtype(x))))
        normed = _inner(b, "Mul", _inner(b, "Div", x, root), gain)
    columns = b.random.choice([width, width, 40, 56, 80])  # these end within a band
    b.add("Add", b.random.choice([x, normed] * (columns == width) + [b.fresh([columns])]), _linear(b, normed, columns))
    epilogue(b)


@step("product")
def conditioned_layers(b):
    """Small perceptrons of one input, which each scale or shift a product of many rows."""
    samples = b.some_free_size((1, 2, 3)) if b.free_size and b.chance(0.5) else b.random.choice([1, 2, 5])
    x, condition = _linear(b, b.fresh([260, samples, 8], is_weight=False), 64), b.fresh([samples, 24], is_weight=False)
    labels = b.fresh([samples], np.int64, between=(-5, 4), is_weight=False)
    depth, has_bias, has_table = b.random.randint(1, 2), b.chance(0.7), b.chance(0.5)
    for _ in range(b.random.randint(3, 4)):
        y = condition
        for _ in range(depth):
            y = _inner(b, "MatMul", y, b.fresh([b.shape(y)[-1], 64], scale=0.125, is_weight=True))
            y = _inner(b, "Add", y, b.fresh([64], is_weight=True)) if has_bias and b.chance(0.9) else y
            y = _inner(b, "Add", y, _inner(b, "Gather", b.fresh([5, 64], is_weight=True), labels)) if has_table else y
            y = _inner(b, "Mul", y, _inner(b, "Sigmoid", y))
        x = b.add(b.random.choice(["Add", "Add", "Mul"]), x, y)


@step("attention")
def joint_attention(b):
    """Two sequences with projections of their own, whose queries, keys and values are joined for attention alone."""
    x, heads, size = b.pick("f", [3]), b.random.choice([1, 2]), b.random.choice([8, 12, 16])
    other = b.fresh([b.shape(x)[0], b.size(40), 16], is_weight=False)
    parts = zip(*(_projections(b, each, [heads] * 3, size) for each in (x, other)), strict=True)
    query, key, value = (_inner(b, "Concat", *pair, axis=2) for pair in parts)
    mixed = _inner(b, "Transpose", b.add("MatMul", _weights(b, _scores(b, query, key)), value), perm=[0, 2, 1, 3])
    mixed, last = _inner(b, "Reshape", mixed, b.constant([0, 0, -1])), b.shape(other)[1]
    for bounds in (0, -last), (-last, 1 << 40):
        part = _inner(b, "Slice", mixed, *(b.constant([at]) for at in (*bounds, 1)))
        b.add("Tanh", _linear(b, part, b.random.choice([16, 64])))


def _inner(b, op_type, *inputs, **attributes):
    """Seldom read again, since that prevents the fusion."""
    return b.add(op_type, *inputs, is_pooled=b.chance(0.08), **attributes)


def _linear(b, x, columns):
    depth = b.shape(x)[-1]
    y = _inner(b, "MatMul", x, b.fresh([depth, columns], scale=least(depth) ** -0.5, is_weight=b.chance(0.95)))
    if b.chance(0.4):
        return y
    operands = [y, b.fresh(b.random.choice([[columns]] * 4 + [[], [b.shape(x)[1], 1]]), is_weight=b.chance(0.9))]
    return _inner(b, "Add", *b.random.sample(operands, 2))


def _projections(b, x, head_counts, size):
    widths = [count * size for count in head_counts]
    if b.chance(0.3):
        parts = b.add("Split", _linear(b, x, sum(widths)), b.constant(widths), axis=2, outputs=3, is_pooled=False)
    else:
        other = x if b.chance(0.75) else b.pick("f", [3], where=lambda name: b.shape(name)[0] == b.shape(x)[0])
        parts = [_linear(b, source, width) for source, width in zip((x, other, other), widths, strict=True)]
    split = [_inner(b, "Reshape", part, b.constant([0, 0, -1, size])) for part in parts]
    return [_inner(b, "Transpose", part, perm=[0, 2, 1, 3]) for part in split]


def _rotated(b, x):
    if b.chance(0.3):  # neighbours, as complex numbers
        *heads, size = b.shape(x)
        pairs = _inner(b, "Reshape", x, b.constant([0, 0, 0, -1, 2]))
        real, imaginary = b.add("Split", pairs, axis=-1, num_outputs=2, outputs=2, is_pooled=False)
        cos, sin = (b.fresh([heads[2], size // 2, 1], scale=0.5) for _ in range(2))
        first = _inner(b, "Sub", _inner(b, "Mul", real, cos), _inner(b, "Mul", imaginary, sin))
        second = _inner(b, "Add", _inner(b, "Mul", real, sin), _inner(b, "Mul", imaginary, cos))
        return _inner(b, "Reshape", _inner(b, "Concat", first, second, axis=-1), b.constant([0, 0, 0, -1]))
    low, high = b.add("Split", x, axis=-1, num_outputs=2, outputs=2, is_pooled=False)
    turned = _inner(b, "Concat", _inner(b, "Neg", high), low, axis=-1)
    return _inner(b, "Add", *(_inner(b, "Mul", each, b.fresh(b.shape(x)[2:], scale=0.5)) for each in (x, turned)))


def _scores(b, query, key):
    def scaled(x, factor):
        op_type, operand = b.random.choice([("Mul", factor), ("Div", 1 / factor)])
        return _inner(b, op_type, x, b.constant(operand, b.float))

    factor, key = b.shape(query)[-1] ** -0.5 / 2, _inner(b, "Transpose", key, perm=[0, 1, 3, 2])
    match b.random.choice(["query", "both", "scores", "capped"]):
        case "query":
            return _inner(b, "MatMul", scaled(query, b.random.choice([factor, -factor])), key)
        case "both":
            return _inner(b, "MatMul", scaled(query, factor**0.5), scaled(key, factor**0.5))
        case "scores":
            return scaled(_inner(b, "MatMul", query, key), factor)
    return scaled(_inner(b, "Tanh", scaled(_inner(b, "MatMul", query, key), factor / 4)), 4)


def _biased_after_the_first(b, scores, axis):
    """`scores[1:] += bias` along an axis, as PyTorch exports it."""
    shape, one = b.shape(scores), b.constant([1])
    require(least(shape[axis]) > 1)
    order = [axis, *range(1, axis), 0, *range(axis + 1, len(shape))]
    rest = _inner(b, "Slice", scores, one, b.constant([1 << 40]), b.constant([axis]))
    rest = _inner(b, "Add", rest, b.fresh(broadcastable(b, b.shape(rest))))
    end = b.add("Squeeze", b.sizes([shape[axis]]), is_pooled=False)
    rows = b.add("Range", b.constant(1), end, b.constant(1), is_pooled=False)
    data, updates = (_inner(b, "Transpose", x, perm=order) for x in (scores, rest))
    written = _inner(b, "ScatterND", data, b.add("Unsqueeze", rows, one, is_pooled=False), updates)
    return _inner(b, "Transpose", written, perm=order)


def _masked(b, scores):
    shape = b.shape(scores)
    match b.random.choice(["none", "bias", "bias", "padding", "causal", "slice"]):
        case "slice":
            return _biased_after_the_first(b, scores, len(shape) - b.random.randint(1, 2))
        case "bias":
            return _inner(b, "Add", scores, b.fresh(broadcastable(b, shape)))
        case "padding":
            allowed, low = b.fresh(broadcastable(b, shape), np.bool_), -100
        case "causal":
            ones = b.add("Expand", b.constant(True, np.bool_), b.sizes(shape[2:]), is_pooled=False)
            allowed, low = b.add("Trilu", ones, b.constant(b.random.randint(0, 9)), upper=0, is_pooled=False), -np.inf
        case _:
            return scores
    return b.add("Where", allowed, scores, b.constant(low, b.float), is_pooled=False)


def _weights(b, scores):
    def axis():
        return -1 if b.chance(0.93) else -2

    if b.chance(0.3):
        top = _inner(b, "ReduceMax", scores, b.constant([-1]))
        powers = _inner(b, "Exp", b.add("Sub", scores, top, is_pooled=False))
        return _inner(b, "Div", powers, _inner(b, "ReduceSum", powers, b.constant([axis()])))
    weights = _inner(b, "Softmax", scores, axis=axis())
    if b.chance(0.2):
        return _inner(b, "Where", _inner(b, "IsNaN", weights), b.constant(0, b.float), weights)
    return weights if b.chance(0.93) else _inner(b, "Mul", weights, b.fresh(broadcastable(b, b.shape(weights))))
