"""How far one tensor is from another, and whether that is within a tolerance."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.feeds.check import format_shape, widened
from onnxgpu.ir import dtypes

Array = NDArray[Any]

_FILL_RATIO = 1000


@dataclass(frozen=True)
class Tolerance:
    """For each element, |got - wanted| <= atol + rtol * |wanted|. `l2` bounds the whole's relative L2 error."""

    rtol: float
    atol: float
    l2: float | None = None
    basis: str = "given"  # or "exact", "type" or "measured"


EXACT = Tolerance(0.0, 0.0, basis="exact")


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    got: Any
    wanted: Any


@dataclass(frozen=True)
class Comparison:
    """The errors are over the elements that are finite on both sides. Other elements must be the same, or are out."""

    name: str
    type: str
    shape: tuple[int, ...]
    passed: bool
    tolerance: Tolerance
    problem: str | None = None  # why the elements cannot be compared at all
    max_absolute_error: float = 0.0
    max_relative_error: float = 0.0
    relative_l2_error: float = 0.0
    cosine: float | None = None
    elements_out: int = 0
    share_out: float = 0.0
    passing_rtol: float | None = None  # with `passing_atol`, the least that passes; None where nothing would
    passing_atol: float | None = None
    worst: Element | None = None  # of the elements that are out
    excuse: str | None = None  # why it passes although elements are out


def is_continuous(array: Array) -> bool:
    """Floats of 8 bits or fewer are compared like integers: one step is no rounding error."""
    dtype = dtypes.from_numpy(array.dtype)
    return dtype.kind in ("float", "complex") and dtype.bits > 8


def as_numbers(array: Array) -> Array:
    wide = widened(array, dtypes.from_numpy(array.dtype))
    return wide.astype(np.complex128 if wide.dtype.kind == "c" else np.float64).reshape(-1)


def typical_magnitude(array: Array) -> float:
    """The root mean square, without fill values such as a mask's -1e9, beside which any error would look small."""
    magnitudes = np.abs(as_numbers(array))
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    if magnitudes.max(initial=0) > _FILL_RATIO:
        low = np.quantile(magnitudes[magnitudes > 0], 0.1, method="lower")
        magnitudes = magnitudes[magnitudes / _FILL_RATIO <= max(1.0, low)]
    return _norm(magnitudes) / math.sqrt(magnitudes.size or 1)


def compare(name: str, got: Array, wanted: Array, tolerance: Tolerance) -> Comparison:
    result = Comparison(name, repr(dtypes.from_numpy(got.dtype)), got.shape, True, tolerance)
    if problem := _incomparable(got, wanted):
        return replace(result, passed=False, problem=problem)
    if dtypes.from_numpy(got.dtype) is dtypes.STRING:
        return _with_elements_out(result, got, wanted, np.asarray(got != wanted, float).reshape(-1))
    with np.errstate(all="ignore"):
        return _compare_numbers(result, got, wanted)


def _compare_numbers(result: Comparison, got: Array, wanted: Array) -> Comparison:
    ours, theirs, tolerance = as_numbers(got), as_numbers(wanted), result.tolerance
    is_finite = np.isfinite(ours) & np.isfinite(theirs)
    is_odd = ~is_finite & (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    ours, theirs = np.where(is_finite, ours, 0), np.where(is_finite, theirs, 0)
    errors, magnitudes = np.abs(ours - theirs), np.abs(theirs)
    if got.dtype.kind in "iu":  # float64 cannot tell large neighbours apart
        errors = (np.maximum(got, wanted).astype(np.uint64) - np.minimum(got, wanted).astype(np.uint64)).reshape(-1)
        errors = errors.astype(np.float64)
    error_norm, our_norm, their_norm = _norm(errors), _norm(ours), _norm(theirs)
    result = replace(
        result,
        max_absolute_error=float(errors.max(initial=0)),
        max_relative_error=float((errors / magnitudes).max(initial=0, where=magnitudes > 0)),
        relative_l2_error=error_norm / their_norm if their_norm else math.inf if error_norm else 0.0,
        cosine=_cosine(ours / our_norm, theirs / their_norm) if our_norm and their_norm else None,
    )
    if is_continuous(wanted) and not is_odd.any():
        typical = typical_magnitude(wanted)
        least = _rounded_up(float((errors / (magnitudes + typical)).max(initial=0))) if typical else 0.0
        atol = _rounded_up(least * typical if typical else result.max_absolute_error)
        result = replace(result, passing_rtol=least, passing_atol=atol)
    excess = np.where(is_odd, np.inf, errors - (tolerance.atol + tolerance.rtol * magnitudes))
    if tolerance.l2 is not None and result.relative_l2_error > tolerance.l2:
        result = replace(result, passed=False)
    return _with_elements_out(result, got, wanted, excess)


def _with_elements_out(result: Comparison, got: Array, wanted: Array, excess: Array) -> Comparison:
    if not (count := int(np.count_nonzero(excess > 0))):
        return result
    index = tuple(map(int, np.unravel_index(int(excess.argmax()), got.shape)))
    worst = Element(index, _plain(got, index), _plain(wanted, index))
    return replace(result, passed=False, elements_out=count, share_out=count / got.size, worst=worst)


def _incomparable(got: Array, wanted: Array) -> str | None:
    ours, theirs = dtypes.from_numpy(got.dtype), dtypes.from_numpy(wanted.dtype)
    if ours is not theirs:
        return f"has the type {ours!r} where {theirs!r} is wanted"
    if got.shape != wanted.shape:
        return f"has the shape {format_shape(got.shape)} where {format_shape(wanted.shape)} is wanted"
    return None


def _plain(array: Array, index: tuple[int, ...]) -> Any:
    value = array.item(index)
    return [value.real, value.imag] if isinstance(value, complex) else value


def _cosine(unit: Array, other_unit: Array) -> float:
    return float(np.clip(np.vdot(unit, other_unit).real, -1, 1))


def _norm(values: Array) -> float:
    """Scaled, since the squares of float64 values can overflow."""
    largest = float(np.abs(values).max(initial=0))
    return largest * float(np.linalg.norm(values / largest)) if 0 < largest < math.inf else largest


def _rounded_up(value: float) -> float:
    """To two digits."""
    return float(f"{value * 1.05:.1e}") if float(f"{value:.1e}") <= value else float(f"{value:.1e}")
