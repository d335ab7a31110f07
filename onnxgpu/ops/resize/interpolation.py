"""Resizing by weighted sums of neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxgpu.ir import build, views
from onnxgpu.ir.dtypes import BOOL, DType
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.scalar import apply, clamp, const, where, within
from onnxgpu.ir.sizes import Shape
from onnxgpu.ir.tensor import Index, Tensor
from onnxgpu.ops import sampling
from onnxgpu.ops.resize.stretch import Stretch, clamped

MOST_TAPS = 16  # of one pass, which takes as many axes as fit


@dataclass(frozen=True)
class Filter:
    transformation: str
    cubic_a: float | None  # None for a linear filter
    excludes_outside: bool = False
    antialiases: bool = False

    @property
    def radius(self) -> int:
        return 1 if self.cubic_a is None else 2

    def weight(self, distance: Expr) -> Expr:
        return (
            sampling.linear_weight(distance) if self.cubic_a is None else sampling.cubic_weight(distance, self.cubic_a)
        )

    def taps(self, stretch: Stretch, position: Expr, element: DType) -> sampling.Taps:
        source = stretch.source(position, self.transformation)
        pixel, fraction = source.split(stretch.old, sampling.working_type(element), keeps_ties=not element.is_float)
        if self.cubic_a is None:
            taps = sampling.linear_taps(pixel, fraction)
        else:
            taps = sampling.cubic_taps(pixel, fraction, self.cubic_a)
        if self.excludes_outside:
            taps = [(at, where(within(at, stretch.old), weight, 0)) for at, weight in taps]
            remaining = sampling.total([weight for _, weight in taps])
            taps = [(at, weight / remaining) for at, weight in taps]
        return [(clamped(at, stretch.old), weight) for at, weight in taps]


def stretched_shape(x: Tensor, stretches: Sequence[Stretch]) -> Shape:
    changed = {stretch.axis: stretch.new for stretch in stretches}
    return tuple(changed.get(axis, size) for axis, size in enumerate(x.shape))


def with_positions(at: Index, stretches: Sequence[Stretch], positions: Sequence[Expr]) -> Index:
    changed = {stretch.axis: position for stretch, position in zip(stretches, positions, strict=True)}
    return tuple(changed.get(axis, position) for axis, position in enumerate(at))


def _blended(x: Tensor, stretches: Sequence[Stretch], how: Filter, result: DType) -> Tensor:
    dtype = sampling.working_type(result)

    def element(*at: Expr) -> Expr:
        taps = [how.taps(stretch, at[stretch.axis], result) for stretch in stretches]
        return sampling.blend(taps, lambda positions: x[with_positions(at, stretches, positions)].widen().cast(dtype))

    return build.generate(stretched_shape(x, stretches), element)


def _antialiased(x: Tensor, stretch: Stretch, how: Filter, dtype: DType) -> Tensor:
    """Shrinks one axis with a filter that is widened by the same factor."""
    reach = stretch.scale.reach(how.radius)

    def terms(at: Index, tap: Index) -> list[Expr]:
        pixel, fraction = stretch.source(at[stretch.axis], how.transformation).split(stretch.old, dtype)
        step = tap[0] + 1 - reach
        weight = how.weight((step.cast(dtype) - fraction) * stretch.scale.value(dtype))
        if how.excludes_outside:
            weight = where(within(pixel + step, stretch.old), weight, 0)
        value = x[views.replaced(at, stretch.axis, clamped(pixel + step, stretch.old))]
        return [value.widen().cast(dtype) * weight, weight]

    both_sums = build.combiner([const(0, dtype)] * 2, lambda a, b: [a[0] + b[0], a[1] + b[1]])
    totals, weights = build.reduce_tuples(stretched_shape(x, [stretch]), (2 * reach,), terms, both_sums)
    return views.elementwise(lambda total, weight: total / weight, totals, weights)


def _to_element(value: Expr, dtype: DType) -> Expr:
    if dtype is BOOL or dtype.is_float:
        return value.narrow(dtype)
    return clamp(apply("rint", value), dtype.lowest, dtype.highest).cast(dtype)


def interpolated(x: Tensor, stretches: Sequence[Stretch], how: Filter) -> Tensor:
    y, dtype, plain = x, sampling.working_type(x.dtype), []
    for stretch in stretches:
        if how.antialiases and stretch.scale.shrinks():
            y = _antialiased(y, stretch, how, dtype)
        else:
            plain.append(stretch)
    per_pass = (MOST_TAPS.bit_length() - 1) // how.radius
    for first in range(0, len(plain), per_pass):
        y = _blended(y, plain[first : first + per_pass], how, x.dtype)
    return views.elementwise(lambda value: _to_element(value, x.dtype), y) if stretches else x
