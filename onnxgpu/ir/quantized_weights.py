"""Recognises a constant matrix as codes with their scales, from its expression and whichever operators spelled it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from onnxgpu.ir import algebra, dtypes, scalar
from onnxgpu.ir.build import constant
from onnxgpu.ir.dtypes import FLOAT16, FLOAT32, INDEX, DType
from onnxgpu.ir.expr import TRUE, ZERO, Expr, index, variable
from onnxgpu.ir.folding import represent
from onnxgpu.ir.sizes import ceil_div
from onnxgpu.ir.tensor import Concat, Constant, Interleaved, Map, Tensor, variables_for
from onnxgpu.ir.traverse import Substitution, masked, substitute, walk

OCTET = 8  # weights along K that are decoded together, and of which blocks are multiples
LEVELS = 16  # in a table that codes stand for
_SHORTEST_PIECE = 32  # of a staggered block, for which a copy of the scale is cheaper than decoding the stagger
_UNSIGNED = {2: dtypes.UINT2, 4: dtypes.UINT4, 8: dtypes.UINT8}
_FLOAT_CODES = (
    *(dtypes.FLOAT8E4M3FN, dtypes.FLOAT8E4M3FNUZ, dtypes.FLOAT8E5M2, dtypes.FLOAT8E5M2FNUZ),
    dtypes.FLOAT4E2M1,
)
_MOST_DEPTH = 24  # of the maps that are looked through


@dataclass(frozen=True)
class QuantizedWeights:
    """A K by N matrix whose element is (code - zero) * scale, or with a table of `levels` levels[code] * scale.

    The code, the zero and the scale are expressions in its variables. The last two are float32, and are the same
    throughout each `block` of a column. Blocks that run on from one column to the next are staggered: a column's first
    one starts `lead` weights before it.
    """

    shape: tuple[int, int]
    dtype: DType
    code_type: DType  # the narrowest type that holds the codes
    levels: tuple[float, ...]
    block: int
    code: Expr
    zero: Expr
    scale: Expr
    lead: Expr

    @property
    def form(self) -> tuple[object, ...]:
        """What matrices must have in common to stay quantised when they are joined."""
        return self.code_type, self.code.dtype, self.levels, self.block

    @property
    def is_staggered(self) -> bool:
        return self.lead is not ZERO

    def at(self, x: Expr, k: Expr, n: Expr) -> Expr:
        """Returns the code, the zero, the scale or the lead at a position."""
        return substitute(x, variables_for(self.shape), (k, n))

    def element(self, k: Expr, n: Expr) -> Expr:
        if self.levels:
            unscaled = constant(np.array(self.levels, np.float32))[self.code.cast(INDEX)]
        else:
            unscaled = self.code.cast(FLOAT32) - self.zero
        return self.at(unscaled * self.scale, k, n).narrow(self.dtype)


class _Blocks(NamedTuple):
    """Runs of a column that have one length, and of which the first starts `lead` before the column."""

    length: int
    lead: Expr = ZERO


def as_quantized(matrix: Tensor) -> QuantizedWeights | None:
    """Returns a constant matrix as codes of 2, 4 or 8 bits with their scales, if that is how it is computed."""
    if not matrix.is_constant or matrix.rank != 2 or matrix.dtype.compute is not FLOAT32 or matrix.dtype.bits < 16:
        return None
    shape = int(matrix.shape[0]), int(matrix.shape[1])
    if min(shape) < OCTET:
        return None
    if isinstance(matrix.primitive, Concat) and matrix.primitive.axis == 1:
        return _side_by_side(list(map(as_quantized, matrix.primitive.parts)))
    if isinstance(matrix.primitive, Interleaved):
        return _reordered(as_quantized(matrix.primitive.matrix), matrix.primitive.source(matrix.variables[1]))
    k, value = matrix.variables[0], looked_through(matrix[matrix.variables])
    if value.op == "cast" and (value.args[0].dtype, value.dtype) == (FLOAT32, matrix.dtype):  # decoding rounds so too
        value = value.args[0]
    factors = list(_factors(value, k))
    varying = [x for x in factors if not _blocks_of((x,), k)]
    if len(varying) != 1:
        return None
    unscaled, zero = varying[0].args if varying[0].op == "sub" else (varying[0], scalar.const(0, FLOAT32))
    unscaled = looked_through(unscaled)
    if unscaled is varying[0] and (lookup := _as_lookup(unscaled)):
        code, levels = lookup
        code_type: DType | None = dtypes.UINT4
    elif unscaled.op == "cast":
        code, levels, code_type = unscaled.args[0], (), _code_type(unscaled.args[0])
    else:
        return None
    scale = functools.reduce(Expr.__mul__, (x.widen() for x in factors if x is not varying[0]))
    if code_type is None or (blocks := _blocks_of((zero, scale), k)) is None:
        return None
    fields = code, zero.widen(), scale, blocks.lead
    return QuantizedWeights(shape, matrix.dtype, code_type, levels, blocks.length, *fields)


def _as_lookup(x: Expr) -> tuple[Expr, tuple[float, ...]] | None:
    """Returns the code and the levels, if a float is looked up by a code of up to 4 bits in a constant table."""
    if x.op != "load" or x.args[0] is not TRUE or x.attr.rank != 1 or not isinstance(x.attr.primitive, Constant):
        return None
    code, table = x.args[1], x.attr.primitive.array[:LEVELS].astype(np.float32)
    while code.op == "checked" or (code.op == "cast" and code.attr):
        code = looked_through(code.args[0])
    if not code.dtype.is_integer or code.low < 0 or code.high >= len(table):
        return None
    sizes = abs(table[table != 0])  # kernels may hold the levels in float16
    is_normal = (sizes >= np.finfo(np.float16).smallest_normal) & (sizes <= FLOAT16.highest)
    return (code, tuple(np.pad(table, (0, LEVELS - len(table))).tolist())) if is_normal.all() else None


def looked_through(x: Expr) -> Expr:
    """Returns a float's definition, without the maps that only hold it and the changes of type that do not round."""
    for _ in range(_MOST_DEPTH):
        source = x.attr.primitive if x.op == "load" and x.args[0] is TRUE else None
        if isinstance(source, Map) and not source.is_kept:
            x = substitute(source.value, x.attr.variables, x.args[1:])
        elif x.op == "relabel" and x.args[0].dtype.bits >= 16:
            x = x.args[0]
        else:
            break
    return x


def _factors(value: Expr, k: Expr, depth: int = 0) -> Iterator[Expr]:
    """Yields the factors of a product, of which those that have one value for each block are kept whole."""
    if not _blocks_of((value,), k) and (value := looked_through(value)).op == "mul" and depth < _MOST_DEPTH:
        for factor in value.args:
            yield from _factors(factor, k, depth + 1)
        return
    yield value
    if not depth:  # a scale of 1 has been simplified away
        yield scalar.const(1, FLOAT32)


def _blocks_of(values: Sequence[Expr], k: Expr) -> _Blocks | None:
    """Returns the runs along which the values do not change, if they are whole octets or all of K."""
    if not any(k in x.variables for x in values):
        return _Blocks(int(k.extent.attr))
    quotients = [x for x in walk(values) if x.op == "floordiv" and x.args[1].is_const and k in x.variables]
    quotients = sorted((x for x in quotients if x.args[1].attr % OCTET == 0), key=lambda x: -x.args[1].attr)
    for length in (int(x.args[1].attr) for x in quotients):
        block, within = (
            variable("block", index(int(ceil_div(k.extent.attr, length)))),
            variable("within", index(length)),
        )
        if not any(within in substitute(x, (k,), (block * length + within,)).variables for x in values):
            return _Blocks(length)
    elsewhere = variable("elsewhere", k.extent)
    for quotient in quotients:
        start, length = quotient.args[0] - k, int(quotient.args[1].attr)
        others = Substitution([(k, elsewhere), (quotient, ZERO)]).all(values)
        if k not in start.variables and not any(elsewhere in x.variables for x in others):
            piece = math.gcd(length, algebra.content(start))
            return _Blocks(piece) if piece % _SHORTEST_PIECE == 0 else _Blocks(length, start % length)
    return None


def _code_type(code: Expr) -> DType | None:
    if code.dtype in _FLOAT_CODES:
        return code.dtype
    if not code.dtype.is_integer or code.dtype.bits > 8:
        return None
    return code.dtype if code.low < 0 else next(x for bits, x in _UNSIGNED.items() if code.high < 1 << bits)


def _reordered(weights: QuantizedWeights | None, column: Expr) -> QuantizedWeights | None:
    if weights is None:
        return None
    k = variables_for(weights.shape)[0]
    fields = weights.code, weights.zero, weights.scale, weights.lead
    code, zero, scale, lead = (weights.at(x, k, column) for x in fields)
    return replace(weights, code=code, zero=zero, scale=scale, lead=lead)


def _side_by_side(parts: Sequence[QuantizedWeights | None]) -> QuantizedWeights | None:
    """Returns matrices joined along N, if all are quantised alike."""
    known = [x for x in parts if x is not None]
    if len(known) < len(parts) or len({x.form for x in known}) > 1:
        return None
    first = known[0]
    shape = first.shape[0], sum(x.shape[1] for x in known)
    k, n = variables_for(shape)

    def joined(field: Callable[[QuantizedWeights], Expr]) -> Expr:
        values, stop, result = list(map(field, known)), shape[1], field(known[-1])
        if values[0].is_const and len(set(values)) == 1:
            return values[0]
        for part, value in zip(known[::-1], values[::-1], strict=True):
            start = stop - part.shape[1]
            value = masked(part.at(value, k, n - start), (n >= start) & (n < stop))
            result, stop = value if stop == shape[1] else scalar.where(n < stop, value, result), start
        return result

    fields = joined(lambda x: x.code), joined(lambda x: x.zero), joined(lambda x: x.scale), joined(lambda x: x.lead)
    return QuantizedWeights(shape, first.dtype, first.code_type, first.levels, first.block, *fields)


def unsigned_type(code_type: DType) -> DType:
    """Returns the unsigned integer type that has as many bits."""
    return _UNSIGNED[code_type.bits]


def is_exact_in(x: Expr, dtype: DType, *, whole: bool = False) -> bool:
    """Returns whether a 16-bit float type is known to hold a float's values; with `whole`, that they are bytes'."""
    if x.is_const:
        is_byte = math.isfinite(x.attr) and float(x.attr).is_integer() and -128 <= x.attr <= 255
        return is_byte or (not whole and represent(x.attr, dtype) == x.attr)
    if x.op == "where":
        return all(is_exact_in(arg, dtype, whole=whole) for arg in x.args[1:])
    if x.op not in ("cast", "relabel"):
        return x.op == "load" and not whole and x.dtype in (dtype, *_FLOAT_CODES)
    (source,) = x.args
    return source.dtype.bits <= 8 if source.dtype.is_integer else is_exact_in(source, dtype, whole=whole)
