"""How types, constants and scalar operations are spelled in kernel source."""

import math
import struct
from collections.abc import Sequence

from onnxgpu.ir import dtypes
from onnxgpu.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, DType
from onnxgpu.ir.expr import Expr

_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "=="}
_QUICK_ANYWHERE = {name: f"quick_{name}" for name in ("tanh", "log", "log1p", "expm1", "pow")}
# Some quick forms lose values near float32's limits, which only float16 has no use for.
_QUICK = {
    FLOAT16: _QUICK_ANYWHERE | {name: f"quick_{name}" for name in ("exp", "div", "sqrt", "erf", "sin", "cos", "tan")},
    BFLOAT16: _QUICK_ANYWHERE | {name: f"wide_{name}" for name in ("exp", "div", "sqrt", "erf")},
}
# The library's forms of these bring loops or many branches, which each unrolled element would repeat.
_BULKY = frozenset({"sin", "cos", "tan", "pow", "rem", "mod", "asinh", "acosh", "atanh"})


def storage_type(dtype: DType) -> str:
    return "Index" if dtype is INDEX else f"{dtype.name}bit" if dtype.is_integer and dtype.bits < 8 else dtype.name


def value_type(dtype: DType) -> str:
    if dtype.is_integer and dtype.bits < 8:
        return storage_type(dtypes.INT8 if dtype.kind == "int" else dtypes.UINT8)
    return storage_type(dtype.compute)


def constant(value: bool | int | float, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if value else "false"
    if dtype.kind == "complex":
        return f"{dtype.name}{{{value}, 0}}"
    if dtype is INDEX and abs(value) < 1 << 31:
        return str(value) if value >= 0 else f"({value})"
    if dtype.is_integer:
        return f"{value_type(dtype)}({value if abs(value) < 1 << 31 else f'{int(value) % (1 << 64)}ull'})"
    if not math.isfinite(value):
        return f"{value_type(dtype)}(bit_cast<float>({struct.unpack('I', struct.pack('f', value))[0]:#x}u))"
    text = repr(float(value)) + ("" if dtype is FLOAT64 else "f")
    return f"({text})" if text.startswith("-") else text


def is_rounded(x: Expr) -> bool:
    """Returns whether a narrow float's register is known to hold a value of its type."""
    if x.op == "read":
        return x.attr.dtype is x.dtype
    if x.op in ("neg", "abs", "min", "max", "where"):
        return all(is_rounded(arg) for arg in x.args if arg.dtype is x.dtype) if x.depth < 12 else False
    return x.op in ("cast", "bitcast", "saturate")


def rounded(x: Expr, text: str) -> str:
    return f"rounded<{x.dtype.name}>({text})" if x.dtype.is_narrow_float and not is_rounded(x) else text


def _cast(text: str, source: DType, result: DType) -> str:
    if result is BOOL:
        return f"{text} != 0"
    if result.is_integer:
        target = value_type(result)
        text = f"to_integer<{target}>({text})" if source.is_float else f"{target}({text})"
        return f"rounded<{storage_type(result)}>({text})" if result.bits < 8 else text
    if result.is_narrow_float:
        is_wide = source is FLOAT64 or (source.is_integer and source.bits > 16)
        return f"rounded<{result.name}>({f'to_float_for_narrowing(double({text}))' if is_wide else f'float({text})'})"
    return f"{value_type(result)}({text})"


def _index_division(x: Expr, a: str, b: str) -> str:
    if x.args[0].low >= 0 and x.args[1].low >= 1:
        return f"Index(Unsigned<Index>({a}) {'/' if x.op == 'floordiv' else '%'} Unsigned<Index>({b}))"
    return f"op_{x.op}<Index>({a}, {b})"


def _sum(coefficients: Sequence[int], offset: int, terms: Sequence[str]) -> str:
    parts = [(c, term if abs(c) == 1 else f"{term} * {abs(c)}") for c, term in zip(coefficients, terms, strict=True)]
    parts += [(offset, str(abs(offset)))] if offset else []
    return " ".join(f"{'-' if c < 0 else '+'} {text}" for c, text in parts).removeprefix("+ ")


def operation(x: Expr, args: Sequence[str]) -> str:
    """Returns the text of one operation on operands that already have names."""
    source = x.args[0].dtype
    match x.op:
        case "sum":
            return _sum(x.attr[0], x.attr[1], args)
        case "product":
            return " * ".join(args)
        case "floordiv" | "mod" if source is INDEX:
            return _index_division(x, *args)
        case "nonnegative" | "is_zero":
            return f"{args[0]} {'>=' if x.op == 'nonnegative' else '=='} 0"
        case "where":
            return f"{args[0]} ? {args[1]} : {args[2]}"
        case "relabel":
            return args[0]
        case "cast":
            return _cast(args[0], source, x.dtype)
        case "saturate":
            return f"decode(saturated<{storage_type(x.dtype)}>({args[0]}))"
        case "bitcast":
            return f"decode(bit_cast<{storage_type(x.dtype)}>(encode<{storage_type(source)}>({args[0]})))"
        case "not":
            return f"!{args[0]}" if source is BOOL else f"~{args[0]}"
        case "add" | "sub" | "mul" if source.is_integer:
            wrapping = f"Unsigned<{value_type(source)}>"
            return f"{wrapping}({args[0]}) {_INFIX[x.op]} {wrapping}({args[1]})"
        case op if op in _INFIX:
            return f"{args[0]} {_INFIX[op]} {args[1]}"
        case op if op in _QUICK.get(source, ()):
            return f"{_QUICK[source][op]}({', '.join(args)})"
    return f"op_{x.op}({', '.join(f'Index({arg})' if source is INDEX else arg for arg in args)})"


def is_bulky(x: Expr) -> bool:
    """Returns whether an operation takes so much code that it belongs in a map, not in a product's unrolled loops."""
    return x.op in _BULKY and x.dtype.is_float and x.op not in _QUICK.get(x.dtype, ())


def is_plain_float(x: Expr) -> bool:
    """Returns whether a constant goes in the source. Learnt scales are arguments instead, so layers share code."""
    return x.dtype.compute is not FLOAT32 or not math.isfinite(x.attr) or float(x.attr * 4).is_integer()
