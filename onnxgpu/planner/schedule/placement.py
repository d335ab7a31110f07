"""Inverts a consumer's index into its producer, so that the consumer can be computed where the producer is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxgpu.ir import algebra
from onnxgpu.ir.expr import ONE, ZERO, Expr
from onnxgpu.ir.sizes import unflatten, volume
from onnxgpu.ir.tensor import Index


@dataclass(frozen=True)
class _Digit:
    """The digit variable // place % radix. It moves the producer's offset by `weight`, or not at all for None."""

    variable: Expr
    place: Expr
    radix: Expr
    weight: Expr | None


def _as_digit(factor: Expr, weight: Expr) -> _Digit | None:
    inner, radix = factor.args if factor.op == "mod" else (factor, None)
    variable, place = inner.args if inner.op == "floordiv" else (inner, ONE)
    if variable.op != "var" or not place.is_uniform or len(algebra.terms_of(place)) != 1:
        return None
    radix = algebra.exact_quotient(variable.extent, place) if radix is None else radix
    is_plain = radix is not None and radix.is_uniform and len(algebra.terms_of(radix)) == 1
    return _Digit(variable, place, radix, weight) if is_plain and radix is not None else None


def _magnitude(monomial: Expr) -> tuple[int, int]:
    """Returns a key that sorts monomials that divide each other."""
    ((term, coefficient),) = algebra.terms_of(monomial).items()
    return len(algebra.factors_of(term)), coefficient


def _all_digits(variable: Expr, used: Sequence[_Digit]) -> list[_Digit] | None:
    """Returns the used digits and the gaps between them, most significant first, if they make up the variable."""
    digits, place = [], ONE
    for digit in [*sorted(used, key=lambda digit: _magnitude(digit.place)), None]:
        gap = algebra.exact_quotient(variable.extent if digit is None else digit.place, place)
        if gap is None:
            return None
        digits += [_Digit(variable, place, gap, None)] * (gap is not ONE)
        if digit is not None:
            digits.append(digit)
            place = digit.place * digit.radix
    return digits[::-1]


def invert(
    variables: Index, offset: Expr, producer_offset: Expr, spare: Expr = ZERO, spare_extent: Expr = ONE
) -> Index | None:
    """Returns values of `variables` that make `offset` equal `producer_offset`. Unused digits come from `spare`.

    It succeeds only if the offset's digits count densely from zero, so every position is met exactly once. The caller
    must see to it that both offsets take equally many values.
    """
    used: list[_Digit] = []
    for term, coefficient in algebra.terms_of(offset).items():
        moving = [x for x in algebra.factors_of(term) if not x.is_uniform]
        weight = volume(x for x in algebra.factors_of(term) if x.is_uniform) * coefficient
        if len(moving) != 1 or coefficient < 0 or (digit := _as_digit(moving[0], weight)) is None:
            return None
        used.append(digit)
    values: dict[_Digit, Expr] = {}
    weight = ONE
    ordered = sorted(used, key=lambda digit: _magnitude(ONE if digit.weight is None else digit.weight))
    for digit in ordered:
        if digit.weight is not weight:
            return None
        weight = weight * digit.radix
    ordered.reverse()
    values.update(zip(ordered, unflatten(producer_offset, [digit.radix for digit in ordered]), strict=True))

    digits_of = {x: _all_digits(x, [d for d in used if d.variable is x]) for x in variables if not x.is_const}
    if any(digits is None for digits in digits_of.values()):
        return None
    free = [digit for digits in digits_of.values() for digit in digits or () if digit.weight is None]
    if volume(digit.radix for digit in free) is not spare_extent:
        return None
    values.update(zip(free, unflatten(spare, [digit.radix for digit in free]), strict=True))
    return tuple(
        algebra.dot([values[d] for d in digits_of.get(x) or ()], [d.place for d in digits_of.get(x) or ()])
        for x in variables
    )
