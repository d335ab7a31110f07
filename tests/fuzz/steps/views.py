"""Steps that move elements."""

import math

import numpy as np

from tests.fuzz.builder import require
from tests.fuzz.steps.common import ANY, least, step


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
        size, stride = least(shape[axis]), b.random.choice([1, 1, 1, 2, 3, -1, -2])
        start = b.random.choice([0, b.random.randint(-size, size // 2)])
        end = b.random.choice([1 << 40, b.random.randint(-size // 2, size + 2)])
        rows.append((start, end, axis, stride) if stride > 0 else (-1 - start % size, -end, axis, stride))
    b.add("Slice", x, *map(b.constant, zip(*rows, strict=True)))


@step("view")
def first_elements(b):
    """The start of a tensor, as long as one of its axes or as all the others: a loop over those could seem to fit."""
    x = b.pick(ANY, range(2, 5))
    shape = b.shape(x)
    require(all(isinstance(size, int) for size in shape))
    length = shape.pop(b.axis(x))
    count = b.random.choice([length, math.prod(shape)])
    b.add("Slice", b.add("Reshape", x, b.constant([-1]), is_pooled=False), b.constant([0]), b.constant([count]))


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
    limits = [3 if mode in ("constant", "edge") else min(3, least(size) - 1) for size in b.shape(x)]
    pads = [b.random.randint(0, limit) * b.chance(0.5) for limit in limits * 2]
    if mode == "constant" and b.chance(0.3):
        pads[b.random.randrange(len(pads))] = -1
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
    size = least(b.shape(x)[axis])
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


@step("view", 2)
def resize(b):
    """The scales put no position near a tie between two pixels, unless exactly on it."""
    x = b.pick("f", range(3, 6))
    scales = [1, 1, *(b.random.choice([1, 2, 2, 4, 0.5]) for _ in b.shape(x)[2:])]
    b.add(
        "Resize",
        x,
        "",
        b.constant(scales, np.float32),
        mode=b.random.choice(["nearest", "linear"]),
        coordinate_transformation_mode=b.random.choice(["asymmetric", "half_pixel"]),
        nearest_mode=b.random.choice(["floor", "round_prefer_floor"]),
    )


@step("view")
def slice_by_size(b):
    """Bounds that are computed from the shape, as exporters write them."""
    x = b.pick(ANY, range(1, 6))
    axis = b.axis(x)
    size = b.sizes([b.shape(x)[axis]])
    op_type, operand = b.random.choice([("Div", 2), ("Div", 3), ("Sub", 1), ("Sub", 3), ("Min", 4), ("Mod", 5)])
    bound = b.add(op_type, size, b.constant([operand]), is_pooled=False)
    b.add("Slice", x, *b.random.choice([(bound, size), (b.constant([0]), bound)]), b.constant([axis]))


@step("view")
def shuffle_channels(b):
    x = b.pick(ANY, range(2, 5))
    first, channels, *rest = b.shape(x)
    groups = b.random.choice([2, 3, 4])
    require(isinstance(channels, int) and channels % groups == 0)
    grouped = b.add("Reshape", x, b.sizes([first, groups, channels // groups, *rest]))
    swapped = b.add("Transpose", grouped, perm=[0, 2, 1, *range(3, 3 + len(rest))])
    b.add("Reshape", swapped, b.sizes(b.shape(x)))


@step("view")
def roll(b):
    x = b.pick(ANY, range(1, 6))
    axis, cut = b.constant([b.axis(x)]), b.constant([b.random.choice([1, 2, 4, 8, -1, -3])])
    parts = [b.add("Slice", x, *ends, axis) for ends in ((cut, b.constant([1 << 40])), (b.constant([0]), cut))]
    b.add("Concat", *parts, axis=int(b.constants[axis][0]))


@step("view")
def assign_to_a_slice(b):
    x = b.pick("fi", range(1, 6))
    shape, depth = b.shape(x), b.random.randint(1, min(2, len(b.shape(x))))
    ranges = [range(b.random.randrange(least(n)), least(n), b.random.choice([1, 1, 2, 3])) for n in shape[:depth]]
    indices = np.stack(np.meshgrid(*ranges, indexing=b.random.choice(["ij", "xy"])), axis=-1)
    b.add("ScatterND", x, b.constant(indices), b.fresh([*indices.shape[:-1], *shape[depth:]], b.dtype(x)))


@step("view")
def overwrite_rows(b):
    x = b.pick("fi", range(1, 6))
    size, *rest = b.shape(x)
    rows = b.random.sample(range(least(size)), b.random.randint(1, min(3, least(size))))
    b.add("ScatterND", x, b.constant([[row] for row in rows]), b.fresh([len(rows), *rest], b.dtype(x)))
