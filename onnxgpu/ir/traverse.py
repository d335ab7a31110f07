"""Walks, rewrites and evaluates expressions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.dtypes import INDEX
from onnxgpu.ir.expr import FALSE, ONE, TRUE, Expr, Number, index, make
from onnxgpu.ir.folding import fold

Values = Mapping[str, Number]  # of symbols, by name


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Yields each node once, operands first. Nodes that `enter` refuses are skipped with all below them."""
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(list(roots)))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen and (enter is None or enter(node)):
                seen.add(node)
                stack.append((node, iter(node.args)))
                break
        else:
            if (finished := stack.pop()[0]) is not None:
                yield finished


def touches_memory(x: Expr) -> bool:
    return x.reads


def loads_in(roots: Iterable[Expr]) -> list[Expr]:
    return [node for node in walk(roots, touches_memory) if node.op == "load"]


def rebuild(x: Expr, args: tuple[Expr, ...]) -> Expr:
    """Returns the same operation on other operands, simplified."""
    if args == x.args:
        return x
    match x.op:
        case "sum":
            return algebra.dot((*args, ONE), map(index, (*x.attr[0], x.attr[1])))
        case "product":
            return functools.reduce(algebra.multiply, args)
        case "extent":
            return algebra.wrap(args[0], x.low >= 1)
        case "load":
            # Only constants may fold: the planner relies on a load to go on naming the same tensor.
            is_known = x.attr.elements is not None and all(arg.is_const for arg in args)
            return (x.attr.load if is_known else x.attr.plain_load)(args[1:], args[0])  # type: ignore[no-any-return]
        case "read" if args[0] is FALSE:
            return scalar.const(0, x.dtype)
        case "read" | "held" | "var":
            return make(x.op, x.dtype, args, x.attr)
        case "checked":
            return scalar.checked(args[0], args[1], x.attr, args[2])
        case "cast":
            return scalar.cast(args[0], x.dtype)
        case "relabel":
            return scalar.relabel(args[0], x.dtype)
        case "bitcast":
            return scalar.bitcast(args[0], x.dtype)
        case "saturate":
            return scalar.saturate(args[0], x.dtype)
        case "where":
            return scalar.where(*args)
    return scalar.apply(x.op, *args)


class Substitution:
    """Replaces variables, all at once. One instance shares its work among the expressions it is applied to."""

    def __init__(self, replacements: Iterable[tuple[Expr, Expr]]) -> None:
        self._done = {old: new for old, new in replacements if not old.is_const and old is not new}
        self._replaced = frozenset(self._done)

    def __call__(self, x: Expr) -> Expr:
        if self._replaced.isdisjoint(x.variables):
            return x
        result = self._done.get(x)
        if result is None:
            result = self._done[x] = rebuild(x, tuple(map(self, x.args)))
        return result

    def all(self, xs: Iterable[Expr]) -> tuple[Expr, ...]:
        return tuple(map(self, xs))


def substitute(x: Expr, old: Iterable[Expr], new: Iterable[Expr]) -> Expr:
    return x if old == new else Substitution(zip(old, new, strict=True))(x)


class LoadRewriter:
    """Replaces loads, innermost first. `replace` gets a load and its rewritten operands (mask, then index)."""

    def __init__(self, replace: Callable[[Expr, tuple[Expr, ...]], Expr]) -> None:
        self._replace = replace
        self._done: dict[Expr, Expr] = {}

    def __call__(self, x: Expr) -> Expr:
        if not x.reads:
            return x
        result = self._done.get(x)
        if result is None:
            args = tuple(map(self, x.args))
            result = self._done[x] = self._replace(x, args) if x.op == "load" else rebuild(x, args)
        return result


def masked(x: Expr, mask: Expr) -> Expr:
    """Returns x where the mask holds, and elsewhere zero, for which no more memory is read than for the mask."""
    done = {node: node for node in walk((mask,), touches_memory)}  # which the mask itself has needed

    def visit(node: Expr) -> Expr:
        if node.reads and node not in done:
            args = list(map(visit, node.args))
            if node.op in ("load", "read", "checked"):
                position = 2 if node.op == "checked" else 0
                args[position] = mask & args[position]
            done[node] = rebuild(node, tuple(args))
        return done.get(node, node)

    if mask.is_const:
        return x if mask.attr else scalar.const(0, x.dtype)
    inner = visit(x)
    is_zero_outside = inner.op in ("load", "read") and (inner is not x or x.args[0] is mask)
    return inner if is_zero_outside else scalar.where(mask, inner, scalar.const(0, x.dtype))


def without_needless_masks(x: Expr) -> Expr:
    """Returns x without the choices and masks that an outer choice settles, so that its branches share their loads.

    A load that may be out of range keeps its mask, since both branches are evaluated.
    """

    def parts(condition: Expr) -> frozenset[Expr]:
        return frozenset().union(*map(parts, condition.args)) if condition.op == "and" else frozenset((condition,))

    def opposite(condition: Expr) -> Expr:
        return condition.args[0] < 0 if condition.op == "nonnegative" else scalar.apply("not", condition)

    @functools.cache
    def visit(node: Expr, known: frozenset[Expr]) -> Expr:
        if not node.dtype.is_float:
            return node
        if node.op == "where":
            test, a, b = node.args
            if parts(test) <= known:
                return visit(a, known)
            a, b = visit(a, known | parts(test)), visit(b, known | parts(opposite(test)))
            if a.op == "where" and a.args[1] is b:
                return scalar.where(test & opposite(a.args[0]), a.args[2], b)
            return scalar.where(test, a, b)
        if node.op == "load":
            is_safe = scalar.all_of(map(scalar.within, node.args[1:], node.attr.extents)) is TRUE
            return rebuild(node, (TRUE, *node.args[1:])) if is_safe and parts(node.args[0]) <= known else node
        return rebuild(node, tuple(visit(arg, known) for arg in node.args))

    return visit(x, frozenset())


class Evaluator:
    """Evaluates uniform expressions, for given values of the symbols."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self._done: dict[Expr, Number] = {}

    def __call__(self, x: Expr) -> Number:
        if x.op == "const":
            return x.attr  # type: ignore[no-any-return]
        result = self._done.get(x)
        if result is None:
            result = self._done[x] = self._compute(x, [self(arg) for arg in x.args])
        return result

    def integer(self, x: Expr | int) -> int:
        return x if isinstance(x, int) else int(self(x))

    def _compute(self, x: Expr, args: list[Number]) -> Number:
        match x.op:
            case "symbol":
                return self.values[x.attr]
            case "sum":
                return int(sum(c * arg for c, arg in zip(x.attr[0], args, strict=True)) + x.attr[1])
            case "product" | "extent":
                return math.prod(args)
            case "where":
                return args[1] if args[0] else args[2]
        return fold(x.op, args, x.args[0].dtype, x.dtype)


def index_ranges(roots: Iterable[Expr], greatest: Callable[[Expr], int]) -> Iterator[algebra.Range]:
    """Yields the range of each index under the roots, given that no symbol's magnitude exceeds `greatest(symbol)`."""
    ranges: dict[Expr, algebra.Range] = {}
    for x in walk(roots):
        low, high = x.low, x.high
        if x.symbolic and x.dtype.is_integer:
            args = [ranges[arg] for arg in x.args]
            if x.op == "symbol":
                low, high = -greatest(x), greatest(x)
            elif x.op == "sum":
                scaled = [algebra.multiply_ranges((c, c), arg) for c, arg in zip(x.attr[0], args, strict=True)]
                low, high = (sum(ends) + x.attr[1] for ends in zip(*scaled, strict=True))
            elif x.op in ("product", "extent"):
                low, high = functools.reduce(algebra.multiply_ranges, args)
            elif x.op == "floordiv":
                low, high = algebra.divide_ranges(args[0], args[1])
                if x.variables and (limit := algebra.upper_bound(x)) is not None:  # m // L is below B if m < B * L
                    *_, (_, most) = index_ranges([algebra.from_terms(limit)], greatest)
                    high = min(high, most)
            elif x.op == "var" or x.op == "checked" or (x.op == "mod" and x.dtype is INDEX):
                high = args[x.op != "var"][1] - 1
            elif x.op in ("min", "max"):
                low, high = ((min if x.op == "min" else max)(ends) for ends in zip(*args, strict=True))
            elif x.op == "where" or (x.op == "cast" and x.attr):
                low, high = min(arg[0] for arg in args[-2:]), max(arg[1] for arg in args[-2:])
            elif x.op == "cast" and x.is_uniform:  # a size that was worked out in floating point
                low, high = -greatest(x), greatest(x)
        ranges[x] = max(low, x.low), min(high, x.high)
        if x.dtype is INDEX:
            yield ranges[x]
