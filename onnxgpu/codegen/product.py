"""A matrix product or convolution that has been given to a back end, and its view as a batch of GEMMs."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from onnxgpu.codegen.group import CodegenContext
from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.dtypes import DType
from onnxgpu.ir.expr import TRUE, Expr, index, variable
from onnxgpu.ir.sizes import Dim, current, is_small, unflatten, volume
from onnxgpu.ir.tensor import Contraction, Index, Tensor, Window
from onnxgpu.ir.traverse import loads_in
from onnxgpu.ir.views import replaced

SUMS = "sums"  # the name of the placeholder for a product's result, whose operands are the position
PAIRED_COLUMNS = 8  # divides the width of a product whose epilogue may read both columns of a pair
ROW_ALIGNMENT = 16  # bytes, which the copies of operands for tensor cores need


@dataclass(frozen=True)
class OperandForm:
    """How a back end takes a product's operands. A is always K-major: contiguous along K."""

    tier: str  # the back end's name
    element: DType  # in memory
    alignment: int  # of each row, in bytes
    b_may_be_n_major: bool


@dataclass(frozen=True)
class Packing:
    """The order of constant weights for tensor cores: [groups * steps, N, one step's K], each tap in whole steps.

    Within each band of 4 * lanes columns, they are permuted so that a thread accumulates `lanes` adjacent columns.
    With one lane they keep their order, and the epilogue is that of kernels/common/unaligned_rows.cuh.
    """

    lanes: int
    steps_per_tap: int

    def column_at(self, place: Expr) -> Expr:
        lanes = max(self.lanes, 2)
        band = 4 * lanes
        pair, thread, half = unflatten(place % band, (lanes // 2, 4, 2))
        return place // band * band + thread * lanes + pair * 2 + half

    def place_of(self, column: Expr) -> Expr:
        lanes = max(self.lanes, 2)
        thread, pair, half = unflatten(column % (4 * lanes), (4, lanes // 2, 2))
        return column - column % (4 * lanes) + pair * 8 + thread * 2 + half


class Product(Contraction):
    """A MatMul (no window) or a Conv, once its back end is chosen."""

    splits = 1  # of K. Their sums follow each other along the result's `row_axis`

    def __init__(
        self,
        operands: Sequence[Tensor],
        window: Window | None,
        groups: int,
        form: OperandForm,
        k_bytes: int = 0,
        packing: Packing | None = None,
        others: Sequence[Expr] = (),
    ) -> None:
        """`k_bytes` is how much of K one step of a tensor-core kernel takes. `others` are further expressions."""
        super().__init__((*operands, *(load.attr for load in loads_in(others))))
        self.operands, self.others = tuple(operands), tuple(others)
        self.window, self.groups, self.k_bytes, self.packing = window, groups, k_bytes, packing
        self.form, self.tier, self.element, self.alignment = form, form.tier, form.element, form.alignment
        self.is_constant &= not any(x.symbolic for x in others)

    def in_splits(self, count: int) -> Self:
        """Returns a product of the same operands that has no result yet."""
        split = copy.copy(self)
        split.splits, split.outputs = count, []
        return split

    def with_a(self, a: Tensor) -> Self:
        """Returns a product of another A that has no result yet."""
        product = self.in_splits(self.splits)
        product.operands = (a, *self.operands[1:])
        product.inputs = tuple(dict.fromkeys(a if x is self.operands[0] else x for x in self.inputs))
        return product

    def on_tier(self, tier: str) -> Self:
        """Returns the same product for another back end, which takes the operands as they are."""
        moved = copy.copy(self)
        moved.tier, moved.form = tier, dataclasses.replace(self.form, tier=tier, b_may_be_n_major=False)
        return moved

    def element_of(self, operand: int) -> DType:
        """Returns an operand's type in memory. Bytes may be of one kind on one side and of another on the other."""
        return self.element if self.element.is_float and self.element.itemsize > 1 else self.operands[operand].dtype

    @property
    def row_axis(self) -> int:
        """The outermost axis of the result that is part of M, which A has too."""
        return -2 if self.window is None else 0

    @property
    def column_axis(self) -> int:
        """The axis of the result that is N, which is also the axis of A that holds the channels."""
        return -1 if self.window is None else 1

    @property
    def holds_pairs(self) -> bool:
        """Whether each even column ends in one thread with the next, so that the epilogue may read both."""
        is_plain = self.packing is not None and self.window is None and self.splits == 1
        return is_plain and self.outputs[0].shape[self.column_axis] % PAIRED_COLUMNS == 0

    @property
    def has_quads(self) -> bool:
        """Whether four adjacent threads finish each band of a row, so that the epilogue may sum along it."""
        return self.packing is not None and self.packing.lanes > 1 and self.window is None and self.splits == 1

    def contiguous_axes(self, operand: int) -> tuple[int, ...]:
        """Returns an operand's axes of which one should be contiguous, or must be for tensor cores."""
        if operand == 0:
            return (self.column_axis,)
        if self.packing is not None or self.window is not None:
            return (-1,)
        return (-2, -1) if self.form.b_may_be_n_major else (-2,)


def k_bytes_for(channels: Dim, element: DType) -> int:
    """Returns the widest step along K that adds little padding to so many channels of packed weights."""
    if not isinstance(channels, int):
        return 128
    nbytes = channels * element.itemsize
    return next((width for width in (128, 64) if -nbytes % width <= nbytes // 3), 32)


def typical(context: CodegenContext, extent: Expr, least_limit: int = 64) -> int:
    """Returns a size to choose tiles by. A symbolic one stands for a range, whose ends become guards."""
    size = context.assumptions.size(extent)
    if isinstance(size, int):
        return size
    limits = (limit for limit in (64, 256, 1024, 4096, 16384) if limit >= least_limit)
    return next((limit // 2 for limit in limits if is_small(size, limit)), max(current(size), 32768))


class Problem:
    """A product as `batches` GEMMs, with M `rows`, N `columns` and a K of `k`.

    A convolution is an implicit GEMM: its batches are its groups, M its images by pixels, and K its taps by channels.
    With split-K, each split counts as a batch, and `group` is the batch that it is a split of.
    """

    def __init__(self, product: Product, result: Tensor) -> None:
        self.product, self.result, self.accumulator = product, result, result.dtype.compute
        a, extents, axis = product.operands[0], result.extents, product.row_axis % result.rank
        extents = extents if product.splits == 1 else replaced(extents, axis, a.extents[axis])
        if product.window is None:
            self.batch_extents, self.row_extents, self.columns = extents[:-2], extents[-2:-1], extents[-1]
            self.channels, self.taps = a.extents[-1], index(1)
        else:
            self.batch_extents, self.row_extents = (index(product.groups),), (extents[0], *extents[2:])
            self.columns, self.channels = extents[1] // product.groups, a.extents[1] // product.groups
            self.taps = volume(map(index, product.window.kernel))
        self.batches, self.rows = volume(self.batch_extents) * product.splits, volume(self.row_extents)
        self.k = self.taps * self.channels
        self.batch, self.row = variable("batch", self.batches), variable("m", self.rows)
        self.group, self.split = self.batch // product.splits, self.batch % product.splits
        self.batch_position = unflatten(self.group, self.batch_extents)
        self.row_position = unflatten(self.row, self.row_extents)

    def position(self, column: Expr) -> Index:
        """Returns the position in the result of a column, at the current batch and row."""
        row = self.split * self.row_extents[0] + self.row_position[0]
        if self.product.window is None:
            return (*self.batch_position, row, column)
        return (row, self.group * self.columns + column, *self.row_position[1:])

    def source(self, tap: Expr, channel: Expr) -> tuple[Index, Expr]:
        """Returns the position in A of a tap and channel, and whether that is inside A rather than its padding."""
        window = self.product.window
        if window is None:
            return (*self.batch_position, self.row, channel), TRUE
        (image, *pixel), sizes = self.row_position, self.product.operands[0].extents[2:]
        at = window.source(pixel, unflatten(tap, window.kernel))
        is_inside = scalar.all_of(scalar.within(x, size) for x, size in zip(at, sizes, strict=True))
        return (image, self.group * self.channels + channel, *at), is_inside

    @property
    def lanes(self) -> int:
        """How many columns a thread finishes at once on tensor cores. Four threads' pairs of floats fill a sector."""
        if self.product.packing is not None:
            return self.product.packing.lanes
        return 8 if self.product.element.itemsize == 2 and algebra.content(self.columns) % 8 == 0 else 2
