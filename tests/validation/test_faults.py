"""`validate` can fail, and names the right node when it does."""

import numpy as np
import onnx
import pytest
from onnx import helper

from onnxgpu.executor.operands import Operands
from onnxgpu.session import Session
from onnxgpu.validation import find_cases, harness, read_case, validate
from onnxgpu.validation.reference import evaluate
from tests.support.architecture import has
from tests.support.graphs import model_of, node, random
from tests.validation.planting import (
    layers,
    plant_in_kernels,
    plant_in_operator,
    with_swapped_axes,
    with_tf32_operands,
    without_bias,
)

MODES = [(np.float32, "fp32"), (np.float32, "tf32"), (np.float32, "fp16"), (np.float16, "tf32")]


def test_a_wrong_kernel_in_the_middle_is_named(monkeypatch, device):
    plant_in_kernels(monkeypatch, "tanh1")
    report = validate(*layers(), device=device)
    assert not report.passed
    assert (report.fault.node, report.fault.op_type, report.fault.nodes) == ("tanh1", "Tanh", ("tanh1",))
    assert report.fault.only_with == ()


def test_per_node_blames_the_wrong_node_and_none_after_it(monkeypatch, device):
    plant_in_kernels(monkeypatch, "tanh1")
    report = validate(*layers(), device=device, per_node=True)
    assert len(report.nodes) == 9
    assert [check.name for check in report.nodes if not check.passed] == ["tanh1"]


def test_a_fault_that_needs_fusion_is_named_as_one(monkeypatch, device):
    plant_in_kernels(monkeypatch, "gemm1", "tanh1")
    report = validate(*layers(), device=device, per_node=True)
    assert not report.passed
    assert all(check.passed for check in report.nodes)
    assert (report.fault.node, report.fault.nodes) == ("tanh1", ("gemm1", "tanh1"))
    assert report.fault.only_with == ("fusion",)
    assert validate(*layers(), device=device, disable=["fusion"]).passed


def test_a_replay_that_keeps_the_captured_inputs_is_caught(monkeypatch, device):
    deliver, served = Operands.deliver, set()
    monkeypatch.setattr(Operands, "deliver", lambda self, *a: self in served or (served.add(self), deliver(self, *a)))
    report = validate(*layers(1), device=device)
    assert not report.passed
    assert report.fault.only_with == ("replay",)


@pytest.mark.parametrize(("planted", "most"), [(["tanh15"], 10), (["gemm15", "tanh15"], 25)])
def test_the_search_takes_a_few_runs_and_not_one_for_each_node(monkeypatch, device, planted, most):
    plant_in_kernels(monkeypatch, *planted)
    sessions = []
    monkeypatch.setattr(harness, "Session", lambda *a, **k: sessions.append(1) or Session(*a, **k))
    assert validate(*layers(20), device=device, precision="fp32").fault.node == "tanh15"
    assert len(sessions) <= most


@pytest.mark.parametrize(("dtype", "precision"), MODES)
@pytest.mark.parametrize("fault", [without_bias, with_swapped_axes])
def test_a_dropped_bias_or_swapped_axis_fails_the_defaults(monkeypatch, device, dtype, precision, fault):
    model, feeds = layers(12, dtype)
    assert validate(model, feeds, device=device, precision=precision).passed
    plant_in_operator(monkeypatch, "Gemm", fault, "gemm6")
    assert validate(model, feeds, device=device, precision=precision).fault.node == "gemm6"


@pytest.mark.parametrize(("dtype", "precision"), MODES[1:])
def test_the_tolerance_grows_with_what_a_deep_model_makes_of_rounding(monkeypatch, device, dtype, precision):
    if (dtype, precision) == (np.float32, "tf32") and (device == "host" or not has(device, np.float32)):
        plant_in_operator(monkeypatch, "Gemm", with_tf32_operands)
    report = validate(*layers(24, dtype, gain=2), device=device, precision=precision)
    (output,) = report.outputs
    assert report.passed
    assert output.tolerance.basis == "measured"
    assert output.relative_l2_error < output.tolerance.l2 < 20 * output.relative_l2_error


def test_reduced_precision_fails_where_fp32_was_asked_for(monkeypatch, device):
    plant_in_operator(monkeypatch, "Gemm", with_tf32_operands)
    assert validate(*layers(), device=device, precision="fp32").fault.node == "gemm0"


def test_a_model_too_sensitive_to_judge_whole_is_judged_node_by_node(device):
    report = validate(*layers(24, gain=4), device=device, precision="fp16")
    assert len(report.nodes) == 72
    assert all(check.passed for check in report.nodes)
    assert "amplifies rounding" in report.warnings[0]


def test_a_tight_tolerance_is_put_down_to_rounding(device):
    report = validate(*layers(), device=device, precision="fp16", rtol=1e-6)
    assert (report.passed, report.fault) == (False, None)
    assert "accumulated rounding" in report.explanation
    (output,) = report.outputs
    bounds = {"rtol": output.passing_rtol, "atol": output.passing_atol}
    assert validate(*layers(), device=device, precision="fp16", **bounds).passed
    assert not validate(*layers(), device=device, precision="fp16", **{k: v / 1.3 for k, v in bounds.items()}).passed


@pytest.mark.parametrize("planted", [["tanh1"], ["gemm1", "tanh1"]])
def test_the_reproducer_is_a_test_folder_that_fails_until_the_fault_is_gone(monkeypatch, tmp_path, device, planted):
    with monkeypatch.context() as patch:
        plant_in_kernels(patch, *planted)
        validate(*layers(), device=device, reproducer=tmp_path)
        (case,) = find_cases([tmp_path])
        onnx.checker.check_model(case.model, full_check=True)
        assert [each.name for each in onnx.load(case.model).graph.node] == planted
        with Session(case.model, device=device) as session:
            feeds, expected = read_case(case, session.model.graph)
        assert not validate(case.model, feeds, expected=expected, device=device).passed
    assert validate(case.model, feeds, expected=expected, device=device).passed


def test_a_fault_is_found_inside_a_branch_and_inside_a_function(monkeypatch, device):
    opsets = [helper.make_opsetid("", 21)]
    squash = helper.make_function("local", "Squash", ["a"], ["b"], [node("Tanh", "a", "b", name="tanh")], opsets)
    branches = {
        key: helper.make_graph(nodes, key, [], [helper.make_empty_tensor_value_info("r")])
        for key, nodes in {
            "then_branch": [node("Neg", "x", "n"), node("Squash", "n", "r", domain="local", name="call")],
            "else_branch": [node("Abs", "x", "r")],
        }.items()
    }
    feeds = {"x": random(16, 16), "flag": np.array(True)}
    model = model_of([node("If", "flag", "y", **branches)], feeds)
    model.functions.append(squash)
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert validate(model, feeds, device=device, per_node=True).passed
    plant_in_kernels(monkeypatch, "call/tanh")
    assert validate(model, feeds, device=device).fault.node == "call/tanh"


def test_a_wrong_shape_is_a_mismatch(monkeypatch, device):
    feeds = {"x": random(2, 3)}
    plant_in_operator(monkeypatch, "Transpose", lambda transpose, x: x)
    report = validate(model_of([node("Transpose", "x", "y", name="turn")], feeds), feeds, device=device)
    assert (report.fault.node, report.outputs[0].problem) == ("turn", "has the shape [2, 3] where [3, 2] is wanted")


def test_expected_values_that_are_wrong_are_not_blamed_on_a_node(device):
    model, feeds = layers()
    expected = {"y": evaluate(model, feeds).outputs["y"] + 0.1}
    report = validate(model, feeds, expected=expected, device=device)
    assert (report.passed, report.fault) == (False, None)
    assert "agrees with the reference" in report.explanation


def test_onnxruntime_can_be_the_reference(monkeypatch, device):
    pytest.importorskip("onnxruntime")
    assert validate(*layers(), device=device, against="onnxruntime", per_node=True).passed
    plant_in_kernels(monkeypatch, "tanh1")
    assert validate(*layers(), device=device, against="onnxruntime").fault.node == "tanh1"
