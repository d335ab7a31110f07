"""Recognises a constant matrix as (code - zero) * scale, from its expression and whichever operators spelled it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from onnxgpu.ir import dtypes, scalar
from onnxgpu.ir.dtypes import FLOAT32, DType
from onnxgpu.ir.expr import TRUE, Expr, index, variable
from onnxgpu.ir.folding import represent
from onnxgpu.ir.sizes import ceil_div
from onnxgpu.ir.tensor import Concat, Interleaved, Map, Tensor, variables_for
from onnxgpu.ir.traverse import masked, substitute, walk

OCTET = 8  # weights along K that are decoded together, and so must share their scale
_UNSIGNED = {2: dtypes.UINT2, 4: dtypes.UINT4, 8: dtypes.UINT8}
_FLOAT_CODES = (
    *(dtypes.FLOAT8E4M3FN, dtypes.FLOAT8E4M3FNUZ, dtypes.FLOAT8E5M2, dtypes.FLOAT8E5M2FNUZ),
    dtypes.FLOAT4E2M1,
)
_MOST_DEPTH = 24  # of the maps that are looked through


@dataclass(frozen=True)
class QuantizedWeights:
    """A K by N matrix whose element is (code - zero) * scale. The three are expressions in its variables.

    The zero and the scale are float32, and are the same throughout each `block` of a column.
    """

    shape: tuple[int, int]
    dtype: DType
    code_type: DType  # the narrowest type that holds the codes
    block: int
    code: Expr
    zero: Expr
    scale: Expr

    def at(self, x: Expr, k: Expr, n: Expr) -> Expr:
        """Returns the code, the zero or the scale at a position."""
        return substitute(x, variables_for(self.shape), (k, n))

    def element(self, k: Expr, n: Expr) -> Expr:
        return self.at((self.code.cast(FLOAT32) - self.zero) * self.scale, k, n).narrow(self.dtype)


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
    varying = [x for x in factors if not _block_of((x,), k)]
    if len(varying) != 1:
        return None
    code, zero = varying[0].args if varying[0].op == "sub" else (varying[0], scalar.const(0, FLOAT32))
    code = looked_through(code)
    if code.op != "cast" or (code_type := _code_type(code.args[0])) is None:
        return None
    scale = functools.reduce(Expr.__mul__, (x.widen() for x in factors if x is not varying[0]))
    block = _block_of((zero, scale), k)
    return QuantizedWeights(shape, matrix.dtype, code_type, block, code.args[0], zero.widen(), scale) if block else None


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
    if not _block_of((value,), k) and (value := looked_through(value)).op == "mul" and depth < _MOST_DEPTH:
        for factor in value.args:
            yield from _factors(factor, k, depth + 1)
        return
    yield value
    if not depth:  # a scale of 1 has been simplified away
        yield scalar.const(1, FLOAT32)


def _block_of(values: Sequence[Expr], k: Expr) -> int:
    """Returns a length, in whole octets or all of K, of the runs along which the values do not change; or else 0."""
    if not any(k in x.variables for x in values):
        return int(k.extent.attr)
    divisors = {x.args[1].attr for x in walk(values) if x.op == "floordiv" and x.args[1].is_const and k in x.variables}
    for length in sorted((x for x in divisors if x % OCTET == 0), reverse=True):
        block, within = (
            variable("block", index(int(ceil_div(k.extent.attr, length)))),
            variable("within", index(length)),
        )
        if not any(within in substitute(x, (k,), (block * length + within,)).variables for x in values):
            return int(length)
    return 0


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
    code, zero, scale = (weights.at(x, k, column) for x in (weights.code, weights.zero, weights.scale))
    return replace(weights, code=code, zero=zero, scale=scale)


def _side_by_side(parts: Sequence[QuantizedWeights | None]) -> QuantizedWeights | None:
    """Returns matrices joined along N, if all are quantised alike."""
    known = [x for x in parts if x is not None]
    if len(known) < len(parts) or len({(x.code_type, x.code.dtype, x.block) for x in known}) > 1:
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

    fields = joined(lambda x: x.code), joined(lambda x: x.zero), joined(lambda x: x.scale)
    return QuantizedWeights(shape, first.dtype, first.code_type, first.block, *fields)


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
