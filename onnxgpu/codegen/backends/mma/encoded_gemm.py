"""GEMMs with encoded weights on mma.sync, which decode them into the ring of kernels/mma/mma_gemm.cuh."""

from __future__ import annotations

from onnxgpu.codegen.backends.chunks import is_in_chunks
from onnxgpu.codegen.backends.mma.gemm import MmaGemm
from onnxgpu.codegen.packed_weights import EncodedProduct
from onnxgpu.codegen.product import Product
from onnxgpu.codegen.writer import Block
from onnxgpu.ir.expr import Expr, index


class MmaEncodedGemm(MmaGemm):
    product: EncodedProduct
    is_encoded = True

    @staticmethod
    def can_read(product: Product, operand: int, read: Expr) -> bool:
        return operand > 0 or is_in_chunks(product, operand, read)

    @property
    def stored_columns(self) -> Expr:
        return index(self.product.weights.columns)

    def write_b(self, part: Block, step: Expr, chunk: Expr, channel: Expr) -> None:
        self.product.write_weights(part, self.expressions)
        part.line("using B = Element;")
