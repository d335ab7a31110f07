"""Moves quantisers up past views and Concats, to the kernels that compute their values.

After a slice or a Concat a quantiser would need a launch. Before them it is an epilogue, and they then cost nothing.
"""

from __future__ import annotations

from onnxgpu.codegen.conversions import CheapConversions
from onnxgpu.ir import views
from onnxgpu.ir.build import generate
from onnxgpu.ir.expr import TRUE, Expr, held
from onnxgpu.ir.quantizers import as_dequantizer, as_quantizer
from onnxgpu.ir.sizes import current
from onnxgpu.ir.tensor import Concat, Map, Primitive, Tensor
from onnxgpu.ir.traverse import LoadRewriter, substitute
from onnxgpu.plan.options import Options
from onnxgpu.planner.segment_graph import SegmentGraph

MOST_WASTE = 4  # a tensor is quantised whole for the sake of a slice that is at least this share of it
MOST_STEPS = 24  # of views and Concats, which are followed recursively


def _as_function(definition: Primitive) -> tuple[Expr, Expr] | None:
    """Returns a map as a function of one placeholder, with the load that this stands for, if nothing else varies."""
    if type(definition) is not Map or definition.is_kept or len(definition.loads) != 1:
        return None
    (load,) = definition.loads
    operand = held("operand", load.dtype)
    function = LoadRewriter(lambda *_: operand)(definition.value)
    return (function, load) if load.args[0] is TRUE and function.variables == {operand} else None


def _applied(function: Expr, value: Expr) -> Expr:
    return substitute(function, function.variables, (value,))


class _Mover:
    def __init__(self, graph: SegmentGraph) -> None:
        self.graph = graph
        self.made: dict[tuple[Expr, Tensor], Tensor] = {}
        self.passed: list[Tensor] = []  # whose work the present quantiser takes along

    def is_computed(self, tensor: Tensor) -> bool:
        return not tensor.is_constant and not self.graph.is_given(tensor)

    def source(self, function: Expr, load: Expr, size: int) -> tuple[Expr, Expr]:
        """Returns the same value as a function of an earlier load, past any views and dequantisers."""
        while self.is_computed(load.attr) and (found := _as_function(self.graph.definition(load.attr))):
            inner, base = found
            is_lossless = inner.op == "held" or ((codes := as_dequantizer(inner)) and codes.code.op == "held")
            if not is_lossless or current(base.attr.size) > MOST_WASTE * size:
                break
            self.passed.append(load.attr)
            function, load = _applied(function, inner), substitute(base, load.attr.variables, load.args[1:])
            if load.op != "load":
                break
        return function, load

    def quantised(self, function: Expr, tensor: Tensor, steps: int) -> Tensor:
        """Returns the function of each element of a tensor."""
        if (function, tensor) not in self.made:
            definition = self.graph.definition(tensor)
            result: Tensor | None
            if self.is_computed(tensor) and isinstance(definition, Concat) and steps < MOST_STEPS:
                self.passed.append(tensor)
                result = views.concat(
                    [self.quantised(function, x, steps + 1) for x in definition.parts], definition.axis
                )
            else:
                load = tensor.plain_load(tensor.variables)
                result = self.moved(function, load, tensor, steps) if steps < MOST_STEPS else None
            self.made[function, tensor] = result or views.elementwise(lambda x: _applied(function, x), tensor)
        return self.made[function, tensor]

    def moved(self, function: Expr, load: Expr, like: Tensor, steps: int) -> Tensor | None:
        """Returns a function of a load in `like`'s variables as a view of codes, if anything is gained by that."""
        size = current(like.size)
        function, load = self.source(function, load, size)
        if load.op != "load":
            return None
        if CheapConversions()(function).op == "held":  # it undoes a dequantiser
            return generate(like.shape, lambda *_: load)
        base, base_size = load.attr, current(load.attr.size)
        is_worthwhile = base_size != size or isinstance(self.graph.definition(base), Concat)
        if base is like or not is_worthwhile or not self.is_computed(base) or base_size > MOST_WASTE * size:
            return None
        codes = self.quantised(function, base, steps + 1)
        is_same = load.args[1:] == like.variables and base.extents == like.extents
        return codes if is_same else generate(like.shape, lambda *_: codes[load.args[1:]])


def move_quantizers(graph: SegmentGraph, options: Options) -> None:
    """Only quantisers with one constant scale and zero point move."""
    mover = _Mover(graph)
    for primitive in graph.primitives() if options.allows("fusion") else ():
        result = primitive.outputs[0]
        if isinstance(primitive, Map) and as_quantizer(primitive.value) and (found := _as_function(primitive)):
            mover.passed.clear()
            if mover.is_computed(result) and (codes := mover.moved(*found, result, 0)):
                graph.redefine(result, codes, mover.passed)
