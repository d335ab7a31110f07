"""Products whose kernels take constant weights into registers: encoded weights, and any weights for few rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxgpu.codegen import cpp
from onnxgpu.codegen.product import OperandForm, Packing, Product
from onnxgpu.codegen.writer import Block
from onnxgpu.ir.dtypes import FLOAT32, DType
from onnxgpu.ir.expr import Expr, index, variable
from onnxgpu.ir.tensor import Index, Tensor

FRAGMENT_N, FRAGMENT_K = 16, 64  # the weights that a warp fetches at once (kernels/common/packed_weights.cuh)
STEP_BYTES = 128  # of each row of A, in one step along K
INPUT, TOTAL = "input", "total"  # the names of a prologue's placeholders; the totals' end in their numbers


@dataclass(frozen=True)
class Encoding:
    """How codes stand for weights: as (code - zero) * scale, with a scale for each `block` of a column."""

    code_type: DType  # unsigned, or a float
    block: int
    zero: int | None  # if None, each scale has one beside it
    levels: tuple[float, ...]  # if there are any, a code stands for one of them
    is_staggered: bool  # whether blocks start at a different place in each column

    def code_name(self, element: DType) -> str:
        """Returns the C++ type of a code. That of a table lists up to three of the levels' bytes, lowest first."""
        if not self.levels:
            return cpp.storage_type(self.code_type)
        values = np.array(self.levels, "<f4" if element is FLOAT32 else "<f2")
        planes = values.view(np.uint8).reshape(len(values), -1).T[-3:].copy().view("<u4")
        names = (f"BytePlane<{', '.join(f'{word:#x}u' for word in plane)}>" for plane in planes)
        return f"Levels<{', '.join(names)}>"


@dataclass(frozen=True)
class PackedWeights:
    """A constant matrix in the order of `packing`: its values, or with an encoding its codes and scales."""

    tensors: tuple[Tensor, ...]
    packing: Packing
    encoding: Encoding | None = None

    @property
    def columns(self) -> int:
        """How many columns are stored, with those that fill the last band."""
        shape = self.tensors[0].shape
        return int(shape[1] if self.encoding is None else shape[0] * FRAGMENT_N)

    @property
    def steps(self) -> int:
        """How many fragments lie along K."""
        return int(self.tensors[0].shape[self.encoding is not None])

    @property
    def registers(self) -> int:
        """How many registers of each thread hold one fragment."""
        if self.encoding is None:
            return 16
        scales = self.tensors[1]
        words = int(scales.shape[-1]) * scales.dtype.itemsize // 4
        if self.encoding.is_staggered:
            return self.encoding.code_type.bits + 2 * (2 * words + scales.dtype.itemsize // 2 + 1)
        return self.encoding.code_type.bits + words * (1 if self.encoding.block % FRAGMENT_K == 0 else 2)

    def type_name(self, element: DType) -> str:
        """Returns the C++ type that fetches its fragments and decodes them to `element`."""
        if (encoding := self.encoding) is None:
            return f"PlainWeights<{cpp.storage_type(element)}, {self.columns}>"
        types = f"{cpp.storage_type(element)}, {encoding.code_name(element)}, {cpp.storage_type(self.tensors[1].dtype)}"
        zero = "STORED_ZEROS" if encoding.zero is None else encoding.zero
        sizes = f"{encoding.code_type.bits}, {self.steps}, {encoding.block}"
        return f"EncodedWeights<{types}, {sizes}, {zero}{', true' * encoding.is_staggered}>"


class PackedProduct(Product):
    """The product of A with a packed matrix, whose tensors follow A among its operands."""

    def __init__(self, a: Tensor, weights: PackedWeights, form: OperandForm, others: Sequence[Expr] = ()):
        super().__init__((a, *weights.tensors), None, 1, form, STEP_BYTES, weights.packing, others)
        self.weights = weights

    def write_weights(self, part: Block, reads: Sequence[Expr]) -> None:
        """Writes the types `Element` and `Weights`, and a function that returns the matrix."""
        pointers = [part.writer.pointer(read.attr) for read in reads[1 : len(self.operands)]]
        part.line(f"using Element = {cpp.storage_type(self.element)};")
        part.line(f"using Weights = {self.weights.type_name(self.element)};")
        part.line(f"DEVICE Weights weights() {{ return {{{', '.join(pointers)}}}; }}")


class EncodedProduct(PackedProduct):
    """A product of many rows with encoded weights, which are decoded on their way to shared memory."""


class FewRowsProduct(PackedProduct):
    """A product of at most `most_rows` rows with constant weights.

    With a `prologue`, its operand is not A itself, but what A is computed from. All expressions of the prologue but the
    last are summed along each row, in turn, and the last is A. They are written in `prologue_variables`, constants, the
    placeholder INPUT for the operand, and the placeholders TOTAL for the sums so far.
    """

    def __init__(
        self, a: Tensor, weights: PackedWeights, form: OperandForm, most_rows: int, prologue: Sequence[Expr]
    ) -> None:
        super().__init__(a, weights, form, prologue)
        self.most_rows = most_rows

    @property
    def has_quads(self) -> bool:
        return False


def prologue_variables(a: Tensor) -> Index:
    """Returns the row and the position along K."""
    return variable("a_row", a.extents[0]), variable("a_column", index(int(a.shape[1])))
