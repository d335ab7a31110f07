"""Products of quantised operands.

The product itself takes plain bytes and gives int32. Zero points become corrections in its epilogue, by
sum (a - p)(b - q) = sum ab - p sum (b - q) - q sum a, which stays exact when int32 wraps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxgpu.errors import ModelError
from onnxgpu.ir import build, products, scalar, views
from onnxgpu.ir.dtypes import FLOAT32, INT32
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.sizes import same
from onnxgpu.ir.tensor import Constant, Index, Layout, Tensor, Window
from onnxgpu.ir.views import elementwise
from onnxgpu.ops.normalization import per_channel
from onnxgpu.ops.quantization.linear import quantized, spread, to_codes, unflipped
from onnxgpu.ops.reductions import reduce_axes
from onnxgpu.ops.signatures import require_broadcast, require_shape, typed_op
from onnxgpu.ops.windows import window_for

_MOST_COPIED_CHANNELS = 15  # so few, as in an image, are copied into the order that tensor cores need anyway
_Operand = tuple[Tensor, Tensor | None]  # values, and a zero point that broadcasts against them unless it is all zero


def _shifting(zero_point: Tensor | None, arrange: Callable[[Tensor], Tensor]) -> Tensor | None:
    """The arranged zero point, or None if it is known to change nothing."""
    if zero_point is None:
        return None
    arranged, source = arrange(zero_point), zero_point.primitive
    if isinstance(source, Constant):
        return arranged if source.array.any() else None
    return None if zero_point[zero_point.variables] is scalar.const(0, zero_point.dtype) else arranged


def _centred(x: Tensor, zero_point: Tensor | None) -> Tensor:
    exact = FLOAT32 if x.dtype.is_float else INT32
    if zero_point is None:
        return views.cast(x, exact)
    return elementwise(lambda v, zero: v.cast(exact) - zero.cast(exact), x, zero_point)


def _corrected(total: Tensor, zero_point: Tensor, sums: Tensor) -> Tensor:
    # The product is read last and so runs last, which makes this its epilogue rather than the tail of the sums' kernel.
    return elementwise(lambda zero, s, t: -zero.cast(INT32) * s + t, zero_point, sums, total)


def along(axis: int, parameter: Tensor, what: str, matrix: Tensor) -> Tensor:
    """A scale or a zero point for the whole of a matrix, or for each of its rows (axis -2) or columns (axis -1)."""
    if same(parameter.size, 1):
        return views.reshape(parameter, ())
    if parameter.rank == 1 and axis == -2:
        parameter = views.reshape(parameter, (*parameter.shape, 1))
    require_broadcast(parameter, what, views.resized(matrix.shape, matrix.rank - 3 - axis, 1))
    return parameter


class MatrixProduct:
    """The product of two quantised operands, with a vector standing as a matrix until `finished` is called."""

    def __init__(self, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> None:
        if a.rank == 0 or b.rank == 0:
            raise ModelError(f"shapes {list(a.shape)} and {list(b.shape)} do not fit a matrix product")
        (a, a_zero), (b, b_zero) = unflipped(a, a_zero), unflipped(b, b_zero)
        self._added_axes = [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1]
        self.a = views.reshape(a, (1, *a.shape)) if a.rank == 1 else a
        self.b = views.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
        a_zero = _shifting(a_zero, lambda zero: along(-2, zero, "the first zero point", self.a))
        b_zero = _shifting(b_zero, lambda zero: along(-1, zero, "the second zero point", self.b))
        self.total = self._multiply((self.a, a_zero), (self.b, b_zero))

    @staticmethod
    def _multiply(left: _Operand, right: _Operand) -> Tensor:
        if left[0].dtype.is_float or right[0].dtype.is_float:
            return products.matmul(views.cast(_centred(*left), FLOAT32), views.cast(_centred(*right), FLOAT32))
        (a, a_zero), (b, b_zero) = left, right
        total = products.matmul(a, b, INT32)
        if a_zero is not None:
            total = _corrected(total, a_zero, reduce_axes("add", _centred(b, b_zero), [b.rank - 2]))
        if b_zero is not None:
            total = _corrected(total, b_zero, reduce_axes("add", _centred(a, None), [a.rank - 1]))
        return total

    def scales(self, a_scale: Tensor, b_scale: Tensor) -> tuple[Tensor, Tensor]:
        rows, columns = along(-2, a_scale, "the first scale", self.a), along(-1, b_scale, "the second scale", self.b)
        return views.cast(rows, FLOAT32), views.cast(columns, FLOAT32)

    def finished(self, y: Tensor) -> Tensor:
        return views.reshape(y, [size for axis, size in enumerate(y.shape, -y.rank) if axis not in self._added_axes])


def requantized(total: Tensor, a_scale: Tensor, b_scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    factor = elementwise(lambda a, b, y: a * b / y.cast(FLOAT32), a_scale, b_scale, y_scale)

    def element(value: Expr, step: Expr, zero: Expr) -> Expr:
        return quantized(value.cast(FLOAT32) * step, zero)

    return to_codes(lambda zero: elementwise(element, total, factor, zero), y_zero)


@typed_op("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    product = MatrixProduct(a, b, a_zero, b_zero)
    return product.finished(product.total)


@typed_op("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    product = MatrixProduct(a, b, a_zero, b_zero)
    y_scale = along(-2, y_scale, "the output's scale", product.total)
    y_zero = along(-2, y_zero, "the output's zero point", product.total)
    return product.finished(requantized(product.total, *product.scales(a_scale, b_scale), y_scale, y_zero))


def single(parameter: Tensor, what: str) -> Tensor:
    if parameter.size != 1:
        raise ModelError(f"{what} must be one value, not of the shape {list(parameter.shape)}")
    return views.reshape(parameter, ())


def _per_filter(parameter: Tensor, result: Tensor) -> Tensor:
    return parameter if parameter.rank == 0 else per_channel(views.reshape(parameter, result.shape[1:2]), result)


class _Border:
    """Sorts a convolution's outputs along one axis into kinds. All whose windows have no padding are of one kind."""

    def __init__(self, window: Window, axis: int, x: Tensor, result: Tensor) -> None:
        size, before, stride = x.shape[2 + axis], window.pads_before[axis], window.strides[axis]
        self._first_inner = self._merged = 0
        if isinstance(size, int) and isinstance(before, int) and before >= 0:
            self._first_inner = -(-before // stride)
            last_inner = min((size + before - window.span(axis)) // stride, result.shape[2 + axis] - 1)
            self._merged = max(0, int(last_inner) - self._first_inner)
        self.kinds = result.shape[2 + axis] - self._merged

    def kind(self, position: Expr) -> Expr:
        return scalar.maximum(scalar.minimum(position, self._first_inner), position - self._merged)

    def position(self, kind: Expr) -> Expr:
        return scalar.where(kind <= self._first_inner, kind, kind + self._merged)


def _weights_inside(weights: Tensor, x: Tensor, window: Window, result: Tensor) -> Tensor:
    """At each output position, the sum of the weights that do not fall on padding."""
    if all(same(pad, 0) for pad in (*window.pads_before, *window.pads_after)):
        return _per_filter(reduce_axes("add", weights, range(1, weights.rank)), result)
    by_tap, borders = reduce_axes("add", weights, [1]), [_Border(window, axis, x, result) for axis in range(x.rank - 2)]

    def term(at: Index, tap: Index) -> Expr:
        source = window.source([border.position(kind) for border, kind in zip(borders, at[:-1], strict=True)], tap)
        return by_tap.load((at[-1], 0, *tap), scalar.all_of(map(scalar.within, source, x.shape[2:])))

    def looked_up(channel: Expr, *pixel: Expr) -> Expr:
        return table[(*map(_Border.kind, borders, pixel), channel)]

    sums = build.reduce("add", (*(border.kinds for border in borders), result.shape[1]), window.kernel, term)
    table = build.stored(sums, Layout())
    return build.generate(result.shape, lambda _, *at: looked_up(*at))


def _window_sums(x: Tensor, weights: Tensor, window: Window, groups: int, result: Tensor) -> Tensor:
    """At each output position, the sum of the inputs that its filter covers."""

    def term(at: Index, point: Index) -> Expr:
        source = (at[0], at[1] * weights.shape[1] + point[0], *window.source(at[2:], point[1:]))
        return views.padded_load(x, source).cast(INT32)

    sums = build.reduce("add", views.resized(result.shape, 1, groups), weights.shape[1:], term)
    return build.generate(result.shape, lambda *at: sums[views.replaced(at, 1, at[1] // (weights.shape[0] // groups))])


def _padded_with(zero_point: Tensor, x: Tensor, window: Window) -> tuple[Tensor, Window]:
    """Returns the input with its padding written out, and the window that is left. One correction then serves."""
    before, after, no_pads = window.pads_before, window.pads_after, (0,) * len(window.kernel)
    if window.kernel[-1] == 1 or all(same(pad, 0) for pad in (*before, *after)):
        return x, window

    def element(image: Expr, channel: Expr, *pixel: Expr) -> Expr:
        at = (image, channel, *(place - pad for place, pad in zip(pixel, before, strict=True)))
        is_inside = scalar.all_of(map(scalar.within, at, x.shape))
        return scalar.where(is_inside, x.load(at, is_inside), zero_point[()])

    sizes = (size + first + last for size, first, last in zip(x.shape[2:], before, after, strict=True))
    return build.generate((*x.shape[:2], *sizes), element), replace(window, pads_before=no_pads, pads_after=no_pads)


def integer_conv(
    x: Tensor, weights: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, window: Window, group: int
) -> Tensor:
    x, x_zero = unflipped(x, x_zero)
    x_zero = _shifting(x_zero, lambda zero: single(zero, "the input's zero point"))
    w_zero = _shifting(w_zero, lambda zero: spread(zero, "the weights' zero point", weights, 0))
    if x_zero is not None and x.shape[1] <= _MOST_COPIED_CHANNELS and group == 1:
        x, window = _padded_with(x_zero, x, window)
    total = products.conv(x, weights, window, group, INT32)
    if x_zero is not None:
        total = _corrected(total, x_zero, _weights_inside(_centred(weights, w_zero), x, window, total))
    if w_zero is not None:
        total = _corrected(total, _per_filter(w_zero, total), _window_sums(x, weights, window, group, total))
    return total


@typed_op("ConvInteger")
def conv_integer(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    kernel = [int(size) for size in weights.shape[2:]]
    if kernel_shape and list(kernel_shape) != kernel:
        raise ModelError(f"kernel_shape {list(kernel_shape)} does not match weights of shape {list(weights.shape)}")
    window = window_for(x, kernel, strides, dilations, pads, auto_pad)
    return integer_conv(x, weights, x_zero, w_zero, window, group)


@typed_op("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    total = conv_integer(
        *(x, weights, x_zero, w_zero),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        require_shape(bias, "the bias", total.shape[1])
        total = elementwise(Expr.__add__, total, per_channel(bias, total))
    return requantized(
        total,
        single(x_scale, "the input's scale"),
        _per_filter(spread(w_scale, "the weights' scale", weights, 0), total),
        single(y_scale, "the output's scale"),
        single(y_zero, "the output's zero point"),
    )
