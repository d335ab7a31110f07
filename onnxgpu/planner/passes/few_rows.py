"""Gives products of a few rows with constant weights to the kernel that streams weights at the speed of memory.

Such a product is short, so launches count. It takes the norm before it as its prologue.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from onnxgpu.codegen import backends
from onnxgpu.codegen.packed_weights import STEP_BYTES, FewRowsProduct, PackedWeights
from onnxgpu.codegen.product import OperandForm, k_bytes_for
from onnxgpu.ir.dtypes import FLOAT32
from onnxgpu.ir.quantized_weights import QuantizedWeights, as_quantized
from onnxgpu.ir.sizes import is_small
from onnxgpu.ir.tensor import GatedMatMul, MatMul, Primitive, Tensor
from onnxgpu.plan.options import Options
from onnxgpu.planner.matching.row_prologue import prologue_for
from onnxgpu.planner.passes.tiers import is_few, matmul_element, matrix_lanes, options_for_product
from onnxgpu.planner.passes.weight_packing import pack_codes, pack_matrix
from onnxgpu.planner.segment_graph import SegmentGraph

ROW_BOUNDS = (1, 4, 16)  # a free number of rows gets a plan for each of these ranges
MOST_PROLOGUE_ROWS = 4
MOST_PROLOGUE_BYTES = 32 * 1024  # of A, which a block then holds in shared memory
# One row times fewer 16-bit weights is quicker as a reduction, whose blocks take single columns, unless launches merge.
FEWEST_WEIGHTS = 1 << 22


@dataclass(frozen=True)
class _Candidate:
    """A product that the kernel could take."""

    product: MatMul
    form: OperandForm
    most_rows: int
    quantized: QuantizedWeights | None

    def packed(self, graph: SegmentGraph, options: Options) -> PackedWeights:
        element, result = self.form.element, self.product.outputs[0].dtype
        if self.quantized is not None:
            return pack_codes(graph, self.quantized, element, result)
        return pack_matrix(graph, self.product.b, element, matrix_lanes(self.product, element, result, options))[0]


def _candidate(product: MatMul, options: Options) -> _Candidate | None:
    result, a, b = product.outputs[0], product.a, product.b
    if result.is_constant or not b.is_constant or b.rank != 2 or any(map(is_few, b.shape)):
        return None
    options = options_for_product(result, (a, b), options, [])
    element, quantized = matmul_element(product, options), as_quantized(b)
    backend = next((x for x in backends.candidates(element, options) if x.few_rows), None)
    if element is None or backend is None:
        return None
    if quantized is None and (element.itemsize != 2 or k_bytes_for(b.shape[0], element) != STEP_BYTES):
        return None
    if not is_small(a.shape[0], ROW_BOUNDS[-1]):
        return None
    rows = a.shape[0] if isinstance(a.shape[0], int) else next(x for x in ROW_BOUNDS if is_small(a.shape[0], x))
    return _Candidate(product, backend.operand_form(element), rows, quantized)


def _rewrite(
    graph: SegmentGraph, found: _Candidate, consumers: Mapping[Tensor, Sequence[Primitive]], options: Options
) -> None:
    a, result, element, rows = found.product.a, found.product.outputs[0], found.form.element, found.most_rows
    fits = rows <= MOST_PROLOGUE_ROWS and rows * a.shape[1] * element.itemsize <= MOST_PROLOGUE_BYTES
    prologue = prologue_for(graph, a, consumers) if fits and options.allows("fusion") else None
    if prologue and prologue.operand.dtype is FLOAT32 and options.precision == "fp16":
        prologue = None  # as an operand, the norm's input would be stored in float16, for which it may be too large
    is_small = rows == 1 and found.quantized is None and found.product.b.size < FEWEST_WEIGHTS
    if is_small and prologue is None and not isinstance(found.product, GatedMatMul):
        return
    operand, expressions = (a, ()) if prologue is None else (prologue.operand, prologue.expressions)
    product = FewRowsProduct(operand, found.packed(graph, options), found.form, rows, expressions)
    graph.redefine(result, Tensor(result.shape, result.dtype, product), () if prologue is None else prologue.absorbed)


def use_few_rows_kernels(graph: SegmentGraph, options: Options) -> None:
    candidates = [found for x in graph.primitives() if isinstance(x, MatMul) and (found := _candidate(x, options))]
    consumers = graph.consumers() if candidates else {}
    for found in candidates:
        _rewrite(graph, found, consumers, options)
