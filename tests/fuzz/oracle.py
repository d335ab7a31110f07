"""What a sample must yield, and how closely. Both are settled before onnxgpu runs it."""

import traceback
from dataclasses import dataclass

import numpy as np

from onnxgpu import Session
from onnxgpu.errors import ReferenceUnavailableError
from onnxgpu.inspection.planning import plan_to_first_cut
from onnxgpu.loader import load
from onnxgpu.plan.options import OPTIMISATIONS, Options, target_named
from onnxgpu.planner.feed import Feed
from onnxgpu.runtime.compilers import Nvrtc
from onnxgpu.validation.comparison import EXACT, Tolerance, compare, typical_magnitude
from onnxgpu.validation.reference import evaluate, evaluate_with_onnxruntime
from onnxgpu.validation.reference.operators import run_operator
from onnxgpu.validation.rounding import Rounding

MARGIN = 8  # over the error of the graph in its own precision, against float64
LEAST_ERROR = {"float32": 2e-6, "float16": 5e-4}
LOOSEST = 0.2
TRIALS = 4
PLAIN = {"disable": OPTIMISATIONS, "cuda_graph": False}


class Undecidable(Exception):
    """The graph amplifies rounding too much to show a fault, or the two references disagree on it."""


@dataclass(frozen=True)
class Failure:
    kind: str  # "mismatch", or the exception's name
    detail: str


class Oracle:
    def __init__(self, sample):
        self.sample, self.model = sample, sample.model
        self.answers = [self._answers(feeds) for feeds in sample.feeds]

    def check(self, compile_for=None, **options):
        """The first failure in one session's runs, or None. For an architecture, it only plans and compiles."""
        if compile_for:
            return self._compile(compile_for, options.get("tier"), options.get("disable", ()))
        try:
            with Session(self.model, precision=self.sample.precision, **options) as session:
                for run, (feeds, answers) in enumerate(zip(self.sample.feeds, self.answers, strict=True)):
                    outputs = dict(zip(self.sample.outputs, session.run(None, feeds), strict=True))
                    if mismatch := _mismatch(outputs, answers):
                        return Failure("mismatch", f"run {run}: {mismatch}")
        except Exception as error:  # a crash is a finding too
            return _crash(error)
        return None

    def _compile(self, arch, tier, disable):
        feeds = {name: Feed.describe(value) for name, value in self.sample.feeds[0].items()}
        options = Options(target_named(arch), self.sample.precision, tier or "wgmma", frozenset(disable))
        try:
            segment, _ = plan_to_first_cut(load(self.model).graph, feeds, options)
            Nvrtc(options.target.arch).binaries(x.kernel.source for x in (*segment.prologue, *segment.launches))
        except Exception as error:
            return _crash(error)
        return None

    def _answers(self, feeds):
        exact = evaluate(self.model, feeds, runner=_in_float64).outputs
        usual = evaluate(self.model, feeds).outputs
        runners = [Rounding(self.sample.precision, seed) for seed in range(TRIALS)]
        rounded = [usual, *(evaluate(self.model, feeds, runner=runner).outputs for runner in runners)]
        answers = {}
        for name, value in exact.items():
            wanted = value.astype(usual[name].dtype)
            answers[name] = wanted, _tolerance(wanted, [outputs[name] for outputs in rounded])
        try:
            second_opinion = evaluate_with_onnxruntime(self.model, feeds).outputs
        except ReferenceUnavailableError:
            return answers  # it lacks some operators for some types
        if mismatch := _mismatch(second_opinion, answers):
            raise Undecidable(f"onnxruntime disagrees with the reference: {mismatch}")
        return answers


def _crash(error):
    return Failure(type(error).__name__, "".join(traceback.format_exception(error, limit=-4))[-3000:])


def _in_float64(node, domain, opsets, inputs):
    wide = [x.astype(np.float64) if x is not None and x.dtype.kind == "f" else x for x in inputs]
    return run_operator(node, domain, opsets, wide)


def _tolerance(wanted, rounded):
    if wanted.dtype.kind != "f":
        return EXACT
    comparisons, least = [compare("", array, wanted, EXACT) for array in rounded], LEAST_ERROR[wanted.dtype.name]
    rtol = MARGIN * max(least, *(np.inf if x.passing_rtol is None else x.passing_rtol for x in comparisons))
    if rtol > LOOSEST:
        raise Undecidable("it amplifies rounding")
    # Steps such as 1 + erf(x) lose the digits of a tiny result, so that is held to the scale of the inputs.
    return Tolerance(
        rtol, max(rtol * typical_magnitude(wanted), least / 4, *(x.max_absolute_error for x in comparisons))
    )


def _mismatch(outputs, answers):
    for name, (wanted, tolerance) in answers.items():
        result = compare(name, outputs[name], wanted, tolerance)
        if not result.passed:
            return f"{name} {result.problem or f'has {result.elements_out} of {wanted.size} out, as {result.worst}'}"
    return None
