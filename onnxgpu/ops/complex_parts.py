"""Expressions only move complex numbers. Arithmetic works on their parts, as a last axis of two floats."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.codegen.custom import CustomCall, custom
from onnxgpu.ir import build
from onnxgpu.ir.dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, DType
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import Dim, ceil_div, product
from onnxgpu.ir.tensor import Tensor
from onnxgpu.plan.data import Launch

THREADS = 256


def _reinterpreted(x: Tensor, shape: Sequence[Dim], dtype: DType) -> Tensor:
    if x.is_empty:
        return build.full(shape, 0, dtype)
    count = product(shape)

    def emit(call: CustomCall) -> list[Launch]:
        reads, writes = {"source": call.inputs[0]}, {"destination": call.outputs[0]}
        blocks, sizes, types = ceil_div(count, THREADS), {"count": count}, {"Element": dtype}
        return [call.launch("reinterpret.cuh", blocks, THREADS, reads=reads, writes=writes, sizes=sizes, types=types)]

    return custom([x], [(shape, dtype)], emit)[0]


def split_parts(x: Tensor) -> Tensor:
    return _reinterpreted(x, (*x.shape, 2), FLOAT32 if x.dtype is COMPLEX64 else FLOAT64)


def join_parts(x: Tensor) -> Tensor:
    return _reinterpreted(x, x.shape[:-1], COMPLEX64 if x.dtype is FLOAT32 else COMPLEX128)


def complex_product(a: Sequence[Expr], b: Sequence[Expr]) -> tuple[Expr, Expr]:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
