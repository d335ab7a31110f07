"""ONNX Runtime's fused matrix products."""

import numpy as np

from onnxgpu.validation.reference.evaluation import Array
from onnxgpu.validation.reference.overrides.elementwise import named_activation
from onnxgpu.validation.reference.registry import microsoft


@microsoft("FusedMatMul")
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    return np.asarray(alpha * (_operand(a, transA, transBatchA) @ _operand(b, transB, transBatchB)))


def _operand(x: Array, transposed: int, rows_first: int) -> Array:
    if rows_first:
        x = np.moveaxis(x, 0, -2)
    return x.swapaxes(-1, -2) if transposed and x.ndim > 1 else x


@microsoft("FusedGemm")
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Array:
    y = fused_matmul(a, b, alpha=alpha, transA=transA, transB=transB)
    if c is not None and beta:
        y = y + beta * c
    second = activation_gamma if activation == "Selu" else activation_beta
    return named_activation(activation, activation_alpha, second)(y) if activation else y
