"""Decides what tolerance each value of a model gets, and compares."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from onnxgpu.errors import ReferenceUnavailableError
from onnxgpu.feeds import named_tensors
from onnxgpu.support.stages import stage
from onnxgpu.validation import kinds
from onnxgpu.validation.comparison import (
    EXACT,
    GROSS_ERROR,
    Array,
    Comparison,
    Tolerance,
    compare,
    differs_grossly,
    given_tolerance,
    is_continuous,
    typical_magnitude,
)
from onnxgpu.validation.reference import evaluate
from onnxgpu.validation.rounding import Rounding
from onnxgpu.validation.subjects import Subject

# What one node may be off by. Those of the 16-bit types and of reduced products are four times the unit roundoff.
_BY_TYPE = {
    "float64": 1e-10,
    "complex128": 1e-10,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 2e-3,
    "bfloat16": 1.6e-2,
}
_REDUCED_PRODUCTS = 2e-3

MARGIN = 4  # over the error that simulated rounding causes
LOOSE = Tolerance(0.25, 0.0, 0.05)  # beyond this, an output alone cannot tell a small fault from rounding
_LOOSEST_RTOL = 1.0
_AMPLIFIED = "the model amplifies rounding so much that it could cause this difference, and could as well hide a fault"
_TRIALS, _TRIALS_FOR_FEW_ELEMENTS, _FEW_ELEMENTS = 2, 8, 64


def is_loose(comparison: Comparison) -> bool:
    """Returns whether its tolerance is so wide that a small fault could pass."""
    tolerance = comparison.tolerance
    return tolerance.basis == "measured" and (tolerance.rtol > LOOSE.rtol or (tolerance.l2 or 0) > (LOOSE.l2 or 0))


class Judge:
    """Compares the values of one subject, each within its tolerance. With `rtol` or `atol`, floats get just those."""

    def __init__(self, subject: Subject, precision: str, rtol: float | None = None, atol: float | None = None) -> None:
        self._subject, self._precision, self._rtol, self._atol = subject, precision, rtol, atol
        nodes = subject.model.graph.nodes
        self._after_products = kinds.downstream_of(nodes, kinds.multiplies) if precision != "fp32" else set()
        self._noise: dict[str, list[Comparison]] = {}  # what simulated rounding does to each tensor, in each trial
        self._simulated: set[str] = set()  # the outputs that hold those tensors

    def compare(self, got: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[Comparison]:
        """Returns one comparison for each tensor that is wanted."""
        comparisons: list[Comparison] = []
        doubted: dict[int, tuple[str, Array, Array]] = {}  # by position: those for which rounding may allow more
        for name, value in wanted.items():
            ours, theirs = dict(named_tensors({name: got[name]})), dict(named_tensors({name: value}))
            if ours.keys() != theirs.keys():
                problem = f"holds {len(ours)} tensors where {len(theirs)} are wanted"
                comparisons.append(Comparison(name, "sequence", (len(ours),), False, EXACT, problem))
                continue
            for label in theirs:
                x = compare(label, ours[label], theirs[label], self._tolerance(name, theirs[label]))
                if not x.passed and x.tolerance.basis == "type" and x.passing_rtol is not None:
                    doubted[len(comparisons)] = name, ours[label], theirs[label]
                comparisons.append(x)
        self._simulate_rounding({name for name, *_ in doubted.values()})
        for position, (_, *values) in doubted.items():
            comparisons[position] = self._by_model(comparisons[position], *values)
        return comparisons

    def _tolerance(self, name: str, wanted: Array) -> Tolerance:
        if not is_continuous(wanted):
            return EXACT
        if self._rtol is not None or self._atol is not None:
            return given_tolerance(wanted, self._rtol, self._atol)
        least = _BY_TYPE[wanted.dtype.name]
        if name in self._after_products and wanted.dtype == np.float32:
            least = _REDUCED_PRODUCTS
        return Tolerance(least, max(least * typical_magnitude(wanted), _underflow(wanted)), basis="type")

    def _by_model(self, by_type: Comparison, got: Array, wanted: Array) -> Comparison:
        """Compares again, within the error that simulated rounding causes in this value."""
        label, least = by_type.name, by_type.tolerance.rtol
        if not (noise := self._noise.get(label)):
            return by_type
        typical, underflow = typical_magnitude(wanted), _underflow(wanted)
        rtol = max(least, MARGIN * max(x.passing_rtol or 0 for x in noise))
        l2 = max(least, MARGIN * max(x.relative_l2_error for x in noise))
        if not typical:  # zeros that may be what is left of terms that cancel
            atol = max(MARGIN * max(x.max_absolute_error for x in noise), underflow)
            allowed = explicable = Tolerance(least, atol, basis="measured")
        elif rtol == least:
            return by_type
        else:
            explicable, allowed = (
                Tolerance(each, max(each * typical, underflow), whole, "measured")
                for each, whole in ((rtol, l2), (min(rtol, _LOOSEST_RTOL), min(l2, GROSS_ERROR)))
            )
        comparison = compare(label, got, wanted, allowed)
        if comparison.passed and not differs_grossly(got, wanted):
            return comparison
        is_explicable = compare(label, got, wanted, explicable).passed
        return replace(comparison, passed=False, inconclusive=_AMPLIFIED if is_explicable else None)

    def _simulate_rounding(self, names: set[str]) -> None:
        """Runs what these outputs need of the reference with simulated rounding, and notes the errors in them."""
        subject = self._subject
        if not (names := names - self._simulated):
            return
        self._simulated |= names
        try:
            outputs = subject.evaluated(evaluate).outputs
        except ReferenceUnavailableError:
            return
        repeatable = (names & outputs.keys()) - kinds.after_random_numbers(subject.model.graph)
        clean = {name: dict(named_tensors({name: outputs[name]})) for name in repeatable}
        few = {name for name in clean if any(is_continuous(x) and x.size < _FEW_ELEMENTS for x in clean[name].values())}
        many = repeatable - few
        with stage("simulating rounding", _TRIALS_FOR_FEW_ELEMENTS if few else _TRIALS) as progress:
            for seed in range(progress.total):
                if not (only := few | many if seed < _TRIALS else few):
                    break
                with suppress(ReferenceUnavailableError):  # the noise reached a size or an index
                    runner = Rounding(self._precision, seed)
                    for name, value in evaluate(subject.proto, subject.feeds, runner=runner, only=only).outputs.items():
                        disturbed = dict(named_tensors({name: value}))
                        self._note_noise(disturbed, clean[name])
                        if _shapes(disturbed).isdisjoint(_shapes(clean[name])):
                            many.discard(name)  # only a near-tie changes a size, and those are looked for next
                progress.done += 1

    def _note_noise(self, disturbed: Mapping[str, Array], clean: Mapping[str, Array]) -> None:
        for label in disturbed.keys() & clean.keys():
            comparison = compare(label, disturbed[label], clean[label], EXACT)
            if comparison.passing_rtol is not None:
                self._noise.setdefault(label, []).append(comparison)


def _shapes(tensors: Mapping[str, Array]) -> set[tuple[str, tuple[int, ...]]]:
    return {(label, x.shape) for label, x in tensors.items()}


def _underflow(wanted: Array) -> float:
    return 2 * float(ml_dtypes.finfo(wanted.dtype).smallest_subnormal)
