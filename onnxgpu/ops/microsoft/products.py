"""Products and convolutions with their neighbours fused in, or with quantised operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxgpu.errors import ModelError
from onnxgpu.ir import products, views
from onnxgpu.ir.build import constant, full, generate, stored
from onnxgpu.ir.dtypes import FLOAT32, INDEX, INT8, INT32, UINT8
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.scalar import where
from onnxgpu.ir.sizes import ceil_div, product
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ir.views import elementwise
from onnxgpu.ops.convolution import conv
from onnxgpu.ops.linear_algebra import gemm
from onnxgpu.ops.lookups import table_row
from onnxgpu.ops.microsoft.activations import activated, plus_bias
from onnxgpu.ops.microsoft.domain import INTEGER, microsoft_op, refuse, replaceable_op
from onnxgpu.ops.microsoft.embeddings import field
from onnxgpu.ops.quantization.linear import dynamic_quantize_linear
from onnxgpu.ops.quantization.products import MatrixProduct
from onnxgpu.ops.signatures import FLOAT, FLOATS, TypeVariable, require_choice, require_shape

FEW_ROWS = 8  # up to here, reading the weights takes longer than multiplying by them

_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1),
)
BNB4_LEVELS = ((*_FP4, *(-level for level in _FP4)), _NF4)  # by quant_type, then by code

_LEFT_BYTES, _RIGHT_BYTES = TypeVariable("A", (INT8, UINT8)), TypeVariable("B", (INT8, UINT8))


def _arranged(x: Tensor, is_transposed: int, has_rows_first: int) -> Tensor:
    if x.rank < 2:
        return x
    x = views.move_axis(x, 0, -2) if has_rows_first else x
    return views.move_axis(x, -1, -2) if is_transposed else x


@replaceable_op("TransposeMatMul", FLOAT)
@microsoft_op("FusedMatMul", FLOAT)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    y = products.matmul(_arranged(a, transA, transBatchA), _arranged(b, transB, transBatchB))
    return elementwise(lambda x: x * alpha, y)


@microsoft_op("FusedGemm", FLOAT)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return activated(y, activation, (activation_alpha, activation_gamma if activation == "Selu" else activation_beta))


@microsoft_op("FusedConv", FLOAT)
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    y = conv(
        *(x, weights, bias),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    require_shape(addend, "the addend", *y.shape)
    return activated(y if addend is None else elementwise(Expr.__add__, y, addend), activation, activation_params)


@microsoft_op("MatMulIntegerToFloat", _LEFT_BYTES, _RIGHT_BYTES, FLOAT, FLOAT, _LEFT_BYTES, _RIGHT_BYTES, FLOAT)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    multiplied = MatrixProduct(a, b, a_zero, b_zero)
    y = elementwise(
        lambda total, row, column: (total.cast(FLOAT32) * (row * column)).narrow(b_scale.dtype),
        multiplied.total,
        *multiplied.scales(a_scale, b_scale),
    )
    return multiplied.finished(plus_bias(y, bias))


@microsoft_op("DynamicQuantizeMatMul", FLOAT, _RIGHT_BYTES, FLOAT, _RIGHT_BYTES, FLOAT)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    quantized, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(quantized, b, a_scale, b_scale, a_zero, b_zero, bias)


def require_depth(a: Tensor, depth: int) -> None:
    if a.rank == 0 or a.shape[-1] != depth:
        raise ModelError(f"its input of shape {list(a.shape)} does not have rows of K = {depth} values")


def _rows_of(x: Tensor, what: str, rows: int, length: int) -> Tensor:
    if x.size != rows * length:
        raise ModelError(f"{what} must hold {rows} rows of {length} values, not the shape {list(x.shape)}")
    return views.reshape(x, (rows, length))


def product_with_packed(
    a: Tensor, columns: int, depth: int, weight: Callable[[Expr, Expr], Expr], per_byte: int
) -> Tensor:
    """Returns the product with weight(column, k). The planner keeps constant weights packed, but not an input's."""
    matrix = generate((depth, columns), lambda k, n: weight(n, k))
    if matrix.is_constant:
        return products.matmul(a, matrix)
    if product(a.shape[:-1]) <= FEW_ROWS:
        return products.product_by_bytes(a, columns, weight, per_byte, a.dtype)
    return products.matmul(a, views.transpose(stored(generate((columns, depth), weight)), (1, 0)))


@microsoft_op(
    "MatMulNBits", FLOAT, TypeVariable("", (UINT8,)), FLOAT, TypeVariable("", (UINT8, *FLOATS)), INTEGER, FLOAT
)
def matmul_n_bits(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    block_of_row: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,  # only permits a runtime to be less accurate
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Tensor:
    """Multiplies by weights of 2, 4 or 8 bits. They stay packed in memory."""
    refuse(weight_prepacked=weight_prepacked)
    require_choice("bits", bits, 2, 4, 8)
    if min(K, N, block_size) < 1 or block_size * bits % 8:
        raise ModelError("K, N and block_size must be positive, and a block must fill whole bytes")
    require_depth(a, K)
    if packed.rank == 3 and packed.is_empty:  # an adapter that is switched off
        return plus_bias(full((*a.shape[:-1], N), 0, a.dtype), bias)
    blocks = int(ceil_div(K, block_size))
    packed = _rows_of(packed, "the weights", N, blocks * block_size * bits // 8)
    scales = _rows_of(scales, "the scales", N, blocks)
    if zero_points is not None:
        length = int(ceil_div(blocks * bits, 8)) if zero_points.dtype is UINT8 else blocks
        zero_points = _rows_of(zero_points, "the zero points", N, length)
    if block_of_row is not None and (block_of_row.rank != 1 or block_of_row.shape[0] < K):
        raise ModelError(f"g_idx must be a vector of at least {K} values, not of shape {list(block_of_row.shape)}")

    def weight(n: Expr, k: Expr) -> Expr:
        block = k // block_size if block_of_row is None else table_row(block_of_row.load((k,), k < K), blocks)
        zero: Expr | int = 1 << bits - 1
        if zero_points is not None:
            code = field(zero_points, (n, block), bits) if zero_points.dtype is UINT8 else zero_points[n, block]
            zero = code.cast(FLOAT32)
        return ((field(packed, (n, k), bits).cast(FLOAT32) - zero) * scales[n, block].cast(FLOAT32)).narrow(a.dtype)

    return plus_bias(product_with_packed(a, N, K, weight, 8 // bits), bias)


@microsoft_op("MatMulBnb4", FLOAT, TypeVariable("", (UINT8,)), FLOAT)
def matmul_bnb4(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,  # only keeps a runtime from merging the unpacking with the product
    transB: int = 1,
) -> Tensor:
    """Multiplies by bitsandbytes' 4-bit weights. Blocks run on across rows, and a byte's high half comes first."""
    require_choice("quant_type", quant_type, 0, 1)
    require_choice("transB", transB, 1)  # 0 is for training
    if min(K, N, block_size) < 1:
        raise ModelError("K, N and block_size must be positive")
    require_depth(a, K)
    packed = _rows_of(packed, "the weights", 1, (N * K + 1) // 2)
    scales = _rows_of(scales, "the scales", 1, int(ceil_div(N * K, block_size)))
    levels = constant(np.array(BNB4_LEVELS[quant_type], np.float32))

    def weight(column: Expr, k: Expr) -> Expr:
        at = column * K + k
        byte = packed[0, at // 2].cast(INT32)
        code = where((at % 2).eq(0), byte >> 4, byte) & 15
        return (levels[code.cast(INDEX)] * scales[0, at // block_size].cast(FLOAT32)).narrow(a.dtype)

    return product_with_packed(a, N, K, weight, 2)
