"""Turns a product with constant weights to suit the order of its neighbours in memory, so that whole vectors move.

Before a pixel shuffle or a transpose, its columns are reordered. If it sums across its operand's contiguous axis, as a
mixing of tokens does, its operands change places.
"""

from __future__ import annotations

from onnxgpu.codegen import backends
from onnxgpu.codegen.group import lowest_digit_of, steps_by_one
from onnxgpu.codegen.product import ROW_ALIGNMENT
from onnxgpu.ir import algebra, views
from onnxgpu.ir.build import generate, stored
from onnxgpu.ir.expr import TRUE, Expr
from onnxgpu.ir.quantized_weights import as_quantized
from onnxgpu.ir.sizes import current, flatten, unflatten, volume
from onnxgpu.ir.tensor import Conv, Layout, Map, MatMul, Tensor
from onnxgpu.ir.traverse import LoadRewriter, rebuild, substitute
from onnxgpu.plan.options import Options
from onnxgpu.planner.matching.following_maps import MOST_STEPS, FollowingMaps
from onnxgpu.planner.passes.tiers import matmul_element
from onnxgpu.planner.segment_graph import SegmentGraph

FEWEST_LANES = 4
FEWEST_SWAPPED_ROWS = 64


def _column_axis(product: Conv | MatMul) -> int:
    return 1 if isinstance(product, Conv) else product.outputs[0].rank - 1


def _may_reorder(product: Conv | MatMul) -> bool:
    weights = product.operands[1]
    if product.is_constant or not weights.is_constant:
        return False
    if isinstance(product, Conv):
        return product.groups == 1
    return type(product) is MatMul and weights.rank == 2 and as_quantized(weights) is None


def _stored_run(maps: FollowingMaps, product: Conv | MatMul) -> tuple[int, int] | None:
    """Returns how far apart the columns are that will be adjacent in memory, and how many, if they are apart."""
    result = last = product.outputs[0]
    while (user := maps.only_user(last)) in maps.loads and volume(user.extents) is volume(result.extents):
        last = user
    loads = [x for x in maps.loads.get(last, ()) if x.attr is result]
    if len(loads) != 1 or loads[0].args[0] is not TRUE:
        return None
    is_image = isinstance(product, Conv) and last.rank == result.rank and last not in maps.graph.roots
    along = last.variables[1 if is_image or any(isinstance(x, Conv) for x in maps.consumers[last]) else -1]
    axis = _column_axis(product)
    step, count = algebra.terms_of(loads[0].args[1 + axis]).get(along, 0), along.extent
    is_run = step > 1 and count.is_const and count.attr % FEWEST_LANES == 0
    return (step, count.attr) if is_run and result.shape[axis] % (step * count.attr) == 0 else None


def _transposed(x: Tensor, axis: int, outer: int, inner: int) -> Tensor:
    """Returns x with each `outer` runs of `inner` along an axis as `inner` runs of `outer`."""

    def element(*at: Expr) -> Expr:
        block, within = at[axis] // (outer * inner), at[axis] % (outer * inner)
        return x[views.replaced(at, axis, (block * outer + within % outer) * inner + within // outer)]

    return generate(x.shape, element)


def _reorder(maps: FollowingMaps, product: Conv | MatMul, step: int, count: int) -> None:
    result, axis, (x, weights) = product.outputs[0], _column_axis(product), product.operands
    if isinstance(product, Conv):
        sums = Tensor(result.shape, result.dtype, Conv(x, _transposed(weights, 0, count, step), product.window, 1))
    else:
        sums = Tensor(result.shape, result.dtype, MatMul(x, _transposed(weights, 1, count, step)))
    in_first_order, column = _transposed(sums, axis, step, count), result.variables[axis]

    def reordered(load: Expr, args: tuple[Expr, ...]) -> Expr:
        """A bias or a scale is stored in the new order too, so that it is still read in vectors."""
        if load.attr is result:
            return in_first_order[args[1:]]
        if load.variables != {column}:
            return rebuild(load, args)
        row = generate(result.shape[axis : axis + 1], lambda n: substitute(load, (column,), (n,)))
        return _transposed(stored(_transposed(row, 0, count, step)), 0, step, count)[column]

    base = maps.with_bias(result)
    position = unflatten(flatten(result.variables, result.extents), base.extents)
    value = LoadRewriter(reordered)(maps.expanded(base.plain_load(position), result))
    equal = views.reshape(generate(result.shape, lambda *_: value), base.shape)
    maps.graph.redefine(base, equal, maps.between((result,), (base,)))


def _contiguous_rows(graph: SegmentGraph, a: Tensor) -> int:
    """Returns how many adjacent rows of an operand are columns of the product that it comes from, or 0."""
    load, (row, k) = a.plain_load(a.variables), a.variables
    for _ in range(MOST_STEPS):
        source = graph.definition(load.attr)
        if graph.is_given(load.attr) or not isinstance(source, Map) or not source.loads:
            break
        latest = max(source.loads, key=lambda x: (not x.attr.is_constant, current(x.attr.size), x.attr.serial or 0))
        load = substitute(latest, load.attr.variables, load.args[1:])
        if load.op != "load":
            return 0
    if graph.is_given(load.attr) or not isinstance(source := graph.definition(load.attr), Conv | MatMul):
        return 0
    column = load.args[1 + _column_axis(source)]
    counts = [x.high + 1 for x in algebra.terms_of(column) if lowest_digit_of(x) is row and steps_by_one(column, row)]
    is_run = len(counts) == 1 and k not in column.variables and FEWEST_SWAPPED_ROWS <= counts[0] <= current(a.shape[0])
    return int(counts[0]) if is_run and counts[0] % 8 == 0 else 0


def _swap(graph: SegmentGraph, product: MatMul, options: Options) -> None:
    """Computes the transposed result for each run of rows, if tensor cores can then read the operand where it is."""
    result, a, element = product.outputs[0], product.a, matmul_element(product, options)
    if element is not a.dtype or not backends.candidates(element, options)[0].takes_n_major_b(a.dtype):
        return
    if not (count := _contiguous_rows(graph, a)) or algebra.content(a.extents[0]) % count:
        return
    (depth, columns), batches = product.b.shape, a.shape[0] // count
    weights = stored(views.transpose(product.b, (1, 0)), Layout(-1, ROW_ALIGNMENT))
    runs = generate((batches, depth, count), lambda batch, k, n: a[batch * count + n, k])
    swapped = MatMul(views.broadcast_to(weights, (batches, columns, depth)), runs)
    sums = Tensor((batches, columns, count), result.dtype, swapped)
    graph.redefine(result, generate(result.shape, lambda m, n: sums[m // count, n, m % count]))


def order_products(graph: SegmentGraph, options: Options) -> None:
    if not options.allows("layout"):
        return
    products = [x for x in graph.primitives() if isinstance(x, Conv | MatMul) and _may_reorder(x)]
    for product in products:
        if isinstance(product, MatMul):
            _swap(graph, product, options)
    products = [x for x in products if x.outputs[0] not in graph.redefined]
    maps = FollowingMaps(graph, [x.outputs[0] for x in products])
    for product in products:
        if run := _stored_run(maps, product):
            _reorder(maps, product, *run)
