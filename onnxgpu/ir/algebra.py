"""Index arithmetic in a canonical form: sums of products, with division and remainder simplified by ranges.

Sizes are always monomials (a sum inside one is wrapped as an `extent`), so strides divide each other by inspection.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable

from onnxgpu.ir.dtypes import BOOL, INDEX
from onnxgpu.ir.expr import FALSE, ONE, TRUE, ZERO, Bound, Expr, index, make

Terms = dict[Expr, int]  # term -> coefficient; the term ONE holds the constant
Range = tuple[Bound, Bound]

_order, _reads = operator.attrgetter("order"), operator.attrgetter("reads")


def _remembered(function: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """Returns the function with a cache, which skips operands that read memory so as to keep no tensor alive."""
    cached = functools.lru_cache(maxsize=16384)(function)
    return lambda a, b: function(a, b) if a.reads or b.reads else cached(a, b)


def terms_of(x: Expr) -> Terms:
    if x.op == "sum":
        terms = dict(zip(x.args, x.attr[0], strict=True))
        if x.attr[1]:
            terms[ONE] = x.attr[1]
        return terms
    if x.op == "const":
        return {ONE: x.attr} if x.attr else {}
    return {x: 1}


def factors_of(term: Expr) -> tuple[Expr, ...]:
    return term.args if term.op == "product" else () if term is ONE else (term,)


def multiply_ranges(a: Range, b: Range) -> Range:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def divide_ranges(a: Range, b: Range) -> Range:
    least, most = max(b[0], 1), max(b[1], 1)

    def quotient(x: Bound, divisor: Bound) -> Bound:
        return x if isinstance(x, float) else -(x < 0) if isinstance(divisor, float) else x // divisor

    return quotient(a[0], most if a[0] >= 0 else least), quotient(a[1], least if a[1] >= 0 else most)


def product_of(factors: Iterable[Expr]) -> Expr:
    ordered = tuple(sorted(factors, key=_order))
    if len(ordered) < 2:
        return ordered[0] if ordered else ONE
    bounds = functools.reduce(multiply_ranges, ((factor.low, factor.high) for factor in ordered))
    return make("product", INDEX, ordered, None, *bounds)


def _range_of(terms: Terms) -> Range:
    low: Bound = 0
    high: Bound = 0
    for term, coefficient in terms.items():
        if coefficient > 0:
            low, high = low + coefficient * term.low, high + coefficient * term.high
        elif coefficient < 0:
            low, high = low + coefficient * term.high, high + coefficient * term.low
    return low, high


def _sum_of(terms: Terms) -> Expr:
    ordered = sorted((term for term, c in terms.items() if c and term is not ONE), key=_order)
    offset = terms.get(ONE, 0)
    if not ordered:
        return index(offset)
    if len(ordered) == 1 and not offset and terms[ordered[0]] == 1:
        return ordered[0]
    return make("sum", INDEX, tuple(ordered), (tuple(terms[term] for term in ordered), offset), *_range_of(terms))


def _accumulate(into: Terms, terms: Terms, scale: int = 1) -> None:
    for term, coefficient in terms.items():
        total = into.get(term, 0) + scale * coefficient
        if total:
            into[term] = total
        else:
            into.pop(term, None)


def _multiply_terms(a: Terms, b: Terms) -> Terms:
    result: Terms = {}
    for left, scale in a.items():
        if left is ONE:
            _accumulate(result, b, scale)
        else:
            _accumulate(result, {product_of(factors_of(left) + factors_of(x)): c for x, c in b.items()}, scale)
    return result


def from_terms(terms: Terms) -> Expr:
    while len(terms) > 1 and _join_digits(terms):
        pass
    return _sum_of(terms)


def _join_digits(terms: Terms) -> bool:
    """Joins two digits of one number in the terms, and returns whether it found any.

    y // a * a + y % a becomes y, and y // a % b * a + y % a becomes y % (a * b).
    """
    for term, coefficient in terms.items():
        for low_digit in factors_of(term):
            if low_digit.op != "mod":
                continue
            y, base = low_digit.args
            quotient = floordiv(y, base)
            weight = {product_of(f for f in factors_of(term) if f is not low_digit): coefficient}
            if factors_of(term).count(low_digit) > 1 or quotient.op != "floordiv":
                continue
            high_weight = _multiply_terms(weight, terms_of(base))
            digits = [f for other in terms for f in factors_of(other) if f.op == "mod" and f is not low_digit]
            for high_digit in (quotient, *(f for f in digits if terms_of(f.args[0]).get(quotient) == 1)):
                partner = _multiply_terms(high_weight, {high_digit: 1})
                if all(terms.get(other) == c for other, c in partner.items()):
                    joined = y
                    if high_digit is not quotient:
                        above, span = high_digit.args
                        joined = mod(add(multiply(subtract(above, quotient), base), y), multiply(base, span))
                    del terms[term]
                    _accumulate(terms, partner, -1)
                    _accumulate(terms, _multiply_terms(weight, terms_of(joined)))
                    return True
    return False


def linear(parts: Iterable[tuple[Expr, int]]) -> Expr:
    """Returns the sum of the expressions, each times its coefficient."""
    terms: Terms = {}
    for x, scale in parts:
        _accumulate(terms, terms_of(x), scale)
    return from_terms(terms)


def add(a: Expr, b: Expr) -> Expr:
    return b if a is ZERO else a if b is ZERO else linear(((a, 1), (b, 1)))


def subtract(a: Expr, b: Expr) -> Expr:
    return a if b is ZERO else linear(((a, 1), (b, -1)))


def multiply(a: Expr, b: Expr) -> Expr:
    if a.op == b.op == "const":
        return index(a.attr * b.attr)
    return b if a is ONE else a if b is ONE else from_terms(_multiply_terms(terms_of(a), terms_of(b)))


def dot(xs: Iterable[Expr], weights: Iterable[Expr]) -> Expr:
    factors = (*itertools.chain.from_iterable(zip(xs, weights, strict=True)),)
    return (_dot if any(map(_reads, factors)) else _remembered_dot)(factors)


def _dot(factors: tuple[Expr, ...]) -> Expr:
    terms: Terms = {}
    for x, weight in zip(factors[::2], factors[1::2], strict=True):
        _accumulate(terms, _multiply_terms(terms_of(weight), terms_of(x)))
    return from_terms(terms)


_remembered_dot = functools.lru_cache(maxsize=4096)(_dot)


def _without(factors: tuple[Expr, ...], removed: tuple[Expr, ...]) -> list[Expr] | None:
    left = list(factors)
    for factor in removed:
        if factor not in left:
            return None
        left.remove(factor)
    return left


def _common_factors(a: tuple[Expr, ...], b: tuple[Expr, ...]) -> tuple[Expr, ...]:
    return tuple(f for f in dict.fromkeys(a) for _ in range(min(a.count(f), b.count(f))))


def _split(terms: Terms, divisor: Expr) -> tuple[Terms, Terms]:
    """Returns the terms that a monomial divides, each divided by it, and then the other terms."""
    ((unit, scale),) = terms_of(divisor).items()
    quotient: Terms = {}
    rest: Terms = {}
    for term, coefficient in terms.items():
        left = None if coefficient % scale else _without(factors_of(term), factors_of(unit))
        if left is None:
            rest[term] = coefficient
        else:
            quotient[term if unit is ONE else product_of(left)] = coefficient // scale
    return quotient, rest


def exact_quotient(x: Expr, divisor: Expr) -> Expr | None:
    """Returns x / divisor if the monomial `divisor` divides every term, and None otherwise."""
    quotient, rest = _split(terms_of(x), divisor)
    return None if rest else _sum_of(quotient)


def content(x: Expr) -> int:
    """Returns the greatest integer that is known to divide x, which is 0 if x is zero."""
    return math.gcd(*terms_of(x).values())


def upper_bound(x: Expr) -> Terms | None:
    """Returns the terms of a factor's greatest value, written in sizes alone, or None if it has no bound."""
    if x.is_uniform:
        return {x: 1}
    if x.op in ("var", "mod", "checked") and (bound := x.args[x.op != "var"]).is_uniform:
        return terms_of(subtract(bound, ONE))
    if x.op == "floordiv" and _is_monomial(x.args[1]) and (above := _greatest_sum(terms_of(x.args[0]))) is not None:
        _accumulate(above, {ONE: 1})
        quotient, rest = _split(above, x.args[1])
        if not rest:
            _accumulate(quotient, {ONE: -1})
            return quotient
    return None if isinstance(x.high, float) else terms_of(index(x.high))


def _greatest_sum(terms: Terms) -> Terms | None:
    """Returns the terms of the sum's greatest value, written in sizes alone, or None if that is unknown."""
    total: Terms = {}
    for term, coefficient in terms.items():
        if term.is_uniform:
            _accumulate(total, {term: coefficient})
        elif any(factor.low < 0 for factor in factors_of(term)):
            return None
        elif coefficient > 0:
            part: Terms = {ONE: coefficient}
            for factor in factors_of(term):
                if (bound := upper_bound(factor)) is None:
                    return None
                part = _multiply_terms(part, bound)
            _accumulate(total, part)
    return total


def magnitude_bound(x: Expr) -> Expr | None:
    """Returns a uniform bound on the magnitude of x and of any sum of some of its terms, if there is one."""
    if x.is_uniform:
        opposite = subtract(ZERO, x)
        if x.low >= 0 or x.high <= 0:
            return x if x.low >= 0 else opposite
        return make("max", INDEX, (x, opposite), None, 0, max(-x.low, x.high))
    if x.op in ("sum", "product"):
        bounds = [bound for bound in map(magnitude_bound, x.args) if bound is not None]
        if len(bounds) < len(x.args):
            return None
        if x.op == "product":
            return functools.reduce(multiply, bounds)
        return linear([*zip(bounds, map(abs, x.attr[0]), strict=True), (ONE, abs(x.attr[1]))])
    if x.symbolic and x.op in ("var", "floordiv", "mod"):
        return magnitude_bound(x.args[x.op == "mod"])
    if x.symbolic and x.op in ("min", "max", "where"):
        a, b = map(magnitude_bound, x.args[-2:])
        return None if a is None or b is None else add(a, b)
    greatest = max(-x.low, x.high)
    return None if isinstance(greatest, float) else index(greatest)


def _is_below(terms: Terms, limit: Expr) -> bool:
    if _range_of(terms)[1] < limit.low:
        return True
    if not limit.symbolic or (excess := _greatest_sum(terms)) is None:
        return False
    _accumulate(excess, terms_of(limit), -1)
    return _range_of(excess)[1] < 0


def _divide_evenly(terms: Terms, divisor: Expr) -> tuple[Terms, Terms, bool]:
    """Returns the quotient, the remainder, and whether the remainder is known to lie in [0, divisor)."""
    quotient, rest = _split(terms, divisor)
    low, high = _range_of(rest)
    if divisor.is_const:
        settled = isinstance(low, int) and isinstance(high, int) and low // divisor.attr == high // divisor.attr
        carry = (low if settled else rest.get(ONE, 0)) // divisor.attr
        _accumulate(quotient, {ONE: carry})
        _accumulate(rest, {ONE: -carry * divisor.attr})
        return quotient, rest, settled
    return quotient, rest, low >= 0 and _is_below(rest, divisor)


def _peel(terms: Terms, divisor: Expr) -> tuple[Expr, Expr, Expr, Expr] | None:
    """Returns a, g, b and divisor / g, where the terms are a * g + b, g divides the divisor and b is in [0, g)."""
    ((unit, scale),) = terms_of(divisor).items()
    shared = {
        (_common_factors(factors_of(unit), factors_of(term)), math.gcd(scale, coefficient)): None
        for term, coefficient in terms.items()
        if term is not ONE
    }
    for factors, number in sorted(shared, key=lambda item: (len(item[0]), item[1]), reverse=True):
        g = _sum_of({product_of(factors): number})
        if g is not ONE and g is not divisor:
            a, b, settled = _divide_evenly(terms, g)
            if settled:
                return _sum_of(a), g, _sum_of(b), _sum_of(_split(terms_of(divisor), g)[0])
    return None


def _is_monomial(x: Expr) -> bool:
    terms = terms_of(x)
    return x.is_uniform and len(terms) == 1 and all(coefficient > 0 for coefficient in terms.values())


def _opaque_quotient(x: Expr, divisor: Expr) -> Expr:
    low, high = divide_ranges((x.low, x.high), (divisor.low, divisor.high))
    return make("floordiv", INDEX, (x, divisor), None, low, high)


def _whole_multiple(x: Expr, divisor: Expr) -> Expr | None:
    """Returns the constant k for which x is k * divisor, if any. Exporters write 2 as (2 * n - 2) // (n - 1)."""
    times = index(content(x) // max(content(divisor), 1))
    return times if multiply(times, divisor) is x else None


@_remembered
def floordiv(x: Expr, divisor: Expr) -> Expr:
    """Returns x / divisor rounded down, simplified by ranges. The divisor must be positive."""
    if divisor is ONE or divisor is ZERO:
        return x if divisor is ONE else ZERO
    if x.is_uniform and divisor.symbolic and (times := _whole_multiple(unwrap(x), unwrap(divisor))) is not None:
        return times
    if not _is_monomial(divisor):
        return _opaque_quotient(x, divisor)
    quotient, rest, settled = _divide_evenly(terms_of(x), divisor)
    if settled:
        return _sum_of(quotient)
    whole = _sum_of(quotient)
    if (peeled := _peel(rest, divisor)) is not None:
        return add(whole, floordiv(peeled[0], peeled[3]))
    inner = _sum_of({term: c for term, c in rest.items() if term is not ONE})
    if inner.op == "floordiv" and _is_monomial(inner.args[1]):
        y, first = inner.args
        return add(whole, floordiv(add(y, multiply(first, index(rest.get(ONE, 0)))), multiply(first, divisor)))
    if inner.op == "mod" and ONE not in rest and (span := exact_quotient(inner.args[1], divisor)) is not None:
        return add(whole, mod(floordiv(inner.args[0], divisor), span))
    return add(whole, _opaque_quotient(_sum_of(rest), divisor))


@_remembered
def mod(x: Expr, divisor: Expr) -> Expr:
    """Returns the remainder in [0, divisor), simplified by ranges. The divisor must be positive."""
    if divisor is ONE or divisor is ZERO:
        return ZERO
    if _is_monomial(divisor):
        _, rest, settled = _divide_evenly(terms_of(x), divisor)
        if settled:
            return _sum_of(rest)
        if (peeled := _peel(rest, divisor)) is not None:
            a, g, b, span = peeled
            return add(multiply(mod(a, span), g), b)
        x = _sum_of(rest)
        if x.op == "mod" and exact_quotient(x.args[1], divisor) is not None:
            return mod(x.args[0], divisor)
    high = max(divisor.high, 1) - 1
    return make("mod", INDEX, (x, divisor), None, 0, min(high, x.high) if x.low >= 0 else high)


def nonnegative(x: Expr) -> Expr:
    """Returns the condition x >= 0, without the terms that cannot tip it: 8 * i + lane < 64 becomes i < 8."""
    if x.low >= 0 or x.high < 0:
        return TRUE if x.low >= 0 else FALSE
    terms = terms_of(x)
    if x.symbolic and x.variables:
        for sign, limit, verdict in (1, 0, FALSE), (-1, 1, TRUE):
            bound = _greatest_sum({term: sign * c for term, c in terms.items()})
            if bound is not None and _range_of(bound)[1] < limit:
                return verdict
    for step in sorted({abs(c) for term, c in terms.items() if term is not ONE} - {1}, reverse=True):
        quotient, _, settled = _divide_evenly(terms, index(step))
        if settled:
            return nonnegative(_sum_of(quotient))
    return make("nonnegative", BOOL, (x,))


def is_zero(x: Expr) -> Expr:
    if x is ZERO or x.low > 0 or x.high < 0:
        return TRUE if x is ZERO else FALSE
    return make("is_zero", BOOL, (x if x.op != "sum" or x.attr[0][0] > 0 else subtract(ZERO, x),))


def unwrap(size: Expr) -> Expr:
    """Returns the size with the sums that `wrap` made into single factors written out again, so terms can cancel."""
    return linear((term.args[0] if term.op == "extent" else term, c) for term, c in terms_of(size).items())


def wrap(size: Expr, positive: bool = False) -> Expr:
    """Returns a uniform expression as a monomial, with a sum as one factor. With `positive`, its range starts at 1."""
    terms = terms_of(size)
    if size.is_const or (len(terms) == 1 and not (positive and size.low < 1)):
        return size
    shared = functools.reduce(_common_factors, map(factors_of, terms))
    outside = _sum_of({product_of(factor for factor in shared if factor.low >= 1): content(size)})
    inside = unwrap(_sum_of(_split(terms, outside)[0]))
    low = max(inside.low, 1) if positive else inside.low
    return multiply(outside, make("extent", INDEX, (inside,), None, low, inside.high))
