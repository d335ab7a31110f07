"""`validate`: runs the model, compares its outputs, and looks for the cause of whatever is wrong."""

import math
import os
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxgpu import loader
from onnxgpu.bundle.manifest import SavedOptions
from onnxgpu.errors import InputError, ReferenceUnavailableError, UsageError
from onnxgpu.feeds import conform
from onnxgpu.feeds.check import convert, is_optional, unknown_name
from onnxgpu.validation import cautions, diagnosis, kinds
from onnxgpu.validation.comparison import is_continuous
from onnxgpu.validation.folders import check_reproducer_folder, write_case
from onnxgpu.validation.footprint import check_reference_fits
from onnxgpu.validation.harness import Harness
from onnxgpu.validation.isolation import check_nodes
from onnxgpu.validation.judge import Judge, is_loose
from onnxgpu.validation.reference import evaluate, evaluate_with_onnxruntime
from onnxgpu.validation.report import Report
from onnxgpu.validation.steps import Steps
from onnxgpu.validation.subjects import Reference, Subject, declaration, is_numeric_tensor
from onnxgpu.validation.ties import excused

REFERENCES: dict[str, Reference] = {"reference": evaluate, "onnxruntime": evaluate_with_onnxruntime}


def validate(
    model: loader.Source | loader.Model,
    feeds: Mapping[str, Any],
    *,
    expected: Mapping[str, Any] | None = None,
    against: str = "reference",
    rtol: float | None = None,
    atol: float | None = None,
    per_node: bool = False,
    reproducer: str | os.PathLike[str] | None = None,
    precision: str | None = None,
    disable: Iterable[str] | None = None,
    **session_options: Any,
) -> Report:
    """Compares the model's outputs with `expected`, or else with the reference that `against` names.

    A mismatch is reported, not raised. ReferenceUnavailableError means that nothing was validated.
    `precision`, `disable` and any other option go to `Session`. One that is not given has the value saved in a bundle.
    """
    check_options(against, rtol, atol, reproducer)
    disabled = None if disable is None else (disable,) if isinstance(disable, str) else tuple(disable)
    subject, given = _subject(model, feeds), {"precision": precision, "disable": disabled, **session_options}
    harness = Harness(REFERENCES[against], _with_saved_options(subject.model, given))
    validation = _Validation(subject, harness, against, expected, rtol, atol)
    validation.compare_outputs()
    validation.check_every_node(is_demanded=per_node)
    finding = None if validation.report.passed else validation.find_fault()
    validation.trace_non_finite()
    if finding and reproducer is not None:
        write_case(Path(reproducer), finding.subject, finding.subject.evaluated(harness.reference).outputs)
        validation.report.reproducer = os.fspath(reproducer)
    return validation.report


def check_options(
    against: str, rtol: float | None, atol: float | None, reproducer: str | os.PathLike[str] | None
) -> None:
    if against not in REFERENCES:
        raise UsageError(f"unknown reference {against!r}; choose from {', '.join(REFERENCES)}")
    if any(bound is not None and not 0 <= bound < math.inf for bound in (rtol, atol)):
        raise UsageError("rtol and atol must be finite and not negative")
    if reproducer is not None:
        check_reproducer_folder(Path(reproducer))


def _with_saved_options(model: loader.Model, given: Mapping[str, Any]) -> dict[str, Any]:
    """All are spelled out, since nodes that are cut from a bundle bring none. The harness chooses what to fetch."""
    saved = vars(model.bundle.manifest.options if model.bundle else SavedOptions())
    return {**given, **{name: x for name, x in saved.items() if name != "fetch" and given.get(name) is None}}


def _subject(model: loader.Source | loader.Model, feeds: Mapping[str, Any]) -> Subject:
    loaded = model if isinstance(model, loader.Model) else loader.load(model)
    source = model.path if isinstance(model, loader.Model) else model
    if isinstance(source, str | os.PathLike) and not os.path.isfile(source):  # a pipe can be read only once
        source = None
    absent = {info.name: None for info in loaded.graph.inputs if is_optional(info)}
    values = absent | conform(feeds, loaded.graph, lambda notice: None)
    return Subject(loaded, values, None if source is None else partial(loader.read_proto, source))


class _Validation:
    def __init__(
        self,
        subject: Subject,
        harness: Harness,
        against: str,
        expected: Mapping[str, Any] | None,
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self.subject, self.harness, self.bounds = subject, harness, (rtol, atol)
        self.graph, self.has_expected = subject.model.graph, expected is not None
        _check_names(expected, subject.output_names)
        if expected is None:
            check_reference_fits(subject)
        run = harness.run(subject)  # before the reference, so that a bad input is reported as one
        self.got = run.outputs
        self.report = Report(
            subject.model.path, run.device, harness.precision, against if expected is None else "expected", []
        )
        if expected is None:
            self.wanted = self._reference_outputs()
        else:
            self.wanted = {name: _like(name, self.got[name], expected[name]) for name in self.got if name in expected}
        self.default_judge = Judge(subject, harness.precision)

    @cached_property
    def steps(self) -> Steps:
        steps = Steps(self.subject, self.harness.reference)
        self.report.overrides |= steps.overrides
        return steps

    def compare_outputs(self) -> None:
        report, subject, has_bounds = self.report, self.subject, self.bounds != (None, None)
        judge = Judge(subject, self.harness.precision, *self.bounds) if has_bounds else self.default_judge
        report.outputs = judge.compare(self.got, self.wanted)
        # A tolerance that the user gives is not stretched for any reason.
        open_to_excuse = [x for x in report.outputs if x.tolerance.basis != "given" and (not x.passed or is_loose(x))]
        if open_to_excuse and (not self.has_expected or self._reference_confirms_expected()):
            settled = {x.name: x for x in excused(subject, self.got, open_to_excuse, self.harness)}
            report.outputs = [settled.get(x.name, x) for x in report.outputs]
        report.warnings += [*cautions.empty_comparisons(self.wanted), *cautions.random_numbers(self.graph)]
        if missing := [name for name in self.got if name not in self.wanted]:
            report.warnings.append(f"no value is expected for {', '.join(map(repr, missing))}, which goes unchecked")

    def check_every_node(self, is_demanded: bool) -> None:
        loose = [x.name for x in self.report.outputs if x.passed and not x.excuse and is_loose(x)]
        if loose:
            self.report.warnings.append(
                f"the model amplifies rounding so much that {loose[0]!r} could hide a small fault, "
                "so every node is checked on its own as well"
            )
        if is_demanded or loose:
            self.report.nodes = list(check_nodes(self.steps, self.steps.nodes, self.harness, *self.bounds))

    def find_fault(self) -> diagnosis.Finding | None:
        try:
            steps, checks = self.steps, self.report.nodes
            lazy_checks = check_nodes(steps, steps.nodes, self.harness) if checks is None else checks
            finding = diagnosis.wrong_alone(steps, lazy_checks, self.harness)
            finding = finding or diagnosis.wrong_together(steps, self.harness)
        except ReferenceUnavailableError as error:
            self.report.explanation = f"No node can be named. {error}"
            return None
        if finding:
            self.report.fault = finding.fault
        else:
            self.report.explanation = self._why_no_node_is_wrong()
        return finding

    def trace_non_finite(self) -> None:
        ours = [name for name in self.wanted if cautions.non_finite_kind(self.got[name])]
        if unwanted := [name for name in ours if not cautions.non_finite_kind(self.wanted[name])]:
            name = unwanted[0]
            inner = [x for node in kinds.upstream_of(self.graph.nodes, [name]) for x in kinds.writes(node)]
            try:
                fetch = self.steps.tensors(inner)
            except ReferenceUnavailableError:
                return
            values = self.subject.constants | self.subject.feeds | self.harness.run(self.subject, fetch).outputs
            if cautions.non_finite_kind(values[name]):  # fetching undoes fusion, and with it some faults
                self.report.non_finite = cautions.origin_of_non_finite(self.graph, name, values, in_reference=False)
        elif ours and not self.has_expected and cautions.non_finite_kind(self.steps.values[ours[0]]):
            origin = cautions.origin_of_non_finite(self.graph, ours[0], self.steps.values, in_reference=True)
            self.report.non_finite = origin

    def _reference_outputs(self) -> dict[str, Any]:
        evaluation = self.subject.evaluated(self.harness.reference)
        self.report.overrides |= evaluation.overrides
        return evaluation.outputs

    def _reference_confirms_expected(self) -> bool:
        """Wherever it can: not after random numbers."""
        random = kinds.downstream_of(self.graph.nodes, lambda node: kinds.draws_random_numbers(node, self.graph))
        wanted = {name: value for name, value in self.wanted.items() if name not in random}
        try:
            return all(x.passed for x in self.default_judge.compare(self._reference_outputs(), wanted))
        except ReferenceUnavailableError:
            return False

    def _why_no_node_is_wrong(self) -> str:
        if self.has_expected and not self._reference_confirms_expected():
            return "onnxgpu agrees with the reference, and the expected values with neither; check where they are from."
        if all(x.passed for x in self.default_judge.compare(self.got, self.wanted)):
            return "Every node is right on its own. The error is accumulated rounding, within the default tolerance."
        return (
            "Every node is right on its own, and the mismatch does not come back when the model is run in parts. "
            "It may come and go, or lie in how the file is loaded."
        )


def _check_names(expected: Mapping[str, Any] | None, outputs: list[str]) -> None:
    if expected is not None and not expected:
        raise InputError("the expected values hold no output, so there is nothing to compare")
    for name in expected or ():
        if name not in outputs:
            raise unknown_name("output", name, outputs)


def _like(name: str, got: Any, expected: Any) -> Any:
    """Files lose types: NumPy saves no bfloat16, and JSON has one kind of number."""
    if expected is None or not is_numeric_tensor(got):
        return expected
    array = np.asarray(expected)
    if is_continuous(got) and array.dtype.kind in "iu":
        array = array.astype(np.float64)
    try:
        return convert(declaration(name, got), array)
    except InputError:
        return array  # the comparison reports the types
