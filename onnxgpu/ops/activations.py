"""Activation functions."""

from __future__ import annotations

import math

from onnxgpu.errors import ModelError
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.scalar import apply, clamp, maximum, where
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ir.views import elementwise
from onnxgpu.ops.registry import op


def logistic(x: Expr) -> Expr:
    return 1 / (1 + apply("exp", -x))


def gaussian_unit(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2u, which does not cancel
        return x * logistic(x * (x * x * (0.044715 * math.sqrt(8 / math.pi)) + math.sqrt(8 / math.pi)))
    if approximate != "none":
        raise ModelError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


@op("Relu")
def relu(x: Tensor) -> Tensor:
    return elementwise(lambda v: maximum(v, 0), x)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return elementwise(lambda v: where(v.widen() < 0, v * alpha, v), x)


@op("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return elementwise(logistic, x)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return elementwise(lambda v: clamp(v * alpha + beta, 0, 1), x)


@op("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return elementwise(lambda v: v * clamp(v * (1 / 6) + 0.5, 0, 1), x)


@op("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return elementwise(lambda v: gaussian_unit(v, approximate), x)
