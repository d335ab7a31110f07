"""Folds a norm into the product before it and the products after it, so that it needs no launch.

A product of (x - mean) * factor * gain + shift with W is (x * gain) W - mean * (gain W), times the factor, plus
shift W. So the product that computes x stores x * gain, and sums for each band of its columns. Those that read the norm
multiply that copy, and correct their results by the row's mean and factor. The weights stay as they are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from onnxgpu.codegen.epilogue.quads import BandSums, RowSums
from onnxgpu.codegen.group import CodegenContext
from onnxgpu.codegen.packed_weights import prologue_variables
from onnxgpu.codegen.product import Product
from onnxgpu.ir import scalar, views
from onnxgpu.ir.build import combiner, constant, generate, reduce_tuples, simple_combiner
from onnxgpu.ir.dtypes import FLOAT32, UINT32, UINT64, DType
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import Dim
from onnxgpu.ir.tensor import Index, Map, Pinned, Reduce, Tensor, variables_for
from onnxgpu.ir.traverse import rebuild, substitute
from onnxgpu.planner.matching.foldable_norms import Fold, FoldFinder
from onnxgpu.planner.matching.norms import SQUARES, SUM, Norm
from onnxgpu.planner.matching.row_means import NO_MEAN
from onnxgpu.planner.schedule.placement import invert
from onnxgpu.planner.segment_graph import SegmentGraph

_CONSTANT_ROW = 2.0**-19  # of its mean: a row that deviates less has only the error of its sum


def _sum(kind: type[Reduce], shape: Sequence[Dim], count: int, term: Expr) -> Tensor:
    return Tensor(shape, FLOAT32, kind((term,), variables_for((count,), "r"), simple_combiner("add", FLOAT32)))


def _in_narrowest(values: NDArray[np.float32], dtype: DType) -> Tensor:
    """Returns a constant of `dtype` if that holds the values, since an epilogue keeps such loads in registers."""
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype.numpy)
    return constant(narrow if np.array_equal(narrow.astype(np.float32), values) else values)


def _for_result(x: Expr, dtype: DType) -> Expr:
    """Returns a value with its roots and quotients labelled as `dtype`, for which they may have quicker forms."""
    args = tuple(_for_result(arg, dtype) for arg in x.args)
    if x.op in ("sqrt", "div") and x.dtype is FLOAT32:
        return scalar.apply(x.op, *(arg.narrow(dtype) for arg in args)).widen()
    return rebuild(x, args)


def _row_statistics(x: Tensor, norm: Norm, band: int, element: DType) -> tuple[Tensor | None, Tensor]:
    """Returns each row's mean, if the norm has one, and its factor. Both come from sums for each band of columns.

    A band's squares are of the deviations from its own mean, so a large mean costs no digits.
    """
    rows, width = x.shape[0], int(x.shape[1])
    shape = width // band, rows
    (own_band, own_row), (within,) = variables_for(shape), variables_for((band,), "r")
    (row,), (each,) = variables_for((rows,)), variables_for(shape[:1], "r")
    value, formula = x[own_row, own_band * band + within].widen(), _for_result(norm.factor, element)
    if not norm.is_centred:
        squares = _sum(BandSums, shape, band, value * value)
        total = _sum(RowSums, (rows,), width // band, squares[each, row])
        return None, generate((rows,), lambda m: substitute(formula, (SQUARES,), (total[m],)))

    sums = _sum(BandSums, shape, band, value)
    deviation = value - sums[own_band, own_row] * (1 / band)
    squares = _sum(BandSums, shape, band, deviation * deviation)
    both = generate(shape, lambda *at: _bits(sums[at]) | _bits(squares[at]) << 32)  # which then take one access
    band_sum, band_squares = (scalar.bitcast((both[each, row] >> shift).cast(UINT32), FLOAT32) for shift in (0, 32))
    total = _sum(RowSums, (rows,), width // band, band_sum)
    mean = generate((rows,), lambda m: total[m] * (1 / width))
    offset = band_sum * (1 / band) - total[row] * (1 / width)
    spread = _sum(RowSums, (rows,), width // band, band_squares + offset * offset * band)

    def factor(m: Expr) -> Expr:
        # Counting the rounding of the stored copy as variance keeps a row bounded whose deviations are all lost in it.
        of_mean, rounding = total[m] * mean[m], float(np.spacing(element.numpy.type(1))) / 4
        value = substitute(formula, (SUM, SQUARES), (total[m], spread[m] + of_mean * rounding**2))
        return scalar.where(spread[m] < of_mean * _CONSTANT_ROW**2, 0, value)

    return mean, generate((rows,), factor)


def _bits(x: Expr) -> Expr:
    return scalar.bitcast(x, UINT32).cast(UINT64)


def _times_weights(product: Product, vectors: Sequence[NDArray[np.float32]]) -> tuple[Tensor, ...]:
    """Returns the product of each vector with the packed weights."""
    packed, packing = product.operands[1], product.packing
    assert packing is not None
    steps, _, step_k = map(int, packed.shape)
    padded = constant(np.pad(np.stack(vectors), ((0, 0), (0, steps * step_k - len(vectors[0])))))

    def terms(at: Index, point: Index) -> list[Expr]:
        weight = packed[point[0], packing.place_of(at[0]), point[1]].widen()
        return [padded[number, point[0] * step_k + point[1]] * weight for number in range(len(vectors))]

    add = combiner([scalar.const(0, FLOAT32)] * len(vectors), lambda a, b: list(map(Expr.__add__, a, b)))
    return reduce_tuples(product.outputs[0].shape[-1:], (steps, step_k), terms, add)


class _Folder:
    """The copy of x and the statistics of one norm, from which all that reads the norm is computed instead."""

    def __init__(self, graph: SegmentGraph, fold: Fold) -> None:
        self.graph, self.fold, self.norm = graph, fold, fold.norm
        shape, self.element, x = fold.products[0].operands[0].shape, fold.products[0].element, fold.x
        if fold.is_undone:
            definition = graph.definition(x)
            assert isinstance(definition, Map)
            x = generate(x.shape, lambda *_: definition.value)
            graph.note_origins((x,), (fold.x,))
        rows, own_row = views.reshape(x, shape), prologue_variables(fold.products[0].operands[0])[0]
        x = generate(shape, lambda m, k: rows[substitute(fold.row, (own_row,), (m,)), k])
        self.pivot = substitute(fold.pivot, (own_row,), x.variables[:1])
        if fold.pivot is not NO_MEAN:
            x = generate(shape, lambda m, k, whole=x: whole[m, k] - self.pivot)
        inverse = invert((own_row,), fold.row, x.variables[0])
        assert inverse is not None
        (self.own_row,) = inverse  # the copy's row for each of x
        # Dividing the gains by a power of two keeps every element of the copy from growing.
        self.scale = 2.0 ** math.ceil(math.log2(np.abs(self.norm.gain).max()))
        self.gains = self.norm.gain / np.float32(self.scale)
        self.gain = _in_narrowest(self.gains, self.element)
        self.copy = generate(shape, lambda m, k: (x[m, k].widen() * self.gain[k].widen()).narrow(x.dtype))
        self.mean, self.factor = _row_statistics(x, self.norm, fold.band, self.element)
        graph.note_origins(filter(None, (self.copy, self.factor, self.mean)), list(fold.tensors))

    def _corrected(self, value: Expr, row: Expr, of_mean: Expr) -> Expr:
        """Returns a linear function of the norm less its shift, given that of the copy and that of the gains."""
        centred = value if self.mean is None else value - self.mean[row] * of_mean
        return centred * (self.factor[row] * self.scale)

    def replace_product(self, product: Product, total: Tensor, bias: Expr | None) -> None:
        """Redefines `total`, which is the product's result after any bias."""
        result, (m, n) = product.outputs[0], product.outputs[0].variables
        sums, offset = Tensor(result.shape, FLOAT32, product.with_a(self.copy)), bias
        of_gains = scalar.const(0, FLOAT32)
        if self.norm.is_centred or self.norm.shift.any():
            of_gains, of_shift = (x[n] for x in _times_weights(product, (self.gains, self.norm.shift)))
            if self.norm.shift.any():
                both = of_shift if bias is None else of_shift + bias
                offset = generate(result.shape[1:], lambda at: substitute(both, (n,), (at,)).cast(result.dtype))[n]
        value = self._corrected(sums[m, n], m, of_gains)
        value = value if offset is None else value + offset.widen()
        pinned = Tensor(result.shape, result.dtype, Pinned(value.narrow(result.dtype)))
        self.graph.redefine(total, views.reshape(pinned, total.shape), (result,))

    def _replace(self, tensor: Tensor, value: Expr) -> None:
        equal = generate(self.copy.shape, lambda m, _: substitute(value, (m,), (self.own_row,)).narrow(tensor.dtype))
        self.graph.redefine(tensor, views.reshape(equal, tensor.shape))

    def replace_residuals(self) -> None:
        m, k = self.copy.variables
        copy, shift = self.copy[m, k].widen(), self.norm.shift
        for tensor in self.fold.residuals:
            value = self._corrected(copy, m, self.gain[k].widen())
            self._replace(tensor, value + _in_narrowest(shift, self.element)[k].widen() if shift.any() else value)
        if self.fold.is_undone:
            value = copy * constant(1 / self.gains)[k]
            self._replace(self.fold.x, value if self.pivot is NO_MEAN else value + self.pivot)


def fold_norms(graph: SegmentGraph, context: CodegenContext) -> None:
    if context.options.allows("fusion") and any(isinstance(x, Reduce) for x in graph.primitives()):
        finder = FoldFinder(graph, context)
        for fold in finder.folds():
            folder = _Folder(graph, fold)
            for product in fold.products:
                folder.replace_product(product, *finder.with_bias(product))
            folder.replace_residuals()
