"""How one axis is resized: its new size, and where each new position falls among the old ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxgpu.errors import ModelError
from onnxgpu.ir import algebra
from onnxgpu.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from onnxgpu.ir.expr import ONE, TRUE, ZERO, Expr
from onnxgpu.ir.scalar import apply, const, maximum, minimum, to_expr
from onnxgpu.ir.sizes import Dim, ceil_div, settled
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.context import tracer
from onnxgpu.ops.sampling import split_coordinate, to_index

TRANSFORMATIONS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
SIMPLE_DENOMINATOR = 64  # up to it, float32 arithmetic with a scale gives what exact arithmetic does


def clamped(position: Expr, size: Dim) -> Expr:
    """Clamps a position to the axis, unless it is known to be in range, so that whole factors stay plain views."""
    below = position if (position < size) is TRUE else minimum(position, size - 1)
    return below if position.low >= 0 else maximum(below, 0)


@dataclass(frozen=True)
class ExactCoordinate:
    """A source coordinate as a quotient of indices, so that ties fall the same way at every size."""

    numerator: Expr
    denominator: Expr

    def nearest(self, rounding: str, size: Dim) -> Expr:
        n, d = self.numerator, self.denominator
        if rounding in ("floor", "ceil"):
            return clamped((n if rounding == "floor" else n + d - 1) // d, size)
        return clamped((2 * n + d - int(rounding == "round_prefer_floor")) // (2 * d), size)

    def split(self, size: Dim, dtype: DType, keeps_ties: bool = True) -> tuple[Expr, Expr]:
        """Returns the pixel and the fraction. Only results that are rounded to integers need an exact division."""
        shifted = self.numerator + self.denominator  # unsigned division is quicker
        rest, whole = (shifted % self.denominator).cast(dtype), self.denominator.cast(dtype)
        return shifted // self.denominator - 1, rest / whole if keeps_ties else rest * (1 / whole)


@dataclass(frozen=True)
class FloatCoordinate:
    value: Expr

    def nearest(self, rounding: str, size: Dim) -> Expr:
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
        direction = "ceil" if rounding in ("round_prefer_floor", "ceil") else "floor"
        return to_index(apply(direction, self.value + shift), 0, size - 1)

    def split(self, size: Dim, dtype: DType, keeps_ties: bool = True) -> tuple[Expr, Expr]:
        pixel, fraction = split_coordinate(self.value, size)
        return pixel, fraction.cast(dtype)


@dataclass(frozen=True)
class Ratio:
    """A scale that is a quotient of sizes."""

    new: Dim
    old: Dim

    @classmethod
    def of(cls, new: Dim, old: Dim) -> Ratio:
        if new == 0 or old == 0:
            return cls(1, 1)
        new, old = settled(new), settled(old)
        top, bottom = to_expr(new), to_expr(old)
        a, b = algebra.content(top), algebra.content(bottom)
        if top * b is bottom * a:  # they share their symbolic part, if any
            return cls(a // math.gcd(a, b), b // math.gcd(a, b))
        return cls(new, old)

    def is_one(self) -> bool:
        return self.new == self.old

    def shrinks(self) -> bool:
        return self.new < self.old

    def value(self, dtype: DType) -> Expr:
        return to_expr(self.new, dtype) / to_expr(self.old, dtype)

    def reach(self, radius: int) -> Dim:
        return ceil_div(radius * self.old, self.new)

    def unscaled(self, doubled: Expr, shift: Expr) -> ExactCoordinate:
        """Returns the coordinate doubled / 2 / scale + shift / 2."""
        return ExactCoordinate(doubled * self.old + shift * self.new, 2 * to_expr(self.new))


@dataclass(frozen=True)
class Factor:
    """A scale in float32."""

    on_host: Expr
    in_kernel: Expr

    def is_one(self) -> bool:
        return tracer().assumptions.holds(self.on_host.eq(1))

    def shrinks(self) -> bool:
        return tracer().assumptions.holds(self.on_host < 1)

    def value(self, dtype: DType) -> Expr:
        return self.in_kernel.cast(dtype)

    def reach(self, radius: int) -> Dim:
        return tracer().size(apply("ceil", radius / self.on_host).cast(INT64))

    def unscaled(self, doubled: Expr, shift: Expr) -> FloatCoordinate:
        return FloatCoordinate(doubled.cast(FLOAT32) * 0.5 / self.in_kernel + shift.cast(FLOAT32) * 0.5)


@dataclass(frozen=True)
class Stretch:
    """The resizing of one axis, from its `old` size to its `new` one."""

    axis: int
    old: Dim
    new: Dim
    scale: Ratio | Factor
    crop: tuple[Expr, Expr] | None = None  # the start and the end, from 0 to 1

    def cropped_source(self, position: Expr) -> Expr:
        """Returns the source coordinate in the crop. It is float64, since a last bit decides what is extrapolated."""
        start, end = self.crop or (const(0, FLOAT64), const(1, FLOAT64))
        if self.new > 1:
            return start * (self.old - 1) + position.cast(FLOAT64) * (end - start) * (self.old - 1) / (self.new - 1)
        return (start + end) * 0.5 * (self.old - 1)

    def source(self, position: Expr, transformation: str) -> ExactCoordinate | FloatCoordinate:
        if self.crop is not None:
            return FloatCoordinate(self.cropped_source(position))
        match transformation:
            case "asymmetric":
                return self.scale.unscaled(2 * position, ZERO)
            case "tf_half_pixel_for_nn":
                return self.scale.unscaled(2 * position + 1, ZERO)
            case "half_pixel_symmetric":
                return self.scale.unscaled(2 * position + 1 - self.new, to_expr(self.old) - 1)
            case "align_corners" | "tf_crop_and_resize" if self.new > 1:
                return ExactCoordinate(position * (self.old - 1), to_expr(settled(self.new - 1)))
            case "tf_crop_and_resize":
                return ExactCoordinate(to_expr(self.old - 1), to_expr(2))
            case "align_corners" | "pytorch_half_pixel" if self.new == 1:
                return ExactCoordinate(ZERO, ONE)
        return self.scale.unscaled(2 * position + 1, -ONE)


def _by_scale(axis: int, old: Dim, on_host: Expr, in_kernel: Expr) -> Stretch:
    assumptions = tracer().assumptions
    if not assumptions.holds((on_host > 0) & (on_host < 2.0**31)):
        raise ModelError(f"the scale {assumptions.evaluate(on_host)} of axis {axis} must be positive and below 2^31")
    # Like a size, a scale that is fed stays fixed until it has been seen to change.
    if isinstance(tracer().size(on_host.cast(INT64)), int):
        on_host = in_kernel = assumptions.pin(on_host)
        numerator, denominator = float(on_host.attr).as_integer_ratio()
        if denominator <= SIMPLE_DENOMINATOR:
            return Stretch(axis, old, settled(old * numerator // denominator), Ratio(numerator, denominator))
    factor = Factor(on_host, in_kernel)
    new = old if factor.is_one() else tracer().size((on_host * old).cast(INT64))
    return Stretch(axis, old, settled(new), factor)


def by_scales(x: Tensor, axes: Sequence[int], scales: Tensor) -> list[Stretch]:
    if scales.shape != (len(axes),) or scales.dtype is not FLOAT32:
        raise ModelError(f"it needs {len(axes)} float32 scales, not {scales.dtype} of shape {list(scales.shape)}")
    values = tracer().elements(scales)
    return [_by_scale(axis, x.shape[axis], values[k], scales[k]) for k, axis in enumerate(axes)]


def by_sizes(x: Tensor, axes: Sequence[int], wanted: Sequence[Dim], policy: str) -> list[Stretch]:
    olds = [x.shape[axis] for axis in axes]
    if len(wanted) != len(axes) or any(new < 0 or old == 0 < new for old, new in zip(olds, wanted, strict=True)):
        raise ModelError(f"the axes {list(axes)} of shape {list(x.shape)} cannot be resized to {list(wanted)}")
    stretches = [
        Stretch(axis, old, settled(new), Ratio.of(new, old)) for axis, old, new in zip(axes, olds, wanted, strict=True)
    ]
    if policy == "stretch" or not (sized := [stretch for stretch in stretches if stretch.old != 0]):
        return stretches
    best = sized[0]
    for other in sized[1:]:
        if (other.new * best.old < best.new * other.old) == (policy == "not_larger"):
            best = other
    return [
        replace(own, new=settled((2 * own.old * best.new + best.old) // (2 * best.old)), scale=best.scale)
        if own is not best
        else own
        for own in stretches
    ]
