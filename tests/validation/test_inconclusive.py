"""No excuse turns an output into a pass if it differs grossly, or was not really compared."""

from collections import Counter

import numpy as np
import pytest
from onnx import helper, parser

from onnxgpu.ir import views
from onnxgpu.validation import validate
from onnxgpu.validation.arguments import load_subject
from onnxgpu.validation.comparison import differs_grossly, typical_magnitude
from onnxgpu.validation.harness import Harness
from onnxgpu.validation.judge import Judge
from onnxgpu.validation.reference import evaluate
from onnxgpu.validation.rounding import Rounding
from onnxgpu.validation.subjects import Subject
from tests.support.graphs import model_of, node, random
from tests.validation.planting import (
    layers,
    phase_of_a_spectrum,
    plant_in_operator,
    tied_after,
    with_swapped_axes,
    without_bias,
)


def test_a_gross_difference_after_a_near_tie_is_inconclusive_and_names_the_node(device):
    pytest.importorskip("onnxruntime")
    report = validate(*phase_of_a_spectrum(), against="onnxruntime", device=device)
    (output,) = report.outputs
    assert (report.verdict, report.passed, report.inconclusive, report.fault) == ("inconclusive", False, True, None)
    assert (output.passed, output.excuse) == (False, None)
    tie = output.near_ties[0]
    assert (tie.node, tie.op_type) == ("up", "Greater")
    assert tie.share_flipped == tie.elements_flipped / np.prod(output.shape) > 1 / 12  # the first of 11 bins, at least
    assert tie.exactly_equal_on_device == tie.elements_flipped
    for words in (
        "Greater node 'up'",
        f"{100 * tie.share_flipped:.3g}% of its elements",
        "exactly equal",
        "--true-atan2",
    ):
        assert words in report.explanation
    assert all(check.passed for check in report.nodes)


@pytest.mark.parametrize(
    ("tail", "flips", "verdict"),
    [
        ("y = ArgMax<axis = 1>(scores)", 2, "pass"),
        ("y = ArgMax<axis = 1>(scores)", 40, "inconclusive"),  # 9 for 8 is as wrong as any other index
        ("best, y = TopK(scores, one)", 40, "inconclusive"),
        ("y, order = TopK(scores, one)", 64, "pass"),
        ("i = ArgMax<axis = 1>(scores) y = Gather(table, i)", 40, "inconclusive"),
        ("last = Gather<axis = 1>(scores, nine) above = Greater(last, unit) y = NonZero(above)", 2, "inconclusive"),
        ("within = LessOrEqual(scores, unit) f = Cast<to = 1>(within) y = Div(f, f)", 1, "inconclusive"),
        ("up = Ceil(scores) far = Add(up, hundred) y = Cast<to = 6>(far)", 64, "pass"),
    ],
)
def test_a_near_tie_excuses_only_a_small_difference(monkeypatch, device, tail, flips, verdict):
    assert validate(*tied_after(monkeypatch, tail, flips), device=device).verdict == verdict


@pytest.mark.parametrize(
    ("tail", "verdict"),
    [
        ("y = NonZero(above)", "inconclusive"),
        ("y = Cast<to = 1>(above)", "inconclusive"),
        ("f = Cast<to = 1>(above) y = Add(f, hundred)", "fail"),  # ties are shown to do far less than this
    ],
)
def test_ties_that_fall_otherwise_when_they_are_read_back_prove_no_fault(monkeypatch, device, tail, verdict):
    start = "last = Gather<axis = 1>(scores, nine) above = Greater(last, unit) "
    model, feeds = tied_after(monkeypatch, start + tail, 2)
    run = Harness.run

    def with_more_ties_when_fused(self, subject, fetch=()):
        if not fetch and not subject.is_submodel:
            subject = Subject(subject.model, feeds | {"nudge": np.tile(feeds["nudge"][:1], (64, 1))})
        return run(self, subject, fetch)

    monkeypatch.setattr(Harness, "run", with_more_ties_when_fused)
    assert validate(model, feeds, device=device).verdict == verdict


def test_equal_candidates_of_an_argmax_are_reported(monkeypatch, device):
    report = validate(*tied_after(monkeypatch, "y = ArgMax<axis = 1>(scores)", 48), device=device)
    (tie,) = report.outputs[0].near_ties
    assert (tie.share_flipped, tie.exactly_equal_on_device, tie.exactly_equal_in_reference) == (0.75, 0, 48)


@pytest.mark.parametrize(("flips", "verdict"), [(2, "pass"), (40, "fail")])
def test_a_gross_difference_from_expected_values_is_a_mismatch(monkeypatch, device, flips, verdict):
    model, feeds = tied_after(monkeypatch, "y = ArgMax<axis = 1>(scores)", flips)
    report = validate(model, feeds, expected=evaluate(model, feeds).outputs, device=device)
    assert (report.verdict, report.fault) == (verdict, None)
    assert report.passed or "ArgMax" in report.explanation


def test_rounding_amplified_without_bound_is_inconclusive_and_hides_no_wrong_node(monkeypatch, device):
    model, feeds = layers(48, gain=12)
    report = validate(model, feeds, device=device, precision="fp16")
    assert report.outputs[0].relative_l2_error > 0.25
    assert (report.verdict, report.fault) == ("inconclusive", None)
    assert "amplifies rounding" in report.explanation
    plant_in_operator(monkeypatch, "Gemm", with_swapped_axes, "gemm30")
    report = validate(model, feeds, device=device, precision="fp16")
    assert (report.verdict, report.fault.node) == ("fail", "gemm30")


@pytest.mark.parametrize(
    ("got", "wanted", "is_gross"),
    [
        ([1.2, 2.2], [1, 2], False),
        ([2, 1], [1, 2], True),
        ([2, 1, -1e9], [1, 2, -1e9], True),
        ([1, 2, -1.001e9], [1, 2, -1e9], False),
        ([1, 2, np.nan], [1, 2, 3], True),
        ([1, 2, np.nan], [1, 2, np.nan], False),
        ([1e-6, 0], [0, 0], False),
        ([1, 0], [0, 0], True),
        ([1, 2], [1, 2, 3], True),
    ],
)
def test_what_counts_as_gross(got, wanted, is_gross):
    assert differs_grossly(np.float32(got), np.float32(wanted)) == is_gross


def test_a_fill_value_in_nearly_every_element_does_not_widen_the_tolerance():
    assert typical_magnitude(np.float32([2, -2, *[-1e9] * 98])) == pytest.approx(2)


def test_wrong_scores_do_not_hide_beside_large_coordinates(monkeypatch, device):
    feeds = {"x": random(16, 16)}
    nodes = [
        node("MatMul", "x w", "boxes"),
        node("Sigmoid", "x", "scores", name="score"),
        node("Concat", "boxes scores", "y", axis=1),
    ]
    model = model_of(nodes, feeds, {"w": random(16, 4, scale=500)})
    assert validate(model, feeds, device=device).nodes is None
    plant_in_operator(monkeypatch, "Sigmoid", lambda sigmoid, x: views.elementwise(lambda v: 1 - v, sigmoid(x)))
    report = validate(model, feeds, device=device)
    assert (report.outputs[0].passed, report.verdict, report.fault.node) == (True, "fail", "score")


def test_a_fault_does_not_hide_behind_an_output_of_zeros(monkeypatch, device):
    tail = [node("Abs", "y", "size"), node("Neg", "size", "below"), node("Relu", "below", "z")]
    model, feeds = layers(1, tail=tail, outputs="z")
    assert validate(model, feeds, device=device).passed
    plant_in_operator(monkeypatch, "Gemm", without_bias)
    assert validate(model, feeds, device=device).fault.node == "gemm0"


def test_a_nan_that_spreads_over_an_output_is_inconclusive_unless_it_is_expected(device):
    feeds = {"x": np.float32([[1, -1]])}
    model = model_of([node("Sqrt", "x", "root"), node("Softmax", "root", "y")], feeds)
    report = validate(model, feeds, device=device)
    assert report.inconclusive
    assert "NaN in 'root'" in report.explanation
    assert validate(model, feeds, expected={"y": np.full((1, 2), np.nan, np.float32)}, device=device).passed


@pytest.fixture
def sampler():
    tail = [node("Sigmoid", "y", "p"), node("Bernoulli", "p", "z", name="dice")]
    return layers(1, tail=tail, outputs="z")


def test_a_fault_does_not_hide_before_a_random_node(monkeypatch, device, sampler):
    report = validate(*sampler, device=device)
    assert (report.passed, report.outputs[0].relative_l2_error) == (True, 0)
    plant_in_operator(monkeypatch, "Gemm", without_bias)
    assert validate(*sampler, device=device).fault.node == "gemm0"


@pytest.mark.parametrize("spoil", [lambda x: x * 0, lambda x: x * 3, lambda x: x + 1, lambda x: x * np.nan])
def test_random_numbers_of_another_distribution_fail(monkeypatch, device, spoil):
    feeds = {"x": random(2000)}
    model = model_of([node("RandomNormalLike", "x", "y", name="dice")], feeds)
    assert validate(model, feeds, device=device).passed
    plant_in_operator(monkeypatch, "RandomNormalLike", lambda draw, x: views.elementwise(spoil, draw(x)))
    report = validate(model, feeds, device=device)
    assert (report.verdict, report.fault.node) == ("fail", "dice")


def test_random_numbers_excuse_no_difference_from_expected_values(device, sampler):
    report = validate(*sampler, expected={"z": np.full((16, 16), 7, np.float32)}, device=device)
    assert report.verdict == "fail"
    assert "random numbers" in report.explanation


def test_a_body_that_draws_random_numbers_is_inconclusive(device):
    def branch(op_type):
        return helper.make_graph([node(op_type, "x", op_type)], "b", [], [helper.make_empty_tensor_value_info(op_type)])

    feeds = {"x": random(8), "flag": np.array(True)}
    choice = node("If", "flag", "y", name="choice", then_branch=branch("RandomNormalLike"), else_branch=branch("Abs"))
    report = validate(model_of([choice], feeds), feeds, device=device)
    assert report.inconclusive
    assert "'choice'" in report.explanation


def test_a_node_whose_terms_cancel_is_not_called_wrong(device):
    model = parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17]> g (float[4,500] x) => (float[4,500] y) {
        mean = ReduceMean<axes = [1]>(x) centred = Sub(x, mean) rest = ReduceMean<axes = [1]>(centred)
        y = Sub(centred, rest) }"""
    )
    report = validate(model, {"x": random(4, 500)}, per_node=True, device=device)
    assert report.passed
    assert [check.op_type for check in report.nodes if check.skipped] == ["ReduceMean"]


def test_rounding_is_simulated_only_in_what_a_doubted_output_needs(monkeypatch):
    nodes = [node("Exp", "x", "large"), node("Tanh", "x", "other"), node("ReduceSum", "x", "small")]
    subject = load_subject(model_of(nodes, feeds := {"x": random(16, 16)}, outputs="large other small"), feeds)
    wanted, ran, call = subject.evaluated(evaluate).outputs, [], Rounding.__call__
    monkeypatch.setattr(Rounding, "__call__", lambda self, x, *rest: ran.append(x.op_type) or call(self, x, *rest))
    got = {name: x if name == "other" else x * np.float32(1.01) for name, x in wanted.items()}
    assert [x.passed for x in Judge(subject, "fp32").compare(got, wanted)] == [False, True, False]
    assert Counter(ran) == {"Exp": 2, "ReduceSum": 8}


def test_rounding_is_not_simulated_again_once_it_has_changed_a_size(monkeypatch):
    model = parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21]> g (float[500] x) => (y) {
        grown = Exp(x)
        again = Exp(x)
        is_same = Equal(grown, again)
        y = Compress(grown, is_same) }"""
    )
    subject = load_subject(model, {"x": random(500)})
    wanted, ran, call = subject.evaluated(evaluate).outputs, [], Rounding.__call__
    monkeypatch.setattr(Rounding, "__call__", lambda self, x, *rest: ran.append(x.op_type) or call(self, x, *rest))
    assert Judge(subject, "fp32").compare({"y": wanted["y"] * np.float32(1.01)}, wanted)[0].failed
    assert ran.count("Compress") == 1
