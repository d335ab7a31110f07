"""Merges the small products that condition a model's layers, as those of a diffusion model's timestep do.

Each has a row for each sample, and would take a launch between the large products of its layer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from onnxgpu.ir import views
from onnxgpu.ir.expr import TRUE
from onnxgpu.ir.quantized_weights import as_quantized
from onnxgpu.ir.sizes import current
from onnxgpu.ir.tensor import Conv, Index, Map, MatMul, Sliced, Tensor, Window
from onnxgpu.plan.options import Options
from onnxgpu.planner.passes.projections.merger import Merger, siblings_among, side_by_side, viewed
from onnxgpu.planner.passes.tiers import matmul_element
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_ROWS, FEWEST_OTHER_ROWS = 64, 256  # of these products, and of the model's largest
FEWEST_PRODUCTS, MOST_PRODUCTS = 3, 32
MOST_WEIGHTS = 1 << 26  # in one product, since they are on the device twice while they are packed
_GROUP_MULTIPLE = 64  # channels, which fill whole steps along K

_Join = Callable[[Sequence[MatMul]], Tensor]


def _rows(product: MatMul | Conv) -> int:
    result = product.outputs[0]
    return current(result.size) // max(1, current(result.shape[1 if isinstance(product, Conv) else -1]))


def _small_products(graph: SegmentGraph) -> list[MatMul]:
    layers = [
        x
        for x in graph.primitives()
        if isinstance(x, MatMul | Conv) and x.operands[1].is_constant and not x.outputs[0].is_constant
    ]
    if all(_rows(x) < FEWEST_OTHER_ROWS for x in layers):  # as in a decoder's step, whose prompt shares its weights
        return []
    return [x for x in layers if isinstance(x, MatMul) and x.b.rank == 2 and _rows(x) <= MOST_ROWS]


def _as_slice(graph: SegmentGraph, a: Tensor) -> tuple[Tensor, int] | None:
    """Returns the matrix of which an operand is some columns, and the first of those."""
    load = viewed(graph, a)
    if load.op != "load" or load.attr.extents[:-1] != a.extents[:1] or load.args[:2] != (TRUE, a.variables[0]):
        return None
    start = load.args[2] - a.variables[1]
    return (load.attr, int(start.attr)) if start.is_const else None


def _on_adjacent_slices(
    graph: SegmentGraph, products: Sequence[MatMul], options: Options
) -> Iterator[tuple[list[MatMul], _Join]]:
    """Yields the runs of equal products whose inputs lie side by side, as an earlier merge leaves them."""
    places, runs = {}, dict[tuple[Tensor, Index, int], list[MatMul]]()
    for product in products:
        depth, columns = map(int, product.b.shape)
        is_whole = depth % _GROUP_MULTIPLE == columns % _GROUP_MULTIPLE == 0 and not as_quantized(product.b)
        is_plain = product.a.dtype is product.b.dtype is product.outputs[0].dtype and product.a.dtype.is_float
        if is_whole and is_plain and matmul_element(product, options) and (place := _as_slice(graph, product.a)):
            places[product] = place
    for product in sorted(places, key=lambda x: places[x][1]):
        (base, start), kind = places[product], product.b.extents
        runs[base, kind, start + int(product.b.shape[0])] = [*runs.pop((base, kind, start), ()), product]

    def in_groups(run: Sequence[MatMul]) -> Tensor:
        """Returns their results from a pointwise convolution, with a group for each."""
        (base, start), rows, (depth, columns) = places[run[0]], run[0].a.shape[0], run[0].b.shape
        x = views.reshape(views.slice_axis(base, 1, start, len(run) * depth), (rows, len(run) * depth, 1))
        weights = views.transpose(views.concat([each.b for each in run], 1), (1, 0))
        width, window = len(run) * columns, Window((1,), (1,), (1,), (0,), (0,))
        conv = Conv(x, views.reshape(weights, (width, depth, 1)), window, len(run))
        return views.reshape(Tensor((rows, width, 1), run[0].outputs[0].dtype, conv), (rows, width))

    return ((run, in_groups) for run in runs.values())


def _needs_its_epilogue(merger: Merger, end: Tensor) -> bool:
    """Returns whether a result would take a launch of its own as a slice: to be an output, or for a map of its size."""
    users = [x for x in merger.consumers[end] if isinstance(x, Map) and current(x.outputs[0].size) == current(end.size)]
    return end in merger.graph.roots or any(not x.is_free or _needs_its_epilogue(merger, x.outputs[0]) for x in users)


def _in_batches(products: Sequence[MatMul]) -> Iterator[Sequence[MatMul]]:
    count = max(1, -(-len(products) // MOST_PRODUCTS), -(-sum(int(x.b.size) for x in products) // MOST_WEIGHTS))
    return (products[len(products) * i // count : len(products) * (i + 1) // count] for i in range(count))


def merge_conditioning(graph: SegmentGraph, options: Options) -> None:
    """Each round merges one layer of these products, which may put the next layer's inputs side by side."""
    left = _small_products(graph)
    while len(left) >= FEWEST_PRODUCTS:
        merger, taken = Merger(graph), set[MatMul]()
        sets = [*((x, side_by_side) for x in siblings_among(left)), *_on_adjacent_slices(graph, left, options)]
        for products, join in sorted(sets, key=lambda x: -len(x[0])):
            for batch in _in_batches(products):
                if len(batch) >= FEWEST_PRODUCTS and taken.isdisjoint(batch):
                    merge = merger.merge(batch, join(batch))
                    if not any(_needs_its_epilogue(merger, end) for end in merge.ends):
                        matrix = Tensor(merge.merged.shape, merge.merged.dtype, Sliced(merge.merged, merge.starts))
                        dataclasses.replace(merge, merged=matrix).apply(graph)
                        taken.update(batch)
        left = [x for x in left if taken and x not in taken]
