"""Products and convolutions, with what their kernels may take as an epilogue."""

import math

from tests.fuzz.builder import require
from tests.fuzz.steps import maps, views
from tests.fuzz.steps.common import broadcastable, least, step, window_for

COLUMNS = (1, 5, 8, 9, 16, 16, 24, 32, 33, 40, 64, 72, 100, 131, 136, 264)


def columns_for(b, x, taps=1):
    largest = max(values[x].size for values in b.runs)
    return b.random.choice([count for count in COLUMNS if count == 1 or count * largest * taps <= b.most_terms])


def epilogue(b):
    arithmetic = [maps.binary, maps.binary, maps.unary, maps.activation, maps.batch_norm, maps.select]
    moves = [views.transpose, views.reshape, views.shuffle_channels, views.blocks_and_triangles, views.slice_]
    for _ in range(b.random.randint(0, 3)):
        b.attempt(b.random.choice([*arithmetic, *moves, views.transpose, views.split, views.concat]))


@step("product", 3)
def convolution(b):
    x = b.pick("f", range(3, 6))
    channels, window = b.shape(x)[1], window_for(b, x)
    require(isinstance(channels, int))
    groups = b.random.choice([size for size in (1, 1, 1, 1, 2, 3, channels) if channels % size == 0])
    columns = b.size(2) if groups > 3 else columns_for(b, x, math.prod(window["kernel_shape"]))
    shape = [groups * columns, channels // groups, *window["kernel_shape"]]
    weights = b.fresh(shape, scale=math.prod(shape[1:]) ** -0.5, is_weight=b.chance(0.85))
    b.add("Conv", x, weights, *([b.fresh(shape[:1])] if b.chance(0.6) else []), group=groups, **window)
    epilogue(b)


@step("product")
def convolution_and_reductions(b):
    """What a direct convolution may take into its kernel: a window over each channel, and then a global pool."""
    x = b.pick("f", range(3, 5))
    channels, window = b.shape(x)[1], window_for(b, x)
    require(isinstance(channels, int))
    shape = [columns := columns_for(b, x, math.prod(window["kernel_shape"])), channels, *window["kernel_shape"]]
    x = b.add("Conv", x, b.fresh(shape, scale=math.prod(shape[1:]) ** -0.5, is_weight=True), **window)
    x = b.add("Relu", x) if b.chance(0.5) else x
    window, kind = window_for(b, x), b.random.choice(["Conv", "Conv", "MaxPool", "AveragePool", None])
    if kind == "Conv":
        x = b.add(kind, x, b.fresh([columns, 1, *window["kernel_shape"]], is_weight=True), group=columns, **window)
    elif kind:
        x = b.add(kind, x, **window | {"dilations": [1] * len(window["strides"])})
    if b.chance(0.5):
        b.add(b.random.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
    epilogue(b)


@step("product")
def channels_between_convolutions(b):
    """No vector divides them, so they are padded, unless a later step reads them too."""
    x = b.pick("f", range(3, 6))
    channels, odd, ones = b.shape(x)[1], b.random.choice([9, 12, 21, 34]), [1] * (len(b.shape(x)) - 2)
    require(isinstance(channels, int) and max(values[x].size for values in b.runs) * odd * 32 <= b.most_terms)
    weights = b.fresh([odd, channels, *ones], scale=least(channels) ** -0.5, is_weight=True)
    x = b.add("Conv", x, weights, b.fresh([odd], is_weight=b.chance(0.9)), is_pooled=b.chance(0.2))
    x = b.add("Relu", x, is_pooled=False) if b.chance(0.5) else x
    window, kind = window_for(b, x), b.random.choice(["Conv", "MaxPool", None])
    if kind == "Conv":
        weights = b.fresh([odd, 1, *window["kernel_shape"]], is_weight=True)
        x = b.add(kind, x, weights, group=odd, is_pooled=False, **window)
    elif kind:
        x = b.add(kind, x, is_pooled=False, **window | {"dilations": ones})
    b.add("Conv", x, b.fresh([b.random.choice([8, 20, 35]), odd, *ones], scale=odd**-0.5, is_weight=True))
    epilogue(b)


@step("product")
def sub_pixel_convolution(b):
    x = b.pick("f", [4])
    channels, size = b.shape(x)[1], b.random.choice([2, 2, 3])
    require(isinstance(channels, int) and max(values[x].size for values in b.runs) * 8 * size**2 <= b.most_terms)
    shape = [b.random.choice([4, 8]) * size**2, channels, 1, 1]
    weights = b.fresh(shape, scale=channels**-0.5, is_weight=True)
    x = b.add("Conv", x, weights, *([b.fresh(shape[:1])] if b.chance(0.8) else []), is_pooled=False)
    b.add("DepthToSpace", x, blocksize=size, mode=b.random.choice(["CRD", "CRD", "DCR"]))
    b.attempt(b.random.choice([convolution, maps.activation]))


@step("product")
def token_mixing(b):
    x = b.pick("f", range(2, 5))
    *outer, tokens, depth = b.shape(x)
    require(isinstance(tokens, int) and max(values[x].size for values in b.runs) * 64 <= b.most_terms)
    order = [*range(len(outer)), len(outer) + 1, len(outer)]
    x = b.add("MatMul", x, b.fresh([depth, b.random.choice([64, 72])], scale=least(depth) ** -0.5))
    weights = b.fresh([tokens, b.random.choice([8, 20, tokens])], scale=tokens**-0.5, is_weight=True)
    b.add("Transpose", b.add("MatMul", b.add("Transpose", x, perm=order), weights), perm=order)
    epilogue(b)


@step("product")
def transposed_convolution(b):
    x = b.pick("f", range(3, 5))
    channels, kernel = b.shape(x)[1], [b.random.randint(1, 4) for _ in b.shape(x)[2:]]
    require(isinstance(channels, int))
    shape = [channels, columns_for(b, x, 4 * math.prod(kernel)), *kernel]
    weights = b.fresh(shape, scale=channels**-0.5, is_weight=True)
    pads = [b.random.randint(0, (size - 1) // 2) for size in kernel * 2]
    b.add("ConvTranspose", x, weights, strides=[b.random.randint(1, 2) for _ in kernel], pads=pads)
    epilogue(b)


@step("product", 4)
def matrix_product(b):
    x = b.pick("f", range(1, 6))
    shape, other = b.shape(x), columns_for(b, x)
    batch = broadcastable(b, shape[:-2]) if b.chance(0.3) else []
    if len(shape) > 1 and b.chance(0.2):
        b.add("MatMul", b.fresh([*batch, other, shape[-2]], scale=least(shape[-2]) ** -0.5), x)
    elif len(shape) == 2 and b.chance(0.5):
        weights = b.fresh([other, shape[-1]], scale=least(shape[-1]) ** -0.5)
        b.add("Gemm", x, weights, b.fresh(broadcastable(b, [shape[0], other])), transB=1, alpha=0.5, beta=2.0)
    else:
        b.add("MatMul", x, b.fresh([*batch, shape[-1], other], scale=least(shape[-1]) ** -0.5))
    epilogue(b)


@step("product")
def product_of_old_values(b):
    x = b.pick("f", range(2, 6))
    other = b.pick("f", range(2, 6), where=lambda name: b.shape(name)[-1] == b.shape(x)[-1])
    rank = len(b.shape(other))
    scaled = b.add("Mul", x, b.constant(least(b.shape(x)[-1]) ** -0.5, b.dtype(x))) if b.chance(0.5) else x
    b.add("MatMul", scaled, b.add("Transpose", other, perm=[*range(rank - 2), rank - 1, rank - 2]))
    epilogue(b)


@step("product")
def recurrent_layer(b):
    x, (op_type, gates) = b.pick("f", [3]), b.random.choice([("RNN", 1), ("GRU", 3), ("GRU", 3), ("LSTM", 4)])
    depth, width, directions = b.shape(x)[2], b.random.choice([3, 16, 20, 33, 70]), b.random.randint(1, 2)
    require(isinstance(depth, int) and max(values[x].size // depth for values in b.runs) <= 150)
    weights = [
        b.fresh([directions, gates * width, n], scale=0.5 * n**-0.5, is_weight=b.chance(0.85)) for n in (depth, width)
    ]
    bias = [b.fresh([directions, 2 * gates * width], scale=0.3)] if b.chance(0.6) else []
    direction = "bidirectional" if directions == 2 else b.random.choice(["forward", "reverse"])
    options = {"linear_before_reset": b.random.randint(0, 1)} if op_type == "GRU" else {}
    b.add(op_type, x, *weights, *bias, outputs=2, hidden_size=width, direction=direction, **options)
    epilogue(b)


@step("product")
def einsum(b):
    x = b.pick("f", range(2, 5))
    sizes = dict(zip("abcd", b.shape(x), strict=False))
    own = "".join(sizes)
    summed, *batch = b.random.sample(own, b.random.randint(1, 2))
    sizes["n"] = columns_for(b, x)
    theirs, kept = [summed, *batch, "n"], [*own.replace(summed, ""), "n"]
    b.random.shuffle(theirs), b.random.shuffle(kept)
    weights = b.fresh([sizes[axis] for axis in theirs], scale=least(sizes[summed]) ** -0.5)
    b.add("Einsum", x, weights, equation=f"{own},{''.join(theirs)}->{''.join(kept)}")
