"""Estimates the means of a sum's rows before it is computed, so that they can be taken out before it is rounded."""

from __future__ import annotations

from collections.abc import Callable, Container

import numpy as np
from numpy.typing import NDArray

from onnxgpu.codegen.product import Product
from onnxgpu.ir import scalar
from onnxgpu.ir.build import simple_combiner
from onnxgpu.ir.dtypes import FLOAT32
from onnxgpu.ir.expr import TRUE, Expr
from onnxgpu.ir.sizes import flatten, unflatten
from onnxgpu.ir.tensor import Constant, Map, MatMul, Reduce, Tensor
from onnxgpu.ir.traverse import substitute
from onnxgpu.planner.matching.norms import Norm, unrounded, values_along
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_MEAN = 4.0  # in typical deviations: what the worst row of A may give a product whose weights count as centred
NO_MEAN = scalar.const(0, FLOAT32)


def _mean_of(values: NDArray[np.float32], deviation: float) -> Expr:
    return NO_MEAN if abs(values.mean()) <= deviation else scalar.const(float(values.mean()), FLOAT32)


class RowMeans:
    """Estimates for sums of products with centred weights, constants, norms, and rows whose means a norm has found.

    A residual stream is such a sum. An estimate is off by no more than a few of each term's own deviations.
    """

    def __init__(self, graph: SegmentGraph, epilogues: Container[Tensor]) -> None:
        self.graph, self.epilogues, self.consumers = graph, epilogues, graph.consumers()
        self.sources = {new: old.primitive for old, new in graph.redefined.items()}
        self._known: dict[Expr, Expr | None] = {}

    def of(self, load: Expr, k: Expr, as_norm: Callable[[Expr], Norm | None]) -> Expr | None:
        """Returns about the mean of a load over all k, or None if nothing is known of it."""

        def of_value(x: Expr, scale: NDArray[np.float32] | None = None) -> Expr | None:
            x = unrounded(x)
            if (values := values_along(x, k)) is not None:
                values = values if scale is None else values * scale
                return _mean_of(values, float(values.std()))
            if x.op == "add":
                a, b = (of_value(arg, scale) for arg in x.args)
                return None if a is None or b is None else b if a is NO_MEAN else a if b is NO_MEAN else a + b
            for term, factor in (x.args, x.args[::-1]) if x.op == "mul" else ():
                if (values := values_along(factor, k)) is not None:
                    return of_value(term, values if scale is None else values * scale)
            if x.op != "load" or x.args[0] is not TRUE:
                return None
            return of_load(x) if scale is None else of_epilogue(x, scale)

        def of_epilogue(x: Expr, scale: NDArray[np.float32] | None) -> Expr | None:
            source = self.graph.definition(x.attr) if x.attr in self.epilogues else None
            if isinstance(source, Map):
                return of_value(substitute(source.value, x.attr.variables, x.args[1:]), scale)
            return (
                NO_MEAN if isinstance(source, Product) and x.args[-1] is k and self._is_centred(x.attr, scale) else None
            )

        def of_load(x: Expr) -> Expr | None:
            if x not in self._known:
                found = of_epilogue(x, None)
                if found is None and (norm := as_norm(x)) and norm.is_centred:
                    found = _mean_of(norm.shift, float(np.abs(norm.gain).mean()))
                self._known[x] = found
            known = self._known[x]
            return self._summed(x, k) if known is None and x is not load else known

        return of_load(load)

    def _is_centred(self, result: Tensor, scale: NDArray[np.float32] | None) -> bool:
        product = self.sources.get(result)
        if not isinstance(product, MatMul):
            return False
        weight, (k, n) = unrounded(product.b[product.b.variables]), product.b.variables
        source = weight.attr.primitive if weight.op == "load" else None
        if not isinstance(source, Constant) or weight.args[1:] not in ((k, n), (n, k)):
            return False
        matrix = source.array if weight.args[1] is k else source.array.T
        matrix = np.asarray(matrix if scale is None else matrix * scale, np.float32)
        return bool(np.linalg.norm(matrix.mean(1)) <= MOST_MEAN * np.linalg.norm(matrix) / matrix.size**0.5)

    def _summed(self, load: Expr, k: Expr) -> Expr | None:
        """Returns the mean of a load's row, if the model sums that tensor's rows anyway."""
        tensor = load.attr
        offset = flatten(load.args[1:], tensor.extents)
        for user in self.consumers[tensor] if offset % k.extent is k else ():
            if not isinstance(user, Reduce) or user.combiner != simple_combiner("add", FLOAT32):
                continue
            total, term = user.outputs[0], unrounded(user.expressions[0])
            in_order = flatten((*total.variables, *user.over), (*total.extents, *(x.extent for x in user.over)))
            is_of_rows = (
                term.op == "load" and term.args[0] is TRUE and flatten(term.args[1:], tensor.extents) is in_order
            )
            if is_of_rows and [x.extent for x in user.over] == [k.extent] and k not in (offset // k.extent).variables:
                return total[unflatten(offset // k.extent, total.extents)] * (1 / int(k.extent.attr))
        return None
