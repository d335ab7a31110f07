"""How cp.async reads an operand: in aligned chunks of 16 bytes along its contiguous axis."""

from __future__ import annotations

import math

from onnxgpu.codegen.product import Product
from onnxgpu.codegen.writer import Block
from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.expr import TRUE, ZERO, Expr

CHUNK_BYTES, WORD_BYTES = 16, 4


def is_in_chunks(product: Product, operand: int, read: Expr, alignment: int = CHUNK_BYTES) -> bool:
    """Returns whether an operand has the product's type, and rows that are contiguous and aligned."""
    if read.op != "read" or read.args[0] is not TRUE or read.attr.dtype is not product.element_of(operand):
        return False
    inner = product.operands[operand].variables[product.contiguous_axes(operand)[0]]
    start = read.args[1] - inner
    return inner not in start.variables and algebra.content(start) * read.attr.dtype.itemsize % alignment == 0


def write_chunk(
    part: Block,
    signature: str,
    read: Expr,
    left: Expr,
    is_inside: Expr = TRUE,
    in_words: bool = False,
    step: Expr = ZERO,
) -> None:
    """Writes a function that returns the chunk which starts at a read, where `left` elements remain in its row.

    `step` is a part of the offset that is added even where there is no chunk, so that a loop can keep the rest.
    """
    nbytes = scalar.where(is_inside, scalar.clamp(left * read.attr.dtype.itemsize, 0, CHUNK_BYTES), 0)
    offset = scalar.where(nbytes > 0, read.args[1] - step, ZERO) + step
    unit = math.gcd(algebra.content(left) * read.attr.dtype.itemsize, CHUNK_BYTES)
    with part.nested(f"DEVICE Chunk {signature}") as body:
        body.line(
            f"return {{{body.address(read.attr, offset)}, int({body.value(nbytes)}), {unit}{', true' * in_words}}};"
        )
