"""Matrix products."""

from __future__ import annotations

from onnxgpu.errors import ModelError
from onnxgpu.ir import products, views
from onnxgpu.ir.dtypes import FLOAT64
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.arithmetic import require_one_type
from onnxgpu.ops.registry import op


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    require_one_type(a, b)
    if not (a.dtype.is_float or a.dtype.is_integer):
        raise ModelError(f"its operands must hold real numbers, not {a.dtype}")
    return products.matmul(a, b)


def _scaled(x: Expr, factor: float) -> Expr:
    return x * factor if x.dtype.is_float or factor.is_integer() else (x.cast(FLOAT64) * factor).cast(x.dtype)


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if a.rank != 2 or b.rank != 2:
        raise ModelError(f"its operands must be matrices, not of shapes {list(a.shape)} and {list(b.shape)}")
    product = matmul(views.transpose(a, (1, 0)) if transA else a, views.transpose(b, (1, 0)) if transB else b)
    if c is None or beta == 0:
        return views.elementwise(lambda x: _scaled(x, alpha), product)
    require_one_type(a, c)
    addend = views.broadcast_to(c, product.shape)
    return views.elementwise(lambda x, y: _scaled(x, alpha) + _scaled(y, beta), product, addend)
