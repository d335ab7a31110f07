"""Seeded random graphs. Each step adds one operator, or a few that the planner likes to fuse."""

import math

import numpy as np
from onnx import helper

from tests.fuzz.builder import Builder, Unfit, require
from tests.fuzz.samples import Sample

ANY = "fib"
STEPS = {"view": [], "map": [], "reduction": [], "product": [], "flow": []}


def step(family, weight=1):
    def register(function):
        STEPS[family] += [function] * weight
        return function

    return register


def generate(seed, most_steps=14):
    b = Builder(seed)
    shape = [b.size(most=b.random.choice([8, 8, 33, 130])) for _ in range(b.random.choice([1, 2, 2, 3, 3, 4, 4, 4]))]
    while math.prod(shape) > (400 if b.free_size else 6000):
        shape[shape.index(max(shape))] //= 2
    if b.free_size:
        shape[b.random.randrange(len(shape))] = b.free_size
    b.pool.append(b.fresh(shape, is_weight=False))

    # Each graph has its own mix, so that some are all views and others all products.
    weights = [b.random.choice(choices) for choices in ([1, 4, 12], [1, 3, 5], [0, 1, 3], [0, 1, 3], [0, 0, 1])]
    remaining = b.random.randint(3, most_steps)
    while remaining:
        (family,) = b.random.choices(list(STEPS), weights)
        try:
            b.random.choice(STEPS[family])(b)
        except Unfit:
            continue
        remaining -= 1

    read = {name for node in b.nodes for name in node.input}
    ends = [name for name in b.pool[1:] if name not in read][-3:]
    inner = [name for name in b.pool[1:] if b.chance(0.08)]
    precision = b.random.choice(["fp32", "fp32", "tf32", "fp16"])
    return Sample(tuple(b.nodes), tuple(dict.fromkeys(ends + inner)), b.constants, tuple(b.runs), precision)


def _least(size):
    return size if isinstance(size, int) else min(size)


def _broadcastable(b, shape):
    return [size if b.chance(0.6) else 1 for size in shape[b.random.choice([0, 0, b.random.randint(0, len(shape))]) :]]


def _partner(b, x):
    """A value of the same type that broadcasts with `x`: an old one if there is any, or else a new one."""
    shape = b.shape(x)

    def fits(name):
        pairs = zip(shape[::-1], b.shape(name)[::-1], strict=False)
        return b.dtype(name) == b.dtype(x) and all(p == q or 1 in (p, q) for p, q in pairs)

    others = [name for name in b.pool if name != x and fits(name)]
    return b.random.choice(others) if others and b.chance(0.6) else b.fresh(_broadcastable(b, shape), b.dtype(x))


@step("view", 3)
def transpose(b):
    x = b.pick(ANY, range(2, 6))
    rank = len(b.shape(x))
    b.add("Transpose", x, perm=b.random.sample(range(rank), rank))


@step("view", 4)
def reshape(b):
    x = b.pick(ANY)
    shape = b.shape(x)
    if b.chance(0.5):  # regroup a run of axes and keep the others
        start = b.random.randint(0, len(shape))
        end = b.random.randint(start, len(shape))
    else:
        start, end = 0, len(shape)
    rest, parts = math.prod(size for size in shape[start:end] if isinstance(size, int)), []
    for _ in range(b.random.randint(0, 2)):
        parts.append(b.random.choice([divisor for divisor in range(1, rest + 1) if rest % divisor == 0]))
        rest //= parts[-1]
    parts.append(rest if all(isinstance(size, int) for size in shape[start:end]) else -1)
    b.random.shuffle(parts)
    b.add("Reshape", x, b.sizes([*shape[:start], *parts, *shape[end:]]))


@step("view")
def change_rank(b):
    x = b.pick(ANY)
    shape = b.shape(x)
    if 1 in shape and b.chance(0.5):
        b.add("Squeeze", x, b.constant([shape.index(1)]))
    elif b.chance(0.5):
        b.add("Flatten", x, axis=b.random.randint(0, len(shape)))
    else:
        b.add("Unsqueeze", x, b.constant([b.random.randint(0, len(shape))]))


@step("view", 3)
def slice_(b):
    x = b.pick(ANY, range(1, 6))
    shape, rows = b.shape(x), []
    for axis in b.random.sample(range(len(shape)), b.random.randint(1, min(2, len(shape)))):
        size, stride = _least(shape[axis]), b.random.choice([1, 1, 1, 2, 3, -1, -2])
        start = b.random.choice([0, b.random.randint(-size, size // 2)])
        end = b.random.choice([1 << 40, b.random.randint(-size // 2, size + 2)])
        rows.append((start, end, axis, stride) if stride > 0 else (-1 - start % size, -end, axis, stride))
    b.add("Slice", x, *map(b.constant, zip(*rows, strict=True)))


@step("view", 2)
def concat(b):
    x = b.pick(ANY, range(1, 6))
    axis, parts = b.axis(x), [x]

    def without_axis(name):
        shape = b.shape(name)
        return len(shape), [size for at, size in enumerate(shape) if at != axis % len(b.shape(x))], b.dtype(name)

    for _ in range(b.random.randint(1, 3)):
        shape = b.shape(x)
        shape[axis] = b.size(17)
        old = [name for name in b.pool if without_axis(name) == without_axis(x)]
        parts.append(b.random.choice(old) if b.chance(0.7) else b.fresh(shape, b.dtype(x)))
    b.random.shuffle(parts)
    b.add("Concat", *parts, axis=axis)


@step("view")
def split(b):
    x = b.pick(ANY, range(1, 6))
    axis = b.axis(x, is_fixed=True)
    size = b.shape(x)[axis]
    require(size > 1)
    first = b.random.choice([size // 2, b.random.randint(1, size - 1)])
    b.add("Split", x, b.constant([first, size - first]), axis=axis, outputs=2)


@step("view", 2)
def pad(b):
    x = b.pick("fi", range(1, 6))
    mode = b.random.choice(["constant", "constant", "edge", "reflect", "wrap"])
    limits = [3 if mode in ("constant", "edge") else min(3, _least(size) - 1) for size in b.shape(x)]
    pads = [b.random.randint(0, limit) * b.chance(0.5) for limit in limits * 2]
    b.add("Pad", x, b.constant(pads), b.constant(b.random.choice([0, 0, 1, -2]), b.dtype(x)), mode=mode)


@step("view", 2)
def repeat(b):
    x = b.pick(ANY)
    shape = b.shape(x)
    if shape and b.chance(0.5):
        b.add("Tile", x, b.constant([b.random.choice([1, 1, 2, 3]) for _ in shape]))
    else:
        b.add("Expand", x, b.sizes([b.size(4) if size == 1 else size for size in [1] * b.chance(0.3) + shape]))


@step("view", 2)
def gather(b):
    x = b.pick(ANY, range(1, 6))
    axis = b.axis(x)
    size = _least(b.shape(x)[axis])
    if b.chance(0.3):
        computed = b.pick("i")
        indices = b.add("Mod", computed, b.constant(size, b.dtype(computed)))
    elif b.chance(0.3):
        shape = b.shape(x)
        shape[axis] = b.size(9)
        b.add("GatherElements", x, b.fresh(shape, np.int64, between=(-size, size - 1)), axis=axis)
        return
    else:
        indices = b.fresh([b.size(9) for _ in range(b.random.randint(0, 2))], np.int64, between=(-size, size - 1))
    b.add("Gather", x, indices, axis=axis)


@step("view")
def blocks_and_triangles(b):
    x = b.pick("f", range(2, 6))
    if len(b.shape(x)) == 4 and b.chance(0.7):
        b.add(b.random.choice(["DepthToSpace", "SpaceToDepth"]), x, blocksize=2)
    else:
        b.add("Trilu", x, b.constant(b.random.randint(-2, 2)), upper=b.random.randint(0, 1))


@step("map", 3)
def unary(b):
    b.add(b.random.choice(["Relu", "Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Exp", "Erf", "LeakyRelu"]), b.pick())


@step("map", 5)
def binary(b):
    x = b.pick("fi")
    operands = [x, _partner(b, x)]
    b.random.shuffle(operands)
    b.add(b.random.choice(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"]), *operands)


@step("map")
def divide(b):
    x = b.pick("fi")
    if b.dtype(x).kind == "f":
        b.add("Div", x, b.add("Sqrt", b.add("Add", b.add("Abs", _partner(b, x)), b.constant(1, b.dtype(x)))))
    else:
        op_type, attributes = b.random.choice([("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
        b.add(op_type, x, b.constant(b.random.choice([2, 3, 4, 7, -2, -3]), b.dtype(x)), **attributes)


@step("map")
def clip(b):
    x = b.pick("fi")
    b.add("Clip", x, b.constant(b.random.randint(-2, 0), b.dtype(x)), b.constant(b.random.randint(1, 3), b.dtype(x)))


@step("map", 2)
def select(b):
    x = b.pick("fi")
    if b.chance(0.5):
        known = b.pick("fi", where=lambda name: name in b.exact or b.dtype(name).kind == "i")
        comparison = b.random.choice(["Less", "GreaterOrEqual", "Equal"])
        condition = b.add(comparison, known, b.constant(b.random.randint(-1, 2), b.dtype(known)))
    else:
        condition = b.fresh(_broadcastable(b, b.shape(x)), np.bool_)
    b.add("Where", condition, x, _partner(b, x))


@step("map", 2)
def cast(b):
    x = b.pick(ANY)
    if b.dtype(x).kind == "f" and x not in b.exact:
        b.add("Cast", b.add("Cast", x, to=_code(np.float64), is_pooled=False), to=_code(b.float))
    else:
        b.add("Cast", x, to=_code(b.random.choice([b.float, b.float, np.int32, np.int64, np.bool_])))


@step("map")
def positions(b):
    x = b.pick("f", range(1, 6))
    length = b.add("Squeeze", b.sizes(b.shape(x)[-1:]), is_pooled=False)
    ramp = b.add("Range", b.constant(0), length, b.constant(1))
    shifted = b.add("Sub", ramp, b.constant(b.random.randint(0, 5)))
    folded = b.add(b.random.choice(["Div", "Mod"]), shifted, b.constant(b.random.choice([2, 3, -2])))
    b.add("Add", x, b.add("Cast", folded, to=_code(b.float)))


@step("map")
def batch_norm(b):
    x = b.pick("f", range(2, 6))
    channels = b.shape(x)[1:2]
    b.add("BatchNormalization", x, *(b.fresh(channels) for _ in range(3)), b.fresh(channels, between=(1, 2)))


@step("reduction", 4)
def reduce(b):
    x = b.pick("fi", range(1, 6))
    rank = len(b.shape(x))
    op_type = b.random.choice(["ReduceSum", "ReduceMax", "ReduceMin"] + ["ReduceMean"] * 2 * (b.dtype(x).kind == "f"))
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
        indices = b.fresh(b.shape(x), np.int64, between=(0, _least(b.shape(x)[axis]) - 1))
        updates = b.pick("fi", where=lambda name: (b.shape(name), b.dtype(name)) == (b.shape(x), b.dtype(x)))
        b.add("ScatterElements", x, indices, updates, axis=axis, reduction=b.random.choice(["add", "max"]))


def _window(b, x):
    kernel = [b.random.choice([1, 2, 3, 3]) for _ in b.shape(x)[2:]]
    pads = [b.random.randint(0, size - 1) for size in kernel * 2]
    dilations = [b.random.choice([1, 1, 1, 2]) for _ in kernel]
    for axis, size in enumerate(b.shape(x)[2:]):
        require(_least(size) >= (kernel[axis] - 1) * dilations[axis] + 1 - pads[axis] - pads[axis + len(kernel)])
        require(_least(size) >= dilations[axis])
    strides = [b.random.choice([1, 1, 2]) for _ in kernel]
    return {"kernel_shape": kernel, "pads": pads, "strides": strides, "dilations": dilations}


@step("reduction", 2)
def pool(b):
    x = b.pick("f", range(3, 6))
    op_type = b.random.choice(["MaxPool", "AveragePool", "GlobalAveragePool"])
    b.add(op_type, x, **({} if op_type.startswith("Global") else _window(b, x)))


def _epilogue(b):
    for _ in range(b.random.randint(0, 2)):
        b.random.choice([binary, binary, unary, batch_norm, transpose, reshape])(b)


@step("product", 3)
def convolution(b):
    x = b.pick("f", range(3, 6))
    channels, window = b.shape(x)[1], _window(b, x)
    require(isinstance(channels, int))
    groups = b.random.choice([1, 1, 1, channels, 2 - channels % 2])
    filters = groups * (b.size(2) if groups > 2 else b.random.choice([3, 8, 8, 12, 16, 33]))
    shape = [filters, channels // groups, *window["kernel_shape"]]
    weights = b.fresh(shape, scale=math.prod(shape[1:]) ** -0.5, is_weight=b.chance(0.85))
    b.add("Conv", x, weights, *([b.fresh([filters])] if b.chance(0.6) else []), group=groups, **window)
    _epilogue(b)


@step("product", 4)
def matrix_product(b):
    x = b.pick("f", range(1, 6))
    shape, other = b.shape(x), b.random.choice([1, 5, 8, 9, 16, 24, 64, 72])
    batch = _broadcastable(b, shape[:-2]) if b.chance(0.3) else []
    if len(shape) > 1 and b.chance(0.2):
        b.add("MatMul", b.fresh([*batch, other, shape[-2]], scale=_least(shape[-2]) ** -0.5), x)
    elif len(shape) == 2 and b.chance(0.5):
        weights = b.fresh([other, shape[-1]], scale=_least(shape[-1]) ** -0.5)
        b.add("Gemm", x, weights, b.fresh(_broadcastable(b, [shape[0], other])), transB=1, alpha=0.5, beta=2.0)
    else:
        b.add("MatMul", x, b.fresh([*batch, shape[-1], other], scale=_least(shape[-1]) ** -0.5))
    _epilogue(b)


@step("product", 2)
def attention(b):
    query = b.pick("f", range(2, 6))
    shape = b.shape(query)
    key, value = (b.pick("f", where=lambda name: b.shape(name) == shape) for _ in range(2))
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    scores = b.add("MatMul", query, b.add("Transpose", key, perm=order))
    scores = b.add("Mul", scores, b.constant(0.125, b.float))
    if b.chance(0.5):
        scores = b.add("Add", scores, _partner(b, scores))
    b.add("MatMul", b.add("Softmax", scores, axis=-1), value)


@step("flow", 2)
def branch(b):
    x = b.pick()
    other = _partner(b, x)
    if b.chance(0.5):
        condition = b.fresh([], np.bool_)
    else:
        known = b.pick("f", where=b.exact.__contains__)
        first = b.add("Gather", b.add("Reshape", known, b.constant([-1])), b.constant(0))
        condition = b.add("Less", first, b.constant(0, b.float))
    branches = {}
    for key in ("then_branch", "else_branch"):
        inner, result = (f"{key}_{len(b.nodes)}_{part}" for part in "ab")
        nodes = [
            helper.make_node(b.random.choice(["Add", "Mul", "Max"]), [x, other], [inner]),
            helper.make_node(b.random.choice(["Relu", "Tanh", "Identity"]), [inner], [result]),
        ]
        branches[key] = helper.make_graph(nodes, key, [], [helper.make_tensor_value_info(result, _code(b.float), None)])
    b.add("If", condition, **branches)


@step("flow")
def sized_by_data(b):
    x = b.pick("f", range(1, 6))
    axis = b.axis(x)
    found = b.add("NonZero", b.fresh([b.shape(x)[axis]], np.bool_, is_weight=False), is_pooled=False)
    b.add("Gather", x, b.add("Squeeze", found, b.constant([0])), axis=axis)


def _code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
